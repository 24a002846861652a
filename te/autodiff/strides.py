"""Transposing a strided read without its holes.

Of the points (y, r) that read X[2 * y + r], an even element has only those with an even r. So each
residue, or *phase*, is a problem of its own, with no stride:

    r = 2 * t        X[2 * (y + t)]        even[q] = sum(term(q - t, 2 * t), axis=t)
    r = 2 * t + 1    X[2 * (y + t) + 1]    odd[q] = sum(term(q - t, 2 * t + 1), axis=t)

The phases are then interleaved. If they all have as many taps, or are too many, they are one more
axis of one tensor. This is the sub-pixel form of a transposed convolution.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from te.arith import ZERO, Index, Var, maximum
from te.autodiff.formulas import (
    added,
    as_formula,
    declared,
    reduce_axis,
    replaced,
    substituted,
    typical,
)
from te.autodiff.transpose import Terms, transposed
from te.lang.expr import Axis, Expr, nodes
from te.lang.indexing import exact_index
from te.lang.tensor import Read, Tensor, spatial_axes

_MOST_PHASES = 16  # with stages of their own


class _Window(NamedTuple):
    """An index `stride * place + dilation * tap + start`."""

    place: Axis
    stride: int
    tap: Axis
    dilation: int
    start: Index

    @property
    def period(self) -> int:
        """The taps from one to the next of the same phase."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def phases(self) -> int:
        return min(self.period, int(self.tap.extent))

    @property
    def is_even(self) -> bool:
        return int(self.tap.extent) % self.phases == 0


def transposed_by_phases(terms: Terms, like: Sequence[Axis], name: str) -> Tensor:
    """As `transposed`, which it comes down to where there is no strided window."""
    found = {n: _window(terms, n) for n in range(len(like))}
    if not (windows := {n: window for n, window in found.items() if window}):
        return transposed(terms, like, name)
    uneven = {n: x for n, x in windows.items() if not x.is_even}
    if math.prod(x.phases for x in uneven.values()) > _MOST_PHASES:
        uneven = {}
    choices = itertools.product(*(range(x.phases) for x in uneven.values()))
    fixed = (dict(zip(uneven, choice, strict=True)) for choice in choices)
    return added([_phase(terms, like, name, windows, x) for x in fixed], name)


def _window(terms: Terms, dimension: int) -> _Window | None:
    index = exact_index(terms.indices[dimension])
    elsewhere = set(
        nodes([*terms.indices[:dimension], *terms.indices[dimension + 1 :], *terms.rows])
    )
    axes = [x for x in terms.axes if index and x.var in index.variables]
    if not index or len(axes) != 2 or not elsewhere.isdisjoint(axes):
        return None
    tap, place = sorted(axes, key=lambda x: (not x.is_reduction, typical(x.extent)))
    stride, dilation = index.stride(place.var) or 0, index.stride(tap.var) or 0
    if stride < 2 or dilation < 1 or not tap.extent.value:
        return None
    starts: dict[Var, Index] = {x.var: x.start for x in axes}
    return _Window(place, stride, tap, dilation, index.substitute(starts))


def _phase(
    terms: Terms,
    like: Sequence[Axis],
    name: str,
    windows: Mapping[int, _Window],
    fixed: Mapping[int, int],
) -> Tensor:
    """The part from these phases of some windows, and from all phases of the others."""
    axes, values, new_axes = list(like), dict[Axis, Expr](), list[Axis]()
    inner, outer, guard = list(terms.indices), list[Expr](like), list[Expr]()
    for n, window in windows.items():
        place, stride, tap, dilation, start = window
        first = Index.of(fixed.get(n, 0))
        taps = -(-(int(tap.extent) - int(first)) // window.period)
        new_axes.append(step := reduce_axis(tap.name, Index.of(taps)))
        phase = shown = first
        if n not in fixed and window.phases > 1:
            new_axes.append(own := reduce_axis("phase", Index.of(window.phases)))
            axes += spatial_axes(["phase"], [own.extent])
            inner.append(own)
            phase, shown = own.var.index, axes[-1].var.index
        offset = step.var.index * window.period + phase
        values[tap] = as_formula(tap.start + offset)
        guard += [as_formula(offset) < int(tap.extent)] * (offset.high >= int(tap.extent))
        reach = dilation * window.period // stride
        inner[n] = as_formula(place.var.index - place.start + step.var.index * reach)
        [axes[n]] = spatial_axes([like[n].name], [maximum(place.extent + (taps - 1) * reach, ZERO)])
        outer[n] = as_formula(axes[n].var.index * stride + shown * dilation + start)
    terms = terms._replace(indices=inner, guard=(*guard, *terms.guard)).at(values, new_axes)
    if not terms.guard:
        places = {window.place for window in windows.values()}
        weights = (x for x in nodes([terms.value]) if _is_of_taps(x, places, new_axes))
        own_taps: dict[Expr, Expr] = {x: _tabulated(x) for x in weights}
        terms = terms._replace(value=replaced(terms.value, own_taps))
    sums = transposed(terms, axes, f"{name}.phase")
    return transposed(Terms(axes, outer, sums(*axes)), like, name)


def _is_of_taps(x: Expr, places: set[Axis], taps: Sequence[Axis]) -> bool:
    if not isinstance(x, Read) or any(index.reads_data for index in x.operands):
        return False
    used = set(nodes(x.operands))
    return used.isdisjoint(places) and not used.isdisjoint(taps)


def _tabulated(read: Expr) -> Expr:
    """The same read of a copy with just one phase's taps, which a schedule can pack for it."""
    assert isinstance(read, Read)
    axes = [x for x in nodes(read.operands) if isinstance(x, Axis)]
    own = spatial_axes((x.name for x in axes), (x.extent for x in axes))
    shifted = {x: as_formula(y.var.index + x.start) for x, y in zip(axes, own, strict=True)}
    copy = declared(f"{read.name}.taps", own, substituted([read], shifted)[0])
    return copy(*(as_formula(x.var.index - x.start) for x in axes))
