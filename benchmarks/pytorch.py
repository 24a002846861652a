"""Models under `torch.compile`, untuned, against eager PyTorch and its default back end.

The default back end needs a C++ compiler.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks import method
from benchmarks.report import milliseconds
from tuner import torch_backend

_TOLERANCE = 1e-4  # of the largest output
# Of the largest loss. Rounding flips a few ReLUs, and each step builds on the last.
_STEPS, _DRIFT = 50, 1e-2
_BACKENDS = "inductor", "tilewright"


class _Block(nn.Module):
    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        stride = filters // channels
        first, second = _normalized(channels, filters, 3, stride), _normalized(filters, filters, 3)
        self.body = nn.Sequential(first, nn.ReLU(inplace=True), second)
        self.shortcut = _normalized(channels, filters, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


def _normalized(channels: int, filters: int, taps: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(channels, filters, taps, stride, taps // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(filters))


def _resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = _normalized(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    return nn.Sequential(*stem, *map(_Block, widths, widths[1:]), *head)


def _pretrained(name: str) -> nn.Module:
    from transformers import AutoModel

    return AutoModel.from_pretrained(name)


def _transformer() -> nn.Module:
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, 0, batch_first=True) for _ in range(4))
    return nn.Sequential(*layers)


class _Case(NamedTuple):
    """One with a `loss` is trained, on the last of its arrays as targets."""

    model: Callable[[], nn.Module]
    arrays: Callable[[], Sequence[torch.Tensor]]
    loss: Callable[..., torch.Tensor] | None = None
    learning_rate: float = 0


CASES = {
    "ResNet-18": _Case(_resnet18, lambda: [torch.randn(1, 3, 224, 224)]),
    "MiniLM, 128 tokens": _Case(
        lambda: _pretrained("sentence-transformers/all-MiniLM-L6-v2"),
        lambda: [torch.randint(1000, 30000, (1, 128)), torch.ones(1, 128, dtype=torch.int64)],
    ),
    "DINOv2-small": _Case(
        lambda: _pretrained("facebook/dinov2-small"), lambda: [torch.randn(1, 3, 224, 224)]
    ),
    "Training 4 Transformer layers, 8×128×256": _Case(
        _transformer, lambda: torch.randn(2, 8, 128, 256).unbind(), nn.functional.mse_loss, 0.5
    ),
    "Training ResNet-18, batch 8": _Case(
        _resnet18,
        lambda: [torch.randn(8, 3, 224, 224), torch.randint(1000, (8,))],
        nn.functional.cross_entropy,
        0.002,
    ),
}


def call_of(case: _Case, backend: Any = None, **options: Any) -> Callable[[], torch.Tensor]:
    """A run that gives the first output, or a step of SGD that gives the loss."""
    torch.manual_seed(0)
    model, arrays = case.model().train(case.loss is not None), case.arrays()
    function = torch.compile(model, backend=backend, options=options) if backend else model
    optimizer = torch.optim.SGD(model.parameters(), case.learning_rate)

    @torch.no_grad()
    def run() -> torch.Tensor:
        result = function(*arrays)
        return result if isinstance(result, torch.Tensor) else result[0]

    def step() -> torch.Tensor:
        assert case.loss
        optimizer.zero_grad()
        loss = case.loss(function(*arrays[:-1]), arrays[-1])
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step if case.loss else run


def _first_call_seconds(name: str, backend: str, folder: str) -> float:
    """In a new process, whose caches are in that folder."""
    caches = {"TUNE_CACHE": f"{folder}/ours", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/default"}
    command = [sys.executable, "-m", "benchmarks.pytorch", name, backend]
    return float(subprocess.check_output(command, env=os.environ | caches).split()[-1])


def _row(name: str, folder: str) -> str:
    case, cells = CASES[name], []
    for backend in _BACKENDS:
        first, second = (_first_call_seconds(name, backend, folder) for _ in range(2))
        cells.append(f"{first:.0f} s, {second:.1f} s")
    torch.compiler.reset()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/default"
    calls = {x or "eager": call_of(case, x) for x in (None, *_BACKENDS)}
    if not case.loss:
        calls["frozen"] = call_of(case, "tilewright", freeze=True)
    steps = _STEPS if case.loss else 1
    results = {x: torch.stack([call() for _ in range(steps)]).numpy() for x, call in calls.items()}
    want, tolerance = results.pop("eager"), _DRIFT if case.loss else _TOLERANCE
    errors = {x: method.check(x, got, want, "float32", tolerance) for x, got in results.items()}
    left = sum(sum(graph.left.values()) for graph in torch_backend.graphs())
    times = {x: min(rounds) for x, rounds in method.race(calls).items()}
    library = min(times["eager"], times["inductor"])
    speeds = [f"{library / times[x]:.2f}" if x in times else "" for x in ("tilewright", "frozen")]
    errors_text = ", ".join(f"{errors[x]:.0e}" for x in _BACKENDS)
    shown = [milliseconds(times[x]) for x in ("eager", *_BACKENDS)]
    return f"| {' | '.join([name, *shown, *speeds, *cells, errors_text, str(left)])} |"


def table() -> str:
    columns = "Work", "Eager", "Default", "Ours", "Speed", "Frozen"
    columns += "Default compiles in", "Ours in", "Errors", "Left"
    rows = []
    for name in CASES:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TUNE_DB"] = f"{folder}/empty.db"
            rows.append(_row(name, folder))
    return "\n".join([f"| {' | '.join(columns)} |", "|---|" + "--:|" * (len(columns) - 1), *rows])


if __name__ == "__main__":
    call = call_of(CASES[sys.argv[1]], sys.argv[2])
    start = time.perf_counter()
    call()
    print(time.perf_counter() - start)
