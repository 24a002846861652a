"""The totals of a scatter or of ragged rows, from a list of just the terms that may count.

Every axis is enumerated but those that data decides. A scattered axis is then computed from the
others, and a ragged one runs between its bounds. So the work is that of the terms, and not that of
the terms times the elements.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from te.evaluator.arithmetic import Exact, Sample
from te.evaluator.segments import place, ragged_points, reduce_segments
from te.lang.dtypes import Array
from te.lang.expr import Axis, Expr, nodes
from te.lang.irregular import Irregularity
from te.lang.reductions import Reduce, Reducer
from te.lang.shapes import Sizes
from te.lang.tensor import ComputeOp
from te.walk import Recursion

_POINTS = 1 << 17  # at a time

# The value of each axis at some points.
Points = dict[Axis, Array]


class Interpreter(Protocol):
    """What this needs of the evaluator."""

    arithmetic: Exact
    sizes: Sizes

    def at_points(
        self, op: ComputeOp, formulas: Sequence[Expr], points: Points, count: int
    ) -> Recursion[list[Sample]]: ...

    def merge(self, reducer: Reducer, left: list[Sample], right: list[Sample]) -> list[Sample]: ...


def irregular_totals(
    walker: Interpreter, op: ComputeOp, reduction: Reduce, found: Irregularity
) -> Recursion[list[Sample]]:
    """The results of the reduction for every element, in row-major order."""
    sizes, reducer = walker.sizes, reduction.reducer
    shape = [axis.extent.at(sizes) for axis in op.axis]
    size = math.prod(shape)
    identity = yield walker.at_points(op, reducer.identity, {}, size)
    totals = [x.map(np.array) for x in identity]
    counts, magnitudes = np.zeros(size), np.zeros((len(totals), size))
    ragged = _ragged_axis(reduction, found)
    listed = [x for x in (*op.axis, *reduction.axes) if x not in found.places and x is not ragged]
    for rows, count in _all_points(listed, sizes) if size else ():
        chunks: Iterator[tuple[Points, int]] = iter([(rows, count)])
        if ragged is not None:
            chunks = yield from _within_bounds(walker, op, found, ragged, rows, count)
        for points, length in chunks:
            points = yield from _counting(walker, op, reduction, found, points, length)
            elements = np.ravel_multi_index([points[x] for x in op.axis], shape) if shape else 0
            elements = np.broadcast_to(elements, len(points[reduction.axes[0]]))
            terms = yield walker.at_points(op, reduction.sources, points, len(elements))
            if reducer.adds_floats:
                np.add.at(counts, elements, 1)
                for n in reducer.sums:
                    np.add.at(magnitudes[n], elements, np.abs(terms[n].value, dtype=np.float64))
            own, parts = reduce_segments(elements, terms, lambda x, y: walker.merge(reducer, x, y))
            place(totals, own, walker.merge(reducer, [x.take(own) for x in totals], parts))
    if not reducer.adds_floats:
        return totals
    sums = zip(totals, reduction.sources, magnitudes, strict=True)
    return [walker.arithmetic.summed_in_order(x, y.dtype, counts, z) for x, y, z in sums]


def _ragged_axis(reduction: Reduce, found: Irregularity) -> Axis | None:
    """The last reduce axis, if it is ragged. Another is enumerated, so that terms stay in order."""
    last, bounded = reduction.axes[-1], {*found.starts, *found.stops}
    return last if last in bounded and found.bounding.isdisjoint({last, *found.places}) else None


def _all_points(axes: Sequence[Axis], sizes: Sizes) -> Iterator[tuple[Points, int]]:
    extents = [axis.extent.at(sizes) for axis in axes]
    for first in range(0, total := math.prod(extents), _POINTS):
        offsets = np.arange(first, min(first + _POINTS, total))
        columns = zip(axes, np.unravel_index(offsets, extents) if axes else (), strict=True)
        yield {axis: x + axis.start.at(sizes) for axis, x in columns}, len(offsets)


def _within_bounds(
    walker: Interpreter, op: ComputeOp, found: Irregularity, axis: Axis, rows: Points, count: int
) -> Recursion[Iterator[tuple[Points, int]]]:
    """Each of these points, with each value that a ragged axis takes there."""
    first = axis.start.at(walker.sizes)
    ends = [np.full(count, first), np.full(count, first + axis.extent.at(walker.sizes))]
    for n, bounds in enumerate((found.starts, found.stops)):
        if axis in bounds:
            [(ends[n], _)] = yield walker.at_points(op, [bounds[axis]], rows, count)
    steps = ragged_points(ends[0], ends[1], _POINTS)
    return (({**_taken(rows, which), axis: values}, len(values)) for which, values in steps)


def _counting(
    walker: Interpreter,
    op: ComputeOp,
    reduction: Reduce,
    found: Irregularity,
    points: Points,
    count: int,
) -> Recursion[Points]:
    """Those of the points whose terms count, with the places to which they go."""
    for guard in found.guards:
        if found.places.keys().isdisjoint(nodes([guard])):
            [holds] = yield walker.at_points(op, [guard], points, count)
            points, count = _taken(points, holds.value), int(holds.value.sum())
    for axis, formula in found.places.items():
        [(at, _)] = yield walker.at_points(op, [formula], points, count)
        is_inside = (at >= 0) & (at < axis.extent.at(walker.sizes))
        points, count = _taken({**points, axis: at}, is_inside), int(is_inside.sum())
    [holds] = yield walker.at_points(op, [reduction.where], points, count)
    return _taken(points, holds.value)


def _taken(points: Points, which: Array) -> Points:
    return {axis: values[which] for axis, values in points.items()}
