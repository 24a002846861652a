"""Quantized operators. Constant scales become a `Quantization`, which rewrites can see."""

from __future__ import annotations

from typing import Any

import numpy as np

import te
from te import ops
from te.errors import UnsupportedError
from te.lang import dtypes
from te.lang.tensor import Tensor
from te.ops.base import Operand, built_in
from te.ops.checks import axis_of, expect_shape, same
from te.ops.formulas import ceil_div, replaced, tabulate, wide
from te.ops.quantization import saturated
from tuner.network.graph.constants import holding, value_of
from tuner.network.graph.integers import (
    Zero,
    as_zero,
    covering_quantization,
    integer_conv,
    integer_matmul,
    saturate,
)
from tuner.network.onnx.operators.movement import listed
from tuner.network.onnx.operators.windows import AutoPad, Ints, check_window, geometry
from tuner.network.onnx.registry import Context, Dtype, Static, converts


def _known(scale: Tensor, zero: Tensor | None, axis: int, block: int) -> ops.Quantization | None:
    scales, zeros = value_of(scale), np.zeros(1, int) if zero is None else value_of(zero)
    if scales is None or zeros is None or block or not (scales > 0).all():
        return None
    is_per_axis = scales.size > 1
    return ops.Quantization(
        scales.astype(float), zeros, axis if is_per_axis else None, symmetric=False
    )


def _parameter(x: Tensor, values: Tensor, axis: int, block: int, i: Any) -> Any:
    """The scale or the zero point of an element: the only one, its channel's, or its block's."""
    if all(same(extent, 1) for extent in values.shape):
        return values(*[0] * values.ndim)
    length = x.shape[axis := axis_of(x, axis)]
    expect_shape(
        "scale", values, replaced(x.shape, axis, ceil_div(length, block)) if block else [length]
    )
    return values[replaced(i, axis, i[axis] // block)] if block else values[i[axis]]


@converts("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Dtype = None,
    precision: Dtype = None,
    saturate: int = 1,
) -> Tensor:
    """`saturate` concerns only 8-bit floats, which are refused."""
    dtype, working = (
        zero.dtype if zero is not None else output_dtype or "uint8",
        precision or scale.dtype,
    )
    if dtype not in dtypes.INTEGERS:
        raise UnsupportedError(f"QuantizeLinear to {dtype}")
    known = _known(scale, zero, axis, block_size)
    if known and x.dtype == working == "float32":
        return ops.quantize(x, known, dtype)
    return quantize_by(x, scale, zero, axis, block_size, dtype, working)


@built_in(inputs=3)
def quantize_by(
    x: Operand,
    scale: Operand,
    zero: Operand | None = None,
    axis: int = 1,
    block: int = 0,
    dtype: str = "uint8",
    working: str = "float32",
) -> Tensor:
    def element(*i: Any) -> Any:
        steps = x[i].astype(working) / _parameter(x, scale, axis, block, i).astype(working)
        offset = 0 if zero is None else _parameter(x, zero, axis, block, i)
        return saturated(te.round(wide(steps)), offset, dtype)

    return tabulate(x.shape, element, "quantize")


@converts("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Dtype = None,
) -> Tensor:
    dtype = output_dtype or scale.dtype
    if known := _known(scale, zero, axis, block_size):
        return ops.dequantize(x, known, dtype)
    return dequantize_by(x, scale, zero, axis, block_size, dtype)


@built_in(inputs=3)
def dequantize_by(
    x: Operand,
    scale: Operand,
    zero: Operand | None = None,
    axis: int = 1,
    block: int = 0,
    dtype: str = "float32",
) -> Tensor:
    def element(*i: Any) -> Any:
        offset = 0 if zero is None else _parameter(x, zero, axis, block, i).astype("int32")
        steps = (x[i].astype("int32") - offset).astype("float32")
        return (steps * wide(_parameter(x, scale, axis, block, i))).astype(dtype)

    return tabulate(x.shape, element, "dequantize")


@converts("QLinearConv")
def _qlinear_conv(
    x: Tensor,
    x_scale: Static,
    x_zero: Static,
    weights: Tensor,
    w_scale: Static,
    w_zero: Static,
    y_scale: Static,
    y_zero: Static,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    node: Context,
) -> Tensor:
    check_window(weights, kernel_shape)
    count = max(len(listed(w_scale)), len(listed(w_zero)))
    scales = listed(w_scale) * (count if len(listed(w_scale)) == 1 else 1)
    return ops.quantized_conv(
        x,
        weights,
        bias,
        input_quantization=ops.Quantization(x_scale, x_zero),
        weight_quantization=ops.Quantization(
            scales, w_zero, 0 if count > 1 else None, symmetric=False
        ),
        output_quantization=ops.Quantization(y_scale, y_zero),
        output_dtype=node.input_dtypes[7],
        groups=group,
        **geometry(auto_pad, pads, strides, dilations),
    )


def _aligned(values: Tensor, trailing: int) -> Tensor:
    """A row of scales or zero points lies along the axis that has so many after it."""
    if all(same(extent, 1) for extent in values.shape):
        shape: tuple[int, ...] = ()
    elif values.ndim == 1 and trailing:
        shape = (-1, *[1] * trailing)
    else:
        return values
    known = value_of(values)
    return (
        ops.reshape(values, shape) if known is None else holding(known.reshape(shape), values.name)
    )


def aligned_zero(zero: Tensor | None, trailing: int) -> Zero:
    if zero is None:
        return 0
    known = value_of(zero := _aligned(zero, trailing))
    return zero if known is None else as_zero(known)


@converts("MatMulInteger")
def _matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return integer_matmul(a, b, aligned_zero(a_zero, 1), aligned_zero(b_zero, 0))


def requantized(
    sums: Tensor, a_scale: Tensor, b_scale: Tensor, y_scale: Tensor | None, y_zero: Tensor | None
) -> Tensor:
    """The sums of a matrix product as floats; or given a scale, as quantized values."""
    a, b, y = (
        x and ops.cast(_aligned(x, n), "float32")
        for x, n in ((a_scale, 1), (b_scale, 0), (y_scale, 1))
    )
    factor = ops.multiply(a, b) if y is None else ops.divide(ops.multiply(a, b), y)
    steps = ops.multiply(ops.cast(sums, "float32"), factor)
    return steps if y_zero is None else saturate(steps, aligned_zero(y_zero, 1), dtype=y_zero.dtype)


@converts("QLinearMatMul")
def _qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    return requantized(_matmul_integer(a, b, a_zero, b_zero), a_scale, b_scale, y_scale, y_zero)


@converts("ConvInteger")
def _conv_integer(
    x: Tensor,
    weights: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
) -> Tensor:
    check_window(weights, kernel_shape)
    zeros = aligned_zero(x_zero, 0), aligned_zero(w_zero, weights.ndim - 1)
    steps = geometry(auto_pad, pads, strides, dilations)
    return integer_conv(x, weights, *zeros, groups=group, **steps)


@converts("DynamicQuantizeLinear")
def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    scale, zero = covering_quantization(x)
    return quantize_by(x, scale, zero), scale, zero
