"""The sizes and counts that follow from tilings. Each array has a row per candidate."""

from __future__ import annotations

import numpy as np

from targets.llvm.shuffles import QUAD
from te.lang.dtypes import Array
from tuner.space.analysis import Access
from tuner.space.cpu.tiling import ROOT, ROW, Tiling, TilingSketch
from tuner.space.fusion import Producer
from tuner.space.sketch import Features


class Geometry:
    """What every part of the estimate starts from, and where it leaves its `features`.

    A box has a length along each axis of the anchor. From the inside out, the loops run through
    `micro`, one register tile over one block of the reduction; `row`, a sweep of those; `tile`, the
    cache tile; `task`, that tile over the whole reduction; and `whole`.
    """

    def __init__(self, sketch: TilingSketch, tiling: Tiling[Array]) -> None:
        # NumPy reduces over a few axes many times faster if each is contiguous over the candidates.
        self.tiling = tiling = Tiling[Array](*map(np.asfortranarray, tiling))
        self.group, self.cpu, self.figures = sketch.group, sketch.device, sketch.device.figures
        self.lanes, self.extents, self.is_spatial = sketch.lanes, sketch.extents, sketch.is_spatial
        self.matrix, self.is_axis = sketch.matrix, sketch.is_axis
        self.features: Features = {}
        self.zeros = np.zeros(len(tiling.order))
        self.is_vector = self.is_axis(tiling.vector_axis)
        self.is_row = self.is_axis(tiling.row_axis)
        self.vector_reduces = (self.is_vector & ~self.is_spatial).any(axis=1)

        # Registers along each axis of the register tile, and of the unrolled body.
        self.width = self.product(tiling.register, self.is_vector)
        self.height = self.product(tiling.register, self.is_row)
        self.vectors = np.ceil(self.width / self.lanes)
        self.registers = np.where(self.is_vector, self.vectors[:, None], tiling.register)
        self.body = self.registers * tiling.unrolled

        self.tile = np.minimum(tiling.tile, self.extents)
        self.micro = np.where(self.is_spatial, tiling.register, self.tile)
        self.row = np.where(self.is_axis(tiling.sweep_axis), self.tile, self.micro)
        self.task = np.where(self.is_spatial, self.tile, self.extents)
        self.whole = np.zeros_like(self.tile) + self.extents

        self.counts = np.ceil(self.extents / tiling.register)
        self.register_tiles = self.product(self.counts, self.is_spatial)
        self.blocks = self.product(np.ceil(self.extents / self.tile), ~self.is_spatial)
        self.bodies = self.trips(tiling.register * tiling.unrolled)

    @staticmethod
    def product(values: Array, where: Array) -> Array:
        return np.asarray(np.where(where, values, 1).prod(axis=1))

    def trips(self, box: Array) -> Array:
        """How many such boxes cover the whole."""
        return np.asarray(np.ceil(self.extents / box).prod(axis=1))

    def place_of(self, producer: Producer) -> Array:
        return self.tiling.places[:, self.group.producers.index(producer)]

    def is_blocked(self, producer: Producer) -> Array:
        return self.tiling.blocked[:, self.group.producers.index(producer)] > 0

    def box_at(self, place: Array) -> Array:
        """What the axes run through for each time that a producer there is computed."""
        inner = np.where((place == ROW)[:, None], self.row, self.micro)
        outer = np.where((place == ROOT)[:, None], self.whole, self.tile)
        return np.where((place < ROW)[:, None], outer, inner)

    def distinct_loads(self, access: Access, body: Array) -> Array:
        """The different loads that an unrolled body makes: overlapping windows share some."""
        scalar = np.where(self.is_vector, 1, body)
        apart = self.product(scalar, access.depends) * access.count
        along = self.product(body, self.is_vector & access.depends)
        return np.asarray(along * np.minimum(apart, access.extents(scalar).prod(axis=1)))

    def load_cost(self, access: Access) -> Array:
        """One of the anchor's vector loads, in plain ones."""
        cost = self.vector_cost(access, joins_rows=not self.group.anchor.stage.op.reduce_axis)
        if producer := self.group.producer_of(access):
            blocked, scalars = self.is_blocked(producer), self.figures.scalar_loads * self.lanes
            cost = np.where(blocked & (self.is_vector & access.is_exact).any(axis=1), 1, cost)
            cost = np.where(blocked & self.vector_reduces, scalars, cost)
        return cost

    def vector_cost(self, access: Access, joins_rows: bool = True) -> Array:
        """Rows that are neighbours in memory are transposed, but not within a reduction."""
        t, strides = self.tiling, _with_no_axis(access.strides)
        in_quads: Array | bool = access.in_quads
        if joins_rows and not in_quads:
            in_quads = (strides == 1)[t.row_axis] & (self.height >= QUAD)
        cost = self.strided_cost(strides[t.vector_axis], in_quads)
        # An epilogue that finishes apart stores one vector at a time.
        count = self.width
        if access.source is self.group.epilogue.stage:
            count = np.where(t.finish_apart, np.minimum(count, self.lanes), count)
        misses = (self.lines_too_many(access, t.vector_axis, count) > 0) * self.lanes
        return cost + self.figures.miss_loads * misses / np.where(in_quads, QUAD, 1)

    def lines_too_many(self, access: Access, axis: Array, count: Array) -> Array:
        """In a set of L1, for so many elements along an axis.

        Those that are a multiple of a way apart evict each other before their lines are used up.
        """
        way, strides = self.figures.way_bytes, _with_no_axis(access.strides)
        strides[np.isinf(strides)] = 0
        sets = way / np.gcd((strides * access.item_bytes % way).astype(int), way)
        excess = count / sets[axis] - self.cpu.caches[0] / way + self.figures.spare_ways
        return np.asarray((strides > 0)[axis] * np.maximum(excess, 0))

    def strided_cost(self, stride: Array, in_quads: Array | bool = False) -> Array:
        """A vector access is plain, transposed, shuffled, made of scalars, or gathered."""
        figures, lanes = self.figures, self.lanes
        cost = np.where(stride <= 4, figures.shuffle_loads * stride, figures.scalar_loads * lanes)
        cost = np.where(in_quads & (stride >= QUAD), lanes / 2, cost)
        cost = np.where(np.isinf(stride), figures.gather_loads * lanes, cost)
        return np.where(stride <= 1, 1, cost)


def _with_no_axis(strides: Array) -> Array:
    """Followed by a 0, which is what `NO_AXIS` then picks."""
    return np.concatenate([strides, [0]])
