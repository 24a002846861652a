"""One tuning run: check the default, search until the budget ends, then race the finalists."""

from __future__ import annotations

import json
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from targets.llvm.cpu import Cpu
from te.dtypes import Array
from te.errors import TilewrightError
from te.intrinsic import FUNCTIONS
from tuner.database import Database
from tuner.errors import TuningError
from tuner.measure.bench import Bench, OutOfTime
from tuner.measure.process import Failure
from tuner.measure.worker import Candidate
from tuner.model import CostModel, load_xgboost
from tuner.records import Task, Trial, ranked
from tuner.search import Proposal, Search
from tuner.space import DerivedSpace
from tuner.space.base import Space
from tuner.workload import Workload

_BATCH_PER_WORKER = 4
_FINALISTS = 8
_RACE_SHARE, _LONGEST_RACE, _SHORTEST_RACE = 0.08, 4.0, 0.1
# How far past the budget the race may run before its results are done without.
_GRACE_SECONDS = 2.5
_FAILURES_IN_A_ROW = 12
_BORROWED_TASKS, _BORROWED_TRIALS = 6, 200


@dataclass(frozen=True)
class Budget:
    """Whichever ends first. Both may be infinite."""

    seconds: float
    trials: float


@dataclass
class Progress:
    """The state of a run, and at its end the result. Times are a kernel's, in seconds."""

    budget: Budget
    operations: int = 0
    started: float = field(default_factory=time.monotonic)
    trials: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    best: float | None = None
    default: float | None = None
    default_won: bool = False
    stopped_because: str | None = None  # set if the search was cut short

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @property
    def fraction(self) -> float:
        spent = (self.elapsed, self.budget.seconds), (self.trials, self.budget.trials)
        return max(used / allowed if used < allowed else 1.0 for used, allowed in spent)


@dataclass(frozen=True)
class Job:
    """Every candidate extends the trace `start`. `first` are traces to try before any other.

    Without a `template`, the space is the derived one. The default schedule always is.
    """

    workload: Workload
    task: Task
    cpu: Cpu
    start: str
    template: Space | None = None
    first: Sequence[str] = ()
    inputs: Sequence[Array] | None = None
    seed: int | None = None


def run(
    job: Job, database: Database, progress: Progress, report: Callable[[Progress], None]
) -> str:
    """The trace of the best schedule."""
    deadline = progress.started + progress.budget.seconds
    # Those of the user's intrinsics that a candidate may call.
    text = "".join([job.start, *job.first, *(trial.trace for trial in database.trials(job.task))])
    intrinsics = [name for name in FUNCTIONS if job.template or json.dumps(name) in text]
    with Bench(job.workload, job.task.target, job.inputs, deadline, intrinsics) as bench:
        return _Run(job, database, bench, progress, report).run()


def extends(trace: str, start: str) -> bool:
    """Whether a trace begins with the steps of another. Both are as `to_json` writes them."""
    return trace.startswith(start.removesuffix("]}"))


