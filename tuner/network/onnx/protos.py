"""Files and protobuf messages as Python values, and nodes as the importer wants them."""

from __future__ import annotations

import graphlib
import os
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError, Message

from te.errors import ModelError
from tuner.network.onnx import tensors, wire
from tuner.network.onnx.messages import (
    AttributeProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
)

# The field that has the value of an attribute of each type.
_ONE = {"FLOAT": "f", "INT": "i", "STRING": "s", "TENSOR": "t", "GRAPH": "g", "TYPE_PROTO": "tp"}
_FIELDS = {x: _ONE.get(name, name.lower()) for name, x in AttributeProto.AttributeType.items() if x}


@dataclass(frozen=True)
class Loaded:
    """A model, and the file that it came from, beside which its external data is.

    `weights` has the raw data that was cut out of the graph's initializers, by their positions.
    """

    model: ModelProto
    path: Path | None
    weights: Mapping[int, memoryview] = field(default_factory=dict)

    def snapshot(self) -> Loaded:
        """A copy that stays as it is, whatever becomes of the caller's message or file."""
        (model := ModelProto()).CopyFrom(self.model)
        return Loaded(model, self.path, {n: memoryview(bytes(x)) for n, x in self.weights.items()})


def load(source: Any) -> Loaded:
    """From a path, bytes or a message. A file is mapped, so the result is not for keeping."""
    if isinstance(source, Loaded):
        return source
    if not isinstance(source, ModelProto | bytes | str | os.PathLike):
        raise ModelError(f"expected an ONNX model, its path or a list of tensors, got {source!r}")
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    what, weights = path or "the model", dict[int, memoryview]()
    try:
        if isinstance(source, ModelProto):
            model = source
        else:
            data = (
                memoryview(source) if isinstance(source, bytes) else tensors.contents(Path(source))
            )
            rest, weights = wire.without_weights(data)
            model = ModelProto.FromString(bytes(rest))
    except OSError as error:
        raise ModelError(f"cannot read {what}: {error.strerror}") from None
    except DecodeError:
        raise ModelError(f"{what} is not an ONNX model, or is truncated or damaged") from None
    if not model.graph.output or not model.opset_import:
        missing = "opset" if model.graph.output else "graph with outputs"
        raise ModelError(f"{what} has no {missing}: it is truncated, or is not an ONNX model")
    return Loaded(model, path.absolute() if path else None, weights)


def external_files(model: ModelProto, model_path: Path) -> set[Path]:
    """All that it names, in branches and functions too, whether or not they are needed."""
    locations, messages = set[str](), [model]
    while messages:
        if isinstance(message := messages.pop(), TensorProto):
            locations |= {x.value for x in message.external_data if x.key == "location"}
        elif not isinstance(message, ValueInfoProto):
            for descriptor, value in message.ListFields():
                if descriptor.message_type:
                    messages += [value] if isinstance(value, Message) else value
    return {model_path.parent / x for x in locations if isinstance(x, str) and "\0" not in x}


def attribute_value(attribute: AttributeProto, data: tensors.Data) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, TensorProto):
            return data.array(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    if attribute.ref_attr_name:
        raise ModelError(f"attribute '{attribute.name}' refers to another, outside any function")
    value = getattr(attribute, name) if (name := _FIELDS.get(attribute.type)) else None
    is_one = isinstance(value, int | float | bytes | Message | None)
    return plain(value) if is_one else tuple(map(plain, value or ()))


def label(node: NodeProto) -> str:
    """Many exporters leave nodes unnamed."""
    named = f"'{node.name}'" if node.name else f"that computes '{next(iter(node.output), '')}'"
    return f"{node.op_type} node {named}"


def needed(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[tuple[NodeProto, set[str]]]:
    """Each node that is not dead, with those of its outputs that are. Producers come first.

    ONNX asks for that order, but tools that edit graphs do not keep it.
    """
    nodes = list(nodes)
    read, written = list(map(reads, nodes)), [node.output[:] for node in nodes]
    producers: dict[str, int] = {}
    for n, names in enumerate(written):
        for name in filter(None, names):
            if producers.setdefault(name, n) != n:
                raise ModelError(
                    f"'{name}' is computed twice, the second time by {label(nodes[n])}"
                )
    needs = {n: [producers[x] for x in names if x in producers] for n, names in enumerate(read)}
    try:
        order = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(label(nodes[n]) for n in error.args[1][:10])
        raise ModelError(f"the graph has a cycle: {cycle}") from None
    wanted, kept = set(outputs), []
    for n in reversed(order):
        if not wanted.isdisjoint(filter(None, written[n])):
            kept.append((nodes[n], set(written[n]) - wanted))
            wanted.update(read[n])
    return kept[::-1]


def reads(node: NodeProto) -> list[str]:
    """A subgraph may read any value around it, unless it has one of its own by that name."""
    names: list[str] = node.input[:]
    for graph in [x.g for x in node.attribute[:] if x.type == AttributeProto.GRAPH]:
        own = {x.name for x in graph.input} | {x.name for x in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        read = [*(x for inner in graph.node for x in reads(inner)), *(x.name for x in graph.output)]
        names += [name for name in read if name not in own]
    return names


def without(node: NodeProto, absent: Set[str]) -> NodeProto:
    """The node, with these of its inputs and outputs left out."""
    if not absent or absent.isdisjoint([*node.input, *node.output]):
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
