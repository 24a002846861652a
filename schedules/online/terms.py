"""The term of a sum that depends on a maximum, taken apart into layers around its power.

    if_then_else(k <= i, exp(S[k] - m) / l, 0) * V[k]

    factor    * V[k]        stays in the sum
    mask      k <= i
    outer     / l           is known only at the end, so it moves out of the sum
    power     exp(S[k] - m)

Every layer is linear, so that rescaling the power rescales the whole sum.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from schedules.online.masks import conjuncts, scaled_operand, selection
from te.lang.dtypes import HALVES
from te.lang.expr import Axis, Call, Const, Expr, Op, Symbol, call, nodes, rewrite


class Total(Symbol):
    """The maximum or a sum over all blocks, until the reduction that merges them is made."""

    reads_data = True


class Factor(NamedTuple):
    """A product or a quotient, whose operand `inner` holds the power."""

    operation: Call
    inner: Expr
    is_outer: bool

    @property
    def other(self) -> Expr:
        return next(x for x in self.operation.operands if x is not self.inner)

    def applied_to(self, value: Expr) -> Expr:
        operands = [value if x is self.inner else x for x in self.operation.operands]
        return self.operation.with_operands(operands)


class Term(NamedTuple):
    """`layers`, outermost first, around `power(score - maximum)`. One that is no factor masks."""

    layers: Sequence[Factor | Expr]
    score: Expr
    power: Callable[[Expr], Expr]


def unrounded(value: Expr) -> Expr:
    """A float32 term, with all that follows from totals computed in float32 and not in 16 bits."""
    new: dict[Expr, Expr] = {}
    for node in nodes([value]):
        operands = [new.get(x, x) for x in node.operands]
        if isinstance(node, Total):
            new[node] = node
        elif isinstance(node, Call) and any(x in new for x in node.operands):
            source = operands[-1].dtype
            if node.op is Op.CAST and source == "float32" and node.dtype in (source, *HALVES):
                new[node] = operands[0]
            elif node.op is not Op.VIEW and any(x.dtype in HALVES for x in node.operands):
                new[node] = call(node.op, *map(widened, operands))
            else:
                pairs = zip(operands, node.operands, strict=True)
                new[node] = node.with_operands([x.astype(y.dtype) for x, y in pairs])
    return new.get(value, value)


def widened(value: Expr) -> Expr:
    if value.dtype not in HALVES:
        return value
    return Const(value.value, "float32") if isinstance(value, Const) else value.astype("float32")


def is_rounded(value: Expr, dtype: str, axis: Axis) -> bool:
    """Whether a term's power is rounded to this dtype on its way into the sum."""
    return any(
        x.dtype == dtype and _has_totals(x) and axis in set(nodes([x])) for x in nodes([value])
    )


def term_of(value: Expr, where: Expr, maximum: Total, axis: Axis) -> Term | None:
    """None if it is not of that form."""
    layers: list[Factor | Expr] = [*conjuncts(where)]
    while not (isinstance(value, Call) and value.op in (Op.EXP, Op.EXP2)):
        if chosen := selection(value, 0):
            layers += chosen.masks
            value = chosen.value
        elif factor := _factor(value, axis):
            layers.append(factor)
            value = factor.inner
        else:
            return None
    [gap] = value.operands
    while (inner := scaled_operand(gap)) is not None and inner.dtype == gap.dtype:
        gap = inner
    if not (isinstance(gap, Call) and gap.op is Op.SUB and gap.operands[1] is maximum):
        return None
    score = gap.operands[0]
    if any(map(_has_totals, [score, *(x for x in layers if isinstance(x, Expr))])):
        return None
    return Term(layers, score, lambda x: rewrite([value], lambda n, _: x if n is gap else None)[0])


def _factor(value: Expr, axis: Axis) -> Factor | None:
    if not (isinstance(value, Call) and value.op in (Op.MUL, Op.DIV)):
        return None
    first, second = value.operands
    varies = [_has_totals(x) and axis in set(nodes([x])) for x in value.operands]
    if varies == [True, False]:
        return Factor(value, first, _has_totals(second))
    if varies == [False, True] and value.op is Op.MUL:
        return Factor(value, second, _has_totals(first))
    return None


def _has_totals(value: Expr) -> bool:
    return any(isinstance(node, Total) for node in nodes([value]))
