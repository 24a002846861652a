"""Time exported models at several sizes, each from one engine that was given no shapes.

ONNX Runtime has one session for all sizes too. OpenVINO compiles the model for each.
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tuner
from benchmarks import exported, libraries, method, models
from benchmarks.networks import QUANTIZED_TOLERANCE, TOLERANCE
from benchmarks.report import WINOGRAD_NOTE, marked, milliseconds

_ROUND_SECONDS = 0.3

Inputs = dict[str, method.Array]


def _path(name: str) -> Path:
    if name != "minilm-any-length":
        return exported.path_of(name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(models.MINILM, "onnx/model.onnx"))


def _cases(name: str, engine: tuner.Engine) -> Iterator[tuple[str, Inputs]]:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> Inputs:
        return {"x": random.standard_normal(shape, np.float32)}

    def text(length: int) -> Inputs:
        tokens = random.integers(1000, 30000, (1, length))
        return {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}

    if name == "minilm-any-length":
        for n in (7, 33, 128, 384):
            yield f"{n} tokens", text(n) | {"token_type_ids": np.zeros((1, n), np.int64)}
    elif name == "whisper-encoder":
        yield "30 s of sound", normal(1, 80, 3000)
    elif name == "unet":
        for height, width in ((96, 160), (256, 256), (360, 488)):
            yield f"{height}×{width}", normal(1, 3, height, width)
    elif name == "lstm":
        yield "100 steps", normal(100, 1, 64)
    else:
        cache = (x for x in engine.inputs if x.name.startswith("past"))
        empty = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in cache}
        for n in (32, 128):
            yield f"a prompt of {n}", text(n) | {"position_ids": np.arange(n)[None]} | empty


def measure(name: str) -> Iterator[dict[str, Any]]:
    path = _path(name)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        engine = tuner.compile_model(path, db=Path(folder, "empty.db"))
        compile_seconds = time.perf_counter() - start
    for size, inputs in _cases(name, engine):
        calls = {"untuned": partial(lambda x: engine.run(x)[0], inputs)}
        calls |= libraries.network_forms(path.read_bytes(), inputs)
        want = calls["ONNX Runtime"]()
        error = float(np.abs(calls["untuned"]() - want).max() / np.abs(want).max())
        if not error <= (QUANTIZED_TOLERANCE if name.endswith("q4") else TOLERANCE):
            raise AssertionError(f"{name} at {size} differs from ONNX Runtime by {error:.1e}")
        yield {
            "name": marked(name, (layer.tactic for layer in engine.layers)),
            "size": size,
            "rounds": method.race(calls, _ROUND_SECONDS),
            "compile_seconds": compile_seconds,
            "error": error,
        }


def _row(result: dict[str, Any]) -> str:
    times = {who: min(rounds) for who, rounds in result["rounds"].items()}
    ours = times.pop("untuned")
    library = min(times, key=times.__getitem__)
    cells = [result["name"], result["size"], f"{library}, {milliseconds(times[library])}"]
    cells += [milliseconds(ours), f"{times[library] / ours:.2f}"]
    cells += [f"{result['compile_seconds']:.0f} s", f"{result['error']:.0e}"]
    return f"| {' | '.join(cells)} |"


def table(names: Sequence[str], json_path: Path | None) -> str:
    results: list[dict[str, Any]] = []
    for name in names:
        print(name, file=sys.stderr)
        results += measure(name)
        if json_path:
            json_path.write_text(json.dumps(results, indent=2) + "\n")
    header = "| Model | Size | Library | Untuned | Speed | Compile | Error |"
    rule = "|---|---|---|--:|--:|--:|--:|"
    return "\n".join([header, rule, *map(_row, results), f"\n{WINOGRAD_NOTE}"])
