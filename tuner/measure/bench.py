"""This machine's workers: all of them compile, and then one of them times while the rest wait."""

from __future__ import annotations

import math
import os
import time
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import wait
from typing import Any

from te.dtypes import Array
from tuner.measure.process import Failure, WorkerProcess
from tuner.measure.shipping import pack_functions
from tuner.measure.worker import Candidate
from tuner.workload import Workload

_MAX_WORKERS = 6
_CALLS_PER_WORKER = 2000
_COMPILE_SECONDS = 20.0
_DAY = 86400.0
# A candidate may take this long, plus so many times what checking and timing the default did.
_HANG_SECONDS, _HANG_FACTOR = 3.0, 5


class OutOfTime(Exception):
    """The budget ended during a call, which says nothing against its candidate."""


class Bench:
    """`deadline` is a time of `time.monotonic` that no call outlasts."""

    def __init__(
        self,
        workload: Workload,
        target: str,
        inputs: Sequence[Array] | None,
        deadline: float,
        intrinsics: Sequence[str] = (),
    ) -> None:
        self.deadline = deadline
        self.size = min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
        self._workload = workload
        self._target = target
        self._functions = pack_functions(workload, intrinsics)
        self._inputs = inputs
        self._workers: dict[int, WorkerProcess] = {}
        self._default: Candidate | None = None
        self._calibrated: WorkerProcess | None = None
        self._default_seconds = self._patience = math.inf

    def __enter__(self) -> Bench:
        # They import while the caller does its own preparations.
        self._workers = {n: WorkerProcess() for n in range(self.size)}
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers.values():
            worker.kill()

    def compile(self, traces: Sequence[str]) -> list[Candidate | Failure]:
        results: dict[int, Candidate | Failure] = {}
        waiting = deque(enumerate(traces))
        busy: dict[int, tuple[int, float]] = {}  # for each worker: its job, and when that is due
        patience = _COMPILE_SECONDS if self._default else _DAY
        try:
            while waiting or busy:
                for slot in range(self.size):
                    if waiting and slot not in busy:
                        job, trace = waiting.popleft()
                        self._worker(slot).send("compile", trace)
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
        return [results[job] for job in range(len(traces))]

    def calibrate(self, default: Candidate) -> float:
        """Check the kernel that the others will be compared with, and return its time."""
        self._default, start = default, time.monotonic()
        self._timer()
        self._patience = _HANG_SECONDS + _HANG_FACTOR * (time.monotonic() - start)
        return self._default_seconds

    def measure(self, candidate: Candidate, best: float) -> float:
        """A candidate's time as a multiple of the default's, like `best`."""
        ratio: float = self._call(self._timer(), self._patience, "measure", candidate, best)
        return ratio

    def race(self, candidates: Sequence[Candidate], seconds: float) -> list[float | str]:
        patience = seconds + self._patience * len(candidates)
        results: list[float | str] = self._call(
            self._timer(), patience, "race", candidates, seconds
        )
        return results

    def _worker(self, slot: int) -> WorkerProcess:
        """A worker that is ready. One that has died or grown old is replaced."""
        if not self._workers[slot].is_alive or self._workers[slot].calls > _CALLS_PER_WORKER:
            self._workers[slot].kill()
            self._workers[slot] = WorkerProcess()
        if not (worker := self._workers[slot]).calls:
            self._call(
                worker, math.inf, "start", self._workload.description, self._target, self._functions
            )
        return worker

    def _timer(self) -> WorkerProcess:
        if (worker := self._worker(0)) is not self._calibrated:
            data = self._default, self._workload.constant_values, self._inputs
            self._default_seconds = self._call(worker, math.inf, "calibrate", *data)
            self._calibrated = worker
        return worker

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
