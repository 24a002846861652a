"""The operators that integer networks are made of, beside `quantize` and `dequantize`.

A product takes its operands as they are stored, with their zero points, and gives exact sums:

    sums = Σ (x - x_zero) * (w - w_zero)    in int32

The subtractions are part of its formula. As nodes of their own they would be folded, or stored
between layers, at four bytes for each one. A zero point is an int, or a tensor that broadcasts.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from te import lang, ops
from te.lang.dtypes import Array
from te.lang.tensor import Tensor
from te.operator.definition import Descriptors, Tactic
from te.ops import winograd
from te.ops.base import BuiltIn, Operand, built_in
from te.ops.checks import expect_dtype
from te.ops.convolution import Convolution, winograd_tactics
from te.ops.elementwise import broadcast
from te.ops.formulas import ceil_div, expect_broadcast, reduce_axes, replaced, smaller, tabulate
from te.ops.layouts import AxisOrder
from te.ops.quantization import PLAIN_ZERO_POINTS, QUANTIZED, centred, saturated
from te.ops.transposed import transposed_sums
from te.ops.windows import Padding, PerAxis
from tuner.network.graph.constants import holding

BYTES = ("uint8", "int8")
# The values of `sum_bits` that allow another tactic. With few of them, most layers are alike.
SUM_BITS = (26, 30)
Zero = Tensor | int

_both_ends = lang.comm_reducer(
    lambda a, b: (lang.min(a[0], b[0]), lang.max(a[1], b[1])),
    lambda *_: (math.inf, -math.inf),
    "range",
)


def as_zero(values: Array) -> Zero:
    """Known zero points in their simplest form. Only plain ones make a layer unlike others."""
    if not values.size or (values != values.flat[0]).any():
        return holding(values, "zero_point")
    only = int(values.flat[0])
    return (
        only if only in PLAIN_ZERO_POINTS else holding(np.array(only, values.dtype), "zero_point")
    )


def _centred(role: str, x: Tensor, zero: Any, dtype: str = "int32") -> Tensor:
    expect_dtype(role, x, QUANTIZED)
    if isinstance(zero, Tensor):
        expect_broadcast("zero point", zero, x.shape)
    return broadcast(lambda value, z: centred(value, z, dtype), f"{x.name}.centred", x, zero)


@built_in(inputs=4)
def integer_matmul(
    a: Operand,
    b: Operand,
    a_zero: Operand | float = 0,
    b_zero: Operand | float = 0,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    run: int | None = None,
) -> Tensor:
    """With a `run`, only so many terms are summed in int32, and those sums in float64.

    That is exact too, and does not wrap around at any length. It is for matrices, not vectors.
    """
    left, right = _centred("a", a, a_zero), _centred("b", b, b_zero)
    if run:
        left, right = _in_runs(left, -1 - transpose_a, run), _in_runs(right, -2 + transpose_b, run)
    sums = ops.matmul(left, right, transpose_a=transpose_a, transpose_b=transpose_b)
    if not run:
        return sums
    r = lang.reduce_axis((0, sums.shape[-3]), name="run")

    def total(*i: Any) -> Any:
        return lang.sum(sums(*i[:-2], r, *i[-2:]).astype("float64"), axis=r)

    return tabulate([*sums.shape[:-3], *sums.shape[-2:]], total, "total")


def _in_runs(x: Tensor, depth: int, run: int) -> Tensor:
    """Each matrix as a batch of them, cut along one of its axes. Zeros fill up the last."""
    terms, axis = x.shape[depth], x.ndim + depth

    def element(*i: Any) -> Any:
        term = i[-3] * run + i[depth]
        return lang.if_then_else(term < terms, x[replaced([*i[:-3], *i[-2:]], axis, term)], 0)

    *batch, rows, columns = replaced(x.shape, axis, smaller(terms, run))
    return tabulate([*batch, ceil_div(terms, run), rows, columns], element, f"{x.name}.runs")


def _convolve(
    filtering: winograd.Filtering | None,
    x: Tensor,
    weights: Tensor,
    x_zero: Any,
    w_zero: Any,
    sum_bits: int,
    **geometry: Any,
) -> Tensor:
    dtype = "int16" if filtering else "int32"
    operands = _centred("input", x, x_zero, dtype), _centred("weights", weights, w_zero, dtype)
    sums = Convolution.of(*operands, None, **geometry).sums_by(filtering)
    return AxisOrder(geometry["layout"]).stored(sums)


def _exact_tactics(operator: BuiltIn, inputs: Descriptors) -> Sequence[Tactic]:
    exact = functools.partial(winograd.WholeFiltering.within, operator.attributes["sum_bits"])
    return winograd_tactics(operator, inputs, _convolve, exact)


@built_in(inputs=4, alternatives=_exact_tactics)
def integer_conv(
    x: Operand,
    weights: Operand,
    x_zero: Operand | float = 0,
    w_zero: Operand | float = 0,
    *,
    strides: PerAxis = 1,
    padding: Padding = 0,
    dilations: PerAxis = 1,
    groups: int = 1,
    layout: str | None = None,
    weight_layout: str | None = None,
    sum_bits: int = 32,
) -> Tensor:
    """`sum_bits` is a promise that every sum fits so many bits, with its sign."""
    steps: Any = {"strides": strides, "padding": padding, "dilations": dilations, "groups": groups}
    steps |= {"layout": layout, "weight_layout": weight_layout}
    return _convolve(None, x, weights, x_zero, w_zero, sum_bits, **steps)


@built_in(inputs=4)
def integer_conv_transpose(
    x: Operand,
    weights: Operand,
    x_zero: Operand | float = 0,
    w_zero: Operand | float = 0,
    *,
    strides: PerAxis = 1,
    padding: Padding = 0,
    dilations: PerAxis = 1,
    groups: int = 1,
    output_padding: PerAxis = 0,
    output_size: PerAxis | None = None,
    layout: str | None = None,
    weight_layout: str | None = None,
) -> Tensor:
    operands = _centred("input", x, x_zero), _centred("weights", weights, w_zero)
    steps: Any = {"strides": strides, "padding": padding, "dilations": dilations, "groups": groups}
    steps |= {"output_padding": output_padding, "output_size": output_size}
    sums = transposed_sums(*operands, None, **steps, layout=layout, weight_layout=weight_layout)
    return AxisOrder(layout).stored(sums)


PRODUCTS: tuple[Callable[..., Tensor], ...] = integer_matmul, integer_conv, integer_conv_transpose


@built_in(inputs=2, is_elementwise=True)
def saturate(steps: Operand, zero: Operand | float = 0, *, dtype: str) -> Tensor:
    """`quantize` of floats that are in steps of the scale already."""
    return broadcast(lambda x, z: saturated(lang.round(x), z, dtype), "saturate", steps, zero)


@built_in()
def covering_quantization(x: Operand) -> tuple[Tensor, Tensor]:
    """The scale and the zero point with which uint8 just covers a tensor's values, and 0."""
    expect_dtype("input", x, ["float32"])
    axes = reduce_axes(x.shape or (1,))
    value = x(*axes[: x.ndim])
    low, high = lang.compute((), lambda: _both_ends((value, value), axis=axes), "range")
    scale, zero = lang.compute((), lambda: covering(low(), high()), "quantization")
    return scale, zero


def covering(low: Any, high: Any) -> tuple[Any, Any]:
    """Their formulas, given the least value and the greatest."""
    least, greatest = lang.min(low, 0), lang.max(high, 0)
    scale = lang.if_then_else(greatest == least, 1.0, (greatest - least) / 255)
    return scale, lang.round(-least / scale).astype("uint8")
