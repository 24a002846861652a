"""The operators that ONNX Runtime's optimizers write, against it and their definitions."""

import numpy as np
import onnx
import pytest

import te
import tuner
from tests.te.ops.common import assert_close
from tests.tuner.network.common import assert_agrees, model_of, normal, session_of
from tuner.network.model import read_model

pytest.importorskip("onnxruntime")


class Fixed:
    """An operand that is an initializer."""

    def __init__(self, value):
        self.value = np.asarray(value)


def one_node(op_type, inputs, outputs="y", **attributes):
    """The model and its feed. In `outputs`, `_` is one that is left out."""
    names = ["" if x is None else f"in{n}" for n, x in enumerate(inputs)]
    results = [name.strip("_") for name in outputs.split()]
    domain = "" if op_type.startswith(("Simplified", "Layer")) else "com.microsoft"
    node = onnx.helper.make_node(op_type, names, results, domain=domain, **attributes)
    given = {name: x for name, x in zip(names, inputs, strict=True) if name}
    feed = {name: np.asarray(x) for name, x in given.items() if not isinstance(x, Fixed)}
    declared = [
        onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
        )
        for name, x in feed.items()
    ]
    fixed = [onnx.numpy_helper.from_array(x.value, k) for k, x in given.items() if k not in feed]
    wanted = [onnx.ValueInfoProto(name=name) for name in results if name]
    graph = onnx.helper.make_graph([node], "one", declared, wanted, fixed)
    opsets = [onnx.helper.make_opsetid("", 14), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def evaluated(model, feed):
    read = read_model(model)
    return te.evaluate(list(read.outputs), {x: feed[x.name] for x in read.inputs})


def check(op_type, inputs, outputs="y", expected=None, **attributes):
    """`expected` is for what ONNX Runtime has no CPU kernel for."""
    model, feed = one_node(op_type, inputs, outputs, **attributes)
    if expected is None:
        expected = session_of(model).run(None, feed)
    for got, want in zip(evaluated(model, feed), expected, strict=True):
        assert_close(got, want.astype(got.dtype), 1e-5 if want.dtype.kind == "f" else 0)


def ints(*values):
    return np.array(values, "int32")


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def integers(dtype, *shape):
    return np.random.default_rng(shape).integers(0, 120, shape).astype(dtype)


X, SKIP = normal(2, 2, 5, 16)
GAMMA, BETA, BIAS = normal(3, 16)
COS, SIN = np.cos(normal(20, 8)), np.sin(normal(20, 8))


def test_activations_and_products():
    check("Gelu", [X])
    check("BiasGelu", [X, BIAS])
    check("FastGelu", [X])
    check("FastGelu", [X, BIAS])
    check("QuickGelu", [X])
    check("QuickGelu", [X], alpha=1.0)
    check("FusedMatMul", [X, SKIP], alpha=0.3, transB=1)
    check("TransposeMatMul", [X, SKIP], transA=1)
    check("FusedMatMul", [X[0], GAMMA], transB=1)
    check("FusedMatMul", [normal(4, 2, 3, 5), normal(2, 3, 4, 6)], transA=1, transBatchA=1)
    check("FusedMatMul", [normal(2, 4, 5), normal(6, 2, 5)], transB=1, transBatchB=1)
    for name, parameters in [
        *((name, {}) for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")),
        *((name, {"alpha": 0.3}) for name in ("LeakyRelu", "Elu", "ThresholdedRelu")),
        *((name, {"alpha": 0.3, "beta": 0.4}) for name in ("HardSigmoid", "ScaledTanh")),
        ("ParametricSoftplus", {"alpha": 0.3, "beta": 0.4}),
        ("Selu", {"alpha": 0.3, "gamma": 2.0}),
    ]:
        settings = {f"activation_{key}": value for key, value in parameters.items()}
        inputs = [X[0], SKIP[0], normal(5)]
        check("FusedGemm", inputs, transB=1, alpha=0.2, beta=2.0, activation=name, **settings)
    inputs = [normal(1, 4, 5, 6), normal(6, 2, 3, 3), normal(6), normal(1, 6, 3, 3)]
    geometry = {"group": 2, "pads": [1] * 4, "strides": [2, 2]}
    check("FusedConv", inputs[:2], activation="Relu", **geometry)
    for name, parameters in [
        ("Clip", [0.0, 2.0]),
        ("LeakyRelu", [0.2]),
        ("HardSigmoid", [0.1, 0.4]),
    ]:
        check("FusedConv", inputs, activation=name, activation_params=parameters, **geometry)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_a_product_with_the_codes_of_bitsandbytes(quant_type):
    codes = np.random.default_rng(0).integers(0, 256, 56).astype("uint8")
    inputs = [X, Fixed(codes), Fixed(normal(4))]
    check("MatMulBnb4", inputs, K=16, N=7, block_size=32, quant_type=quant_type)


def test_normalizations():
    check("LayerNormalization", [X, GAMMA, BETA], epsilon=0.1)  # in an opset that lacks it
    check("SimplifiedLayerNormalization", [X, GAMMA], "y inverse", epsilon=0.1)
    check("SimplifiedLayerNormalization", [X, SKIP[0]], axis=1)
    check("SkipLayerNormalization", [X, SKIP, GAMMA, BETA, BIAS], "y _ _ sum", epsilon=0.1)
    check("SkipLayerNormalization", [X * 1e-4, SKIP[0] * 1e-4, GAMMA])
    check("SkipSimplifiedLayerNormalization", [X, SKIP, GAMMA], "y _ _ sum", epsilon=0.1)
    check("SkipSimplifiedLayerNormalization", [X[0], SKIP[0], GAMMA, BIAS])


def test_operators_that_onnx_runtime_runs_only_on_a_gpu():
    def gelu(x):
        return te.evaluate(te.ops.gelu(x))

    check("BiasAdd", [X, BIAS, SKIP], expected=[X + BIAS + SKIP])
    y = X + BIAS
    check("BiasSplitGelu", [X, BIAS], expected=[y[..., :8] * gelu(y[..., 8:])])
    y = te.evaluate(te.ops.gelu(X @ normal(16, 16) + BIAS, "tanh"))
    check("GemmFastGelu", [X, normal(16, 16), BIAS], expected=[y])
    for is_inner, bias in ((1, SKIP[:, :1]), (0, SKIP[:1])):
        expected = [softmax(X + bias)]
        check("BiasSoftmax", [X, bias], expected=expected, axis=2, is_inner_broadcast=is_inner)
    image, skip, weights = normal(2, 3, 5, 16), normal(2, 16), normal(4, 1, 1, 16)
    check("NhwcConv", [image, weights], expected=[image @ weights[:, 0, 0].T])
    total = image + skip[:, None, None] + BIAS
    groups = total.reshape(2, 15, 4, 4)
    centred = groups - groups.mean((1, 3), keepdims=True)
    y = (centred / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)).reshape(image.shape)
    y = y * GAMMA + BETA
    inputs, expected = [image, GAMMA, BETA, skip, BIAS], [y / (1 + np.exp(-y)), total]
    check("SkipGroupNorm", inputs, "y sum", expected, groups=4, activation=1)
    inputs, expected = [total.transpose(0, 3, 1, 2), GAMMA, BETA], [y.transpose(0, 3, 1, 2)]
    check("GroupNorm", inputs, "y", expected, groups=4, activation=0, channels_last=0)


def test_embeddings():
    ids, segments, positions = integers("int32", 3, 2, 5) % ints(11, 2, 7)[:, None, None]
    mask = ints([1, 1, 1, 0, 0], [1] * 5)
    words, places, kinds = normal(11, 16), normal(7, 16), normal(2, 16)
    inputs = [ids, segments, words, places, kinds, GAMMA, BETA, mask]
    check("EmbedLayerNormalization", inputs, "y lengths", epsilon=0.1)
    inputs = [ids, None, words, places, None, GAMMA, BETA, None, positions[:1]]
    check("EmbedLayerNormalization", inputs, "y lengths sum")
    for dtype in ("uint8", "int8"):
        shapes = [(11, 16), (7, 16), (2, 16), (16,), (16,)]
        tables = [Fixed(integers(dtype, *shape)) for shape in shapes]
        scales = [Fixed(np.float32(n / 100)) for n in range(1, 6)]
        zeros = [Fixed(np.array(n * 10, dtype)) for n in range(5)]
        check("QEmbedLayerNormalization", [ids, segments, *tables, mask, *scales, *zeros], "y n")


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    x, positions = normal(2, 5, 32), integers("int64", 2, 5) % 20
    check("RotaryEmbedding", [x, positions, COS, SIN], interleaved=interleaved)
    check("RotaryEmbedding", [normal(2, 3, 5, 16), [4], COS, SIN], interleaved=interleaved)
    part = {"num_heads": 2, "rotary_embedding_dim": 6, "interleaved": interleaved}
    check("RotaryEmbedding", [x, positions, COS[:, :3], SIN[:, :3]], **part)


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_attention_with_each_form_of_mask(unidirectional):
    projection, past = [X, normal(16, 24) / 4, normal(24)], normal(2, 2, 2, 3, 4)
    options = {"num_heads": 2, "unidirectional": unidirectional}
    raw = (normal(2, 5, 8) > -0.5).astype("int32") | ints(1, *[0] * 7)
    for mask in (None, ints(6, 8), ints(6, 8, 0, 2), raw[:, 0], raw, ints([1], [1])):
        check("Attention", [*projection, mask, past], "y present", **options)
    options |= {"scale": 0.3, "mask_filter_value": -2.0}
    check("Attention", [*projection, ints(3, 5), None, normal(1, 2, 5, 5)], **options)
    check("Attention", [*projection, raw[:, 0, :5]], qkv_hidden_sizes=[6, 6, 12], **options)
    for dtype, scale in (("uint8", np.float32(0.01)), ("int8", normal(24) ** 2 / 100)):
        inputs = [integers("uint8", 2, 5, 16), Fixed(integers(dtype, 16, 24)), normal(24)]
        inputs += [np.float32(0.004), Fixed(scale), raw[:, 0], np.uint8(60)]
        inputs += [Fixed(np.full(np.shape(scale), 55, dtype)), past]
        check("QAttention", inputs, "y present", **options)


def test_a_mask_for_the_longest_sequence_is_read_at_the_queries_positions():
    inputs, past = [X, normal(16, 24) / 4, normal(24)], normal(2, 2, 2, 3, 4)
    mask = (normal(2, 1, 10, 10) > -1).astype("int32")
    cut = one_node("Attention", [*inputs, mask[:, 0, 3:8, :8], past], num_heads=2)
    check("Attention", [*inputs, mask, past], expected=evaluated(*cut), num_heads=2)


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_multi_head_attention(unidirectional):
    options = {"num_heads": 2, "unidirectional": unidirectional}
    key, value, (past_key, past_value) = normal(2, 7, 16), normal(2, 7, 12), normal(2, 2, 2, 3, 8)
    check("MultiHeadAttention", [X, key, value, normal(44), ints(4, 7)], **options)
    check("MultiHeadAttention", [X[:, :1], key, value], **options)
    check("MultiHeadAttention", [X, past_key, past_value], num_heads=2, scale=0.1)
    mask = ints([1] * 8, [1, 0] * 4)
    inputs = [X, SKIP, -X, normal(48), mask, normal(2, 1, 5, 8), past_key, past_value]
    check("MultiHeadAttention", inputs, "y key value", **options)
    expected = evaluated(*one_node("MultiHeadAttention", [X, SKIP, -X], **options))
    packed = np.stack([x.reshape(2, 5, 2, 8) for x in (X, SKIP, -X)], 3)
    check("MultiHeadAttention", [packed], expected=expected, **options)
    check("MultiHeadAttention", [X, packed[:, :, :, 1:]], expected=expected, **options)


@pytest.mark.parametrize(
    ("new", "past", "total", "lengths"),
    [(5, 0, 5, (5, 3)), (1, 6, 7, (7, 3)), (3, 4, 7, (7,)), (1, 9, 6, (4, 6)), (4, 9, 4, (4, 4))],
    ids=["prompt", "ragged step", "second prompt", "step in a buffer", "prompt in a buffer"],
)
def test_group_query_attention(new, past, total, lengths):
    batch = len(lengths)
    query, (key, value) = normal(batch, new, 64), normal(2, batch, new, 32)
    rest = [*normal(2, batch, 2, past, 16), ints(*lengths) - 1, Fixed(np.int32(total))]
    positions = np.arange(new) + np.array(lengths)[:, None] + 2

    def run(inputs, **options):
        check("GroupQueryAttention", inputs, "y k v", num_heads=4, kv_num_heads=2, **options)

    run([query, key, value, *rest])
    run([query, key, value, *rest], local_window_size=2, softcap=1.5, scale=0.4)
    run([np.concatenate([query, key, value], 2), None, None, *rest, COS, SIN], do_rotary=1)
    run([query, key, value, *rest, COS, SIN, positions], do_rotary=1, rotary_interleaved=1)
    run([query, key, value, *rest], smooth_softmax=1)
    run([query, key, value, *rest], causal=0)
    run(
        [query, key, value, *rest, None, None, None, normal(1, 4, new, total), normal(4)],
        softcap=2.0,
    )


def test_a_total_length_that_is_data_takes_the_present_as_it_is_declared():
    inputs = [*normal(3, 1, 1, 16), *normal(2, 1, 1, 6, 16), ints(3), np.int32(4)]
    model, feed = one_node("GroupQueryAttention", inputs, "y k v", num_heads=1, kv_num_heads=1)
    with pytest.raises(te.OutOfBoundsError):
        evaluated(model, feed)
    model.graph.output[1].CopyFrom(onnx.helper.make_tensor_value_info("k", 1, (1, 1, 6, 16)))
    assert_agrees(tuner.compile_model(model), model, feed)


def test_lengths_beyond_the_cache_are_refused():
    inputs = [*normal(3, 1, 1, 16), *normal(2, 1, 1, 3, 16), ints(9), np.int32(4)]
    model, feed = one_node("GroupQueryAttention", inputs, num_heads=1, kv_num_heads=1)
    with pytest.raises(te.OutOfBoundsError):
        evaluated(model, feed)
    model, _ = one_node("Attention", [X, normal(16, 24)], num_heads=2, do_rotary=1)
    with pytest.raises(tuner.UnsupportedError, match="do_rotary=1 of Attention"):
        read_model(model)


def decoder():
    """A layer as ONNX Runtime's builder of language models writes it."""
    model = model_of(
        """(float[B, S, 32] x, int64[B, T] mask, float[B, 1, P, 16] pk, float[B, 1, P, 16] pv)
        => (float[B, S, 32] y, float[B, 1, T, 16] k, float[B, 1, T, 16] v) {
            count = ReduceSum(mask, one) last = Sub(count, one) lengths = Cast<to=6>(last)
            shape = Shape(mask) t = Gather(shape, one) total = Cast<to=6>(t)
            n = SimplifiedLayerNormalization<epsilon=1e-5>(x, g) qkv = MatMul(n, w)
            a, k, v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1>(
                qkv, , , pk, pv, lengths, total, cos, sin)
            y = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-5>(a, x, g)
        }""",
        one=[1],
        g=normal(32),
        w=normal(32, 64) / 6,
        cos=COS,
        sin=SIN,
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def test_one_import_takes_a_prompt_and_then_steps():
    model = decoder()
    for batch, new, past in [(2, 7, 0), (2, 1, 7), (1, 3, 5)]:
        mask = np.ones((batch, past + new), "int64")
        mask[1:, 5:] = new > 1
        pk, pv = normal(2, batch, 1, past, 16)
        feed = {"x": normal(batch, new, 32), "mask": mask, "pk": pk, "pv": pv}
        for got, want in zip(
            evaluated(model, feed), session_of(model).run(None, feed), strict=True
        ):
            assert_close(got, want, 1e-5)


def test_as_state_the_cache_is_appended_to_in_place():
    engine = tuner.compile_model(
        model := decoder(),
        shapes={"B": 2},
        profiles=[{"S": (1, 1, 5)}],
        state={"pk": "k", "pv": "v"},
    )
    assert [x.rule for x in engine.rewrites].count("append in place") == 2
    context, (k, v) = engine.context(), normal(2, 2, 1, 0, 16)
    for new in (5, 1, 1):
        feed = {"x": normal(2, new, 32), "mask": np.ones((2, k.shape[2] + new), "int64")}
        y, k, v = session_of(model).run(None, feed | {"pk": k, "pv": v})
        assert_close(context.run(feed)[0], y, 1e-5)
    ragged = np.ones((2, 8), "int64")
    ragged[1, 4:] = 0
    with pytest.raises(te.OutOfBoundsError):
        context.run({"x": normal(2, 1, 32), "mask": ragged})
