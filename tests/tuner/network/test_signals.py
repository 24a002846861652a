"""Fourier transforms against NumPy's and ONNX Runtime's, and random numbers against their laws."""

import math

import numpy as np
import pytest

import te
import tuner
from tests.te.ops.common import assert_close
from tests.tuner.network.common import assert_agrees, model_of, normal


def transform(shape, attributes="", length=None):
    operand, given = ('""', {}) if length is None else ("n", {"n": np.int64(length)})
    text = (
        f"(float{shape} x) => (float[?, ?, ?, ?] y) {{ y = DFT{attributes}(x, {operand}, axis) }}"
    )
    return model_of(text, 20, axis=np.int64(1), **given)


def as_complex(x):
    return x.astype(float).view(complex) if x.shape[-1] == 2 else x.astype(float)


def as_parts(x):
    return np.concatenate([x.real, x.imag][: 1 + np.iscomplexobj(x)], -1, dtype="float32")


@pytest.mark.parametrize(
    "given, length, parts, attributes, function",
    [
        (1, None, 2, "", np.fft.fft),
        (50, 37 * 3, 2, "", np.fft.fft),  # padded, with a large prime factor
        (521, None, 2, "<inverse=1>", np.fft.ifft),  # a prime that is too long for a matrix
        (2100, 2048, 1, "<onesided=1>", np.fft.rfft),  # cut, and split twice
        (21, None, 2, "<inverse=1, onesided=1>", np.fft.irfft),
        (4, 9, 2, "<inverse=1, onesided=1>", np.fft.irfft),
    ],
)
def test_transforms_agree_with_numpy(given, length, parts, attributes, function):
    x = normal(2, given, 3, parts)
    [y] = tuner.compile_model(transform(list(x.shape), attributes, length)).run([x])
    assert_close(y, as_parts(function(as_complex(x), length, axis=1)), 1e-6)


def test_a_transform_of_any_length():
    model = transform("[2, L, 3, 1]", "<onesided=1>")
    engine = tuner.compile_model(model, profiles=[{"L": (1, 16, 64)}])
    for length in (1, 12, 35):
        assert_agrees(engine, model, {"x": normal(2, length, 3, 1)})


def test_a_mel_spectrogram_of_any_length():
    model = model_of(
        """(float[2, L, 1] x) => (float[?, ?, ?] y, float[?, ?] mel) {
            w = HannWindow(n) s = STFT(x, step, w) power = ReduceSumSquare<keepdims=0>(s, last)
            mel = MelWeightMatrix(bands, n, rate, low, high) y = MatMul(power, mel)
        }""",
        n=80,
        step=30,
        last=[-1],
        bands=20,
        rate=16000,
        low=np.float32(20),
        high=np.float32(8000),
    )
    engine = tuner.compile_model(model, profiles=[{"L": (80, 400, 1000)}])
    for length in (80, 333):
        assert_agrees(engine, model, {"x": normal(2, length, 1)}, 1e-4)


def test_half_a_spectrum_needs_a_real_signal():
    with pytest.raises(te.TilewrightError, match="last extent of 'x' is 2, expected 1"):
        tuner.compile_model(transform([1, 4, 1, 2], "<onesided=1>"))


COUNT = 40_000


def drawn(node, x, result="float"):
    kind = {"float32": "float", "float64": "double"}.get(x.dtype.name, x.dtype.name)
    model = model_of(f"({kind}[N, {x.shape[1]}] x) => ({result}[?, ?] y) {{ y = {node} }}")
    return tuner.compile_model(model, profiles=[{"N": (1, 100, 1000)}]).run([x])[0]


@pytest.mark.parametrize(
    "node, result, law",
    [
        ("RandomUniformLike<seed=1.0, low=2.0, high=6.0>(x)", "float", lambda v: (v - 2) / 4),
        ("RandomUniform<seed=2.0, shape=[200, 200], dtype=11>()", "double", lambda v: v),
        (
            "RandomNormalLike<seed=3.0, mean=1.0, scale=2.0>(x)",
            "float",
            lambda v: (1 + math.erf((v - 1) / 8**0.5)) / 2,
        ),
        (
            "RandomNormal<seed=4.0, shape=[200, 200], dtype=10>()",
            "float16",
            lambda v: (1 + math.erf(v / 2**0.5)) / 2,
        ),
    ],
)
def test_numbers_follow_their_distribution_and_not_their_neighbours(node, result, law):
    y = drawn(node, np.zeros((200, 200), "float32"), result).astype(float)
    # Kolmogorov and Smirnov's test, at a level of 0.1%.
    shares = np.array([law(v) for v in np.sort(y, None)])
    assert np.abs(shares - np.arange(COUNT) / COUNT).max() < 1.95 / COUNT**0.5
    for axis in range(2):
        assert abs(np.corrcoef(y.ravel(), np.roll(y, 1, axis).ravel())[0, 1]) < 4 / COUNT**0.5


def test_only_equal_seeds_give_equal_numbers():
    model = model_of(
        """(float16[64] x) => (float16[64] a, float16[64] b, float16[64] c, float16[64] d) {
            a = RandomNormalLike<seed=0.0>(x) b = RandomNormalLike<seed=0.5>(x)
            c = RandomNormalLike(x) d = RandomNormalLike(x)
        }"""
    )
    first, second = (tuner.compile_model(model).run([np.zeros(64, "float16")]) for _ in range(2))
    assert np.array_equal(first[:2], second[:2])
    assert len({x.tobytes() for x in (*first, *second)}) == 6


def test_outcomes_have_their_probabilities():
    chances = np.array([0, 0.1, 0.9, 1], "float32")
    y = drawn("Bernoulli<seed=1.0, dtype=9>(x)", np.tile(chances, (1000, 10)), "bool")
    assert np.allclose(y.reshape(-1, 4).mean(0), chances, rtol=0.1, atol=0)
    logits = np.array([[-np.inf, 3, 3 + math.log(3)], [0, -np.inf, 0]], "float32")
    y = drawn("Multinomial<seed=1.0, sample_size=5000>(x)", logits, "int32")
    shares = [np.bincount(row, minlength=3) / 5000 for row in y]
    assert np.allclose(shares, [[0, 0.25, 0.75], [0.5, 0, 0.5]], rtol=0.08, atol=0)
