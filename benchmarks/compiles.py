"""Time `compile_model` in new processes: with an empty compile cache, and then with a warm one."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import onnx

from benchmarks import exported, models

_ROUNDS = 2
_SHAPES = {
    "resnet18": {},
    "resnet50": {},
    "minilm": {"batch_size": 1, "sequence_length": 128},
    "smollm2": {},
}
_SCRIPT = """
import time, tuner
start = time.perf_counter()
tuner.compile_model({path!r}, shapes={shapes!r})
print(time.perf_counter() - start)
"""


def _seconds(path: Path, shapes: dict[str, Any], folder: str) -> float:
    command = [sys.executable, "-c", _SCRIPT.format(path=str(path), shapes=shapes)]
    own = {"TUNE_CACHE": f"{folder}/cache", "TUNE_DB": f"{folder}/empty.db"}
    return float(subprocess.check_output(command, env=os.environ | own))


def _row(name: str, folder: Path) -> str:
    if name == "smollm2":
        path = exported.path_of(name)
    else:
        onnx.save(models.network(name)[0], path := folder / f"{name}.onnx")
    rounds = []
    for _ in range(_ROUNDS):
        with tempfile.TemporaryDirectory() as own:
            rounds.append([_seconds(path, _SHAPES[name], own) for _ in ("cold", "warm")])
    cold, warm = map(min, zip(*rounds, strict=True))
    return f"| {name} | {cold:.1f} s | {warm:.2f} s |"


def table() -> str:
    with tempfile.TemporaryDirectory() as folder:
        rows = [_row(name, Path(folder)) for name in _SHAPES]
    return "\n".join(["| Model | Cold | Warm |", "|---|--:|--:|", *rows])
