"""The GPU's sketches for products of matrices, convolutions, and a matrix times a few vectors."""

import re

import numpy as np
import pytest

import te
import tuner
from tests.tuner.gpu_points import built_with
from tests.tuner.test_space import assert_kernel_is_right, weights
from tuner.measure.inputs import random_inputs
from tuner.workload import Workload


def matmul(m, n, k, dtype, **options):
    a = te.placeholder((k, m) if options.get("transpose_a") else (m, k), dtype, "A")
    b = te.placeholder((n, k) if options.get("transpose_b") else (k, n), dtype, "B")
    return [a, b, te.ops.matmul(a, b, **options)]


def conv(layout, dtype, batch, channels, side, filters, is_constant=True, **options):
    shape = (batch, side, side, channels) if layout == "NHWC" else (batch, channels, side, side)
    x, window = te.placeholder(shape, dtype, "X"), (filters, channels, 3, 3)
    w = te.constant(weights(*window), dtype) if is_constant else te.placeholder(window, dtype, "W")
    y = te.ops.relu(te.ops.conv(x, w, padding=1, layout=layout, **options))
    return [x, y] if is_constant else [x, w, y]


def distances():
    a, b, k = te.placeholder((70, 50)), te.placeholder((45, 50)), te.reduce_axis((0, 50))
    return [a, b, te.compute((70, 45), lambda i, j: te.sum(te.abs(a[i, k] - b[j, k]), k))]


def first_terms(dtype):
    """The reads are safe only under the mask, as in the last part of a sum that is split."""
    a, b = te.placeholder((20, 72), dtype), te.placeholder((72, 24), dtype)
    k = te.reduce_axis((0, 48))

    def part(p, i, j):
        return te.sum(a[i, 48 * p + k] * b[48 * p + k, j], k, where=48 * p + k < 72)

    return [a, b, te.compute((2, 20, 24), part)]


def in_three_roles():
    x, k = te.placeholder((24, 20)), te.reduce_axis((0, 20))
    y = te.ops.relu(x)
    return [x, te.compute((24, 24), lambda i, j: te.sum(x[i, k] * y[j, k], k) + x[i, 0])]


def contraction():
    a, b = te.placeholder((5, 6, 3, 16), "bfloat16"), te.placeholder((16, 3, 4, 8), "bfloat16")
    return [a, b, te.ops.einsum("abcd,dcef->aebf", a, b)]


def four_bits(n, k, rows=1, word="uint8", step=1):
    """With a `step` of -1, the weights of a result are a column."""
    fields = 2 * np.dtype(word).itemsize
    W = te.placeholder((n, k // fields)[::step], word, "W")
    Scale = te.placeholder((n, k // 32)[::step], "float16", "Scale")
    X, c = te.placeholder((rows, k), "float16", "X"), te.reduce_axis((0, k))

    def weight(j):
        nibble = W[(j, c // fields)[::step]] >> (c % fields * 4).astype(word) & 15
        return (nibble.astype("float32") - 8) * Scale[(j, c // 32)[::step]]

    return [X, W, Scale, te.compute((rows, n), lambda i, j: te.sum(X[i, c] * weight(j), c))]


CORES, OUTER, GEMV = ({"sketch": x} for x in ("tensorcores", "outerproducts", "gemv"))
CASES = {
    "both transposed": (
        lambda: matmul(72, 41, 200, "bfloat16", transpose_a=True, transpose_b=True),
        CORES | {"double": 3, "depth": 32},
    ),
    "sums in the operands' place": (
        lambda: conv("NHWC", "float16", 3, 32, 7, 72),
        CORES | {"warps": [2, 2], "rows": 64, "columns": 32, "depth": 64, "double": 2},
    ),
    "packed and strided": (
        lambda: conv("NCHW", "float16", 2, 16, 9, 24, is_constant=False, strides=2),
        CORES | {"packs": 1},
    ),
    "the first terms only": (lambda: first_terms("float16"), CORES),
    "two runs": (lambda: matmul(16, 9, 4200, "float16"), CORES),
    "axes of each kind": (contraction, CORES),
    "gathered": (lambda: conv("NCHW", "float32", 2, 5, 6, 24), OUTER | {"double": 2}),
    "one tensor in three roles": (in_three_roles, OUTER),
    "distances": (distances, OUTER | {"columns": 4, "depth": 8}),
    "4 bits": (lambda: four_bits(19, 1184, rows=2), GEMV | {"terms": 32, "results": 2}),
    "4 bits in columns": (
        lambda: four_bits(44, 160, word="uint32", step=-1),
        GEMV | {"terms": 8, "results": 4},
    ),
    "columns": (lambda: matmul(3, 50, 131, "bfloat16"), GEMV | {"results": 2}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_ragged_product_is_right(name, gpu):
    declare, wanted = CASES[name]
    workload = Workload.of(args := declare())
    sanitizer = " -sanitize=thread" * ("place" in name and "-emulate" in gpu)
    kernel = built_with(args, gpu + sanitizer, **wanted)
    assert_kernel_is_right(kernel, workload, random_inputs(workload))


@pytest.mark.parametrize(
    ("declare", "arch"),
    [
        (lambda: matmul(4096, 4096, 4096, "bfloat16"), "sm_90"),
        (lambda: conv("NHWC", "float16", 64, 128, 28, 128), "sm_80"),
    ],
)
def test_a_default_on_tensor_cores_is_pipelined_and_has_no_bank_conflicts(declare, arch):
    kernel = tuner.build(declare(), f"cuda -emulate -arch={arch}", algorithms="direct")
    launch, source = kernel.launches[-1], kernel.source()
    assert launch.spill_bytes == 0 == launch.counts.bank_conflicts
    assert launch.counts.sector_use == 1 and "finish_groups" in source
    assert set(re.findall(r"(?:fetch|load_matrices)<(\d+)", source)) == {"16", "4"}


@pytest.mark.parametrize("transpose_b", [False, True])
def test_the_default_for_one_vector_loads_16_bytes_of_the_matrix_at_once(transpose_b):
    args = matmul(1, 11008, 4096, "bfloat16", transpose_b=transpose_b)
    kernel = tuner.build(args, "cuda -arch=sm_80")
    assert kernel.launches[0].spill_bytes == 0 and kernel.launches[0].grid[0] >= 108
    assert re.search(r"copy<16>\(.*&B\[", kernel.source())


def test_the_default_for_4_bits_loads_32_weights_at_once():
    kernel = tuner.build(four_bits(4096, 4096), "cuda -arch=sm_90")
    [launch] = kernel.launches
    assert launch.spill_bytes == 0 and launch.grid[0] >= 132
    assert re.search(r"copy<16>\(.*&W\[", kernel.source())


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_a_small_integer_becomes_a_float_exactly(dtype, gpu):
    x = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 8, 9], dtype)
    X = te.placeholder(x.shape, dtype)
    Y = te.compute(X.shape, lambda i: (X[i].astype("float32") - 8) / X[i].astype("float32"))
    with np.errstate(divide="ignore"):
        want = (x.astype("float32") - 8) / x.astype("float32")
    assert tuner.build([X, Y], gpu)(x).tobytes() == want.tobytes()
