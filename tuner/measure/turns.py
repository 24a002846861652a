"""Comparing kernels on a machine whose speed changes, and that others use too.

No kernel is timed alone. It takes turns of a millisecond with another, and a turn of each is a
round. Drift, as of the clock, slows both turns of a round, and cancels from their ratio. A
neighbour that takes a core away spoils single turns, but only ever adds time. So a round counts
only if it is quiet, with each of its turns near the fastest of that kernel:

    candidate    0.80    4.81    0.84    0.81    0.88     ms
    default      1.00    1.01    1.05    5.02    1.09
    ratio        0.80     -      0.80     -      0.81     the median is 0.80

A candidate gets rounds for as long as it might be the best. The least of many noisy ratios is still
likely to be a lucky one, so at the end the finalists are timed afresh, and those that fall behind
leave their time to the rest. Both are racing, in the sense of Maron and Moore ("Hoeffding races",
1993).
"""

from __future__ import annotations

import math
import random
import statistics
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import NamedTuple

from targets.timing import LoadedKernel

_TURN_SECONDS = 0.001
# A turn is quiet within this factor of the fast ones of its kernel. So many rounds settle a ratio.
_QUIET, _ENOUGH_ROUNDS = 1.15, 3
# The machine is busy while even the default's fast turns take this many times as long as they did.
_BUSY = 1.4
# Where code and data happen to lie decides smaller gains, and those do not last.
_LEAST_GAIN = 0.01

# A trial has at most so many quiet rounds, in so many seconds.
_TRIAL_ROUNDS, _TRIAL_SECONDS = 5, 0.04
# After n quiet rounds, it ends if it is behind the best by more than this over n².
_TRIAL_MARGIN = 0.16
# One that seems to be the best, or has been held up in every turn, may take this long to settle.
_CONFIRMING_SECONDS = 0.3
# One is not timed if its checked call took this many times the best, plus what a neighbour adds.
_FAR_BEHIND, _INTERRUPTION_SECONDS = 2.0, 0.1
_RECENT_TRIALS = 9

# A race is planned in so many rounds. A finalist this far behind the leader is out of reach.
_RACE_ROUNDS, OUT_OF_REACH = 24, 1.08
_LONGEST_OVERTIME = 1.5


class Comparison(NamedTuple):
    """One kernel's time over another's, the most that this may well be, and its quiet rounds."""

    ratio: float
    most: float
    rounds: int

    @property
    def is_settled(self) -> bool:
        return self.rounds >= _ENOUGH_ROUNDS

    @property
    def is_faster(self) -> bool:
        """By more than chance would make it."""
        return self.most <= 1 - _LEAST_GAIN


def compare(ours: Sequence[float], theirs: Sequence[float]) -> Comparison:
    """Two kernels' turns, in the rounds that both have run."""
    pairs = list(zip(ours, theirs, strict=False))
    our_fast, their_fast = _fast(ours[: len(pairs)]), _fast(theirs[: len(pairs)])
    quiet = [a / b for a, b in pairs if a <= _QUIET * our_fast and b <= _QUIET * their_fast]
    if len(quiet) >= _ENOUGH_ROUNDS:
        return Comparison(statistics.median(quiet), _bound_on_median(quiet), len(quiet))
    ratio, bound = our_fast / their_fast, _bound_on_median([a / b for a, b in pairs])
    return Comparison(ratio, min(max(bound, ratio), _QUIET * ratio), len(quiet))


def quiet_seconds(turns: Sequence[float]) -> float:
    """A kernel's usual time when nothing is in its way."""
    limit = _QUIET * _fast(turns)
    return statistics.median(x for x in turns if x <= limit)


