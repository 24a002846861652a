"""Each rule, on both sides of its condition. `rewritten` checks that no answer changes."""

import numpy as np
import pytest

import te
from te import ops
from te.ops import Quantization
from tests.tuner.network.graph.common import declared_again, rewritten, weights
from tuner.network.graph.graph import ModelGraph
from tuner.network.graph.rewrites import rewrite

X = te.placeholder((2, 3, 4, 5), name="X")
U = te.placeholder(X.shape, "uint8", name="U")
S = (3, 1, 2, 0)  # swaps batch and channels in NHWC


def blocks(shape, block=2, crops=0, order=S, layout="NHWC"):
    permuted = ops.transpose(te.placeholder(shape, name="X"), order)
    return permuted, ops.batch_to_space(permuted, block, crops, layout=layout)


@pytest.mark.parametrize(
    ("shape", "options", "left"),
    [
        ((1, 2, 3, 4), {}, "depth_to_space"),
        ((1, 2, 3, 6), {"block": (2, 3)}, "depth_to_space"),
        ((1, 4, 2, 3), {"order": (1, 0, 2, 3), "layout": None}, "depth_to_space"),
        ((1, 2, 3, 4), {"crops": [(1, 0), (0, 2)]}, "depth_to_space slice"),
        ((1, 1, 1, 8), {}, "depth_to_space transpose"),
        ((2, 1, 1, 4), {}, "depth_to_space transpose"),
        ((2, 1, 1, 8), {}, "depth_to_space transpose"),
        ((3, 2, 3, 8), {"crops": 1}, "depth_to_space transpose slice"),
        ((1, 2, 3, 4), {"order": (3, 2, 1, 0)}, "transpose batch_to_space"),
    ],
)
def test_permute_and_batch_to_space_are_depth_to_space(shape, options, left):
    assert rewritten(blocks(shape, **options)[1]) == left


def test_depth_to_space_alone_would_have_the_right_shape_and_the_wrong_values():
    x = np.arange(16, dtype="float32").reshape(2, 1, 1, 8)
    permuted, Y = blocks(x.shape)
    rewrite(graph := ModelGraph([Y]))
    [y] = te.evaluate(declared_again(graph), {permuted.operands[0]: x})
    assert y.shape == (2, 2, 2, 2) and y.ravel()[:4].tolist() == [0, 8, 2, 10]


def test_a_swap_that_follows_cancels_and_a_permute_with_other_users_stays():
    permuted, Y = blocks((2, 2, 3, 8))
    assert rewritten(ops.permute(Y, S)) == "depth_to_space"
    assert rewritten(ops.permute(Y, S), ops.relu(permuted)) == "depth_to_space transpose relu"


A, B, C = Quantization(0.5, 3), Quantization(0.7, 100), Quantization(0.3, 9)


def between(operator, x, before, after):
    return ops.quantize(operator(ops.dequantize(x, before)), after)


@pytest.mark.parametrize(
    ("middle", "last", "left"),
    [
        (A, A, "depth_to_space"),
        (A, C, "depth_to_space dequantize quantize"),
        (C, C, "dequantize depth_to_space quantize"),
        (B, C, "transpose dequantize quantize dequantize batch_to_space quantize"),
        (B, A, "transpose dequantize quantize dequantize batch_to_space quantize"),
    ],
)
def test_the_intermediates_quantization_must_be_the_inputs_or_the_outputs(middle, last, left):
    x = between(lambda x: ops.transpose(x, S), te.placeholder((1, 2, 3, 4), "uint8"), A, middle)
    assert (
        rewritten(between(lambda x: ops.batch_to_space(x, 2, layout="NHWC"), x, middle, last))
        == left
    )


def test_no_requantization_is_dropped():
    assert rewritten(between(lambda x: x, U, A, A)) == ""
    assert rewritten(between(lambda x: x, U, A, B)) == "dequantize quantize"
    assert rewritten(ops.dequantize(ops.quantize(X, A), A)) == "quantize dequantize"
    there = between(lambda x: ops.transpose(x, S), U, A, B)
    assert (
        rewritten(between(lambda x: ops.transpose(x, S), there, B, A))
        == "dequantize quantize dequantize quantize"
    )


