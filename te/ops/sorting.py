"""Sorting and top-k, written with counts, gathers and scatters.

Each element gets an integer key that orders as it does. Equal keys go by index, so the order is
total, and an element's place in it is the number of elements that come before it.

A short row is sorted by counting those, and scattering each element to its place. A long one is
left to `merging`.

A symbolic length has no known number of merges. It is counted in runs, and each of a few merges
takes many runs at once: an element's new place is its place in its own run, plus the number that a
binary search finds before it in each of the others.

    runs     1 5 8 | 2 5 9        places     0 2 4 | 1 3 5

The first k of a long row lie in the k blocks that have the best keys, since any other block has k
better ones before it. So `top_k` takes the best of each block, finds the first k of those in the
same way, and goes on with just their blocks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from te import lang
from te.lang import Expr, Tensor, dtypes
from te.lang.indexing import as_extent
from te.ops.base import Operand, built_in
from te.ops.checks import axis_of, expect
from te.ops.formulas import ceil_div, larger, smaller, tabulate
from te.ops.merging import LONGEST_RUN, merge_sorted

_COUNTED = 128  # elements that are compared each with each, where a longer row has a better way
_SHORT_BLOCK, _LONG_BLOCK = 16, 64
_WAYS = (16, 16, None)  # the runs that each merge of a symbolic length takes; the last takes all
_MOST_CHOSEN = 4096  # a symbolic k or length that cannot be larger needs no full merge sort


class _Rows(NamedTuple):
    """Keys along the last axis, of which the greatest comes first, and where each came from.

    Both are functions of the indices, so that the keys of a large input need not be stored.
    """

    shape: tuple[Any, ...]
    key: Callable[..., Any]
    source: Callable[..., Any] = lambda *i: i[-1]

    @property
    def outer(self) -> tuple[Any, ...]:
        return self.shape[:-1]

    @property
    def length(self) -> Any:
        return self.shape[-1]


@built_in()
def sort(x: Operand, axis: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    """The elements in order along an axis, and their indices. Equal ones keep their order.

    NaN is greater than any number.

    Args:
        x: A tensor of any dtype.
        axis: The axis to sort.
        descending: Whether the greatest come first.

    Returns:
        The values, and in int64 the index that each had.

    Raises:
        OperatorError: There is no such axis.

    Examples:
        >>> [x.tolist() for x in te.evaluate(te.ops.sort(np.array([3, 1, 3, 2])))]
        [[1, 2, 3, 3], [1, 3, 0, 2]]
    """
    length = x.shape[axis := axis_of(x, axis)]
    return _taken(x, axis, _sorted(_keyed(x, axis, descending), length), length, "sort")


@built_in()
def top_k(x: Operand, k: Any, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The first k elements of `sort`, without sorting the rest.

    Args:
        x: A tensor of any dtype.
        k: How many to take. If it or the axis is symbolic, a call that has fewer is out of bounds.
        axis: The axis to take them from.
        largest: Whether to take the greatest, or the least.

    Returns:
        The values, best first, and in int64 the index that each had. Of equal ones, the first is
        taken. NaN is greater than any number.

    Raises:
        OperatorError: There is no such axis, or it has fewer than k elements.

    Examples:
        >>> [x.tolist() for x in te.evaluate(te.ops.top_k(np.array([3, 9, 4, 9]), 3))]
        [[9, 9, 4], [1, 3, 2]]
    """
    axis = axis_of(x, axis)
    length = x.shape[axis]
    most, rows = length if isinstance(length, int) else math.inf, _keyed(x, axis, largest)
    if not isinstance(k, Expr):
        expect(type(k) is int and 0 <= k <= most, "k", k, f"a whole number from 0 to {length}")
        return _taken(x, axis, _best(rows, k), k, "top_k")
    bound = max(as_extent(k, "k").high, 0)
    first = _best(rows, int(min(bound, most))) if bound <= _MOST_CHOSEN else _sorted(rows, length)
    return _taken(x, axis, first, k, "top_k")


def _keyed(x: Tensor, axis: int, descending: bool) -> _Rows:
    def key(*i: Any) -> Any:
        ordered = ordered_bits(x(*i[:axis], i[-1], *i[axis:-1]))
        return ordered if descending else ~ordered

    shape = (*x.shape[:axis], *x.shape[axis + 1 :], x.shape[axis])
    return _Rows(shape, key)


def ordered_bits(value: Any) -> Any:
    """An integer of at least 32 bits that compares as the value does."""
    if value.dtype not in dtypes.FLOATS:
        return value.astype("int32") if dtypes.size_of(value.dtype) < 4 else value
    value = value.astype(dtypes.accumulator(value.dtype))
    integer = value.dtype.replace("float", "int")
    greatest = dtypes.integer_range(integer)[1]
    magnitude = value.view(integer) & greatest
    number = lang.if_then_else(value < 0, -magnitude, magnitude)
    return lang.if_then_else(lang.isnan(value), greatest, number)


def _taken(x: Tensor, axis: int, first: Tensor, count: Any, name: str) -> tuple[Tensor, Tensor]:
    """So many values and indices, given the indices with their axis last."""

    def index(*i: Any) -> Any:
        return first(*i[:axis], *i[axis + 1 :], i[axis]).astype("int64")

    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    values = tabulate(shape, lambda *i: x(*i[:axis], index(*i), *i[axis + 1 :]), name)
    return values, tabulate(shape, index, f"{name}.indices")


