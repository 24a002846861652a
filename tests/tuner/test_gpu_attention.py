"""On a GPU, attention is one kernel that stores no scores, however it is written."""

import math

import numpy as np
import pytest

import schedules
import te
import tuner
from tests.tuner.gpu_points import built_with
from tests.tuner.test_space import assert_kernel_is_right
from tuner.measure.inputs import random_inputs
from tuner.workload import Workload


def operands(heads, queries, keys, depth, dtype, groups=None, width=None):
    shapes = (heads, queries, depth), *((groups or heads, keys, n) for n in (depth, width or depth))
    return [te.placeholder(shape, dtype, name) for shape, name in zip(shapes, "QKV", strict=True)]


def operator(*shape, mask=None, **options):
    args = operands(*shape)
    args += [te.placeholder(shape[1:3], mask, "mask")] if mask else []
    return [*args, te.ops.attention(*args, **options)]


def by_softmax(*shape):
    """Every stage has the dtype of the operands, so the weights are rounded to it."""
    (Q, K, V), (heads, queries, keys, depth) = operands(*shape), shape[:4]
    c, k = te.reduce_axis((0, depth)), te.reduce_axis((0, keys))
    S = te.compute((heads, queries, keys), lambda h, i, j: te.sum(Q[h, i, c] * K[h, j, c], c))
    T = te.compute(S.shape, lambda h, i, j: te.if_then_else(j <= i, S[h, i, j] / 8, -math.inf))
    P = te.ops.softmax(T)
    return [Q, K, V, te.compute(Q.shape, lambda h, i, e: te.sum(P[h, i, k] * V[h, k, e], k))]


def by_where(*shape, wide="float32", sees=lambda i, k: k <= i):
    (Q, K, V), (heads, queries, keys, depth) = operands(*shape), shape[:4]
    c, k = te.reduce_axis((0, depth)), te.reduce_axis((0, keys))

    def score(h, i, j):
        return te.sum(Q[h, i, c].astype(wide) * K[h, j, c].astype(wide), c) / 8

    S = te.compute((heads, queries, keys), score)
    M = te.compute(S.shape[:2], lambda h, i: te.max(S[h, i, k], k, where=sees(i, k)))
    E = te.compute(S.shape, lambda h, i, j: te.exp(S[h, i, j] - M[h, i]))
    L = te.compute(M.shape, lambda h, i: te.sum(E[h, i, k], k, where=sees(i, k)))
    U = te.compute(Q.shape, lambda h, i, e: te.sum(V[h, k, e] * E[h, i, k], k, where=sees(i, k)))
    return [Q, K, V, te.compute(Q.shape, lambda h, i, e: U[h, i, e] / L[h, i])]


def of_itself():
    """Heads are inside tokens, and one tensor is the queries, the keys and the values."""
    X = te.placeholder((40, 2, 16), "float16", "X")
    heads = te.ops.transpose(X, (1, 0, 2))
    return [X, te.ops.transpose(te.ops.attention(heads, heads, heads), (1, 0, 2))]


F16, BF16, F32 = (f"32 terms in {x}" for x in ("float16", "bfloat16", "float32"))
CASES = {
    "causal and ragged": (lambda: operator(2, 70, 70, 32, "float16", causal=True), F16, {}),
    "two tiles for a warp": (lambda: operator(1, 72, 64, 16, "bfloat16"), BF16, {"rows": 2}),
    "a cache, a cap and a bias": (
        lambda: operator(4, 20, 90, 24, "float16", 2, 40, mask="float16", causal="end", softcap=3),
        F16,
        {"splits": 2},
    ),
    "rounded weights": (lambda: by_softmax(1, 48, 48, 16, "bfloat16"), BF16, {"warps": 2}),
    "all in 16 bits": (lambda: by_where(1, 33, 50, 16, "float16", wide="float16"), F16, {}),
    "a window, in three pieces": (
        lambda: by_where(1, 96, 96, 16, "bfloat16", sees=lambda i, k: te.abs(i - k) <= 20),
        BF16,
        {"warps": 1, "splits": 1},
    ),
    "a float32 result": (lambda: by_where(1, 32, 32, 16, "float16"), F16, {}),
    "wide values": (lambda: operator(1, 16, 32, 16, "float16", 1, 136), F16, {}),
    "of itself": (of_itself, F16, {}),
    "float32": (lambda: operator(2, 37, 75, 12, "float32", causal=True), F32, {"splits": 1}),
    "one query": (lambda: operator(8, 1, 200, 32, "float16", 2, mask="bool"), F32, {"splits": 4}),
}


