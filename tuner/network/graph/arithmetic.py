"""Rules that fold one operator into another."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import te
from te import ops
from te.lang import dtypes
from te.lang.tensor import Tensor
from te.ops.base import BuiltIn
from te.ops.checks import both_ends, distinct_axes, per_axis
from te.ops.movement import padding_ends
from tuner.network.graph.constants import holding, scalar_of, value_of
from tuner.network.graph.graph import ModelGraph, Node
from tuner.network.graph.integers import integer_conv
from tuner.network.graph.widening import before_widening, widen

_FLOAT_CONVOLUTIONS = ops.conv, ops.depthwise_conv


def pad_into_convolution(graph: ModelGraph, node: Node) -> Tensor | None:
    """The padding must stand for zero, which for quantized values is their zero point."""
    if node.is_a(integer_conv):
        zero = node["x_zero"] if node["x_zero"] is not None else scalar_of(node.inputs[2])
        return None if zero is None else _with_padding(graph, node, zero)
    if not node.is_a(ops.quantized_conv, *_FLOAT_CONVOLUTIONS):
        return None
    quantization = node["input_quantization"]
    return _with_padding(graph, node, quantization.zero_points[0] if quantization else 0)


def pad_into_max_pool(graph: ModelGraph, node: Node) -> Tensor | None:
    """Indices would count the padding, and `ceil_mode` drops windows that start in it."""
    if not node.is_a(ops.max_pool) or node["ceil_mode"] or node["return_indices"]:
        return None
    return _with_padding(graph, node, te.min_value(node.inputs[0].dtype).value)  # type: ignore[attr-defined]


def pad_into_summing_pool(graph: ModelGraph, node: Node) -> Tensor | None:
    """An average then counts its padding, so it must have counted what it had."""
    if not node.is_a(ops.average_pool, ops.lp_pool) or node["ceil_mode"]:
        return None
    if node.is_a(ops.lp_pool):
        return _with_padding(graph, node, 0)
    is_padded = any(map(any, _own_padding(node) or ()))
    if is_padded and not node["count_include_pad"]:
        return None
    return _with_padding(graph, node, 0, count_include_pad=True)


def batch_norm_into_convolution(graph: ModelGraph, node: Node) -> Tensor | None:
    """Each filter is scaled, and its bias shifted."""
    conv = (
        graph.exclusive(node.inputs[0], *_FLOAT_CONVOLUTIONS) if node.is_a(ops.batch_norm) else None
    )
    if not conv or letters_of(conv) != letters_of(node) or not letters_of(conv).isupper():
        return None
    parameters = [before_widening(graph, x) for x in (*node.inputs[1:], *conv.inputs[1:])]
    values = [x for x in map(value_of, parameters) if x is not None]
    if len(values) < len(parameters) or not (conv["weight_layout"] or "O").isupper():
        return None
    weights = values.pop(4)
    scale, shift, mean, variance, *bias = (x.astype(np.float64) for x in values)
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + node["epsilon"])
    spelling = conv["weight_format"] or conv["weight_layout"] or "O".ljust(weights.ndim)
    filters = [
        n if letter in ("IM" if spelling == "HWIM" else "O") else 1
        for letter, n in zip(spelling, weights.shape, strict=True)
    ]
    x, old = conv.inputs[:2]
    bias_dtype = x.dtype if x.dtype == "float16" else dtypes.accumulator(x.dtype)
    with np.errstate(all="ignore"):
        offsets = (((bias[0] if bias else 0) - mean) * factor + shift).astype(bias_dtype)
    # No filter may overflow, or sink into the denormals, which is soon done in float16.
    within, limits = (
        tuple(n for n, count in enumerate(filters) if count == 1),
        dtypes.float_limits(x.dtype),
    )
    with np.errstate(all="ignore"):
        largest = np.abs(weights).max(axis=within, initial=0).reshape(-1) * np.abs(factor)
    fits = (largest == 0) | ((largest >= float(limits.tiny)) & (largest <= float(limits.max)))
    if not (fits.all() and np.isfinite(offsets).all()):
        return None
    if graph.producer(old, widen):  # the weights keep their 16 bits, and are scaled when packed
        new = ops.multiply(old, factor.reshape(filters).astype(x.dtype))
    else:
        scaled = np.empty(weights.shape, dtypes.to_numpy(x.dtype))  # with no whole float64 copy
        np.multiply(weights, factor.reshape(filters), scaled, dtype=np.float64, casting="unsafe")
        new = holding(scaled, old.name)
    inputs = x, new, holding(offsets, node.inputs[2].name)
    return changed(conv, inputs, roles=("x", "weights", "bias"))


def turn_transposed_convolution(graph: ModelGraph, node: Node) -> Tensor | None:
    """Without strides it is a convolution by the flipped weights, which has more tactics."""
    if not node.is_a(ops.conv_transpose) or node["groups"] != 1 or isinstance(node["padding"], str):
        return None
    x, weights, *bias = node.inputs
    rank = x.ndim - 2
    if node["layout"] or node["weight_layout"] or node["output_size"]:
        return None
    if max(per_axis("strides", node["strides"], rank)) > 1:
        return None
    dilations = per_axis("dilations", node["dilations"], rank)
    extras = per_axis("output_padding", node["output_padding"], rank, least=0)
    crops = both_ends("padding", node["padding"], rank)
    reaches = [(taps - 1) * step for taps, step in zip(weights.shape[2:], dilations, strict=True)]
    padding = [
        (n - a, n - b + extra) for n, (a, b), extra in zip(reaches, crops, extras, strict=True)
    ]
    if min(map(min, padding)) < 0:
        return None
    spatial = range(2, x.ndim)
    flipped = ops.slice(weights, [None] * rank, [None] * rank, spatial, steps=-1)
    turned = ops.transpose(flipped, [1, 0, *spatial])
    return ops.conv(x, turned, *bias, padding=padding, dilations=dilations)


def max_and_min_into_clip(graph: ModelGraph, node: Node) -> Tensor | None:
    if not (upper := _bound(node, ops.minimum)):
        return None
    first = graph.exclusive(upper[0])
    lower = _bound(first, ops.maximum) if first else None
    return ops.clip(lower[0], lower[1], upper[1]) if lower else None


def cancel_casts(graph: ModelGraph, node: Node) -> Tensor | None:
    """A 16-bit float survives a visit to float32. The other way round it would be rounded."""
    first = graph.producer(node.inputs[0], ops.cast, widen) if node.is_a(ops.cast) else None
    if not first or first.outputs[0].dtype != "float32":
        return None
    [x] = first.inputs
    return x if x.dtype == node.outputs[0].dtype == "float16" else None


def divide_into_multiply(graph: ModelGraph, node: Node) -> Tensor | None:
    """A division takes as long as the erf or the softmax after it, which hide one more rounding.

    Elsewhere a quotient may be rounded or compared, and must be exact.
    """
    if not node.is_a(ops.divide) or len(node.inputs) != 2:
        return None
    (x, divisor), [result] = node.inputs, node.outputs
    number = scalar_of(divisor)
    if not (number and x.dtype == divisor.dtype == "float32" and 2**-20 < abs(number) < 2**20):
        return None
    for _ in range(2):  # a mask may be added on the way
        if len(users := graph.users(result)) != 1 or result in graph.outputs:
            return None
        if users[0].is_a(ops.erf, ops.softmax):
            inverse = np.full(divisor.shape, 1 / number, "float32")
            return ops.multiply(x, holding(inverse, divisor.name))
        if not users[0].is_a(ops.add):
            return None
        [result] = users[0].outputs
    return None


def recognize_log_softmax(graph: ModelGraph, node: Node) -> Tensor | None:
    """Spelled out, `d - log(Σ exp(d))` with `d = x - max(x)` loses a probability near 1."""
    if not node.is_a(ops.subtract) or len(node.inputs) != 2:
        return None
    chain = [node]
    for function in (ops.log, ops.reduce_sum, ops.exp, ops.subtract, ops.reduce_max):
        if not (step := graph.producer(chain[-1].inputs[-1], function)):
            return None
        chain.append(step)
    _, _, total, _, shift, largest = chain
    [x], axes = (
        largest.inputs,
        [set(distinct_axes(y.inputs[0], y["axes"])) for y in (total, largest)],
    )
    is_same = node.inputs[0] is shift.outputs[0] and shift.inputs == [x, *largest.outputs]
    is_same &= axes[0] == axes[1] and total["keepdims"] and largest["keepdims"]
    return ops.log_softmax(x, sorted(axes[0])) if is_same and x.dtype in dtypes.FLOATS else None


def _with_padding(graph: ModelGraph, node: Node, filler: float, **changes: Any) -> Tensor | None:
    """The node, with the spatial padding of an exclusive Pad before it added to its own."""
    widening = graph.exclusive(node.inputs[0], widen)
    pad, own = graph.exclusive((widening or node).inputs[0], ops.pad), _own_padding(node)
    if not pad or own is None or pad["mode"] != "constant" or pad["value"] != filler:
        return None
    letters = letters_of(node)
    if not letters.isupper() or node.inputs.count(node.inputs[0]) > 1:
        return None
    amounts = dict(zip(letters, padding_ends(pad["padding"], len(letters)), strict=True))
    if not all(isinstance(n, int) for pair in amounts.values() for n in pair):
        return None
    if any(amounts.pop("N")) or any(amounts.pop("C")) or min(map(min, amounts.values())) < 0:
        return None
    pairs = zip((amounts[letter] for letter in "DHWL" if letter in amounts), own, strict=True)
    padding = tuple((a + c, b + d) for (a, b), (c, d) in pairs)
    x = widen(pad.inputs[0]) if widening else pad.inputs[0]
    return changed(node, [x, *node.inputs[1:]], padding=padding, **changes)


def _own_padding(node: Node) -> list[tuple[int, int]] | None:
    """None if it follows from the input's size."""
    padding, rank = node["padding"], sum(letter in "DHWL" for letter in letters_of(node))
    if isinstance(padding, str):
        return [(0, 0)] * rank if padding.lower() == "valid" else None
    return both_ends("padding", padding, rank)


def letters_of(node: Node) -> str:
    return str(node["layout"] or "NC" + "DHW"[5 - node.inputs[0].ndim :])


def changed(
    node: Node, inputs: Sequence[Tensor], roles: tuple[str, ...] = (), **attributes: Any
) -> Tensor:
    """The node's operator, applied to other inputs and with other attributes."""
    operator = node.operator
    assert isinstance(operator, BuiltIn)
    settings = {k: x for k, x in {**operator.settings, **attributes}.items() if k not in roles}
    result: Tensor = replace(operator, roles=roles or operator.roles, settings=settings)(*inputs)
    return result


def _bound(node: Node, function: Callable[..., Any]) -> tuple[Tensor, float] | None:
    """The data and the number, if this is a maximum or minimum that changes no dtype or shape."""
    if not node.is_a(function):
        return None
    numbers = [x for x in (node["a"], node["b"], *map(scalar_of, node.inputs)) if x is not None]
    data, [result] = [x for x in node.inputs if scalar_of(x) is None], node.outputs
    if len(data) != 1 or math.isnan(numbers[0]) or data[0].extents != result.extents:
        return None
    return (data[0], numbers[0]) if {x.dtype for x in node.inputs} == {result.dtype} else None
