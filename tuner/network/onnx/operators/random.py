"""Random numbers, as a formula: each element is a hash of the node's key and its own position.

So they are the same under any schedule, on any number of threads, and in every run of an engine.
The hash is the output function of Steele, Lea and Flood's SplitMix64. The key is a constant and not
an attribute, so that records and kernels serve every seed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import te
from te import ops
from te.lang import dtypes
from te.lang.tensor import Tensor
from te.ops.base import Operand, built_in
from te.ops.checks import either, expect, expect_dtype, expect_rank
from te.ops.formulas import flat, tabulate
from tuner.network.graph.constants import holding
from tuner.network.onnx.registry import Dtype, Seed, converts


def _key(seed: float | None) -> Tensor:
    """Without a seed, it comes from the operating system."""
    entropy = None if seed is None else int(np.float32(seed).view("uint32"))
    return holding(np.random.SeedSequence(entropy).generate_state(1, np.uint64), "key")


def _fraction(key: Tensor, position: Any, dtype: str) -> Any:
    """Uniform between 0 and 1, and never either, in float32 or float64."""
    counter = (te.const(1, "int64") + position).astype("uint64")
    x = key[0] + counter * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    bits, whole = (52, "int64") if dtype == "float64" else (23, "int32")
    return (((x ^ (x >> 31)) >> (64 - bits)).astype(whole).astype(dtype) + 0.5) * 2.0**-bits


def _working(dtype: str) -> str:
    expect(dtype in dtypes.FLOATS, "dtype", dtype, either(dtypes.FLOATS))
    return dtypes.accumulator(dtype)


@built_in()
def uniform(key: Operand, shape: Sequence[Any], dtype: str, low: float, high: float) -> Tensor:
    def element(*i: Any) -> Any:
        return (_fraction(key, flat(i, shape), _working(dtype)) * (high - low) + low).astype(dtype)

    return tabulate(shape, element, "uniform")


@built_in()
def normal(key: Operand, shape: Sequence[Any], dtype: str, mean: float, scale: float) -> Tensor:
    """By Box and Muller's transform."""

    def element(*i: Any) -> Any:
        u, v = (_fraction(key, 2 * flat(i, shape) + n, _working(dtype)) for n in range(2))
        return (te.sqrt(-2 * te.log(u)) * te.cos(2 * math.pi * v) * scale + mean).astype(dtype)

    return tabulate(shape, element, "normal")


@converts("RandomUniform")
def _random_uniform(
    *, shape: tuple[int, ...], dtype: Dtype, low: float, high: float, seed: Seed = None
) -> Tensor:
    return uniform(_key(seed), shape, dtype, low, high)


@converts("RandomUniformLike")
def _random_uniform_like(
    x: Tensor, *, dtype: Dtype = None, low: float, high: float, seed: Seed = None
) -> Tensor:
    return uniform(_key(seed), x.shape, dtype or x.dtype, low, high)


@converts("RandomNormal")
def _random_normal(
    *, shape: tuple[int, ...], dtype: Dtype, mean: float, scale: float, seed: Seed = None
) -> Tensor:
    return normal(_key(seed), shape, dtype, mean, scale)


@converts("RandomNormalLike")
def _random_normal_like(
    x: Tensor, *, dtype: Dtype = None, mean: float, scale: float, seed: Seed = None
) -> Tensor:
    return normal(_key(seed), x.shape, dtype or x.dtype, mean, scale)


@converts("Bernoulli")
def _bernoulli(x: Tensor, *, dtype: Dtype = None, seed: Seed = None) -> Tensor:
    expect_dtype("input", x)
    draws = uniform(_key(seed), x.shape, _working(x.dtype), 0.0, 1.0)
    return ops.cast(ops.less(draws, ops.cast(x, draws.dtype)), dtype or x.dtype)


@converts("Multinomial")
def _multinomial(logits: Tensor, *, dtype: Dtype, sample_size: int, seed: Seed = None) -> Tensor:
    """The class whose logit is largest once Gumbel's noise is added."""
    expect_rank("input", logits, 2, 2)
    expect(sample_size >= 1, "sample_size", sample_size, "1 or more")
    batch, classes = logits.shape
    draws = uniform(_key(seed), (batch, sample_size, classes), _working(logits.dtype), 0.0, 1.0)
    noise = ops.log(ops.negative(ops.log(draws)))
    scores = ops.subtract(ops.reshape(logits, (batch, 1, classes)), noise)
    return ops.cast(ops.argmax(scores, 2, keepdims=False), dtype)
