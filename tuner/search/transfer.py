"""What a device's records say of a workload that is not among them.

They help in two ways. Their trials teach the cost model where the estimate errs on this device. And
the winners of the same formula in the nearest shapes are imitated:

    on record, 250×300 @ 300×420    register tile 7×3, B packed in tiles, 1×48 tiles, 1 block
    for 96×1024 @ 1024×512          the same knobs, although they make tiles of another size;
                                    and those that give like features, found by hill climbing

A search measures the imitations first. `tuner.build` measures nothing, so it takes one only if the
model expects a clear gain. It does not search under the model, since among thousands of candidates
the best prediction is mostly the model's worst mistake.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from schedules import ScheduleError
from targets import cache
from targets.device import Device
from te.errors import TilewrightError
from te.lang.dtypes import Array
from tuner.errors import TuningError
from tuner.records.database import Database
from tuner.records.schema import Record, StoredVariant, Trial, digest, ranked
from tuner.search.cost_model import CostModel
from tuner.space import DerivedSpace
from tuner.space.base import Estimate, Knob, Space
from tuner.task import Task
from tuner.variants import Variant

# So many of the nearest shapes are imitated, each in so many of its best trials.
_NEAREST, _IMITATED = 4, 2
_FEWEST_TRIALS, _MOST_TRIALS = 4, 128  # of one variant of a record
_ALL_TRIALS = 4096
# A record takes about 15 ms to prepare. A search adds so many to those in the compile cache.
_NEW_RECORDS = 24
_OTHER_FORMULAS_WEIGHT = 0.3
# In log seconds, for a feature that is off by 1.
_UNLIKENESS_COST = 0.03
_STEPS = 4
# Of the default's predicted time: an imitation is worth measuring, or worth taking unmeasured.
_WORTH_A_TRIAL, _CLEAR_GAIN = 1.25, 0.95


class _Evidence(NamedTuple):
    """The trials of one variant of a record, best first, as today's space estimates them."""

    tactics: Hashable
    winners: list[dict[str, Any]]  # the choices of the first few
    estimate: Estimate
    seconds: Array


class _Precedent:
    """Another workload's record. Its spaces are derived when first needed, without the database."""

    def __init__(self, record: Record, device: Device) -> None:
        self.record, self._device = record, device
        self._key = "evidence", record.id, record.revision, device
        self._evidence: list[_Evidence] | None = cache.recalled("defaults", self._key)
        self._stored: list[tuple[StoredVariant, list[Trial]]] = []

    @property
    def is_prepared(self) -> bool:
        return self._evidence is not None

    def read(self, database: Database) -> _Precedent:
        if not self.is_prepared:
            trials = [trial for trial in database.trials(self.record) if trial.choices]
            for variant in database.variants(self.record).values():
                own = [trial for trial in trials if trial.variant == variant.id]
                self._stored += [(variant, own)] if len(own) >= _FEWEST_TRIALS else []
        return self

    @property
    def evidence(self) -> list[_Evidence]:
        if self._evidence is None:
            self._evidence = list(filter(None, itertools.starmap(self._derived, self._stored)))
            self._stored = []
            cache.keep("defaults", self._key, self._evidence)
        return self._evidence

    def _derived(self, variant: StoredVariant, trials: list[Trial]) -> _Evidence | None:
        try:
            workload = variant.workload(self.record)
            space = DerivedSpace(workload.outputs, workload.boundary, self._device, workload.sizes)
        except TilewrightError:
            return None  # from a later release, perhaps; it only would have helped
        ordered = ranked(trials) + [trial for trial in trials if trial.status != "ok"]
        found = list(observations(space, _thinned(ordered, _MOST_TRIALS)))
        winners = [space.choices(point) for point, time in found[:_IMITATED] if time < math.inf]
        if not winners:
            return None
        points, seconds = map(np.array, zip(*found, strict=True))
        return _Evidence(_tactics(variant), winners, space.estimate(points), seconds)


