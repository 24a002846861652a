"""What an engine holds: its weights once, and a workspace for the sizes in use."""

import json

import pytest

import te
import tuner
from targets.cuda.emulation import EmulatedQueue
from te import ops
from tests.helpers import assert_same, whole_numbers
from tests.tuner.common import python

MIB = 1 << 20
PRELUDE = """
import json, numpy as np, psutil, te, tuner
from te import ops

def own():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared
"""


def measured(code, folder=None):
    pytest.importorskip("psutil")
    done = python(f"{PRELUDE}folder = {str(folder)!r}{code}")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_weights_are_held_once_after_compiling_and_mapped_after_loading(tmp_path):
    compiled, loaded = measured(
        """
from tests.tuner.network.common import model_of

def write(size):
    weights = np.random.default_rng(0).standard_normal((6, size, size), "float32")
    nodes = " ".join(f"x{n + 1} = MatMul(x{n}, w{n})" for n in range(6))
    text = f"(float[rows, {size}] x0) => (float[?, ?] x6) {{ {nodes} }}"
    model = model_of(text, **{f"w{n}": x for n, x in enumerate(weights)})
    open(f"{folder}/{size}.onnx", "wb").write(model.SerializeToString())

write(2048), write(256)
tuner.compile_model(f"{folder}/256.onnx")
before = own()
engine = tuner.compile_model(f"{folder}/2048.onnx")
engine.run([np.ones((1, 2048), "float32")])
compiled = own()
engine.save(f"{folder}/engine")
tuner.load_engine(f"{folder}/engine").run([np.ones((1, 2048), "float32")])
print(json.dumps([compiled - before, own() - compiled]))
""",
        tmp_path,
    )
    assert compiled < 1.4 * 96 * MIB and loaded < 16 * MIB
    assert (tmp_path / "engine").stat().st_size < 97 * MIB


def test_a_large_workspace_goes_once_the_runs_are_small():
    large, small = measured("""
x = te.placeholder((te.var("rows"), 1), name="x")
y = ops.matmul(x, np.ones((1, 1024), "float32"))
engine = tuner.compile_model([x, ops.reduce_sum(y, 1), ops.reduce_max(y, 1)])
before = own()
engine.run([np.ones((1 << 15, 1), "float32")])
large = own()
for _ in range(101):
    engine.run([np.ones((2, 1), "float32")])
print(json.dumps([large - before, own() - before]))
""")
    assert 128 * MIB <= large < 140 * MIB and small < 8 * MIB


def test_a_loaded_engine_outlives_the_replacement_of_its_file(tmp_path):
    x, value = te.placeholder((2, 64), name="x"), whole_numbers(2, 64)
    weights = whole_numbers(64, 64)
    tuner.compile_model([x, ops.matmul(x, weights)]).save(tmp_path / "engine")
    loaded = tuner.load_engine(tmp_path / "engine")
    tuner.compile_model([x, ops.relu(x)]).save(tmp_path / "engine")
    assert_same(loaded.run([value])[0], value @ weights)
    loaded.save(tmp_path / "engine")
    assert_same(tuner.load_engine(tmp_path / "engine").run([value])[0], value @ weights)


def test_a_gpu_uploads_the_weights_of_a_layers_kernels_once(monkeypatch):
    sizes, allocate = [], EmulatedQueue.allocate
    monkeypatch.setattr(EmulatedQueue, "allocate", lambda *x: sizes.append(x[1]) or allocate(*x))
    x, weights = te.placeholder((te.var("rows"), 128), name="x"), whole_numbers(128, 256)
    engine = tuner.compile_model([x, ops.matmul(x, weights)], "cuda -emulate")
    for rows in (1, 9):
        value = whole_numbers(rows, 128)
        assert_same(engine.run([value])[0], value @ weights)
    assert len(engine._contents.programs[0].kernels) > 1
    assert sum(size >= weights.nbytes for size in sizes) == 2  # as given, and packed
