"""Rules that keep a quantized network in integers.

A QDQ model spells each quantized operator as a float one between conversions. A product of
dequantized bytes is the dequantized product of the bytes, and the rest is arithmetic on scales:

    Q(conv(D(x, sx), D(w, sw)) + D(b, sx * sw), sy)          D dequantizes, and Q quantizes
    Q(D(integer_conv(x, w), sx * sw) + D(b, sx * sw), sy)    multiply integers
    Q(D(integer_conv(x, w) + b, sx * sw), sy)                add integers
    saturate(D(integer_conv(x, w) + b, sx * sw / sy))        fold scale

The last line is `QLinearConv`, to the bit. Each step stands alone, so a product with no `quantize`
after it, or with a float bias or any activation in between, is still an integer one.

No sum may wrap around. Its bound follows from the dtypes, the zero points, and the values of known
weights. A matrix product that could pass it, as one of symbolic length can, is summed in runs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from te import ops
from te.evaluator import evaluate
from te.lang import dtypes
from te.lang.dtypes import Array
from te.lang.tensor import Tensor
from te.ops.base import BuiltIn
from te.ops.formulas import ceil_div
from te.ops.quantization import QUANTIZED
from tuner.network.graph.arithmetic import changed, letters_of
from tuner.network.graph.constants import holding, value_of
from tuner.network.graph.graph import ModelGraph, Node
from tuner.network.graph.integers import (
    BYTES,
    PRODUCTS,
    SUM_BITS,
    Zero,
    as_zero,
    integer_conv,
    integer_conv_transpose,
    integer_matmul,
    saturate,
)
from tuner.network.graph.movement import REARRANGEMENTS
from tuner.network.graph.widening import widen

_MATRIX_PRODUCTS = ops.matmul, ops.batch_matmul, ops.dense
# Sums and biases each keep below this, so that neither they nor their total wraps in int32.
_LARGEST_SUM = 2**30
# Shorter runs of a sum are slower than floats. Each is whole words, which hold up to four terms.
_SHORTEST_RUN, _WORD = 128, 4
# A bias scale this close to the sums' differs only by having been rounded.
_SAME_SCALE = 1e-6
# With scales in this range, no dequantized int32 overflows or is a denormal.
_LEAST_SCALE, _GREATEST_SCALE = 1e-36, 1e28
_DEEPEST_FOLD = 8


class _Quantized(NamedTuple):
    """Integers, and their scales and zero points, which are scalars unless there is an `axis`."""

    integers: Tensor
    scales: Array
    zeros: Array
    axis: int | None

    @staticmethod
    def of(dequantize: Node) -> _Quantized:
        return _Quantized.by(dequantize.inputs[0], dequantize["quantization"])

    @staticmethod
    def by(x: Tensor, given: ops.Quantization) -> _Quantized:
        scales, zeros = np.array(given.scales, np.float32), np.array(given.zero_points, x.dtype)
        if len(scales) == 1 or given.axis is None:
            return _Quantized(x, scales[0], zeros[0], None)
        return _Quantized(x, scales, zeros, given.axis % x.ndim)

    def aligned(self, values: Array) -> Array:
        """Scales or zero points, in a shape that broadcasts with the integers."""
        if self.axis is None:
            return np.asarray(values)
        return values.reshape(-1, *[1] * (self.integers.ndim - 1 - self.axis))

    @property
    def zero(self) -> Zero:
        return as_zero(self.aligned(self.zeros))

    @property
    def limits(self) -> tuple[int, int]:
        """How far a value can be below its zero point, and how far above."""
        low, high = dtypes.integer_range(self.integers.dtype)
        return int(self.zeros.max()) - low, high - int(self.zeros.min())

    def divided(self, scale: np.float32) -> Tensor | None:
        """Dequantized, and in steps of another scale."""
        with np.errstate(all="ignore"):
            return self._replace(scales=self.scales / scale).dequantized()

    def dequantized(self) -> Tensor | None:
        if not ((self.scales > _LEAST_SCALE) & (self.scales < _GREATEST_SCALE)).all():
            return None
        if self.integers.dtype == "float64":  # the total of several runs
            scales = holding(self.aligned(self.scales), "scale")
            return ops.multiply(ops.cast(self.integers, "float32"), scales)
        quantization = ops.Quantization(self.scales, self.zeros, self.axis, symmetric=False)
        return ops.dequantize(self.integers, quantization)


def is_quantized_table(tensor: Tensor) -> bool:
    """Whether it is dequantized, and more than one number. Folding it would hide the integers."""
    operator = tensor.operator
    is_dequantized = isinstance(operator, BuiltIn) and operator.name == "dequantize"
    return is_dequantized and any(extent.value != 1 for extent in tensor.extents)


def multiply_integers(graph: ModelGraph, node: Node) -> Tensor | None:
    """Both operands are dequantized integers, whose scales do not vary along the sum."""
    if not node.is_a(ops.conv, ops.conv_transpose, *_MATRIX_PRODUCTS):
        return None
    a, b = (_integers_behind(graph, x) for x in node.inputs[:2])
    if not a or not b or node.outputs[0].dtype != "float32":
        return None
    found = (_matrix_product if node.is_a(*_MATRIX_PRODUCTS) else _convolution)(node, a, b)
    if not found:
        return None
    if (real := found.sums.dequantized()) is None or len(node.inputs) == 2:
        return real
    return ops.add(real, ops.reshape(node.inputs[2], (-1, *[1] * found.trailing)))


def open_quantized_conv(graph: ModelGraph, node: Node) -> Tensor | None:
    """With ONNX's rounding, it is the same steps that a QDQ convolution ends up as."""
    if not node.is_a(ops.quantized_conv) or node["rounding"] != "onnx" or node["bias_quantization"]:
        return None
    [y], given, bias = (
        node.outputs,
        node["output_quantization"],
        list(map(value_of, node.inputs[2:])),
    )
    x, weights = (
        _Quantized.by(tensor, node[f"{role}_quantization"])
        for tensor, role in zip(node.inputs, ("input", "weight"), strict=False)
    )
    if not {x.integers.dtype, weights.integers.dtype, y.dtype}.issubset(BYTES):
        return None
    found = _convolution(node, x, weights)
    if not (found and all(map(_is_small_bias, bias))):
        return None
    sums = found.sums
    for values in (
        values.reshape(-1, *[1] * found.trailing) for values in bias if values is not None
    ):
        sums = sums._replace(integers=ops.add(sums.integers, holding(values, node.inputs[2].name)))
    steps = sums.divided(np.float32(given.scales[0]))
    return steps and saturate(steps, as_zero(np.array(given.zero_points, y.dtype)), dtype=y.dtype)


