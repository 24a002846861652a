"""Fourier transforms. A last axis holds the real and the imaginary part, or only the real one.

A short transform is a product with a matrix of roots of unity. A long one is split by a factor of
its length, as by Cooley and Tukey. With N = A·B and w(N) = exp(-2πi / N):

    X[c + A·d] = Σb w(B)^(b·d) · w(N)^(b·c) · Σa w(A)^(a·c) · x[a·B + b]

That is B transforms of length A, a product with twiddle factors, and A transforms of length B. All
is computed in float64, since a weak bin would otherwise be lost in the rounding of the strong ones.
"""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

import te
from te import ops
from te.errors import UnsupportedError
from te.lang import dtypes
from te.lang.dtypes import Array
from te.lang.tensor import Tensor
from te.ops.base import Operand, built_in
from te.ops.checks import axis_of, expect, expect_at_least, expect_rank, expect_shape, same
from te.ops.formulas import product, simplified, tabulate
from te.ops.movement import window
from tuner.network.graph.constants import holding
from tuner.network.onnx.operators.movement import single
from tuner.network.onnx.registry import Dtype, Static, converts

# The longest factor that is worth splitting off, and the longest transform to keep a matrix for.
_RADIX, _LONGEST_MATRIX = 32, 512


@converts("DFT")
def _dft(
    x: Tensor,
    dft_length: Static = None,
    axis: Static = None,
    *,
    inverse: Literal[0, 1],
    onesided: Literal[0, 1],
) -> Tensor:
    """Up to opset 19 `axis` is an attribute, whose default is 1."""
    expect_rank("input", x, 2)
    along = axis_of(x, -2 if axis is None else single(axis))
    expect(along < x.ndim - 1, "axis", axis, "any but the last")
    is_from_half = bool(inverse and onesided)
    _expect_parts(x, [2] if is_from_half else [1] if onesided else [1, 2])
    given = x.shape[along]
    default = simplified(2 * (given - 1)) if is_from_half else given
    length = default if dft_length is None else single(dft_length)
    expect_at_least("dft_length", length, 1)

    order = [*(n for n in range(x.ndim - 1) if n != along), along, x.ndim - 1]
    others = [x.shape[n] for n in order[:-2]]
    rows = ops.reshape(ops.transpose(x, order), (product(others), given, x.shape[-1]))
    y = _transform(whole_signal(rows, length, is_from_half), 1 if inverse else -1)
    if inverse:
        y = divided_by_length(y, 1 if onesided else 2)
    elif onesided:
        y = window(y, 1, 0, length // 2 + 1)
    y = ops.reshape(ops.cast(y, x.dtype), (*others, *y.shape[1:]))
    return ops.permute(y, order)


@converts("STFT")
def _stft(
    signal: Tensor,
    frame_step: Static,
    weights: Tensor | None = None,
    frame_length: Static = None,
    *,
    onesided: Literal[0, 1],
) -> Tensor:
    if signal.ndim == 2:  # as PyTorch writes a real signal
        signal = ops.reshape(signal, (*signal.shape, 1))
    expect_rank("signal", signal, 3, 3)
    _expect_parts(signal, [1] if onesided else [1, 2])
    if not isinstance(step := single(frame_step), int):
        raise UnsupportedError("STFT with a symbolic step")
    expect_at_least("frame_step", step, 1)
    length = signal.shape[1] if frame_length is None else single(frame_length)
    if weights is not None:
        expect_rank("window", weights, 1, 1)
        length = weights.shape[0] if frame_length is None else length
        expect_shape("window", weights, [length])
    expect_at_least("frame_length", length, 1)
    expect_at_least("the signal's length, less a frame's,", simplified(signal.shape[1] - length), 0)
    framed = frames(signal, weights, length=length, step=step)
    y = _transform(ops.reshape(framed, (product(framed.shape[:2]), *framed.shape[2:])), -1)
    y = window(y, 1, 0, length // 2 + 1) if onesided else y
    return ops.reshape(ops.cast(y, signal.dtype), (*framed.shape[:2], *y.shape[1:]))


def _expect_parts(x: Tensor, allowed: list[int]) -> None:
    fits = any(same(x.shape[-1], n) for n in allowed)
    expect(fits, f"the last extent of '{x.name}'", x.shape[-1], " or ".join(map(str, allowed)))


@built_in(inputs=2)
def frames(signal: Operand, weights: Operand = None, *, length: Any, step: int) -> Tensor:
    def element(n: Any, frame: Any, k: Any, part: Any) -> Any:
        value = signal[n, frame * step + k, part].astype("float64")
        return value if weights is None else value * weights[k].astype("float64")

    batch, total, parts = signal.shape
    return tabulate((batch, (total - length) // step + 1, length, parts), element, "frames")


@built_in()
def whole_signal(x: Operand, length: Any, is_half: bool) -> Tensor:
    """Rows, cut or padded with zeros. Half a spectrum goes on with its conjugate, in reverse."""

    def element(row: Any, k: Any, part: Any) -> Any:
        at = te.min(k, length - k) if is_half else k
        value = te.if_then_else(at < x.shape[1], x[row, at, part].astype("float64"), 0)
        return te.if_then_else(te.all(at != k, part == 1), -value, value) if is_half else value

    return tabulate((x.shape[0], length, x.shape[2]), element, "signal")


@built_in()
def divided_by_length(x: Operand, parts: int) -> Tensor:
    return tabulate((*x.shape[:2], parts), lambda *i: x[i] / x.shape[1], "scaled")


def _transform(x: Tensor, sign: int) -> Tensor:
    """Of each row of float64 `(rows, length, parts)`, without scaling."""
    rows, length, parts = x.shape
    if not isinstance(length, int):
        return summed_directly(x, sign)
    factors = [n for n in range(2, math.isqrt(length) + 1) if length % n == 0]
    if length <= _RADIX or not factors:
        if length > _LONGEST_MATRIX:
            return summed_directly(x, sign)
        roots = _roots(length, length, length, sign)
        both = np.stack([_as_pairs(roots), _as_pairs(1j * roots)][:parts], axis=1)
        matrix = holding(both.reshape(length * parts, length * 2), "roots")
        y = ops.matmul(ops.reshape(x, (rows, length * parts)), matrix)
        return ops.reshape(y, (rows, length, 2))
    a = max((n for n in factors if n <= _RADIX), default=factors[0])
    b = length // a

    def swapped(y: Tensor, first: int, second: int) -> Tensor:
        return ops.transpose(ops.reshape(y, (rows, first, second, y.shape[-1])), (0, 2, 1, 3))

    inner = _transform(ops.reshape(swapped(x, a, b), (rows * b, a, parts)), sign)
    twiddles = holding(_as_pairs(_roots(a, b, length, sign)), "twiddles")
    turned = complex_product(swapped(inner, b, a), twiddles)
    outer = _transform(ops.reshape(turned, (rows * a, b, 2)), sign)
    return ops.reshape(swapped(outer, a, b), (rows, length, 2))


def _roots(rows: int, columns: int, length: int, sign: int) -> Array:
    powers = np.outer(np.arange(rows), np.arange(columns)) % length
    return np.asarray(np.exp(sign * 2j * np.pi / length * powers))


def _as_pairs(values: Array) -> Array:
    return np.stack([values.real, values.imag], axis=-1)


def _times(real: Any, imaginary: Any, factors: Tensor, at: tuple[Any, ...], part: Any) -> Any:
    """One part of a complex product. `imaginary` is None for a real number."""
    result = real * factors(*at, part)
    if imaginary is None:
        return result
    return result + imaginary * (factors(*at, 1 - part) * (2 * part - 1).astype("float64"))


@built_in(inputs=2)
def complex_product(x: Operand, factors: Operand) -> Tensor:
    def element(row: Any, c: Any, b: Any, part: Any) -> Any:
        return _times(x[row, c, b, 0], x[row, c, b, 1], factors, (c, b), part)

    return tabulate(x.shape, element, "turned")


@built_in()
def summed_directly(x: Operand, sign: int) -> Tensor:
    """For a length with no known factor. It takes quadratic time, but only one row of roots."""
    rows, length, parts = x.shape

    def root(n: Any, part: Any) -> Any:
        angle = n.astype("float64") * (sign * 2 * math.pi) / length
        return te.if_then_else(part == 0, te.cos(angle), te.sin(angle))

    def element(row: Any, k: Any, part: Any) -> Any:
        n = te.reduce_axis((0, length), name="n")
        imaginary = x[row, n, 1] if parts == 2 else None
        return te.sum(_times(x[row, n, 0], imaginary, roots, (n * k % length,), part), axis=n)

    roots = tabulate((length, 2), root, "roots")
    return tabulate((rows, length, 2), element, "dft")


@converts("MelWeightMatrix")
def _mel_weight_matrix(
    num_mel_bins: Static,
    dft_length: Static,
    sample_rate: Static,
    lower_edge_hertz: Static,
    upper_edge_hertz: Static,
    *,
    output_datatype: Dtype,
) -> Tensor:
    """Triangles whose corners are whole bins, spaced in mels as in ONNX Runtime."""
    given = (num_mel_bins, dft_length, sample_rate, lower_edge_hertz, upper_edge_hertz)
    bands, length, rate, low, high = numbers = [single(x) for x in given]
    if not all(isinstance(x, int | float) for x in numbers):
        raise UnsupportedError("MelWeightMatrix of symbolic sizes")
    expect(min(bands, length, rate) > 0, "its sizes and rate", numbers[:3], "positive ones")
    expect(0 <= low <= high <= rate / 2, "its edges", (low, high), f"within 0 to {rate / 2} Hz")
    # A mel is a multiple of this logarithm.
    pitches = np.linspace(math.log1p(low / 700), math.log1p(high / 700), bands + 2, endpoint=False)
    corners = (length + 1) * 700 * np.expm1(pitches) // rate
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    slope = 1 / np.maximum(np.where(bins < peak, peak - left, right - peak), 1)
    weights = np.maximum(1 - np.abs(bins - peak) * slope, 0)
    weights[(bins != peak) & ((bins <= left) | (bins >= right))] = 0
    return holding(weights.astype(dtypes.to_numpy(output_datatype)), "mel_weights")
