"""Reductions, TopK, running totals and Einsum."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from te import ops
from te.lang import dtypes
from te.lang.expr import Expr
from te.lang.indexing import as_extent
from te.lang.tensor import Tensor
from te.ops.base import Operand, built_in
from te.ops.checks import axis_of
from te.ops.cumulative import running
from tuner.network.onnx.operators.movement import listed, single
from tuner.network.onnx.registry import Context, Static, converts

Reducer = Callable[..., Tensor]


def _as_floats(reducer: Reducer) -> Reducer:
    """Integers go through float64, and the result is truncated."""

    def reduce(x: Tensor, axes: Any, keepdims: bool) -> Tensor:
        if x.dtype in dtypes.FLOATS:
            return reducer(x, axes, keepdims=keepdims)
        return ops.cast(reducer(ops.cast(x, "float64"), axes, keepdims=keepdims), x.dtype)

    return reduce


def _log_sum_exp(x: Tensor, axes: Any, keepdims: bool) -> Tensor:
    limit = float(dtypes.float_limits(x.dtype).max)
    top = ops.clip(ops.reduce_max(x, axes, keepdims=True), -limit, limit)  # inf - inf is NaN
    total = ops.reduce_sum(ops.exp(ops.subtract(x, top)), axes, keepdims=keepdims)
    return ops.add(ops.log(total), ops.reshape(top, total.shape))


_REDUCERS: dict[str, Reducer] = {
    "ReduceSum": ops.reduce_sum,
    "ReduceMax": ops.reduce_max,
    "ReduceMin": ops.reduce_min,
    "ReduceProd": ops.reduce_prod,
    "ReduceMean": _as_floats(ops.reduce_mean),
    "ReduceL1": lambda x, axes, **options: ops.reduce_sum(ops.abs(x), axes, **options),
    "ReduceL2": _as_floats(ops.reduce_l2),
    "ReduceSumSquare": lambda x, axes, **options: ops.reduce_sum(ops.power(x, 2), axes, **options),
    "ReduceLogSum": _as_floats(
        lambda *given, **options: ops.log(ops.reduce_sum(*given, **options))
    ),
    "ReduceLogSumExp": _as_floats(_log_sum_exp),
}


def _register(op_type: str, reducer: Reducer) -> None:
    @converts(op_type)
    def convert(
        x: Tensor, axes: Static = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Tensor:
        along = listed(axes) or (() if noop_with_empty_axes else None)
        return reducer(x, along, keepdims=bool(keepdims))


for _name, _reducer in _REDUCERS.items():
    _register(_name, _reducer)


@converts("ArgMax")
def _argmax(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
    return ops.argmax(x, axis, keepdims=bool(keepdims), last=bool(select_last_index))


@converts("ArgMin")
def _argmin(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
    return ops.argmin(x, axis, keepdims=bool(keepdims), last=bool(select_last_index))


@converts("TopK")
def _top_k(
    x: Tensor, k: Static, *, axis: int, largest: int = 1, sorted: int = 1, node: Context
) -> Any:
    """`k` is an attribute before opset 10. Where any order will do, so does the sorted one."""
    if isinstance(k := single(k), Expr):
        node.relations.assume(x.extents[axis_of(x, axis)] - as_extent(k, "k"))
    return ops.top_k(x, k, axis, largest=bool(largest))


@converts("CumSum")
def _cumsum(x: Tensor, axis: Static, *, exclusive: int, reverse: int) -> Tensor:
    return ops.cumsum(x, single(axis), reverse=bool(reverse), exclusive=bool(exclusive))


@converts("CumProd")
def _cumprod(x: Tensor, axis: Static, *, exclusive: int, reverse: int) -> Tensor:
    return cumprod(x, single(axis), bool(reverse), bool(exclusive))


@built_in()
def cumprod(x: Operand, axis: int, reverse: bool, exclusive: bool) -> Tensor:
    return running(x, axis_of(x, axis), reverse, exclusive, operator.mul, 1, "cumprod")


@converts("Einsum")
def _einsum(*inputs: Tensor, equation: str) -> Tensor:
    return ops.einsum(equation, *inputs)