def bound_sums(graph: ModelGraph, node: Node) -> Tensor | None:
    """Known weights may keep a convolution's sums so small that Winograd's algorithm is exact."""
    if not node.is_a(integer_conv) or node["sum_bits"] in SUM_BITS or node["groups"] != 1:
        return None
    weights, zero = value_of(node.inputs[1]), node["w_zero"]
    zero = value_of(node.inputs[-1]) if zero is None else zero
    spelling = node["weight_layout"] or "O"
    are_bytes = all(x.dtype in BYTES for x in node.inputs[:2])
    if weights is None or zero is None or not (are_bytes and spelling.isupper()):
        return None
    within = tuple(axis for axis in range(weights.ndim) if axis != spelling.index("O"))
    largest = 255 * np.abs(weights.astype(np.int16) - zero).sum(within, np.int64).max(initial=0)
    bits = next((n for n in SUM_BITS if largest < 1 << n - 1), None)
    return changed(node, node.inputs, sum_bits=bits) if bits else None


def add_integers(graph: ModelGraph, node: Node) -> Tensor | None:
    """A constant bias of int32, which has the scales of the sums that it is added to."""
    if not node.is_a(ops.add) or len(node.inputs) != 2:
        return None
    for real, other in (node.inputs, node.inputs[::-1]):
        source, view = graph.exclusive(real, ops.dequantize), graph.producer(other, ops.reshape)
        table = graph.producer(view.inputs[0] if view else other, ops.dequantize)
        if not (source and table and graph.exclusive(source.inputs[0], *PRODUCTS)):
            continue
        sums, bias = _Quantized.of(source), _Quantized.of(table)
        values, [result] = value_of(bias.integers), node.outputs
        if values is None or not _is_small_bias(values) or bias.zeros.any() or sums.zeros.any():
            continue
        if (real.extents, real.dtype, other.dtype) != (result.extents, "float32", "float32"):
            continue
        scales = np.broadcast_to(bias.aligned(bias.scales), values.shape).reshape(other.shape)
        if np.allclose(scales, sums.aligned(sums.scales), rtol=_SAME_SCALE, atol=0):
            addend = holding(values.reshape(other.shape), bias.integers.name)
            return source.applied_to([ops.add(sums.integers, addend)])[0]
    return None


