"""A compiled network."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from targets import Parameter, TargetError, Timing
from targets.export.interface import Interface, Location
from targets.kernel import dispatching
from targets.output import Sources
from targets.sequence import KernelSequence
from targets.target import parse_target
from targets.timing import format_seconds
from te.lang import dtypes
from te.lang.dtypes import Array
from te.lang.shapes import concrete_shape
from te.lang.tensor import ExternOp, Tensor
from te.operator.report import Reformat, caveats
from tuner.network import storage
from tuner.network.arguments import Arguments, Signature
from tuner.network.caches import CachedKernel
from tuner.network.context import Context
from tuner.network.graph.rewrites import Rewrite
from tuner.network.program import EngineProgram, Layer
from tuner.network.segmented import SegmentedKernel, SegmentedProgram
from tuner.network.state import NO_STATE, State
from tuner.records.schema import one_line, table

_TIMED_RUNS = 7

Inputs = Mapping[str, Any]


class EngineCache:
    """The latest engines of one model, each for some inputs' shapes and the values that it needed.

    `compile_for` gives the engine for some arrays, and the names of those whose values it built in.
    """

    def __init__(self, compile_for: Callable[[Inputs], tuple[Engine, set[str]]], kept: int) -> None:
        self._compile_for, self._kept = compile_for, kept
        self._engines: list[tuple[dict[str, Any], set[str], Engine]] = []

    def engine(self, arrays: Inputs) -> Engine:
        def key(built_in: set[str]) -> dict[str, Any]:
            return {
                name: (np.shape(x), name in built_in and np.asarray(x).tobytes())
                for name, x in arrays.items()
            }

        for known, built_in, engine in self._engines:
            if known == key(built_in):
                return engine
        engine, built_in = self._compile_for(arrays)
        self._engines = [(key(built_in), built_in, engine), *self._engines][: self._kept]
        return engine


class Overrides(NamedTuple):
    """The inputs that are built in as constants, and the engines that take some of them."""

    names: set[str]
    engines: EngineCache


class Engine:
    """A compiled network. Get one from `compile_model` or `load_engine`.

    It never changes, and may be run from several threads at once. With several profiles, the
    members that describe layers describe the first.

    Attributes:
        target: What it was compiled for.
        inputs: A `targets.Parameter` for each input, with its name, shape, dtype and format.
        outputs: Likewise.
        layers: Its kernels in order, each with its operators, formats, tactic and schedule.
        rewrites: The rules that changed the graph, and where.
        reformats: The copies that change a tensor's format.
        weight_bytes: The memory of its constants, as they are packed.
        workspace_bytes: The memory that a run needs besides its arguments and the weights, at the
            largest sizes of its profiles. A size that none limits counts at its typical value.

    Examples:
        >>> x = te.placeholder((2, 8), name="x")
        >>> y = te.ops.relu(te.ops.matmul(x, np.ones((8, 3), "float32")))
        >>> [layer.operators for layer in tuner.compile_model([x, y]).layers]
        [('matmul', 'relu')]
    """

    def __init__(
        self,
        interface: ExternOp,
        programs: Sequence[EngineProgram | SegmentedProgram],
        rewrites: Sequence[Rewrite],
        target: str,
        state: State = NO_STATE,
        overrides: Overrides | None = None,
        sources: Sources | None = None,
    ) -> None:
        self._sources = sources or {}
        self._file: Sources = {}  # that it was loaded from, which only `save` may replace
        self._overrides = overrides
        self._contents = storage.Contents(interface, programs, rewrites, target, state)
        self._sequences = [_linked(x, interface, target, state) for x in programs]
        self._kernel = dispatching(self._sequences)
        parameters = self._kernel.parameters
        self.target = target
        self.inputs: tuple[Parameter, ...] = parameters[: len(interface.inputs)]
        self.outputs: tuple[Parameter, ...] = parameters[len(interface.inputs) :]
        self._signature = Signature("engine", self.inputs, self.outputs)
        self.layers: tuple[Layer, ...] = tuple(call.layer for call in programs[0].calls)
        self.rewrites: tuple[Rewrite, ...] = tuple(rewrites)
        self.reformats: tuple[Reformat, ...] = tuple(x for y in self.layers for x in y.reformats)
        kernels = [x for program in programs for call in program.calls for x in call.kernels]
        weights = dict(item for kernel in kernels for item in kernel.bytes_by_array.items())
        self.weight_bytes: int = sum(weights.values())
        self.workspace_bytes: int = self._kernel.workspace_bytes

    def run(self, inputs: Arguments, out: Arguments | None = None) -> list[Any]:
        """Run the network.

        Args:
            inputs: Arrays, by name or in a list. By name, an ONNX input that has an initializer may
                be given too. Since that was built in, the first such run compiles the model again.
            out: Arrays to fill, by name or in a list. Outputs that it lacks are allocated.

        Returns:
            The outputs, in the model's order.

        Raises:
            ArgumentError: An array is missing or unknown, or has the wrong shape or dtype.
        """
        overrides = self._overrides
        if overrides and isinstance(inputs, Mapping) and (names := overrides.names & set(inputs)):
            return overrides.engines.engine({x: inputs[x] for x in names}).run(inputs, out)
        signature = self._signature
        return signature.call(self._kernel, signature.given(inputs), signature.wanted(out))

    def context(self, state: Mapping[str, Any] | None = None) -> Context:
        """Start a stream of runs, each of which takes the state that the last one left.

        Args:
            state: Arrays to start from, by the names of their inputs. They are copied. Any other
                starts as zeros, and with no length along an axis that grows.

        Returns:
            A context, which shares the engine's code and weights.

        Raises:
            ArgumentError: A name is not among `compile_model`'s `state`, or an array does not fit.
        """
        return Context(self._kernel, self._contents.state, {} if state is None else state)

    def benchmark(self, inputs: Any = None, seconds: float = 1.0) -> Timing:
        """Time whole runs.

        Args:
            inputs: As for `run`. Without them, floats are random and integers are zero, and sizes
                are the profile's opt.
            seconds: About how long to go on.

        Returns:
            The statistics of the runs' times.
        """
        return self._kernel.benchmark(*self._given_or_made_up(inputs), seconds=seconds)

    def layer_seconds(self, inputs: Any = None) -> list[float]:
        """Time each layer within whole runs, where its weights have left the cache.

        Args:
            inputs: As for `benchmark`.

        Returns:
            The seconds of each of `layers`.
        """
        if inputs is None and isinstance(first := self._sequences[0], SegmentedKernel):
            return first.typical_seconds()
        return self._sequences[0].step_seconds(self._given_or_made_up(inputs), _TIMED_RUNS)

    def explain(self, inputs: Any = None) -> str:
        """Describe what was compiled, and where the time goes.

        Args:
            inputs: As for `benchmark`.

        Returns:
            A table of the layers, with times that are measured now; then rewrites and reformats.
        """
        times = self.layer_seconds(inputs)
        rows = [["LAYER", "OPERATORS", "RESULT", "FORMATS", "TACTIC", "SCHEDULE", "TIME", "SHARE"]]
        for layer, seconds in zip(self.layers, times, strict=True):
            formats = f"{','.join(layer.input_formats)} > {','.join(layer.output_formats)}"
            origin, share = "tuned" if layer.is_tuned else "default", seconds / (sum(times) or 1)
            cells = layer.name, " ".join(layer.operators), layer.shape, formats, layer.tactic or "-"
            rows.append([*map(one_line, cells), origin, format_seconds(seconds), f"{share:.1%}"])
        lines = [table(rows), f"{len(times)} layers take {format_seconds(sum(times))}"]
        lines += caveats(layer.tactic for layer in self.layers)
        for title, entries in (("Rewrites", self.rewrites), ("Reformats", self.reformats)):
            lines += ["", f"{title}:" if entries else f"{title}: none"]
            lines += [f"  {one_line(entry)}" for entry in entries]
        return "\n".join(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the engine and its weights to one file, which `load_engine` reads.

        Args:
            path: What was there is replaced only once all has been written.

        Raises:
            ModelError: Writing fails, or `path` is the model, its weights or a database.
        """
        storage.write(self._contents, path, self._sources)

    def export(
        self, path: Location, name: str | None = None, target: str | None = None
    ) -> list[Path]:
        """Write a shared library that holds the weights, and a C header beside it.

        Args:
            path: Of the library, such as `"libmodel.so"`.
            name: Of the C function. By default it is named after the file.
            target: Another CPU, which need not be this machine's. It gets the same schedules.

        Returns:
            The paths of the library and the header.

        Raises:
            TargetError: The engine or the target is not a CPU's, or the library cannot be made.
        """
        own, device = parse_target(self.target), parse_target(target or self.target)
        if not (own.exports_sequences and device.exports_sequences):
            raise TargetError("only an engine for a CPU can be exported, and only for a CPU")
        interface, everything, _, _, state = self._contents
        if state.caches:
            raise TargetError(
                "an engine that appends to its state in place cannot be exported; compile it "
                "without state=, and pass each output back in"
            )
        if not (programs := [x for x in everything if isinstance(x, EngineProgram)]):
            raise TargetError(
                "an engine with branches, loops or sizes that depend on data cannot be exported, "
                "since Python runs what lies between its segments"
            )
        programs = programs if device == own else [x.compiled_for(device) for x in programs]
        routines = [program.routine(interface) for program in programs]
        sources = {**self._sources, **self._file}
        return device.export(Interface(path, name, self._kernel.parameters, routines, sources))

    def __repr__(self) -> str:
        head = f"Engine of {len(self.layers)} layers for {self.target}"
        return "\n  ".join([head, *map(repr, (*self.inputs, *self.outputs))])

    def __copy__(self) -> Engine:
        """Like a kernel, an engine never changes, and is its own copy."""
        return self

    def __deepcopy__(self, memo: object) -> Engine:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an engine is loaded machine code, and cannot be pickled; write it with "
            "engine.save(path), and read it with tuner.load_engine(path)"
        )

    def _given_or_made_up(self, inputs: Any) -> Sequence[Any]:
        if inputs is not None:
            return self._signature.given(inputs)
        random, sizes = np.random.default_rng(0), self._contents.programs[0].profile.opt

        def made_up(tensor: Tensor) -> Array:
            values = random.standard_normal(concrete_shape(tensor.extents, sizes))
            return np.asarray(
                values * (tensor.dtype in dtypes.FLOATS), dtypes.to_numpy(tensor.dtype)
            )

        return [parameter.pack(made_up(parameter.tensor)) for parameter in self.inputs]


