"""Whatever the rules derive is legal and right, and the rules find the usual good moves."""

import re
from dataclasses import replace

import numpy as np
import pytest

import schedules
import targets
import te
import tuner
from targets.target import parse_target
from te.evaluator import Reference
from te.evaluator.arithmetic import distance
from tests.tuner.common import matmul
from tuner.cli import builtin
from tuner.measure.inputs import random_inputs
from tuner.space import DerivedSpace
from tuner.workload import Workload

TARGET = "llvm -threads=2"


def min_plus():
    a, b, r = te.placeholder((19, 45)), te.placeholder((37, 45)), te.reduce_axis((0, 45))
    return [a, b, te.compute((19, 37), lambda i, j: te.min(a[i, r] + b[j, r], axis=r))]


def attention():
    q, k, v = (te.placeholder((2, 21, 16)) for _ in range(3))
    d, t = te.reduce_axis((0, 16)), te.reduce_axis((0, 21))
    scores = te.compute((2, 21, 21), lambda h, i, j: te.sum(q[h, i, d] * k[h, j, d], axis=d))
    top = te.compute((2, 21), lambda h, i: te.max(scores[h, i, t], axis=t))
    weights = te.compute(scores.shape, lambda h, i, j: te.exp(scores[h, i, j] - top[h, i]))
    total = te.compute((2, 21), lambda h, i: te.sum(weights[h, i, t], axis=t))
    mixed = te.compute(q.shape, lambda h, i, c: te.sum(weights[h, i, t] * v[h, t, c], axis=t))
    return [q, k, v, te.compute(q.shape, lambda h, i, c: mixed[h, i, c] / total[h, i])]


def blur():
    x = te.placeholder((35, 70))
    across = te.compute((35, 68), lambda i, j: x[i, j] + 2 * x[i, j + 1] + x[i, j + 2])
    return [
        x,
        te.compute((33, 68), lambda i, j: across[i, j] + across[i + 1, j] + across[i + 2, j]),
    ]


def total():
    x, r = te.placeholder((700001,), "int32"), te.reduce_axis((0, 700001))
    return [x, te.compute((), lambda: te.sum(x[r], axis=r))]


def argmax():
    def merge(x, y):
        return te.if_then_else(x[1] >= y[1], x[0], y[0]), te.max(x[1], y[1])

    reducer = te.comm_reducer(merge, lambda *_: (-1, -np.inf))
    x, r = te.placeholder((13, 50)), te.reduce_axis((0, 50))
    return [x, *te.compute((13,), lambda i: reducer((r, x[i, r]), axis=r))]


def embedding():
    table, rows = te.placeholder((50, 20), "float16"), te.placeholder((7, 3), "int32")
    r = te.reduce_axis((0, 3))
    return [table, rows, te.compute((7, 20), lambda i, j: te.sum(table[rows[i, r], j], axis=r))]


def two_outputs():
    a, b, c = matmul(9, 17, 5, "float64")
    return [a, b, c, te.compute((17, 9), lambda j, i: te.tanh(c[i, j]) > 0.5)]


def empty():
    return matmul(0, 3, 0)


def of_image(operator, shape, *tactics):
    x = te.placeholder(shape)
    return [x, te.with_tactics(operator(x), list(tactics)) if tactics else operator(x)]


def weights(*shape):
    return np.random.default_rng(0).standard_normal(shape, "float32")


def winograd(x, layout="NHWC"):
    return te.ops.conv(x, weights(20, 12, 3, 3), weights(20), padding=1, layout=layout)


def transposed(x):
    return te.ops.conv_transpose(x, weights(6, 16, 3, 4), strides=2, padding=1, layout="NHWC")


def shuffled(x):
    return te.ops.depth_to_space(te.ops.conv(x, weights(32, 3, 3, 3), padding=1), 2)


def separable(x):
    return te.ops.max_pool(x, 3, strides=2, padding=1)


def grouped(x):
    """As in ShuffleNet: four groups of 34 filters, whose results are then interleaved."""
    y = te.ops.reshape(te.ops.conv(x, weights(136, 34, 1, 1), groups=4), (1, 4, 34, 5, 7))
    return te.ops.reshape(te.ops.transpose(y, (0, 2, 1, 3, 4)), x.shape)