def test_permutes_compose_in_either_convention():
    assert rewritten(ops.permute(ops.transpose(X, (0, 2, 3, 1)), (0, 2, 3, 1))) == ""
    assert rewritten(ops.transpose(ops.transpose(X, (0, 2, 3, 1)), (0, 2, 3, 1))) == "transpose"
    assert rewritten(ops.permute(ops.transpose(X), (1, 2, 0, 3))) == "transpose"


def test_a_permute_is_a_reshape_if_long_axes_keep_their_order():
    x = te.placeholder((3, 1, 4, 1))
    assert rewritten(ops.transpose(x, (1, 0, 3, 2))) == "reshape"
    assert rewritten(ops.transpose(x, (1, 2, 3, 0))) == "transpose"


def test_reshapes_merge_and_vanish():
    assert rewritten(ops.reshape(ops.reshape(X, (6, 20)), (4, 30))) == "reshape"
    assert rewritten(ops.reshape(ops.reshape(X, (6, 20)), X.shape)) == ""


def test_siblings_merge_only_if_their_parameters_are_the_same():
    def both(operator, a, b):
        return rewritten(ops.relu(operator(X, a)), ops.exp(operator(X, b)))

    assert both(ops.transpose, S, S) == "transpose relu exp"
    assert both(ops.transpose, S, (1, 0, 2, 3)) == "transpose relu transpose exp"
    assert both(ops.softmax, 1, 1) == "softmax relu exp"
    assert both(ops.softmax, 1, 2) == "softmax relu softmax exp"
    assert both(ops.multiply, 0.0, -0.0).count("multiply") == 2
    assert both(ops.add, np.float32([1]), np.float32([1])).count("add") == 1


def test_a_permute_is_hoisted_over_an_exclusive_elementwise_operator():
    inner = ops.relu(ops.add(ops.transpose(X, (0, 2, 3, 1)), weights(3)))
    assert rewritten(ops.transpose(inner, (0, 3, 1, 2))) == "add relu"
    assert rewritten(ops.transpose(inner, (0, 3, 1, 2)), inner) == "transpose add relu transpose"
    assert rewritten(ops.transpose(ops.softmax(ops.transpose(X)))) == "transpose softmax transpose"


def test_a_permute_folds_into_a_constant_with_the_axis_of_its_scales():
    scales = Quantization(np.arange(1, 201) / 64, axis=0)
    real = ops.dequantize(weights(200, 300, dtype="int8"), scales)
    rewrite(graph := ModelGraph([ops.transpose(real), real]))
    assert [x["quantization"].axis for x in graph.nodes] == [1, 0]
    assert rewritten(ops.transpose(real), real) == "dequantize dequantize"
    assert rewritten(ops.add(X, ops.transpose(weights(5, 4)))) == "add"


SPATIAL = [(0, 0), (0, 0), (1, 2), (0, 1)]


def conv(x, **options):
    return ops.conv(x, weights(2, x.shape[1], 3, 2), **options)


def quantized(x):
    scheme = {
        "input_quantization": A,
        "weight_quantization": Quantization(0.01),
        "output_quantization": B,
    }
    return ops.quantized_conv(x, weights(2, 3, 3, 2, dtype="int8"), **scheme)


