"""A schedule without a search: the best on record, else one like another shape's, else the default.

`tuner.build` takes this path for a kernel, and `compile_model` for each layer. They differ only in
what they compile the schedule into.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Generic, NamedTuple, Protocol, TypeVar

from schedules import ScheduleError
from targets.timing import format_seconds
from te.text import serialize
from tuner.errors import TuningError
from tuner.records.database import Database
from tuner.records.schema import Entry, Record, Trial, extends, failed_checks, ranked
from tuner.search.budget import Budget, Progress
from tuner.search.loop import run
from tuner.search.transfer import Transfer
from tuner.task import Task
from tuner.variants import Variant

_IN_WORDS = {
    "direct_io": "direct I/O settings",
    "kernels": "cache IDs or operator versions",
    "profile": "profiles",
    "workspace_limit": "workspace limits",
}


class _Compiled(Protocol):
    @property
    def workspace_bytes(self) -> int: ...


Compiled = TypeVar("Compiled", bound=_Compiled)


class Miss(NamedTuple):
    """Why there is no record, and whether there is one that the user may have expected to fit."""

    reason: str
    is_near: bool = False


class Winner(NamedTuple):
    """The best of a record's trials, and the variant that it is a schedule of."""

    record: Record
    variant: Variant
    best: Trial
    trials: list[Trial]


class Selection(NamedTuple, Generic[Compiled]):
    variant: Variant
    entry: Entry
    compiled: Compiled


class Lookup(Generic[Compiled]):
    """What a database holds of one task. `compile_trace` compiles a variant's schedule."""

    def __init__(
        self, task: Task, database: Database, compile_trace: Callable[[Variant, str], Compiled]
    ) -> None:
        self.task = task
        self._compile_trace = compile_trace
        self._selections: dict[Entry, Selection[Compiled]] = {}
        self._improved: dict[Variant, list[str]] = {}  # which a refresh does not change
        self._is_improved = False
        self.refresh(database)

    def refresh(self, database: Database) -> None:
        """Read the database again, after a search. What has been compiled is kept."""
        task, workload = self.task, self.task.workload
        self._path, self._relatives = database.path, database.records(workload.family)
        own = [x for x in self._relatives if x.key == workload.key and x.ran_on(task.device)]
        records = [(record, database.trials(record)) for record in own]
        self._failed = failed_checks(trial for _, trials in records for trial in trials)
        obstacle = task.unrecordable or database.why_unread
        self._found = Miss(obstacle) if obstacle else _winner(task, reversed(records), database)
        relatives = [] if obstacle or self.winner else self._relatives
        self._transfer = Transfer.from_nearest(database, task, relatives)

    def best_or_default(self) -> Selection[Compiled]:
        """The best schedule on record, else the first default that fits the workspace limit."""
        if winner := self.winner:
            try:
                return self._selection(winner.variant, winner.best.trace)
            except ScheduleError as error:
                self._found = Miss(f"the schedule on record was refused: {error}", is_near=True)
        if self.task.options.require_record:
            raise TuningError(f"a record is required, but {self.miss.reason}")
        limit = self.task.options.max_workspace
        for variant, trace in self._timed_now or self._defaults():
            selection = self._selection(variant, trace)
            self._is_improved = trace in self._improved.get(variant, ())
            if limit == math.inf:
                return selection
            if isinstance(needed := selection.compiled.workspace_bytes, int) and needed <= limit:
                return selection
        hint = ". On a GPU, the tuner fuses across reductions only for attention"
        why = hint if variant.space.leaves_chains_unfused else ""
        why += "" if isinstance(needed, int) else ". Bound the sizes with profiles="
        raise TuningError(
            f"the default schedule needs {needed} bytes of workspace, and the limit is {limit}{why}"
        )

    @property
    def winner(self) -> Winner | None:
        return self._found if isinstance(self._found, Winner) else None

    @property
    def miss(self) -> Miss:
        """Why there is no winner."""
        self._found = self._found or _nearest_miss(self.task, self._relatives, str(self._path))
        assert isinstance(self._found, Miss)
        return self._found

    @property
    def origin(self) -> str:
        """Where `best_or_default` has found its schedule, in words."""
        if self.winner:
            return f"tuned, on record at {format_seconds(self.winner.best.time)}"
        source = "timed now" if self._timed_now else "the default schedule"
        source += ", improved by records of other shapes" if self._is_improved else ""
        return f"{source}, since {self.miss.reason}"

    def _defaults(self) -> Iterator[tuple[Variant, str]]:
        """Each variant's default comes after what the records of other shapes make of it."""
        for variant, trace in self.task.defaults(self._failed):
            if variant not in self._improved:
                self._improved[variant] = [x for _, x in self._transfer.improvements(variant)]
            for better in self._improved[variant]:
                if Entry(variant.id, better) not in self._failed:
                    yield variant, better
            yield variant, trace

    @cached_property
    def _timed_now(self) -> list[tuple[Variant, str]]:
        """External kernels cannot be estimated. If they cannot be recorded either, time them."""
        if not (self.task.unrecordable and self.task.device.runs_here):
            return []
        outcome = run(self.task, Progress(Budget(math.inf, math.inf)), searches=False)
        return [(outcome.variant, outcome.trace)]

    def _selection(self, variant: Variant, trace: str) -> Selection[Compiled]:
        if (entry := Entry(variant.id, trace)) not in self._selections:
            self._selections[entry] = Selection(variant, entry, self._compile_trace(variant, trace))
        return self._selections[entry]


def _winner(
    task: Task, records: Iterable[tuple[Record, list[Trial]]], database: Database
) -> Winner | Miss | None:
    """The best trial that the task may use, in the first record that has one."""
    for record, trials in records:
        for trial in ranked(trials):
            stored = database.variant(record, trial.variant)
            if task.withholds(stored):
                continue
            if (variant := task.recalled(stored)) is None:
                tactics = "; ".join(map(str, stored.choices)) or "tactic 0"
                reason = f"what won on record is no longer offered, or has changed: {tactics}"
                return Miss(reason, is_near=True)
            if extends(trial.trace, variant.prefix):
                return Winner(record, variant, trial, trials)
    return None


def _nearest_miss(task: Task, relatives: list[Record], path: str) -> Miss:
    """How the records of the same formula differ from the task, from the least difference on."""
    workload, device, has = task.workload, task.device, f"{path} has this computation only"
    relatives = [x for x in relatives if x.key != workload.key or not x.ran_on(device)]
    for record in relatives:
        if record.key == workload.key:
            theirs = f"{record.device} with {record.threads} threads"
            ours = f"{device.identity} with {device.threads}"
            return Miss(f"{has} for {theirs}, not {ours}", is_near=True)
    structure = serialize.structure_key(workload.description["computation"])
    for record in reversed(relatives):
        asked, request = record.description.get("request", {}), workload.request
        differences = [x for x in {**asked, **request} if asked.get(x) != request.get(x)]
        if differences and serialize.structure_key(record.description["computation"]) == structure:
            return Miss(
                f"{has} with other {' and '.join(_IN_WORDS.get(x, x) for x in differences)}"
            )
    others = [record.workload() for record in reversed(relatives[-20:])]
    for other in others:
        same_shapes = list(map(other.shape, other.args)) == list(map(workload.shape, workload.args))
        if same_shapes and other.signature != workload.signature:
            return Miss(f"{has} as {other.signature}, not {workload.signature}", is_near=True)
    if others:
        return Miss(f"{has} with other shapes, literals or layouts, such as {others[0].signature}")
    return Miss(f"{path} has no record of this computation")
