"""Jobs that read each input a few times at most, and so are paced by the caches."""

from __future__ import annotations

import functools

import numpy as np

from benchmarks.lazy import F, te, torch
from benchmarks.method import Array
from benchmarks.workloads.base import Workload, ints, normal


def max_pool3d(c: int, d: int, h: int, w: int, k: int, stride: int) -> Workload:
    pad, sizes = k // 2, (d, h, w)
    pooled = [(size + 2 * pad - k) // stride + 1 for size in sizes]

    def separable(x: Array) -> Array:
        x = np.pad(x, [(0, 0)] * 2 + [(pad, pad)] * 3, constant_values=-np.inf)
        for axis, size in enumerate(pooled, start=2):
            whole = [slice(None)] * axis
            taps = (x[*whole, tap : tap + size * stride : stride] for tap in range(k))
            x = functools.reduce(np.maximum, taps)
        return np.ascontiguousarray(x)

    window = f"kernel_shape={[k] * 3}, strides={[stride] * 3}, pads={[pad] * 6}"
    return Workload(
        inputs={"x": normal(1, c, d, h, w)},
        formula=lambda X: te.ops.max_pool(X, k, strides=stride, padding=pad),
        numpy=lambda x: {"separable": lambda: separable(x)},
        pytorch=lambda x: {
            "eager": lambda: F.max_pool3d(x, k, stride, pad),
            "oneDNN": lambda: F.max_pool3d(x.to_mkldnn(), k, stride, pad).to_dense(),
        },
        onnx={"MaxPool": f"y = MaxPool<{window}>(x)"},
    )


def trilinear(c: int, d: int, h: int, w: int, scale: int) -> Workload:
    """NCDHW, with half_pixel coordinates."""

    def separable(x: Array) -> Array:
        for axis in (4, 3, 2):
            last = x.shape[axis] - 1
            at = np.clip((np.arange(x.shape[axis] * scale) + 0.5) / scale - 0.5, 0, last)
            below = at.astype(int)
            share = (at - below).astype(x.dtype).reshape(-1, *[1] * (4 - axis))
            low, x = x.take(below, axis), x.take(np.minimum(below + 1, last), axis)
            x -= low
            x *= share
            x += low
        return x

    return Workload(
        inputs={"x": normal(1, c, d, h, w)},
        formula=lambda X: te.ops.resize(X, scales=scale, mode="linear"),
        numpy=lambda x: {"separable": lambda: separable(x)},
        pytorch=lambda x: {"eager": lambda: F.interpolate(x, None, scale, "trilinear")},
        onnx={
            "Resize": f"""scales = Constant<value_floats={[1.0, 1.0, *[float(scale)] * 3]}>()
                y = Resize<mode="linear">(x, , scales)"""
        },
    )


def depth_to_space(h: int, w: int, c: int, block: int) -> Workload:
    """NHWC, in DCR order."""
    depth, rest = divmod(c, block * block)
    if rest:
        raise ValueError(f"c={c} must be a multiple of block², which is {block * block}")
    split, shape = [h, w, block, block * depth], [1, h * block, w * block, depth]

    def runs(x: Array) -> Array:
        # As one opaque element, a contiguous run moves without an inner loop.
        opaque = x.reshape(split).view(f"V{block * depth * x.itemsize}")
        return opaque.swapaxes(1, 2).copy().view(x.dtype).reshape(shape)

    return Workload(
        inputs={"x": normal(1, h, w, c)},
        formula=lambda X: te.ops.depth_to_space(X, block, layout="NHWC"),
        numpy=lambda x: {
            "transpose": lambda: x.reshape(split).swapaxes(1, 2).copy().reshape(shape),
            "runs": lambda: runs(x),
        },
        pytorch=lambda x: {"eager": lambda: x.view(split).swapaxes(1, 2).contiguous().view(shape)},
        onnx={
            "DepthToSpace": f"""t = Transpose<perm=[0, 3, 1, 2]>(x)
                s = DepthToSpace<blocksize={block}>(t) y = Transpose<perm=[0, 2, 3, 1]>(s)""",
            "Transpose": f"""{ints(split=split, shape=shape)} s = Reshape(x, split)
                t = Transpose<perm=[0, 2, 1, 3]>(s) y = Reshape(t, shape)""",
        },
    )


def softmax(m: int, n: int) -> Workload:
    def in_place(x: Array) -> Array:
        y: Array = x - x.max(axis=1, keepdims=True)
        np.exp(y, out=y)
        y /= y.sum(axis=1, keepdims=True)
        return y

    return Workload(
        inputs={"x": normal(m, n)},
        formula=lambda X: te.ops.softmax(X),
        numpy=lambda x: {"in place": lambda: in_place(x)},
        pytorch=lambda x: {"eager": lambda: torch.softmax(x, 1)},
        onnx={"Softmax": "y = Softmax(x)"},
    )


def layer_norm(m: int, n: int) -> Workload:
    epsilon = 1e-5

    def in_place(x: Array, g: Array, b: Array) -> Array:
        y: Array = x - x.mean(axis=1, keepdims=True)
        y /= np.sqrt(np.vecdot(y, y) / n + epsilon)[:, None]
        y *= g
        y += b
        return y

    return Workload(
        inputs={"x": normal(m, n)},
        constants={"g": normal(n), "b": normal(n)},
        formula=lambda X, G, B: te.ops.layer_norm(X, G, B, epsilon=epsilon),
        numpy=lambda x, g, b: {"in place": lambda: in_place(x, g, b)},
        pytorch=lambda x, g, b: {"eager": lambda: F.layer_norm(x, (n,), g, b, epsilon)},
        onnx={"LayerNormalization": f"y = LayerNormalization<epsilon={epsilon:f}>(x, g, b)"},
    )
