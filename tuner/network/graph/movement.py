"""Rules for operators that move data. None changes a single bit of any result."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from te import ops
from te.evaluator import evaluate
from te.lang import dtypes
from te.lang.expr import Call, Const
from te.lang.tensor import ComputeOp, Tensor
from te.ops.base import BuiltIn
from te.ops.checks import both_ends, same, same_shape
from te.ops.movement import window
from te.walk import postorder
from tuner.network.graph.arithmetic import changed, letters_of
from tuner.network.graph.constants import holding, value_of
from tuner.network.graph.graph import ModelGraph, Node

WIDEST_CONCAT = 48
PERMUTES = ops.transpose, ops.permute
_CONVERSIONS = ops.quantize, ops.dequantize
REARRANGEMENTS = (
    *PERMUTES,
    *(ops.reshape, ops.slice, window, ops.batch_to_space, ops.depth_to_space, ops.space_to_depth),
)


def order_of(permute: Node) -> list[int]:
    """For each axis of the result, the axis of the input."""
    rank = permute.outputs[0].ndim
    given = permute["mapping"] if permute.is_a(ops.permute) else permute["axes"]
    if given is None:
        return list(reversed(range(rank)))
    axes = [axis % rank for axis in (given if isinstance(given, tuple) else [given])]
    return [axes.index(n) for n in range(rank)] if permute.is_a(ops.permute) else axes


def cancel_permutes(graph: ModelGraph, node: Node) -> Tensor | None:
    """Two in a row are one, and one that moves nothing is none."""
    if not node.is_a(*PERMUTES):
        return None
    [x], order = node.inputs, order_of(node)
    if first := graph.producer(x, *PERMUTES):
        [x], order = first.inputs, [order_of(first)[axis] for axis in order]
    return x if order == sorted(order) else ops.transpose(x, order) if first else None


def permute_into_reshape(graph: ModelGraph, node: Node) -> Tensor | None:
    """If the axes that are longer than 1 keep their order, no element moves."""
    if not node.is_a(*PERMUTES):
        return None
    long = [axis for axis in order_of(node) if not same(node.inputs[0].shape[axis], 1)]
    return ops.reshape(node.inputs[0], node.outputs[0].shape) if long == sorted(long) else None


def merge_reshapes(graph: ModelGraph, node: Node) -> Tensor | None:
    if not node.is_a(ops.reshape):
        return None
    first, shape = graph.producer(node.inputs[0], ops.reshape), node.outputs[0].shape
    [x] = (first or node).inputs
    return x if same_shape(x.shape, shape) else ops.reshape(x, shape) if first else None


def hoist_permute_over_elementwise(graph: ModelGraph, node: Node) -> Tensor | None:
    """Upstream it may meet its inverse, or a constant."""
    source = graph.exclusive(node.inputs[0]) if node.is_a(*PERMUTES) else None
    if not source or not _is_elementwise(source):
        return None
    order = order_of(node)
    ranked = [_reshaped(x, [*[1] * (len(order) - x.ndim), *x.shape]) for x in source.inputs]
    return source.applied_to([ops.transpose(x, order) for x in ranked])[0]


def permute_into_product(graph: ModelGraph, node: Node) -> Tensor | None:
    """`a @ b`, where a permute has turned b's rows into columns, reads them as rows instead.

    So attention's keys are stored as they are computed. A product packs its operands anyway.
    """
    if not node.is_a(ops.matmul) or node["transpose_b"] or len(node.inputs) != 2:
        return None
    a, b = node.inputs
    source = graph.exclusive(b)
    while source and _is_elementwise(source):  # such as a scale
        data = [x for x in source.inputs if not all(same(n, 1) for n in x.shape)]
        source = graph.exclusive(data[0]) if len(data) == 1 else None
    if not (source and source.is_a(*PERMUTES) and source.outputs[0].ndim == b.ndim > 1):
        return None
    *batch, rows, columns = range(b.ndim)
    if order_of(source)[rows] != columns or a is b:
        return None
    return changed(node, [a, ops.transpose(b, [*batch, columns, rows])], transpose_b=True)


def fold_permute_into_constant(graph: ModelGraph, node: Node) -> Tensor | None:
    """Quantized weights stay quantized, and the axis of their scales moves along."""
    if not node.is_a(*PERMUTES) or not (source := graph.producer(node.inputs[0], ops.dequantize)):
        return None
    if (value := value_of(source.inputs[0])) is None:
        return None
    old, order = source["quantization"], order_of(node)
    axis = None if old.axis is None else order.index(old.axis % value.ndim)
    new = ops.Quantization(old.scales, old.zero_points, axis, symmetric=old.symmetric)
    return ops.dequantize(
        holding(value.transpose(order), source.inputs[0].name), new, source["dtype"]
    )


def split_wide_concat(graph: ModelGraph, node: Node) -> Tensor | None:
    """The time to compile one kernel grows faster than the number of its parts."""
    if not node.is_a(ops.concat) or len(node.inputs) <= WIDEST_CONCAT:
        return None
    starts = range(0, len(node.inputs), WIDEST_CONCAT)
    parts = [ops.concat(node.inputs[n : n + WIDEST_CONCAT], node["axis"]) for n in starts]
    return ops.concat(parts, node["axis"])


def move_quantized_values(graph: ModelGraph, node: Node) -> Tensor | None:
    """Dequantizing, selecting, and quantizing just as before, is selecting among the integers.

    Where there are several parts, as in a concat, those with other scales are requantized first.
    """
    if not node.is_a(ops.quantize):
        return None
    if source := graph.producer(node.inputs[0], ops.dequantize):
        return source.inputs[0] if _undoes(node, source) else None
    move = graph.exclusive(node.inputs[0])
    if not (move and _is_per_tensor(node) and only_selects(move)):
        return None
    reals = [x for x in move.inputs if x.dtype in dtypes.FLOATS]
    sources = [x for real in reals if (x := graph.producer(real, ops.dequantize))]
    if not sources or len(sources) < len(reals) or len({x.dtype for x in reals}) > 1:
        return None
    if not all(map(_is_per_tensor, sources)) or (len(reals) == 1 and not _undoes(node, *sources)):
        return None
    inputs = [node.applied_to([x])[0] if x in reals else x for x in move.inputs]
    if not move.is_a(ops.pad):
        return move.applied_to(inputs)[0]
    filler = holding(np.array(move["value"], dtypes.to_numpy(reals[0].dtype)), "value")
    value = evaluate(node.applied_to([filler])[0]).item()
    return ops.pad(inputs[0], move["padding"], move["mode"], value)


def batch_to_space_into_depth_to_space(graph: ModelGraph, node: Node) -> Tensor | None:
    """If S swaps batch and channels, `batch_to_space(S(x))` is `S(depth_to_space(x))`, cropped.

    The other rules remove that last S, if it moves nothing or another follows. The values may be
    requantized before the blocks move or after, but not both.
    """
    if not node.is_a(ops.batch_to_space):
        return None
    x, conversions = node.inputs[0], list[Node]()
    while (step := graph.exclusive(x, *_CONVERSIONS)) and _is_per_tensor(step):
        x, conversions = step.inputs[0], [step, *conversions]
    layout = letters_of(node)
    if not (permute := graph.producer(x, *PERMUTES)) or not layout.isupper():
        return None
    swap = [layout.index({"N": "C", "C": "N"}.get(letter, letter)) for letter in layout]
    is_requantized = any(step.is_a(ops.quantize) for step in conversions)
    if order_of(permute) != swap or (is_requantized and _is_requantized(graph, node.outputs[0])):
        return None
    y = ops.transpose(ops.depth_to_space(permute.inputs[0], node["block"], layout=layout), swap)
    axes = [layout.index(letter) for letter in "DHWL" if letter in layout]
    crops = both_ends("crops", node["crops"], len(axes))
    if any(map(any, crops)):
        y = ops.slice(y, [first for first, _ in crops], [-last or None for _, last in crops], axes)
    for step in conversions:
        [y] = step.applied_to([y])
    return y if same_shape(y.shape, node.outputs[0].shape) else None


def only_selects(node: Node) -> bool:
    """Whether each result is one of its operands' elements, even if those are rounded first."""
    if not isinstance(node.operator, BuiltIn) or len(node.outputs) > 1:
        return False
    if node.is_a(ops.where):
        return node.inputs[0].dtype == "bool" and len(node.inputs) == 3
    if node.is_a(ops.pad, ops.max_pool, ops.global_max_pool, ops.reduce_max, ops.reduce_min):
        return str(node["layout"]).isupper() or node["layout"] is None
    return all(
        isinstance(op, ComputeOp) and op.is_copy and not _fills(op) for op in node.operations
    )