def _fast(turns: Sequence[float]) -> float:
    """Not the very fastest of many, which may have met a moment that no other kernel did."""
    return sorted(turns)[len(turns) // 8]


def _bound_on_median(values: Sequence[float]) -> float:
    """By the sign test, at about 95% once there are five values."""
    count = len(values)
    return sorted(values)[min(count // 2 + math.ceil(0.8 * math.sqrt(count)), count - 1)]


class Baseline:
    """The default schedule's kernel. Its times also tell how busy the machine is."""

    def __init__(self, kernel: LoadedKernel) -> None:
        self._kernel = kernel
        turns, stop = [self._turn()], monotonic() + _TRIAL_SECONDS
        while monotonic() < stop:
            turns.append(self._turn())
        self.seconds = quiet_seconds(turns)
        self._history = [self.seconds]  # its fast turn in each trial

    @property
    def busy_seconds(self) -> float:
        """If it takes longer than this, the machine is busier than it has been."""
        return _BUSY * sorted(self._history)[len(self._history) // 4]

    @property
    def latest_seconds(self) -> float:
        return self._history[-1]

    def ratio(self, kernel: LoadedKernel, first_seconds: float, best: float) -> float:
        """A candidate's time over the default's. `best` is the least such ratio so far."""
        usual = statistics.median(self._history[-_RECENT_TRIALS:])
        if first_seconds > _FAR_BEHIND * best * usual + _INTERRUPTION_SECONDS:
            return first_seconds / usual
        ours, theirs, start = list[float](), list[float](), monotonic()
        while True:
            theirs.append(self._turn())
            ours.append(kernel.time(_TURN_SECONDS).best)
            ratio, _, quiet = compare(ours, theirs)
            is_behind = quiet > 1 and ratio > best * (1 + _TRIAL_MARGIN / quiet**2)
            was_held_up = min(ours) > _FAR_BEHIND * first_seconds
            is_in_doubt = (ratio < best or was_held_up) and quiet < _ENOUGH_ROUNDS
            allowed = _CONFIRMING_SECONDS if is_in_doubt else _TRIAL_SECONDS
            if is_behind or quiet >= _TRIAL_ROUNDS or monotonic() >= start + allowed:
                break
        self._history.append(_fast(theirs))
        # A false best would mislead all later trials. So a candidate takes the lead only by being
        # fast, and not because every turn of the default was spoiled.
        return max(ratio, min(best, _fast(ours) / (_QUIET * usual)))

    def _turn(self) -> float:
        return self._kernel.time(_TURN_SECONDS).best


class Race:
    """Kernels that have been timed in turns. The first is the one to beat, and never drops out.

    The machine is busy while the first kernel takes more than `busy_seconds`, and such rounds count
    only if there are no others. A race takes `seconds`, and up to as long again while it is busy or
    the outcome is not settled.
    """

    def __init__(
        self, kernels: Mapping[int, LoadedKernel], seconds: float, busy_seconds: float = math.inf
    ) -> None:
        self._first = self._leader = first = next(iter(kernels))
        every, calm = ({n: list[float]() for n in kernels} for _ in range(2))
        running, order = list(kernels), random.Random(0)
        turn = max(seconds / len(kernels) / _RACE_ROUNDS, _TURN_SECONDS)
        stop, overtime = monotonic() + seconds, min(seconds, _LONGEST_OVERTIME)
        while True:
            # In a fixed order, a periodic load could meet the same kernel in every round.
            timings = {n: kernels[n].time(turn) for n in order.sample(running, len(running))}
            for turns in (every, calm) if timings[first].best <= busy_seconds else (every,):
                for n, timing in timings.items():
                    turns[n].append(timing.median)
            self.was_busy = len(calm[first]) < _ENOUGH_ROUNDS
            self._turns = every if self.was_busy else calm
            self._leader = min(running, key=lambda n: self._against_leader(n).ratio)
            if not self.was_busy:
                running = list(filter(self._stays, running))
            is_clear = self._against_leader(first).is_settled and not self.was_busy
            is_over = monotonic() >= stop + (0 if is_clear else overtime)
            if is_over and len(every[first]) >= _ENOUGH_ROUNDS:
                return

    @property
    def seconds(self) -> dict[int, float]:
        """Of a call. One that dropped out is compared with the leader in the rounds that it ran."""
        unit = quiet_seconds(self._turns[self._leader])
        return {n: unit * self._against_leader(n).ratio for n in self._turns}

    def beats_the_first(self, n: int) -> bool:
        return compare(self._turns[n], self._turns[self._first]).is_faster

    def _against_leader(self, n: int) -> Comparison:
        return compare(self._turns[n], self._turns[self._leader])

    def _stays(self, n: int) -> bool:
        behind = self._against_leader(n)
        return n == self._first or not behind.is_settled or behind.ratio <= OUT_OF_REACH
