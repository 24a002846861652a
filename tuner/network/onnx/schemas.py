"""What the standard says of its operators: defaults, inputs, and definitions in simpler ones.

The onnx package knows all that, but is slow to import (see `messages`). So the schemas of the
operators that have converters are kept in schemas.json, which scripts/tabulate_schemas.py writes.
Only a model with some other operator needs the package.
"""

from __future__ import annotations

import functools
import inspect
import json
import typing
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from targets import host
from targets.sources import read_source
from te.errors import ModelError, UnsupportedError
from te.lang import dtypes
from te.lang.tensor import Tensor
from tuner.network.flow.builder import Type
from tuner.network.onnx import protos
from tuner.network.onnx.messages import AttributeProto, FunctionProto, NodeProto, TypeProto
from tuner.network.onnx.registry import CONVERTERS, Context, Converter
from tuner.network.onnx.tensors import Data

OPSETS = range(7, 30)
_ATTRIBUTE_TYPES = {
    int: "INT",
    float: "FLOAT",
    str: "STRING",
    tuple[int, ...]: "INTS",
    tuple[float, ...]: "FLOATS",
    tuple[str, ...]: "STRINGS",
}
# ONNX Runtime's optimizers write these in any opset, and not only from the one that added them.
_BACKPORTED = {("", "LayerNormalization"): 17}
_ANY_NUMBER = 2**31 - 1


class Formal(NamedTuple):
    """An input of an operator. Those of one `type` have one dtype, if they are homogeneous."""

    name: str
    type: str
    is_optional: bool = False
    is_homogeneous: bool = True
    kinds: Sequence[str] = ("tensor",)
    """Whether it may be a "tensor", a "sequence" or both."""


class Attribute(NamedTuple):
    """`type` is a name in `AttributeProto.AttributeType`."""

    type: str
    is_required: bool = False
    default: Any = None


class Schema(NamedTuple):
    """One version of an operator. Its last input and its last output may be variadic."""

    name: str
    min_inputs: int
    max_inputs: int
    inputs: Sequence[Formal]
    output_types: Sequence[str]
    attributes: Mapping[str, Attribute]

    def input_at(self, position: int) -> Formal:
        return self.inputs[min(position, len(self.inputs) - 1)]


@functools.lru_cache(maxsize=1024)
def schema_of(op_type: str, domain: str, opset: int, converter: Converter | None) -> Schema | None:
    """None if this opset lacks the operator, or it has neither a converter nor a body."""
    if converter and converter.types:
        return declared(op_type, converter) if opset else None
    opset = max(opset, _BACKPORTED.get((domain, op_type), 0))
    if converter and not domain and opset in OPSETS and op_type in _table():
        versions = [row for since, row in _table()[op_type].items() if int(since) <= opset]
        return _from_row(op_type, *versions[-1]) if versions else None
    found = _in_package(op_type, domain, opset)
    if found and (converter or found.has_function or found.has_context_dependent_function):
        return _described(found)
    return None


def tabulated() -> dict[str, dict[int, Sequence[Any]]]:
    """For each operator with a converter, a row for each opset in which its schema changes."""
    table: dict[str, dict[int, Sequence[Any]]] = {}
    for name in sorted(x for x, converter in CONVERTERS.items() if not converter.types):
        for opset in OPSETS:
            if found := _in_package(name, "", opset):
                rows, row = table.setdefault(name, {}), _described(found)[1:]
                if not rows or rows[max(rows)] != row:
                    rows[opset] = row
    return table


@functools.cache
def _table() -> Any:
    return json.loads(read_source(__package__, "schemas.json"))


def _from_row(name: str, least: int, most: int, inputs: Any, outputs: Any, own: Any) -> Schema:
    attributes = {
        key: Attribute(kind, is_required, tuple(default) if isinstance(default, list) else default)
        for key, (kind, is_required, default) in own.items()
    }
    return Schema(name, least, most, [Formal(*x) for x in inputs], outputs, attributes)


def _in_package(op_type: str, domain: str, opset: int) -> Any:
    with host.importing:
        from onnx import defs

    return defs.get_schema(op_type, opset, domain) if defs.has(op_type, opset, domain) else None


def _described(schema: Any) -> Schema:
    def formal(x: Any) -> Formal:
        kinds = sorted({"sequence" if name.startswith("seq(") else "tensor" for name in x.types})
        is_optional = x.option.name == "Optional"
        return Formal(x.name, x.type_str, is_optional, x.is_homogeneous, kinds or ["tensor"])

    def attribute(x: Any) -> Attribute:
        default = protos.attribute_value(x.default_value, Data(None))
        return Attribute(x.type.name, x.required, default)

    inputs, outputs = list(map(formal, schema.inputs)), [x.type_str for x in schema.outputs]
    attributes = {name: attribute(x) for name, x in sorted(schema.attributes.items())}
    return Schema(schema.name, schema.min_input, schema.max_input, inputs, outputs, attributes)


