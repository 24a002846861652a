"""`sort` and `top_k`, against NumPy's stable sort."""

import numpy as np
import pytest

import te
import tuner
from te.lang import dtypes
from tests.helpers import assert_same


def with_ties(shape, dtype):
    random = np.random.default_rng(shape)
    x = random.integers(-40, 40, shape).astype(dtypes.to_numpy(dtype))
    rare = (
        [np.nan, np.inf, -np.inf, -0.0] if dtype in dtypes.FLOATS else dtypes.integer_range(dtype)
    )
    for value in rare:
        x[random.random(shape) < 0.01] = value
    return x


def expected(x, axis, descending, count=None):
    _, keys = np.unique(x.astype("float64") if x.dtype.itemsize == 2 else x, return_inverse=True)
    keys = keys.reshape(x.shape)
    order = np.argsort(-keys if descending else keys, axis, kind="stable")
    order = order if count is None else order.take(range(count), axis)
    return np.take_along_axis(x, order, axis), order


def check(X, outputs, x, wanted, compiled):
    ways = [te.evaluate(outputs, {X: x})] + ([tuner.build([X, *outputs])(x)] if compiled else [])
    for results in ways:
        for got, want in zip(results, wanted, strict=True):
            assert_same(got, want)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((3, 37), -1, "float32"),
        ((300, 2), 0, "int8"),
        ((1025,), 0, "float64"),
        ((2, 129, 3), 1, "bfloat16"),
        ((20,), 0, "uint64"),
        ((257,), 0, "uint64"),
        ((2, 700), 1, "uint32"),
        ((9,), 0, "bool"),
        ((4, 0), 1, "int64"),
        ((1,), 0, "float16"),
    ],
)
def test_sort_is_stable(shape, axis, dtype, descending):
    X, x = te.placeholder(shape, dtype), with_ties(shape, dtype)
    outputs = te.ops.sort(X, axis, descending)
    check(X, outputs, x, expected(x, axis, descending), compiled=descending and shape[0] != 1025)


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis", "k", "dtype"),
    [
        ((3, 5000), -1, 8, "float32"),
        ((1001, 2), 0, 1, "int32"),
        ((700,), 0, 20, "uint8"),
        ((300,), 0, 300, "float32"),
        ((2, 200), 1, 0, "float32"),
    ],
)
def test_top_k_takes_the_first_of_equals(shape, axis, k, dtype, largest):
    X, x = te.placeholder(shape, dtype), with_ties(shape, dtype)
    outputs = te.ops.top_k(X, k, axis, largest)
    check(X, outputs, x, expected(x, axis, largest, k), compiled=largest and k < 20)


def test_one_kernel_takes_rows_of_any_length():
    X = te.placeholder((te.var("m"), te.var("n")))
    top, whole = (tuner.build([X, *x]) for x in (te.ops.top_k(X, 3), te.ops.sort(X)))
    for x in (with_ties(shape, "float32") for shape in [(2, 3), (1, 65), (3, 2500), (1, 70001)]):
        wanted = [*expected(x, 1, True, 3), *expected(x, 1, False)]
        for got, want in zip([*top(x), *whole(x)], wanted, strict=True):
            assert_same(got, want)
    with pytest.raises(te.OutOfBoundsError):
        top(np.zeros((1, 2), "float32"))


def test_k_may_be_the_lesser_of_a_number_and_the_length():
    X = te.placeholder((2, n := te.var("n")))
    top = tuner.build([X, *te.ops.top_k(X, te.min(n, 5))])
    for x in (with_ties((2, length), "float32") for length in (0, 3, 700)):
        for got, want in zip(top(x), expected(x, 1, True, min(x.shape[1], 5)), strict=True):
            assert_same(got, want)


@pytest.mark.parametrize("k", [-1, 6, 2.0])
def test_k_must_be_within_the_axis(k):
    with pytest.raises(te.OperatorError, match="expected a whole number from 0 to 5"):
        te.ops.top_k(te.placeholder((5,)), k)
