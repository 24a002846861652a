"""The evaluator's arithmetic: NumPy's own, or float64 with a bound on a kernel's error.

No fixed tolerance can verify a kernel: it is too tight where terms cancel, and too loose elsewhere.
So `Bounded` carries with each value how far a correct kernel may be from it. An operation inherits
what its operands' errors can do to it, and adds its own rounding. In float32, with ε = 2⁻²³:

    x * y          = 1000.1 ± 1000.1 ε     one rounding
    x * y - 1000   =    0.1 ± 1000.2 ε     the same error, now a thousandth of the value

This is running error analysis (Higham, "Accuracy and Stability of Numerical Algorithms", chapter
3). A sum of n terms gets a bound that grows like √n, and not n, after Higham and Mary, "A New
Approach to Probabilistic Rounding Error Analysis" (2019).

The bound of a sum of products is itself a sum of products, of magnitudes and errors, so BLAS
computes both.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from te.evaluator.contraction import inner_product
from te.lang import dtypes
from te.lang.dtypes import Array
from te.lang.expr import Op
from te.lang.meaning import apply, cast
from te.lang.opcodes import TRANSCENDENTALS

_MATHS_ULPS = 5
# NumPy's pairwise sum adds this many terms one after another.
_NUMPY_RUN = 16
_EXACT_OPS = frozenset(
    {Op.NEG, Op.ABS, Op.MAX, Op.MIN, Op.SELECT, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND, Op.FMOD}
)
# Between two integers, these may give anything.
_ON_BITS = frozenset({Op.AND, Op.OR, Op.XOR, Op.POPCOUNT})


class Sample(NamedTuple):
    """Values at many points. A correct kernel is within `error` of them; None means exactly."""

    value: Array
    error: Array | None = None

    def map(self, function: Callable[[Array], Array]) -> Sample:
        """Rearrange the points."""
        if self.error is None:
            return Sample(function(self.value))
        value, error = np.broadcast_arrays(self.value, self.error)
        return Sample(function(value), function(error))

    def take(self, offsets: Array) -> Sample:
        """The points at row-major offsets."""
        return self.map(lambda x: np.asarray(x.reshape(-1).take(offsets)))

    def broadcast_to(self, shape: tuple[int, ...]) -> Sample:
        return self.map(lambda x: np.broadcast_to(x, shape))


# What an operand of a contraction is made of: the values that multiply, divide or mask it.
Factors = Sequence[tuple[Op, Sample]]


class Exact:
    """NumPy's arithmetic, in each expression's own dtype."""

    def load(self, values: Array) -> Sample:
        return Sample(values)

    def call(self, op: Op, dtype: str, operands: Sequence[Sample]) -> Sample:
        return Sample(apply(op, dtypes.to_numpy(dtype), [operand.value for operand in operands]))

    def view(self, x: Sample, source: str, dtype: str) -> Sample:
        """The bits that `x` has in the dtype `source`, as a `dtype`."""
        stored = np.asarray(x.value, dtypes.to_numpy(source))
        return self.load(stored.view(dtypes.to_numpy(dtype)))

    def fold(self, op: Op, terms: Sample, dtype: str, count: int) -> Sample:
        """Sum, max or min along the last axis, which holds some of `count` terms in all."""
        values = np.ascontiguousarray(terms.value)  # NumPy adds pairwise only along memory
        return Sample(getattr(np, op.value).reduce(values, axis=-1, dtype=values.dtype))

    def contract(
        self,
        operands: Sequence[Sample],
        factors: Sequence[Factors],
        product_dtype: str,
        dtype: str,
        count: int,
    ) -> Sample | None:
        """`fold` of the products of two operands, each of which was made of its `factors`.

        It is None where BLAS would not give the formula's result: near an overflow, for one.
        """
        left, right = (x.value for x in operands)
        if dtype not in dtypes.FLOATS:
            if _peak(left) * _peak(right) * left.shape[-1] >= 2**53:
                return None
            total = inner_product(left.astype(np.float64), right.astype(np.float64))
            return Sample(total.astype(np.int64).astype(left.dtype))
        if product_dtype != dtype or _reach(factors) * count >= _largest(dtype):
            return None
        return Sample(inner_product(left, right, _pairwise_matmul))

    def summed(self, total: Sample, dtype: str, count: int) -> Sample:
        """A result of a whole reduction that adds floats."""
        return total

    def summed_in_order(self, total: Sample, dtype: str, counts: Array, sizes: Array) -> Sample:
        """The same where a kernel adds `counts` terms in a row, whose magnitudes sum to `sizes`."""
        return total

    def opaque(
        self, function: Callable[[Sequence[Array]], list[Array]], inputs: Sequence[Sample]
    ) -> list[Sample]:
        """The outputs of a function whose insides are unknown."""
        return list(map(Sample, function([x.value for x in inputs])))


class Bounded(Exact):
    """Floats are float64, and carry how far a kernel in the declared dtype may be from them.

    A kernel adds at most `longest_run` terms of a sum in a row, so no bound grows beyond that.
    """

    def __init__(self, longest_run: int) -> None:
        self._longest_run = longest_run

    def load(self, values: Array) -> Sample:
        return Sample(values if values.dtype.kind in "iub" else np.asarray(values, np.float64))

    def call(self, op: Op, dtype: str, operands: Sequence[Sample]) -> Sample:
        working = dtypes.to_numpy("float64" if dtype in dtypes.FLOATS else dtype)
        value = apply(op, working, [operand.value for operand in operands])
        error = _inherited_error(op, working, value, operands)
        if dtype not in dtypes.FLOATS or op in _EXACT_OPS:
            return Sample(value, error)
        if op in TRANSCENDENTALS:
            return _rounded(value, error, dtype, _MATHS_ULPS)
        if error is None and dtype != "float64":
            # Exact operands whose result is representable: index arithmetic in floats, say.
            return _rounded(value, None, dtype, value.astype(dtypes.to_numpy(dtype)) != value)
        return _rounded(value, error, dtype, 1)

    def view(self, x: Sample, source: str, dtype: str) -> Sample:
        """Nothing is known of the bits of an inexact number, or of a NaN."""
        is_unknown = np.isnan(x.value) if x.error is None else np.isnan(x.value) | (x.error > 0)
        error = np.where(is_unknown, np.inf, 0) if is_unknown.any() else None
        return Sample(super().view(x, source, dtype).value, error)

    def fold(self, op: Op, terms: Sample, dtype: str, count: int) -> Sample:
        value = super().fold(op, terms, dtype, count).value
        error = None
        if terms.error is not None:
            error = (np.sum if op is Op.ADD else np.max)(terms.error, axis=-1)
        if op is Op.ADD and dtype in dtypes.FLOATS:
            magnitude = np.abs(terms.value).sum(axis=-1)
            summing = np.nan_to_num(self._growth(dtype, count) * magnitude, posinf=0)
            if not np.all(magnitude <= _largest(dtype)):
                summing = np.where(_overflow_depends_on_order(terms.value, dtype), np.inf, summing)
            return _rounded(value, summing if error is None else summing + error, dtype, 1)
        return Sample(value, error)

    def contract(
        self,
        operands: Sequence[Sample],
        factors: Sequence[Factors],
        product_dtype: str,
        dtype: str,
        count: int,
    ) -> Sample | None:
        (left, left_error), (right, right_error) = operands
        errors = [x for x in (left_error, right_error) if x is not None]
        if dtype not in dtypes.FLOATS:
            return None if errors else super().contract(operands, factors, dtype, dtype, count)
        ops, reach = [op for side in factors for op, _ in side], _reach(factors)
        if 2 * reach >= min(_largest(product_dtype), _largest(dtype) / count):
            return None
        if Op.SELECT in ops and any(_peak(x) == np.inf for x in errors):
            return None  # An unknown term may be masked out.
        limits, relative = dtypes.float_limits(product_dtype), self._growth(dtype, count)
        rounding = float(limits.eps) if any(op is Op.MUL for op, _ in factors[1]) else 0
        # A sum's own bound has room for one rounding of each term, in the sum's dtype.
        if not any(x.any() for x in errors) and (
            product_dtype == dtype or _digits(left) + _digits(right) <= limits.nmant + 1
        ):
            rounding = 0
        left_size, right_size = np.abs(left), np.abs(right)
        weights = (relative + rounding) * left_size
        if left_error is not None:
            weights += (1 + rounding) * left_error
        error = inner_product(weights, right_size)
        if right_error is not None:
            farthest = left_size if left_error is None else left_size + left_error
            error += (1 + rounding) * inner_product(farthest, right_error)
        # What underflows in one product is magnified by the next.
        products = len(ops) - ops.count(Op.SELECT) - 1
        underflow = float(limits.smallest_subnormal) * (reach if products > 1 else products)
        error = np.where(np.isnan(error), np.inf, error + left.shape[-1] * underflow)
        return _rounded(inner_product(left, right), error, dtype, 1)

    def _growth(self, dtype: str, count: int) -> float:
        """Rounding errors of n additions in any order grow like the square root of n."""
        run = min(count, self._longest_run)
        return min(run, 4 * math.sqrt(run)) * float(dtypes.float_limits(dtype).eps) / 2

    def summed(self, total: Sample, dtype: str, count: int) -> Sample:
        """Equal terms all round the same way, and n of them drift by up to n / 8 ulp."""
        if dtype not in dtypes.FLOATS or total.error is None:
            return total
        return _rounded(total.value, total.error, dtype, min(count, self._longest_run) / 8)

    def summed_in_order(self, total: Sample, dtype: str, counts: Array, sizes: Array) -> Sample:
        if dtype not in dtypes.FLOATS or total.error is None:
            return total
        drift = np.sqrt(counts) * sizes + counts / 8 * np.abs(total.value)
        drift = np.nan_to_num(drift * float(dtypes.float_limits(dtype).eps), posinf=0)
        return Sample(total.value, total.error + drift)

    def opaque(
        self, function: Callable[[Sequence[Array]], list[Array]], inputs: Sequence[Sample]
    ) -> list[Sample]:
        """Its errors can only be estimated, by seeing how far it moves when its inputs do."""
        outputs = function([x.value for x in inputs])
        if all(x.error is None for x in inputs):
            return list(map(Sample, outputs))
        random = np.random.default_rng(0)
        ends = [(_ends(x), x.value.shape) for x in inputs]
        moved = function([np.choose(random.integers(len(x), size=shape), x) for x, shape in ends])
        gaps = [distance(a, b) for a, b in zip(outputs, moved, strict=True)]
        return [
            Sample(x, np.maximum(gap, 2 * gap.max(initial=0, where=gap < np.inf)))
            for x, gap in zip(outputs, gaps, strict=True)
        ]


def distance(a: Array, b: Array) -> Array:
    """|a - b| in float64: 0 between equal infinities or NaNs, and infinite from a NaN."""
    with np.errstate(all="ignore"):
        gap = np.asarray(np.abs(np.asarray(a, np.float64) - np.asarray(b, np.float64)))
        if a.dtype.kind in "iu" and b.dtype.kind in "iu":
            gap = np.maximum(gap, 1)  # float64 cannot tell large neighbours apart
        elif not np.isnan(gap).any():
            return gap
        same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0.0, np.where(np.isnan(gap), np.inf, gap))


def _largest(dtype: str) -> float:
    return float(dtypes.float_limits(dtype).max)


def _peak(x: Array) -> float:
    """The largest magnitude, which is infinite if there is a NaN."""
    peak = max(float(x.max(initial=0)), -float(x.min(initial=0)))
    return math.inf if math.isnan(peak) else peak


def _digits(x: Array) -> int:
    """The most significant bits that any of these float64 numbers has."""
    fractions = int(np.bitwise_or.reduce(x.view(np.uint64), axis=None)) | 1 << 52
    return 54 - (fractions & -fractions).bit_length()


def _reach(factors: Sequence[Factors]) -> float:
    """A bound on the product of any of these factors."""
    sizes = (_peak(1 / x.value if op is Op.DIV else x.value) for side in factors for op, x in side)
    return math.prod(max(size, 1) for size in sizes)


def _pairwise_matmul(left: Array, right: Array) -> Array:
    """A matrix product that errs about as much as NumPy's sum of the products would."""
    length = left.shape[-1]
    if left.shape[-2] == right.shape[-1] == 1:
        return np.asarray((left * right.mT).sum(axis=-1, keepdims=True))
    if length <= _NUMPY_RUN:
        return np.asarray(left @ right)
    half = length // 2
    total = _pairwise_matmul(left[..., :half], right[..., :half, :])
    total += _pairwise_matmul(left[..., half:], right[..., half:, :])
    return total


