"""Pieces of formulas that many operators share. An extent is an int, or an expression."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from te import arith, lang
from te.arith.equations import quotient
from te.lang import Expr, Tensor, dtypes
from te.lang.indexing import as_extent, int_or_expr
from te.ops.checks import called, expect, expect_equal, same


def tabulate(shape: Sequence[Any], element: Callable[..., Any], name: str) -> Tensor:
    """`te.compute` of one tensor. Axes that the function does not name are those of an image."""
    unnamed = len(shape) - element.__code__.co_argcount
    is_image = unnamed < len(shape) and unnamed <= 3
    names = list("dhw"[3 - unnamed :]) if is_image else None
    tensor: Tensor = lang.compute(tuple(shape), element, name, varargs_names=names)
    return tensor


def mapped(x: Tensor, function: Callable[[Any], Any], name: str) -> Tensor:
    return tabulate(x.shape, lambda *i: function(x[i]), name)


def wide(value: Expr) -> Expr:
    """16-bit floats are computed in float32, so that a result is rounded once."""
    return value.astype(dtypes.accumulator(value.dtype))


def widened(x: Tensor, dtype: str | None = None) -> Tensor:
    """`x` in the dtype that it is computed in, by default that of `wide`."""
    dtype = dtype or dtypes.accumulator(x.dtype)
    return x if x.dtype == dtype else mapped(x, lambda v: v.astype(dtype), f"{x.name}.wide")


def log1p(x: Any) -> Any:
    """`log(1 + x)`. The last factor puts back what rounding the sum has lost."""
    total = 1 + x
    corrected = lang.log(total) * lang.if_then_else(total < math.inf, x / (total - 1), 1)
    return lang.if_then_else(total == 1, x, corrected)


def larger(a: Any, b: Any) -> Any:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else lang.max(a, b + 0)


def smaller(a: Any, b: Any) -> Any:
    # Were `b` a bare reduce axis, this would be a reduction.
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else lang.min(a, b + 0)


def clamped(index: Any, extent: Any) -> Any:
    return smaller(larger(index, 0), extent - 1)


def simplified(extent: Any) -> Any:
    """An extent in its shortest form, which is an int if it can be."""
    return int_or_expr(as_extent(extent, "an extent"))


def ceil_div(extent: Any, divisor: int) -> Any:
    return simplified((extent + divisor - 1) // divisor)


def product(extents: Iterable[Any]) -> Any:
    return int_or_expr(arith.product(as_extent(x, "an extent") for x in extents))


def exact_quotient(subject: str, extent: Any, divisor: Any) -> Any:
    is_zero = isinstance(divisor, int) and not divisor
    whole, part = as_extent(extent, subject), as_extent(1 if is_zero else divisor, subject)
    result = int_or_expr(quotient(whole, part))
    expect_equal(extent, result * divisor, subject, extent, f"a multiple of {divisor}")
    return result


def flat(indices: Sequence[Any], shape: Sequence[Any]) -> Any:
    """The row-major offset of an element."""
    pairs = list(zip(indices, shape, strict=True))
    return functools.reduce(lambda x, to: x * to[1] + to[0], pairs[1:], pairs[0][0]) if pairs else 0


def replaced(items: Sequence[Any], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


def reduce_axes(extents: Sequence[Any], names: str = "rstuv") -> list[Any]:
    return [
        lang.reduce_axis((0, extent), name=names[n] if n < len(names) else f"r{n}")
        for n, extent in enumerate(extents)
    ]


def broadcast_shape(*shapes: tuple[str, Sequence[Any]]) -> list[Any]:
    """NumPy's rule, for shapes given with the names of their tensors."""
    result: list[Any] = [1] * max(len(shape) for _, shape in shapes)
    for name, shape in shapes:
        for n, extent in enumerate(shape, len(result) - len(shape)):
            if not (same(extent, 1) or same(result[n], 1)):
                wanted = f"one that broadcasts with {tuple(result)}"
                expect_equal(extent, result[n], f"the shape of '{name}'", tuple(shape), wanted)
            result[n] = result[n] if same(extent, 1) else extent
    return result


def expect_broadcast(role: str, tensor: Tensor, shape: Sequence[Any]) -> None:
    """Refuse a tensor that does not broadcast to `shape`."""
    subject = f"the shape of {called(role, tensor)}"
    wanted = f"one that broadcasts to {tuple(shape)}"
    expect(tensor.ndim <= len(shape), subject, tensor.shape, wanted)
    for n, m in zip(tensor.shape, shape[len(shape) - tensor.ndim :], strict=True):
        if not same(n, 1):
            expect_equal(n, m, subject, tensor.shape, wanted)


def broadcast_indices(shape: Sequence[Any], indices: Sequence[Any]) -> tuple[Any, ...]:
    """Where a tensor of this shape is read for an element of a broadcast result."""
    own = indices[len(indices) - len(shape) :]
    return tuple(0 if same(n, 1) else index for n, index in zip(shape, own, strict=True))


def wrapped(index: Any, extent: Any) -> Any:
    """A negative index counts from the end."""
    index = index.astype("int64")
    return lang.if_then_else(index < 0, index + extent, index)
