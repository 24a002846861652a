"""Small tables are looked up in registers: right at the fences, and not gathered."""

import numpy as np
import pytest

import te
from tests.fuzz.executors import run_natively
from tests.helpers import assert_same, build, whole_numbers

TARGETS = ["llvm", "llvm -mcpu=haswell"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        *((n, "float32") for n in (2, 7, 16, 17, 30, 64)),
        (16, "float16"),
        (11, "int8"),
        (32, "int32"),
    ],
)
def test_a_small_table_is_read_within_its_ends(size, dtype, target):
    Table, Index = te.placeholder((size,), dtype), te.placeholder((69,), "int32")
    Y = te.compute((69,), lambda j: Table[Index[j]])
    table, index = np.arange(size, dtype=dtype) - 5, np.arange(69, dtype="int32") * 13 % size
    for lanes in (3, 16):
        kernel = build([Table, Index], Y, lanes=lanes, target=target)
        for *_, result in run_natively(kernel, [table, index, np.empty(69, dtype)]):
            assert_same(result, table[index])
    with pytest.raises(te.OutOfBoundsError):
        kernel(table, index + 1)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "uint64"])
@pytest.mark.parametrize("mask", [1, 3, 6, 15, 31])
def test_a_float_of_a_few_bits_ignores_the_others(mask, dtype, target):
    def formula(x):
        return ((x >> 1 & mask).astype("int32") - 2).astype("float32") / np.float32(3)

    X, x = te.placeholder((69,), dtype), (whole_numbers(69, dtype="int64") * 13).astype(dtype)
    Y = te.compute((69,), lambda j: formula(X[j]))
    assert_same(build([X], Y, lanes=16, target=target)(x), formula(x))


def test_a_table_may_be_a_view_that_runs_backwards():
    Table, Index = te.placeholder((2, 8)), te.placeholder((32,), "uint8")
    Y = te.compute((32,), lambda j: Table[Index[j] // 8 % 2, Index[j] % 8])
    rows = np.lib.stride_tricks.sliding_window_view(np.arange(10, dtype="float32"), 8)[::-2]
    kernel, index = build([Table, Index], Y, lanes=8), np.arange(32, dtype="uint8")
    for _ in range(3):
        assert_same(kernel(rows, index), rows.ravel()[index % 16])


def test_nibbles_take_neither_a_gather_nor_a_conversion():
    Table, W = te.placeholder((16,)), te.placeholder((64,), "uint32")
    Y = te.compute((64,), lambda j: Table[W[j] & 15] + (W[j] >> 4 & 15).astype("float32"))
    target = "llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512"
    code = build([Table, W], Y, lanes=16, target=target).source("asm")
    assert "vperm" in code and "gather" not in code and "cvt" not in code
