"""Whether the learned cost model earns its place, and what the records of other shapes add.

Each strategy searches the same space, from the default schedule on. A schedule is compiled once and
its times are shared, so the strategies differ in nothing but their choices. A longer search of each
workload, with another seed, sets the mark, and is the record from which its other shapes learn.

The kernels have one thread, and a time is the least of many short turns, so load matters little.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import statistics
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from typing import NamedTuple

import numpy as np

from benchmarks import suite
from benchmarks.method import CORES, Array, aligned_empty
from schedules import ScheduleError
from targets.target import parse_target
from targets.timing import LoadedKernel
from te.lang.profiles import Profile
from tuner.options import Options
from tuner.records.database import Database
from tuner.records.schema import Record, Trial
from tuner.search.cost_model import CostModel
from tuner.search.evolution import Evolution
from tuner.search.transfer import Transfer
from tuner.space.base import Estimate
from tuner.task import Task
from tuner.workload import Workload

# No figure of the estimate, and no setting of the search, was chosen on any of these.
SHAPES = {
    "matmul": ["m=200,k=360,n=500", "m=310,k=280,n=350", "m=140,k=640,n=440"],
    "conv-1x1": ["h=20,w=20,c=288,o=200", "h=30,w=30,c=144,o=168", "h=15,w=15,c=400,o=336"],
    "conv-stem": ["h=120,w=160,o=40,k=5", "h=150,w=150,o=24,k=5", "h=100,w=128,o=56,k=5"],
    "depthwise": ["h=44,w=44,c=176", "h=66,w=66,c=88", "h=34,w=50,c=256"],
    "softmax": ["m=700,n=620", "m=1500,n=260", "m=420,n=1100"],
    "trilinear": ["c=10,d=10,h=20,w=28", "c=6,d=12,h=26,w=40", "c=16,d=7,h=24,w=22"],
}
STRATEGIES = RANKED, EXPLORING, LEARNED, TRANSFERRING = (
    "Analytic",  # the candidates in the order of their estimates, which needs no seed
    "Analytic, exploring",  # the tuner's search, with a model that learns nothing
    "XGBoost",
    "With other shapes",
)
SEEDS, BATCH, MOST_TRIALS, RECORDED_TRIALS = 3, 8, 41, 57
NEAR = 1.05
_TARGET = "llvm -threads=1"
# The budget that a search believes it has: about what ten seconds give.
_BUDGET = 96
_TURN_SECONDS, _MOST_TURNS, _QUIET_TURNS = 0.001, 10, 4
# The machine is quiet while the default is within this factor of its fastest turn.
_QUIET = 1.04
# Whatever is within this factor of the best is timed again before it is judged.
_CONTENDING = 1.3


class Outcome(NamedTuple):
    """Of one workload. `default` and `built` are times, as multiples of the best."""

    name: str
    trials: dict[str, list[float]]  # that each search took to come near the best, or infinity
    default: float
    built: float


class _Analytic(CostModel):
    def fit(self, estimate: Estimate, seconds: Array) -> None:
        """It learns nothing."""


class TimedSpace:
    """A workload's space, and the time of every schedule that has been tried in it."""

    def __init__(self, name: str) -> None:
        case, device = suite.find(name), parse_target(_TARGET)
        job = case.workload(**case.sizes)
        args, options = job.declared(), Options(target=_TARGET, algorithms="direct")
        self.task = Task(Workload.of(args), options.checked(args), device, Profile({}))
        self.record = Record.of(self.task.workload, name, _TARGET, device.identity, device.threads)
        self.variant = self.task.variants[0]
        self.default = self.variant.default[1].trace
        self.times: dict[str, float] = {}
        workload = self.variant.workload
        arrays = {key.upper(): array for key, array in job.inputs.items()}
        arrays |= {x.name: aligned_empty(workload.shape(x), x.dtype) for x in workload.outputs}
        pairs = zip(workload.parameters, workload.args, strict=True)
        self._arrays = {parameter: arrays[tensor.name] for parameter, tensor in pairs}
        self._kernels: dict[str, LoadedKernel] = {}
        self._least: dict[str, float] = {}  # the fastest turn of each
        self._quiet_turns = Counter[str]()

    @property
    def best(self) -> float:
        return min(self.times.values())

    def trials(self, model: CostModel, seed: int, transfer: Transfer) -> Iterator[Trial]:
        """Those of one search, each measured when it is asked for."""
        space, suggest = self.variant.space, partial(transfer.suggestions, self.variant, model)
        search = Evolution(space, model, np.random.default_rng(seed), suggest)
        search.known.add(self.default)
        batch, count = [(self.variant.default[0], self.default)], 0
        while batch:
            for point, trace in batch:
                assert point is not None
                search.observe(point, seconds := self.seconds(trace))
                choices = space.choices(point)
                yield Trial(trace, "ok", seconds, choices=choices, variant=self.variant.id)
            count += len(batch)
            batch = [(x.point, x.trace) for x in search.propose(BATCH, count / _BUDGET)]

    def ranked(self) -> Iterator[Trial]:
        space, known = self.variant.space, set()
        for point in space.promising:
            with contextlib.suppress(ScheduleError):
                if (trace := space.schedule(point).to_json()) not in known:
                    known.add(trace)
                    yield Trial(trace, "ok", self.seconds(trace))

    def seconds(self, trace: str) -> float:
        """If the machine is never quiet, the time follows from how it compares with the default."""
        if trace not in self.times:
            workload, device = self.variant.workload, self.task.device
            code = device.compile(schedule := workload.replay(trace), workload.args)
            self._kernels[trace] = device.load(schedule, code.binary, code.bind({}), self._arrays)
            self._kernels[trace].once()
            ratios = []
            for _ in range(_MOST_TURNS):
                before, ours, after = map(self._turn, (self.default, trace, self.default))
                ratios.append(ours / min(before, after))
                if self._is_quiet(max(before, after)) and len(ratios) > 1:
                    break
            scaled = statistics.median(ratios) * self._least[self.default]
            self.times[trace] = min(scaled, self._least[trace])
        return self.times[trace]

    def settle(self, also: Iterable[str] = ()) -> None:
        """Time the contenders again, in rounds, until each has had a few turns in quiet ones."""
        limit = _CONTENDING * self.best
        traces = {self.default, *also, *(x for x in self.times if self.times[x] < limit)}
        for _ in range(_MOST_TURNS):
            for trace in [x for x in traces if self._quiet_turns[x] < _QUIET_TURNS]:
                self._turn(trace)
                self._quiet_turns[trace] += self._is_quiet(self._turn(self.default))
        self.times |= {x: self._least[x] for x in traces if self._quiet_turns[x]}

    def _is_quiet(self, default_seconds: float) -> bool:
        return default_seconds < _QUIET * self._least[self.default]

    def _turn(self, trace: str) -> float:
        seconds = self._kernels[trace].time(_TURN_SECONDS).best
        self._least[trace] = min(seconds, self._least.get(trace, math.inf))
        return seconds


