"""Integers that stand for real numbers: `real = (q - zero_point) * scale`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from te import lang
from te.errors import DeclarationError
from te.lang import Tensor, dtypes
from te.lang.dtypes import Array
from te.ops.base import Operand, built_in
from te.ops.checks import (
    axis_of,
    called,
    expect,
    expect_choice,
    expect_dtype,
    expect_extent,
    is_whole,
)
from te.ops.formulas import tabulate

QUANTIZED = ("uint8", "int8", "uint16", "int16")
# The zero points of bytes that stand for unsigned or symmetric values. Instructions assume those.
PLAIN_ZERO_POINTS = (0, 128, -128)


@dataclass(frozen=True, init=False, repr=False)
class Quantization:
    """How integers stand for real numbers: `real = (q - zero_point) * scale`.

    Args:
        scale: One for the whole tensor, or one for each index along `axis`.
        zero_point: The integer that stands for 0. Likewise one, or one for each index.
        axis: The axis that several scales lie along.
        symmetric: A promise that the zero point is 0. Unless it is given, `depthwise_conv` takes
            int16 and per-axis int8 to be symmetric.

    Attributes:
        scales: The scales, as a tuple even if there is one.
        zero_points: The zero points, likewise.

    Raises:
        DeclarationError: The scales or the zero points are not one number or a row of them.

    Examples:
        >>> te.ops.Quantization([0.5, 0.25], axis=0)
        Quantization([0.5, 0.25], 0, axis=0)
    """

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None
    symmetric: bool | None

    def __init__(
        self,
        scale: npt.ArrayLike,
        zero_point: npt.ArrayLike = 0,
        axis: int | None = None,
        *,
        symmetric: bool | None = None,
    ) -> None:
        expect(axis is None or is_whole(axis), "the axis of a Quantization", repr(axis), "an int")
        vars(self).update(  # past the guard of a frozen class
            scales=_numbers("scale", scale, "numbers", np.float64),
            zero_points=_numbers("zero_point", zero_point, "whole numbers", np.int64),
            axis=None if axis is None else int(axis),
            symmetric=symmetric,
        )

    @property
    def is_per_axis(self) -> bool:
        """Whether its values vary along an axis, instead of serving the whole tensor.

        Examples:
            >>> te.ops.Quantization(0.5, 128).is_per_axis
            False
        """
        return self.axis is not None or len(self.scales) > 1 or len(self.zero_points) > 1

    def __repr__(self) -> str:
        options = {"axis": self.axis, "symmetric": self.symmetric}
        given = [f"{name}={value}" for name, value in options.items() if value is not None]
        return f"Quantization({', '.join([shown(self.scales), shown(self.zero_points), *given])})"


def shown(values: Sequence[float]) -> str:
    listed = ", ".join(map(str, values if len(values) <= 4 else [*values[:3], "..."]))
    return listed if len(values) == 1 else f"[{listed}]"


def _numbers(name: str, value: npt.ArrayLike, kind: str, dtype: Any) -> tuple[Any, ...]:
    try:
        given = np.squeeze(np.asarray(value))
        with np.errstate(invalid="ignore"):
            array = given.astype(dtype)
        is_valid = given.dtype.kind not in "USO" and np.array_equal(array, given, equal_nan=True)
    except (TypeError, ValueError):
        is_valid = False
    if not (is_valid and array.size and array.ndim <= 1):
        raise DeclarationError(
            f"the {name} of a Quantization is {value!r}, expected one or a row of {kind}"
        )
    return tuple(array.reshape(-1).tolist())


def expect_quantization(name: str, value: object) -> None:
    expect(isinstance(value, Quantization), name, repr(value), "a te.ops.Quantization")


def check_values(subject: str, quantization: Quantization, dtype: str) -> None:
    """Scales are finite and positive, in float32 too, and zero points fit the dtype."""
    with np.errstate(over="ignore"):
        narrow = np.array(quantization.scales, np.float32)
    for n in np.flatnonzero(~(np.isfinite(narrow) & (narrow > 0))):
        expect(False, f"scale {n} of {subject}", quantization.scales[n], "finite and positive")
    low, high = (0, 0) if quantization.symmetric else dtypes.integer_range(dtype)
    for zero in dict.fromkeys(quantization.zero_points):
        wanted = f"from {low} to {high}" if high else "0, since it is symmetric"
        expect(low <= zero <= high, f"the zero point of {subject}", zero, wanted)


def check_axis(subject: str, quantization: Quantization, axis: int, shape: Sequence[Any]) -> None:
    """Per-axis values lie along `axis`, and there is one for each index."""
    if not quantization.is_per_axis:
        return
    given = quantization.axis
    expect(given in (axis, axis - len(shape)), f"the quantization axis of {subject}", given, axis)
    count = len(quantization.scales)
    expect_extent(f"the number of scales of {subject}", count, shape[axis])
    zeros = len(quantization.zero_points)
    expect(zeros in (1, count), f"the number of zero points of {subject}", zeros, f"1 or {count}")


def check_per_tensor(subject: str, quantization: Quantization) -> None:
    is_whole_tensor = not quantization.is_per_axis
    expect(is_whole_tensor, f"the quantization of {subject}", quantization, "per tensor")


def table(values: Sequence[float] | Array, index: Any, dtype: str, name: str) -> Any:
    """`values[index]`, or the only value. As data, they leave layers of one shape alike."""
    column = lang.constant(np.asarray(values).reshape(-1), dtype, name=name)
    return column[index if len(values) > 1 else 0]


def zero_point(zeros: Sequence[int], index: Any, dtype: str) -> Any:
    """As `table`, but a plain zero point is an int, so that a schedule can rely on its value."""
    if len(set(zeros)) > 1:
        return table(zeros, index, dtype, "zero_point")
    return zeros[0] if zeros[0] in PLAIN_ZERO_POINTS else table(zeros[:1], 0, dtype, "zero_point")


def centred(value: Any, zero: Any, dtype: str = "int32") -> Any:
    """A quantized value less its zero point, which may be an int."""
    if isinstance(zero, int):
        return value.astype(dtype) - zero if zero else value.astype(dtype)
    return value.astype(dtype) - zero.astype(dtype)


def saturated(whole: Any, zero: Any, dtype: str) -> Any:
    """A whole number, which may be a float, plus a zero point, within a dtype."""
    if isinstance(zero, int):
        total = whole + zero if zero else whole
    else:
        total = whole + zero.astype(whole.dtype)
    if whole.dtype not in dtypes.FLOATS:  # the cast of a float saturates by itself
        total = lang.clip(total, *dtypes.integer_range(dtype))
    return total.astype(dtype)


def round_half_away(value: Any) -> Any:
    """Adding a half first would round up the float just below a half."""
    size = lang.abs(value)
    below = lang.floor(size)
    rounded = lang.if_then_else(size - below >= 0.5, below + 1, below)
    return lang.if_then_else(value < 0, -rounded, rounded)


@built_in()
def quantize(
    x: Operand, quantization: Quantization, dtype: npt.DTypeLike = "uint8", *, ties: str = "even"
) -> Tensor:
    """Floats as quantized integers: `saturate(round(x / scale) + zero_point)`.

    Args:
        x: A tensor or an array of floats.
        quantization: The scales and the zero points.
        dtype: An integer of 8 or 16 bits, or int32.
        ties: Where a half goes: to `"even"`, or `"away"` from zero.

    Returns:
        A tensor of `dtype`, of the same shape.

    Raises:
        OperatorError: A dtype is not supported, or the quantization does not fit the tensor.

    Examples:
        >>> halves = te.ops.Quantization(0.5, 128)
        >>> te.evaluate(te.ops.quantize(np.array([-1.0, 99.0]), halves)).tolist()
        [126, 255]
    """
    result = dtypes.canonical(dtype)
    expect_dtype("input", x)
    expect(result in (*QUANTIZED, "int32"), "dtype", result, "an integer of 8 or 16 bits, or int32")
    expect_choice("ties", ties, ("even", "away"))
    axis = _checked_axis(x, quantization, result)
    working = "float64" if x.dtype == "float64" else "float32"

    def element(*i: Any) -> Any:
        along = 0 if axis is None else i[axis]
        steps = x[i].astype(working) / table(quantization.scales, along, working, "scale")
        whole = lang.round(steps) if ties == "even" else round_half_away(steps)
        zero = zero_point(quantization.zero_points, along, result)
        return saturated(whole.astype("float64") if result == "int32" else whole, zero, result)

    return tabulate(x.shape, element, "quantize")


@built_in()
def dequantize(x: Operand, quantization: Quantization, dtype: npt.DTypeLike = "float32") -> Tensor:
    """Quantized integers as floats: `(x - zero_point) * scale`.

    Args:
        x: Integers of 8 or 16 bits, or int32.
        quantization: Their scales and zero points.
        dtype: A float dtype.

    Returns:
        A tensor of `dtype`, of the same shape.

    Raises:
        OperatorError: A dtype is not supported, or the quantization does not fit the tensor.

    Examples:
        >>> halves = te.ops.Quantization(0.5, 128)
        >>> te.evaluate(te.ops.dequantize(np.array([126, 131], "uint8"), halves)).tolist()
        [-1.0, 1.5]
    """
    result = dtypes.canonical(dtype)
    expect_dtype("input", x, (*QUANTIZED, "int32"))
    expect(result in dtypes.FLOATS, "dtype", result, "a float dtype")
    axis, working = _checked_axis(x, quantization, x.dtype), dtypes.accumulator(result)
    exact = "int64" if x.dtype == "int32" and any(quantization.zero_points) else "int32"

    def element(*i: Any) -> Any:
        along = 0 if axis is None else i[axis]
        steps = centred(x[i], zero_point(quantization.zero_points, along, x.dtype), exact)
        scale = table(quantization.scales, along, working, "scale")
        return (steps.astype(working) * scale).astype(result)

    return tabulate(x.shape, element, "dequantize")


def _checked_axis(x: Tensor, quantization: Quantization, dtype: str) -> int | None:
    expect_quantization("quantization", quantization)
    check_values(called("input", x), quantization, dtype)
    if not quantization.is_per_axis:
        return None
    axis = axis_of(x, quantization.axis, f"the quantization axis of {called('input', x)}")
    check_axis(called("input", x), quantization, axis, x.shape)
    return axis
