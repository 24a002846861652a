"""Operators that interpolate an image at places that are data."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, Literal

import te
from te import ops
from te.arith import unravel
from te.lang import dtypes
from te.lang.tensor import Tensor
from te.ops.base import Operand, built_in
from te.ops.checks import expect, expect_dtype, expect_rank, expect_shape, whole
from te.ops.formulas import clamped, exact_quotient, simplified, tabulate
from tuner.network.onnx.operators.windows import Ints, check_window
from tuner.network.onnx.registry import converts

_MOST_SAMPLES = 1 << 24  # float32 could not tell any more apart


@converts("GridSample")
def _grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"],
    padding_mode: Literal["zeros", "border", "reflection"],
    align_corners: int,
) -> Tensor:
    return ops.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


@converts("DeformConv")
def _deform_conv(
    x: Tensor,
    weights: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
) -> Tensor:
    """Each tap's samples become a channel, and a convolution of one tap sums those."""
    expect_rank("X", x, 3, 5)
    expect_rank("W", weights, x.ndim, x.ndim)
    check_window(weights, kernel_shape)
    rank, (filters, channels, *kernel) = x.ndim - 2, weights.shape
    pads, strides, dilations = (
        pads or (0,) * 2 * rank,
        strides or (1,) * rank,
        dilations or (1,) * rank,
    )
    expect(len(pads) == 2 * rank, "pads", pads, f"{2 * rank} numbers")
    for name, given in (("strides", strides), ("dilations", dilations)):
        expect(len(given) == rank and min(given) > 0, name, given, f"{rank} positive numbers")
    groups = whole("offset_group", offset_group)
    taps = deformed_taps(
        x,
        offset,
        mask,
        kernel=kernel,
        pads=pads,
        strides=strides,
        dilations=dilations,
        groups=groups,
    )
    flat_weights = ops.reshape(weights, (filters, channels * math.prod(kernel), *[1] * rank))
    return ops.conv(taps, flat_weights, bias, groups=group)


@built_in(inputs=3)
def deformed_taps(
    x: Operand,
    offset: Operand,
    mask: Operand = None,
    *,
    kernel: Sequence[int],
    pads: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    groups: int,
) -> Tensor:
    """A channel for each channel and tap, interpolated linearly, with zeros around the image."""
    (batch, channels, *lengths), rank, taps = x.shape, len(kernel), math.prod(kernel)
    spans = [
        n + pads[k] + pads[rank + k] - dilations[k] * (kernel[k] - 1) for k, n in enumerate(lengths)
    ]
    extents = [
        simplified((span - 1) // step + 1) for span, step in zip(spans, strides, strict=True)
    ]
    per_group = exact_quotient("the channels of X", channels, groups)
    expect_shape("offset", offset, (batch, groups * taps * rank, *extents))
    if mask is not None:
        expect_shape("mask", mask, (batch, groups * taps, *extents))

    def element(n: Any, column: Any, *i: Any) -> Any:
        c, tap = column // taps, column % taps
        row, neighbours = c // per_group * taps + tap, []
        for k, within in enumerate(unravel(tap, kernel)):
            regular = i[k] * strides[k] + within * dilations[k] - pads[k]
            place = regular.astype(x.dtype) + offset(n, row * rank + k, *i)
            low, fraction = te.floor(place), place - te.floor(place)
            neighbours.append([(low, 1 - fraction), (low + 1, fraction)])
        terms = []
        for corner in itertools.product(*neighbours):
            places, weights = zip(*corner, strict=True)
            pairs = list(zip(places, lengths, strict=True))
            value = x(n, c, *(clamped(at.astype("int32"), length) for at, length in pairs))
            inside = te.all(*((at >= 0) & (at < length) for at, length in pairs))
            terms.append(te.if_then_else(inside, math.prod(weights, start=value), 0))
        total = functools.reduce(operator.add, terms)
        return total if mask is None else total * mask(n, row, *i)

    return tabulate((batch, channels * taps, *extents), element, "deformed")


@converts("RoiAlign")
def _roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    mode: Literal["avg", "max"],
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: Literal[
        "half_pixel", "output_half_pixel"
    ] = "output_half_pixel",
) -> Tensor:
    """The default that is given here is opset 10's."""
    expect(sampling_ratio >= 0, "sampling_ratio", sampling_ratio, "0 or more")
    bins = whole("output_height", output_height), whole("output_width", output_width)
    is_shifted = coordinate_transformation_mode == "half_pixel"
    return roi_align(x, rois, batch_indices, bins, mode, sampling_ratio, spatial_scale, is_shifted)


