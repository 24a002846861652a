"""Prefetches spread over the work that they are meant to overlap with.

`Stage.prefetch` asks for all of the next iteration's cache lines at the start of this one. But a
core can have only about a dozen misses under way, and stalls on more. So a long run is dealt out
among the iterations of the loops after it:

    for line in range(64):            ->   for k in range(32):
        prefetch(B[next + 16 * line])          prefetch(B[next + 32 * k])
    for k in range(32):                        prefetch(B[next + 32 * k + 16])
        C += A[k] * B[...]                     C += A[k] * B[...]

Hand-written matrix kernels interleave their prefetches with the arithmetic in the same way.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from schedules.lower import ir
from schedules.lower.build import block, map_children, substitute, when
from schedules.lower.ir import Apply, Block, For, If, Prefetch, Stmt
from schedules.lower.passes import strip_mined
from schedules.state import LoopKind
from te.arith import ZERO, Index, Var, minimum, product, unravel
from te.lang.opcodes import TRANSCENDENTALS

# About as many cache misses as a core can have under way.
_BURST = 12
_MATHS_OPERATIONS = 15
# About as many multiply-adds as a core makes while memory delivers it one cache line.
_STATEMENTS_PER_LINE = 24


def spread_prefetches(stmt: Stmt) -> Stmt:
    """Issue each long run of prefetches in parts, inside the loops after it.

    Afterwards the same lines are asked for, in bursts of at most `_BURST` where those loops allow.
    """
    stmt = map_children(stmt, spread_prefetches)
    if not isinstance(stmt, Block):
        return stmt
    # A run only moves forwards and inwards, so its buffer exists, and has been computed.
    following: list[Stmt] = []
    for inner in reversed(stmt.body):
        if run := _as_one_loop(inner):
            following = [_spread(run, int(run.stop), block(following[::-1]))]
        else:
            following.append(inner)
    return block(following[::-1], stmt.buffers)


def _as_one_loop(stmt: Stmt) -> For | None:
    """A nest of constant extents around a prefetch, fused.

    If an address then takes divisions, a short row stays whole, and its lines share one.
    """
    loops = []
    while isinstance(stmt, For) and stmt.count:
        loops.append(stmt)
        stmt = stmt.body
    if not loops or not isinstance(stmt, Prefetch):
        return None
    run, (*outer, row) = _fused(loops, stmt), loops
    if ir.loads(run)[0].indices[0].stride(run.var) is None and _trips(row) <= _BURST:
        lines = (substitute(stmt, {row.var: row.start + n}) for n in range(row.count or 0))
        return _fused(outer, block(lines))
    return run


def _fused(loops: Sequence[For], body: Stmt) -> For:
    extents = [loop.stop - loop.start for loop in loops]
    line = Var("line", 0, product(extents) - 1)
    values = {x.var: x.start + n for x, n in zip(loops, unravel(line.index, extents), strict=True)}
    return For(line, ZERO, product(extents), LoopKind.SERIAL, substitute(body, values))


def _spread(run: For, count: int, stmt: Stmt) -> Stmt:
    """`stmt`, with a run of at most `count` prefetches shared among its iterations."""
    burst = _BURST // len(ir.children(run.body) or [run.body])
    match stmt:
        case Block(body, buffers) if count > burst and body:
            longest = max(body, key=_work)
            return block([_spread(run, count, x) if x is longest else x for x in body], buffers)
        case If(condition, then, ir.NOTHING) if count > burst and _has_loop(then):
            return when(condition, _spread(run, count, then))
        case For(kind=LoopKind.SERIAL) if count > burst and _is_open(stmt):
            return replace(stmt, body=_spread_over_open_loop(run, count, stmt))
        case For(kind=LoopKind.SERIAL) if count > burst and _trips(stmt) < math.inf:
            share = math.ceil(count / _trips(stmt))
            start = run.start + (stmt.var.index - stmt.var.first) * share
            if stmt.reduces and (steps := _steps_between_rows(run, count, stmt)) > 1:
                return _spread(run, count, strip_mined(stmt, steps)[0])
            # A reduction has no time for bounds, and a few lines too many do no harm.
            if stmt.reduces and share <= burst:
                asked = (substitute(run.body, {run.var: start + n}) for n in range(share))
                return replace(stmt, body=block([*asked, stmt.body]))
            if not stmt.reduces or _has_loop(stmt.body):
                part = replace(run, start=start, stop=minimum(start + share, run.stop))
                return replace(stmt, body=_spread(part, share, stmt.body))
    is_short = run.count is not None and run.count <= burst
    return block([replace(run, kind=LoopKind.UNROLLED) if is_short else run, stmt])


def _spread_over_open_loop(run: For, count: int, loop: For) -> Stmt:
    """Its body. It may end at any time, so each iteration takes as much as it can hide.

    Those after the last part ask for it again, which costs less than a test.
    """
    if any(map(_is_open, ir.loops(loop.body))):  # as for a batch, which may well be 1
        return _spread(run, count, loop.body)
    hidden = max(_statements(loop.body) / _STATEMENTS_PER_LINE, 1)
    # With equal parts, the divisions in an address stay outside the inner loops.
    share = min(_divisors(count), key=lambda n: abs(math.log(n / hidden)))
    part = minimum(loop.var.index - loop.var.first, Index.of(count // share - 1))
    start = run.start + part * share
    return _spread(replace(run, start=start, stop=start + share), share, loop.body)


def _steps_between_rows(run: For, count: int, reduction: For) -> int:
    """If it asked for a whole row in each of its steps, it would fetch many times too many."""
    if not (isinstance(run.body, Block) and reduction.count):
        return 1
    return max((n for n in _divisors(reduction.count) if n * count <= reduction.count), default=1)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _has_loop(stmt: Stmt) -> bool:
    return any(loop.kind is LoopKind.SERIAL for loop in ir.loops(stmt))


def _is_open(loop: For) -> bool:
    """Whether a symbolic extent ends it, and it is around a reduction of a known length."""
    sums = [x for x in ir.loops(loop.body) if x.reduces and x.is_rolled]
    is_symbolic = loop.stop.variables != loop.stop.loop_variables
    return loop.is_rolled and is_symbolic and bool(sums) and all(x.count for x in sums)


def _statements(stmt: Stmt) -> float:
    """Those that its longest loop nest runs, where a vector's counts once."""
    inside = max(map(_statements, ir.children(stmt)), default=1)
    is_repeated = isinstance(stmt, For) and stmt.kind is not LoopKind.VECTORIZED
    return inside * _trips(stmt) if isinstance(stmt, For) and is_repeated else inside


def _trips(loop: For) -> float:
    return loop.var.high - loop.var.low + 1


def _work(stmt: Stmt) -> float:
    """Roughly, in operations. A maths function is many."""
    values = ir.parts(ir.own_values(stmt))
    is_maths = [isinstance(x, Apply) and x.op in TRANSCENDENTALS for x in values]
    own = sum(_MATHS_OPERATIONS if x else 1 for x in is_maths)
    inside = own + sum(map(_work, ir.children(stmt)))
    return inside * _trips(stmt) if isinstance(stmt, For) else inside
