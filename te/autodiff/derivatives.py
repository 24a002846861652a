"""The derivative of each operation, and the chain rule through one formula.

With `g` for the gradient of the whole, `if_then_else(i < 3, X[i + 1] * Y[i], 0)` gives two terms:

    X[i + 1] gets g * Y[i]        where i < 3
    Y[i]     gets g * X[i + 1]    where i < 3

A term keeps the conditions on the way to its read. So it reads nothing that the formula did not,
and a branch that is not taken gives 0, and not 0 times what may be infinite.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from te import lang
from te.autodiff.formulas import Guard, guarded, holds
from te.errors import DeclarationError
from te.lang import dtypes
from te.lang.expr import Call, Const, Expr, Op, converted, nodes, select
from te.lang.tensor import Read, Tensor
from te.walk import postorder


class Term(NamedTuple):
    """A gradient, which is 0 unless its guard holds, and may not be evaluated then."""

    guard: Guard
    value: Expr


def _power(g: Any, z: Any, x: Any, y: Any) -> Sequence[Any]:
    """`x ** 0` is 1 even at 0, and `0 ** y` is 0 for every positive y."""
    if isinstance(y, Const):
        return [g * y * x ** (y.value - 1) if y.value else None, None]
    zero = Const(0, z.dtype)
    by_exponent = select((x == 0) & (y >= 0), zero, g * z * lang.log(x))
    return [select(y == 0, zero, g * y * x ** (y - 1)), by_exponent]


# Each takes the gradient of the result, the result and the operands. It gives each operand's.
_RULES: dict[Op, Callable[..., Sequence[Any]]] = {
    Op.ADD: lambda g, z, x, y: [g, g],
    Op.SUB: lambda g, z, x, y: [g, -g],
    Op.MUL: lambda g, z, x, y: [g * y, g * x],
    Op.DIV: lambda g, z, x, y: [g / y, -(g * z) / y],
    Op.MOD: lambda g, z, x, y: [g, -g * (x // y)],
    Op.FMOD: lambda g, z, x, y: [g, -g * lang.trunc(x / y)],
    Op.POW: _power,
    Op.NEG: lambda g, z, x: [-g],
    Op.ABS: lambda g, z, x: [select(x > 0, g, select(x < 0, -g, Const(0, g.dtype)))],
    Op.CAST: lambda g, z, x: [converted(g, x.dtype)],
    Op.SQRT: lambda g, z, x: [g / (2 * z)],
    Op.EXP: lambda g, z, x: [g * z],
    Op.EXP2: lambda g, z, x: [g * z * math.log(2)],
    Op.EXPM1: lambda g, z, x: [g * lang.exp(x)],
    Op.LOG: lambda g, z, x: [g / x],
    Op.LOG2: lambda g, z, x: [g / (x * math.log(2))],
    Op.LOG10: lambda g, z, x: [g / (x * math.log(10))],
    Op.LOG1P: lambda g, z, x: [g / (1 + x)],
    Op.SIGMOID: lambda g, z, x: [g * z * (1 - z)],
    Op.ERF: lambda g, z, x: [g * lang.exp(-(x * x)) * (2 / math.sqrt(math.pi))],
    Op.SIN: lambda g, z, x: [g * lang.cos(x)],
    Op.COS: lambda g, z, x: [-g * lang.sin(x)],
    Op.TAN: lambda g, z, x: [g * (1 + z * z)],
    Op.SINH: lambda g, z, x: [g * lang.cosh(x)],
    Op.COSH: lambda g, z, x: [g * lang.sinh(x)],
    Op.TANH: lambda g, z, x: [g * (1 - z * z)],
    Op.ASIN: lambda g, z, x: [g / lang.sqrt((1 - x) * (1 + x))],
    Op.ACOS: lambda g, z, x: [-g / lang.sqrt((1 - x) * (1 + x))],
    Op.ATAN: lambda g, z, x: [g / (1 + x * x)],
    Op.ATAN2: lambda g, z, y, x: [g * x / (x * x + y * y), -g * y / (x * x + y * y)],
    Op.ASINH: lambda g, z, x: [g / lang.cosh(z)],
    Op.ACOSH: lambda g, z, x: [g / lang.sinh(z)],
    Op.ATANH: lambda g, z, x: [g / ((1 - x) * (1 + x))],
}
# These are flat between their steps.
_STEPS = {Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND, Op.FLOORDIV}


class Activity(NamedTuple):
    """The tensors that depend on the inputs at all, and those that do so by way of floats."""

    dependent: Container[Tensor]
    active: Container[Tensor]


def terms_of_reads(
    name: str, roots: Sequence[tuple[Expr, Term]], activity: Activity, ties: Mapping[Expr, Expr]
) -> Iterator[tuple[Read, Term]]:
    """Given the gradients of some formulas. `ties` says how many values a read stands for."""
    parts, active = nodes(root for root, _ in roots), set[Expr]()
    for node in (x for x in parts if x.dtype in dtypes.FLOATS):
        if node.tensor in activity.active if isinstance(node, Read) else _moves(node, active):
            active.add(node)
        elif isinstance(node, Call) and node.op is Op.VIEW:
            reads = (x for x in nodes([node]) if isinstance(x, Read))
            active.update(node for x in reads if x.tensor in activity.dependent)
    pending: dict[Expr, list[Term]] = defaultdict(list)
    for root, term in roots:
        pending[root].append(term)
    for node in reversed(parts):
        if node not in active or not (terms := pending.pop(node, None)):
            continue
        if isinstance(node, Read):
            yield from ((node, term) for term in _by_guard(terms))
            continue
        assert isinstance(node, Call)
        if node.op is Op.VIEW:
            raise DeclarationError(f"'{name}' has no gradient, since it makes a float of bits")
        total, *others = _by_guard(terms)
        for other in others:
            total = _joined(total, other)
        for operand, term in _passed_on(node, total, ties):
            pending[operand].append(term)


def _moves(node: Expr, active: set[Expr]) -> bool:
    return isinstance(node, Call) and node.op not in _STEPS and not active.isdisjoint(node.operands)


def _passed_on(node: Call, term: Term, ties: Mapping[Expr, Expr]) -> Iterator[tuple[Expr, Term]]:
    guard, g = term
    if node.op is Op.SELECT:
        test, if_true, if_false = node.operands
        yield if_true, Term((*guard, test), g)
        yield if_false, Term((*guard, ~test), g)
    elif node.op in (Op.MAX, Op.MIN):
        counted = [(x, _tie_count(x, node.op, ties)) for x in node.operands]
        for (x, own), (y, other) in (counted, counted[::-1]):
            is_pair = isinstance(own, Const) and isinstance(other, Const)
            share = 0.5 if is_pair else own / (own + other)
            loses = x < y if node.op is Op.MAX else y < x
            yield x, Term((*guard, ~loses), select(x == y, g * share, g))
    else:
        values = _RULES[node.op](g, node, *node.operands)
        pairs = zip(node.operands, values, strict=True)
        yield from ((x, Term(guard, value)) for x, value in pairs if value is not None)


def _tie_count(x: Expr, op: Op, ties: Mapping[Expr, Expr]) -> Expr:
    """How many tied values an operand of a maximum stands for, so that all of them share evenly."""
    inner = postorder([x], lambda y: y.operands if isinstance(y, Call) and y.op is op else ())
    leaves = [y for y in inner if not (isinstance(y, Call) and y.op is op)]
    one = Const(1, x.dtype)
    if len(leaves) == 1:
        return ties.get(leaves[0], one)
    return functools.reduce(operator.add, (guarded((y == x,), ties.get(y, one)) for y in leaves))


def _by_guard(terms: Sequence[Term]) -> list[Term]:
    """Those with one guard are added."""
    totals: dict[tuple[int, ...], Term] = {}
    for guard, value in terms:
        key = tuple(map(id, guard))
        totals[key] = Term(guard, totals[key].value + value if key in totals else value)
    return list(totals.values())


def _joined(a: Term, b: Term) -> Term:
    """Their sum, under the conditions that they share and the need for one or the other."""
    pairs = enumerate(zip(a.guard, b.guard, strict=False))
    n = next((n for n, (x, y) in pairs if x is not y), min(len(a.guard), len(b.guard)))
    first, second = a.guard[n:], b.guard[n:]
    either = (holds(first) | holds(second),) if first and second else ()
    return Term((*a.guard[:n], *either), guarded(first, a.value) + guarded(second, b.value))
