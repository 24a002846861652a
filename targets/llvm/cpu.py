"""The back end for CPUs: x86-64 and AArch64, through LLVM."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from schedules.schedule import Schedule, graph_of
from targets.compilation import Binary, Compilation
from targets.export.interface import Interface
from targets.llvm import library, peak, runtime
from targets.llvm.description import CpuDescription
from targets.llvm.executable import CpuExecutable, compile_program
from targets.llvm.kernel import CpuKernel
from targets.llvm.sequence import CpuSequence
from targets.llvm.specializations import LAST_SHARED_PASS
from targets.parameter import Parameter, stored_constants
from targets.steps import Routine
from targets.timing import LoadedKernel, time_calls, wall_clock
from te.lang.dtypes import Array
from te.lang.tensor import Tensor


class Cpu(CpuDescription):
    has_peak = updates_in_place = exports_sequences = precomputes_on_host = True

    def compile(self, schedule: Schedule, args: Sequence[Tensor]) -> Compilation:
        assembled = self.pipeline.lower(schedule, args, LAST_SHARED_PASS)
        code = compile_program(self.pipeline.run(assembled), schedule, args, self)
        return replace(code, assembled=assembled)

    def build(
        self, schedule: Schedule, args: Sequence[Tensor], target: str, name: str
    ) -> CpuKernel:
        return CpuKernel(self, Routine.of(self.compile(schedule, args)), target, name)

    def warm_up(self) -> None:
        runtime.imports()

    def precomputer(self, code: Compilation) -> Callable[..., list[Array]]:
        executable = CpuExecutable(code.binary, graph_of(code.schedule))
        return functools.partial(executable.precompute, argument_count=len(code.args))

    def link(self, routine: Routine, target: str) -> CpuSequence:
        self.check_runs_here()
        return CpuSequence(self, routine, target, "engine")

    def load(
        self, schedule: Schedule, binary: Binary, bound: Any, arrays: Mapping[Parameter, Array]
    ) -> LoadedKernel:
        graph = graph_of(schedule)
        executable, buffers = CpuExecutable(binary, graph), stored_constants(graph)
        buffers += executable.precompute(buffers, argument_count=len(arrays))
        outputs = {id(y): n for n, (x, y) in enumerate(arrays.items()) if x.is_output}
        arguments = [
            runtime.Argument(x.dtype, y.shape, x.is_output, target=outputs.get(id(y)))
            for x, y in arrays.items()
        ]
        entry = executable.entry_point(arguments, buffers, *bound)
        call = functools.partial(entry, *arrays.values())

        def run() -> None:
            executable.check(call())

        def once() -> float:
            runtime.poison_workspace()
            return wall_clock(run)

        return LoadedKernel(once, lambda seconds: time_calls(run, seconds, samples=1), run)

    def export(self, interface: Interface) -> list[Path]:
        return library.write(interface, self)

    def peak_flops(self, seconds: float = 0.2) -> float:
        return peak.gauge(self)(seconds)
