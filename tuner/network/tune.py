"""Tuning a model: time goes to the layers that can gain most, and the network has the last word.

A layer's gain is its time in the network, over all its uses, less what the machine's peak allows.
Of 23 s, layers that could gain 6, 2 and 0.1 ms get 15.75, 7.25 and 0 s: each that is searched at
all gets 3 s to start with, and the rest in proportion. Ansor's task scheduler (Zheng et al., OSDI
2020) shares its trials with the same aim.

A search times a layer by itself, with its weights in the caches. In a network they come from
memory, so what won the search may lose to the schedule that it was to replace. The old and the new
network are therefore run in turns at the end, and each layer keeps the schedule that was faster
there.
"""

from __future__ import annotations

import contextlib
import math
import time
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from targets.target import parse_target
from te.errors import OutOfBoundsError
from te.lang.profiles import Profile
from tuner.api import connect
from tuner.errors import FailedCheck, TuningError, TuningWarning
from tuner.network.engine import Engine, stopwatch
from tuner.network.layers import LayerTask
from tuner.options import Options
from tuner.records.database import Database
from tuner.records.schema import Entry, ranked
from tuner.search.budget import Budget, Progress, Report
from tuner.search.loop import run

Key = TypeVar("Key", bound=Hashable)
Stopwatch = Callable[[], Sequence[float]]  # runs a network, and gives each layer's time

# A shorter search would be all start-up and checking.
SHORTEST_SEARCH = 3.0
# However near the arithmetic peak a layer is, this share of its time is taken to be winnable.
_LEAST_GAIN = 0.1
# After so many trials, half of what could be won is taken to be out of reach.
_HALVING_TRIALS = 40
# For comparing the old and the new network: a share of the budget, seconds, and runs of each.
_FINAL_SHARE, _LONGEST_FINAL, _LEAST_ROUNDS, _MOST_ROUNDS = 0.03, 10.0, 3, 50


def shares_of_sizes(profiles: Sequence[Profile], seconds: float) -> list[tuple[Profile, float]]:
    """The first has the typical sizes. It gets half of the time, or all if that is short."""
    first, *others = profiles
    if not others or (each := seconds / 2 / len(others)) < 2 * SHORTEST_SEARCH:
        return [(first, seconds)]
    return [(first, seconds / 2), *((x, each) for x in others)]


def tune_layers(
    tasks: Sequence[LayerTask],
    link: Callable[[], Engine],
    options: Options,
    seconds: float,
    report: Report,
) -> None:
    """Improve the records of a network's layers. `link` makes it, with their best schedules."""
    draft, earlier = link(), {task: task.lookup.best_or_default().entry for task in tasks}
    final_seconds = min(_FINAL_SHARE * seconds, _LONGEST_FINAL)
    _search(tasks, draft, options, seconds - final_seconds, report)
    changed = {x for x, entry in earlier.items() if x.lookup.best_or_default().entry != entry}
    if not changed:
        return
    with contextlib.suppress(OutOfBoundsError):  # made-up inputs are no valid indices here
        before, after = stopwatch(draft), stopwatch(link())
        slower = losers(tasks, before, after, time.monotonic() + final_seconds)
        with Database(options.db) as database:
            for task in slower & changed:
                _reinstate(task, earlier[task], database)


def _search(
    tasks: Sequence[LayerTask], draft: Engine, options: Options, seconds: float, report: Report
) -> None:
    """Identical layers are one task, which is tuned once for all its uses."""
    deadline, gains = time.monotonic() + seconds, _gains(tasks, draft)
    must_warn = bool(gains) and not any(task.lookup.winner for task in gains)
    # Each search is followed by a new division, since some end early and all run a little over.
    while gains and (left := deadline - time.monotonic()) > min(SHORTEST_SEARCH, seconds / 2):
        task, share = next(iter(shares(gains, left).items()))
        del gains[task]
        layer = draft.layers[tasks.index(task)]
        name = f"{'+'.join(layer.operators)} {layer.name}"
        progress = Progress(Budget(share, math.inf), name=name)
        try:
            with connect(options) as cluster:
                run(task, progress, report, cluster)
            must_warn &= not progress.is_checked
        except FailedCheck as error:
            raise FailedCheck(f"layer {name} has no right kernel: {error}") from None
        except TuningError as error:
            message = f"{name} could not be tuned, and is unchecked: {error}"
            warnings.warn(message, TuningWarning, stacklevel=5)
            must_warn = False
        with Database(options.db) as database:
            task.lookup.refresh(database)
    if must_warn:
        message = f"{options.seconds:g} s is too short to tune a layer, so the engine is unchecked"
        warnings.warn(message, TuningWarning, stacklevel=5)


def _gains(tasks: Sequence[LayerTask], draft: Engine) -> dict[LayerTask, float]:
    try:
        times = draft.layer_seconds()
    except OutOfBoundsError:  # made-up inputs are no valid indices here
        times = [task.estimate for task in tasks]
    totals = dict.fromkeys(tasks, 0.0)
    for task, seconds in zip(tasks, times, strict=True):
        totals[task] += seconds
    gains, peak = {}, parse_target(draft.target).peak_flops()
    for task, uses in Counter(tasks).items():
        floor = uses * task.lookup.best_or_default().variant.workload.operation_count / peak
        trials = len(task.lookup.winner.trials) if task.lookup.winner else 0
        gains[task] = gain(totals[task], floor, trials)
    return gains


def gain(seconds: float, floor: float, trials: int) -> float:
    """Of all the uses of a layer, which take `seconds` and could not take less than `floor`."""
    return max(seconds - floor, _LEAST_GAIN * seconds) / (1 + trials / _HALVING_TRIALS)


def shares(gains: Mapping[Key, float], seconds: float) -> dict[Key, float]:
    """Largest first. A search finds about as much in each doubling of its time, so time should be
    in proportion to the gain, on top of what it takes to start."""
    ranked = sorted(gains, key=gains.__getitem__, reverse=True)
    chosen, total = ranked[:1], sum(gains[key] for key in ranked[:1])
    for key in ranked[1:]:
        spare = seconds - SHORTEST_SEARCH * (len(chosen) + 1)
        if spare * gains[key] < SHORTEST_SEARCH / 2 * (total + gains[key]) or not gains[key]:
            break
        chosen.append(key)
        total += gains[key]
    start = min(SHORTEST_SEARCH, seconds)
    spare = seconds - start * len(chosen)
    return {key: start + spare * (gains[key] / total if total else 1) for key in chosen}


def losers(tasks: Sequence[Key], before: Stopwatch, after: Stopwatch, deadline: float) -> set[Key]:
    """Of the layers' tasks, those that have become slower over all their uses."""
    numbers = {task: n for n, task in enumerate(dict.fromkeys(tasks))}
    owners, losses = [numbers[task] for task in tasks], list[np.ndarray]()
    while len(losses) < (_MOST_ROUNDS if time.monotonic() < deadline else _LEAST_ROUNDS):
        losses.append(np.bincount(owners, np.subtract(after(), before())))
    return {x for x, loss in zip(numbers, np.median(losses, axis=0), strict=True) if loss > 0}


def _reinstate(task: LayerTask, entry: Entry, database: Database) -> None:
    """Make this trial its record's winner, so that later builds take it too."""
    if winner := task.lookup.winner:
        trials = {trial.entry: trial for trial in ranked(winner.trials)}
        if entry in trials:
            seconds = trials.pop(entry).time
            database.record_remeasurement(winner.record, {entry: seconds}, beaten=trials)
            task.lookup.refresh(database)
