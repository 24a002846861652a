"""Rounding floats to integers of 8 or 16 bits, as quantization does, with no conversion.

From 2²³ to 2²⁴ the floats are the whole numbers. So adding M = 1.5 · 2²³ rounds a float to even,
and leaves the result in the low bits of the sum. The bits of positive floats are in the order of
their values, so the upper limit can be an integer one:

    uint8(round(x) + z)   ->   uint8(min(bits(max(x, -z) + M), bits(M) + 255 - z) + z)

That is one instruction less, and only two of them are on floats, where all five were. XNNPACK's
"imagic" requantization does the same.
"""

from __future__ import annotations

from schedules.lower import ir
from schedules.lower.build import map_children, rewrite_values
from schedules.lower.ir import Apply, Literal, Stmt, Value
from te.lang import dtypes
from te.lang.opcodes import Op

_SHORT = ("uint8", "int8", "uint16", "int16")
_MAGIC, _MAGIC_BITS = 1.5 * 2**23, 0x4B400000


def round_by_addition(stmt: Stmt) -> Stmt:
    """Afterwards no short integer is a cast of a rounded float32, or of that plus a zero point."""
    if not isinstance(stmt, ir.Assign):
        return map_children(stmt, round_by_addition)
    new: dict[Value, Value] = {}
    for value in ir.parts(stmt.values):
        is_cast = isinstance(value, Apply) and value.op is Op.CAST and value.dtype in _SHORT
        if is_cast and (found := _rounded(value.operands[0])):
            x, zero = rewrite_values(found, lambda leaf: leaf, new)
            new[value] = _quantized(x, zero, value.dtype)
    if not new:
        return stmt
    return ir.Assign(stmt.targets, tuple(rewrite_values(stmt.values, lambda leaf: leaf, new)))


def _rounded(value: Value) -> tuple[Value, Value] | None:
    """The float that is rounded, and the short integer that is then added to it."""
    match value:
        case Apply(op=Op.ROUND, dtype="float32", operands=(x,)):
            return x, Literal(0, "int32")
        case Apply(op=Op.ADD, dtype="float32", operands=(a, b)):
            for whole, addend in ((a, b), (b, a)):
                is_rounded = isinstance(whole, Apply) and whole.op is Op.ROUND
                if is_rounded and (zero := _short_integer(addend)):
                    return whole.operands[0], zero
    return None


def _short_integer(value: Value) -> Value | None:
    match value:
        case Literal(number=n) if abs(n) < 2**16 and n == int(n):
            return Literal(int(n), "int32")
        case Apply(op=Op.CAST, operands=(x,)) if x.dtype in _SHORT:
            return Apply(Op.CAST, "int32", x)
    return None


def _quantized(x: Value, zero: Value, dtype: str) -> Value:
    """NaN becomes 0, as in any cast. The lower limit sees to that, if 0 is the least there is."""

    def less_zero(number: int, result: str = "float32") -> Value:
        difference = Apply(Op.SUB, "int32", Literal(number, "int32"), zero)
        return difference if result == "int32" else Apply(Op.CAST, result, difference)

    low, high = dtypes.integer_range(dtype)
    if low:
        x = Apply(Op.SELECT, "float32", Apply(Op.ISNAN, "bool", x), less_zero(0), x)
    least = less_zero(low)
    x = Apply(Op.SELECT, "float32", Apply(Op.LT, "bool", least, x), x, least)
    bits = Apply(Op.VIEW, "int32", Apply(Op.ADD, "float32", x, Literal(_MAGIC, "float32")))
    bits = Apply(Op.MIN, "int32", bits, less_zero(_MAGIC_BITS + high, "int32"))
    return Apply(Op.CAST, dtype, Apply(Op.ADD, "int32", bits, zero))
