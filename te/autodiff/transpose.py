"""Turning a read round: from a term for each point of some loops, to their sum for each element.

Where the point (y, r) has read X[y + r], the element x has been read by the points (x - r, r):

    dX[x] = sum(term(x - r, r), axis=r, where=0 <= x - r < n)

So the index map is completed with the shortest loops that make it one to one, here r, and is then
inverted. The sum is over what was added. Two things would make that slow, and are done otherwise:

- A condition inside a product would keep it out of registers. Its factor is padded with zeros.
- An index from data, or a clamped one, has no inverse. Its terms are scattered.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from te.arith import ONE, ZERO, Compound, Div, Index, Mod, Var, interval, invert, maximum, prove
from te.autodiff.formulas import (
    Guard,
    as_formula,
    declared,
    guarded,
    holds,
    or_zero,
    reduce_axis,
    replaced,
    substituted,
    tabulated,
    typical,
)
from te.lang import reductions
from te.lang.expr import TRUE, Axis, Const, Expr, Op, nodes, select
from te.lang.indexing import as_index, exact_index, implied_facts
from te.lang.irregular import positions
from te.lang.tensor import Read, Tensor, spatial_axes
from te.walk import postorder

# A gather may look at this many times the terms that there are. Beyond that they are scattered.
_MOST_WASTE = 16


class Terms(NamedTuple):
    """At each point of `axes` where `guard` holds, `value` goes to the element at `indices`.

    `rows` are the conditions by which data bounds some of the axes. They hold besides.
    """

    axes: Sequence[Axis]
    indices: Sequence[Expr]
    value: Expr
    guard: Guard = ()
    rows: Guard = ()

    def at(self, values: Mapping[Axis, Expr], new_axes: Sequence[Axis] = ()) -> Terms:
        """With some axes replaced, by formulas in others."""
        roots = [*self.indices, self.value, *self.guard, *self.rows]
        new = iter(substituted(roots, values))
        indices, [value], guard, rows = (
            tuple(itertools.islice(new, len(x)))
            for x in (self.indices, [self.value], self.guard, self.rows)
        )
        axes = [*(x for x in self.axes if x not in values), *new_axes]
        return Terms(axes, indices, value, guard, rows)


def transposed(terms: Terms, like: Sequence[Axis], name: str) -> Tensor:
    """The sums of the terms, in a tensor with axes like these."""
    own = spatial_axes((x.name for x in like), (x.extent for x in like))
    exact = [_followed(index, terms) for index in terms.indices]
    solution = _solved(terms.axes, own, exact)
    if solution.count(own) > _MOST_WASTE * max(_count(terms.axes), _count(own)):
        exact = [x if x and isinstance(x.atom, Var) else None for x in exact]
        solution = _solved(terms.axes, own, exact)
    values, summed, limits = solution
    terms = terms.at({axis: as_formula(x) for axis, x in values.items()})
    value, limits = (
        _padded(terms, limits) if summed and None not in exact else (terms.value, limits)
    )
    tests = [as_formula(x) >= 0 for x in limits]
    guard = (*tests, *(x for x in terms.guard if not _is_implied(x, limits)))
    scattered = [(axis, x) for axis, x, y in zip(own, terms.indices, exact, strict=True) if not y]
    if not (summed or scattered):
        return declared(name, own, guarded((*terms.rows, *guard), value))
    plain = tuple(test for test in guard if not test.reads_data)
    from_data = tuple(test for test in guard if test.reads_data)
    hits = [axis == _place(x, axis, (*terms.rows, *from_data), name) for axis, x in scattered]
    irregular = [functools.reduce(operator.and_, both)] if (both := [*terms.rows, *hits]) else []
    where = holds((*plain, *irregular))
    value = value if scattered else guarded(from_data, value)
    return declared(name, own, reductions.sum(value, summed or [reduce_axis("once", ONE)], where))


def _place(index: Expr, axis: Axis, guard: Guard, name: str) -> Expr:
    """As `te.scatter` says where a term goes."""
    place = positions(axis.extent, f"axis {axis.name} of {name}")(index)
    return select(holds(guard), place, -1) if guard else place


def _followed(index: Expr, terms: Terms) -> Index | None:
    """None for an index to be scattered. A ragged axis must stay a loop, for data to bound it."""
    ragged = {x for test in terms.rows for x in test.operands if isinstance(x, Axis)}
    if (exact := exact_index(index)) is None or not ragged.isdisjoint(nodes([index])):
        return None
    return exact


def _is_implied(test: Expr, facts: Sequence[Index]) -> bool:
    contrary = [] if test.reads_data else implied_facts(test, False)
    return test is TRUE or any(prove(-1 - x, facts) for x in contrary)


def _count(axes: Sequence[Axis]) -> int:
    return math.prod(typical(axis.extent) for axis in axes)


class _Solution(NamedTuple):
    """The old axes in terms of the element's and of those that are `summed`, if no limit is < 0."""

    values: dict[Axis, Index]
    summed: list[Axis]
    limits: list[Index]

    def count(self, own: Sequence[Axis]) -> int:
        return _count([*own, *self.summed])


