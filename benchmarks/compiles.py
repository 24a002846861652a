"""Time `compile_model` in new processes: with an empty compile cache, and then with a warm one."""

import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import exported, models
from benchmarks.checkout import HERE, Process

_ROUNDS = 2
_ONE_TOKEN = {
    "batch_size": 1,
    "sequence_length": 1,
    "past_sequence_length": 512,
    "past_sequence_length + sequence_length": 513,
}
# The sizes of each model's first run. All are fixed when it is compiled, but for `ANY_SIZE`.
MODELS = {
    "resnet18": {},
    "resnet50": {},
    "minilm": {"batch_size": 1, "sequence_length": 128},
    "smollm2-plain": _ONE_TOKEN,
    "smollm2": _ONE_TOKEN,
}
ANY_SIZE = "smollm2"
_SCRIPT = """
import time, numpy as np, tuner
start = time.perf_counter()
engine = tuner.compile_model({path!r}, shapes={shapes!r})
figures, benchmark, sizes = time.perf_counter() - start, engine.benchmark, {sizes!r}
engine.run([np.zeros([sizes.get(str(n), n) for n in x.shape], x.dtype) for x in engine.inputs])
"""


class Times(NamedTuple):
    """Of the call; and from the start of the process to its first result, and to its end."""

    call: float
    first_result: float
    process: float


def started(checkout: Path, name: str, folder: Path) -> Process:
    """It has compiled the model, and run it once."""
    sizes = MODELS[name]
    shapes = {} if name == ANY_SIZE else sizes
    script = _SCRIPT.format(path=str(_path(name)), shapes=shapes, sizes=sizes)
    return Process(checkout, script, folder, has_cache=True)


def cold_and_warm(checkout: Path, name: str) -> tuple[Times, Times]:
    def timed(folder: Path) -> Times:
        start = time.perf_counter()
        with started(checkout, name, folder) as process:
            pass
        return Times(process.figures, process.seconds_until_ready, time.perf_counter() - start)

    _path(name)  # which may have to be made
    with tempfile.TemporaryDirectory() as folder:
        return timed(Path(folder)), timed(Path(folder))


def _path(name: str) -> Path:
    if name.startswith("smollm2"):
        return exported.path_of(name)
    if not (path := exported.FOLDER / f"{name}.onnx").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(models.network(name)[0].SerializeToString())
    return path


def _row(name: str) -> str:
    rounds = [cold_and_warm(HERE, name) for _ in range(_ROUNDS)]
    cold, warm = map(min, zip(*rounds, strict=True))
    cells = [*(f"{x:.1f} s" for x in cold), *(f"{x:.2f} s" for x in warm[:2])]
    return f"| {name} | {' | '.join(cells)} |"


def table() -> str:
    head = "| Model | Cold | First result | Exit | Warm | First result |\n|---|--:|--:|--:|--:|--:|"
    return "\n".join([head, *map(_row, MODELS)])
