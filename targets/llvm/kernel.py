"""Calling a kernel that was built for a CPU.

A call first hands its arrays to the native entry point as they are. Only if that finds them not as
planned does Python look at them, to convert them or to say what is wrong. So the usual call runs
few lines of Python, and every unusual one still gets a full check.

An input that is a slice, or is the array of an output, gets a plan of its own, with code from
`specializations`. The latest such plans are tried next, natively too.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from targets.errors import TargetError
from targets.export.interface import Location
from targets.kernel import Kernel, Shapes, host_argument, in_memory_order
from targets.llvm import jit
from targets.llvm.borrowing import PLAIN_TENSORS, borrowed, learn_of
from targets.llvm.description import CpuDescription
from targets.llvm.executable import aligned_empty
from targets.llvm.runtime import NOT_AS_PLANNED, Argument
from targets.llvm.specializations import (
    Arrangement,
    Specializations,
    irregular_strides,
)
from targets.steps import KernelCall, Routine
from targets.timing import Timing, time_calls
from te.errors import ArgumentError
from te.lang import dtypes
from te.lang.dtypes import Array
from te.lang.shapes import Sizes, check_array

# Below this size, aligning an output costs more than it saves.
_ALIGNED_FROM_BYTES = 16 << 10
# A smaller copy takes microseconds, against tens of milliseconds for a compilation. So it is made,
# until so many calls have made one that the kernel is evidently in a loop.
_SMALL_COPY_BYTES, _SMALL_COPIES = 64 << 10, 100
_MAX_ALTERNATIVES = 8


class LoadedCall(NamedTuple):
    call: KernelCall
    code: Specializations
    buffers: Sequence[Array]  # the constants, and what was precomputed


class Entry(NamedTuple):
    """A function of the arrays, and one that raises what its status means."""

    run: Callable[..., int]
    check: Callable[[int], None]


class _CallPlan(NamedTuple):
    """How to call the code for one set of sizes."""

    run: Callable[..., int]
    shapes: Shapes
    outputs: list[tuple[int, Callable[[], Array]]]  # each one's position, and its allocator
    check: Callable[[int], None]
    sizes: Sizes
    alternatives: list[_CallPlan]  # for arrays of these shapes that are not dense or not distinct
    arguments: list[Argument]


class CpuKernel(Kernel):
    """Arrays are NumPy's or any CPU tensor with DLPack, and are used in place if they can be."""

    def __init__(self, cpu: CpuDescription, routine: Routine, target: str, name: str) -> None:
        super().__init__(routine, target, name)
        self._cpu = cpu
        self._small_copies = 0
        if cpu.runs_here:
            self._loaded = _load(cpu, routine.calls)
            if not routine.sizes:
                self._static_plan = self._plan_for([], ())

    def __call__(self, *values: Any) -> Any:
        arrays: Sequence[Any] = values
        if PLAIN_TENSORS and values and type(values[0]) in PLAIN_TENSORS:
            arrays = borrowed(values) or values
        plan = self._static_plan or self._plans.get(
            tuple([tuple(getattr(x, "shape", ())) for x in arrays])
        )
        if plan is not None:
            run, shapes, outputs, check, _, alternatives, _ = plan
            everything = list(arrays)
            if len(arrays) + len(outputs) == len(shapes):
                for position, allocate in outputs:
                    everything.insert(position, allocate())
            if (status := run(*everything)) == NOT_AS_PLANNED:
                status, check = _run_any(alternatives, everything) or (status, check)
            if status != NOT_AS_PLANNED:
                if status:
                    check(status)
                results = values if len(values) == len(shapes) else everything
                if len(outputs) == 1:
                    return results[outputs[0][0]]
                return tuple([results[position] for position, _ in outputs])
        return self._convert_and_call(values)

    def benchmark(self, *arrays: Any, seconds: float = 0.5) -> Timing:
        plan, ready = self._prepare(arrays, copies_small=False)
        plan.check(plan.run(*ready))
        # An update in place is repeated for the timing, but counts once.
        updated = [(ready[n], ready[n].copy()) for _, n in self._arrangement(ready).targets]
        try:
            return time_calls(functools.partial(plan.run, *ready), seconds)
        finally:
            for output, result in updated:
                output[...] = result

    def source(self, language: str | None = None) -> str:
        if language not in (None, "llvm", "asm"):
            raise TargetError(f"there is no {language!r} source; ask for 'llvm' or 'asm'")
        translate = jit.assembly if language == "asm" else jit.optimized_ir
        return translate(self._routine.calls[0].code.source, self._cpu.machine)

    def export(self, path: Location, name: str | None = None) -> list[Path]:
        return self._cpu.export(self._interface(path, name))

    def _convert_and_call(self, values: Sequence[Any]) -> Any:
        if all(type(x) is np.ndarray for x in values):
            plan, ready = self._prepare(values)
            plan.check(plan.run(*ready))
            if len(values) < len(ready):
                values = ready
        else:  # NumPy's views of them may well be as planned
            self._cpu.check_runs_here()
            views = list(map(host_argument, values, self._given(values)))
            for value, view in zip(values, views, strict=True):
                learn_of(value, view)
            allocated = self(*views)
            if len(values) < len(self.parameters):
                return allocated
        results = tuple([x for x, y in zip(values, self.parameters, strict=True) if y.is_output])
        return results[0] if len(results) == 1 else results

    def _prepare(
        self, values: Sequence[Any], copies_small: bool = True
    ) -> tuple[_CallPlan, list[Array]]:
        """A plan and every argument as an array that it accepts, or an error that says why not."""
        self._cpu.check_runs_here()
        given = self._given(values)
        arrays = {x: host_argument(value, x) for x, value in zip(given, values, strict=True)}
        shapes = tuple(x.shape for x in arrays.values())
        plan: _CallPlan = self._plan_for(given, shapes)
        is_usual = True
        for parameter, shape in zip(self.parameters, plan.shapes, strict=True):
            if (array := arrays.get(parameter)) is not None:
                check_array(array, parameter.name, parameter.dtype, shape)
                if parameter.is_output or array.flags.c_contiguous or not irregular_strides(array):
                    arrays[parameter] = in_memory_order(array, parameter)
                else:
                    arrays[parameter] = array.view(dtypes.to_numpy(parameter.dtype))
                    is_usual = False
        for a, b in itertools.permutations(arrays, 2):
            if b.is_output and np.may_share_memory(arrays[a], arrays[b]):
                if a.is_output:
                    raise ArgumentError(f"outputs '{a.name}' and '{b.name}' overlap in memory")
                if _are_one(arrays[a], arrays[b]):
                    is_usual = False
                else:
                    arrays[a] = arrays[a].copy()
        for position, allocate in plan.outputs:
            if self.parameters[position] not in arrays:
                arrays[self.parameters[position]] = allocate()
        ready = [arrays[parameter] for parameter in self.parameters]
        if is_usual:
            return plan, ready
        return self._version_for(plan.sizes)._with_fewest_copies(plan, ready, copies_small)

    def _arrangement(self, arrays: Sequence[Array]) -> Arrangement:
        inputs = [(n, x) for n, x in enumerate(arrays) if not self.parameters[n].is_output]
        outputs = [(n, x) for n, x in enumerate(arrays) if self.parameters[n].is_output]
        views = [(n, irregular_strides(x) or {}) for n, x in inputs if not x.flags.c_contiguous]
        return Arrangement(
            tuple((n, *item) for n, strides in views for item in strides.items()),
            tuple((n, m) for n, x in inputs for m, y in outputs if np.may_share_memory(x, y)),
        )

    def _with_fewest_copies(
        self, dense: _CallPlan, arrays: list[Array], copies_small: bool
    ) -> tuple[_CallPlan, list[Array]]:
        """Inputs that are views, or are the arrays of outputs, are copied only if they must be."""
        wanted = self._arrangement(arrays)
        copied = unusual = {position for position, *_ in (*wanted.strides, *wanted.targets)}
        is_small = sum(arrays[n].nbytes for n in unusual) < _SMALL_COPY_BYTES
        if is_small and copies_small and self._small_copies < _SMALL_COPIES:
            self._small_copies += 1
        else:
            views = {n for n, _, _ in wanted.strides}
            copied = {n for n in views if not self._takes_view(n, arrays[n].shape, dense.sizes)}
            copied |= {n for n, m in wanted.targets if not self._overwrites(n, m)}
        arrays = [x.copy() if n in copied else x for n, x in enumerate(arrays)]
        if copied == unusual:
            return dense, arrays
        if plan := self._alternative(dense, arrays, wanted.without(copied)):
            return plan, arrays
        return dense, [x.copy() if n in unusual - copied else x for n, x in enumerate(arrays)]

    def _alternative(
        self, dense: _CallPlan, arrays: Sequence[Array], arrangement: Arrangement
    ) -> _CallPlan | None:
        """The plan for arrays that are arranged like these."""
        arguments, targets = list(dense.arguments), dict(arrangement.targets)
        for n, array in enumerate(arrays):
            strides = () if array.flags.c_contiguous else array.strides
            arguments[n] = arguments[n]._replace(strides=strides, target=targets.get(n))
        for plan in tuple(dense.alternatives):
            if plan.arguments == arguments:
                return plan
        if (entry := self._entry(arguments, dense.sizes, arrangement)) is None:
            return None
        plan = dense._replace(**entry._asdict(), alternatives=[], arguments=arguments)
        dense.alternatives[:] = [plan, *dense.alternatives][:_MAX_ALTERNATIVES]
        return plan

    def _takes_view(self, position: int, shape: tuple[int, ...], sizes: Sizes) -> bool:
        return all(
            code.takes_view(own, shape, call.own_sizes(sizes))
            for call, code, _ in self._loaded.values()
            for own, place in enumerate(call.places)
            if place.region == position and call.profile.covers(sizes)
        )

    def _overwrites(self, source: int, target: int) -> bool:
        [(_, code, _)] = self._loaded.values()
        return code.overwrites(source, target)

    def _plan_at(self, sizes: Sizes, shapes: Shapes) -> _CallPlan:
        pairs = zip(self.parameters, shapes, strict=True)
        arguments = [Argument(x.dtype, shape, x.is_output) for x, shape in pairs]
        outputs = [(n, _allocator(x)) for n, x in enumerate(arguments) if x.is_output]
        entry = self._entry(arguments, sizes, Arrangement())
        assert entry  # the dense code is always there
        return _CallPlan(entry.run, shapes, outputs, entry.check, sizes, [], arguments)

    def _entry(
        self, arguments: Sequence[Argument], sizes: Sizes, arrangement: Arrangement
    ) -> Entry | None:
        """None if there can be no code for that arrangement."""
        [(_, code, buffers)] = self._loaded.values()
        if (bound := code.bound(arrangement, sizes)) is None:
            return None
        executable, numbers, workspace = bound
        run = executable.entry_point(arguments, buffers, numbers, workspace)
        return Entry(run, executable.check)


