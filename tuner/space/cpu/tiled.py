"""The CPU's sketch for any group: a register tile, within a cache tile, within a parallel loop.

    for task in parallel(cache tiles):
        for block in the blocks of the reduction:
            producers whose place is "tile"
            for register tiles in the cache tile, along every axis but one:
                producers whose place is "row"
                for register tiles along the sweep axis:
                    for the reduction, partly unrolled:
                        unrolled rows × a sliding window, if any × vectors
                    the epilogue, from registers
        or the epilogue here, if it is to "finish apart"

A level that would have one iteration is left out. `tiling` lists the knobs.

For a matrix product this is the algorithm of Goto and van de Geijn, "Anatomy of High-Performance
Matrix Multiplication" (TOMS 2008), and of BLIS. The register tile is their microkernel, and a
packed producer their panel, laid out in the order in which the microkernel reads it. Here any
formula's reads can be packed, and padding is just a producer that has a formula of its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from schedules import Stage
from schedules.lower.ir import CACHE_LINE
from targets.llvm.shuffles import QUAD
from te.lang.dtypes import Array
from te.lang.expr import Axis
from te.lang.tensor import ComputeOp, Tensor
from tuner.space.analysis import NO_AXIS, Access
from tuner.space.cpu.estimate import estimate
from tuner.space.cpu.tiling import INLINE, ROOT, ROW, STREAMS, TILE, Tiling, TilingSketch, distinct
from tuner.space.emitter import Emitter, in_order, mark, permute
from tuner.space.fusion import PRODUCER_VECTORS, Producer
from tuner.space.sketch import Choice, Choices, Features, population_of

_TASKS_PER_THREAD = 8
# Memory delivers several streams faster than one, but each takes a while to get going.
_LONG_STREAM_BYTES = 1 << 17
# A cache tile along a symbolic axis may grow by this much, or to this length, before it is cut.
_OPEN_TILE_SLACK, _SHORTEST_OPEN_TILE = 1.5, 128


class Tiled(TilingSketch):
    name = ""  # so that its knobs are called as they are in the oldest records

    def estimate(self, choices: Choices) -> tuple[Array, Features]:
        """Half of a point's neighbours mean the same as another, and are estimated once."""
        tilings, places = distinct(self.decode(choices))
        seconds, features = estimate(self, tilings)
        return seconds[places], features | {
            name: x[places] for name, x in features.items() if isinstance(x, np.ndarray)
        }

    def emit(self, e: Emitter, choice: Choice) -> None:
        tilings = self.decode(population_of(choice))
        _TiledNest(e, self, Tiling(*(x[0].astype(int).tolist() for x in tilings))).emit()


@dataclass
class _Levels:
    """A stage's loops by level, outermost level first."""

    tasks: list[Axis] = field(default_factory=list)
    blocks: list[Axis] = field(default_factory=list)
    middle: list[Axis] = field(default_factory=list)  # over the register tiles
    spare: list[Axis] = field(default_factory=list)  # the same, for a longer row than was assumed
    reduction: list[Axis] = field(default_factory=list)
    rows: list[Axis] = field(default_factory=list)
    window: list[Axis] = field(default_factory=list)
    vector: list[Axis] = field(default_factory=list)
    unrolled: list[Axis] = field(default_factory=list)  # of the reduction and the window
    # The anchor's axis that a loop steps through.
    along: dict[Axis, int] = field(default_factory=dict)

    def apply(self, stage: Stage) -> None:
        outer = self.tasks + self.blocks + self.middle + self.spare + self.reduction
        in_order(stage, *outer, *self.rows, *self.window, *self.vector)
        mark(stage, self.unrolled + self.rows, self.vector)


