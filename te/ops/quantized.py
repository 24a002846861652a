"""Convolution of quantized tensors, and the requantization of its sums.

An integer `q` stands for `(q - z) * s`. With the zero points taken out, a convolution is a sum of
integers, and one multiplier brings that to the output's scale:

    total  = bias + Σ (x - zx) * (w - zw)
    output = saturate(round(total * μ) + zy),  where μ = sx * sw / sy

The scheme is that of Jacob et al., "Quantization and Training of Neural Networks for Efficient
Integer-Arithmetic-Only Inference" (2018). Runtimes differ in how they round the product, and a
model should give the very integers that it gives at home. With μ = 1/4:

    total      -6  -2   1   2   5   6  10
    "onnx"     -2   0   0   0   1   2   2    in float32, with ties to even
    "armnn"    -2  -1   0   1   1   2   3    summed as real numbers, with ties away from zero
    "tflite"   -2  -1   1   1   2   2   3    in fixed point, which rounds twice
"""

from __future__ import annotations

import itertools
import math
import traceback
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from te import lang
from te.lang import ConstantOp, Tensor, dtypes
from te.lang.dtypes import Array
from te.lang.formats import spelled_dimensions
from te.ops.base import Operand, built_in
from te.ops.checks import called, either, expect, expect_choice, expect_dtype
from te.ops.convolution import Convolution
from te.ops.formulas import tabulate
from te.ops.layouts import AxisOrder
from te.ops.quantization import (
    QUANTIZED,
    Quantization,
    centred,
    check_axis,
    check_per_tensor,
    check_values,
    expect_quantization,
    round_half_away,
    saturated,
    table,
    zero_point,
)
from te.ops.windows import Padding, PerAxis

CONVENTIONS = ("onnx", "armnn", "tflite")

_BIAS_SCALE_TOLERANCE = 1e-4
# A bias scale this close to the sums' differs only by having been rounded to float32.
_SAME_SCALE = 1e-6
# Sums that are scaled up to 2 to this power saturate every output dtype.
_SATURATING_BITS = 19


class QuantizationWarning(UserWarning):
    """A bias has another scale than the sums that it is added to. It is honoured all the same.

    The sums' scale is the input's times the weights'. A difference of up to 1e-4 passes in silence.

    Examples:
        >>> import warnings
        >>> one, x = te.ops.Quantization(1.0), np.ones((1, 1, 1), "int8")
        >>> scheme = {f"{role}_quantization": one for role in ("input", "weight", "output")}
        >>> scheme["bias_quantization"] = te.ops.Quantization(2.0)
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     Y = te.ops.quantized_conv(x, x, np.array([10], "int32"), **scheme)
        >>> te.evaluate(Y).item(), caught[0].category.__name__
        (21, 'QuantizationWarning')
    """


class Scheme(NamedTuple):
    """How each tensor of a convolution is quantized. Per-axis values go by output channel."""

    input: Quantization
    weights: Quantization
    bias: Quantization | None
    output: Quantization

    @property
    def sum_scales(self) -> Array:
        return np.asarray(self.input.scales[0] * np.array(self.weights.scales))

    @property
    def bias_scales(self) -> Array:
        return np.array(self.bias.scales) if self.bias else self.sum_scales


