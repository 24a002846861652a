"""The operators that ONNX Runtime's optimizers fuse, imported as the steps that they stand for.

So an optimized model becomes much the graph that it was made from, and is fused like any other.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from te import ops
from te.lang.tensor import Tensor
from te.ops.checks import axis_of, expect, expect_rank, expect_shape
from te.ops.formulas import exact_quotient, expect_broadcast, product
from te.ops.movement import window
from tuner.network.graph.operators import arange, filled
from tuner.network.onnx.operators.activations import activated, named
from tuner.network.onnx.operators.arithmetic import gemm
from tuner.network.onnx.operators.normalization import group_norm, layer_norm
from tuner.network.onnx.operators.qlinear import Flag, real_values
from tuner.network.onnx.operators.windows import AutoPad, Ints, check_window, geometry
from tuner.network.onnx.registry import converts

_BERT_EPSILON = 1e-12


def _plus(x: Tensor, **terms: Tensor | None) -> Tensor:
    """With those terms that are given, each of which broadcasts to it."""
    for role, term in terms.items():
        if term is not None:
            expect_broadcast(role, term, x.shape)
            x = ops.add(x, term)
    return x


@converts("com.microsoft.Gelu", "T -> T")
def _gelu(x: Tensor) -> Tensor:
    return ops.gelu(x)


@converts("com.microsoft.BiasGelu", "T T -> T")
def _bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return ops.gelu(_plus(x, bias=bias))


@converts("com.microsoft.FastGelu", "T T? -> T")
def _fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops.gelu(_plus(x, bias=bias), "tanh")


@converts("com.microsoft.GemmFastGelu", "T T T? -> T")
def _gemm_fast_gelu(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return _fast_gelu(ops.matmul(x, weights), bias)


@converts("com.microsoft.QuickGelu", "T -> T")
def _quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return ops.silu(x) if alpha == 1 else ops.multiply(x, ops.sigmoid(ops.multiply(x, alpha)))


@converts("com.microsoft.BiasSplitGelu", "T T -> T")
def _bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    expect_rank("input", x, 1)
    half, x = exact_quotient("the input's width", x.shape[-1], 2), _plus(x, bias=bias)
    left, right = (window(x, x.ndim - 1, first, half) for first in (0, half))
    return ops.multiply(left, ops.gelu(right))


@converts("com.microsoft.BiasAdd", "T T T -> T")
def _bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return _plus(x, bias=bias, skip=skip)


@converts("com.microsoft.BiasSoftmax", "T T -> T")
def _bias_softmax(x: Tensor, bias: Tensor, *, is_inner_broadcast: int, axis: int = 1) -> Tensor:
    """The bias has fewer rows. Each serves neighbouring rows of `x`, or else they repeat."""
    width = product(x.shape[axis_of(x, axis) :])
    rows = exact_quotient(f"the size of the bias '{bias.name}'", product(bias.shape), width)
    uses = exact_quotient("the number of rows", product(x.shape[:axis]), rows)
    outer, own = ([rows, uses], [rows, 1]) if is_inner_broadcast else ([uses, rows], [1, rows])
    logits = ops.add(ops.reshape(x, [*outer, width]), ops.reshape(bias, [*own, width]))
    return ops.reshape(ops.softmax(logits), x.shape)


@converts("com.microsoft.FusedMatMul", "T T -> T")
@converts("com.microsoft.TransposeMatMul", "T T -> T")
def _fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    """With `transBatch`, an operand's rows come before its batch."""
    a, b = (
        ops.transpose(x, [*range(1, x.ndim - 1), 0, x.ndim - 1]) if is_moved and x.ndim > 2 else x
        for x, is_moved in ((a, transBatchA), (b, transBatchB))
    )
    y = ops.matmul(
        a, b, transpose_a=bool(transA) and a.ndim > 1, transpose_b=bool(transB) and b.ndim > 1
    )
    return y if alpha == 1 else ops.multiply(y, alpha)


@converts("com.microsoft.FusedGemm", "T T T? -> T")
def _fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Tensor:
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    second = activation_gamma if activation_beta is None else activation_beta
    supplies = ([] if x is None else [x] for x in (activation_alpha, second))
    return activated(y, named(activation, *supplies)) if activation else y


def _register_conv(op_type: str, is_channels_last: bool) -> None:
    @converts(f"com.microsoft.{op_type}", "T T T? T? -> T")
    def convert(
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None = None,
        z: Tensor | None = None,
        *,
        auto_pad: AutoPad = "NOTSET",
        group: int = 1,
        kernel_shape: Ints = None,
        pads: Ints = None,
        strides: Ints = None,
        dilations: Ints = None,
        activation: str = "",
        activation_params: tuple[float, ...] = (),
    ) -> Tensor:
        if is_channels_last:
            x, weights = _channels_first(x), _channels_first(weights)
        check_window(weights, kernel_shape)
        y = ops.conv(x, weights, bias, groups=group, **geometry(auto_pad, pads, strides, dilations))
        y = _plus(_channels_last(y) if is_channels_last else y, Z=z)
        supplies = ([value] for value in activation_params)
        return activated(y, named(activation, *supplies)) if activation else y


_register_conv("FusedConv", False)
_register_conv("NhwcConv", True)


def _channels_first(x: Tensor) -> Tensor:
    expect_rank("input", x, 3)
    return ops.transpose(x, [0, x.ndim - 1, *range(1, x.ndim - 1)])


def _channels_last(x: Tensor) -> Tensor:
    return ops.transpose(x, [0, *range(2, x.ndim), 1])


