"""What the standard says of its operators: defaults, inputs, and definitions in simpler ones."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Sequence
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto
from onnx.defs import OpSchema

from te.errors import ModelError, UnsupportedError
from te.lang import dtypes
from te.lang.tensor import Tensor
from tuner.network.flow.builder import Type
from tuner.network.onnx.registry import Context, Converter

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


def schema_of(op_type: str, domain: str, opset: int, converter: Converter | None) -> Any:
    """None if the operator is not known in this opset."""
    if converter and converter.types:
        return declared(op_type, domain, converter) if opset else None
    opset = max(opset, _BACKPORTED.get((domain, op_type), 0))
    is_known = onnx.defs.has(op_type, opset, domain)
    return onnx.defs.get_schema(op_type, opset, domain) if is_known else None


@functools.cache
def declared(op_type: str, domain: str, converter: Converter) -> Any:
    """The schema that a converter's signature and `types` amount to."""
    formal, option = OpSchema.FormalParameter, OpSchema.FormalParameterOption
    parameters = inspect.signature(converter.function).parameters.values()
    words, results = (side.split() for side in converter.types.split("->"))
    inputs = [
        formal(x.name, word, param_option=option.Variadic, is_homogeneous=False, min_arity=0)
        if word == "..."
        else formal(
            x.name, word.rstrip("?"), param_option=option.Optional if "?" in word else option.Single
        )
        for x, word in zip((x for x in parameters if x.kind != x.KEYWORD_ONLY), words, strict=True)
    ]
    attributes = [
        OpSchema.Attribute(x.name, _attribute_type(annotation), required=x.default is x.empty)
        for x in parameters
        if x.kind == x.KEYWORD_ONLY and (annotation := converter.parameters[x.name]) is not Context
    ]
    outputs = [formal(f"output {n}", word) for n, word in enumerate(results)]
    types: Any = [(word, [], "") for word in {x.type_str for x in (*inputs, *outputs)}]
    return OpSchema(
        op_type,
        domain,
        1,
        inputs=inputs,
        outputs=outputs,
        type_constraints=types,
        attributes=attributes,
    )


def _attribute_type(annotation: Any) -> Any:
    if annotation not in _ATTRIBUTE_TYPES:  # a literal, or a union with None
        first = typing.get_args(annotation)[0]
        annotation = first if first in _ATTRIBUTE_TYPES else type(first)
    return getattr(OpSchema.AttrType, _ATTRIBUTE_TYPES[annotation])


def defaults(schema: Any) -> list[AttributeProto]:
    return [x.default_value for x in schema.attributes.values() if x.default_value.name]


def has_body(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def body_of(
    node: NodeProto, schema: Any, opset: int, inputs: Sequence[Tensor | None]
) -> FunctionProto:
    """The standard's own definition of an operator, in simpler ones."""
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


def _type_of(tensor: Tensor | None) -> onnx.TypeProto:
    if tensor is None:
        return onnx.TypeProto()
    element = onnx.helper.np_dtype_to_tensor_dtype(dtypes.to_numpy(tensor.dtype))
    return onnx.helper.make_tensor_type_proto(element, [x.value for x in tensor.extents])


def tied_input(schema: Any, position: int, inputs: Sequence[Tensor | None]) -> Tensor | None:
    """The input whose dtype an output has, if the standard says so."""
    wanted = _formal(schema.outputs, position).type_str
    tied = (x for n, x in enumerate(inputs) if x and _formal(schema.inputs, n).type_str == wanted)
    return next(tied, None)


def _formal(parameters: Sequence[Any], position: int) -> Any:
    """The last may be variadic."""
    return parameters[min(position, len(parameters) - 1)]


def check_inputs(node: NodeProto, schema: Any, inputs: Sequence[Tensor | None], place: str) -> None:
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise ModelError(
            f"{place} has {len(inputs)} inputs, expected {[x.name for x in schema.inputs]}"
        )
    same: dict[str, Tensor] = {}
    for n, tensor in enumerate(inputs):
        formal = _formal(schema.inputs, n)
        if tensor is None:
            if formal.option != OpSchema.FormalParameterOption.Optional:
                raise ModelError(f"{place} lacks its input '{formal.name}'")
        elif not formal.is_homogeneous:
            break
        elif (other := same.setdefault(formal.type_str, tensor)).dtype != tensor.dtype:
            raise ModelError(
                f"{place}: '{tensor.name}' is {tensor.dtype}, expected the {other.dtype} of "
                f"'{other.name}'"
            )


def check_kinds(schema: Any, inputs: Sequence[Type | None], place: str) -> None:
    """Each input is a sequence, or a tensor, only if it may be."""
    for n, kind in enumerate(inputs):
        formal = _formal(schema.inputs, n)
        allowed = {name.startswith("seq(") for name in formal.types} or {False}
        if kind and kind.is_sequence not in allowed:
            what = "a sequence" if kind.is_sequence else "a tensor"
            raise ModelError(f"{place}: its input '{formal.name}' cannot be {what}")
        if kind and not (kind.is_plain or kind.is_sequence):
            raise UnsupportedError("an input whose rank depends on data")
