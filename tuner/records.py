"""What the database holds."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from targets.llvm.cpu import Cpu
from targets.llvm.jit import LLVM_VERSION
from te.version import __version__
from tuner.workload import Workload

STATUSES = ("ok", "error", "wrong", "crash", "timeout")


@dataclass(frozen=True)
class Task:
    """One workload on one device. Its id is the same in every database."""

    id: str
    key: str
    family: str
    name: str
    description: dict[str, Any]
    target: str
    device: str
    threads: int

    @staticmethod
    def of(workload: Workload, name: str, target: str, device: str, threads: int) -> Task:
        identity = json.dumps([workload.key, workload.size_values, device, threads])
        digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
        return Task(
            digest,
            workload.key,
            workload.family,
            name,
            workload.description,
            target,
            device,
            threads,
        )

    def ran_on(self, cpu: Cpu) -> bool:
        return (self.device, self.threads) == (cpu.device, cpu.threads)

    def workload(self) -> Workload:
        return Workload.from_description(self.description)


@dataclass(frozen=True)
class Trial:
    """One candidate's fate.

    `seconds` is the default schedule's time, scaled by how the two compared in a short run.
    `retimed` is its own time in the latest race of finalists, if it was in that.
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

    @property
    def time(self) -> float:
        """The best estimate of a successful trial's time."""
        return self.retimed or self.seconds or float("inf")


def ranked(trials: list[Trial]) -> list[Trial]:
    """The successful trials, best first. A finalist comes before any that was timed only once."""
    good = [trial for trial in trials if trial.status == "ok"]
    return sorted(good, key=lambda trial: (trial.retimed is None, trial.time))
