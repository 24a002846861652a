"""The conversion of 16-bit floats to float32, which belongs to whatever reads its result.

Unlike a cast, it is not folded into a constant, and is repeated in each layer that needs it. So
weights, and the tensors between layers, keep their 16 bits.
"""

from __future__ import annotations

from te import ops
from te.lang.tensor import Tensor
from te.ops.base import Operand, built_in
from te.ops.formulas import mapped, wide
from tuner.network.graph.graph import ModelGraph, Node


@built_in(is_elementwise=True)
def widen(x: Operand) -> Tensor:
    return mapped(x, wide, x.name)


def before_widening(graph: ModelGraph, tensor: Tensor) -> Tensor:
    """The 16-bit tensor that this one was widened from, or else itself."""
    node = graph.producer(tensor, widen)
    return node.inputs[0] if node else tensor


def is_widening(node: Node) -> bool:
    """Quantized values stay narrow between layers in the same way."""
    return node.is_a(widen) or (node.is_a(ops.dequantize) and node.inputs[0].dtype != "int32")