@pytest.mark.parametrize(
    ("padded", "operator", "folds"),
    [
        (ops.pad(X, SPATIAL), conv, True),
        (ops.pad(X, SPATIAL), lambda x: conv(x, padding=(1, 0, 2, 1), strides=2), True),
        (ops.pad(X, SPATIAL), lambda x: conv(x, padding="same", strides=2), False),
        (ops.pad(X, SPATIAL, value=1), conv, False),
        (ops.pad(X, SPATIAL, "edge"), conv, False),
        (ops.pad(X, [(0, 0), (1, 0), (1, 1), (1, 1)]), conv, False),
        (ops.pad(X, [(0, 0), (0, 0), (-1, 1), (1, 1)]), conv, False),
        (ops.pad(X, [0, 1, 2, 0]), lambda x: ops.conv(x, weights(2, 5, 3, 3), layout="NHWC"), True),
        (ops.pad(U, SPATIAL, value=3), quantized, True),
        (ops.pad(U, SPATIAL, value=0), quantized, False),
        (ops.pad(X, SPATIAL, value=-np.inf), lambda x: ops.max_pool(x, 3), True),
        (ops.pad(U, SPATIAL), lambda x: ops.max_pool(x, 3, padding=1), True),
        (ops.pad(X, SPATIAL), lambda x: ops.max_pool(x, 3), False),
        (ops.pad(U, SPATIAL), lambda x: ops.max_pool(x, 2, strides=2, ceil_mode=True), False),
        (ops.pad(U, SPATIAL), lambda x: ops.max_pool(x, 3, return_indices=True)[1], False),
        (ops.pad(X, SPATIAL), lambda x: ops.average_pool(x, 3), True),
        (
            ops.pad(X, SPATIAL),
            lambda x: ops.average_pool(x, 3, padding=1, count_include_pad=True),
            True,
        ),
        (ops.pad(X, SPATIAL), lambda x: ops.average_pool(x, 3, padding=1), False),
        (ops.pad(X, SPATIAL), lambda x: ops.average_pool(x, 2, strides=2, ceil_mode=True), False),
        (ops.pad(X, SPATIAL), lambda x: ops.lp_pool(x, 3, padding=1), True),
    ],
)
def test_a_pad_folds_into_a_window_only_if_it_is_that_windows_own(padded, operator, folds):
    y = operator(padded)
    assert ("pad" not in rewritten(y, tolerance=1e-6 * (y.dtype == "float32")).split()) == folds
    assert "pad" in rewritten(y, padded).split()


def normalized(x, variance=None, **options):
    channels = x.shape[-1 if options else 1]
    scale, bias, mean = weights(3, channels)
    return ops.batch_norm(
        x, scale, bias, mean, 1 + scale**2 if variance is None else variance, **options
    )


@pytest.mark.parametrize(
    "y",
    [
        normalized(conv(X)),
        normalized(ops.conv(X, weights(6, 1, 3, 3), weights(6), groups=3)),
        normalized(
            ops.conv(X, weights(3, 3, 5, 4), layout="NHWC", weight_layout="HWIO"), layout="NHWC"
        ),
        normalized(ops.depthwise_conv(X, weights(3, 3, 3, 2), weight_format="HWIM")),
        normalized(ops.depthwise_conv(X, weights(1, 2, 2, 6), weights(6), weight_format="1HWO")),
    ],
)
def test_batch_norm_folds_into_an_exclusive_convolution(y):
    assert "batch_norm" not in rewritten(y, tolerance=1e-6)
    assert "batch_norm" in rewritten(y, y.operands[0])


def test_batch_norm_stays_if_a_parameter_is_an_input_or_the_channels_differ():
    assert "batch_norm" in rewritten(normalized(conv(X), ops.abs(te.placeholder((2,)))))
    assert "batch_norm" in rewritten(normalized(ops.conv(X, te.placeholder((2, 3, 1, 1)))))
    assert "batch_norm" in rewritten(normalized(conv(X), layout="NHWC"))


def test_batch_norm_stays_if_the_weights_would_underflow():
    y = ops.conv(te.placeholder((1, 2, 3, 3), "float16"), np.full((1, 2, 1, 1), 1e-3, "float16"))
    assert "batch_norm" in rewritten(ops.batch_norm(y, *np.float16([[1e-3], [0], [0], [100]])))


def test_permutes_in_a_long_elementwise_chain_go_up_together():
    y = X
    for _ in range(100):
        y = ops.transpose(ops.tanh(y), (1, 2, 3, 0))
    assert len(rewrite(graph := ModelGraph([y]))) < 400 and len(graph.nodes) == 100


def test_a_wide_concat_is_split():
    parts = [te.placeholder((2, n % 3)) for n in range(100)]
    assert rewritten(ops.concat(parts[:48], 1)) == "concat"
    assert rewritten(ops.concat(parts, 1)) == "concat concat concat concat"


