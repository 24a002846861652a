"""A sequence of kernels on a GPU, which share one stream and one arena."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from targets.cuda.compilation import compilation_of
from targets.cuda.description import GpuDescription
from targets.cuda.executable import Run
from targets.cuda.kernel import GpuKernel, Launcher
from targets.cuda.queue import Memory
from targets.routes import Arena
from targets.sequence import KernelSequence
from targets.steps import KernelCall, Place, Routine
from te.lang.shapes import Sizes


class GpuSequence(KernelSequence, GpuKernel):
    def __init__(self, gpu: GpuDescription, routine: Routine, target: str, name: str) -> None:
        super().__init__(gpu, routine, target, name)
        self._arena: tuple[Memory, int] | None = None
        self._executables_by_call = dict(
            zip(map(id, routine.calls), self._executables, strict=True)
        )

    def _launcher(self, sizes: Sizes) -> Launcher:
        route = self._router.route(sizes)
        arena = route.arena(sizes)
        if self._arena is None or self._arena[1] < arena.bytes:
            self._arena, self._parts = None, list[Launcher]()  # the old memory goes first
            self._arena = self._executables[0].queue.allocate(arena.bytes), arena.bytes
        self._parts = parts = [self._part(x, sizes, self._arena[0], arena) for x in route.calls]

        def launch(arguments: Sequence[Memory]) -> None:
            for part in parts:
                part(arguments)

        return launch

    def _part(self, call: KernelCall, sizes: Sizes, memory: Memory, arena: Arena) -> Launcher:
        executable, own = self._executables_by_call[id(call)], call.own_sizes(sizes)
        launches, within = call.code.bind(own), executable.queue.within
        starts = itertools.accumulate([arena.starts[call.workspace.region], *launches.scratch])
        scratch = list(map(functools.partial(within, memory), starts, launches.scratch))
        run, count = Run(executable, launches, scratch), len(self.parameters)

        def locator(place: Place, size: int) -> Callable[[Sequence[Memory]], Memory]:
            start = arena.starts[place.region] + place.start.at(sizes)
            if place.region < count:
                return lambda given: within(given[place.region], start, size)
            part = within(memory, start, size)
            return lambda _: part

        buffers = zip(call.places, compilation_of(call).program.arguments, strict=True)
        locators = [locator(place, buffer.size_bytes.at(own)) for place, buffer in buffers]
        return lambda given: run([locate(given) for locate in locators])

    def _timed(self, arrays: Sequence[Any], repeats: int) -> list[list[float]]:
        with self._bound(arrays) as (queue, _, memories, _):
            return [
                [queue.seconds(functools.partial(part, memories)) for part in self._parts]
                for _ in range(repeats)
            ]
