"""Value numbering, so that what a model computes again and again is converted once.

Exporters spell out each shape where it is needed, and most of a Transformer's nodes do just that:

    a = Gather(Shape(q), Constant(0))    b = Gather(Shape(k), Constant(0))

Nodes with the same operator, attributes and inputs get the very same results, so the two constants
are one tensor. `Shape` looks only at extents, so the two shapes are one too, and then `b` is `a`.
Equal lists of integers become one, however they were computed.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from te.lang.tensor import Tensor
from te.ops.base import hashable
from tuner.network.flow.builder import Flow
from tuner.network.graph.constants import value_of
from tuner.network.onnx.messages import AttributeProto, NodeProto
from tuner.network.onnx.precision import Tensors

_READ_NO_ELEMENT = ("Shape", "Size")
_COMPARED_BYTES = 256


class ValueNumbering:
    def __init__(self) -> None:
        self._results: dict[Hashable, Tensors] = {}
        self._integers: dict[Hashable, Tensor] = {}

    def key(
        self, node: NodeProto, outputs: Sequence[str], inputs: Tensors, is_pure: bool, flow: Flow
    ) -> Hashable:
        """Equal for nodes that have the same results, or None. `outputs` has unused ones too."""
        attributes = node.attribute[:]
        if any(x.type == AttributeProto.GRAPH for x in attributes):  # which reads more than inputs
            return None
        settings = tuple([x.SerializeToString() for x in attributes if is_pure])
        if not is_pure or not all(inputs) or sum(map(len, settings)) > _COMPARED_BYTES:
            return tuple(outputs), *inputs
        wanted = tuple(map(bool, (*outputs, *node.output[:])))
        if node.op_type in _READ_NO_ELEMENT:
            return node.op_type, settings, wanted, *map(flow.type_of, filter(None, inputs))
        return node.op_type, settings, wanted, *inputs

    def results(self, key: Hashable) -> Tensors | None:
        return self._results.get(key)

    def add(self, key: Hashable, results: Tensors) -> Tensors:
        """Gives the tensors to use for them."""
        self._results[key] = [x and self._first_equal(x) for x in results]
        return self._results[key]

    def keep_only_constants(self) -> None:
        entries = self._results.items()
        self._results = {k: x for k, x in entries if all(value_of(y) is not None for y in x)}

    def _first_equal(self, x: Tensor) -> Tensor:
        if x.dtype != "int64" or (value := value_of(x)) is None or value.nbytes > _COMPARED_BYTES:
            return x
        return self._integers.setdefault(hashable(value), x)
