"""Register tiles that one instruction multiplies whole, as AMX and Arm's `mmla` do.

    for ko in range(n):                           ->   begin_tile(&C[0])
        for k in unrolled(16):                         for ko in range(n):
            for i in unrolled(16):                         multiply_tile(&C[0], &A[..], &B[..], ..)
                for j in vectorized(16):               end_tile(&C[0])
                    C[i, j] += dot(A[i, k], B[k, j])

Between its beginning and its end, the sums are wherever and in whatever order the instruction keeps
them. The schedule is that of any product of words, so this is instruction selection: a tile of
another shape, or with other strides, is left to the instructions that work lane by lane.

A tile that an edge cuts short is still multiplied whole, as long as its reads stay within their
buffers. The sums past the edge are never stored.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from schedules.lower import ir
from schedules.lower.build import (
    all_of,
    block,
    conjuncts,
    holds,
    holds_throughout,
    map_children,
    when,
)
from schedules.lower.ir import Stmt, Value
from schedules.lower.views import View
from schedules.lower.words import dot_chain
from schedules.state import LoopKind
from te.arith import ONE, ZERO, Index, Var
from te.lang.opcodes import Op


class TileShapes(NamedTuple):
    """The tiles that an instruction can be used for. `lanes` columns must be neighbours."""

    rows: range
    columns: range
    depths: range  # in words

    @property
    def lanes(self) -> int:
        return self.columns.step


def multiply_tiles(stmt: Stmt, shapes: Mapping[Op, TileShapes]) -> Stmt:
    """Afterwards a register tile of dots that has one of these shapes is a call for each step."""
    if not shapes:
        return stmt
    if isinstance(stmt, ir.For) and stmt.reduces and (tiled := _in_tiles(stmt, shapes)):
        return tiled
    return map_children(stmt, lambda child: multiply_tiles(child, shapes))


def _in_tiles(reduction: ir.For, shapes: Mapping[Op, TileShapes]) -> Stmt | None:
    loops, guards, update = _perfect_nest(reduction)
    if (
        len(loops) < 3
        or not isinstance(update, ir.Assign)
        or not all(x.reduces for x in loops[:-2])
    ):
        return None
    *outer, depth, rows, columns = loops
    kinds = [(x.kind, x.reduces) for x in (depth, rows, columns)]
    if kinds != [
        (LoopKind.UNROLLED, True),
        (LoopKind.UNROLLED, False),
        (LoopKind.VECTORIZED, False),
    ]:
        return None
    total, chain = update.targets[0], dot_chain(update.values[0])
    if not (chain and len(chain.dots) == 1 and (shape := shapes.get(chain.dots[0].op))):
        return None
    i, j, k = rows.var, columns.var, depth.var
    words = [x for x in chain.dots[0].operands if isinstance(x, ir.Load)]
    if is_swapped := len(words) == 2 and j in words[0].offset.variables:
        words.reverse()
    fits = all(
        x.count in y and x.start == ZERO for x, y in zip((rows, columns, depth), shape, strict=True)
    )
    if not (fits and len(words) == 2 and _is_whole_tile(total, chain.total, rows, columns)):
        return None
    left, right = words
    lane = Var("lane", 0, shape.lanes - 1)
    panels = [
        right.offset.substitute({j: lane.index + n})
        for n in range(0, int(columns.stop), shape.lanes)
    ]
    strides = _stride(left.offset, i), *(_stride(x, k) for x in panels)
    is_contiguous = left.offset.stride(k) == 1 and all(x.stride(lane) == 1 for x in panels)
    is_product = j not in left.offset.variables and i not in right.offset.variables
    if not (is_contiguous and is_product) or any(x.loop_variables for x in strides):
        return None

    tile = ir.Tile(chain.dots[0].op, int(rows.stop), int(columns.stop), int(depth.stop), is_swapped)
    sums, origin = ir.Load(total.buffer, [ZERO]), dict.fromkeys((i, k, lane), ZERO)
    firsts = [(left.buffer, left.offset), *((right.buffer, x) for x in panels)]
    arguments: list[Value] = [sums]
    for (buffer, offset), stride in zip(firsts, strides, strict=True):
        arguments += [ir.Load(buffer, [offset.substitute(origin)]), ir.Position(stride)]
    body: Stmt = ir.Invoke(ir.TileStep("multiply", tile), tuple(arguments))
    for loop in reversed(outer):
        body = replace(loop, body=body)
    begin, end = (ir.Invoke(ir.TileStep(x, tile), (sums,)) for x in ("begin", "end"))
    terms = {loop.var for loop in (*outer, depth)}
    is_safe = all_of(holds_throughout(x, {*terms, i, j}) for x in _needed(guards, words, terms))
    return when(is_safe, block([begin, body, end]), _rolled(reduction, depth))


def _perfect_nest(stmt: Stmt) -> tuple[list[ir.For], list[Value], Stmt]:
    """The loops and the guards around a statement, and that statement."""
    loops, guards = [], []
    while isinstance(stmt, ir.For) or ir.is_guard(stmt):
        if isinstance(stmt, ir.For):
            loops.append(stmt)
        else:
            guards += conjuncts(stmt.condition)
        stmt = ir.children(stmt)[0]
    return loops, guards, stmt


def _is_whole_tile(target: ir.Load, total: Value, rows: ir.For, columns: ir.For) -> bool:
    """Whether the loops add to each element of a register tile, in its order."""
    is_update = isinstance(total, ir.Load) and (total.buffer, total.offset) == (
        target.buffer,
        target.offset,
    )
    is_dense = target.offset == rows.var.index * columns.stop + columns.var.index
    return is_update and is_dense and target.buffer.scope == ir.REGISTER


def _stride(offset: Index, var: Var) -> Index:
    """It has loop variables unless it is the same at every step."""
    moving, _ = offset.partition(lambda atom, _: var in atom.variables)
    step = moving.substitute({var: ONE})
    return step if moving == step * var.index else var.index


def _needed(guards: Sequence[Value], reads: Sequence[ir.Load], terms: set[Var]) -> list[Value]:
    """What must hold throughout a tile. At an edge, that is only that its reads have memory."""
    at_edges = [x for x in guards if isinstance(x, ir.Predicate) and not x.index.variables & terms]
    if not at_edges or any(isinstance(x.buffer.memory, View) for x in reads):
        return list(guards)
    limits = (limit for x in reads for limit in (x.offset, x.buffer.size - 1 - x.offset))
    tests = [*(x for x in guards if x not in at_edges), *map(holds, limits)]
    return [x for x in tests if x is not ir.TRUE]


def _rolled(stmt: Stmt, loop: ir.For) -> Stmt:
    """The few tiles that are left to the lanes are not worth unrolling."""
    if stmt is loop:
        return replace(loop, kind=LoopKind.SERIAL)
    return map_children(stmt, lambda child: _rolled(child, loop))
