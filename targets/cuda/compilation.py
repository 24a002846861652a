"""A schedule compiled for a GPU: its `__global__` functions, and the launches that a call makes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from schedules import Schedule, ScheduleError
from schedules.lower import ir
from schedules.lower.gpu.bindings import WARP
from schedules.lower.gpu.vectors import WIDEST_ACCESS
from schedules.lower.program import Program
from schedules.state import BLOCKS, THREADS
from targets.compilation import Binary, Compilation
from targets.cuda import codegen, emulation, nvrtc
from targets.cuda.codegen import STATUS, CudaSource, GlobalFunction
from targets.cuda.description import (
    GRID_LIMITS,
    MOST_THREADS,
    REGISTERS_PER_BLOCK,
    THREAD_LIMITS,
    GpuDescription,
)
from targets.cuda.launch_list import Launch, Launches, LaunchList, Loop
from targets.cuda.queue import Slot
from targets.steps import KernelCall
from targets.workspace import Place, Workspace
from te.arith import ZERO
from te.lang.shapes import Sizes
from te.lang.tensor import Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class GpuCompilation(Compilation):
    program: Program
    functions: dict[ir.Launch, GlobalFunction]
    usage: dict[str, nvrtc.Usage]  # by the name of the function; empty under emulation
    body: HostCode
    prepare: HostCode


def compilation_of(step: KernelCall) -> GpuCompilation:
    assert isinstance(step.code, GpuCompilation)
    return step.code


def compile_schedule(
    schedule: Schedule, args: Sequence[Tensor], gpu: GpuDescription
) -> GpuCompilation:
    """Raises `ScheduleError` if the code exceeds a limit of the GPU."""
    program, (source, functions, failures) = checked_source(schedule, args, gpu)
    if gpu.is_emulated:
        code = emulation.compile_source(source, functions.values(), gpu.sanitizer)
        usage: dict[str, nvrtc.Usage] = {}
    else:
        code, _, usage = nvrtc.compile_source(source, gpu.arch)
        for function in functions.values():
            _check_registers(function, usage[function.name].registers)
    body, prepare = HostCode(program, functions), HostCode(program, functions, prepares=True)
    binary = Binary.of(program, code, prepare.listed.to_json(), failures, body.listed.to_json())
    spills = sum(usage[functions[x].name].spill_bytes for x in _launches(program.body) if usage)
    common = schedule, args, program.sizes, body.workspace.size, binary, source, spills
    return GpuCompilation(
        *common, program=program, functions=functions, usage=usage, body=body, prepare=prepare
    )


def checked_source(
    schedule: Schedule, args: Sequence[Tensor], gpu: GpuDescription
) -> tuple[Program, CudaSource]:
    program = gpu.pipeline.lower(schedule, args)
    generated = codegen.generate(program, gpu)
    for launch, function in generated.functions.items():
        demands = [
            *(
                (f"iterations bound to {x.value}", launch.extent(x).low, most)
                for x, most in zip(BLOCKS + THREADS, GRID_LIMITS + THREAD_LIMITS, strict=True)
            ),
            ("threads in a block", math.prod(function.threads), MOST_THREADS),
            ("bytes of shared memory", function.shared_bytes, gpu.shared_bytes),
        ]
        for what, amount, limit in demands:
            if amount > limit:
                raise ScheduleError(
                    f"cannot launch '{launch.name}': it has {amount:,} {what}, and the limit of "
                    f"{gpu.arch} is {limit:,}."
                )
    return program, generated


def _check_registers(function: GlobalFunction, registers: int) -> None:
    threads = -(-math.prod(function.threads) // WARP) * WARP
    if registers * threads > REGISTERS_PER_BLOCK:
        raise ScheduleError(
            f"cannot launch '{function.name}': {threads} threads take {registers} registers each, "
            f"and a block's limit is {REGISTERS_PER_BLOCK:,}."
        )


def _launches(stmt: ir.Stmt) -> list[ir.Launch]:
    return [x for x in ir.statements(stmt) if isinstance(x, ir.Launch)]


class HostCode:
    """What is left outside the kernels: their order, a scan's steps, and intermediates' memory."""

    def __init__(
        self, program: Program, functions: dict[ir.Launch, GlobalFunction], prepares: bool = False
    ) -> None:
        self.stmt = body = program.prepare if prepares else program.body
        self._functions = functions
        self.slots = {buffer: Slot(n) for n, buffer in enumerate([*program.buffers, STATUS])}
        self.workspace = Workspace(WIDEST_ACCESS)
        self._place_intermediates(body.body if isinstance(body, ir.Block) else [body])
        # What is prepared from the constants alone has neither sizes nor arguments to read.
        self.listed = LaunchList(
            () if prepares else program.sizes,
            list(self._listed(body)),
            self.workspace.place_sizes,
            [ZERO if prepares else x.size_bytes for x in program.arguments],
        )

    def launches(self, sizes: Sizes) -> Launches:
        return self.listed.at([sizes[var] for var in self.listed.sizes])

    def _place_intermediates(self, stages: Sequence[ir.Stmt]) -> None:
        """Each holds a place, which is a slot, from the first stage that uses it to the last."""
        uses = list(map(self._intermediates, stages))
        last_uses = {buffer: n for n, used in enumerate(uses) for buffer in used}
        places: dict[ir.Buffer, Place] = {}
        for n, used in enumerate(uses):
            places |= {x: self.workspace.take(x.size_bytes) for x in used if x not in places}
            for buffer in (buffer for buffer in used if last_uses[buffer] == n):
                self.workspace.give_back(places[buffer])
        self.slots |= {x: Slot(len(self.slots) + place.number) for x, place in places.items()}

    def _intermediates(self, stage: ir.Stmt) -> list[ir.Buffer]:
        taken = (x for launch in _launches(stage) for x in self._functions[launch].parameters)
        return [x for x in dict.fromkeys(taken) if isinstance(x, ir.Buffer) and x not in self.slots]

    def _listed(self, stmt: ir.Stmt) -> Iterator[Launch | Loop]:
        if isinstance(stmt, ir.For):
            yield Loop(stmt.var, stmt.start, stmt.stop, list(self._listed(stmt.body)))
        elif isinstance(stmt, ir.Launch):
            function, grid = self._functions[stmt], [stmt.extent(kind) for kind in BLOCKS]
            words = [self.slots[x] if isinstance(x, ir.Buffer) else x for x in function.parameters]
            shape = grid, function.threads, function.dynamic_bytes
            yield Launch(stmt.name, function.number, function.name, *shape, words)
        else:
            for child in ir.children(stmt):
                yield from self._listed(child)