def drop_saturated_clip(graph: ModelGraph, node: Node) -> Tensor | None:
    """A ReLU or a clip before a `quantize` does nothing if it cuts off only what saturates."""
    if not node.is_a(ops.quantize) or node["quantization"].is_per_axis:
        return None
    clip = graph.exclusive(node.inputs[0], ops.relu, ops.clip)
    if not clip or {clip.inputs[0].dtype, clip.outputs[0].dtype} != {"float32"}:
        return None
    low, high = (0, None) if clip.is_a(ops.relu) else (clip["low"], clip["high"])
    bounds = np.array([-np.inf if low is None else low, np.inf if high is None else high], "f")
    ends = tuple(evaluate(node.applied_to([holding(bounds, "bounds")])[0]).tolist())
    if np.isnan(bounds).any() or ends != dtypes.integer_range(node.outputs[0].dtype):
        return None
    return node.applied_to(clip.inputs)[0]


def fold_scale(graph: ModelGraph, node: Node) -> Tensor | None:
    """The division of a `quantize` goes into the scales that its arithmetic starts from.

    That is how a quantized operator is defined, and it saves a division for each element.
    """
    if not node.is_a(ops.quantize) or node["quantization"].is_per_axis or node["ties"] != "even":
        return None
    [x], [y], given = node.inputs, node.outputs, node["quantization"]
    source = graph.producer(_before_moves(graph, x)[0], ops.dequantize)
    is_plain_conversion = source and source.inputs[0].dtype != "int32"
    if is_plain_conversion or y.dtype not in BYTES:
        return None
    if (steps := _divided(graph, x, np.float32(given.scales[0]), _DEEPEST_FOLD)) is None:
        return None
    return saturate(steps, as_zero(np.array(given.zero_points[0], y.dtype)), dtype=y.dtype)


def _divided(graph: ModelGraph, x: Tensor, scale: np.float32, depth: int) -> Tensor | None:
    """`x / scale`, if that needs only other constants."""
    if x.dtype != "float32" or not depth:
        return None
    if (value := value_of(x)) is not None:
        with np.errstate(all="ignore"):
            quotient = np.asarray(value / scale)
        return holding(quotient, x.name) if np.isfinite(quotient).all() else None
    if source := graph.producer(x, ops.dequantize):
        return _Quantized.of(source).divided(scale)
    if not (node := graph.exclusive(x)):
        return None
    is_binary = len(node.inputs) == 2
    if node.is_a(ops.multiply) and is_binary:
        choices: Sequence[Sequence[int]] = [[0], [1]]
    elif node.is_a(ops.add, ops.subtract) and is_binary:
        choices = [[0, 1]]
    else:
        is_proportional = node.is_a(ops.relu, ops.leaky_relu, ops.clip, *REARRANGEMENTS)
        choices = [[0]] if is_proportional else []
    for chosen in choices:
        inputs = [
            _divided(graph, y, scale, depth - 1) if n in chosen else y
            for n, y in enumerate(node.inputs)
        ]
        if len(found := [y for y in inputs if y is not None]) < len(inputs):
            continue
        if not node.is_a(ops.clip):
            return node.applied_to(found)[0]
        with np.errstate(all="ignore"):
            ends = [end and float(np.float32(end) / scale) for end in (node["low"], node["high"])]
        return ops.clip(found[0], *ends)
    return None


def _before_moves(graph: ModelGraph, tensor: Tensor) -> tuple[Tensor, list[Node]]:
    """What a tensor was before it was rearranged or widened, and the rearrangements."""
    moves: list[Node] = []
    while move := graph.producer(tensor, widen, *REARRANGEMENTS):
        tensor, moves = move.inputs[0], moves if move.is_a(widen) else [move, *moves]
    return tensor, moves


def _integers_behind(graph: ModelGraph, tensor: Tensor) -> _Quantized | None:
    """What a tensor was dequantized from. With one scale, it may have been rearranged since.

    A product of the integers skips the rounding of each dequantized value, but not an overflow.
    """
    tensor, moves = _before_moves(graph, tensor)
    source = graph.producer(tensor, ops.dequantize)
    if not source or source.inputs[0].dtype not in QUANTIZED or tensor.dtype == "float64":
        return None
    found = _Quantized.of(source)
    if max(found.limits) * float(found.scales.max()) > float(dtypes.float_limits(tensor.dtype).max):
        return None
    for move in moves:
        found = found._replace(integers=move.applied_to([found.integers])[0])
    return None if moves and found.axis is not None else found


class _Product(NamedTuple):
    """`trailing` counts the axes after that of a bias."""

    sums: _Quantized
    trailing: int


