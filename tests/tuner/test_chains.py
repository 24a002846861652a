"""Fusion across reductions: no large intermediate is stored whole, and the answer is the same."""

import math

import numpy as np
import pytest

import te
import tuner
from schedules import ScheduleError
from targets.target import parse_target
from tests import attention
from tests.attention import SPELLINGS
from tests.tuner.test_space import TARGET, assert_kernel_is_right, assert_right
from tuner.errors import TuningError
from tuner.search import peak
from tuner.space import DerivedSpace
from tuner.workload import Workload


def product(A, B):
    k = te.reduce_axis((0, A.shape[1]), name="k")
    return te.compute((A.shape[0], B.shape[1]), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k))


def distances(n, m):
    X, Y = te.placeholder((n, 5), name="X"), te.placeholder((m, 5), name="Y")
    d = te.reduce_axis((0, 5), name="d")
    return X, Y, te.compute((n, m), lambda i, j: te.sum((X[i, d] - Y[j, d]) ** 2, axis=d))


def nearest(n):
    X, Y, D = distances(n, n + 3)
    return [X, Y, te.ops.reduce_min(D, 1)]


def log_sum_exp(n):
    X, Y, D = distances(n, 2 * n)
    k = te.reduce_axis((0, 2 * n), name="k")
    M = te.compute((n,), lambda i: te.max(-D[i, k], axis=k))
    return [X, Y, te.compute((n,), lambda i: te.log(te.sum(te.exp(-D[i, k] - M[i]), k)) + M[i])]


def energy(n):
    X, Y, D = distances(n, 2 * n)
    return [X, Y, te.ops.reduce_sum(te.ops.exp(te.ops.multiply(D, -0.25)))]


def cross_entropy(n):
    X, W = te.placeholder((n, 8), name="X"), te.placeholder((8, 2 * n), name="W")
    logs, i = te.ops.log_softmax(product(X, W)), te.reduce_axis((0, n), name="i")
    Labels = te.constant(np.random.default_rng(0).integers(2 * n, size=n))
    return [X, W, te.compute((), lambda: -te.sum(logs[i, Labels[i]], axis=i) / n)]


def gated_mlp(n):
    random, X = np.random.default_rng(0), te.placeholder((n, 12), name="X")
    gate, up = (product(X, te.constant(random.standard_normal((12, n), "float32"))) for _ in "gu")
    W = te.placeholder((n, 12), name="W")
    return [X, W, te.ops.add(product(te.ops.multiply(te.ops.sigmoid(gate), up), W), X)]


def wide_heads(n):
    """The partial results of its blocks are larger than its scores."""
    Q, K, _ = attention.operands(1, 3 * n, 3 * n, 4)
    V = te.placeholder((1, 3 * n, 300), name="V")
    return [Q, K, V, attention.by_softmax(attention.scores(Q, K), V, None)]


def grouped_heads(n, dtype="float32"):
    Q = te.placeholder((2, 4, n, 8), dtype, name="Q")
    K, V = (te.placeholder((2, 2, n + 9, 8), dtype, name=x) for x in "KV")
    return [Q, K, V, te.ops.attention(Q, K, V, causal="end")]