class _TiledNest:
    """Schedules a group by one tiling: the epilogue, then the anchor, then the producers."""

    def __init__(self, e: Emitter, sketch: TilingSketch, t: Tiling[Any]) -> None:
        self.e, self.sketch, self.t, self.group = e, sketch, t, sketch.group
        self.spatial = range(sketch.anchor.spatial)
        self.extents: list[int] = sketch.extents.astype(int).tolist()
        self.order = sketch.orders[t.order]
        self.places = dict(zip(self.group.producers, t.places, strict=True))
        self.blocked = dict(zip(self.group.producers, t.blocked, strict=True))

    def emit(self) -> None:
        e, t = self.e, self.t
        stored = {x: tensor for x in self.places if (tensor := self._store(x))}
        # The stage that owns the loops within a task, and those loops.
        owner, loops = e.epilogue, self._schedule_epilogue()
        tasks = loops.tasks
        if self.group.is_fused:
            innermost = (tasks + loops.middle + loops.spare)[-1]
            e.anchor.compute_at(owner, tasks[0] if t.finish_apart else innermost)
            anchor_loops = self._schedule_anchor()
            if t.finish_apart:
                owner, loops = e.anchor, anchor_loops
        for producer in (x for x in self.places if x.unpacks):
            self._lay_out_parts(producer)
        points: dict[Producer, tuple[Stage, Axis]] = {}
        for producer, tensor in stored.items():
            self._schedule_producer(producer, stage := e.s[tensor])
            if (place := self.places[producer]) == ROW:
                points[producer] = owner, loops.middle[-2]
            elif place == TILE and loops.blocks and not producer.read_after_reducing:
                points[producer] = owner, loops.blocks[0]
            elif place == TILE:
                points[producer] = e.epilogue, tasks[0]
            elif not producer.is_constant:
                e.place_outside(stage, None if producer.summary else producer.use)
            if producer in points:
                stage.compute_at(*points[producer])
        for constant in self.sketch.large_constants if t.looks_ahead else ():
            moving = [x for x in loops.middle if constant.use.depends[loops.along[x]]]
            inner = loops.blocks + moving
            around = (owner, inner[-1]) if inner else (e.epilogue, tasks[0])
            stage, loop = points.get(constant, around)
            if constant.unpacks:
                for part in (x for x in constant.constants if x.depends[self.order].any()):
                    stage.prefetch(e.read_by(part), loop, 1)
            elif constant in stored:
                stage.prefetch(stored[constant], loop, 1)
        if t.prefetch:
            copies: dict[Producer | None, Tensor] = {
                x: stored[x] for x in stored if self.places[x] == ROOT
            }
            asked = (x for x in self.sketch.streamed if self.sketch.is_prefetched(x, t))
            tensors = (copies.get(self.group.producer_of(x)) or e.read_by(x) for x in asked)
            for tensor in dict.fromkeys(tensors):
                e.epilogue.prefetch(tensor, tasks[0], 1)

    def _schedule_epilogue(self) -> _Levels:
        t, stage, loops, summary = self.t, self.e.epilogue, _Levels(), self.group.epilogue
        registers = t.register
        for n, axis in enumerate(self.e.spatial):
            if self.group.is_fused and n not in self.group.partners:
                (loops.rows if summary.is_selector[n] else loops.tasks).append(axis)
        if t.finish_apart:
            # Apart from its anchor, an epilogue needs no register tile. It runs one vector at a
            # time, which is as long as it can be unless the choices of selectors share its loads.
            # Lanes that lie far apart in the output are transposed, a few rows at a time.
            strides = self.group.store.strides
            is_transposed = NO_AXIS not in (t.row_axis, t.vector_axis) and (
                strides[t.row_axis] == 1 and strides[t.vector_axis] > QUAD <= t.tile[t.row_axis]
            )
            length = self.sketch.lanes if summary.is_selector.any() or is_transposed else math.inf
            registers = [min(x, length) if n == t.vector_axis else 1 for n, x in enumerate(t.tile)]
            if is_transposed:
                registers[t.row_axis] = QUAD
        self._tile_space(stage, self.e.epilogue_axes, loops, registers, self.extents)
        if not self.group.is_fused:
            self._tile_reduction(stage, loops)
        loops.apply(stage)
        is_attach_point = self.group.is_fused or TILE in t.places or ROW in t.places
        own = [x for x in summary.block_loops if x.point.stage is summary.stage]
        if own and not loops.tasks:
            loops.tasks = [self.e.loop(own[-1])]
        elif t.parallel or t.prefetch or t.looks_ahead or is_attach_point:
            # Only neighbours fuse, and a loop that was claimed by hand may lie between.
            gaps = {x: stage.leaf_iter_vars.index(x) - n for n, x in enumerate(loops.tasks)}
            loops.tasks = [stage.fuse(*(x for x in gaps if gaps[x] == min(gaps.values())))]
        if t.parallel:
            stage.parallel(loops.tasks[0])
        return loops

    def _schedule_anchor(self) -> _Levels:
        """Its buffer is a tile, so it can be stored with the vector axis innermost."""
        t, stage, loops, v = self.t, self.e.anchor, _Levels(), self.t.vector_axis
        logical = {axis: k for k, axis in enumerate(_spatial_loops(stage))}
        axes = {n: self.e.anchor_axes[n] for n in self.spatial}
        dimensions = [logical[axis] for axis in axes.values()]
        if v in axes and any(self.extents[n] > 1 for n in axes if dimensions[n] > dimensions[v]):
            permute(stage, order := sorted(dimensions, key=lambda k: (k == dimensions[v], k)))
            axes = {n: stage.leaf_iter_vars[order.index(k)] for n, k in enumerate(dimensions)}
        if t.finish_apart and v in axes:
            self._stagger_rows(stage, min(t.tile[v], self.extents[v]), self.group.anchor.store)
        self._tile_space(stage, axes, loops, t.register, t.tile if t.finish_apart else t.register)
        self._tile_reduction(stage, loops)
        loops.apply(stage)
        return loops

    def _tile_space(
        self,
        stage: Stage,
        axes: dict[int, Axis],
        loops: _Levels,
        registers: Sequence[Any],
        region: Sequence[int],
    ) -> None:
        """Split each spatial axis into the levels that it needs, to cover its side of `region`."""
        for n in sorted(axes, key=lambda n: n == self.t.sweep_axis):
            axis, size, tile, register = axes[n], region[n], self.t.tile[n], registers[n]
            # A symbolic extent may turn out longer than was assumed.
            is_open = bool(axis.extent.terms) and tile >= size >= self.extents[n]
            levels = [(loops.tasks, tile)] if tile < size else []
            if is_open and stage is self.e.epilogue and self._may_cut(n):
                unit = math.lcm(int(register), self.t.register[n])
                longest = max(_OPEN_TILE_SLACK * size, _SHORTEST_OPEN_TILE)
                levels.append((loops.tasks, math.ceil(longest / unit) * unit))
            if register < min(tile, size) or is_open:
                is_spare = register >= size and n == self.t.vector_axis
                levels.append((loops.spare if is_spare else loops.middle, register))
            for level, step in levels:
                part, axis = (axis, axis) if step == 1 else stage.split(axis, step)
                level.append(part)
                loops.along[part] = n
                if step == 1:
                    break
            else:
                rest = loops.rows if register > 1 else loops.tasks  # there, it has one iteration
                (loops.vector if n == self.t.vector_axis else rest).append(axis)
        loops.tasks.sort(key=stage.leaf_iter_vars.index)

    def _may_cut(self, n: int) -> bool:
        """Whether a symbolic axis that is one cache tile long should be several when it is longer.

        Not within a chain's block, nor if each tile would then repeat a producer's reduction.
        """
        repeats = any(x.reduces and not x.use.depends[n] for x in self.places)
        return n in self.sketch.long and not (repeats or self.sketch.anchor.block_loops)

    def _tile_reduction(self, stage: Stage, loops: _Levels) -> None:
        t = self.t
        for n in self.order:
            axis, size = self.e.anchor_axes[n], self.extents[n]
            if t.tile[n] < size:
                block, axis = stage.split(axis, t.tile[n])
                loops.blocks.append(block)
            if n == t.vector_axis or 1 < t.unrolled[n] < size:
                steps, axis = stage.split(axis, t.register[n] * t.unrolled[n])
                loops.reduction.append(steps)
            # Inside the rows, what one row loads serves the next ones while it is in a register.
            rest = loops.window if t.slides[n] else loops.reduction
            (loops.vector if n == t.vector_axis else rest).append(axis)
            loops.unrolled += [axis] if t.unrolled[n] > 1 else []

    def _store(self, producer: Producer) -> Tensor | None:
        """The tensor that holds a producer; or None, having inlined it."""
        source = self.e.read_by(producer.use)
        if self.places[producer] != INLINE:
            return source if producer.summary else self.e.copy_of(producer.use, "local")
        if producer.summary:
            self.e.s[source].compute_inline()
        return None

    def _schedule_producer(self, producer: Producer, stage: Stage) -> None:
        """Producers have no knobs for their own loops: they are read in order, and vectorized."""
        is_root, is_blocked = self.places[producer] == ROOT, self.blocked[producer]
        axes = self._pack(producer, stage) if is_blocked else _spatial_loops(stage)
        if not is_blocked and self.group.anchor.reduces and len(axes) > 1:
            region = producer.use.extents(np.array(self.extents if is_root else self.t.tile))
            self._stagger_rows(stage, region[-1], producer.use)
        loops, lanes = _Levels(tasks=axes, reduction=list(stage.op.reduce_axis)), self.sketch.lanes
        if (along := producer.vector_axis) != NO_AXIS and producer.is_selector.any():
            axes[along], *loops.vector = stage.split(axes[along], lanes)
        elif along != NO_AXIS and loops.reduction:
            level, at = (axes, along) if along < len(axes) else (loops.reduction, along - len(axes))
            level[at], *loops.vector = stage.split(level[at], PRODUCER_VECTORS * lanes)
        elif along != NO_AXIS:
            loops.vector = [axes.pop(-1 if is_blocked else along)]
        loops.rows = [axes.pop(n) for n in np.flatnonzero(producer.is_selector)[::-1]][::-1]
        if producer.unpacks:
            self._unroll_words(producer, stage, loops)
        elif is_blocked:
            self._unroll_quads(producer, stage, loops)
        loops.apply(stage)
        threads = self.sketch.threads
        if is_root and producer.is_worth_threads and threads > 1 and axes:
            # Only as many loops as give every thread some, since fusing costs divisions.
            tasks = [math.prod(x.extent.high for x in axes[:n]) for n in range(1, len(axes))]
            enough = 1 + sum(count < _TASKS_PER_THREAD * threads for count in tasks)
            stage.parallel(stage.fuse(*axes[:enough]))

    def _pack(self, producer: Producer, stage: Stage) -> list[Axis]:
        """Lay a producer out in the order in which the register tile reads it.

        For a tile of 16 columns, `B[k, j]` is stored at `[j // 16, k, j % 16]`. Returns the new
        axes in the order of the old ones, in which the producer's own inputs lie.
        """
        t, use = self.t, producer.use
        if self.sketch.is_shared(producer):
            return self._in_shared_blocks(stage, use, self._column_dimension(use))
        tiled = [n for n in (t.row_axis, t.vector_axis) if n in use.exact and n in self.spatial]
        sizes = {use.exact.index(n): t.register[n] for n in tiled if t.register[n] > 1}
        if t.is_matrix and t.row_axis in tiled:  # it takes several words of each row at once
            sizes[use.exact.index(self.order[-1])] = t.unrolled[self.order[-1]]
        if self.blocked[producer] == STREAMS:
            sizes[use.exact.index(t.vector_axis)] = CACHE_LINE // use.item_bytes
        return _in_blocks(stage, use, sizes, self.order)

    def _unroll_quads(self, producer: Producer, stage: Stage, loops: _Levels) -> None:
        """Pack a few neighbours of each lane together, if it is to be transposed."""
        axis, axes = self.t.vector_axis, loops.tasks
        runs = producer.transposed_runs(axis) if axis in producer.use.exact else []
        if len(runs) == 1 and producer.use.shape[runs[0]] % QUAD == 0:
            axes[runs[0]], *loops.rows = stage.split(axes[runs[0]], QUAD)
        else:
            loops.rows += [axes[d] for d in runs]
            axes[:] = [x for d, x in enumerate(axes) if d not in runs]

    def _column_dimension(self, use: Access) -> int | None:
        """The last that a spatial axis indexes, as it does the filters of a convolution."""
        axes = [n for n in self.spatial if n in use.exact and self.extents[n] > 1]
        return use.exact.index(axes[-1]) if axes else None

    def _in_shared_blocks(self, stage: Stage, use: Access, dimension: int | None) -> list[Axis]:
        """A layout that no knob has a say in: blocks as wide as a cache line of the sums."""
        sizes: dict[int, int] = {}
        if dimension is not None:
            width = CACHE_LINE // self.sketch.anchor.widest_bytes
            sizes[dimension] = min(width, int(use.shape[dimension]))
        return _in_blocks(stage, use, sizes, self.sketch.orders[0])

    def _unroll_words(self, unpacker: Producer, stage: Stage, loops: _Levels) -> None:
        """Fill a panel from top to bottom, with a constant shift for each field of a word."""
        axes = loops.tasks
        use = unpacker.use
        is_term = [
            any(x[self.order]) or _is_within_a_term(use, d) for d, x in enumerate(use.slopes)
        ]
        for n, period in enumerate(unpacker.own_periods[: len(axes)]):
            if period > 1 and is_term[n]:
                axes[n], field = stage.split(axes[n], period)
                loops.rows.append(field)
        axes[:] = [axes[n] for n in sorted(range(len(axes)), key=lambda n: any(is_term[n : n + 1]))]

    def _lay_out_parts(self, unpacker: Producer) -> None:
        """Store narrow constants in the order in which they are unpacked, as `_pack` would."""
        t, use = self.t, unpacker.use
        tiled = (n for n in (t.vector_axis, t.row_axis) if n in use.exact and n in self.spatial)
        if self.group.shares_constants and (column := self._column_dimension(use)) is not None:
            n = use.exact[column]
        else:
            n = next(tiled, None)
        if n is None:
            return
        for access, part in zip(unpacker.sources, unpacker.constants, strict=True):
            if not (isinstance(part.source.op, ComputeOp) and part.depends[self.order].any()):
                continue
            d = next((d for d, x in enumerate(access.exact) if x == use.exact.index(n)), None)
            if d is None:
                continue
            stage = self.e.s[self.e.read_by(part)]
            if self.group.shares_constants:
                stage.vectorize(self._in_shared_blocks(stage, part, d)[-1])
                continue
            width, line = t.register[n], CACHE_LINE // part.item_bytes
            is_streamed = self.places[unpacker] == INLINE and not t.looks_ahead
            is_long = part.shape.prod() / part.shape[d] * CACHE_LINE >= _LONG_STREAM_BYTES
            if is_streamed and is_long and n == t.vector_axis and width % line == 0:
                width = line
            stage.vectorize(_in_blocks(stage, part, {d: width}, self.order)[-1])

    def _stagger_rows(self, stage: Stage, length: int, access: Access) -> None:
        """Rows that are an odd number of cache lines apart spread over all the sets of a cache."""
        stored, line = _spatial_loops(stage), CACHE_LINE // access.item_bytes
        is_crowded = length * access.item_bytes % self.sketch.device.figures.crowding_bytes == 0
        if is_crowded and len(stored) > 1:
            stage.storage_align(stored[-2], 2 * line, line)


def _in_blocks(stage: Stage, use: Access, sizes: dict[int, int], terms: list[int]) -> list[Axis]:
    """Lay a stage out in blocks of these sizes, for a reduction with its axes in this order."""
    dimensions = range(len(use.shape))
    # The dimension that the innermost loop of the reduction moves comes last, or nearly.
    depths = [np.flatnonzero(slopes[terms]).max(initial=-1) for slopes in use.slopes]
    order = sorted(dimensions, key=lambda d: (_is_within_a_term(use, d), depths[d]))

    def mapping(*i: Any) -> list[Any]:
        outer = [i[d] // sizes[d] if d in sizes else i[d] for d in order]
        return outer + [i[d] % size for d, size in sizes.items()]

    axes = stage.transform_layout(mapping)
    return [*(axes[order.index(d)] for d in dimensions), *axes[len(order) :]]


def _is_within_a_term(use: Access, dimension: int) -> bool:
    """Whether each term reads along all of it, as that of a sum that was written out does."""
    return bool(use.spread[dimension] and not use.slopes[dimension].any())


def _spatial_loops(stage: Stage) -> list[Axis]:
    return [axis for axis in stage.leaf_iter_vars if not axis.is_reduction]
