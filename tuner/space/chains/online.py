"""A chain that is merged online and then scheduled as one group, as a GPU takes attention.

A CPU gives each stage of a block a sketch of its own. On a GPU the stages must agree on which
thread holds which element, so that scores stay in registers. So one sketch takes them all, by their
roles. For `O[h, i, d]`:

    scores     sum(Q[h, i, c] * K[h, j, c])      or any other reduction over a short depth
    maximum    of a block of the scores, after any scale, bias, cap or mask
    powers     exp(score - maximum)
    totals     their sums, which do not move with d
    products   their sums with V[h, j, d]

The *columns* are d, and the *terms* j. The *rows* are the axis along which most results share K and
V: the queries, or for a single query the heads of a group.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from schedules import Schedule, ScheduleError
from schedules.online import nearest_maximum
from schedules.schedule import graph_of
from schedules.state import Graph, StageState
from te.lang import dtypes
from te.lang.expr import Call, Expr, Op
from te.lang.shapes import Sizes
from te.lang.tensor import ComputeOp, Read
from te.walk import postorder
from tuner.space.analysis import Access, Summary, constant_stages, element_count
from tuner.space.chains.cutting import Style, unmasked_blocks
from tuner.space.chains.sources import Sources, readers_in
from tuner.space.fusion import Group

_LONGEST_SIDE = 256  # of the depth and of the columns, which a block holds whole


class OnlineStyle(NamedTuple):
    """The most terms of a block, and the dtype in which the products take their weights."""

    terms: int
    weights: str

    @property
    def name(self) -> str:
        return f"{self.terms} terms in {self.weights}"


@dataclass(eq=False, kw_only=True)
class OnlineGroup(Group):
    """Its `epilogue` and `anchor` are the merged stage, against whose axes everything is given."""

    style: OnlineStyle
    sources: Sources
    scores: StageState
    maximum: StageState
    powers: StageState
    sums: Sequence[StageState]
    blocks: float  # of terms, that masks leave a row on average

    @property
    def stages(self) -> list[StageState]:
        return [self.scores, self.maximum, self.powers, *self.sums]

    @property
    def members(self) -> list[Summary]:
        return [self.anchor, *map(self.summary, self.stages)]

    @cached_property
    def columns(self) -> list[int]:
        is_column = self.sources.is_spatial & ~self.use(self.maximum).depends
        return [int(n) for n in np.flatnonzero(is_column & (self.anchor.extents > 1))]

    @property
    def products(self) -> list[StageState]:
        return [x for x in self.sums if self.use(x).depends[self.columns].any()]

    @cached_property
    def rows(self) -> int:
        axes = [n for n in range(self.anchor.spatial) if n not in self.columns]
        return max(reversed(axes), key=self.sharers)

    def sharers(self, axis: int) -> float:
        """How many neighbours along an axis read the same keys and values."""
        slope = max(x.slopes[:, axis].max() for *_, x in self.operands if x.depends[-1])
        return float(min(self.anchor.extents[axis], max(1 / slope, 1) if slope else math.inf))

    @cached_property
    def operands(self) -> list[tuple[StageState, Access, Access]]:
        """Each reader, what its terms read from outside, and that against the last's axes."""
        found = []
        for stage in (self.scores, *self.products):
            own, reads = self.summary(stage), self.sources.reads([stage])
            for access, read in zip(own.step.accesses, reads, strict=False):
                if access.source is not self.powers and access.depends[own.spatial :].any():
                    found.append((stage, access, read))
        return found

    def summary(self, stage: StageState) -> Summary:
        summary = self.sources.producers[stage].summary
        assert summary is not None
        return summary

    def use(self, stage: StageState) -> Access:
        return self.sources.producers[stage].use

    def dimensions(self, stage: StageState, axis: int) -> list[int]:
        """Those of a stage that one of the last stage's axes moves."""
        return [int(d) for d in np.flatnonzero(self.use(stage).slopes[:, axis])]


class Merged(NamedTuple):
    """A chain's stages after `merge_all`, and before the rules have seen to the others."""

    last: StageState
    scores: StageState
    partials: Sequence[StageState]
    style: OnlineStyle

    @property
    def positions(self) -> set[int]:
        return {x.position for x in (self.last, self.scores, *self.partials)}

    def group(self, graph: Graph, sizes: Sizes) -> OnlineGroup:
        """Raises ScheduleError unless its stages have their roles, and nothing else reads them."""
        last, scores, (maximum, powers, *sums), style = self
        sources = Sources(graph, last, self.positions, sizes)
        common = graph, constant_stages(graph), sources.last, sources.last
        group = OnlineGroup(
            *common,
            style=style,
            sources=sources,
            scores=scores,
            maximum=maximum,
            powers=powers,
            sums=sums,
            blocks=unmasked_blocks(last.formula, sizes),
        )
        are_free = not any(x.is_output or x.stored_for for x in group.stages)
        if not (are_free and set(group.stages) <= set(sources.producers) and _has_its_roles(group)):
            raise ScheduleError(f"'{last.name}' is not a weighted sum of the kind that is fused")
        return group


