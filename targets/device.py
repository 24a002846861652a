"""What a back end offers. The rest of Tilewright reaches a CPU or a GPU through this interface.

    device = parse_target("llvm -mcpu=haswell")
    device.pipeline.lower(schedule, args)       # loops, after all of its passes
    device.compile(schedule, args)              # machine code, which need not run here
    device.build(schedule, args, target, name)  # a kernel to call

Each back end implements it in two classes. Its `description` module has the facts about the
hardware, which its code generator and its kernels read. `Cpu` and `Gpu` stand above those, and add
the methods that use them.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from schedules import Schedule
from schedules.lower.pipeline import Pipeline
from targets.compilation import Binary, Compilation
from targets.errors import TargetError
from targets.export.interface import Interface
from targets.instruction import Instruction
from targets.kernel import Kernel
from targets.parameter import Parameter
from targets.sequence import KernelSequence
from targets.steps import Routine
from targets.timing import LoadedKernel
from te.lang.dtypes import Array
from te.lang.opcodes import Op
from te.lang.tensor import Tensor


class Rates(NamedTuple):
    """What a whole device does in a second, and the time that it takes to start on anything."""

    operations: float  # of float32
    bytes: float  # from its last cache
    launch_seconds: float


class Device(ABC):
    """A processor to compile for. It is a value, which compares equal and can be pickled."""

    kind: ClassVar[str]
    """The first word of its target string: "llvm" or "cuda"."""
    threads: int
    """How many ways work divides: a CPU's threads, or a GPU's multiprocessors."""
    is_emulated: bool = False
    """Whether its code runs in an emulator, where times mean nothing."""
    has_peak: ClassVar[bool] = False
    """Whether `peak_flops` can measure a limit to compare kernels with."""
    updates_in_place: ClassVar[bool] = False
    """Whether an input may be the array of an output, with no copy."""
    precomputes_on_host: ClassVar[bool] = False
    """Whether `precomputer` gives a function, so that an engine lets go of the original weights."""
    alignment: ClassVar[int] = 1
    """The bytes that its code takes an array's address to be a multiple of, beyond an element."""
    exports_sequences: ClassVar[bool] = False
    """Whether `export` takes a routine of several steps."""

    @property
    @abstractmethod
    def identity(self) -> str:
        """The hardware, in words. Times are comparable if this and `threads` are equal."""

    @property
    @abstractmethod
    def nearest_target(self) -> str:
        """A target string that means the same on any machine, and whose code runs on this."""

    @property
    @abstractmethod
    def pipeline(self) -> Pipeline:
        """The passes that lower a schedule for its code generator."""

    @property
    @abstractmethod
    def nominal_rates(self) -> Rates:
        """By its table of figures, with nothing measured."""

    @property
    def instructions(self) -> Sequence[Instruction]:
        """Those for sums of products that it has and may use, the better ones first."""
        return ()

    @property
    def lane_instructions(self) -> Mapping[Op, Instruction]:
        """The best of those for each operation on words, if it has one that works lane by lane."""
        return {}

    @abstractmethod
    def check_runs_here(self) -> None:
        """Raise a `TargetError` that says why, unless this machine can run its code."""

    @abstractmethod
    def compile(self, schedule: Schedule, args: Sequence[Tensor]) -> Compilation:
        """Lower a schedule and generate its code. This works on any machine."""

    @abstractmethod
    def build(self, schedule: Schedule, args: Sequence[Tensor], target: str, name: str) -> Kernel:
        """Compile a schedule into a kernel. `target` is the string that named this device."""

    def warm_up(self) -> None:  # noqa: B027
        """Do now what the first `link` would have to. It may run as `host.Background`."""

    def precomputer(self, code: Compilation) -> Callable[..., list[Array]] | None:
        """A function from constants to `KernelCall.precomputed`, where the host holds that.

        It may also be given an array of zero bytes for each result.
        """
        return None

    @abstractmethod
    def link(self, routine: Routine, target: str) -> KernelSequence:
        """Load compiled steps, to be called as one kernel."""

    @abstractmethod
    def load(
        self, schedule: Schedule, binary: Binary, bound: Any, arrays: Mapping[Parameter, Array]
    ) -> LoadedKernel:
        """Load a schedule's code, to be checked and timed on these arrays and no others.

        `binary` and `bound`, from `Compilation.bind`, may have been made in another process. If
        an input is the array of an output, the code is still that for distinct arrays.
        """

    @abstractmethod
    def export(self, interface: Interface) -> list[Path]:
        """Write the code behind a C function and its header, and return the two paths."""

    @property
    def runs_here(self) -> bool:
        try:
            self.check_runs_here()
        except TargetError:
            return False
        return True

    def peak_flops(self, seconds: float = 0.2) -> float:
        """The most float32 operations a second that it is measured to do; infinite if unknown."""
        return math.inf

    @property
    def least_peak(self) -> float:
        """A lower bound on `peak_flops`, for which nothing has to be measured."""
        return math.inf

    @property
    def code_key(self) -> list[Any] | None:
        """What must be equal for a saved `Binary` to be used again; None if it cannot be saved."""
        return None

    @property
    def lock_name(self) -> str:
        """The hardware that timing occupies, by a name that is the same in every process."""
        return "cpu"

    def pinned(self) -> Self:
        """The same device, with an `identity` that stays as it is on another machine."""
        return self

    def spelled_out(self, target: str) -> str:
        """Its target string, with what a machine that lacks the device needs to compile for it."""
        return target