class Transfer(NamedTuple):
    """`kin` are of the same formula, dtypes and formats as the task, the nearest shapes first."""

    kin: Sequence[_Precedent] = ()
    others: Sequence[_Precedent] = ()

    @staticmethod
    def from_nearest(database: Database, task: Task, relatives: Sequence[Record]) -> Transfer:
        """From a few of these records of the task's family. The cache has no say in which."""
        nearest = itertools.islice(_kin(database, task, relatives), _NEAREST)
        return Transfer([_Precedent(record, task.device).read(database) for record in nearest])

    @staticmethod
    def from_all(database: Database, task: Task, own: Record) -> Transfer:
        """From all of the device's other records that are prepared, and from some more."""
        records = [x for x in database.records() if x.ran_on(task.device) and x.id != own.id]
        kin = {
            x.id: x for x in _kin(database, task, [x for x in records if x.family == own.family])
        }
        rest = [x for x in reversed(records) if x.id not in kin]
        found = [_Precedent(record, task.device) for record in (*kin.values(), *rest)]
        put_off = set([x for x in found if not x.is_prepared][_NEW_RECORDS:])
        read = [x.read(database) for x in found if x not in put_off]
        return Transfer(
            [x for x in read if x.record.id in kin], [x for x in read if x.record.id not in kin]
        )

    def suggestions(self, variant: Variant, model: CostModel) -> list[Array]:
        """Teach the model, and give the imitations that are worth a trial.

        The one that `tuner.build` would take comes first, so that tuning is measured against it.
        """
        self._teach(model)
        untuned = [point for point, _ in Transfer(self.kin[:_NEAREST]).improvements(variant)]
        return untuned + _better_than(_WORTH_A_TRIAL, variant, model, self._imitations(variant))

    def improvements(self, variant: Variant) -> list[tuple[Array, str]]:
        """The point and the trace of the best imitation, if it should clearly beat the default."""

        def choose() -> list[tuple[Array, str]]:
            self._teach(model := CostModel(seed=0))
            for point in _better_than(_CLEAR_GAIN, variant, model, self._imitations(variant)):
                with contextlib.suppress(ScheduleError):
                    schedule, args = variant.space.schedule(point), variant.workload.args
                    if variant.space.policy.is_usable(schedule, args, variant.device):
                        return [(point, schedule.to_json())]
            return []

        if not self.kin:
            return []
        grounds = digest(
            [_tactics(variant.stored), *((x.record.id, x.record.revision) for x in self.kin)]
        )
        try:
            return variant.remembered(f"improved by {grounds}", choose)
        except TuningError:  # XGBoost cannot be loaded, which a search will say
            return []

    def _teach(self, model: CostModel) -> None:
        weighted = [
            (evidence, weight)
            for precedents, weight in ((self.kin, 1), (self.others, _OTHER_FORMULAS_WEIGHT))
            for precedent in precedents
            for evidence in precedent.evidence
        ]
        for (_, _, estimate, seconds), weight in weighted:
            rows = _thinned(range(len(seconds)), max(_ALL_TRIALS // len(weighted), _FEWEST_TRIALS))
            model.borrow(Estimate(*(x[rows] for x in estimate)), seconds[rows], weight)

    def _imitations(self, variant: Variant) -> list[Array]:
        tactics = _tactics(variant.stored)
        alike = [x for record in self.kin for x in record.evidence if x.tactics == tactics]
        if not alike or (default := variant.default[0]) is None:
            return []
        return [
            point
            for _, winners, estimate, _ in alike[:_NEAREST]
            for winner in zip(winners, estimate.features, strict=False)
            for point in _imitations_of(variant.space, default, *winner)
            if (point != default).any()
        ]


def observations(space: Space, trials: Sequence[Trial]) -> Iterator[tuple[Array, float]]:
    """The point and the time of each trial that is in the space. A hand schedule is in none."""
    for trial in trials:
        if trial.choices is not None and (point := space.point(trial.choices)) is not None:
            yield point, trial.first_time


def _tactics(variant: StoredVariant) -> Hashable:
    """With the formats. A record need not list those of the plain variant."""
    return variant.id and (variant.formats, tuple(choice.tactic for choice in variant.choices))


def _kin(database: Database, task: Task, relatives: Sequence[Record]) -> Iterator[Record]:
    """The device's searches of the same dtypes, ranks and formats, the nearest extents first."""

    def parts(signature: str) -> tuple[str, Array]:
        extent = r"\b\d+\b"
        return re.sub(extent, "", signature), np.log1p(
            np.array(re.findall(extent, signature), float)
        )

    if not (records := [x for x in relatives if x.ran_on(task.device)]):
        return
    workload = task.workload
    form, extents = parts(workload.signature)
    pairs = [(x, parts(x.signature)) for x in database.with_headlines(records)]
    distances = {x: np.abs(theirs - extents).sum() for x, (same, theirs) in pairs if same == form}
    for record in sorted(distances, key=distances.__getitem__):
        is_own = (record.key, record.description["sizes"]) == (workload.key, workload.size_values)
        formats = record.description.get("request", {}).get("formats")
        is_alike = not is_own and formats == workload.request.get("formats")
        if is_alike and database.trial_count(record) >= _FEWEST_TRIALS:
            yield record


def _thinned(ordered: Sequence[Any], most: int) -> list[Any]:
    """The first few, and an even sample of the rest."""
    first = most // 2
    return [*ordered[:first], *ordered[first :: max(math.ceil((len(ordered) - first) / first), 1)]]


def _imitations_of(
    space: Space, default: Array, choices: Mapping[str, Any], features: Array
) -> Iterator[Array]:
    """Another space's winner: with the nearest knobs, and then with the nearest features."""
    if not any(knob.name in choices for knob in space.knobs):
        return
    pairs = zip(space.knobs, default, strict=True)
    point = np.array([_nearest_option(knob, choices.get(knob.name), n) for knob, n in pairs])
    yield point
    for _ in range(_STEPS):
        estimate = space.estimate(nearby := space.neighbours(point[None]))
        # By roots, many features that are a little off cost more than one that cannot be helped.
        unlikeness = np.sqrt(np.abs(estimate.features - features)).sum(axis=1)
        best = np.argmin(np.log(estimate.seconds) + _UNLIKENESS_COST * unlikeness)
        if best == 0:
            break
        point = nearby[best]
    yield point


def _nearest_option(knob: Knob, wanted: Any, otherwise: int) -> int:
    """Numbers, and lists of them, are compared by their ratios."""
    if wanted in knob.options:
        return knob.options.index(wanted)
    options, value = np.array(knob.options), np.array(wanted)
    if not options.dtype.kind == value.dtype.kind == "i" or options.shape[1:] != value.shape:
        return otherwise
    distances = np.abs(np.log((np.abs(options) + 1) / (np.abs(value) + 1)))
    return int(distances.reshape(len(options), -1).sum(axis=1).argmin())


def _better_than(
    share: float, variant: Variant, model: CostModel, points: Sequence[Array]
) -> list[Array]:
    """Those that are predicted to take less than this share of the default's time, best first."""
    if not points:
        return []
    default, *others = model.predict(
        variant.space.estimate(np.array([variant.default[0], *points]))
    )
    return [points[n] for n in np.argsort(others, kind="stable") if others[n] < share * default]
