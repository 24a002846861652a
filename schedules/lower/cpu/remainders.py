"""The last tile along a symbolic extent, as fast as one whose shape is known.

A test for each row, inside the loop of a reduction, costs more than the row's multiply-adds. So the
tile gets a version for each number of rows that may be left:

    for k in range(64):                ->   if 3 * io + 1 < n:
        for ii in unrolled(3):                  for k in range(64):
            if 3 * io + ii < n:                     for ii in unrolled(2):
                tile[ii] += ...                         tile[ii] += ...
                                            elif 3 * io < n:
                                                for k in range(64):
                                                    tile[0] += ...

Libraries for matrix products keep such a kernel for each height too. Vectors are counted likewise,
and only the last one keeps its mask. Each version starts and stores registers of its own: LLVM
spills those that several loops share.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from schedules.lower import ir
from schedules.lower.build import all_of, block, conjuncts, holds, map_children, when
from schedules.lower.cpu.tiles import guards_of_shape, with_conditions
from schedules.lower.ir import Stmt, Value
from schedules.lower.passes import part_of, unrolled_size
from schedules.state import LoopKind
from te.arith import Index, Var, prove

# In all the versions along one side. More would take too long to compile.
_MOST_STATEMENTS = 320


class _Side(NamedTuple):
    """An unrolled loop of a tile, and the guards that cut off its end, with any `lanes`."""

    loop: ir.For
    guards: Sequence[Index]
    lanes: Sequence[Var]

    @property
    def length(self) -> int:
        return self.loop.count or 0

    def has(self, count: int) -> Value:
        """Whether at least so many of its iterations do anything."""
        place = {self.loop.var: self.loop.start + count - 1} | {x: x.first for x in self.lanes}
        return all_of(holds(guard.substitute(place)) for guard in self.guards)

    @property
    def is_whole(self) -> Value:
        place = {x: x.last for x in (self.loop.var, *self.lanes) if x.last is not None}
        return all_of(holds(guard.substitute(place)) for guard in self.guards)

    def unguarded(self, stmt: Stmt) -> Stmt:
        return with_conditions(stmt, dict.fromkeys(self.guards, ir.TRUE))


def count_remainders(stmt: Stmt) -> Stmt:
    """Give a register tile that a symbolic extent cuts off a version for each length.

    Afterwards it tests its rows in each step only in a corner, where two sides are cut off.
    """
    has_registers = isinstance(stmt, ir.Block) and any(x.scope == ir.REGISTER for x in stmt.buffers)
    loops = ir.loops(stmt) if has_registers else []
    if not loops or any(x.is_rolled and not x.reduces for x in loops):
        return map_children(stmt, count_remainders)
    guards = [x for x in guards_of_shape(stmt, loops) if x.variables != x.loop_variables]
    if not (sides := list(_sides(guards, loops))):
        return stmt
    result = short = _rolled_up(stmt)
    for side in sides:
        steps = sum(unrolled_size(x) for x in ir.children(short) if _has_terms(x))
        if steps * (side.length + 1) // 2 > _MOST_STATEMENTS:
            return map_children(stmt, count_remainders)
        others, tile = [x for x in sides if x is not side], short
        for other in others:
            tile = other.unguarded(tile)
        most = side.length - (not side.lanes and _is_false(side.is_whole))
        result = when(all_of(x.is_whole for x in others), _versions(tile, side, most), result)
    return result


def _has_terms(stmt: Stmt) -> bool:
    return any(loop.is_rolled for loop in ir.loops(stmt))


def _is_false(condition: Value) -> bool:
    return any(prove(-1 - x.index) for x in conjuncts(condition) if isinstance(x, ir.Predicate))


def _sides(guards: Sequence[Index], loops: Sequence[ir.For]) -> Iterator[_Side]:
    vectors = {x.var for x in loops if x.kind is LoopKind.VECTORIZED}
    unrolled = {x.var: x for x in loops if x.kind is LoopKind.UNROLLED and not x.reduces}

    def cuts_off(guard: Index, var: Var) -> bool:
        """Whether an iteration that does anything comes after whole ones."""
        steps = {x: -(guard.stride(x) or 0) for x in guard.variables & {*unrolled, *vectors}}
        is_own = steps.keys() - vectors == {var} and min(steps.values()) > 0
        return is_own and steps[var] > sum(
            k * (x.high - x.low) for x, k in steps.items() if x != var
        )

    for var, loop in unrolled.items():
        own = [x for x in guards if cuts_off(x, var) and not ir.depends_on_data(x)]
        if own and all((x.start, x.stop) == (loop.start, loop.stop) for x in loops if x.var is var):
            yield _Side(loop, own, [x for x in vectors if any(x in y.variables for y in own)])


def _versions(tile: Stmt, side: _Side, most: int) -> Stmt:
    def shortened(stmt: Stmt, count: int) -> Stmt:
        if not (isinstance(stmt, ir.For) and stmt.var is side.loop.var):
            return map_children(stmt, lambda child: shortened(child, count))
        if any(with_conditions(stmt, {x: ir.FALSE}) is not ir.NOTHING for x in side.guards):
            return stmt
        stop = stmt.start + count
        middle = stop - bool(side.lanes and _needs_mask(stmt))
        parts = [(side.unguarded(stmt), stmt.start, middle), (stmt, middle, stop)]
        return block(part_of(x, a, b) for x, a, b in parts if a != b and isinstance(x, ir.For))

    result: Stmt = ir.NOTHING
    for count in range(1, most + 1):
        result = when(side.has(count), shortened(tile, count), result)
    return result


def _needs_mask(stmt: Stmt) -> bool:
    """Lanes past an edge are never stored, so in registers they may compute anything."""
    is_speculatable = all(x.speculatable for x in ir.values(stmt))
    return not is_speculatable or any(x.scope != ir.REGISTER for x in ir.written(stmt))


def _rolled_up(stmt: Stmt) -> Stmt:
    """Without the unrolling of terms, where that only saves counting them."""
    if not isinstance(stmt, ir.For):
        return map_children(stmt, _rolled_up)
    if not stmt.reduces or stmt.kind is LoopKind.VECTORIZED:
        return stmt
    for value in ir.values(stmt):
        for index in (x for x in ir.own_indices(value) if stmt.var in x.variables):
            is_in_memory = isinstance(value, ir.Load) and value.buffer.scope != ir.REGISTER
            if not (stmt.is_rolled or (is_in_memory and index.stride(stmt.var))):
                return stmt
    return replace(stmt, kind=LoopKind.SERIAL, body=_rolled_up(stmt.body))
