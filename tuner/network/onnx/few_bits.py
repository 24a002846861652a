"""Integers of 4 and of 2 bits, which the language does not have.

Each such value is an int8 or a uint8 tensor, and the importer remembers what it stands for. What
makes one brings its elements into range. A constant is stored packed, and its value is a formula:

    W, of int4[64, 32]    becomes    unpack_fields(a constant of uint8[64, 16], bits=4)

So its range shows in the formula, and the tuner keeps it narrow as it would a user's weights.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import te
from te import ops
from te.errors import ModelError, UnsupportedError
from te.lang import dtypes
from te.lang.dtypes import Array
from te.lang.tensor import Tensor
from te.ops.base import Operand, built_in
from te.ops.formulas import mapped
from tuner.network.graph.constants import folded, holding, value_of
from tuner.network.onnx import schemas
from tuner.network.onnx.operators.blocked import unpack_fields
from tuner.network.onnx.precision import Tensors, is_copy
from tuner.network.onnx.tensors import FEW_BITS, as_held, held_in

# The attribute by which an operator is told to make such a value.
_MAKERS = {"Cast": "to", "QuantizeLinear": "output_dtype"}
_SMALL = 1 << 12  # elements, which are not worth packing


class FewBits:
    def __init__(self) -> None:
        self._dtypes: dict[Tensor, str] = {}

    def dtype_of(self, tensor: Tensor) -> str:
        """As the model has it."""
        return self._dtypes.get(tensor, tensor.dtype)

    def marked(self, tensor: Tensor, dtype: str) -> Tensor:
        """A tensor that stands for one of this dtype."""
        if dtype in FEW_BITS:
            self._dtypes[tensor] = dtype
        return tensor

    def constant(self, array: Array, name: str) -> Tensor:
        if (dtype := array.dtype.name) not in FEW_BITS:
            return holding(array, name)
        bits, held = FEW_BITS[dtype], held_in(dtype)
        if array.size <= _SMALL:
            return self.marked(holding(as_held(array), name), dtype)
        packed = holding(_packed(array.view("uint8"), bits), name)
        return self.marked(unpack_fields(packed, bits, array.shape[-1], held), dtype)

    def results(
        self,
        schema: schemas.Schema,
        inputs: Tensors,
        attributes: dict[str, Any],
        apply: Callable[[Tensors, dict[str, Any]], Tensors],
    ) -> Tensors:
        """Those of a node, which `apply` declares given only dtypes that the language has."""
        value = attributes.get("value")
        if schema.name == "Constant" and value is not None and value.dtype.name in FEW_BITS:
            return [self.constant(value, "constant")]
        for name, given in attributes.items():
            dtype = given.dtype.name if isinstance(given, np.ndarray) else given
            if isinstance(dtype, str) and dtype in FEW_BITS and name != _MAKERS.get(schema.name):
                raise UnsupportedError(f"the dtype {dtype} for the {name} of {schema.name}")

        asked = attributes.get(_MAKERS.get(schema.name, ""))
        tied = schemas.tied_input(schema, 0, inputs)
        dtype = self.dtype_of(tied) if tied else asked
        if asked and asked != dtype and (asked in FEW_BITS or dtype in FEW_BITS):
            raise ModelError(f"{schema.name} is to give {asked}, but its zero point is {dtype}")
        if schema.name in ("Cast", "CastLike"):
            if dtype in FEW_BITS:
                return self._made(cast_to_bits, inputs[:1], dtype)
            [result] = apply(inputs, attributes)  # which must not be taken for its input
            return [ops.cast(result, result.dtype) if result and result in self._dtypes else result]
        if dtype not in FEW_BITS:
            return apply(inputs, attributes)
        if schema.name == "QuantizeLinear":
            held = attributes | {"output_dtype": held_in(dtype)} if asked else attributes
            return self._made(saturate_bits, apply(inputs, held), dtype)
        results = apply(inputs, attributes)
        if not all(value_of(x) is not None or is_copy(x, inputs) for x in results):
            raise UnsupportedError(f"{schema.name} of {dtype}")
        return [x and self.marked(x, dtype) for x in results]

    def _made(self, operator: Callable[..., Tensor], values: Tensors, dtype: str) -> Tensors:
        [x] = values
        assert x is not None
        result = operator(x, dtype)
        return [self.marked((folded([x], [result]) or [result])[0], dtype)]


def _packed(numbers: Array, bits: int) -> Array:
    """Along the last axis, low bits first. Each row starts a byte."""
    count = 8 // bits
    packed = np.zeros((*numbers.shape[:-1], -(-numbers.shape[-1] // count)), "uint8")
    for n in range(count):
        fields = numbers[..., n::count] & (1 << bits) - 1
        packed[..., : fields.shape[-1]] |= fields << n * bits
    return packed


def _least(dtype: str) -> int:
    return 0 if dtype.startswith("u") else -(1 << FEW_BITS[dtype] - 1)


@built_in(is_elementwise=True)
def cast_to_bits(x: Operand, dtype: str) -> Tensor:
    """Integers wrap around. ONNX leaves a float beyond the range open, but its tests expect 0."""
    least, mask = _least(dtype), (1 << FEW_BITS[dtype]) - 1

    def cast(value: Any) -> Any:
        above = value.astype("int32") - least
        if x.dtype in dtypes.FLOATS:
            above = te.if_then_else(above == above & mask, above, -least)
        return ((above & mask) + least).astype(held_in(dtype))

    return mapped(x, cast, "cast")


def saturate_bits(x: Tensor, dtype: str) -> Tensor:
    return ops.clip(x, _least(dtype), _least(dtype) + (1 << FEW_BITS[dtype]) - 1)