def _stays_small(x: _Quantized, weights: _Quantized, axes: Sequence[int], terms: int) -> bool:
    """Whether no sum of so many terms can reach the limit. They lie along these axes of `weights`.

    If there are more terms than that, each run of them is a sum.
    """
    below, above = x.limits
    if terms * max(below, above) * max(weights.limits) < _LARGEST_SUM:
        return True
    if (values := value_of(weights.integers)) is None or not values.size:
        return False
    values = values.astype(np.int32) - weights.aligned(weights.zeros)
    rows = np.moveaxis(values, axes, range(len(axes)))
    rows = rows.reshape(math.prod(rows.shape[: len(axes)]), -1)
    starts = np.arange(0, len(rows), terms)
    plus, minus = (np.add.reduceat(y.clip(0), starts, dtype=np.int64) for y in (rows, -rows))
    largest = np.maximum(plus * above + minus * below, plus * below + minus * above)
    return bool(largest.max() < _LARGEST_SUM)


def _is_small_bias(values: Array | None) -> bool:
    if values is None or values.dtype != np.int32:
        return False
    return bool(np.abs(values, dtype=np.int64).max(initial=0) < _LARGEST_SUM)


def _matrix_product(node: Node, a: _Quantized, b: _Quantized) -> _Product | None:
    """Either operand, but not both, may have a scale for each of its rows or columns."""
    flip_a, flip_b = (
        bool(node["transpose_a"]),
        bool(node["transpose_b"] or node["transpose_weights"]),
    )
    rank, left, right = node.outputs[0].ndim, a.integers.ndim, b.integers.ndim
    if a.axis is None and b.axis is None:
        axis = None
    elif a.axis is None and right > 1 and b.axis == right - 1 - flip_b:
        axis = rank - 1
    elif b.axis is None and left > 1 and a.axis == left - 2 + flip_a:
        axis = rank - 1 - (right > 1)
    else:
        return None
    first, second = max(left - 1 - flip_a, 0), max(right - 2 + flip_b, 0)
    terms = a.integers.shape[first]
    for run in _run_lengths(terms, a, b):
        if _stays_small(a, b, [second], run) or _stays_small(b, a, [first], run):
            is_whole = isinstance(terms, int) and run == terms
            flips: Any = {"transpose_a": flip_a, "transpose_b": flip_b}
            operands = a.integers, b.integers, a.zero, b.zero
            sums = integer_matmul(*operands, **flips, run=None if is_whole else run)
            return _Product(_sums(sums, a.scales, b.scales, axis), 0)
    return None


def _run_lengths(terms: Any, a: _Quantized, b: _Quantized) -> Iterator[int]:
    """Those to try for a matrix product, longest first: all its terms, half of them, and so on."""
    if isinstance(terms, int):
        yield terms
    if min(a.integers.ndim, b.integers.ndim) < 2:
        return
    run = ceil_div(terms, 2 * _WORD) * _WORD if isinstance(terms, int) else 1 << 16
    while run >= _SHORTEST_RUN:
        yield run
        run = ceil_div(run, 2 * _WORD) * _WORD


def _convolution(node: Node, x: _Quantized, weights: _Quantized) -> _Product | None:
    """The weights may have a scale for each filter. A transposed one's groups share theirs."""
    is_transposed = node.is_a(ops.conv_transpose)
    letters, spelling = letters_of(node), node["weight_layout"] or ("IO" if is_transposed else "OI")
    if not (letters + spelling).isupper() or x.axis is not None:
        return None
    if weights.axis not in (None, filters := spelling.index("O")):
        return None
    summed = [axis for axis in range(weights.integers.ndim) if axis != filters]
    terms = math.prod(weights.integers.shape[axis] for axis in summed)
    if not (isinstance(terms, int) and _stays_small(x, weights, summed, terms)):
        return None
    # Over a window, 16 bits are slower than floats, which have Winograd's algorithm.
    has_window = terms > weights.integers.shape[spelling.index("I")]
    if has_window and not {x.integers.dtype, weights.integers.dtype}.issubset(BYTES):
        return None
    product: Callable[..., Tensor] = integer_conv_transpose if is_transposed else integer_conv
    names = ["strides", "padding", "dilations", "groups", "layout", "weight_layout"]
    settings = {
        name: node[name] for name in names + ["output_padding", "output_size"] * is_transposed
    }
    sums = product(x.integers, weights.integers, x.zero, weights.zero, **settings)
    channels, scales = letters.index("C"), weights.scales
    if is_transposed and weights.axis is not None:
        scales = np.tile(scales, node["groups"])
    axis = None if weights.axis is None else channels
    return _Product(_sums(sums, x.scales, scales, axis), sums.ndim - 1 - channels)


def _sums(sums: Tensor, first: Array, second: Array, axis: int | None) -> _Quantized:
    with np.errstate(all="ignore"):
        return _Quantized(sums, first * second, np.zeros((), np.int32), axis)
