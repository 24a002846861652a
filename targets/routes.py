"""A routine at given sizes: which call each step makes, and where its buffers lie in the arena.

A decoder comes with new sizes for every token, so this must not take time for each of hundreds of
steps. They have little that is distinct: a few ways to choose, and a few dozen expressions for
their offsets. Only those are worked out at each call:

    slot 2 holds [0, 2304 * n) in some steps and [0, 6144 * n) in others; slot 3, [0, 4096)
    n = 10:    slot 2 starts at 0, slot 3 at 61440, and the arena has 65536 bytes
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from targets.steps import KernelCall, Routine
from te.arith import ZERO, evaluator
from te.lang.profiles import Profile, nearest
from te.lang.shapes import Sizes

SLOT_ALIGNMENT = 256


class Arena(NamedTuple):
    values: Sequence[int]
    """Of the route's `numbers`."""
    starts: Sequence[int]
    """Of each region in the arena; 0 for an argument."""
    bytes: int


class Route:
    """One call of each step. `numbers` gives a position to each size and each end of a place."""

    def __init__(self, routine: Routine, calls: Sequence[KernelCall]) -> None:
        self.calls = calls
        places = dict.fromkeys(x for call in calls for x in (*call.places, call.workspace))
        ends = [end for place in places for end in (place.start, place.stop)]
        distinct = dict.fromkeys([ZERO, *(var.index for var in routine.sizes), *ends])
        self.numbers = {index: n for n, index in enumerate(distinct)}
        self._values = evaluator(list(distinct))
        count = len(routine.args)
        self._stops = [{0} for _ in range(max([count, *(x.region + 1 for x in places)]))]
        for place in (place for place in places if place.region >= count):
            self._stops[place.region].add(self.numbers[place.stop])
        self._count, self._stops = count, self._stops[count:]

    def arena(self, sizes: Sizes) -> Arena:
        values = self._values(sizes)
        lengths = [max([values[n] for n in stops]) for stops in self._stops]
        starts = list(itertools.accumulate([n + -n % SLOT_ALIGNMENT for n in lengths], initial=0))
        return Arena(values, [0] * self._count + starts, starts[-1])


class Router:
    def __init__(self, routine: Routine) -> None:
        self._routine = routine
        choices: dict[Hashable, tuple[int, list[Profile]]] = {}
        self._choice_of_step = []
        for step in routine.steps:
            profiles = [call.profile for call in step] if len(step) > 1 else [Profile()]
            key = tuple(frozenset(profile.items()) for profile in profiles)
            self._choice_of_step.append(choices.setdefault(key, (len(choices), profiles))[0])
        self._choices = [profiles for _, profiles in choices.values()]
        self._routes: dict[tuple[int, ...], Route] = {}

    def route(self, sizes: Sizes) -> Route:
        """Each step takes the call that was scheduled nearest to these sizes."""
        chosen = tuple([nearest(profiles, sizes) or 0 for profiles in self._choices])
        if (route := self._routes.get(chosen)) is None:
            pairs = zip(self._routine.steps, self._choice_of_step, strict=True)
            route = Route(self._routine, [step[chosen[n]] for step, n in pairs])
            route = self._routes.setdefault(chosen, route)
        return route
