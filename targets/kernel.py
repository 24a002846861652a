"""Building a schedule, and calling the result."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from schedules import Schedule
from schedules.schedule import graph_of
from targets.errors import TargetError
from targets.llvm import jit
from targets.llvm.executable import Executable, aligned_empty, compile_schedule
from targets.llvm.runtime import NOT_AS_PLANNED, Argument
from targets.parameter import Parameter, stored_extents
from targets.target import parse_target
from targets.timing import Timing, time_calls
from te import dtypes
from te.dtypes import Array
from te.errors import ArgumentError
from te.indexing import from_index
from te.profiles import Profile
from te.protocol.report import Choice, Reformat
from te.shapes import (
    Sizes,
    as_array,
    check_array,
    check_sizes,
    concrete_shape,
    doubtful_extents,
    listed_sizes,
    solve_sizes,
)
from te.tensor import Tensor

# Below this size, aligning an output costs more than it saves.
_ALIGNED_FROM_BYTES = 16 << 10
_MAX_PLANS = 256

Shapes = tuple[tuple[int, ...], ...]


class _Plan(NamedTuple):
    """How to call the code for one set of sizes."""

    run: Callable[..., int]
    shapes: Shapes
    outputs: list[tuple[int, Callable[[], Array]]]  # each one's position, and its allocator
    check: Callable[[int], None]


class Kernel:
    """Compiled code. `kernel(*inputs)` allocates the outputs; `kernel(*args)` fills yours.

    Either way it returns the output, or a tuple if there are several. Arrays are NumPy's or any
    CPU tensor with DLPack, and are used in place if they are contiguous. Calls release the GIL, and
    may come from several threads.
    """

    def __init__(self, schedule: Schedule, args: Sequence[Tensor], target: str, name: str) -> None:
        self._cpu = parse_target(target)
        program, self._ir, self._binary = compile_schedule(schedule, args, self._cpu)
        graph = graph_of(schedule)

        def parameter(tensor: Tensor) -> Parameter:
            stage = graph.find(tensor.op)
            return Parameter(tensor, stage.layout_of(tensor) if stage else None)

        self.name = name
        self.target = target
        self.parameters = tuple(map(parameter, args))
        self.schedule = schedule.to_python()
        self.trace = schedule.to_json()
        self.origin = "scheduled by hand"
        self.choices: tuple[Choice, ...] = ()
        self.reformats: tuple[Reformat, ...] = ()
        self._profile: Profile | None = None
        self._versions: tuple[Kernel, ...] = ()
        self._inputs = [x for x in self.parameters if not x.is_output]
        self._sizes = program.sizes
        self._doubtful_extents = doubtful_extents(graph.declared)
        self._plans: dict[Shapes, _Plan] = {}
        self._static_plan = None
        if self._cpu.runs_here:
            self._executable = Executable(self._binary, graph, len(args))
            if not self._sizes:
                self._static_plan = self._plan([], ())

    @property
    def versions(self) -> tuple[Kernel, ...]:
        """The kernel of each profile. The other members describe the first."""
        return self._versions or (self,)

    @property
    def profile(self) -> dict[str, tuple[int, int, int]] | None:
        """The (min, opt, max) of each symbolic size, by name, if it was built for a profile."""
        return {var.name: x for var, x in self._profile.items()} if self._profile else None

    @property
    def workspace_bytes(self) -> Any:
        """The most heap that a call takes for intermediates; an expression if nothing bounds it."""
        if self._versions:
            return max(version.workspace_bytes for version in self._versions)
        size = self._binary.workspace
        if self._profile:
            return self._profile.range_of(size).max
        return from_index(size) if size.terms else size.constant

    def __call__(self, *arrays: Any) -> Any:
        plan = self._static_plan or self._plans.get(
            tuple([tuple(getattr(x, "shape", ())) for x in arrays])
        )
        if plan is not None:
            run, shapes, outputs, check = plan
            everything = list(arrays)
            if len(arrays) + len(outputs) == len(shapes):
                for position, allocate in outputs:
                    everything.insert(position, allocate())
            if (status := run(*everything)) != NOT_AS_PLANNED:
                if status:
                    check(status)
                if len(outputs) == 1:
                    return everything[outputs[0][0]]
                return tuple([everything[position] for position, _ in outputs])
        return self._convert_and_call(arrays)

    def benchmark(self, *arrays: Any, seconds: float = 0.5) -> Timing:
        """Time the kernel on these arguments, apart from converting them and allocating."""
        plan, ready = self._prepare(arrays)
        plan.check(plan.run(*ready))
        return time_calls(functools.partial(plan.run, *ready), seconds)

    def source(self, language: str = "llvm") -> str:
        """The optimised LLVM IR ("llvm") or the assembly ("asm")."""
        if language not in ("llvm", "asm"):
            raise TargetError(f"there is no {language!r} source; ask for 'llvm' or 'asm'")
        return (jit.assembly if language == "asm" else jit.optimized_ir)(
            self._ir, self._cpu.machine
        )

    def __repr__(self) -> str:
        lines = [f"Kernel {self.name!r} for {self.target} ({self.origin})"]
        lines += [*map(repr, self.parameters), *map(str, self.choices)]
        lines += [f"reformats {reformat}" for reformat in self.reformats]
        lines += [f"serves {x._profile}" for x in self.versions if x._profile]
        return "\n  ".join(lines)

    def __deepcopy__(self, memo: object) -> Kernel:
        """Like a function, a kernel is its own copy: its code must be unloaded only once."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a kernel is loaded machine code; save kernel.trace, for schedules.replay")

    def _convert_and_call(self, arrays: Sequence[Any]) -> Any:
        plan, ready = self._prepare(arrays)
        plan.check(plan.run(*ready))
        given = arrays if len(arrays) == len(ready) else ready
        results = tuple(given[position] for position, _ in plan.outputs)
        return results[0] if len(results) == 1 else results

    def _prepare(self, values: Sequence[Any]) -> tuple[_Plan, list[Array]]:
        """Every argument as an array that the code accepts, or an error that says why not."""
        self._cpu.check_runs_here()
        if len(values) not in (len(self._inputs), len(self.parameters)):
            raise ArgumentError(
                f"the kernel takes its inputs {[x.name for x in self._inputs]}, or all of "
                f"{[x.name for x in self.parameters]}, but got {len(values)} arguments"
            )
        given = self.parameters if len(values) == len(self.parameters) else self._inputs
        arrays = {x: _as_argument(value, x) for x, value in zip(given, values, strict=True)}
        shapes = tuple(array.shape for array in arrays.values())
        plan = self._static_plan or self._plans.get(shapes) or self._plan(given, shapes)
        for parameter, shape in zip(self.parameters, plan.shapes, strict=True):
            if parameter in arrays:
                check_array(arrays[parameter], parameter.name, parameter.dtype, shape)
                arrays[parameter] = _in_memory_order(arrays[parameter], parameter)
        for a, b in itertools.permutations(arrays, 2):
            if b.is_output and np.may_share_memory(arrays[a], arrays[b]):
                if a.is_output:
                    raise ArgumentError(f"outputs '{a.name}' and '{b.name}' overlap in memory")
                arrays[a] = arrays[a].copy()
        for position, allocate in plan.outputs:
            if self.parameters[position] not in arrays:
                arrays[self.parameters[position]] = allocate()
        if self._sizes:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            self._plans[shapes] = plan
        return plan, [arrays[parameter] for parameter in self.parameters]

    def _plan(self, given: Sequence[Parameter], shapes: Shapes) -> _Plan:
        sizes = solve_sizes(
            [(x.name, stored_extents(x), shape) for x, shape in zip(given, shapes, strict=True)]
        )
        check_sizes(sizes, self._profile or (), ())
        return self._version_for(sizes)._plan_at(sizes)

    def _version_for(self, sizes: Sizes) -> Kernel:
        """Of the profiles that cover the sizes, the one that was tuned nearest to them."""
        profiles = {version: version._profile for version in self.versions if version._profile}
        covering = [version for version, profile in profiles.items() if profile.covers(sizes)]
        if profiles and not covering:
            raise ArgumentError(
                f"the arrays have {listed_sizes(sizes)}, but the kernel was built for "
                + "; or ".join(map(str, profiles.values()))
            )
        return min(covering, key=lambda version: profiles[version].distance(sizes), default=self)

    def _plan_at(self, sizes: Sizes) -> _Plan:
        check_sizes(sizes, self._sizes, self._doubtful_extents)
        arguments = [
            Argument(x.dtype, concrete_shape(stored_extents(x), sizes), x.is_output)
            for x in self.parameters
        ]
        bound = [sizes[var] for var in self._sizes]
        run = self._executable.entry_point(arguments, bound, self._binary.workspace.at(sizes))
        outputs = [(n, _allocator(x)) for n, x in enumerate(arguments) if x.is_output]
        return _Plan(run, tuple(x.shape for x in arguments), outputs, self._executable.check)


