"""The formulas and shapes whose default schedules are counted."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import te
from te import ops


class Input(NamedTuple):
    """Integers that are indices lie `below` a bound. Those that start rows are sorted."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    below: int | None = None
    starts_rows: bool = False

    def array(self, random: np.random.Generator) -> np.ndarray:
        if self.below is None:
            return random.random(self.shape, np.float32).astype(self.dtype)
        values = random.integers(self.below, size=self.shape, dtype=self.dtype)
        return np.sort(values) if self.starts_rows else values


class Case:
    def __init__(self, formula: Callable[..., Any], *inputs: Input | tuple[int, ...]) -> None:
        self.formula = formula
        self.inputs = [x if isinstance(x, Input) else Input(x) for x in inputs]

    def args(self) -> list[te.Tensor]:
        inputs = [te.placeholder(x.shape, x.dtype, f"x{n}") for n, x in enumerate(self.inputs)]
        outputs = self.formula(*inputs)
        return [*inputs, *([outputs] if isinstance(outputs, te.Tensor) else outputs)]

    def arrays(self) -> list[np.ndarray]:
        """None, unless addresses depend on them."""
        random, has_indices = np.random.default_rng(0), any(x.below for x in self.inputs)
        return [x.array(random) for x in self.inputs if has_indices]


def half(*shape: int) -> Input:
    return Input(shape, "float16")


def weights(*shape: int) -> te.Tensor:
    return te.constant(np.ones(shape, "float32"))


def backward(formula: Callable[..., te.Tensor], *wanted: int) -> Callable[..., Any]:
    """The gradients for some of a formula's inputs, from that of its result, which comes last."""

    def gradients(*inputs: te.Tensor) -> Any:
        return te.gradient(formula(*inputs[:-1]), [inputs[n] for n in wanted], head=inputs[-1])

    return gradients


def total(axis: Any = None) -> Callable[[te.Tensor], te.Tensor]:
    return lambda x: ops.reduce_sum(x, axis)


def permuted(*order: int) -> Callable[[te.Tensor], te.Tensor]:
    return lambda x: te.compute(
        [x.shape[n] for n in order], lambda *i: x[tuple(i[order.index(n)] for n in range(x.ndim))]
    )


