"""What assembling loops must know of a device. All else that differs is in its passes."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from schedules.lower.ir import Buffer, Stmt
from schedules.lower.nest.loops import Loop
from schedules.lower.nest.nests import Nest, Reader
from schedules.lower.nest.reductions import Reduction
from schedules.lower.nest.runs import LONGEST_RUN
from schedules.state import BOUND, LoopKind, StageState
from te.arith import Index


class Backend:
    """A device with one memory, on which a stage is just its loops. That describes a CPU."""

    # Loops of these kinds are meant for another device, and are serial here.
    ignored_kinds: Collection[LoopKind] = BOUND
    prefetches = True
    longest_run = LONGEST_RUN

    def run_length(self, loops: Sequence[Loop]) -> float:
        """How many terms of the sum in a stage's `loops` may be added in one run."""
        return self.longest_run

    def scope(self, stage: StageState) -> str:
        """The memory that holds a stage's buffer."""
        return stage.scope

    def serves_block(self, stage: StageState) -> bool:
        """Whether an attached stage is computed for all the threads of a block at once."""
        return stage.scope == "shared"

    def check(self, nest: Nest, readers: Sequence[Reader]) -> None:
        """Refuse a stage whose readers would not get its values on this device."""

    def check_scan(
        self, scan: StageState, inside: Sequence[StageState], readers: Sequence[Reader]
    ) -> None:
        """The same for an attached scan, given the stages that run inside its steps."""

    def updates_atomically(self, nest: Nest) -> bool:
        """Whether a reduction's terms meet in memory. Then `atomic_updates` gives the stage."""
        return False

    def atomic_updates(self, nest: Nest, reduction: Reduction) -> Stmt:
        """All that runs for such a stage."""
        raise NotImplementedError

    def at_root(self, name: str, loops: Stmt) -> Stmt:
        """What runs the loops of a stage that is not attached."""
        return loops

    def attached(self, stage: StageState, buffers: Sequence[Buffer], loops: Stmt) -> Stmt:
        """What runs the loops of an attached stage, which fill `buffers`."""
        return loops

    def reduce(
        self,
        stage: StageState,
        reduction: Reduction,
        loops: Sequence[Loop],
        guards: Sequence[Index],
    ) -> Stmt:
        """The statements of a reduction, over a stage's loops from `first_reduction_loop` on."""
        return reduction.with_invariants(loops, guards).statement(loops, guards)
