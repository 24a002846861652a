"""Plots as SVG text.

A report has three for each record. A plotting library takes a tenth of a second to lay one out,
whereas these all have the same frame, and take a fraction of a millisecond.
"""

from __future__ import annotations

import base64
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

Point = tuple[float, float]

_WIDTH, _HEIGHT = 350, 280  # in pixels, as are the edges of the frame
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 330, 44, 236
_MOST_TICKS = 5


class Scale(NamedTuple):
    """An axis: what it shows, from where to where, and how a tick's value is written."""

    label: str
    low: float
    high: float
    text: Callable[[float], str] = "{:g}".format
    is_logarithmic: bool = True

    def share(self, value: float) -> float:
        """0 at its low end, and 1 at its high end."""
        if self.is_logarithmic:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def ticks(self) -> list[float]:
        """A few round values, however much or little it spans. A linear scale counts things."""
        if self.is_logarithmic and self.high > 10 * self.low:
            decades = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            digits = (1,) if self.high > 100 * self.low else (1, 3)
            values = [digit * 10.0**n for n in decades for digit in digits]
            inside = [x for x in values if self.low <= x <= self.high]
            return inside[:: math.ceil(len(inside) / _MOST_TICKS)]
        least = max((self.high - self.low) / _MOST_TICKS, 0 if self.is_logarithmic else 1)
        decade = 10.0 ** math.floor(math.log10(least))
        step = next(digit * decade for digit in (1, 2, 5, 10) if digit * decade >= least)
        return [n * step for n in range(math.ceil(self.low / step), int(self.high / step) + 1)]


class Plot:
    """A frame with two scales, to draw in. A mark with a label is listed above the frame."""

    def __init__(self, title: str, x: Scale, y: Scale) -> None:
        self._x, self._y = x, y
        self._legend: list[str] = []
        middle, halfway = (_LEFT + _RIGHT) // 2, (_TOP + _BOTTOM) // 2
        self._parts = [
            f'<text x="{middle}" y="16" font-size="14">{title}</text>',
            f'<text x="{middle}" y="{_BOTTOM + 36}">{x.label}</text>',
            f'<text transform="translate(14 {halfway}) rotate(-90)">{y.label}</text>',
        ]
        frame = f"M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}"
        for value in x.ticks():
            across, _ = self._pixel((value, y.low))
            frame += f"M{across} {_BOTTOM}v4"
            self._parts.append(f'<text x="{across}" y="{_BOTTOM + 18}">{x.text(value)}</text>')
        for value in y.ticks():
            _, down = self._pixel((x.low, value))
            frame += f"M{_LEFT} {down}h-4"
            place = f'x="{_LEFT - 7}" y="{down}" dy="4" text-anchor="end"'
            self._parts.append(f"<text {place}>{y.text(value)}</text>")
        self._stroke(frame, "black", 0.8)

    def line(self, points: Sequence[Point], colour: str, label: str = "") -> None:
        corners = itertools.starmap("{} {}".format, map(self._pixel, points))
        self._stroke("M" + "L".join(corners), colour, 1.5, label and f"— {label}")

    def dots(self, points: Sequence[Point], colour: str, label: str = "", size: float = 4) -> None:
        """A dot is a line of no length, with round ends."""
        self._stroke(self._at_each(points, "h0"), colour, size, label and f"● {label}")

    def crosses(self, points: Sequence[Point], colour: str, label: str) -> None:
        self._stroke(self._at_each(points, "m-3 -3l6 6m0 -6l-6 6"), colour, 1, f"× {label}")

    def svg(self) -> str:
        place = f'x="{_RIGHT}" y="{_TOP - 10}" text-anchor="end" font-size="11"'
        return f"{''.join(self._parts)}<text {place}>{''.join(self._legend)}</text>"

    def _pixel(self, point: Point) -> Point:
        across, up = self._x.share(point[0]), self._y.share(point[1])
        return round(_LEFT + across * (_RIGHT - _LEFT), 1), round(
            _BOTTOM + up * (_TOP - _BOTTOM), 1
        )

    def _at_each(self, points: Sequence[Point], mark: str) -> str:
        return "".join(f"M{x} {y}{mark}" for x, y in map(self._pixel, points))

    def _stroke(self, path: str, colour: str, width: float, legend: str = "") -> None:
        self._parts.append(
            f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="{width}"/>'
        )
        if legend:
            self._legend.append(f'<tspan fill="{colour}">\N{EM SPACE}{legend}</tspan>')


def image(plots: Sequence[Plot], description: str) -> str:
    """HTML that shows the plots side by side."""
    groups = (f'<g transform="translate({n * _WIDTH})">{x.svg()}</g>' for n, x in enumerate(plots))
    width = len(plots) * _WIDTH
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{_HEIGHT}" '
        f'viewBox="0 0 {width} {_HEIGHT}" font-family="sans-serif" font-size="12" '
        'text-anchor="middle" stroke-linecap="round">'
        f'<rect width="100%" height="100%" fill="white"/>{"".join(groups)}</svg>'
    )
    data = base64.b64encode(svg.encode()).decode()
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{data}">'
