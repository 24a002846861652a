"""Reductions, running totals and sorting."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import te
from te import ops
from te.lang import Tensor
from te.ops.base import Operand, built_in
from te.ops.checks import axis_of, distinct_axes
from te.ops.cumulative import running
from te.ops.formulas import larger, product
from te.ops.reductions import reduced
from tuner.network.torch.operators.movement import reshaped
from tuner.network.torch.registry import Result, as_dtype, converts, require

_PLAIN: dict[Callable[..., Tensor], tuple[str, ...]] = {
    ops.reduce_sum: ("sum.dim_IntList", "prims.sum"),
    ops.reduce_mean: ("mean.default", "mean.dim"),
    ops.reduce_prod: ("prod.default", "prod.dim_int"),
    ops.reduce_max: ("amax", "max.default", "any.default", "any.dim", "any.dims"),
    ops.reduce_min: ("amin", "min.default"),
}


def _along(x: Tensor, axes: Any) -> tuple[Tensor, list[int]]:
    """No axes mean all of them, and a scalar counts as a vector."""
    x = x if x.ndim else ops.reshape(x, [1])
    listed = (axes,) if isinstance(axes, int) else tuple(axes or ()) or None
    return x, distinct_axes(x, listed)


def _plain(
    function: Callable[..., Tensor], out: Result, x: Tensor, axes: Any = None, keeps: bool = False
) -> Tensor:
    require(not (axes == [] and "any" in str(out.node.target)), "no axes")
    x, along = _along(as_dtype(x, "bool") if "any" in str(out.node.target) else x, axes)
    x = as_dtype(x, out.working)
    return reshaped(out, function(x, along, keepdims=keeps))


for _function, _names in _PLAIN.items():
    converts(*_names)(functools.partial(_plain, _function))


def _index_of(
    function: Callable[..., Tensor], out: Result, x: Tensor, axis: int | None, keeps: bool
) -> Tensor:
    if axis is None or not x.ndim:
        x, axis = ops.reshape(x, [product(x.shape)]), 0
    return reshaped(out, function(x, axis, keepdims=keeps))


converts("argmax")(functools.partial(_index_of, ops.argmax))
converts("argmin")(functools.partial(_index_of, ops.argmin))


@converts("max.dim")
def _max(out: Result, *arguments: Any) -> list[Tensor]:
    return [_plain(ops.reduce_max, out, *arguments), _index_of(ops.argmax, out, *arguments)]


@converts("min.dim")
def _min(out: Result, *arguments: Any) -> list[Tensor]:
    return [_plain(ops.reduce_min, out, *arguments), _index_of(ops.argmin, out, *arguments)]


@built_in(inputs=2)
def variance(x: Operand, mean: Operand, axes: Sequence[int], correction: float) -> Tensor:
    """About a mean that has kept its axes, as the result does."""
    count = product(x.shape[n] for n in axes)
    whole = count if isinstance(count, int) else count.astype(x.dtype)
    freedom = larger(whole - correction, 0) if correction else whole

    def total(i: Any, r: Any) -> Any:
        centre = mean(*(0 if n in axes else index for n, index in enumerate(i)))
        return te.sum((x[i] - centre) ** 2, r) / te.const(freedom).astype(x.dtype)

    return reduced(x, axes, True, total, "variance")


@converts("var_mean.correction")
def _var_mean(out: Result, x: Tensor, axes: Any, correction: Any, _: bool = False) -> list[Tensor]:
    x, along = _along(x, axes)
    mean = ops.reduce_mean(x, along, keepdims=True)
    spread = variance(x, mean, along, 1 if correction is None else correction)
    return [reshaped(out, spread), reshaped(out, mean)]


@converts("var.correction", "prims.var")
def _var(out: Result, *arguments: Any) -> Tensor:
    return _var_mean(out, *arguments)[0]


@converts("cumsum.default")
def _cumsum(out: Result, x: Tensor, axis: int) -> Tensor:
    x = as_dtype(x, out.working)
    return ops.cumsum(x, axis) if x.ndim else x


@converts("cumprod.default")
def _cumprod(out: Result, x: Tensor, axis: int) -> Tensor:
    x = as_dtype(x, out.working)
    return cumprod(x, axis_of(x, axis)) if x.ndim else x


@built_in()
def cumprod(x: Operand, axis: int) -> Tensor:
    return running(x, axis, False, False, operator.mul, 1, "cumprod")


@converts("sort.default", widens=False)
def _sort(out: Result, x: Tensor, axis: int, descending: bool) -> Any:
    return ops.sort(x, axis, descending)


@converts("sort.stable", widens=False)
def _stable_sort(out: Result, x: Tensor, _: bool, axis: int, descending: bool) -> Any:
    return ops.sort(x, axis, descending)


@converts("topk", widens=False)
def _top_k(out: Result, x: Tensor, count: int, axis: int, largest: bool, _: bool) -> Any:
    return ops.top_k(x, count, axis, largest)