def _overflow_depends_on_order(terms: Array, dtype: str) -> Array:
    """Where the terms of one sign overflow, unless those of the other come between them.

    Such a sum may be finite, infinite or NaN. So may one whose infinite term is a product, which
    overflows only if it is not fused into the addition.
    """
    gains, losses = (np.maximum(x, 0).sum(axis=-1) for x in (terms, -terms))
    noticeable = _largest(dtype) * float(dtypes.float_limits(dtype).eps)
    overflows = np.maximum(gains, losses) > _largest(dtype)
    return np.asarray(overflows & (np.minimum(gains, losses) > noticeable))


def _inherited_error(
    op: Op, dtype: np.dtype[Any], value: Array, operands: Sequence[Sample]
) -> Array | None:
    """How far the result moves as the operands move within their own errors."""
    errors = [operand.error for operand in operands if operand.error is not None]
    if not errors:
        return None
    worst = _worst_corner(op, value, operands)
    if worst is not None and _peak(worst) < np.inf:
        return worst
    slack: Array = sum(errors[1:], errors[0])
    if op in (Op.ADD, Op.SUB, Op.NEG, Op.ABS):
        return slack
    if op in (Op.EQ, Op.NE):
        near = distance(operands[0].value, operands[1].value) <= slack
        return np.asarray(near & (slack > 0), dtype=np.float64)
    corners = list(itertools.product(*map(_ends, operands)))
    worst = np.zeros(())
    for corner in corners:
        worst = np.maximum(worst, distance(apply(op, dtype, corner), value))
    return np.maximum(worst, _between_corners(op, operands, corners, slack))


