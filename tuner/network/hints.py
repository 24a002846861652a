"""The sizes that a network's schedules are chosen at: a profile's opt, moved until it is valid."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from te.arith import Index, Var
from te.lang.profiles import OPEN, Profile
from te.lang.relations import Relation
from te.lang.shapes import Sizes

# A guess is doubled, so many times at most, while strides leave some tensor shorter than this.
_SHORTEST, _DOUBLINGS = 7, 8
# A round size gives way to the next round ones, and else to any that is near.
_ROUND, _NEAR = 32, 1024


def lengthened(profile: Profile, extents: Iterable[Index]) -> Profile:
    """128 is a fair guess at a number of tokens, but as many samples of sound are not one frame."""
    sizes = profile.opt
    guessed = {var for var, x in profile.items() if x.max == OPEN and x.opt > 1}
    for extent in dict.fromkeys(x for x in extents if x.variables <= sizes.keys()):
        for doublings in range(_DOUBLINGS + 1):
            longer = sizes | {x: sizes[x] << doublings for x in extent.variables & guessed}
            if extent.at(longer) >= _SHORTEST:
                sizes = longer
                break
    return profile.at(sizes)


def satisfying(
    profile: Profile, relations: Sequence[Relation], values: Mapping[Var, Index]
) -> Sizes:
    """Sizes near the opt at which the relations hold, as far as a local search finds any.

    Variables with `values` follow from the others.
    """
    slacks = [x.slack.substitute(values) for x in relations]
    for var, bounds in profile.items():
        value = values.get(var, var.index)
        slacks += [value - bounds.min, bounds.max - value]
    sizes = profile.opt
    for slack in sorted(slacks, key=lambda x: len(x.variables)):
        if slack.at(sizes) < 0:
            # It may break one with more variables, which has its turn later.
            related = (x for x in slacks if x.variables & slack.variables)
            settled = (x for x in related if len(x.variables) <= len(slack.variables))
            kept = [x for x in settled if x.at(sizes) >= 0]
            moved = (sizes | move for move in _moves(profile, sizes, slack))
            valid = (x for x in moved if all(y.at(x) >= 0 for y in (slack, *kept)))
            sizes = next(valid, sizes)
    return {var: max(values.get(var, var.index).at(sizes), 0) for var in profile}


def _moves(profile: Profile, sizes: Sizes, slack: Index) -> Iterator[Sizes]:
    """Guesses give way before what the user has said; first all together, as an image's sides."""
    used = [var for var in profile if var in slack.variables]
    guessed = [var for var in used if profile[var].max == OPEN]
    lengths = [var for var in guessed if sizes[var] > 1]
    groups = [lengths, *([var] for var in reversed(guessed)), used, *([var] for var in used)]
    for group in dict.fromkeys(tuple(group) for group in groups if group):
        start = sizes[group[0]]
        rounded = [start + _ROUND, start - _ROUND] * (start % _ROUND == 0)
        near = (start + sign * step for step in range(_NEAR) for sign in (1, -1))
        for value in itertools.chain([start], rounded, near, (_NEAR << n for n in range(16))):
            if value > 0:
                yield dict.fromkeys(group, value)
