"""The interface between the space and a device's sketches."""

from dataclasses import replace

import numpy as np
import pytest

import te
import tuner
from targets.target import parse_target
from tests.images import sharpened
from tests.tuner.common import assert_multiplies, matmul
from tests.tuner.test_space import space_of
from tuner import space as spaces
from tuner.cli import builtin
from tuner.space import cpu
from tuner.space.sketch import Sketch
from tuner.workload import Workload

CPU, GPU = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell -threads=2", "cuda -arch=sm_90"


class Strips(Sketch):
    """Vectors along the last axis of a reduction. It claims to take no time at all."""

    name = "strips"

    def applies(self):
        return self.anchor.reduces

    def knobs(self):
        return {"lanes": [4, 8]}

    def estimate(self, choices):
        return 1e-12 / choices["lanes"], {"vectors": 1}

    def emit(self, e, choice):
        e.epilogue.vectorize(e.epilogue.split(e.spatial[-1], choice["lanes"])[1])


@pytest.fixture
def with_strips(monkeypatch):
    policy = replace(cpu.POLICY, sketches=[*cpu.POLICY.sketches, Strips])
    monkeypatch.setitem(spaces._POLICIES, "llvm", policy)


def knobs_of(args, target):
    knobs = space_of(Workload.of(args), target=target).knobs
    return {name.partition(": ")[2]: options for name, options in knobs}


def test_a_sketch_in_a_devices_list_competes_for_the_default(with_strips):
    space = space_of(Workload.of(matmul()))
    choices = space.choices(space.promising[0])
    assert (choices["stage 2: sketch"], choices["stage 2: strips lanes"]) == ("strips", 8)
    kernel = tuner.build(matmul())
    assert "factor=8" in kernel.schedule and "unroll" not in kernel.schedule
    assert_multiplies(kernel)


def test_a_sketch_leaves_at_zero_the_features_that_it_does_not_give(with_strips):
    space = space_of(Workload.of(matmul()))
    [features] = space.estimate(space.promising[:1]).features
    given = {name: x for name, x in zip(space.policy.features, features, strict=True) if x}
    assert given == {"vectors": np.log1p(1), "sketch": len(space.policy.sketches) - 1}


def test_a_feature_that_is_not_in_the_devices_list_is_not_lost_in_silence(with_strips, monkeypatch):
    monkeypatch.setattr(Strips, "estimate", lambda _, choices: (1e-12, {"vektors": 1}))
    space = space_of(Workload.of(matmul()))
    with pytest.raises(AssertionError, match="vektors"):
        space.estimate(space.promising[:1])


def test_a_new_sketch_leaves_the_knobs_of_other_groups_alone(request):
    x = te.placeholder((50, 64))
    args = [x, te.compute(x.shape, lambda i, j: x[i, j] + 1)]
    before = knobs_of(args, CPU)
    request.getfixturevalue("with_strips")
    assert knobs_of(args, CPU) == before


def test_knobs_have_the_names_that_records_hold():
    assert list(knobs_of(builtin.dense(), CPU)) == [
        *("vector axis", "row axis", "sweep axis", "register tile"),
        *("tiles along 0", "tiles along 1", "reduction blocks", "reduction order", "unroll"),
        *("finish apart", "prefetch", "look ahead", "parallel"),
        *("place of 0", "blocks in 0", "place of 1", "blocks in 1"),
    ]
    product, softmax = (
        knobs_of(x, GPU) for x in (builtin.matmul(dtype="float16"), builtin.softmax())
    )
    assert product["sketch"] == ["flat", "across", "staged", "tensorcores", "outerproducts"]
    assert softmax["sketch"] == ["flat", "rows"]
    assert {"flat x", "across lanes", "staged depth", "tensorcores warps"} < set(product)


@pytest.fixture(scope="module")
def workloads():
    """Between them, they meet every part of the analytic models."""
    table, rows = te.placeholder((5000,)), te.placeholder((300, 700), "int32")
    image, filtered = builtin.conv2d()
    few, weights = te.placeholder((4, 256)), te.constant(np.ones((256, 256), "int8"))
    declared = [
        [few, te.ops.matmul(few, te.ops.cast(weights, "float32"))],
        [few, te.ops.tanh(te.ops.matmul(few, np.ones((256, 256), "float32")))],
        builtin.dense(125, 768, 3070),
        builtin.matmul(1024, 1024, 1024, "float16"),
        builtin.conv2d(1, 112, 112, 16, 24, 3, 2),
        [image, te.with_tactics(filtered, [2, 0])],
        builtin.softmax(),
        builtin.softmax(300, 30000),
        [table, rows, te.scatter(table, rows.shape, lambda i, j: ((rows[i, j],), 1), te.sum)],
        [table, rows, te.compute(rows.shape, lambda i, j: table[rows[i, j]])],
        [table, te.compute((2500,), lambda i: table[2 * i])],
        builtin.BUILT_IN["layer_norm"](),
        sharpened(100, 200),
    ]
    return list(map(Workload.of, declared))


def estimates(workloads, device):
    for workload in workloads:
        space = spaces.DerivedSpace(workload.outputs, workload.boundary, device, workload.sizes)
        yield space.estimate(space.sample(300, np.random.default_rng(0)))


@pytest.mark.parametrize("target", [CPU, GPU])
def test_every_feature_in_a_devices_list_is_given_by_some_sketch(target, workloads):
    device = parse_target(target)
    is_given = np.vstack([x.features for x in estimates(workloads, device)]).any(axis=0)
    policy = spaces._POLICIES[device.kind]
    always_zero = [name for name, given in zip(policy.features, is_given, strict=True) if not given]
    assert always_zero == (["sketch"] if len(policy.sketches) == 1 else [])


@pytest.mark.parametrize("target", [CPU, GPU])
def test_every_figure_in_a_devices_table_changes_some_estimate(target, workloads):
    device, unused = parse_target(target), []
    usual = list(estimates(workloads, device))
    for name, value in device.figures._asdict().items():
        changed = replace(device, figures=device.figures._replace(**{name: 4 * value}))
        pairs = zip(usual, estimates(workloads, changed), strict=True)
        if all(np.array_equal(a.seconds, b.seconds) for a, b in pairs):
            unused.append(name)
    assert set(unused) <= {"crowding_bytes"}  # which only sets the padding of rows
