"""Operators that only move elements, to places that are known beforehand."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any, Literal

import te
from te import arith, ops
from te.arith import ONE, ZERO, Index, Var
from te.arith.equations import cancelled, quotient
from te.errors import UnsupportedError
from te.lang.declare import MAX_ELEMENTS
from te.lang.expr import Expr, from_index
from te.lang.indexing import as_extent, int_or_expr
from te.lang.tensor import Tensor
from te.ops.base import Operand, built_in
from te.ops.checks import axis_of, distinct_axes, expect, expect_equal, expect_rank, same
from te.ops.formulas import (
    broadcast_indices,
    broadcast_shape,
    ceil_div,
    larger,
    product,
    simplified,
    smaller,
    tabulate,
)
from te.ops.movement import window
from tuner.network.onnx.registry import Context, Static, converts

# No extent is larger, so a bound beyond this, as for "to the end", says no more.
_FAR = MAX_ELEMENTS
_OPEN = Index.of(-1)
_INTRICATE = 16  # nodes of an index


def listed(value: Any) -> tuple[Any, ...]:
    """Exporters write a scalar for a list of one, and the other way round."""
    return () if value is None else value if isinstance(value, tuple) else (value,)


def single(value: Any) -> Any:
    expect(len(listed(value)) == 1, "a scalar input", value, "one number")
    return listed(value)[0]


@converts("Transpose")
def _transpose(x: Tensor, *, perm: tuple[int, ...] | None = None) -> Tensor:
    return ops.transpose(x, perm)


@converts("Reshape")
def _reshape(x: Tensor, shape: Static, *, allowzero: int = 0, node: Context) -> Tensor:
    """A symbolic extent stands for itself, even if it should be 0 at a call."""
    kept = [n for n, extent in enumerate(listed(shape)) if same(extent, 0) and not allowzero]
    expect(max(kept, default=-1) < x.ndim, "shape", shape, f"a 0 only among the {x.ndim} axes")
    new = [x.shape[n] if n in kept else k for n, k in enumerate(listed(shape))]
    old, wanted = list(x.extents), [as_extent(extent, "an extent") for extent in new]
    is_valid = sum(n.high < 0 for n in wanted) == wanted.count(_OPEN) <= 1
    if not (is_valid and any(n.terms for n in (*old, *wanted))) or ZERO in wanted:
        return ops.reshape(x, new)
    if _OPEN in wanted and len(old) == len(wanted) and _is_another_name(wanted[0], old):
        node.relations.equate(old[0], wanted[0])  # as in `mask.view(batch, -1)`
    # Axes that stay as they are have no part in what must be equal.
    first = len(list(itertools.takewhile(bool, map(operator.eq, old, wanted))))
    ends = map(operator.eq, old[first:][::-1], wanted[first:][::-1])
    last = len(list(itertools.takewhile(bool, ends)))
    size, middle = arith.product(old[first : len(old) - last]), wanted[first : len(wanted) - last]
    if _OPEN in middle:
        middle[middle.index(_OPEN)] = _rest(size, [n for n in middle if n != _OPEN])
        new[first : len(new) - last] = map(int_or_expr, middle)
    if (needed := arith.product(middle)) != size and node.relations.may_be_equal(size, needed):
        node.relations.equate(*cancelled(size, needed))
        x = ops.reshape(x, [*x.shape[:first], int_or_expr(size), *x.shape[x.ndim - last :]])
        x = window(x, first, 0, int_or_expr(needed))
    return ops.reshape(x, new)


def _is_another_name(extent: Index, old: Sequence[Index]) -> bool:
    """Whether it is a size that a shape lacks, in the place of the size that comes first."""
    are_sizes = isinstance(extent.atom, Var) and isinstance(old[0].atom, Var)
    return are_sizes and not any(extent.variables & n.variables for n in old)


def _rest(size: Index, others: Sequence[Index]) -> Index:
    """What -1 stands for. The extents that plainly divide the size go first."""
    divisor = ONE
    for extent in others:
        if (part := quotient(size, extent)) * extent == size:
            size = part
        else:
            divisor *= extent
    return quotient(size, divisor)


@converts("Flatten")
def _flatten(x: Tensor, *, axis: int) -> Tensor:
    expect(-x.ndim <= axis <= x.ndim, "axis", axis, f"from {-x.ndim} to {x.ndim}")
    return ops.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@converts("Squeeze")
def _squeeze(x: Tensor, axes: Static = None, *, node: Context) -> Tensor:
    """Without axes, a symbolic extent is assumed to be 1, or not, as at the typical sizes."""
    units = [n for n, extent in enumerate(x.shape) if same(extent, 1)]
    if axes is None:
        dropped = [n for n, extent in enumerate(x.shape) if node.decide(extent == 1)]
    else:
        dropped = distinct_axes(x, listed(axes))
    for n in dropped:
        expect_equal(x.shape[n], 1, "axes", axes, f"some of those of extent 1, {units}")
    return ops.reshape(x, [extent for n, extent in enumerate(x.shape) if n not in dropped])


@converts("Unsqueeze")
def _unsqueeze(x: Tensor, axes: Static) -> Tensor:
    rank, extents = x.ndim + len(listed(axes)), iter(x.shape)
    added = distinct_axes(te.placeholder([1] * rank, name="the result"), listed(axes))
    return ops.reshape(x, [1 if n in added else next(extents) for n in range(rank)])


@converts("Concat")
def _concat(*inputs: Tensor, axis: int) -> Tensor:
    return ops.concat(inputs, axis)


@converts("Slice")
def _slice(
    x: Tensor,
    starts: Static,
    ends: Static,
    axes: Static = None,
    steps: Static = None,
    *,
    node: Context,
) -> Tensor:
    starts, ends, steps = listed(starts), listed(ends), listed(steps) or (1,) * len(listed(starts))
    along = distinct_axes(x, listed(axes) or tuple(range(len(starts))))
    expect(len(starts) == len(ends) == len(steps) == len(along), "ends", ends, "one for each start")
    if any(isinstance(step, Expr) for step in steps):
        raise UnsupportedError("Slice with a symbolic step")
    expect(all(steps), "steps", steps, "no step of 0")
    for axis, start, end, step in zip(along, starts, ends, steps, strict=True):
        length, step = x.shape[axis], max(-_FAR, min(step, _FAR))
        first = larger(_from_the_start(start, length, node), 0)
        if step > 0:
            span = smaller(_from_the_start(end, length, node), length) - first
        else:
            # Unlike Python, going backwards from before the start still takes the first element.
            first = smaller(first, length - 1)
            span = first - larger(_from_the_start(end, length, node), -1)
        # Clamps that are known to do nothing are left out. `x[1:]` matches `x[:-1]` in any case.
        count = node.extent(larger(ceil_div(node.extent(span), abs(step)), 0))
        x = window(x, axis, 0 if same(count, 0) else node.extent(first), count, step)
    return x


def _from_the_start(bound: Any, length: Any, node: Context) -> Any:
    """A formula for both signs has the bound twice, so an intricate one is first made plain."""
    if isinstance(bound, Expr):
        if (index := as_extent(bound, "a bound")).nodes > _INTRICATE:
            bound = from_index(node.relations.as_is_typical(index))
        return bound + length * smaller(larger(-bound, 0), 1)
    if abs(bound) >= _FAR:
        return length if bound > 0 else -1
    return bound if bound >= 0 else length + bound


@converts("Split")
def _split(
    x: Tensor, split: Static = None, *, axis: int, num_outputs: int | None = None, node: Context
) -> list[Tensor]:
    length, count = x.shape[axis := axis_of(x, axis)], len(node.outputs)
    expect(num_outputs in (None, count), "num_outputs", num_outputs, f"its {count} outputs")
    each = ceil_div(length, count)
    parts = listed(split) or [*[each] * (count - 1), simplified(length - each * (count - 1))]
    is_valid = len(parts) == count and all(isinstance(n, Expr) or n >= 0 for n in parts)
    expect(is_valid, "split", parts, f"{count} parts of {length}")
    expect_equal(length, sum(parts), "split", parts, f"{count} parts of {length}")
    for part in parts:  # also those that nothing reads
        node.assume_at_most(0, part)
    starts = itertools.accumulate([0, *parts])
    return [window(x, axis, simplified(first), n) for first, n in zip(starts, parts, strict=False)]


@converts("Pad")
def _pad(
    x: Tensor,
    pads: Static,
    value: Static = 0,
    axes: Static = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"],
) -> Tensor:
    along = list(range(x.ndim)) if axes is None else distinct_axes(x, listed(axes))
    expect(len(listed(pads)) == 2 * len(along), "pads", pads, f"{2 * len(along)} amounts")
    pairs = {axis: (pads[n], pads[n + len(along)]) for n, axis in enumerate(along)}
    if isinstance(filler := single(value) if listed(value) else 0, Expr):
        raise UnsupportedError("Pad with a value that follows from symbolic dimensions")
    return ops.pad(x, [pairs.get(n, (0, 0)) for n in range(x.ndim)], mode, filler)


@converts("Expand")
def _expand(x: Tensor, shape: Static) -> Tensor:
    return broadcast_to(x, broadcast_shape((x.name, x.shape), ("shape", listed(shape))))


@built_in()
def broadcast_to(x: Operand, shape: Any) -> Tensor:
    return tabulate(shape, lambda *i: x[broadcast_indices(x.shape, i)], "expand")


@converts("Tile")
def _tile(x: Tensor, repeats: Static) -> Tensor:
    expect(len(listed(repeats)) == x.ndim, "repeats", repeats, f"{x.ndim} counts")
    return tile(x, listed(repeats))


@built_in()
def tile(x: Operand, repeats: Any) -> Tensor:
    def element(*i: Any) -> Any:
        return x(*(k if same(n, 1) else k % m for k, n, m in zip(i, repeats, x.shape, strict=True)))

    return tabulate([m * n for m, n in zip(x.shape, repeats, strict=True)], element, "tile")


@converts("DepthToSpace")
def _depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    return ops.depth_to_space(x, blocksize, mode=mode)


@converts("SpaceToDepth")
def _space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    return ops.space_to_depth(x, blocksize, mode=mode)


@converts("Trilu")
def _trilu(x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    expect_rank("input", x, 2)
    return triangle(x, te.constant(0, "int64") if k is None else ops.reshape(k, ()), bool(upper))


@built_in(inputs=2)
def triangle(x: Operand, k: Operand, upper: bool) -> Tensor:
    def element(*i: Any) -> Any:
        is_kept = i[-1] - i[-2] >= k() if upper else i[-1] - i[-2] <= k()
        return te.if_then_else(is_kept, x[i], te.const(0, x.dtype))

    return tabulate(x.shape, element, "trilu")
