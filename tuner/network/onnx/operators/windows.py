"""Convolution, pooling and resizing."""

from __future__ import annotations

import math
from typing import Any, Literal

import te
from te import ops
from te.lang.expr import Expr, as_expr
from te.lang.tensor import Tensor
from te.ops.checks import distinct_axes, expect, expect_rank
from te.ops.resampling import FINE_DENOMINATOR, SIMPLE_DENOMINATOR
from tuner.network.onnx.operators.movement import listed
from tuner.network.onnx.registry import Context, Static, converts

AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]
Ints = tuple[int, ...] | None
Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]


def geometry(auto_pad: str, pads: Ints, strides: Ints, dilations: Ints) -> dict[str, Any]:
    is_automatic = auto_pad not in ("NOTSET", "")
    expect(not (is_automatic and any(pads or ())), "pads", pads, f"none, with auto_pad={auto_pad}")
    padding = auto_pad.lower() if is_automatic else pads or 0
    return {"padding": padding, "strides": strides or 1, "dilations": dilations or 1}


def check_window(weights: Tensor, kernel_shape: Ints) -> None:
    wanted = f"the {weights.shape[2:]} of '{weights.name}'"
    expect(kernel_shape in (None, weights.shape[2:]), "kernel_shape", kernel_shape, wanted)


@converts("Conv")
def _conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
) -> Tensor:
    check_window(weights, kernel_shape)
    return ops.conv(x, weights, bias, groups=group, **geometry(auto_pad, pads, strides, dilations))


@converts("ConvTranspose")
def _conv_transpose(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
) -> Tensor:
    """With `output_shape`, the standard says that the pads follow from it."""
    check_window(weights, kernel_shape)
    return ops.conv_transpose(
        x,
        weights,
        bias,
        groups=group,
        output_padding=output_padding or 0,
        output_size=output_shape[2 - x.ndim :] if output_shape else None,
        **geometry(auto_pad, None if output_shape else pads, strides, dilations),
    )


@converts("MaxPool")
def _max_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad,
    kernel_shape: tuple[int, ...],
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    ceil_mode: int = 0,
    storage_order: Literal[0, 1] = 0,
    node: Context,
) -> Any:
    return ops.max_pool(
        x,
        kernel_shape,
        ceil_mode=bool(ceil_mode),
        return_indices=any(node.outputs[1:]),
        storage_order=storage_order,
        **geometry(auto_pad, pads, strides, dilations),
    )


@converts("AveragePool")
def _average_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad,
    kernel_shape: tuple[int, ...],
    count_include_pad: int,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    ceil_mode: int = 0,
) -> Tensor:
    return ops.average_pool(
        x,
        kernel_shape,
        ceil_mode=bool(ceil_mode),
        count_include_pad=bool(count_include_pad),
        **geometry(auto_pad, pads, strides, dilations),
    )


@converts("LpPool")
def _lp_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad,
    kernel_shape: tuple[int, ...],
    p: int,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    ceil_mode: int = 0,
) -> Tensor:
    options = geometry(auto_pad, pads, strides, dilations)
    return ops.lp_pool(x, kernel_shape, p=p, ceil_mode=bool(ceil_mode), **options)


@converts("GlobalAveragePool")
def _global_average_pool(x: Tensor) -> Tensor:
    return ops.global_average_pool(x)


@converts("GlobalMaxPool")
def _global_max_pool(x: Tensor) -> Tensor:
    return ops.global_max_pool(x)


@converts("GlobalLpPool")
def _global_lp_pool(x: Tensor, *, p: int) -> Tensor:
    return ops.global_lp_pool(x, p=p)


@converts("Upsample")
def _upsample(
    x: Tensor, scales: Static, *, mode: Literal["nearest", "linear"], node: Context
) -> Tensor:
    expect(len(listed(scales)) == x.ndim, "scales", scales, f"one for each of {x.ndim} axes")
    scales = [_scale(n, k, node) for n, k in zip(x.shape, listed(scales), strict=True)]
    return ops.upsample(x, scales, mode=mode)


@converts("Resize")
def _resize(
    x: Tensor,
    roi: Static = None,
    scales: Static = None,
    sizes: Static = None,
    *,
    mode: Literal["nearest", "linear", "cubic"],
    coordinate_transformation_mode: Coordinates = "asymmetric",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    axes: Ints = None,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    node: Context,
) -> Tensor:
    """In opset 10 the second input is the scales. An empty input stands for none."""
    expect_rank("input", x, 1)
    is_old = node.opset < 11
    roi, scales = (None, roi) if is_old else (roi, scales)
    along = distinct_axes(x, axes or None)
    if len(listed(scales)) == len(along):
        scales = tuple(
            _scale(x.shape[n], k, node) for n, k in zip(along, listed(scales), strict=True)
        )
    return ops.resize(
        x,
        scales=listed(scales) or None,
        sizes=listed(sizes) or None,
        axes=axes or tuple(range(x.ndim)),
        mode=mode,
        coordinates=coordinate_transformation_mode,
        nearest_mode="ceil_if_shrinking" if is_old else nearest_mode,
        cubic_coefficient=cubic_coeff_a,
        exclude_outside=bool(exclude_outside),
        antialias=bool(antialias),
        aspect=keep_aspect_ratio_policy,
        roi=listed(roi) or None,
        extrapolation_value=extrapolation_value,
    )


def _scale(length: Any, scale: Any, node: Context) -> Any:
    """With the count that it gives, where that depends on how a product is rounded.

    A scale that is not a number is read at run time, as a size that depends on data.
    """
    if isinstance(scale, Expr):
        around, name, refusal = node.around, node.outputs[0], "a scale is negative"
        count = (as_expr(length).astype("float32") * scale).astype("int64")
        steps = te.round(scale.astype("float64") * FINE_DENOMINATOR).astype("int64")
        return (
            around.size(steps, f"{name}.scale", refusal, typical=FINE_DENOMINATOR),
            around.size(count, f"{name}.length", refusal),
        )
    if isinstance(length, int) or not 0 < scale < math.inf or scale * SIMPLE_DENOMINATOR % 1 == 0:
        return scale
    return scale, node.extent((length.astype("float32") * scale).astype("int64"))
