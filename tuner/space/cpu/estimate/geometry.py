"""The sizes and counts that follow from tilings. Each array has a row per candidate."""

from __future__ import annotations

import numpy as np

from targets.llvm.shuffles import QUAD
from te.lang.dtypes import Array
from tuner.space.analysis import Access
from tuner.space.cpu.tiling import Tiling, TilingSketch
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
        self.matrix = sketch.matrix
        self.features: Features = {}
        self.zeros = np.zeros(len(tiling.order))
        self.is_vector = self.is_axis(tiling.vector_axis)
        self.is_row = self.is_axis(tiling.row_axis)
        self.vector_reduces = (self.is_vector & ~self.is_spatial).any(axis=1)

        # Registers along each axis of the register tile, and of the unrolled body.
        self.vectors = np.ceil(self.product(tiling.register, self.is_vector) / self.lanes)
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

    def is_axis(self, axis: Array) -> Array:
        return np.asarray(np.arange(len(self.extents))[:, None] == axis).T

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
        return np.choose(place, [x.T for x in (self.whole, self.tile, self.row, self.micro)]).T

    def distinct_loads(self, access: Access, body: Array) -> Array:
        """The different loads that an unrolled body makes: overlapping windows share some."""
        scalar = np.where(self.is_vector, 1, body)
        apart = self.product(scalar, access.depends) * access.count
        along = self.product(body, self.is_vector & access.depends)
        return np.asarray(along * np.minimum(apart, access.extents(scalar).prod(axis=1)))

    def load_cost(self, access: Access) -> Array:
        """One of the anchor's vector loads, in plain ones."""
        cost = self.vector_cost(access, joins_rows=not self.group.anchor.reduces)
        if producer := self.group.producer_of(access):
            blocked, scalars = self.is_blocked(producer), self.figures.scalar_loads * self.lanes
            cost = np.where(blocked & (self.is_vector & access.is_exact).any(axis=1), 1, cost)
            cost = np.where(blocked & self.vector_reduces, scalars, cost)
        return cost

    def vector_cost(self, access: Access, joins_rows: bool = True) -> Array:
        """Rows that are neighbours in memory are transposed, but not within a reduction."""
        rows = self.product(self.tiling.register, self.is_row & (access.strides == 1))
        in_quads = access.in_quads | (joins_rows & (rows >= QUAD))
        cost = self.strided_cost(np.where(self.is_vector, access.strides, 0).sum(axis=1), in_quads)
        # An epilogue that finishes apart stores one vector at a time.
        is_apart = self.tiling.finish_apart & (access.source is self.group.epilogue.stage)
        most = np.where(is_apart, self.lanes, np.inf)
        misses = (self.lines_too_many(access, self.is_vector, most) > 0) * self.lanes
        return cost + self.figures.miss_loads * misses / np.where(in_quads, QUAD, 1)

    def lines_too_many(
        self, access: Access, is_along: Array, most: Array | float = np.inf
    ) -> Array:
        """In a set of L1, for the register tile's elements along one axis, or `most` of them.

        Those that are a multiple of a way apart evict each other before their lines are used up.
        """
        way, count = self.figures.way_bytes, self.product(self.tiling.register, is_along)
        stride = np.where(is_along & np.isfinite(access.strides), access.strides, 0).sum(axis=1)
        sets = way / np.gcd((stride * access.item_bytes % way).astype(int), way)
        excess = np.minimum(count, most) / sets - self.cpu.caches[0] / way + self.figures.spare_ways
        return np.asarray((stride > 0) * np.maximum(excess, 0))

    def strided_cost(self, stride: Array, in_quads: Array | bool = False) -> Array:
        """A vector access is plain, transposed, shuffled, made of scalars, or gathered."""
        figures, lanes, is_regular = self.figures, self.lanes, np.isfinite(stride)
        kinds = [stride <= 1, is_regular & in_quads & (stride >= QUAD), stride <= 4, is_regular]
        shuffled, scalars = figures.shuffle_loads * stride, figures.scalar_loads * lanes
        return np.select(kinds, [1, lanes / 2, shuffled, scalars], figures.gather_loads * lanes)