@pytest.mark.parametrize(
    ("settings", "left"),
    [
        ({}, "conv"),
        ({"padding": [(2, 0), (1, 1)], "dilations": (1, 2), "output_padding": (0, 1)}, "conv"),
        ({"padding": (3, 0), "dilations": 1}, "conv_transpose"),
        ({"strides": (1, 2)}, "conv_transpose"),
    ],
)
def test_a_transposed_convolution_without_strides_is_a_convolution(settings, left):
    image = te.placeholder((2, 3, 6, 5), name="image")
    y = ops.conv_transpose(image, weights(3, 4, 3, 2), weights(4), **settings)
    assert rewritten(y, tolerance=1e-6) == left  # the taps are added in the other order


def test_each_reader_reshapes_an_input_for_itself():
    given, computed = (ops.reshape(x, (6, 20)) for x in (X, ops.abs(X)))
    assert rewritten(ops.relu(given), ops.exp(given)) == "reshape relu reshape exp"
    assert rewritten(ops.relu(computed), ops.exp(computed)) == "abs reshape relu exp"


def test_max_then_min_of_scalars_is_a_clip():
    low = ops.maximum(X, np.float32(-0.5))
    assert rewritten(ops.minimum(0.25, low)) == "clip"
    assert rewritten(ops.minimum(ops.maximum(X, 1), -1)) == "clip"
    assert rewritten(ops.minimum(low, 0.25), low) == "maximum minimum"
    assert rewritten(ops.minimum(low, weights(5))) == "maximum minimum"
    assert rewritten(ops.minimum(low, np.float64(0.25))) == "maximum minimum"


def test_casts_cancel_only_if_nothing_is_lost():
    half = te.placeholder((9,), "float16")
    assert rewritten(ops.cast(ops.cast(half, "float32"), "float16")) == ""
    assert rewritten(ops.cast(ops.cast(X, "float16"), "float32")) == "cast cast"


def test_constants_fold_unless_they_would_grow():
    assert rewritten(ops.add(X, ops.exp(ops.negative(weights(5))))) == "add"
    assert rewritten(ops.add(weights(300, 1), weights(300))) == "add"


def test_log_softmax_is_recognized_only_along_one_set_of_axes():
    def spelled(first, second):
        d = ops.subtract(X, ops.reduce_max(X, first, keepdims=True))
        return ops.subtract(d, ops.log(ops.reduce_sum(ops.exp(d), second, keepdims=True)))

    assert rewritten(spelled(3, -1), tolerance=1e-6) == "log_softmax"
    assert "log_softmax" not in rewritten(spelled(3, 2))


@pytest.mark.parametrize(
    ("after", "left"),
    [
        (ops.erf, "multiply erf"),
        (lambda x: ops.softmax(ops.add(x, X)), "multiply add softmax"),
        (lambda x: ops.cast(x, "int32"), "divide cast"),
        (lambda x: ops.add(ops.erf(x), x), "divide erf add"),
    ],
)
def test_a_division_becomes_a_product_only_where_its_last_bit_is_lost_anyway(after, left):
    assert rewritten(after(ops.divide(X, np.float32([49]))), tolerance=1e-6) == left


@pytest.mark.parametrize("scale", [None, weights(1)])
def test_a_product_reads_permuted_rows_as_rows(scale):
    keys = ops.transpose(X, (0, 2, 3, 1))
    keys = keys if scale is None else ops.multiply(keys, scale)
    Y = ops.matmul(te.placeholder((2, 4, 6, 5), name="Q"), keys)
    rewrite(graph := ModelGraph([Y]))
    [permute] = (x for x in graph.nodes if x.is_a(ops.transpose))
    assert graph.nodes[-1]["transpose_b"] and list(permute["axes"]) == [0, 2, 1, 3]
    assert rewritten(Y, tolerance=1e-6).endswith("matmul")


def test_a_product_takes_over_a_plain_transpose_but_no_shared_one():
    A, swapped = te.placeholder((2, 3, 6, 5), name="A"), ops.transpose(X, (0, 1, 3, 2))
    assert rewritten(ops.matmul(A, swapped), tolerance=1e-6) == "matmul"
    left = rewritten(ops.matmul(A, swapped), ops.relu(swapped), tolerance=1e-6)
    assert left == "transpose matmul relu"