@converts("SimplifiedLayerNormalization", "T V -> V U")
def _rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    """ONNX Runtime puts it in the standard's domain. Its statistics are float32 or wider."""
    squares = ops.reduce_mean(ops.power(x, 2), range(axis_of(x, axis), x.ndim), keepdims=True)
    inverse = ops.divide(1, ops.sqrt(ops.add(squares, epsilon)))
    return [ops.rms_norm(x, scale, axis=axis, epsilon=epsilon), inverse]


@converts("com.microsoft.SkipSimplifiedLayerNormalization", "T T T T? -> T U U T")
def _skip_rms_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = _BERT_EPSILON,
) -> list[Tensor]:
    total = _plus(x, bias=bias, skip=skip)
    y, inverse = _rms_norm(total, gamma, epsilon=epsilon)
    return [y, filled(inverse.shape, 0, inverse.dtype), inverse, total]


@converts("com.microsoft.SkipLayerNormalization", "T T T T? T? -> T U U T")
def _skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = _BERT_EPSILON,
) -> list[Tensor]:
    total = _plus(x, bias=bias, skip=skip)
    return [*layer_norm(total, gamma, beta, axis=-1, epsilon=epsilon, stash_type="float32"), total]


@converts("com.microsoft.GroupNorm", "T M M -> T")
def _group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    groups: int,
    activation: Flag,
    epsilon: float = 1e-5,
    channels_last: Flag = 1,
) -> Tensor:
    y = group_norm(_channels_first(x) if channels_last else x, gamma, beta, groups, epsilon)
    y = ops.silu(y) if activation else y
    return _channels_last(y) if channels_last else y


@converts("com.microsoft.SkipGroupNorm", "T M M T T? -> T T")
def _skip_group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    skip: Tensor,
    bias: Tensor | None = None,
    *,
    groups: int,
    activation: Flag,
    epsilon: float = 1e-5,
    channels_last: Flag = 1,
) -> list[Tensor]:
    def spread(term: Tensor) -> Tensor:
        """One that has no axes for the image."""
        *batch, channels = term.shape
        image = [1, 1, channels] if channels_last else [channels, 1, 1]
        return ops.reshape(term, [*batch, *image]) if term.ndim < 3 else term

    expect_rank("input", x, 4, 4)
    total = _plus(x, bias=bias and spread(bias), skip=spread(skip))
    options: Any = {"groups": groups, "activation": activation, "channels_last": channels_last}
    return [_group_norm(total, gamma, beta, epsilon=epsilon, **options), total]


def _embedded(
    ids: Sequence[Tensor | None],
    tables: Sequence[Tensor | None],
    mask: Tensor | None,
    as_real: Callable[[int, Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    """The sum of the rows for words, positions and segments; and each sequence's length."""
    words, positions, segments = ids
    assert words
    expect_rank("input_ids", words, 2, 2)
    is_paired = (segments is None) == (tables[2] is None)
    expect(is_paired, "what is given of segment_ids and their table", "one", "both or neither")
    positions = positions or arange(words.shape[1], 0, 1, "int32", "int32")
    total, *others = (
        as_real(n, ops.gather(table, indices))
        for n, (table, indices) in enumerate(zip(tables, (words, positions, segments), strict=True))
        if table and indices
    )
    expect_rank("the embedding", total, 3, 3)
    total = _plus(total, **dict(zip(("positions", "segments"), others, strict=False)))
    if mask is None:
        return total, filled(words.shape[:1], 0, "int32")
    expect_shape("mask", mask, words.shape)
    return total, ops.reduce_sum(ops.cast(ops.equal(mask, 1), "int32"), 1)


@converts("com.microsoft.EmbedLayerNormalization", "I I? T T T? T T I? I? -> T I T")
def _embed_layer_norm(
    input_ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = _BERT_EPSILON,
    mask_index_type: Flag = 1,
) -> list[Tensor]:
    ids, tables = (input_ids, position_ids, segment_ids), (words, positions, segments)
    total, lengths = _embedded(ids, tables, mask, lambda _, rows: rows)
    return [ops.layer_norm(total, gamma, beta, epsilon=epsilon), lengths, total]


@converts(
    "com.microsoft.QEmbedLayerNormalization", "I I? A B C? D E I? T T T? T T A B C? D E -> T I"
)
def _quantized_embed_layer_norm(
    input_ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    word_scale: Tensor,
    position_scale: Tensor,
    segment_scale: Tensor | None,
    gamma_scale: Tensor,
    beta_scale: Tensor,
    word_zero: Tensor,
    position_zero: Tensor,
    segment_zero: Tensor | None,
    gamma_zero: Tensor,
    beta_zero: Tensor,
    *,
    epsilon: float = _BERT_EPSILON,
) -> list[Tensor]:
    """The tables stay bytes: only the rows that are read are dequantized."""
    scales, zeros = (
        (word_scale, position_scale, segment_scale),
        (word_zero, position_zero, segment_zero),
    )

    def as_real(n: int, rows: Tensor) -> Tensor:
        expect(scale := scales[n], "the segments' scale", "left out", "one")
        assert scale
        return real_values(rows, scale, zeros[n])

    ids, tables = (input_ids, None, segment_ids), (words, positions, segments)
    total, lengths = _embedded(ids, tables, mask, as_real)
    gamma, beta = (
        real_values(gamma, gamma_scale, gamma_zero),
        real_values(beta, beta_scale, beta_zero),
    )
    return [ops.layer_norm(total, gamma, beta, epsilon=epsilon), lengths]