def _solved(axes: Sequence[Axis], own: Sequence[Axis], exact: Sequence[Index | None]) -> _Solution:
    equations = {n: index for n, index in enumerate(exact) if index}
    variables = [axis.var for axis in axes]

    def inverse(more: Mapping[Index, Axis]) -> list[Index] | None:
        knowns = [*(own[n] for n in equations), *more.values()]
        return invert([*equations.values(), *more], [x.var.index for x in knowns], variables)

    candidates, more = _completions(variables, list(equations.values())), dict[Index, Axis]()
    while inverse(more) is None:
        more.update([candidates.pop(0)])
    for index in list(more)[::-1]:
        if inverse(fewer := {x: y for x, y in more.items() if x is not index}) is not None:
            more = fewer
    values = dict(zip(variables, inverse(more) or [], strict=True))
    limits = [x for var, y in values.items() for x in (y - var.first, (var.last or y) - y)]
    for index, axis in [*((x, own[n]) for n, x in equations.items()), *more.items()]:
        gap = index.substitute(values) - axis.var.index
        limits += [gap, -gap]
    running = [x.extent - 1 for x in (*own, *more.values())]
    limits = [x for x in dict.fromkeys(limits) if not prove(x, running)]
    order = {var.index: n for n, var in enumerate(variables)}
    summed = [more[x] for x in sorted(more, key=lambda x: order.get(x, len(order)))]
    return _Solution({axis: values[axis.var] for axis in axes}, summed, limits)


def _completions(variables: Sequence[Var], indices: Sequence[Index]) -> list[tuple[Index, Axis]]:
    """What may be summed over, shortest first: a loop, or the other half of a division."""
    atoms = postorder(
        (atom for index in indices for atom in index.terms),
        lambda atom: (
            [x for y in atom.operands for x in y.terms] if isinstance(atom, Compound) else []
        ),
    )
    found = {var.index: var.name for var in variables}
    for atom in atoms:
        if isinstance(atom, Div | Mod) and atom.index.loop_variables:
            x, divisor = atom.operands
            found.setdefault(x % divisor if isinstance(atom, Div) else x // divisor, "part")
    spans = ((x, name, interval(x, x.loop_variables)) for x, name in found.items())
    axes = [
        (x, reduce_axis(name, maximum(y.width + 1, ZERO), y.first)) for x, name, y in spans if y
    ]
    return sorted(axes, key=lambda pair: (typical(pair[1].extent), not _is_reduced(pair[0])))


def _is_reduced(index: Index) -> bool:
    return any(x.axis.is_reduction for x in index.loop_variables)  # type: ignore[attr-defined]


def _padded(terms: Terms, limits: Sequence[Index]) -> tuple[Expr, list[Index]]:
    """A product's value and limits, once zeros around one factor stand for those of its reads."""
    parts = postorder([terms.value], lambda x: () if isinstance(x, Read) else x.operands)
    factors = [x for x in parts if isinstance(x, Read)]
    operations = {getattr(x, "op", None) for x in parts if not isinstance(x, Read | Const)}
    if terms.guard or terms.rows or len(factors) != 2 or not operations <= {Op.MUL, Op.CAST}:
        return terms.value, list(limits)
    if not all(exact_index(x) for factor in factors for x in factor.operands):
        return terms.value, list(limits)
    for read, other in (factors, factors[::-1]):
        own, others = (x.limits(map(as_index, x.operands)) for x in (read, other))
        rest = [x for x in limits if x not in own]
        if len(rest) < len(limits) and all(prove(x, rest) for x in others):
            padded: dict[Expr, Expr] = {read: _surrounded(read, [x in limits for x in own])}
            return replaced(terms.value, padded), rest
    return terms.value, list(limits)


def _surrounded(read: Read, is_passed: Sequence[bool]) -> Expr:
    """The same read of a tensor that has zeros wherever it passes these of its limits."""
    x, indices, befores, extents = read.tensor, list(map(as_index, read.operands)), [], []
    for n, (index, extent) in enumerate(zip(indices, x.extents, strict=True)):
        span = interval(index, index.loop_variables)
        assert span
        befores.append(maximum(-span.first, ZERO) if is_passed[2 * n] else ZERO)
        end = maximum(span.first + span.width + 1, extent) if is_passed[2 * n + 1] else extent
        extents.append(befores[-1] + end)

    def element(*i: Axis) -> Expr:
        pairs = zip(i, befores, strict=True)
        return or_zero(x, [as_formula(axis.var.index - before) for axis, before in pairs])

    shifted = (as_formula(index + before) for index, before in zip(indices, befores, strict=True))
    return tabulated(extents, element, f"{x.name}.padded")(*shifted)
