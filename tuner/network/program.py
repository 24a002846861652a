"""An engine for one shape profile, as data: its layers in order, and the buffers between them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from schedules import Schedule
from targets.compilation import Binary, Compilation
from targets.device import Device
from targets.steps import KernelCall, Place, Routine
from te.arith import ZERO, Index, Var, as_data, from_data
from te.errors import ModelError
from te.lang.dtypes import Array
from te.lang.profiles import Profile
from te.lang.tensor import ExternOp, PlaceholderOp
from te.operator.report import Reformat
from tuner.network.memory import assign_slots
from tuner.workload import Workload

# Memory matters when sizes are large, so buffers are compared at this size where it is allowed.
_LARGE_SIZE = 512


class Layer(NamedTuple):
    """One kernel of an engine. It is named after the tensor that it computes."""

    name: str
    operators: tuple[str, ...]
    shape: str
    input_formats: tuple[str, ...]
    output_formats: tuple[str, ...]
    tactic: str
    is_tuned: bool
    reformats: tuple[Reformat, ...]
    schedule: str


class PortableCode(NamedTuple):
    """A compilation as plain data, which suits any declaration of the same workload."""

    binary: Binary
    sizes: list[int]
    workspace: Any
    packed_constants: Set[int] = frozenset()

    @staticmethod
    def of(code: Compilation, workload: Workload) -> PortableCode:
        variables = workload.size_variables
        sizes = list(map(variables.index, code.sizes))
        workspace = as_data(code.workspace, variables)
        return PortableCode(code.binary, sizes, workspace, code.constants_for_prepare_alone())

    def compilation(self, schedule: Schedule, workload: Workload) -> Compilation:
        variables = workload.size_variables
        sizes, workspace = [variables[n] for n in self.sizes], from_data(self.workspace, variables)
        common = schedule, workload.args, sizes, workspace, self.binary
        return Compilation(*common, packed_constants=self.packed_constants)


class LayerKernel(NamedTuple):
    """One way to compute a layer. The fields are those of a `KernelCall`, but for `buffers`."""

    code: Compilation
    constants: Sequence[Array]
    buffers: Sequence[int]
    """A number for each of the code's arguments."""
    sizes: dict[Var, Var]
    profile: Profile
    precomputed: Sequence[Array] | None = None

    @property
    def bytes_by_array(self) -> dict[int, int]:
        """Of the weights that it holds, by their identity, since kernels share them."""
        return {id(x): x.nbytes for x in (*self.constants, *(self.precomputed or ()))}

    @property
    def workspace(self) -> Index:
        """In the engine's sizes."""
        return self.code.workspace.substitute({x: y.index for x, y in self.sizes.items()})

    def with_code(self, code: Compilation) -> LayerKernel:
        """With code that was compiled again from the same schedule."""
        if self.precomputed is not None:
            dropped = {n for n, x in enumerate(self.constants) if not x.size}
            dropped -= {n for n, x in enumerate(workload_of(code).constant_values) if not x.size}
            is_alike = tuple(x.nbytes for x in self.precomputed) == code.binary.precomputed
            if not (is_alike and dropped <= code.constants_for_prepare_alone()):
                raise ModelError("the engine's packed weights do not suit its code here")
        return self._replace(code=code)


class LayerCall(NamedTuple):
    """A run takes the kernel whose profile is nearest to its sizes, among those that cover them.

    The profiles have the same sizes, and together cover the program's. `layer` describes the first.
    """

    layer: Layer
    kernels: Sequence[LayerKernel]


class Part(NamedTuple):
    """Where in another buffer one lies, in bytes."""

    buffer: int
    start: Index


@dataclass(frozen=True)
class EngineProgram:
    """The first buffers are the engine's arguments."""

    calls: Sequence[LayerCall]
    buffer_bytes: Sequence[Index]
    profile: Profile
    parts: Mapping[int, Part] = field(default_factory=dict)

    @property
    def kernels(self) -> list[LayerKernel]:
        return [kernel for call in self.calls for kernel in call.kernels]

    def with_kernels(self, change: Callable[[LayerKernel], LayerKernel]) -> EngineProgram:
        calls = [call._replace(kernels=list(map(change, call.kernels))) for call in self.calls]
        return replace(self, calls=calls)

    def compiled_for(self, device: Device) -> EngineProgram:
        """With the same schedules."""
        distinct = dict.fromkeys(kernel.code for kernel in self.kernels)
        codes = {code: device.compile(code.schedule, code.args) for code in distinct}
        return self.with_kernels(lambda kernel: kernel.with_code(codes[kernel.code]))

    def routine(self, interface: ExternOp) -> Routine:
        """Its calls, with each intermediate and each layer's workspace in a slot of the arena."""
        count, homes = (
            len(interface.arguments),
            list(map(self._home, range(len(self.buffer_bytes)))),
        )
        large = {x: min(max(y.opt, _LARGE_SIZE), y.max) for x, y in self.profile.items()}
        bytes_of = functools.cache(lambda size: size.at(large))
        sizes: dict[Hashable, int] = dict(enumerate(map(bytes_of, self.buffer_bytes)))
        uses: list[list[Hashable]] = []
        for n, (_, kernels) in enumerate(self.calls):
            sizes["workspace", n] = max(bytes_of(kernel.workspace) for kernel in kernels)
            used = (homes[x].buffer for kernel in kernels for x in kernel.buffers)
            uses.append([*(x for x in used if x >= count), ("workspace", n)])
        slots = assign_slots(uses, sizes)

        def place(buffer: int) -> Place:
            home, start = homes[buffer]
            if home < count:
                return Place(home, start)
            return Place(count + slots[home], start, self.buffer_bytes[home])

        def call(n: int, x: LayerKernel) -> KernelCall:
            workspace = Place(count + slots["workspace", n], ZERO, x.workspace)
            places = list(map(place, x.buffers))
            return KernelCall(
                x.code, x.constants, places, workspace, x.sizes, x.profile, x.precomputed
            )

        steps = [[call(n, x) for x in kernels] for n, (_, kernels) in enumerate(self.calls)]
        return Routine.behind(interface, steps, self.profile)

    def _home(self, buffer: int) -> Part:
        """The outermost buffer that it is a part of, which may be itself."""
        start = ZERO
        while buffer in self.parts:
            buffer, start = self.parts[buffer].buffer, start + self.parts[buffer].start
        return Part(buffer, start)


def workload_of(code: Compilation) -> Workload:
    return Workload([x for x in code.args if not isinstance(x.op, PlaceholderOp)])