def _recorded(timed: TimedSpace) -> list[Trial]:
    """As in a tuning run, the finalists have been timed again."""
    search = timed.trials(CostModel(SEEDS), SEEDS, Transfer())
    trials = list(itertools.islice(search, RECORDED_TRIALS))
    timed.settle()
    finalists = sorted(trials, key=lambda x: timed.times[x.trace])[:8]
    return [replace(x, retimed=timed.times[x.trace]) if x in finalists else x for x in trials]


def _judged(timed: TimedSpace, database: Database) -> Outcome:
    """A search pauses when it is near the best, and goes on if the best then improves."""
    transfer = Transfer.from_all(database, timed.task, timed.record)
    searches = {
        (strategy, seed): timed.trials(
            (_Analytic if strategy == EXPLORING else CostModel)(seed),
            seed,
            transfer if strategy == TRANSFERRING else Transfer(),
        )
        for seed in range(SEEDS)
        for strategy in (EXPLORING, LEARNED, TRANSFERRING)
    } | {(RANKED, 0): timed.ranked()}
    traces: dict[tuple[str, int], list[str]] = {key: [] for key in searches}
    nearest = Transfer.from_nearest(database, timed.task, database.records())
    built = next((trace for _, trace in nearest.improvements(timed.variant)), timed.default)
    timed.seconds(built)

    def needed(key: tuple[str, int]) -> float:
        near = (n for n, x in enumerate(traces[key], 1) if timed.times[x] <= NEAR * timed.best)
        return next(near, math.inf)

    def unfinished() -> list[tuple[str, int]]:
        return [x for x in searches if needed(x) == math.inf and len(traces[x]) < MOST_TRIALS]

    while behind := unfinished():
        for key in behind:
            traces[key].append(next(searches[key]).trace)
        if not unfinished():
            timed.settle(also=[built])
    trials = {x: [needed(key) for key in searches if key[0] == x] for x in STRATEGIES}
    default, as_built = (timed.times[x] / timed.best for x in (timed.default, built))
    return Outcome(timed.record.name, trials, default, as_built)


def study(names: Sequence[str]) -> list[Outcome]:
    """Of the shapes of one formula."""
    spaces, outcomes = list(map(TimedSpace, names)), []
    with Database(None, in_memory=True) as database:
        for timed in spaces:
            database.add(timed.record, _recorded(timed), [timed.variant.stored])
        for timed in spaces:
            outcomes.append(_judged(timed, database))
            print(_row(outcomes[-1]), file=sys.stderr)
    return outcomes


def _row(outcome: Outcome) -> str:
    counts = (
        ", ".join("–" if n == math.inf else str(n) for n in outcome.trials[x]) for x in STRATEGIES
    )
    return (
        f"| {outcome.name} | {' | '.join(counts)} | {outcome.default:.2f} | {outcome.built:.2f} |"
    )


def table() -> str:
    families = [[f"{name}:{sizes}" for sizes in shapes] for name, shapes in SHAPES.items()]
    with ProcessPoolExecutor(min(CORES, len(families)), get_context("spawn")) as pool:
        outcomes = [outcome for each in pool.map(study, families) for outcome in each]
    counts = [[min(n, MOST_TRIALS + 1) for y in outcomes for n in y.trials[x]] for x in STRATEGIES]
    times = [x.default for x in outcomes], [x.built for x in outcomes]
    lines = [
        f"| Workload | {' | '.join(STRATEGIES)} | Default | Built with other shapes |",
        "|---|--:|--:|--:|--:|--:|--:|",
        *map(_row, outcomes),
    ]
    for label, mean in (("Mean", statistics.mean), ("Geometric mean", statistics.geometric_mean)):
        cells = [*(f"{mean(x):.1f}" for x in counts), *(f"{mean(x):.2f}" for x in times)]
        lines.append(f"| {label} | {' | '.join(cells)} |")
    return "\n".join(
        [
            *lines,
            "",
            f"The trials to come within {NEAR - 1:.0%} of the best, for each of {SEEDS} seeds. A "
            f"dash is more than {MOST_TRIALS}, and counts as {MOST_TRIALS + 1}.",
            "The last two columns are times, as multiples of the best.",
        ]
    )
