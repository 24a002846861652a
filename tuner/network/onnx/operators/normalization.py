"""Softmax and the normalizations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import te
from te import ops
from te.lang.tensor import Tensor
from te.ops.base import Operand, built_in
from te.ops.checks import axis_of, expect_dtype, expect_rank, expect_shape, whole
from te.ops.formulas import exact_quotient, product, tabulate
from tuner.network.onnx.operators.indexing import one_hot
from tuner.network.onnx.registry import Context, Dtype, converts


def _axes(x: Tensor, axis: int, node: Context) -> list[int]:
    """Before opset 13, all the axes from `axis` on count as one."""
    return list(range(axis_of(x, axis), x.ndim))[: None if node.opset < 13 else 1]


def _cast(x: Tensor, dtype: str) -> Tensor:
    return x if x.dtype == dtype else ops.cast(x, dtype)


def _moments(x: Tensor, axes: Sequence[int] | None) -> tuple[Tensor, Tensor]:
    """The mean and the variance, which keep the axes."""
    mean = ops.reduce_mean(x, axes, keepdims=True)
    return mean, ops.reduce_mean(ops.power(ops.subtract(x, mean), 2), axes, keepdims=True)


@converts("Softmax")
def _softmax(x: Tensor, *, axis: int, node: Context) -> Tensor:
    return ops.softmax(x, _axes(x, axis, node))


@converts("LogSoftmax")
def _log_softmax(x: Tensor, *, axis: int, node: Context) -> Tensor:
    return ops.log_softmax(x, _axes(x, axis, node))


@converts("Hardmax")
def _hardmax(x: Tensor, *, axis: int, node: Context) -> Tensor:
    first, *others = _axes(x, axis, node)
    rows = ops.reshape(x, [*x.shape[:first], product(x.shape[first:])]) if others else x
    marks = one_hot(ops.argmax(rows, first), te.constant([0, 1], x.dtype), rows.shape[first], first)
    return ops.reshape(marks, x.shape)


@converts("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: Dtype,
) -> tuple[Tensor, ...]:
    """The statistics are never taken in less than float32, whatever type they are stashed in."""
    mean, variance = _moments(x, range(axis_of(x, axis), x.ndim))
    inverse = ops.divide(1, ops.sqrt(ops.add(variance, epsilon)))
    y = ops.layer_norm(x, scale, bias, axis=axis, epsilon=epsilon)
    return y, _cast(mean, stash_type), _cast(inverse, stash_type)


@converts("BatchNormalization")
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    spatial: Literal[1] = 1,
    training_mode: Literal[0, 1] = 0,
    node: Context,
) -> list[Tensor]:
    """Before opset 14, to declare more than one output asks for training, even if none is read.

    Training uses the batch's own statistics. Its last output is the inverse of their deviation,
    as in ONNX Runtime; the standard leaves that open.
    """
    if not (training_mode or (node.opset < 14 and any(node.outputs[1:]))):
        return [ops.batch_norm(x, scale, bias, mean, variance, epsilon=epsilon)]
    expect_rank("input", x, 2)
    own = [ops.reshape(y, x.shape[1:2]) for y in _moments(x, [0, *range(2, x.ndim)])]
    running = []
    for role, old, new in zip(("mean", "variance"), (mean, variance), own, strict=True):
        expect_shape(role, old, new.shape)
        step = _cast(ops.multiply(new, 1 - momentum), old.dtype)
        running.append(ops.add(ops.multiply(old, momentum), step))
    inverse = ops.divide(1, ops.sqrt(ops.add(own[1], epsilon)))
    return [ops.batch_norm(x, scale, bias, *own, epsilon=epsilon), *running, own[0], inverse]


@converts("MeanVarianceNormalization")
def _mean_variance_norm(x: Tensor, *, axes: tuple[int, ...], epsilon: float = 1e-9) -> Tensor:
    """The standard's definition takes E[x²] - E[x]², which cancels, and is for float32 only."""
    mean, variance = _moments(x, axes or None)
    return ops.divide(ops.subtract(x, mean), ops.add(ops.sqrt(variance), epsilon))


@converts("InstanceNormalization")
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    expect_rank("input", x, 3)
    expect_shape("scale", scale, x.shape[1:2])
    expect_shape("bias", bias, x.shape[1:2])
    scale, bias = (ops.reshape(y, [x.shape[1], *[1] * (x.ndim - 2)]) for y in (scale, bias))
    return ops.layer_norm(x, scale, bias, axis=2, epsilon=epsilon)


@converts("GroupNormalization")
def _group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    epsilon: float,
    num_groups: int,
    stash_type: Dtype = "float32",
    node: Context,
) -> Tensor:
    """Before opset 21, a whole group has one scale and bias. The standard's definition cancels."""
    return group_norm(x, scale, bias, num_groups, epsilon, is_shared=node.opset < 21)


def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, count: int, epsilon: float, is_shared: bool = False
) -> Tensor:
    expect_rank("input", x, 2)
    each = exact_quotient("the channel count", x.shape[1], whole("the number of groups", count))
    own = 1 if is_shared else each
    expect_shape("scale", scale, [count * own])
    expect_shape("bias", bias, [count * own])
    scale, bias = (ops.reshape(y, [count, own, *[1] * (x.ndim - 2)]) for y in (scale, bias))
    groups = ops.reshape(x, [x.shape[0], count, each, *x.shape[2:]])
    return ops.reshape(ops.layer_norm(groups, scale, bias, axis=2, epsilon=epsilon), x.shape)


@converts("LpNormalization")
def _lp_norm(x: Tensor, *, axis: int, p: Literal[1, 2]) -> Tensor:
    norm = (
        ops.reduce_l2(x, axis, keepdims=True)
        if p == 2
        else ops.reduce_sum(ops.abs(x), axis, keepdims=True)
    )
    return ops.divide(x, ops.where(ops.equal(norm, 0), 1, norm))


@converts("LRN")
@built_in()
def local_response_norm(x: Operand, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    expect_rank("input", x, 2)
    expect_dtype("input", x)
    before, channels = (whole("size", size) - 1) // 2, x.shape[1]
    r = te.reduce_axis((0, size), name="r")

    def square(n: Any, c: Any, *at: Any) -> Any:
        inside = te.all(c >= before, c - before < channels)
        return te.if_then_else(inside, x(n, c - before, *at) ** 2, 0)

    squares = tabulate([x.shape[0], channels + size - 1, *x.shape[2:]], square, "squares")
    sums = tabulate(x.shape, lambda n, c, *at: te.sum(squares(n, c + r, *at), r), "sums")

    def element(*i: Any) -> Any:
        # A general power takes twice the instructions, to get its last bit right.
        factor = te.exp(te.log(bias + alpha / size * sums[i]) * -beta)
        return x[i] * factor

    return tabulate(x.shape, element, "lrn")
