"""Resizing: nearest, linear and cubic, along any axes.

Each output has a coordinate in the input. Doubling with "half_pixel" puts output `o` at

    (o + 1/2) / 2 - 1/2  =  (2 * o - 1) / 4,  so output 1 is 3/4 of input 0 and 1/4 of input 1.

A coordinate is kept as such an exact fraction of integers. Every target then picks the same
neighbours, and an index stays arithmetic that a schedule can reason about. Interpolation goes one
axis at a time, with a table of weights that is computed at build where the extents are known.

The conventions are those of ONNX's Resize. The cubic filter is from Keys, "Cubic Convolution
Interpolation for Digital Image Processing" (1981).
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from te import lang
from te.lang import Tensor, dtypes
from te.ops.base import Operand, built_in
from te.ops.checks import distinct_axes, expect, expect_choice, expect_dtype, per_axis, real, same
from te.ops.formulas import clamped, larger, mapped, replaced, simplified, smaller, tabulate
from te.ops.layouts import AxisOrder

_RADII = {"linear": 1, "cubic": 2}
# With more taps than this, a sum is a loop.
_WRITTEN_OUT_TAPS = 4
_WHOLE = (0.0, 1.0)


COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
NEAREST_MODES = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "ceil_if_shrinking")
ASPECTS = ("stretch", "not_larger", "not_smaller")

# A coordinate within one part in this many of a multiple of a half is taken to be on it.
_SNAP = 100_000
# Up to this denominator a scale times a length is exact in float32, so a length may be symbolic.
SIMPLE_DENOMINATOR = 64
FINE_DENOMINATOR = 2**24  # of a symbolic scale, which is then as precise as a float32
_ROI_STEPS = 2**30


class Stretch(NamedTuple):
    """An axis of `length` becomes one of `count`, at the scale `up / down`."""

    length: Any
    count: Any
    up: Any
    down: Any

    @property
    def scale(self) -> Fraction | None:
        is_known = isinstance(self.up, int) and isinstance(self.down, int)
        return Fraction(self.up, self.down) if is_known else None

    @property
    def changes_nothing(self) -> bool:
        return same(self.length, self.count) and same(self.up, self.down)


class Coordinate(NamedTuple):
    """Output `o` lies at `(step * o + start) / unit`."""

    step: Any
    start: Any
    unit: Any

    def numerator(self, output: Any) -> Any:
        return self.step * output + self.start

    def nearest(self, output: Any, mode: str) -> Any:
        twice, unit = 2 * self.numerator(output), 2 * self.unit
        slack = simplified(unit // _SNAP)
        if mode in ("floor", "round_prefer_ceil"):
            return (twice + slack + (0 if mode == "floor" else self.unit)) // unit
        return (twice - slack - (0 if mode == "ceil" else self.unit) + unit - 1) // unit


def by_scales(lengths: Sequence[Any], scales: Sequence[Any]) -> list[Stretch]:
    """Scales are float32, as is their product with a length: 10 × 0.7 is 7.

    An importer that has worked such a product out gives a pair, of the scale and the count. There
    the scale may be symbolic, in steps of 1 / `FINE_DENOMINATOR`.
    """
    found = []
    for length, scale in zip(lengths, scales, strict=True):
        given, count = scale if isinstance(scale, tuple) else (scale, None)
        if isinstance(given, lang.Expr) and count is not None:
            found.append(Stretch(length, count, larger(given, 1), FINE_DENOMINATOR))
            continue
        with np.errstate(over="ignore"):
            narrow = np.float32(real("a scale", given))
        expect(0 < narrow < math.inf, "a scale", given, "finite and positive")
        up, down = float(narrow).as_integer_ratio()
        if isinstance(length, int):
            count = math.floor(float(np.float32(length) * narrow)) if down > 1 else length * up
        elif count is None:
            wanted = f"a multiple of 1/{SIMPLE_DENOMINATOR}; or give sizes"
            expect(down <= SIMPLE_DENOMINATOR, f"the scale of extent {length}", given, wanted)
            count = simplified(length * up // down)
        found.append(Stretch(length, count, up, down))
    return found


def by_sizes(lengths: Sequence[Any], sizes: Sequence[Any], aspect: str) -> list[Stretch]:
    for length, size in zip(lengths, sizes, strict=True):
        if isinstance(simplified(size), int):
            per_axis("a size", size, 1, least=0)
        expect(not same(length, 0) or same(size, 0), "the size of an empty axis", size, 0)
    pairs = list(zip(lengths, map(simplified, sizes), strict=True))
    found = [Stretch(length, size, larger(size, 1), larger(length, 1)) for length, size in pairs]
    if aspect == "stretch":
        return found
    scales = [stretch.scale for stretch in found if stretch.scale is not None]
    expect(len(scales) == len(found), "aspect", repr(aspect), "'stretch', for symbolic extents")
    scale = min(scales) if aspect == "not_larger" else max(scales)
    half = Fraction(1, 2)
    return [Stretch(n, math.floor(n * scale + half), *scale.as_integer_ratio()) for n in lengths]


def coordinate(stretch: Stretch, mode: str, roi: tuple[float, float]) -> Coordinate:
    length, count, up, down = stretch
    gaps = larger(count - 1, 1)
    is_long = smaller(larger(count - 1, 0), 1)  # 0 if there is only one output
    match mode:
        case "half_pixel":
            parts = 2 * down, down - up, 2 * up
        case "half_pixel_symmetric":
            parts = 2 * down, down - up + length * up - count * down, 2 * up
        case "pytorch_half_pixel":
            parts = 2 * down, (down - up) * is_long, 2 * up
        case "align_corners":
            parts = length - 1, 0, gaps
        case "asymmetric":
            parts = down, 0, up
        case "tf_half_pixel_for_nn":
            # An axis that keeps its length is left alone, also if only the call shows that.
            parts = 2 * down, down * smaller(larger(up - down, down - up), 1), 2 * up
        case _:
            first, last = (round(float(np.float32(end)) * _ROI_STEPS) for end in roi)
            common = math.gcd(first, last, _ROI_STEPS)
            first, last, steps = first // common, last // common, _ROI_STEPS // common
            start = 2 * first * gaps + (last - first) * (1 - is_long)
            parts = (length - 1) * 2 * (last - first), (length - 1) * start, 2 * steps * gaps
    numbers = [simplified(part) for part in parts]
    if all(isinstance(number, int) for number in numbers):
        common = math.gcd(*numbers)
        numbers = [number // common for number in numbers]
        reach = 4 * (abs(numbers[0]) * count + abs(numbers[1]) + numbers[2])
        is_exact = not isinstance(reach, int) or reach < 2**63
        subject = f"the size that {length} is resized to"
        expect(is_exact, subject, count, "one with 64-bit coordinates")
    return Coordinate(*numbers)


class _Filter(NamedTuple):
    mode: str
    cubic_coefficient: float
    exclude_outside: bool
    antialias: bool

    def weight(self, t: Any) -> Any:
        """Of an input at distance `t`."""
        if self.mode == "linear":
            return lang.max(1 - t, 0)
        a = self.cubic_coefficient
        near, far = ((a + 2) * t - (a + 3)) * t * t + 1, a * (((t - 5) * t + 8) * t - 4)
        return lang.if_then_else(t <= 1, near, lang.if_then_else(t < 2, far, 0))


@built_in()
def resize(
    x: Operand,
    *,
    scales: float | Sequence[float] | None = None,
    sizes: Any = None,
    axes: int | Sequence[int] | None = None,
    mode: str = "nearest",
    coordinates: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coefficient: float = -0.75,
    exclude_outside: bool = False,
    antialias: bool = False,
    aspect: str = "stretch",
    roi: Sequence[float] | None = None,
    extrapolation_value: float = 0,
    layout: str | None = None,
) -> Tensor:
    """A tensor resampled to other extents, as by ONNX's Resize.

    `scales` or `sizes` is one number for every spatial axis, or a value for each spatial axis, for
    each of `axes`, or for all axes.

    Args:
        x: A tensor or an array.
        scales: The factors. An axis of `length` gets `floor(length * scale)` elements.
        sizes: The new extents, in place of `scales`.
        axes: The axes to resize, counted in channel-first order whatever the layout.
        mode: `"nearest"`, `"linear"` or `"cubic"`. Interpolated integers are rounded and
            saturated.
        coordinates: Where an output lies in the input: `"half_pixel"`,
            `"half_pixel_symmetric"`, `"pytorch_half_pixel"`, `"align_corners"`, `"asymmetric"`,
            `"tf_half_pixel_for_nn"` or `"tf_crop_and_resize"`.
        nearest_mode: `"round_prefer_floor"`, `"round_prefer_ceil"`, `"floor"`, `"ceil"` or
            `"ceil_if_shrinking"`.
        cubic_coefficient: The free parameter of the cubic filter.
        exclude_outside: Whether taps beyond the edge are dropped, instead of clamped to it.
        antialias: Whether to widen the filter when shrinking.
        aspect: `"stretch"`; or, for one scale on all axes, `"not_larger"` or `"not_smaller"`
            than `sizes`.
        roi: The region for `"tf_crop_and_resize"`, as fractions: all starts, then all ends.
        extrapolation_value: The result where that region leaves the input.
        layout: The order of the axes of `x` and of the result, such as `"NHWC"`.

    Returns:
        A tensor of the same rank and dtype.

    Raises:
        OperatorError: Both or neither of `scales` and `sizes` are given, an argument is not
            valid, or an option needs a scale that is symbolic.

    Examples:
        >>> x = np.array([[[0.0, 4.0]]])
        >>> te.evaluate(te.ops.resize(x, scales=2, mode="linear")).tolist()
        [[[0.0, 1.0, 3.0, 4.0]]]
    """
    expect_choice("mode", mode, ("nearest", *_RADII))
    expect_choice("coordinates", coordinates, COORDINATES)
    expect_choice("nearest_mode", nearest_mode, NEAREST_MODES)
    expect_choice("aspect", aspect, ASPECTS)
    given = [name for name, value in (("scales", scales), ("sizes", sizes)) if value is not None]
    expect(len(given) == 1, "what is given", given, "either scales or sizes")
    view = AxisOrder(layout)
    x = view.logical("input", x)
    along, amounts = _resized_axes(x, given[0], sizes if scales is None else scales, axes)
    lengths = [x.shape[axis] for axis in along]
    stretches = (
        by_sizes(lengths, amounts, aspect) if scales is None else by_scales(lengths, amounts)
    )
    crops = coordinates == "tf_crop_and_resize"
    regions = _regions(roi if crops else None, len(along))
    moved = {
        axis: (stretch, coordinate(stretch, coordinates, region))
        for axis, stretch, region in zip(along, stretches, regions, strict=True)
        if not (stretch.changes_nothing and region == _WHOLE)
    }
    if mode == "nearest" or not moved:
        y = _nearest(x, moved, nearest_mode)
    else:
        a = real("cubic_coefficient", cubic_coefficient)
        y = _interpolated(x, moved, _Filter(mode, a, exclude_outside, antialias))
    if crops:
        y = _extrapolated(y, moved, real("extrapolation_value", extrapolation_value))
    return view.stored(y)


@built_in()
def upsample(
    x: Operand,
    scales: float | Sequence[float],
    *,
    mode: str = "nearest",
    coordinates: str = "asymmetric",
    layout: str | None = None,
) -> Tensor:
    """A tensor enlarged as by ONNX's Upsample: `resize`, where nearest rounds down.

    Args:
        x: A tensor or an array.
        scales: Factors of 1 or more, given as in `resize`.
        mode: `"nearest"`, `"linear"` or `"cubic"`.
        coordinates: As in `resize`.
        layout: The order of the axes of `x` and of the result, such as `"NHWC"`.

    Returns:
        A tensor of the same rank and dtype.

    Raises:
        OperatorError: A scale is under 1, or an argument is not valid.

    Examples:
        >>> te.evaluate(te.ops.upsample(np.array([[[1, 2]]]), 2)).tolist()
        [[[1, 1, 2, 2]]]
    """
    for scale in scales if isinstance(scales, tuple) else [scales]:
        factor = scale[0] if isinstance(scale, tuple) else scale
        is_valid = isinstance(factor, lang.Expr) or real("a scale", factor) >= 1
        expect(is_valid, "a scale", factor, "1 or more; use resize to shrink")
    return resize.__wrapped__(  # type: ignore[attr-defined, no-any-return]
        x, scales=scales, mode=mode, coordinates=coordinates, nearest_mode="floor", layout=layout
    )


Moved = dict[int, tuple[Stretch, Coordinate]]


def _resized_axes(x: Tensor, name: str, given: Any, axes: Any) -> tuple[list[int], Sequence[Any]]:
    is_for_all = isinstance(given, tuple) and len(given) == x.ndim
    along = distinct_axes(x, axes) if axes is not None or is_for_all else list(range(2, x.ndim))
    amounts = given if isinstance(given, tuple) else [given] * len(along)
    wanted = f"one for each of the axes {along}" if along else "one for each axis"
    expect(amounts and len(amounts) == len(along), name, given, f"{wanted} of '{x.name}'")
    return along, amounts


def _regions(roi: Sequence[float] | None, count: int) -> list[tuple[float, float]]:
    if roi is None:
        return [_WHOLE] * count
    wanted = f"{2 * count} finite numbers: all starts, then all ends"
    expect(isinstance(roi, tuple) and len(roi) == 2 * count, "roi", roi, wanted)
    expect(all(math.isfinite(real("roi", end)) for end in roi), "roi", roi, wanted)
    return list(zip(roi[:count], roi[count:], strict=True))


def _nearest(x: Tensor, moved: Moved, mode: str) -> Tensor:
    def source(axis: int, index: Any) -> Any:
        if axis not in moved:
            return index
        stretch, where = moved[axis]
        rounding = mode
        if mode == "ceil_if_shrinking":
            rounding = "ceil" if _known_scale(stretch, "nearest_mode", repr(mode)) < 1 else "floor"
        return clamped(where.nearest(index, rounding), stretch.length)

    shape = [moved[axis][0].count if axis in moved else n for axis, n in enumerate(x.shape)]
    return tabulate(shape, lambda *i: x(*map(source, range(x.ndim), i)), "resize")


def _interpolated(x: Tensor, moved: Moved, how: _Filter) -> Tensor:
    """One axis at a time. Integers are interpolated as floats, then rounded and saturated."""
    expect_dtype("input", x, (*dtypes.FLOATS, *dtypes.INTEGERS))
    is_wide = x.dtype == "float64" or (x.dtype in dtypes.INTEGERS and dtypes.size_of(x.dtype) > 2)
    y = mapped(x, lambda value: value.astype("float64" if is_wide else "float32"), "samples")

    def cost(axis: int) -> tuple[bool, int]:
        """Axes that shrink go first. The last one gathers, so it goes while little is there."""
        grows = (moved[axis][0].scale or 1) >= 1
        return grows, -axis if grows else axis

    for axis in sorted(moved, key=cost):
        y = _along(y, axis, *moved[axis], how)
    rounded = lang.round if x.dtype in dtypes.INTEGERS else operator.pos
    return mapped(y, lambda value: rounded(value).astype(x.dtype), "resize")


def _along(x: Tensor, axis: int, stretch: Stretch, where: Coordinate, how: _Filter) -> Tensor:
    narrowing = min(_known_scale(stretch, "antialias", True), 1) if how.antialias else 1
    radius = math.ceil(_RADII[how.mode] / narrowing)
    taps = 2 * radius

    def source(output: Any, tap: Any) -> Any:
        return where.numerator(output) // where.unit + 1 - radius + tap

    def weight(output: Any, tap: Any) -> Any:
        index = source(output, tap)
        gap = (index * where.unit - where.numerator(output)).astype("float64") / where.unit
        value = how.weight(lang.abs(gap) * float(narrowing))
        inside = lang.all(index >= 0, index < stretch.length)
        return lang.if_then_else(inside, value, 0) if how.exclude_outside else value

    # Tap by tap, so that the weights of neighbouring outputs lie together.
    raw = lang.compute((taps, stretch.count), lambda tap, o: weight(o, tap), name="weights")
    k = lang.reduce_axis((0, taps), name="tap")
    if how.exclude_outside or narrowing < 1:
        totals = lang.compute((stretch.count,), lambda o: lang.sum(raw[k, o], axis=k), name="total")
        weights = tabulate(
            raw.shape, lambda k, o: (raw[k, o] / totals[o]).astype(x.dtype), "weights"
        )
    else:
        weights = mapped(raw, lambda value: value.astype(x.dtype), "weights")

    def element(*i: Any) -> Any:
        def term(tap: Any) -> Any:
            index = clamped(source(i[axis], tap), stretch.length)
            return x[replaced(i, axis, index)] * weights[tap, i[axis]]

        if taps > _WRITTEN_OUT_TAPS:
            return lang.sum(term(k), axis=k)
        return lang.with_fma(functools.reduce(operator.add, map(term, range(taps))))

    return tabulate(replaced(x.shape, axis, stretch.count), element, f"resize.axis{axis}")


def _extrapolated(y: Tensor, moved: Moved, value: float) -> Tensor:
    def element(*i: Any) -> Any:
        inside = []
        for axis, (stretch, where) in moved.items():
            numerator = where.numerator(i[axis])
            inside += [numerator >= 0, numerator <= (stretch.length - 1) * where.unit]
        return lang.if_then_else(lang.all(*inside), y[i], lang.const(value).astype(y.dtype))

    return tabulate(y.shape, element, "resize")


def _known_scale(stretch: Stretch, name: str, value: object) -> Any:
    wanted = f"another value, since the scale from {stretch.length} to {stretch.count} is symbolic"
    expect(stretch.scale is not None, name, value, wanted)
    return stretch.scale
