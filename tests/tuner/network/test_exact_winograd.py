"""Winograd's algorithm on integers, whose sums wrap around on the way to an exact result."""

import numpy as np
import pytest

import te
import tuner
from tests.helpers import assert_same
from tuner.network.graph.integers import integer_conv


def direct(x, weights, x_zero, w_zero, **geometry):
    operands = x.astype(float) - x_zero, weights.astype(float) - w_zero
    return te.evaluate(te.ops.conv(*operands, **geometry)).astype("int32")


@pytest.mark.parametrize(
    ("tactic", "image", "window", "geometry"),
    [
        (2, (9, 14), (3, 3), {"padding": 1}),
        (3, (7, 6), (3, 3), {"padding": (0, 2, 1, 0)}),
        (3, (8, 8), (2, 2), {}),
        (3, (11, 9), (4, 4), {"strides": 2, "padding": 1}),
        (2, (30,), (3,), {"padding": 1}),
        (2, (4, 6, 6), (2, 3, 3), {"padding": 1}),
    ],
)
def test_every_tactic_is_exact_where_the_transforms_are_largest(tactic, image, window, geometry):
    random = np.random.default_rng(0)
    x = random.choice(np.uint8([0, 255]), (2, 5, *image))
    weights = random.choice(np.int8([-128, 127]), (20, 5, *window))
    for zeros in [(0, 127), (255, -128)]:
        y = integer_conv(x, weights, *zeros, sum_bits=26, **geometry)
        assert_same(
            te.evaluate(te.with_tactics(y, [tactic])), direct(x, weights, *zeros, **geometry)
        )


def test_only_weights_whose_sums_leave_room_get_the_longer_tile():
    """The two layers differ only in their weights, whose sums just fit 26 bits and just do not."""
    X = te.placeholder((1, 128, 16, 16), "uint8")
    filters = [np.full((64, 128, 3, 3), value, "int8") for value in (-114, -115)]
    outputs = [integer_conv(X, weights, padding=1) for weights in filters]
    engine = tuner.compile_model([X, *outputs], algorithms="winograd")
    tactics = [layer.tactic for layer in engine.layers if layer.tactic]
    assert tactics == ["exact F(4, 3)", "exact F(2, 3)"]
    x = np.full(X.shape, 255, "uint8")
    x[..., 8:] = np.random.default_rng(0).integers(0, 256, (1, 128, 16, 8))
    for got, weights in zip(engine.run([x]), filters, strict=True):
        assert_same(got, direct(x, weights, 0, 0, padding=1))
