"""Several compiled kernels that are called as one."""

from __future__ import annotations

import statistics
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import schedules
from schedules.schedule import graph_of
from targets.errors import TargetError
from targets.kernel import Kernel
from targets.steps import Step
from te.arith import Index
from te.shapes import doubtful_extents, size_variables
from te.tensor import ExternOp, operations


class KernelSequence(Kernel):
    def __init__(self, interface: ExternOp, steps: Sequence[Step], arena: int, target: str) -> None:
        schedule, sizes = (
            schedules.create_schedule(interface),
            size_variables(operations([interface])),
        )
        super().__init__(schedule, interface.arguments, target, "engine", sizes, Index.of(arena))
        self._steps = steps
        for step in steps:
            ours = {var: size.index for var, size in step.sizes.items()}
            doubts = doubtful_extents(graph_of(step.code.schedule).declared) if ours else ()
            self._doubtful_extents += [(name, extent.substitute(ours)) for name, extent in doubts]

    def source(self, language: str | None = None) -> str:
        raise TargetError("a sequence of kernels has no source of its own")

    def step_seconds(self, arrays: Sequence[Any], repeats: int) -> list[float]:
        """The median time of each step, in the midst of the others."""
        rounds = self._timed(arrays, repeats + 1)[1:]
        return list(map(statistics.median, zip(*rounds, strict=True)))

    @abstractmethod
    def _timed(self, arrays: Sequence[Any], repeats: int) -> list[list[float]]: ...
