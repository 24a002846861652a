"""When Winograd is chosen, what is then said, and how far off it may be."""

import numpy as np
import pytest

import te
import tuner
from te.ops.winograd import expects_exact_results
from tests.helpers import assert_same, build, whole_numbers
from tests.tuner.network.common import model_of, normal

SHAPE = (64, 64, 3, 3)
DESIGNED = {
    "ones": np.ones(SHAPE),
    "small integers": whole_numbers(*SHAPE),
    "large integers": np.arange(np.prod(SHAPE)).reshape(SHAPE),
    "a box": np.full(SHAPE, 1 / 9),
    "sixteenths": np.random.default_rng(0).integers(-99, 99, SHAPE) / 16,
    "a blur of each channel": np.eye(64)[..., None, None] * np.outer(*[[0.27, 0.46, 0.27]] * 2),
}
LEARNED = {
    "float32": normal(*SHAPE),
    "float16": (normal(*SHAPE) / 20).astype("float16"),
    "pruned": normal(*SHAPE) * (np.arange(64) > 20)[:, None, None, None],
    "dequantized": np.round(normal(*SHAPE) * 30) * 0.0137,
    "one small filter": normal(1, 1, 3, 3),
}


def convolution(weights):
    X = te.placeholder((1, 64, 28, 28), name="X")
    return [X, te.ops.conv(X, np.float32(weights), padding=1)]


def windows(x):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    return np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))


def counts(mask):
    return np.repeat(windows(mask).sum(axis=(1, 4, 5))[:, None], 64, axis=1)


MASK = np.float32(np.broadcast_to(normal(28, 28) > 1.6, (1, 64, 28, 28)))


@pytest.mark.parametrize("name", [*DESIGNED, *LEARNED])
def test_designed_weights_are_told_from_learned_ones(name):
    assert expects_exact_results((DESIGNED | LEARNED)[name]) == (name in DESIGNED)


def test_counts_are_exact_even_where_winograd_has_won_on_other_weights():
    learned = convolution(LEARNED["float32"])
    assert "winograd" in tuner.tune(learned, trials=2).choices[0].tactic_name
    ones = convolution(DESIGNED["ones"])
    for kernel in (tuner.build(ones), tuner.tune(ones, trials=2), tuner.build(ones)):
        assert_same(kernel(MASK), counts(MASK))
    assert "winograd" in tuner.build(learned, require_record=True).choices[0].tactic_name


def test_winograd_can_be_asked_for_and_says_how_to_turn_it_off():
    kernel = tuner.build(convolution(DESIGNED["ones"]), algorithms=["direct", "winograd"])
    assert "winograd" in kernel.choices[0].tactic_name
    assert "largest input of each tile" in kernel.schedule
    assert 'algorithms="direct"' in kernel.schedule


def test_layers_that_differ_only_in_their_weights_choose_apart():
    text = """(float[1, 64, 28, 28] x) => (float[?, ?, ?, ?] a, float[?, ?, ?, ?] b) {
        a = Conv<pads=[1, 1, 1, 1]>(x, learned) b = Conv<pads=[1, 1, 1, 1]>(x, ones) }"""
    model = model_of(text, learned=LEARNED["float32"], ones=np.ones(SHAPE, "float32"))
    engine = tuner.compile_model(model)
    assert_same(engine.run([MASK])[1], counts(MASK))
    assert "winograd" in next(x.tactic for x in engine.layers if x.name == "a")
    assert "--algorithms direct" in engine.explain()


@pytest.mark.parametrize(("tactic", "bound"), [(2, 3e-6), (3, 2e-7)])
def test_the_error_is_in_proportion_to_the_largest_input_of_a_tile(tactic, bound):
    weights, X = normal(4, 8, 3, 3), te.placeholder((1, 8, 24, 24))
    kernel = build([X], te.with_tactics(te.ops.conv(X, weights, padding=1), [tactic]))
    x = normal(*X.shape)
    x[0, :, 5, 6] = 1e9
    error = abs(kernel(x) - np.einsum("nchwuv,ocuv->nohw", windows(np.float64(x)), weights))
    error /= abs(weights).sum(axis=(1, 2, 3))[:, None, None]
    assert error.max() <= bound * 1e9
    assert error[..., 12:, :].max() <= bound * abs(x[..., 11:, :]).max()


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_an_image_of_any_size_gets_winograd(layout):
    extents = {"N": 1, "C": 64, "H": te.var("height"), "W": te.var("width")}
    X = te.placeholder([extents[letter] for letter in layout], name="X")
    Y = te.ops.conv(X, LEARNED["float32"], padding=1, layout=layout)
    kernel, order = tuner.build([X, Y], algorithms="winograd"), ["NCHW".index(x) for x in layout]
    assert "winograd" in kernel.choices[0].tactic_name
    for height, width in [(1, 1), (6, 3), (9, 70)]:
        x = normal(1, 64, height, width)
        want = np.einsum("nchwrs,ocrs->nohw", windows(x), LEARNED["float32"], optimize=True)
        got = kernel(x.transpose(order).copy())
        assert np.abs(got - want.transpose(order)).max() < 2e-5 * np.abs(want).max()
