"""Each message names the operator, the tensor, the value given and the value expected."""

import numpy as np
import pytest

import te
from te import ops
from te.ops import Quantization
from tests.te.ops.common import assert_refused

SCALES = [0.5] * 6
FLOAT = {
    "x": ((1, 5, 7, 3), "float32"),
    "weights": ((1, 3, 3, 6), "float32"),
    "bias": ((6,), "float32"),
    "weight_format": "1HWO",
    "layout": "NHWC",
}
UINT8 = FLOAT | {
    "x": ((1, 5, 7, 3), "uint8"),
    "weights": ((1, 3, 3, 6), "uint8"),
    "bias": ((6,), "int32"),
    "input_quantization": Quantization(1, 128),
    "weight_quantization": Quantization(0.5, 3),
    "output_quantization": Quantization(2, 7),
}
PER_AXIS = UINT8 | {
    "weights": ((1, 3, 3, 6), "int8"),
    "weight_quantization": Quantization(SCALES, axis=3),
    "bias_quantization": Quantization(SCALES, axis=0),
}
INT16 = UINT8 | {
    "x": ((1, 5, 7, 3), "int16"),
    "weights": ((1, 3, 3, 6), "int16"),
    **{f"{role}_quantization": Quantization(1) for role in ("input", "weight", "output")},
}
SYMMETRIC = Quantization(1, symmetric=True)


def declare(base, **changes):
    """A change to an operand is a shape or a dtype."""
    settings = base | changes
    for role, name in {"x": "X", "weights": "W", "bias": "B"}.items():
        if (given := settings[role]) is not None:
            shape, dtype = base[role]
            shape, dtype = (
                (shape, given)
                if isinstance(given, str)
                else (given, dtype)
                if role in changes
                else given
            )
            settings[role] = te.placeholder(shape, dtype, name)
    return ops.depthwise_conv(**settings)


@pytest.mark.parametrize(
    ("base", "changes"),
    [
        (FLOAT, {"output_shape": (1, 3, 5, 6), "output_dtype": "float32"}),
        (FLOAT, {"bias": None}),
        (FLOAT, {"x": "float16", "weights": "float16", "bias": "float16"}),
        (FLOAT, {"x": "bfloat16", "weights": "bfloat16"}),
        (UINT8, {"weights": "int8"}),
        (UINT8, {"weights": "int8", "weight_quantization": SYMMETRIC}),
        (UINT8, {"x": "int8", "input_quantization": Quantization(1, -5)}),
        (PER_AXIS, {}),
        (
            PER_AXIS,
            {"bias_quantization": None, "weight_quantization": Quantization(SCALES, axis=-1)},
        ),
        (INT16, {}),
    ],
)
def test_what_the_rules_allow(base, changes):
    y = declare(base, **changes)
    assert (y.shape, y.dtype) == ((1, 3, 5, 6), y.operands[0].dtype)


def test_rule_1_counts_the_inputs():
    with_bias, without = declare(FLOAT), declare(FLOAT, bias=None)
    x, weights, bias = with_bias.operands
    assert_refused(
        lambda: with_bias.operator(x, weights),
        "depthwise_conv: the number of inputs ['X', 'W'] is 2, expected 3 (x, weights, bias)",
    )
    assert_refused(lambda: without.operator(x, weights, bias), "['X', 'W', 'B'] is 3, expected 2")
    assert isinstance(without.operator(x, weights), te.Tensor)


