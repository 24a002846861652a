"""What a second compile takes from the compile cache, and what the other cores do for a first."""

import os
import signal
import threading
import time

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import te
import tuner
from targets import cache
from targets.llvm import jit
from tests.tuner.common import assert_multiplies, matmul
from tests.tuner.network.common import assert_agrees, model_of, normal, small_network
from tuner import variants
from tuner.cli import app
from tuner.network import ahead, compiler, storage

X = {"x": normal(2, 8)}


def dense(scale=1):
    text = "(float[n, 8] x) => (float[n, 4] y) { t = MatMul(x, w) y = Relu(t) }"
    return model_of(text, w=scale * normal(8, 4))


@pytest.fixture
def reads(monkeypatch):
    """A list that grows whenever a model is read."""
    found, read_model = [], compiler.read_model
    monkeypatch.setattr(
        compiler, "read_model", lambda *x, **y: found.append(1) or read_model(*x, **y)
    )
    return found


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(variants, "DerivedSpace", None)
    monkeypatch.setattr(jit, "_optimized", None)


def test_a_second_build_derives_no_space_and_runs_no_llvm(monkeypatch):
    first = tuner.build(matmul())
    forbid_compiling(monkeypatch)
    assert_multiplies(second := tuner.build(matmul()))
    assert second.trace == first.trace


def test_other_weights_take_the_same_kernels(monkeypatch):
    tuner.compile_model(small_network(1))
    forbid_compiling(monkeypatch)
    model = small_network(1, scale=2)
    assert_agrees(tuner.compile_model(model), model, {"x": normal(1, 8, 9, 12)}, 1e-4)


@pytest.mark.parametrize("form", ["path", "bytes", "message"])
def test_the_same_model_is_not_read_again(form, reads, tmp_path):
    onnx.save(dense(), path := tmp_path / "model.onnx")
    source = {"path": path, "bytes": path.read_bytes(), "message": dense()}[form]
    first, second = (tuner.compile_model(source) for _ in range(2))
    assert len(reads) == 1 and second.layers == first.layers
    assert_agrees(second, dense(), X)
    if form == "path":
        with pytest.raises(tuner.ModelError, match="would overwrite the model"):
            second.save(path)


def test_the_command_takes_the_engine_of_the_same_options_only(tmp_path, monkeypatch):
    onnx.save(dense(), path := tmp_path / "model.onnx")
    built, build = [], compiler.build_engine
    monkeypatch.setattr(compiler, "build_engine", lambda *x: built.append(1) or build(*x))

    def run(*words):
        return CliRunner().invoke(app, ["run", str(path), "--seconds", "0", *map(str, words)])

    for count, rows in [(1, 2), (1, 2), (2, 3)]:
        assert run("--shape", f"n={rows}", "-o", tmp_path / "e").exit_code == 0
        assert len(built) == count and tuner.load_engine(tmp_path / "e").inputs[0].shape[0] == rows
    assert run("--shape", "n=3", "-o", path).exit_code != 0 and onnx.load(path) == dense()


def test_whatever_else_is_asked_for_is_another_engine(reads, trials_for_each_layer):
    asked = [
        {},
        {"shapes": {"n": 2}},
        {"profiles": [{"n": (1, 2, 4)}]},
        {"target": "llvm -threads=3"},
        {"algorithms": "direct"},
    ]
    for count, options in enumerate(asked, 1):
        assert_agrees(tuner.compile_model(dense(), **options), dense(), X)
        assert len(reads) == count
    trials_for_each_layer(2)
    tuner.compile_model(dense(), shapes={"n": 2}, seconds=60)
    assert tuner.compile_model(dense(), shapes={"n": 2}).layers[0].is_tuned


@pytest.mark.parametrize("is_external", [False, True])
def test_weights_that_change_under_the_same_date_are_seen(is_external, tmp_path, monkeypatch):
    monkeypatch.setattr("tuner.network.reuse._SETTLED_SECONDS", 0.02)
    path, weights = tmp_path / "model.onnx", tmp_path / "weights.bin"
    for scale in (1, 2):
        weights.unlink(missing_ok=True)
        external = {"location": weights.name, "size_threshold": 0}
        onnx.save(dense(scale), path, save_as_external_data=is_external, **external)
        os.utime(weights if is_external else path, (0, 0))
        time.sleep(0.05)
        for _ in range(2):
            assert_agrees(tuner.compile_model(path), dense(scale), X)


