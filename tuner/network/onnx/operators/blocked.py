"""ONNX Runtime's operators on weights of 2, 4 or 8 bits, which have a scale for each block."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

import te
from te import ops
from te.lang.tensor import Tensor
from te.ops.base import Operand, built_in
from te.ops.checks import axis_of, expect, expect_dtype, expect_extent, expect_rank, expect_shape
from te.ops.formulas import ceil_div, clamped, product, replaced, tabulate, wrapped
from tuner.network.graph.constants import holding, value_of
from tuner.network.graph.operators import filled
from tuner.network.onnx.operators.quantization import dequantize_by
from tuner.network.onnx.registry import Context, converts

Bits = Literal[2, 4, 8]
_ROUNDS_TO_INT8 = 4  # of the accuracy levels. The others allow 16-bit floats, and get float32.
# What each code of bitsandbytes stands for: FP4, and the quantiles that are NF4 (Dettmers et al.,
# "QLoRA", appendix E).
_FP4 = [x / 12 for x in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    *(-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
]
_LEVELS = [[*_FP4, *(-x for x in _FP4)], _NF4]


@built_in()
def unpack_fields(x: Operand, bits: int, length: Any, dtype: str = "uint8") -> Tensor:
    """The first numbers that the bytes along the last axis hold, low bits first."""
    expect_dtype("the packed values", x, ["uint8"])
    count, sign = 8 // bits, 1 << bits - 1
    expect_extent(f"the last extent of '{x.name}'", x.shape[-1], ceil_div(length, count))

    def element(*i: Any) -> Any:
        shift = (i[-1] % count * bits).astype("uint8")
        field = x(*i[:-1], i[-1] // count) >> shift & (1 << bits) - 1
        return field if dtype == "uint8" else (field ^ sign).astype(dtype) - sign

    return tabulate([*x.shape[:-1], length], element, "unpack")


@converts("com.microsoft.MatMulNBits", "T B T Z? G? T? -> T")
def _matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Bits = 4,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    weight_prepacked: Literal[0] = 0,
) -> Tensor:
    _check_block(block_size)
    expect_dtype("A", a)
    expect_rank("A", a, 1)
    expect_extent(f"the last extent of '{a.name}'", a.shape[-1], K, f"K, which is {K}")
    expect(N >= 0, "N", N, "0 or more")
    if bias is not None:
        expect_shape("bias", bias, [N])
    if 0 in b.shape:  # a projection that is left out
        y = filled([*a.shape[:-1], N], 0, a.dtype)
        return y if bias is None else ops.add(y, bias)

    blocks, is_regular = ceil_div(K, block_size), _are_in_order(g_idx, K, block_size)
    weights = _fields(
        _as_rows("B", b, N, blocks * block_size * bits // 8), bits, blocks * block_size
    )
    scales = _as_rows("scales", scales, N, blocks)
    if zero_points is None:
        zero_points = holding(np.full((1, 1), 1 << bits - 1, "uint8"), "zero_point")
    elif zero_points.dtype == "uint8":
        packed = _as_rows("zero_points", zero_points, N, ceil_div(blocks * bits, 8))
        zero_points = _fields(packed, bits, blocks)
    else:
        expect_dtype("zero_points", zero_points, dict.fromkeys(["uint8", a.dtype]))
        zero_points = _as_rows("zero_points", zero_points, N, blocks)

    if accuracy_level == _ROUNDS_TO_INT8 and is_regular and zero_points.dtype == "uint8":
        y = matmul_by_blocks(a, weights, scales, zero_points, block_size)
    else:
        groups = None if is_regular else g_idx
        y = ops.matmul(a, dequantize_rows(weights, scales, zero_points, groups, block_size, K))
    return y if bias is None else ops.add(y, bias)


def _check_block(size: int) -> None:
    expect(size >= 16 and size.bit_count() == 1, "block_size", size, "a power of two from 16")


def _are_in_order(groups: Tensor | None, length: int, block: int) -> bool:
    """Whether `g_idx` says no more than the size of a block does."""
    if groups is None:
        return True
    expect_dtype("g_idx", groups, ["int32"])
    padded = ceil_div(length, block) * block
    expect_shape("g_idx", groups, [padded if groups.shape == (padded,) else length])
    known = value_of(groups)
    return known is not None and np.array_equal(known[:length], np.arange(length) // block)


def _as_rows(role: str, x: Tensor, rows: int, length: int) -> Tensor:
    """Older models have these tensors flat."""
    size = product(x.shape)
    expect_extent(f"the size of {role} '{x.name}'", size, rows * length, f"{rows} × {length}")
    if (known := value_of(x)) is not None:
        return holding(known.reshape(rows, length), x.name)
    return ops.reshape(x, (rows, length))


def _fields(x: Tensor, bits: int, length: Any) -> Tensor:
    expect_dtype("the packed values", x, ["uint8"])
    return x if bits == 8 else unpack_fields(x, bits, length)


def _zero_point(zeros: Tensor, row: Any, block: Any) -> Any:
    return zeros[0, 0] if math.prod(zeros.shape) == 1 else zeros[row, block]


@built_in(inputs=4)
def dequantize_rows(
    weights: Operand,
    scales: Operand,
    zeros: Operand,
    groups: Operand | None = None,
    block: int = 32,
    length: int = 0,
) -> Tensor:
    """From `[N, K]` to `[K, N]`. `groups` has the block of each place, if they are not in order."""

    def element(k: Any, n: Any) -> Any:
        b = k // block if groups is None else groups[k]
        zero = _zero_point(zeros, n, b).astype(scales.dtype)
        return (weights[n, k].astype(scales.dtype) - zero) * scales[n, b]

    return tabulate([length, weights.shape[0]], element, "dequantize")


@built_in(inputs=4)
def matmul_by_blocks(
    a: Operand, weights: Operand, scales: Operand, zeros: Operand, block: int
) -> Tensor:
    """Each block of a row of `a` is rounded to int8 by a scale of its own, and summed exactly."""
    (*rows, length), (columns, blocks) = a.shape, scales.shape
    r, t = (te.reduce_axis((0, block), name=name) for name in "rt")
    c = te.reduce_axis((0, blocks), name="c")

    def padded(*i: Any) -> Any:
        k = i[-2] * block + i[-1]
        value = a(*i[:-2], k)
        return te.if_then_else(k < length, value, 0.0) if length % block else value

    def quantized(*i: Any) -> Any:
        inverse = te.if_then_else(largest[i[:-1]] > 0, 127 / largest[i[:-1]], 0.0)
        return te.round(padded(*i) * inverse).astype("int8")

    def block_sum(*i: Any) -> Any:
        *row, n, b = i
        weight = weights[n, b * block + r].astype("int32") - _zero_point(zeros, n, b).astype(
            "int32"
        )
        return te.sum(steps(*row, b, r).astype("int32") * weight, axis=r)

    def total(*i: Any) -> Any:
        scale = step(*i[:-1], c) * scales[i[-1], c]
        return te.sum(sums(*i, c).astype(a.dtype) * scale, axis=c)

    largest = tabulate([*rows, blocks], lambda *i: te.max(te.abs(padded(*i, t)), axis=t), "largest")
    step = tabulate(largest.shape, lambda *i: largest[i] / 127, "step")
    steps = tabulate([*rows, blocks, block], quantized, "steps")
    sums = tabulate([*rows, columns, blocks], block_sum, "sums")
    return tabulate([*rows, columns], total, "matmul")


@converts("com.microsoft.MatMulBnb4", "T B T -> T")
def _matmul_of_codes(
    a: Tensor,
    b: Tensor,
    absmax: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    transB: Literal[1] = 1,
    training_mode: int = 0,
) -> Tensor:
    """`training_mode` only asks that the weights be kept for a gradient."""
    _check_block(block_size)
    expect_dtype("B", b, ["uint8"])
    expect_shape("B", b, [ceil_div(N * K, 2)])
    expect_shape("absmax", absmax, [ceil_div(N * K, block_size)])
    levels = holding(np.array(_LEVELS[quant_type], "float32"), "levels")
    return ops.matmul(a, decode_weights(b, absmax, levels, (K, N), block_size))


@built_in(inputs=3)
def decode_weights(
    codes: Operand, scales: Operand, levels: Operand, shape: Any, block: int
) -> Tensor:
    """The codes run column by column, two to a byte with the high bits first."""

    def element(k: Any, n: Any) -> Any:
        at = n * shape[0] + k
        code = codes[at // 2] >> (4 - at % 2 * 4).astype("uint8") & 15
        return levels[code].astype(scales.dtype) * scales[at // block]

    return tabulate(shape, element, "decode")


@converts("com.microsoft.GatherBlockQuantized", "Q I T Q? -> T")
def _gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: Bits = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    node: Context,
) -> Tensor:
    _check_block(block_size)
    expect_dtype("indices", indices, ["int32", "int64"])
    expect_dtype("scales", scales)
    kind, axis = node.input_dtypes[0], axis_of(data, quantize_axis, "quantize_axis")
    expect(kind in ("int4", "uint4", "uint8"), "the dtype of data", kind, "int4, uint4 or uint8")
    expect_rank("scales", scales, data.ndim, data.ndim)
    if kind == "uint8":
        data = _fields(data, bits, data.shape[-1] * (8 // bits))
        if zero_points is None:
            zero_points = holding(np.array(1 << bits - 1, "uint8"), "zero_point")
        else:
            expect_rank("zero_points", zero_points, data.ndim, data.ndim)
            zero_points = _fields(zero_points, bits, scales.shape[-1])
    expect_shape(
        "scales", scales, replaced(data.shape, axis, ceil_div(data.shape[axis], block_size))
    )
    table = dequantize_by(data, scales, zero_points, axis, block_size, scales.dtype)
    return gather_or_zero(table, indices, axis_of(data, gather_axis, "gather_axis"))


@built_in(inputs=2)
def gather_or_zero(x: Operand, indices: Operand, axis: int) -> Tensor:
    """As `Gather`, but an index that is out of range gives zeros."""
    end, length = axis + indices.ndim, x.shape[axis]

    def element(*i: Any) -> Any:
        index = wrapped(indices[i[axis:end]], length)
        value = x(*i[:axis], clamped(index, length), *i[end:])
        return te.if_then_else(te.all(index >= 0, index < length), value, 0)

    return tabulate([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]], element, "gather")
