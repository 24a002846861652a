"""Several compiled kernels that are called as one."""

from __future__ import annotations

import statistics
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from targets.errors import TargetError
from targets.export.interface import Location
from targets.kernel import Kernel
from te.lang.profiles import OPEN, Profile


class KernelSequence(Kernel):
    """A routine of any number of steps, as an engine runs it."""

    def export(self, path: Location, name: str | None = None) -> list[Path]:
        raise TargetError("a sequence of kernels is exported by its engine")

    def source(self, language: str | None = None) -> str:
        raise TargetError("a sequence of kernels has no source of its own")

    def step_seconds(self, arrays: Sequence[Any], repeats: int) -> list[float]:
        """The median time of each step, in the midst of the others."""
        rounds = self._timed(arrays, repeats + 1)[1:]
        return list(map(statistics.median, zip(*rounds, strict=True)))

    def _own_workspace_bytes(self) -> int:
        profile = self._profile or Profile()
        ends = profile.opt, {var: x.opt if x.max == OPEN else x.max for var, x in profile.items()}
        return max(self._router.route(sizes).arena(sizes).bytes for sizes in ends)

    @abstractmethod
    def _timed(self, arrays: Sequence[Any], repeats: int) -> list[list[float]]: ...
