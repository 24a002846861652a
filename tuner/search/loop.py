"""One tuning run of one task: propose candidates, measure them, learn, and repeat.

The loop is AutoTVM's (Chen et al., NeurIPS 2018). A run has four phases:

1. Calibrate. The kernel of the declared formulas is checked against the evaluator, and becomes the
   reference for all others. The default schedule is timed, and becomes their unit of time.
2. Screen. Each further variant has its default schedule timed.
3. Search. Batch by batch, the most promising variant (`candidates`) proposes schedules
   (`evolution`), which a runner compiles, checks and times (`tuner.measure`).
4. Measure the finalists again, in turns. The least of many noisy times is mostly luck: of 200
   candidates that all take 1 ms, give or take 3%, one will seem to take 0.92 ms.

Timing needs the machine to itself, but all else overlaps. A few proposals are held over from each
batch, for the workers to compile while the next is proposed:

    tuner       propose                                   propose
    worker 1    compile  compile  compile  time them all  compile  compile ...
    worker 2             compile  compile                          compile ...

Each trial is stored as it ends, so an interrupted run loses nothing.
"""

from __future__ import annotations

import itertools
import json
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from te.lang.dtypes import Array
from te.lang.intrinsic import FUNCTIONS
from tuner.errors import FailedCheck, TuningError
from tuner.measure.cluster import Cluster, ClusterRunner, NoWorkers
from tuner.measure.payload import Packer
from tuner.measure.pool import LocalRunner, OutOfTime, Workers
from tuner.measure.process import Failure
from tuner.measure.turns import OUT_OF_REACH
from tuner.measure.worker import CompiledCandidate
from tuner.records.database import Database
from tuner.records.schema import (
    FAILED_CHECKS,
    Entry,
    Record,
    Trial,
    extends,
    failed_checks,
    one_line,
    ranked,
)
from tuner.search import peak
from tuner.search.budget import Progress, Report
from tuner.search.candidates import CandidateSpace
from tuner.search.cost_model import load_xgboost
from tuner.search.evolution import Proposal
from tuner.search.transfer import Transfer
from tuner.space.base import Space
from tuner.task import Task
from tuner.variants import Variant

# Candidates in a batch, for each worker. After the early trials, batches are twice as large.
_BATCH_PER_WORKER, _EARLY_TRIALS = 4, 48
# The best few are always finalists, and more if they are within this factor of the best.
_SURE_FINALISTS, _FINALISTS, _CLOSE = 3, 8, 1.25
_CALLS_PER_FINALIST = 4
# The share of the budget for measuring the finalists again, and its limits in seconds.
_FINAL_SHARE, _LONGEST_FINAL, _SHORTEST_FINAL = 0.06, 1.2, 0.1
# How far past the budget that may run before its results are done without; and the last batch.
_GRACE_SECONDS, _BATCH_GRACE_SECONDS = 2.5, 1.0
_FAILURES_IN_A_ROW = 12
# Timing each variant's default takes up to this share of the budget, or this many trials.
_SCREENING_SHARE, _SCREENING_TRIALS = 0.5, 8
# One reading of the peak may have met a slow moment, so ending a search takes several in a row.
_READINGS_AT_THE_LIMIT = 2

Source = tuple[CandidateSpace, Proposal]


class Outcome(NamedTuple):
    """The winner of a run. `record` is in the database unless `unrecorded` says why not."""

    variant: Variant
    trace: str
    record: Record
    trials: list[Trial]
    progress: Progress
    unrecorded: str | None

    @property
    def origin(self) -> str:
        """How the winner came about, in words."""
        progress = self.progress
        parts = ["the default schedule" if progress.default_won else "tuned"]
        if progress.stopped_because:
            parts.append(f"the search stopped early: {progress.stopped_because}")
        if not progress.is_checked:
            parts.append("it is unchecked")
        if share := progress.share_of_peak:
            parts.append(f"at {share:.0%} of the machine's peak, so the search ended")
        if self.unrecorded:
            parts.append(f"not recorded, since {self.unrecorded}")
        return "; ".join(parts)


