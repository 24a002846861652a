"""Softmax, and layer and batch normalization."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import te
from te import ops
from te.lang import Tensor
from tuner.network.graph.operators import filled, pointwise
from tuner.network.torch.operators.reductions import variance
from tuner.network.torch.registry import Result, converts


@converts("_softmax")
def _softmax(out: Result, x: Tensor, axis: int, _: bool) -> Tensor:
    return ops.softmax(x, axis)


@converts("_safe_softmax")
def _safe_softmax(out: Result, x: Tensor, axis: int) -> Tensor:
    return zero_where_all_is_masked(ops.softmax(x, axis), x, axis)


def zero_where_all_is_masked(result: Tensor, scores: Tensor, axis: int) -> Tensor:
    """PyTorch's attention gives 0 for a query that sees no key, where a softmax gives NaN."""
    return pointwise(
        "unless_masked", _unless_masked, result, ops.reduce_max(scores, axis, keepdims=True)
    )


def _unless_masked(value: Any, largest: Any) -> Any:
    return te.if_then_else(largest == -math.inf, 0, value)


@converts("_log_softmax")
def _log_softmax(out: Result, x: Tensor, axis: int, _: bool) -> Tensor:
    return ops.log_softmax(x, axis)


@converts("native_layer_norm")
def _layer_norm(
    out: Result, x: Tensor, shape: Sequence[Any], scale: Any, bias: Any, epsilon: float
) -> list[Tensor]:
    """The result, and for the backward graph the mean and the inverse deviation."""
    axes = range(x.ndim - len(shape), x.ndim)
    mean = ops.reduce_mean(x, axes, keepdims=True)
    factor = pointwise("inverse_root", _inverse_root, variance(x, mean, axes, 0), epsilon)
    return [ops.layer_norm(x, scale, bias, axis=axes[0], epsilon=epsilon), mean, factor]


def _inverse_root(x: Any, epsilon: float) -> Any:
    return te.rsqrt(x + epsilon)


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    out: Result, x: Tensor, scale: Any, bias: Any, mean: Tensor, spread: Tensor, *settings: float
) -> list[Tensor]:
    _, epsilon = settings
    scale, bias = scale or filled(mean.shape, 1, x.dtype), bias or filled(mean.shape, 0, x.dtype)
    nothing = filled([0], 0, x.dtype)
    return [ops.batch_norm(x, scale, bias, mean, spread, epsilon=epsilon), nothing, nothing]