def declared(op_type: str, converter: Converter) -> Schema:
    """The schema that a converter's signature and `types` amount to."""
    parameters = inspect.signature(converter.function).parameters.values()
    words, outputs = (side.split() for side in converter.types.split("->"))
    inputs = [
        Formal(x.name, word.rstrip("?"), is_optional="?" in word, is_homogeneous=word != "...")
        for x, word in zip((x for x in parameters if x.kind != x.KEYWORD_ONLY), words, strict=True)
    ]
    attributes = {
        x.name: Attribute(_attribute_type(annotation), is_required=x.default is x.empty)
        for x in parameters
        if x.kind == x.KEYWORD_ONLY and (annotation := converter.parameters[x.name]) is not Context
    }
    required = (n for n, word in enumerate(words, 1) if word != "..." and "?" not in word)
    most = _ANY_NUMBER if "..." in words else len(words)
    return Schema(op_type, max(required, default=0), most, inputs, outputs, attributes)


def _attribute_type(annotation: Any) -> str:
    if annotation not in _ATTRIBUTE_TYPES:  # a literal, or a union with None
        first = typing.get_args(annotation)[0]
        annotation = first if first in _ATTRIBUTE_TYPES else type(first)
    return _ATTRIBUTE_TYPES[annotation]


def body_of(
    node: NodeProto, domain: str, opset: int, inputs: Sequence[Tensor | None]
) -> FunctionProto:
    """The standard's own definition of an operator, in simpler ones. The node gets its defaults."""
    schema, given = _in_package(node.op_type, domain, opset), {x.name for x in node.attribute}
    defaults: list[AttributeProto] = [x.default_value for x in schema.attributes.values()]
    node.attribute.extend(x for x in defaults if x.name and x.name not in given)
    fixed, dependent = (
        schema.function_opset_versions,
        schema.context_dependent_function_opset_versions,
    )
    version = max(
        (x for x in (*fixed, *dependent) if x <= opset), default=min([*fixed, *dependent])
    )
    if version in fixed:
        body = schema.get_function_with_opset_version(version)
    else:
        types = [_type_of(tensor).SerializeToString() for tensor in inputs]
        body = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), types
        )
    if not body:
        raise UnsupportedError(f"this form of {node.op_type}, which the standard does not expand")
    function: FunctionProto = FunctionProto.FromString(body)
    return function


def _type_of(tensor: Tensor | None) -> TypeProto:
    from onnx import helper

    if tensor is None:
        return TypeProto()
    element = helper.np_dtype_to_tensor_dtype(dtypes.to_numpy(tensor.dtype))
    return helper.make_tensor_type_proto(element, [x.value for x in tensor.extents])


def tied_input(schema: Schema, position: int, inputs: Sequence[Tensor | None]) -> Tensor | None:
    """The input whose dtype an output has, if the standard says so."""
    wanted = schema.output_types[min(position, len(schema.output_types) - 1)]
    return next((x for n, x in enumerate(inputs) if x and schema.input_at(n).type == wanted), None)


def check_inputs(schema: Schema, inputs: Sequence[Tensor | None], place: str) -> None:
    if not schema.min_inputs <= len(inputs) <= schema.max_inputs:
        raise ModelError(
            f"{place} has {len(inputs)} inputs, expected {[x.name for x in schema.inputs]}"
        )
    same: dict[str, Tensor] = {}
    for n, tensor in enumerate(inputs):
        formal = schema.input_at(n)
        if tensor is None:
            if not formal.is_optional:
                raise ModelError(f"{place} lacks its input '{formal.name}'")
        elif not formal.is_homogeneous:
            break
        elif (other := same.setdefault(formal.type, tensor)).dtype != tensor.dtype:
            raise ModelError(
                f"{place}: '{tensor.name}' is {tensor.dtype}, expected the {other.dtype} of "
                f"'{other.name}'"
            )


def check_kinds(schema: Schema, inputs: Sequence[Type | None], place: str) -> None:
    """Each input is a sequence, or a tensor, only if it may be."""
    for n, kind in enumerate(inputs):
        if kind is None:
            continue
        formal, what = schema.input_at(n), "sequence" if kind.is_sequence else "tensor"
        if what not in formal.kinds:
            raise ModelError(f"{place}: its input '{formal.name}' cannot be a {what}")
        if not (kind.is_plain or kind.is_sequence):
            raise UnsupportedError("an input whose rank depends on data")