def _best(rows: _Rows, count: int) -> Tensor:
    """The sources of the first `count` keys."""
    length, is_static = rows.length, isinstance(rows.length, int)
    block = _SHORT_BLOCK if is_static and length < 4 * _LONG_BLOCK * count else _LONG_BLOCK
    if is_static and (length <= _COUNTED or 2 * block * count > length or not count):
        return _sorted(rows, count)

    def key(*i: Any) -> Any:
        """Past the end it is the least, and so comes after every real one."""
        real = rows.key(*i[:-1], lang.min(i[-1], length - 1))
        return lang.if_then_else(i[-1] < length, real, lang.min_value(real.dtype))

    def best_of_block(*i: Any) -> Any:
        r = lang.reduce_axis((0, block), "r")
        return lang.max(key(*i[:-1], i[-1] * block + r), axis=r)

    blocks = ceil_div(length, block) if is_static else lang.max(ceil_div(length, block), count)
    best = tabulate((*rows.outer, blocks), best_of_block, "maxima")
    maxima = _Rows(best.shape, best)
    # Of a symbolic number they are few enough to count, which is quicker to compile.
    ranked = _best(maxima, count) if is_static else _sorted(maxima, count, may_merge=False)
    # In the order in which they lie, so that equal keys still go by index.
    chosen = _sorted(_Rows(ranked.shape, lambda *i: -ranked[i], ranked), count)

    def place(*i: Any) -> Any:
        return chosen(*i[:-1], i[-1] // block).astype("int64") * block + i[-1] % block

    kept = tabulate((*rows.outer, count * block), lambda *i: key(*i[:-1], place(*i)), "kept")
    return _best(_Rows(kept.shape, kept, lambda *i: rows.source(*i[:-1], place(*i))), count)


def _sorted(rows: _Rows, count: Any, may_merge: bool = True) -> Tensor:
    """The sources of the first `count` keys, by sorting them all."""
    if isinstance(length := rows.length, int) and length > LONGEST_RUN:
        return _merge_sorted(rows, count)
    keys, source = tabulate(rows.shape, lambda *i: rows.key(*i), "keys"), rows.source
    is_short = as_extent(length, "a length").high <= _MOST_CHOSEN
    run, merges = (_COUNTED, _WAYS) if may_merge and not is_short else (length, ())

    def ahead(*i: Any) -> Any:
        """How many of its own run come before an element."""
        r = lang.reduce_axis((0, smaller(run, length) if merges else run), "r")
        at = i[-1] // run * run + r if merges else r
        other = keys(*i[:-1], lang.min(at, length - 1) if merges else at)
        is_ahead = (other > keys[i]) | ((other == keys[i]) & (at < i[-1]))
        return lang.sum((is_ahead & (at < length)).astype("int32"), axis=r)

    ranks = tabulate(keys.shape, ahead, "ranks")
    place: Callable[..., Any] = partial(_place_in_run, ranks, run) if merges else ranks
    for ways in merges:
        source = _moved(source, keys.shape, place, length)
        keys = _moved(keys, keys.shape, place, length)
        place = _place_in_group(keys, run, ways)
        run *= ways or 1
    return _moved(source, keys.shape, place, count)


def _merge_sorted(rows: _Rows, count: Any) -> Tensor:
    """The same for a long row. A key of 32 bits and its position share one int64."""

    def entry(*i: Any) -> Sequence[Any]:
        key = ~rows.key(*i)  # so that the least comes first
        bits = 8 * dtypes.size_of(key.dtype)
        if key.dtype not in dtypes.SIGNED:
            key = (key ^ 1 << bits - 1).astype(f"int{bits}")
        return [key, i[-1]] if bits == 64 else [(key.astype("int64") << 32) + i[-1]]

    entries = merge_sorted(rows.shape, entry)

    def source(*i: Any) -> Any:
        return rows.source(*i[:-1], entries(*i)[-1].astype("int32"))

    return tabulate((*rows.outer, count), source, "sources")


def _place_in_run(ranks: Tensor, run: int, *i: Any) -> Any:
    return i[-1] // run * run + ranks[i]


def _place_in_group(keys: Tensor, run: int, ways: int | None) -> Tensor:
    """Where each key goes when so many sorted runs are merged at once, or else all."""
    runs = ceil_div(keys.shape[-1], run)

    def place(*i: Any) -> Any:
        own = i[-1] // run
        first = own // ways * ways if ways else 0
        r = lang.reduce_axis((0, larger((smaller(runs, ways) if ways else runs) - 1, 0)), "r")
        other = first + r + (first + r >= own)
        found = _ahead_in_run(keys, i, other * run, run, other < own)
        return (first * run + i[-1] % run + lang.sum(found, axis=r)).astype("int32")

    return tabulate(keys.shape, place, "places")


def _ahead_in_run(keys: Tensor, i: tuple[Any, ...], start: Any, run: int, wins_ties: Any) -> Any:
    """How many of the sorted run at `start` come before an element, by a binary search."""
    length, found = keys.shape[-1], lang.const(0, "int64")
    for step in (1 << n for n in reversed(range(run.bit_length()))):
        at = start + found + step - 1
        other = keys(*i[:-1], lang.clip(at, 0, length - 1))
        is_ahead = (other > keys[i]) | ((other == keys[i]) & wins_ties)
        found += lang.if_then_else(is_ahead & (found + step <= run) & (at < length), step, 0)
    return found


def _moved(
    value: Callable[..., Any], shape: tuple[Any, ...], place: Callable[..., Any], count: Any
) -> Tensor:
    """The values at their new places, of which only the first `count` are kept."""
    dtype = value.dtype if isinstance(value, Tensor) else "int32"
    zeros = tabulate((*shape[:-1], count), lambda *_: lang.const(0, dtype), "zeros")

    def update(*i: Any) -> Any:
        return (*i[:-1], place(*i)), value(*i), place(*i) < count

    moved: Tensor = lang.scatter(zeros, shape, update, name="moved")
    return moved
