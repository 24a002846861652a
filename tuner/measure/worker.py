"""What runs in a worker process: it compiles candidates, and one worker checks and times them."""

from __future__ import annotations

import gc
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from targets import host
from targets.compilation import Binary
from targets.errors import DeviceError
from targets.parameter import Parameter
from targets.target import parse_target
from targets.timing import LoadedKernel, Timing
from te.errors import OperatorError, OutOfBoundsError, TilewrightError
from te.lang.dtypes import Array
from te.lang.profiles import Profile
from te.lang.tensor import Tensor
from tuner.measure.buffers import Arrays, Buffers
from tuner.measure.caches import in_network
from tuner.measure.inputs import has_long_sum, random_inputs
from tuner.measure.limit import Limit
from tuner.measure.payload import OPERATOR_RAISED, PackedWorkload, pack_error, unpack_functions
from tuner.measure.turns import OUT_OF_REACH, Baseline, Race
from tuner.measure.updates import passed_over, updated_inputs
from tuner.measure.verify import Verifier, WrongAnswer
from tuner.records.schema import Entry
from tuner.workload import Workload

_HALVINGS = (0, 1, 2, 4, 8, 64)  # of the range of random indices, until they are valid
_SCALES = (1, 2**-3, 2**-6, 2**-9, 2**-12)  # of random floats, until nothing overflows

_limit_of = cache(Limit)  # what is known of a device's peak outlasts a run


class CompiledCandidate(NamedTuple):
    """A compiled schedule, on its way from the worker that compiled it to the one that runs it.

    `bound` is for the workload's own sizes, and `most_workspace` for the whole profile.
    Compiling it took `compile_seconds`.
    """

    entry: Entry
    binary: Binary
    bound: Any
    most_workspace: int
    spill_bytes: int
    compile_seconds: float


class _Loaded(NamedTuple):
    """A candidate that is ready to run on its arrays."""

    kernel: LoadedKernel
    arrays: Arrays
    is_as_declared: bool


