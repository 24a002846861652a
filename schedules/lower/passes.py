"""The passes that know of no device, and the analyses that other passes share with them.

As in Halide, a pass maps loop IR to loop IR, and its docstring says what holds after it.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from schedules.errors import MAX_UNROLLED_STATEMENTS, ScheduleError
from schedules.lower import ir
from schedules.lower.build import (
    all_of,
    block,
    conjuncts,
    holds,
    map_children,
    rewrite,
    substitute,
    substitution,
    when,
)
from schedules.lower.ir import Stmt, Value
from schedules.lower.program import Program
from schedules.state import LoopKind
from te.arith import ONE, ZERO, Index, Var, ceil_div, maximum, minimum, solved
from te.arith.index import Memo


def narrow_loops(stmt: Stmt) -> Stmt:
    """Turn guards that only cut off the ends of a loop into its bounds.

        for i in range(4):          ->   for i in range(min(4, 10 - 4 * io)):
            if 4 * io + i < 10:              B[4 * io + i] = ...
                B[4 * io + i] = ...

    Afterwards no serial or parallel loop has such a guard as its body. A vectorized or unrolled
    loop needs a constant extent, so it keeps the guard unless the bound is a constant. Halide's
    `trim_no_ops` does the same.
    """
    stmt = map_children(stmt, narrow_loops)
    return narrowed(stmt) if isinstance(stmt, ir.For) else stmt


def narrowed(loop: ir.For) -> Stmt:
    """One loop, with as much of its guard absorbed as its kind allows."""
    if not ir.is_guard(loop.body):
        return loop
    start, stop, kept = loop.start, loop.stop, []
    if (place := _only_iteration(loop, conjuncts(loop.body.condition))) is not None:
        is_inside = all_of([holds(place - start), holds(stop - 1 - place)])
        return when(is_inside, substitute(loop.body, {loop.var: place}))
    for condition in conjuncts(loop.body.condition):
        first, end = solve(condition, loop.var)
        bound = first or end
        if bound is None or (bound.terms and loop.kind in (LoopKind.VECTORIZED, LoopKind.UNROLLED)):
            kept.append(condition)
        else:
            start, stop = maximum(start, first or start), minimum(stop, end or stop)
    if (stop - start).high <= 0:
        return ir.NOTHING
    return loop.over(start, stop, when(all_of(kept), loop.body.then))


def _only_iteration(loop: ir.For, conditions: Sequence[Value]) -> Index | None:
    """The one value of a serial loop's variable that data leaves, as it does in a scatter."""
    firsts, ends = zip(*(solve(condition, loop.var) for condition in conditions), strict=True)
    places = (x for x in firsts if x and ir.depends_on_data(x) and x + 1 in ends)
    return next(places, None) if loop.kind is LoopKind.SERIAL else None


def solve(condition: Value, var: Var) -> tuple[Index | None, Index | None]:
    """`(first, None)` if a condition means `var >= first`, `(None, end)` for `var < end`."""
    return solved(condition.index, var) if isinstance(condition, ir.Predicate) else (None, None)


def flatten_buffers(program: Program) -> Program:
    """Replace the indices of each access with its offset in memory.

        A: float32[4, 8]   ->   A: float32[32]
        A[i, j]                 A[8 * i + j]

    Afterwards every buffer has one dimension. Offsets simplify as they are built, so the indices of
    a fused loop, `A[f // 8, f % 8]`, become `A[f]`. Halide calls this storage flattening.
    """

    @functools.cache
    def flat(buffer: ir.Buffer) -> ir.Buffer:
        return replace(buffer, shape=(buffer.size,), strides=(ONE,))

    def flatten_load(leaf: Value) -> Value:
        return ir.Load(flat(leaf.buffer), [leaf.offset]) if isinstance(leaf, ir.Load) else leaf

    def flatten(stmt: Stmt) -> Stmt:
        if isinstance(stmt, ir.Block):
            return block(map(flatten, stmt.body), tuple(map(flat, stmt.buffers)))
        if isinstance(stmt, ir.Launch):
            stmt = replace(stmt, shared=tuple(map(flat, stmt.shared)))
        return rewrite(stmt, flatten_load, flatten)

    return replace(
        program,
        arguments=tuple(map(flat, program.arguments)),
        constants=tuple((flat(buffer), tensor) for buffer, tensor in program.constants),
        precomputed=tuple(map(flat, program.precomputed)),
        prepare=flatten(program.prepare),
        body=flatten(program.body),
    )


