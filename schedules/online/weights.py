"""The weights of a merged sum in 16 bits, which is what tensor cores multiply.

A power is between 0 and 1. If the formula rounds it to 16 bits, so does the merged one. If not,
it is cut into *pieces*, each of which is what those before it have lost:

    high = float16(p);   low = float16(p - high);   p * V = high * V + low * V

Two pieces of float16 keep 22 bits, if they are scaled up so as not to underflow. Two of bfloat16
keep 16, which is enough for a result of 16 bits, and three keep all 24. The idea is Markidis et
al.'s, "NVIDIA Tensor Core Programmability, Performance & Precision" (2018).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from schedules.dataflow import element_of
from schedules.state import Graph
from te.lang import dtypes
from te.lang.expr import Axis, Call, Expr, Op, select
from te.lang.tensor import ComputeOp, Read


class Pieces(NamedTuple):
    dtype: str
    number: int

    @staticmethod
    def for_results(dtype: str, is_rounded: bool, results: Sequence[Expr]) -> Pieces:
        is_enough = dtype == "float16" or all(x.dtype in dtypes.HALVES for x in results)
        return Pieces(dtype, 1 if is_rounded else 2 if is_enough else 3)

    @property
    def scale(self) -> float:
        return 2.0**15 if self.dtype == "float16" and self.number > 1 else 1

    def of(self, power: Expr, piece: Axis) -> Expr:
        rest = chosen = power if self.scale == 1 else power * self.scale
        for n in range(1, self.number):
            rest = rest - rest.astype(self.dtype).astype(power.dtype)
            chosen = select(piece >= n, rest, chosen)
        return chosen.astype(self.dtype)


def is_widened(value: Expr, dtype: str, graph: Graph) -> bool:
    """Whether a value is only a cast of one of this dtype, here or in the stages that it reads."""
    if isinstance(value, Read) and isinstance(op := graph.producer(value.tensor).op, ComputeOp):
        return op.reduction is None and is_widened(element_of(op, value), dtype, graph)
    return isinstance(value, Call) and value.op is Op.CAST and value.operands[0].dtype == dtype
