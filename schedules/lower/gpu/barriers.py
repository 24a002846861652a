"""Where the threads of a block wait for each other, and for their fetches."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from typing import NamedTuple

from schedules.lower import ir
from schedules.lower.build import block, when
from schedules.lower.gpu.guards import needs_all_threads
from schedules.lower.gpu.overlays import overlapping
from schedules.lower.ir import Stmt


class _Accesses(NamedTuple):
    """Of shared buffers."""

    reads: Set[ir.Buffer] = frozenset()
    writes: Set[ir.Buffer] = frozenset()
    fetches: bool = False  # whether a write comes from global memory, and so may be in flight
    is_uncommitted: bool = False  # whether such a write is in no group yet

    def __or__(self, other: _Accesses) -> _Accesses:
        return _Accesses(*map(operator.or_, self, other))

    def must_wait_for(self, earlier: _Accesses) -> bool:
        return bool(self.writes & earlier.reads or (self.reads | self.writes) & earlier.writes)


def insert_barriers(launch: ir.Launch) -> ir.Launch:
    """Make a block's threads wait wherever one might overtake another in shared memory.

        for k in range(n):   ->   for k in range(n):
            fill S                    barrier()    # until all have read the last S
            read S                    fill S
                                      barrier()    # until all have filled it
                                      read S

    The walk carries the buffers that were read and written since the last barrier, and adds one
    before any access that conflicts with them, as TVM's ThreadSync does. Afterwards a barrier lies
    between filling a buffer and reading it, and before it is refilled or another takes its memory.
    Within a stage each element is only ever touched by one thread, which needs none. A barrier
    waits for fetches only if it follows some, so that it does not drain a pipeline around it.
    """
    body, _ = _Walk(overlapping(launch)).synchronized(launch.body, _Accesses(), frozenset())
    return replace(launch, body=body)


@dataclass
class _Walk:
    overlaps: Mapping[ir.Buffer, Set[ir.Buffer]]

    def synchronized(
        self, stmt: Stmt, pending: _Accesses, filling: Set[ir.Buffer]
    ) -> tuple[Stmt, _Accesses]:
        """`pending` is what has happened since the last barrier, before `stmt` and after it."""
        if isinstance(stmt, ir.Barrier):
            must_drain = pending.is_uncommitted or (pending.fetches and stmt.in_flight is None)
            return ir.Barrier(0) if must_drain else stmt, _Accesses()
        if isinstance(stmt, ir.CommitFetches):
            return stmt, pending._replace(is_uncommitted=False)
        if isinstance(stmt, ir.CooperativeFetch):
            own, inside = _writes(stmt), filling | set(stmt.buffers)
            first = own if needs_all_threads(stmt.body) else own | _reads(stmt.body, inside)
            before, pending = _waiting(first, pending)
            body, pending = self.synchronized(stmt.body, pending, inside)
            return block([*before, replace(stmt, body=body)]), pending | own
        if not needs_all_threads(stmt):
            reads = _reads(stmt, filling)
            displaced = {x for buffer in ir.written(stmt) for x in self.overlaps.get(buffer, ())}
            before, pending = _waiting(reads._replace(writes=displaced), pending)
            return block([*before, stmt]), pending | reads
        if isinstance(stmt, ir.Block):
            parts = []
            for inner in stmt.body:
                inner, pending = self.synchronized(inner, pending, filling)
                parts.append(inner)
            return block(parts, stmt.buffers), pending
        if isinstance(stmt, ir.If):
            then, taken = self.synchronized(stmt.then, pending, filling)
            otherwise, skipped = self.synchronized(stmt.otherwise, pending, filling)
            return when(stmt.condition, then, otherwise), taken | skipped
        assert isinstance(stmt, ir.For)
        # The second time round, the body meets what its own end has left pending.
        body, after = self.synchronized(stmt.body, pending, filling)
        body, after = self.synchronized(body, pending | after, filling)
        always_runs = (stmt.stop - stmt.start).low > 0
        return replace(stmt, body=body), after if always_runs else after | pending


def _waiting(accesses: _Accesses, pending: _Accesses) -> tuple[list[Stmt], _Accesses]:
    if not accesses.must_wait_for(pending):
        return [], pending
    return [ir.Barrier(0 if pending.fetches else None)], _Accesses()


def _writes(fill: ir.CooperativeFetch) -> _Accesses:
    """Those of a fill that runs ahead are the business of its pipeline's own barrier."""
    if fill.ahead or not fill.buffers:
        return _Accesses()
    fetches = any(load.buffer.scope == "global" for load in ir.loads(fill))
    return _Accesses(writes=frozenset(fill.buffers), fetches=fetches, is_uncommitted=fetches)


def _reads(stmt: Stmt, filling: Set[ir.Buffer]) -> _Accesses:
    buffers = {load.buffer for load in ir.loads(stmt)}
    return _Accesses(reads={buffer for buffer in buffers - filling if buffer.scope == "shared"})
