"""Operators that only move elements."""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Sequence
from typing import Any

from te import lang
from te.arith import prove, unravel
from te.lang import Expr, Tensor, dtypes
from te.lang.declare import MAX_ELEMENTS
from te.lang.indexing import as_index
from te.lang.tensor import ComputeOp, Read, Safety
from te.ops.base import Operand, built_in
from te.ops.checks import (
    axis_of,
    both_ends,
    distinct_axes,
    expect,
    expect_at_least,
    expect_choice,
    expect_dtype,
    expect_extent,
    expect_rank,
    expect_shape,
    is_whole,
    per_axis,
    same,
)
from te.ops.formulas import (
    ceil_div,
    clamped,
    exact_quotient,
    flat,
    larger,
    product,
    replaced,
    simplified,
    smaller,
    tabulate,
    wrapped,
)

# No extent is larger, so a bound beyond this, as ONNX writes for "to the end", says no more.
_FAR = MAX_ELEMENTS


@built_in()
def transpose(x: Operand, axes: Sequence[int] | None = None) -> Tensor:
    """A tensor with its axes reordered, as in NumPy.

    Args:
        x: A tensor or an array.
        axes: For each axis of the result, which axis of `x` it is. By default they are
            reversed.

    Returns:
        A tensor of the same elements.

    Raises:
        OperatorError: `axes` does not name each axis once.

    Examples:
        >>> te.ops.transpose(te.placeholder((2, 3, 4)), (1, 2, 0)).shape
        (3, 4, 2)
    """
    order = _permutation(x, "axes", tuple(reversed(range(x.ndim))) if axes is None else axes)
    return _reordered(x, order, "transpose")


@built_in()
def permute(x: Operand, mapping: Sequence[int]) -> Tensor:
    """A tensor with its axes reordered, in the inverse convention to `transpose`.

    Args:
        x: A tensor or an array.
        mapping: For each axis of `x`, which axis of the result it becomes.

    Returns:
        A tensor of the same elements.

    Raises:
        OperatorError: `mapping` does not name each axis once.

    Examples:
        >>> te.ops.permute(te.placeholder((2, 3, 4)), (1, 2, 0)).shape
        (4, 2, 3)
    """
    places = _permutation(x, "mapping", mapping)
    return _reordered(x, [places.index(axis) for axis in range(x.ndim)], "permute")


@built_in()
def reshape(x: Operand, shape: Any) -> Tensor:
    """The same elements in row-major order, in another shape.

    Args:
        x: A tensor or an array.
        shape: The new extents. One may be -1, for whatever is left.

    Returns:
        A tensor of that shape.

    Raises:
        OperatorError: The number of elements would change.

    Examples:
        >>> te.ops.reshape(te.placeholder((2, 3, 4)), (-1, 4)).shape
        (6, 4)
    """
    new = list(shape) if isinstance(shape, tuple) else [shape]
    is_valid = all(isinstance(n, Expr) or (is_whole(n) and n >= -1) for n in new)
    open_axes = [axis for axis, n in enumerate(new) if is_whole(n) and n == -1]
    expect(is_valid and len(open_axes) <= 1, "shape", shape, "extents, of which one may be -1")
    size, subject = product(x.shape), f"the size of '{x.name}' {x.shape}"
    for axis in open_axes:
        known = product(replaced(new, axis, 1))
        expect(not same(known, 0), "shape", shape, "no extent of 0 beside a -1")
        new[axis] = exact_quotient(subject, size, known)
    expect_extent(subject, size, product(new), f"the {product(new)} of {tuple(new)}")

    def element(*i: Any) -> Any:
        indices: list[Any] = []
        for before, after in _regrouped(x.shape, new):
            indices += unravel(flat(i[after], new[after]), x.shape[before])
        return x(*indices)

    return tabulate(new, element, "reshape")


