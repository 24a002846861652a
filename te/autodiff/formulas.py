"""Small ways to declare formulas, which the parts of differentiation share."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence

from te.arith import ZERO, Index, Var, prove
from te.lang.declare import checked_compute
from te.lang.expr import TRUE, Axis, Const, Expr, from_index, rewrite, select
from te.lang.indexing import as_index, exact_index
from te.lang.tensor import Read, Tensor, axes_of, spatial_axes

# Conditions that must all hold. Each may be evaluated only where those before it do.
Guard = tuple[Expr, ...]

# Choices by size are made as if each symbolic one had this value.
_TYPICAL_SIZE = 1024


def tabulated(extents: Sequence[Index], element: Callable[..., Expr], name: str) -> Tensor:
    axes = spatial_axes((f"i{n}" for n in range(len(extents))), extents)
    return declared(name, axes, element(*axes))


def declared(name: str, axes: Sequence[Axis], formula: Expr) -> Tensor:
    """With axes of its own in place of these, which may be another stage's."""
    own = spatial_axes((x.name for x in axes), (x.extent for x in axes))
    body = substituted([formula], dict(zip(axes, own, strict=True)))
    return checked_compute(name, own, body).output(0)


def resized_axes(x: Tensor, dimension: int, extent: Index) -> list[Axis]:
    """New axes like a tensor's, but for the extent of one."""
    axes = axes_of(x)
    [axes[dimension]] = spatial_axes([axes[dimension].name], [extent])
    return axes


def zeros_like(x: Tensor) -> Tensor:
    return declared(f"{x.name}.grad", axes_of(x), Const(0, x.dtype))


def added(parts: Sequence[Tensor], name: str) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    axes = axes_of(parts[0])
    return declared(name, axes, functools.reduce(operator.add, (x(*axes) for x in parts)))


def substituted(roots: Sequence[Expr], values: Mapping[Axis, Expr]) -> list[Expr]:
    """The reads lose their verdicts on bounds, which the next declaration gives them again."""

    def replace(node: Expr, operands: list[Expr]) -> Expr | None:
        if isinstance(node, Read):
            return Read(node.tensor, list(map(_simplified, operands)))
        return values.get(node) if isinstance(node, Axis) else None

    return rewrite(roots, replace)


def replaced(formula: Expr, parts: Mapping[Expr, Expr]) -> Expr:
    return rewrite([formula], lambda node, _: parts.get(node))[0]


def _simplified(index: Expr) -> Expr:
    exact = None if isinstance(index, Axis) else exact_index(index)
    return index if exact is None else as_formula(exact)


def as_formula(index: Index) -> Expr:
    """Of an index over axes and sizes."""
    return from_index(index, {x: x.axis for x in index.loop_variables})  # type: ignore[attr-defined]


def reduce_axis(name: str, extent: Index, start: Index = ZERO) -> Axis:
    return Axis(name, start, extent, is_reduction=True)


def holds(guard: Guard) -> Expr:
    """As one condition. Tests of indices cannot fail, and come first, where they narrow loops."""
    plain = [test for test in guard if not test.reads_data and test is not TRUE]
    tests = [functools.reduce(operator.and_, plain)] if plain else []
    tests += [test for test in guard if test.reads_data]
    return functools.reduce(lambda rest, x: select(x, rest, False), tests[::-1] or [TRUE])


def guarded(guard: Guard, value: Expr) -> Expr:
    """The value where the guard holds, and else 0."""
    zero = Const(0, value.dtype)
    for test in reversed([test for test in guard if test.reads_data]):
        value = select(test, value, zero)
    plain = holds(tuple(test for test in guard if not test.reads_data))
    return value if plain is TRUE else select(plain, value, zero)


def or_zero(x: Tensor, indices: Sequence[Expr]) -> Expr:
    """An element, or 0 beyond the tensor's ends."""
    read = Read(x, indices)
    doubtful = (limit for limit in read.limits(map(as_index, indices)) if not prove(limit))
    return guarded(tuple(as_formula(limit) >= 0 for limit in doubtful), read)


def typical(extent: Index) -> int:
    sizes: dict[Var, int] = dict.fromkeys(extent.variables, _TYPICAL_SIZE)
    return max(extent.at(sizes), 1)
