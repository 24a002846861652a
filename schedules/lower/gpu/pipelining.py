"""Software pipelining: shared stages are filled some iterations before they are read.

A fetch from global memory takes hundreds of cycles, which may be longer than the arithmetic of an
iteration. With three buffers, two iterations' fetches are in flight while a third is read:

    for k in range(n):   ->   fill S[0] for 0;  commit_fetches()
        fill S for k          fill S[1] for 1;  commit_fetches()
        read S                for k in range(n):
                                  barrier(in_flight=1)       # all but the latest group have arrived
                                  fill S[(k + 2) % 3] for k + 2;  commit_fetches()
                                  read S[k % 3]

A thread waits for its fetches by groups, oldest first. Every iteration commits one, even if it is
empty, so the count is the same at the end of the loop. The one barrier also says that all threads
have read the buffer that is filled next. This is the main loop of CUTLASS's multistage kernels, and
with two buffers TVM's InjectDoubleBuffer.
"""

from __future__ import annotations

from dataclasses import replace

from schedules.lower import ir
from schedules.lower.build import block, holds, map_children, substitute, when
from schedules.lower.gpu.guards import needs_all_threads
from schedules.lower.gpu.virtual import in_slot, with_slots
from schedules.lower.ir import Stmt
from schedules.lower.passes import narrowed
from te.arith import Index


def double_buffer(launch: ir.Launch) -> ir.Launch:
    """Give each shared stage that asks for it several buffers, and fill them ahead in turn.

    Afterwards the fetches overlap with the arithmetic, and an iteration needs one barrier in place
    of two. A stage that reads what the same iteration computes outside it is left alone.
    """
    rings: dict[ir.Buffer, ir.Buffer] = {}

    def visit(stmt: Stmt) -> Stmt:
        stmt = map_children(stmt, visit)
        if isinstance(stmt, ir.For) and _fills_that_can_lead(stmt.body):
            stmt = narrowed(stmt)  # so that nothing is fetched for the iterations that are skipped
            if isinstance(stmt, ir.For):
                return _pipelined(stmt, rings)
        return stmt

    body = visit(launch.body)
    return replace(launch, body=body, shared=tuple(rings.get(x, x) for x in launch.shared))


def _pipelined(loop: ir.For, rings: dict[ir.Buffer, ir.Buffer]) -> Stmt:
    fills, now = _fills_that_can_lead(loop.body), loop.var.index
    wanted = max(fill.stages for fill in fills)
    stages = int(max(min(wanted, (loop.stop - loop.start).high), 2))
    buffers = {x: with_slots(x, Index.of(stages)) for fill in fills for x in fill.buffers}
    rings.update(buffers)
    # With two buffers, every barrier waits for all fetches, so they need no groups.
    commit = ir.CommitFetches() if stages > 2 else ir.NOTHING

    def for_iteration(index: Index, ahead: bool) -> Stmt:
        filled = block(
            ir.CooperativeFetch(
                tuple(map(buffers.__getitem__, fill.buffers)),
                in_slot(substitute(fill.body, {loop.var: index}), buffers, index % stages),
                ahead=ahead,
            )
            for fill in fills
        )
        return block([when(holds(loop.stop - 1 - index), filled), commit])

    first = [for_iteration(loop.start + n, ahead=n > 0) for n in range(stages - 1)]
    following = for_iteration(now + stages - 1, ahead=True)
    rest = in_slot(_without(loop.body, fills), buffers, now % stages)
    return block([*first, replace(loop, body=block([ir.Barrier(stages - 2), following, rest]))])


def _fills_that_can_lead(body: Stmt) -> list[ir.CooperativeFetch]:
    def direct(stmt: Stmt) -> list[ir.CooperativeFetch]:
        if isinstance(stmt, ir.Block | ir.If):
            return [fill for child in ir.children(stmt) for fill in direct(child)]
        return [stmt] if isinstance(stmt, ir.CooperativeFetch) and stmt.stages > 1 else []

    def is_independent(fill: ir.CooperativeFetch) -> bool:
        others = ir.written(body) - ir.written(fill)
        reads_others = any(load.buffer in others for load in ir.loads(fill))
        return not (reads_others or needs_all_threads(fill.body))

    return list(filter(is_independent, direct(body)))


def _without(stmt: Stmt, fills: list[ir.CooperativeFetch]) -> Stmt:
    return ir.NOTHING if stmt in fills else map_children(stmt, lambda child: _without(child, fills))