@built_in(inputs=3)
def quantized_conv(
    x: Operand,
    weights: Operand,
    bias: Operand | None = None,
    *,
    input_quantization: Quantization,
    weight_quantization: Quantization,
    output_quantization: Quantization,
    bias_quantization: Quantization | None = None,
    rounding: str = "onnx",
    output_dtype: npt.DTypeLike | None = None,
    strides: PerAxis = 1,
    padding: Padding = 0,
    dilations: PerAxis = 1,
    groups: int = 1,
    layout: str | None = None,
    weight_layout: str | None = None,
) -> Tensor:
    """`conv` of quantized tensors. No sum wraps around, and the result saturates.

    Args:
        x: An image of 8- or 16-bit integers, `(N, C, *spatial)`.
        weights: `(O, C / groups, *window)`, of 8- or 16-bit integers.
        bias: `(O,)` in int32, or None.
        input_quantization: That of `x`, per tensor.
        weight_quantization: That of the weights, per tensor or per output channel.
        output_quantization: That of the result, per tensor.
        bias_quantization: That of the bias. By default its scale is the input's times the
            weights'.
        rounding: Whose rounding to follow: `"onnx"`, `"armnn"` or `"tflite"`.
        output_dtype: An integer of 8 or 16 bits. By default that of `x`.
        strides: As in `conv`.
        padding: As in `conv`. It is filled with the zero point.
        dilations: As in `conv`.
        groups: As in `conv`.
        layout: As in `conv`.
        weight_layout: As in `conv`.

    Returns:
        `(N, O, *spatial)`, quantized.

    Raises:
        OperatorError: The shapes, the dtypes or the quantizations do not fit.

    Examples:
        >>> Q = te.ops.Quantization
        >>> Y = te.ops.quantized_conv(
        ...     np.array([[[130, 140]]], "uint8"),  # 1.0 and 6.0
        ...     np.array([[[1, 1]]], "int8"),
        ...     input_quantization=Q(0.5, 128),
        ...     weight_quantization=Q(1.0),
        ...     output_quantization=Q(0.25),
        ... )
        >>> te.evaluate(Y).tolist()  # 7.0
        [[[28]]]
    """
    dtype = x.dtype if output_dtype is None else dtypes.canonical(output_dtype)
    expect_dtype("input", x, QUANTIZED)
    expect_dtype("weights", weights, QUANTIZED)
    expect(dtype in QUANTIZED, "the dtype of the output", dtype, either(QUANTIZED))
    expect_choice("rounding", rounding, CONVENTIONS)
    steps: Any = {"strides": strides, "padding": padding, "dilations": dilations, "groups": groups}
    convolution = Convolution.of(
        x, weights, bias, **steps, layout=layout, weight_layout=weight_layout
    )
    scheme = Scheme(input_quantization, weight_quantization, bias_quantization, output_quantization)
    expect_complete(scheme)
    if bias is not None:
        expect_dtype("bias", bias, ["int32"])
        check_bias(bias, scheme)
    axis = list(spelled_dimensions(weight_layout or "O")).index("O")
    filters = convolution.weights.shape[0]
    check_scheme("quantized_conv", scheme, x, weights, axis, filters, bias, dtype)
    result = quantized_result(convolution, bias, scheme, rounding, dtype, "quantized_conv")
    return AxisOrder(layout).stored(result)


def expect_complete(scheme: Scheme) -> None:
    expect_quantization("input_quantization", scheme.input)
    expect_quantization("weight_quantization", scheme.weights)
    expect_quantization("output_quantization", scheme.output)
    if scheme.bias is not None:
        expect_quantization("bias_quantization", scheme.bias)


def check_scheme(
    operator: str,
    scheme: Scheme,
    x: Tensor,
    weights: Tensor,
    axis: int,
    filters: int,
    bias: Tensor | None,
    dtype: str,
) -> None:
    """Per-axis values lie along the filters, which `axis` of the weights counts; all are valid."""
    shape = [filters if n == axis else extent for n, extent in enumerate(weights.shape)]
    check_per_tensor(called("input", x), scheme.input)
    check_per_tensor("the output", scheme.output)
    check_axis(called("weights", weights), scheme.weights, axis, shape)
    check_values(called("input", x), scheme.input, x.dtype)
    check_values(called("weights", weights), scheme.weights, weights.dtype)
    check_values("the output", scheme.output, dtype)
    if bias is not None and scheme.bias is not None:
        check_axis(called("bias", bias), scheme.bias, 0, bias.shape)
        check_values(called("bias", bias), scheme.bias, bias.dtype)
        warn_of_bias_scale(operator, bias, scheme)


def check_bias(bias: Tensor, scheme: Scheme) -> None:
    """Its zero point is 0, and it has as many scales as the weights."""
    if scheme.bias is None:
        return
    subject = called("bias", bias)
    for zero in scheme.bias.zero_points:
        expect(zero == 0, f"the zero point of {subject}", zero, 0)
    count, wanted = len(scheme.bias.scales), len(scheme.weights.scales)
    expect(count == wanted, f"the number of scales of {subject}", count, f"the weights' {wanted}")


def warn_of_bias_scale(operator: str, bias: Tensor, scheme: Scheme) -> None:
    gaps = np.abs(scheme.bias_scales - scheme.sum_scales)
    if (differs := gaps > _BIAS_SCALE_TOLERANCE).any():
        n = differs.argmax()
        warnings.warn(
            f"{operator}: scale {n} of {called('bias', bias)} is {scheme.bias_scales[n]:g}, "
            f"expected {scheme.sum_scales[n]:g}, the input's times the weights'; it is kept",
            QuantizationWarning,
            stacklevel=_frames_inside_te(),
        )