def _fills(copy: ComputeOp) -> bool:
    """Whether any of its elements is a number."""
    choices = postorder(copy.body, lambda x: x.operands[1:] if isinstance(x, Call) else ())
    return any(isinstance(x, Const) for x in choices)


def _is_requantized(graph: ModelGraph, tensor: Tensor) -> bool:
    reals = [tensor, *(x.outputs[0] for x in graph.users(tensor) if x.is_a(ops.dequantize))]
    return any(user.is_a(ops.quantize) for real in reals for user in graph.users(real))


def _undoes(quantize: Node, dequantize: Node) -> bool:
    """Only float32 and float64 hold every 16-bit integer, and no scale may leave their range."""
    a, b = quantize["quantization"], dequantize["quantization"]
    [integers], [reals] = dequantize.inputs, dequantize.outputs
    return (
        (a.scales, a.zero_points, a.axis) == (b.scales, b.zero_points, b.axis)
        and quantize.outputs[0].dtype == integers.dtype != "int32"
        and reals.dtype in ("float32", "float64")
        and 1e-30 < min(a.scales) <= max(a.scales) < 1e30
    )


def _is_per_tensor(conversion: Node) -> bool:
    return not conversion["quantization"].is_per_axis


def _is_elementwise(node: Node) -> bool:
    is_marked = isinstance(node.operator, BuiltIn) and node.operator.is_elementwise
    return is_marked or (node.is_a(*_CONVERSIONS) and _is_per_tensor(node))


def _reshaped(x: Tensor, shape: Sequence[object]) -> Tensor:
    return x if len(shape) == x.ndim else ops.reshape(x, shape)
