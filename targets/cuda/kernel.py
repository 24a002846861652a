"""Calling a kernel that was built for CUDA."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, cast

import numpy as np

from schedules.lower.gpu.vectors import WIDEST_ACCESS
from targets.cuda import launches, nvrtc
from targets.cuda.arrays import DeviceArray, empty_like, on_device
from targets.cuda.description import GpuDescription
from targets.cuda.driver import DriverQueue
from targets.cuda.executable import GpuExecutable, Run, check_all
from targets.cuda.launches import LaunchInfo
from targets.cuda.queue import Memory, Queue
from targets.errors import TargetError
from targets.export.interface import Location
from targets.kernel import Kernel, Shapes, host_argument, in_memory_order
from targets.parameter import Parameter
from targets.steps import Routine
from targets.timing import Timing
from te.errors import ArgumentError
from te.lang.dtypes import Array
from te.lang.shapes import Sizes, check_array

Argument = Array | DeviceArray
Launcher = Callable[[Sequence[Memory]], None]


class GpuKernel(Kernel):
    """NumPy arrays are copied to the GPU and back. Arrays on the GPU are used where they are."""

    def __init__(self, gpu: GpuDescription, routine: Routine, target: str, name: str) -> None:
        super().__init__(routine, target, name)
        self._gpu = gpu
        # Calls share the intermediates, so they take turns. Only the latest sizes keep theirs.
        self._lock = threading.Lock()
        self._latest: tuple[Sizes, Launcher] | None = None

    def __call__(self, *arrays: Any) -> Any:
        with self._bound(arrays) as (_, launch, memories, results):
            launch(memories)
        return results[0] if len(results) == 1 else tuple(results)

    def benchmark(self, *arrays: Any, seconds: float = 0.5) -> Timing:
        """By CUDA events, without the copies between the host and the GPU."""
        with self._bound(arrays) as (queue, launch, memories, _):
            queue.seconds(run := functools.partial(launch, memories))
            return queue.time(run, seconds)

    @property
    def launches(self) -> tuple[LaunchInfo, ...]:
        return self._launches

    def count_accesses(self, *arrays: Any, sample: bool = True) -> tuple[LaunchInfo, ...]:
        given = dict(zip(self._given(arrays), arrays, strict=True)) if arrays else {}
        inputs = {x: host_argument(value, x) for x, value in given.items() if not x.is_output}
        shapes = tuple(x.shape for x in inputs.values())
        if not arrays and self._routine.sizes:
            raise ArgumentError("the kernel has symbolic sizes, so counting takes its inputs")
        version, sizes, shapes = self._plan_for(list(inputs), shapes) if arrays else (self, {}, ())
        for x, shape in zip(self.parameters, shapes, strict=False):
            if x in inputs:
                check_array(inputs[x], x.name, x.dtype, shape)
                inputs[x] = in_memory_order(inputs[x], x)
        arguments = [inputs.get(x) for x in self.parameters]
        return launches.counted(version._routine, self._gpu, sizes, arguments, sample)

    @functools.cached_property
    def _launches(self) -> tuple[LaunchInfo, ...]:
        return launches.described(self._routine, self._gpu)

    def source(self, language: str | None = None) -> str:
        if language not in (None, "cuda", "ptx"):
            raise TargetError(f"there is no {language!r} source; ask for 'cuda' or 'ptx'")
        text = self._routine.calls[0].code.source
        return nvrtc.compile_source(text, self._gpu.arch).ptx if language == "ptx" else text

    def export(self, path: Location, name: str | None = None) -> list[Path]:
        return self._gpu.export(self._interface(path, name))

    @functools.cached_property
    def _executables(self) -> list[GpuExecutable]:
        """One for each call. They share a stream, so their work happens in one order."""
        loaded: list[GpuExecutable] = []
        for code, constants, places, *_ in self._routine.calls:
            beside = loaded[0] if loaded else None
            loaded.append(GpuExecutable(code.binary, constants, self._gpu, len(places), beside))
        return loaded

    def _launcher(self, sizes: Sizes) -> Launcher:
        return Run(self._executables[0], self._routine.calls[0].code.bind(sizes))

    def _plan_at(self, sizes: Sizes, shapes: Shapes) -> tuple[GpuKernel, Sizes, Shapes]:
        return self, sizes, shapes

    def _launcher_at(self, sizes: Sizes) -> Launcher:
        if self._latest is None or self._latest[0] != sizes:
            if self._latest:
                self._executables[0].wait()
            self._latest = None  # its memory goes first
            self._latest = sizes, self._launcher(sizes)
        return self._latest[1]

    @contextmanager
    def _bound(
        self, values: Sequence[Any]
    ) -> Iterator[tuple[Queue, Launcher, list[Memory], list[Any]]]:
        """Everything is on the device inside, and the outputs are in their places afterwards."""
        self._gpu.check_runs_here()
        given = dict(zip(self._given(values), values, strict=True))
        arguments = {x: self._argument(value, x) for x, value in given.items()}
        shapes = tuple(x.shape for x in arguments.values())
        version, sizes, shapes = self._plan_for(list(given), shapes)
        with version._lock, (queue := (loaded := version._executables)[0].queue).active():
            launch = version._launcher_at(sizes)
            model = next((x for x in arguments.values() if isinstance(x, DeviceArray)), None)
            for parameter, shape in zip(self.parameters, shapes, strict=True):
                if parameter not in given:
                    given[parameter] = empty_like(model, shape, parameter.dtype, queue)
                    arguments[parameter] = self._argument(given[parameter], parameter)
                arguments[parameter] = _checked(arguments[parameter], parameter, shape)
            with _on_device(loaded[0], {x: arguments[x] for x in self.parameters}) as memories:
                yield queue, launch, memories, [given[x] for x in self.parameters if x.is_output]
                check_all(loaded)

    def _argument(self, value: Any, parameter: Parameter) -> Argument:
        found = on_device(value, parameter.name, parameter.dtype)
        if found and self._gpu.is_emulated:
            raise ArgumentError(
                f"'{parameter.name}' is on a GPU, and the emulator takes arrays on the host"
            )
        return found or host_argument(value, parameter)


def _checked(argument: Argument, parameter: Parameter, shape: tuple[int, ...]) -> Argument:
    if not isinstance(argument, DeviceArray):
        check_array(argument, parameter.name, parameter.dtype, shape)
        return in_memory_order(argument, parameter)
    if parameter.is_output and argument.is_read_only:
        raise ArgumentError(f"output '{parameter.name}' is read-only, expected a writeable array")
    return argument


@contextmanager
def _on_device(
    executable: GpuExecutable, arguments: dict[Parameter, Argument]
) -> Iterator[list[Memory]]:
    """An array on the GPU is copied only if it is unaligned, or is an input under an output."""
    queue, outputs = executable.queue, [x for x in arguments if x.is_output]
    for a, b in itertools.combinations(outputs, 2):
        if _overlap(arguments[a], arguments[b]):
            raise ArgumentError(f"outputs '{a.name}' and '{b.name}' overlap in memory")
    streams = list({x.stream for x in arguments.values() if isinstance(x, DeviceArray)})
    driver = cast(DriverQueue, queue)  # wherever there is a DeviceArray, which the emulator refuses
    memories: dict[Parameter, Memory] = {}
    with driver.in_turn_with(streams) if streams else nullcontext():
        for x, array in arguments.items():
            if not isinstance(array, DeviceArray):
                memories[x] = queue.allocate(array.nbytes) if x.is_output else queue.uploaded(array)
                continue
            if array.nbytes and not driver.holds(array.address):
                raise ArgumentError(f"'{x.name}' is on another GPU; choose one with -device=N")
            is_overwritten = not x.is_output and any(_overlap(array, arguments[y]) for y in outputs)
            is_usable = array.address % WIDEST_ACCESS == 0 and not is_overwritten
            memories[x] = array.address if is_usable else queue.allocate(array.nbytes)
            if not is_usable and not x.is_output:
                driver.copy(memories[x], array.address, array.nbytes)
        yield list(memories.values())
        for parameter in outputs:
            if not isinstance(array := arguments[parameter], DeviceArray):
                queue.download(array, memories[parameter])
            elif not isinstance(memories[parameter], int):
                driver.copy(array.address, memories[parameter], array.nbytes)
        if not all(isinstance(memory, int) for memory in memories.values()):
            executable.wait()  # before our own copies are freed


def _overlap(a: Argument, b: Argument) -> bool:
    if isinstance(a, DeviceArray) or isinstance(b, DeviceArray):
        return isinstance(a, DeviceArray) and isinstance(b, DeviceArray) and a.overlaps(b)
    return bool(np.may_share_memory(a, b))
