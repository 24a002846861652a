"""A merge sort of rows of known length, in which nothing branches and nearly all is vectorized.

It sorts *entries*, which are tuples of int64s that all differ. Short runs of them are sorted by
counting, and then merged in pairs. The result of a merge is cut into chunks. One binary search for
each chunk finds how many of the entries before it come from either run. Its own are then among the
next few of both:

    first    1 5 | 8 9          second    2 4 | 6 7          result    1 2 4 5 | 6 7 8 9

Entry k of the result is the least that k + 1 entries can end with. So it is a minimum, over the
ways to take them from the two runs, of the greater of the last two that are taken:

    result[k] = min over i of max(first[i - 1], second[k - i])

That has the form of a convolution, and is scheduled like one. The search is that of Odeh et al.,
"Merge Path: Parallel Merging Made Simple" (2012).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from te import lang
from te.lang import Tensor
from te.ops.formulas import ceil_div, tabulate

LONGEST_RUN = 256  # that is sorted by counting, which up to here takes no longer than a merge
_CHUNK = 16
_LEAST, _GREATEST = lang.min_value("int64"), lang.max_value("int64")

Entry = Sequence[Any]
Entries = Callable[..., Entry]  # of indices


def merge_sorted(shape: Sequence[Any], entries: Entries) -> Entries:
    """The entries in rising order along the last axis. Their last 32 bits must be below 2³¹."""
    *outer, length = shape
    levels = ((length - 1) // LONGEST_RUN).bit_length()
    run = ceil_div(length, _CHUNK << levels) * _CHUNK

    def in_run(*i: Any) -> Entry:
        """Those past the end differ too, and come after all the others."""
        at = i[-2] * run + i[-1]
        real = entries(*i[:-2], lang.min(at, length - 1))
        filler = [*[_GREATEST] * (len(real) - 1), _GREATEST - (run << levels) + at]
        return _chosen(at < length, real, filler)

    runs = _counted((*outer, 1 << levels, run), in_run)
    for level in range(levels):
        runs = _merged((*outer, 1 << levels - level, run << level), runs)
    return lambda *i: runs(*i[:-1], 0, i[-1])


def _counted(shape: Sequence[Any], entries: Entries) -> Entries:
    """Each goes to the place in its run that is the number of lesser ones."""
    stored, r = _stored(shape, entries, "entries"), lang.reduce_axis((0, shape[-1]), "r")

    def lesser(*i: Any) -> Any:
        return lang.sum(_is_less(_at(stored, *i[:-1], r), _at(stored, *i)).astype("int64"), axis=r)

    ranks = tabulate(shape, lesser, "ranks")

    def update(*i: Any) -> Any:
        return (*i[:-1], ranks[i]), _at(stored, *i)

    moved = _listed(lang.scatter(stored, shape, update, name="moved"))
    return lambda *i: _at(moved, *i)


def _merged(shape: Sequence[Any], entries: Entries) -> Entries:
    """Half as many runs, which are twice as long. The last two axes are runs and their entries."""
    *outer, count, run = shape
    chunks = (*outer, count // 2, 2 * run // _CHUNK)

    def between_ends(*i: Any) -> Entry:
        at = i[-1] - _CHUNK
        real, end = entries(*i[:-1], at), lang.if_then_else(at < 0, _LEAST, _GREATEST)
        return _chosen((at >= 0) & (at < run), real, [end] * len(real))

    runs = _stored((*outer, count, run + 2 * _CHUNK), between_ends, "runs")

    def near(chunk: Sequence[Any], side: int, start: Any, step: Any) -> Entry:
        """An entry of the first or the second run of a chunk's pair."""
        at = lang.clip(start, 0, run) + (_CHUNK + step)
        return _at(runs, *chunk[:-2], 2 * chunk[-2] + side, at)

    def from_first(*chunk: Any) -> Any:
        before = chunk[-1] * _CHUNK
        found, most = lang.max(before - run, 0), lang.min(before, run)
        for step in (1 << n for n in reversed(range(run.bit_length()))):
            more = lang.min(found + step, most)
            is_ahead = _is_less(near(chunk, 0, more, -1), near(chunk, 1, before - more, 0))
            found = lang.if_then_else(is_ahead, more, found)
        return found

    taken, r = tabulate(chunks, from_first, "taken"), lang.reduce_axis((0, _CHUNK + 1), "r")

    def least(*i: Any) -> Entry:
        *chunk, k = i
        first = near(chunk, 0, taken(*chunk), r - 1)
        second = near(chunk, 1, chunk[-1] * _CHUNK - taken(*chunk), k - r)
        if len(first) == 1:
            return [lang.min(lang.max(first[0], second[0]), axis=r)]
        return _listed(_least(tuple(_chosen(_is_less(first, second), second, first)), axis=r))

    result = _stored((*chunks, _CHUNK), least, "merged")
    return lambda *i: _at(result, *i[:-1], i[-1] // _CHUNK, i[-1] % _CHUNK)


def _is_less(a: Entry, b: Entry) -> Any:
    if len(a) == 1:
        return a[0] < b[0]
    return (a[0] < b[0]) | ((a[0] == b[0]) & _is_less(a[1:], b[1:]))


def _chosen(condition: Any, a: Entry, b: Entry) -> Entry:
    return [lang.if_then_else(condition, x, y) for x, y in zip(a, b, strict=True)]


def _stored(shape: Sequence[Any], entries: Entries, name: str) -> Sequence[Tensor]:
    return _listed(lang.compute(tuple(shape), lambda *i: tuple(entries(*i)), name))


def _at(tensors: Sequence[Tensor], *indices: Any) -> Entry:
    return [x(*indices) for x in tensors]


def _listed(results: Any) -> Sequence[Any]:
    return results if isinstance(results, list | tuple) else [results]


_least = lang.comm_reducer(
    lambda a, b: _chosen(_is_less(b, a), b, a),
    lambda *dtypes: [lang.max_value(x) for x in dtypes],
    "least",
)
