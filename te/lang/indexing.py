"""The bridge from expressions to canonical index arithmetic.

A formula's integers wrap around, and an index's do not. So an expression is followed only as far
as its range shows that it cannot wrap. Whatever is left, such as a value that is read from a
tensor, becomes an `Unknown`: a variable with the range of its dtype. With `I` of uint8:

    2 * (i + 1) - i               ->  i + 2
    if_then_else(i < 5, 5, i)     ->  max(5, i)
    I[i].astype("int64") + 1      ->  unknown + 1, from 1 to 256
    I[i] + 1                      ->  unknown, from 0 to 255, since it may have wrapped
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable

from te.arith import ZERO, Index, Var, maximum, minimum, prove
from te.errors import DeclarationError
from te.lang import dtypes
from te.lang.expr import (
    Axis,
    Call,
    Const,
    Expr,
    ExprLike,
    Op,
    Size,
    as_expr,
    from_index,
)
from te.lang.opcodes import COMPARISONS
from te.walk import postorder

# Past this many nodes an index is left to be computed and checked at run time.
_MAX_NODES = 200


class Unknown(Var):
    """An integer that index arithmetic cannot follow, such as one read from a tensor."""

    def __init__(self, expr: Expr) -> None:
        # Indices are int64, in which the upper half of uint64 is negative.
        low, high = dtypes.integer_range("int64" if expr.dtype == "uint64" else expr.dtype)
        super().__init__("index", low, high)
        self.expr = expr


def as_index(expr: Expr) -> Index:
    """The canonical form of an integer expression."""
    if expr._index is None:
        for node in postorder([expr], _unconverted):
            index = _convert(node)
            node._index = index if index and _fits(index, node.dtype) else Unknown(node).index
    assert expr._index is not None
    return expr._index


def _unconverted(node: Expr) -> list[Expr]:
    operands = node.operands if isinstance(node, Call) else ()
    return [x for x in operands if x._index is None and x.dtype in dtypes.INTEGERS]


def exact_index(expr: Expr) -> Index | None:
    """The canonical form of an expression, if it is arithmetic on axes and sizes alone."""
    if expr.dtype not in dtypes.INTEGERS:
        return None
    index = as_index(expr)
    return None if Unknown in map(type, index.variables) else index


def unknowns(indices: Iterable[Index]) -> list[Unknown]:
    """The unknowns in some indices, from left to right."""
    atoms = postorder(
        (x for index in indices if Unknown in map(type, index.variables) for x in index.terms),
        lambda atom: [x for operand in getattr(atom, "operands", ()) for x in operand.terms],
    )
    return [atom for atom in atoms if isinstance(atom, Unknown)]


def as_extent(value: ExprLike, role: str) -> Index:
    """A length or an offset: a whole number, or arithmetic on sizes."""
    if type(value) is int or (type(value) is float and value.is_integer()):  # as from `n / 4`
        return Index.of(int(value))
    index = exact_index(as_expr(value))
    if index is None or index.loop_variables:
        raise DeclarationError(
            f"{role} must be an integer or arithmetic on te.var sizes, got `{value}`"
        )
    return index


def difference(comparison: Expr) -> Index | None:
    """`right - left`, for a comparison of two exact indices."""
    if isinstance(comparison, Call) and comparison.op in COMPARISONS:
        left, right = map(exact_index, comparison.operands)
        if left and right:
            return right - left
    return None


def implied_facts(condition: Expr, truth: bool) -> list[Index]:
    """Indices that cannot be negative when a condition has the value `truth`."""
    facts: list[Index] = []
    pending, seen = [(condition, truth)], set()
    while pending:
        node, holds = pending.pop()
        if not isinstance(node, Call) or (id(node), holds) in seen:
            continue
        seen.add((id(node), holds))
        if node.op is Op.NOT:
            pending.append((node.operands[0], not holds))
        elif node.op is (Op.AND if holds else Op.OR):
            pending += [(operand, holds) for operand in node.operands]
        elif gap := difference(node):
            if node.op in (Op.LT, Op.LE):
                gap -= int(node.op is Op.LT)
                facts.append(gap if holds else -1 - gap)
            elif holds == (node.op is Op.EQ):
                facts += [gap, -gap]
            else:
                facts += [side - 1 for side in (gap, -gap) if side.low >= 0]
    return facts


_RULES: dict[Op, Callable[..., Index]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.FLOORDIV: operator.floordiv,
    Op.MOD: operator.mod,
    Op.NEG: operator.neg,
    Op.MIN: minimum,
    Op.MAX: maximum,
    Op.ABS: lambda x: maximum(x, -x),
    Op.CAST: lambda x: x,
}


def _convert(node: Expr) -> Index | None:
    match node:
        case Const():
            return Index.of(int(node.value))
        case Axis() | Size():
            return node.var.index
        case Call(op=op) if op in _RULES and all(_is_followed(x) for x in node.operands):
            operands = [as_index(operand) for operand in node.operands]
            if op not in (Op.FLOORDIV, Op.MOD) or _is_safe_divisor(*operands):
                return _RULES[op](*operands)
        case Call(op=Op.SELECT, operands=(condition, *branches)) if difference(condition):
            if_true, if_false = map(exact_index, branches)
            return _extremum(condition, if_true, if_false) if if_true and if_false else None
    return None


def _extremum(condition: Expr, if_true: Index, if_false: Index) -> Index | None:
    """A selection that always takes the greater, or the lesser: `-i if i < 0 else i`."""
    taken, not_taken = (implied_facts(condition, truth) for truth in (True, False))
    for impossible, branch in ((taken, if_false), (not_taken, if_true)):
        if any(fact.high < 0 for fact in impossible):
            return branch
    for extremum, lead in ((maximum, if_true - if_false), (minimum, if_false - if_true)):
        if prove(lead, taken) and prove(-lead, not_taken):
            return extremum(if_true, if_false)
    return None


def _is_followed(operand: Expr) -> bool:
    """The index of a large uint64 is not its value, so no arithmetic may build on it."""
    is_exact = operand.dtype != "uint64" or as_index(operand).low >= 0
    return operand.dtype in dtypes.INTEGERS and is_exact


def _is_safe_divisor(dividend: Index, divisor: Index) -> bool:
    """Index arithmetic divides by constants, and by sizes that cannot be zero inside the loops."""
    if not divisor.terms:
        return True
    if divisor.loop_variables:
        return False
    if divisor.low >= 1:
        return True
    extents = [var.last - var.first + 1 for var in dividend.loop_variables if var.last]
    factors_divide = (any(x % factor == ZERO for x in extents) for factor in _size_factors(divisor))
    return divisor in extents or (divisor.low >= 0 and all(factors_divide))


def _size_factors(size: Index) -> list[Index]:
    if len(size.terms) != 1 or size.constant:
        return [size]
    [atom] = size.terms
    return list(atom.factors)


def _fits(index: Index, dtype: str) -> bool:
    """Whether the expression's own arithmetic, which wraps around, gives the same number."""
    if index.nodes > _MAX_NODES:
        return False
    if math.isinf(index.high - index.low):
        # Sizes are lengths in memory, so that modest multiples of them stay within int64.
        modest = max(map(abs, (index.constant, *index.terms.values()))) < 2**31
        is_open = any(isinstance(var, Unknown) and var.high > 2**32 for var in index.variables)
        return dtype == dtypes.INDEX and modest and not is_open
    low, high = dtypes.integer_range(dtype)
    return low <= index.low and index.high <= min(high, 2**63 - 1)


def int_or_expr(index: Index) -> Expr | int:
    return from_index(index) if index.terms else index.constant