INT16_PER_AXIS = {"weight_quantization": Quantization([1] * 6, axis=3)}
RULES = [
    (2, FLOAT, {"x": (5, 7, 3)}, "the rank of input 'X' is 3, expected 4"),
    (2, FLOAT, {"x": (1, 3, 5, 7, 2), "layout": None}, "the rank of input 'X' is 5, expected 4"),
    (2, FLOAT, {"output_shape": (3, 5, 6)}, "the rank of output is 3, expected 4"),
    (2, FLOAT, {"weights": (3, 3, 6)}, "the rank of weights 'W' is 3, expected 4"),
    (
        3,
        FLOAT,
        {"dilations": (2, 0)},
        "dilations over input 'X' is X = 0, Y = 2, expected both to be 1 or more",
    ),
    (
        3,
        FLOAT,
        {"strides": (-1, 3)},
        "strides over input 'X' is X = 3, Y = -1, expected both to be 1 or more",
    ),
    (4, FLOAT, {"weights": (2, 3, 3, 6)}, "axis 0 of weights 'W' is 2, expected 1"),
    (
        4,
        FLOAT,
        {"output_shape": (1, 3, 5, 9)},
        "axis 3 of weights 'W' is 6, expected the output's 9 channels",
    ),
    (
        4,
        FLOAT,
        {"output_shape": (1, 3, 2, 6), "weight_format": "1OHW"},
        "axis 1 of weights 'W' is 3, expected the output's 6",
    ),
    (
        5,
        UINT8,
        {"weights": "float32"},
        "the type of weights 'W' is float32, expected uint8, int8 or symmetric int8",
    ),
    (5, FLOAT, {"weights": "float16"}, "the type of weights 'W' is float16, expected float32"),
    (
        5,
        INT16,
        {"weights": "int8", "weight_quantization": SYMMETRIC},
        "the type of weights 'W' is symmetric int8, expected symmetric int16",
    ),
    (
        6,
        UINT8,
        {"bias_quantization": Quantization(0.5, 1)},
        "the zero point of bias 'B' is 1, expected 0",
    ),
    (
        6,
        UINT8,
        {"bias_quantization": Quantization(SCALES, axis=0)},
        "the number of scales of bias 'B' is 6, expected the weights' 1",
    ),
    (
        6,
        PER_AXIS,
        {"bias_quantization": Quantization(0.5)},
        "the number of scales of bias 'B' is 1, expected the weights' 6",
    ),
    (
        7,
        FLOAT,
        {"x": "float16", "weights": "float16"},
        "the type of bias 'B' is float32, expected float16",
    ),
    (
        7,
        FLOAT,
        {"x": "bfloat16", "weights": "bfloat16", "bias": "bfloat16"},
        "the type of bias 'B' is bfloat16, expected float32",
    ),
    (7, UINT8, {"bias": "float32"}, "the type of bias 'B' is float32, expected int32"),
    (
        8,
        INT16,
        INT16_PER_AXIS,
        "the type of input 'X' is symmetric int16, expected 8 bits, for the per-axis weights 'W'",
    ),
    (
        8,
        PER_AXIS,
        {"output_dtype": "int8"},
        "the type of the output is int8, expected the uint8 of input 'X', for the per-axis",
    ),
    (
        8,
        PER_AXIS,
        {"weights": "uint8"},
        "the type of per-axis weights 'W' is uint8, expected symmetric int8",
    ),
    (
        8,
        PER_AXIS,
        {"weight_quantization": Quantization(SCALES, 0, 3, symmetric=False)},
        "per-axis weights 'W' is int8, expected symmetric int8",
    ),
    (
        8,
        PER_AXIS,
        {"weight_quantization": Quantization(SCALES)},
        "the quantization axis of weights 'W' is None, expected one",
    ),
    (
        8,
        PER_AXIS,
        {"weight_quantization": Quantization(SCALES, 2, 3)},
        "the zero point of per-axis weights 'W' is 2, expected 0",
    ),
    (
        8,
        PER_AXIS,
        {"bias_quantization": Quantization(SCALES)},
        "the quantization axis of bias 'B' is None, expected 0",
    ),
    (
        9,
        UINT8,
        {"x": "int8", "input_quantization": SYMMETRIC},
        "the type of input 'X' is symmetric int8, expected float32, float16, "
        "bfloat16, uint8, int8 or symmetric int16",
    ),
    (
        9,
        FLOAT,
        dict.fromkeys(["x", "weights", "bias"], "float64"),
        "the type of input 'X' is float64, expected float32",
    ),
    (
        9,
        FLOAT,
        {"output_dtype": "float16"},
        "the type of the output is float16, expected the float32 of input 'X'",
    ),
    (
        10,
        FLOAT,
        {"weights": (1, 3, 3, 7)},
        "the output channel count of weights 'W' is 7, expected a multiple of 3",
    ),
    (
        10,
        FLOAT,
        {"weights": (3, 3, 2, 3), "weight_format": "HWIM"},
        "axis 2 of weights 'W' is 2, expected the input's 3 channels",
    ),
    (10, FLOAT, {"output_shape": (2, 3, 5, 6)}, "the batch size of the output is 2, expected 1"),
    (10, FLOAT, {"output_shape": (1, 5, 3, 6)}, "the height of the output is 5, expected 3"),
    (10, FLOAT, {"output_shape": (1, 3, 4, 6)}, "the width of the output is 4, expected 5"),
    (10, FLOAT, {"bias": (1, 6)}, "the shape of bias 'B' is (1, 6), expected (6,)"),
    (
        10,
        PER_AXIS,
        {"weight_quantization": Quantization([0.5] * 3, axis=3), "bias": None},
        "the number of scales of weights 'W' is 3, expected 6",
    ),
    (
        10,
        PER_AXIS,
        {"weight_quantization": Quantization(SCALES, axis=0)},
        "the quantization axis of weights 'W' is 0, expected 3",
    ),
    (
        10,
        PER_AXIS,
        {"weights": (3, 3, 3, 2), "weight_format": "HWIM"},
        "the quantization of weights 'W' is Quantization([0.5, 0.5, 0.5, ...], 0, axis=3), "
        "expected per tensor",
    ),
    (
        10,
        UINT8,
        {"input_quantization": Quantization(0)},
        "scale 0 of input 'X' is 0.0, expected finite and positive",
    ),
    (
        10,
        UINT8,
        {"weight_quantization": Quantization(np.nan)},
        "scale 0 of weights 'W' is nan, expected finite and positive",
    ),
    (
        10,
        UINT8,
        {"output_quantization": Quantization(1e60)},
        "scale 0 of the output is 1e+60, expected finite and positive",
    ),
    (
        10,
        UINT8,
        {"bias_quantization": Quantization(-0.5)},
        "scale 0 of bias 'B' is -0.5, expected finite and positive",
    ),
    (
        10,
        UINT8,
        {"input_quantization": Quantization(1, -1)},
        "the zero point of input 'X' is -1, expected from 0 to 255",
    ),
    (
        10,
        INT16,
        {"output_quantization": Quantization(1, 5)},
        "the zero point of the output is 5, expected 0",
    ),
    (
        10,
        FLOAT,
        {"input_quantization": Quantization(1)},
        "input_quantization is Quantization(1.0, 0), expected None, since input 'X' is float32",
    ),
]


