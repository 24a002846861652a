"""The instructions of CPUs for sums of products, and how each is written in LLVM IR.

Most compute `total + dot(left, right)` in every 32-bit lane; see `schedules.words`. The others do
that for a whole tile, and have a lane's instruction to fall back on. None saturates. Their
definitions are in Intel's Software Developer's Manual, volume 2, and in the Arm Architecture
Reference Manual, part C7.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from schedules.lower.cpu.matrices import TileShapes
from schedules.words import DOTS
from targets.instruction import Instruction
from targets.llvm.builder import SSAValue, Type
from targets.llvm.matrices import Amx, MatrixUnit, Mmla
from targets.llvm.shuffles import joined
from te.lang.opcodes import Op

# It gets whole registers, of any width from 128 bits up to the row's.
Emit = Callable[[SSAValue, SSAValue, SSAValue], SSAValue]

_FEWEST_LANES = 4


@dataclass(frozen=True, kw_only=True)
class TileInstruction(Instruction):
    op: Op
    shapes: TileShapes
    unit: MatrixUnit
    vectors: int  # of dots, that one instruction stands for
    has_registers: bool = False  # of its own, so that its sums take none of the vector registers


@dataclass(frozen=True, kw_only=True)
class LaneInstruction(Instruction):
    op: Op
    lanes: int  # of its widest form
    emit: Emit

    def apply(self, *operands: SSAValue) -> SSAValue:
        """`total + dot(left, right)` for any number of lanes, a register at a time."""
        count = operands[0].type.lanes
        padded = max(1 << (count - 1).bit_length(), _FEWEST_LANES)
        width = min(padded, self.lanes)
        if count == width:
            return self.emit(*operands)
        if count == 1:
            return self.emit(*(x.broadcast(width) for x in operands)).lane(0)
        # Lanes past the end are zeros, from the second vector of the shuffle.
        parts = ([min(n + k, count) for k in range(width)] for n in range(0, padded, width))
        results = [self.emit(*(x.shuffle(part, x.like(0)) for x in operands)) for part in parts]
        return joined(results).shuffle(range(count))


def _row(
    name: str, op: Op, features: str, bits: int, emit: Emit, cost: float = 1
) -> LaneInstruction:
    fields, needs = (DOTS[op].left, DOTS[op].right), frozenset(features.split())
    return LaneInstruction(
        name=name, fields=fields, features=needs, cost=cost, op=op, lanes=bits // 32, emit=emit
    )


def _mmla(name: str, op: Op) -> TileInstruction:
    return TileInstruction(
        name=name,
        fields=DOTS[op][:2],
        features=frozenset({"i8mm"}),
        cost=0.5,
        op=op,
        shapes=TileShapes(range(2, 33, 2), range(4, 33, 4), range(2, 17, 2)),
        unit=Mmla(name),
        vectors=2,
    )


def _amx(name: str, op: Op, feature: str) -> TileInstruction:
    """One takes 16 cycles for what is 256 vectors of dots."""
    sides = range(Amx.SIDE, 2 * Amx.SIDE + 1, Amx.SIDE)
    return TileInstruction(
        name=name,
        fields=DOTS[op][:2],
        features=frozenset({feature}),
        cost=0.125,
        has_run=False,
        op=op,
        shapes=TileShapes(sides, sides, range(2, Amx.SIDE + 1)),
        unit=Amx(),
        vectors=Amx.SIDE**2,
        has_registers=True,
    )


def _accumulating(intrinsic: str, field: str) -> Emit:
    """For an intrinsic that does it all. Its name may have the vector's `bits`."""

    def emit(total: SSAValue, left: SSAValue, right: SSAValue) -> SSAValue:
        name = intrinsic.format(bits=32 * total.type.lanes)
        return total.function.call(total.type, name, total, left.view(field), right.view(field))

    return emit