def _worst_corner(op: Op, value: Array, operands: Sequence[Sample]) -> Array | None:
    """The error of the commonest operations in closed form. It holds if it is finite."""
    if value.dtype.kind != "f":
        return None
    (x, x_error), (y, y_error) = operands[0], operands[-1]
    if op is Op.SELECT and x_error is None:
        first, second = (0.0 if error is None else error for _, error in operands[1:])
        return np.where(x, first, second)
    if op is Op.EXP and x_error is not None:
        return np.asarray(np.exp(x + x_error) - value)
    if op is Op.MUL and x_error is not None and y_error is not None:
        return np.asarray(x_error * (np.abs(y) + y_error) + np.abs(x) * y_error)
    if op is Op.MUL and x_error is not None:
        return np.asarray(x_error * np.abs(y))
    if op is Op.MUL and y_error is not None:
        return np.asarray(np.abs(x) * y_error)
    return None


def _between_corners(
    op: Op, operands: Sequence[Sample], corners: Sequence[Sequence[Array]], slack: Array
) -> Array:
    """A bound on what the corners of the operands' ranges miss: a peak, a pole or a jump."""
    x, y = operands[0], operands[-1]
    unbounded = np.zeros((), bool)
    if op in (Op.SIN, Op.COS):
        return np.asarray(np.minimum(slack, 2) ** 2)
    if op is Op.ATAN2:  # It jumps from π to -π across the negative x axis.
        return np.where(_may_be_zero(x) & (_ends(y)[0] <= 0), 2 * math.pi, 0)
    if op is Op.TAN:  # It rises everywhere but at its poles, which are π apart.
        unbounded = (slack >= 1) | (np.tan(x.value - slack) > np.tan(x.value + slack))
    elif op in (Op.ASIN, Op.ACOS, Op.ATANH):  # Both ends may be outside the domain.
        unbounded = _may_be_zero(x) & (np.abs(x.value) > 1)
    elif op in (Op.DIV, Op.FLOORDIV, Op.MOD, Op.FMOD):
        unbounded = _may_be_zero(y)
    elif op in _ON_BITS and x.value.dtype != np.bool_:
        unbounded = slack > 0
    if op is not Op.SELECT and x.value.dtype.kind in "iu":  # The ends have wrapped around.
        unbounded = unbounded | (slack == np.inf)
    bound = np.where(unbounded, np.inf, 0)
    if op in (Op.MOD, Op.FMOD):  # A sawtooth: it starts again wherever the quotient changes.
        whole = np.floor if op is Op.MOD else np.trunc
        first, *others = (whole(a / b) for a, b in corners)
        for other in others:
            bound = np.maximum(bound, np.where(other != first, 2 * (np.abs(y.value) + slack), 0))
    return bound


