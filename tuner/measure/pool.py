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
its first call.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Hashable, Sequence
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


class OutOfTime(Exception):
    """The budget ended during a call, which says nothing against its candidate."""


def worker_count() -> int:
    return min(usable_cores(), _MAX_WORKERS)


class LocalRunner:
    """`deadline` is a time of `time.monotonic` that no call outlasts."""

    def __init__(self, declared: Payload, inputs: Sequence[Array] | None, deadline: float) -> None:
        self.deadline = deadline
        self.size = worker_count()
        self._inputs = inputs
        self._variants = {"": declared}
        self._workers: dict[int, WorkerProcess] = {}
        self._reference: CompiledCandidate | None = None
        self._default: CompiledCandidate | None = None
        self._patience = math.inf
        self._calibration_seconds = self._measuring_seconds = 0.0

    def __enter__(self) -> LocalRunner:
        # They import while the caller does its own preparations.
        self._workers = {n: WorkerProcess() for n in range(self.size)}
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers.values():
            worker.kill()

    def add(self, variant: str, payload: Payload) -> None:
        """Make a variant's workload known."""
        self._variants[variant] = payload

    def compile(
        self, entries: Sequence[Entry], until: float = math.inf
    ) -> list[CompiledCandidate | Failure]:
        """The last entries are left out once those before need the time `until` to be measured."""
        results: dict[int, CompiledCandidate | Failure] = {}
        waiting = deque(enumerate(entries))
        busy: dict[int, tuple[int, float]] = {}  # for each worker: its job, and when that is due
        patience = _COMPILE_SECONDS if self._default else _DAY
        try:
            while waiting or busy:
                begun = len(results) + len(busy)
                if begun and time.monotonic() + begun * self._measuring_seconds >= until:
                    waiting.clear()
                    if not busy:
                        break
                for slot in range(self.size):
                    if waiting and slot not in busy:
                        job, entry = waiting.popleft()
                        self._worker(slot, entry.variant).send("compile", entry)
                        busy[slot] = job, min(time.monotonic() + patience, self.deadline)
                soonest = min(due for _, due in busy.values()) - time.monotonic()
                ready = wait([self._workers[slot].connection for slot in busy], soonest)
                for slot, (job, due) in list(busy.items()):
                    if self._workers[slot].connection in ready or time.monotonic() >= due:
                        del busy[slot]
                        try:
                            results[job] = self._receive(self._workers[slot], 0)
                        except Failure as failure:
                            results[job] = failure
        finally:
            for slot in busy:  # their answers would be taken for those of later calls
                self._workers[slot].kill()
        return [results[job] for job in range(len(results))]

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
        self._workers[0].knows.add("baseline")
        self._measuring_seconds = time.monotonic() - start
        took = self._measuring_seconds + self._calibration_seconds
        self._patience = _HANG_SECONDS + _HANG_FACTOR * took
        return seconds

    def measure(self, candidate: CompiledCandidate, best: float) -> float:
        """A candidate's time as a multiple of the default's, like `best`."""
        return float(self._call(self._timer(candidate), self._patience, "measure", candidate, best))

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
        patience = seconds + self._patience * len(candidates)
        return list(
            self._call(self._timer(*candidates), patience, "remeasure", candidates, seconds)
        )

    def _worker(self, slot: int, *variants: str) -> WorkerProcess:
        """A worker that knows these variants. One that has died or grown old is replaced."""
        if not self._workers[slot].is_alive or self._workers[slot].calls > _CALLS_PER_WORKER:
            self._workers[slot].kill()
            self._workers[slot] = WorkerProcess()
        worker = self._workers[slot]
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
