"""Forward and backward through `tuner.jit`, untuned, against eager PyTorch."""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import te
import tuner
from benchmarks import method
from benchmarks.report import milliseconds

_TOLERANCE = 1e-4  # of the largest gradient


def _distances(A: te.Tensor, B: te.Tensor) -> Any:
    k = te.reduce_axis((0, A.shape[1]))
    shape = A.shape[0], B.shape[0]
    return te.compute(shape, lambda i, j: te.sum(te.abs(A[i, k] - B[j, k]), axis=k))


_CASES: dict[str, tuple[Callable[..., Any], Callable[..., Any], Sequence[Sequence[int]]]] = {
    "Pairwise L1, 512³": (_distances, partial(torch.cdist, p=1), [(512, 512)] * 2),
    "3×3 convolution of 4×64×56×56 to 128 channels, stride 2": (
        partial(te.ops.conv, strides=2, padding=1),
        partial(F.conv2d, stride=2, padding=1),
        [(4, 64, 56, 56), (128, 64, 3, 3)],
    ),
    "Causal attention, 4 heads × 1024 × 64": (
        partial(te.ops.attention, causal=True),
        partial(F.scaled_dot_product_attention, is_causal=True),
        [(1, 4, 1024, 64)] * 3,
    ),
    "Layer norm of 4096×768": (
        te.ops.layer_norm,
        lambda x, *parameters: F.layer_norm(x, (768,), *parameters),
        [(4096, 768), (768,), (768,)],
    ),
}


def _row(name: str, db: str) -> str:
    formula, theirs, shapes = _CASES[name]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    head = torch.randn_like(theirs(*inputs))

    def step(function: Callable[..., Any]) -> Any:
        return torch.autograd.grad(function(*inputs), inputs, head)

    calls = {"PyTorch": partial(step, theirs), "ours": partial(step, tuner.jit(db=db)(formula))}
    for got, want in zip(calls["ours"](), calls["PyTorch"](), strict=True):
        method.check(name, got.numpy(), want.numpy(), "float32", _TOLERANCE)
    library, ours = map(min, method.race(calls).values())
    return f"| {name} | {milliseconds(library)} | {milliseconds(ours)} | {library / ours:.2f} |"


def table() -> str:
    with tempfile.TemporaryDirectory() as folder:
        rows = [_row(name, f"{folder}/empty.db") for name in _CASES]
    return "\n".join(["| Work | PyTorch | Untuned | Speed |", "|---|--:|--:|--:|", *rows])
