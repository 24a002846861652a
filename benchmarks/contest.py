"""One workload from start to finish: build every contender, check it, then time it."""

import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import method
from benchmarks.lazy import te, tuner
from benchmarks.libraries import LIBRARIES
from benchmarks.suite import Case
from benchmarks.workloads.base import Workload

OURS = "Tilewright"


@dataclass(frozen=True)
class Timing:
    contender: str
    form: str
    seconds: float
    """The best of the rounds' medians."""
    rounds: list[float]
    error: float


@dataclass(frozen=True)
class Result:
    name: str
    sizes: dict[str, int]
    target: float
    flops: int | None
    timings: list[Timing]
    """Fastest first."""
    other_load: float
    """The cores that other processes kept busy during the race."""
    build_seconds: float | None
    schedule: str | None
    workspace_bytes: int | None

    @property
    def ours(self) -> Timing | None:
        return next((timing for timing in self.timings if timing.contender == OURS), None)

    @property
    def best_library(self) -> Timing | None:
        return next((timing for timing in self.timings if timing.contender != OURS), None)

    @property
    def speed(self) -> float | None:
        ours, library = self.ours, self.best_library
        return library.seconds / ours.seconds if ours and library else None


def run(case: Case, workload: Workload, seconds: float | None) -> Result:
    """Race the libraries against a kernel tuned for `seconds`, or among themselves if None."""
    calls: dict[tuple[str, str], method.Call] = {}
    build_seconds = schedule = workspace_bytes = None
    if seconds is not None:  # First, so that no library's threads disturb the tuner.
        kernel, build_seconds = _build(workload, seconds)
        schedule, workspace_bytes = kernel.schedule, kernel.workspace_bytes
        # Like the libraries, it may allocate its output or be bound to one.
        call = calls[OURS, "allocating"] = partial(kernel, *workload.inputs.values())
        calls[OURS, "bound"] = partial(call, call())

    want = workload.expected()
    for library in LIBRARIES:
        if not library.missing:
            for form, call in library.forms(workload, want.shape).items():
                calls[library.name, form] = call

    errors = {
        (who, form): method.check(f"{who} ({form}) on {case.name}", call(), want, workload.dtype)
        for (who, form), call in calls.items()
    }
    other_load = method.watch_other_load()
    timings = [
        Timing(*key, min(rounds), rounds, errors[key]) for key, rounds in method.race(calls).items()
    ]
    timings.sort(key=lambda timing: timing.seconds)
    return Result(
        name=case.name,
        sizes=case.sizes,
        target=case.target,
        flops=workload.flops,
        timings=timings,
        other_load=other_load(),
        build_seconds=build_seconds,
        schedule=schedule,
        workspace_bytes=workspace_bytes,
    )


def _build(workload: Workload, seconds: float) -> tuple[Any, float]:
    """Our kernel, from an empty database, and how many seconds it took to get."""
    inputs = [
        te.placeholder(array.shape, dtype=array.dtype.name, name=name.upper())
        for name, array in workload.inputs.items()
    ]
    constants = [
        te.constant(array, name=name.upper()) for name, array in workload.constants.items()
    ]
    arguments = [*inputs, workload.formula(*inputs, *constants)]
    build = partial(tuner.tune, seconds=seconds) if seconds else tuner.build
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        kernel = build(arguments, target="llvm", db=Path(folder, "empty.db"))
        return kernel, time.perf_counter() - start
