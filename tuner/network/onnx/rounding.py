"""Finding the integer arithmetic that a rounded formula in floats amounts to.

`floor(float32(n) * 0.7f)` is `7 * n // 10`, although 0.7f is less than 0.7: the product is rounded
up again. In float64 that fails at 90. So nothing is derived. The formula is evaluated for every
argument up to a limit, a quotient is fitted to the first few, and the two are compared at all.
"""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from te.arith import Index
from te.lang.dtypes import Array
from te.lang.expr import Expr, Size
from te.lang.meaning import formulas_at

_TRIED, _AT_ONCE, _FITTED = 1 << 22, 1 << 15, 64
_LARGEST_DIVISOR = 1 << 12
# A limit of this much is no burden: an image's side, or a number of frames, stays below it.
_AMPLE = 1 << 16


class Quotient(NamedTuple):
    """`(slope * n + offset) // divisor`, which is right from 0 to `limit`."""

    slope: int
    offset: int
    divisor: int
    limit: int

    def at(self, n: Index) -> Index:
        return (n * self.slope + self.offset) // self.divisor

    @property
    def is_cut_short(self) -> bool:
        return self.limit < _AMPLE


def as_quotient(formula: Expr, argument: Size) -> Quotient | None:
    """`formula` has whole values, and no symbol but `argument`."""

    def values_at(n: Array) -> Array:
        return formulas_at([formula], {argument: n})[0]

    low, high = values_at(np.array([0, _TRIED]))
    if not max(abs(float(low)), abs(float(high))) < 2**48:
        return None
    rise = Fraction(int(high) - int(low), _TRIED)
    slope, divisor = rise.limit_denominator(_LARGEST_DIVISOR).as_integer_ratio()
    n = np.arange(max(divisor, _FITTED))
    if not np.all(np.abs(first := values_at(n)) < 2**48):
        return None
    offset = int(np.max(first.astype("int64") * divisor - slope * n))
    for start in range(0, _TRIED, _AT_ONCE):
        n = np.arange(start, start + _AT_ONCE + 1)
        if (wrong := n[(slope * n + offset) // divisor != values_at(n)]).size:
            return Quotient(slope, offset, divisor, int(wrong[0]) - 1) if wrong[0] else None
    return Quotient(slope, offset, divisor, _TRIED)
