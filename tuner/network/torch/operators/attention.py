"""Attention, and the whole layers that `torch.nn` runs as one operator in inference."""

from __future__ import annotations

import math
from typing import Any

from te import ops
from te.lang import Tensor
from te.ops.movement import window
from tuner.network.torch.operators.normalization import zero_where_all_is_masked
from tuner.network.torch.registry import Result, converts, require

# A mask is of queries and keys, of the batch and keys, or of all four axes.
_OF_KEYS = 1


@converts("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    out: Result,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    is_causal: bool,
    mask: Tensor | None,
    scale: float | None,
) -> list[Tensor]:
    require(1 not in out.used and not dropout, "dropout, or the logarithms of its sums")
    require(not (mask and is_causal), "both a mask and is_causal")
    y = ops.attention(query, key, value, mask, causal=is_causal, scale=scale)
    return [zero_where_all_is_masked(y, mask, -1) if mask else y]


def _linear(x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    return ops.dense(x, weights, bias, transpose_weights=True)


@converts("_native_multi_head_attention")
def _multi_head_attention(
    out: Result,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weights: Tensor,
    bias: Tensor,
    last_weights: Tensor,
    last_bias: Tensor,
    mask: Tensor | None,
    needs_weights: bool,
    averages: bool,
    mask_type: int | None,
) -> list[Tensor]:
    """Any element of the mask that is not 0 hides a key."""

    def projected(n: int, x: Tensor) -> Tensor:
        y = _linear(x, *(window(z, 0, n * width, width) for z in (weights, bias)))
        return ops.transpose(ops.reshape(y, [*x.shape[:2], heads, width // heads]), [0, 2, 1, 3])

    q, k, v = (projected(n, x) for n, x in enumerate((query, key, value)))
    if mask and mask_type == _OF_KEYS:
        mask = ops.reshape(mask, [mask.shape[0], 1, 1, mask.shape[-1]])
    mask = mask and ops.equal(mask, 0)
    mixed, others = ops.attention(q, k, v, mask), []
    if 1 in out.used:
        require(needs_weights, "weights that were not asked for")
        scores = ops.multiply(ops.matmul(q, k, transpose_b=True), (width // heads) ** -0.5)
        shares = ops.softmax(ops.where(mask, scores, -math.inf) if mask else scores)
        mixed, others = ops.matmul(shares, v), [ops.reduce_mean(shares, 1) if averages else shares]
    joined = ops.reshape(ops.transpose(mixed, [0, 2, 1, 3]), query.shape)
    return [_linear(joined, last_weights, last_bias), *others]


@converts("_transformer_encoder_layer_fwd")
def _encoder_layer(out: Result, x: Tensor, *arguments: Any) -> Tensor:
    attention, (uses_gelu, normalizes_first, epsilon) = arguments[:6], arguments[6:9]
    *norms, up, down, (mask, mask_type) = zip(arguments[9::2], arguments[10::2], strict=True)

    def attend(y: Tensor) -> Tensor:
        settings: list[Any] = [*attention, mask, False, False, mask_type]
        return _multi_head_attention(out, y, y, y, *settings)[0]

    def feed_forward(y: Tensor) -> Tensor:
        return _linear((ops.gelu if uses_gelu else ops.relu)(_linear(y, *up)), *down)

    for block, norm in zip((attend, feed_forward), norms, strict=True):
        if normalizes_first:
            x = ops.add(x, block(ops.layer_norm(x, *norm, epsilon=epsilon)))
        else:
            x = ops.layer_norm(ops.add(x, block(x)), *norm, epsilon=epsilon)
    return x
