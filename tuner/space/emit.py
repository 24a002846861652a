"""One candidate of a group, as calls of the public primitives."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from schedules import Schedule, Stage
from schedules.schedule import graph_of
from te.expr import Axis
from te.tensor import Tensor
from tuner.space.groups import Feeder
from tuner.space.summary import Access, Summary
from tuner.space.tiling import INLINE, NO_AXIS, ROOT, ROW, GroupKnobs, Tiling, streamed

# Elements of a feeder at the root from which it is worth waking the other threads.
PARALLEL_FROM = 1 << 14
FEEDER_VECTORS = 4


@dataclass
class _Loops:
    """A stage's loops by level, outermost level first."""

    tasks: list[Axis] = field(default_factory=list)
    blocks: list[Axis] = field(default_factory=list)
    middle: list[Axis] = field(default_factory=list)
    reduction: list[Axis] = field(default_factory=list)
    rows: list[Axis] = field(default_factory=list)
    window: list[Axis] = field(default_factory=list)
    vector: list[Axis] = field(default_factory=list)
    unrolled: list[Axis] = field(default_factory=list)

    def apply(self, stage: Stage) -> None:
        _reorder(
            stage,
            self.tasks
            + self.blocks
            + self.middle
            + self.reduction
            + self.rows
            + self.window
            + self.vector,
        )
        for axis in self.unrolled + self.rows:
            stage.unroll(axis)
        for axis in self.vector:
            stage.vectorize(axis)


def emit(schedule: Schedule, knobs: GroupKnobs, tiling: Tiling) -> None:
    """Apply the first row of `tiling`."""
    _Emitter(schedule, knobs, tiling).emit()