def build(
    schedule: Schedule, args: Sequence[Tensor], target: str = "llvm", name: str = "kernel"
) -> Kernel:
    """Compile a schedule. `args` lists its placeholders and outputs, in the order of the call."""
    return Kernel(schedule, args, target, name)


def restrict(kernel: Kernel, profile: Profile) -> None:
    """Make a new kernel refuse sizes outside a profile."""
    kernel._profile = profile


def dispatching(versions: Sequence[Kernel]) -> Kernel:
    """One kernel that calls whichever of these fits. They have profiles, and equal parameters."""
    if len(versions) == 1:
        return versions[0]
    kernel = Kernel.__new__(Kernel)
    vars(kernel).update(vars(versions[0]), _versions=tuple(versions), _plans={})
    return kernel


def _allocator(output: Argument) -> Callable[[], Array]:
    if math.prod(output.shape) * dtypes.size_of(output.dtype) >= _ALIGNED_FROM_BYTES:
        return functools.partial(aligned_empty, output.shape, output.dtype)
    return functools.partial(np.empty, output.shape, dtypes.to_numpy(output.dtype))


def _as_argument(value: Any, parameter: Parameter) -> Array:
    if parameter.is_output and not hasattr(value, "__dlpack__"):
        raise ArgumentError(
            f"output '{parameter.name}' must be an array to fill, got {type(value).__name__}"
        )
    return as_array(value, parameter.name, parameter.dtype)


def _in_memory_order(array: Array, parameter: Parameter) -> Array:
    """An input is copied if need be; an output must be right as it is."""
    dtype, flags = dtypes.to_numpy(parameter.dtype), array.flags
    if parameter.is_output:
        problems = {
            "read-only": not flags.writeable,
            f"strided (strides {array.strides})": not flags.c_contiguous,
            "unaligned": not flags.aligned,
            "byte-swapped": not array.dtype.isnative,
        }
        for problem in filter(problems.get, problems):
            raise ArgumentError(
                f"output '{parameter.name}' is {problem}, expected a writeable, C-contiguous "
                "array; pass only the inputs to have it allocated"
            )
    # The view has the very dtype object that the entry point looks for.
    return np.require(array, dtype, ["C", "A"]).view(dtype)
