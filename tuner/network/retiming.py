"""The network has the last word on its layers' schedules.

A search only imitates what surrounds a layer, and cannot see what a schedule does to the next one.
So the engines from before and after run in turns, and each layer keeps the schedule that was
fastest there. That mixture has been chosen on those very timings, and so runs in turns with the old
engines once more:

                 layer a    layer b    whole
    untuned        4.0        2.0       6.0     ms
    searched       3.0        2.2       5.2
    the mixture    3.0        2.0       5.0     it wins, and these times go on record

All choices are made in the records, so that later builds make the same engine.
"""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from te.errors import OutOfBoundsError
from te.lang.dtypes import Array
from tuner.measure.turns import compare, quiet_seconds
from tuner.network.engine import Engine, stopwatch
from tuner.network.layers import LayerTask
from tuner.records.database import Database, Location
from tuner.records.schema import Entry, ranked

_LEAST_ROUNDS, _MOST_ROUNDS = 5, 50
_TICK = 1e-9  # a coarse clock may give a layer no time at all


class Draft(NamedTuple):
    """An engine, and the schedule of each of its distinct layers."""

    engine: Engine
    entries: Mapping[LayerTask, Entry]


class Retiming:
    """Make it before the searches. `link` makes an engine of the layers' best schedules.

    The layers that are `settled` keep theirs.
    """

    def __init__(
        self,
        tasks: Sequence[LayerTask],
        link: Callable[[], Engine],
        db: Location,
        settled: Collection[LayerTask],
    ) -> None:
        self._tasks, self._link, self._db = tasks, link, db
        self._uses = Counter(task for task in tasks if task not in settled)
        self.before = self._draft([])
        self._old = _with([self._untuned()], self.before)

    def keep_the_fastest(self, seconds: float) -> None:
        """Timing takes about `seconds`, and linking comes on top."""
        with contextlib.suppress(OutOfBoundsError):  # made-up inputs are no valid indices here
            if len(drafts := _with(self._old, self._draft(self._old))) == 1:
                return
            times = self._timed(drafts, seconds / 2)
            self._record(drafts, times, times[:, :-1].argmin(axis=0))
            if len(drafts := _with(self._old, self._draft(drafts))) > 1:
                times = self._timed(drafts, seconds / 2)
                self._record(drafts, times, [int(times[:, -1].argmin())] * len(self._uses))

    def _draft(self, known: Sequence[Draft]) -> Draft:
        """Of what the layers' lookups give now. It is linked only if it is new."""
        entries = {task: task.lookup.best_or_default().entry for task in self._uses}
        same = (draft for draft in known if draft.entries == entries)
        return next(same, None) or Draft(self._link(), entries)

    def _untuned(self) -> Draft:
        """With each layer's default, unless that is on record as having failed."""
        tuned = [
            task
            for task in self._uses
            if (winner := task.lookup.winner)
            and task.variants[0].default[1] in (x.entry for x in ranked(winner.trials))
        ]
        if not tuned:
            return self.before
        with Database(None, in_memory=True) as empty, Database(self._db) as database:
            for task in tuned:
                task.lookup.refresh(empty)
            draft = self._draft([self.before])
            for task in tuned:
                task.lookup.refresh(database)
        return draft

    def _timed(self, drafts: Sequence[Draft], seconds: float) -> Array:
        """For each draft, the time of each distinct layer in all its uses; and last, the whole."""
        turns = _turns_of([x.engine for x in drafts], seconds)
        layers = np.array([list(map(_in_step, own, turns[0])) for own in turns])
        uses = [[task is x for x in self._uses] + [True] for task in self._tasks]
        return np.asarray(layers @ np.array(uses, float))

    def _record(
        self, drafts: Sequence[Draft], times: Array, winners: Sequence[int] | Array
    ) -> None:
        """Make each layer's schedule in the draft of that number its record's winner."""
        with Database(self._db) as database:
            for n, (task, uses) in enumerate(self._uses.items()):
                best, own = winners[n], (times[:, n] / uses).tolist()
                entries = [draft.entries[task] for draft in drafts]
                slower = {x: y for x, y in zip(entries, own, strict=True) if y > own[best]}
                _crown(task, entries[best], own[best], slower, database)


def layer_seconds(engine: Engine) -> list[float]:
    """When nothing is in their way."""
    return list(map(quiet_seconds, *_turns_of([engine], 0)))


def is_faster(engine: Engine, other: Engine, seconds: float) -> bool:
    """By runs in turns, for about so many seconds."""
    try:
        ours, theirs = (sum(map(quiet_seconds, x)) for x in _turns_of([engine, other], seconds))
    except OutOfBoundsError:
        return False
    return ours < theirs


def _with(drafts: list[Draft], new: Draft) -> list[Draft]:
    """The older ones come first, and so win a tie."""
    return drafts if new in drafts else [*drafts, new]


def _turns_of(engines: Sequence[Engine], seconds: float) -> list[list[list[float]]]:
    """For each engine and each of its layers, the time in each round.

    A busy machine interrupts nearly every run somewhere, so layers are summed only after that has
    been left out of each.
    """
    watches, stop = list(map(stopwatch, engines)), time.monotonic() + seconds
    rounds: list[list[Sequence[float]]] = []
    while len(rounds) < (_MOST_ROUNDS if time.monotonic() < stop else _LEAST_ROUNDS):
        rounds.append([watch() for watch in watches])
    return [np.maximum(own, _TICK).T.tolist() for own in zip(*rounds, strict=True)]


def _in_step(turns: Sequence[float], first: Sequence[float]) -> float:
    """Seconds that can be compared with those of the first draft, whatever has drifted."""
    return compare(turns, first).ratio * quiet_seconds(first)


def _crown(
    task: LayerTask, entry: Entry, seconds: float, slower: Mapping[Entry, float], database: Database
) -> None:
    """Only a schedule that has passed its check can be a record's winner."""
    winner = task.lookup.winner
    checked = {trial.entry for trial in ranked(winner.trials)} if winner else set()
    if winner and entry in checked:
        results = {x: y for x, y in {**slower, entry: seconds}.items() if x in checked}
        database.record_remeasurement(winner.record, results, beaten=checked)
        task.lookup.refresh(database)
