"""The rules that keep a quantized graph in integers.

Scales are mostly powers of two, so that floats are exact and no rule may change a bit.
"""

import numpy as np
import pytest

import te
import tuner
from te import ops
from te.ops import Quantization
from tests.helpers import assert_same
from tests.tuner.network.graph.common import arrays_for, declared_again, rewritten, weights
from tuner.network.graph.fusion import layers_of
from tuner.network.graph.graph import ModelGraph
from tuner.network.graph.rewrites import rewrite
from tuner.network.graph.widening import widen

A, B, C = Quantization(0.5, 3), Quantization(0.25, 100), Quantization(64, 120)
IMAGE, ROWS = te.placeholder((2, 4, 5, 6), "uint8"), te.placeholder((3, 5, 6), "int8")
X, R = ops.dequantize(IMAGE, A), ops.dequantize(ROWS, A)


def scales(count):
    return 2.0 ** -(3 + np.arange(count) % 3)


def table(*shape, axis=None, dtype="int8", zero=0):
    each = 0.125 if axis is None else scales(shape[axis])
    return ops.dequantize(weights(*shape, dtype=dtype), Quantization(each, zero, axis))


def unknown(shape, dtype, quantization=A):
    return ops.dequantize(te.placeholder(shape, dtype), quantization)


def bias(count, factor=0.5, largest=999):
    values = np.linspace(-largest, largest, count).astype("int32")
    return ops.dequantize(values, Quantization(factor * scales(count), axis=0))


@pytest.mark.parametrize(
    "y",
    [
        ops.conv(X, table(3, 4, 3, 3, axis=0), bias(3), padding=1),
        ops.conv(X, table(3, 4, 1, 1, axis=0), bias(3, 0.25), strides=2),
        ops.conv(X, table(6, 2, 2, 2, dtype="uint8", zero=77), np.ones(6, "f"), groups=2),
        ops.conv(X, table(4, 1, 2, 2, axis=0, zero=[1, -2, 3, 0]), groups=4),
        ops.conv(X, table(2, 2, 6, 3, axis=3), bias(3), layout="NHWC", weight_layout="HWIO"),
        ops.conv(ops.pad(X, [0, 0, 1, 2, 0, 0, 0, 1]), table(3, 4, 3, 3)),
        ops.conv_transpose(X, table(4, 3, 3, 2, axis=1), bias(3), strides=2, padding=1),
        ops.conv_transpose(X, table(4, 2, 2, 2, axis=1), groups=2, dilations=2),
        ops.matmul(R, ops.transpose(table(4, 6, axis=0))),
        ops.matmul(R, ops.transpose(R, (0, 2, 1))),
        ops.matmul(table(5, 4, axis=1), R, transpose_a=True),
        ops.matmul(table(4, 6, axis=0), ops.dequantize(te.placeholder((6,), "uint8"), B)),
        ops.dense(R, table(4, 6, axis=0), bias(4), transpose_weights=True),
        ops.matmul(unknown((2, 3), "int16"), table(3, 4, axis=1)),
        ops.conv(unknown((1, 2, 5, 6), "uint16", Quantization(0.5, 30000)), table(3, 2, 1, 1)),
    ],
)
def test_a_product_of_dequantized_bytes_is_an_integer_one(y):
    for result in (y, ops.quantize(ops.clip(y, -700, 900.5), C)):
        first, *rest = (x for x in rewritten(result).split() if x != "transpose")
        assert first.startswith("integer_") and "quantize" not in rest


@pytest.mark.parametrize(
    "y",
    [
        ops.conv(X, table(3, 4, 1, 1, axis=1)),
        ops.conv(ops.dequantize(IMAGE, Quantization(scales(4), axis=1)), table(3, 4, 1, 1)),
        ops.matmul(R, table(6, 4, axis=0)),
        ops.matmul(ops.dequantize(ROWS, Quantization(scales(5), axis=1)), table(6, 4, axis=1)),
        ops.matmul(unknown((2, 6), "int16"), unknown((6, 4), "int16")),
        ops.matmul(unknown((40000,), "uint8"), unknown((40000, 1), "uint8")),
        ops.conv(unknown((1, 4, 5, 6), "int16"), table(3, 4, 3, 3)),
        ops.conv(unknown((1, 900, 2, 2), "uint16"), table(3, 900, 1, 1)),
        ops.matmul(ops.dequantize(ROWS, Quantization(1e-36)), table(6, 4)),
    ],
)
def test_a_product_stays_in_floats_if_its_scales_do_not_factor_out_or_it_could_wrap(y):
    assert "integer" not in rewritten(y, tolerance=1e-6)


