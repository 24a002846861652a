"""The thread pool: how it scales, how soon it starts, and what it costs when idle."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import schedules
import targets
import te
import tuner
from benchmarks import method, suite
from benchmarks.report import Row, two_columns

_IDLE_SECONDS = 2


def scaling() -> Iterator[Row]:
    case = suite.find("matmul")
    workload = case.workload(**case.sizes)
    args, inputs = workload.declared(), workload.inputs.values()
    with tempfile.TemporaryDirectory() as folder:
        build = partial(tuner.build, args, db=Path(folder, "empty.db"))
        kernels = {n: build(f"llvm -threads={n}") for n in (1, method.CORES)}
    rounds = method.race({n: partial(kernel, *inputs) for n, kernel in kernels.items()})
    gain = min(rounds[1]) / min(rounds[method.CORES])
    yield f"The default matmul on {method.CORES} threads, against one", f"{gain:.2f}×"


def start() -> Iterator[Row]:
    """Each iteration is so long that all threads must join in, so start and end both count."""
    x, k = te.placeholder((method.CORES, 64)), te.reduce_axis((0, 1 << 14))
    y = te.compute((method.CORES,), lambda i: te.sum(x[i, k % 64], axis=k))
    array, seconds = np.ones(x.shape, "float32"), {}
    for is_parallel in (False, True):
        schedule = schedules.create_schedule(y)
        if is_parallel:
            schedule[y].parallel(y.op.axis[0])
        kernel = targets.build(schedule, [x, y])
        seconds[is_parallel] = min(kernel.benchmark(array, seconds=0.2).median for _ in range(5))
    lost = seconds[True] - seconds[False] / method.CORES
    yield (
        f"A parallel loop of {seconds[True] * 1e6:.0f} µs, beyond its share of the serial time",
        f"{lost * 1e6:.2f} µs",
    )

    kernel(array)
    before = time.process_time()
    time.sleep(_IDLE_SECONDS)
    yield (
        f"CPU time in the {_IDLE_SECONDS} s after a parallel loop",
        f"{(time.process_time() - before) * 1e3:.2f} ms",
    )


def table() -> str:
    return two_columns([*scaling(), *start()])
