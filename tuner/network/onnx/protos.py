"""Files and protobuf messages as Python values, and nodes as the importer wants them."""

from __future__ import annotations

import graphlib
import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from te.errors import ModelError, UnsupportedError
from te.lang import dtypes
from te.lang.dtypes import Array

# Dtypes that the language lacks, with their bits; see `few_bits`.
FEW_BITS = {"int4": 4, "uint4": 4, "int2": 2, "uint2": 2}
_FLOATS = {"FLOAT": "float32", "DOUBLE": "float64"}
_DTYPES = {
    number: dtype
    for name, number in TensorProto.DataType.items()
    if (dtype := _FLOATS.get(name, name.lower())) in (*dtypes.ALL, *FEW_BITS)
}


@dataclass(frozen=True)
class Loaded:
    """A model, and the file that it came from, beside which its external data is."""

    model: ModelProto
    path: Path | None


def load(source: Any) -> Loaded:
    """From a path, bytes or a message."""
    if isinstance(source, Loaded):
        return source
    if not isinstance(source, ModelProto | bytes | str | os.PathLike):
        raise ModelError(f"expected an ONNX model, its path or a list of tensors, got {source!r}")
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    what = path or "the model"
    try:
        data = path.read_bytes() if path else source
        model = data if isinstance(data, ModelProto) else ModelProto.FromString(data)
    except OSError as error:
        raise ModelError(f"cannot read {what}: {error.strerror}") from None
    except DecodeError:
        raise ModelError(f"{what} is not an ONNX model, or is truncated or damaged") from None
    if not model.graph.output or not model.opset_import:
        missing = "opset" if model.graph.output else "graph with outputs"
        raise ModelError(f"{what} has no {missing}: it is truncated, or is not an ONNX model")
    return Loaded(model, path.absolute() if path else None)


def dtype_of(element_type: int) -> str:
    if element_type not in _DTYPES:
        names = {number: name.lower() for name, number in TensorProto.DataType.items()}
        raise UnsupportedError(f"the dtype {names.get(element_type, element_type)}")
    return _DTYPES[element_type]


def held_in(dtype: str) -> str:
    """The dtype of the language that holds one of a model's."""
    return f"{dtype[:-1]}8" if dtype in FEW_BITS else dtype


def as_held(array: Array) -> Array:
    return array.astype(held_in(array.dtype.name)) if array.dtype.name in FEW_BITS else array


def as_declared(array: Array, declared: ValueInfoProto) -> Array:
    """The inverse of `as_held`."""
    if _DTYPES.get(element_type := declared.type.tensor_type.elem_type) not in FEW_BITS:
        return array
    return array.astype(onnx.helper.tensor_dtype_to_np_dtype(element_type))


def array_of(tensor: TensorProto, model_path: Path | None) -> Array:
    dtype_of(tensor.data_type)
    location = next((x.value for x in tensor.external_data if x.key == "location"), None)
    is_external = onnx.external_data_helper.uses_external_data(tensor)
    if is_external and model_path is None:
        raise ModelError(
            f"'{tensor.name}' has its data in the file {location!r}; pass the model's path instead"
        )
    try:
        if is_external and model_path:
            return _external_array(tensor, model_path)
        return onnx.numpy_helper.to_array(tensor)
    except (OSError, ValueError) as error:
        where = f" from the external file {location!r}" if is_external else ""
        raise ModelError(f"cannot read the data of '{tensor.name}'{where}: {error}") from None


def _external_array(tensor: TensorProto, model_path: Path) -> Array:
    """ONNX's own reader refuses every link, and caches of downloads are made of them."""
    info = onnx.external_data_helper.ExternalDataInfo(tensor)
    file = _external_file(info.location, model_path)
    dtype, count = dtype_of(tensor.data_type), math.prod(tensor.dims)
    bits = FEW_BITS.get(dtype) or 8 * dtypes.size_of(dtype)
    start, wanted, size = info.offset or 0, -(-count * bits // 8), file.stat().st_size
    length = size - start if info.length is None else info.length
    if length != wanted or start + length > size:
        raise ValueError(
            f"its shape takes {wanted} bytes, but it is given {max(length, 0)} from offset {start} "
            f"of a file of {size}"
        )
    if dtype in FEW_BITS:
        data = np.fromfile(file, "uint8", wanted, offset=start).tobytes()
        inside = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data)
        return onnx.numpy_helper.to_array(inside)
    return np.fromfile(file, dtypes.to_numpy(dtype), count, offset=start).reshape(tensor.dims)


