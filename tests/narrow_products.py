"""Products of narrow numbers with their data, and their default schedules."""

import numpy as np

import schedules
import te
from targets.target import parse_target
from te.lang import dtypes
from tests.fuzz import executors, runner
from tuner.space import DerivedSpace


def extreme(shape, dtype):
    """Random values, but the first rows and columns are all at one end of the dtype's range."""
    random = np.random.default_rng(shape)
    if dtype in dtypes.FLOATS:
        return random.standard_normal(shape).astype(dtypes.to_numpy(dtype))
    low, high = dtypes.integer_range(dtype)
    values = random.integers(low, high, shape, dtype, endpoint=True)
    values[0], values[..., 0] = (low, low) if low else (high, high)
    return values


def _widened(value):
    return value.astype("float32" if value.dtype in dtypes.FLOATS else "int32")


def matmul(m, n, k, left, right, is_constant=False):
    """`right` may be "uint4", which is the low half of a byte."""
    A, stored = te.placeholder((m, k), left, "A"), "uint8" if right == "uint4" else right
    B = te.constant(extreme((k, n), stored)) if is_constant else te.placeholder((k, n), stored, "B")
    r = te.reduce_axis((0, k), "k")

    def element(i, j):
        return te.sum(
            _widened(A[i, r]) * _widened(B[r, j] & 15 if right == "uint4" else B[r, j]), r
        )

    return [A, *([] if is_constant else [B]), te.compute((m, n), element, "C")]


def convolution(side, channels, filters, left, right, zero_points=(0, 0)):
    """3×3 with padding, and channels last."""
    X = te.placeholder((side, side, channels), left, "X")
    W = te.constant(extreme((filters, 3, 3, channels), right))
    r, s, c = (te.reduce_axis((0, n)) for n in (3, 3, channels))

    def padded(y, x, c):
        inside = te.all(y >= 1, y <= side, x >= 1, x <= side)
        value = _widened(X[y - 1, x - 1, c])
        return te.if_then_else(inside, value - zero_points[0] if zero_points[0] else value, 0)

    def element(y, x, f):
        weight = _widened(W[f, r, s, c])
        weight = weight - zero_points[1] if zero_points[1] else weight
        return te.sum(P[y + r, x + s, c] * weight, [r, s, c])

    P = te.compute((side + 2, side + 2, channels), padded, "P")
    return [X, te.compute((side, side, filters), element, "Y")]


def default_schedule(args, target):
    start = schedules.create_schedule(args[-1]).to_json()
    _, trace = DerivedSpace(args[-1:], start, parse_target(target), {}).default(args)
    return schedules.replay(args[-1], trace)


def check(built, args):
    """Compare a call with the evaluator, while watching the memory around its arguments."""
    runner.check_call(built, {x: extreme(x.shape, x.dtype) for x in args[:-1]}, {})


def built_by_default(args, target):
    return executors.build(default_schedule(args, target), args, target)
