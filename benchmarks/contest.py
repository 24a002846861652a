"""One workload from start to finish: build every contender, check it, then time it."""

import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import method
from benchmarks.lazy import tuner
from benchmarks.libraries import LIBRARIES
from benchmarks.suite import Case
from benchmarks.workloads.base import Workload

OURS, UNTUNED = "Tilewright", "Tilewright, untuned"


@dataclass(frozen=True)
class Timing:
    contender: str
    form: str
    seconds: float
    """The best of the rounds' medians."""
    rounds: list[float]
    error: float


@dataclass(frozen=True)
class Built:
    """One of our kernels. A search reports its winner's time, which is then taken again."""

    seconds: float
    origin: str
    schedule: str
    workspace_bytes: int
    tactics: list[str]
    trials: int = 0
    first_trial: float | None = None
    """Seconds until a kernel had been checked and timed."""
    reported: float | None = None
    retimed: float | None = None


@dataclass(frozen=True)
class Result:
    name: str
    work: str
    sizes: dict[str, int]
    flops: int | None
    timings: list[Timing]
    """Fastest first."""
    other_load: float
    """The cores that other processes kept busy during the race."""
    built: dict[str, Built]

    def timing(self, contender: str) -> Timing | None:
        return next((timing for timing in self.timings if timing.contender == contender), None)

    @property
    def best_library(self) -> Timing | None:
        return next((x for x in self.timings if x.contender not in (OURS, UNTUNED)), None)

    def speed(self, contender: str) -> float | None:
        ours, library = self.timing(contender), self.best_library
        return library.seconds / ours.seconds if ours and library else None

    @property
    def typical_speed(self) -> float | None:
        """The median over the rounds, which one contender's lucky round cannot move."""
        ours = [x.rounds for x in self.timings if x.contender == OURS]
        theirs = [x.rounds for x in self.timings if x.contender not in (OURS, UNTUNED)]
        if not (ours and theirs):
            return None
        return float(np.median(np.min(theirs, axis=0) / np.min(ours, axis=0)))


def run(case: Case, seconds: float | None, round_seconds: float) -> Result:
    """Race the libraries against our default kernel and one tuned for `seconds`; if None, alone."""
    workload = case.workload(**case.sizes)
    calls: dict[tuple[str, str], method.Call] = {}
    built: dict[str, Built] = {}
    budgets = {} if seconds is None else {UNTUNED: 0, OURS: seconds} if seconds else {UNTUNED: 0}
    for who, budget in budgets.items():  # First, so that no library's threads disturb the tuner.
        kernel, built[who] = _build(workload, budget)
        call = partial(kernel, *workload.inputs.values())
        if workload.in_place:
            calls[who, "in place"] = partial(call, workload.arrays[0])
        else:  # Like the libraries, it may allocate its output or be bound to one.
            calls[who, "allocating"], calls[who, "bound"] = call, partial(call, call())

    want = workload.expected()
    for library in LIBRARIES:
        if library.version():
            for form, call in library.forms(workload, want.shape).items():
                calls[library.name, form] = call

    errors, first = {}, workload.arrays[0].copy()
    for (who, form), call in calls.items():
        name = f"{who} ({form}) on {case.name}"
        errors[who, form] = method.check(name, call(), want, workload.dtype, workload.tolerance)
        if workload.in_place:
            workload.arrays[0][...] = first
    other_load = method.watch_other_load()
    raced = method.race(calls, round_seconds)
    timings = [Timing(*key, min(rounds), rounds, errors[key]) for key, rounds in raced.items()]
    timings.sort(key=lambda timing: timing.seconds)
    return Result(
        name=case.name,
        work=case.work.format(**case.sizes),
        sizes=case.sizes,
        flops=workload.flops,
        timings=timings,
        other_load=other_load(),
        built=built,
    )


def _build(workload: Workload, seconds: float) -> tuple[Any, Built]:
    """Our kernel, from an empty database."""
    from tuner.api import tune_profiles
    from tuner.options import Options

    args, reports = workload.declared(), []
    with tempfile.TemporaryDirectory() as folder:
        start, db = time.perf_counter(), Path(folder, "empty.db")
        if seconds:  # This is `tuner.tune`, with the figures that the command line shows.
            options = Options(db=db, seconds=seconds)
            [(kernel, outcome)] = tune_profiles(args, options, lambda x: reports.append(x.elapsed))
        else:
            kernel = tuner.build(args, db=db)
        took, tactics = time.perf_counter() - start, [x.tactic_name for x in kernel.choices]
        built = Built(took, kernel.origin, kernel.schedule, kernel.workspace_bytes, tactics)
    if seconds:
        built = replace(
            built,
            trials=outcome.progress.trials,
            first_trial=min(reports, default=None),
            reported=outcome.progress.best,
            retimed=kernel.benchmark(*workload.inputs.values()).median,
        )
    return kernel, built
