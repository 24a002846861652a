"""The gradient of every differentiable operator of the library, against PyTorch's."""

import inspect
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import te
from te import ops
from te.lang.tensor import input_placeholders, operations

IMAGE, ROWS = (2, 4, 7, 9), (3, 5, 8)
PICKS = np.array([[4, 0], [4, 2]])
KEEP = np.random.default_rng(0).random((5, 8)) < 0.7
NO_GRADIENT = {"argmax", "argmin", "equal", "greater", "less", "quantize", "dequantize"}
NO_GRADIENT |= {"quantized_conv", "convert_depthwise_weights"}


def rotated(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def space_to_batch(x):
    n, c, h, w = x.shape
    return x.reshape(n, c, h // 2, 2, w // 2, 2).permute(3, 5, 0, 1, 2, 4).flatten(0, 2)


def depthwise_conv(*operands, **options):
    """It takes no float64. Whole numbers keep it exact."""
    y = ops.depthwise_conv(*(ops.cast(x, "float32") for x in operands), **options)
    return ops.cast(y, "float64")


def case(ours, theirs, *shapes, data="normal", **options):
    """`options` are for ours. Whole numbers tie, and lie on kinks."""
    return pytest.param(ours, theirs, shapes, data, options, id=f"{ours.__name__}-{data}")


def alike(names, *shapes, data="normal"):
    homes = (torch, F)
    found = ((x, next(getattr(y, x) for y in homes if hasattr(y, x))) for x in names.split())
    return [case(getattr(ops, name), theirs, *shapes, data=data) for name, theirs in found]


# fmt: off
CASES = [
    *alike("erf exp gelu negative sigmoid silu tanh", ROWS),
    *alike("abs elu leaky_relu relu softplus", ROWS, data="whole"),
    *alike("log sqrt", ROWS, data="positive"),
    *alike("add subtract multiply divide", ROWS, (5, 1)),
    *alike("maximum minimum", ROWS, (8,), data="whole"),
    *alike("matmul", (2, 1, 3, 4), (5, 4, 6)),
    case(ops.power, torch.pow, ROWS, (8,), data="positive"),
    case(ops.gelu, lambda x: F.gelu(x, approximate="tanh"), ROWS, approximate="tanh"),
    case(ops.clip, lambda x: x.clamp(-1, 1), ROWS, data="whole", low=-1, high=1),
    case(ops.prelu, lambda x, k: F.prelu(x, k[:, 0]), ROWS, (5, 1), data="whole"),
    case(ops.hard_sigmoid, lambda x: (x / 2 + 0.5).clamp(0, 1), ROWS, alpha=0.5),
    case(ops.hard_swish, F.hardswish, ROWS),
    case(ops.cast, lambda x: x.double(), ROWS, dtype="float64"),
    case(ops.batch_matmul, lambda a, b: a.mT @ b, (2, 4, 3), (2, 4, 5), transpose_a=True),
    case(ops.dense, F.linear, (3, 4), (5, 4), (5,), transpose_weights=True),
    case(ops.softmax, lambda x: x.softmax(1), ROWS, data="whole", axes=1),
    case(ops.log_softmax, lambda x: x.log_softmax(-1), ROWS, data="whole"),
    case(ops.layer_norm, lambda x, *p: F.layer_norm(x, (8,), *p), ROWS, (8,), (8,)),
    case(ops.rms_norm, lambda x, k: F.rms_norm(x, (8,), k, 1e-5), ROWS, (8,)),
    case(
        ops.batch_norm, lambda x, k, b, mean, v: ((x.mT - mean) / (v + 1e-5).sqrt() * k + b).mT,
        ROWS, *[(5,)] * 4, data="positive",
    ),
    case(ops.reduce_sum, lambda x: x.sum((0, 2)), ROWS, axes=(0, 2)),
    case(ops.reduce_mean, lambda x: x.mean(1, True), ROWS, axes=1, keepdims=True),
    case(ops.reduce_max, lambda x: x.amax((1, 2)), ROWS, data="whole", axes=(1, 2)),
    case(ops.reduce_min, lambda x: x.amin(1), ROWS, data="whole", axes=1),
    case(ops.reduce_prod, lambda x: x.prod(1), ROWS, data="whole", axes=1),
    case(ops.reduce_l2, lambda x: x.norm(dim=1), (40, 2), data="whole", axes=1),
    case(ops.cumsum, lambda x: x.cumsum(1), ROWS, axis=1),
    case(ops.cumsum, lambda x: x.flip(2).cumsum(2).flip(2) - x, ROWS, reverse=True, exclusive=True),
    case(ops.sort, lambda x: x.sort(stable=True), ROWS, data="whole"),
    case(ops.top_k, lambda x: x.topk(3), ROWS, k=3),
    case(ops.gather, lambda x: x[:, PICKS], ROWS, indices=PICKS, axis=1),
    case(ops.reshape, lambda x: x.reshape(4, 30), ROWS, shape=(4, 30)),
    case(ops.transpose, lambda x: x.permute(2, 0, 1), ROWS, axes=(2, 0, 1)),
    case(ops.permute, lambda x: x.permute(0, 2, 3, 1), IMAGE, mapping=(0, 3, 1, 2)),
    case(ops.slice, lambda x: x[..., 1:7:2], ROWS, starts=[1], ends=[7], axes=[2], steps=[2]),
    case(ops.slice, lambda x: x[..., [6, 3]], ROWS, starts=[6], ends=[0], axes=[2], steps=[-3]),
    *(
        case(
            ops.pad, lambda x, mode=theirs: F.pad(x, (3, 1, 0, 2), mode), IMAGE,
            padding=[(0, 0), (0, 0), (0, 2), (3, 1)], mode=ours,
        )
        for ours, theirs in [
            ("constant",) * 2, ("reflect",) * 2, ("edge", "replicate"), ("wrap", "circular"),
        ]
    ),
    case(ops.depth_to_space, lambda x: F.pixel_shuffle(x, 2), IMAGE, block=2, mode="CRD"),
    case(ops.space_to_depth, lambda x: F.pixel_unshuffle(x, 2), (1, 2, 4, 6), block=2, mode="CRD"),
    case(ops.space_to_batch, space_to_batch, (1, 2, 4, 6), block=2),
    case(
        ops.batch_to_space, lambda x: F.pixel_shuffle(x.transpose(0, 1), 2).transpose(0, 1),
        (4, 2, 3, 5), block=2,
    ),
    *(
        case(
            ops.conv, lambda x, w, b, s=s, p=p, d=d, g=g: F.conv2d(x, w, b, s, p, d, g),
            (2, 4, 13, 14), (8, 4 // g, *window), (8,), strides=s, padding=p, dilations=d, groups=g,
        )
        for window, s, p, d, g in [
            ((3, 3), 1, 1, 1, 1), ((3, 3), 2, 1, 1, 2), ((1, 1), 2, 0, 1, 1), ((4, 2), 2, 1, 1, 4),
            ((3, 2), (2, 3), 2, (2, 1), 1), ((3, 4), (3, 2), 0, (2, 3), 1), ((7, 7), 5, 3, 1, 1),
        ]
    ),
    case(ops.conv, lambda x, w: F.conv1d(x, w, stride=3), ROWS, (2, 5, 4), strides=3),
    case(
        ops.conv_transpose, lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, 1),
        IMAGE, (4, 3, 3, 3), (3,), strides=2, padding=1, output_padding=1,
    ),
    case(
        depthwise_conv, lambda x, w: F.conv2d(x, w, groups=4, stride=2),
        IMAGE, (4, 1, 3, 3), data="whole", weight_format="O1HW", strides=2,
    ),
    case(
        ops.max_pool, lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), IMAGE, data="whole",
        window=3, strides=2, padding=1, ceil_mode=True,
    ),
    case(
        ops.average_pool, lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), IMAGE,
        window=3, strides=2, padding=1,
    ),
    case(ops.lp_pool, lambda x: F.lp_pool2d(x, 2, 2, 2), IMAGE, data="whole", window=2, strides=2),
    case(ops.global_max_pool, lambda x: F.adaptive_max_pool2d(x, 1), IMAGE, data="whole"),
    case(ops.global_average_pool, lambda x: F.adaptive_avg_pool2d(x, 1), IMAGE),
    case(ops.global_lp_pool, lambda x: x.norm(3, (2, 3), True), IMAGE, p=3),
    case(ops.upsample, lambda x: F.interpolate(x, scale_factor=2), IMAGE, scales=2),
    *(
        case(
            ops.resize, lambda x, mode=theirs: F.interpolate(x, (12, 5), mode=mode), IMAGE,
            sizes=(12, 5), axes=(2, 3), mode=ours,
        )
        for ours, theirs in [("linear", "bilinear"), ("cubic", "bicubic")]
    ),
    case(
        ops.grid_sample, lambda x, at: F.grid_sample(x, at, align_corners=False),
        IMAGE, (2, 3, 5, 2),
    ),
    case(ops.rotary, rotated, ROWS, (5, 4), (5, 4)),
    case(
        ops.attention, partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True),
        (2, 4, 6, 8), (2, 2, 6, 8), (2, 2, 6, 3), causal=True,
    ),
    case(ops.attention, F.scaled_dot_product_attention, (3, 5, 8), (3, 6, 8), (3, 6, 8), (5, 6)),
]
# fmt: on
# These take their operands in another way.
SPELLED = {
    "concat": (lambda a, b: ops.concat([a, b, a], 1), lambda a, b: torch.cat([a, b, a], 1)),
    "where": (lambda a, b: ops.where(KEEP, a, b), lambda a, b: a.where(torch.tensor(KEEP), b)),
    "einsum": (
        lambda a, b: ops.einsum("bij,bik->kj", a, b),
        lambda a, b: torch.einsum("bij,bik->kj", a, b),
    ),
}


