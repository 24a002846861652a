"""Operators that both importers need, and that are too particular for `te.ops`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import te
from te.lang import dtypes
from te.lang.tensor import Tensor
from te.ops.base import Operand, built_in
from te.ops.checks import axis_of, expect, expect_dtype, expect_rank, expect_shape
from te.ops.elementwise import broadcast
from te.ops.formulas import mapped, replaced, tabulate, wrapped

_product = te.comm_reducer(operator.mul, lambda dtype: te.const(1, dtype), name="product")
_REDUCERS = {"none": None, "add": te.sum, "mul": _product, "max": te.max, "min": te.min}


def pointwise(name: str, formula: Callable[..., Any], *arguments: Any) -> Tensor:
    """An elementwise operator of this name. Arguments that are not tensors are its attributes."""
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    rest = [... if isinstance(x, Tensor) else x for x in arguments]
    return _pointwise_operator(name, formula)(tensors, rest)


@functools.cache
def _pointwise_operator(name: str, formula: Callable[..., Any]) -> Callable[..., Tensor]:
    def function(operands: Sequence[Operand], arguments: Sequence[Any]) -> Tensor:
        tensors = iter(operands)
        return broadcast(formula, name, *(next(tensors) if x is ... else x for x in arguments))

    function.__name__ = name
    return built_in(takes_list=True, is_elementwise=True)(function)


@built_in(inputs=0)
def filled(shape: Any, value: float, dtype: str) -> Tensor:
    result: Tensor = te.compute(shape, lambda *i: te.const(value, dtype), "filled")
    return result


@built_in(inputs=0)
def arange(count: Any, start: Any, step: Any, dtype: str, working: str) -> Tensor:
    return tabulate([count], lambda i: (i.astype(working) * step + start).astype(dtype), "range")


@built_in()
def bit_cast(x: Operand, dtype: str) -> Tensor:
    """A bool is a byte that holds 0 or 1."""

    def convert(value: Any) -> Any:
        bits = value.astype("uint8") if x.dtype == "bool" else value
        return bits.view("uint8") != 0 if dtype == "bool" else bits.view(dtype)

    return mapped(x, convert, "bit_cast")


@built_in(inputs=2)
def gather_elements(x: Operand, indices: Operand, *, axis: int) -> Tensor:
    expect_rank("indices", indices, x.ndim, x.ndim)
    axis = axis_of(x, axis)
    return tabulate(
        indices.shape,
        lambda *i: x[replaced(i, axis, wrapped(indices[i], x.shape[axis]))],
        "gather_elements",
    )


def scattered(
    x: Tensor, updates: Tensor, place: Callable[..., Sequence[Any]], reduction: str, name: str
) -> Tensor:
    """`x`, where each of the updates has gone to the place for its indices."""

    def into(base: Tensor, reduce: Any, value: Callable[..., Any] = updates) -> Tensor:
        result: Tensor = te.scatter(
            base, updates.shape, lambda *i: (place(*i), value(*i)), reduce, name
        )
        return result

    if reduction != "mean":
        if x.dtype == "bool":  # whose sum is a logical or
            reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
        return into(x, _REDUCERS[reduction])
    expect(x.dtype != "bool", "reduction", "'mean'", "another, for bools")
    # The element that was there counts too.
    counts = into(filled(x.shape, 1, "int64"), te.sum, lambda *_: 1)

    def total(of: Callable[[Any], Any]) -> Tensor:
        return into(mapped(x, of, "term"), te.sum, lambda *i: of(updates[i]))

    if x.dtype in dtypes.FLOATS:
        sums = total(lambda v: v.astype("float64"))
        return tabulate(x.shape, lambda *i: (sums[i] / counts[i]).astype(x.dtype), "mean")
    # A sum of integers may not fit 64 bits, so it is kept, and divided, as two digits.
    wide = "uint64" if x.dtype == "uint64" else "int64"
    high = total(lambda v: (v.astype(wide) >> 32).astype("int64"))
    low = total(lambda v: v.astype("int64") & 0xFFFFFFFF)

    def rounded_down(*i: Any) -> Any:
        rest = ((high[i] % counts[i] << 32) + low[i]) // counts[i]
        return ((high[i] // counts[i] << 32) + rest).astype(x.dtype)

    return tabulate(x.shape, rounded_down, "mean")


@built_in(inputs=3)
def scatter_elements(
    x: Operand, indices: Operand, updates: Operand, axis: int, reduction: str
) -> Tensor:
    expect_dtype("indices", indices, dtypes.INTEGERS)
    expect_rank("indices", indices, x.ndim, x.ndim)
    expect_shape("updates", updates, indices.shape)
    axis = axis_of(x, axis)

    def place(*i: Any) -> Sequence[Any]:
        return replaced(i, axis, wrapped(indices[i], x.shape[axis]))

    return scattered(x, updates, place, reduction, "scatter_elements")