@pytest.mark.parametrize(("flip_a", "flip_b"), [(False, True), (True, False)])
def test_a_product_of_symbolic_length_is_an_integer_one_that_never_wraps(flip_a, flip_b):
    n, order = te.var("n"), [slice(None, None, -1 if flip else 1) for flip in (flip_a, flip_b)]
    a = te.placeholder((2, *(3, n)[order[0]]), "uint8", "a")
    b = te.placeholder((n, 5)[order[1]], "int8", "b")
    operands = ops.dequantize(a, Quantization(0.5)), ops.dequantize(b, B)
    engine = tuner.compile_model(
        [a, b, ops.matmul(*operands, transpose_a=flip_a, transpose_b=flip_b)]
    )
    assert "multiply integers" in [x.rule for x in engine.rewrites]
    for length in (1, 7, 16384, 16385, 70001):
        left = np.random.default_rng(length).integers(250, 256, (2, 3, length))
        right = np.random.default_rng(length).integers(-128, -120, (length, 5))
        x, y = left.swapaxes(1, 2) if flip_a else left, right.T if flip_b else right
        [got] = engine.run({"a": x.astype("uint8"), "b": y.astype("int8")})
        assert_same(got, (left @ (right - 100) / 8).astype("float32"))


@pytest.mark.parametrize(("largest", "is_in_runs"), [(10, False), (127, True)])
def test_known_weights_decide_how_many_terms_of_16_bits_fit_one_sum(largest, is_in_runs):
    x, w = te.placeholder((2, 1001), "uint16", "x"), np.full((1001, 3), [largest, 1, -1], "int8")
    y = ops.matmul(ops.dequantize(x, Quantization(1)), ops.dequantize(w, Quantization(1)))
    rewrite(graph := ModelGraph([y]))
    assert graph.nodes[0].name == "integer_matmul" and bool(graph.nodes[0]["run"]) == is_in_runs
    [got] = tuner.compile_model([x, y]).run({"x": np.full(x.shape, 65535, "uint16")})
    assert_same(got[1], (65535 * w.sum(axis=0)).astype("float32"))


def test_values_that_are_dequantized_to_float16_are_multiplied_as_integers_unless_they_overflow():
    def product(scale):
        rows = ops.dequantize(ROWS, Quantization(scale), "float16")
        columns = widen(ops.transpose(ops.dequantize(weights(4, 6, dtype="int8"), B, "float16")))
        return ops.matmul(widen(rows), columns)

    assert rewritten(product(0.5)) == "integer_matmul dequantize"
    rewrite(graph := ModelGraph([product(1000)]))
    assert graph.nodes[-1].name == "matmul"


def test_a_bias_is_added_as_integers_only_if_it_has_their_scale_and_cannot_wrap():
    def after(addend):
        return rewritten(ops.add(addend, ops.matmul(R, table(6, 4, axis=1))), tolerance=1e-6)

    assert after(bias(4)) == "integer_matmul add dequantize"
    assert after(bias(4, 0.25)) == "integer_matmul dequantize add"
    assert after(bias(4, largest=2**31 - 1)) == "integer_matmul dequantize add"


def test_a_qdq_convolution_gives_the_bits_of_a_quantized_one():
    x, w, y = Quantization(0.0213, 9), Quantization([0.011, 0.007], axis=0), Quantization(0.09, 77)
    filters, addend = weights(2, 4, 3, 3, dtype="int8"), np.int32([-4000, 300])
    sums = Quantization(np.float32(0.0213) * np.float32([0.011, 0.007]), axis=0)
    image = te.placeholder((1, 4, 300, 300), "uint8")
    real = ops.conv(*map(ops.dequantize, (image, filters, addend), (x, w, sums)))
    scheme = {"input_quantization": x, "weight_quantization": w, "output_quantization": y}
    whole = ops.quantized_conv(image, filters, addend, **scheme)
    rewrite(graph := ModelGraph([ops.quantize(real, y)]))
    results = [*declared_again(graph), whole]
    assert_same(*te.evaluate(results, arrays_for(results)))
    assert rewritten(whole) == "integer_conv add dequantize saturate"
    assert (
        rewritten(ops.quantized_conv(image, filters, rounding="tflite", **scheme))
        == "quantized_conv"
    )


