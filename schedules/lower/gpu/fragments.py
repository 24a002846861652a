"""Tensor cores: a warp multiplies 16 rows by 8 columns, and each lane holds 4 of the 16×8 sums.

The rows and the columns are 32 bytes deep: 16 floats of 16 bits, or 32 bytes. The operands
and the sums are *fragments*: matrices that are spread over the registers of a warp's 32 lanes, in
an arrangement that the PTX manual gives. So a tensorized tile is not just a call. Its sums stay in
the lanes for the whole reduction:

    for ko in range(n):                 ->   sums = 0
        for i, j, k in 16 × 8 × 16:          for ko in range(n):
            C[i, j] += A[..] * B[..]             a, b = each lane's words of A and of B
                                                 mma(a, b, sums)
                                             each lane stores its 4 sums in C

Tiles side by side share the operands that they have in common; `operands` loads those. A term that
does not count, as past the end of the reduction, is 0 in both. That will not do if it counts for
some sums and not for others, since 0 times infinity is NaN. Where that might matter, a tile that
such a mask cuts takes its terms one at a time, and each lane adds only the products that count.

Bytes that `pack_terms` has put into words are the same to the instruction, so such a stage is
matched with the pattern in words: 8 terms, each a dot.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

import te
from schedules.errors import ScheduleError
from schedules.lower import ir
from schedules.lower.build import (
    all_of,
    block,
    choose,
    conjuncts,
    holds,
    holds_throughout,
    is_zero,
    substitute,
    when,
)
from schedules.lower.gpu.bindings import QUAD, TENSOR_CORE_PREFIX, WARP, keeps_sums_in_lanes
from schedules.lower.gpu.operands import Operand, Warp, new_loop
from schedules.lower.ir import Stmt, Value
from schedules.lower.nest.conditions import somewhere, split_condition
from schedules.lower.nest.loops import Loop, wrap
from schedules.lower.nest.reductions import Reduction
from schedules.lower.nest.tensorize import PatternMatcher
from schedules.lower.words import DOT_OPERATIONS
from schedules.state import LoopKind, StageState
from schedules.words.dots import DOTS, WORD
from te.arith import ZERO, Index
from te.lang.dtypes import HALVES, size_of
from te.lang.expr import Call, Op
from te.lang.intrinsic import TensorIntrin

ROWS, COLUMNS, DEPTH_BYTES = 16, 8, 32
TRANSPOSED = "_transposed"

_DOT_OF: dict[tuple[str, ...], Op] = {dot[:2]: op for op, dot in DOTS.items()}


def tensor_core_name(fields: Sequence[str]) -> str:
    return TENSOR_CORE_PREFIX + "_".join(dict.fromkeys(fields))


def tensor_core(
    fields: tuple[str, ...], transposed: bool = False, in_words: bool = False
) -> TensorIntrin:
    """`c[i, j] += a[i, k] * b[k, j]` in 32 bits; or if it is `transposed`, with `b[j, k]`."""
    left, right = (WORD, WORD) if in_words else fields
    depth, wide = DEPTH_BYTES // size_of(left), "float32" if fields[0] in HALVES else "int32"
    a = te.placeholder((ROWS, depth), left, name="a")
    b = te.placeholder((COLUMNS, depth) if transposed else (depth, COLUMNS), right, name="b")
    k = te.reduce_axis((0, depth), name="k")

    def element(i: te.Axis, j: te.Axis) -> te.Expr:
        x, y = a[i, k], b[j, k] if transposed else b[k, j]
        if not in_words:
            return te.sum(x.astype(wide) * y.astype(wide), axis=k)
        step = 1 if fields in _DOT_OF else -1
        return te.sum(Call(_DOT_OF[fields[::step]], wide, [x, y][::step]), axis=k)

    name = tensor_core_name(fields) + TRANSPOSED * transposed
    return te.decl_tensor_intrin(te.compute((ROWS, COLUMNS), element, name="c"), name=name)


def in_fragments(
    stage: StageState, reduction: Reduction, loops: Sequence[Loop], guards: Sequence[Index]
) -> Stmt:
    """The reduction over `loops`, of which the innermost are tensorized."""
    outer = [_unrolled(loop) for loop in loops if not loop.tensorized]
    tiles = _Tiles(stage, reduction, outer, [loop for loop in loops if loop.tensorized])
    ours = [guard for guard in guards if guard.variables & {x.var for x in loops}]
    edges = [guard for guard in ours if guard.variables & tiles.running]
    around = outer[: len(outer) - len(tiles.side_by_side)]
    tests, update = [x for x in ours if x not in edges], tiles.step(edges)
    body, total, buffers = _summed(reduction, around, tests, update, tiles.sum, tiles.elements)
    stored = [guard for guard in ours if not guard.variables & {x.var for x in loops if x.reduces}]
    return block([body, tiles.in_lanes(tiles.spatial, stored, reduction.store([total]))], buffers)


class _Tiles:
    """The tiles of one warp. `sum` is one that a lane holds, for each iteration of `elements`."""

    def __init__(
        self, stage: StageState, r: Reduction, outer: Sequence[Loop], tile: Sequence[Loop]
    ) -> None:
        assert stage.intrinsic
        self.stage, self.r, self.intrinsic = stage, r, stage.intrinsic[1]
        self.spatial = [loop for loop in outer if not loop.reduces]
        self.side_by_side = _side_by_side(stage, outer)
        self.running = {loop.var for loop in (*self.side_by_side, *tile)}
        self.reducing = {loop.var for loop in (*outer, *tile) if loop.reduces}
        fields = tuple(x.dtype for x in self.intrinsic.op.input_tensors)
        factors = self._factors(fields)
        in_words = bool(factors) and factors[0][0].dtype == WORD
        # It refuses loops of other extents.
        PatternMatcher(stage, tile, tensor_core(fields, in_words=True) if in_words else None)
        long = sorted((x for x in tile if x.extent.value != 1), key=lambda loop: loop.reduces)
        if len(long) != 3:
            self._refuse("its pattern is not a product of matrices")
        self.row, self.column, self.term = long
        self.warp = _warp(stage, self.row)
        self.left, self.right = self._operands(factors, fields)
        self.held = [
            new_loop(self.row, "half", 2, LoopKind.UNROLLED),
            new_loop(self.column, "pair", 2, LoopKind.VECTORIZED),
        ]
        self.elements = [*self.spatial, *self.held]
        self.sum = self._sums("sum", self.spatial)

    def in_lanes(self, around: Sequence[Loop], guards: Sequence[Index], body: Stmt) -> Stmt:
        """A statement at each sum, in the lane where PTX's mma keeps it."""
        places = {
            self.row.var: self.warp.group + self.held[0].index * 8,
            self.column.var: self.warp.member * 2 + self.held[1].index,
        }
        guards = [guard.substitute(places) for guard in guards]
        return wrap([*around, *self.warp.loops, *self.held], guards, substitute(body, places))

    def step(self, edges: Sequence[Index]) -> Stmt:
        """Take the terms of one instruction into all the tiles that are side by side."""
        limits, rest = split_condition(self.r.where, lambda _: True)
        ends = [x for x in edges if x.variables & self.reducing]
        parts = (*map(holds, (*ends, *limits)), *conjuncts(rest))
        tests = [x for x in parts if not (isinstance(x, ir.Literal) and x.number)]
        masks = [x for x in tests if ir.variables_of(x) & (self.running - {self.term.var})]
        counts = [x for x in tests if x not in masks]
        operands = self.left, self.right
        if masks and any(x.needs_guards for x in operands):
            self._refuse("its where= depends on the element, and may guard a gather. Cache that")

        loads = [x.load(edges, counts) for x in operands]
        is_whole = self._throughout(counts)
        cuts = [x.mask(counts, edges) for x in operands] if is_whole is not ir.TRUE else []
        multiply = self._multiply(self.left.words, self.right.words, self.sum, self.side_by_side)
        if masks:
            multiply = self._masked(multiply, masks, edges)
        body = block(
            [*loads, when(is_whole, ir.NOTHING, block(cuts)), multiply],
            [x.words.buffer for x in operands],
        )
        return when(all_of(map(holds, somewhere([*edges, *limits], self.running))), body)

    def _masked(self, multiply: Stmt, masks: Sequence[Value], edges: Sequence[Index]) -> Stmt:
        """Zeros on the left will do for masks on its rows, if all on the right is finite."""
        is_whole, slowly = self._throughout(masks), self._term_by_term(masks, edges)
        if not all(map(self.left.decides, masks)) or self.left.value.dtype not in HALVES:
            return when(is_whole, multiply, slowly)
        found = ir.Load(ir.Buffer.dense("not_finite", WORD, [], ir.REGISTER), [])
        zero = ir.Literal(0, WORD)
        cut = block([self.left.mask(masks, edges), self.right.find_not_finite(found)])
        step = [
            ir.Assign((found,), (zero,)),
            when(is_whole, ir.NOTHING, cut),
            when(ir.Apply(Op.EQ, "bool", found, zero), multiply, slowly),
        ]
        return block(step, [found.buffer])

    def _term_by_term(self, masks: Sequence[Value], edges: Sequence[Index]) -> Stmt:
        turn = new_loop(self.term, "term", int(self.term.extent), LoopKind.SERIAL)
        is_its_turn = [is_zero(self.term.index - turn.index)]
        (left, pick_left), (right, pick_right) = (
            x.only(is_its_turn) for x in (self.left, self.right)
        )
        product = self._sums("product", [])
        [added] = self.r.merge([self.sum], [product]).values
        for mask in reversed(masks):
            added = choose(mask, added, self.sum)
        at_turn = {self.term.var: turn.index}
        add = substitute(ir.Assign((self.sum,), (added,)), at_turn)
        each = [
            wrap(self.held, [], self.r.start([product], self.r.identity)),
            pick_left,
            pick_right,
            self._multiply(left, right, product, []),
            self.in_lanes([], [x.substitute(at_turn) for x in edges], add),
        ]
        buffers = [x.buffer for x in (left, right, product)]
        return wrap([turn, *self.side_by_side], [], block(each, buffers))

    def _multiply(self, a: ir.Load, b: ir.Load, sums: ir.Load, tiles: Sequence[Loop]) -> Stmt:
        first = ir.Load(sums.buffer, [*sums.indices[:-2], ZERO, ZERO])
        call = ir.Invoke(self.intrinsic, (a, b, first), self.stage.position)
        return wrap([*self.warp.loops, *tiles], [], call)

    def _throughout(self, tests: Sequence[Value]) -> Value:
        return all_of(holds_throughout(x, self.running) for x in tests)

    def _sums(self, role: str, tiles: Sequence[Loop]) -> ir.Load:
        loops, dtype = [*tiles, *self.held], self.r.identity[0].dtype
        shape = [x.extent for x in loops]
        buffer = ir.Buffer.dense(f"{self.r.name}.{role}", dtype, shape, ir.REGISTER)
        return ir.Load(buffer, [x.index for x in loops])

    def _factors(self, fields: Sequence[str]) -> list[tuple[Value, str]]:
        """Those of a term, each with the dtype of its fields, if the stage is a sum of products."""
        total, term = (Value(self.intrinsic.op.output(0).dtype) for _ in range(2))
        if [x.dtype for x in self.r.sources] != [total.dtype]:
            return []
        match self.r.combine([total], [term]):
            case [ir.Apply(op=Op.ADD, operands=added)] if set(added) == {total, term}:
                pass
            case _:
                return []
        match self.r.sources[0]:
            case ir.Apply(op=op, operands=words) if op in DOT_OPERATIONS:
                is_dot = tuple(fields) in _DOT_OF or tuple(fields[::-1]) in _DOT_OF
                return list(zip(words, DOTS[op][:2], strict=True)) if is_dot else []
            case ir.Apply(op=Op.MUL, operands=(ir.Apply(op=Op.CAST), ir.Apply(op=Op.CAST)) as wide):
                return [(x.operands[0], x.operands[0].dtype) for x in wide]
            # A multiply-add that is fused does not round its product, to 16 bits or at all.
            case ir.Apply(op=Op.CAST, operands=(ir.Apply(op=Op.MUL) as x,)) if x.dtype in HALVES:
                return [(factor, x.dtype) for factor in x.operands]
        return []

    def _operands(
        self, factors: Sequence[tuple[Value, str]], fields: tuple[str, ...]
    ) -> tuple[Operand, Operand]:
        fitting = [
            (a, b)
            for (a, of_a), (b, of_b) in itertools.permutations(factors, 2)
            if (of_a, of_b) == fields
            and self.column.var not in ir.variables_of(a)
            and self.row.var not in ir.variables_of(b)
        ]
        if not fitting:
            self._refuse(
                f"its formula is not the pattern, {self.intrinsic.op.body[0]}, in the same dtypes "
                "and with one factor for the rows and one for the columns"
            )
        (a, b), common = fitting[0], (self.term, self.side_by_side, self.running, self.warp)
        return Operand("left", a, self.row, *common), Operand("right", b, self.column, *common)

    def _refuse(self, why: str) -> NoReturn:
        name = self.intrinsic.name
        raise ScheduleError(f"cannot tensorize '{self.stage.name}' with '{name}': {why}.")


