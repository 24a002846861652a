"""The converters for nodes whose shapes follow from the values of tensors.

They stand in for the usual ones where a `Static` input is not known. Each works out its result's
extents as formulas, and makes a size of those that read data. Other extents stay as they are.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any, Literal

import te
from te import ops
from te.arith import unravel
from te.errors import DeclarationError, UnsupportedError
from te.lang import dtypes
from te.lang.declare import MAX_ELEMENTS
from te.lang.tensor import Tensor
from te.ops.checks import distinct_axes, expect, same
from te.ops.formulas import clamped, flat, larger, product, replaced, smaller, tabulate
from te.ops.movement import brought_inside
from tuner.network.onnx.registry import (
    CONVERTERS,
    FROM_DATA,
    Context,
    Converter,
    Dtype,
    converts_data,
)
from tuner.network.onnx.surroundings import is_data

# The operators that need no more than sizes for one input, and its position.
_SIZES = {
    "ConstantOfShape": 0,
    "Tile": 1,
    "Split": 1,
    "Resize": 3,
    "Col2Im": 1,
    "MaxUnpool": 2,
    "TopK": 1,
}


def _with_sizes(op_type: str, position: int) -> Converter:
    def convert(*inputs: Tensor | None, node: Context, **attributes: Any) -> Any:
        usual, arguments = CONVERTERS[op_type], list[Any](inputs)
        for n, x in enumerate(inputs):
            if x and usual.is_static(n):
                if op_type == "Resize" and n == (1 if node.opset < 11 else 2):  # its scales
                    values = node.around.elements(x)
                else:
                    values = _sizes(x, node) if n == position else _known(x, node)
                arguments[n] = tuple(values) if x.ndim else values[0]
        extra = {name: node for name, x in usual.parameters.items() if x is Context}
        return usual.function(*arguments, **attributes, **extra)

    return Converter(convert)


FROM_DATA.update({name: _with_sizes(name, position) for name, position in _SIZES.items()})


def _sizes(x: Tensor, node: Context) -> list[Any]:
    around = node.around
    return [around.size(value, f"{x.name}.{n}") for n, value in enumerate(around.elements(x))]


def _known(x: Tensor, node: Context) -> list[Any]:
    if any(map(is_data, values := node.around.elements(x))):
        raise UnsupportedError(
            f"'{x.name}' must be known when the model is compiled, but depends on data"
        )
    return values


def _integers(x: Tensor, node: Context) -> list[Any]:
    return [k.astype("int64") if is_data(k) else k for k in node.around.elements(x)]


def _where(condition: Any, a: Any, b: Any) -> Any:
    return (a if condition else b) if isinstance(condition, bool) else te.where(condition, a, b)


@converts_data("Reshape")
def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0, node: Context) -> Tensor:
    around, given, total = node.around, _integers(shape, node), product(x.shape)
    for n, extent in enumerate(given[: 0 if allowzero else x.ndim]):
        if isinstance(extent, int) or is_data(extent):
            given[n] = _where(extent == 0, x.shape[n], extent)
    is_open = [n for n, k in enumerate(given) if is_data(k) or same(k, -1)]
    rest = math.prod(_where(k == -1, 1, k) if n in is_open else k for n, k in enumerate(given))
    wanted = [
        _where(k == -1, total // larger(rest, 1), k) if n in is_open else k
        for n, k in enumerate(given)
    ]
    refusal = f"'{shape.name}' is no shape for the elements of '{x.name}' {x.shape}"
    left_open = sum(_where(given[n] == -1, 1, 0) for n in is_open)
    is_valid = (smaller(k, MAX_ELEMENTS) == larger(k, 0) for k in wanted)
    around.check(te.all(math.prod(wanted) == total, left_open <= 1, *is_valid), refusal)
    if len(is_open) == 1:  # then the others may tell what it is
        with contextlib.suppress(DeclarationError):
            return ops.reshape(x, replaced(wanted, is_open[0], -1))
    new = [around.size(k, f"{node.outputs[0]}.{n}", refusal) for n, k in enumerate(wanted)]
    old = [larger(n, 1) for n in x.shape]
    return tabulate(new, lambda *i: x(*unravel(flat(i, new), old)), "reshape")


@converts_data("Expand")
def _expand(x: Tensor, shape: Tensor, *, node: Context) -> Tensor:
    around, given = node.around, _integers(shape, node)
    rank, new = max(x.ndim, len(given)), []
    old, given = ([1] * (rank - len(each)) + list(each) for each in (x.shape, given))
    for n, (own, wanted) in enumerate(zip(old, given, strict=True)):
        if same(own, 1):
            new.append(around.size(wanted, f"{node.outputs[0]}.{n}"))
        elif not is_data(wanted) and (same(wanted, 1) or same(wanted, own)):
            new.append(own)
        else:
            fits = te.any(own == 1, wanted == 1, own == wanted)
            around.check(fits, f"'{x.name}' {x.shape} does not broadcast with '{shape.name}'")
            both = own if isinstance(own, int) else _where(wanted == 1, own, wanted)
            new.append(around.size(both, f"{node.outputs[0]}.{n}"))

    def element(*i: Any) -> Any:
        at = [k if same(n, m) else smaller(k, n - 1) for k, n, m in zip(i, old, new, strict=True)]
        return x(*at[rank - x.ndim :])

    return tabulate(new, element, "expand")


@converts_data("Slice")
def _slice(
    x: Tensor,
    starts: Tensor,
    ends: Tensor,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
    *,
    node: Context,
) -> Tensor:
    firsts, lasts = _integers(starts, node), _integers(ends, node)
    strides = _integers(steps, node) if steps else [1] * len(firsts)
    along = distinct_axes(x, tuple(_known(axes, node) if axes else range(len(firsts))))
    expect(
        len(firsts) == len(lasts) == len(strides) == len(along), "ends", lasts, "one for each start"
    )
    for axis, *bounds in zip(along, firsts, lasts, strides, strict=True):
        if any(map(is_data, bounds)) or not isinstance(bounds[-1], int):
            x = _sliced(x, axis, *bounds, node=node)
        else:
            start, end, step = bounds
            x = CONVERTERS["Slice"].function(x, start, end, axis, step, node=node)
    return x


def _sliced(x: Tensor, axis: int, start: Any, end: Any, step: Any, *, node: Context) -> Tensor:
    length, step = x.shape[axis], larger(smaller(step, MAX_ELEMENTS), -MAX_ELEMENTS)
    node.around.check(step != 0, "a step is 0")
    last = _where(step > 0, length, length - 1)

    def bound(given: Any, least: Any) -> Any:
        given = larger(smaller(given, MAX_ELEMENTS), -MAX_ELEMENTS)
        return smaller(larger(_where(given < 0, given + length, given), least), last)

    first, stop = bound(start, 0), bound(end, _where(step > 0, 0, -1))
    count = larger(-((first - stop) // _where(step == 0, 1, step)), 0)
    typical = -(-node.around.flow.typical(x.extents[axis]) // 2)
    size = node.around.size(count, f"{node.outputs[0]}.{axis}", typical=typical)

    def element(*i: Any) -> Any:
        return x[replaced(i, axis, clamped(first + i[axis] * step, length))]

    return tabulate(replaced(x.shape, axis, size), element, "slice")


@converts_data("Range")
def _range(
    start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: Dtype = "float32", node: Context
) -> Tensor:
    dtype, is_whole = start.dtype, start.dtype in dtypes.INTEGERS
    working = "int64" if is_whole else stash_type if dtypes.size_of(dtype) == 2 else dtype
    first, last, step = (
        te.const(node.around.elements(ops.reshape(x, ()))[0], working)
        for x in (start, limit, delta)
    )
    count = -((first - last) // step) if is_whole else te.ceil((last - first) / step)
    count = te.if_then_else(step == 0, -1, te.max(count.astype("int64"), 0))
    size = node.around.size(count, node.outputs[0], "its delta is 0, or it has no end")
    return tabulate([size], lambda i: (i.astype(working) * step + first).astype(dtype), "range")


@converts_data("Pad")
def _pad(
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"],
    node: Context,
) -> Tensor:
    around, amounts = node.around, _integers(pads, node)
    along = distinct_axes(x, tuple(_known(axes, node)) if axes else None)
    expect(len(amounts) == 2 * len(along), "the number of pads", len(amounts), 2 * len(along))
    [filler] = (value and around.elements(value)) or [0]
    pairs = {axis: amounts[n :: len(along)] for n, axis in enumerate(along)}
    pairs = {
        n: pair for n, pair in pairs.items() if any(is_data(k) or not same(k, 0) for k in pair)
    }
    shape, kept = list(x.shape), {}
    for axis, (before, after) in pairs.items():
        shape[axis] = around.size(x.shape[axis] + before + after, f"{node.outputs[0]}.{axis}")
        kept[axis] = x.shape[axis] + smaller(before, 0) + smaller(after, 0)
        if mode != "constant":
            is_left = te.any(kept[axis] > 0, shape[axis] == 0)
            around.check(is_left, f"nothing is left of '{x.name}' to repeat")

    def element(*i: Any) -> Any:
        at, inside = list(i), []
        for axis, (before, _) in pairs.items():
            index = i[axis] - larger(before, 0)
            if mode == "constant":
                inside += [index >= 0, index < kept[axis]]
            else:
                index = brought_inside(index, kept[axis], mode)
            at[axis] = clamped(index - smaller(before, 0), larger(x.shape[axis], 1))
        if any(same(n, 0) for n in x.shape):
            return te.const(filler, x.dtype)
        return te.where(te.all(*inside), x(*at), te.const(filler, x.dtype)) if inside else x(*at)

    return tabulate(shape, element, "pad")


@converts_data("OneHot")
def _one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int, node: Context) -> Any:
    [size] = _sizes(ops.reshape(ops.cast(depth, "int64"), ()), node)
    return CONVERTERS["OneHot"].function(indices, size, values, axis=axis)
