"""Models as ONNX Runtime's quantizer writes them, and the operators that only it has."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import te
import tuner
from targets.target import parse_target
from tests.helpers import assert_same
from tests.tuner.network.common import model_of, normal
from tuner.network.model import read_model
from tuner.space import DerivedSpace
from tuner.workload import Workload

onnxruntime = pytest.importorskip("onnxruntime")
quantization = pytest.importorskip("onnxruntime.quantization")

CONVOLUTIONS = model_of(
    """(float[1, 6, 10, 9] x) => (float[?, ?] y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, w1, b1) b = Relu(a)
        c = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(b)
        d = Conv<group=16, pads=[1, 1, 1, 1]>(c, w2, b1) e = Clip(d, zero, six)
        f = Conv(e, w3) g = Add(f, c) h = Conv<group=2>(g, w4) i = Concat<axis=1>(g, h)
        j = GlobalAveragePool(i) k = Flatten(j) y = Gemm<transB=1>(k, w5, b5)
    }""",
    w1=normal(16, 6, 3, 3) / 5,
    b1=normal(16),
    w2=normal(16, 1, 3, 3) / 3,
    w3=normal(16, 16, 1, 1) / 4,
    w4=normal(4, 8, 1, 1) / 3,
    w5=normal(7, 20),
    b5=normal(7),
    zero=np.float32(0),
    six=np.float32(6),
)
DECODER = model_of(
    """(float[1, 8, 5, 6] x) => (float[?, ?, ?, ?] y) {
        a = ConvTranspose<strides=[2, 2]>(x, w1, b1) b = LeakyRelu<alpha=0.2>(a)
        c = Resize(x, , scales) d = Sigmoid(c) e = Mul(b, d)
        f = Pad(e, pads) g = Conv(f, w2) y = AveragePool<kernel_shape=[2, 3]>(g)
    }""",
    opset=18,
    w1=normal(8, 8, 2, 2) / 3,
    b1=normal(8),
    w2=normal(5, 8, 3, 3) / 8,
    scales=np.float32([1, 1, 2, 2]),
    pads=[0, 0, 1, 1, 0, 0, 1, 1],
)
ATTENTION = model_of(
    """(float[2, 7, 12] x) => (float[?, ?, ?] y) {
        a = MatMul(x, w1) b = Add(a, b1) q, k = Split<axis=2, num_outputs=2>(b)
        t = Transpose<perm=[0, 2, 1]>(k) s = MatMul(q, t) p = Softmax(s) c = MatMul(p, x)
        y = MatMul(c, w2)
    }""",
    w1=normal(12, 16) / 6,
    b1=normal(16) / 4,
    w2=normal(12, 5),
)
LSTM = model_of(
    """(float[7, 3, 6] x) => (float[?, ?, ?, ?] y) {
        y = LSTM<hidden_size=5, direction="bidirectional">(x, w, r, b)
    }""",
    w=normal(2, 20, 6) / 2,
    r=normal(2, 20, 5) / 2,
    b=normal(2, 40),
)
MODELS = {"convolutions": CONVOLUTIONS, "decoder": DECODER, "attention": ATTENTION, "lstm": LSTM}
FLOAT_PRODUCTS = {"conv", "conv_transpose", "matmul"}


def feed_of(model):
    [x] = model.graph.input
    return {"x": normal(*(n.dim_value for n in x.type.tensor_type.shape.dim))}


def quantized(model, path, form, activations="QUInt8", weights="QInt8", **options):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    del copy.opset_import[1:]
    options["weight_type"] = quantization.QuantType[weights]
    # Without VNNI, ONNX Runtime's products with int8 weights saturate in pairs.
    options["reduce_range"] = form != "QDQ" and weights == "QInt8"
    if form == "dynamic":
        quantization.quantize_dynamic(copy, path, **options)
    else:
        feeds = iter([feed_of(model)])
        reader = SimpleNamespace(get_next=lambda: next(feeds, None))
        options["activation_type"] = quantization.QuantType[activations]
        quantization.quantize_static(copy, path, reader, quantization.QuantFormat[form], **options)
    return onnx.load(path)


def runtime_results(model, feed):
    """Node by node, as written."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def operators_of(engine):
    return {name for layer in engine.layers for name in layer.operators}