def _warp(stage: StageState, like: Loop) -> Warp:
    if keeps_sums_in_lanes(stage):
        group = new_loop(like, "group", WARP // QUAD, LoopKind.THREAD_Y)
        member = new_loop(like, "member", QUAD, LoopKind.THREAD_X)
        return Warp([group, member], group.index, member.index)
    lane = new_loop(like, "lane", WARP, LoopKind.THREAD_X)
    return Warp([lane], lane.index // QUAD, lane.index % QUAD)


def _summed(
    r: Reduction,
    loops: Sequence[Loop],
    guards: Sequence[Index],
    update: Stmt,
    partial: ir.Load,
    elements: Sequence[Loop],
) -> tuple[Stmt, ir.Load, list[ir.Buffer]]:
    """`loops` around an update of `partial`; where their whole sum is left; and its buffers."""
    run = next((n for n, loop in enumerate(loops) if loop.begins_run), 0)
    outer, inner = loops[:run], loops[run:]
    own = [loop for loop in elements if loop not in outer]
    inner_guards = [x for x in guards if x.variables & {loop.var for loop in inner}]
    reset = wrap(own, [], r.start([partial], r.identity))
    body = block([reset, wrap(inner, inner_guards, update, r.hooks)])
    if not outer:
        return body, partial, [partial.buffer]
    [total], buffers = r.scratch("total", elements, ir.STACK)
    lost = r.carries(outer, elements, ir.STACK)
    body = block([body, wrap(own, [], r.merge([total], [partial], lost))])
    runs = wrap(outer, [x for x in guards if x not in inner_guards], body, r.hooks)
    body = block([wrap(elements, [], r.start([total], r.identity, lost)), runs])
    return body, total, [partial.buffer, *buffers, *(x.buffer for x in lost.values())]


def _side_by_side(stage: StageState, loops: Sequence[Loop]) -> list[Loop]:
    """The innermost loops over tiles, with any short loops over terms that lie among them."""

    def is_plain(loop: Loop) -> bool:
        is_marked = loop.begins_run or stage.attached_at(loop.axis)
        return (loop.kind is LoopKind.UNROLLED or loop.extent.value == 1) and not is_marked

    plain = list(itertools.takewhile(is_plain, reversed(loops)))[::-1]
    first = next((n for n, loop in enumerate(plain) if not loop.reduces), len(plain))
    return plain[first:]


def _unrolled(loop: Loop) -> Loop:
    """Registers have no addresses."""
    is_free = loop.kind is LoopKind.SERIAL and not loop.reduces and not loop.extent.terms
    return replace(loop, kind=LoopKind.UNROLLED) if is_free else loop