def _may_be_zero(x: Sample) -> Array:
    """Whether an inexact operand's range holds 0."""
    error = np.zeros(()) if x.error is None else x.error
    return np.asarray((error > 0) & (np.abs(x.value) <= error))


def _ends(sample: Sample) -> list[Array]:
    value, error = sample
    if error is None:
        return [value]
    if value.dtype == np.bool_:
        return [value, value ^ (error > 0)]
    if value.dtype.kind in "iu":
        step = cast(np.ceil(error), value.dtype)
        return [value - step, value + step]
    return [value - error, value + error]


def _rounded(value: Array, inherited: Array | None, dtype: str, ulps: Any) -> Sample:
    """Add the error of rounding to `dtype`, and its overflow."""
    limits = dtypes.float_limits(dtype)
    magnitude = np.abs(value)
    if not (peak := magnitude.max(initial=0)) < np.inf:
        magnitude = np.where(np.isfinite(value), magnitude, 0)
        peak = magnitude.max()
    error = ulps * (float(limits.eps) * magnitude + float(limits.smallest_subnormal))
    if inherited is not None:
        # What is rounded may be the far end of the range.
        error = error + inherited * (1 + ulps * float(limits.eps))
    if not peak + error.max(initial=0) <= float(limits.max):
        may_overflow = magnitude + error > float(limits.max)
        overflows = magnitude - error > float(limits.max)
        value = np.where(overflows, np.copysign(np.inf, value), value)
        error = np.where(overflows, 0, np.where(may_overflow, np.inf, error))
    return Sample(value, error)
