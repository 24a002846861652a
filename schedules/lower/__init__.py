"""Lowering: assemble the loops that a schedule describes, then run the passes in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from schedules.errors import ScheduleError
from schedules.lower import passes, prefetches, tiles
from schedules.lower.arguments import checked_arguments
from schedules.lower.assemble import assemble
from schedules.lower.ir import Program, Stmt
from schedules.schedule import Schedule, graph_of
from te.tensor import Tensor

Pass = Callable[[Program], Program]


def pipeline(vector_bytes: int) -> dict[str, Pass]:
    return {
        "serialize_inner_parallel_loops": _each(passes.serialize_inner_parallel_loops),
        "check_unrolling": _each(passes.check_unrolling),
        "narrow_loops": _each(passes.narrow_loops),
        "flatten_buffers": passes.flatten_buffers,
        "split_vectors": _each(partial(passes.split_vectors, vector_bytes=vector_bytes)),
        "spread_prefetches": _each(prefetches.spread_prefetches),
        "specialize_tiles": _each(tiles.specialize_tiles),
        "unroll_loops": _each(passes.unroll_loops),
    }


def lower(
    schedule: Schedule,
    args: Sequence[Tensor],
    *,
    until: str = "narrow_loops",
    vector_bytes: int = 32,
    simple_mode: bool = False,
) -> Program:
    """The loops of a schedule, which print as pseudo-Python.

    By default they are as the schedule describes them. `until` names a later pass to stop after,
    for a CPU with registers of `vector_bytes`. `simple_mode` is accepted for TVM's sake.
    """
    steps = pipeline(vector_bytes)
    if until not in steps:
        raise ScheduleError(f"there is no pass {until!r}; the passes are {', '.join(steps)}.")
    graph = graph_of(schedule)
    program = assemble(graph, checked_arguments(graph, args))
    for name, run in steps.items():
        program = run(program)
        if name == until:
            break
    return program


def _each(function: Callable[[Stmt], Stmt]) -> Pass:
    return lambda program: replace(
        program, prepare=function(program.prepare), body=function(program.body)
    )
