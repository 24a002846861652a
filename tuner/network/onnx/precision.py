"""16-bit floats are computed in float32, and rounded only where a model needs the 16 bits.

Every value has the dtype that the model gives it, but a computed one is a cast of a float32 tensor,
and arithmetic reads that instead. So `q = Mul(x, x)`, `y = Sqrt(q)` in float16 becomes

    x32 = widen(x)    q32 = x32 * x32    q = cast(q32)
                      y32 = sqrt(q32)    y = cast(y32)

where `q` is dead unless an output, a custom operator or one of `_AS_DECLARED` reads it. ONNX
Runtime does much the same on a CPU. It is settled here, so no answer depends on what is fused.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from te import ops
from te.lang import dtypes
from te.lang.tensor import ComputeOp, Tensor
from te.operator.graph import reached_without
from tuner.network.graph.constants import folded, value_of
from tuner.network.graph.widening import widen
from tuner.network.onnx import schemas

# None stands for an input or an output that is left out.
Tensors = Sequence[Tensor | None]

# The 16 bits are part of what these mean, or they look at no element.
_AS_DECLARED = {
    *("QuantizeLinear", "DequantizeLinear", "QLinearMatMul", "IsInf", "Range", "BitCast"),
    *("EyeLike", "Shape", "Size", "OptionalGetElement", "OptionalHasElement"),
    *("RandomNormalLike", "RandomUniformLike", "Bernoulli"),
    *("If", "Loop", "Scan", "SplitToSequence", "ConcatFromSequence", "SequenceAt"),
    *("SequenceConstruct", "SequenceInsert", "SequenceErase", "SequenceLength"),
}
_CASTS = {"Cast", "CastLike"}


class Precision:
    def __init__(self) -> None:
        self._unrounded: dict[Tensor, Tensor] = {}
        self._widened: dict[Tensor, Tensor] = {}

    def unrounded(self, tensor: Tensor) -> Tensor:
        """What a value is a rounding of, or else itself."""
        return self._unrounded.get(tensor, tensor)

    def results(
        self, schema: schemas.Schema, inputs: Tensors, apply: Callable[[Tensors], Tensors]
    ) -> Tensors:
        """Those of a standard operator, which `apply` declares on inputs of any float dtype."""
        if schema.name in _AS_DECLARED or not any(x and x.dtype in dtypes.HALVES for x in inputs):
            return apply(inputs)
        wide = [x and self._wide(x) for x in inputs]
        sources = [self.unrounded(x) for x in inputs if x]
        if schema.name in _CASTS:
            # A cast to the dtype that a value has already asks for nothing.
            [same] = apply(inputs)
            return [same] if same is inputs[0] else _fold(sources, apply([wide[0], *inputs[1:]]))
        exact = apply(wide)
        halves = {
            n: tied.dtype
            for n, x in enumerate(exact)
            if x and (tied := _tied(schema, n, inputs)) and tied.dtype in dtypes.HALVES
        }
        # What only moves is moved in 16 bits too, for the readers that want those.
        copies = {n for n in halves if is_copy(exact[n], wide)}
        moved = apply(inputs) if copies else []
        is_rounded = any(x in self._unrounded for x in inputs)
        results = list(exact if copies and not is_rounded else _fold(sources, exact))
        for n, dtype in halves.items():
            value = results[n]
            assert value
            results[n] = result = moved[n] if n in copies else _rounded(value, dtype)
            if result and (is_rounded or n not in copies) and not _are_equal(result, value):
                self._unrounded[result] = value
        return results

    def _wide(self, x: Tensor) -> Tensor:
        if x.dtype not in dtypes.HALVES or x in self._unrounded:
            return self.unrounded(x)
        if x not in self._widened:
            # Converters look for numbers, such as an exponent of 2. Weights stay as they are.
            value, wide = value_of(x), widen(x)
            is_number = value is not None and value.size == 1
            [self._widened[x]] = (is_number and folded([x], [wide])) or [wide]
        return self._widened[x]


def _tied(schema: schemas.Schema, position: int, inputs: Tensors) -> Tensor | None:
    """The input whose dtype an output has. The first stands in for one that is left out."""
    stand_ins = [inputs[0]] * len(schema.inputs)
    return schemas.tied_input(schema, position, inputs) or schemas.tied_input(
        schema, position, stand_ins
    )


def _fold(sources: Sequence[Tensor], results: Tensors) -> Tensors:
    """Widening has hidden from a converter that its inputs are constants."""
    computed = [x for x in results if x and value_of(x) is None]
    values = dict(zip(computed, folded(sources, computed) or computed, strict=True))
    return [x and values.get(x, x) for x in results]


def _rounded(x: Tensor, dtype: str) -> Tensor:
    result = ops.cast(x, dtype)
    return (folded([x], [result]) or [result])[0]


def is_copy(result: Tensor | None, inputs: Tensors) -> bool:
    between = reached_without([result] if result else [], [x for x in inputs if x])
    return all(isinstance(op, ComputeOp) and op.is_copy for op in between)


def _are_equal(a: Tensor, b: Tensor) -> bool:
    first, second = value_of(a), value_of(b)
    return first is not None and second is not None and np.array_equal(first, second)
