"""The operands of tensor cores, on their way into a warp's registers.

An operand is made of blocks of 8 rows by 16 bytes: 2 × 2 on the left, and 1 × 2 on the right, whose
rows are the product's columns. The lanes form 8 groups of 4. Of each block, member m of group g
holds word m of row g:

    row 0    lane 0   lane 1   lane 2   lane 3
    row 1    lane 4   lane 5   lane 6   lane 7
    ...

`ldmatrix` takes up to four blocks from shared memory, each lane naming one row. So the rows may lie
anywhere, as they do in a swizzled buffer, if each is an aligned run. It can also transpose 16-bit
elements. Any other operand, be it in global memory, in registers or a whole formula, is computed by
each lane for its own words.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from schedules.lower import ir
from schedules.lower.build import apply, block, choose, holds, rewrite_values, substitution
from schedules.lower.gpu.bindings import QUAD, WARP
from schedules.lower.gpu.vectors import WIDEST_ACCESS, common_factor
from schedules.lower.ir import Stmt, Value
from schedules.lower.nest.conditions import somewhere
from schedules.lower.nest.loops import Loop, necessary, wrap
from schedules.state import LoopKind
from schedules.words.dots import WORD
from te.arith import ZERO, Index, Var, maximum, minimum
from te.lang.dtypes import HALVES, size_of
from te.lang.expr import Op

_BLOCK_ROWS, _MOST_BLOCKS = 8, 4
_SIGN, _FRACTION_BITS = 1 << 15, {"float16": 10, "bfloat16": 7}


class Warp(NamedTuple):
    """The loops over its lanes, and a lane's place in them."""

    loops: Sequence[Loop]
    group: Index
    member: Index


