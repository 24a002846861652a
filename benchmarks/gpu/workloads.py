"""The GPU table. Each job is stated once for Tilewright and once for PyTorch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import te
from benchmarks.gpu import networks
from benchmarks.lazy import F, torch
from te import ops

Shape = tuple[int, ...]


class Normal(NamedTuple):
    """The distribution of a constant."""

    shape: Shape
    mean: float
    spread: float


@dataclass(frozen=True)
class Job:
    """Both functions take the inputs and then the constants."""

    inputs: list[Shape]
    formula: Callable[..., te.Tensor]
    pytorch: Callable[..., Any]
    constants: Callable[[], list[Normal]] = list
    dtype: str = "float32"
    channels_last: bool = False
    batched: int = 1
    """How many of the inputs have the batch as their first axis."""
    mean: float = 0
    """Of the inputs."""
    tokens: int = 0
    """If the inputs are integers, how many values they have."""
    is_network: bool = False

    def doubled(self) -> Job:
        larger = [(2 * batch, *rest) for batch, *rest in self.inputs[: self.batched]]
        return replace(self, inputs=[*larger, *self.inputs[self.batched :]])


def _weights(*shapes: Shape) -> Callable[[], list[Normal]]:
    return lambda: [Normal(x, 0, math.prod(x[1:]) ** -0.5) for x in shapes]


def _matmul(n: int, dtype: str) -> Job:
    return Job([(n, n), (n, n)], ops.matmul, lambda a, b: a @ b, dtype=dtype)


def _attention(length: int, dtype: str) -> Job:
    formula = functools.partial(ops.attention, causal=True)

    def pytorch(*operands: Any) -> Any:
        return F.scaled_dot_product_attention(*operands, is_causal=True)

    return Job([(1, 8, length, 64)] * 3, formula, pytorch, dtype=dtype, batched=3)


def _network(model: Callable[..., Any], shape: Shape, tokens: int = 0, **sizes: Any) -> Job:
    def with_operators(operators: Callable[[], Any]) -> Callable[..., Any]:
        def function(x: Any, *constants: Any) -> Any:
            remaining = iter(constants)
            return model(operators(), lambda *_: next(remaining), x, **sizes)

        return function

    def constants() -> list[Normal]:
        """Those that it asks for, on tensors that have no values."""
        found = []

        def weight(*normal: Any) -> Any:
            found.append(Normal(*normal))
            return torch.empty(found[-1].shape, device="meta")

        x = torch.empty(shape, dtype=torch.int64 if tokens else None, device="meta")
        model(networks.pytorch_operators(), weight, x, **sizes)
        return found

    ours, theirs = map(functools.cache, (networks.tilewright_operators, networks.pytorch_operators))
    functions = with_operators(ours), with_operators(theirs)
    return Job([shape], *functions, constants, tokens=tokens, is_network=True)


def _conv(shape: Shape, layout: str, groups: int = 1, dtype: str = "float32") -> Job:
    channels = shape[layout.index("C")]

    def formula(x: te.Tensor, w: te.Tensor, b: te.Tensor) -> te.Tensor:
        return ops.relu(ops.conv(x, w, b, padding=1, groups=groups, layout=layout))

    def pytorch(x: Any, w: Any, b: Any) -> Any:
        if layout == "NCHW":
            return F.conv2d(x, w, b, 1, 1, 1, groups).relu_()
        y = F.conv2d(x.permute(0, 3, 1, 2), w, b, 1, 1, 1, groups).relu_()  # channels_last, a view
        return y.permute(0, 2, 3, 1).contiguous()

    constants = _weights((channels, channels // groups, 3, 3), (channels,))
    return Job([shape], formula, pytorch, constants, dtype, layout == "NHWC")


def _depth_to_space(x: Any) -> Any:
    n, h, w, c = x.shape
    return x.view(n, h, w, 4, c // 4).swapaxes(2, 3).reshape(n, 4 * h, 4 * w, c // 16)


def _pairwise_l1(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    r = te.reduce_axis((0, a.shape[1]), name="r")
    shape = a.shape[0], b.shape[0]
    return te.compute(shape, lambda i, j: te.sum(te.abs(a[i, r] - b[j, r]), axis=r), name="D")


def jobs(shrink: int = 1) -> dict[str, Job]:
    """To rehearse, the long extents are divided by `shrink`, and networks have few layers."""

    def s(extent: int) -> int:
        return max(extent // shrink, 4)

    wide = s(300), s(1680)
    resnet, minilm = (
        ({"blocks": (1,), "width": 4}, {"layers": 1, "heads": 2}) if shrink > 1 else ({}, {})
    )
    return {
        "matmul": _matmul(s(4096), "float32"),
        "matmul-f16": _matmul(s(4096), "float16"),
        "matmul-bf16": _matmul(s(4096), "bfloat16"),
        "conv-wide-nhwc": _conv((1, *wide, 32), "NHWC"),
        "conv-wide-nchw": _conv((1, 32, *wide), "NCHW"),
        "conv-wide-f16": _conv((1, *wide, 32), "NHWC", dtype="float16"),
        "conv-wide-bf16": _conv((1, *wide, 32), "NHWC", dtype="bfloat16"),
        "attention-f16": _attention(s(2048), "float16"),
        "attention-bf16": _attention(s(2048), "bfloat16"),
        "depthwise": _conv((1, s(112), s(112), 32), "NHWC", groups=32),
        "max-pool3d": Job(
            [(1, s(64), s(16), s(56), s(56))],
            lambda x: ops.max_pool(x, 3, strides=2, padding=1),
            lambda x: F.max_pool3d(x, 3, 2, 1),
        ),
        "trilinear": Job(
            [(1, s(32), s(16), s(32), s(32))],
            lambda x: ops.resize(x, scales=2, mode="linear"),
            lambda x: F.interpolate(x, scale_factor=2, mode="trilinear"),
        ),
        "softmax": Job([(s(1536), 512)], ops.softmax, lambda x: torch.softmax(x, 1)),
        "layer-norm": Job(
            [(s(512), 768)],
            ops.layer_norm,
            lambda x, scale, bias: F.layer_norm(x, (768,), scale, bias),
            _weights((768,), (768,)),
        ),
        "depth-to-space": Job(
            [(1, s(270), s(480), 48)],
            lambda x: ops.depth_to_space(x, 4, layout="NHWC"),
            _depth_to_space,
        ),
        "transpose": Job([(s(4096), s(4096))], ops.transpose, lambda x: x.T.contiguous()),
        # Terms of both signs might cancel, and leave nothing to measure the error against.
        "sum": Job([(s(1 << 14) ** 2,)], ops.reduce_sum, lambda x: x.sum(), mean=1),
        "gemv-bf16": Job(
            [(s(4096), s(11008)), (s(11008),)], ops.matmul, lambda a, x: a @ x, dtype="bfloat16"
        ),
        "pairwise-l1": Job(
            [(s(512), s(512))] * 2, _pairwise_l1, lambda a, b: torch.cdist(a, b, p=1)
        ),
        "resnet50": _network(networks.resnet, (1, 3, 4 * s(56), 4 * s(56)), **resnet),
        "minilm": _network(networks.minilm, (1, s(128)), networks.VOCABULARY, **minilm),
    }