@pytest.mark.parametrize("name", CASES)
def test_fused_attention_is_right(name, gpu):
    declare, style, wanted = CASES[name]
    workload = Workload.of(args := declare())
    sanitizer = " -sanitize=thread" * (name in ("float32", "causal and ragged") and "emul" in gpu)
    kernel = built_with(args, gpu + sanitizer, style, **wanted)
    assert ("tw::mma_" in kernel.source()) == (style != F32)
    assert_kernel_is_right(kernel, workload, random_inputs(workload))


@pytest.mark.parametrize("declare", [lambda *x: operator(*x, causal=True), by_where])
def test_a_masked_value_that_is_not_a_number_counts_as_it_was_declared(declare, gpu):
    """Under a weight of 0 it spoils every row, and under `where=` only those that see it."""
    *inputs, result = args = declare(1, 80, 80, 16, "float16")
    arrays = list(random_inputs(Workload.of(args)).values())
    arrays[2][0, 70, 3] = arrays[2][0, 5, 9] = np.nan
    with np.errstate(invalid="ignore"):
        want = te.evaluate(result, dict(zip(inputs, arrays, strict=True)))
    got = built_with(args, gpu, F16, warps=1, splits=1)(*arrays)
    np.testing.assert_allclose(got, want, atol=2e-3)
    assert np.isnan(got).sum() in (2 * 80, 10 + 75)


def test_one_kernel_serves_every_number_of_keys(gpu):
    keys = te.var("keys")
    *inputs, result = args = operator(1, 32, keys, 16, "float16")
    kernel, random = built_with(args, gpu, F16), np.random.default_rng(0)
    for count in (1, 45):
        arrays = [random.standard_normal((1, n, 16)).astype("float16") for n in (32, count, count)]
        want = te.evaluate(result, dict(zip(inputs, arrays, strict=True)))
        np.testing.assert_allclose(kernel(*arrays), want, atol=2e-3)


@pytest.mark.parametrize(
    ("declare", "arch", "in_pieces"),
    [
        (lambda: operator(32, 2048, 2048, 128, "bfloat16"), "sm_90", True),
        (lambda: by_softmax(32, 2048, 2048, 64, "float16"), "sm_80", False),
    ],
)
def test_the_default_keeps_its_scores_in_registers(declare, arch, in_pieces):
    kernel = tuner.build(args := declare(), f"cuda -arch={arch}")
    launch, source = kernel.launches[-1], kernel.source()
    assert launch.spill_bytes == 0 and launch.grid[0] >= 256 and kernel.workspace_bytes < 2**14
    assert "tw::mma_" in source and ("piece" in source) == in_pieces
    shared = [line for line in source.splitlines() if "dynamic_shared()" in line]
    assert len(shared) == len(args)


def test_one_query_is_spread_over_the_card():
    kernel = tuner.build(operator(32, 1, 4096, 128, "float16", 8), "cuda -arch=sm_90")
    first, _ = kernel.launches
    assert first.grid[0] >= 128 and first.spill_bytes == 0


def test_weights_of_another_dtype_are_refused():
    *_, result = operator(1, 8, 8, 4, "float32")
    with pytest.raises(schedules.ScheduleError, match=r"its weights can be float32 or .*, and not"):
        schedules.create_schedule(result).merge_online(result, 4, "int8")
