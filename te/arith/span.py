"""The values that an index takes while some of its variables run and the others stay put."""

from __future__ import annotations

import math
from collections.abc import Sequence, Set
from typing import NamedTuple

from te.arith.index import ZERO, Atom, Div, Index, Max, Min, Mod, Product, Var, maximum, product
from te.arith.prove import prove

_NEAR = 8


class Span(NamedTuple):
    """From `first` to `first + width`, inclusive. The width depends on sizes alone."""

    first: Index
    width: Index


def span(index: Index, running: Set[Var]) -> Span | None:
    """Bounds on `index` that do not mention the `running` variables, if there are any."""
    moving, first = index.partition(lambda atom, _: not atom.variables.isdisjoint(running))
    width = ZERO
    for atom, k in moving.terms.items():
        part = _atom_span(atom, running) or _numeric_span(atom)
        if part is None:
            return None
        first += (part.first if k > 0 else part.first + part.width) * k
        width += part.width * abs(k)
    return Span(first, width)


def lowest(index: Index, running: Set[Var]) -> Index | None:
    """A lower bound on `index` that does not mention the `running` variables."""
    bounds = span(index, running)
    return bounds and bounds.first


def union(spans: Sequence[Span | None]) -> Span | None:
    """A span that covers all of these."""
    if not spans or spans[0] is None:
        return None
    origin, before, after = spans[0].first, ZERO, spans[0].width
    for other in spans[1:]:
        if other is None:
            return None
        distance = other.first - origin
        offset = _proved_span(distance) or span(distance, distance.loop_variables)
        if offset is None:
            return None
        before = maximum(before, -offset.first)
        after = maximum(after, offset.first + offset.width + other.width)
    return Span(origin - before, before + after)


def _proved_span(distance: Index) -> Span | None:
    """Clamped neighbours, as `max(i - 1, 0)` and `min(i, n)`, are nearer than their ranges say."""
    if not distance.loop_variables or not any(isinstance(x, Min | Max) for x in distance.terms):
        return None
    below, above = (
        next((n for n in range(_NEAR + 1) if prove(x + n)), None) if prove(x + _NEAR) else None
        for x in (distance, -distance)
    )
    if below is None or above is None or below + above >= distance.high - distance.low:
        return None
    return Span(Index.of(-below), Index.of(below + above))


def _numeric_span(atom: Atom) -> Span | None:
    if math.isinf(atom.high - atom.low):
        return None
    return Span(Index.of(int(atom.low)), Index.of(int(atom.high - atom.low)))


def _atom_span(atom: Atom, running: Set[Var]) -> Span | None:
    match atom:
        case Var(first=first, last=Index() as last):
            return Span(first, last - first)
        case Div((x, d)) if not d.loop_variables and (inner := span(x, running)):
            return Span(inner.first // d, (_largest_remainder(inner.first, d) + inner.width) // d)
        case Mod((x, d)) if not d.loop_variables:
            inner = span(x, running)
            if inner and (d - 1 - _largest_remainder(inner.first, d) - inner.width).low >= 0:
                return Span(inner.first % d, inner.width)
            return Span(ZERO, d - 1)
        case Min((a, b)) | Max((a, b)):
            left, right = span(a, running), span(b, running)
            if left and right:
                width = maximum(left.width, right.width)
                if width.low <= atom.high - atom.low:
                    return Span(type(atom).apply(left.first, right.first), width)
        case Product(factors):
            loops = [factor for factor in factors if factor.loop_variables]
            scale = product(factor for factor in factors if not factor.loop_variables)
            if len(loops) == 1 and scale.low >= 0 and (inner := span(loops[0], running)):
                return Span(inner.first * scale, inner.width * scale)
    return None


def _largest_remainder(x: Index, d: Index) -> Index:
    """A bound on `x % d`, from what divides every term of `x`."""
    remainder = x % d
    if not remainder.loop_variables:
        return remainder
    return d - 1 if d.terms else Index.of(int(remainder.high))