@built_in(takes_list=True)
def concat(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Tensors joined along an axis.

    Args:
        tensors: One or more tensors or arrays.
        axis: The axis to join along.

    Returns:
        A tensor whose extent there is the sum of theirs.

    Raises:
        OperatorError: They differ in dtype, or in another extent.

    Examples:
        >>> te.evaluate(te.ops.concat([np.array([1, 2]), np.array([3])])).tolist()
        [1, 2, 3]
    """
    expect(tensors, "the number of tensors", 0, "at least 1")
    first = tensors[0]
    axis = axis_of(first, axis)
    for tensor in tensors:
        expect_dtype("input", tensor, [first.dtype])
        expect_rank("input", tensor, first.ndim, first.ndim)
        expect_shape("input", tensor, replaced(first.shape, axis, tensor.shape[axis]))
    parts = [tensor for tensor in tensors if not same(tensor.shape[axis], 0)] or [first]
    starts = [0, *map(simplified, itertools.accumulate(part.shape[axis] for part in parts))]

    def among(low: int, high: int, i: Sequence[Any]) -> Any:
        """By bisection, so that an element of many parts takes few tests."""
        if high - low == 1:
            return parts[low][replaced(i, axis, i[axis] - starts[low])]
        middle = (low + high) // 2
        is_early = i[axis] < starts[middle]
        return lang.if_then_else(is_early, among(low, middle, i), among(middle, high, i))

    shape = replaced(first.shape, axis, starts[-1])
    return tabulate(shape, lambda *i: among(0, len(parts), i), "concat")


@built_in()
def slice(
    x: Operand,
    starts: Any,
    ends: Any,
    axes: int | Sequence[int] | None = None,
    steps: int | Sequence[int] = 1,
) -> Tensor:
    """`x[start:end:step]` along some axes, with bounds as in Python.

    Args:
        x: A tensor or an array.
        starts: A whole number or None, for each of `axes`.
        ends: Likewise. The element at an end is left out.
        axes: The axes to slice. By default they are the first ones.
        steps: One step for all those axes, or one for each. A negative one goes backwards.

    Returns:
        A tensor of the same rank.

    Raises:
        OperatorError: A step is 0, or the bounds do not match the axes.

    Examples:
        >>> te.evaluate(te.ops.slice(np.arange(6), 1, None, steps=2)).tolist()
        [1, 3, 5]
    """
    starts, ends = (bound if isinstance(bound, tuple) else (bound,) for bound in (starts, ends))
    along = distinct_axes(x, tuple(range(len(starts))) if axes is None else axes)
    for name, bounds in (("starts", starts), ("ends", ends)):
        is_valid = len(bounds) == len(along) and all(n is None or is_whole(n) for n in bounds)
        expect(is_valid, name, bounds, f"a whole number or None for each of the axes {along}")
    strides = per_axis("steps", steps, len(along), least=None)
    expect(all(strides), "steps", steps, "no step of 0")
    shape, walks = list(x.shape), {}
    for axis, start, end, step in zip(along, starts, ends, strides, strict=True):
        step = max(-_FAR, min(step, _FAR))
        first, stop = _bounds(x.shape[axis], start, end, step)
        shape[axis] = larger(ceil_div(stop - first if step > 0 else first - stop, abs(step)), 0)
        walks[axis] = first, step

    def element(*i: Any) -> Any:
        return x(*(walks[n][0] + k * walks[n][1] if n in walks else k for n, k in enumerate(i)))

    return tabulate(shape, element, "slice")


@built_in()
def window(x: Operand, axis: int, first: Any, count: Any, step: int = 1) -> Tensor:
    """A slice along one axis, whose bounds may be symbolic. The caller has checked them.

    It may know more of the sizes than a formula can. A guard that always holds then proves the
    read, which costs less than a check, and leaves all schedules open.
    """
    shape, length = replaced(x.shape, axis, count), x.shape[axis]

    def element(*i: Any) -> Any:
        return x[replaced(i, axis, first + i[axis] * step)]

    def guarded(*i: Any) -> Any:
        index = first + i[axis] * step
        limits = [index, length - 1 - index]
        tests = [limit >= 0 for limit in limits if not prove(as_index(limit))]
        return lang.if_then_else(lang.all(*tests), element(*i), lang.const(0, x.dtype))

    result = tabulate(shape, element, "slice")
    assert isinstance(result.op, ComputeOp)
    [read] = result.op.body
    is_proved = isinstance(read, Read) and read.safety is not Safety.CHECKED and not read.deferred
    return result if is_proved else tabulate(shape, guarded, "slice")


@built_in()
def pad(x: Operand, padding: Any, mode: str = "constant", value: float = 0) -> Tensor:
    """A tensor extended at the ends of its axes.

    Args:
        x: A tensor or an array.
        padding: Amounts, spelled as in `conv` but for every axis. A negative one crops. Those
            in pairs may be symbolic.
        mode: What fills the new places: `"constant"`, `"edge"`, `"reflect"` or `"wrap"`.
        value: The constant.

    Returns:
        A tensor of the same rank and dtype.

    Raises:
        OperatorError: More is cropped than there is, or nothing is left to repeat.

    Examples:
        >>> te.evaluate(te.ops.pad(np.array([1, 2, 3]), [(2, 0)], "reflect")).tolist()
        [3, 2, 1, 2, 3]
    """
    expect_choice("mode", mode, ("constant", "edge", "reflect", "wrap"))
    ends = padding_ends(padding, x.ndim)
    shape = [n + before + after for n, (before, after) in zip(x.shape, ends, strict=True)]
    # What is cropped is gone before the rest is extended.
    crops = [[simplified(smaller(amount, 0)) for amount in pair] for pair in ends]
    kept = [simplified(n + sum(pair)) for n, pair in zip(x.shape, crops, strict=True)]
    grows = [[not same(larger(amount, 0), 0) for amount in pair] for pair in ends]
    for length, total, pair in zip(kept, shape, grows, strict=True):
        length, least = (total, 0) if mode == "constant" else (length, int(any(pair)))
        expect_at_least(f"an extent of '{x.name}', once cropped,", length, least)

    def element(*i: Any) -> Any:
        source, inside = [], []
        for n, (is_late, is_early) in enumerate(grows):
            index, crop = i[n] - ends[n][0], crops[n][0]
            if mode == "constant":
                inside += [index >= 0] * is_late + [index < x.shape[n]] * is_early
            elif is_late or is_early:
                index = brought_inside(index if same(crop, 0) else index + crop, kept[n], mode)
                index = index if same(crop, 0) else index - crop
            source.append(index)
        if any(isinstance(length, int) and length < 0 for length in kept):
            return lang.const(value, x.dtype)
        if not inside:
            return x(*source)
        return lang.if_then_else(lang.all(*inside), x(*source), lang.const(value, x.dtype))

    return tabulate(shape, element, "pad")


def padding_ends(padding: Any, rank: int) -> list[tuple[Any, Any]]:
    """The amounts that `pad` is given, as pairs. Those that come as pairs may be symbolic."""

    def numeric(x: Any) -> Any:
        return tuple(0 if isinstance(n, Expr) else n for n in x) if isinstance(x, tuple) else x

    has_pairs = isinstance(padding, tuple) and any(isinstance(x, tuple) for x in padding)
    ends = both_ends("padding", tuple(map(numeric, padding)) if has_pairs else padding, rank, None)
    return [(simplified(a), simplified(b)) for a, b in padding] if has_pairs else list(ends)


@built_in(inputs=2)
def gather(x: Operand, indices: Operand, axis: int = 0) -> Tensor:
    """The elements at given indices along an axis: NumPy's `take`.

    An index that is out of range raises `te.OutOfBoundsError` when the kernel is called.

    Args:
        x: A tensor or an array.
        indices: Integers. A negative one counts from the end.
        axis: The axis that they index.

    Returns:
        A tensor in whose shape that of `indices` replaces the axis.

    Raises:
        OperatorError: The indices are not integers.

    Examples:
        >>> te.evaluate(te.ops.gather(np.array([5, 6, 7]), np.array([-1, 0]))).tolist()
        [7, 5]
    """
    expect_dtype("indices", indices, dtypes.INTEGERS)
    axis = axis_of(x, axis)
    end = axis + indices.ndim

    def element(*i: Any) -> Any:
        index = indices[i[axis:end]]
        if indices.dtype in dtypes.SIGNED:
            index = wrapped(index, x.shape[axis])
        return x(*i[:axis], index, *i[end:])

    return tabulate([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]], element, "gather")


def _permutation(x: Tensor, name: str, given: Any) -> list[int]:
    order = distinct_axes(x, given, name)
    expect(len(order) == x.ndim, name, given, f"each of the {x.ndim} axes of '{x.name}'")
    return order


def _reordered(x: Tensor, order: Sequence[int], name: str) -> Tensor:
    shape = [x.shape[axis] for axis in order]
    return tabulate(shape, lambda *i: x(*(i[order.index(axis)] for axis in range(x.ndim))), name)


def _regrouped(
    old: Sequence[Any], new: Sequence[Any]
) -> list[tuple[builtins.slice, builtins.slice]]:
    """The shortest runs of old and of new axes that hold the same elements."""
    cuts = [(0, 0)]
    for a in range(1, len(old)):
        done = product(old[:a])
        matches = (b for b in range(cuts[-1][1], len(new) + 1) if same(done, product(new[:b])))
        cuts += [(a, b) for b in itertools.islice(matches, 1)]
    ends = itertools.pairwise([*cuts, (len(old), len(new))])
    return [(builtins.slice(a, c), builtins.slice(b, d)) for (a, b), (c, d) in ends]


def _bounds(length: Any, start: int | None, end: int | None, step: int) -> tuple[Any, Any]:
    """What `slice.indices` gives, for a length that may be symbolic."""
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def bound(given: int | None, default: Any) -> Any:
        if given is None or abs(given) >= _FAR:
            return default if given is None else high if given > 0 else low
        return simplified(smaller(given, high) if given >= 0 else larger(length + given, low))

    first, stop = (low, high) if step > 0 else (high, low)
    return bound(start, first), bound(end, stop)


def brought_inside(index: Any, length: Any, mode: str) -> Any:
    """An index that may be outside an axis, brought back into it."""
    if mode == "edge":
        return clamped(index, length)
    if mode == "wrap":
        return index % larger(length, 1)
    last = length - 1
    return last - lang.abs(index % larger(2 * last, 1) - last)