class _Emitter:
    def __init__(self, schedule: Schedule, knobs: GroupKnobs, tiling: Tiling) -> None:
        self.s = schedule
        self.knobs = knobs
        self.group = knobs.group
        self.extents = knobs.extents.astype(int).tolist()
        self.spatial = range(self.group.core.spatial)
        self.vector_axis, self.row_axis = int(tiling.vector_axis[0]), int(tiling.row_axis[0])
        self.register, self.tile, self.unrolled = (
            x[0].astype(int).tolist() for x in (tiling.register, tiling.tile, tiling.unrolled)
        )
        self.slides = tiling.slides[0]
        self.sweep_axis = int(tiling.sweep_axis[0])
        self.order: list[int] = knobs.orders[tiling.order[0]]
        self.apart, self.prefetch = bool(tiling.finish_apart[0]), bool(tiling.prefetch[0])
        self.parallel = bool(tiling.parallel[0])
        self.places, self.blocked = tiling.places[0], tiling.blocked[0]

    def emit(self) -> None:
        group, head, core = self.group, self._stage(self.group.head), self._stage(self.group.core)
        placed = [(feeder, self._tensor(feeder, n), n) for n, feeder in enumerate(group.feeders)]
        outer, axes = _Loops(), self._axes(group.head)
        self._tile_space(head, axes, outer, self._whole_vectors() if self.apart else self.register)
        if core is head:
            self._tile_reduction(head, axes, outer)
        outer.apply(head)
        has_guests = core is not head or any(
            self.places[n] not in (ROOT, INLINE) for _, _, n in placed
        )
        if self.parallel or self.prefetch or has_guests:
            outer.tasks = [self._fuse_leading(head, outer.tasks)]
        if self.parallel:
            head.parallel(outer.tasks[0])

        host, inner = head, outer
        if core is not head:
            core.compute_at(
                head, outer.tasks[0] if self.apart else (outer.tasks + outer.middle)[-1]
            )
            loops, axes = _Loops(), self._core_axes(core)
            self._tile_space(
                core, axes, loops, self.register, within=self.tile if self.apart else self.register
            )
            self._tile_reduction(core, axes, loops)
            loops.apply(core)
            if self.apart:
                host, inner = core, loops
        for feeder, tensor, n in placed:
            if tensor is None:
                continue
            self._schedule_feeder(feeder, self.s[tensor], n)
            if self.places[n] == ROW:
                self.s[tensor].compute_at(host, inner.middle[-2])
            elif self.places[n] != ROOT and inner.blocks and not feeder.read_after_reducing:
                self.s[tensor].compute_at(host, inner.blocks[0])
            elif self.places[n] != ROOT:
                self.s[tensor].compute_at(head, outer.tasks[0])
        if self.prefetch:
            self._prefetch(
                head, outer.tasks[0], {feeder: (tensor, n) for feeder, tensor, n in placed}
            )

    def _prefetch(
        self, head: Stage, tasks: Axis, placed: Mapping[Feeder, tuple[Tensor | None, int]]
    ) -> None:
        """Whatever changes from task to task: its copy if that is made beforehand, else itself."""
        fastest = max(n for n in self.spatial if self.tile[n] < self.extents[n])
        for access in streamed(self.group, self.knobs.cpu):
            copy, n = (
                placed[feeder] if (feeder := self.group.feeder_of(access.tensor)) else (None, 0)
            )
            if access.depends[fastest]:
                tensor = copy if copy and self.places[n] == ROOT else self._read_by(access)
                head.prefetch(tensor, tasks, 1)

    def _whole_vectors(self) -> list[int]:
        """A register tile for a head that runs apart from its core: just one long vector."""
        return [size if n == self.vector_axis else 1 for n, size in enumerate(self.tile)]

    def _stage(self, summary: Summary) -> Stage:
        return self.s[graph_of(self.s).stages[summary.stage.position].op]

    def _read_by(self, access: Access) -> Tensor:
        return graph_of(self.s).stages[access.source.position].outputs[access.tensor.value_index]

    def _axes(self, summary: Summary) -> list[Axis]:
        """This schedule's own axes, for those that were analysed in a twin of it."""
        places = {axis: n for n, axis in enumerate(summary.stage.axes)}
        return [
            graph_of(self.s).stages[summary.stage.position].axes[places[axis]]
            for axis in summary.axes
        ]

    def _core_axes(self, core: Stage) -> list[Axis]:
        """The core's axes, after storing its tile with the vector axis last."""
        axes, v = self._axes(self.group.core), self.vector_axis
        if v in self.spatial and any(self.extents[n] > 1 for n in self.spatial[v + 1 :]):
            *others, last = core.transform_layout(lambda *i: [*i[:v], *i[v + 1 :], i[v]])
            axes[: len(self.spatial)] = [*others[:v], last, *others[v:]]
        return axes

    def _tile_space(
        self,
        stage: Stage,
        axes: Sequence[Axis],
        loops: _Loops,
        registers: Sequence[int],
        within: Sequence[int] | None = None,
    ) -> None:
        """`within` is the size of the window that an attached stage computes."""
        for n in sorted(self.spatial, key=lambda n: n == self.sweep_axis):
            axis, size = axes[n], (within or self.extents)[n]
            tile, register = self.tile[n], registers[n]
            # A symbolic extent may turn out longer than was assumed.
            is_open = bool(axis.extent.terms) and (not within or size >= self.extents[n])
            levels = [
                (loops.tasks, tile < size),
                (loops.middle, register < min(tile, size) or (is_open and tile >= size)),
            ]
            for (level, needed), step in zip(levels, (tile, register), strict=True):
                if needed and step == 1:
                    level.append(axis)
                    break
                if needed:
                    part, axis = stage.split(axis, step)
                    level.append(part)
            else:
                if n == self.vector_axis or register > 1:
                    (loops.vector if n == self.vector_axis else loops.rows).append(axis)
                else:
                    loops.tasks.append(axis)  # it has one iteration
        position = {axis: n for n, axis in enumerate(stage.leaf_iter_vars)}
        loops.tasks.sort(key=position.__getitem__)

    def _tile_reduction(self, stage: Stage, axes: Sequence[Axis], loops: _Loops) -> None:
        for n in self.order:
            axis, size = axes[n], self.extents[n]
            if self.tile[n] < size:
                block, axis = stage.split(axis, self.tile[n])
                loops.blocks.append(block)
            if n == self.vector_axis:
                steps, lanes = stage.split(axis, self.register[n])
                loops.reduction.append(steps)
                loops.vector.append(lanes)
                continue
            if 1 < self.unrolled[n] < size:
                steps, axis = stage.split(axis, self.unrolled[n])
                loops.reduction.append(steps)
            # Inside the rows, what one row loads serves the next ones while it is in a register.
            (loops.window if self.slides[n] else loops.reduction).append(axis)
            loops.unrolled += [axis] if self.unrolled[n] > 1 else []

    @staticmethod
    def _fuse_leading(stage: Stage, axes: list[Axis]) -> Axis:
        """Fuse as many as are neighbours: a loop that was claimed by hand may lie between."""
        position = {axis: n for n, axis in enumerate(stage.leaf_iter_vars)}
        return stage.fuse(*(x for n, x in enumerate(axes) if position[x] == position[axes[0]] + n))

    def _tensor(self, feeder: Feeder, n: int) -> Tensor | None:
        """The tensor of a feeder that is to be stored."""
        source = self._read_by(feeder.use)
        if feeder.summary is not None and self.places[n] == INLINE:
            self.s[source].compute_inline()
        if self.places[n] == INLINE:
            return None
        return (
            source
            if feeder.summary
            else self.s.cache_read(source, "local", [self._stage(self.group.core).op])
        )

    def _schedule_feeder(self, feeder: Feeder, stage: Stage, n: int) -> None:
        """Feeders have no knobs for their own loops: they are read in order, and vectorized."""
        axes = self._block(feeder, stage) if self.blocked[n] else list(stage.op.axis)
        loops = _Loops(tasks=axes, reduction=list(stage.op.reduce_axis))
        width = FEEDER_VECTORS * self.knobs.lanes
        along = feeder_vector_axis(feeder)
        if feeder.summary and along >= feeder.summary.spatial:
            at = along - feeder.summary.spatial
            loops.reduction[at], lanes = stage.split(loops.reduction[at], width)
            loops.vector = [lanes]
        elif loops.reduction and along != NO_AXIS:
            axes[along], lanes = stage.split(axes[along], width)
            loops.vector = [lanes]
        elif along != NO_AXIS:
            loops.vector = [axes.pop(-1 if self.blocked[n] else along)]
        loops.apply(stage)
        is_large = (
            math.prod(feeder.use.shape)
            * (math.prod(feeder.summary.extents[feeder.summary.spatial :]) if feeder.summary else 1)
            >= PARALLEL_FROM
        )
        if (
            self.places[n] == ROOT
            and is_large
            and not feeder.is_constant
            and self.knobs.cpu.threads > 1
            and axes
        ):
            # Only as many loops as give every thread some, since fusing costs divisions.
            enough = next(
                (
                    k
                    for k in range(1, len(axes))
                    if math.prod(x.extent.high for x in axes[:k]) >= 8 * self.knobs.cpu.threads
                ),
                len(axes),
            )
            stage.parallel(stage.fuse(*axes[:enough]))

    def _block(self, feeder: Feeder, stage: Stage) -> list[Axis]:
        """Lay a feeder out in the order in which the register tile reads it.

        Returns its new axes in the order of its old ones, in which its own inputs lie.
        """
        use = feeder.use
        dimensions = range(len(use.exact))
        sizes = {
            use.exact.index(n): self.register[n]
            for n in (self.row_axis, self.vector_axis)
            if n in use.exact and n in self.spatial and self.register[n] > 1
        }

        def depth(dimension: int) -> int:
            return max(
                (k + 1 for k, n in enumerate(self.order) if use.slopes[dimension, n]), default=0
            )

        order = sorted(dimensions, key=depth)

        def mapping(*i: Any) -> list[Any]:
            return [i[d] // sizes[d] if d in sizes else i[d] for d in order] + [
                i[d] % size for d, size in sizes.items()
            ]

        axes = stage.transform_layout(mapping)
        return [*(axes[order.index(d)] for d in dimensions), *axes[len(order) :]]


def feeder_vector_axis(feeder: Feeder) -> int:
    """The axis of its own along which a feeder is vectorized, unless it is blocked."""
    summary = feeder.summary
    if summary is not None and summary.has_plain_reducer:
        for n in reversed(range(summary.spatial, len(summary.axes))):
            if summary.extents[n] >= 8 and any(
                access.strides[n] == 1 for access in summary.step.accesses
            ):
                return n
    return max((d for d, extent in enumerate(feeder.use.shape) if extent > 1), default=NO_AXIS)


def _reorder(stage: Stage, axes: list[Axis]) -> None:
    given = set(axes)
    current = [axis for axis in stage.leaf_iter_vars if axis in given]
    if any(a is not b for a, b in zip(current, axes, strict=True)):
        stage.reorder(*axes)