class _Run:
    def __init__(
        self,
        job: Job,
        database: Database,
        bench: Bench,
        progress: Progress,
        report: Callable[[Progress], None],
    ) -> None:
        self.job = job
        self.database = database
        self.bench = bench
        self.progress = progress
        self.report = report
        self.trials = {trial.trace: trial for trial in database.trials(job.task)}
        self.compiled: dict[str, Candidate] = {}  # of this run's best few
        derived = DerivedSpace(job.workload.outputs, job.start, job.cpu, job.workload.sizes)
        point, self.default = derived.default(job.workload.args)
        self.space: Space = job.template or derived
        self.default_point = None if job.template else point
        random = np.random.default_rng(job.seed)
        self.search = Search(self.space, CostModel(int(random.integers(2**31))), random)
        self.search.known |= {self.default, *job.first, *self.trials}
        self.unit = self.compile_seconds = math.inf
        self.failures_in_a_row: list[str] = []

    def run(self) -> str:
        progress, deadline = self.progress, self.bench.deadline
        if not progress.budget.trials:
            progress.stopped_because = "a budget of 0 trials is too short for one"
            return self._best()
        try:
            self._recall()
            self._calibrate()
        except OutOfTime:
            progress.stopped_because = f"{progress.budget.seconds:g} s is too short for one trial"
            return self._best()
        # The search stops between trials. Only what hangs is killed, since that costs a restart.
        # It leaves time for the race, and for the caller to compile the winner once more.
        race_seconds = self._race_seconds()
        try:
            self._search(until=deadline - race_seconds - self.compile_seconds)
        except OutOfTime:
            pass
        except Failure as failure:
            progress.stopped_because = f"a new worker could not start: {failure}"
        self.bench.deadline = deadline + _GRACE_SECONDS
        try:
            self._race(min(race_seconds, max(_SHORTEST_RACE, _RACE_SHARE * progress.elapsed)))
        except (OutOfTime, Failure) as error:
            progress.stopped_because = (
                f"the finalists could not be timed again: {str(error) or 'time ran out'}"
            )
        self.report(progress)
        return self._best()

    def _recall(self) -> None:
        """Teach the model what this device has measured before."""
        for point, seconds in zip(*_examples(self.space, list(self.trials.values())), strict=True):
            self.search.observe(point, seconds)
        job = self.job
        if job.template:
            return
        others = [x for x in self.database.tasks() if x.ran_on(job.cpu) and x.id != job.task.id]
        others.sort(key=lambda task: task.family == job.task.family)
        for task in others[-_BORROWED_TASKS:]:
            try:
                workload = task.workload()
                space = DerivedSpace(workload.outputs, workload.boundary, job.cpu, workload.sizes)
            except TilewrightError:
                continue  # from a later release, perhaps; it only would have helped
            points, times = _examples(space, self.database.trials(task)[-_BORROWED_TRIALS:])
            if np.isfinite(times).any():
                self.search.model.borrow(space.estimate(np.array(points)), np.array(times))

    def _calibrate(self) -> None:
        load_xgboost()
        try:
            start = time.monotonic()
            [default] = self.bench.compile([self.default])
            self.compile_seconds = time.monotonic() - start
            if isinstance(default, Failure):
                raise default
            seconds = self.bench.calibrate(default)
        except Failure as failure:
            hint = "; pass valid arrays as inputs=" if "out of bounds" in str(failure) else ""
            raise TuningError(
                f"the default schedule failed, and the rest depend on it: {failure}{hint}"
            ) from None
        self.compiled[self.default] = default
        if self.default not in self.trials:
            self._record(Trial(self.default, "ok", seconds), self.default_point)
        # Other times are in proportion to the default's first, in whichever run that was taken.
        self.unit = self.progress.default = self.trials[self.default].seconds or seconds
        self.progress.best = min([self.unit, *(x.seconds or math.inf for x in self._eligible())])

    def _search(self, until: float) -> None:
        progress, started, before = self.progress, time.monotonic(), self.progress.trials
        by_hand = [
            Proposal(None, trace, None) for trace in self.job.first if trace not in self.trials
        ]
        while progress.trials < progress.budget.trials and (now := time.monotonic()) < until:
            pace = (progress.trials - before + 1) / (now - started + self.compile_seconds / 4)
            limits = progress.budget.trials - progress.trials, (until - now) * pace + 1
            count = int(min(_BATCH_PER_WORKER * max(self.bench.size, 2), *limits))
            batch, by_hand = by_hand or self.search.propose(count, progress.fraction), []
            compiled = self.bench.compile([proposal.trace for proposal in batch])
            for (point, trace, predicted), candidate in zip(batch, compiled, strict=True):
                self._record(replace(self._measure(trace, candidate), predicted=predicted), point)
                if progress.stopped_because or time.monotonic() >= until:
                    return
            if not batch:
                return
            keep = self._finalists()
            self.compiled = {trace: x for trace, x in self.compiled.items() if trace in keep}

    def _measure(self, trace: str, candidate: Candidate | Failure) -> Trial:
        try:
            if isinstance(candidate, Failure):
                raise candidate
            ratio = self.bench.measure(candidate, (self.progress.best or self.unit) / self.unit)
        except Failure as failure:
            return Trial(trace, failure.status, error=str(failure))
        self.compiled[trace] = candidate
        return Trial(trace, "ok", ratio * self.unit)

    def _record(self, trial: Trial, point: Array | None) -> None:
        progress = self.progress
        if point is not None:
            trial = replace(trial, choices=self.space.choices(point))
            self.search.observe(point, trial.time)
        self.database.add(self.job.task, [trial])
        self.trials[trial.trace] = trial
        progress.trials += trial.trace != self.default or not self.job.template
        if trial.status == "ok":
            progress.best = min(progress.best or math.inf, trial.time)
            self.failures_in_a_row.clear()
        else:
            progress.failures[trial.status] += 1
            self.failures_in_a_row.append(trial.error or trial.status)
            if len(self.failures_in_a_row) == _FAILURES_IN_A_ROW:
                [(cause, _)] = Counter(self.failures_in_a_row).most_common(1)
                progress.stopped_because = (
                    f"{_FAILURES_IN_A_ROW} candidates in a row failed: {cause}"
                )
        self.report(progress)

    def _eligible(self) -> list[Trial]:
        return [x for x in ranked(list(self.trials.values())) if extends(x.trace, self.job.start)]

    def _finalists(self) -> list[str]:
        """The fastest trials, and always the default, a hand schedule and the last winner."""
        eligible = self._eligible()
        fastest = sorted(eligible, key=lambda trial: trial.seconds or math.inf)[:_FINALISTS]
        close = [x.trace for x in fastest if x.time <= 1.25 * fastest[0].time or x in fastest[:3]]
        always = [x.trace for x in eligible if x is eligible[0] or x.trace in self.job.first]
        return list(dict.fromkeys([self.default, *always, *close]))

    def _race_seconds(self) -> float:
        """A share of the budget, but enough for a few calls of a slow kernel."""
        budget = self.progress.budget.seconds
        calls = 4 * _FINALISTS * (self.progress.best or 0)
        return min(max(min(_RACE_SHARE * budget, _LONGEST_RACE), calls), budget / 3)

    def _race(self, seconds: float) -> None:
        finalists = self._finalists()
        missing = [trace for trace in finalists if trace not in self.compiled]
        for trace, candidate in zip(missing, self.bench.compile(missing), strict=True):
            if isinstance(candidate, Failure):
                finalists.remove(trace)
            else:
                self.compiled[trace] = candidate
        outcomes = self.bench.race([self.compiled[trace] for trace in finalists], seconds)
        results = dict(zip(finalists, outcomes, strict=True))
        beaten = [x.trace for x in self._eligible() if x.retimed and x.trace not in results]
        self.database.record_race(self.job.task, results, beaten)
        self.trials = {trial.trace: trial for trial in self.database.trials(self.job.task)}
        times = {trace: result for trace, result in results.items() if not isinstance(result, str)}
        self.progress.best = min(times.values(), default=None)
        self.progress.default = times.get(self.default)

    def _best(self) -> str:
        best = next((trial.trace for trial in self._eligible()), self.default)
        self.progress.default_won = best == self.default
        return best


def _examples(space: Space, trials: Sequence[Trial]) -> tuple[list[Array], list[float]]:
    """The points and first times of the trials that are in a space."""
    pairs = [(space.point(trial.choices), trial) for trial in trials if trial.choices is not None]
    found = [(point, trial) for point, trial in pairs if point is not None]
    times = [
        trial.seconds if trial.status == "ok" and trial.seconds else math.inf for _, trial in found
    ]
    return [point for point, _ in found], times