def _x86(names: Sequence[str], result: str, left: SSAValue, right: SSAValue) -> SSAValue:
    """An intrinsic that adds neighbouring products. It has a name for each width of register."""
    lanes = left.type.lanes // 2
    name = names[(left.type.lanes * left.type.bits // 128).bit_length() - 1]
    return left.function.call(Type(result, lanes), f"llvm.x86.{name}", left, right)


def _pmaddwd(total: SSAValue, left: SSAValue, right: SSAValue) -> SSAValue:
    names = "sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512"
    return total + _x86(names, "i32", left.view("i16"), right.view("i16"))


def _pmaddubsw(total: SSAValue, left: SSAValue, right: SSAValue) -> SSAValue:
    """It saturates at 16 bits, which two products of a uint7 and an int8 do not reach."""
    names = "ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"
    pairs = _x86(names, "i16", left.view("i8"), right.view("i8"))
    return _pmaddwd(total, pairs, pairs.like(1))


def _widened(op: Op) -> Emit:
    """Bytes, as two dots of 16-bit fields: those at even places, and those at odd ones."""

    def halves(word: SSAValue, field: str) -> tuple[SSAValue, SSAValue]:
        pairs, shift = word.view("i16"), "ashr" if field == "int8" else "lshr"
        return (pairs << 8).binary(shift, 8), pairs.binary(shift, 8)

    def emit(total: SSAValue, left: SSAValue, right: SSAValue) -> SSAValue:
        for pair in zip(halves(left, DOTS[op].left), halves(right, DOTS[op].right), strict=True):
            total = _pmaddwd(total, *pair)
        return total

    return emit


def _fma(total: SSAValue, left: SSAValue, right: SSAValue) -> SSAValue:
    return left.intrinsic("fmuladd", right, total)


_VPDPBUSD = _accumulating("llvm.x86.avx512.vpdpbusd.{bits}", "i8")
_VPDPWSSD = _accumulating("llvm.x86.avx512.vpdpwssd.{bits}", "i16")
_VDPBF16PS = _accumulating("llvm.x86.avx512bf16.dpbf16ps.{bits}", "bfloat")
_SDOT, _UDOT, _USDOT = (
    _accumulating(f"llvm.aarch64.neon.{name}.v4i32.v16i8", "i8")
    for name in ("sdot", "udot", "usdot")
)
_WIDTHS = ("avx512bw", 512), ("avx2", 256), ("", 128)
_BYTES = Op.DOT_U8_S8, Op.DOT_S8, Op.DOT_U8

# Of the rows for one operation, the first that a CPU has is used.
TABLE: dict[str, list[LaneInstruction | TileInstruction]] = {
    "x86_64": [
        _row("vpdpbusd", Op.DOT_U8_S8, "avx512vnni avx512vl", 512, _VPDPBUSD),
        _row("vpdpbusd", Op.DOT_U8_S8, "avxvnni", 256, _VPDPBUSD),
        _row("vpdpwssd", Op.DOT_S16, "avx512vnni avx512vl", 512, _VPDPWSSD),
        _row("vpdpwssd", Op.DOT_S16, "avxvnni", 256, _VPDPWSSD),
        *(_row("vpmaddwd", Op.DOT_S16, *x, _pmaddwd, cost=1.5) for x in _WIDTHS),
        *(_row("vpmaddwd", op, *x, _widened(op), cost=4.5) for op in _BYTES for x in _WIDTHS),
        _row("vpmaddubsw", Op.DOT_U7_S8, "avx512bw", 512, _pmaddubsw, cost=2.25),
        _row("vpmaddubsw", Op.DOT_U7_S8, "avx2", 256, _pmaddubsw, cost=2.25),
        _row("vdpbf16ps", Op.DOT_BF16, "avx512bf16 avx512vl", 512, _VDPBF16PS, cost=1.25),
        _row("vfmadd", Op.MUL, "", 512, _fma),
        _amx("tdpbusd", Op.DOT_U8_S8, "amx-int8"),
        _amx("tdpbf16ps", Op.DOT_BF16, "amx-bf16"),
    ],
    "aarch64": [
        _row("sdot", Op.DOT_S8, "dotprod", 128, _SDOT),
        _row("udot", Op.DOT_U8, "dotprod", 128, _UDOT),
        _row("usdot", Op.DOT_U8_S8, "i8mm", 128, _USDOT),
        _row("fmla", Op.MUL, "", 128, _fma),
        _mmla("smmla", Op.DOT_S8),
        _mmla("ummla", Op.DOT_U8),
        _mmla("usmmla", Op.DOT_U8_S8),
    ],
}
