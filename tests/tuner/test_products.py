"""Which products of narrow numbers the tuner packs into words, and which it leaves."""

import pytest

import te
import tuner
from tests.helpers import assert_same
from tests.narrow_products import default_schedule, extreme, matmul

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
    assert not is_packed(rows(32, dtype, lambda i, k: i + k, (2048,)))
    assert not is_packed(rows(512, dtype, lambda i, k: (i, 2 * k)))


def test_rows_that_are_used_once_are_not_copied_to_pad_them():
    assert not is_packed(rows(1023, "bfloat16", shape=(1024, 1023)))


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
