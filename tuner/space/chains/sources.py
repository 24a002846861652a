"""The stages that lead only to one stage, and how much of each a part of that one needs.

Each source's reads are followed back to the last stage's axes. For attention's `O[h, i, d]`:

                  moves with    a box of 1 × 64 × all d needs    and would compute each element
    S[h, i, j]    h, i          1 × 64 × all j                   once: it is a member
    K[h, j, c]    h             1 × all j × all c                n / 64 times: it stays outside

A box has a length along each of the last stage's axes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from schedules.state import Graph, StageState
from te.lang import dtypes
from te.lang.dtypes import Array
from te.lang.shapes import Sizes
from tuner.space.analysis import Access, constant_stages, element_count, summarize
from tuner.space.fusion import Producer, bounding_box, through

MOST_STAGES = 24  # of one chain
# Of work that blocks repeat, or that a ragged last block wastes.
_TOLERATED_OVERLAP = 1.25


def stage_bytes(stage: StageState, sizes: Sizes) -> float:
    """Of its whole tensors."""
    return element_count(stage, sizes) * sum(dtypes.size_of(x.dtype) for x in stage.outputs)


def readers_in(graph: Graph) -> dict[StageState, set[StageState]]:
    """Those that name each stage in their formulas, whether or not they are inlined."""
    readers = defaultdict(set)
    for stage in graph.in_order():
        for source in graph.inputs(stage):
            readers[source].add(stage)
    return readers


class Sources:
    """`producers` has consumers first, and only stages at the positions `movable`."""

    def __init__(
        self, graph: Graph, last: StageState, movable: Collection[int], sizes: Sizes
    ) -> None:
        self.last = summarize(graph, last, sizes)
        self.extents = self.last.extents
        self.is_spatial = np.arange(len(self.extents)) < self.last.spatial
        self.producers: dict[StageState, Producer] = {}
        self._reads = {last: self.last.accesses}  # each stage's, against the last one's axes
        constant, readers, inside = constant_stages(graph), readers_in(graph), {last}
        for stage in reversed(graph.in_order()):
            if not (readers[stage] and readers[stage] <= inside) or stage in constant:
                continue
            if stage.unpacking_periods is not None:  # as good as a constant
                continue
            uses = [x for x in self.reads(self._reads) if x.source is stage]
            is_free = stage.position in movable and len(self.producers) < MOST_STAGES
            if stage.inlined:
                inside.add(stage)
            elif is_free and uses and not (own := summarize(graph, stage, sizes)).is_selector.any():
                inside.add(stage)
                self.producers[stage] = producer = Producer(bounding_box(uses), own)
                self._reads[stage] = [through(producer, x) for x in own.accesses]

    def reads(self, stages: Iterable[StageState]) -> Iterator[Access]:
        return (access for stage in stages for access in self._reads[stage])

    def region(self, stage: StageState, box: Array) -> Array:
        return self.producers[stage].use.extents(box)

    def share(self, stage: StageState, box: Array) -> float:
        """The part of a stage that one box needs."""
        return float(self.region(stage, box).prod() / self.producers[stage].use.shape.prod())

    def row_axes(self, stage: StageState) -> list[int]:
        """The axes that cut a stage into parts. First are those along which most data is reused."""
        long = np.flatnonzero(self.is_spatial & (self.extents > 1)).tolist()
        slices = np.where(np.eye(len(self.extents)), 1, self.extents)
        axes = [n for n in long if self._is_computed_once(stage, slices[n])]
        return sorted(axes, key=lambda n: (-self._reuse(n), -n))

    def box(self, axes: Sequence[int], rows: int) -> Array:
        """So many rows along the first of the axes, or along several that are as good."""
        box = self.extents.copy()
        for n in axes:
            box[n] = min(rows, box[n]) if self._reuse(n) == self._reuse(axes[0]) else 1
            rows = int(rows // box[n])
        return box

    def members(self, boxes: Sequence[Array]) -> dict[StageState, int]:
        """The stages that repeat no work in these nested boxes, each with the innermost such."""
        depths = {self.last.stage: len(boxes) - 1}
        finishing = {access.source for access in self.last.finish.accesses}
        for stage in self.producers:
            readers = (x for x, own in self._reads.items() if any(y.source is stage for y in own))
            deepest = min(depths.get(reader, -1) for reader in readers)
            for n in range(1 + (min(deepest, 0) if stage in finishing else deepest)):
                if self._is_computed_once(stage, boxes[n]):
                    depths[stage] = n
        del depths[self.last.stage]
        return depths

    def _is_computed_once(self, stage: StageState, box: Array) -> bool:
        return bool(self.share(stage, box) * (self.extents / box).prod() <= _TOLERATED_OVERLAP)

    def _reuse(self, n: int) -> float:
        """The bytes that all the rows along an axis read alike."""
        return sum(x.size_bytes for x in self.reads(self._reads) if not x.depends[n])
