"""Operators that write to places that are data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import te
from te import ops
from te.errors import UnsupportedError
from te.lang import dtypes
from te.lang.tensor import Tensor
from te.ops.base import Operand, built_in
from te.ops.checks import (
    axis_of,
    both_ends,
    expect,
    expect_at_least,
    expect_dtype,
    expect_extent,
    expect_rank,
    expect_shape,
    per_axis,
)
from te.ops.formulas import (
    exact_quotient,
    flat,
    product,
    replaced,
    simplified,
    wrapped,
)
from tuner.network.graph.operators import filled, scatter_elements, scattered
from tuner.network.onnx.operators.movement import listed
from tuner.network.onnx.operators.windows import Ints
from tuner.network.onnx.registry import Static, converts

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


@converts("ScatterND")
def _scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none"
) -> Tensor:
    return scatter_nd(x, indices, updates, reduction)


@built_in(inputs=3)
def scatter_nd(x: Operand, indices: Operand, updates: Operand, reduction: str) -> Tensor:
    expect_dtype("indices", indices, dtypes.INTEGERS)
    expect_rank("indices", indices, 1)
    *outer, depth = indices.shape
    fits = isinstance(depth, int) and depth <= x.ndim
    expect(fits, f"the last extent of '{indices.name}'", depth, f"at most {x.ndim}")
    expect_shape("updates", updates, [*outer, *x.shape[depth:]])

    def place(*i: Any) -> Sequence[Any]:
        at = [wrapped(indices(*i[: len(outer)], n), x.shape[n]) for n in range(depth)]
        return (*at, *i[len(outer) :])

    return scattered(x, updates, place, reduction, "scatter_nd")


@converts("Scatter")
@converts("ScatterElements")
def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: Reduction = "none"
) -> Tensor:
    return scatter_elements(x, indices, updates, axis, reduction)


@converts("TensorScatter")
def _tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int,
    mode: Literal["linear", "circular"],
) -> Tensor:
    return tensor_scatter(cache, update, starts, axis=axis, is_circular=mode == "circular")


@built_in(inputs=3)
def tensor_scatter(
    cache: Operand, update: Operand, starts: Operand = None, *, axis: int, is_circular: bool
) -> Tensor:
    along = axis_of(cache, axis)
    expect(along > 0, "axis", axis, "any but the batch's")
    expect_rank("update", update, cache.ndim, cache.ndim)
    expect_shape("update", update, replaced(cache.shape, along, update.shape[along]))
    room = simplified(cache.shape[along] - update.shape[along])
    expect_at_least("the cache's length, less the update's,", room, 0)
    if starts is not None:
        expect_shape("write_indices", starts, cache.shape[:1])

    def place(*i: Any) -> Sequence[Any]:
        if starts is None:
            return i
        at = starts[i[0]] + i[along]
        return replaced(i, along, at % cache.shape[along] if is_circular else at)

    return scattered(cache, update, place, "none", "tensor_scatter")


@converts("Col2Im")
def _col2im(
    x: Tensor,
    image_shape: Static,
    block_shape: Static,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    if not all(isinstance(extent, int) for extent in listed(block_shape)):
        raise UnsupportedError("Col2Im of blocks of a symbolic size")
    rank = len(listed(image_shape))
    return col2im(
        x,
        listed(image_shape),
        per_axis("block_shape", listed(block_shape), rank),
        per_axis("strides", strides or 1, rank),
        per_axis("dilations", dilations or 1, rank),
        both_ends("pads", pads or 0, rank),
    )


@built_in()
def col2im(x: Operand, image: Any, block: Any, strides: Any, dilations: Any, pads: Any) -> Tensor:
    expect_rank("input", x, 3, 3)
    channels = exact_quotient(f"the second extent of '{x.name}'", x.shape[1], math.prod(block))
    counts = [
        simplified((length + sum(ends) - dilation * (taps - 1) - 1) // stride + 1)
        for length, taps, stride, dilation, ends in zip(
            image, block, strides, dilations, pads, strict=True
        )
    ]
    for count in counts:
        expect_at_least("the number of blocks along an axis", count, 1)
    expect_extent(f"the number of blocks in '{x.name}'", x.shape[2], product(counts))

    def update(n: Any, c: Any, *i: Any) -> Any:
        tap, which = i[: len(block)], i[len(block) :]
        at = [
            b * stride + k * dilation - before
            for b, k, stride, dilation, (before, _) in zip(
                which, tap, strides, dilations, pads, strict=True
            )
        ]
        inside = (te.all(k >= 0, k < length) for k, length in zip(at, image, strict=True))
        value = x[n, flat((c, *tap), (channels, *block)), flat(which, counts)]
        return (n, c, *at), value, te.all(*inside)

    zeros = filled((x.shape[0], channels, *image), 0, x.dtype)
    result: Tensor = te.scatter(
        zeros, (*zeros.shape[:2], *block, *counts), update, te.sum, "col2im"
    )
    return result


@converts("MaxUnpool")
def _max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Static = None,
    *,
    kernel_shape: tuple[int, ...],
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    """The indices are offsets in the result."""
    expect_rank("X", x, 3)
    expect_shape("I", indices, x.shape)
    rank = x.ndim - 2
    axes = zip(
        x.shape[2:],
        per_axis("kernel_shape", kernel_shape, rank),
        per_axis("strides", strides or 1, rank),
        both_ends("pads", pads or 0, rank),
        strict=True,
    )
    image = [(length - 1) * stride + taps - sum(ends) for length, taps, stride, ends in axes]
    shape = listed(output_shape) or (*x.shape[:2], *image)
    expect(len(shape) == x.ndim, "output_shape", shape, f"{x.ndim} extents")
    return ops.reshape(at_offsets(x, indices, product(shape)), shape)


@built_in(inputs=2)
def at_offsets(x: Operand, offsets: Operand, size: Any) -> Tensor:
    return scattered(filled([size], 0, x.dtype), x, lambda *i: [offsets[i]], "none", "unpool")
