"""Operators that take indices from data."""

from __future__ import annotations

import math
from typing import Any

import te
from te import ops
from te.lang.tensor import Tensor
from te.ops.base import Operand, built_in
from te.ops.checks import axis_of, expect, expect_shape
from te.ops.formulas import replaced, tabulate, wrapped
from tuner.network.graph.operators import gather_elements
from tuner.network.onnx.operators.movement import single
from tuner.network.onnx.registry import Static, converts


@converts("Gather")
def _gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return ops.gather(x, indices, axis)


converts("GatherElements")(gather_elements)


@converts("GatherND")
@built_in(inputs=2)
def gather_nd(x: Operand, indices: Operand, *, batch_dims: int = 0) -> Tensor:
    expect(0 <= batch_dims < indices.ndim, "batch_dims", batch_dims, f"below {indices.ndim}")
    *outer, depth = indices.shape
    fits = isinstance(depth, int) and 0 < depth <= x.ndim - batch_dims
    expect(fits, f"the last extent of '{indices.name}'", depth, f"1 to {x.ndim - batch_dims}")

    def element(*i: Any) -> Any:
        at = [wrapped(indices(*i[: len(outer)], n), x.shape[batch_dims + n]) for n in range(depth)]
        return x(*i[:batch_dims], *at, *i[len(outer) :])

    return tabulate([*outer, *x.shape[batch_dims + depth :]], element, "gather_nd")


@converts("OneHot")
def _one_hot(indices: Tensor, depth: Static, values: Tensor, *, axis: int) -> Tensor:
    depth = single(depth)
    expect(not isinstance(depth, float) or math.isfinite(depth), "depth", depth, "a finite one")
    return one_hot(indices, values, int(depth) if isinstance(depth, float) else depth, axis)


@built_in(inputs=2)
def one_hot(indices: Operand, values: Operand, depth: Any, axis: int) -> Tensor:
    expect_shape("values", values, [2])
    expect(-indices.ndim - 1 <= axis <= indices.ndim, "axis", axis, "one of the result's")
    axis %= indices.ndim + 1

    def element(*i: Any) -> Any:
        is_on = wrapped(indices(*i[:axis], *i[axis + 1 :]), depth) == i[axis]
        return te.if_then_else(is_on, values[1], values[0])

    return tabulate([*indices.shape[:axis], depth, *indices.shape[axis:]], element, "one_hot")


@converts("ReverseSequence")
@built_in(inputs=2)
def reverse_sequence(x: Operand, lengths: Operand, *, batch_axis: int, time_axis: int) -> Tensor:
    batch, time = axis_of(x, batch_axis), axis_of(x, time_axis)
    expect_shape("sequence_lens", lengths, [x.shape[batch]])

    def element(*i: Any) -> Any:
        length = lengths[i[batch]]
        return x[
            replaced(i, time, te.if_then_else(i[time] < length, length - 1 - i[time], i[time]))
        ]

    return tabulate(x.shape, element, "reverse_sequence")
