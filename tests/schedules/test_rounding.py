"""Rounding to short integers by an addition gives the bits that the formula does."""

import numpy as np
import pytest

import schedules
import targets
import te
from tests.helpers import assert_same


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
def test_ties_limits_and_nan_come_out_as_in_the_evaluator(dtype):
    halves = np.arange(-140000, 140000, dtype="float32") / 2
    large = np.float32([2**22, 2**23, 1.5 * 2**23, 2**24, 2**31, 3e38, np.inf, np.nan])
    near = [np.nextafter(halves, np.float32(end)) for end in (-np.inf, np.inf)]
    x = np.concatenate([halves, *near, large, -large])
    zeros = np.int16([0, 1, -1, 127, 255, -32768, 32767])
    X, Z = te.placeholder(x.shape), te.placeholder(zeros.shape, "int16")

    def quantized(n, i):
        whole = te.round(X[i])
        again = te.round((whole - 3).astype(dtype).astype("float32") * 0.5)
        return tuple(y.astype(dtype) for y in (whole, Z[n].astype("float32") + whole, again + 128))

    outputs = te.compute((len(zeros), len(x)), quantized)
    s = schedules.create_schedule(outputs[0])
    s[outputs[0]].vectorize(s[outputs[0]].split(outputs[0].op.axis[1], 16)[1])
    results = targets.build(s, [X, Z, *outputs])(x, zeros)
    for got, want in zip(results, te.evaluate(list(outputs), {X: x, Z: zeros}), strict=True):
        assert_same(got, want)
