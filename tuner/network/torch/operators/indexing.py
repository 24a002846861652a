"""Operators that take indices from data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import te
from te import ops
from te.lang import Tensor, dtypes
from te.operator.graph import copy_of
from te.ops.base import Operand, built_in
from te.ops.checks import axis_of
from te.ops.formulas import broadcast_indices, broadcast_shape, tabulate, wrapped
from te.ops.movement import window
from tuner.network.graph.operators import filled, gather_elements, scatter_elements, scattered
from tuner.network.torch.operators.elementwise import in_dtype
from tuner.network.torch.operators.movement import broadcast_to, reshaped
from tuner.network.torch.registry import Result, as_dtype, converts, require

_INTERPOLATIONS, _PADDINGS = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
_REDUCTIONS = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}


class _Subscript:
    """`x[:, I, J]`, with NumPy's rule for where the axes of the indices go in the result."""

    def __init__(self, x: Tensor, indices: Sequence[Tensor], axes: Sequence[int]) -> None:
        self._x, self._indices = x, dict(zip(axes, indices, strict=True))
        inner = broadcast_shape(*((index.name, index.shape) for index in indices))
        self._first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        self._last = self._first + len(inner)
        rest = [extent for n, extent in enumerate(x.shape) if n not in axes]
        self.shape = [*rest[: self._first], *inner, *rest[self._first :]]

    def place(self, i: Sequence[Any], wraps: bool = True) -> list[Any]:
        inner, rest = i[self._first : self._last], iter([*i[: self._first], *i[self._last :]])

        def along(axis: int) -> Any:
            index = self._indices[axis][broadcast_indices(self._indices[axis].shape, inner)]
            return wrapped(index, self._x.shape[axis]) if wraps else index

        return [along(n) if n in self._indices else next(rest) for n in range(self._x.ndim)]


def _given(indices: Sequence[Tensor | None]) -> tuple[list[Tensor], list[int]]:
    axes = [n for n, index in enumerate(indices) if index is not None]
    tensors = [index for index in indices if index is not None]
    require(tensors and all(x.dtype in dtypes.SIGNED for x in tensors), "a mask as an index")
    return tensors, axes


@built_in(takes_list=True)
def index(operands: Sequence[Operand], axes: Sequence[int], wraps: bool) -> Tensor:
    x, *indices = operands
    subscript = _Subscript(x, indices, axes)
    return tabulate(subscript.shape, lambda *i: x(*subscript.place(i, wraps)), "index")


@converts("index.Tensor", widens=False)
def _index(out: Result, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    tensors, axes = _given(indices)
    return index([x, *tensors], axes, wraps=True)


@converts("embedding", widens=False)
def _embedding(out: Result, table: Tensor, indices: Tensor, *_: Any) -> Tensor:
    return index([table, indices], [0], wraps=False)


@converts("index_select.default", widens=False)
def _index_select(out: Result, x: Tensor, axis: int, indices: Tensor) -> Tensor:
    return reshaped(out, index([x, indices], [axis_of(x, axis)], wraps=False))


@converts("gather.default", widens=False)
def _gather(out: Result, x: Tensor, axis: int, indices: Tensor, sparse_grad: bool) -> Tensor:
    return gather_elements(x, indices, axis=axis)


@converts("grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(
    out: Result, x: Tensor, grid: Tensor, mode: int, padding: int, aligns: bool
) -> Tensor:
    return ops.grid_sample(x, grid, _INTERPOLATIONS[mode], _PADDINGS[padding], aligns)


@converts("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def _grid_sample_backward(
    out: Result, head: Tensor, x: Tensor, grid: Tensor, *settings: Any
) -> list[Tensor]:
    """On copies, since the grid may follow from the image, which the graph itself accounts for."""
    x, grid = copy_of(x, x.name), copy_of(grid, grid.name)
    return te.gradient(_grid_sample(out, x, grid, *settings[:3]), [x, grid], head)


@built_in(takes_list=True)
def index_put(operands: Sequence[Operand], axes: Sequence[int], reduction: str) -> Tensor:
    x, values, *indices = operands
    subscript = _Subscript(x, indices, axes)
    updates = tabulate(
        subscript.shape, lambda *i: values[broadcast_indices(values.shape, i)], "updates"
    )
    return scattered(x, updates, lambda *i: subscript.place(i), reduction, "index_put")


@converts("index_put.default")
def _index_put(
    out: Result, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulates: bool
) -> Tensor:
    values = as_dtype(values, x.dtype)
    *before, mask = indices
    if mask is not None and mask.dtype == "bool" and not any(before) and not values.ndim:
        mask = ops.reshape(mask, [*mask.shape, *[1] * (x.ndim - len(before) - mask.ndim)])
        return ops.where(mask, ops.add(x, values) if accumulates else values, x)
    tensors, axes = _given(indices)
    if (extra := values.ndim - len(_Subscript(x, tensors, axes).shape)) > 0:
        values = ops.reshape(values, values.shape[extra:])
    return index_put([x, values, *tensors], axes, "add" if accumulates else "none")


@converts("scatter.src", "scatter.value")
def _scatter(
    out: Result, x: Tensor, axis: int, indices: Tensor, source: Any, reduction: str = "none"
) -> Tensor:
    """A source may be larger than the indices."""
    if not isinstance(source, Tensor):
        source = filled((), in_dtype(source, x.dtype), x.dtype)
    for n in range(source.ndim):
        source = window(source, n, 0, indices.shape[n])
    updates = broadcast_to(as_dtype(source, x.dtype), indices.shape)
    return scatter_elements(x, indices, updates, axis, reduction)


@converts("scatter_add.default")
def _scatter_add(out: Result, x: Tensor, axis: int, indices: Tensor, source: Tensor) -> Tensor:
    return _scatter(out, x, axis, indices, source, "add")


@converts("scatter_reduce.two")
def _scatter_reduce(
    out: Result, x: Tensor, axis: int, indices: Tensor, source: Tensor, how: str, includes: bool
) -> Tensor:
    require(how in _REDUCTIONS and x.dtype != "bool", f"the reduction {how!r} of {x.dtype}")
    if not includes:
        extremes: dict[str, Any] = {"amax": te.min_value(x.dtype), "amin": te.max_value(x.dtype)}
        identity = extremes[how].value if how in extremes else int(how == "prod")
        x = _scatter(out, x, axis, indices, identity)
    return _scatter(out, x, axis, indices, source, _REDUCTIONS[how])
