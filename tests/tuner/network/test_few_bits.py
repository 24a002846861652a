"""Models whose weights have 16, 8, 4 or 2 bits are right, and keep their size."""

import ml_dtypes
import numpy as np
import onnx
import onnx.reference
import pytest

import tuner
from targets.llvm.executable import CpuExecutable
from tests.te.ops.common import assert_close
from tests.tuner.network import common
from tests.tuner.network.common import assert_agrees, normal
from tests.tuner.network.test_conformance import cases, verdict  # noqa: F401

RANDOM = np.random.default_rng(0)


def model_of(text, opset=21, **initializers):
    model = common.model_of(text, opset, **initializers)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def random_bytes(*shape):
    return RANDOM.integers(0, 256, shape, "uint8")


def numbers(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return RANDOM.integers(limits.min, limits.max + 1, shape).astype(dtype)


def scales(*shape, dtype="float32"):
    return (RANDOM.uniform(0.5, 1.5, shape) / 64).astype(dtype)


@pytest.fixture
def precomputed(monkeypatch):
    """The bytes that kernels have made from their constants."""
    sizes, precompute = [], CpuExecutable.precompute

    def counting(*arguments, **keywords):
        arrays = precompute(*arguments, **keywords)
        sizes.extend(x.nbytes for x in arrays)
        return arrays

    monkeypatch.setattr(CpuExecutable, "precompute", counting)
    return sizes


def n_bits(rows, k, n, *, bits=4, block=32, level=0, zeros=None, dtype="float", **more):
    blocks, floats = -(-k // block), dtype.replace("float", "float32").replace("3216", "16")
    weights = {
        "b": random_bytes(n, blocks, block * bits // 8),
        "s": scales(n, blocks, dtype=floats),
    }
    if zeros == "packed":
        weights["z"] = random_bytes(n, -(-blocks * bits // 8))
    elif zeros == "float":
        weights["z"] = RANDOM.uniform(0, 2**bits, (n, blocks)).astype(floats)
    weights |= more
    names = ", ".join(x if x in weights else '""' for x in ("b", "s", "z", "g", "bias"))
    sizes = f"K={k}, N={n}, bits={bits}, block_size={block}, accuracy_level={level}"
    return model_of(
        f"""({dtype}[{rows}, {k}] a) => ({dtype}[{rows}, {n}] y) {{
            y = com.microsoft.MatMulNBits<{sizes}>(a, {names}) }}""",
        **weights,
    )


@pytest.mark.parametrize(
    ("bits", "block", "zeros", "level"),
    [
        (4, 32, None, 0),
        (4, 16, "packed", 1),
        (4, 64, "float", 4),
        (2, 32, "packed", 0),
        (8, 32, None, 2),
        (8, 128, "packed", 0),
        (4, 32, None, 4),
        (4, 32, "packed", 4),
        (8, 64, "packed", 4),
    ],
)
def test_matmul_n_bits_agrees_with_onnx_runtime(bits, block, zeros, level):
    options = {"bits": bits, "block": block, "zeros": zeros, "level": level}
    model = n_bits("2, M", 200, 131, **options, bias=normal(131))
    engine = tuner.compile_model(model, profiles=[{"M": (1, 3, 9)}])
    assert len(engine.layers) == 1
    for rows in (1, 9):
        assert_agrees(engine, model, {"a": normal(2, rows, 200)})


def test_accuracy_level_4_rounds_each_block_by_its_own_scale():
    a = normal(3, 96) * np.repeat(np.float32([1e-20, 0, 1e20]), 32)
    model = n_bits(
        3,
        96,
        2,
        bits=8,
        level=4,
        b=np.full((2, 3, 32), 129, "uint8"),
        s=np.eye(2, 3, dtype="float32"),
    )
    first = a[:, :32]
    step = np.abs(first).max(axis=1, keepdims=True) / 127
    [y] = tuner.compile_model(model).run({"a": a})
    np.testing.assert_allclose(y[:, 0], (np.rint(first / step) * step).sum(axis=1), rtol=1e-5)
    assert not y[:, 1].any()


def test_matmul_n_bits_takes_float16_flat_tensors_groups_and_no_weights():
    model = n_bits(3, 128, 40, dtype="float16", zeros="packed", s=scales(160, dtype="float16"))
    assert_agrees(tuner.compile_model(model), model, {"a": normal(3, 128).astype("float16")}, 2e-3)
    groups = RANDOM.permutation(128).astype("int32") // 32
    for more in [{"g": groups}, {"g": np.sort(groups)}, {"b": random_bytes(0, 4, 16)}]:
        model = n_bits(3, 128, 40, bias=normal(40), **more)
        assert_agrees(tuner.compile_model(model), model, {"a": normal(3, 128)})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bits": 3}, tuner.UnsupportedError, "bits=3"),
        ({"block": 24}, tuner.ModelError, "block_size is 24"),
        ({"s": scales(8, 3)}, tuner.ModelError, "size of scales 's' is 24, expected 8 × 2"),
        ({"b": random_bytes(8, 2, 32)}, tuner.ModelError, "size of B 'b'"),
        ({"z": np.zeros((8, 2), "int32")}, tuner.ModelError, "dtype of zero_points"),
        ({"bias": normal(9)}, tuner.ModelError, "shape of bias"),
    ],
)
def test_a_matmul_n_bits_that_makes_no_sense_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        tuner.compile_model(n_bits(1, 64, 8, **options))


K, N = 256, 384


def dequantized(dtype, attributes, shape, has_zero, scale="float32", then="y = MatMul(a, d)"):
    zero = {"z": numbers(dtype, *shape)} if has_zero else {}
    text = f"d = DequantizeLinear<{attributes}>(w, s{', z' * has_zero}) {then}"
    return text, {"w": numbers(dtype, K, N), "s": scales(*shape, dtype=scale), **zero}


def through_a_cast(dtype):
    return "d = Cast<to=1>(w) y = MatMul(a, d)", {"w": normal(K, N).astype(dtype)}


WEIGHTS = {
    "int4 blocks": (4, dequantized("int4", "axis=0, block_size=32", (K // 32, N), False)),
    "uint4 blocks": (4, dequantized("uint4", "axis=0, block_size=48", (6, N), True)),
    "int4 channels": (4, dequantized("int4", "axis=1", (N,), True)),
    "uint2 blocks": (2, dequantized("uint2", "axis=0, block_size=64", (4, N), True)),
    "int8 channels": (8, dequantized("int8", "axis=1", (N,), False)),
    "uint8 tensor": (8, dequantized("uint8", "axis=1", (), True)),
    "transposed": (
        4,
        dequantized(
            *("int4", "axis=1, block_size=32", (K, N // 32), False),
            then="t = Transpose(d) y = Gemm<transB=1>(a, t)",
        ),
    ),
    "float16": (16, through_a_cast("float16")),
    "bfloat16": (16, through_a_cast("bfloat16")),
}


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize("rows", [1, 40])
def test_weights_keep_their_bits(name, rows, precomputed):
    bits, (nodes, weights) = WEIGHTS[name]
    text = f"(float[{rows}, {K}] a) => (float[{rows}, {N}] y) {{ {nodes} }}"
    model, inputs = model_of(text, 25, **weights), {"a": normal(rows, K)}
    [want] = onnx.reference.ReferenceEvaluator(model).run(None, inputs)
    assert_close(tuner.compile_model(model).run(inputs)[0], want, 1e-5)
    assert 0 < sum(precomputed) <= K * N * (bits + 1.5) / 8


def test_the_weights_of_a_float16_model_and_of_matmul_n_bits_do_too(precomputed):
    text = f"(float16[1, {K}] a) => (float16[1, {N}] y) {{ y = MatMul(a, w) }}"
    halves = model_of(text, w=normal(K, N).astype("float16"))
    for bits, model in [(16, halves), (4, n_bits(1, K, N, zeros="packed"))]:
        precomputed.clear()
        tuner.compile_model(model)
        assert 0 < sum(precomputed) <= K * N * (bits + 1.5) / 8


def test_an_embedding_is_dequantized_after_it_is_gathered(precomputed):
    nodes, weights = dequantized(
        "int4", "axis=1, block_size=32", (K, N // 32), True, then="y = Gather(d, i)"
    )
    model = model_of(f"(int64[5] i) => (float[5, {N}] y) {{ {nodes} }}", **weights)
    assert_agrees(tuner.compile_model(model), model, {"i": np.int64([0, -1, 7, 7, K - 1])})
    assert sum(precomputed) < K * N / 8


@pytest.mark.parametrize("has_zero", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits", "axes"),
    [("int4", 4, (0, 1)), ("uint4", 4, (1, 0)), *(("uint8", n, (0, 1)) for n in (2, 4, 8))],
)
def test_gather_block_quantized_agrees_with_onnx_runtime(dtype, bits, axes, has_zero, precomputed):
    shape, per_byte = np.array([400, 240]), 8 // bits if dtype == "uint8" else 1
    blocks = shape // np.where(np.array(axes[1]) == [0, 1], 16, 1)
    weights = {"w": numbers(dtype, shape[0], shape[1] // per_byte), "s": scales(*blocks)}
    if has_zero:
        weights["z"] = numbers(dtype, blocks[0], -(-blocks[1] // per_byte))
    settings = f"bits={bits}, block_size=16, gather_axis={axes[0]}, quantize_axis={axes[1]}"
    model = model_of(
        f"""(int64[2, 3] i) => (float[?, ?, ?] y) {{
            y = com.microsoft.GatherBlockQuantized<{settings}>(w, i, s{", z" * has_zero}) }}""",
        **weights,
    )
    indices = np.int64([[0, 239, -1], [-240, 1 << 40, -401]])
    assert_agrees(tuner.compile_model(model), model, {"i": indices})
    assert sum(precomputed) < shape.prod() / 2


def test_few_bits_come_from_an_external_file_and_survive_a_saved_engine(tmp_path):
    weights = {"w": numbers("int4", 101, 99), "s": scales(99)}
    text = "(float[2, 101] a) => (float[2, 99] y) { d = DequantizeLinear(w, s) y = MatMul(a, d) }"
    onnx.save(model_of(text, **weights), tmp_path / "m.onnx", save_as_external_data=True)
    tuner.compile_model(tmp_path / "m.onnx").save(tmp_path / "engine")
    [y] = tuner.load_engine(tmp_path / "engine").run({"a": (a := normal(2, 101))})
    assert_close(y, a @ (weights["w"].astype("float32") * weights["s"]), 1e-5)


def test_activations_saturate_at_four_bits_however_they_are_moved():
    model = model_of(
        """(float[4, 6] x) => (float[6, 4] y) {
            q = QuantizeLinear(x, s, z) t = Transpose(q) y = DequantizeLinear(t, s, z) }""",
        s=np.float32(0.1),
        z=np.array(-3, "int4"),
    )
    assert_agrees(tuner.compile_model(model), model, {"x": normal(4, 6)})


def test_arithmetic_on_few_bits_is_refused():
    model = model_of("(int4[3] x) => (int4[3] y) { y = Add(x, x) }")
    with pytest.raises(tuner.UnsupportedError, match="Add of int4"):
        tuner.compile_model(model)


def test_the_standards_cases_of_few_bits_pass(cases):  # noqa: F811
    chosen = [x for name, x in cases.items() if "int4" in name.lower() or "int2" in name.lower()]
    assert len(chosen) > 40 and set(map(verdict, chosen)) == {"passed"}
