"""No rewrite, fusion or format plan changes an answer. `--sweep N` draws N times as many graphs."""

import contextlib
import functools
import random
from collections import Counter

import numpy as np

import te
import tuner
from te import ops
from te.lang.formats import formats_of_rank
from tests.te.ops.common import assert_close
from tests.tuner.network.graph.common import arrays_for, declared_again
from tuner.network.graph.graph import ModelGraph
from tuner.network.graph.rewrites import PHASES, rewrite
from tuner.network.prices import LayerPrices

SWAP = (1, 0, 2, 3)
QUANTIZATIONS = ops.Quantization(0.25, 100), ops.Quantization(0.5, 128)


class Draft:
    """Each step takes a float32 image and gives one. Those in `EXACT` round nothing."""

    def __init__(self, seed):
        self.rng, self.data = random.Random(seed), np.random.default_rng(seed)
        shape = [self.rng.choice(x) for x in ((1, 1, 2), (1, 4, 8, 12), (1, 4, 6), (2, 5, 8))]
        self.tensors = [te.placeholder(shape, name="X")]

    def weights(self, *shape):
        return self.data.standard_normal(shape, "float32") / 3

    def permute(self, x):
        return self.rng.choice((ops.transpose, ops.permute))(x, self.rng.sample(range(4), 4))

    def there_and_back(self, x):
        order = self.rng.sample(range(4), 4)
        inside = ops.transpose(x, order)
        return ops.permute(ops.maximum(inside, self.weights(inside.shape[-1])), order)

    def reshape(self, x):
        return ops.reshape(ops.reshape(x, -1), self.rng.sample(x.shape, 4))

    def blocks(self, x):
        return ops.batch_to_space(ops.transpose(x, SWAP), 2, self.rng.choice((0, 0, (1, 0, 0, 1))))

    def slice(self, x):
        return ops.slice(x, None, None, self.rng.randrange(4), self.rng.choice((2, -1)))

    def concat(self, x):
        return ops.concat([x, self._like(x)], self.rng.randrange(4))

    def join(self, x):
        return ops.maximum(x, self._like(x))

    def clip(self, x):
        return ops.minimum(ops.maximum(x, -1), np.float32(1.5))

    def max_pool(self, x):
        return ops.max_pool(self._padded(x, -np.inf), 3, strides=self.rng.choice((1, 2)))

    def quantized_move(self, x):
        first, second = self.rng.choices(QUANTIZATIONS, k=2)
        move = self.rng.choice((self.permute, self.slice, self.blocks))
        moved = move(ops.dequantize(ops.quantize(x, first), first))
        return ops.dequantize(ops.quantize(moved, second), second)

    def quantized_conv(self, x):
        """Scales are powers of two, so that floats are exact too."""
        first, last = self.rng.choice(QUANTIZATIONS), ops.Quantization(2, self.rng.choice((0, 9)))
        filters, size = self.rng.choice((1, 4, 6)), self.rng.choice((1, 3))
        values = np.random.default_rng(size).integers(-9, 9, (filters, x.shape[1], size, size))
        weights = ops.dequantize(values.astype("int8"), ops.Quantization(0.5))
        addends = values[:, 0, 0, 0].astype("int32")
        bias = ops.dequantize(addends, ops.Quantization(0.5 * first.scales[0]))
        y = ops.conv(ops.dequantize(ops.quantize(x, first), first), weights, bias, padding=1)
        return ops.dequantize(ops.quantize(ops.relu(y), last), last)

    def halves(self, x):
        return ops.cast(ops.cast(ops.cast(ops.cast(x, "float16"), "float32"), "float16"), "float32")

    def conv(self, x):
        groups, taps = self.rng.choice((1, 1, x.shape[1])), self.rng.choice((1, 3))
        filters = self.weights(x.shape[1] if groups > 1 else 8, x.shape[1] // groups, taps, taps)
        y = ops.conv(self._padded(x, 0), filters, groups=groups)
        scale, bias, mean = self.weights(3, y.shape[1])
        return ops.relu(ops.batch_norm(y, scale, bias, mean, 1 + scale**2))

    def average_pool(self, x):
        return ops.average_pool(self._padded(x, 0), 2, padding=self.rng.choice((0, 0, 1)))

    def resize(self, x):
        return ops.resize(x, scales=(1.5, 1), mode="linear")

    def gate(self, x):
        return ops.multiply(x, ops.sigmoid(ops.global_average_pool(x)))

    def residual(self, x):
        return ops.add(x, self._like(x))

    def softmax(self, x):
        axis = self.rng.randrange(4)
        powers = ops.exp(ops.subtract(x, ops.reduce_max(x, axis, keepdims=True)))
        return ops.divide(powers, ops.reduce_sum(powers, axis, keepdims=True))

    def tempered(self, x):
        return self.rng.choice((ops.erf, ops.softmax))(ops.divide(x, np.float32(3)))

    def scores(self, x):
        keys = ops.transpose(self._like(x), (0, 1, 3, 2))
        return ops.matmul(x, ops.multiply(keys, np.float32(0.125)))

    def _like(self, x):
        return self.rng.choice([y for y in self.tensors if y.shape == x.shape])

    def _padded(self, x, value):
        return ops.pad(x, [0, 0, 1, self.rng.choice((1, 2))], value=value)


MOVES = "permute permute there_and_back reshape blocks slice concat join clip max_pool"
EXACT = [*MOVES.split(), "quantized_move", "quantized_conv", "halves"]
INEXACT = [*MOVES.split(), *["conv"] * 4, "average_pool", "resize", "gate", "residual", "softmax"]
INEXACT += ["tempered", "scores"]


def draw(seed):
    """Outputs, and the tolerance for them."""
    draft = Draft(seed)
    rng, tensors, steps = draft.rng, draft.tensors, INEXACT if seed % 2 else EXACT
    while len(tensors) < 8:
        source = tensors[-1] if rng.random() < 0.8 else rng.choice(tensors)
        with contextlib.suppress(te.OperatorError):
            if 0 < np.prod((result := getattr(draft, rng.choice(steps))(source)).shape) < 5000:
                tensors.append(result)
    return [tensors[-1], *(x for x in tensors[1:-1] if rng.random() < 0.2)], 2e-4 * (seed % 2)


def test_rewrites_never_change_an_answer(request):
    fired = Counter()
    for seed in range(150 * request.config.getoption("--sweep")):
        outputs, tolerance = draw(seed)
        arrays, graph = arrays_for(outputs, seed), ModelGraph(outputs)
        fired.update(step.rule for step in rewrite(graph))
        pairs = te.evaluate(declared_again(graph), arrays), te.evaluate(outputs, arrays)
        for got, want in zip(*pairs, strict=True):
            assert_close(got, want, tolerance, f"seed {seed}")
    rules = {rule.__name__.replace("_", " ") for phase in PHASES for rule in phase.rules}
    rare = {rule for rule in rules if fired[rule] < 3}
    undrawn = {"fold permute into constant", "recognize log softmax", "split wide concat"}
    assert rare <= undrawn | {"open quantized conv", "turn transposed convolution"}


def test_engines_agree_with_the_evaluator_whatever_formats_are_planned(request, monkeypatch):
    """With random times, the plan takes formats and reformats that no estimate would favour."""
    rng, reformats, formats = random.Random(0), 0, Counter()
    seconds, drawn = LayerPrices.seconds, functools.cache(lambda *_: rng.random() ** 3 / 1e5)
    monkeypatch.setattr(
        LayerPrices, "seconds", lambda own, *rest: {x: drawn(own, x) for x in seconds(own, *rest)}
    )
    for seed in range(1000, 1000 + 14 * request.config.getoption("--sweep")):
        (outputs, tolerance), _ = draw(seed), rng.seed(seed)
        [(X, x)] = arrays_for(outputs, seed).items()
        boundary = {tensor: rng.sample(formats_of_rank(4), 1) for tensor in (X, outputs[0])}
        engine = tuner.compile_model([X, *outputs], formats=boundary)
        results = zip(engine.outputs, engine.run([engine.inputs[0].pack(x)]), strict=True)
        for (parameter, got), want in zip(results, te.evaluate(outputs, {X: x}), strict=True):
            assert_close(parameter.unpack(got), want, tolerance, f"seed {seed}")
        reformats += len(engine.reformats)
        formats.update(name for layer in engine.layers for name in layer.output_formats)
    assert reformats >= 3 and formats["HWC"] >= 3