def _load(cpu: CpuDescription, calls: Sequence[KernelCall]) -> dict[int, LoadedCall]:
    """By the identity of each call. Those that have the same code share it."""
    codes = {code: Specializations(cpu, code) for code in dict.fromkeys(x.code for x in calls)}
    loaded = {}
    for call in calls:
        if (precomputed := call.precomputed) is None:
            dense = codes[call.code].dense
            precomputed = dense.precompute(call.constants, argument_count=len(call.places))
        loaded[id(call)] = LoadedCall(call, codes[call.code], [*call.constants, *precomputed])
    return loaded


def _run_any(
    plans: Sequence[_CallPlan], arrays: Sequence[Any]
) -> tuple[int, Callable[[int], None]] | None:
    """Run the first plan that takes the arrays, if any does, and give its status and its check."""
    for plan in plans:
        if (status := plan.run(*arrays)) != NOT_AS_PLANNED:
            return status, plan.check
    return None


def _are_one(a: Array, b: Array) -> bool:
    """Whether each element of an input is that of an output."""
    if (a.dtype, a.shape) != (b.dtype, b.shape) or not a.flags.c_contiguous:
        return False
    return a.ctypes.data == b.ctypes.data


def _allocator(output: Argument) -> Callable[[], Array]:
    if math.prod(output.shape) * dtypes.size_of(output.dtype) >= _ALIGNED_FROM_BYTES:
        return functools.partial(aligned_empty, output.shape, output.dtype)
    return functools.partial(np.empty, output.shape, dtypes.to_numpy(output.dtype))
