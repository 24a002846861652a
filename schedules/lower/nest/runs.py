"""Long sums, cut into runs so that their error does not grow with their length.

An addition rounds to the precision of the running total. A million times 0.7, added in order in
float32, comes out 1% short, and past 2²⁴ terms the total stops growing. So no accumulator takes
more than a few hundred terms. It is then merged into the total, and starts again from zero:

    for k in range(1_000_000):   ->   for run in range(1954):
        total += x[k]                     partial = 0
                                          for k in range(min(512, 1_000_000 - 512 * run)):
                                              partial += x[512 * run + k]
                                          total += partial

If the runs are many, what each merge rounds away is carried into the next, as in Kahan's
compensated summation. A fast sum within blocks and an accurate one across them is the FABsum of
Blanchard, Higham and Mary, "A Class of Fast and Accurate Summation Algorithms" (2020).

Lowering does this under every schedule, whoever wrote it, and whether or not the length is known.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from schedules.lower.ir import Apply, Literal, Value
from schedules.lower.nest.loops import Loop
from schedules.state import BOUND, LoopKind
from te.lang.expr import Op

# At worst, a run of n equal terms is off by about n / 4 roundings: for this n, 8e-6 in float32.
LONGEST_RUN = 512
# Merging at the end of a block of the schedule's own is free, but for a very short one.
_SHORTEST_RUN = 32
MOST_PLAIN_MERGES = 64


class Cut(NamedTuple):
    """A run is the loops from `position` on; of the first, only `length` iterations, if given."""

    position: int
    length: int | None = None


def cut_into_runs(loops: Sequence[Loop], longest: float) -> Cut | None:
    """Where a stage's loops are to be cut, or None if its whole sum is short enough."""
    if _steps(loops) <= longest:
        return None
    for n, loop in reversed(list(enumerate(loops))):
        inner = _steps(loops[n + 1 :])
        if loop.tensorized or loop.extent.value == 1 or _steps(loops[: n + 1]) == 1:
            continue
        if not loop.reduces:
            if loop.kind is not LoopKind.UNROLLED and inner >= _SHORTEST_RUN:
                return Cut(n + 1)
        elif _steps(loops[n:]) > longest:
            if 2 * inner > longest:
                return Cut(n + 1)
            if loop.kind is not LoopKind.UNROLLED:
                return Cut(n, _even_length(loop, int(longest // inner)))
    return None


def _even_length(loop: Loop, most: int) -> int:
    """Runs of equal length have no ragged end, and their loops have constant bounds."""
    if (extent := loop.extent.value) is None or loop.kind is LoopKind.VECTORIZED:
        return most
    divisors = (length for length in range(most, most // 2, -1) if extent % length == 0)
    return next(divisors, most)


def _steps(loops: Sequence[Loop]) -> float:
    """The most terms that these loops add to one accumulator. Threads and lanes have their own."""

    def is_side_by_side(loop: Loop) -> bool:
        is_vector = loop.kind is LoopKind.VECTORIZED and loop.extent.high <= LONGEST_RUN
        return is_vector or loop.kind in BOUND

    return math.prod(max(x.extent.high, 1) for x in loops if x.reduces and not is_side_by_side(x))


def needs_compensation(around_runs: Sequence[Loop]) -> bool:
    return _steps(around_runs) > MOST_PLAIN_MERGES


def compensated_sum(total: Value, partial: Value, lost: Value) -> tuple[Value, Value]:
    """`total + partial + lost`, and what rounding that has lost in turn."""
    dtype = total.dtype
    addend = Apply(Op.ADD, dtype, partial, lost)
    result = Apply(Op.ADD, dtype, total, addend)
    rest = Apply(Op.SUB, dtype, addend, Apply(Op.SUB, dtype, result, total))
    # The rest of an infinite total is NaN, which must not spread to the total.
    is_finite = Apply(Op.LT, "bool", Apply(Op.ABS, dtype, rest), Literal(math.inf, dtype))
    return result, Apply(Op.SELECT, dtype, is_finite, rest, Literal(0, dtype))
