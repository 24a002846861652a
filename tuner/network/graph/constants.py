"""Tensors whose values are known before anything runs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from te.evaluator import evaluate
from te.lang import dtypes
from te.lang.dtypes import Array
from te.lang.shapes import size_variables
from te.lang.tensor import ComputeOp, ConstantOp, Tensor, operations

# A result of up to this many bytes is worth keeping, however small its sources are.
_SMALL = 1 << 16


def value_of(tensor: Tensor | None) -> Array | None:
    return tensor.op.value if tensor is not None and isinstance(tensor.op, ConstantOp) else None


def scalar_of(tensor: Tensor | None) -> float | None:
    """The Python number that a constant of one element is."""
    return None if (value := value_of(tensor)) is None or value.size != 1 else value.item()


def holding(value: Array, name: str) -> Tensor:
    """Like `te.constant`, without the copy, for an array that nobody else will change."""
    value = np.asarray(value, order="C").view()
    value.flags.writeable = False
    return ConstantOp(name, value).output(0)


def folded(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor] | None:
    """The outputs as constants, if the inputs are, and that does not make a model much larger."""
    values = [value for value in map(value_of, inputs) if value is not None]
    if len(values) < len(inputs):
        return None
    ops = operations(tensor.op for tensor in outputs)
    if size_variables(ops) or not all(isinstance(op, ComputeOp | ConstantOp) for op in ops):
        return None
    if sum(map(_bytes, outputs)) > max(_SMALL, sum(value.nbytes for value in values)):
        return None
    results = evaluate(list(outputs), {})
    return [holding(value, tensor.name) for tensor, value in zip(outputs, results, strict=True)]


def _bytes(tensor: Tensor) -> int:
    return math.prod(map(int, tensor.extents)) * dtypes.size_of(tensor.dtype)
