"""Small tables, which are held in registers and looked up by a permutation of lanes.

`Table[W[j] & 15]` would be a gather. But 16 floats are one register of AVX-512, and `vpermps` picks
any of them for each lane. Any other float that follows from a few bits is such a table too:

    float32((w & 15) - 8)   ->   [-8.0, -7.0, ..., 7.0][w]

The instruction ignores the high bits of its indices, so it replaces the mask as well. llama.cpp's
kernels unpack 4-bit weights by such lookups.
"""

from __future__ import annotations

from collections.abc import Sequence

from schedules.lower import ir
from targets.llvm.builder import SSAValue
from te.lang.opcodes import TRANSCENDENTALS, Op

# By the lanes of a register.
_PERMUTATIONS = {8: "llvm.x86.avx2.permps", 16: "llvm.x86.avx512.permvar.sf.512"}
MOST_REGISTERS = 4
_MOST_OPERATIONS = 8


def looked_up(table: Sequence[SSAValue], indices: SSAValue) -> SSAValue:
    """Each part of `table` has a register's lanes, of up to 32 bits. `indices` is no longer."""
    (element, lanes), wanted = table[0].type, indices.type.lanes
    indices = indices.shuffle([min(n, wanted - 1) for n in range(lanes)])
    f, name = indices.function, _PERMUTATIONS[lanes]
    result, *others = (f.call(x.type, name, x, indices) for x in map(_as_floats, table))
    for n, other in enumerate(others, 1):
        result = (indices >= n * lanes).select(other, result)
    if element != "float":
        result = result.convert("bitcast", "i32")
        result = result if element == "i32" else result.convert("trunc", element)
    return result.shuffle(range(wanted))


def _as_floats(bits: SSAValue) -> SSAValue:
    if bits.type.is_float:
        return bits
    return (bits if bits.type.bits == 32 else bits.convert("zext", "i32")).convert(
        "bitcast", "float"
    )


def sole_field(value: ir.Value, entries: int) -> tuple[ir.Value, int] | None:
    """The `x & mask`, and its mask, if a value follows from that alone and fits such a table."""
    fields: dict[ir.Value, int] = {}
    pending = [value]
    for node in pending:
        match node:
            case ir.Apply(op=Op.AND, operands=(_, ir.Literal(number=mask))) if (
                node.dtype != "bool" and 0 < mask < entries and int(mask + 1).bit_count() == 1
            ):
                fields[node] = int(mask)
            case ir.Apply(fuses=False) if node.op not in TRANSCENDENTALS:
                pending += [x for x in node.operands if not isinstance(x, ir.Literal)]
            case _:
                return None
        if len(pending) > _MOST_OPERATIONS:
            return None
    return fields.popitem() if len(fields) == 1 else None
