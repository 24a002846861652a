"""The workloads: each a function of its sizes that states one job for every contender."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.lazy import F, te, torch
from benchmarks.method import Array, Call, aligned_empty

Forms = dict[str, Call]
"""The ways in which one library can do a job, by name. All are timed and the fastest counts."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One job. Each function takes the inputs, then the constants, as its own kind of tensor.

    `numpy` and `pytorch` may repack constants before they return their forms, but never inputs.
    """

    inputs: dict[str, Array]
    constants: dict[str, Array] = field(default_factory=dict)
    formula: Callable[..., te.Tensor]
    numpy: Callable[..., Forms] | None
    pytorch: Callable[..., Forms]
    onnx: dict[str, str]
    """Equivalent graphs by name: nodes in ONNX's text syntax, which end by defining `y`."""
    reference: Callable[..., Array] | None = None
    """Needed only where NumPy is not a contender."""
    flops: int | None = None
    """Given only where multiply-adds set the pace."""

    @property
    def arrays(self) -> list[Array]:
        return [*self.inputs.values(), *self.constants.values()]

    def expected(self) -> Array:
        """The answer, computed by NumPy in float64."""
        arrays = [array.astype(np.float64) for array in self.arrays]
        if self.reference:
            return self.reference(*arrays)
        assert self.numpy
        return np.asarray(next(iter(self.numpy(*arrays).values()))())


def normal(*shape: int, fan_in: int = 1) -> Array:
    """Random values, scaled so that a sum of `fan_in` products does not drown its bias."""
    array = aligned_empty(shape)
    _random.standard_normal(dtype=np.float32, out=array)
    array *= fan_in**-0.5
    return array


_random = np.random.default_rng(0)


def matmul(m: int, k: int, n: int) -> Workload:
    def formula(A: te.Tensor, B: te.Tensor) -> te.Tensor:
        r = te.reduce_axis((0, k), name="r")
        return te.compute((m, n), lambda i, j: te.sum(A[i, r] * B[r, j], axis=r), name="C")

    def pytorch(a: torch.Tensor, b: torch.Tensor) -> Forms:
        linear = torch.ops.mkldnn._linear_pointwise
        return {"eager": lambda: a @ b, "oneDNN": lambda: linear(a, b.T, None, "none", [], "")}

    return Workload(
        inputs={"a": normal(m, k), "b": normal(k, n)},
        formula=formula,
        numpy=lambda a, b: {"matmul": lambda: a @ b},
        pytorch=pytorch,
        onnx={"MatMul": "y = MatMul(a, b)"},
        flops=2 * m * k * n,
    )


def batch_matmul(batch: int, m: int, k: int, n: int) -> Workload:
    def formula(A: te.Tensor, B: te.Tensor) -> te.Tensor:
        r = te.reduce_axis((0, k), name="r")
        return te.compute(
            (batch, m, n), lambda b, i, j: te.sum(A[b, i, r] * B[b, r, j], axis=r), name="C"
        )

    return Workload(
        inputs={"a": normal(batch, m, k), "b": normal(batch, k, n)},
        formula=formula,
        numpy=lambda a, b: {"matmul": lambda: a @ b},
        pytorch=lambda a, b: {"eager": lambda: torch.bmm(a, b)},
        onnx={"MatMul": "y = MatMul(a, b)"},
        flops=2 * batch * m * k * n,
    )


def dense(m: int, k: int, n: int, gelu: bool = False) -> Workload:
    def activate(v: Any, erf: Callable[[Any], Any]) -> Any:
        return 0.5 * v * (1 + erf(v * math.sqrt(0.5))) if gelu else v

    def formula(X: te.Tensor, W: te.Tensor, B: te.Tensor) -> te.Tensor:
        r = te.reduce_axis((0, k), name="r")
        S = te.compute((m, n), lambda i, j: te.sum(X[i, r] * W[r, j], axis=r), name="S")
        return te.compute((m, n), lambda i, j: activate(S[i, j] + B[j], te.erf), name="Y")

    def numpy(x: Array, w: Array, b: Array) -> Forms:
        columns = np.asfortranarray(w)
        return {"row-major": lambda: x @ w + b, "column-major": lambda: x @ columns + b}

    def pytorch(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor) -> Forms:
        mkl, onednn, columns = torch.ops.mkl, torch.ops.mkldnn, w.T.contiguous()
        finish = F.gelu if gelu else lambda v: v
        fused: Any = ("gelu", [], "none") if gelu else ("none", [], "")
        packed = onednn._reorder_linear_weight(columns, m)
        forms: Forms = {
            "row-major": lambda: finish(torch.addmm(b, x, w)),
            "column-major": lambda: finish(F.linear(x, columns, b)),
            "oneDNN packed": lambda: onednn._linear_pointwise(x, packed, b, *fused),
        }
        if torch.backends.mkl.is_available():  # type: ignore[no-untyped-call]
            panels = mkl._mkl_reorder_linear_weight(columns, m)
            forms["MKL packed"] = lambda: finish(mkl._mkl_linear(x, panels, columns, b, m))
        return forms

    return Workload(
        inputs={"x": normal(m, k)},
        constants={"w": normal(k, n, fan_in=k), "b": normal(n)},
        formula=formula,
        numpy=None if gelu else numpy,  # NumPy has no erf.
        pytorch=pytorch,
        onnx={"Gemm": "s = Gemm(x, w, b) y = Gelu(s)" if gelu else "y = Gemm(x, w, b)"},
        reference=lambda x, w, b: activate(x @ w + b, np.vectorize(math.erf)),
        flops=2 * m * k * n if m > 1 else None,  # One row waits on memory.
    )