def run(
    task: Task,
    progress: Progress,
    report: Report = lambda progress: None,
    workers: Cluster | Workers | None = None,
    template: Space | None = None,
    inputs: Sequence[Array] | None = None,
    searches: bool = True,
    other_bytes: int = 0,
) -> Outcome:
    """Tune a task within the budget of `progress`, on these workers or else on new ones.

    A `template` replaces the derived space, and `inputs` the random arrays. Without `searches`,
    only each variant's default is timed. A layer is timed as if the rest of its network had just
    used `other_bytes` of memory.
    """
    options, workload, device = task.options, task.workload, task.device
    cluster = workers if isinstance(workers, Cluster) else None
    progress.operations = workload.operation_count
    name = one_line(progress.name or workload.outputs[-1].name)
    target = device.spelled_out(cluster.target if cluster else options.target)
    record = Record.of(workload, name, target, device.identity, device.threads)
    emulated = "times under emulation are not a GPU's" if device.is_emulated else None
    unrecorded = emulated or task.unrecordable
    with Database(options.db, create=True, in_memory=bool(unrecorded)) as database:
        # Workers get only those of the user's intrinsics that a candidate may call.
        by_hand = [schedule.to_json() for schedule in (options.fixed, options.start) if schedule]
        text = "".join([*by_hand, *(trial.trace for trial in database.trials(record))])
        intrinsics = [name for name in FUNCTIONS if template or json.dumps(name) in text]
        asked = cluster.asked_target if cluster else target
        packer = Packer(workload, asked, intrinsics, task.profile or None, other_bytes)
        job = packer.pack(), inputs, progress.started + progress.budget.seconds
        with (
            ClusterRunner(workers, *job)
            if isinstance(workers, Cluster)
            else LocalRunner(*job, workers)
        ) as runner:
            tuning = _Run(
                task, record, database, runner, packer, progress, report, template, searches
            )
            variant, trace = tuning.run()
        return Outcome(variant, trace, record, database.trials(record), progress, unrecorded)