def convolution(layout: str, **options: Any) -> Callable[..., te.Tensor]:
    return lambda x, w: ops.conv(x, w, padding=w.shape[-1] // 2, layout=layout, **options)


def constant_filter(layout: str, *shape: int, **options: Any) -> Callable[..., te.Tensor]:
    return lambda x: ops.relu(convolution(layout, **options)(x, weights(*shape)))


def variance(axes: Any) -> Callable[[te.Tensor], te.Tensor]:
    def formula(x: te.Tensor) -> te.Tensor:
        centred = ops.subtract(x, ops.reduce_mean(x, axes, keepdims=True))
        return ops.reduce_mean(ops.multiply(centred, centred), axes)

    return formula


def cross_entropy(x: te.Tensor, labels: te.Tensor) -> te.Tensor:
    scores = ops.log_softmax(x)
    return te.compute(labels.shape, lambda i: -scores[i, labels[i]])


def attention_by_parts(scores: te.Tensor, values: te.Tensor) -> te.Tensor:
    return ops.matmul(ops.softmax(scores), values)


def histogram(bins: int) -> Callable[[te.Tensor], te.Tensor]:
    zeros = te.constant(np.zeros(bins, "int32"))
    return lambda x: te.scatter(zeros, x.shape, lambda k: ((x[k],), 1), reduce=te.sum)


def scattered_rows(reduce: Any) -> Callable[..., te.Tensor]:
    return lambda base, rows, v: te.scatter(
        base, v.shape, lambda k, j: ((rows[k], j), v[k, j]), reduce
    )


def segment_sum(starts: te.Tensor, v: te.Tensor) -> te.Tensor:
    def element(i: Any, *j: Any) -> Any:
        k = te.reduce_axis((starts[i], starts[i + 1]))
        return te.sum(v[(k, *j)], axis=k)

    return te.compute((starts.shape[0] - 1, *v.shape[1:]), element)


def sparse_product(starts: te.Tensor, columns: te.Tensor, v: te.Tensor, x: te.Tensor) -> te.Tensor:
    def element(i: Any, *j: Any) -> Any:
        k = te.reduce_axis((starts[i], starts[i + 1]))
        return te.sum(v[k] * x[(columns[k], *j)], axis=k)

    return te.compute((starts.shape[0] - 1, *x.shape[1:]), element)


def indices(count: int, below: int) -> Input:
    return Input((count,), "int32", below)


def starts(rows: int, terms: int) -> Input:
    return Input((rows + 1,), "int32", terms + 1, starts_rows=True)


def sparse(rows: int, terms: int) -> tuple[Input, ...]:
    return starts(rows, terms), indices(terms, rows), Input((terms,))


def recurrence(axis: int) -> Callable[..., te.Tensor]:
    """h = a·h + b, along an axis."""

    def formula(a: te.Tensor, b: te.Tensor) -> te.Tensor:
        def step(*i: Any) -> Any:
            before = tuple(x - 1 if n == axis else x for n, x in enumerate(i))
            return a[before] * state[before] + b[before]

        def with_rows(count: int) -> list[int]:
            return [count if n == axis else x for n, x in enumerate(a.shape)]

        state = te.placeholder(with_rows(a.shape[axis] + 1))
        first = te.compute(with_rows(1), lambda *_: 0.0)
        h = te.scan(first, te.compute(state.shape, step), state, axis=axis)
        return te.compute(a.shape, lambda *i: h[tuple(x + int(n == axis) for n, x in enumerate(i))])

    return formula


CASES = {
    # Elementwise, and moving data.
    "add": Case(ops.add, (1 << 24,), (1 << 24,)),
    "bias-gelu, odd": Case(lambda x, b: ops.gelu(ops.add(x, b)), (4099, 1001), (1001,)),
    "cast bytes": Case(lambda x: ops.cast(x, "float16"), Input((8, 1080, 1920, 3), "uint8")),
    "transpose": Case(permuted(1, 0), (4096, 4096)),
    "transpose f16, odd": Case(permuted(1, 0), half(3001, 5003)),
    "nchw to nhwc": Case(permuted(0, 2, 3, 1), (32, 64, 56, 56)),
    "nhwc to nchw, 3": Case(permuted(0, 3, 1, 2), (16, 512, 512, 3)),
    "add transposed": Case(lambda a, b: ops.add(a, permuted(1, 0)(b)), (2048, 3072), (3072, 2048)),
    "depth-to-space": Case(lambda x: ops.depth_to_space(x, 4, layout="NHWC"), (4, 270, 480, 48)),
    "append to cache": Case(lambda *x: ops.concat(x, 2), half(4, 8, 2047, 128), half(4, 8, 1, 128)),
    "embedding": Case(ops.gather, (32000, 768), indices(8192, 32000)),
    # Reductions.
    "sum": Case(total(), (1 << 26,)),
    "dot, odd": Case(lambda a, b: total()(ops.multiply(a, b)), (10_000_019,), (10_000_019,)),
    "argmax": Case(lambda x: ops.argmax(x, 1), (4, 1 << 22)),
    "row sums": Case(total(1), (4096, 4096)),
    "short row sums": Case(total(1), (1 << 20, 12)),
    "column sums": Case(total(0), (65536, 256)),
    "3 column sums": Case(total(0), (1 << 22, 3)),
    "channel variance": Case(variance((0, 2, 3)), (32, 64, 56, 56)),
    "global pool": Case(ops.global_average_pool, (64, 2048, 7, 7)),
    "gemv": Case(ops.matmul, (4096, 11008), (11008,)),
    "vector-matrix": Case(ops.matmul, (1, 4096), (4096, 4096)),
    # Rows.
    "softmax": Case(ops.softmax, (16384, 1024)),
    "softmax, long": Case(ops.softmax, (8, 1 << 19)),
    "softmax, columns": Case(lambda x: ops.softmax(x, 1), (16, 21, 256, 256)),
    "layer norm": Case(ops.layer_norm, (8192, 768), (768,), (768,)),
    "rms norm f16": Case(ops.rms_norm, half(4096, 4096), half(4096)),
    "row variance": Case(variance(1), (8192, 1000)),
    "cross entropy": Case(cross_entropy, (2048, 32000), indices(2048, 32000)),
    "softmax, product": Case(attention_by_parts, (48, 512, 512), (48, 512, 64)),
    "norm, product": Case(
        lambda x, g, w: ops.matmul(ops.layer_norm(x, g, g), w), (4096, 1024), (1024,), (1024, 256)
    ),
    # Products and windows.
    "matmul": Case(ops.matmul, (2048, 2048), (2048, 2048)),
    "deep matmul": Case(ops.matmul, (128, 65536), (65536, 128)),
    "deep matmul f16": Case(ops.matmul, half(256, 32768), half(32768, 256)),
    "conv nhwc": Case(constant_filter("NHWC", 64, 64, 3, 3), (16, 56, 56, 64)),
    "conv, small image": Case(constant_filter("NHWC", 512, 512, 3, 3), (1, 7, 7, 512)),
    "depthwise": Case(constant_filter("NHWC", 96, 1, 3, 3, groups=96), (16, 112, 112, 96)),
    "max pool nchw": Case(lambda x: ops.max_pool(x, 3, strides=2, padding=1), (32, 64, 112, 112)),
    "bilinear": Case(lambda x: ops.resize(x, scales=2, mode="linear"), (8, 32, 128, 128)),
    # Scatters, ragged rows and scans.
    "histogram": Case(histogram(256), Input((1 << 24,), "uint8", 256)),
    "scatter-add": Case(scattered_rows(te.sum), (8192, 128), indices(65536, 8192), (65536, 128)),
    "scatter rows": Case(scattered_rows(None), (32768, 256), indices(16384, 32768), (16384, 256)),
    "segment sums": Case(segment_sum, starts(16384, 1 << 22), (1 << 22,)),
    "spmv": Case(sparse_product, *sparse(1 << 17, 1 << 22), (1 << 17,)),
    "spmm": Case(sparse_product, *sparse(16384, 1 << 18), (16384, 128)),
    "cumsum": Case(ops.cumsum, (1 << 24,)),
    "cumsum, rows": Case(ops.cumsum, (256, 16384)),
    "cumsum, columns": Case(lambda x: ops.cumsum(x, 0), (256, 65536)),
    "recurrence": Case(recurrence(1), (16, 512, 2048), (16, 512, 2048)),
    "recurrence, rows": Case(recurrence(1), (32768, 256), (32768, 256)),
    # Gradients.
    "dense, backward": Case(
        backward(lambda x, w, b: ops.add(ops.matmul(x, w), b), 1, 2),
        *[(32768, 256), (256, 256), (256,), (32768, 256)],
    ),
    "layer norm, backward": Case(
        backward(ops.layer_norm, 0, 1, 2), (8192, 768), (768,), (768,), (8192, 768)
    ),
    "softmax, backward": Case(backward(ops.softmax, 0), (16384, 512), (16384, 512)),
    "conv, backward": Case(
        backward(convolution("NHWC"), 1), (32, 28, 28, 64), (64, 64, 3, 3), (32, 28, 28, 64)
    ),
    "embedding, backward": Case(
        backward(ops.gather, 0), (32000, 256), indices(16384, 32000), (16384, 256)
    ),
}