def conv(
    h: int,
    w: int,
    c: int,
    o: int | None = None,
    k: int = 3,
    stride: int = 1,
    nchw: bool = False,
    plain: bool = False,
) -> Workload:
    """A k×k convolution from c to o channels, with bias and ReLU. Depthwise without `o`.

    It comes from the operator library, unless it is to be a `plain` formula, which has no tactics.
    """
    depthwise = o is None
    channels, groups, pad = o or c, c if depthwise else 1, k // 2
    oh, ow = ((size + 2 * pad - k) // stride + 1 for size in (h, w))

    def at(n: Any, y: Any, x: Any, z: Any) -> tuple[Any, ...]:
        return (n, z, y, x) if nchw else (n, y, x, z)

    def stage(name: str, shape: tuple[int, ...], body: Callable[..., Any]) -> te.Tensor:
        """Lay out a stage that is written in NHWC."""
        laid_out = (lambda n, z, y, x: body(n, y, x, z)) if nchw else body
        return te.compute(at(*shape), laid_out, name=name)

    def from_library(X: te.Tensor, W: te.Tensor, B: te.Tensor) -> te.Tensor:
        layout = "NCHW" if nchw else "NHWC"
        Y = te.ops.conv(X, W, B, strides=stride, padding=pad, groups=groups, layout=layout)
        return te.ops.relu(Y)

    def formula(X: te.Tensor, W: te.Tensor, B: te.Tensor) -> te.Tensor:
        def padded(n: Any, y: Any, x: Any, z: Any) -> Any:
            inside = te.all(y >= pad, y < h + pad, x >= pad, x < w + pad)
            return te.if_then_else(inside, X[at(n, y - pad, x - pad, z)], 0.0)

        def window_sum(n: Any, y: Any, x: Any, z: Any) -> Any:
            u, v = te.reduce_axis((0, k), name="u"), te.reduce_axis((0, k), name="v")
            row, column = y * stride + u, x * stride + v
            if depthwise:
                return te.sum(P[at(n, row, column, z)] * W[z, 0, u, v], axis=[u, v])
            r = te.reduce_axis((0, c), name="r")
            return te.sum(P[at(n, row, column, r)] * W[z, r, u, v], axis=[u, v, r])

        P = stage("P", (1, h + 2 * pad, w + 2 * pad, c), padded) if pad else X
        shape = (1, oh, ow, channels)
        S = stage("S", shape, window_sum)
        return stage("Y", shape, lambda n, y, x, z: te.max(S[at(n, y, x, z)] + B[z], 0.0))

    def numpy(x: Array, weights: Array, b: Array) -> Forms:
        taps = np.ascontiguousarray(weights.transpose(2, 3, 1, 0))
        # Bands of rows keep the unfolded windows in the cache.
        band = max(1, 2**19 // (ow * k * k * c))

        def im2col() -> Array:
            image = x[0].transpose(1, 2, 0) if nchw else x[0]
            if pad:
                image = np.pad(image, [(pad, pad), (pad, pad), (0, 0)])
            windows = np.lib.stride_tricks.sliding_window_view(image, (k, k, c))
            windows = windows[::stride, ::stride, 0]
            y = np.empty(at(1, oh, ow, channels), x.dtype)
            rows = y[0].transpose(1, 2, 0) if nchw else y[0]
            for top in range(0, oh, band):
                part = windows[top : top + band]
                if depthwise:
                    sums = np.einsum("yxuvc,uvc->yxc", part, taps[:, :, 0])
                else:
                    sums = np.tensordot(part, taps, 3)
                np.maximum(sums + b, 0, out=rows[top : top + band])
            return y

        return {"im2col": im2col}

    def pytorch(x: torch.Tensor, weights: torch.Tensor, b: torch.Tensor) -> Forms:
        def finish(y: torch.Tensor) -> torch.Tensor:
            return (y if nchw else y.permute(0, 2, 3, 1)).contiguous()

        onednn, last = torch.ops.mkldnn, torch.channels_last
        if not nchw:  # A view: this is how PyTorch spells NHWC.
            x, weights = x.permute(0, 3, 1, 2), weights.contiguous(memory_format=last)
        geometry = ([pad] * 2, [stride] * 2, [1, 1], groups)
        packed = onednn._reorder_convolution_weight(weights, *geometry, x.shape)
        return {
            "eager": lambda: finish(F.conv2d(x, weights, b, stride, pad, 1, groups).relu_()),
            "oneDNN packed": lambda: finish(
                onednn._convolution_pointwise(x, packed, b, *geometry, "relu", [], "")
            ),
        }

    node = f"Conv<pads={[pad] * 4}, strides={[stride] * 2}, group={groups}>"
    graphs = {
        "Conv": f"s = {node}(x, w, b) y = Relu(s)"
        if nchw
        else f"""t = Transpose<perm=[0, 3, 1, 2]>(x) s = {node}(t, w, b) r = Relu(s)
                 y = Transpose<perm=[0, 2, 3, 1]>(r)"""
    }
    if k == stride == 1 and not (nchw or depthwise):
        graphs["MatMul"] = f"""{_ints(matrix=[channels, c])} f = Reshape(w, matrix) t = Transpose(f)
                               p = MatMul(x, t) s = Add(p, b) y = Relu(s)"""
    fan_in = k * k * c // groups
    return Workload(
        inputs={"x": normal(*at(1, h, w, c))},
        constants={"w": normal(channels, c // groups, k, k, fan_in=fan_in), "b": normal(channels)},
        formula=formula if plain else from_library,
        numpy=numpy,
        pytorch=pytorch,
        onnx=graphs,
        flops=None if depthwise else 2 * oh * ow * channels * fan_in,
    )


def max_pool3d(c: int, d: int, h: int, w: int, k: int, stride: int) -> Workload:
    pad, sizes = k // 2, (d, h, w)
    pooled = [(size + 2 * pad - k) // stride + 1 for size in sizes]

    def formula(X: te.Tensor) -> te.Tensor:
        def padded(n: Any, ch: Any, z: Any, y: Any, x: Any) -> Any:
            inside = te.all(z >= pad, z < d + pad, y >= pad, y < h + pad, x >= pad, x < w + pad)
            return te.if_then_else(inside, X[n, ch, z - pad, y - pad, x - pad], -math.inf)

        P = te.compute((1, c, *(size + 2 * pad for size in sizes)), padded, name="P")
        t, u, v = (te.reduce_axis((0, k), name=name) for name in "tuv")
        return te.compute(
            (1, c, *pooled),
            lambda n, ch, z, y, x: te.max(
                P[n, ch, z * stride + t, y * stride + u, x * stride + v], axis=[t, u, v]
            ),
            name="Y",
        )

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
        formula=formula,
        numpy=lambda x: {"separable": lambda: separable(x)},
        pytorch=lambda x: {
            "eager": lambda: F.max_pool3d(x, k, stride, pad),
            "oneDNN": lambda: F.max_pool3d(x.to_mkldnn(), k, stride, pad).to_dense(),
        },
        onnx={"MaxPool": f"y = MaxPool<{window}>(x)"},
    )


def depth_to_space(h: int, w: int, c: int, block: int) -> Workload:
    """NHWC, in DCR order."""
    depth, rest = divmod(c, block * block)
    if rest:
        raise ValueError(f"c={c} must be a multiple of block², which is {block * block}")
    split, shape = [h, w, block, block * depth], [1, h * block, w * block, depth]

    def formula(X: te.Tensor) -> te.Tensor:
        return te.compute(
            tuple(shape),
            lambda n, y, x, z: X[
                n, y // block, x // block, (y % block * block + x % block) * depth + z
            ],
            name="Y",
        )

    def runs(x: Array) -> Array:
        # As one opaque element, a contiguous run moves without an inner loop.
        opaque = x.reshape(split).view(f"V{block * depth * x.itemsize}")
        return opaque.swapaxes(1, 2).copy().view(x.dtype).reshape(shape)

    return Workload(
        inputs={"x": normal(1, h, w, c)},
        formula=formula,
        numpy=lambda x: {
            "transpose": lambda: x.reshape(split).swapaxes(1, 2).copy().reshape(shape),
            "runs": lambda: runs(x),
        },
        pytorch=lambda x: {"eager": lambda: x.view(split).swapaxes(1, 2).contiguous().view(shape)},
        onnx={
            "DepthToSpace": f"""t = Transpose<perm=[0, 3, 1, 2]>(x)
                s = DepthToSpace<blocksize={block}>(t) y = Transpose<perm=[0, 2, 3, 1]>(s)""",
            "Transpose": f"""{_ints(split=split, shape=shape)} s = Reshape(x, split)
                t = Transpose<perm=[0, 2, 1, 3]>(s) y = Reshape(t, shape)""",
        },
    )


def softmax(m: int, n: int) -> Workload:
    def formula(X: te.Tensor) -> te.Tensor:
        r, s = te.reduce_axis((0, n), name="r"), te.reduce_axis((0, n), name="s")
        M = te.compute((m,), lambda i: te.max(X[i, r], axis=r), name="M")
        E = te.compute((m, n), lambda i, j: te.exp(X[i, j] - M[i]), name="E")
        S = te.compute((m,), lambda i: te.sum(E[i, s], axis=s), name="S")
        return te.compute((m, n), lambda i, j: E[i, j] / S[i], name="Y")

    def in_place(x: Array) -> Array:
        y: Array = x - x.max(axis=1, keepdims=True)
        np.exp(y, out=y)
        y /= y.sum(axis=1, keepdims=True)
        return y

    return Workload(
        inputs={"x": normal(m, n)},
        formula=formula,
        numpy=lambda x: {"in place": lambda: in_place(x)},
        pytorch=lambda x: {"eager": lambda: torch.softmax(x, 1)},
        onnx={"Softmax": "y = Softmax(x)"},
    )


def layer_norm(m: int, n: int) -> Workload:
    epsilon = 1e-5

    def formula(X: te.Tensor, G: te.Tensor, B: te.Tensor) -> te.Tensor:
        r, s = te.reduce_axis((0, n), name="r"), te.reduce_axis((0, n), name="s")
        S = te.compute((m,), lambda i: te.sum(X[i, r], axis=r), name="S")
        D = te.compute((m, n), lambda i, j: X[i, j] - S[i] / n, name="D")
        V = te.compute((m,), lambda i: te.sum(D[i, s] * D[i, s], axis=s), name="V")
        R = te.compute((m,), lambda i: te.rsqrt(V[i] / n + epsilon), name="R")
        return te.compute((m, n), lambda i, j: D[i, j] * R[i] * G[j] + B[j], name="Y")

    def in_place(x: Array, g: Array, b: Array) -> Array:
        y: Array = x - x.mean(axis=1, keepdims=True)
        y /= np.sqrt(np.vecdot(y, y) / n + epsilon)[:, None]
        y *= g
        y += b
        return y

    return Workload(
        inputs={"x": normal(m, n)},
        constants={"g": normal(n), "b": normal(n)},
        formula=formula,
        numpy=lambda x, g, b: {"in place": lambda: in_place(x, g, b)},
        pytorch=lambda x, g, b: {"eager": lambda: F.layer_norm(x, (n,), g, b, epsilon)},
        onnx={"LayerNormalization": f"y = LayerNormalization<epsilon={epsilon:f}>(x, g, b)"},
    )


def pairwise_l1(m: int, n: int, k: int) -> Workload:
    def formula(A: te.Tensor, B: te.Tensor) -> te.Tensor:
        r = te.reduce_axis((0, k), name="r")
        return te.compute((m, n), lambda i, j: te.sum(te.abs(A[i, r] - B[j, r]), axis=r), name="D")

    def by_rows(a: Array, b: Array) -> Array:
        # One row at a time keeps the differences in the cache.
        y, scratch, ones = np.empty((m, n), a.dtype), np.empty_like(b), np.ones(k, a.dtype)
        for row, out in zip(a, y, strict=True):
            np.abs(np.subtract(row, b, out=scratch), out=scratch).dot(ones, out=out)
        return y

    return Workload(
        inputs={"a": normal(m, k), "b": normal(n, k)},
        formula=formula,
        numpy=lambda a, b: {"by rows": lambda: by_rows(a, b)},
        pytorch=lambda a, b: {"cdist": lambda: torch.cdist(a, b, p=1)},
        onnx={
            "ReduceL1": f"""{_ints(middle=[1], last=[2])} t = Unsqueeze(a, middle) d = Sub(t, b)
                y = ReduceL1<keepdims=0>(d, last)"""
        },
    )


def _ints(**lists: list[int]) -> str:
    """ONNX nodes that name lists of integers."""
    return " ".join(f"{name} = Constant<value_ints={value}>()" for name, value in lists.items())
