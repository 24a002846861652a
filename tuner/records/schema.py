"""What the database holds: a record for each task, with its variants and its trials."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, NamedTuple

from targets.device import Device
from targets.llvm.jit import LLVM_VERSION
from te.operator.report import Choice, Reformat
from te.version import __version__
from tuner.errors import DatabaseError
from tuner.workload import Workload

STATUSES = ("ok", "error", "wrong", "crash", "timeout")
FAILED_CHECKS = ("wrong", "crash")


@dataclass(frozen=True)
class Record:
    """What the database holds of a task. Its id is the same in every database.

    `key` is the workload's. Workloads of one `family` differ only in shapes, dtypes and literals.
    `description_text` is the workload in JSON, which is slow to declare again. So its headline, the
    `signature` and the count of `operations`, is kept beside it. The database gives it a new
    `revision` whenever its trials change.
    """

    id: str
    key: str
    family: str
    name: str
    description_text: str
    target: str
    device: str
    threads: int
    signature: str = ""
    operations: float = 0
    revision: str | None = None

    @staticmethod
    def of(workload: Workload, name: str, target: str, device: str, threads: int) -> Record:
        return Record(
            digest([workload.key, workload.size_values, device, threads]),
            workload.key,
            workload.family,
            name,
            json.dumps(workload.description, separators=(",", ":")),
            target,
            device,
            threads,
        ).with_headline(workload)

    @cached_property
    def description(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.description_text))
        except ValueError as error:
            raise DatabaseError(f"the record {self.id} is damaged: {error}") from None

    def with_headline(self, workload: Workload) -> Record:
        return replace(
            self, signature=workload.signature, operations=float(workload.operation_count)
        )

    def ran_on(self, device: Device) -> bool:
        return (self.device, self.threads) == (device.identity, device.threads)

    def workload(self) -> Workload:
        return Workload.from_description(self.description)


@dataclass(frozen=True)
class StoredVariant:
    """What a record holds of a variant: its own workload, the arguments' formats, and the tactics.

    The record's workload as it was declared has the id "", and no description of its own.
    """

    id: str = ""
    description: dict[str, Any] | None = None
    formats: tuple[str, ...] = ()
    choices: tuple[Choice, ...] = ()
    reformats: tuple[Reformat, ...] = ()

    @staticmethod
    def of(
        workload: Workload | None,
        formats: Sequence[str],
        choices: Sequence[Choice],
        reformats: Sequence[Reformat],
    ) -> StoredVariant:
        identity = [workload and workload.key, [(x.tactic, x.formats) for x in choices]]
        is_plain = workload is None and not any(choice.tactic for choice in choices)
        description = workload.description if workload else None
        name = "" if is_plain else digest(identity)
        return StoredVariant(name, description, tuple(formats), tuple(choices), tuple(reformats))

    @staticmethod
    def from_json(variant_id: str, data: Mapping[str, Any]) -> StoredVariant:
        return StoredVariant(
            variant_id,
            data["workload"],
            tuple(data["formats"]),
            tuple(Choice(**x | {"formats": tuple(x["formats"])}) for x in data["operators"]),
            tuple(Reformat(**x) for x in data["reformats"]),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "formats": self.formats,
            "operators": [choice._asdict() for choice in self.choices],
            "reformats": [reformat._asdict() for reformat in self.reformats],
            "workload": self.description,
        }

    def workload(self, record: Record) -> Workload:
        return Workload.from_description(self.description or record.description)


class Entry(NamedTuple):
    """A candidate: the id of its variant, and the trace of its schedule."""

    variant: str
    trace: str


@dataclass(frozen=True)
class Trial:
    """One candidate's fate.

    `seconds` is the default schedule's time, scaled by how the two compared in a short run.
    `retimed` is its own time when the finalists were last measured again, if it was one.
    `choices` are its knobs, if a search made it.
    """

    trace: str
    status: str
    seconds: float | None = None
    retimed: float | None = None
    predicted: float | None = None
    error: str | None = None
    choices: dict[str, Any] | None = None
    release: str = __version__
    llvm: str = LLVM_VERSION
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    variant: str = ""

    @property
    def entry(self) -> Entry:
        return Entry(self.variant, self.trace)

    @property
    def first_time(self) -> float:
        """Unlike a finalist's time, it compares with any other trial's. A failure's is inf."""
        return self.seconds if self.status == "ok" and self.seconds else float("inf")

    @property
    def time(self) -> float:
        """The best estimate of a successful trial's time."""
        return self.retimed or self.seconds or float("inf")


class Summary(NamedTuple):
    """A record, how many trials it has, and the best of them if any has succeeded."""

    record: Record
    trials: int
    best: Trial | None


def ranked(trials: list[Trial]) -> list[Trial]:
    """The successful trials, best first. A finalist comes before any that was timed only once."""
    good = [trial for trial in trials if trial.status == "ok"]
    return sorted(good, key=lambda trial: (trial.retimed is None, trial.time))


def failed_checks(trials: Iterable[Trial]) -> dict[Entry, str]:
    """The kernels that must never be returned, each with its fault."""
    return {x.entry: x.error or x.status for x in trials if x.status in FAILED_CHECKS}


def extends(trace: str, start: str) -> bool:
    """Whether a trace begins with the steps of another. Both are as `to_json` writes them."""
    return trace.startswith(start.removesuffix("]}"))


def one_line(text: object) -> str:
    """Text that cannot break out of a comment or a row of a table."""
    return "".join(c if c.isprintable() else "?" for c in str(text))


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def digest(identity: object) -> str:
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:12]
