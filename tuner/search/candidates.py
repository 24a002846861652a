"""A variant's part in a tuning run: its candidates, and its claim on the budget.

Variants share one budget as the arms of a bandit do. Each batch goes to the variant with the lowest
optimistic bound, which is its best time less a bonus that fades with its trials, as in UCB (Auer et
al., 2002). One with 10 ms after 1 trial has the bound 5.4 ms, and so goes before one with 8 ms
after 35 trials, whose bound is 6.7 ms.
"""

from __future__ import annotations

import math
from collections import deque
from functools import partial

import numpy as np

from tuner.records.schema import Trial
from tuner.search.cost_model import CostModel
from tuner.search.evolution import Evolution, Proposal
from tuner.search.transfer import Transfer, observations
from tuner.space.base import Space
from tuner.variants import Variant

# A search may make a variant up to 1 + this times as fast as its default.
_OPTIMISM = 1.2


class CandidateSpace:
    """The schedules of a variant, or of a user's `template`. The default is the variant's."""

    def __init__(
        self,
        variant: Variant,
        template: Space | None,
        transfer: Transfer,
        random: np.random.Generator,
    ) -> None:
        self.variant = variant
        point, self.default = variant.default
        self.default_point = None if template else point
        model = CostModel(int(random.integers(2**31)))
        suggest = partial(transfer.suggestions, variant, model)
        self.evolution = Evolution(template or variant.space, model, random, suggest)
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
        self.best = min(self.best, trial.first_time)
        for point, seconds in observations(self.evolution.space, [trial]):
            self.evolution.observe(point, seconds)