@dataclass
class _Run:
    task: Task
    record: Record
    database: Database
    runner: LocalRunner | ClusterRunner
    packer: Packer
    progress: Progress
    report: Report
    template: Space | None
    searches: bool

    def __post_init__(self) -> None:
        task, start = self.task, self.task.options.start
        self.first = [start.to_json()] if start else []  # traces to try before any other
        self.random = np.random.default_rng(task.options.seed)
        self.waiting = list(task.variants)  # whose defaults have not been tried
        self.spaces: dict[str, CandidateSpace] = {}  # by variant id
        self.trials = {trial.entry: trial for trial in self.database.trials(self.record)}
        self.compiled: dict[Entry, CompiledCandidate] = {}  # of this run's best few
        self.unit = math.inf
        self.readings_at_the_limit = 0
        self.failures_in_a_row: list[str] = []
        # The default is what the others are timed against. The last winner always takes part.
        self.default = self._enter(self.waiting.pop(0)).default
        stored = self.database.variants(self.record)
        self.withheld = {name for name, x in stored.items() if task.withholds(x)}
        winners = ranked([x for x in self.trials.values() if x.variant not in self.withheld])
        if winners and (variant := task.recalled(stored[winners[0].variant])):
            self._enter(variant)

    def run(self) -> tuple[Variant, str]:
        progress, deadline = self.progress, self.runner.deadline
        if not progress.budget.trials:
            progress.stopped_because = "a budget of 0 trials is too short for one"
            return self._best()
        try:
            self._calibrate()
        except OutOfTime:
            progress.stopped_because = f"{progress.budget.seconds:g} s is too short for one trial"
            return self._best()
        except NoWorkers as error:
            progress.stopped_because = str(error)
            return self._best()
        progress.startup_seconds = progress.elapsed
        # The search stops between trials. Only what hangs is killed, since that costs a restart.
        # It leaves time for the finalists, and for the caller to compile the winner once more.
        final_seconds = self._final_seconds()
        self.runner.deadline = deadline + _BATCH_GRACE_SECONDS
        try:
            self._search(until=deadline - final_seconds - self._compile_seconds)
        except OutOfTime:
            pass
        except Failure as failure:
            progress.stopped_because = f"a new worker could not start: {failure}"
        except NoWorkers as error:
            progress.stopped_because = str(error)
            self._do_without_finalists()
            return self._best()
        self.runner.deadline = deadline + _GRACE_SECONDS
        try:
            self._remeasure_finalists(
                min(final_seconds, max(_SHORTEST_FINAL, _FINAL_SHARE * progress.elapsed))
            )
        except (OutOfTime, Failure, NoWorkers) as error:
            progress.stopped_because = (
                f"the finalists could not be timed again: {str(error) or 'time ran out'}"
            )
            self._do_without_finalists()
        self.report(progress)
        return self._best()

    @property
    def _compile_seconds(self) -> float:
        return self.compiled[self.default].compile_seconds

    @cached_property
    def _transfer(self) -> Transfer:
        is_idle = self.template or not self.searches
        return Transfer() if is_idle else Transfer.from_all(self.database, self.task, self.record)

    def _enter(self, variant: Variant) -> CandidateSpace:
        """Let a variant take part, with what earlier runs have found for it.

        This is where its space is derived and its default is found, unless ranking has done so.
        """
        if variant.id not in self.spaces:
            space = CandidateSpace(variant, self.template, self._transfer, self.random)
            space.evolution.known.update(self.first)
            for trial in self.trials.values():
                if trial.variant == variant.id:
                    space.note(trial)
            self.spaces[variant.id] = space
            self.runner.add(variant.id, self.packer.pack(variant.workload, variant.is_as_declared))
        return self.spaces[variant.id]

    def _calibrate(self) -> None:
        """Check the declared formulas' kernel, then time the first default that is right."""
        reference = self._reference()
        try:
            with ThreadPoolExecutor(1) as meanwhile:  # while only one worker is busy
                preparing = meanwhile.submit(self._prepare_search)
                compiled = self.runner.compile(list(dict.fromkeys([reference, self.default])))
                self._check_reference(reference, compiled[0])
            preparing.result()
            seconds = self._set_baseline(compiled[-1])
        except Failure as failure:
            hint = "; pass valid arrays as inputs=" if "out of bounds" in str(failure) else ""
            kind = FailedCheck if failure.status in FAILED_CHECKS else TuningError
            raise kind(
                f"the default schedule failed, and the rest depend on it: {failure}{hint}"
            ) from None
        self._store_default(self.default, seconds)
        # Other times are in proportion to the default's first, in whichever run that was taken.
        self.unit = self.progress.default = self.trials[self.default].seconds or seconds
        self.progress.best = min([self.unit, *(x.seconds or math.inf for x in self._eligible())])

    def _prepare_search(self) -> None:
        """Load the cost model, and propose a first batch. A template is for the caller's thread."""
        if self.searches:
            load_xgboost()
        if self.searches and not self.template and (left := self.progress.budget.trials - 1):
            self.spaces[self.default.variant].propose(int(min(self._batch_size, left)), 0)

    def _check_reference(self, reference: Entry, compiled: CompiledCandidate | Failure) -> None:
        try:
            self.runner.calibrate(_unless_failed(compiled))
        except Failure as failure:
            if failure.status in FAILED_CHECKS and reference.variant in self.spaces:
                self._store_default(reference, failure)
            raise

    def _reference(self) -> Entry:
        """A kernel of the formulas as they were declared, which every tactic must agree with."""
        for variant in (self.task.variants[0], self.task.offered[0]):
            if variant.is_as_declared:
                return self._enter(variant).default
        return self.task.new_variant().default[1]

    def _set_baseline(self, compiled: CompiledCandidate | Failure) -> float:
        while True:
            try:
                seconds = self.runner.set_baseline(_unless_failed(self._within_limits(compiled)))
            except Failure as failure:
                if self.waiting or failure.status in FAILED_CHECKS:
                    self._store_default(self.default, failure)
                if not self.waiting:
                    raise
                self.default = self._enter(self.waiting.pop(0)).default
                [compiled] = self.runner.compile([self.default])
            else:
                self.compiled[self.default] = _unless_failed(compiled)
                return seconds

    def _store_default(self, entry: Entry, result: float | Failure) -> None:
        """A check's verdict overrules an earlier one. Otherwise a trial on record stays."""
        known = self.trials.get(entry)
        if isinstance(result, Failure):
            trial = Trial(entry.trace, result.status, error=str(result))
        else:
            trial = Trial(entry.trace, "ok", result)
        if known is None:
            self._store(trial, self._default_of(entry))
        elif trial.status in ("ok", *FAILED_CHECKS) and trial.status != known.status:
            self._overrule({entry: str(result) if isinstance(result, Failure) else result})

    def _overrule(self, results: Mapping[Entry, float | str], beaten: Sequence[Entry] = ()) -> None:
        self.database.record_remeasurement(self.record, results, beaten)
        self.trials = {trial.entry: trial for trial in self.database.trials(self.record)}

    def _default_of(self, entry: Entry) -> Source:
        space = self.spaces[entry.variant]
        return space, Proposal(space.default_point, entry.trace, None)

    def _search(self, until: float) -> None:
        progress, started, before = self.progress, time.monotonic(), self.progress.trials
        own = self.spaces[self.default.variant]
        untried = [x for x in self.first if Entry(self.default.variant, x) not in self.trials]
        by_hand = [(own, Proposal(None, trace, None)) for trace in untried]
        while progress.trials < progress.budget.trials and (now := time.monotonic()) < until:
            # Trials a second. The first guess is that each worker's takes one compilation.
            done, seconds = progress.trials - before, now - started
            pace = (done + self.runner.size) / (seconds + self._compile_seconds)
            limits = progress.budget.trials - progress.trials, (until - now) * pace + 1
            batch = by_hand or self._next_batch(int(min(self._batch_size, *limits)))
            by_hand, stored = [], len(self.trials)
            for source, trial in self._tried(batch, until):
                self._store(trial, source)
                # What has been compiled is worth a little of the finalists' time.
                if progress.stopped_because or time.monotonic() >= until + self._compile_seconds:
                    return
            if len(self.trials) == stored:
                return
            keep = self._finalists()
            self.compiled = {entry: x for entry, x in self.compiled.items() if entry in keep}
            if self._is_at_the_limit():
                return

    @property
    def _batch_size(self) -> int:
        """The more the model has seen, the less one batch changes it."""
        each = _BATCH_PER_WORKER * (2 if self.progress.trials >= _EARLY_TRIALS else 1)
        return each * max(self.runner.size, 2)

    def _is_at_the_limit(self) -> bool:
        """Whether no variant could be notably faster than the best kernel. Trials are never cut."""
        progress, device, best = self.progress, self.task.device, self._eligible()[0]
        if self.waiting or progress.budget.trials < math.inf or not device.has_peak:
            return False
        flops = min(peak.product_flops(x.variant.workload) for x in self.spaces.values())
        if best.entry in self.compiled and flops / best.time >= device.least_peak:
            share = self.runner.share_of_peak(self.compiled[best.entry], flops)
            is_at_it = share >= peak.AT_THE_LIMIT
            self.readings_at_the_limit = self.readings_at_the_limit + 1 if is_at_it else 0
            if self.readings_at_the_limit == _READINGS_AT_THE_LIMIT:
                progress.share_of_peak = share
        return progress.share_of_peak is not None

    def _next_batch(self, count: int) -> Iterator[Source]:
        """Variants' defaults while their share lasts, then schedules of the most promising one."""
        progress, budget = self.progress, self.progress.budget
        trials = max(_SCREENING_SHARE * budget.trials, _SCREENING_TRIALS) - progress.trials
        screening = self._defaults(int(min(count, trials)), _SCREENING_SHARE * budget.seconds)
        promising = [x for x in self.spaces.values() if not x.is_exhausted and x.best < math.inf]
        ranking = sorted(promising, key=lambda x: x.optimistic_bound) if self.searches else ()
        searching = (self._proposals(space, count) for space in ranking)
        for batch in (screening, *searching, self._defaults(count, math.inf)):
            if first := next(batch, None):
                yield first
                yield from batch
                return

    def _proposals(self, space: CandidateSpace, count: int) -> Iterator[Source]:
        """Those that were held over come first. All workers but one are to get one next time."""
        progress = self.progress
        spare = min(self.runner.size - 1, progress.budget.trials - progress.trials - count)
        for taken in range(count):
            if not space.proposed:
                space.propose(count - taken + int(spare), progress.fraction)
            if not space.proposed:
                return
            yield space, space.proposed.popleft()

    def _defaults(self, count: int, seconds: float) -> Iterator[Source]:
        """Of the next variants; and when each has had its turn, of the best tactics together.

        None is begun after so many `seconds` of the run.
        """
        entries = set(self.trials)

        def has_room() -> bool:
            return len(entries) - len(self.trials) < count and self.progress.elapsed < seconds

        while self.waiting and has_room():
            if (entry := self._enter(self.waiting.pop(0)).default) not in entries:
                entries.add(entry)
                yield self._default_of(entry)
        if len(entries) == len(self.trials) and has_room():
            timed = {
                x.variant: self.trials[x.default].seconds or math.inf
                for x in self.spaces.values()
                if x.default in self.trials
            }
            if (entry := self._enter(self.task.merged(timed)).default) not in entries:
                yield self._default_of(entry)

    def _within_limits(self, compiled: CompiledCandidate | Failure) -> CompiledCandidate | Failure:
        most, default = self.task.options.max_workspace, self.compiled.get(self.default)
        if isinstance(compiled, Failure):
            return compiled
        if (needed := compiled.most_workspace) > most:
            return Failure(
                "error", f"it needs {needed} bytes of workspace, and the limit is {most}"
            )
        if default and compiled.spill_bytes > default.spill_bytes:
            return Failure("error", f"it spills {compiled.spill_bytes} bytes of registers")
        return compiled

    def _tried(self, batch: Iterable[Source], until: float) -> Iterator[tuple[Source, Trial]]:
        sources, again = itertools.tee(batch)
        entries = (Entry(space.default.variant, proposal.trace) for space, proposal in again)
        compiled = list(map(self._within_limits, self.runner.compile(entries, until)))
        ratios = self.runner.measure_all(
            [x for x in compiled if isinstance(x, CompiledCandidate)],
            lambda: (self.progress.best or self.unit) / self.unit,
        )
        with closing(ratios):
            for candidate, source in zip(compiled, sources, strict=False):
                ratio = candidate if isinstance(candidate, Failure) else next(ratios)
                trace = source[1].trace
                if isinstance(ratio, Failure):
                    yield source, Trial(trace, ratio.status, error=str(ratio))
                else:
                    candidate = _unless_failed(candidate)
                    self.compiled[candidate.entry] = candidate
                    yield source, Trial(trace, "ok", ratio * self.unit)

    def _store(self, trial: Trial, source: Source) -> None:
        progress, (space, (point, _, predicted)) = self.progress, source
        choices = None if point is None else space.evolution.space.choices(point)
        trial = replace(trial, variant=space.default.variant, choices=choices, predicted=predicted)
        space.note(trial)
        self.database.add(self.record, [trial], [space.variant.stored])
        self.trials[trial.entry] = trial
        progress.trials += trial.entry != self.default or not self.template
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
        if progress.best:
            self.report(progress)

    def _eligible(self) -> list[Trial]:
        return [
            trial
            for trial in ranked(list(self.trials.values()))
            if (own := self.spaces.get(trial.variant)) and extends(trial.trace, own.variant.prefix)
        ]

    def _finalists(self) -> list[Entry]:
        """The fastest trials, and always the default, a hand schedule and the last winner."""
        eligible = self._eligible()
        fastest = sorted(eligible, key=lambda trial: trial.seconds or math.inf)[:_FINALISTS]
        close = [
            x.entry
            for n, x in enumerate(fastest)
            if n < _SURE_FINALISTS or (x.seconds or math.inf) <= _CLOSE * (fastest[0].seconds or 0)
        ]
        always = [x.entry for x in eligible if x is eligible[0] or x.trace in self.first]
        return list(dict.fromkeys([self.default, *always, *close]))

    def _final_seconds(self) -> float:
        """A share of the budget, but enough for a few calls of a slow kernel, up to a third."""
        budget = self.progress.budget.seconds
        calls = _CALLS_PER_FINALIST * _FINALISTS * (self.progress.best or 0)
        return min(max(min(_FINAL_SHARE * budget, _LONGEST_FINAL), calls), budget / 3)

    def _remeasure_finalists(self, seconds: float) -> None:
        finalists = self._finalists()
        missing = [entry for entry in finalists if entry not in self.compiled]
        for entry, candidate in zip(missing, self.runner.compile(missing), strict=True):
            if isinstance(candidate, Failure):
                finalists.remove(entry)
            else:
                self.compiled[entry] = candidate
        try:
            outcomes = self.runner.remeasure([self.compiled[entry] for entry in finalists], seconds)
        except Failure as failure:
            if failure.status == "crash":
                self._overrule(self._crashing(finalists))
            raise
        results = {x: y for x, y in zip(finalists, outcomes, strict=True) if y != math.inf}
        eligible = {trial.entry for trial in self._eligible()}
        # A winner whose tactic is no longer offered has lost too.
        beaten = [
            entry
            for entry, trial in self.trials.items()
            if trial.retimed
            and entry not in results
            and entry.variant not in self.withheld
            and (entry in eligible or entry.variant not in self.spaces)
        ]
        self._overrule(results, beaten)
        times = {entry: result for entry, result in results.items() if not isinstance(result, str)}
        self.progress.best = min(times.values(), default=None)
        self.progress.default = times.get(self.default)

    def _do_without_finalists(self) -> None:
        """A single trial beats the default only by more than luck would."""
        best, default = next(iter(self._eligible()), None), self.trials[self.default]
        is_unproven = best and not best.retimed and best.time * OUT_OF_REACH > self.unit
        if is_unproven and default.status == "ok":
            self._overrule({self.default: self.unit})
            self.progress.best = self.unit

    def _crashing(self, finalists: Sequence[Entry]) -> dict[Entry, str]:
        """A crash does not say whose it was, so each runs once more, alone."""
        faults = {}
        for entry in finalists:
            try:
                self.runner.remeasure([self.compiled[entry]], 0)
            except Failure as failure:
                faults[entry] = str(failure)
        return faults

    def _best(self) -> tuple[Variant, str]:
        checked = [trial.entry for trial in self._eligible()]
        # Emulation checks candidates, but its times say nothing of which is better.
        if self.task.device.is_emulated:
            checked.sort(key=lambda entry: entry != self.default)
        self.progress.is_checked = bool(checked)
        self.progress.default_won = not checked or checked[0] == self.default
        if not checked:
            return next(self.task.defaults(failed_checks(self.trials.values())))
        return self.spaces[checked[0].variant].variant, checked[0].trace


def _unless_failed(compiled: CompiledCandidate | Failure) -> CompiledCandidate:
    if isinstance(compiled, Failure):
        raise compiled
    return compiled