@pytest.mark.parametrize(
    ("rule", "base", "changes", "message"), RULES, ids=[f"rule {x[0]}" for x in RULES]
)
def test_each_rule(rule, base, changes, message):
    assert_refused(lambda: declare(base, **changes), "depthwise_conv: ", message)


def test_the_rules_apply_in_order():
    faults = [
        ({"weights": (3, 3, 6)}, "the rank"),
        ({"dilations": 0}, "dilations"),
        ({"strides": 0}, "strides"),
        ({"output_shape": (1, 3, 5, 9)}, "axis 3"),
        ({"weights": "float32"}, "the type of weights"),
        ({"bias_quantization": Quantization(SCALES, 1, 0)}, "the zero point of bias"),
        ({"bias": "int16"}, "the type of bias"),
        ({"weight_quantization": Quantization(SCALES, 1, 3)}, "the zero point of per-axis"),
        (
            {"x": "int8", "input_quantization": SYMMETRIC, "output_quantization": SYMMETRIC},
            "the type of input",
        ),
        ({"output_shape": (2, 3, 5, 6)}, "the batch size"),
    ]
    for n, (_, message) in enumerate(faults):
        changes = {key: value for fault, _ in reversed(faults[n:]) for key, value in fault.items()}
        assert_refused(
            lambda changes=changes: declare(PER_AXIS, **changes), f"depthwise_conv: {message}"
        )


def test_the_weight_format_must_be_named():
    x, weights = te.placeholder((1, 3, 5, 7)), np.ones((1, 3, 3, 3), "float32")
    with pytest.raises(TypeError, match="weight_format"):
        ops.depthwise_conv(x, weights)
    assert_refused(
        lambda: ops.depthwise_conv(x, weights, weight_format="OIHW"), "'OIHW', expected '1HWO'"
    )


def test_quantized_input_needs_its_quantizations():
    assert_refused(lambda: declare(UINT8, output_quantization=None), "output_quantization is None")
