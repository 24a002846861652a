"""The knobs of one group, and what they mean, for a whole population at once.

for task in parallel(cache tiles):          # feeders placed at TILE,
    for block in blocks of the reduction:   #     here if the reduction is cut
        for register tiles in the cache tile, along every axis but one:
                                            # feeders placed at ROW
            for register tiles along the `sweep` axis:
                for the reduction, partly unrolled:
                    `rows` unrolled × a sliding window, if any × `vectors` registers wide
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from schedules.state import LoopKind
from targets.llvm.cpu import Cpu
from te.dtypes import Array
from tuner.space.base import Knob, Knobs
from tuner.space.groups import Feeder, Group, through
from tuner.space.summary import Access

# Where a feeder is computed, from the outside in. An inlined copy is no copy.
ROOT, TILE, ROW, INLINE = range(4)
_PLACES = ("root", "tile", "row", "inline")
NO_AXIS = -1

_UNROLL_BUDGETS = (1, 2, 3, 4, 8, 9, 16, 27)
_SHORTEST_BLOCK = 32


@dataclass(frozen=True)
class Tiling:
    """One row per candidate. Matrices have a column for each axis of the core."""

    vector_axis: Array
    row_axis: Array
    sweep_axis: Array
    register: Array  # the register tile; along a reduce axis, its vector width or 1
    tile: Array  # the cache tile, and the block of the reduction
    unrolled: Array  # along reduce axes
    slides: Array  # the unrolled reduce axes along which the rows' windows overlap
    order: Array  # an index into `GroupKnobs.orders`
    finish_apart: Array  # whether the head waits for the core's whole cache tile
    prefetch: Array  # of the next task's inputs
    parallel: Array
    places: Array  # a column for each feeder
    blocked: Array  # likewise: whether it is stored in register-tile blocks


class GroupKnobs(Knobs):
    def __init__(self, group: Group, cpu: Cpu) -> None:
        self.group = group
        self.cpu = cpu
        core = group.core
        self.lanes = cpu.vector_bytes // core.widest_bytes
        self.extents = core.extents
        self.is_static = np.array([not axis.extent.terms for axis in core.axes], bool)
        self.is_spatial = np.arange(len(core.axes)) < core.spatial
        spatial = [n for n in range(core.spatial) if core.extents[n] > 1]
        reduced = list(range(core.spatial, len(core.axes)))
        # Another order of the terms could change how a reducer of the user's breaks ties.
        self.longest = (
            max(reduced, key=lambda n: core.extents[n])
            if reduced and core.has_plain_reducer
            else NO_AXIS
        )
        self.orders = [reduced]
        if self.longest != NO_AXIS:
            others = [n for n in reduced if n != self.longest]
            self.orders += [
                x for x in ([self.longest, *others], [*others, self.longest]) if x != reduced
            ]

        # For each pair of axes, whether they move along one dimension of some read.
        moves = np.vstack([np.zeros(len(core.axes)), *(x.slopes for x in core.step.accesses)]) > 0
        self._overlaps = moves.T @ moves

        claimed = group.head.stage.kinds.values()
        can_parallelize = cpu.threads > 1 and spatial and LoopKind.PARALLEL not in claimed
        blocks = (
            _divisions(core.extents[self.longest] / _SHORTEST_BLOCK)
            if self.longest != NO_AXIS
            else [1]
        )
        knobs: dict[str, list[Any]] = {
            "vector axis": []
            if LoopKind.VECTORIZED in claimed or core.stage.intrinsic
            else self._vector_axes(spatial, reduced),
            "row axis": spatial,
            "sweep axis": spatial,
            "register tile": self._register_tiles(spatial, reduced),
            **{f"tiles along {n}": _divisions(core.extents[n]) for n in range(core.spatial)},
            "reduction blocks": blocks,
            "reduction order": list(range(len(self.orders))),
            "unroll": [n for n in _UNROLL_BUDGETS if n <= math.prod(core.extents[reduced])],
            "finish apart": [0, 1] if core is not group.head else [0],
            "prefetch": [0, 1] if streamed(group, cpu) else [0],
            "parallel": [0, 1] if can_parallelize else [0],
        }
        for n, feeder in enumerate(group.feeders):
            knobs[f"place of {n}"] = [_PLACES[place] for place in _places(feeder)]
            knobs[f"blocks in {n}"] = _blockings(feeder, core.reduces)
        prefix = f"stage {group.head.stage.position}: "
        super().__init__(
            [Knob(prefix + name, options or [NO_AXIS]) for name, options in knobs.items()]
        )
        self._columns = {name: n for n, name in enumerate(knobs)}

    def decode(self, points: Array) -> Tiling:
        def chosen(name: str) -> Array:
            column = self._columns[name]
            options = [_PLACES.index(x) if x in _PLACES else x for x in self.knobs[column].options]
            return np.array(options)[points[:, column]]

        axes, feeders = np.arange(len(self.extents)), self.group.feeders
        vector_axis, row_axis, (rows, vectors) = (
            chosen("vector axis"),
            chosen("row axis"),
            chosen("register tile").T,
        )
        row_axis = np.where((row_axis == vector_axis) | (rows == 1), NO_AXIS, row_axis)
        is_vector, is_row = axes == vector_axis[:, None], axes == row_axis[:, None]
        register = np.where(
            is_vector, vectors[:, None] * self.lanes, np.where(is_row, rows[:, None], 1)
        )
        register = np.minimum(register, self.extents)

        # Tiles are counted rather than sized, so that they come out nearly equal.
        parts = np.ones_like(register)
        for n in range(self.group.core.spatial):
            parts[:, n] = chosen(f"tiles along {n}")
        vector_reduces = (is_vector & ~self.is_spatial).any(axis=1)
        order = np.where(vector_reduces, 0, chosen("reduction order"))
        unrolled = self._unrolled(order, np.where(vector_reduces, 1, chosen("unroll")))
        if self.longest != NO_AXIS:
            rolled = ~vector_reduces & (unrolled[:, self.longest] < self.extents[self.longest])
            parts[:, self.longest] = np.where(rolled, chosen("reduction blocks"), 1)
        slides = (is_row @ self._overlaps) & (unrolled > 1)
        unit = register * unrolled
        tile = np.ceil(np.ceil(self.extents / unit) / parts) * unit

        # The sweep is the innermost loop that has more than one iteration.
        moves = (tile > register) & self.is_spatial
        wanted = moves & (axes == chosen("sweep axis")[:, None])
        sweep_axis = np.where(moves, axes, NO_AXIS).max(axis=1, initial=NO_AXIS)
        sweep_axis = np.where(wanted.any(axis=1), chosen("sweep axis"), sweep_axis)
        has_tasks = ((tile < self.extents) & self.is_spatial).any(axis=1)

        is_cut = ((tile < self.extents) & ~self.is_spatial).any(axis=1)
        apart = (is_cut | (chosen("finish apart") > 0)) & (self.group.core is not self.group.head)
        prefetch = (chosen("prefetch") > 0) & has_tasks & moves.any(axis=1)

        places, blocked = np.zeros((2, len(points), len(feeders)), np.int64)
        deepest: dict[Feeder, Array] = {}  # the innermost place from which a feeder can be read
        for n, feeder in enumerate(feeders):
            limit = np.where(moves.sum(axis=1) > 1, ROW, TILE)
            if feeder.read_after_reducing:
                limit = np.where(is_cut | apart, TILE, limit)
            for user in feeder.users:
                limit = np.minimum(limit, deepest[user])
            place = chosen(f"place of {n}")
            places[:, n] = np.where(place == INLINE, INLINE, np.minimum(place, limit))
            deepest[feeder] = np.minimum(places[:, n], limit)
            splits = ((register > 1) & feeder.use.is_exact & self.is_spatial).any(axis=1)
            blocked[:, n] = chosen(f"blocks in {n}") & splits & (place != INLINE)
        parallel = (chosen("parallel") > 0) & has_tasks
        return Tiling(
            vector_axis,
            row_axis,
            sweep_axis,
            register,
            tile,
            unrolled,
            slides,
            order,
            apart,
            prefetch,
            parallel,
            places,
            blocked,
        )

    def _unrolled(self, order: Array, budget: Array) -> Array:
        """Inner reduce axes are unrolled whole while the budget lasts, or the innermost in part."""
        table = np.ones((len(self.orders), max(_UNROLL_BUDGETS) + 1, len(self.extents)))
        for (n, axes), steps in itertools.product(enumerate(self.orders), _UNROLL_BUDGETS):
            left = steps
            for axis in reversed(axes):
                extent = int(self.extents[axis])
                if not self.is_static[axis] or (extent > left and left < steps):
                    break
                # A factor that does not divide would put a test in the innermost loop.
                table[n, steps, axis] = max(k for k in range(1, left + 1) if extent % k == 0)
                if extent > left:
                    break
                left //= extent
        return np.asarray(table[order, budget])

    def _vector_axes(self, spatial: list[int], reduced: list[int]) -> list[int]:
        """Axes along which something is contiguous, or can be packed to be."""
        core, store = self.group.core, self.group.head.store
        contiguous = {
            n
            for access in [*core.step.accesses, store]
            for n in np.flatnonzero(access.strides == 1)
        }
        packable = {n for feeder in self.group.feeders if core.reduces for n in feeder.use.exact}
        axes = [n for n in spatial if n in contiguous | packable or n == spatial[-1]]
        return axes + [
            n for n in reduced if n in contiguous and core.has_plain_reducer and core.extents[n] > 1
        ]

    def _register_tiles(self, spatial: list[int], reduced: list[int]) -> list[list[int]]:
        """Pairs of rows and vectors."""
        longest = max(self.extents[spatial], default=1)
        most = self.cpu.registers if reduced else 8
        return [
            [rows, vectors]
            for vectors in (1, 2, 3, 4, 6, 8)
            for rows in range(1, most // vectors + 1)
            if rows <= longest
            and (vectors - 1) * self.lanes < max(self.extents, default=1)
            and (reduced or rows.bit_count() == 1)
        ]


def streamed(group: Group, cpu: Cpu) -> list[Access]:
    """The group's reads of tensors that are stored whole, and too large to stay near the core."""
    reads = list(group.core.step.accesses)
    for feeder in group.feeders:
        reads += (
            [through(feeder, x) for x in feeder.summary.step.accesses] if feeder.summary else []
        )
    inside = {feeder.use.source for feeder in group.feeders if feeder.summary}
    outside = [x for x in reads if x.source not in inside and not x.source.attachment]
    large = [x for x in outside if x.shape.prod() * x.item_bytes > cpu.caches[1]]
    return list({access.tensor: access for access in large}.values())


def _divisions(extent: float) -> list[int]:
    """Numbers of parts to cut an extent into, from one up to all."""
    ladder = {n << shift for n in (1, 3, 5, 7) for shift in range(24 if n <= 3 else 3)}
    return sorted({n for n in ladder if n < extent} | {max(int(extent), 1)})


def _places(feeder: Feeder) -> list[int]:
    if feeder.is_constant:
        return [ROOT, INLINE]
    return (
        [ROOT, TILE, ROW]
        if feeder.summary and feeder.summary.reduces
        else [ROOT, TILE, ROW, INLINE]
    )


def _blockings(feeder: Feeder, core_reduces: bool) -> list[int]:
    if feeder.summary is None:
        return [1]
    return [0, 1] if core_reduces and feeder.core_reads and not feeder.summary.reduces else [0]
