"""Indices as they are where no `min` or `max` holds them back, as inside an image.

>>> from te.arith import ZERO, maximum
>>> i = Var("i", 0, 99)
>>> clamped, reflected = maximum(i.index - 1, ZERO), maximum(i.index - 1, 1 - i.index)
>>> unclamped(clamped, moving={i}), unclamped(reflected, moving={i})
((i - 1, [i - 1]), (i - 1, [2 * i - 2]))

So both are `i - 1` wherever `i - 1 >= 0`, and a loop over that part can load whole vectors.
Halide's loop partitioning finds the steady state of a boundary condition in the same way.

Elsewhere they stay near it. So the region that they read can move evenly with `i`:

>>> from te.arith import interval
>>> interval(in_step(reflected, {i}), running=in_step(reflected, {i}).variables - {i})
Interval(first=i - 1, width=2)
"""

from __future__ import annotations

import math
from collections.abc import Set

from te.arith.index import Atom, Compound, Index, Max, Min, Mod, Var
from te.arith.intervals import interval

# A clamp that may move an index further than this is no mere edge.
_WIDEST_EDGE = 64
# A remainder by less is a digit of a fused or blocked axis, and no edge.
_SHORTEST_PERIOD = 32
# What holds at both of these places in its loops is taken to hold away from the edges.
_QUARTILES, _TYPICAL_SIZE = (0.25, 0.75), 1024


def unclamped(index: Index, moving: Set[Var]) -> tuple[Index, list[Index]]:
    """The index without the clamps, reflections and wraps at the edges of what is `moving`.

    The two are equal wherever none of the indices in the list is negative.
    """
    slacks: list[Index] = []
    if all(isinstance(atom, Var) for atom in index.terms):
        return index, slacks

    def of_index(x: Index) -> Index:
        if all(isinstance(atom, Var) for atom in x.terms):
            return x
        return sum((of_atom(atom) * k for atom, k in x.terms.items()), Index.of(x.constant))

    def of_atom(atom: Atom) -> Index:
        if not isinstance(atom, Compound) or atom.variables.isdisjoint(moving):
            return atom.index
        operands = tuple(map(of_index, atom.operands))
        if isinstance(atom, Min | Max):
            for x, other in (operands, operands[::-1]):
                slack = other - x if isinstance(atom, Min) else x - other
                if x.variables.isdisjoint(moving):
                    continue
                if other.variables.isdisjoint(moving) or _is_mostly_positive(slack):
                    slacks.append(slack)
                    return x
        if isinstance(atom, Mod) and (within := _within_one_turn(*operands)):
            slacks.extend([within, operands[1] - 1 - within])
            return within
        return atom.index if operands == atom.operands else type(atom).apply(*operands)

    return of_index(index), slacks


def in_step(index: Index, axes: Set[Var]) -> Index:
    """An index that takes all the values of this one, and has no clamps on `axes`.

    It has a new variable for whatever the clamps and the other loops add. If the clamps do more
    than turn it back at an edge, it is the index itself.
    """
    plain, slacks = unclamped(index, axes)
    if not slacks:
        return index
    base, rest = plain.partition(lambda atom, _: atom.index.loop_variables <= axes)
    low, high = _extremes(index - base)
    if not high - low - (rest.high - rest.low) <= _WIDEST_EDGE:
        return index
    return base + Var("offset", int(low), int(high)).index


def _extremes(x: Index) -> tuple[float, float]:
    """Its range, with the other terms taken inside a `min` or `max`, where they may cancel."""
    for atom, k in x.terms.items():
        if isinstance(atom, Min | Max):
            lows, highs = zip(
                *(_extremes(x.without(atom) + y * k) for y in atom.operands), strict=True
            )
            pick = max if isinstance(atom, Max) == (k > 0) else min
            return pick(lows), pick(highs)
    bounds = interval(x, x.loop_variables)
    return (
        (bounds.first.low, (bounds.first + bounds.width).high) if bounds else (-math.inf, math.inf)
    )


def _within_one_turn(x: Index, period: Index) -> Index | None:
    """`x % period` in the middle of its loops, if that is a long stretch with one quotient."""
    length = _sample(period, _QUARTILES[0])
    if length < _SHORTEST_PERIOD:
        return None
    first, last = (_sample(x, share) // length for share in _QUARTILES)
    return x - period * first if first == last else None


def _is_mostly_positive(x: Index) -> bool:
    return all(_sample(x, share) > 0 for share in _QUARTILES)


def _sample(x: Index, share: float) -> int:
    """Its value when each loop is this share of the way through."""

    def value(var: Var) -> int:
        if var.last is None:
            return _TYPICAL_SIZE
        first, last = _sample(var.first, share), _sample(var.last, share)
        return first + round(share * (last - first))

    return x.at({var: value(var) for var in x.variables})
