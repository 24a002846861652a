"""A GPU multiplies bytes with its instructions for them, and exactly."""

import re

import numpy as np
import pytest

import schedules
import targets
import te
import tuner
from schedules.lower.gpu.fragments import tensor_core
from tests.helpers import assert_same
from tests.tuner.test_space import space_of
from tuner.network.graph.integers import integer_conv, integer_matmul
from tuner.workload import Workload

RANDOM = np.random.default_rng(0)


def extremes(shape, dtype):
    """The ends of the range, and some of everything."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    ends, others = RANDOM.choice([low, high], shape), RANDOM.integers(low, high, shape)
    return np.where(RANDOM.random(shape) < 0.5, ends, others).astype(dtype)


def product(m, n, k, left, right, *zeros, flipped=False):
    a = te.placeholder((m, k), left, "a")
    b = te.placeholder((n, k) if flipped else (k, n), right, "b")
    return [a, b, integer_matmul(a, b, *zeros, transpose_b=flipped)]


def convolution(layout, shape):
    x, weights = te.placeholder(shape, "uint8", "x"), extremes((24, 32, 3, 3), "int8")
    sums = integer_conv(x, weights, 7, padding=1, layout=layout)
    return [x, te.ops.relu(te.ops.cast(sums, "float32"))]


def on_tensor_cores(args, target, axes):
    """The default, but for its sketch, and for the pair of axes that it tiles."""
    space = space_of(Workload.of(args), target=target)
    point = space.promising[0].copy()
    for n, knob in enumerate(space.knobs):
        if knob.name.endswith("sketch") and "tensorcores" in knob.options:
            point[n] = knob.options.index("tensorcores")
        elif knob.name.endswith("tensorcores axes"):
            point[n] = axes % len(knob.options)
        elif knob.name.endswith("outline"):
            point[n] = knob.options.index("words")
    return targets.build(space.schedule(point), args, target)


@pytest.mark.parametrize(
    ("declare", "axes", "row"),
    [
        (lambda: product(64, 32, 128, "int8", "int8", flipped=True), 0, "mma_int8"),
        (lambda: product(37, 21, 75, "int8", "int8"), -1, "mma_int8"),
        (lambda: product(32, 40, 64, "uint8", "uint8", 3, 200), -1, "mma_uint8"),
        (lambda: product(33, 17, 100, "uint8", "int8", 9, -5), -1, "mma_uint8_int8"),
        (lambda: product(33, 17, 100, "uint8", "int8"), 0, "mma_int8_uint8"),
        (lambda: convolution("NHWC", (1, 3, 17, 32)), -1, "mma_uint8_int8"),
        (lambda: convolution("NCHW", (1, 32, 3, 17)), -1, "mma_int8_uint8"),
    ],
)
def test_each_row_of_tensor_cores_is_exact(declare, axes, row, gpu):
    *inputs, output = args = declare()
    kernel, arrays = on_tensor_cores(args, gpu, axes), [extremes(x.shape, x.dtype) for x in inputs]
    assert f"tw::{row}(" in kernel.source()
    assert_same(kernel(*arrays), te.evaluate(output, dict(zip(inputs, arrays, strict=True))))


def by_hand(flipped, fields, packed_as=None):
    *_, c = args = product(21, 13, 70, "int8", "uint8", flipped=flipped)
    s = schedules.create_schedule(c)
    for centred in c.op.input_tensors:
        s[centred].compute_inline()
    if packed_as:
        s.pack_terms(c, c.op.reduce_axis[0], packed_as)
    *_, i, j = s[c].tile(*s[c].op.axis, 16, 8)
    steps, k = s[c].split(s[c].op.reduce_axis[0], 8 if packed_as else 32)
    s[c].reorder(steps, i, j, k)
    s[c].tensorize(i, tensor_core(fields, flipped))
    return s, args


@pytest.mark.parametrize("flipped", [False, True])
def test_bytes_need_not_be_packed_to_be_tensorized_by_hand(flipped, gpu):
    s, args = by_hand(flipped, ("int8", "uint8"))
    a, b = (extremes(x.shape, x.dtype) for x in args[:2])
    assert_same(targets.build(s, args, gpu)(a, b), a.astype("int32") @ (b.T if flipped else b))


def test_words_are_refused_by_a_row_of_other_signs():
    s, args = by_hand(True, ("uint8", "int8"), packed_as=("int8", "uint8"))
    with pytest.raises(schedules.ScheduleError, match="its formula is not the pattern"):
        targets.build(s, args, "cuda -emulate")


@pytest.mark.parametrize("fields", [("int8", "int8"), ("uint8", "uint8"), ("int8", "uint8")])
def test_a_thread_multiplies_words_exactly_and_wraps_around_like_the_formula(fields, gpu):
    args, depth = product(2, 3, 140_001, *fields, flipped=True), 140_001
    a, b = (np.full(x.shape, -128 if x.dtype == "int8" else 255, x.dtype) for x in args[:2])
    s = schedules.create_schedule(args[2])
    s.pack_terms(args[2], args[2].op.reduce_axis[0], fields)
    kernel = targets.build(s, args, gpu)
    assert "tw::dot_" in kernel.source()
    assert_same(kernel(a, b), np.full((2, 3), depth * int(a[0, 0]) * int(b[0, 0])).astype("int32"))


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90"])
def test_the_default_product_of_bytes_is_one_launch_that_loads_16_bytes_at_a_time(arch):
    args = product(4096, 4096, 4096, "int8", "int8", flipped=True)
    kernel = tuner.build(args, f"cuda -arch={arch}")
    ptx = kernel.source("ptx")
    if arch == "sm_75":
        assert "dp4a.s32.s32" in ptx and "mma" not in ptx
        return
    [launch] = kernel.launches
    assert "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32" in ptx and "ldmatrix" in ptx
    loads = re.findall(r"ld\.global\S*|cp\.async\.c[ag].*", ptx)
    assert not launch.spill_bytes and loads and all(", 16;" in load for load in loads)
