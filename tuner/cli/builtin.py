"""The workloads that `tune run` knows by name. Each returns its arguments, as a user's does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import te
from te import Tensor


def matmul(m: int = 1024, n: int = 1024, k: int = 1024, dtype: str = "float32") -> list[Tensor]:
    """(m, k) @ (k, n)."""
    a, b = te.placeholder((m, k), dtype, name="A"), te.placeholder((k, n), dtype, name="B")
    r = te.reduce_axis((0, k), name="r")
    return [a, b, te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[r, j], axis=r), name="C")]


def dense(m: int = 128, n: int = 3072, k: int = 768, dtype: str = "float32") -> list[Tensor]:
    """(m, k) @ constant (k, n), plus a bias."""
    x, weights = te.placeholder((m, k), dtype, name="X"), _weights((k, n), dtype, "W")
    r = te.reduce_axis((0, k), name="r")
    total = te.compute((m, n), lambda i, j: te.sum(x[i, r] * weights[r, j], axis=r), name="S")
    bias = _weights((n,), dtype, "bias")
    return [x, te.compute((m, n), lambda i, j: total[i, j] + bias[j], name="Y")]


def conv2d(
    batch: int = 1,
    height: int = 56,
    width: int = 56,
    channels: int = 64,
    filters: int = 64,
    kernel: int = 3,
    stride: int = 1,
    dtype: str = "float32",
) -> list[Tensor]:
    """NHWC, with constant weights, "same" padding, a bias and ReLU."""
    x = te.placeholder((batch, height, width, channels), dtype, name="X")
    padded, weights = _padded(x, kernel), _weights((kernel, kernel, channels, filters), dtype, "W")
    u, v = te.reduce_axis((0, kernel), name="u"), te.reduce_axis((0, kernel), name="v")
    r = te.reduce_axis((0, channels), name="r")

    def window(n: Any, h: Any, w: Any, c: Any) -> te.Expr:
        return te.sum(
            padded[n, h * stride + u, w * stride + v, r] * weights[u, v, r, c], axis=[u, v, r]
        )

    return [x, _activated(window, x, stride, filters)]


def depthwise_conv2d(
    batch: int = 1,
    height: int = 112,
    width: int = 112,
    channels: int = 32,
    kernel: int = 3,
    stride: int = 1,
    dtype: str = "float32",
) -> list[Tensor]:
    """NHWC, with constant weights, "same" padding, a bias and ReLU."""
    x = te.placeholder((batch, height, width, channels), dtype, name="X")
    padded, weights = _padded(x, kernel), _weights((kernel, kernel, channels), dtype, "W")
    u, v = te.reduce_axis((0, kernel), name="u"), te.reduce_axis((0, kernel), name="v")

    def window(n: Any, h: Any, w: Any, c: Any) -> te.Expr:
        return te.sum(padded[n, h * stride + u, w * stride + v, c] * weights[u, v, c], axis=[u, v])

    return [x, _activated(window, x, stride, channels)]


def softmax(m: int = 1536, n: int = 512, dtype: str = "float32") -> list[Tensor]:
    """Along the rows of an (m, n) matrix."""
    x, r = te.placeholder((m, n), dtype, name="X"), te.reduce_axis((0, n), name="r")
    largest = te.compute((m,), lambda i: te.max(x[i, r], axis=r), name="M")
    powers = te.compute((m, n), lambda i, j: te.exp(x[i, j] - largest[i]), name="E")
    total = te.compute((m,), lambda i: te.sum(powers[i, r], axis=r), name="S")
    return [x, te.compute((m, n), lambda i, j: powers[i, j] / total[i], name="Y")]


BUILT_IN: dict[str, Callable[..., list[Tensor]]] = {
    function.__name__: function for function in (matmul, dense, conv2d, depthwise_conv2d, softmax)
}


def _weights(shape: tuple[int, ...], dtype: str, name: str) -> Tensor:
    return te.constant(np.random.default_rng(0).standard_normal(shape, np.float32), dtype, name)


def _padded(x: Tensor, kernel: int) -> Tensor:
    (batch, height, width, channels), before = x.shape, (kernel - 1) // 2

    def element(n: Any, h: Any, w: Any, c: Any) -> te.Expr:
        inside = te.all(h >= before, h < height + before, w >= before, w < width + before)
        return te.if_then_else(inside, x[n, h - before, w - before, c], 0)

    padded: Tensor = te.compute(
        (batch, height + kernel - 1, width + kernel - 1, channels), element, name="P"
    )
    return padded


def _activated(window: Callable[..., te.Expr], x: Tensor, stride: int, channels: int) -> Tensor:
    batch, height, width, _ = x.shape
    shape = (batch, -(-height // stride), -(-width // stride), channels)
    total, bias = te.compute(shape, window, name="S"), _weights((channels,), x.dtype, "bias")
    result: Tensor = te.compute(
        shape, lambda n, h, w, c: te.max(total[n, h, w, c] + bias[c], 0), name="Y"
    )
    return result
