"""How a tensor of PyTorch's is an argument of an engine, which takes dense arrays.

A tensor whose axes lie in memory in another order is passed as it lies. If a format has that
order, the model compiler is told so. Otherwise the segment begins or ends with a transposition,
which joins the layer beside it. A slice with gaps is copied.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

import te
from te import ops
from te.lang import Tensor
from te.lang.formats import LINEAR, axis_order
from tuner.network.guesses import CHANNELS_LAST
from tuner.network.torch.tensors import Order, inverse, is_dense, is_same_order, memory_order

_NUMBERS = {torch.SymInt: "int64", torch.SymFloat: "float64", torch.SymBool: "bool"}


class Argument(NamedTuple):
    """The engine has `stored` in one of the `formats`, and the graph has `value`.

    `order` has the axes of the latter that the former has.
    """

    value: Tensor
    stored: Tensor
    formats: tuple[str, ...]
    order: Order
    is_number: bool = False
    has_gaps: bool = False

    @staticmethod
    def of_input(name: str, shape: tuple[Any, ...], dtype: str, like: torch.Tensor) -> Argument:
        order, formats = _arrangement(shape, like)
        stored = te.placeholder([shape[n] for n in order], dtype, name)
        value = _transposed(stored, inverse(order))
        return Argument(value, stored, formats, order, has_gaps=not is_dense(like))

    @staticmethod
    def of_number(name: str, like: Any) -> Argument:
        stored = te.placeholder((), _NUMBERS[type(like)], name)
        return Argument(stored, stored, (LINEAR,), (), is_number=True)

    @staticmethod
    def of_output(value: Tensor, like: torch.Tensor, is_free: bool) -> Argument:
        """If it `is_free`, no reader minds its strides, and the planner may choose them."""
        order, formats = _arrangement(value.shape, like)
        if is_free and value.ndim in CHANNELS_LAST and order == tuple(range(value.ndim)):
            formats = tuple(dict.fromkeys([*formats, LINEAR, CHANNELS_LAST[value.ndim]]))
        return Argument(value, _transposed(value, order), formats, order)

    def order_in(self, format_name: str) -> Order:
        """The axes of `value`, as they lie in memory."""
        return tuple(self.order[n] for n in axis_order(format_name, len(self.order)) or ())


def _arrangement(shape: tuple[Any, ...], like: torch.Tensor) -> tuple[Order, tuple[str, ...]]:
    order, rank = memory_order(like), len(shape)
    for name in (LINEAR, CHANNELS_LAST.get(rank, LINEAR)):
        if is_same_order(order, axis_order(name, rank) or (), shape):
            return tuple(range(rank)), (name,)
    return order, (LINEAR,)


def _transposed(x: Tensor, order: Order) -> Tensor:
    return x if order == tuple(range(x.ndim)) else ops.transpose(x, order)