def merge_all(
    schedule: Schedule, style: OnlineStyle, sizes: Sizes, is_free: Callable[[StageState], bool]
) -> list[Merged]:
    """Merge each sum that is weighted by a softmax of scores, of the stages that are free to move.

    What lies between their roles is inlined, as are the views and the casts before them.
    """
    graph, found = graph_of(schedule), list[Merged]()
    for stage in graph.in_order():
        maximum = nearest_maximum(graph, stage) if len(stage.op.reduce_axis) == 1 else None
        if maximum is None or element_count(stage, sizes) <= element_count(maximum, sizes):
            continue
        scores = max(
            _reductions_before(graph, maximum), key=lambda x: element_count(x, sizes), default=None
        )
        if (
            scores is None
            or not (is_free(stage) and is_free(scores))
            or any(scores is x.scores for x in found)
        ):
            continue
        last, length = _epilogue(graph, stage, is_free), maximum.op.reduce_axis[0].extent.at(sizes)
        block = Style(1, style.terms, rows_in_lanes=False).block_of(max(length, 1))
        with contextlib.suppress(ScheduleError):
            partials = schedule.merge_online(last.outputs[0], block, style.weights)
            maximum, powers, *others = map(graph.producer, partials)
            sums = [x for x in others if x.op.reduce_axis]
            after = (x for x in graph.in_order() if graph.feeds(scores, x) and graph.feeds(x, last))
            between = (x for x in after if not x.op.reduce_axis and x is not powers)
            for x in (*between, *(x for y in (scores, *sums) for x in _views_before(graph, y))):
                if is_free(x) and not (x.is_output or x.stored_for):
                    schedule[x.op].compute_inline()
            found.append(Merged(last, scores, [maximum, powers, *sums], style))
    if not found:
        raise ScheduleError("no sum can be merged online with its scores")
    return found


def _reductions_before(graph: Graph, stage: StageState) -> list[StageState]:
    """Those that it reads, itself or through elementwise stages."""
    before = postorder(graph.inputs(stage), lambda x: () if x.op.reduce_axis else graph.inputs(x))
    return [x for x in before if x.op.reduce_axis and isinstance(x.op, ComputeOp)]


def _epilogue(graph: Graph, stage: StageState, is_free: Callable[[StageState], bool]) -> StageState:
    """The last of the stages that only go on with each of its elements, such as a division."""
    readers = readers_in(graph)
    while len(readers[stage]) == 1 and not (stage.is_output or stage.stored_for):
        [reader] = readers[stage]
        if not isinstance(op := reader.op, ComputeOp) or op.reduce_axis or not is_free(reader):
            break
        own = (x for x in op.reads if x.tensor in stage.outputs)
        if any(set(x.operands) != set(op.axis) for x in own) or len(op.axis) != len(stage.op.axis):
            break
        stage = reader
    return stage


def _has_its_roles(group: OnlineGroup) -> bool:
    last, scores = group.anchor.stage, group.scores
    if len(group.columns) != 1 or last.layout or last.relations or group.anchor.spatial < 2:
        return False
    sides = [last.op.axis[group.columns[0]], *scores.op.reduce_axis]
    if len(sides) != 2 or any(x.extent.terms or x.extent.high > _LONGEST_SIDE for x in sides):
        return False
    if not (group.products and any(x.depends[-1] for *_, x in group.operands)):
        return False
    moved = (group.dimensions(stage, group.rows) for stage in group.stages)
    return all(len(x) <= 1 for x in moved) and len(group.dimensions(scores, -1)) == 1


def _views_before(graph: Graph, stage: StageState) -> Iterator[StageState]:
    for source in filter(_is_view, graph.inputs(stage)):
        yield source
        yield from _views_before(graph, source)


def _is_view(stage: StageState) -> bool:
    """Whether it only reads a tensor, and perhaps widens it."""

    def is_read(value: Expr) -> bool:
        if isinstance(value, Call) and value.op is Op.CAST and value.dtype == "float32":
            return value.operands[0].dtype in dtypes.HALVES and is_read(value.operands[0])
        return isinstance(value, Read) and not value.needs_guard

    return isinstance(stage.op, ComputeOp) and all(map(is_read, stage.op.body))
