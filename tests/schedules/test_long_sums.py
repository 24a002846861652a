"""The error of a sum does not grow with its length, whatever the schedule."""

import numpy as np
import pytest

import schedules
import targets
import te
import tuner
from schedules.lower import ir
from schedules.lower.build import conjuncts
from schedules.lower.gpu.fragments import tensor_core
from schedules.lower.nest import runs
from schedules.lower.nest.backend import Backend
from tests.fuzz.runner import Case
from tests.helpers import assert_same, build, matmul, whole_numbers


def assert_close(actual, expected, rtol=1e-5):
    np.testing.assert_allclose(actual, np.broadcast_to(expected, actual.shape), rtol=rtol)


def filled(tensor, value=0.7):
    return np.full(tensor.shape, value, tensor.dtype)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((1, 1024, 1024, 8), (1, 2)), ((1, 8, 1024, 1024), (2, 3)), ((700, 3, 1001, 5), (0, 2))],
)
def test_a_mean_is_right_in_any_layout(shape, axes):
    X = te.placeholder(shape)
    args = [X, te.ops.reduce_mean(X, axes)]
    assert_close(tuner.build(args)(filled(X)), 0.7)
    assert_close(build([X], args[1])(filled(X)), 0.7)


def test_a_tuned_mean_is_right():
    X = te.placeholder((1, 1024, 1024, 8))
    kernel = tuner.tune([X, te.ops.reduce_mean(X, (1, 2))], trials=6, seed=0)
    assert_close(kernel(filled(X)), 0.7)


def test_a_sum_goes_on_growing_past_the_precision_of_its_dtype():
    X = te.placeholder((4096,))  # read again and again, to spare the memory
    x = filled(X, 0.1)
    k = te.reduce_axis((0, 400_000_000))
    assert_close(tuner.build([X, te.compute((), lambda: te.sum(X[k % 4096], k))])(x), 4e7)
    x = filled(X)
    k = te.reduce_axis((0, 51_200_000))
    means = te.compute((3,), lambda j: te.sum(X[(k + j) % 4096], k) / 51_200_000)
    assert_close(tuner.build([X, means])(x), 0.7)


@pytest.mark.parametrize("shape", [(6, 40, 100_003), (40, 40, 9000)])
def test_a_deep_product_is_right(shape):
    A, B, C = matmul(*shape)
    assert_close(tuner.build([A, B, C])(filled(A), filled(B, 0.3)), 0.21 * shape[2])


def test_a_sum_of_unknown_length_is_right_at_every_length():
    n, m = te.var("n"), te.var("m")
    X, k = te.placeholder((n, m)), te.reduce_axis((0, n))
    S = te.compute((m,), lambda j: te.sum(X[k, j], k))
    s = schedules.create_schedule(S)
    s[S].reorder(k, S.op.axis[0])
    for kernel in (tuner.build([X, S]), targets.build(s, [X, S])):
        for length in (0, 1, 511, 512, 513, 1_000_000):
            assert_close(kernel(np.full((length, 3), 0.7, "float32")), 0.7 * length)
        assert_same(kernel(x := whole_numbers(40_001, 19)), x.sum(axis=0))


def test_sums_in_a_reducer_of_ones_own_are_right():
    X, k = te.placeholder((2_000_000,)), te.reduce_axis((0, 2_000_000))
    both = te.comm_reducer(lambda x, y: (y[0] + x[0], te.max(x[1], y[1])), lambda *_: (0, -np.inf))
    total, largest = tuner.build([X, *te.compute((), lambda: both((X[k], X[k]), k))])(filled(X))
    assert_close(total, 1.4e6)
    assert largest == np.float32(0.7)


def test_float64_does_not_drift_either():
    X = te.placeholder((4_000_000,), "float64")
    assert_close(build([X], te.ops.reduce_mean(X))(filled(X)), 0.7, rtol=2e-14)


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan, 3e38])
def test_a_long_sum_keeps_infinities_and_nan(special):
    X = te.placeholder((100_000,))
    x = filled(X)
    x[[5, 70_000]] = special
    with np.errstate(over="ignore"):
        assert_same(build([X], te.ops.reduce_sum(X))(x), x.sum())


def test_a_gpu_sums_accurately(gpu):
    X = te.placeholder((200_000, 3))
    assert_close(tuner.build([X, mean := te.ops.reduce_mean(X, 0)], gpu)(filled(X)), 0.7)
    assert_close(build([X], mean, target=gpu)(filled(X)), 0.7)


def test_tensor_cores_sum_a_deep_product_in_runs(gpu):
    depth = 4096 * 66
    A, B = te.placeholder((16, depth), "float16"), te.placeholder((depth, 8), "float16")
    k = te.reduce_axis((0, depth))
    C = te.compute(
        (16, 8), lambda i, j: te.sum(A[i, k].astype("float32") * B[k, j].astype("float32"), k)
    )
    s = schedules.create_schedule(C)
    steps, within = s[C].split(k, 16)
    s[C].reorder(steps, *C.op.axis, within)
    s[C].tensorize(C.op.axis[0], tensor_core(("float16", "float16"), False))
    a, b = filled(A), filled(B, 0.3)
    expected = depth * float(a[0, 0]) * float(b[0, 0])
    assert_close(targets.build(s, [A, B, C], gpu)(a, b), expected, rtol=1e-4)


def test_random_schedules_are_right_with_runs_of_a_few_terms(monkeypatch):
    """The fuzzer's sums are short, so the runs are made shorter still."""
    for name, value in {"LONGEST_RUN": 3, "_SHORTEST_RUN": 2, "MOST_PLAIN_MERGES": 2}.items():
        monkeypatch.setattr(runs, name, value)
    monkeypatch.setattr(Backend, "longest_run", runs.LONGEST_RUN)
    outcomes = [Case(seed, "llvm").run() for seed in range(1000, 1040)]
    assert not [x.failure for x in outcomes if x.failure]


def test_only_the_last_step_of_a_sum_of_symbolic_length_is_masked():
    length = te.var("length")
    X, k = te.placeholder((4, length), name="X"), te.reduce_axis((0, length), name="k")
    Y = te.compute((4,), lambda i: te.sum(X[i, k], axis=k), name="Y")
    s = schedules.create_schedule(Y)
    steps, lanes = s[Y].split(k, 8)
    s[Y].reorder(steps, Y.op.axis[0], lanes)
    s[Y].unroll(Y.op.axis[0])
    s[Y].vectorize(lanes)

    def masked_steps(stmt, values):
        if isinstance(stmt, ir.For):
            if not stmt.is_rolled:
                return int(any(isinstance(x, ir.If) for x in ir.statements(stmt)))
            trips = range(stmt.start.at(values), stmt.stop.at(values))
            return sum(masked_steps(stmt.body, values | {stmt.var: n}) for n in trips)
        if isinstance(stmt, ir.If):
            bounds = (x.index for x in conjuncts(stmt.condition) if isinstance(x, ir.Predicate))
            holds = all(x.at(values) >= 0 for x in bounds)
            return masked_steps(stmt.then if holds else stmt.otherwise, values)
        return sum(masked_steps(x, values) for x in ir.children(stmt))

    body = schedules.lower(s, [X, Y], until="specialize_tiles").body
    assert [masked_steps(body, {length.var: n}) for n in (800, 803, 5003)] == [0, 1, 1]