def heads_side_by_side(n):
    """Its result has no axis for the heads, so only its rows can be cut."""
    Q, K, V = attention.operands(3, n, n, 4)
    P, k = te.ops.softmax(attention.scores(Q, K)), te.reduce_axis((0, n), name="k")
    result = te.compute((n, 12), lambda i, e: te.sum(P[e // 4, i, k] * V[e // 4, k, e % 4], k))
    return [Q, K, V, result]


FORMULAS = [nearest, log_sum_exp, gated_mlp, grouped_heads, heads_side_by_side]


def inputs_of(workload):
    random = np.random.default_rng(0)
    return {x: random.standard_normal(x.shape).astype(x.dtype) for x in workload.inputs}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_attention_at_8192_tokens_needs_little_room_however_it_is_written(spelling):
    kernel = tuner.build(attention.attention(spelling, "causal", 8, 8192, 8192, 64), target=TARGET)
    assert "merge_online" in kernel.schedule and kernel.workspace_bytes < 4 << 20


@pytest.mark.parametrize("formula", [*FORMULAS, energy, cross_entropy, wide_heads])
def test_by_default_the_large_tensor_is_not_stored(formula):
    workload = Workload.of(formula(601))
    kernel = tuner.build(workload.args, target=TARGET)
    largest = max(4 * math.prod(op.output(0).shape) for op in workload.operations)
    assert kernel.workspace_bytes < 0.75 * largest
    assert_kernel_is_right(kernel, workload, inputs_of(workload))


@pytest.mark.parametrize("formula", [*FORMULAS, lambda n: grouped_heads(n, "float16")])
def test_random_points_of_a_chains_space_are_right(formula):
    workload, device = Workload.of(formula(n := 150)), parse_target(TARGET)
    space = DerivedSpace(workload.outputs, workload.boundary, device, {}, 4 * n * n - 1)
    assert all("rows" in knob.name for knob in space.knobs if knob.name != "outline")
    inputs, built = inputs_of(workload), 0
    for point in space.sample(4, np.random.default_rng(0)):
        try:
            assert_right(space.schedule(point), workload, inputs)
            built += 1
        except ScheduleError as error:
            assert "cannot unroll" in str(error)
    assert built >= 2


@pytest.mark.parametrize("limit", [40_000, 8_000])
@pytest.mark.parametrize("formula", [nearest, log_sum_exp])
def test_a_workspace_limit_is_met_with_smaller_blocks(formula, limit):
    workload = Workload.of(formula(120))
    kernel = tuner.build(workload.args, target=TARGET, workspace_limit=limit)
    assert kernel.workspace_bytes <= limit
    assert_kernel_is_right(kernel, workload, inputs_of(workload))


def test_a_softmax_that_ends_a_chain_takes_its_rows_whole():
    Q, K, _ = attention.operands(1, 400, 1024, 4)
    workload = Workload.of([Q, K, te.ops.softmax(attention.scores(Q, K))])
    kernel = tuner.build(workload.args, target=TARGET, workspace_limit=300_000)
    assert kernel.workspace_bytes <= 300_000 and "merge_online" not in kernel.schedule
    assert_kernel_is_right(kernel, workload, inputs_of(workload))


def test_tuning_stays_within_the_limit():
    args = attention.attention(attention.by_softmax, "causal", 2, 128, 128, 16)
    assert tuner.tune(args, trials=3, workspace_limit=100_000).workspace_bytes <= 100_000


def test_one_kernel_serves_every_length():
    args = attention.attention(attention.by_softmax, "causal", 2, n := te.var("n"), n, 16)
    kernel = tuner.build(args, target=TARGET)
    assert "merge_online" in kernel.schedule
    for length in (0, 1, 65, 700):
        arrays = np.random.default_rng(0).standard_normal((3, 2, length, 16), "float32")
        wanted = attention.reference(*arrays, "causal") if length else arrays[0]
        np.testing.assert_allclose(kernel(*arrays), wanted, atol=3e-6)


def test_a_gpu_says_why_it_cannot_meet_the_limit():
    with pytest.raises(TuningError, match="fuses across reductions only for attention"):
        tuner.build(nearest(120), target="cuda -emulate", workspace_limit=8_000)


def test_a_gpu_does_not_blame_fusion_where_a_cpu_would_not_fuse_either():
    X, k = te.placeholder((64, 64)), te.reduce_axis((0, 64))
    P = te.compute(X.shape, lambda i, j: te.sum(X[i, k] * X[k, j], axis=k))
    Y = te.compute(X.shape, lambda i, j: te.sum(P[i, k] * P[k, j], axis=k))
    with pytest.raises(TuningError, match=r"the limit is 8000$"):
        tuner.build([X, Y], target="cuda -emulate", workspace_limit=8_000)


def test_a_mask_on_indices_is_seen_beside_one_on_data():
    X, Keep, k = te.placeholder((4, 4)), te.placeholder((4,), "bool"), te.reduce_axis((0, 4))
    S = te.compute(X.shape, lambda i, j: te.sum(X[i, k] * X[k, j], axis=k))

    def flops(mask):
        Y = te.compute(X.shape, lambda i, j: te.if_then_else(mask(i, j), S[i, j], 0.0))
        return peak.product_flops(Workload([Y]))

    assert flops(lambda i, j: Keep[j]) == 128 and flops(lambda i, j: Keep[j] & (j <= i)) == 0


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_masked_products_do_not_count_towards_the_machines_peak(spelling):
    def flops(mask):
        return peak.product_flops(Workload.of(attention.attention(spelling, mask, 1, 10, 10, 4)))

    assert flops("none") >= 2 * 10 * 10 * 4 and flops("causal") == 0
