"""Interval arithmetic: the range of each operation on whole numbers, from those of its operands.

>>> RULES[Op.SUB](Range(0, 255), Range(128, 128))
Range(low=-128, high=127)

A rule gives the range as if nothing could wrap around, or None if it knows none.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from te.lang import dtypes
from te.lang.expr import Call, Const, Expr, Op
from te.lang.indexing import exact_index
from te.walk import postorder

# At 32 bits and above, only signed integers convert to floats in one instruction.
_BY_PREFERENCE = ("uint8", "int8", "uint16", "int16", "int32", "uint32", "int64", "uint64")
_LARGEST_EXACT = 1 << 24  # in float32


class Range(NamedTuple):
    """Both ends are included."""

    low: int
    high: int

    def __or__(self, other: Range) -> Range:
        return Range(min(self.low, other.low), max(self.high, other.high))

    def has(self, number: int) -> bool:
        return self.low <= number <= self.high

    def fits(self, dtype: str) -> bool:
        if dtype in dtypes.FLOATS:
            return dtype not in dtypes.HALVES and max(-self.low, self.high) <= _LARGEST_EXACT
        low, high = dtypes.integer_range(dtype)
        return low <= self.low and self.high <= high


def holding(values: Range, least_bytes: int = 1) -> str:
    """The narrowest dtype for them."""
    wide_enough = (x for x in _BY_PREFERENCE if dtypes.size_of(x) >= least_bytes)
    return next(x for x in wide_enough if values.fits(x))


class FormulaRanges:
    """The ranges of formulas that are integers or bools. A subclass may know more of some nodes."""

    def __init__(self) -> None:
        self.known: dict[Expr, Range] = {}
        self._wrapping: set[Expr] = set()

    def of(self, root: Expr) -> Range | None:
        """None for a float. What may wrap around has the range of its dtype."""
        for node in postorder([root], lambda x: () if x in self.known else self.sources(x)):
            if node.dtype not in dtypes.FLOATS and node not in self.known:
                whole = Range(*dtypes.integer_range(node.dtype))
                if not (found := self.unwrapped(node) or whole).fits(node.dtype):
                    self._wrapping.add(node)
                    found = whole
                self.known[node] = found
        return self.known.get(root)

    def may_wrap(self, node: Expr) -> bool:
        """Whether its own operation may."""
        self.of(node)
        return node in self._wrapping

    def sources(self, node: Expr) -> Sequence[Expr]:
        """The nodes whose ranges are worked out before this one's."""
        return node.operands

    def unwrapped(self, node: Expr) -> Range | None:
        """A node's range if it did not wrap around, or None if only its dtype bounds it."""
        if isinstance(node, Const):
            return Range(int(node.value), int(node.value))
        if (index := exact_index(node)) and math.isfinite(index.high - index.low):
            return Range(int(index.low), int(index.high))
        if not isinstance(node, Call) or node.dtype == "bool":
            return None
        known = [self.known[x] for x in node.operands if x in self.known]
        if node.op is Op.SELECT:
            return known[1] | known[2]
        has_rule = node.op in RULES and len(known) == len(node.operands)
        return RULES[node.op](*known) if has_rule else None


def formula_ranges(roots: Sequence[Expr]) -> dict[Expr, Range]:
    """Of all the parts of some formulas that are integers or bools."""
    ranges = FormulaRanges()
    for root in roots:
        ranges.of(root)
    return ranges.known


def at_corners(function: Callable[..., int], *operands: Range) -> Range:
    """For a function that is monotonic in each operand."""
    results = [function(*corner) for corner in itertools.product(*operands)]
    return Range(min(results), max(results))


def _shifted(function: Callable[[int, int], int], a: Range, count: Range) -> Range | None:
    return at_corners(function, a, count) if count.low >= 0 and count.high < 64 else None


def _all_bits(a: Range, b: Range) -> Range | None:
    ones = (1 << max(a.high, b.high).bit_length()) - 1
    return Range(0, ones) if min(a.low, b.low) >= 0 else None


def _common_bits(a: Range, b: Range) -> Range | None:
    return min((Range(0, x.high) for x in (a, b) if x.low >= 0), default=None)


RULES: dict[Op, Callable[..., Range | None]] = {
    Op.CAST: lambda a: a,
    Op.ADD: lambda a, b: at_corners(operator.add, a, b),
    Op.SUB: lambda a, b: at_corners(operator.sub, a, b),
    Op.MUL: lambda a, b: at_corners(operator.mul, a, b),
    Op.MIN: lambda a, b: at_corners(min, a, b),
    Op.MAX: lambda a, b: at_corners(max, a, b),
    Op.NEG: lambda a: at_corners(operator.neg, a),
    Op.NOT: lambda a: at_corners(operator.invert, a),
    Op.ABS: lambda a: Range(max(a.low, -a.high, 0), max(-a.low, a.high)),
    Op.FLOORDIV: lambda a, b: at_corners(operator.floordiv, a, b) if b.low > 0 else None,
    Op.MOD: lambda a, b: Range(0, b.high - 1) if b.low > 0 else None,
    Op.SHL: lambda a, b: _shifted(operator.lshift, a, b),
    Op.SHR: lambda a, b: _shifted(operator.rshift, a, b),
    Op.POPCOUNT: lambda _: Range(0, 64),
    Op.AND: _common_bits,
    Op.OR: _all_bits,
    Op.XOR: _all_bits,
}
