"""Copies to shared memory that a thread need not wait for.

    S[tx] = A[32 * k + tx]   ->   fetch(&S[tx], &A[32 * k + tx], bytes=4)
    barrier()                     barrier()

A plain copy goes through a register, and so stalls until its load arrives. From sm_80 on, PTX's
`cp.async` copies 4, 8 or 16 bytes in the background, and the code generator makes a fetch into one.
"""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

from schedules.lower import ir
from schedules.lower.build import map_children
from schedules.lower.gpu.vectors import padded
from schedules.lower.ir import Assign, Buffer, CooperativeFetch, Copy, IfThenElse, Load, Stmt
from te.lang import dtypes

_NARROWEST_FETCH = 4


def mark_fetches(stmt: Stmt) -> Stmt:
    """Mark as a fetch each copy from global to shared memory that nothing reads before a barrier.

    That is every such copy, unless its own stage reads it, as a reduction does. Afterwards a marked
    copy may go on until a barrier waits for it.
    """
    stmt = map_children(stmt, mark_fetches)
    if not isinstance(stmt, CooperativeFetch):
        return stmt
    filled = {x for x in ir.written(stmt) - _read(stmt) if x.scope == "shared"}
    return replace(stmt, body=_marked(stmt.body, filled))


def _marked(stmt: Stmt, filled: Set[Buffer]) -> Stmt:
    match stmt:
        case Copy(target, source, size) if target.buffer in filled:
            is_fetch = source.buffer.scope == "global" and size >= _NARROWEST_FETCH
            return replace(stmt, is_fetch=is_fetch)
        case Assign((target,), (Load() as source,)) if target.buffer in filled:
            copy = _marked(Copy(target, source, dtypes.size_of(target.dtype)), filled)
            return copy if isinstance(copy, Copy) and copy.is_fetch else stmt
        case Assign((target,), (IfThenElse(operands=(condition, Load() as source, other)),)):
            taken = _marked(Assign((target,), (source,)), filled)
            if isinstance(taken, Copy):
                return padded(condition, other, taken, Assign((target,), (other,)))
    return map_children(stmt, lambda child: _marked(child, filled))


def _read(body: Stmt) -> set[Buffer]:
    def sources(stmt: Stmt) -> list[ir.Value]:
        if isinstance(stmt, Copy):
            return [stmt.source, *filter(None, [stmt.only_if])]
        return list(stmt.values if isinstance(stmt, Assign) else ir.own_values(stmt))

    values = ir.parts([value for stmt in ir.statements(body) for value in sources(stmt)])
    return {value.buffer for value in values if isinstance(value, Load)}
