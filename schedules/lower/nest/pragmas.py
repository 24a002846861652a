"""Requests that change speed alone: prefetching, and unrolling by pragma.

A prefetch is bounds inference again, as in Halide. The box that one iteration of a loop reads is
moved some iterations ahead, and one element of each of its cache lines is touched:

    for i in range(4):          ->   for i in range(4):
        for k in range(64):              for line in range(4):
            B[i] += A[i, k]                  prefetch(A[i + 1, 16 * line])
                                         for k in range(64):
                                             B[i] += A[i, k]
"""

from __future__ import annotations

import math
from collections.abc import Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from schedules.errors import MAX_UNROLLED_STATEMENTS
from schedules.lower import ir
from schedules.lower.build import map_children
from schedules.lower.ir import Stmt
from schedules.lower.nest.loops import Loop
from schedules.lower.nest.regions import Access, split_dimensions
from schedules.lower.passes import unrolled_size
from schedules.state import LoopKind
from te.arith import ONE, ZERO, Index, Mod, Var, ceil_div, interval, union
from te.lang import dtypes


def prefetch(
    buffer: ir.Buffer, accesses: Sequence[Access], fixed: Set[Var], var: Var, distance: int
) -> Stmt:
    """Touch each cache line that the accesses will read `distance` iterations of `var` from now.

    An access that depends on data is left out: where it will read is not known yet.
    """
    accesses = [access for access in accesses if not ir.depends_on_data(*access)]
    shape = list(buffer.shape)
    for n in split_dimensions(accesses, shape):
        if buffer.strides[n] == buffer.strides[n + 1] * buffer.shape[n + 1]:  # one long row, then
            accesses = [
                [*x[:n], ZERO, x[n] * shape[n + 1] + x[n + 1], *x[n + 2 :]] for x in accesses
            ]
            shape[n : n + 2] = ONE, shape[n] * shape[n + 1]
    indices = [index for access in accesses for index in access]
    running = {x for index in indices for x in index.loop_variables} - fixed
    # The box around a strip of tiles that wraps around the end of a row holds whole rows.
    remainders = (x for index in indices for x in index.terms if isinstance(x, Mod))
    wrapping = [
        x for atom in remainders if atom.variables & fixed for x in atom.variables & running
    ]
    choices = [_lines(buffer, shape, accesses, running, x) for x in (None, *wrapping)]
    if not any(choices):
        return ir.NOTHING
    loops, element = fewest = min(filter(None, choices), key=lambda x: x.total)
    if fewest.total > len(accesses) * math.prod(x.high - x.low + 1 for x in running):
        return ir.NOTHING  # more lines than reads: the box around a periodic edge is whole axes
    ahead = [index.substitute({var: var.index + distance}) for index in element]
    body: Stmt = ir.Prefetch(ir.Load(buffer, ahead))
    for line, count in reversed(loops):
        body = ir.For(line, ZERO, count, LoopKind.SERIAL, body)
    return body


class _Lines(NamedTuple):
    loops: list[tuple[Var, Index]]
    element: list[Index]

    @property
    def total(self) -> float:
        return math.prod(extent.high for _, extent in self.loops)


def _lines(
    buffer: ir.Buffer,
    shape: Sequence[Index],
    accesses: Sequence[Access],
    running: Set[Var],
    walked: Var | None,
) -> _Lines | None:
    """The lines of the box around the accesses; or of a box for each value of `walked`."""
    lines, values = _Lines([], []), {}
    if walked and walked.last and not (walked.first.variables | walked.last.variables) & running:
        count = walked.last - walked.first + 1
        lines.loops.append((tile := Var("tile", 0, count - 1), count))
        values[walked] = walked.first + tile.index
    for n in range(len(buffer.shape)):
        needed = union([interval(access[n].substitute(values), running) for access in accesses])
        if needed is None or needed.width.high >= max(shape[n].high, 1) * 2:
            return None  # nothing is read here, or the reads are scattered far beyond the buffer
        # Short rows, such as pixels, share a line.
        pitch = max(buffer.strides[n].high, 1) * dtypes.size_of(buffer.dtype)
        step = int(max(ir.CACHE_LINE // pitch, 1))
        count = ceil_div(needed.width + 1, step)
        lines.loops.append((line := Var("line", 0, count - 1), count))
        lines.element.append(needed.first + line.index * step)
    return lines


def auto_unroll(stmt: Stmt, steps: int, around: Sequence[Loop]) -> Stmt:
    """Unroll loops from the innermost out, while each comes to at most `steps` statements.

    A statement counts once for each virtual thread. Nor does the pragma ever take an unrolled loop,
    inside `stmt` or `around` it, past the limit.
    """
    limit = MAX_UNROLLED_STATEMENTS
    for loop in around:
        steps, limit = _inside(loop.kind, loop.extent.value, steps, limit)
    return _auto_unroll(stmt, steps, limit)


def _inside(kind: LoopKind, count: int | None, steps: int, limit: int) -> tuple[int, int]:
    if kind is LoopKind.VIRTUAL:
        steps //= count or 1
    return steps, limit // (count or 1) if kind in (LoopKind.VIRTUAL, LoopKind.UNROLLED) else limit


def _auto_unroll(stmt: Stmt, steps: int, limit: int) -> Stmt:
    budget = (steps, limit)
    if isinstance(stmt, ir.For):
        budget = _inside(stmt.kind, stmt.count, steps, limit)
    stmt = map_children(stmt, lambda child: _auto_unroll(child, *budget))
    if isinstance(stmt, ir.For) and stmt.kind is LoopKind.SERIAL and stmt.count:
        flat = all(x.kind in (LoopKind.UNROLLED, LoopKind.VECTORIZED) for x in ir.loops(stmt.body))
        if flat and stmt.count * unrolled_size(stmt.body) <= min(steps, limit):
            return replace(stmt, kind=LoopKind.UNROLLED)
    return stmt
