"""Kernels that are loaded on a GPU or in the emulator, and what each stream has of them."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from targets.compilation import Binary
from targets.cuda.launch_list import Launches, LaunchList
from targets.cuda.queue import Memory, Module, Queue, Runner, Span, Step
from te.errors import OutOfBoundsError
from te.lang.dtypes import Array

ARENA = -1  # as a region; the others are the arguments
_STATUS_BYTES = 4
_KEPT_RUNNERS = 16


class BoundCall(NamedTuple):
    """A call of one of an executable's binaries."""

    binary: int
    launches: Launches
    arguments: Sequence[Span]
    workspace: int
    """Where its scratch starts in the arena."""


@dataclass(frozen=True, eq=False)
class Work:
    """What a kernel does at one set of sizes."""

    calls: Sequence[BoundCall]
    arena_bytes: int

    @staticmethod
    def of(binary: int, launches: Launches) -> Work:
        """One call, on whole arguments."""
        arguments = [Span(n, 0, size) for n, size in enumerate(launches.argument_bytes)]
        return Work([BoundCall(binary, launches, arguments, 0)], sum(launches.scratch))


class _Loaded(NamedTuple):
    module: Module
    memories: Sequence[Memory]
    """Its constants, and what has been computed from them."""
    failures: Sequence[str]


class GpuExecutable:
    """Binaries with their constants, ready for any stream of one context. Nothing in it changes."""

    def __init__(self, queue: Queue, binaries: Sequence[tuple[Binary, Sequence[Array]]]) -> None:
        self.queue = queue  # for calls that bring none
        self.loaded: list[_Loaded] = []
        with queue.active():
            load, arrays = functools.cache(queue.load), {id(x): x for _, y in binaries for x in y}
            dense = {key: np.ascontiguousarray(x) for key, x in arrays.items()}
            uploaded = {key: queue.uploaded(x) for key, x in dense.items()}
            for binary, constants in binaries:
                memories = [uploaded[id(x)] for x in constants]
                memories += map(queue.allocate, binary.precomputed)
                self.loaded.append(_Loaded(load(binary.code), memories, binary.failures))
            lane = Lane(self, queue)
            for n, (binary, _) in enumerate(binaries):
                if (launches := LaunchList.from_json(binary.prepare).at([])).calls:
                    unread = [queue.allocate(0)] * len(launches.argument_bytes)
                    lane.run(Work.of(n, launches), unread)
            queue.wait()


class Lane:
    """What one stream has of an executable: an arena for the intermediates, and its launches.

    Work on one stream is in order, so calls share these without waiting. Calls on other streams
    share nothing that they write, and so need no events. The queue must be active.
    """

    def __init__(self, executable: GpuExecutable, queue: Queue) -> None:
        self.executable, self.queue = executable, queue
        self.lock = threading.Lock()  # or the launches of two calls would mix
        self._runners: dict[Work, Runner] = {}
        self._arena: Memory = None
        self._arena_bytes = -1
        # A word for each binary, which a failed check sets.
        self._status: Memory = None
        self._is_checked = any(x.failures for x in executable.loaded)

    def run(self, work: Work, arguments: Sequence[Memory]) -> None:
        """Only code with reads to check makes the caller wait."""
        with self.lock:
            (self._runners.get(work) or self._new_runner(work, len(arguments)))(arguments)
            if self._is_checked:
                self.check()

    def steps(self, work: Work) -> list[Step]:
        """One for each call. They are valid until the steps of other work are asked for."""
        if self._status is None:
            size = _STATUS_BYTES * len(self.executable.loaded) * self._is_checked
            self._status = self.queue.allocate(size)
            self.queue.fill(self._status, size, 0)
        if self._arena_bytes < work.arena_bytes:
            self._runners.clear()
            self._arena, self._arena_bytes = None, -1  # the old memory goes first
            self._arena, self._arena_bytes = self.queue.allocate(work.arena_bytes), work.arena_bytes
        return [
            Step(self.executable.loaded[x.binary].module, x.launches.calls, list(self._slots(x)))
            for x in work.calls
        ]

    def check(self) -> None:
        """Raise the first failure, and leave none for the next call."""
        loaded = self.executable.loaded
        found = self.queue.failures(self._status, len(loaded)) if self._is_checked else []
        for binary, status in zip(loaded, found, strict=False):
            if status:
                raise OutOfBoundsError(binary.failures[status - 1])

    def poison(self) -> None:
        self.queue.fill(self._arena, self._arena_bytes, 0xFF)

    def _new_runner(self, work: Work, regions: int) -> Runner:
        runner = self.queue.runner(self.steps(work), regions)
        if self.queue.poisons:
            self.poison()
        if len(self._runners) == _KEPT_RUNNERS:
            del self._runners[next(iter(self._runners))]
        self._runners[work] = runner
        return runner

    def _slots(self, call: BoundCall) -> Iterator[Memory | Span]:
        within = self.queue.within
        for x in call.arguments:
            yield within(self._arena, x.start, x.size) if x.region == ARENA else x
        yield from self.executable.loaded[call.binary].memories
        yield within(self._status, _STATUS_BYTES * call.binary, _STATUS_BYTES)
        starts = itertools.accumulate([call.workspace, *call.launches.scratch])
        yield from map(functools.partial(within, self._arena), starts, call.launches.scratch)
