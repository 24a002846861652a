"""This machine's workers: all of them compile, and then one of them times while the rest wait.

A candidate can crash or hang, and LLVM has one lock for a whole process, so candidates are compiled
and run in other processes. AutoTVM divides the work in the same way, between builders and a runner
(Chen et al., "Learning to optimize tensor programs", 2018).

    with LocalRunner(payload, None, deadline) as runner:
        default, *others = runner.compile(entries)         # on every worker
        runner.calibrate(default)                          # makes the inputs, and the verifier
        seconds = runner.set_baseline(default)
        ratios = [runner.measure(x, 1.0) for x in others]  # on the first worker alone

A worker that dies or is late costs its candidate a `Failure`, and is replaced. Nothing else is
lost: the runner notes what each worker has been told, and tells a new one whatever it lacks before
its first call. Starting a worker takes as long as several trials, so the runs of a model's layers
share one set of `Workers`.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from multiprocessing.connection import wait
from typing import Any

from targets.host import usable_cores
from te.lang.dtypes import Array
from tuner.measure.payload import Payload
from tuner.measure.process import Failure, WorkerProcess
from tuner.measure.worker import CompiledCandidate
from tuner.records.schema import Entry

_MAX_WORKERS = 6
_CALLS_PER_WORKER = 2000
_COMPILE_SECONDS = 20.0
_DAY = 86400.0
# A candidate may take this long, plus so many times what checking and timing the default did.
_HANG_SECONDS, _HANG_FACTOR = 3.0, 5
# Before there is a default, only the declared formula tells how long an external kernel may take.
_FIRST_HANG_FACTOR = 100
# The weight of the latest trial in the expected time of the next.
_SMOOTHING = 0.25


class OutOfTime(Exception):
    """The budget ended during a call, which says nothing against its candidate."""


def worker_count() -> int:
    return min(usable_cores(), _MAX_WORKERS)


class Workers:
    """Processes that serve one run after another. They import while the caller prepares."""

    def __init__(self) -> None:
        self.processes = [WorkerProcess() for _ in range(worker_count())]

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.processes:
            worker.kill()

    def ready(self, slot: int) -> WorkerProcess:
        """One that has died or grown old is replaced."""
        if not (worker := self.processes[slot]).is_alive or worker.calls > _CALLS_PER_WORKER:
            worker.kill()
            self.processes[slot] = WorkerProcess()
        return self.processes[slot]


class LocalRunner:
    """`deadline` is a time of `time.monotonic` that no call outlasts.

    It has workers of its own, unless it is given `shared` ones.
    """

    def __init__(
        self,
        declared: Payload,
        inputs: Sequence[Array] | None,
        deadline: float,
        shared: Workers | None = None,
    ) -> None:
        self.deadline = deadline
        self.size = worker_count()
        self._inputs = inputs
        self._variants = {"": declared}
        self._shared = shared
        self._run = object()  # a worker that does not know this has served another run
        self._reference: CompiledCandidate | None = None
        self._default: CompiledCandidate | None = None
        self._patience = math.inf
        self._calibration_seconds = self._measuring_seconds = 0.0

    def __enter__(self) -> LocalRunner:
        self._workers = self._shared or Workers()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._shared:
            self._workers.__exit__()

    def add(self, variant: str, payload: Payload) -> None:
        """Make a variant's workload known."""
        self._variants[variant] = payload

    def compile(
        self, entries: Iterable[Entry], until: float = math.inf
    ) -> list[CompiledCandidate | Failure]:
        """An entry is taken only once a worker is free, so it can be made while others compile.

        The last ones are left out once the others would not be measured by about `until`.
        """
        results: dict[int, CompiledCandidate | Failure] = {}
        waiting, processes = enumerate(entries), self._workers.processes
        busy: dict[int, tuple[int, float]] = {}  # for each worker: its job, and when that is due
        compiling = self._default.compile_seconds if self._default else 0
        patience = _COMPILE_SECONDS if self._default else _DAY
        try:
            while True:
                begun = len(results) + len(busy)
                needed = compiling / 2 + begun * self._measuring_seconds
                if not begun or time.monotonic() + needed < until:
                    free = [slot for slot in range(self.size) if slot not in busy]
                    for slot, (job, entry) in zip(free, waiting, strict=False):
                        self._worker(slot, entry.variant).send("compile", entry)
                        busy[slot] = job, min(time.monotonic() + patience, self.deadline)
                if not busy:
                    return [results[job] for job in range(len(results))]
                soonest = min(due for _, due in busy.values()) - time.monotonic()
                ready = wait([processes[slot].connection for slot in busy], soonest)
                for slot, (job, due) in list(busy.items()):
                    if processes[slot].connection in ready or time.monotonic() >= due:
                        del busy[slot]
                        try:
                            results[job] = self._receive(processes[slot], 0)
                        except Failure as failure:
                            results[job] = failure
        finally:
            for slot in busy:  # their answers would be taken for those of later calls
                processes[slot].kill()

    def calibrate(self, reference: CompiledCandidate) -> None:
        """Check the kernel whose outputs the others' will be compared with."""
        self._reference, start = reference, time.monotonic()
        self._timer()
        self._calibration_seconds = time.monotonic() - start

    def set_baseline(self, default: CompiledCandidate) -> float:
        """Check the kernel that the others will be timed against, and return its time."""
        start = time.monotonic()
        patience = _HANG_SECONDS + _FIRST_HANG_FACTOR * self._calibration_seconds
        seconds: float = self._call(self._timer(default), patience, "set_baseline", default)
        self._default = default
        self._workers.processes[0].knows.add("baseline")
        self._measuring_seconds = time.monotonic() - start
        took = self._measuring_seconds + self._calibration_seconds
        self._patience = _HANG_SECONDS + _HANG_FACTOR * took
        return seconds

    def measure(self, candidate: CompiledCandidate, best: float) -> float:
        """A candidate's time as a multiple of the default's, like `best`."""
        timer, start = self._timer(candidate), time.monotonic()
        ratio: float = self._call(timer, self._patience, "measure", candidate, best)
        self._measuring_seconds += _SMOOTHING * (time.monotonic() - start - self._measuring_seconds)
        return ratio

    def measure_all(
        self, candidates: Sequence[CompiledCandidate], best: Callable[[], float]
    ) -> Generator[float | Failure]:
        """Each is measured when its result is asked for."""
        for candidate in candidates:
            try:
                yield self.measure(candidate, best())
            except Failure as failure:
                yield failure

    def share_of_peak(self, candidate: CompiledCandidate, flops: int) -> float:
        timer = self._timer(candidate)
        return float(self._call(timer, self._patience, "share_of_peak", candidate, flops))

    def remeasure(
        self, candidates: Sequence[CompiledCandidate], seconds: float
    ) -> list[float | str]:
        patience = 2 * seconds + self._patience * len(candidates)
        return list(
            self._call(self._timer(*candidates), patience, "remeasure", candidates, seconds)
        )

    def _worker(self, slot: int, *variants: str) -> WorkerProcess:
        """A worker that knows these variants."""
        worker = self._workers.ready(slot)
        if self._run not in worker.knows:
            worker.knows.clear()
            self._once(worker, self._run, "reset")
        for variant in variants:
            self._once(worker, ("add", variant), "add", variant, self._variants[variant].packed)
        return worker

    def _timer(self, *candidates: CompiledCandidate) -> WorkerProcess:
        """The first worker, ready to run these."""
        needed = (x for x in (self._reference, self._default, *candidates) if x)
        variants = dict.fromkeys(["", *(candidate.entry.variant for candidate in needed)])
        worker = self._worker(0, *variants)
        for variant in variants:
            self._once(
                worker, ("supply", variant), "supply", variant, self._variants[variant].constants
            )
        self._once(worker, "calibration", "calibrate", self._reference, self._inputs)
        if self._default:
            self._once(worker, "baseline", "set_baseline", self._default)
        return worker

    def _once(self, worker: WorkerProcess, topic: Hashable, method: str, *arguments: Any) -> None:
        if topic not in worker.knows:
            self._call(worker, math.inf, method, *arguments)
            worker.knows.add(topic)

    def _call(self, worker: WorkerProcess, patience: float, method: str, *arguments: Any) -> Any:
        if time.monotonic() >= self.deadline:
            raise OutOfTime
        worker.send(method, *arguments)
        return self._receive(worker, patience)

    def _receive(self, worker: WorkerProcess, patience: float) -> Any:
        try:
            return worker.receive(min(patience, self.deadline - time.monotonic(), _DAY))
        except Failure as failure:
            if failure.status == "timeout" and time.monotonic() >= self.deadline:
                raise OutOfTime from None
            raise
