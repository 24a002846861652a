"""Requests that change speed alone: prefetching, and unrolling by pragma."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import replace

from schedules.lower.build import map_children
from schedules.lower.ir import NOTHING, Buffer, For, Hint, Load, Stmt, depends_on_data, statements
from schedules.lower.passes import unrolled_size
from schedules.lower.windows import Access
from schedules.state import LoopKind
from te import dtypes
from te.arith import ZERO, Var, ceil_div, span, union

_CACHE_LINE = 64


def prefetch(
    buffer: Buffer, accesses: Sequence[Access], fixed: Set[Var], var: Var, distance: int
) -> Stmt:
    """Touch each cache line that the accesses will read `distance` iterations of `var` from now.

    An access that depends on data is left out: where it will read is not known yet.
    """
    accesses = [access for access in accesses if not depends_on_data(*access)]
    running = {x for access in accesses for index in access for x in index.loop_variables} - fixed
    later = {var: var.index + distance}
    indices, loops = [], []
    for n in range(len(buffer.shape)):
        needed = union([span(access[n], running) for access in accesses])
        if needed is None or needed.width.high >= max(buffer.shape[n].high, 1) * 2:
            return NOTHING  # nothing is read here, or the reads are scattered far beyond the buffer
        step = _CACHE_LINE // dtypes.size_of(buffer.dtype) if n == len(buffer.shape) - 1 else 1
        count = ceil_div(needed.width + 1, step)
        loops.append((Var("line", 0, count - 1), count))
        indices.append(needed.first.substitute(later) + loops[-1][0].index * step)
    body: Stmt = Hint(Load(buffer, indices))
    for line, count in reversed(loops):
        body = For(line, ZERO, count, LoopKind.SERIAL, body)
    return body


def auto_unroll(stmt: Stmt, steps: int) -> Stmt:
    """Unroll loops from the innermost out, while each comes to at most `steps` statements."""
    stmt = map_children(stmt, lambda child: auto_unroll(child, steps))
    if isinstance(stmt, For) and stmt.kind is LoopKind.SERIAL and stmt.count:
        kinds = {inner.kind for inner in statements(stmt.body) if isinstance(inner, For)}
        if (
            kinds <= {LoopKind.UNROLLED, LoopKind.VECTORIZED}
            and stmt.count * unrolled_size(stmt.body) <= steps
        ):
            return replace(stmt, kind=LoopKind.UNROLLED)
    return stmt
