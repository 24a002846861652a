"""A step of a reduction that its masks leave whole runs without them.

A causal mask cuts only the blocks of scores on the diagonal. Yet each score of every block would
test it three times: for the maximum, for its power and for their sum.

    for k in range(n):                  ->   for k in range(n):
        P[i, j] = exp(..) if                     if 64 * k + 63 <= first row of the block:
            64 * k + j <= row else 0                 P[i, j] = exp(..)
                                                 else:
                                                     as before

FlashAttention writes its loop twice for the same reason. A CPU's pass is `specialize_tiles`.
"""

from __future__ import annotations

from dataclasses import replace

from schedules.lower import ir
from schedules.lower.build import all_of, assuming, block, holds, map_children, when
from schedules.lower.ir import Stmt
from schedules.lower.nest.loops import necessary
from schedules.state import THREADS
from te.arith import lowest


def specialize_steps(launch: ir.Launch) -> ir.Launch:
    """Give a step whose stages stay in registers a second version, for when all its masks pass.

    The test is the same for all of a block's threads, so either version may hold barriers.
    """
    threads = {var for kind, var in launch.indices.items() if kind in THREADS}

    def visit(stmt: Stmt) -> Stmt:
        stmt = map_children(stmt, visit)
        if not (isinstance(stmt, ir.For) and stmt.reduces and isinstance(stmt.body, ir.Block)):
            return stmt
        fetches = (x for x in ir.statements(stmt) if isinstance(x, ir.CooperativeFetch))
        values = (value for x in fetches if not x.buffers for value in ir.values(x))
        tests = [x.index for x in values if isinstance(x, ir.Predicate)]
        running = threads | {loop.var for loop in ir.loops(stmt.body)}
        # Only what cuts off an end of the loop is likely to pass in most of its steps.
        masks = [x for x in tests if x.stride(stmt.var) and not ir.depends_on_data(x)]
        worst = {x: y for x in masks if (y := lowest(x, running)) is not None and y.high >= 0}
        if not worst:
            return stmt
        # What a pipeline does for later steps is the same in both.
        parts = stmt.body.body
        first = max((n + 1 for n, x in enumerate(parts) if _leads(x)), default=0)
        step = block(parts[first:])
        is_whole = all_of(map(holds, necessary(worst.values())))
        step = when(is_whole, assuming(step, list(worst)), step)
        return replace(stmt, body=block([*parts[:first], step], stmt.body.buffers))

    return replace(launch, body=visit(launch.body))


def _leads(stmt: Stmt) -> bool:
    inner = stmt.then if ir.is_guard(stmt) else stmt
    fills = inner.body if isinstance(inner, ir.Block) else [inner]
    are_ahead = all(isinstance(x, ir.CooperativeFetch) and x.ahead for x in fills)
    return are_ahead or isinstance(stmt, ir.CommitFetches)
