"""What runs in a worker process: it compiles candidates, and one worker checks and times them."""

from __future__ import annotations

import functools
import gc
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from schedules.schedule import graph_of
from targets.llvm import runtime
from targets.llvm.executable import Binary, Executable, aligned_empty, compile_schedule
from targets.parameter import stored_extents
from targets.target import parse_target
from targets.timing import time_calls
from te.arith import Index
from te.dtypes import Array
from te.errors import OutOfBoundsError, TilewrightError
from te.shapes import concrete_shape
from te.tensor import Tensor
from tuner.measure.inputs import random_inputs
from tuner.measure.judge import Judge, WrongAnswer
from tuner.measure.shipping import unpack_functions
from tuner.workload import Workload

_TRIAL_SECONDS, _TURN_SECONDS = 0.04, 0.002
# A candidate whose first call is this many times the best, and some more to wake up, is not timed.
_FAR_BEHIND, _WAKING_SECONDS = 2.0, 1e-3
_HALVINGS = (0, 1, 2, 4, 8, 64)  # of the range of random indices, until they are valid
_ROUNDS = 7
# After a few rounds of a race, whoever is this far behind gives up its time to the others.
_ROUNDS_FOR_ALL, _OUT_OF_THE_RACE = 3, 1.1


class Candidate(NamedTuple):
    trace: str
    binary: Binary


class Worker:
    """The methods that the tuner calls from its own process."""

    def start(self, description: Mapping[str, Any], target: str, functions: bytes) -> None:
        self._functions = unpack_functions(functions)
        self._description = description
        self._workload = Workload.from_description(description, None, self._functions)
        self._cpu = parse_target(target)

    def compile(self, trace: str) -> Candidate:
        workload = self._workload
        *_, binary = compile_schedule(workload.replay(trace), workload.args, self._cpu)
        return Candidate(
            trace, replace(binary, workspace=Index.of(binary.workspace.at(workload.sizes)))
        )

    def calibrate(
        self, default: Candidate, constants: Sequence[Array], inputs: Sequence[Array] | None
    ) -> float:
        """Make the arrays, and check and time the kernel that the others are compared with."""
        workload = self._workload = Workload.from_description(
            self._description, constants, self._functions
        )
        if inputs is None:
            self._use_random_inputs(default)
        else:
            self._use(dict(zip(workload.inputs, inputs, strict=True)), default)
        self._check(self._default)
        self._default_seconds = time_calls(self._default, 2 * _TRIAL_SECONDS, samples=1).median
        return self._default_seconds

    def measure(self, candidate: Candidate, best: float) -> float:
        """A candidate's time over the default's, if it is right. `best` is the least ratio so far.

        The two take turns, since a machine's speed drifts by more than good candidates differ.
        """
        run = self._load(candidate)
        first = self._check(run)
        if first > _FAR_BEHIND * best * self._default_seconds + _WAKING_SECONDS:
            return first / self._default_seconds
        ratios: list[float] = []
        stop = time.monotonic() + _TRIAL_SECONDS
        while not ratios or time.monotonic() < stop:
            ours, pace = (
                time_calls(x, _TURN_SECONDS, samples=1).best for x in (run, self._default)
            )
            ratios.append(ours / pace)
            if len(ratios) == 2 and min(ratios) > _OUT_OF_THE_RACE**2 * best:
                break
        return statistics.median(ratios)

    def race(self, candidates: Sequence[Candidate], seconds: float) -> list[float | str]:
        """Time finalists in turns, so all meet the same drift. A wrong one gives its fault."""
        results: dict[int, float | str] = {}
        running: dict[int, Callable[[], None]] = {}
        stop = time.monotonic() + seconds
        for n, candidate in enumerate(candidates):
            try:
                self._check(run := self._load(candidate))
                running[n] = run
            except WrongAnswer as fault:
                results[n] = str(fault)
        times = _in_turns(running, stop) if running else {}
        return [results.get(n) or times[n] for n in range(len(candidates))]

    def _use_random_inputs(self, default: Candidate) -> None:
        for halvings in _HALVINGS:
            try:
                self._use(random_inputs(self._workload, False, halvings), default)
                break
            except OutOfBoundsError:
                if halvings == _HALVINGS[-1]:
                    raise
        if self._judge.is_mostly_nan:
            self._use(random_inputs(self._workload, True, halvings), default)

    def _use(self, inputs: Mapping[Tensor, Array], default: Candidate) -> None:
        workload = self._workload
        self._arguments = [
            runtime.Argument(
                x.dtype, concrete_shape(stored_extents(x), workload.sizes), x.is_output
            )
            for x in workload.parameters
        ]
        self._arrays = [aligned_empty(x.shape, x.dtype) for x in self._arguments]
        self._outputs = self._arrays[len(inputs) :]
        logical = {}
        for parameter, array in zip(workload.parameters[: len(inputs)], self._arrays, strict=False):
            array[...] = parameter.pack(inputs[parameter.tensor])
            logical[parameter.tensor] = parameter.unpack(array, workload.shape(parameter.tensor))
        self._judge, self._default = Judge(workload, logical), self._load(default)
        self._default()
        self._judge.trust(self._outputs)

    def _load(self, candidate: Candidate) -> Callable[[], None]:
        workload = self._workload
        graph = graph_of(workload.replay(candidate.trace))
        executable = Executable(candidate.binary, graph, len(self._arrays))
        entry = executable.entry_point(
            self._arguments, workload.size_values, int(candidate.binary.workspace)
        )
        call = functools.partial(entry, *self._arrays)
        return lambda: executable.check(call())

    def _check(self, run: Callable[[], None]) -> float:
        """Run once, on poisoned memory, and return the time that it took."""
        self._judge.poison(self._outputs)
        runtime.poison_workspace()
        start = time.perf_counter()
        run()
        seconds = time.perf_counter() - start
        self._judge.check(self._outputs)
        return seconds


def _in_turns(runners: Mapping[int, Callable[[], None]], stop: float) -> dict[int, float]:
    """Seconds per call. Each runner is compared with the leader in the rounds that it ran."""
    times: dict[int, list[float]] = {n: [] for n in runners}
    running = list(runners)

    def behind(n: int, leader: int) -> float:
        return statistics.median(a / b for a, b in zip(times[n], times[leader], strict=False))

    for turn in range(_ROUNDS):
        share = (stop - time.monotonic()) / (_ROUNDS - turn) / len(running)
        if turn >= _ROUNDS_FOR_ALL and share <= 0:
            break
        for n in running:
            times[n].append(time_calls(runners[n], share, samples=1).median)
        leader = min(running, key=lambda n: behind(n, running[0]))
        if turn + 1 >= _ROUNDS_FOR_ALL:
            running = [n for n in running if behind(n, leader) <= _OUT_OF_THE_RACE]
    return {n: behind(n, leader) * statistics.median(times[leader]) for n in runners}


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
    except (TilewrightError, MemoryError) as error:
        return "error", str(error)
    except Exception as error:  # a bug that one candidate meets should not end the run
        return "error", f"{type(error).__name__}: {error}"


def _exit_with_parent() -> None:
    """The pipe closes however the parent ends, and a hung kernel does not hold the GIL."""
    sys.stdin.buffer.read()
    os._exit(0)
