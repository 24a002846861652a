"""Matrix products, and what is shaped like one."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.lazy import F, te, torch
from benchmarks.method import Array
from benchmarks.workloads.base import Forms, Workload, ints, normal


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
            "ReduceL1": f"""{ints(middle=[1], last=[2])} t = Unsqueeze(a, middle) d = Sub(t, b)
                y = ReduceL1<keepdims=0>(d, last)"""
        },
    )
