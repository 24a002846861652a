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

Matrix = Sequence[Sequence[float]]


class _Transforms(NamedTuple):
    inputs: Matrix
    weights: Matrix
    outputs: Matrix


# From interpolation at 0, ±1 and infinity; for tiles of 4, at ±2 as well.
_TRANSFORMS = {
    2: _Transforms(
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, -1, 0, 1]],
        [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
        [[1, 1, 1, 0], [0, 1, -1, 1]],
    ),
    4: _Transforms(
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ],
        [
            [1 / 4, 0, 0],
            [-1 / 6, -1 / 6, -1 / 6],
            [-1 / 6, 1 / 6, -1 / 6],
            [1 / 24, 1 / 12, 1 / 6],
            [1 / 24, -1 / 12, 1 / 6],
            [0, 0, 1],
        ],
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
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

    def of_weights(*indices: Any) -> Any:
        depth, (*at, c, o) = indices[:lead], indices[lead:]
        return _transformed(transforms.weights, at, lambda *i: weights(o, c, *depth, *i))

    shape = [batch, *lengths[:lead], product(tiles), *points, channels]
    inputs = te.compute(shape, of_inputs, "winograd.tiles", varargs_names=[*place, *point, "c"])
    for axis in range(2 + lead, inputs.ndim - 1):
        inputs = _transformed_along(inputs, axis, transforms.inputs)
    shape = [*(slide.taps for slide in direct), *points, channels, filters]
    names = [*"t"[:lead], *point, "c", "o"]
    filtered = te.compute(shape, of_weights, "winograd.weights", varargs_names=names)
    r, taps = te.reduce_axis((0, channels), name="r"), tap_axes(direct)

    def of_products(n: Any, *rest: Any) -> Any:
        depth, (t, *at, o) = positions(direct, rest[:lead], taps), rest[lead:]
        return te.sum(inputs(n, *depth, t, *at, r) * filtered(*taps, *at, r, o), axis=[*taps, r])

    shape = [batch, *counts(direct), product(tiles), *points, filters]
    products = te.compute(shape, of_products, "winograd.sums", varargs_names=[*place, *point, "o"])

    def of_outputs(n: Any, o: Any, *rest: Any) -> Any:
        depth, at = rest[:lead], rest[lead:]
        t, within = flat([index // tile for index in at], tiles), [index % tile for index in at]
        return _transformed(transforms.outputs, within, lambda *i: products(n, *depth, t, *i, o))

    return tabulate([batch, filters, *counts(window)], of_outputs, "sums")


def _transformed_along(x: Tensor, axis: int, matrix: Matrix) -> Any:
    def element(*i: Any) -> Any:
        return _transformed(matrix, [i[axis]], lambda k: x[replaced(i, axis, k)])

    names = [declared.name for declared in x.op.axis]
    return te.compute(x.shape, element, f"winograd.along_{names[axis]}", varargs_names=names)


def _transformed(matrix: Matrix, indices: Sequence[Any], read: Callable[..., Any]) -> Any:
    """The element at `indices` of a tile that has been multiplied by `matrix` along each axis.

    Each row is written out, and chosen by its index. A product with a table would keep the zeros,
    since `x * 0` is not 0; this way, unrolling the index leaves only the terms that count.
    """
    if not indices:
        return read()
    *outer, last = indices
    values = [
        _transformed(matrix, outer, lambda *i, column=column: read(*i, column))
        for column in range(len(matrix[0]))
    ]
    result = _combined(matrix[-1], values)
    for n in reversed(range(len(matrix) - 1)):
        result = te.if_then_else(last == n, _combined(matrix[n], values), result)
    return result


def _combined(row: Sequence[float], values: Sequence[Any]) -> Any:
    """Starting from a term with no factor, every other one is a single multiply-add."""

    def add(total: Any, term: tuple[float, Any]) -> Any:
        factor, value = term
        return (
            total + value
            if factor == 1
            else total - value
            if factor == -1
            else total + value * factor
        )

    terms = [term for term in zip(row, values, strict=True) if term[0]]
    (factor, first), *rest = sorted(terms, key=lambda term: term[0] != 1)
    return functools.reduce(add, rest, first if factor == 1 else first * factor)
