"""A variant's part in a tuning run: its candidates, and its claim on the budget.

Variants share one budget as the arms of a bandit do. Each batch goes to the variant with the lowest
optimistic bound, which is its best time less a bonus that fades with its trials, as in UCB (Auer et
al., 2002). One with 10 ms after 1 trial has the bound 5.4 ms, and so goes before one with 8 ms
after 35 trials, whose bound is 6.7 ms.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from targets.device import Device
from te.errors import TilewrightError
from te.lang.dtypes import Array
from tuner.records.database import Database
from tuner.records.schema import Record, Trial, ranked
from tuner.search.cost_model import CostModel
from tuner.search.evolution import Evolution, Proposal
from tuner.space import DerivedSpace
from tuner.space.base import Estimate, Space
from tuner.variants import Variant

_BORROWED_RECORDS, _BORROWED_TRIALS = 6, 200
# A search may make a variant up to 1 + this times as fast as its default.
_OPTIMISM = 1.2

# For each of some other workloads, the estimates of its trials and their measured seconds.
TransferData = Sequence[tuple[Estimate, Array]]


class CandidateSpace:
    """The schedules of a variant, or of a user's `template`. The default is the variant's."""

    def __init__(
        self,
        variant: Variant,
        template: Space | None,
        transfer: TransferData,
        random: np.random.Generator,
    ) -> None:
        self.variant = variant
        point, self.default = variant.default
        self.default_point = None if template else point
        model = CostModel(int(random.integers(2**31)))
        for estimate, seconds in transfer:
            model.borrow(estimate, seconds)
        self.evolution = Evolution(template or variant.space, model, random)
        self.evolution.known.add(self.default.trace)
        self.best = math.inf
        self.trials = 0
        self.is_exhausted = False
        self.proposed: deque[Proposal] = deque()  # and not yet tried

    @property
    def optimistic_bound(self) -> float:
        return self.best / (1 + _OPTIMISM / math.sqrt(1 + self.trials))

    def propose(self, count: int, progress: float) -> None:
        self.proposed += self.evolution.propose(count, progress)
        self.is_exhausted = not self.proposed

    def note(self, trial: Trial) -> None:
        """Learn from a trial of this run or of an earlier one."""
        self.evolution.known.add(trial.trace)
        self.trials += 1
        self.best = min(self.best, _first_time(trial))
        for point, seconds in _observations(self.evolution.space, [trial]):
            self.evolution.observe(point, seconds)


def transfer_data(database: Database, record: Record, device: Device) -> TransferData:
    """What this device has measured for other workloads, each in the variant that won."""
    others = [x for x in database.records() if x.ran_on(device) and x.id != record.id]
    others.sort(key=lambda other: other.family == record.family)
    data = []
    for other in others[-_BORROWED_RECORDS:]:
        if not (winners := ranked(trials := database.trials(other))):
            continue
        try:
            workload = database.variant(other, winners[0].variant).workload(other)
            space = DerivedSpace(workload.outputs, workload.boundary, device, workload.sizes)
        except TilewrightError:
            continue  # from a later release, perhaps; it only would have helped
        own = [x for x in trials if x.variant == winners[0].variant][-_BORROWED_TRIALS:]
        found = list(_observations(space, own))
        if any(seconds < math.inf for _, seconds in found):
            points, times = map(np.array, zip(*found, strict=True))
            data.append((space.estimate(points), times))
    return data


def _observations(space: Space, trials: Sequence[Trial]) -> Iterator[tuple[Array, float]]:
    """The point and the time of each trial that is in the space. A hand schedule is in none."""
    for trial in trials:
        if trial.choices is not None and (point := space.point(trial.choices)) is not None:
            yield point, _first_time(trial)


def _first_time(trial: Trial) -> float:
    return trial.seconds if trial.status == "ok" and trial.seconds else math.inf
