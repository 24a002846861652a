"""Winograd's minimal filtering, F(m, r), on the last two axes of a convolution, or its only one.

F(m, r) computes m outputs of a filter of r taps with m + r − 1 products, in place of m · r. F(2, 3)
takes inputs a, b, c, d and taps u, v, w to two outputs with four products:

    p0 = (a − c) · u                  p2 = (c − b) · (u − v + w) / 2
    p1 = (b + c) · (u + v + w) / 2    p3 = (d − b) · w
    outputs = p0 + p1 + p2,  p1 − p2 + p3

Applied along each axis, with the sum over channels taken before the last step, that is

    tile of outputs = A · Σ over channels of ((G · weights) ⊙ (B · tile of inputs))

so nearly all the work is matrix products, one for each point of a tile. With a stride, each phase
of the input becomes a channel, whose window is that many times shorter.

Every output of a tile is a difference of sums over all of the tile's inputs. So its error follows
the largest of those, even one outside its own window, and a result that should be 0 seldom is.

On integers it is exact. The weights' fractions are multiplied out, by 24 along each axis for
F(4, 3), and transformed bytes fit int16. The sums wrap around, and come to 576 times the result,
modulo 2³². Multiplying by the inverse of 9, and shifting by 6, gives any result that fits 26 bits.

See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016); and for strides,
Huang et al., "DWM: A Decomposable Winograd Method for Convolution Acceleration" (2020).
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from te import lang
from te.arith import unravel
from te.lang import Tensor
from te.lang.dtypes import Array
from te.ops.formulas import ceil_div, flat, product, replaced, tabulate
from te.ops.windows import Slide, counts, positions, surrounded, tap_axes

Transform = Callable[..., Sequence[Any]]

# A longer tile rounds too coarsely. A smaller saving on each axis does not pay for the transforms.
_LONGEST_TILE, _LEAST_SAVING = 4, 1.5
# Weights that were designed, and not learned, have so few bits or so few magnitudes.
_FEW_BITS, _FEW_MAGNITUDES, _SAMPLE = 10, 16, 1024
# Transformed along two axes by rows whose magnitudes add up to this, 255 stays within int16.
_LARGEST_WHOLE_ROW = 11


class _Transforms(NamedTuple):
    """Those of the data are written out, so that they skip zeros and share their partial sums.

    `outputs` has what the finite points give to each output of the longest tile, and `weights`
    each finite point with its scale. The point at infinity goes to the last output and tap.
    """

    inputs: Transform
    weights: dict[int, float]
    outputs: Transform


def _inputs_of_6(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any) -> Sequence[Any]:
    even_1, odd_1, even_2, odd_2 = e - c * 4, d - b * 4, e - c, d - b
    inner = even_1 + odd_1, even_1 - odd_1, even_2 + odd_2 * 2, even_2 - odd_2 * 2
    return e + a * 4 - c * 5, *inner, f + b * 4 - d * 5


def _outputs_of_6(a: Any, b: Any, c: Any, d: Any, e: Any) -> Sequence[Any]:
    even_1, odd_1, even_2, odd_2 = b + c, b - c, d + e, d - e
    return a + even_1 + even_2, odd_1 + odd_2 * 2, even_1 + even_2 * 4, odd_1 + odd_2 * 8


# By the number of points of interpolation.
_TRANSFORMS = {
    4: _Transforms(
        lambda a, b, c, d: (a - c, b + c, c - b, d - b),
        {0: 1, 1: 1 / 2, -1: 1 / 2},
        lambda a, b, c: (a + b + c, b - c, b + c),
    ),
    6: _Transforms(
        _inputs_of_6, {0: 1 / 4, 1: -1 / 6, -1: -1 / 6, 2: 1 / 24, -2: 1 / 24}, _outputs_of_6
    ),
}


class Filtering(NamedTuple):
    """F(tile, taps), where `taps` are those of one phase."""

    tile: int
    taps: int

    @staticmethod
    def of(points: int, window: int, stride: int) -> Filtering | None:
        """If there is one that could pay."""
        tile = points + 1 - (taps := ceil_div(window, stride))
        saves = tile * window >= _LEAST_SAVING * points * stride
        return Filtering(tile, taps) if saves and 1 < tile <= _LONGEST_TILE else None

    @property
    def name(self) -> str:
        return f"winograd F({self.tile}, {self.taps})"

    @property
    def points(self) -> int:
        return self.tile + self.taps - 1

    @property
    def weights(self) -> list[list[float]]:
        finite = _TRANSFORMS[self.points].weights.items()
        rows = [[scale * point**k for k in range(self.taps)] for point, scale in finite]
        return [*rows, [0] * (self.taps - 1) + [1]]

    def inputs(self, *tile: Any) -> Sequence[Any]:
        return _TRANSFORMS[self.points].inputs(*tile)

    def outputs(self, *sums: Any) -> Sequence[Any]:
        *others, last = _TRANSFORMS[self.points].outputs(*sums[:-1])[: self.tile]
        return *others, last + sums[-1]


class WholeFiltering(Filtering):
    """For differences of bytes, in int16. Along each axis, it scales its outputs up."""

    @staticmethod
    def within(sum_bits: int, points: int, window: int, stride: int) -> Filtering | None:
        """If there is one that could pay, and that is exact for sums of so many bits."""
        if (found := Filtering.of(points, window, stride)) is None:
            return None
        whole = WholeFiltering(*found)
        # The factors that it has to defer must divide its weights.
        scaled = np.multiply(found.weights, whole.scale)
        fits = np.allclose(whole.weights * np.c_[whole._deferred], scaled)
        return whole if fits and sum_bits + whole.lost_bits(2) <= 32 else None

    @property
    def name(self) -> str:
        return f"exact F({self.tile}, {self.taps})"

    @property
    def scale(self) -> int:
        return math.lcm(*(round(1 / x) for x in _TRANSFORMS[self.points].weights.values()))

    @property
    def weights(self) -> list[list[float]]:
        rows = zip(super().weights, self._deferred, strict=True)
        return [[round(x * self.scale / factor) for x in row] for row, factor in rows]

    def lost_bits(self, axes: int) -> int:
        """Of the 32 of its sums."""
        return axes * ((self.scale & -self.scale).bit_length() - 1)

    def outputs(self, *sums: Any) -> Sequence[Any]:
        pairs = zip(sums, self._deferred, strict=True)
        return super().outputs(*(x * factor if factor > 1 else x for x, factor in pairs))

    def unscaled(self, total: Any, axes: int) -> Any:
        shift = self.lost_bits(axes)
        inverse = (pow(self.scale**axes >> shift, -1, 2**32) + 2**31) % 2**32 - 2**31
        return (total * inverse if inverse != 1 else total) >> shift

    @property
    def _deferred(self) -> list[int]:
        """For each point, the power of two that its sums get, since its weights have no room."""
        sizes = np.abs(super().weights).sum(axis=1) * self.scale / _LARGEST_WHOLE_ROW
        return [1 << max(math.ceil(math.log2(size)), 0) for size in sizes]


def expects_exact_results(weights: Array) -> bool:
    """Whether the weights are those of a count, a box, a stencil or the like.

    Such a filter is used on masks and whole numbers, where the direct algorithm is exact, and its
    results are often compared with 0.
    """

    def is_designed(values: Array, may_be_distinct: bool) -> bool:
        magnitudes = np.unique(np.abs(values[values != 0].astype(np.float64)))
        _, exponent = math.frexp(magnitudes.max(initial=0))
        steps = np.ldexp(magnitudes, max(_FEW_BITS - exponent, 0))
        repeat = may_be_distinct or 2 * magnitudes.size <= values.size
        has_few_bits = bool((steps == steps.round()).all())
        return has_few_bits or (magnitudes.size <= _FEW_MAGNITUDES and repeat)

    # A sample of learned weights settles it, which spares sorting millions.
    return is_designed(weights.flat[:_SAMPLE], True) and is_designed(weights.ravel(), False)


def sums(x: Tensor, weights: Tensor, window: Sequence[Slide], filtering: Filtering) -> Tensor:
    """What `Convolution.sums` gives, up to rounding. A depth axis is convolved directly."""
    direct, tiled, tile = window[:-2], window[-2:], filtering.tile
    tiles, lead = [ceil_div(slide.count, tile) for slide in tiled], len(direct)
    points, strides = [filtering.points] * len(tiled), [slide.stride for slide in tiled]
    lengths = [(n * tile + filtering.taps - 1) * k for n, k in zip(tiles, strides, strict=True)]
    depths = [slide.reach for slide in direct]
    source = surrounded(x, [slide.before for slide in window], [*depths, *lengths])
    if max(strides) > 1:
        whole = [*(slide.taps for slide in direct), *(filtering.taps * k for k in strides)]
        weights = surrounded(weights, [0] * len(window), whole)
        source, weights = _in_phases(source, strides), _in_phases(weights, strides)
    (batch, channels), filters = source.shape[:2], weights.shape[0]
    # Tiles are numbered along one axis, unless telling their rows apart would take a division.
    grid = [product(tiles)] if isinstance(tiles[-1], int) else tiles
    place, point = [*"d"[:lead], *["row", "tile"][-len(grid) :]], "ab"[: len(tiled)]

    def of_inputs(n: Any, *rest: Any) -> Any:
        depth, t, (*at, c) = rest[:lead], rest[lead : len(place)], rest[len(place) :]
        corner = [index * tile for index in (t if grid is tiles else unravel(t[0], tiles))]
        return source(n, c, *depth, *map(operator.add, corner, at))

    shape = [batch, *depths, *grid, *points, channels]
    inputs = lang.compute(shape, of_inputs, "winograd.tiles", varargs_names=[*place, *point, "c"])
    # The last axis goes first, since in channel-first data its neighbours can be loaded together.
    for axis in reversed(range(1 + len(place), inputs.ndim - 1)):
        inputs = _transformed_along(inputs, axis, filtering.inputs)
    filtered = _transformed_weights(weights, filtering.weights, [*"t"[:lead], *point], lead)
    r, taps = lang.reduce_axis((0, channels), name="r"), tap_axes(direct)

    def of_products(n: Any, *rest: Any) -> Any:
        depth, t = positions(direct, rest[:lead], taps), rest[lead : len(place)]
        *at, o = rest[len(place) :]
        a, b = inputs(n, *depth, *t, *at, r), filtered(*taps, *at, r, o)
        term = (
            a.astype("int32") * b.astype("int32")
            if isinstance(filtering, WholeFiltering)
            else a * b
        )
        return lang.sum(term, axis=[*taps, r])

    shape = [batch, *counts(direct), *grid, *points, filters]
    names = [*place, *point, "o"]
    products = lang.compute(shape, of_products, "winograd.sums", varargs_names=names)

    def of_outputs(n: Any, o: Any, *rest: Any) -> Any:
        depth, at = rest[:lead], rest[lead:]
        t, within = [index // tile for index in at], [index % tile for index in at]
        t = t if grid is tiles else [flat(t, tiles)]
        total = _transformed(
            filtering.outputs, filtering.points, within, lambda *i: products(n, *depth, *t, *i, o)
        )
        if isinstance(filtering, WholeFiltering):
            return filtering.unscaled(total, len(tiled))
        return lang.with_fma(total)

    return tabulate([batch, filters, *counts(window)], of_outputs, "sums")


def _in_phases(x: Tensor, strides: Sequence[int]) -> Tensor:
    """Every so many elements of the last axes, with a run of channels for each place to start."""
    (batch, channels, *lengths), lead = x.shape, x.ndim - 2 - len(strides)

    def element(n: Any, c: Any, *at: Any) -> Any:
        *phases, channel = unravel(c, [*strides, channels])
        spread = (i * k + phase for i, k, phase in zip(at[lead:], strides, phases, strict=True))
        return x(n, channel, *at[:lead], *spread)

    shorter = [*lengths[:lead], *map(operator.floordiv, lengths[lead:], strides)]
    return tabulate([batch, channels * math.prod(strides), *shorter], element, "winograd.phases")


def _transformed_weights(
    weights: Tensor, matrix: Sequence[Sequence[float]], names: Sequence[str], direct: int
) -> Any:
    """As (*window, channel, filter). This mostly runs once, at build, so short code counts most."""
    factors, names = lang.constant(matrix, weights.dtype, name="winograd.G"), [*names, "c", "o"]
    shape = [*weights.shape[2:], *weights.shape[1::-1]]
    result = lang.compute(
        shape, lambda *i: weights(*i[:-3:-1], *i[:-2]), "winograd.taps", varargs_names=names
    )

    def along(x: Tensor, axis: int) -> Any:
        def element(*i: Any) -> Any:
            terms = (x[replaced(i, axis, k)] * factors[i[axis], k] for k in range(x.shape[axis]))
            return lang.with_fma(functools.reduce(operator.add, terms))

        shape = replaced(x.shape, axis, len(matrix))
        return lang.compute(shape, element, "winograd.weights", varargs_names=names)

    return functools.reduce(along, range(direct, len(shape) - 2), result)


def _transformed_along(x: Tensor, axis: int, transform: Transform) -> Any:
    def element(*i: Any) -> Any:
        total = _transformed(transform, x.shape[axis], [i[axis]], lambda k: x[replaced(i, axis, k)])
        return lang.with_fma(total)

    names = [declared.name for declared in x.op.axis]
    return lang.compute(x.shape, element, f"winograd.along_{names[axis]}", varargs_names=names)


def _transformed(
    transform: Transform, points: int, indices: Sequence[Any], read: Callable[..., Any]
) -> Any:
    """The element at `indices` of a tile of so many points, transformed along each axis.

    Each result is chosen by its index, so unrolling the index leaves only the terms that count.
    """
    if not indices:
        return read()
    *outer, last = indices
    *others, result = transform(
        *(
            _transformed(transform, points, outer, lambda *i, k=k: read(*i, k))
            for k in range(points)
        )
    )
    for n in reversed(range(len(others))):
        result = lang.if_then_else(last == n, others[n], result)
    return result
