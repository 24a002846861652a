"""How a GPU differs while loops are assembled: it has launches, memories and tensor cores."""

from __future__ import annotations

import math
from collections.abc import Sequence

from schedules.lower.gpu.atomics import in_launches
from schedules.lower.gpu.bindings import (
    DIVIDED,
    check_attached_scan,
    check_bindings,
    memory_of,
    runs_on_tensor_cores,
    updates_atomically,
)
from schedules.lower.gpu.fragments import in_fragments
from schedules.lower.ir import NOTHING, Buffer, CooperativeFetch, Launch, Stmt, contains
from schedules.lower.nest.backend import Backend
from schedules.lower.nest.loops import Loop, first_reduction_loop
from schedules.lower.nest.nests import Nest, Reader
from schedules.lower.nest.reductions import Reduction
from schedules.lower.nest.runs import LONGEST_RUN
from schedules.state import LoopKind, StageState
from te.arith import Index

# In partial results of one thread.
_LARGE_TILE, _LARGEST_TILE = 8, 1024


class GpuBackend(Backend):
    """A stage at the root is a kernel launch, and one in shared memory is a cooperative fetch."""

    ignored_kinds = (LoopKind.PARALLEL,)
    prefetches = False
    longest_run = 4096

    def run_length(self, loops: Sequence[Loop]) -> float:
        """A thread has no registers to spare for a copy of a large tile: only deep sums get one."""
        first = first_reduction_loop(loops)
        loops = [*(x for x in loops[:first] if x.kind is LoopKind.VIRTUAL), *loops[first:]]
        partials = math.prod(x.extent.high for x in loops if not (x.reduces or x.tensorized))
        if partials > _LARGEST_TILE:  # not even its local memory would do
            return math.inf
        is_large = partials > _LARGE_TILE or any(loop.tensorized for loop in loops)
        return self.longest_run if is_large else LONGEST_RUN

    def scope(self, stage: StageState) -> str:
        memory = memory_of(stage)
        return (
            DIVIDED
            if memory == "shared" and stage.scope == "local" and not stage.slides
            else memory
        )

    def serves_block(self, stage: StageState) -> bool:
        return memory_of(stage) == "shared"

    def check(self, nest: Nest, readers: Sequence[Reader]) -> None:
        check_bindings(nest, readers)

    def check_scan(
        self, scan: StageState, inside: Sequence[StageState], readers: Sequence[Reader]
    ) -> None:
        check_attached_scan(scan, inside, readers)

    def updates_atomically(self, nest: Nest) -> bool:
        return updates_atomically(nest)

    def atomic_updates(self, nest: Nest, reduction: Reduction) -> Stmt:
        return in_launches(nest, reduction)

    def at_root(self, name: str, loops: Stmt) -> Stmt:
        is_done = loops is NOTHING or contains(loops, Launch)
        return loops if is_done else Launch(name, loops)

    def attached(self, stage: StageState, buffers: Sequence[Buffer], loops: Stmt) -> Stmt:
        if memory_of(stage) == "shared":
            return CooperativeFetch(tuple(buffers), loops, stage.pipeline_stages)
        return loops

    def reduce(
        self,
        stage: StageState,
        reduction: Reduction,
        loops: Sequence[Loop],
        guards: Sequence[Index],
    ) -> Stmt:
        if runs_on_tensor_cores(stage):
            return in_fragments(stage, reduction, loops, guards)
        return reduction.with_invariants(loops, guards, in_tile=True).statement(loops, guards)
