"""Times are the GPU's alone. On the mock's clock each call of the driver takes the host 5 µs."""

import pytest

import schedules
import targets
import te
import tuner
from targets.parameter import Parameter
from targets.target import parse_target
from tests.mock_gpu import controls
from tests.mock_gpu.controls import OnGpu, settings
from tests.targets.cuda.common import X, bind, flip, layers
from tests.tuner.common import assert_multiplies, matmul, recorded
from tuner.measure.caches import in_network


@pytest.fixture
def short_launches():
    settings.executes, settings.launch_ms, settings.block_ms = 0, 1e-3, 1e-4


def in_blocks(blocks):
    A = te.placeholder((300,), name="A")
    s = schedules.create_schedule(B := te.compute((300,), lambda i: A[i] + 1, name="B"))
    outer, inner = s[B].split(B.op.axis[0], nparts=blocks)
    bind(s[B], bx=outer, tx=inner)
    return s, [A, B]


def loaded(blocks):
    (s, args), gpu = in_blocks(blocks), parse_target("cuda")
    code, arrays = gpu.compile(s, args), {Parameter(x, None): X.copy() for x in args}
    return gpu.load(s, code.binary, code.bind({}), arrays)


def test_kernels_that_are_shorter_than_a_call_are_told_apart(short_launches):
    for blocks, seconds in [(2, 1.2e-6), (3, 1.3e-6)]:
        assert loaded(blocks).time(0).median == pytest.approx(seconds, rel=1e-3)
        kernel = targets.build(*in_blocks(blocks), "cuda")
        assert kernel.benchmark(OnGpu(X), seconds=0).median == pytest.approx(seconds, rel=1e-3)


def test_a_long_kernel_and_one_with_nothing_to_do_are_timed():
    assert flip().benchmark(X, seconds=0).median == pytest.approx(2e-3)
    assert flip().benchmark(X[:0], seconds=0).median < 1e-8


def test_layers_are_timed_within_one_graph(short_launches):
    settings.block_ms = 0
    engine, _ = layers()
    seconds = engine.layer_seconds()
    assert len(seconds) == 4 and all(1e-6 * 0.999 < x < 4e-6 for x in seconds)
    assert engine.benchmark(seconds=0).median == pytest.approx(sum(seconds), rel=1e-3)


def test_a_layer_is_timed_after_the_rest_of_its_network_and_its_arguments_are_read(short_launches):
    settings.executes, settings.block_ms = 1, 0
    kernel = in_network(loaded(2), parse_target("cuda"), [], other_bytes=1 << 30)
    assert kernel.time(0).median == pytest.approx(1e-6, rel=1e-3)
    assert controls.launches() == [*["read_through_cache"] * 3, "B_kernel0"]


def test_the_tuners_workers_check_and_time_candidates_on_the_driver(db):
    assert_multiplies(tuner.tune(matmul(), "cuda", trials=2, seed=0))
    assert [x.status for x in recorded(db)] == ["ok", "ok"]
    assert all(round(x.seconds, 6) in (1e-3, 2e-3) for x in recorded(db))
