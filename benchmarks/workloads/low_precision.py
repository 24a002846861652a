"""Products of bytes, of 16-bit floats and of 4-bit weights."""

from __future__ import annotations

import numpy as np

from benchmarks.lazy import te, torch
from benchmarks.method import Array, aligned_empty
from benchmarks.workloads.base import Forms, Workload, normal, uniform


def _widened_product(A: te.Tensor, B: te.Tensor, dtype: str) -> te.Tensor:
    r = te.reduce_axis((0, A.shape[1]), name="r")
    return te.compute(
        (A.shape[0], B.shape[1]),
        lambda i, j: te.sum(A[i, r].astype(dtype) * B[r, j].astype(dtype), axis=r),
        name="C",
    )


def matmul_s8(m: int, k: int, n: int) -> Workload:
    return Workload(
        inputs={"a": uniform(m, k, dtype="int8"), "b": uniform(k, n, dtype="int8")},
        formula=lambda A, B: _widened_product(A, B, "int32"),
        pytorch=lambda a, b: {"_int_mm": lambda: torch._int_mm(a, b)},
        reference=np.matmul,
        result="int32",
    )


def matmul_u8(m: int, k: int, n: int) -> Workload:
    # Without VNNI, ONNX Runtime's sums saturate unless the weights have seven bits.
    return Workload(
        inputs={"a": uniform(m, k, dtype="uint8")},
        constants={"b": uniform(k, n, dtype="int8") >> 1},
        formula=lambda A, B: _widened_product(A, B, "int32"),
        onnx={"MatMulInteger": "y = MatMulInteger(a, b)"},
        not_for_openvino=("MatMulInteger",),  # It computes in floats, which is not exact.
        reference=np.matmul,
        result="int32",
    )


def matmul_bf16(m: int, k: int, n: int, casts_first: bool = False) -> Workload:
    import ml_dtypes  # noqa: F401  It gives NumPy the dtype.

    def formula(A: te.Tensor, B: te.Tensor) -> te.Tensor:
        if casts_first:
            C = _widened_product(A, B, "float32")
            return te.compute((m, n), lambda i, j: C[i, j].astype("bfloat16"), name="Y")
        r = te.reduce_axis((0, k), name="r")
        return te.compute((m, n), lambda i, j: te.sum(A[i, r] * B[r, j], axis=r), name="C")

    def pytorch(a: torch.Tensor, b: torch.Tensor) -> Forms:
        out = torch.empty(m, n, dtype=torch.bfloat16)
        return {"eager": lambda: a @ b, "bound": lambda: torch.mm(a, b, out=out)}

    a, b = aligned_empty((m, k), "bfloat16"), aligned_empty((k, n), "bfloat16")
    a[...], b[...] = normal(m, k), normal(k, n)
    return Workload(
        inputs={"a": a, "b": b},
        formula=formula,
        pytorch=pytorch,
        reference=np.matmul,
        tolerance=2**-7,  # One unit in the last place of the largest result.
    )


def gemv_widened(m: int, k: int, n: int, dtype: str) -> Workload:
    """Constant weights of any dtype, with a scale for each column if they are integers."""
    import ml_dtypes  # noqa: F401

    is_scaled = dtype == "int8"
    weights = uniform(k, n, dtype=dtype) if is_scaled else normal(k, n, fan_in=k).astype(dtype)

    def formula(X: te.Tensor, W: te.Tensor, S: te.Tensor | None = None) -> te.Tensor:
        def weight(r: te.Expr, j: te.Expr) -> te.Expr:
            return W[r, j].astype("float32") if S is None else W[r, j].astype("float32") * S[j]

        r = te.reduce_axis((0, k), name="r")
        return te.compute((m, n), lambda i, j: te.sum(X[i, r] * weight(r, j), axis=r), name="Y")

    widened = "c = Cast<to=1>(w) d = Mul(c, s)" if is_scaled else "d = Cast<to=1>(w)"
    return Workload(
        inputs={"x": normal(m, k)},
        constants={"w": weights} | ({"s": normal(n, fan_in=k * 127**2)} if is_scaled else {}),
        formula=formula,
        onnx={"MatMul": f"{widened} y = MatMul(x, d)"},
        not_for_openvino=("MatMul",) * is_scaled,  # It would round the input to int8.
        reference=lambda x, w, s=1: x @ w * s,
    )


def gemv_q4(m: int, k: int, n: int, block: int, level: int) -> Workload:
    """ONNX Runtime's MatMulNBits: two weights in a byte, low half first, with a zero point of 8.

    At accuracy level 4, each block of the input is first rounded to int8 by a scale of its own.
    """
    if k % block or block < 16 or block & (block - 1):
        raise ValueError(f"block must be a power of two from 16 that divides {k}, not {block}")
    blocks = k // block

    def formula(X: te.Tensor, W: te.Tensor, S: te.Tensor) -> te.Tensor:
        def weight(j: te.Expr, b: te.Expr, r: te.Expr) -> te.Expr:
            return ((W[j, b, r // 2] >> (r % 2 * 4).astype("uint8")) & 15).astype("int32") - 8

        if level != 4:
            c = te.reduce_axis((0, k), name="c")
            D = te.compute(
                (n, k),
                lambda j, c: weight(j, c // block, c % block).astype("float32") * S[j, c // block],
                name="D",
            )
            return te.compute((m, n), lambda i, j: te.sum(X[i, c] * D[j, c], axis=c), name="Y")

        t, r = te.reduce_axis((0, block), name="t"), te.reduce_axis((0, block), name="r")
        c = te.reduce_axis((0, blocks), name="c")
        M = te.compute(
            (m, blocks), lambda i, b: te.max(te.abs(X[i, b * block + t]), axis=t), name="M"
        )
        Step = te.compute((m, blocks), lambda i, b: M[i, b] / 127, name="Step")

        def quantized(i: te.Expr, b: te.Expr, r: te.Expr) -> te.Expr:
            inverse = te.if_then_else(M[i, b] > 0, 127 / M[i, b], 0.0)
            return te.round(X[i, b * block + r] * inverse).astype("int8")

        Q = te.compute((m, blocks, block), quantized, name="Q")
        P = te.compute(
            (m, n, blocks),
            lambda i, j, b: te.sum(Q[i, b, r].astype("int32") * weight(j, b, r), axis=r),
            name="P",
        )
        return te.compute(
            (m, n),
            lambda i, j: te.sum(P[i, j, c].astype("float32") * (Step[i, c] * S[j, c]), axis=c),
            name="Y",
        )

    def reference(x: Array, w: Array, s: Array) -> Array:
        weights = np.stack([w % 16, w // 16], axis=-1).reshape(n, blocks, block) - 8
        x = x.reshape(m, blocks, block)
        if level == 4:
            largest = np.abs(x).max(axis=-1, keepdims=True).astype(np.float32)
            x = np.rint(x.astype(np.float32) * (127 / largest)) * (largest / 127)
        return np.asarray(x.reshape(m, k) @ (weights * s[..., None]).reshape(n, k).T)

    sizes = f"K={k}, N={n}, bits=4, block_size={block}, accuracy_level={level}"
    return Workload(
        inputs={"x": normal(m, k)},
        constants={
            "w": uniform(n, blocks, block // 2, dtype="uint8"),
            "s": normal(n, blocks, fan_in=16 * k),
        },
        formula=formula,
        onnx={"MatMulNBits": f"y = com.microsoft.MatMulNBits<{sizes}>(x, w, s)"},
        not_for_openvino=("MatMulNBits",),  # It ignores the accuracy level.
        reference=reference,
    )
