"""Kernels that are loaded on a card or in the emulator, with their constants."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from targets.cuda.binary import Binary, Steps
from targets.cuda.card import Card
from targets.cuda.emulation import Emulator
from targets.cuda.gpu import Gpu
from targets.cuda.queue import Memory, Queue
from te.dtypes import Array
from te.errors import OutOfBoundsError


class Executable:
    """Everything but its creation happens within `queue.active()`."""

    def __init__(
        self, binary: Binary, constants: Sequence[Array], gpu: Gpu, argument_count: int
    ) -> None:
        self.queue: Queue = (
            Emulator(binary.code) if gpu.is_emulated else Card(binary.code, gpu.ordinal)
        )
        self._failures = binary.failures
        with self.queue.active():
            self._status = self.uploaded(np.zeros(1, np.int32))
            precomputed = map(self.queue.allocate, binary.precomputed)
            self.memories = [*map(self.uploaded, constants), *precomputed, self._status]
            if binary.prepare.calls:
                (prepare := Run(self, binary.prepare))([self.queue.allocate(0)] * argument_count)
                self.wait()
                del prepare  # only now may its scratch go

    def uploaded(self, array: Array) -> Memory:
        memory = self.queue.allocate(array.nbytes)
        self.queue.upload(memory, array)
        return memory

    def check(self) -> None:
        """Only code with reads to check makes the caller wait."""
        if self._failures:
            self.wait()

    def wait(self) -> None:
        self.queue.download(status := np.zeros(1, np.int32), self._status)
        if status[0]:
            self.queue.fill(self._status, status.nbytes, 0)
            raise OutOfBoundsError(self._failures[status[0] - 1])


class Run:
    """The launches for one set of sizes, and the intermediates that stay on the device for them."""

    def __init__(self, executable: Executable, steps: Steps) -> None:
        self._queue = queue = executable.queue
        self._scratch = [(queue.allocate(size), size) for size in steps.scratch]
        self._memories = [*executable.memories, *(memory for memory, _ in self._scratch)]
        self._launch = queue.launcher(steps.calls)

    def __call__(self, arguments: Sequence[Memory]) -> None:
        self._launch([*arguments, *self._memories])

    def poison(self) -> None:
        for memory, size in self._scratch:
            self._queue.fill(memory, size, 0xFF)
