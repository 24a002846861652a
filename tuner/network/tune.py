"""Tuning a model: time goes to the layers that can gain most, and the network has the last word.

A layer's gain is its time in the network, over all its uses, less its floor in the roofline model:
the time of its arithmetic at the machine's peak, or of reading its weights. The budget is shared so
that one more second would find as much in any layer, as by Ansor's task scheduler (Zheng et al.,
OSDI 2020). Of 20 s, layers that could gain 9, 4 and 0.1 ms get 12.45, 7.55 and 0 s.

A search times its layer with the caches as the network leaves them (`tuner.measure.caches`). What
it finds is kept only if it pays in the network itself (`retiming`).
"""

from __future__ import annotations

import math
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TypeVar

from targets.device import Rates
from targets.target import parse_target
from te.errors import OutOfBoundsError
from te.lang.profiles import Profile
from tuner.api import connect
from tuner.errors import FailedCheck, TuningError, TuningWarning
from tuner.measure.caches import read_bandwidth
from tuner.measure.cluster import Cluster
from tuner.measure.pool import Workers
from tuner.network.engine import Engine
from tuner.network.layers import LayerTask
from tuner.network.retiming import Retiming, layer_seconds
from tuner.options import Options
from tuner.records.database import Database
from tuner.search.budget import Budget, Progress, Report
from tuner.search.loop import run
from tuner.space.roofline import seconds_at, work_of

Key = TypeVar("Key", bound=Hashable)

# A search starts by compiling and checking the default. Until one has, that is taken to last this
# long. It then takes so many times as long to find half of its gain.
_START_SECONDS, _HALVING_STARTS = 0.75, 4
_SHORTEST_FOR_A_SIZE = 6.0
# However near its floor a layer is, this share of its time is taken to be winnable.
_LEAST_GAIN = 0.05
# After so many trials, half of what could be won is taken to be out of reach.
_HALVING_TRIALS = 40
# Each candidate packs the weights. With this many bytes, that takes as long as compiling it.
_HEAVY_BYTES = 64 << 20
# For comparing the old and the new network: a share of the budget, and seconds.
_FINAL_SHARE, _LONGEST_FINAL = 0.04, 10.0


def shares_of_sizes(profiles: Sequence[Profile], seconds: float) -> list[tuple[Profile, float]]:
    """The first has the typical sizes. It gets half of the time, or all if that is short."""
    first, *others = profiles
    if not others or (each := seconds / 2 / len(others)) < _SHORTEST_FOR_A_SIZE:
        return [(first, seconds)]
    return [(first, seconds / 2), *((x, each) for x in others)]


def tune_layers(
    tasks: Sequence[LayerTask],
    link: Callable[[], Engine],
    options: Options,
    seconds: float,
    report: Report,
    settled: Collection[LayerTask] = (),
) -> None:
    """Improve the records of a network's layers. `link` makes it, with their best schedules.

    Those that are `settled` have had their turn at the sizes that they are meant for.
    """
    with connect(options) as workers:
        retiming = Retiming(tasks, link, options.db, settled)
        draft = retiming.before.engine
        deadline = time.monotonic() + seconds - final_seconds(seconds)
        gains = {x: y for x, y in _gains(tasks, draft).items() if x not in settled}
        _search(tasks, gains, draft, workers, options, deadline, report)
    retiming.keep_the_fastest(final_seconds(seconds))


def final_seconds(budget: float) -> float:
    return min(_FINAL_SHARE * budget, _LONGEST_FINAL)