@built_in(inputs=3)
def roi_align(
    x: Operand,
    rois: Operand,
    images: Operand,
    bins: tuple[int, int],
    mode: str,
    samples: int,
    scale: float,
    is_shifted: bool,
) -> Tensor:
    """Each bin of each region, from bilinear samples: `samples` a side, or one a pixel."""
    expect_dtype("X", x)
    expect_dtype("batch_indices", images, dtypes.INTEGERS)
    expect_rank("X", x, 4, 4)
    expect_rank("batch_indices", images, 1, 1)
    expect_shape("rois", rois, (images.shape[0], 4))

    def edge(r: Any, n: int) -> Any:
        return rois[r, n] * scale - 0.5 * is_shifted

    def bin_size(r: Any, axis: int) -> Any:
        size = edge(r, 3 - axis) - edge(r, 1 - axis)
        return (size if is_shifted else te.max(size, 1)) / bins[axis]

    def sample_counts(axis: int) -> Tensor:
        return tabulate(
            images.shape, lambda r: te.max(te.ceil(bin_size(r, axis)).astype("int32"), 0), "samples"
        )

    adaptive = [] if samples else [sample_counts(axis) for axis in range(2)]

    def taps(r: Any, axis: int, which: Any, count: Any) -> tuple[Any, Any, list[Any]]:
        """A loop over samples, whether one is near the image, and its two indices and weights."""
        size, length = bin_size(r, axis), x.shape[2 + axis]
        start = edge(r, 1 - axis) + which.astype(x.dtype) * size
        k: Any
        if samples:
            loop = k = te.reduce_axis((0, samples), name="st"[axis])
        else:
            # Samples are over half a pixel apart, so this many cross the image, however large the
            # region. Those that are left out are all 0, as some of these then are too.
            taken = te.clip(te.min(count, 2 * length + 8), 0, _MOST_SAMPLES)
            before = ((-1 - start) / size * count.astype(x.dtype) - 2).astype("int32")
            loop = te.reduce_axis((0, taken), name="st"[axis])
            k = te.clip(before, 0, count - taken) + loop
        place = start + (k.astype(x.dtype) + 0.5) * size / count.astype(x.dtype)
        near = te.clip(place, 0, length - 1)
        low, fraction = near.astype("int32"), near - te.floor(near)
        pairs = [(clamped(low, length), 1 - fraction), (clamped(low + 1, length), fraction)]
        return loop, te.all(place >= -1, place <= length), pairs

    def element(r: Any, c: Any, h: Any, w: Any) -> Any:
        counts = [count[r] for count in adaptive] or [te.const(samples, "int32")] * 2
        ks, inside, pairs = zip(*map(taps, (r, r), (0, 1), (h, w), counts), strict=True)
        corners = [(a * b) * x[images[r], c, y, z] for (y, a), (z, b) in itertools.product(*pairs)]
        total = math.prod(count.astype(x.dtype) for count in counts)
        if mode == "avg":
            sample = te.if_then_else(te.all(*inside), functools.reduce(operator.add, corners), 0)
            return te.sum(sample, axis=ks) / te.max(total, 1)
        # The standard's maximum is of the weighted corners, and not of their sums.
        largest = te.max(te.if_then_else(te.all(*inside), te.max(*corners), 0), axis=ks)
        return te.if_then_else(total > 0, largest, 0)

    return tabulate((images.shape[0], x.shape[1], *bins), element, "roi_align")
