"""Kernels that are loaded on a GPU or in the emulator, with their constants."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from targets.compilation import Binary
from targets.cuda.compilation import Launches
from targets.cuda.description import GpuDescription
from targets.cuda.driver import DriverQueue
from targets.cuda.emulation import Emulator
from targets.cuda.queue import Memory, Queue
from te.errors import OutOfBoundsError
from te.lang.dtypes import Array


class GpuExecutable:
    """Everything but its creation happens within `queue.active()`.

    One that is made `beside` another shares its stream, and the constants that both have.
    """

    def __init__(
        self,
        binary: Binary,
        constants: Sequence[Array],
        gpu: GpuDescription,
        argument_count: int,
        beside: GpuExecutable | None = None,
    ) -> None:
        self.queue: Queue = (
            Emulator(binary.code)
            if gpu.is_emulated
            else DriverQueue(binary.code, gpu.ordinal, beside.queue if beside else None)
        )
        self._failures = binary.failures
        self._uploaded: dict[int, Memory] = beside._uploaded if beside else {}
        with self.queue.active():
            for array in (x for x in constants if id(x) not in self._uploaded):
                self._uploaded[id(array)] = self.queue.uploaded(array)
            self._status = self.queue.uploaded(np.zeros(1, np.int32))
            precomputed = map(self.queue.allocate, binary.precomputed)
            self.memories = [self._uploaded[id(x)] for x in constants]
            self.memories += [*precomputed, self._status]
            if binary.prepare.calls:
                (prepare := Run(self, binary.prepare))([self.queue.allocate(0)] * argument_count)
                self.wait()
                del prepare  # only now may its scratch go

    def check(self) -> None:
        """Only code with reads to check makes the caller wait."""
        if self._failures:
            self.wait()

    def wait(self) -> None:
        self.queue.download(status := np.zeros(1, np.int32), self._status)
        if status[0]:
            self.queue.fill(self._status, status.nbytes, 0)
            raise OutOfBoundsError(self._failures[status[0] - 1])


def check_all(executables: Sequence[GpuExecutable]) -> None:
    """Raise the first failure, and leave none for the next call."""
    errors = []
    for executable in executables:
        try:
            executable.check()
        except OutOfBoundsError as error:
            errors.append(error)
    if errors:
        raise errors[0]


class Run:
    """The launches for one set of sizes, and the intermediates that stay on the device for them."""

    def __init__(
        self, executable: GpuExecutable, launches: Launches, scratch: Sequence[Memory] | None = None
    ) -> None:
        self._queue = queue = executable.queue
        memories = map(queue.allocate, launches.scratch) if scratch is None else scratch
        self._scratch = list(zip(memories, launches.scratch, strict=True))
        self._memories = [*executable.memories, *(memory for memory, _ in self._scratch)]
        self._launch = queue.launcher(launches.calls)

    def __call__(self, arguments: Sequence[Memory]) -> None:
        self._launch([*arguments, *self._memories])

    def poison(self) -> None:
        for memory, size in self._scratch:
            self._queue.fill(memory, size, 0xFF)
