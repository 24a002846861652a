"""Reducing a list of terms that each name their element, for scatters and ragged rows.

The terms are sorted by element, keeping their order. Neighbours of one element are then merged in
pairs, until each element has one:

    elements   0 0 0 2 5 5   ->   0    0 2 5    ->   0      2 5
    terms      a b c d e f        a·b  c d e·f       a·b·c  d e·f

That is a segmented reduction (Blelloch, "Vector Models for Data-Parallel Computing", 1990).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from te.evaluator.arithmetic import Sample
from te.lang.dtypes import Array

Merge = Callable[[list[Sample], list[Sample]], list[Sample]]


def reduce_segments(
    elements: Array, terms: Sequence[Sample], merge: Merge
) -> tuple[Array, list[Sample]]:
    """The distinct elements, and the reduction of each one's terms."""
    order = np.argsort(elements, kind="stable")
    elements, parts = elements[order], [term.take(order) for term in terms]
    while (has_next := np.append(elements[1:] == elements[:-1], False)).any():
        places = np.arange(len(elements))
        is_first = np.append(True, ~has_next[:-1])
        is_even = (places - np.maximum.accumulate(places * is_first)) % 2 == 0
        kept = np.flatnonzero(is_even)
        paired = kept[has_next[kept]]
        merged = merge([x.take(paired) for x in parts], [x.take(paired + 1) for x in parts])
        elements, parts = elements[kept], [x.take(kept) for x in parts]
        place(parts, has_next[kept], merged)
    return elements, parts


def ragged_points(starts: Array, stops: Array, most: int) -> Iterator[tuple[Array, Array]]:
    """The row and the value of each step of some ranges, in order, `most` at a time."""
    ends = np.cumsum(lengths := np.maximum(stops - starts, 0))
    for first in range(0, int(lengths.sum()), most):
        steps = np.arange(first, min(first + most, ends[-1]))
        rows = np.searchsorted(ends, steps, side="right")
        yield rows, steps + (starts + lengths - ends)[rows]


def place(results: list[Sample], where: Any, samples: Sequence[Sample]) -> None:
    """Put samples into a part of others, which get errors if those have any."""
    for n, (value, error) in enumerate(samples):
        results[n].value[where] = value
        if error is not None or results[n].error is not None:
            errors = results[n].error
            errors = np.zeros(results[n].value.shape) if errors is None else errors
            errors[where] = 0 if error is None else error
            results[n] = Sample(results[n].value, errors)
