"""Matrix products, distances, and functions of `tuner.jit`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import te
from te import ops
from te.lang import Tensor
from te.lang.tensor import listed_tensors
from te.ops.base import Operand, built_in
from te.ops.formulas import broadcast_indices, tabulate
from tuner.network.torch.registry import Result, converts, require
from tuner.tracing.pytorch import traced_function


@converts("mm.default", "bmm.default", "_int_mm")
def _product(out: Result, a: Tensor, b: Tensor) -> Tensor:
    return ops.matmul(a, b, dtype=out.working)


@converts("addmm.default")
def _addmm(out: Result, bias: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    y = _product(out, a, b)
    y = y if alpha == 1 else ops.multiply(y, alpha)
    return y if beta == 0 else ops.add(y, bias if beta == 1 else ops.multiply(bias, beta))


@built_in(inputs=2)
def distances(a: Operand, b: Operand, shape: Any, p: float) -> Tensor:
    """The p-norm of the difference of each row of `a` and each of `b`."""
    k = te.reduce_axis((0, a.shape[-1]), name="k")

    def element(*i: Any) -> Any:
        x, y = (
            z(*broadcast_indices(z.shape[:-2], i[:-2]), row, k)
            for z, row in ((a, i[-2]), (b, i[-1]))
        )
        total = te.sum((x - y) ** 2 if p == 2 else te.abs(x - y), axis=k)
        return te.sqrt(total) if p == 2 else total

    return tabulate(shape, element, "distances")


@converts("_cdist_forward")
def _distances(out: Result, a: Tensor, b: Tensor, p: float, _: Any) -> Tensor:
    require(p in (1, 2), f"the norm of order {p}")
    return distances(a, b, out.shape, p)


@built_in(inputs=3)
def distances_gradient(head: Operand, a: Operand, b: Operand, shape: Any, p: float) -> Tensor:
    """For `a`. With p = 2, the head has been divided by the distances."""
    j = te.reduce_axis((0, b.shape[-2]), name="j")

    def element(*i: Any) -> Any:
        x, y = (
            z(*broadcast_indices(z.shape[:-2], i[:-2]), row, i[-1])
            for z, row in ((a, i[-2]), (b, j))
        )
        return te.sum(head(*i[:-1], j) * (x - y if p == 2 else te.sign(x - y)), axis=j)

    return tabulate(shape, element, "distances_gradient")


@converts("_cdist_backward")
def _distances_backward(
    out: Result, head: Tensor, a: Tensor, b: Tensor, p: float, lengths: Tensor
) -> Tensor:
    require(p in (1, 2), f"the norm of order {p}")
    if p == 2:
        head = ops.where(ops.equal(lengths, 0), 0, ops.divide(head, lengths))
    return distances_gradient(head, a, b, out.shape, p)


@converts("tilewright.call", widens=False)
def _jitted(out: Result, tensors: Sequence[Tensor], handle: str) -> list[Tensor]:
    """Its formulas join the graph, and fuse with what is around them."""
    function = traced_function(handle)
    require(not function.options.seconds, "it is tuned by itself")
    return listed_tensors(function.formula(*tensors), function.options.name or "a function")
