"""Masks: the conditions under which a score or a term counts, however they were written.

    if_then_else(~(k > i) & Keep[k], S[i, k], -inf) / 8   ->   S[i, k] / 8, under two masks:
                                                               k <= i, and Keep[k]

A mask on indices also gives limits, each of which cuts off one end of the reduce axis. They let
whole blocks be skipped.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from schedules.dataflow import element_of
from schedules.state import Graph
from te.arith import Index, each_side, solved
from te.lang import dtypes
from te.lang.expr import TRUE, Axis, Call, Const, Expr, Op, from_index, nodes, rewrite, select
from te.lang.indexing import exact_index, implied_facts
from te.lang.sharing import merged
from te.lang.tensor import ComputeOp, Read, Safety

_DEEPEST_MASK = 16


class Masked(NamedTuple):
    """`value` where all of `masks` hold, and some fill elsewhere."""

    value: Expr
    masks: list[Expr]


class Limit(NamedTuple):
    """The first or the last place along an axis at which a term can count."""

    place: Index
    is_last: bool

    def admits(self, k: Expr, place: Expr) -> Expr:
        return k <= place if self.is_last else k >= place


def selection(value: Expr, fill: float) -> Masked | None:
    """The parts of a choice between something and the number `fill`."""
    match value:
        case Call(op=Op.SELECT, operands=(test, kept, Const() as other)) if other.value == fill:
            return Masked(kept, conjuncts(test))
        case Call(op=Op.SELECT, operands=(test, Const() as other, kept)) if other.value == fill:
            return Masked(kept, conjuncts(~test))
    return None


def unmasked(score: Expr, graph: Graph, depth: int = 0) -> Masked:
    """A score without the selections of -inf in it, or in the stages that it is read from."""
    if depth > _DEEPEST_MASK:
        return Masked(score, [])
    if chosen := selection(score, -math.inf):
        value, masks = unmasked(chosen.value, graph, depth + 1)
        return Masked(value, chosen.masks + masks)
    if (inner := scaled_operand(score)) is not None:
        value, masks = unmasked(inner, graph, depth + 1)
        operands = [value if x is inner else x for x in score.operands]
        return Masked(score.with_operands(operands) if masks else score, masks)
    if isinstance(score, Read) and score.safety is not Safety.CHECKED:
        op = graph.producer(score.tensor).op
        if isinstance(op, ComputeOp) and not op.needs_a_scan:
            value, masks = unmasked(element_of(op, score), graph, depth + 1)
            if op.reduction is None:
                return Masked(value if masks else score, masks)
            return Masked(score, [x for x in masks if not x.reads_data])
    return Masked(score, [])


def scaled_operand(value: Expr) -> Expr | None:
    """`x`, if the value is `x` times a positive number or as another float. So -inf stays -inf."""
    match value:
        case (
            Call(op=Op.MUL | Op.DIV, operands=(operand, Const() as number))
            | Call(op=Op.MUL, operands=(Const() as number, operand))
        ):
            return operand if 0 < number.value < math.inf else None
        case Call(op=Op.CAST, operands=(operand,)):
            return operand if {operand.dtype, value.dtype}.issubset(dtypes.FLOATS) else None
    return None


def conjuncts(condition: Expr) -> list[Expr]:
    """Conditions that all hold just where this one does."""
    found, pending = [], [condition]
    while pending:
        match part := pending.pop():
            case Call(op=Op.AND):
                pending += reversed(part.operands)
            case Call(op=Op.NOT, operands=(Call(op=Op.OR) as either,)):
                pending += (~x for x in reversed(either.operands))
            case Call(op=Op.NOT, operands=(Call(op=Op.NOT, operands=(inner,)),)):
                pending.append(inner)
            case Const(value=True):
                pass
            case _:
                found.append(part)
    return found


def tests_indices(condition: Expr) -> bool:
    """Whether indices alone can settle it, one way or the other, so that loops may skip work."""
    parts = (*conjuncts(condition), *conjuncts(~condition))
    return any(isinstance(x, Axis) for x in nodes([x for x in parts if not x.reads_data]))


def all_of(masks: Iterable[Expr]) -> Expr:
    """Each mask guards the reads of those after it."""

    def both(first: Expr, second: Expr) -> Expr:
        return select(first, second, False) if second.needs_guard else first & second

    return functools.reduce(both, [*masks] or [TRUE])


def limits_of(masks: Iterable[Expr], axis: Axis) -> list[Limit]:
    """What the masks imply of the ends of an axis. `abs(i - k) <= 8` gives one for each end."""
    facts = (y for mask in masks for x in implied_facts(mask, True) for y in each_side(x))
    limits = []
    for fact in facts:
        first, end = solved(fact, axis.var)
        limits += [Limit(first, False)] if first else [Limit(end - 1, True)] if end else []
    return list(dict.fromkeys(limits))


def is_among(value: Expr, others: Sequence[Expr]) -> bool:
    """Whether one of the others is the same formula, however their indices are spelled."""
    first, *rest = merged(rewrite([value, *others], _canonical))
    return any(first is x for x in rest)


def _canonical(node: Expr, operands: list[Expr]) -> Expr | None:
    axes = {x.var: x for x in nodes([node]) if isinstance(x, Axis)} if not node.reads_data else {}
    match node:
        case Read():
            return Read(node.tensor, operands)
        case Call(op=Op.LT | Op.LE) | Call(op=Op.NOT, operands=(Call(op=Op.LT | Op.LE),)):
            facts = implied_facts(node, True)
            return from_index(facts[0], axes) >= 0 if facts and not node.reads_data else None
        case Call(dtype=dtypes.INDEX) if not node.reads_data and (index := exact_index(node)):
            return from_index(index, axes)
    return None
