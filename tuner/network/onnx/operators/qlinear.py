"""The quantized operators that ONNX Runtime adds to the standard, in the domain `com.microsoft`.

Most are defined as a float operator between `DequantizeLinear` and `QuantizeLinear`, and are
imported as just that. So the QOperator and QDQ forms of a model become the same graph.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from te import ops
from te.lang.tensor import Tensor
from te.ops.checks import axis_of, expect, expect_dtype, expect_rank, same
from te.ops.formulas import expect_broadcast
from tuner.network.graph.integers import BYTES, integer_matmul
from tuner.network.onnx.operators.quantization import (
    aligned_zero,
    dequantize,
    quantize,
    quantize_dynamically,
    requantized,
)
from tuner.network.onnx.operators.windows import AutoPad, Ints, geometry
from tuner.network.onnx.registry import converts

Flag = Literal[0, 1]

_UNARY, _BINARY = "T S T? S T? -> T", "T S T? T S T? S T? -> T"


def real_values(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    expect_dtype("input", x, BYTES)
    return dequantize(x, _one("scale", scale), zero and _one("zero point", zero))


def _like(x: Tensor, real: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """`real`, quantized to the dtype of `x`."""
    zero = zero and _one("zero point", zero)
    return quantize(real, _one("scale", scale), zero, output_dtype=x.dtype)


def _one(role: str, value: Tensor) -> Tensor:
    is_one = all(same(extent, 1) for extent in value.shape)
    expect(is_one, f"the shape of the {role} '{value.name}'", value.shape, "one element")
    return value


def _layout(x: Tensor, channels_last: int) -> str | None:
    expect_rank("input", x, 3, 5)
    return f"N{'DHW'[5 - x.ndim :]}C" if channels_last else None


@converts("com.microsoft.QuantizeLinear", "S S T? -> T")
def _quantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1) -> Tensor:
    return quantize(x, scale, zero, axis=axis)


@converts("com.microsoft.DequantizeLinear", "T S T? -> S")
def _dequantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1) -> Tensor:
    return dequantize(x, scale, zero, axis=axis)


def _register_binary(op_type: str, function: Callable[..., Tensor]) -> None:
    @converts(f"com.microsoft.{op_type}", _BINARY)
    def convert(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        y_scale: Tensor,
        y_zero: Tensor | None = None,
    ) -> Tensor:
        real = function(real_values(a, a_scale, a_zero), real_values(b, b_scale, b_zero))
        return _like(a, real, y_scale, y_zero)


_register_binary("QLinearAdd", ops.add)
_register_binary("QLinearMul", ops.multiply)


@converts("com.microsoft.QLinearSigmoid", _UNARY)
def _sigmoid(
    x: Tensor, x_scale: Tensor, x_zero: Tensor | None, y_scale: Tensor, y_zero: Tensor | None = None
) -> Tensor:
    return _like(x, ops.sigmoid(real_values(x, x_scale, x_zero)), y_scale, y_zero)


@converts("com.microsoft.QLinearLeakyRelu", _UNARY)
def _leaky_relu(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    return _like(x, ops.leaky_relu(real_values(x, x_scale, x_zero), alpha), y_scale, y_zero)


@converts("com.microsoft.QLinearSoftmax", "T S T? S T -> T")
def _softmax(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    opset: int,
    axis: int = -1,
) -> Tensor:
    """It is the `Softmax` of that opset, which before 13 takes in all the later axes."""
    axes = list(range(axis_of(x, axis), x.ndim))[: None if opset < 13 else 1]
    return _like(x, ops.softmax(real_values(x, x_scale, x_zero), axes), y_scale, y_zero)


@converts("com.microsoft.QLinearGlobalAveragePool", "T S T S T -> T")
def _global_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    channels_last: Flag = 0,
) -> Tensor:
    real = ops.global_average_pool(
        real_values(x, x_scale, x_zero), layout=_layout(x, channels_last)
    )
    return _like(x, real, y_scale, y_zero)


@converts("com.microsoft.QLinearAveragePool", _UNARY)
def _average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    kernel_shape: tuple[int, ...],
    auto_pad: AutoPad = "NOTSET",
    pads: Ints = None,
    strides: Ints = None,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    channels_last: Flag = 0,
) -> Tensor:
    real = ops.average_pool(
        real_values(x, x_scale, x_zero),
        kernel_shape,
        ceil_mode=bool(ceil_mode),
        count_include_pad=bool(count_include_pad),
        layout=_layout(x, channels_last),
        **geometry(auto_pad, pads, strides, None),
    )
    return _like(x, real, y_scale, y_zero)


@converts("com.microsoft.QLinearConcat", "S T ... -> T")
def _concat(y_scale: Tensor, y_zero: Tensor, *parts: Any, axis: int) -> Tensor:
    is_whole = parts and not len(parts) % 3 and all(x is not None for x in parts)
    wanted = "a tensor, a scale and a zero point for each part"
    expect(is_whole, "the number of inputs after the second", len(parts), wanted)
    reals = [real_values(*parts[n : n + 3]) for n in range(0, len(parts), 3)]
    return _like(y_zero, ops.concat(reals, axis), y_scale, y_zero)


@converts("com.microsoft.QLinearWhere", "B T S T T S T S T -> T")
def _where(
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    real = ops.where(condition, real_values(a, a_scale, a_zero), real_values(b, b_scale, b_zero))
    return _like(a, real, y_scale, y_zero)


@converts("com.microsoft.QGemm", "A S A B S B C? S? Y? -> Y")
def _gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """`c` is in steps of `alpha * a_scale * b_scale`. Without `y_scale`, the result is floats."""
    expect_rank("A", a, 2, 2)
    expect_rank("B", b, 2, 2)
    is_paired = (y_scale is None) == (y_zero is None)
    expect(is_paired, "what is given of y_scale and y_zero_point", "one", "both or neither")
    zeros = aligned_zero(_one("zero point", a_zero), 0), aligned_zero(b_zero, bool(transB))
    sums = integer_matmul(a, b, *zeros, transpose_a=bool(transA), transpose_b=bool(transB))
    if c is not None:
        expect_dtype("C", c, ["int32"])
        expect_broadcast("C", c, sums.shape)
        sums = ops.add(sums, c)
    a_scale = _one("scale", a_scale) if alpha == 1 else ops.multiply(_one("scale", a_scale), alpha)
    return requantized(sums, a_scale, b_scale, y_scale, y_zero)


@converts("com.microsoft.MatMulIntegerToFloat", "A B S S A? B? S? -> S")
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    sums = integer_matmul(a, b, aligned_zero(a_zero, 1), aligned_zero(b_zero, 0))
    real = requantized(sums, a_scale, b_scale, None, None)
    if bias is None:
        return real
    expect_broadcast("bias", bias, real.shape)
    return ops.add(real, bias)


@converts("com.microsoft.DynamicQuantizeMatMul", "S B S B? S? -> S")
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    integers, scale, zero = quantize_dynamically(a)
    return matmul_integer_to_float(integers, b, scale, b_scale, zero, b_zero, bias)
