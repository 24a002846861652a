"""The instructions of GPUs for sums of products.

As on a CPU, some work in each thread, on words; see `schedules.words`. The others multiply a whole
tile on tensor cores, with all of a warp's lanes; see `schedules.lower.gpu.fragments`. None
saturates. They are defined in NVIDIA's PTX manual, under "Integer Arithmetic Instructions" and
"Warp Level Matrix Multiply-Accumulate Instructions".

For each row, tilewright.cuh has a function of the same name. `has_run` is true of the emulator, as
it is of all else in this target.
"""

from __future__ import annotations

from schedules.lower.gpu.fragments import tensor_core_name
from schedules.words import DOTS
from targets.instruction import Instruction
from te.lang.opcodes import Op

# `dp4a`, which every architecture has.
LANE_TABLE = {
    op: Instruction(name=name, fields=DOTS[op][:2])
    for op, name in [
        (Op.DOT_S8, "dot_int8"),
        (Op.DOT_U8, "dot_uint8"),
        (Op.DOT_U8_S8, "dot_uint8_int8"),
    ]
}
TILE_TABLE = [
    Instruction(name=tensor_core_name(fields), fields=fields, features=frozenset({"sm_80"}))
    for fields in [
        # `mma.m16n8k16`
        ("float16", "float16"),
        ("bfloat16", "bfloat16"),
        # `mma.m16n8k32`
        ("int8", "int8"),
        ("uint8", "uint8"),
        ("uint8", "int8"),
        ("int8", "uint8"),
    ]
]
