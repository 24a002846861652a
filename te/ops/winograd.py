"""Winograd's minimal filtering, F(m, 3), on the last two axes of a convolution, or its only one.

    tile of outputs = A · Σ over channels of ((G · weights) ⊙ (B · tile of inputs))

A tile of m × m outputs then takes (m + 2)² products for each channel, in place of 9m².
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import te
from te.ops.formulas import ceil_div, flat, product, replaced, tabulate, unflat
from te.ops.windows import Slide, counts, positions, surrounded, tap_axes
from te.tensor import Tensor

Transform = Callable[..., Sequence[Any]]


class _Transforms(NamedTuple):
    """Those of the data are written out, so that they skip zeros and share their partial sums."""

    inputs: Transform
    weights: Sequence[Sequence[float]]
    outputs: Transform


def _inputs_of_4(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any) -> Sequence[Any]:
    even_1, odd_1, even_2, odd_2 = e - c * 4, d - b * 4, e - c, d - b
    inner = even_1 + odd_1, even_1 - odd_1, even_2 + odd_2 * 2, even_2 - odd_2 * 2
    return e + a * 4 - c * 5, *inner, f + b * 4 - d * 5


def _outputs_of_4(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any) -> Sequence[Any]:
    even_1, odd_1, even_2, odd_2 = b + c, b - c, d + e, d - e
    return a + even_1 + even_2, odd_1 + odd_2 * 2, even_1 + even_2 * 4, odd_1 + odd_2 * 8 + f


# From interpolation at 0, ±1 and infinity; for tiles of 4, at ±2 as well.
_TRANSFORMS = {
    2: _Transforms(
        lambda a, b, c, d: (a - c, b + c, c - b, d - b),
        [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
        lambda a, b, c, d: (a + b + c, b - c + d),
    ),
    4: _Transforms(
        _inputs_of_4,
        [
            [1 / 4, 0, 0],
            [-1 / 6, -1 / 6, -1 / 6],
            [-1 / 6, 1 / 6, -1 / 6],
            [1 / 24, 1 / 12, 1 / 6],
            [1 / 24, -1 / 12, 1 / 6],
            [0, 0, 1],
        ],
        _outputs_of_4,
    ),
}


def sums(x: Tensor, weights: Tensor, window: Sequence[Slide], tile: int) -> Tensor:
    """What `Convolution.sums` gives, up to rounding. A depth axis is convolved directly."""
    transforms, (batch, channels), filters = _TRANSFORMS[tile], x.shape[:2], weights.shape[0]
    direct, tiled = window[:-2], window[-2:]
    tiles, lead = [ceil_div(slide.count, tile) for slide in tiled], len(direct)
    points = [tile + 2] * len(tiled)
    lengths = [*(slide.reach for slide in direct), *(count * tile + 2 for count in tiles)]
    source = surrounded(x, [slide.before for slide in window], lengths)
    place, point = [*"d"[:lead], "tile"], "ab"[: len(tiled)]

    def of_inputs(n: Any, *rest: Any) -> Any:
        depth, (t, *at, c) = rest[:lead], rest[lead:]
        corner = [index * tile for index in unflat(t, tiles)]
        return source(n, c, *depth, *map(operator.add, corner, at))

    shape = [batch, *lengths[:lead], product(tiles), *points, channels]
    inputs = te.compute(shape, of_inputs, "winograd.tiles", varargs_names=[*place, *point, "c"])
    # The last axis goes first, since in channel-first data its neighbours can be loaded together.
    for axis in reversed(range(2 + lead, inputs.ndim - 1)):
        inputs = _transformed_along(inputs, axis, transforms.inputs)
    filtered = _transformed_weights(weights, transforms.weights, [*"t"[:lead], *point], lead)
    r, taps = te.reduce_axis((0, channels), name="r"), tap_axes(direct)

    def of_products(n: Any, *rest: Any) -> Any:
        depth, (t, *at, o) = positions(direct, rest[:lead], taps), rest[lead:]
        return te.sum(inputs(n, *depth, t, *at, r) * filtered(*taps, *at, r, o), axis=[*taps, r])

    shape = [batch, *counts(direct), product(tiles), *points, filters]
    products = te.compute(shape, of_products, "winograd.sums", varargs_names=[*place, *point, "o"])

    def of_outputs(n: Any, o: Any, *rest: Any) -> Any:
        depth, at = rest[:lead], rest[lead:]
        t, within = flat([index // tile for index in at], tiles), [index % tile for index in at]
        return _transformed(
            transforms.outputs, tile + 2, within, lambda *i: products(n, *depth, t, *i, o)
        )

    return tabulate([batch, filters, *counts(window)], of_outputs, "sums")


def _transformed_weights(
    weights: Tensor, matrix: Sequence[Sequence[float]], names: Sequence[str], direct: int
) -> Any:
    """As (*window, channel, filter). This mostly runs once, at build, so short code counts most."""
    factors, names = te.constant(matrix, weights.dtype, name="winograd.G"), [*names, "c", "o"]
    shape = [*weights.shape[2:], *weights.shape[1::-1]]
    result = te.compute(
        shape, lambda *i: weights(*i[:-3:-1], *i[:-2]), "winograd.taps", varargs_names=names
    )

    def along(x: Tensor, axis: int) -> Any:
        def element(*i: Any) -> Any:
            terms = (x[replaced(i, axis, k)] * factors[i[axis], k] for k in range(3))
            return functools.reduce(operator.add, terms)

        shape = replaced(x.shape, axis, len(matrix))
        return te.compute(shape, element, "winograd.weights", varargs_names=names)

    return functools.reduce(along, range(direct, len(shape) - 2), result)


def _transformed_along(x: Tensor, axis: int, transform: Transform) -> Any:
    def element(*i: Any) -> Any:
        return _transformed(transform, x.shape[axis], [i[axis]], lambda k: x[replaced(i, axis, k)])

    names = [declared.name for declared in x.op.axis]
    return te.compute(x.shape, element, f"winograd.along_{names[axis]}", varargs_names=names)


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
        result = te.if_then_else(last == n, others[n], result)
    return result
