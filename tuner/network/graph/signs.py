"""Quantized activations in the signedness that the device's instructions take.

Adding 128 to an int8 and to its zero point gives a uint8 that stands for the same number. So where
only the engine sees a tensor, it may be either:

    int8:   quantize(x, zero=-128)  ->  max_pool  ->  integer_conv(x_zero=-128)
    uint8:  quantize(x, zero=0)     ->  max_pool  ->  integer_conv(x_zero=0)

Otherwise each product would first copy its input, to flip the signs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from te import ops
from te.lang import dtypes
from te.lang.tensor import Tensor
from te.ops.base import BuiltIn
from tuner.network.graph.arithmetic import changed
from tuner.network.graph.constants import value_of
from tuner.network.graph.graph import ModelGraph, Node
from tuner.network.graph.integers import BYTES, PRODUCTS, as_zero, saturate
from tuner.network.graph.movement import only_selects

# The parameter that holds the zero point of each operand.
_ZERO_OF = {"a": "a_zero", "b": "b_zero", "x": "x_zero", "weights": "w_zero"}


def change_signs(graph: ModelGraph, dtype: str) -> list[str]:
    """Give this dtype to all the bytes that can take it, and return their names."""
    nodes, new = graph.nodes, dict[Tensor, Tensor]()
    chosen = _changeable(graph, nodes, BYTES[1 - BYTES.index(dtype)])
    for node in (x for x in nodes if not chosen.isdisjoint([*x.inputs, *x.outputs])):
        [old] = node.outputs
        new[old] = _declared_again(node, [new[x] if x in chosen else x for x in node.inputs], dtype)
        new[old].name = old.name
        if old not in chosen:
            graph.replace({old: new[old]})
    return [tensor.name for tensor in new if tensor in chosen]


def _changeable(graph: ModelGraph, nodes: Sequence[Node], dtype: str) -> set[Tensor]:
    """What selects among bytes ties its operands and its result together."""
    made = [node.outputs[0] for node in nodes if node.outputs[0].dtype == dtype]
    chosen = set(made) - set(graph.outputs)
    pending = list(nodes)
    while pending:
        node = pending.pop()
        own = {x for x in (*node.inputs, *node.outputs) if x.dtype == dtype}
        if own.isdisjoint(chosen) or _converts(node) or (own <= chosen and _passes_on(node)):
            continue
        for tensor in own & chosen:
            chosen.remove(tensor)
            pending += [*graph.users(tensor), *filter(None, [graph.producer(tensor)])]
    return chosen


def _converts(node: Node) -> bool:
    """Whether it makes or takes bytes by zero points that are known."""
    if node.is_a(saturate, *PRODUCTS):
        zeros = node.inputs[1 if node.is_a(saturate) else 2 :]
        return all(value_of(x) is not None for x in zeros)
    return node.is_a(ops.quantize, ops.dequantize)


def _passes_on(node: Node) -> bool:
    """Its first operand is data. Another of the same dtype could be indices."""
    is_data = node.is_a(ops.concat) or all(x.dtype not in BYTES for x in node.inputs[1:])
    return only_selects(node) and is_data and node.inputs[0].dtype == node.outputs[0].dtype


def _declared_again(node: Node, inputs: Sequence[Tensor], dtype: str) -> Tensor:
    operator = node.operator
    assert isinstance(operator, BuiltIn)
    shift = 128 if dtype == "uint8" else -128
    if node.is_a(ops.quantize, ops.dequantize):
        old = node["quantization"]
        zeros = [zero + shift for zero in old.zero_points]
        moved = ops.Quantization(old.scales, zeros, old.axis, symmetric=False)
        result = dtype if node.is_a(ops.quantize) else node["dtype"]
        return changed(node, inputs, quantization=moved, dtype=result)
    if node.is_a(ops.pad):
        return changed(node, inputs, value=int(node["value"]) + shift)
    if not node.is_a(saturate, *PRODUCTS):
        return node.applied_to(inputs)[0]
    arguments: dict[str, Any] = {
        **operator.settings,
        **dict(zip(operator.roles, inputs, strict=True)),
    }
    pairs = zip(operator.roles, inputs, node.inputs, strict=True)
    names = [_ZERO_OF[role] for role, x, before in pairs if x is not before]
    if node.is_a(saturate):
        names, arguments["dtype"] = ["zero"], dtype
    for name in names:
        zero = value_of(x) if isinstance(x := arguments[name], Tensor) else x
        arguments[name] = as_zero((np.asarray(zero, int) + shift).astype(dtypes.to_numpy(dtype)))
    [function] = (x for x in (saturate, *PRODUCTS) if node.is_a(x))
    return function(**arguments)
