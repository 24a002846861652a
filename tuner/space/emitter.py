"""What a sketch needs to turn a choice of its knobs into calls of the public primitives."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from schedules import Schedule, Stage
from schedules.schedule import graph_of
from schedules.state import StageState, position_of
from te.lang.expr import Axis
from te.lang.tensor import Tensor
from tuner.space.analysis import NO_AXIS, Access, BlockLoop, Summary, join
from tuner.space.fusion import Group


class Emitter:
    """A group's stages and loops in the schedule `s`, which is about to be finished.

    A group is analysed once, in one schedule, while each candidate is a fresh replay of it. So
    whatever the analysis names is first exchanged for its twin, at the same position in `s`. Axes
    go by their numbers in the anchor's summary.
    """

    def __init__(self, schedule: Schedule, group: Group) -> None:
        self.s, self._group = schedule, group
        self.epilogue, self.anchor = self.stage_of(group.epilogue), self.stage_of(group.anchor)
        self.anchor_axes, own = self.axes_of(group.anchor), self.axes_of(group.epilogue)
        self.reduce_axes = self.anchor_axes[group.anchor.spatial :]
        partners = group.partners if group.is_fused else range(group.anchor.spatial)
        self.epilogue_axes = {n: own[k] for n, k in enumerate(partners) if k is not None}
        self.spatial = own[: group.epilogue.spatial]

    def twin(self, stage: StageState) -> StageState:
        return graph_of(self.s).stages[stage.position]

    def stage_of(self, summary: Summary) -> Stage:
        return self.s[self.twin(summary.stage).op]

    def read_by(self, access: Access) -> Tensor:
        return self.twin(access.source).outputs[access.tensor.value_index]

    def axes_of(self, summary: Summary) -> list[Axis]:
        twins = dict(zip(summary.stage.axes, self.twin(summary.stage).axes, strict=False))
        return [twins[axis] for axis in summary.axes]

    def others(self, *axes: int) -> list[Axis]:
        """The epilogue's spatial loops, but for those of these axes."""
        taken = {self.epilogue_axes[n] for n in axes if n != NO_AXIS}
        return [axis for axis in self.spatial if axis not in taken]

    def put_innermost(self, *loops: Axis) -> None:
        """Make these the last of the anchor's loops, none of which has been split yet."""
        last = set(loops)
        in_order(self.anchor, *(axis for axis in self.anchor_axes if axis not in last), *loops)

    def place_outside(self, stage: Stage, copied: Access | None = None) -> None:
        """Put a stage outside the group's nest: in its block if it has one, or else at the root.

        What is `copied` goes outside the loops over blocks that do not move it, too.
        """
        anchor = self._group.anchor
        loops = anchor.loops_around(copied) if copied else anchor.block_loops
        if loops and (last := self.s[self.twin(loops[-1].point.stage).op]) is not stage:
            stage.compute_at(last, self.loop(loops[-1]))

    def loop(self, over_blocks: BlockLoop) -> Axis:
        last, axis = over_blocks.point
        return self.twin(last).axes[position_of(axis, last.axes)]

    def copy_of(self, access: Access, scope: str) -> Tensor:
        """A cache of what the anchor reads, whose dimensions are those of the access."""
        copy = self.cache(access, self.read_by(access), scope)
        if (layout := access.source.layout_of(access.tensor)) and layout.format:
            self.s[copy].transform_layout(layout.format)
        if (n := access.joined) is not None:
            length = int(graph_of(self.s).producer(copy).stored_axes[n + 1].extent)
            self.s[copy].transform_layout(lambda *i: join(i, n, length))
        return copy

    def cache(self, access: Access, tensor: Tensor, scope: str) -> Tensor:
        """A cache, for this access alone, of the tensor that it reads by now."""
        reader = self._group.reader_of(access)
        assert reader is not None
        op = self.twin(reader).formula
        reads = [n for n, read in enumerate(reader.formula.reads) if read in access.reads]
        are_all = len(reads) == sum(read.tensor is tensor for read in op.reads)
        return self.s.cache_read(tensor, scope, [op], None if are_all else reads)


def split(stage: Stage, axis: Axis, *factors: int) -> list[Axis]:
    """Split an axis into an outer loop, and one loop of each of these extents."""
    loops: list[Axis] = []
    for factor in reversed(factors):
        axis, inner = stage.split(axis, factor)
        loops.insert(0, inner)
    return [axis, *loops]


def permute(stage: Stage, order: Sequence[int]) -> None:
    """Store a stage with its dimensions in this order. A needless step is left out of the trace."""
    if list(order) != sorted(order):
        stage.transform_layout(lambda *i: [i[d] for d in order])


def in_order(stage: Stage, *loops: Axis) -> None:
    """Reorder these loops, unless they are in this order already."""
    wanted = set(loops)
    present = [loop for loop in stage.leaf_iter_vars if loop in wanted]
    if any(a is not b for a, b in zip(present, loops, strict=True)):
        stage.reorder(*loops)


def mark(stage: Stage, unrolled: Iterable[Axis] = (), vectorized: Iterable[Axis] = ()) -> None:
    for axis in unrolled:
        stage.unroll(axis)
    for axis in vectorized:
        stage.vectorize(axis)
