"""RNN, GRU and LSTM, against ONNX Runtime."""

import numpy as np
import pytest

import te
import tuner
from tests.te.ops.common import assert_close
from tests.tuner.network.common import assert_agrees, model_of, normal

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
SIZE = 5


def layer(kind, attributes="", given="", steps=4, batch=3):
    """`given` has the letters of the optional inputs: B, L(engths), H, C and P."""
    sides, units = 1 + ("bidirectional" in attributes), GATES[kind] * SIZE
    is_batch_first = "layout=1" in attributes
    state = f"float[{batch}, {sides}, 5]" if is_batch_first else f"float[{sides}, {batch}, 5]"
    types = {"L": f"int32[{batch}]", "H": state, "C": state}
    x = f"float[{batch}, {steps}, 6] X" if is_batch_first else f"float[{steps}, {batch}, 6] X"
    inputs = ", ".join([x, *(f"{types[name]} {name}" for name in given if name in types)])
    results = ["y", "h", "c"][: 2 + (kind == "LSTM")]
    outputs = ", ".join(f"float[{'?, ' * (2 + (x == 'y'))}?] {x}" for x in results)
    optional = "BLHCP" if kind == "LSTM" else "BLH"
    operands = ", ".join(name if name in given else '""' for name in optional)
    weights = {"B": normal(sides, 2 * units), "P": normal(sides, 3 * SIZE)}
    return model_of(
        f"""({inputs}) => ({outputs}) {{
            {", ".join(results)} = {kind}<hidden_size=5 {attributes and ","} {attributes}>(
                X, W, R, {operands})
        }}""",
        W=normal(sides, units, 6) / 2,
        R=normal(sides, units, SIZE) / 2,
        **{name: value for name, value in weights.items() if name in given},
    )


def feeds(given, sides, steps=4, batch=3):
    state = normal(2, sides, batch, SIZE)
    lengths = np.array([2, steps, 0, 1][:batch], "int32").clip(0, steps)
    optional = {"L": lengths, "H": state[0], "C": state[1]}
    return {"X": normal(steps, batch, 6)} | {k: x for k, x in optional.items() if k in given}


BOTH = 'direction="bidirectional"'


@pytest.mark.parametrize(
    "kind, attributes, given",
    [
        ("RNN", f'{BOTH}, activations=["Relu", "Softsign"], clip=1.5', "BLH"),
        ("GRU", f"{BOTH}, clip=0.8", "BLH"),
        ("GRU", 'direction="reverse", linear_before_reset=1', "B"),
        (
            "GRU",
            f'{BOTH}, activations=["HardSigmoid", "Elu", "Sigmoid", "ThresholdedRelu"], '
            "activation_alpha=[0.3, 0.7, 0.2], activation_beta=[0.4]",
            "",
        ),
        ("LSTM", f"{BOTH}, clip=0.7", "BLHCP"),
        ("LSTM", "input_forget=1", "C"),
        (
            "LSTM",
            f'{BOTH}, activations=["Sigmoid", "LeakyRelu", "ScaledTanh", "HardSigmoid", "Softplus",'
            ' "Affine"], activation_alpha=[0.1, 0.9, 0.3, 0.5], activation_beta=[1.2, 0.4, 0.1]',
            "B",
        ),
    ],
)
def test_a_layer_agrees_with_onnx_runtime(kind, attributes, given):
    model = layer(kind, attributes, given)
    assert_agrees(tuner.compile_model(model), model, feeds(given, 1 + (BOTH in attributes)))


@pytest.mark.parametrize("kind, given", [("RNN", ""), ("GRU", "BH"), ("LSTM", "BL")])
def test_one_engine_takes_any_length_and_batch(kind, given):
    model = layer(kind, BOTH, given, "T", "N")
    engine = tuner.compile_model(model, profiles=[{"T": (1, 8, 64), "N": (1, 2, 8)}])
    for steps, batch in [(1, 1), (19, 4)]:
        assert_agrees(engine, model, feeds(given, 2, steps, batch))


def test_batch_first_is_the_same_layer_transposed():
    """ONNX Runtime has no such layout."""
    inputs = feeds("LHC", 2)
    y, h, c = tuner.compile_model(layer("LSTM", BOTH, "LHC")).run(inputs)
    swapped = {k: x if k == "L" else x.swapaxes(0, 1).copy() for k, x in inputs.items()}
    results = tuner.compile_model(layer("LSTM", f"{BOTH}, layout=1", "LHC")).run(swapped)
    expected = y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)
    for got, want in zip(results, expected, strict=True):
        assert_close(got, want, 1e-6)


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_a_length_that_is_out_of_range_is_an_error(direction):
    engine = tuner.compile_model(layer("RNN", f'direction="{direction}"', "L"))
    for length in (5, -1):
        with pytest.raises(te.OutOfBoundsError):
            engine.run({"X": normal(4, 3, 6), "L": np.array([1, length, 2], "int32")})


@pytest.mark.parametrize(
    "attributes, message",
    [
        ('activations=["Tanh"]', "expected 2 for each direction"),
        ('activations=["Tanh", "Gelu"]', "the activation 'Gelu'"),
        ("clip=-1.0", "clip is -1.0, expected a positive number"),
    ],
)
def test_bad_attributes_are_named(attributes, message):
    with pytest.raises(te.TilewrightError, match=message):
        tuner.compile_model(layer("GRU", attributes))
