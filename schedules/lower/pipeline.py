"""Lowering for one kind of device: place the stages, assemble their loops, and run the passes.

    schedule  --place-->  Placement  --assemble-->  Program  --pass-->  ...  --pass-->  Program

Every step can be printed:

    from schedules.lower import cpu

    pipeline = cpu.pipeline(vector_bytes=32)
    print(pipeline.place(s, args))                    # where each stage runs, and over what region
    print(pipeline.lower(s, args, until="assemble"))  # the loops before any pass
    print(pipeline.lower(s, args))                    # what code is generated from

To add a pass, write its function, add a line to the list in `cpu/__init__.py` or
`gpu/__init__.py`, and add an example to `tests/schedules/passes`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from schedules.errors import ScheduleError
from schedules.lower.arguments import checked_arguments
from schedules.lower.build import map_children
from schedules.lower.ir import Launch, Stmt
from schedules.lower.nest.assemble import assemble
from schedules.lower.nest.backend import Backend
from schedules.lower.nest.placement import Placement
from schedules.lower.program import Program
from schedules.schedule import Schedule, graph_of
from te.lang.tensor import Tensor

# A pass goes by the name of its function.
Pass = Callable[[Program], Program]


@dataclass(frozen=True)
class Pipeline:
    """The passes of a kind of device, in order, and what assembling loops must know of it."""

    backend: Backend
    passes: Sequence[Pass]

    @property
    def longest_run(self) -> int:
        """The most terms of a sum that are added in one run, which bounds its rounding error."""
        return self.backend.longest_run

    def place(self, schedule: Schedule, args: Sequence[Tensor]) -> Placement:
        """Where each stage runs, and the region that it computes there."""
        graph = graph_of(schedule)
        return Placement(graph, checked_arguments(graph, args), self.backend)

    def lower(
        self, schedule: Schedule, args: Sequence[Tensor], until: str | None = None
    ) -> Program:
        """The program that code is generated from, or that after the step named `until`.

        `args` are exactly the kernel's arguments.
        """
        return self.run(assemble(self.place(schedule, args)), until)

    def run(self, program: Program, until: str | None = None) -> Program:
        """An assembled program after all the passes, or after the step named `until`."""
        names = ["assemble", *(run.__name__ for run in self.passes)]
        if until is not None and until not in names:
            raise ScheduleError(f"there is no pass {until!r}; the passes are {', '.join(names)}.")
        for run in self.passes[: names.index(until) if until else None]:
            program = run(program)
        return program


def on_loops(function: Callable[..., Stmt], **options: object) -> Pass:
    """The pass that applies a function to a program's loops: those of its body and of `prepare`."""

    @functools.wraps(function)
    def run(program: Program) -> Program:
        prepare, body = function(program.prepare, **options), function(program.body, **options)
        return replace(program, prepare=prepare, body=body)

    return run


def on_launches(function: Callable[[Launch], Launch]) -> Pass:
    """The pass that applies a function to each of a program's GPU kernels."""

    @functools.wraps(function)
    def visit(stmt: Stmt) -> Stmt:
        return function(stmt) if isinstance(stmt, Launch) else map_children(stmt, visit)

    return on_loops(visit)
