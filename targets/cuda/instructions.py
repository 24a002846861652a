"""The instructions of GPUs for sums of products.

A warp runs each of them together, on fragments; see `schedules.lower.gpu.fragments`. They are
defined in NVIDIA's PTX manual, under "Warp Level Matrix Multiply-Accumulate Instructions".
"""

from __future__ import annotations

from dataclasses import dataclass

from schedules.lower.gpu.fragments import tensor_core
from targets.instruction import Instruction
from te.lang.dtypes import HALVES
from te.lang.intrinsic import TensorIntrin


@dataclass(frozen=True, kw_only=True)
class GpuInstruction(Instruction):
    """`has_run` is true of the emulator, as it is of all else in this target."""

    def intrinsic(self, transposed: bool) -> TensorIntrin:
        """Its pattern for `tensorize`, with `b[j, k]` if it is `transposed`."""
        return tensor_core(self.fields[0], transposed)


TABLE = [
    GpuInstruction(name="mma.m16n8k16", fields=(dtype, dtype), features=frozenset({"sm_80"}))
    for dtype in HALVES
]
