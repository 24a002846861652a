"""Engines: their plans, their runs and their files."""

import copy
import json
import pickle
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import te
import tuner
from benchmarks import models
from targets.llvm.cpu import Cpu
from te import ops
from tests.helpers import assert_same, whole_numbers
from tests.tuner.common import python
from tests.tuner.network.common import assert_agrees, model_of, normal, small_network
from tests.user_operators import Blur, NumpyBlur, blurred
from tuner.network import storage
from tuner.records.database import Database

X = {"x": normal(2, 8, 9, 12)}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return tuner.compile_model(small_network(2), db=tmp_path_factory.mktemp("none") / "db")


@pytest.mark.parametrize("name", ["squeezenet", "shufflenet"])
def test_real_networks_agree_with_onnx_runtime(name):
    model, inputs = models.network(name)
    assert_agrees(tuner.compile_model(model), model, inputs, tolerance=1e-4)


@pytest.mark.parametrize("depth", [1, 3])
def test_each_layer_of_a_tensorflow_model_is_one_kernel_with_no_reformat(depth):
    layer = """t{0} = Transpose<perm=[0, 3, 1, 2]>(x{0}) c{0} = Conv<pads=[1, 1, 1, 1]>(t{0}, w)
        r{0} = Relu(c{0}) x{1} = Transpose<perm=[0, 2, 3, 1]>(r{0})"""
    nodes = " ".join(layer.format(n, n + 1) for n in range(depth))
    text = f"(float[1, 30, 44, 32] x0) => (float[1, 30, 44, 32] x{depth}) {{ {nodes} }}"
    engine = tuner.compile_model(model := model_of(text, w=normal(32, 32, 3, 3) / 12))
    assert [x.operators.count("conv") for x in engine.layers] == [1] * depth
    assert not engine.reformats
    assert [x.output_formats for x in engine.layers[:-1]] == [("HWC",)] * (depth - 1)
    assert_agrees(engine, model, {"x0": normal(1, 30, 44, 32)}, tolerance=1e-4)


def test_a_chain_of_data_movement_is_one_copy():
    A = te.placeholder((4, 6, 8, 2), name="A")
    y = ops.pad(ops.slice(ops.depth_to_space(ops.transpose(A, (1, 0, 3, 2)), 2), 1, None, 3, 2), 1)
    y = ops.reshape(ops.transpose(ops.concat([y, y], 1)), (-1, 12))
    engine, a = tuner.compile_model([y]), whole_numbers(*A.shape)
    assert (len(engine.layers), engine.workspace_bytes) == (1, 0)
    assert_same(engine.run({"A": a})[0], te.evaluate(y, {A: a}))


def test_buffers_are_reused_and_identical_layers_compiled_once(monkeypatch):
    compiled, compile_code = [], Cpu.compile
    monkeypatch.setattr(Cpu, "compile", lambda *x: compiled.append(x) or compile_code(*x))
    A = y = te.placeholder((64, 64), name="A")
    for n in range(12):
        y = ops.tanh(ops.matmul(y, normal(13, 64, 64)[n] / 8))
    engine, a = tuner.compile_model([A, y]), normal(64, 64)
    assert (len(engine.layers), len(compiled)) == (12, 1)
    assert engine.workspace_bytes <= 4 * a.nbytes
    np.testing.assert_allclose(engine.run([a])[0], te.evaluate(y, {A: a}), atol=1e-5)


def test_a_run_makes_as_many_python_calls_however_many_layers_there_are(engine):
    def calls(engine, inputs):
        engine.run(inputs)
        events = []
        sys.setprofile(lambda _, event, __: events.append(event))
        engine.run(inputs)
        sys.setprofile(None)
        return len(events)

    A = te.placeholder(X["x"].shape, name="x")
    two = tuner.compile_model([ops.reduce_sum(A), ops.reduce_max(A)])
    assert len(engine.layers) > len(two.layers) and calls(engine, X) == calls(two, X)


def test_several_threads_run_one_engine(engine):
    inputs = [{"x": X["x"] * n} for n in range(8)]
    expected = [engine.run(x)[0] for x in inputs]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda x: engine.run(x)[0], inputs * 40))
    assert_same(np.stack(results), np.stack(expected * 40))


def test_the_callers_formats_hold_at_the_boundary():
    formats = {"x": "CHW4", "pooled": ["HWC8", "HWC"]}
    engine = tuner.compile_model(small_network(2), formats=formats)
    plain = tuner.compile_model(small_network(2)).run(X)
    assert (
        engine.inputs[0].shape == (2, 2, 9, 12, 4) and engine.outputs[1].format in formats["pooled"]
    )
    results = engine.run([engine.inputs[0].pack(X["x"])])
    for parameter, got, want in zip(engine.outputs, results, plain, strict=True):
        np.testing.assert_allclose(parameter.unpack(got), want, atol=1e-3)


