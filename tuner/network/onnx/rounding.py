"""Finding the integer arithmetic that a rounded formula in floats amounts to.

`floor(float32(n) * 0.7f)` is `7 * n // 10`, although 0.7f is less than 0.7: the product is rounded
up again. In float64 that fails at 90. So nothing is derived. The formula is evaluated for every
argument up to a limit, a quotient is fitted to the first few, and the two are compared at all.
"""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from te.lang.expr import Expr, Size
from te.lang.meaning import formulas_at

_TRIED, _FITTED = 1 << 22, 64
_LARGEST_DIVISOR = 1 << 12
# A limit of this much is no burden: an image's side, or a number of frames, stays below it.
_AMPLE = 1 << 16


class Quotient(NamedTuple):
    """`(slope * n + offset) // divisor`, which is right from 0 to `limit`."""

    slope: int
    offset: int
    divisor: int
    limit: int

    @property
    def is_cut_short(self) -> bool:
        return self.limit < _AMPLE


def as_quotient(formula: Expr, argument: Size) -> Quotient | None:
    """`formula` has whole values, and no symbol but `argument`."""
    n = np.arange(_TRIED + 1)
    [values] = formulas_at([formula], {argument: n})
    if not np.all(np.abs(values) < 2**48):
        return None
    values = values.astype("int64")
    rise = Fraction(int(values[-1] - values[0]), _TRIED)
    slope, divisor = rise.limit_denominator(_LARGEST_DIVISOR).as_integer_ratio()
    first = slice(max(divisor, _FITTED))
    offset = int(np.max(values[first] * divisor - slope * n[first]))
    wrong = np.flatnonzero((slope * n + offset) // divisor != values)
    limit = int(wrong[0]) - 1 if wrong.size else _TRIED
    return Quotient(slope, offset, divisor, limit) if limit >= 0 else None
