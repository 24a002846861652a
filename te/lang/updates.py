"""`te.scatter`, which declares a reduction of the kind that `irregular` describes.

An axis of the updates that is simply an index of the result becomes that axis of the result, so
whole rows are scattered as vectors:

    scatter(B, (n, 64), lambda k, j: ((I[k], j), V[k, j]), reduce=te.sum)

    ->   H[i, j] = B[i, j] + sum(V[k, j], axis=k, where=i == I[k])

Where the last update wins, the reduction is a maximum over pairs of a position and a value, and so
can be taken in any order. Loops that take it in order simply write each update over the last.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from te.arith import ZERO, Index, maximum, prove, row_major
from te.errors import DeclarationError
from te.lang import dtypes
from te.lang.declare import Shape, axis_names, checked_compute, checked_shape, finished, formula_of
from te.lang.expr import (
    TRUE,
    Axis,
    Call,
    Const,
    Expr,
    Op,
    as_expr,
    converted,
    from_index,
    is_python_number,
    nodes,
    rewrite,
    select,
)
from te.lang.indexing import exact_index
from te.lang.irregular import positions
from te.lang.reductions import Reduce, comm_reducer
from te.lang.tensor import Tensor, axes_of, listed_tensors


def scatter(
    base: Tensor | Sequence[Tensor],
    shape: Shape,
    fupdate: Callable[..., Any],
    reduce: Callable[..., Any] | None = None,
    name: str = "scatter",
) -> Any:
    """A tensor like `base`, with one update for each point of a domain.

    Args:
        base: The elements before any update. It may be several tensors of one shape.
        shape: The extents of the domain.
        fupdate: A function of a point's indices that returns `(indices, value)`, or
            `(indices, value, condition)` to leave some points out. `indices` has an integer for
            each dimension of `base`. `value` is converted to its dtype, and is a tuple if there are
            several tensors.
        reduce: How an element takes its updates: `te.sum`, `te.max`, `te.min` or a
            `te.comm_reducer`. Without one, the last update in row-major order wins.
        name: Its name in messages and printed code.

    Returns:
        A tensor, or a tuple of them. An index outside `base`, which a negative one is, makes a call
        raise `te.OutOfBoundsError`.

    Raises:
        DeclarationError: `fupdate` returns something else, an index is surely out of bounds, or a
            value holds a reduction.

    Examples:
        >>> X, Zeros = te.constant([2, 0, 2]), te.constant([0, 0, 0, 0])
        >>> te.evaluate(te.scatter(Zeros, (3,), lambda k: ((X[k],), 1), reduce=te.sum)).tolist()
        [1, 0, 2, 0]
        >>> te.evaluate(te.scatter(Zeros, (3,), lambda k: ((X[k],), 10 + k))).tolist()
        [11, 0, 12, 0]
    """
    bases, name = listed_tensors(base, "te.scatter"), str(name)
    if len({x.extents for x in bases}) != 1:
        raise DeclarationError(f"the bases of '{name}' must have one shape, got {bases}")
    if reduce is not None and not callable(reduce):
        raise DeclarationError(
            f"reduce of '{name}' must be te.sum, te.max, te.min or a comm_reducer, got {reduce!r}"
        )
    extents = checked_shape(shape, name)
    names = axis_names(fupdate, len(extents), name, None)
    domain = [Axis(x, ZERO, n, is_reduction=True) for x, n in zip(names, extents, strict=True)]
    indices, values, condition = _update(formula_of(fupdate, domain), bases, name)

    axes = axes_of(bases[0])
    same, inside, tests = dict[Expr, Expr](), list[Expr](), list[Expr]()
    # A start from data may depend on the axes of the other slices, so those are settled first.
    for n in sorted(range(len(axes)), key=lambda n: indices[n].reads_data):
        axis, index, label = axes[n], indices[n], f"axis {n} of {bases[0].name}"
        own, start = _as_slice(index, axis)
        if start is None and condition is TRUE:
            own, start = _as_moving_slice(index, axis, same, label)
        if start is not None and own is None:
            inside.append(axis == start)
        elif start is not None and own is not None and own not in same:
            is_whole = own.extent == axis.extent and not start.reads_data
            same[own] = axis if is_whole else axis - start
            inside += [] if is_whole else [same[own] >= 0, same[own] < from_index(own.extent)]
        else:
            place = positions(axis.extent, label)(index)
            tests.append(axis == (place if condition is TRUE else select(condition, place, -1)))
    where = _all(tests) if tests else condition
    if inside:
        where = _all(inside) if where is TRUE else select(_all(inside), where, False)
    where, *values = rewrite([where, *values], lambda node, _: same.get(node))

    terms, before = [axis for axis in domain if axis not in same], [x(*axes) for x in bases]
    if reduce is None and not (terms or tests):
        body = [select(where, new, old) for new, old in zip(values, before, strict=True)]
    else:
        terms = terms or [Axis("once", ZERO, Index.of(1), is_reduction=True)]
        body = _reduced(reduce, values, terms, where, before)
    return finished(checked_compute(name, axes, body), "", None)


def _update(given: Any, bases: Sequence[Tensor], name: str) -> tuple[list[Expr], list[Expr], Expr]:
    """The indices, the values and the condition that a function has returned."""
    if not isinstance(given, list | tuple) or len(given) not in (2, 3):
        raise DeclarationError(
            f"the function of '{name}' must return (indices, value) or (indices, value, "
            f"condition), got {given!r}"
        )
    places, values = (list(x) if isinstance(x, list | tuple) else [x] for x in given[:2])
    if len(places) != bases[0].ndim or len(values) != len(bases):
        raise DeclarationError(
            f"an update of '{name}' needs {bases[0].ndim} indices and {len(bases)} values for "
            f"{bases[0]!r}, got {len(places)} and {len(values)}"
        )
    indices = list(bases[0](*places).operands)
    values = [
        Const(x, y.dtype) if is_python_number(x) else converted(as_expr(x), y.dtype)
        for x, y in zip(values, bases, strict=True)
    ]
    condition = as_expr(given[2]).astype("bool") if given[2:] else TRUE
    if any(isinstance(x, Reduce) for x in nodes([*indices, *values, condition])):
        raise DeclarationError(f"an update of '{name}' holds a reduction; give it a te.compute")
    return [converted(index, dtypes.INDEX) for index in indices], values, condition


def _as_slice(index: Expr, axis: Axis) -> tuple[Axis | None, Expr | None]:
    """If an index is surely within an axis, and is at most one axis plus a start: those two."""
    exact = exact_index(index)
    if exact is None:
        return None, None
    own = next((x for x in nodes([index]) if isinstance(x, Axis)), None)
    start = exact - own.var.index if own is not None else exact
    room = axis.extent - start - (own.extent if own is not None else 1)
    is_slice = not start.loop_variables and prove(start) and prove(room)
    return own, from_index(start) if is_slice else None


def _as_moving_slice(
    index: Expr, axis: Axis, same: Mapping[Expr, Expr], label: str
) -> tuple[Axis | None, Expr | None]:
    """The same where the start is data, as the length of a cache is. It is checked."""
    if not (isinstance(index, Call) and index.op is Op.ADD):
        return None, None
    own, start = sorted(index.operands, key=lambda x: x.reads_data)
    is_fixed = all(x in same for x in nodes([start]) if isinstance(x, Axis))
    if not (isinstance(own, Axis) and start.reads_data and is_fixed):
        return None, None
    starts = positions(maximum(axis.extent - own.extent + 1, ZERO), f"a slice's start in {label}")
    [start] = rewrite([start], lambda node, _: same.get(node))
    is_empty = from_index(own.extent) < 1  # and then it may start anywhere
    return own, starts(start if own.extent.low > 0 else select(is_empty, 0, start))


def _all(tests: Sequence[Expr]) -> Expr:
    needed = [test for test in tests if test is not TRUE]
    return functools.reduce(operator.and_, needed) if needed else TRUE


def _reduced(
    reduce: Callable[..., Any] | None,
    values: Sequence[Expr],
    axes: Sequence[Axis],
    where: Expr,
    before: Sequence[Expr],
) -> list[Expr]:
    """Each element, from what it was `before` and the values for which `where` holds."""
    if reduce is None:
        offset = row_major([axis.var.index for axis in axes], [axis.extent for axis in axes])
        order = from_index(offset, {axis.var: axis for axis in axes})
        last, *kept = _last((order, *values), axis=axes, where=where)
        return [select(last >= 0, new, old) for new, old in zip(kept, before, strict=True)]
    if len(values) == 1:
        results = [reduce(values[0], axis=axes, where=where, init=before[0])]
    else:
        results = reduce(tuple(values), axis=axes, where=where, init=tuple(before))
    return [converted(new, old.dtype) for new, old in zip(results, before, strict=True)]


_last = comm_reducer(
    lambda x, y: [select(y[0] > x[0], new, old) for old, new in zip(x, y, strict=True)],
    lambda order, *values: [Const(-1, order), *(Const(0, dtype) for dtype in values)],
    name="last",
)