def test_profiles_serve_their_ranges_and_refuse_the_rest(tmp_path):
    profiles = [{"N": (1, 2, 3)}, {"x": [(n, 8, 9, 12) for n in (6, 8, 9)]}]
    tuner.compile_model(model := small_network(), profiles=profiles).save(tmp_path / "engine")
    engine = tuner.load_engine(tmp_path / "engine")
    for batch in (1, 3, 9, 6):
        assert_agrees(engine, model, {"x": normal(batch, 8, 9, 12)}, tolerance=1e-4)
    with pytest.raises(te.ArgumentError, match="N=4, but the kernel was built for 1 ≤ N ≤ 3; or 6"):
        engine.run({"x": normal(4, 8, 9, 12)})


def test_a_size_too_small_for_a_layer_is_refused():
    A = te.placeholder((1, 1, n := te.var("n")), name="A")
    y = ops.reduce_sum(ops.max_pool(A, 5))
    with pytest.raises(te.ArgumentError, match="n=2"):
        tuner.compile_model([y], profiles=[{n: (1, 8, 9)}]).run([np.ones((1, 1, 2), "float32")])


def test_outputs_may_be_inputs_constants_or_the_same_and_an_input_may_be_unused():
    text = """(float[3] x, float[2] unused) => (float[3] a, float[3] b, float[3] x, float[3] c) {
        a = Relu(x) b = Relu(x) c = Neg(w) }"""
    engine = tuner.compile_model(model := model_of(text, w=normal(3)))
    assert [x.name for x in engine.outputs] == ["a", "b", "x", "c"]
    assert_agrees(engine, model, {"x": normal(3), "unused": normal(2)})


def test_scans_externs_and_users_operators_are_layers_too(tmp_path):
    A = te.placeholder((2, 5, 9, 12), name="A")
    y = ops.relu(NumpyBlur(offered=(2,))(Blur()(ops.negative(A))))
    state = te.placeholder(y.shape)
    update = ops.abs(te.compute(y.shape, lambda t, *i: state(t - 1, *i) + y(t, *i)))
    total = te.scan(te.compute((1, *y.shape[1:]), lambda *i: y[i]), update, state)
    z = te.extern(y.shape, [total], lambda inputs, _: inputs[0] + 1, name="z")
    tuner.compile_model([A, z]).save(tmp_path / "engine")
    a = whole_numbers(*A.shape)
    want = np.maximum(blurred(blurred(-a)), 0).cumsum(axis=0) + 1
    assert_same(tuner.load_engine(tmp_path / "engine").run([a])[0], want)


@pytest.mark.parametrize("formats", [{}, {"A": "HWC"}])
def test_an_operator_that_is_only_a_formula_gets_formats_that_it_accepts(formats):
    class Twice(te.Operator):
        def formula(self, x):
            return te.compute(x.shape, lambda *i: 2 * x[i])

    A, a = te.placeholder((1, 4, 5, 6), name="A"), whole_numbers(1, 4, 5, 6)
    engine = tuner.compile_model([Twice()(A)], formats=formats)
    assert_same(engine.run([engine.inputs[0].pack(a)])[0], 2 * a)
    assert len(engine.reformats) == len(formats)


def test_a_failure_names_its_own_layer_and_leaves_the_engine_usable():
    A, I = te.placeholder((4, 3), name="A"), te.placeholder((2,), "int64", name="I")
    (product := ops.matmul(A, normal(3, 3))).name = "product"
    engine = tuner.compile_model([A, I, ops.gather(product, I)])
    with pytest.raises(te.OutOfBoundsError, match="'product'"):
        engine.run({"A": normal(4, 3), "I": [0, 4]})
    assert engine.run({"A": normal(4, 3), "I": [0, 3]})[0].shape == (2, 3)


def test_an_engine_runs_on_a_gpu(gpu, tmp_path):
    model = small_network()
    tuner.compile_model(model, gpu, profiles=[{"N": (1, 2, 3)}], algorithms="direct").save(
        tmp_path / "e"
    )
    engine = tuner.load_engine(tmp_path / "e")
    for batch in (3, 1):
        assert_agrees(engine, model, {"x": normal(batch, 8, 9, 12)})
    assert len(engine.layer_seconds()) == len(engine.layers)


def test_tuning_records_each_distinct_layer_once_and_a_later_compile_uses_it(
    db, trials_for_each_layer
):
    trials_for_each_layer(4)
    A = y = te.placeholder((96, 96), name="A")
    for n in range(4):
        y = ops.tanh(ops.matmul(y, normal(4, 96, 96)[n] / 10))
    y, a = ops.reduce_sum(y, 0), normal(96, 96)
    tuned = tuner.compile_model([A, y], seconds=600)
    with Database(db) as database:
        assert [x.name.split()[0] for x in database.records()][:1] == ["matmul+tanh"]
        assert len(database.records()) == 2
    again = tuner.compile_model([A, y])
    assert again.layers == tuned.layers and all(x.is_tuned for x in again.layers[:4])
    np.testing.assert_allclose(again.run([a])[0], te.evaluate(y, {A: a}), atol=1e-4)


