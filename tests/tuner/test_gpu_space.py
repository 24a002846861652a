"""Whatever the rules derive for a GPU compiles and is right."""

import inspect
import re

import numpy as np
import pytest

import schedules
import targets
import te
import tuner
from targets.cuda.compilation import checked_source
from targets.target import parse_target
from tests.tuner.test_space import WORKLOADS, assert_kernel_is_right, of_image, space_of, weights
from tuner.cli import builtin
from tuner.measure.inputs import random_inputs
from tuner.workload import Workload

ARCHITECTURES = ("sm_80", "sm_90")
# The built-in workloads' sizes, cut down to what the emulator runs quickly, and made ragged.
SMALLER = {
    (1, 64, 56, 56): (1, 64, 6, 10),
    (1, 64, 28, 28): (1, 64, 5, 7),
    (4, 64, 28, 28): (4, 9, 5, 7),
    (8, 512, 64): (2, 70, 24),
    (512, 32): (70, 12),
    (512, 768): (21, 300),
    (8192, 768): (50, 36),
    (12, 128, 64): (3, 37, 24),
    (12, 64, 128): (3, 24, 44),
}
SIZES = {"m": 70, "n": 132, "k": 40, "height": 9, "width": 14}


def small(name, **settings):
    for key, parameter in inspect.signature(builtin.BUILT_IN[name]).parameters.items():
        if smaller := SIZES.get(key) or SMALLER.get(parameter.default):
            settings.setdefault(key, smaller)
    return builtin.BUILT_IN[name](**settings)


def half_conv(dtype):
    def conv(x):
        w = te.constant(weights(24, 32, 1, 3), dtype)
        return te.ops.conv(te.ops.cast(x, dtype), w, padding=1, layout="NHWC")

    return of_image(conv, (1, 3, 9, 32))


OPERATORS = {name: lambda name=name: small(name) for name in builtin.BUILT_IN} | {
    "float16 matmul": lambda: small("matmul", dtype="float16"),
    "bfloat16 dense": lambda: small("dense", dtype="bfloat16"),
    "float16 conv2d": lambda: small("conv2d", dtype="float16"),
    "int8 matmul": lambda: [
        *(x := small("matmul", dtype="int8")[:2]),
        te.ops.matmul(*x, dtype="int32"),
    ],
    "conv2d in NCHW": lambda: small("conv2d", layout="NCHW"),
    "3-D max_pool": lambda: small("max_pool", x=(1, 5, 6, 9, 11), return_indices=True),
    "trilinear": lambda: small("resize", x=(1, 3, 4, 5, 7), scales=2),
    "cubic": lambda: small("resize", mode="cubic"),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_every_operators_default_compiles_and_is_right(name, gpu):
    """Under emulation, it is the very text that was compiled for each architecture."""
    workload = Workload.of(args := OPERATORS[name]())
    kernels, inputs = {}, random_inputs(workload)
    for arch in ARCHITECTURES if "-emulate" in gpu else [parse_target(gpu).arch]:
        compiled = tuner.build(args, f"cuda -arch={arch}")
        assert all(x.registers and not x.spill_bytes for x in compiled.launches)
        if compiled.source() not in kernels:
            kernels[compiled.source()] = tuner.build(args, f"{gpu} -arch={arch}")
    for source, kernel in kernels.items():
        assert kernel.source() == source
        # Winograd rounds in its own way.
        outputs = te.with_tactics(workload.outputs, [x.tactic for x in kernel.choices])
        assert_kernel_is_right(kernel, Workload.of([*workload.inputs, *outputs]), inputs)


GPU_WORKLOADS = WORKLOADS | {
    "large weights": lambda: builtin.dense(3, 300, 200),
    "float16 product": lambda: builtin.matmul(70, 40, 50, "float16"),
    "aligned product": lambda: builtin.matmul(64, 128, 64),
    "bfloat16 dense": lambda: builtin.dense(48, 64, 96, "bfloat16"),
    "float16 conv": lambda: half_conv("float16"),
    "layer norm": lambda: small("layer_norm"),
}


def accepted(space, points, workload, target):
    for point in points:
        try:
            checked_source(schedule := space.schedule(point), workload.args, parse_target(target))
        except schedules.ScheduleError as error:
            assert "limit" in str(error)
        else:
            yield schedule


@pytest.mark.parametrize("name", GPU_WORKLOADS)
def test_points_of_every_sketch_are_right_or_over_a_limit(name, gpu, request):
    workload = Workload.of(GPU_WORKLOADS[name]())
    space, inputs = space_of(workload, target=gpu), random_inputs(workload)
    points = space.sample(400, np.random.default_rng(0))
    estimate = space.estimate(points)
    assert np.isfinite(estimate.features).all() and (estimate.seconds > 0).all()
    sketches = [n for n, knob in enumerate(space.knobs) if knob.name.endswith("sketch")]
    kinds, count = points[:, sketches[:1]].sum(axis=1), request.config.getoption("--sweep")
    for kind in np.unique(kinds):
        schedules_ = accepted(space, points[kinds == kind], workload, gpu)
        for _, schedule in zip(range(count), schedules_, strict=False):
            assert_kernel_is_right(targets.build(schedule, workload.args, gpu), workload, inputs)


def test_tensor_cores_take_a_filter_one_position_at_a_time(gpu):
    workload = Workload.of(half_conv("float16"))
    space = space_of(workload, target=gpu)
    wanted = {"sketch": "tensorcores", "tensorcores whole window": 0}
    point = [x.options.index(wanted.get(x.name.split(": ")[1], x.options[0])) for x in space.knobs]
    kernel = targets.build(space.schedule(np.array(point)), workload.args, gpu)
    assert ".tensorize(" in kernel.schedule
    assert_kernel_is_right(kernel, workload, random_inputs(workload))


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
@pytest.mark.parametrize("name", ["matmul", "float16 conv", "softmax", "depthwise"])
def test_defaults_are_clean_under_the_sanitizers(name, sanitizer):
    workload = Workload.of(GPU_WORKLOADS[name]())
    kernel = tuner.build(workload.args, f"cuda -emulate -sanitize={sanitizer}", algorithms="direct")
    assert_kernel_is_right(kernel, workload, random_inputs(workload))


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_default_product_has_no_spills_and_loads_16_bytes_at_a_time(dtype, arch):
    kernel = tuner.build(builtin.matmul(4096, 4096, 4096, dtype), f"cuda -arch={arch}")
    [launch], ptx = kernel.launches, kernel.source("ptx")
    assert launch.spill_bytes == 0 and ".local" not in ptx
    loads = re.findall(r"ld\.global\S*|cp\.async\.cg.*", ptx)
    assert loads and all(re.search(r"\.v4\.[fub]32|, 16;", load) for load in loads), set(loads)
    assert ("mma.sync" in ptx) == (dtype == "float16")


def test_a_default_for_symbolic_sizes_is_right_at_any_size(gpu):
    A, B = te.placeholder((te.var("m"), k := te.var("k"))), te.placeholder((k, 40))
    kernel = tuner.build([A, B, te.ops.softmax(te.ops.matmul(A, B))], gpu)
    for rows, depth in [(0, 3), (1, 0), (7, 9), (150, 70)]:
        a, b = weights(rows, depth), weights(depth, 40)
        want = np.exp(a.astype(float) @ b)
        np.testing.assert_allclose(kernel(a, b), want / want.sum(1, keepdims=True), atol=1e-5)
