"""Which candidates to measure next: evolution and coordinate descent, ranked by the cost model.

A measurement costs tens of milliseconds and a prediction microseconds, so thousands of candidates
are predicted for each one that is measured. For each batch the model is fitted again, and a
population evolves under its predictions, by crossover and mutation of knobs:

    parents   (tile=4, block=64, unroll=1) and (tile=6, block=256, unroll=4)
    crossed   (tile=4, block=256, unroll=4)
    mutated   (tile=5, block=256, unroll=4)

This is the evolutionary search of Ansor (Zheng et al., OSDI 2020). But the best predictions are
mostly of one schedule with trifles changed, and the true best is often predicted a fifth slower. So
a candidate's fitness is a lower confidence bound (Srinivas et al., ICML 2010):

    log(predicted time) - optimism × `uncertainty`

The first of a batch are chosen with little optimism, and the last with much. It fades as the budget
is spent.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from schedules import ScheduleError
from te.lang.dtypes import Array
from tuner.search.cost_model import CostModel
from tuner.search.uncertainty import Uncertainty
from tuner.space.base import Space

_POPULATION, _GENERATIONS, _PARENTS = 400, 3, 48
_POLISHED = 2
_SUGGESTED_SHARE = 0.5  # of the first batch
# In log seconds, for a candidate that is like none that has been tried.
_OPTIMISM = 0.6
# The share of that for the first of a batch. With nothing learned yet, there is less to exploit.
_LEAST_SHARE, _LEAST_SHARE_AT_FIRST = 0.1, 0.4
# So many of the best trials, and of the latest, count as tried.
_REMEMBERED = 32
# Candidates tried in vain before the space is taken to hold no more.
_PATIENCE = 300


class Proposal(NamedTuple):
    point: Array | None
    trace: str
    predicted: float | None


class _Scored(NamedTuple):
    """A population, with a row in each array for each candidate."""

    points: Array
    features: Array
    predicted: Array

    def plus(self, other: _Scored) -> _Scored:
        return _Scored(*(np.concatenate(pair) for pair in zip(self, other, strict=True)))


class Evolution:
    """Proposes points of one space, and learns from how they turned out.

    `suggest` is called before the first batch, and gives points to propose before any other.
    """

    def __init__(
        self,
        space: Space,
        model: CostModel,
        random: np.random.Generator,
        suggest: Callable[[], Sequence[Array]] = list,
    ) -> None:
        self.space = space
        self.model = model
        self.known: set[str] = set()  # traces that are not to be proposed
        self._suggest = suggest
        self._random = random
        self._points: list[Array] = []
        self._seconds: list[float] = []
        self._proposed: list[Array] = []
        self._tried: set[bytes] = set()
        self._tried_features: set[bytes] = set()

    def observe(self, point: Array, seconds: float) -> None:
        """Note a measurement; infinity for a failure."""
        self._points.append(point)
        self._seconds.append(seconds)

    def propose(self, count: int, progress: float) -> list[Proposal]:
        """New candidates, and none once there are no more. `progress` runs from 0 to 1."""
        suggested, self._suggest = self._population_of(self._suggest()), list
        points, seconds = self._population_of(self._points), np.array(self._seconds)
        if len(points):
            self.model.fit(self.space.estimate(points), seconds)
        best = points[np.argsort(seconds)][: np.isfinite(seconds).sum()]
        batch = self._of_suggested(suggested, math.ceil(count * _SUGGESTED_SHARE), best)
        seen = self._seen(best)
        most = _OPTIMISM * (1 - progress) ** 2
        least = _LEAST_SHARE if len(points) > 1 else _LEAST_SHARE_AT_FIRST
        optimism = most * np.linspace(least, 1, count - len(batch))
        if len(batch) < count:
            batch += self._take(self._evolve(best, seen, most), seen, optimism)
        if not batch:
            anything = self._scored(self.space.sample(4 * _POPULATION, self._random))
            batch = self._take(anything, seen, optimism, by_features=False)
        return batch

    @cached_property
    def _units(self) -> Array:
        """How much each feature varies among candidates that are worth a thought."""
        return np.asarray(self.space.estimate(self.space.promising).features.std(axis=0) + 0.1)

    def _population_of(self, points: Sequence[Array]) -> Array:
        return np.array(points, np.int64).reshape(len(points), len(self.space.knobs))

    def _scored(self, points: Array) -> _Scored:
        estimate = self.space.estimate(points)
        return _Scored(points, estimate.features, self.model.predict(estimate))

    def _seen(self, best: Array) -> Array:
        """The features of what counts as tried, in their units. The default always does."""
        latest = [*self._points[-_REMEMBERED:], *self._proposed[-_REMEMBERED:]]
        tried = self._population_of([self.space.promising[0], *best[:_REMEMBERED], *latest])
        return np.asarray(self.space.estimate(np.unique(tried, axis=0)).features / self._units)

    def _of_suggested(self, points: Array, count: int, best: Array) -> list[Proposal]:
        """The first, and others that are unlike it."""
        if not len(points):
            return []
        population = self._scored(points)
        first = list(filter(None, [self._proposal(population, 0)]))
        optimism = np.full(count - len(first), _OPTIMISM * _LEAST_SHARE_AT_FIRST)
        return first + self._take(population, self._seen(best), optimism)

    def _evolve(self, best: Array, seen: Array, optimism: float) -> _Scored:
        """The fittest with little optimism, with some, and with this much."""
        space, random = self.space, self._random
        seeds = np.concatenate([best[: _PARENTS // 2], space.promising])
        first = [seeds, space.neighbours(seeds[:_POLISHED]), space.sample(_POPULATION, random)]
        population = self._scored(np.concatenate(first))
        deviations = Uncertainty(population.features / self._units, seen).deviations

        def fittest(count: int) -> Array:
            weights = optimism * np.array([[_LEAST_SHARE], [_LEAST_SHARE_AT_FIRST], [1]])
            costs = np.log(population.predicted) - weights * deviations
            # Points that mean the same have the same cost.
            ranks = [np.unique(cost, return_index=True)[1][: count // 3] for cost in costs]
            return np.unique(np.concatenate(ranks))

        for _ in range(_GENERATIONS):
            parents = np.concatenate([population.points[fittest(_PARENTS)], seeds[: _PARENTS // 2]])
            mothers, fathers = parents[random.integers(len(parents), size=(2, _POPULATION))]
            crossed = random.random(mothers.shape) < 0.5 * random.integers(2, size=(_POPULATION, 1))
            offspring = space.mutate(np.asarray(np.where(crossed, fathers, mothers)), random)
            children = self._scored(offspring)
            more = Uncertainty(children.features / self._units, seen).deviations
            population, deviations = population.plus(children), np.append(deviations, more)
        survivors = fittest(4 * _POPULATION)
        return _Scored(*(column[survivors] for column in population))

    def _take(
        self, population: _Scored, seen: Array, optimism: Array, by_features: bool = True
    ) -> list[Proposal]:
        """For each optimism, the new candidate with the lowest bound."""
        uncertainty = Uncertainty(population.features / self._units, seen)
        costs, taken = np.log(population.predicted), []
        for weight in optimism:
            order = np.argsort(costs - weight * uncertainty.deviations, kind="stable")
            new = (n for n in order if self._is_new(population, n, by_features))
            for n in itertools.islice(new, _PATIENCE):
                if proposal := self._proposal(population, n):
                    taken.append(proposal)
                    uncertainty.count_as_tried(n)
                    break
            else:
                break
        return taken

    def _is_new(self, population: _Scored, n: int, by_features: bool) -> bool:
        """Many points mean the same schedule, and equal features show that without making it."""
        if by_features and population.features[n].tobytes() in self._tried_features:
            return False
        return population.points[n].tobytes() not in self._tried

    def _proposal(self, population: _Scored, n: int) -> Proposal | None:
        """None if its schedule is refused, or is known."""
        point, features, predicted = (column[n] for column in population)
        self._tried.add(point.tobytes())
        self._tried_features.add(features.tobytes())
        try:
            trace = self.space.schedule(point).to_json()
        except ScheduleError:
            return None
        if trace in self.known:
            return None
        self.known.add(trace)
        self._proposed.append(point)
        return Proposal(point, trace, float(predicted))