class Worker:
    """The methods that the tuner calls from its own process. The variant "" is the declared one."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget a run, and free its arrays, to serve another."""
        vars(self).clear()
        self._packed: dict[str, PackedWorkload] = {}
        self._workloads: dict[str, Workload] = {}
        self._baseline: Baseline | None = None
        # Each candidate's ratio in its trial, and the default's seconds at that moment.
        self._trials: dict[Entry, tuple[float, float]] = {}
        gc.collect()

    def add(self, variant: str, packed: PackedWorkload) -> None:
        self._packed[variant] = packed
        self._device = parse_target(packed.target)
        self.supply(variant, None)

    def supply(self, variant: str, constants: Sequence[Array] | None) -> None:
        """Only the worker that runs kernels needs the values of constants."""
        packed = self._packed[variant]
        functions = unpack_functions(packed.functions)
        self._workloads[variant] = Workload.from_description(
            packed.description, constants, functions
        )

    def compile(self, entry: Entry) -> CompiledCandidate:
        packed, workload = self._packed[entry.variant], self._workloads[entry.variant]
        start = time.monotonic()
        code = self._device.compile(workload.replay(entry.trace), workload.args)
        most = code.workspace.at(workload.sizes)
        if packed.ranges:
            profile = Profile(zip(workload.size_variables, packed.ranges, strict=True))
            most = profile.range_of(code.workspace).max
        bound, seconds = code.bind(workload.sizes), time.monotonic() - start
        return CompiledCandidate(entry, code.binary, bound, most, code.spill_bytes, seconds)

    def calibrate(self, reference: CompiledCandidate, inputs: Sequence[Array] | None) -> None:
        """Make the arrays, and check the kernel whose outputs the others' are compared with."""
        if inputs is None:
            loaded = self._use_random_inputs(reference)
        else:
            loaded = self._use(
                dict(zip(self._workloads[""].inputs, inputs, strict=True)), reference
            )
        _check(loaded)

    def set_baseline(self, default: CompiledCandidate) -> float:
        """Check and time the kernel that the others are timed against."""
        _check(loaded := self._load(default))
        self._baseline = Baseline(loaded.kernel)
        self._trials[default.entry] = 1, 0
        return self._baseline.seconds

    def measure(self, candidate: CompiledCandidate, best: float) -> float:
        """A candidate's time over the default's, if it is right. `best` is the least so far."""
        assert self._baseline
        loaded = self._load(candidate)
        ratio = self._baseline.ratio(loaded.kernel, _check(loaded), best)
        self._trials[candidate.entry] = ratio, self._baseline.latest_seconds
        return ratio

    def share_of_peak(self, candidate: CompiledCandidate, flops: int) -> float:
        return _limit_of(self._device).share(self._load(candidate).kernel, flops)

    def remeasure(
        self, candidates: Sequence[CompiledCandidate], seconds: float
    ) -> list[float | str]:
        """Check the finalists again, and time them in turns. The first is the default.

        The least time is the winner's. So one that is ahead of it, but is passed over, gives an
        infinite time; and a wrong one gives its fault.
        """
        faults: dict[int, float | str] = {}
        running: dict[int, LoadedKernel] = {}
        stop = time.monotonic() + seconds
        for n, candidate in enumerate(candidates):
            try:
                _check(loaded := self._load(candidate))
                running[n] = loaded.kernel
            except WrongAnswer as fault:
                faults[n] = str(fault)
        # Checking large outputs must leave some time for the race.
        seconds = max(stop - time.monotonic(), seconds / 2)
        results = faults | (self._raced(candidates, running, seconds) if running else {})
        return [results[n] for n in range(len(candidates))]

    @property
    def _is_layer(self) -> bool:
        return self._packed[""].other_bytes > 0

    def _raced(
        self,
        candidates: Sequence[CompiledCandidate],
        running: Mapping[int, LoadedKernel],
        seconds: float,
    ) -> dict[int, float]:
        in_place = {n: kernel for n in running if (kernel := self._load_in_place(candidates[n]))}
        may_update = len(in_place) == len(running) > 1
        busy_seconds = self._baseline.busy_seconds if self._baseline and 0 in running else math.inf
        race = Race(running, seconds / (1 + may_update), busy_seconds)
        times, first = race.seconds, next(iter(running))
        # For a layer any lead will do, since it has to be shown again in the network.
        barred = {n for n in running if not (race.beats_the_first(n) or self._is_layer)}
        if may_update:
            barred |= passed_over(times, Race(in_place, seconds / 2).seconds)
        if race.was_busy:  # which favours other schedules, such as those that use fewer cores
            trials = {n: self._trials.get(candidates[n].entry, (1, math.inf)) for n in running}
            quiet = {n: ratio for n, (ratio, unit) in trials.items() if unit <= busy_seconds}
            barred |= {n for n in quiet if quiet[n] > OUT_OF_REACH * min(quiet.values())}
        least = min(times[n] for n in running if n == first or n not in barred)
        return {n: math.inf if x < least else x for n, x in times.items()}

    def _use_random_inputs(self, reference: CompiledCandidate) -> _Loaded:
        """The first kind of inputs that leaves the outputs something to show."""
        recurring = has_long_sum(self._workloads[""])
        for halvings in _HALVINGS:
            try:
                loaded = self._use_scaled(reference, False, halvings, recurring)
                is_mostly_nan = loaded.arrays.verifier.is_mostly_nan
                break
            except OutOfBoundsError:
                if halvings == _HALVINGS[-1]:
                    raise
        if is_mostly_nan:
            return self._use_scaled(reference, True, halvings, recurring)
        if recurring and loaded.arrays.verifier.is_saturated:
            return self._use_scaled(reference, False, halvings, False)
        return loaded

    def _use_scaled(
        self, reference: CompiledCandidate, positive: bool, halvings: int, recurring: bool
    ) -> _Loaded:
        """Inputs of one kind, made smaller if that keeps a recurrence or a product finite."""
        inputs = partial(random_inputs, self._workloads[""], positive, halvings, recurring)
        for scale in _SCALES:
            loaded = self._use(inputs(scale), reference)
            if not loaded.arrays.verifier.has_overflowed:
                return loaded
        return self._use(inputs(), reference)

    def _use(self, inputs: Mapping[Tensor, Array], reference: CompiledCandidate) -> _Loaded:
        declared = self._workloads[""]
        verifier = Verifier(declared, inputs, self._device.pipeline.longest_run)
        self._buffers = Buffers([inputs[tensor] for tensor in declared.inputs], verifier)
        loaded = self._load(reference)
        loaded.kernel.once()
        loaded.arrays.verifier.trust(loaded.arrays.outputs)
        self._buffers.verifier = loaded.arrays.verifier
        return loaded

    def _load(self, candidate: CompiledCandidate) -> _Loaded:
        arrays, everything = self._arrays(candidate)
        packed, kernel = self._packed[candidate.entry.variant], self._load_on(candidate, everything)
        fresh = [*arrays.outputs, *arrays.inputs]
        kernel = in_network(kernel, self._device, fresh, packed.other_bytes)
        return _Loaded(kernel, arrays, packed.is_as_declared)

    def _load_in_place(self, candidate: CompiledCandidate) -> LoadedKernel | None:
        """With outputs that stand for inputs too, if it may be an update. It is only for timing."""
        _, arrays = self._arrays(candidate)
        pairs = updated_inputs(self._workloads[candidate.entry.variant], arrays)
        if self._is_layer or not (pairs and self._device.updates_in_place):
            return None
        kernel = self._load_on(candidate, arrays | {x: arrays[y] for y, x in pairs.items()})

        def time_from_the_start(seconds: float) -> Timing:
            for output, source in pairs.items():
                arrays[output][...] = arrays[source]
            return kernel.time(seconds)

        return kernel._replace(time=time_from_the_start)

    def _arrays(self, candidate: CompiledCandidate) -> tuple[Arrays, dict[Parameter, Array]]:
        workload = self._workloads[variant := candidate.entry.variant]
        arrays = self._buffers.for_workload(workload, self._packed[variant].inputs)
        everything = zip(workload.parameters, [*arrays.inputs, *arrays.outputs], strict=True)
        return arrays, dict(everything)

    def _load_on(
        self, candidate: CompiledCandidate, arrays: Mapping[Parameter, Array]
    ) -> LoadedKernel:
        (variant, trace), binary, bound, *_ = candidate
        return self._device.load(self._workloads[variant].replay(trace), binary, bound, arrays)


