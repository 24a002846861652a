"""The loops over a chain's blocks, and the place of each of its stages in them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from schedules import Schedule, ScheduleError, replay
from schedules.online import nearest_maximum
from schedules.schedule import graph_of
from schedules.state import Attachment, Graph, StageState
from te.lang.dtypes import Array
from te.lang.expr import Axis
from te.lang.indexing import implied_facts
from te.lang.shapes import Sizes
from te.lang.tensor import ComputeOp, Tensor
from tuner.space.analysis import Block, BlockLoop, element_count
from tuner.space.chains.finding import Chain
from tuner.space.chains.sources import Sources, stage_bytes
from tuner.space.emitter import in_order, permute

_BLOCKS_PER_THREAD, _FEWEST_ROWS = 2, 16
# An online block's terms lie along the lanes of a register tile, or else along its rows.
_LANES, _TILE_ROWS = 16, (4, 6)
_SAMPLES = 256


class Style(NamedTuple):
    """How chains are cut: the most rows and terms of a block, and whether lanes take a row each.

    If they do, a reduction along a row needs no shuffles, and only the block's own rows are packed.
    """

    rows: int
    terms: int
    rows_in_lanes: bool

    @property
    def name(self) -> str:
        return f"{self.rows} rows in lanes" if self.rows_in_lanes else f"{self.rows} rows"

    def block_of(self, length: int) -> int:
        """The terms of a block: whole register tiles, with no ragged end if that can be had."""
        units = _TILE_ROWS if self.rows_in_lanes else (_LANES,)
        sizes = range(min(self.terms, length), min(self.terms, length) // 2, -1)
        even = (n for n in sizes if length % n == 0 and any(n % unit == 0 for unit in units))
        unit = math.lcm(*units)
        return next(even, math.ceil(length / math.ceil(length / self.terms) / unit) * unit)


@dataclass
class Cutter:
    """Takes the steps for a schedule's chains: `merge` before the rules, and `cut` after them."""

    schedule: Schedule
    style: Style
    sizes: Sizes
    threads: int
    workspace_limit: float
    _partials: dict[Chain, Sequence[Tensor]] = field(default_factory=dict)

    def merge(self, chain: Chain) -> None:
        """Have a chain take its rows' terms a block at a time, if it can and that adds no work."""
        graph = graph_of(self.schedule)
        last = graph.stages[chain.last]
        maximum = nearest_maximum(graph, last)
        if maximum is None or not graph.feeds(graph.stages[chain.spared], maximum):
            return
        length = max(maximum.formula.reduce_axis[0].extent.at(self.sizes), 1)
        block = self.style.block_of(length)
        trial = replay(self.schedule.outputs, self.schedule.to_json())
        try:
            partials = trial.merge_online(trial.tensors[chain.last], block)
        except ScheduleError:
            return
        if _still_needs_rows(graph_of(trial), chain, partials):
            return
        # A last stage that has reshaped the rows would take each one's maximum many times.
        maxima = element_count(maximum, self.sizes) * math.ceil(length / block)
        if element_count(graph_of(trial).producer(partials[0]), self.sizes) <= maxima:
            self._partials[chain] = self.schedule.merge_online(last.outputs[0], block)

    def cut(self, chain: Chain, movable: Collection[int]) -> dict[StageState, Block]:
        """Make the loops over a chain's blocks. Its stages are attached as they are scheduled."""
        graph = graph_of(self.schedule)
        sources = Sources(graph, graph.stages[chain.last], movable, self.sizes)
        declared = (
            x for x in sources.producers if x.outputs[0] not in self._partials.get(chain, ())
        )
        largest = max(declared, key=lambda x: stage_bytes(x, self.sizes), default=None)
        if largest is None or not (axes := sources.row_axes(largest)):
            return {}
        boxes = self._boxes(sources, axes, chain in self._partials)
        members = sources.members(boxes)
        if self.style.rows_in_lanes:
            self._put_rows_last(sources, members, axes, chain in self._partials)
            sources = Sources(graph, sources.last.stage, movable, self.sizes)
        return self._blocks(sources, boxes, members)

    def _put_rows_last(
        self, sources: Sources, members: Iterable[StageState], axes: Sequence[int], is_online: bool
    ) -> None:
        """But for weighted sums, whose lanes are the result's columns.

        They then need no transposing. And a denormal weight, which stalls the multiply-adds that
        take it, meets one for each vector of columns, and not one for each column.
        """
        is_column = sources.is_spatial & (sources.extents > 1) & is_online
        is_column[axes] = False
        for stage in members:
            if not (use := sources.producers[stage].use).depends[is_column].any():
                is_row = use.slopes[:, axes[0]] > 0
                permute(self.schedule[stage.op], np.argsort(is_row, kind="stable").tolist())

    def _boxes(self, sources: Sources, axes: Sequence[int], is_online: bool) -> list[Array]:
        """A block of rows, and within it one of terms. Rows are halved for threads, or for room."""
        rows = self.style.rows
        while True:
            box = sources.box(axes, rows)
            boxes = [box, np.where(sources.is_spatial, box, 1)] if is_online else [box]
            members = sources.members(boxes).items()
            held = sum(sources.share(x, boxes[n]) * stage_bytes(x, self.sizes) for x, n in members)
            # Half of the room is for packed copies and partial results.
            is_too_large = 2 * held * self.threads > self.workspace_limit
            is_too_few = np.ceil(sources.extents / box).prod() < _BLOCKS_PER_THREAD * self.threads
            is_too_few &= self.threads > 1 and rows > _FEWEST_ROWS
            if rows == 1 or not (is_too_large or is_too_few):
                return boxes
            rows //= 2

    def _blocks(
        self, sources: Sources, boxes: Sequence[Array], members: Mapping[StageState, int]
    ) -> dict[StageState, Block]:
        last, extents = sources.last.stage, sources.extents
        over_terms = list(last.op.reduce_axis) if len(boxes) > 1 else []
        over_rows, within = self._split(sources, boxes[0], over_terms)
        # Each loop, its trips, and the axes of the last stage that it cuts.
        count = math.ceil(np.ceil(extents / boxes[0]).prod() / self.threads)
        levels = [(x, float(count), boxes[0] < extents) for x in over_rows]
        levels += [
            (x, unmasked_blocks(last.formula, self.sizes), ~sources.is_spatial) for x in over_terms
        ]
        own = [BlockLoop(Attachment(last, loop), trips, within) for loop, trips, _ in levels]
        blocks = {last: Block(own, {})}
        for stage, depth in members.items():
            slopes, axes = sources.producers[stage].use.slopes, stage.stored_axes
            loops = [
                loop._replace(moves=set(itertools.compress(axes, slopes @ cuts)))
                for loop, (*_, cuts) in zip(own[: len(over_rows) + depth], levels, strict=False)
            ]
            region = sources.region(stage, boxes[depth]).tolist()
            blocks[stage] = Block(loops, dict(zip(axes, region, strict=True)))
        return blocks

    def _split(
        self, sources: Sources, box: Array, over_terms: Sequence[Axis]
    ) -> tuple[list[Axis], set[Axis]]:
        """The loop over blocks of rows if there are several, and the loops over a block's rows."""
        stage = self.schedule[sources.last.stage.op]
        outer, within = list[Axis](), set[Axis]()
        for axis, side, extent in zip(sources.last.axes, box, sources.extents, strict=True):
            if side < extent:
                over, *inner = (axis,) if side == 1 else stage.split(axis, int(side))
                outer.append(over)
                within.update(inner)
        in_order(stage, *dict.fromkeys([*outer, *over_terms, *stage.leaf_iter_vars]))
        outer = [stage.fuse(*outer)] if outer else []
        if outer and self.threads > 1:
            stage.parallel(outer[0])
        return outer, within


def unmasked_blocks(merge: ComputeOp, sizes: Sizes) -> float:
    """The blocks of terms that masks leave a row on average, by a sample."""
    assert merge.reduction is not None
    facts, axes = implied_facts(merge.reduction.where, True), [*merge.axis, *merge.reduce_axis]
    extents = [max(axis.extent.at(sizes), 1) for axis in axes]
    kept = 0
    for point in np.random.default_rng(0).integers(extents, size=(_SAMPLES, len(axes))):
        place = {**sizes, **{x.var: int(n) for x, n in zip(axes, point, strict=True)}}
        kept += all(fact.at(place) >= 0 for fact in facts)
    return max(extents[-1] * kept / _SAMPLES, 1)


def _still_needs_rows(graph: Graph, chain: Chain, partials: Sequence[Tensor]) -> bool:
    """Whether a merged stage reads the large tensor after its blocks, as a softmax itself does."""
    spared = graph.stages[chain.spared]
    others = (x for x in graph.inputs(graph.stages[chain.last]) if x.outputs[0] not in partials)
    return any(x is spared or graph.feeds(spared, x) for x in others)
