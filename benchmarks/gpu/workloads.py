"""The GPU table. Each job is stated once for Tilewright and once for PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import te
from benchmarks.lazy import F, torch
from te import ops

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Job:
    """Both functions take the inputs and then the constants. The first axis is the batch."""

    target: float
    inputs: list[Shape]
    formula: Callable[..., te.Tensor]
    pytorch: Callable[..., Any]
    constants: list[Shape] = field(default_factory=list)
    dtype: str = "float32"
    channels_last: bool = False

    def batched(self, times: int) -> Job:
        (batch, *rest), *others = self.inputs
        return replace(self, inputs=[(batch * times, *rest), *others])


def _matmul(target: float, n: int, dtype: str) -> Job:
    return Job(target, [(n, n), (n, n)], ops.matmul, lambda a, b: a @ b, dtype=dtype)


def _conv(target: float, shape: Shape, layout: str, groups: int = 1, dtype: str = "float32") -> Job:
    channels = shape[layout.index("C")]

    def formula(x: te.Tensor, w: te.Tensor, b: te.Tensor) -> te.Tensor:
        return ops.relu(ops.conv(x, w, b, padding=1, groups=groups, layout=layout))

    def pytorch(x: Any, w: Any, b: Any) -> Any:
        if layout == "NCHW":
            return F.conv2d(x, w, b, 1, 1, 1, groups).relu_()
        y = F.conv2d(x.permute(0, 3, 1, 2), w, b, 1, 1, 1, groups).relu_()  # channels_last, a view
        return y.permute(0, 2, 3, 1).contiguous()

    constants = [(channels, channels // groups, 3, 3), (channels,)]
    return Job(target, [shape], formula, pytorch, constants, dtype, layout == "NHWC")


def _depth_to_space(x: Any) -> Any:
    n, h, w, c = x.shape
    return x.view(n, h, w, 4, c // 4).swapaxes(2, 3).reshape(n, 4 * h, 4 * w, c // 16)


def _pairwise_l1(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    r = te.reduce_axis((0, a.shape[1]), name="r")
    shape = a.shape[0], b.shape[0]
    return te.compute(shape, lambda i, j: te.sum(te.abs(a[i, r] - b[j, r]), axis=r), name="D")


def jobs(shrink: int = 1) -> dict[str, Job]:
    """To rehearse under emulation, the long extents are divided by `shrink`."""

    def s(extent: int) -> int:
        return max(extent // shrink, 4)

    wide = s(300), s(1680)
    return {
        "matmul": _matmul(0.8, s(4096), "float32"),
        "conv-wide-nhwc": _conv(0.8, (1, *wide, 32), "NHWC"),
        "conv-wide-nchw": _conv(0.8, (1, 32, *wide), "NCHW"),
        "matmul-f16": _matmul(0.5, s(4096), "float16"),
        "conv-wide-f16": _conv(0.5, (1, *wide, 32), "NHWC", dtype="float16"),
        "depthwise": _conv(1.1, (1, s(112), s(112), 32), "NHWC", groups=32),
        "max-pool3d": Job(
            1.1,
            [(1, s(64), s(16), s(56), s(56))],
            lambda x: ops.max_pool(x, 3, strides=2, padding=1),
            lambda x: F.max_pool3d(x, 3, 2, 1),
        ),
        "trilinear": Job(
            1.1,
            [(1, s(32), s(16), s(32), s(32))],
            lambda x: ops.resize(x, scales=2, mode="linear"),
            lambda x: F.interpolate(x, scale_factor=2, mode="trilinear"),
        ),
        "softmax": Job(1.1, [(s(1536), 512)], ops.softmax, lambda x: torch.softmax(x, 1)),
        "layer-norm": Job(
            1.1,
            [(s(512), 768)],
            ops.layer_norm,
            lambda x, scale, bias: F.layer_norm(x, (768,), scale, bias),
            [(768,), (768,)],
        ),
        "depth-to-space": Job(
            1.1,
            [(1, s(270), s(480), 48)],
            lambda x: ops.depth_to_space(x, 4, layout="NHWC"),
            _depth_to_space,
        ),
        "pairwise-l1": Job(
            5, [(s(512), s(512))] * 2, _pairwise_l1, lambda a, b: torch.cdist(a, b, p=1)
        ),
    }
