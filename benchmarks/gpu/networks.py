"""ResNet-50 and MiniLM-L6, each written once, for Tilewright's operators or for PyTorch's.

They have the real architectures and random weights, so nothing has to be downloaded or exported.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from benchmarks.lazy import F, torch
from te import ops

# Given a shape, a mean and a spread, it gives the model's next weight.
Weights = Callable[[tuple[int, ...], float, float], Any]

VOCABULARY = 30522


def tilewright_operators() -> SimpleNamespace:
    return SimpleNamespace(
        add=ops.add,
        attention=ops.attention,
        batch_norm=ops.batch_norm,
        conv=lambda x, w, stride, padding: ops.conv(x, w, strides=stride, padding=padding),
        dense=partial(ops.dense, transpose_weights=True),
        embedding=lambda tokens, table: ops.gather(table, tokens),
        gelu=ops.gelu,
        layer_norm=ops.layer_norm,
        max_pool=partial(ops.max_pool, window=3, strides=2, padding=1),
        mean=ops.reduce_mean,
        relu=ops.relu,
        reshape=ops.reshape,
        transpose=ops.transpose,
    )


def pytorch_operators() -> SimpleNamespace:
    return SimpleNamespace(
        add=torch.add,
        attention=F.scaled_dot_product_attention,
        batch_norm=lambda x, scale, bias, *moments: F.batch_norm(x, *moments, scale, bias),
        conv=lambda x, w, stride, padding: F.conv2d(x, w, None, stride, padding),
        dense=F.linear,
        embedding=F.embedding,
        gelu=F.gelu,
        layer_norm=lambda x, scale, bias: F.layer_norm(x, scale.shape, scale, bias),
        max_pool=partial(F.max_pool2d, kernel_size=3, stride=2, padding=1),
        mean=torch.mean,
        relu=torch.relu_,
        reshape=torch.reshape,
        transpose=torch.permute,
    )


def resnet(
    o: Any, weight: Weights, x: Any, blocks: tuple[int, ...] = (3, 4, 6, 3), width: int = 64
) -> Any:
    def normalized(x: Any, filters: int, taps: int, stride: int = 1, gain: float = 1) -> Any:
        shape = filters, x.shape[1], taps, taps
        y = o.conv(x, weight(shape, 0, math.sqrt(2 / math.prod(shape[1:]))), stride, taps // 2)
        return o.batch_norm(y, *(weight((filters,), mean, 0.1) for mean in (gain, 0, 0, 1)))

    x = o.max_pool(o.relu(normalized(x, width, 7, 2)))
    for stage, count in enumerate(blocks):
        for n in range(count):
            filters, stride = width << stage, 2 if stage and not n else 1
            y = o.relu(normalized(o.relu(normalized(x, filters, 1)), filters, 3, stride))
            shortcut = x if n else normalized(x, 4 * filters, 1, stride)
            x = o.relu(o.add(normalized(y, 4 * filters, 1, gain=0.3), shortcut))
    return _dense(o, weight, o.mean(x, (2, 3)), 1000)


def minilm(o: Any, weight: Weights, tokens: Any, layers: int = 6, heads: int = 12) -> Any:
    (batch, length), depth, dense = tokens.shape, 32, partial(_dense, o, weight)
    width, swapped = heads * depth, (0, 2, 1, 3)

    def normalized(x: Any, y: Any) -> Any:
        return o.layer_norm(o.add(x, y), weight((width,), 1, 0.1), weight((width,), 0, 0.1))

    def by_heads(x: Any) -> Any:
        return o.transpose(o.reshape(dense(x, width), (batch, length, heads, depth)), swapped)

    words = o.embedding(tokens, weight((VOCABULARY, width), 0, 1))
    x = normalized(words, weight((length, width), 0, 1))
    for _ in range(layers):
        seen = o.attention(by_heads(x), by_heads(x), by_heads(x))
        x = normalized(x, dense(o.reshape(o.transpose(seen, swapped), tuple(x.shape)), width))
        x = normalized(x, dense(o.gelu(dense(x, 4 * width)), width))
    return x


def _dense(o: Any, weight: Weights, x: Any, outputs: int) -> Any:
    inputs = x.shape[-1]
    return o.dense(x, weight((outputs, inputs), 0, inputs**-0.5), weight((outputs,), 0, 0.1))