@dataclass
class Operand:
    """A factor, whose `value` moves with the loops `side` and `term` of the instruction's tile.

    It is loaded once for all the `tiles` that share it. The `running` variables are of all those.
    """

    name: str
    value: Value
    side: Loop
    term: Loop
    tiles: Sequence[Loop]
    running: Set[Var]
    warp: Warp

    @cached_property
    def words(self) -> ir.Load:
        """A lane's first word for one of the tiles."""
        shape = [*(x.extent for x in self._own_tiles), self._word.extent]
        buffer = ir.Buffer.dense(self.name, WORD, shape, ir.REGISTER)
        return ir.Load(buffer, [*(x.index for x in self._own_tiles), ZERO])

    @property
    def needs_guards(self) -> bool:
        """Whether it has reads that only the stage's own conditions make safe, as a gather has."""
        return any(isinstance(x, ir.Let | ir.Fail) for x in ir.parts([self.value]))

    def load(self, edges: Sequence[Index], counts: Sequence[Value]) -> Stmt:
        """What is past `edges` or fails `counts` may become anything, but is not read unsafely."""
        if matrices := self._as_matrices():
            return matrices
        if self.needs_guards:
            zero = ir.Literal(0, self.value.dtype)
            value = _if_all([*self._within(edges), *counts], self.value, zero)
        else:
            [value] = rewrite_values([self.value], _if_inside)
        fields = self._fields(value)
        word = ir.Apply(Op.WORD, WORD, *fields) if fields[1:] else fields[0]
        return self._each_word(self.words, word, self._own_tiles)

    def mask(self, counts: Sequence[Value], edges: Sequence[Index]) -> Stmt:
        """Put 0 for each term that fails one of `counts`."""
        if not all(x.speculatable for x in counts):
            counts = [*self._within(edges), *counts]
        return self._each_word(self.words, self._masked(counts), self._own_tiles)

    def only(self, counts: Sequence[Value]) -> tuple[ir.Load, Stmt]:
        """A copy of one tile's words that is masked likewise, and what makes it."""
        buffer = ir.Buffer.dense(f"{self.name}.term", WORD, [self._word.extent], ir.REGISTER)
        words = ir.Load(buffer, [ZERO])
        return words, self._each_word(words, self._masked(counts), [])

    def _masked(self, counts: Sequence[Value]) -> Value:
        bits, zero = 8 * size_of(self.value.dtype), ir.Literal(0, WORD)
        masks = [
            choose(test, ir.Literal((1 << bits) - 1 << n * bits, WORD), zero)
            for n, test in enumerate(self._fields(_if_all(counts, ir.TRUE, ir.FALSE)))
        ]
        mask = functools.reduce(lambda a, b: apply(Op.OR, WORD, a, b), masks)
        return apply(Op.AND, WORD, self._at_word(self.words), mask)

    def decides(self, test: Value) -> bool:
        """Whether a test is the same for all the sums that take one of its elements."""
        return self._others.isdisjoint(ir.variables_of(test))

    def find_not_finite(self, found: ir.Load) -> Stmt:
        """Set some bit of `found` in all lanes if any has a 16-bit float whose exponent is full."""

        def both(bits: int) -> Value:
            return ir.Literal(bits << 16 | bits, WORD)

        def noting(value: Value) -> Stmt:
            return ir.Assign((found,), (apply(Op.OR, WORD, found, value),))

        least = 1 << _FRACTION_BITS[self.value.dtype]
        exponents = apply(Op.AND, WORD, self._at_word(self.words), both(_SIGN - least))
        carries = apply(Op.AND, WORD, apply(Op.ADD, WORD, exponents, both(least)), both(_SIGN))
        own = wrap([*self._own_tiles, self._word], [], noting(carries))
        shuffles = (noting(ir.Shuffle(found, 1 << n)) for n in range(WARP.bit_length() - 1))
        return wrap(self.warp.loops, [], block([own, *shuffles]))

    @cached_property
    def _word(self) -> Loop:
        return new_loop(self.side, "word", 2 * int(self.side.extent) // _BLOCK_ROWS)

    @cached_property
    def _own_tiles(self) -> list[Loop]:
        return [loop for loop in self.tiles if loop.var in ir.variables_of(self.value)]

    @cached_property
    def _others(self) -> Set[Var]:
        return self.running - {x.var for x in (*self._own_tiles, self.side, self.term)}

    @property
    def _run(self) -> int:
        """The elements in a row of a block."""
        return WIDEST_ACCESS // size_of(self.value.dtype)

    def _within(self, edges: Sequence[Index]) -> list[Value]:
        return list(map(holds, necessary(somewhere(edges, self._others))))

    def _corner(self, number: Index) -> tuple[Index, Index]:
        """The first row and the first term of a block."""
        across = int(self.side.extent) // _BLOCK_ROWS
        return number % across * _BLOCK_ROWS, number // across * self._run

    def _fields(self, value: Value) -> list[Value]:
        """The value at each field of a lane's word."""
        row, term = self._corner(self._word.index)
        count = size_of(WORD) // size_of(self.value.dtype)
        row, term = row + self.warp.group, term + self.warp.member * count
        places = ({self.side.var: row, self.term.var: term + n} for n in range(count))
        return [rewrite_values([value], substitution(place))[0] for place in places]

    def _at_word(self, words: ir.Load) -> ir.Load:
        return ir.Load(words.buffer, [*words.indices[:-1], self._word.index])

    def _each_word(self, words: ir.Load, value: Value, tiles: Sequence[Loop]) -> Stmt:
        assignment = ir.Assign((self._at_word(words),), (value,))
        return wrap([*self.warp.loops, *tiles, self._word], [], assignment)

    def _as_matrices(self) -> Stmt | None:
        source, tiles, count = self.value, self._own_tiles, int(self._word.extent)
        if not (isinstance(source, ir.Load) and source.buffer.scope == "shared"):
            return None
        is_transposed = not self._is_in_runs(source, self.term)
        if is_transposed and not (source.dtype in HALVES and self._is_in_runs(source, self.side)):
            return None
        lane = self.warp.group * QUAD + self.warp.member
        matrix, line = lane // _BLOCK_ROWS, lane % _BLOCK_ROWS
        row, term = self._corner(matrix % count)
        row, term = (row, term + line) if is_transposed else (row + line, term)
        address, target = {self.side.var: row, self.term.var: term}, dict[Var, Index]()
        if count < _MOST_BLOCKS and tiles and int(tiles[-1].extent) % 2 == 0:
            # Two narrow tiles take one instruction.
            pair = new_loop(tiles[-1], tiles[-1].var.name, int(tiles[-1].extent) // 2)
            target[tiles[-1].var] = pair.index * 2
            address[tiles[-1].var] = pair.index * 2 + matrix // count
            tiles, count = [*tiles[:-1], pair], _MOST_BLOCKS
        words = substitution(target)(self.words)
        load = ir.Fragment(count, is_transposed, (words, self._clamped(source, address)))
        return wrap([*self.warp.loops, *tiles], [], load)

    def _is_in_runs(self, source: ir.Load, loop: Loop) -> bool:
        """Whether the loop goes through aligned runs of 16 bytes, each in one row of the buffer."""
        run, within = Var("run", 0, loop.extent // self._run - 1), Var("within", 0, self._run - 1)
        place = {loop.var: run.index * self._run + within.index}
        *outer, last = [x.substitute(place) for x in source.indices] or [ZERO]
        first = (source.offset.substitute(place), last)
        return (
            last.stride(within) == 1
            and not any(within in x.variables for x in outer)
            and all(common_factor(x - within.index) % self._run == 0 for x in first)
            and all(common_factor(x) % self._run == 0 for x in source.buffer.strides[:-1])
            and source.buffer.size.low > 0
            and (source.speculatable or common_factor(self._pitch(source)) % self._run == 0)
        )

    def _pitch(self, source: ir.Load) -> Index:
        """The room for a row, padding included."""
        buffer = source.buffer
        return buffer.strides[-2] if buffer.shape[1:] else buffer.size

    def _clamped(self, source: ir.Load, place: Mapping[Var, Index]) -> ir.Load:
        """Where a tile is larger than the buffer, it takes the last row or run again."""
        lasts = [*(x - 1 for x in source.buffer.shape[:-1]), self._pitch(source) - self._run]
        indices = [index.substitute(place) for index in source.indices]
        pairs = zip(indices, lasts, strict=True)
        return ir.Load(source.buffer, [minimum(maximum(x, ZERO), last) for x, last in pairs])


def new_loop(like: Loop, name: str, extent: int, kind: LoopKind = LoopKind.UNROLLED) -> Loop:
    return Loop(like.axis, Var(name, 0, extent - 1), Index.of(extent), kind)


def _if_inside(leaf: Value) -> Value:
    """A load gives 0 outside its buffer."""
    if not isinstance(leaf, ir.Load):
        return leaf
    pairs = zip(leaf.indices, leaf.buffer.shape, strict=True)
    inside = necessary(x for index, extent in pairs for x in (index, extent - 1 - index))
    return _if_all([*map(holds, inside)], leaf, ir.Literal(0, leaf.dtype))


def _if_all(tests: Sequence[Value], value: Value, otherwise: Value) -> Value:
    """Each test guards the reads of those after it."""
    for test in reversed(tests):
        value = choose(test, value, otherwise)
    return value
