"""Reduce axes whose bounds are data, as the rows of a sparse matrix have.

Such an axis has no extent of its own. It gets one when its reduction is declared, from the
dimensions that it indexes. With `V` of extent 100:

    k = reduce_axis((S[i], S[i + 1]))   ->   k = reduce_axis((0, 100))
    sum(V[k], axis=k)                        sum(V[k], axis=k, where=(S[i] <= k) & (k < S[i + 1]))

`S[i]` and `S[i + 1]` are then checked against that, once for each row, and `V[k]` needs no check.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from te.arith import ZERO, Index, maximum, minimum
from te.errors import DeclarationError
from te.lang.expr import Axis, Expr, Op, call, from_index, nodes, rewrite
from te.lang.irregular import positions
from te.lang.reductions import Reduce
from te.lang.tensor import Read

# The range of a bound is a limit only within this, which that of an int32 is not.
_FARTHEST = 2**30


class RaggedAxis(Axis):
    """It runs from `first` up to `stop`, which are int64. It covers all that their dtypes allow."""

    def __init__(self, name: str, least: Index, end: Index, first: Expr, stop: Expr) -> None:
        super().__init__(name, least, maximum(end - least, ZERO), is_reduction=True)
        self.first, self.stop, self.end = first, stop, end
        self._limits = [first <= self, self < stop]


def with_ragged_axes(name: str, body: Sequence[Expr]) -> list[Expr]:
    """The same formulas, in which each ragged axis has become a plain one, with checked bounds."""
    parts = nodes(body)
    ragged = [x for x in parts if isinstance(x, RaggedAxis)]
    if not ragged:
        return list(body)
    plain = {axis: _covering(name, axis, parts) for axis in ragged}
    tests = {test: axis for axis in ragged for test in axis._limits}

    def replace(node: Expr, operands: list[Expr]) -> Expr | None:
        if isinstance(node, RaggedAxis):
            return plain[node]
        if isinstance(node, Reduce):
            axes = [plain[x] if isinstance(x, RaggedAxis) else x for x in node.axes]
            return Reduce(node.reducer, operands[:-1], axes, operands[-1])
        if node not in tests:
            return None
        axis, (left, right) = plain[tests[node]], operands
        if left is axis:
            return axis < _checked(right, Op.MAX, axis)
        return _checked(left, Op.MIN, axis) <= axis

    return rewrite(body, replace)


def _covering(name: str, axis: RaggedAxis, parts: Sequence[Expr]) -> Axis:
    reads = (x for x in parts if isinstance(x, Read))
    dimensions = (pair for x in reads for pair in zip(x.operands, x.tensor.extents, strict=True))
    indexed = [extent for index, extent in dimensions if index is axis]
    starts, ends = [axis.start], [axis.end]
    if axis.first.reads_data:
        starts = [ZERO] * bool(indexed) + starts * (axis.start.low > -_FARTHEST)
    if axis.stop.reads_data:
        ends = indexed + ends * (axis.end.high < _FARTHEST)
    if not (starts and ends):
        raise DeclarationError(
            f"in '{name}', nothing limits reduce axis '{axis.name}', whose bounds are data. Use it "
            "as the whole index of a tensor, or clip its bounds to numbers with te.clip."
        )
    start, end = functools.reduce(maximum, starts), functools.reduce(minimum, ends)
    return Axis(axis.name, start, maximum(end - start, ZERO), is_reduction=True)


def _checked(bound: Expr, op: Op, axis: Axis) -> Expr:
    """A stop that is too early, or a start that is too late, only leaves the range empty."""
    if not bound.reads_data:
        return bound
    start, end = from_index(axis.start), from_index(axis.start + axis.extent)
    inside = call(op, bound, start if op is Op.MAX else end)
    places = positions(axis.extent + 1, f"the ends of {axis.name}")
    return places(inside) if axis.start == ZERO else places(inside - start) + start
