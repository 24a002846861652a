"""The back end for NVIDIA's GPUs, and for the emulator that stands in for one."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from schedules.lower.gpu.vectors import WIDEST_ACCESS
from schedules.schedule import Schedule, graph_of
from targets.compilation import Binary
from targets.cuda import launcher
from targets.cuda.compilation import GpuCompilation, compile_schedule
from targets.cuda.description import GpuDescription
from targets.cuda.executable import GpuExecutable, Run
from targets.cuda.kernel import GpuKernel
from targets.cuda.sequence import GpuSequence
from targets.export.interface import Interface
from targets.parameter import Parameter, stored_constants
from targets.steps import Routine
from targets.timing import LoadedKernel, Timing
from te.lang.dtypes import Array
from te.lang.tensor import Tensor


class Gpu(GpuDescription):
    alignment = WIDEST_ACCESS

    def compile(self, schedule: Schedule, args: Sequence[Tensor]) -> GpuCompilation:
        return compile_schedule(schedule, args, self)

    def build(
        self, schedule: Schedule, args: Sequence[Tensor], target: str, name: str
    ) -> GpuKernel:
        return GpuKernel(self, Routine.of(self.compile(schedule, args)), target, name)

    def link(self, routine: Routine, target: str) -> GpuSequence:
        self.check_runs_here()
        return GpuSequence(self, routine, target, "engine")

    def load(
        self, schedule: Schedule, binary: Binary, bound: Any, arrays: Mapping[Parameter, Array]
    ) -> LoadedKernel:
        executable = GpuExecutable(binary, stored_constants(graph_of(schedule)), self, len(arrays))
        with (queue := executable.queue).active():
            memories = {x: queue.uploaded(array) for x, array in arrays.items()}
            launches = Run(executable, bound)
        run = functools.partial(launches, list(memories.values()))
        outputs = [x for x in arrays if x.is_output]

        def once() -> float:
            with queue.active():
                for x in outputs:
                    queue.upload(memories[x], arrays[x])
                launches.poison()
                seconds = queue.seconds(run)
                executable.wait()
                for x in outputs:
                    queue.download(arrays[x], memories[x])
            return seconds

        def time(seconds: float) -> Timing:
            with queue.active():
                return queue.time(run, seconds, samples=1)

        return LoadedKernel(once, time)

    def export(self, interface: Interface) -> list[Path]:
        return launcher.write(interface, self)