def pointwise(x, layout):
    """Its rows and columns become one axis."""
    channels = x.shape[layout.index("C")]
    return te.ops.add(te.ops.conv(x, weights(channels, channels, 1, 1), layout=layout), x)


WORKLOADS = {
    "pointwise": lambda: of_image(lambda x: pointwise(x, "NHWC"), (2, 5, 7, 20)),
    "pointwise planes": lambda: of_image(lambda x: pointwise(x, "NCHW"), (1, 20, 5, 7)),
    "grouped": lambda: of_image(grouped, (1, 136, 5, 7)),
    "separable": lambda: of_image(separable, (1, 3, 5, 12, 41), 2),
    "short rows": lambda: of_image(
        lambda x: te.ops.depth_to_space(x, 4, layout="NHWC"), (1, 5, 7, 48)
    ),
    "resized": lambda: of_image(lambda x: te.ops.resize(x, scales=2, mode="linear"), (1, 2, 5, 19)),
    "winograd": lambda: of_image(winograd, (2, 9, 14, 12), 2),
    "blocked": lambda: of_image(lambda x: winograd(x, "NCHW8c"), (1, 2, 5, 7, 8)),
    "transposed": lambda: of_image(transposed, (1, 4, 7, 6)),
    "shuffled": lambda: of_image(shuffled, (1, 3, 6, 9)),
    "matmul": lambda: matmul(37, 53, 130),
    "dense": lambda: builtin.dense(5, 70, 96),
    "conv2d": lambda: builtin.conv2d(2, 9, 11, 5, 20, 3, 2),
    "depthwise": lambda: builtin.depthwise_conv2d(1, 10, 13, 12),
    "softmax": lambda: builtin.softmax(21, 77),
    "large weights": lambda: builtin.dense(3, 1100, 1000),
    "int8": lambda: matmul(9, 70, 11, "int8"),
} | {
    f.__name__: f for f in (min_plus, attention, blur, total, argmax, embedding, two_outputs, empty)
}


def space_of(workload, start=None, target=TARGET):
    return DerivedSpace(
        workload.outputs, start or workload.boundary, parse_target(target), workload.sizes
    )


def assert_right(schedule, workload, inputs):
    assert_kernel_is_right(targets.build(schedule, workload.args, TARGET), workload, inputs)


def assert_kernel_is_right(kernel, workload, inputs):
    results = kernel(*(x.pack(inputs[x.tensor]) for x in kernel.parameters if not x.is_output))
    outputs = kernel.parameters[len(inputs) :]
    results = results if outputs[1:] else [results]
    for tensor, parameter, got in zip(workload.outputs, outputs, results, strict=True):
        got = parameter.unpack(got)
        want, tolerance = Reference(workload.outputs, inputs).at(tensor, np.arange(got.size))
        assert (distance(got.ravel(), want) <= tolerance).all(), kernel.schedule


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_default_and_random_points_are_legal_and_right(name):
    workload = Workload.of(WORKLOADS[name]())
    space, inputs = space_of(workload), random_inputs(workload)
    points = space.sample(200, np.random.default_rng(0))
    estimate = space.estimate(points)
    assert np.isfinite(estimate.features).all() and (estimate.seconds > 0).all()
    for point in points[:40]:
        schedules.lower(space.schedule(point), workload.args)
    for point in [space.promising[0], *points[:5]]:
        assert_right(space.schedule(point), workload, inputs)


@pytest.mark.parametrize(("strides", "extents"), [(1, [1, 24, 196]), (2, [1, 24, 7, 7])])
def test_a_product_has_one_axis_for_pixels_that_are_neighbours(strides, extents):
    args = of_image(
        lambda x: te.ops.relu(te.ops.conv(x, weights(24, 20, 1, 1), strides=strides)),
        (1, 20, 14, 14),
    )
    [outline] = space_of(Workload.of(args))._outlines
    [anchor] = (group.anchor for group in outline.groups)
    assert anchor.extents[: anchor.spatial].tolist() == extents


def test_a_product_whose_weights_fit_the_cache_asks_for_its_next_rows():
    x, residual = (te.placeholder((4000, 256), name=name) for name in ("x", "residual"))
    y = te.ops.add(te.ops.matmul(x, weights(256, 256)), residual)
    workload = Workload.of([x, residual, y])
    space = space_of(workload, target="llvm -mtriple=x86_64-linux-gnu -mcpu=icelake-server")
    asked = re.findall(r"prefetch\((\w+)", space.schedule(space.promising[0]).to_python())
    assert {"x", "residual", "add"} <= set(asked)