@pytest.mark.parametrize(
    ("name", "form", "activations", "weights", "per_channel"),
    [
        ("convolutions", "QDQ", "QInt8", "QInt8", True),
        ("convolutions", "QOperator", "QUInt8", "QUInt8", False),
        ("decoder", "QDQ", "QUInt8", "QInt8", True),
        ("decoder", "QOperator", "QInt8", "QInt8", False),
        ("attention", "QDQ", "QUInt8", "QUInt8", False),
        ("attention", "QOperator", "QUInt8", "QInt8", True),
    ],
)
def test_a_static_model_multiplies_integers_and_keeps_bytes_between_layers(
    name, form, activations, weights, per_channel, tmp_path
):
    options = {"activations": activations, "weights": weights, "per_channel": per_channel}
    model = quantized(MODELS[name], tmp_path / "model.onnx", form, **options)
    engine, feed = tuner.compile_model(model), feed_of(model)
    [got], [want] = engine.run(feed), runtime_results(model, feed)
    [last] = (x for x in model.graph.node if x.output[0] == "y")
    [step] = (x for x in model.graph.initializer if x.name == last.input[1])
    steps = np.abs(got - want) / onnx.numpy_helper.to_array(step)
    assert steps.max() < 1.01 and (steps > 0.01).mean() < 0.2
    if (name, form) != ("decoder", "QOperator"):  # which has no quantized ConvTranspose
        assert not operators_of(engine) & FLOAT_PRODUCTS
        assert all("int8[" in layer.shape or layer.name in ("x", "y") for layer in engine.layers)


@pytest.mark.parametrize(
    ("name", "weights", "per_channel"),
    [("convolutions", "QUInt8", False), ("attention", "QInt8", True), ("lstm", "QInt8", True)],
)
def test_a_dynamic_model_matches_onnx_runtime(name, weights, per_channel, tmp_path):
    options = {"weights": weights, "per_channel": per_channel}
    model = quantized(MODELS[name], tmp_path / "model.onnx", "dynamic", **options)
    engine, feed = tuner.compile_model(model), feed_of(model)
    [got], [want] = engine.run(feed), runtime_results(model, feed)
    assert np.abs(got - want).max() < 1e-3 * np.abs(want).max()
    assert not any(layer.shape.startswith("int32") for layer in engine.layers)


def test_16_bit_activations_keep_their_bits_between_layers(tmp_path):
    options = {"activations": "QUInt16", "extra_options": {"UseQDQContribOps": True}}
    model = quantized(ATTENTION, tmp_path / "model.onnx", "QDQ", **options)
    assert "com.microsoft" in {node.domain for node in model.graph.node}
    engine, feed = tuner.compile_model(model), feed_of(model)
    [got], [want] = engine.run(feed), runtime_results(model, feed)
    assert np.abs(got - want).max() < 2e-4 * np.abs(want).max()
    assert all("int16[" in layer.shape for layer in engine.layers[:-1])


def one_node(op_type, inputs, **attributes):
    """A model whose first input is given at run time, and whose others are constants or absent."""
    names = ["" if x is None else f"in{n}" for n, x in enumerate(inputs)]
    node = onnx.helper.make_node(op_type, names, ["y"], domain="com.microsoft", **attributes)
    first, *others = (
        onnx.numpy_helper.from_array(np.asarray(x), name)
        for name, x in zip(names, inputs, strict=True)
        if name
    )
    given = onnx.helper.make_tensor_value_info("in0", first.data_type, first.dims)
    graph = onnx.helper.make_graph([node], "one", [given], [onnx.ValueInfoProto(name="y")], others)
    opsets = [onnx.helper.make_opsetid("", 19), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)


def evaluated(op_type, inputs, **attributes):
    """By the imported formulas, and by ONNX Runtime."""
    model, x = one_node(op_type, inputs, **attributes), np.asarray(inputs[0])
    read = read_model(model)
    return te.evaluate(read.outputs[0], {read.inputs[0]: x}), runtime_results(model, {"in0": x})[0]


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape, dtype)


def softmax(x, axes):
    return np.exp(x) / np.exp(x).sum(axes, keepdims=True)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_qlinear_operators_are_float_ones_between_conversions(dtype):
    x, other, chosen = integers(dtype, 2, 3, 4, 6), integers(dtype, 3, 1, 6), normal(4, 6) > 0
    middle = np.iinfo(dtype).min + 128
    first, second, last = (
        (np.float32(scale), np.dtype(dtype).type(middle + zero))
        for scale, zero in ((0.0213, -9), (0.0171, 30), (0.0307, 5))
    )
    fine = np.float32(1 / 256), np.dtype(dtype).type(middle - 128)
    a, b = ((v.astype(float) - z) * s for v, (s, z) in ((x, first), (other, second)))
    unary, binary = [x, *first], [x, *first, other, *second]
    pooled = (a[:, :, :-1] + a[:, :, 1:]) / 2
    cases = [
        ("QLinearAdd", [*binary, *last], {}, a + b),
        ("QLinearAdd", [*binary, last[0]], {}, a + b),
        ("QLinearMul", [*binary, *last], {}, a * b),
        ("QLinearSigmoid", [*unary, *fine], {}, 1 / (1 + np.exp(-a))),
        ("QLinearLeakyRelu", [*unary, *last], {"alpha": 0.3}, np.maximum(a, 0.3 * a)),
        ("QLinearSoftmax", [*unary, *fine], {"opset": 13, "axis": 1}, softmax(a, 1)),
        ("QLinearSoftmax", [*unary, *fine], {"opset": 12, "axis": 2}, softmax(a, (2, 3))),
        ("QLinearAveragePool", [*unary, *last], {"kernel_shape": [2, 1]}, pooled),
        (
            "QLinearAveragePool",
            [*unary, *last],
            {"kernel_shape": [1, 2], "channels_last": 1},
            pooled,
        ),
        ("QLinearGlobalAveragePool", [*unary, *last], {}, a.mean((2, 3), keepdims=True)),
        (
            "QLinearGlobalAveragePool",
            [*unary, *last],
            {"channels_last": 1},
            a.mean((1, 2), keepdims=True),
        ),
        ("QLinearWhere", [chosen, *binary, *last], {}, np.where(chosen, a, b)),
        (
            "QLinearConcat",
            [*last, *unary, x, *last],
            {"axis": -2},
            np.concatenate([a, (x.astype(float) - last[1]) * last[0]], 2),
        ),
    ]
    for op_type, inputs, attributes, real in cases:
        got, theirs = evaluated(op_type, inputs, **attributes)
        scale, zero = fine if inputs[-2] is fine[0] else last
        exact = real / scale + (zero if np.asarray(inputs[-1]).dtype == dtype else 0)
        exact = np.clip(exact, middle - 128, middle + 127)
        assert got.dtype == dtype and np.abs(got - exact).max() < 0.501, op_type
        assert np.abs(got - theirs.astype(int)).max() <= 1, op_type


