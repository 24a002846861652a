"""Reading a model's file, its tensors and the standard's schemas, against the onnx package."""

import gc
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tuner
from tests.helpers import assert_same
from tests.tuner.network.common import assert_agrees, model_of, normal
from tuner.network.onnx import operators, protos, schemas, tensors, wire  # noqa: F401

X = {"x": normal(2, 64), "rows": np.array([3, 0])}


def with_large_weights(name="w"):
    """One is packed, and the other is kept as it is. Longer names shift them in the file."""
    text = f"""(float[2, 64] x, int64[2] rows) => (float[2, 48] y) {{
        t = MatMul(x, {name})  u = Gather(table, rows)  y = Add(t, u) }}"""
    return model_of(text, **{name: normal(64, 48), "table": normal(40, 48)})


def test_the_table_of_schemas_is_the_standards():
    """`python scripts/tabulate_schemas.py` writes it."""
    stored = json.loads(Path(schemas.__file__).with_suffix(".json").read_text())
    assert stored == json.loads(json.dumps(schemas.tabulated()))


def test_a_plain_model_needs_no_slow_import_and_leaves_onnx_usable(tmp_path):
    onnx.save(with_large_weights(), path := tmp_path / "model.onnx")
    script = """if True:
        import sys, tuner
        tuner.compile_model(sys.argv[1])
        assert not {"onnx", "ml_dtypes"} & sys.modules.keys()
        import onnx
        onnx.checker.check_model(model := onnx.load(sys.argv[1]))
        assert tuner.onnx_backend.is_compatible(model)
    """
    subprocess.run([sys.executable, "-c", script, path], check=True)


@pytest.mark.parametrize("is_raw", [True, False])
def test_each_dtype_is_decoded_as_onnx_does(is_raw):
    for number, dtype in tensors._DTYPES.items():
        values = np.arange(15).reshape(3, 5) - (0 if dtype.startswith("u") else 7)
        array = values.astype(onnx.helper.tensor_dtype_to_np_dtype(number))
        tensor = onnx.numpy_helper.from_array(array, "w")
        if not is_raw:
            tensor = onnx.helper.make_tensor("w", number, array.shape, array.reshape(-1))
        assert tensor.HasField("raw_data") == is_raw
        got = tensors.Data(None).array(tensor)
        assert got.dtype == array.dtype and got.tolist() == array.tolist(), dtype
        tensor.dims[0] += 1
        with pytest.raises(tuner.ModelError, match=r"data of 'w': its shape takes \d+ bytes"):
            tensors.Data(None).array(tensor)


def test_the_weights_and_the_rest_are_the_whole_model():
    model = with_large_weights()
    model.graph.initializer.insert(0, onnx.numpy_helper.from_array(normal(2), "small"))
    loaded = protos.load(model.SerializeToString())
    assert list(loaded.weights) == [1, 2] and loaded.model.ByteSize() < 500
    for n, data in loaded.weights.items():
        loaded.model.graph.initializer[n].raw_data = bytes(data)
    assert loaded.model == model


def test_a_damaged_model_is_read_as_protobuf_reads_it():
    def parsed(data, weights):
        try:
            model = onnx.ModelProto.FromString(bytes(data))
        except protos.DecodeError:
            return None
        for n, raw_data in weights.items():
            model.graph.initializer[n].raw_data = bytes(raw_data)
        return model.SerializeToString()

    whole, random = with_large_weights().SerializeToString(), np.random.default_rng(0)
    for _ in range(2000):
        damaged = bytearray(whole)
        damaged[random.integers(200)] = random.integers(256)
        assert parsed(*wire.without_weights(memoryview(damaged))) == parsed(damaged, {})


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("name", ["w", "w_"])
def test_an_engine_lets_go_of_the_models_files(name, is_external, tmp_path):
    external = {"save_as_external_data": is_external, "location": "weights.bin"}
    onnx.save(with_large_weights(name), path := tmp_path / "model.onnx", **external)
    engine, prepared = tuner.compile_model(path), tuner.onnx_backend.prepare(path)
    prepared.run(X)
    for file in (path, *tmp_path.glob("*.bin")):
        file.write_bytes(b"\xff" * file.stat().st_size)
    assert_agrees(engine, with_large_weights(), X)
    assert_same(prepared.run(X)[0], engine.run(X)[0])


def test_nor_does_an_engine_with_a_loop_or_a_default_need_the_file(tmp_path):
    text = """(float[32, 64] x, int64 n, float[64] b) => (float[32, 64] y, float[32, 64] z) {
        y = Loop(n, , start) <body = body (int64 i, bool on, float[32, 64] a) => (bool o, c) {
            o = Identity(on)  t = MatMul(a, w)  u = Add(t, x)  c = Add(u, b) }>
        z = Identity(start) }"""
    model = model_of(text, w=normal(64, 64) / 8, start=normal(32, 64), b=normal(64))
    onnx.save(model, path := tmp_path / "model.onnx")
    engine = tuner.compile_model(path)
    path.write_bytes(b"")
    given = {"x": -normal(32, 64), "n": np.array(2)}
    for inputs in (given, given | {"b": -normal(64)}):
        assert_agrees(engine, model, inputs, 1e-4)
    gc.collect()
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_a_file_for_each_tensor_takes_few_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_MOST_MAPS", 3)
    weights = {f"w{n}": normal(2) + n for n in range(20)}
    model = model_of(f"() => (float[2] y) {{ y = Sum({', '.join(weights)}) }}", **weights)
    external = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=True, **external)
    data, before = tensors.Data(path), len(list(Path("/proc/self/fd").iterdir()))
    arrays = [data.array(x, borrows=True) for x in model.graph.initializer]
    assert len(list(Path("/proc/self/fd").iterdir())) <= before + 3
    assert_same(np.array(arrays), np.array(list(weights.values())))
