"""One engine for all sizes: a layer holds a few kernels, which share their weights."""

import numpy as np
import pytest

import te
import tuner
from targets.routes import Router
from te.lang.profiles import profile_of
from tests.te.ops.common import assert_close
from tests.tuner.network.common import assert_agrees, model_of, normal
from tuner.network import tune
from tuner.network.buckets import buckets_of
from tuner.workload import Workload


def dense(depth=96, width=200):
    x = te.placeholder((te.var("rows"), depth), name="x")
    return [x, te.ops.relu(te.ops.matmul(x, normal(depth, width)))]


def program_of(engine):
    [program] = engine._contents.programs
    return program


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return tuner.compile_model(dense(400, 520), db=tmp_path_factory.mktemp("db") / "empty.db")


def test_every_number_of_rows_gives_the_product(engine, tmp_path):
    engine.save(tmp_path / "engine")
    for each in (engine, tuner.load_engine(tmp_path / "engine")):
        for rows in (*range(20), 33, 70, 300):
            x = normal(rows, 400)
            assert_close(each.run([x])[0], np.maximum(x @ normal(400, 520), 0), 1e-5)


@pytest.mark.parametrize(("rows", "scheduled"), [(1, 1), (2, 32), (30, 32), (900, 32)])
def test_a_run_takes_the_kernel_for_its_size(engine, rows, scheduled):
    routine = program_of(engine).routine(engine._contents.interface)
    [size] = routine.sizes
    [call] = Router(routine).route({size: rows}).calls
    assert call.profile[size].opt == scheduled


def test_the_kernels_share_one_copy_of_the_weights(engine):
    assert len(program_of(engine).kernels) == 2
    assert engine.weight_bytes < 1.05 * normal(400, 520).nbytes


def test_four_bit_weights_are_shared_too():
    packed = np.random.default_rng(0).integers(0, 256, (256, 16, 16), dtype="uint8")
    model = model_of(
        """(float[rows, 512] a) => (float[rows, 256] y) {
            y = com.microsoft.MatMulNBits<K=512, N=256, bits=4, block_size=32>(a, b, scales) }""",
        b=packed,
        scales=normal(256 * 16),
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    engine = tuner.compile_model(model)
    assert len(program_of(engine).kernels) == 2 and engine.weight_bytes < 1.5 * packed.nbytes
    for rows in (1, 5, 41):
        assert_agrees(engine, model, {"a": normal(rows, 512)})


def test_a_kernel_that_would_need_its_own_weights_is_left_out(monkeypatch):
    monkeypatch.setattr("tuner.space.cpu.tiling.TilingSketch.is_shared", lambda *_: False)
    engine = tuner.compile_model(dense(400, 520), "llvm -threads=1")
    assert len(program_of(engine).kernels) == 1
    assert engine.weight_bytes < 1.3 * normal(400, 520).nbytes
    x = normal(1, 400)
    assert_close(engine.run([x])[0], np.maximum(x @ normal(400, 520), 0), 1e-5)


def test_identical_layers_share_all_their_code():
    x = y = te.placeholder((te.var("rows"), 128), name="x")
    for scale in (1, 2, 3):
        y = te.ops.relu(te.ops.matmul(y, scale * normal(128, 128)))
    program = program_of(tuner.compile_model([x, y]))
    assert len(program.kernels) == 3 * len({kernel.code for kernel in program.kernels}) > 3


def image(function):
    x = te.placeholder((1, 32, te.var("height"), te.var("width")), name="x")
    return [x, function(x)]


@pytest.mark.parametrize(
    ("tensors", "profile", "sizes"),
    [
        (dense(400, 520), {"rows": (1, 1, 2048)}, [1, 64]),
        (dense(400, 520), {"rows": (1, 8, 512)}, [8, 64, 1]),
        (dense(400, 520), {"rows": (2, 128, 512)}, []),
        (dense(4, 4), {}, []),
        (image(te.ops.relu), {}, []),
        (image(lambda x: te.ops.conv(x, normal(32, 32, 1, 1))), {}, []),
    ],
)
def test_a_size_gets_a_bucket_only_if_the_work_is_of_another_kind(tensors, profile, sizes):
    profile = profile_of(tensors[:1], profile)
    workload = Workload.of(tensors).at(profile.opt)
    assert [x.values.opt for x in buckets_of(workload, profile)] == sizes


@pytest.mark.parametrize(
    ("profiles", "seconds", "tuned"),
    [(None, 60, [32, 1]), (None, 10, [32]), ([{"rows": (1, 40, 99)}], 60, [40])],
)
def test_tuning_reaches_every_bucket_of_an_open_size(monkeypatch, profiles, seconds, tuned):
    searched = []
    monkeypatch.setattr(tune, "run", lambda task, *_, **__: searched.append(task))
    with pytest.warns(tuner.TuningWarning, match="unchecked"):
        tuner.compile_model(dense(128, 256), seconds=seconds, profiles=profiles)
    assert [task.workload.size_values[0] for task in searched] == tuned


def attention(length):
    q, k, v = (te.placeholder((12, length, 16), name=x) for x in "qkv")
    scores = te.ops.divide(te.ops.matmul(q, te.ops.transpose(k, (0, 2, 1))), np.float32([3]))
    return [q, k, v, te.ops.matmul(te.ops.softmax(scores), v)]


def test_attention_of_an_open_length_never_stores_all_its_scores():
    engine = tuner.compile_model(attention(te.var("n")), "llvm -threads=1")
    [call] = program_of(engine).calls
    [size] = program_of(engine).profile
    assert all(x.workspace.at({size: 4096}) < 4096**2 for x in call.kernels)
    for n in (1, 7, 150, 300):
        q, k, v = normal(3, 12, n, 16)
        powers = np.exp(q @ k.swapaxes(1, 2) / 3)
        assert_close(engine.run([q, k, v])[0], powers / powers.sum(2, keepdims=True) @ v, 1e-5)


def test_the_scratch_of_a_product_does_not_grow_with_its_rows():
    x = te.placeholder((te.var("rows"), 2048), name="x")
    y = te.ops.matmul(x, normal(2048, 512))
    engine = tuner.compile_model([x, te.ops.multiply(y, te.ops.sigmoid(y))], "llvm -threads=1")
    [size], [call] = program_of(engine).profile, program_of(engine).calls
    assert call.kernels[0].workspace.at({size: 10**6}) < 1 << 22


def test_a_scale_from_a_fixed_side_of_a_symbolic_shape_is_a_constant():
    model = model_of(
        """(float[rows, 16] x) => (float[rows, 16] y) {
            shape = Shape(x) side = Slice(shape, one, two)
            number = Cast<to=1>(side) root = Sqrt(number) y = Mul(x, root) }""",
        one=[1],
        two=[2],
    )
    engine = tuner.compile_model(model)
    assert [layer.operators for layer in engine.layers] == [("multiply",)]
    assert_agrees(engine, model, {"x": normal(3, 16)})
