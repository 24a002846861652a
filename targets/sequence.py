"""Several compiled kernels that are called as one, with no Python between them on a CPU."""

from __future__ import annotations

import functools
import itertools
import statistics
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import schedules
from schedules.schedule import graph_of
from targets.cuda import executable as cuda
from targets.cuda.binary import Steps
from targets.cuda.gpu import Gpu
from targets.cuda.kernel import CudaCalls, Launcher
from targets.cuda.queue import Memory
from targets.errors import TargetError
from targets.kernel import Kernel
from targets.llvm import runtime
from targets.llvm.cpu import Cpu
from targets.llvm.executable import Executable
from targets.llvm.kernel import CpuCalls
from targets.parameter import stored_constants
from targets.steps import Offset, Step
from targets.target import parse_target
from te.arith import Index
from te.dtypes import Array
from te.shapes import Sizes, doubtful_extents, size_variables
from te.tensor import ExternOp, operations

_IN_ARENA, _ABSOLUTE = -1, -2
# A status tells the step from that step's own status.
_STATUSES = 1 << 12


def sequence(interface: ExternOp, steps: Sequence[Step], arena: int, target: str) -> KernelSequence:
    """To its caller a sequence is like an extern: `interface` has its arguments and formats."""
    device = parse_target(target)
    device.check_runs_here()
    if isinstance(device, Cpu):
        return _CpuSequence(interface, steps, arena, target, device)
    return _CudaSequence(interface, steps, arena, target, device)


class KernelSequence(Kernel):
    def __init__(self, interface: ExternOp, steps: Sequence[Step], arena: int, target: str) -> None:
        schedule, sizes = (
            schedules.create_schedule(interface),
            size_variables(operations([interface])),
        )
        super().__init__(schedule, interface.arguments, target, "engine", sizes, Index.of(arena))
        self._steps = steps
        for step in steps:
            ours = {var: size.index for var, size in step.sizes.items()}
            doubts = doubtful_extents(graph_of(step.code.schedule).declared) if ours else ()
            self._doubtful_extents += [(name, extent.substitute(ours)) for name, extent in doubts]

    def source(self, language: str | None = None) -> str:
        raise TargetError("a sequence of kernels has no source of its own")

    def step_seconds(self, arrays: Sequence[Any], repeats: int) -> list[float]:
        """The median time of each step, in the midst of the others."""
        rounds = self._timed(arrays, repeats + 1)[1:]
        return list(map(statistics.median, zip(*rounds, strict=True)))

    @abstractmethod
    def _timed(self, arrays: Sequence[Any], repeats: int) -> list[list[float]]: ...


class _CpuSequence(KernelSequence, CpuCalls):
    def __init__(
        self, interface: ExternOp, steps: Sequence[Step], arena: int, target: str, cpu: Cpu
    ) -> None:
        super().__init__(interface, steps, arena, target)
        self._cpu = cpu
        self._executables = [
            Executable(code.binary, graph_of(code.schedule), len(code.args), constants)
            for code, constants, *_ in steps
        ]
        if not self._sizes:
            self._static_plan = self._plan_for([], ())

    def _entry_point(
        self, arguments: Sequence[runtime.Argument], sizes: Sizes, clock: Array | None = None
    ) -> Callable[..., int]:
        rows, owned = list[list[int]](), list[Array]()
        for n, (step, executable) in enumerate(zip(self._steps, self._executables, strict=True)):
            function, constants = executable.addresses
            owned.append(np.array([sizes[step.sizes[var]] for var in step.code.sizes], np.int64))
            places = [
                (_IN_ARENA, x.bytes) if isinstance(x, Offset) else (x, 0) for x in step.places
            ]
            places += [(_ABSOLUTE, address) for address in constants]
            head = [
                function,
                owned[-1].ctypes.data,
                step.workspace.bytes,
                n * _STATUSES,
                len(places),
            ]
            rows.append(head + [word for place in places for word in place])
        header = [len(rows), max(row[4] for row in rows), 0 if clock is None else clock.ctypes.data]
        table = header + [word for row in rows for word in row]
        return runtime.sequence_entry_point(arguments, table, owned, int(self._workspace))

    def _check(self, status: int) -> None:
        step, own = divmod(status, _STATUSES) if status > 0 else (0, status)
        self._executables[step].check(own)

    def _timed(self, arrays: Sequence[Any], repeats: int) -> list[list[float]]:
        plan, ready = self._prepare(arrays)
        clock = np.zeros((len(self._steps) + 1, 2), np.int64)
        run = self._entry_point(self._arguments(plan.shapes), plan.sizes, clock)
        rounds = []
        for _ in range(repeats):
            self._check(run(*ready))
            rounds.append((np.diff(clock, axis=0) @ [1, 1e-9]).tolist())
        return rounds


class _CudaSequence(KernelSequence, CudaCalls):
    def __init__(
        self, interface: ExternOp, steps: Sequence[Step], arena: int, target: str, gpu: Gpu
    ) -> None:
        super().__init__(interface, steps, arena, target)
        self._gpu = gpu
        self._executables: list[cuda.Executable] = []
        for code, constants, *_ in steps:
            stored = stored_constants(graph_of(code.schedule), constants)
            before = self._executables[0].queue if self._executables else None
            self._executables.append(
                cuda.Executable(code.binary.binary, stored, gpu, len(code.args), before)
            )
        with (queue := self._executables[0].queue).active():
            self._arena = queue.allocate(arena)

    def _loaded(self) -> Sequence[cuda.Executable]:
        return self._executables

    def _launcher(self, sizes: Sizes) -> Launcher:
        self._parts = parts = [
            self._part(step, executable, sizes)
            for step, executable in zip(self._steps, self._executables, strict=True)
        ]

        def launch(arguments: Sequence[Memory]) -> None:
            for part in parts:
                part(arguments)

        return launch

    def _part(self, step: Step, executable: cuda.Executable, sizes: Sizes) -> Launcher:
        own = {var: sizes[size] for var, size in step.sizes.items()}
        launches: Steps = step.code.binary.steps(own)
        within = functools.partial(executable.queue.within, self._arena)
        starts = itertools.accumulate([step.workspace.bytes, *launches.scratch])
        run = cuda.Run(executable, launches, list(map(within, starts, launches.scratch)))
        sized = zip(step.places, step.code.binary.argument_bytes(own), strict=True)
        places = [
            (x, within(x.bytes, size) if isinstance(x, Offset) else None) for x, size in sized
        ]
        return lambda given: run([given[x] if isinstance(x, int) else part for x, part in places])

    def _timed(self, arrays: Sequence[Any], repeats: int) -> list[list[float]]:
        with self._bound(arrays) as (queue, _, memories, _):
            return [
                [queue.seconds(functools.partial(part, memories)) for part in self._parts]
                for _ in range(repeats)
            ]