def _check(loaded: _Loaded) -> float:
    """Run once, on poisoned memory, and return the time that it took."""
    _, outputs, verifier = loaded.arrays
    verifier.poison(outputs)
    seconds = loaded.kernel.once()
    verifier.check(outputs, is_other_algorithm=not loaded.is_as_declared)
    return seconds


@host.collecting_seldom()
def serve(descriptor: int) -> None:
    """Answer each `(method, arguments)` with `(None, result)`, or with `(status, cause)`."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.freeze()  # or every collection would walk through all that was imported
    connection, worker = Connection(descriptor), Worker()
    try:
        while True:
            method, arguments = connection.recv()
            connection.send(_answer(getattr(worker, method), arguments))
    except (EOFError, OSError):
        os._exit(0)


def _answer(method: Callable[..., Any], arguments: Sequence[Any]) -> tuple[str | None, Any]:
    try:
        return None, method(*arguments)
    except WrongAnswer as error:
        return "wrong", str(error)
    except DeviceError as error:  # after a fault, a CUDA context is of no more use
        return "crash", str(error)
    except OperatorError as error:
        return OPERATOR_RAISED, pack_error(error)
    except (TilewrightError, MemoryError) as error:
        return "error", str(error)
    except Exception as error:  # a bug that one candidate meets should not end the run
        return "error", f"{type(error).__name__}: {error}"


def _exit_with_parent() -> None:
    """The pipe closes however the parent ends, and a hung kernel does not hold the GIL."""
    sys.stdin.buffer.read()
    os._exit(0)