def test_schedules_for_assumed_sizes_are_right_at_any_size():
    m, k = te.var("m"), te.var("k")
    args = matmul(m, 40, k)
    workload = Workload.of(args)
    space, random = space_of(workload), np.random.default_rng(0)
    for point in [space.promising[0], *space.sample(6, random)]:
        kernel = targets.build(space.schedule(point), args, TARGET)
        for rows, depth in [(0, 3), (1, 0), (7, 9), (600, 700)]:
            a, b = (
                random.integers(-4, 5, x).astype("float32") for x in [(rows, depth), (depth, 40)]
            )
            np.testing.assert_array_equal(kernel(a, b), a @ b)


def partial_schedules():
    def parallel_rows(s, a, b, c):
        s[c].parallel(s[c].split(c.op.axis[0], 8)[0])

    def vector_width(s, a, b, c):
        s[c].vectorize(s[c].split(c.op.axis[1], 16)[1])

    def blocked_arguments(s, a, b, c):
        s[b].transform_layout(lambda k, j: [j // 8, k, j % 8])
        s[c].transform_layout(lambda i, j: [j // 8, i, j % 8])

    def attached_copy(s, a, b, c):
        s[s.cache_read(a, "local", [c])].compute_at(s[c], c.op.axis[0])

    return [parallel_rows, vector_width, blocked_arguments, attached_copy]


@pytest.mark.parametrize("steps", partial_schedules())
def test_the_space_finishes_a_partial_schedule(steps):
    args = matmul(37, 53, 70)
    s = schedules.create_schedule(args[-1])
    steps(s, *args)
    workload = Workload.of(args, s)
    space, inputs = space_of(workload, s.to_json()), random_inputs(workload)
    assert space.default(args)[0] is not None
    finished = [space.schedule(point) for point in space.promising[[0, 20, 100, 300]]]
    assert len({x.to_json() for x in finished}) > 1
    for schedule in finished:
        assert schedule.to_python().startswith(s.to_python())
        assert_right(schedule, workload, inputs)


def default_loops(args, target="llvm -mcpu=haswell -threads=4"):
    workload = Workload.of(args)
    _, trace = space_of(workload, target=target).default(args)
    return str(schedules.lower(workload.replay(trace), args))


def test_the_default_product_packs_an_input_and_keeps_a_tile_in_registers():
    loops = default_loops(matmul(1024, 1024, 1024))
    assert all(
        word in loops for word in ("parallel(", "vectorized(", "register_buffer(", "B_local")
    )


@pytest.mark.parametrize("sizes", [(257, 513, 1025), (300, 2051, 700)])
def test_the_default_packs_rows_that_creep_through_the_sets_of_a_cache(sizes):
    target = "llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512 -threads=2"
    assert "B_local" in default_loops(matmul(*sizes), target)


def test_the_default_repacks_constants_at_build_and_fuses_the_epilogue():
    prepare, kernel = default_loops(builtin.dense()).split("def kernel")
    assert "W_local" in prepare and " W[" not in kernel
    assert "S = global_buffer(float32[128, 3072])" not in kernel


def test_the_default_softmax_stores_no_whole_intermediate():
    assert "buffer(float32[1536" not in default_loops(builtin.softmax())


@pytest.mark.parametrize("shape", [(9, 8681), (30, 25848)])
def test_the_default_softmax_of_long_rows_computes_each_exponential_once(shape):
    x = te.placeholder(shape)
    target = "llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512 -threads=1"
    assert default_loops([x, te.ops.softmax(x)], target).count("exp(") == 1


def test_weighted_sums_of_rows_join_the_nest_that_reads_those_rows():
    X, G = (te.placeholder((2048, 512), name=name) for name in "XG")
    scale = te.placeholder((512,), name="scale")
    [dX] = te.gradient(te.ops.layer_norm(X, scale), [X], G)
    kernel = tuner.build([X, scale, G, dX], "llvm -threads=1")
    assert kernel.workspace_bytes < 2048 * 4  # so no sum is stored for all rows


def test_hill_climbing_moves_all_the_producers_at_once_if_none_can_move_alone():
    cpu = parse_target("llvm -mtriple=x86_64-linux-gnu -mcpu=znver5 -threads=2")
    cpu, x = replace(cpu, caches=(48 << 10, 1 << 20, 32 << 20)), te.placeholder((128, 32000))
    workload = Workload.of([x, te.ops.softmax(x)])
    space = DerivedSpace(workload.outputs, workload.boundary, cpu, {})
    assert not {"root", "inline"} & set(map(str, space.choices(space.promising[0]).values()))


def test_a_strided_winograd_with_few_channels_has_no_gathers():
    x, w = te.placeholder((1, 40, 40, 5)), np.random.default_rng(0).random((16, 5, 5, 5), "f")
    [y] = te.with_tactics([te.ops.conv(x, te.constant(w), strides=2, layout="NHWC")], [2])
    kernel = tuner.build([x, y], "llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512 -threads=1")
    assert "winograd" in kernel.schedule and "llvm.masked.gather" not in kernel.source("llvm")


def test_the_default_product_has_no_lanes_that_evict_each_other():
    cpu = parse_target("llvm -mtriple=x86_64-linux-gnu -mcpu=znver5 -threads=1")
    cpu, workload = (
        replace(cpu, caches=(48 << 10, 1 << 20, 32 << 20)),
        Workload.of(matmul(*[1024] * 3)),
    )
    space = DerivedSpace(workload.outputs, workload.boundary, cpu, {})
    assert space.choices(space.promising[0])["stage 2: vector axis"] == 1


@pytest.mark.parametrize(("channels", "taps", "stride"), [(2, 3, 2), (7, 7, 1)])
def test_a_convolution_to_few_channels_has_a_vectorized_default(channels, taps, stride):
    x, w = te.placeholder((1, 90, 105, channels)), np.ones((5, channels, taps, taps), "float32")
    y = te.ops.conv(x, te.constant(w), strides=stride, padding=taps // 2, layout="NHWC")
    target = "llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512 -threads=1"
    assert "vectorized(" in default_loops([x, te.ops.relu(y)], target).split("def kernel")[1]


def test_short_rows_that_run_on_in_memory_share_their_vectors():
    x = te.placeholder((500, 3))
    loops = default_loops([x, te.compute(x.shape, lambda i, j: x[i, j] * 2)])
    assert "vectorized(" in loops and "vectorized(3)" not in loops


def test_a_grouped_convolution_and_its_shuffle_are_one_nest_without_gathers():
    x, y = of_image(grouped, (1, 136, 5, 7))
    kernel = tuner.build([x, y], TARGET, formats={x: "HWC", y: "HWC"})
    assert "s[grouped_sums].compute_at(" in kernel.schedule
    assert not re.search("gather|scatter", kernel.source().split("tilewright_prepare")[0])


def test_a_sum_to_one_element_is_shared_among_threads():
    assert "parallel(" in default_loops(total())


def test_names_play_no_part():
    first, second = (Workload.of(matmul(64, 64, 64, names=x)) for x in ("ABC", "xyz"))
    assert space_of(first).default(first.args)[1] == space_of(second).default(second.args)[1]


def test_a_point_survives_being_recorded():
    space = space_of(Workload.of(matmul()))
    for point in space.sample(20, np.random.default_rng(0)):
        np.testing.assert_array_equal(space.point(space.choices(point)), point)
    assert space.point({"another": 1}) is None


@pytest.mark.parametrize("tactic", [1, 2, 3])
def test_no_default_of_a_wide_nhwc_convolution_stores_a_full_size_intermediate(tactic):
    x, y = builtin.conv2d(1, 300, 1680, 32, 32)
    kernel = tuner.build([x, te.with_tactics(y, [tactic, 0])], algorithms="direct", target=TARGET)
    assert kernel.workspace_bytes < 4_000_000


@pytest.mark.parametrize("name", ["HWC", "CHW8", "CHW32"])
def test_a_convolution_in_a_format_is_one_nest_of_plain_vectors(name):
    x, y = builtin.conv2d(1, 300, 1680, 32, 32, layout="NCHW")
    kernel = tuner.build([x, y], TARGET, formats={x: name, y: name}, algorithms="direct")
    assert kernel.workspace_bytes < 4_000_000
    assert not re.search("gather|scatter", kernel.source())