def _linked(
    program: EngineProgram | SegmentedProgram, interface: ExternOp, target: str, state: State
) -> KernelSequence:
    if isinstance(program, SegmentedProgram):
        segments = [Engine(own, [x], (), target) for own, x in program.segments]
        return SegmentedKernel(program, interface, segments, target)
    if state.caches:
        return CachedKernel(program.routine(interface), interface, state.caches, target)
    return parse_target(target).link(program.routine(interface), target)


def contents_of(engine: Engine) -> storage.Contents:
    return engine._contents


def stopwatch(engine: Engine) -> Callable[[], list[float]]:
    """Gives each layer's time in one more run, on made-up inputs."""
    return functools.partial(engine._sequences[0].step_seconds, engine._given_or_made_up(None), 1)


def load_engine(path: str | os.PathLike[str], target: str | None = None) -> Engine:
    """Read an engine that `Engine.save` wrote.

    The file holds machine code, and perhaps pickled Python: trust it as you would a library.

    Args:
        path: The file.
        target: Another target of the same kind. For that, as on another CPU or in another release,
            the saved schedules are compiled again.

    Returns:
        The engine, ready to run.

    Raises:
        ModelError: The file cannot be read, is damaged, or is from a later release.

    Examples:
        >>> x = te.placeholder((3,), name="x")
        >>> tuner.compile_model([x, te.ops.relu(x)]).save("relu.engine")
        >>> tuner.load_engine("relu.engine").run([np.float32([-1, 0, 2])])
        [array([0., 0., 2.], dtype=float32)]
    """
    engine = Engine(*storage.read(path, target))
    engine._file = {Path(path).absolute(): "the engine"}
    return engine