@pytest.mark.parametrize("flip_a", [0, 1])
@pytest.mark.parametrize("flip_b", [0, 1])
def test_qgemm_gives_onnx_runtimes_very_values(flip_a, flip_b):
    a, b = integers("uint8", 5, 9), integers("uint8", 9, 4)
    operands = [a.T if flip_a else a, np.float32(0.02), np.uint8(7), b.T if flip_b else b]
    operands += [np.abs(normal(4)) / 50, integers("uint8", 4)]
    for rest in ([], [integers("int16", 4).astype("int32"), np.float32(0.3), np.uint8(100)]):
        assert_same(*evaluated("QGemm", operands + rest, transA=flip_a, transB=flip_b, alpha=0.5))


def test_products_to_float_match_onnx_runtime():
    b, scales, zeros = integers("uint8", 9, 4), np.abs(normal(4)), integers("uint8", 4)
    a = integers("uint8", 2, 5, 9)
    for op_type, inputs in [
        ("MatMulIntegerToFloat", [a, b, np.float32(0.5), scales, np.uint8(3), zeros, normal(4)]),
        ("MatMulIntegerToFloat", [a, b, np.float32(0.5), np.float32(0.1)]),
        ("DynamicQuantizeMatMul", [normal(2, 5, 9), b, scales, zeros, normal(4)]),
        ("DynamicQuantizeMatMul", [np.zeros((5, 9), "float32"), b, scales, None, normal(4)]),
    ]:
        got, want = evaluated(op_type, inputs)
        assert got.dtype == "float32" and np.allclose(got, want, rtol=1e-5)


def test_a_malformed_quantized_operator_is_refused_with_its_cause():
    x, scale, zero = integers("uint8", 2, 3), np.float32(1), np.uint8(0)
    for op_type, inputs, attributes, message in [
        ("QLinearSigmoid", [x, normal(3), zero, scale], {}, "expected one element"),
        ("QLinearSigmoid", [x, scale, np.int8(0), scale], {}, "is int8, expected the uint8"),
        ("QLinearSigmoid", [x, scale, zero, scale], {"alpha": 1.0}, "the attribute 'alpha'"),
        ("QLinearSoftmax", [x, scale, zero, scale, zero], {}, "lacks its attribute 'opset'"),
        ("QLinearConcat", [scale, zero, x, scale], {"axis": 0}, "a zero point for each part"),
        ("QGemm", [x, scale, zero, x.T, scale, zero, None, scale], {}, "both or neither"),
        ("QGemm", [x, scale, zero, x.T, scale, x[0]], {}, "one that broadcasts to"),
    ]:
        with pytest.raises(tuner.ModelError, match=message):
            read_model(one_node(op_type, inputs, **attributes))


def test_a_depthwise_window_of_channels_last_bytes_is_packed_into_words():
    X, one = te.placeholder((1, 14, 14, 384), "uint8"), te.ops.Quantization(1.0)
    scheme = {f"{role}_quantization": one for role in ("input", "weight", "output")}
    filters = integers("int8", 1, 3, 3, 384)
    Y = te.ops.depthwise_conv(X, filters, weight_format="1HWO", padding=1, layout="NHWC", **scheme)
    workload, device = Workload.of([X, Y]), parse_target("llvm -mcpu=znver4 -threads=1")
    space = DerivedSpace(workload.outputs, workload.boundary, device, workload.sizes)
    assert "pack_terms" in space.schedule(space.promising[0]).to_python()