def strip_mined(loop: ir.For, lanes: int) -> tuple[ir.For, ir.For]:
    """Strip mining: a serial loop over vectors, and the loop over lanes that is its body."""
    extent = loop.stop - loop.start
    count = ceil_div(extent, lanes)
    vector, lane = Var(loop.var.name, 0, count - 1), Var("lane", 0, lanes - 1)
    offset = vector.index * lanes + lane.index
    body = when(holds(extent - 1 - offset), substitute(loop.body, {loop.var: loop.start + offset}))
    inner = ir.For(lane, ZERO, Index.of(lanes), loop.kind, body, loop.reduces)
    return ir.For(vector, ZERO, count, LoopKind.SERIAL, inner, loop.reduces), inner


def part_of(loop: ir.For, start: Index, stop: Index) -> ir.For:
    """Part of a loop, with a variable that knows its shorter range."""
    if start.loop_variables or stop.loop_variables:
        return replace(loop, start=start, stop=stop)
    var = Var(loop.var.name, start, stop - 1)
    body = substitute(loop.body, {loop.var: var.index})
    return replace(loop, var=var, start=start, stop=stop, body=body)


def serialize_inner_parallel_loops(stmt: Stmt, inside: bool = False) -> Stmt:
    """Make a parallel loop serial if it is inside another, which has taken the threads.

        for i in parallel(4):        ->   for i in parallel(4):
            for j in parallel(8):             for j in range(8):

    Afterwards parallel loops do not nest, so the thread pool need not be re-entrant.
    """
    if isinstance(stmt, ir.For) and stmt.kind is LoopKind.PARALLEL:
        stmt, inside = replace(stmt, kind=LoopKind.SERIAL) if inside else stmt, True
    return map_children(stmt, lambda child: serialize_inner_parallel_loops(child, inside))


def unrolled_size(stmt: Stmt) -> int:
    """How many statements this will be once its loops are unrolled."""
    if isinstance(stmt, ir.For) and stmt.kind is LoopKind.UNROLLED:
        return (stmt.count or 0) * unrolled_size(stmt.body)
    is_leaf = isinstance(stmt, ir.Assign | ir.Prefetch | ir.Invoke | ir.Fragment)
    return is_leaf + sum(map(unrolled_size, ir.children(stmt)))


def check_unrolling(stmt: Stmt) -> Stmt:
    """Refuse a loop that would unroll to more code than compiles in reasonable time.

        for i in unrolled(1000000):   ->   ScheduleError: cannot unroll axis 'i' ...

    It changes nothing. Afterwards no loop unrolls to more than `MAX_UNROLLED_STATEMENTS`.
    """
    if isinstance(stmt, ir.For) and stmt.kind is LoopKind.UNROLLED:
        if (size := unrolled_size(stmt)) > MAX_UNROLLED_STATEMENTS:
            raise ScheduleError(
                f"cannot unroll axis '{stmt.var.name}': that makes {size:,} statements, and the "
                f"limit is {MAX_UNROLLED_STATEMENTS:,}. Split it, and unroll the inner half."
            )
        return stmt
    return map_children(stmt, check_unrolling)


def unroll_loops(stmt: Stmt) -> Stmt:
    """Replace each unrolled loop with a copy of its body for each iteration.

        for i in unrolled(2):   ->   B[0] = A[0]
            B[i] = A[i]              B[1] = A[1]

    Afterwards no loop is marked as unrolled, and none has exactly one iteration. The rows of a
    register tile are then at constant offsets, so that each can be a register.
    """
    return _unrolled(stmt, {}, {})


def _unrolled(stmt: Stmt, values: Mapping[Var, Index], memo: Memo) -> Stmt:
    """`values` are those of the enclosing unrolled loops: a nest is copied in one walk."""
    inside = partial(_unrolled, values=values, memo=memo)
    if not isinstance(stmt, ir.For):
        if not values:
            return map_children(stmt, inside)
        return rewrite(stmt, substitution(values, memo), inside)
    loop = stmt.over(stmt.start.substitute(values), stmt.stop.substitute(values), stmt.body)
    if (count := loop.count) is not None and (count <= 1 or loop.kind is LoopKind.UNROLLED):
        steps = [{**values, loop.var: loop.start + n} for n in range(count)]
        return block(_unrolled(loop.body, step, memo) for step in steps)
    result = map_children(loop, inside)
    result = narrowed(result) if isinstance(result, ir.For) else result
    is_single = isinstance(result, ir.For) and result.count == 1
    return _unrolled(result, {}, memo) if is_single else result
