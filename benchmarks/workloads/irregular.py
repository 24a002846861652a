"""Work whose shape is data: scatters, ragged rows and top-k."""

from __future__ import annotations

import numpy as np

from benchmarks.lazy import sparse, te, torch
from benchmarks.method import Array
from benchmarks.workloads.base import Forms, Workload, normal, uniform


def histogram(n: int) -> Workload:
    def formula(X: te.Tensor) -> te.Tensor:
        Zeros = te.constant(np.zeros(256, "int64"))
        return te.scatter(Zeros, (n,), lambda k: ((X[k],), 1), reduce=te.sum, name="H")

    return Workload(
        inputs={"x": uniform(n, dtype="uint8")},
        formula=formula,
        numpy=lambda x: {"bincount": lambda: np.bincount(x, minlength=256)},
        pytorch=lambda x: {"bincount": lambda: torch.bincount(x, minlength=256)},
        reference=lambda x: np.bincount(x.astype(int), minlength=256),
        result="int64",
    )


def scatter_add(n: int, d: int, rows: int) -> Workload:
    def formula(B: te.Tensor, Rows: te.Tensor, V: te.Tensor) -> te.Tensor:
        return te.scatter(B, (n, d), lambda k, j: ((Rows[k], j), V[k, j]), reduce=te.sum, name="Y")

    def pytorch(b: torch.Tensor, places: torch.Tensor, v: torch.Tensor) -> Forms:
        out = torch.empty_like(b)
        return {"index_add_": lambda: out.copy_(b).index_add_(0, places, v)}

    def reference(b: Array, places: Array, v: Array) -> Array:
        np.add.at(b, places.astype(int), v)
        return b

    places = np.random.default_rng(0).integers(rows, size=n)
    return Workload(
        inputs={"b": normal(rows, d), "rows": places, "v": normal(n, d)},
        formula=formula,
        pytorch=pytorch,
        reference=reference,
    )


def spmv(rows: int, each: int) -> Workload:
    """A square matrix in CSR form, whose rows have `each` entries on average."""

    def formula(V: te.Tensor, Starts: te.Tensor, Columns: te.Tensor, X: te.Tensor) -> te.Tensor:
        def row(i: te.Expr) -> te.Expr:
            k = te.reduce_axis((Starts[i], Starts[i + 1]), name="k")
            return te.sum(V[k] * X[Columns[k]], axis=k)

        return te.compute((rows,), row, name="Y")

    def scipy(v: Array, starts: Array, columns: Array, x: Array) -> Forms:
        matrix = sparse.csr_array((v, columns, starts), (rows, rows))
        return {"csr": lambda: matrix @ x}

    def reference(v: Array, starts: Array, columns: Array, x: Array) -> Array:
        return np.diff(np.append(0, np.cumsum(v * x[columns.astype(int)]))[starts.astype(int)])

    random = np.random.default_rng(0)
    starts = np.append(0, np.cumsum(random.poisson(each, rows))).astype("int32")
    columns = random.integers(rows, size=starts[-1], dtype="int32")
    return Workload(
        inputs={"v": normal(len(columns)), "starts": starts, "columns": columns, "x": normal(rows)},
        formula=formula,
        scipy=scipy,
        reference=reference,
    )


def top_k(m: int, n: int, k: int) -> Workload:
    """The indices are the result, and the values are one gather from them."""
    return Workload(
        inputs={"x": normal(m, n)},
        formula=lambda X: te.ops.top_k(X, k)[1],
        pytorch=lambda x: {"topk": lambda: x.topk(k).indices},
        reference=lambda x: np.argsort(-x, kind="stable")[:, :k],
        result="int64",
    )
