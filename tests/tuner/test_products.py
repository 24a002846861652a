"""Which products of narrow numbers the tuner packs into words, and which it leaves."""

import numpy as np
import pytest

import schedules
import targets
import te
import tuner
from tests.helpers import assert_same
from tests.narrow_products import default_schedule, extreme, matmul
from tuner.network.graph.integers import integer_conv, integer_matmul

VNNI = "llvm -mtriple=x86_64-linux-gnu -mcpu=znver4 -mattr=+avx512bf16 -threads=1"


def is_packed(args):
    return "pack_terms" in default_schedule(args, VNNI).to_python()


def rows(length, dtype, index=lambda i, k: (i, k), shape=(1024, 1024)):
    X, W = te.placeholder(shape, dtype), te.placeholder((length,), dtype)
    k, wide = te.reduce_axis((0, length)), "int32" if dtype == "int8" else "float32"
    return [X, W, te.compute((1024,), lambda i: te.sum(X[index(i, k)].astype(wide) * W[k], k))]


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_terms_that_are_used_once_are_packed_only_if_they_are_words_already(dtype):
    assert is_packed(rows(1024, dtype))
    window = default_schedule(rows(32, dtype, lambda i, k: i + k, (2048,)), VNNI).to_python()
    assert ('["float32", "float32"]' in window) == ("pack_terms" in window) == (dtype == "int8")
    assert not is_packed(rows(512, dtype, lambda i, k: (i, 2 * k)))


def test_rows_that_are_used_once_are_not_copied_to_pad_them():
    assert not is_packed(rows(1023, "bfloat16", shape=(1024, 1023)))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_squared_distance_is_a_product_and_two_sums_of_squares(dtype):
    A, B = te.placeholder((40, 70), dtype), te.placeholder((48, 70), "int8")
    k = te.reduce_axis((0, 70))
    D = te.compute((40, 48), lambda i, j: te.sum((A[i, k].astype("int32") - B[j, k]) ** 2, k))
    a, b = extreme(A.shape, A.dtype), extreme(B.shape, B.dtype)
    assert is_packed([A, B, D])
    want = ((a[:, None].astype("int32") - b) ** 2).sum(axis=2, dtype="int32")
    assert_same(tuner.build([A, B, D])(a, b), want)


def test_a_dot_product_of_signed_bytes_reads_each_operand_once():
    A, B = (te.placeholder((4096,), "int8") for _ in range(2))
    k = te.reduce_axis((0, 4096))
    args = [A, B, te.compute((), lambda: te.sum(A[k].astype("int32") * B[k], k))]
    s = default_schedule(args, VNNI)
    assert "pack_terms" in s.to_python() and not any("sums" in x.name for x in s.tensors)
    a, b = extreme(A.shape, A.dtype), extreme(B.shape, B.dtype)
    assert tuner.build(args)(a, b) == a.astype("int32") @ b


def test_a_depthwise_convolution_of_bytes_packs_its_taps():
    x, w = te.placeholder((1, 56, 56, 128), "uint8"), np.ones((128, 1, 3, 3), "int8")
    sums = integer_conv(x, w, 121, padding=1, groups=128, layout="NHWC")
    assert is_packed([x, sums])


@pytest.mark.parametrize(("terms", "is_exact"), [(514, True), (515, False)])
def test_whole_numbers_are_multiplied_as_floats_only_if_no_sum_is_rounded(terms, is_exact):
    A, B = te.placeholder((3, terms), "uint8"), te.placeholder((terms, 5), "int8")
    C = integer_matmul(A, B, 255)
    s = schedules.create_schedule(C)
    if not is_exact:
        with pytest.raises(schedules.ScheduleError, match="would be rounded"):
            s.pack_terms(C, C.op.reduce_axis[0], ["float32"] * 2)
        return
    s.pack_terms(C, C.op.reduce_axis[0], ["float32"] * 2)
    a, b = extreme(A.shape, A.dtype), extreme(B.shape, B.dtype)
    assert_same(targets.build(s, [A, B, C])(a, b), (a.astype("int32") - 255) @ b)


def test_a_product_stays_as_declared_if_its_words_would_pass_the_workspace_limit():
    X, W = te.placeholder((58, 58, 30), "int8"), te.placeholder((3, 3, 30, 64), "int8")
    r, s, c = (te.reduce_axis((0, n)) for n in (3, 3, 30))

    def element(y, x, f):
        pixel, weight = X[y + r, x + s, c].astype("int32"), W[r, s, c, f].astype("int32")
        return te.sum((pixel - 1) * (weight - 2), [r, s, c])

    Y = te.compute((56, 56, 64), element)
    assert tuner.build([X, W, Y], workspace_limit=0).workspace_bytes == 0


def test_a_workspace_limit_binds_a_product_of_symbolic_sizes():
    args = matmul(*map(te.var, "mnk"), "int8", "int8")
    kernel = tuner.build(args, workspace_limit=1000)
    a, b = extreme((5, 9), "int8"), extreme((9, 7), "int8")
    assert kernel.workspace_bytes <= 1000
    assert_same(kernel(a, b), a.astype("int32") @ b)


def test_a_workspace_that_no_profile_bounds_is_over_any_limit():
    X = te.placeholder((n := te.var("n"),))
    k, again = te.reduce_axis((0, n)), te.reduce_axis((0, n))
    Sums = te.compute((n,), lambda i: te.sum(X[k], k, where=k <= i))
    Y = te.compute((n,), lambda i: te.sum(Sums[again] * X[(i + again) % n], again))
    with pytest.raises(
        tuner.TuningError, match=r"the limit is 1000\. Bound the sizes with profiles="
    ):
        tuner.build([X, Y], workspace_limit=1000)