def _search(
    tasks: Sequence[LayerTask],
    gains: dict[LayerTask, float],
    draft: Engine,
    workers: Cluster | Workers,
    options: Options,
    deadline: float,
    report: Report,
) -> None:
    """Identical layers are one task, which is tuned once for all its uses."""
    seconds = deadline - time.monotonic()
    must_warn = bool(gains) and not any(task.lookup.winner for task in gains)
    starts, start = [_START_SECONDS], _START_SECONDS
    # Each search is followed by a new division, since some end early and all run a little over.
    while gains and (left := deadline - time.monotonic()) > min(2 * start, seconds / 2):
        task, share = next(iter(shares(gains, left, start).items()))
        del gains[task]
        layer = draft.layers[tasks.index(task)]
        name = f"{'+'.join(layer.operators)} {layer.name}"
        progress = Progress(Budget(share, math.inf), name=name)
        try:
            run(task, progress, report, workers, other_bytes=_other_bytes(task, draft))
            must_warn &= not progress.is_checked
        except FailedCheck as error:
            raise FailedCheck(f"layer {name} has no right kernel: {error}") from None
        except TuningError as error:
            message = f"{name} could not be tuned, and is unchecked: {error}"
            warnings.warn(message, TuningWarning, stacklevel=5)
            must_warn = False
        with Database(options.db) as database:
            task.lookup.refresh(database)
        starts.append(progress.startup_seconds or progress.elapsed)
        start = statistics.median_low(starts)
    if must_warn:
        message = f"{options.seconds:g} s is too short to tune a layer, so the engine is unchecked"
        warnings.warn(message, TuningWarning, stacklevel=5)


def _gains(tasks: Sequence[LayerTask], draft: Engine) -> dict[LayerTask, float]:
    try:
        times = layer_seconds(draft)
    except OutOfBoundsError:  # made-up inputs are no valid indices here
        times = [task.estimate for task in tasks]
    totals = dict.fromkeys(tasks, 0.0)
    for task, seconds in zip(tasks, times, strict=True):
        totals[task] += seconds
    gains, device = {}, parse_target(draft.target)
    peak = device.peak_flops()
    bandwidth = read_bandwidth(device, _bytes_of(draft)) if device.has_peak else math.inf
    for task, uses in Counter(tasks).items():
        work = work_of(task.lookup.best_or_default().variant.workload, device)
        # Its arguments are in the caches, where its neighbours leave them.
        floor = uses * seconds_at(work._replace(argument_bytes=0), Rates(peak, bandwidth, 0))
        trials = len(task.lookup.winner.trials) if task.lookup.winner else 0
        gains[task] = gain(totals[task], floor, trials) / (1 + _weight_bytes(task) / _HEAVY_BYTES)
    return gains


def _other_bytes(task: LayerTask, draft: Engine) -> int:
    """About how much memory the network goes through between two calls of a layer."""
    return max(_bytes_of(draft) - _weight_bytes(task), 0)


def _bytes_of(engine: Engine) -> int:
    return engine.weight_bytes + engine.workspace_bytes


def _weight_bytes(task: LayerTask) -> int:
    return sum(x.nbytes for x in task.workload.constant_values)


def gain(seconds: float, floor: float, trials: int) -> float:
    """Of all the uses of a layer, which take `seconds` and could not take less than `floor`."""
    return max(seconds - floor, _LEAST_GAIN * seconds) / (1 + trials / _HALVING_TRIALS)


def shares(
    gains: Mapping[Key, float], seconds: float, start: float = _START_SECONDS
) -> dict[Key, float]:
    """Largest first. Those that would not pay for their start get none.

    In t seconds after its start, a search is taken to find t / (t + h) of its gain. All then find
    at the same rate if t + h is in proportion to the square root of the gain. Another search pays
    for its start if t² is at least `start` × h.
    """
    ranked = sorted(gains, key=gains.__getitem__, reverse=True)
    chosen = dict.fromkeys(ranked[:1], seconds)
    halving = _HALVING_STARTS * start
    offset, least = halving - start, start + math.sqrt(start * halving)
    for key in (x for x in ranked[1:] if gains[x]):
        roots = {x: math.sqrt(gains[x]) for x in (*chosen, key)}
        scale = (seconds + offset * len(roots)) / sum(roots.values())
        if scale * roots[key] - offset < least:
            break
        chosen = {x: scale * root - offset for x, root in roots.items()}
    return chosen