def _external_file(location: str, model_path: Path) -> Path:
    """A model from elsewhere must not get to read whatever files its user can."""
    if os.path.isabs(location):
        raise ValueError("its location must be relative to the model's folder")
    file = Path(os.path.realpath(model_path.parent / location, strict=True))
    folders = dict.fromkeys([model_path.parent.resolve(), model_path.resolve().parent])
    if not any(map(file.is_relative_to, folders)):
        raise ValueError(
            f"that is {file}, which is outside {' and '.join(map(str, folders))}; copy or move it "
            "into the model's folder, and refer to it there"
        )
    if not file.is_file():
        raise ValueError(f"{file} is not a regular file")
    return file


def external_files(model: ModelProto, model_path: Path) -> set[Path]:
    """All that it names, in branches and functions too, whether or not they are needed."""
    locations, messages = set[str](), [model]
    while messages:
        if isinstance(message := messages.pop(), TensorProto):
            locations |= {x.value for x in message.external_data if x.key == "location"}
        elif not isinstance(message, ValueInfoProto):
            for field, value in message.ListFields():
                if field.message_type:
                    messages += [value] if isinstance(value, Message) else value
    return {model_path.parent / x for x in locations if isinstance(x, str) and "\0" not in x}


def attribute_value(attribute: AttributeProto, model_path: Path | None) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(plain, value))
        if isinstance(value, TensorProto):
            return array_of(value, model_path)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return plain(onnx.helper.get_attribute_value(attribute))


def label(node: NodeProto) -> str:
    """Many exporters leave nodes unnamed."""
    named = f"'{node.name}'" if node.name else f"that computes '{next(iter(node.output), '')}'"
    return f"{node.op_type} node {named}"


def in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Producers first. ONNX asks for that order, but tools that edit graphs do not keep it."""
    producers: dict[str, int] = {}
    for n, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, n) != n:
                raise ModelError(f"'{name}' is computed twice, the second time by {label(node)}")
    needs = {
        n: [producers[x] for x in reads(node) if x in producers] for n, node in enumerate(nodes)
    }
    try:
        return [nodes[n] for n in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        cycle = " -> ".join(label(nodes[n]) for n in error.args[1][:10])
        raise ModelError(f"the graph has a cycle: {cycle}") from None


def reads(node: NodeProto) -> Iterator[str]:
    """A subgraph may read any value around it, unless it has one of its own by that name."""
    yield from node.input
    for graph in (x.g for x in node.attribute if x.type == AttributeProto.GRAPH):
        own = {x.name for x in graph.input} | {x.name for x in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        read = [*(x for inner in graph.node for x in reads(inner)), *(x.name for x in graph.output)]
        yield from (name for name in read if name not in own)


def needed(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[tuple[NodeProto, set[str]]]:
    """Each node that is not dead, with those of its outputs that are. Neither need be supported."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(filter(None, node.output)):
            kept.append((node, set(node.output) - wanted))
            wanted.update(reads(node))
    return kept[::-1]


def without(node: NodeProto, absent: Collection[str]) -> NodeProto:
    """The node, with these of its inputs and outputs left out."""
    if not any(name in absent for name in (*node.input, *node.output)):
        return node
    copy = NodeProto()
    copy.CopyFrom(node)
    for names in (copy.input, copy.output):
        names[:] = ["" if name in absent else name for name in names]
    return copy


def resolved(node: NodeProto, callers: Mapping[str, AttributeProto]) -> NodeProto:
    """A copy whose attributes have the values of the caller's that they refer to."""
    copy = NodeProto(op_type=node.op_type, domain=node.domain, overload=node.overload)
    copy.input.extend(node.input)
    copy.output.extend(node.output)
    while copy.input and not copy.input[-1]:
        copy.input.pop()
    for attribute in node.attribute:
        source = callers.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is not None:
            copy.attribute.append(source)
            copy.attribute[-1].name = attribute.name
    return copy
