"""Operators whose results follow from attributes and shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import te
from te.lang import dtypes
from te.lang.dtypes import Array
from te.lang.expr import Expr, as_expr
from te.lang.tensor import Tensor
from te.ops.base import built_in
from te.ops.checks import expect, expect_rank
from te.ops.formulas import larger, product, tabulate
from tuner.network.graph.constants import holding
from tuner.network.graph.operators import arange, filled
from tuner.network.onnx.operators.movement import listed, single
from tuner.network.onnx.registry import Context, Dtype, Static, converts


@converts("Constant")
def _constant(
    *,
    value: Array | None = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Tensor:
    given = [np.array(x, "float32") for x in (value_float, value_floats) if x is not None]
    given += [np.array(x, "int64") for x in (value_int, value_ints) if x is not None]
    given += [] if value is None else [value]
    expect(len(given) == 1, "the number of its values", len(given), 1)
    return holding(given[0], "constant")


@converts("ConstantOfShape")
def _constant_of_shape(shape: Static, *, value: Array | None = None) -> Tensor:
    value = np.zeros(1, "float32") if value is None else value
    expect(value.size == 1, "the size of its value", value.size, 1)
    return filled(listed(shape), value.item(), value.dtype.name)


@converts("OptionalHasElement")
def _optional_has_element(x: Tensor | None = None) -> Tensor:
    """This is how a function asks whether its caller gave an input."""
    return holding(np.array(x is not None), "has_element")


@converts("Shape")
def _shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return _extents(x.shape[start:end], is_scalar=False)


@converts("Size")
def _size(x: Tensor) -> Tensor:
    return _extents([product(x.shape)], is_scalar=True)


def _extents(values: Sequence[Any], is_scalar: bool) -> Tensor:
    if any(isinstance(value, Expr) for value in values):
        return sizes(values, is_scalar)
    return holding(np.array(values[0] if is_scalar else values, "int64"), "shape")


@built_in(inputs=0)
def sizes(values: Sequence[Any], is_scalar: bool) -> Tensor:
    def element(*i: Any) -> Any:
        result = te.const(0, "int64") + values[-1]
        for n, value in enumerate(values[:-1]):
            result = te.if_then_else(i[0] == n, value, result)
        return result

    return tabulate([] if is_scalar else [len(values)], element, "shape")


@converts("Range")
def _range(
    start: Static, limit: Static, delta: Static, *, stash_type: Dtype = "float32", node: Context
) -> Tensor:
    (start, limit, delta), dtype = map(single, (start, limit, delta)), node.input_dtypes[0]
    expect(isinstance(delta, Expr) or delta != 0, "delta", delta, "a number other than 0")
    if dtype in dtypes.INTEGERS:
        is_rising = node.decide(delta > 0)
        span, stride = (limit - start, delta) if is_rising else (start - limit, -delta)
        count = node.extent(larger((span + stride - 1) // stride, 0))
        return arange(count, start, delta, dtype, "int64")
    working = stash_type if dtypes.size_of(dtype) == 2 else dtype
    if any(isinstance(x, Expr) for x in (start, limit, delta)):
        first, last, step = (as_expr(x).astype(working) for x in (start, limit, delta))
        # ONNX Runtime divides in float64.
        ratio = (last - first).astype("float64") / step.astype("float64")
        count = node.extent(te.max(te.ceil(ratio), 0).astype("int64"))
        return arange(count, first, step, dtype, working)
    first, last, step = np.array([start, limit, delta], dtypes.to_numpy(working))
    expect(np.isfinite(count := (last - first) / step), "its length", count, "a finite one")
    return arange(max(math.ceil(count), 0), start, delta, dtype, working)


@converts("EyeLike")
def _eye_like(x: Tensor, *, dtype: Dtype = None, k: int) -> Tensor:
    expect_rank("input", x, 2, 2)
    return eye(x.shape, k, dtype or x.dtype)


@built_in(inputs=0)
def eye(shape: Any, k: int, dtype: str) -> Tensor:
    return tabulate(shape, lambda i, j: (j - i == k).astype(dtype), "eye")