def test_a_clip_goes_only_if_saturation_does_its_work():
    real = te.placeholder((500,))
    assert rewritten(ops.quantize(ops.relu(real), Quantization(0.01))) == "quantize"
    assert rewritten(ops.quantize(ops.clip(real, 0, 6), Quantization(6 / 255))) == "quantize"
    assert rewritten(ops.quantize(ops.clip(real, 0, 1), Quantization(0.01))) == "clip quantize"
    assert rewritten(ops.quantize(ops.relu(real), A)) == "relu quantize"


def test_the_last_scale_is_folded_only_through_what_is_proportional():
    other = ops.dequantize(te.placeholder((5, 1), "int8"), B)
    for y in (ops.add(X, other), ops.multiply(ops.exp(other), X), ops.subtract(weights(6), X)):
        assert rewritten(ops.quantize(ops.leaky_relu(y, 0.5), A)).endswith("saturate")
    for y in (ops.add(X, ops.exp(other)), ops.add(X, 1), ops.tanh(X)):
        assert rewritten(ops.quantize(y, A)).endswith(" quantize")


@pytest.mark.parametrize(
    ("select", "left"),
    [
        (lambda x: ops.max_pool(x, 3, padding=1), "max_pool"),
        (lambda x: ops.reduce_min(x, 1), "reduce_min"),
        (lambda x: ops.gather(x, np.array([3, -1, 0]), 2), "gather"),
        (lambda x: ops.resize(x, scales=1.7, axes=(2, 3)), "resize"),
        (lambda x: ops.pad(x, 1, value=2.2), "pad"),
        (lambda x: ops.where(weights(6) > 0, x, ops.slice(x, 0, 1)), None),
        (lambda x: ops.concat([x, x], 1), "concat"),
        (lambda x: ops.concat([x, ops.dequantize(IMAGE, B)], 1), "dequantize quantize concat"),
        (lambda x: ops.resize(x, scales=2, axes=(2, 3), mode="linear"), None),
        (lambda x: ops.average_pool(x, 2), None),
    ],
)
def test_what_only_selects_does_so_among_the_integers(select, left):
    names = rewritten(ops.quantize(select(X), A))
    assert names == left if left else "dequantize" in names


def test_each_reader_dequantizes_for_itself():
    real = ops.dequantize(ops.quantize(ops.conv(X, table(4, 4, 1, 1)), C), C)
    total = ops.add(ops.conv(real, table(4, 4, 1, 1)), real)
    graph = ModelGraph([ops.quantize(y, C) for y in (total, ops.average_pool(real, 2))])
    rewrite(graph)
    assert [layer.outputs[0].dtype for layer in layers_of(graph)] == ["uint8"] * 3


@pytest.mark.parametrize(("given", "wanted"), [("int8", "uint8"), ("uint8", "int8")])
def test_bytes_that_only_the_engine_sees_take_the_dtype_that_the_device_prefers(given, wanted):
    def stored(x, quantization=C):
        return ops.quantize(x, quantization, given)

    pooled = ops.max_pool(ops.pad(stored(ops.negative(X), A), 1, value=7), 2, padding=1)
    real = ops.dequantize(ops.concat([pooled, pooled], 1), A)
    inner = ops.dequantize(stored(ops.conv(real, table(3, 12, 3, 3), padding=1)), C)
    square = stored(ops.matmul(inner, ops.transpose(inner, (0, 1, 3, 2))), Quantization(2**19))
    joined = ops.concat([stored(X, B), te.placeholder(X.shape, given)])
    outputs = [ops.reshape(square, -1), ops.dequantize(joined, A), ops.cast(stored(X), "int32")]
    graph = ModelGraph(outputs)
    changes = [x for x in rewrite(graph, wanted) if x.rule == f"store as {wanted}"]
    products = [node for node in graph.nodes if node.name.startswith("integer")]
    assert [node.inputs[0].dtype for node in products] == [wanted] * 2 and len(changes) == 6
    arrays = arrays_for(outputs)
    after = te.evaluate(declared_again(graph), arrays)
    for got, want in zip(after, te.evaluate(outputs, arrays), strict=True):
        assert_same(got, want)
