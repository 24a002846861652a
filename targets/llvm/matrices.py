"""How the instructions that multiply whole tiles are written; see `schedules.lower.cpu.matrices`.

Each has three steps. All get the address of the sums, which are row-major outside the tile's
reduction. `multiply` also gets the rows' words and a panel of words for each vector of columns.
"""

from __future__ import annotations

import itertools
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from schedules.lower.ir import Tile
from targets.llvm.builder import I32, I64, VOID, Function, SSAValue, Type
from te.lang.opcodes import Op

_WORD_BYTES = 4


class Words(NamedTuple):
    """A matrix in memory. `stride` is the words from each of its rows to the next."""

    first: SSAValue
    stride: SSAValue

    def at(self, row: int, column: int = 0) -> SSAValue:
        return self.first.function.offset(self.first, "i32", self.stride * row + column)


class MatrixUnit(ABC):
    @abstractmethod
    def begin(self, tile: Tile, sums: Words) -> None: ...

    @abstractmethod
    def multiply(self, tile: Tile, sums: Words, rows: Words, panels: Sequence[Words]) -> None: ...

    @abstractmethod
    def end(self, tile: Tile, sums: Words) -> None: ...

    def allowed(self, f: Function) -> SSAValue | None:
        """Ask the operating system for the unit, if it has a say. True if it may be used."""
        return None


class Amx(MatrixUnit):
    """Intel's Advanced Matrix Extensions: eight registers, each of up to 16 rows of 16 words.

    Registers 0 to 3 hold the sums, 4 and 5 the rows' words, and 6 and 7 the panels. Their shapes
    are a part of each thread's state. So every function sets them before its first tile, on
    whichever thread runs it, and gives the registers back before it returns.

    See Intel's Software Developer's Manual, volume 1, chapter "Programming with Intel AMX", and
    Linux's "Using XSTATE features in user space applications".
    """

    SIDE = 16
    _ROWS, _PANELS = 4, 6
    _REQUEST_PERMISSION, _TILE_DATA = 0x1023, 18

    def allowed(self, f: Function) -> SSAValue:
        """A process asks once, for all its threads."""
        flag = f.variable("tilewright_has_amx")
        with f.when(f.emit(I32, f"load atomic i32, {flag} acquire, align 4").compare("eq", 0)):
            request = f.constant(I32, self._REQUEST_PERMISSION), f.constant(I64, self._TILE_DATA)
            granted = f.call(I32, "arch_prctl", *request).compare("eq", 0).convert("zext", "i32")
            f.emit(VOID, f"store atomic {granted}, {flag} release, align 4")
        return f.emit(I32, f"load atomic i32, {flag} acquire, align 4").compare("ne", 0)

    def begin(self, tile: Tile, sums: Words) -> None:
        self._configure(sums.first.function, tile.depth)
        for register, row, column in self._sums(tile):
            self._move("tileloadd64", register, sums, row, column)

    def multiply(self, tile: Tile, sums: Words, rows: Words, panels: Sequence[Words]) -> None:
        signs = "su" if tile.is_swapped else "us"
        name = "tdpbf16ps" if tile.op is Op.DOT_BF16 else f"tdpb{signs}d"
        for register, row, column in self._sums(tile):
            left, right = self._ROWS + row // self.SIDE, self._PANELS + column // self.SIDE
            if not column:
                self._move("tileloadd64", left, rows, row)
            if not row:
                self._move("tileloadd64", right, panels[column // self.SIDE], 0)
            f = sums.first.function
            numbers = (f.constant(Type("i8"), n) for n in (register, left, right))
            f.call(VOID, f"llvm.x86.{name}", *numbers)

    def end(self, tile: Tile, sums: Words) -> None:
        for register, row, column in self._sums(tile):
            self._move("tilestored64", register, sums, row, column)

    def _sums(self, tile: Tile) -> Iterator[tuple[int, int, int]]:
        """Each register of sums, with its first row and column."""
        sides = (range(0, count, self.SIDE) for count in (tile.rows, tile.columns))
        return ((n, row, column) for n, (row, column) in enumerate(itertools.product(*sides)))

    def _move(self, name: str, register: int, words: Words, row: int, column: int = 0) -> None:
        f = words.first.function
        place = words.at(row, column), words.stride * _WORD_BYTES
        f.call(VOID, f"llvm.x86.{name}", f.constant(Type("i8"), register), *place)

    def _configure(self, f: Function, depth: int) -> None:
        """That takes as long as several multiplications, so a function remembers its last depth."""
        current = f.local("amx depth", on_return=lambda: f.call(VOID, "llvm.x86.tilerelease"))
        with f.when(f.load(I32, current).compare("ne", depth)):
            rows = [self.SIDE] * self._PANELS + [depth] * 2
            words = [self.SIDE] * self._ROWS + [depth] * 2 + [self.SIDE] * 2
            # Palette 1; then the bytes in a row of each register; then the rows of each.
            data = struct.pack("<B15x8H16x8B8x", 1, *(n * _WORD_BYTES for n in words), *rows)
            f.store(f.vector("i8", list(data)), configuration := f.allocate(len(data)))
            f.call(VOID, "llvm.x86.ldtilecfg", configuration)
            f.store(f.constant(I32, depth), current)


class Mmla(MatrixUnit):
    """Arm's I8MM: a register of 2×2 sums takes two rows of two words, by two such columns.

    Four columns of two rows are two vectors outside the reduction, and two such squares inside it:

        a b c d    ->    a b e f
        e f g h          c d g h

    Where the columns are the instruction's first operand, each square is transposed.
    """

    def __init__(self, name: str) -> None:
        self._name = f"llvm.aarch64.neon.{name}.v4i32.v16i8"

    def begin(self, tile: Tile, sums: Words) -> None:
        self._shuffle(tile, sums, self._order(tile))

    def multiply(self, tile: Tile, sums: Words, rows: Words, panels: Sequence[Words]) -> None:
        f, vector, pair = sums.first.function, Type("i32", 4), Type("i32", 2)
        for k in range(0, tile.depth, 2):
            columns = []
            for panel in panels:
                first, second = (f.load(vector, panel.at(k + n), 1) for n in range(2))
                columns += [first.shuffle(picks, second) for picks in ([0, 4, 1, 5], [2, 6, 3, 7])]
            for i in range(0, tile.rows, 2):
                upper, lower = (f.load(pair, rows.at(i + n, k), 1) for n in range(2))
                both = upper.shuffle(range(4), lower)
                for n, column in enumerate(columns):
                    operands = (column, both) if tile.is_swapped else (both, column)
                    square = sums.at(i + n % 2, n // 2 * 4)
                    arguments = f.load(vector, square), *(x.view("i8") for x in operands)
                    f.store(f.call(vector, self._name, *arguments), square)

    def end(self, tile: Tile, sums: Words) -> None:
        self._shuffle(tile, sums, [self._order(tile).index(n) for n in range(8)])

    def _order(self, tile: Tile) -> list[int]:
        return [0, 4, 1, 5, 2, 6, 3, 7] if tile.is_swapped else [0, 1, 4, 5, 2, 3, 6, 7]

    def _shuffle(self, tile: Tile, sums: Words, picks: Sequence[int]) -> None:
        f = sums.first.function
        for i, j in itertools.product(range(0, tile.rows, 2), range(0, tile.columns, 4)):
            places = sums.at(i, j), sums.at(i + 1, j)
            upper, lower = (f.load(Type("i32", 4), place) for place in places)
            f.store(upper.shuffle(picks[:4], lower), places[0])
            f.store(upper.shuffle(picks[4:], lower), places[1])