def test_a_damaged_engine_is_compiled_again(reads):
    tuner.compile_model(dense())
    engine = max((x for x in cache.files() if x.kind == "engines"), key=lambda x: x.bytes).path
    content = engine.read_bytes()
    for count, damaged in enumerate([content[:-9], content[:70] + b"\xff" * 8 + content[78:]], 2):
        engine.write_bytes(damaged)
        assert_agrees(tuner.compile_model(dense()), dense(), X)
        assert len(reads) == count


def test_a_large_engine_is_kept_while_the_caller_goes_on(reads, monkeypatch):
    monkeypatch.setattr(cache, "_BACKGROUND_BYTES", 0)
    write, returned = storage.write_in_place, threading.Event()
    monkeypatch.setattr(storage, "write_in_place", lambda *x: returned.wait(60) and write(*x))
    tuner.compile_model(dense())
    threading.Timer(0.1, returned.set).start()
    assert_agrees(tuner.compile_model(dense()), dense(), X)
    assert len(reads) == 1


def test_an_engine_outlives_its_entry():
    tuner.compile_model(dense())
    engine = tuner.compile_model(dense())
    for file in cache.files():
        file.path.unlink()
    assert_agrees(engine, dense(), X)


def test_numbers_without_a_seed_are_new_at_each_compile():
    model = model_of("(float[2, 8] x) => (float[2, 8] y) { r = RandomNormalLike(x) y = Add(x, r) }")
    [first], [second] = (tuner.compile_model(model).run(X) for _ in range(2))
    assert not np.array_equal(first, second)


def test_an_initializer_can_be_overridden_after_a_second_compile():
    model = model_of("(float[2] x, float[2] b) => (float[2] y) { y = Add(x, b) }", b=normal(2))
    tuner.compile_model(model)
    ones = np.ones(2, "float32")
    assert tuner.compile_model(model).run({"x": ones, "b": ones})[0].tolist() == [2, 2]


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr("targets.host.usable_cores", lambda: 2)
    monkeypatch.setattr("targets.host.has_busy_threads", lambda: False)
    monkeypatch.setenv("TUNE_CACHE", "off")


def workers_of(in_a_copy, folder):
    """The process whose result each of four jobs has. Ours waits until a copy has begun one."""
    own, begun = os.getpid(), folder / "begun"

    def work():
        if os.getpid() != own:
            begun.touch()
            in_a_copy()
        while not begun.exists():
            time.sleep(0.01)
        return os.getpid()

    jobs = [lambda n=n: cache.remembered("code", n, work) for n in range(4)]
    with cache.in_memory():
        ahead.work_ahead(jobs)
        return {job() for job in jobs}


def test_a_copy_of_the_process_sends_its_entries_and_is_gone(two_cores, tmp_path):
    [other] = workers_of(lambda: None, tmp_path) - {os.getpid()}
    with pytest.raises(ProcessLookupError):
        os.kill(other, 0)


@pytest.mark.parametrize(
    "fault",
    [lambda: 1 / 0, lambda: os.kill(os.getpid(), signal.SIGKILL), threading.Event().wait],
    ids=["raises", "dies", "hangs"],
)
def test_a_copy_that_fails_costs_only_time(fault, two_cores, tmp_path, monkeypatch):
    monkeypatch.setattr(ahead, "_PATIENCE_SECONDS", 0)
    assert workers_of(fault, tmp_path) == {os.getpid()}


def test_an_engine_is_the_same_on_any_number_of_cores(two_cores, monkeypatch):
    y = x = te.placeholder((1, 8, 9, 12), name="x")
    for filters in (4, 6, 8, 10):
        y = te.ops.conv(y, normal(filters, y.shape[1], 1, 1))
    together = tuner.compile_model([x, y], "llvm -threads=2")
    monkeypatch.setattr("targets.host.usable_cores", lambda: 1)
    assert tuner.compile_model([x, y], "llvm -threads=2").layers == together.layers
