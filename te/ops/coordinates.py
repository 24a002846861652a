"""Where each output of a resize lies in its input.

A coordinate is an exact fraction of integers. Every target then picks the same neighbours, and an
index stays arithmetic that a schedule can reason about.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from te.ops.checks import expect, per_axis, real, same
from te.ops.formulas import larger, simplified, smaller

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
_SIMPLE_DENOMINATOR = 64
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
    """Scales are float32, as is their product with a length: 10 × 0.7 is 7."""
    found = []
    for length, given in zip(lengths, scales, strict=True):
        with np.errstate(over="ignore"):
            narrow = np.float32(real("a scale", given))
        expect(0 < narrow < math.inf, "a scale", given, "finite and positive")
        up, down = float(narrow).as_integer_ratio()
        if isinstance(length, int):
            count = math.floor(float(np.float32(length) * narrow)) if down > 1 else length * up
        else:
            wanted = f"a multiple of 1/{_SIMPLE_DENOMINATOR}; or give sizes"
            expect(down <= _SIMPLE_DENOMINATOR, f"the scale of extent {length}", given, wanted)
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
        expect(
            is_exact, f"the size that {length} is resized to", count, "one with 64-bit coordinates"
        )
    return Coordinate(*numbers)
