"""What compiling a schedule gives, on any device."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any

from schedules import Schedule
from schedules.lower import ir
from schedules.lower.program import Program
from te.arith import Index, Var
from te.lang.indexing import int_or_expr
from te.lang.shapes import Sizes
from te.lang.tensor import Tensor


@dataclass(frozen=True)
class Binary:
    """Machine code and what loading it takes, as plain data that can go to another process."""

    code: bytes
    precomputed: tuple[int, ...]
    """The bytes of each tensor that depends on constants alone, and is computed on loading."""
    prepare: Any
    """How to compute those: on a CPU the bytes of workspace, or None; on a GPU the launches."""
    failures: tuple[str, ...]
    """The message of each check in the code. A call in which check n fails has the status n + 1."""
    launches: str | None = None
    """On a GPU, those that a call makes."""

    @staticmethod
    def of(
        program: Program,
        code: bytes,
        prepare: Any,
        failures: Sequence[str],
        launches: str | None = None,
    ) -> Binary:
        precomputed = tuple(int(buffer.size_bytes) for buffer in program.precomputed)
        return Binary(code, precomputed, prepare, tuple(failures), launches)


@dataclass(frozen=True, eq=False)
class Compilation:
    """A compiled schedule. Calls with different constants and buffers can share it."""

    schedule: Schedule
    args: Sequence[Tensor]
    sizes: Sequence[Var]
    """The symbolic sizes, in the order in which the code takes them."""
    workspace: Index
    """The bytes that a call needs for its intermediates."""
    binary: Binary
    source: str = ""
    """What the code generator wrote. An engine that is read from a file has none."""
    spill_bytes: int = 0
    """The registers that did not fit, where the device's compiler reports them."""
    assembled: Program | None = None
    """The loops before any pass, to compile for other arrays. The schedule may change later."""
    packed_constants: Set[int] = frozenset()
    """What is known of `constants_for_prepare_alone` without those loops."""

    @property
    def workspace_bytes(self) -> Any:
        return int_or_expr(self.workspace)

    def bind(self, sizes: Sizes) -> Any:
        """What a call at these sizes needs besides its arrays, as plain data."""
        return [sizes[var] for var in self.sizes], self.workspace.at(sizes)

    def constants_for_prepare_alone(self) -> set[int]:
        """The positions of those that no call reads, since they are packed or folded beforehand."""
        if self.assembled is None:
            return set(self.packed_constants)
        read = {load.buffer for load in ir.loads(self.assembled.body)}
        return {n for n, (buffer, _) in enumerate(self.assembled.constants) if buffer not in read}
