"""Operators that keep as many elements as the data says.

Each counts them, makes that count a size, and then moves every element that it keeps to its place,
which is the number that are kept before it:

    mask  0 1 1 0 1    places  0 0 1 2 2    count  3    offsets  1 2 4
"""

from __future__ import annotations

from typing import Any, cast

import te
from te import ops
from te.arith import ONE, unravel
from te.lang import dtypes
from te.lang.tensor import ComputeOp, Read, Tensor
from te.ops.base import Operand, built_in
from te.ops.checks import axis_of, expect_dtype, expect_rank
from te.ops.formulas import larger, product, tabulate
from tuner.network.graph.operators import filled
from tuner.network.onnx.registry import Context, converts


def offsets_of(mask: Tensor, node: Context) -> Tensor:
    """Where each row of a mask holds. A row that has fewer such places than another ends in -1."""
    places = ops.cumsum(mask, exclusive=True)
    counts = ops.reduce_sum(ops.cast(mask, "int64"), -1)
    most = ops.maximum(ops.reduce_max(counts), 0) if counts.ndim else counts
    typical = -(-node.around.flow.typical(mask.extents[-1]) // 2)
    [count] = node.around.elements(most)
    return compacted(mask, places, node.around.size(count, node.outputs[0], typical=typical))


@built_in(inputs=2)
def compacted(mask: Operand, places: Operand, count: Any) -> Tensor:
    def update(*i: Any) -> Any:
        return (*i[:-1], places[i]), i[-1], mask[i]

    nowhere = filled((*mask.shape[:-1], count), -1, "int64")
    result: Tensor = te.scatter(nowhere, mask.shape, update, te.max, "offsets")
    return result


@converts("NonZero")
def _non_zero(x: Tensor, *, node: Context) -> Tensor:
    """Exporters repeat it for each tensor that a mask selects from. The repeats share one size."""
    while _is_identity(x):
        [x] = x.op.input_tensors
    known = node.around.flow.known
    if (key := ("NonZero", x)) not in known:
        mask = ops.reshape(ops.cast(x, "bool"), [product(x.shape)])
        known[key] = coordinates(offsets_of(mask, node), x.shape)
    return cast(Tensor, known[key])


def _is_identity(x: Tensor) -> bool:
    read = x.op.body[x.value_index] if isinstance(x.op, ComputeOp) else None
    if not isinstance(read, Read) or read.tensor.extents != x.extents:
        return False
    pairs = zip(read.operands, x.op.axis, strict=True)
    return all(index is axis or axis.extent == ONE for index, axis in pairs)


@built_in()
def coordinates(offsets: Operand, shape: Any) -> Tensor:
    """A row for each axis."""

    def element(axis: Any, k: Any) -> Any:
        *others, result = unravel(offsets[k], [larger(n, 1) for n in shape or [1]])
        for n, index in enumerate(others):
            result = te.if_then_else(axis == n, index, result)
        return result

    return tabulate([len(shape), *offsets.shape], element, "nonzero")


@converts("Compress")
def _compress(x: Tensor, condition: Tensor, *, axis: int | None = None, node: Context) -> Tensor:
    expect_dtype("condition", condition, ["bool"])
    expect_rank("condition", condition, 1, 1)
    x = ops.reshape(x, [product(x.shape)]) if axis is None else x
    return ops.gather(x, offsets_of(condition, node), axis or 0)


@converts("Unique")
def _unique(x: Tensor, *, axis: int | None = None, sorted: int, node: Context) -> list[Tensor]:
    """Sorting puts equal slices into runs, and the first of each run is kept."""
    x = ops.reshape(x, [product(x.shape)]) if axis is None else x
    along = axis_of(x, axis or 0)
    others = [n for n in range(x.ndim) if n != along]
    shape = x.shape[along], product(x.shape[n] for n in others)
    rows = ops.reshape(ops.transpose(x, [along, *others]), shape)
    order = ops.sort(x)[1] if x.ndim == 1 else inverted(ranks_of_rows(rows))
    is_first = differs_from_previous(ops.gather(rows, order))
    starts = offsets_of(is_first, node)
    firsts, counts = ops.gather(order, starts), gaps(starts, shape[0])
    groups = ops.gather(ops.subtract(ops.cumsum(is_first), 1), inverted(order))
    if not sorted:
        firsts, as_met = ops.sort(firsts)
        counts, groups = ops.gather(counts, as_met), ops.gather(inverted(as_met), groups)
    return [ops.gather(x, firsts, along), firsts, groups, counts]


@built_in()
def ranks_of_rows(rows: Operand) -> Tensor:
    """How many come before each in a stable, lexicographic order."""
    count, width = rows.shape

    def first_difference(i: Any, j: Any) -> Any:
        k = te.reduce_axis((0, width), "k")
        return te.min(k, axis=k, where=~_alike(rows[i, k], rows[j, k]))

    split = tabulate((count, count), first_difference, "difference")

    def rank(i: Any) -> Any:
        j = te.reduce_axis((0, count), "j")
        other, own = rows[j, split[i, j]], rows[i, split[i, j]]
        is_less = (other < own) | ((other == other) & (own != own))  # NaN comes last
        return te.sum(te.if_then_else(split[i, j] < width, is_less, j < i), axis=j)

    return tabulate([count], rank, "ranks")


@built_in()
def inverted(order: Operand) -> Tensor:
    """The inverse of a permutation."""
    zeros = filled(order.shape, 0, "int64")
    result: Tensor = te.scatter(zeros, order.shape, lambda k: ((order[k],), k), te.sum, "inverse")
    return result


@built_in()
def differs_from_previous(rows: Operand) -> Tensor:
    def element(i: Any) -> Any:
        k = te.reduce_axis((0, rows.shape[1]), "k")
        return (te.sum(~_alike(rows[i, k], rows[te.max(i - 1, 0), k]), axis=k) > 0) | (i == 0)

    return tabulate(rows.shape[:1], element, "is_first")


@built_in()
def gaps(starts: Operand, end: Any) -> Tensor:
    def element(k: Any) -> Any:
        return te.if_then_else(k + 1 < starts.shape[0], starts[k + 1], end) - starts[k]

    return tabulate(starts.shape, element, "counts")


def _alike(a: Any, b: Any) -> Any:
    return (a == b) | (te.isnan(a) & te.isnan(b)) if a.dtype in dtypes.FLOATS else a == b