def test_explain_lists_every_layer_rewrite_and_reformat():
    text = """(float[1, 5, 9, 12] x) => (float[?, ?, ?, ?] y) {
        p = Pad(x, pads) c = Conv(p, w) y = my.Blur<size=3>(c) }"""
    model = model_of(text, pads=[0, 0, 1, 1] * 2, w=normal(5, 5, 1, 1))
    engine = tuner.compile_model(model, formats={"y": "CHW8"}, operators={"my.Blur": Blur})
    table, rewrites, reformats = engine.explain().split("\n\n")
    assert table.split()[:8] == [
        "LAYER",
        "OPERATORS",
        "RESULT",
        "FORMATS",
        "TACTIC",
        "SCHEDULE",
        "TIME",
        "SHARE",
    ]
    assert [row.split()[1] for row in table.splitlines()[1:3]] == ["conv", "Blur"]
    assert "default" in table and ("separable" in table or "square" in table)
    assert rewrites == "Rewrites:\n  pad into convolution at 'c'" and "to CHW8" in reformats


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"image": X["x"]}, r"no input 'image'; its inputs are \['x'\]"),
        ({}, "input 'x' is missing"),
        (X["x"], r"expected a dict or a list of the inputs \['x'\]"),
        ({"x": X["x"][:1]}, r"'x' has shape \(1, 8, 9, 12\), expected \(2, 8, 9, 12\)"),
        ({"x": X["x"].astype(float)}, "'x' is float64, expected float32"),
    ],
)
def test_wrong_inputs_are_named(inputs, message, engine):
    with pytest.raises(te.ArgumentError, match=message):
        engine.run(inputs)


def test_a_saved_engine_loads_in_a_new_process_without_compiling_or_onnx(engine, tmp_path):
    engine.save(path := tmp_path / "mödel 1.engine")
    np.savez(tmp_path / "io", x=X["x"], y=engine.run(X)[0])
    result = python(f"""
import sys, numpy as np, targets.llvm.cpu, tuner
targets.llvm.cpu.Cpu.compile = None
arrays, engine = np.load({str(tmp_path / "io.npz")!r}), tuner.load_engine({str(path)!r})
assert np.array_equal(engine.run([arrays["x"]])[0], arrays["y"]) and "onnx" not in sys.modules
print(engine.layers, engine.rewrites)
""")
    assert (result.stderr, result.stdout) == ("", f"{engine.layers} {engine.rewrites}\n")
    assert [x.name for x in tmp_path.iterdir() if "engine" in x.name] == [path.name]


@pytest.mark.parametrize("other", ["release", "target"])
def test_another_release_or_cpu_compiles_the_saved_schedules(other, engine, tmp_path, monkeypatch):
    engine.save(tmp_path / "engine")
    compiled, compile_code = [], Cpu.compile
    monkeypatch.setattr(Cpu, "compile", lambda *x: compiled.append(x) or compile_code(*x))
    if other == "release":
        monkeypatch.setattr(storage, "__version__", "99")
    loaded = tuner.load_engine(
        tmp_path / "engine", "llvm -threads=7" if other == "target" else None
    )
    assert compiled
    assert_agrees(loaded, small_network(2), X, tolerance=1e-4)


def test_the_first_format_still_opens():
    engine = tuner.load_engine(Path(__file__).parents[1] / "stored/engine-1")
    assert_agrees(engine, small_network(), X, tolerance=1e-4)


def test_a_damaged_file_says_so(engine, tmp_path):
    engine.save(path := tmp_path / "engine")
    whole = path.read_bytes()
    flipped = [whole[:n] + bytes([whole[n] ^ 4]) + whole[n + 1 :] for n in (200, len(whole) // 2)]
    for content in (b"", whole[:-40], *flipped, small_network().SerializeToString()):
        path.write_bytes(content)
        with pytest.raises(
            tuner.ModelError, match="engine is not an engine, or is truncated or dam"
        ):
            tuner.load_engine(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("engine.json", json.dumps({"format": 3}))
    with pytest.raises(tuner.ModelError, match="has format 3; this release reads up to 2"):
        tuner.load_engine(path)
    with pytest.raises(tuner.ModelError, match=r"cannot read .*absent: No such file"):
        tuner.load_engine(tmp_path / "absent")
    with pytest.raises(tuner.ModelError, match=r"cannot write .*No such file"):
        engine.save(tmp_path / "absent" / "engine")


def test_pickling_an_engine_points_to_save_and_a_copy_is_the_engine():
    engine = tuner.compile_model([X := te.placeholder((4,)), te.ops.relu(X)])
    with pytest.raises(TypeError, match=r"engine\.save\(path\)"):
        pickle.dumps(engine)
    assert copy.copy(engine) is copy.deepcopy(engine) is engine
