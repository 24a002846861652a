"""Operators that interpolate an image at places that are data."""

from __future__ import annotations

from typing import Literal

from te import ops
from te.lang.tensor import Tensor
from tuner.network.onnx.registry import converts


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