def quantized_result(
    convolution: Convolution,
    bias: Tensor | None,
    scheme: Scheme,
    rounding: str,
    dtype: str,
    name: str,
) -> Tensor:
    """The quantized output. Zero points are subtracted before padding, so that it is real zero."""
    x, weights = convolution.x, convolution.weights
    terms = math.prod(weights.shape[1:])
    bound = math.prod(2 ** (8 * dtypes.size_of(tensor.dtype)) - 1 for tensor in (x, weights))
    largest = terms * bound if isinstance(terms, int) else 2**62
    wide = "int32" if largest < 2**31 else "int64"

    def operand(tensor: Tensor, quantization: Quantization) -> Tensor:
        def element(*i: Any) -> Any:
            steps = centred(tensor[i], zero_point(quantization.zero_points, i[0], tensor.dtype))
            if rounding != "armnn":
                return steps
            return steps.astype("float32") * table(quantization.scales, i[0], "float32", "scale")

        return tabulate(tensor.shape, element, f"{tensor.name}.centred")

    operands = convolution._replace(
        x=operand(x, scheme.input), weights=operand(weights, scheme.weights)
    )
    sums = operands.sums(None if rounding == "armnn" else wide)
    if rounding != "armnn" and bias is not None:
        bias = _in_steps_of_the_sums(bias, scheme)
        known = bias.op.value.astype(np.int64) if isinstance(bias.op, ConstantOp) else 2**52
        largest += int(np.abs(known).max(initial=0))

    def element(n: Any, c: Any, *at: Any) -> Any:
        convention = {"onnx": _onnx, "armnn": _arm_nn, "tflite": _tflite}[rounding]
        steps = convention(sums(n, c, *at), None if bias is None else bias[c], c, scheme, largest)
        return saturated(steps, zero_point(scheme.output.zero_points, 0, dtype), dtype)

    return tabulate(sums.shape, element, name)


def _in_steps_of_the_sums(bias: Tensor, scheme: Scheme) -> Tensor:
    ratios = scheme.bias_scales / scheme.sum_scales
    ratios = np.where(np.abs(ratios - 1) < _SAME_SCALE, 1, ratios)
    if (ratios == 1).all():
        return bias

    def element(c: Any) -> Any:
        steps = lang.round(bias[c].astype("float64") * table(ratios, c, "float64", "ratio"))
        return lang.clip(steps, -(2.0**52), 2.0**52).astype("int64")

    return tabulate(bias.shape, element, f"{bias.name}.rescaled")


def _onnx(total: Any, bias: Any, channel: Any, scheme: Scheme, largest: int) -> Any:
    """One product in float32, with ties to even."""
    x, w, y = (
        np.array(q.scales, np.float32) for q in (scheme.input, scheme.weights, scheme.output)
    )
    if bias is not None:
        # float64 is exact here, and has the vector conversions that int64 lacks.
        exact = "int32" if largest < 2**31 else "float64"
        total = total.astype(exact) + bias.astype(exact)
    return lang.round(total.astype("float32") * table(x * w / y, channel, "float32", "multiplier"))


def _arm_nn(total: Any, bias: Any, channel: Any, scheme: Scheme, largest: int) -> Any:
    """The sum is a real number already. It is divided by the scale, with ties away from zero."""
    if bias is not None:
        total += bias.astype("float32") * table(scheme.bias_scales, channel, "float32", "scale")
    return round_half_away(total / table(scheme.output.scales, 0, "float32", "scale"))


def _tflite(total: Any, bias: Any, channel: Any, scheme: Scheme, largest: int) -> Any:
    """A 31-bit fixed-point multiplier and a shift, each with its own rounding."""
    fractions, exponents = np.frexp(scheme.sum_scales / scheme.output.scales[0])
    fixed = np.floor(fractions * 2**31 + 0.5).astype(np.int64)
    fixed, exponents = np.where(fixed == 2**31, 2**30, fixed), exponents + (fixed == 2**31)
    left = np.clip(exponents, 0, _SATURATING_BITS).astype(np.int64)
    right = np.clip(-exponents, 0, 62).astype(np.int64)

    def column(values: Array, name: str) -> Any:
        return table(values, channel, "int64", name)

    total = total.astype("int64") if bias is None else total.astype("int64") + bias.astype("int64")
    if left.any():
        limit = column(np.where(left, 1 << _SATURATING_BITS - left, 2**62), "limit")
        total = lang.clip(total, -limit, limit) << column(left, "left_shift")
    multiplier = column(fixed, "multiplier")
    if largest < 2**32:
        high = (total * multiplier + 2**30) >> 31
    else:  # in two halves, since the whole product would not fit 64 bits
        high = (total >> 31) * multiplier + (((total & 2**31 - 1) * multiplier + 2**30) >> 31)
    size = (lang.abs(high) + column((1 << right) >> 1, "half")) >> column(right, "right_shift")
    return lang.if_then_else(high < 0, -size, size)


def _frames_inside_te() -> int:
    """The stack level of the user's call."""
    package, frames = Path(__file__).parents[1], reversed(traceback.extract_stack()[:-1])
    inside = itertools.takewhile(lambda x: Path(x.filename).is_relative_to(package), frames)
    return 1 + len(list(inside))
