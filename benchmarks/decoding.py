"""A language model that generates text: its tokens, the time of each, and its resident memory.

The libraries are given the cache at each call, as the exported model has it. Tilewright keeps it in
a context, whose length therefore grows a little while it is timed.
"""

import itertools
import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import tuner
from benchmarks import method
from benchmarks.report import milliseconds

STATE = {"past_key_values.*": "present.*"}
# "Once upon a time", for SmolLM2.
_PROMPT = [6403, 1980, 253, 655]
_GENERATED, _CACHED = 100, 512
_ROUND_SECONDS = 0.3

Inputs = dict[str, method.Array]


def _inputs(tokens: Sequence[int], seen: int) -> Inputs:
    return {
        "input_ids": np.array([tokens]),
        "attention_mask": np.ones((1, seen + len(tokens)), np.int64),
        "position_ids": np.arange(seen, seen + len(tokens))[None],
    }


def _greedy(run: Callable[[Inputs], Sequence[method.Array]]) -> list[int]:
    tokens, seen = list(_PROMPT), 0
    for _ in range(_GENERATED):
        logits, seen = run(_inputs(tokens[seen:], seen))[0], len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(_PROMPT) :]


def _generate(model: Path | None, saved: Path) -> tuple[list[int], int]:
    """In a process that has imported no library: the tokens, and the resident bytes afterwards."""
    if model:
        engine = tuner.compile_model(model, db=saved.with_suffix(".db"), state=STATE)
    else:
        engine = tuner.load_engine(saved)
    context = engine.context()
    found = _greedy(context.run), psutil.Process().memory_info().rss
    engine.save(saved)
    return found


def _onnx_runtime_tokens(model: Path, empty: Inputs) -> list[int]:
    import onnxruntime

    session, cache = onnxruntime.InferenceSession(model), dict(empty)

    def run(inputs: Inputs) -> Sequence[method.Array]:
        logits, *present = session.run(None, inputs | cache)
        cache.update(zip(empty, present, strict=True))
        return [logits]

    return _greedy(run)


def measure(name: str, folder: Path) -> dict[str, Any]:
    from benchmarks import exported, libraries

    model, saved = exported.path_of(name), folder / "engine"
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        (tokens, compiled), (_, loaded) = pool.map(_generate, [model, None], [saved] * 2)
    engine = tuner.load_engine(saved)
    context, positions = engine.context(), itertools.count(_CACHED)
    context.run(_inputs(range(1000, 1000 + _CACHED), 0))
    cache = context.state
    expected = _onnx_runtime_tokens(model, {name: x[:, :, :0] for name, x in cache.items()})
    calls = {"untuned": lambda: context.run(_inputs([5], next(positions)))}
    calls |= libraries.network_forms(model.read_bytes(), _inputs([5], _CACHED) | cache)
    return {
        "name": name,
        "rounds": method.race(calls, _ROUND_SECONDS),
        "same_tokens": int(np.cumprod(np.equal(tokens, expected)).sum()),
        "bytes": [model.stat().st_size, compiled, loaded],
    }


def _row(result: dict[str, Any]) -> str:
    times = {who: min(rounds) for who, rounds in result["rounds"].items()}
    ours = times.pop("untuned")
    library = min(times, key=times.__getitem__)
    cells = [result["name"], f"{library}, {milliseconds(times[library])}", milliseconds(ours)]
    cells += [f"{times[library] / ours:.2f}", f"{result['same_tokens']} of {_GENERATED}"]
    cells += [f"{size / 1e6:.0f} MB" for size in result["bytes"]]
    return f"| {' | '.join(cells)} |"


def table(names: Sequence[str], json_path: Path | None) -> str:
    results = []
    for name in names:
        print(name, file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            results.append(measure(name, Path(folder)))
        if json_path:
            json_path.write_text(json.dumps(results, indent=2) + "\n")
    header = "| Model | Library | Untuned | Speed | Same tokens | File | Compiled | Loaded |"
    return "\n".join([header, "|---|---|--:|--:|--:|--:|--:|--:|", *map(_row, results)])