def assert_agrees(ours, theirs, shapes, data="normal"):
    rng = np.random.default_rng(0)
    draw = {
        "normal": rng.standard_normal,
        "positive": lambda shape: rng.uniform(0.5, 2, shape),
        "whole": lambda shape: rng.integers(-2, 3, shape).astype(float),
    }[data]
    arrays = {
        te.placeholder(shape, "float64", f"x{n}"): draw(shape) for n, shape in enumerate(shapes)
    }
    leaves = [torch.tensor(x, requires_grad=True) for x in arrays.values()]
    y, want = (x[0] if isinstance(x, tuple) else x for x in (ours(*arrays), theirs(*leaves)))
    np.testing.assert_allclose(te.evaluate(y, arrays), want.detach(), atol=1e-6)
    head = rng.integers(-99, 99, y.shape) / 32
    gradients = te.gradient(y, list(arrays), head)
    used = input_placeholders(operations(x.op for x in gradients))
    found = te.evaluate(gradients, {x: arrays[x] for x in used})
    for got, expected in zip(
        found, torch.autograd.grad(want, leaves, torch.tensor(head)), strict=True
    ):
        np.testing.assert_allclose(got, expected, atol=1e-6)


@pytest.mark.parametrize(("ours", "theirs", "shapes", "data", "options"), CASES)
def test_it_agrees_with_pytorch(ours, theirs, shapes, data, options):
    assert_agrees(lambda *x: ours(*x, **options), theirs, shapes, data)


@pytest.mark.parametrize("name", SPELLED)
def test_one_of_a_list_or_a_mask_agrees_with_pytorch(name):
    assert_agrees(*SPELLED[name], [ROWS, ROWS])


def test_no_operator_is_left_out():
    functions = {name for name in ops.__all__ if inspect.isfunction(getattr(ops, name))}
    assert functions == {x.values[0].__name__ for x in CASES} | set(SPELLED) | NO_GRADIENT
