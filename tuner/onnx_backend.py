"""Tilewright behind the interface of `onnx.backend`.

A model is compiled when it is run: for the shapes of the inputs, and for the values of any that
decide shapes, such as the scales of a Resize. The engine is kept for later runs that are alike.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from targets.errors import TargetError
from targets.target import parse_target
from te.errors import ArgumentError, UnsupportedError
from te.lang.dtypes import Array
from tuner.network.compiler import build_engine
from tuner.network.engine import Engine, EngineCache
from tuner.network.model import read_model
from tuner.options import Options
from tuner.search.budget import Budget

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_KEPT_ENGINES = 16


class _Prepared:
    def __init__(self, model: Any, options: Options, operators: Any) -> None:
        from tuner.network.onnx.protos import load

        self._source, self._options, self._operators = load(model).snapshot(), options, operators
        self._engines = EngineCache(self._compile_for, _KEPT_ENGINES)

    def run(self, inputs: Any, **_: Any) -> Any:
        """The outputs, as a tuple that takes their names as indices too."""
        from onnx.backend.base import namedtupledict

        from tuner.network.onnx.tensors import as_declared, as_held

        arrays = {name: as_held(x) for name, x in self._named(inputs).items()}
        engine = self._engines.engine(arrays)
        results = map(as_declared, engine.run(arrays), self._source.model.graph.output)
        return namedtupledict("Outputs", [x.name for x in engine.outputs])(*results)

    def _compile_for(self, arrays: Mapping[str, Array]) -> tuple[Engine, set[str]]:
        shapes = {name: array.shape for name, array in arrays.items()}
        model = read_model(self._source, shapes, operators=self._operators, examples=arrays)
        return build_engine(model, self._options), model.specialized

    def _named(self, inputs: Any) -> dict[str, Array]:
        from onnx import TensorProto, numpy_helper

        graph = self._source.model.graph
        weights = {tensor.name for tensor in graph.initializer}
        names = [value.name for value in graph.input if value.name not in weights]
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(listed) == len(graph.input):  # those that have initializers too
                names = [value.name for value in graph.input]
            if len(listed) != len(names):
                raise ArgumentError(f"the model takes the inputs {names}, but got {len(listed)}")
            inputs = dict(zip(names, listed, strict=True))
        others = {value.name for value in graph.input if not value.type.HasField("tensor_type")}
        return {
            name: numpy_helper.to_array(x) if isinstance(x, TensorProto) else np.asarray(x)
            for name, x in inputs.items()
            if name not in others  # which the importer then refuses
        }


def _target(device: str) -> str:
    kind, _, number = device.partition(":")
    if kind not in ("CPU", "CUDA"):
        raise TargetError(f"unknown device {device!r}; the devices are 'CPU', 'CUDA' and 'CUDA:N'")
    return "llvm" if kind == "CPU" else f"cuda -device={number or 0}"


def supports_device(device: str) -> bool:
    """Tell whether this machine can run models on a device.

    Args:
        device: `"CPU"`, `"CUDA"` or `"CUDA:N"`.

    Examples:
        >>> tuner.onnx_backend.supports_device("CPU")
        True
    """
    try:
        return parse_target(_target(device)).runs_here
    except TargetError:
        return False


def is_compatible(model: Any, device: str = "CPU", **options: Any) -> bool:
    """Tell whether a model can be compiled, without compiling it.

    Args:
        model: As a message, bytes or a path.
        device: `"CPU"`, `"CUDA"` or `"CUDA:N"`.
        **options: `operators` is as for `tuner.compile_model`. Others are ignored.

    Returns:
        Whether the device is here, and the operators, attributes and dtypes are all supported.
    """
    from tuner.network.onnx.importer import check_support
    from tuner.network.onnx.protos import load

    try:
        check_support(load(model), options.get("operators"))
    except UnsupportedError:
        return False
    return supports_device(device)


def prepare(model: Any, device: str = "CPU", **options: Any) -> Any:
    """Prepare a model to be run. It is compiled when its inputs are known.

    Args:
        model: As a message, bytes or a path.
        device: `"CPU"`, `"CUDA"` or `"CUDA:N"`.
        **options: `target`, `seconds`, `db` and `operators` are as for `tuner.compile_model`.
            Others are ignored.

    Returns:
        An object whose `run(inputs)` takes a list or a dict of arrays, and returns the outputs as a
        tuple that takes their names as indices too.

    Raises:
        ModelError: The model cannot be read.
        TargetError: The device is unknown.
    """
    target = options.get("target") or _target(device)
    seconds = Budget.of(options.get("seconds", 0), None).seconds
    ours = Options(target, options.get("db"), seconds=seconds)
    return _Prepared(model, ours, options.get("operators"))


def run_model(model: Any, inputs: Any, device: str = "CPU", **options: Any) -> Any:
    """Compile a model and run it once: `prepare(model, device, **options).run(inputs)`.

    Args:
        model: As a message, bytes or a path.
        inputs: A list or a dict of arrays.
        device: `"CPU"`, `"CUDA"` or `"CUDA:N"`.
        **options: As for `prepare`.

    Returns:
        The outputs, as a tuple that takes their names as indices too.
    """
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: Any,
    inputs: Sequence[Any],
    device: str = "CPU",
    outputs_info: Any = None,
    **options: Any,
) -> Any:
    """Compile one node and run it.

    Args:
        node: An `onnx.NodeProto`.
        inputs: An array for each of its inputs that has a name.
        device: `"CPU"`, `"CUDA"` or `"CUDA:N"`.
        outputs_info: Ignored, since shapes and dtypes are inferred.
        **options: `opset_version`, by default the latest that is supported; and those of `prepare`.

    Returns:
        The outputs, as a tuple that takes their names as indices too.

    Raises:
        UnsupportedError: The operator, an attribute or a dtype is not supported.

    Examples:
        >>> from onnx import helper
        >>> tuner.onnx_backend.run_node(helper.make_node("Neg", ["x"], ["y"]), [np.arange(3)])["y"]
        array([ 0, -1, -2])
    """
    from onnx import helper

    from tuner.network.onnx.schemas import OPSETS

    if len(names := list(filter(None, node.input))) != len(inputs):
        raise ArgumentError(f"the node takes the inputs {names}, but got {len(inputs)}")
    arrays = dict(zip(names, map(np.asarray, inputs), strict=True))
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opset = helper.make_opsetid("", options.get("opset_version", OPSETS[-1]))
    model = helper.make_model(
        helper.make_graph([node], "node", declared, results), opset_imports=[opset]
    )
    return run_model(model, arrays, device, **options)
