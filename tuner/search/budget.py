"""The budget of a tuning run, and how much of it has gone."""

from __future__ import annotations

import math
import numbers
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from targets.timing import format_seconds
from tuner.errors import TuningError

DEFAULT_SECONDS = 30.0


@dataclass(frozen=True)
class Budget:
    """Whichever ends first. Both may be infinite."""

    seconds: float
    trials: float

    @staticmethod
    def of(seconds: float | None, trials: int | None) -> Budget:
        if seconds is not None and not (
            isinstance(seconds, numbers.Real) and 0 <= seconds < math.inf
        ):
            raise TuningError(f"seconds must be a finite number, 0 or more, not {seconds!r}")
        if trials is not None and not (isinstance(trials, numbers.Integral) and trials >= 0):
            raise TuningError(f"trials must be a whole number, 0 or more, not {trials!r}")
        if seconds is None:
            seconds = DEFAULT_SECONDS if trials is None else math.inf
        return Budget(seconds, math.inf if trials is None else trials)

    def share(self, parts: int, spent_seconds: float = 0, spent_trials: int = 0) -> Budget:
        """For the next of so many runs that are still to come."""
        trials = max(self.trials - spent_trials, 0) / parts
        seconds = max(self.seconds - spent_seconds, 0) / parts
        return Budget(seconds, trials if math.isinf(trials) else math.ceil(trials))


@dataclass
class Progress:
    """The state of a run, and at its end the result. Times are a kernel's, in seconds."""

    budget: Budget
    operations: int = 0
    name: str | None = None  # of the record, if not that of the last output
    started: float = field(default_factory=time.monotonic)
    startup_seconds: float | None = None  # until the default had been checked and timed
    trials: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    best: float | None = None
    default: float | None = None
    default_won: bool = False
    is_checked: bool = False  # whether the winner has passed a check, now or in an earlier run
    stopped_because: str | None = None  # set if the search was cut short
    share_of_peak: float | None = None  # set if it ended because nothing is left to gain

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @property
    def fraction(self) -> float:
        spent = (self.elapsed, self.budget.seconds), (self.trials, self.budget.trials)
        return max(used / allowed if used < allowed else 1.0 for used, allowed in spent)

    def __str__(self) -> str:
        best, done = self.best or math.inf, self.fraction
        left = f", {self.elapsed * (1 - done) / done:.0f} s left" if done else ""
        return (
            f"best {format_seconds(best)}, {self.operations / best / 1e9:.1f} GFLOP/s, "
            f"{self.trials} trials{left}"
        )


Report = Callable[[Progress], None]  # called after each trial
