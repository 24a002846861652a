"""What a group's loops wait for the caches."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from te.dtypes import Array
from tuner.space.estimate.geometry import Geometry
from tuner.space.summary import Access
from tuner.space.tiling import CACHE_LINE, ROW, TILE

_BYTES_PER_CYCLE = (28.0, 14.0, 5.0)  # into each level of cache, for one core
_CACHE_WAYS = 8
# A run of contiguous bytes starts with about this much that the prefetchers do not bring in time.
_COLD_BYTES = 192


class Lines(NamedTuple):
    """The cache lines of a window, in bytes: in all, and in each contiguous run."""

    total: Array
    run: Array
    alignment: Array  # the power of two that divides the distance between runs

    @property
    def fetched(self) -> Array:
        return np.asarray(self.total * (1 + _COLD_BYTES / self.run))


def memory_cycles(g: Geometry) -> Array:
    """What a loop reuses between iterations stays in a cache if one iteration's data fits."""
    store = g.store
    accesses = [
        (x, _is_packed(g, x)) for x in (*g.group.core.step.accesses, *g.finishing_reads, store)
    ]
    way = g.cpu.caches[0] / _CACHE_WAYS
    occupied, moved = [], []
    for box in (g.micro, g.row, g.tile, g.task, g.whole):
        room, traffic = g.zeros.copy(), g.zeros.copy()
        for access, packed in accesses:
            lines = lines_of(access, access.extents(box), packed)
            # Runs that are a large power of two apart crowd into a few sets of a cache.
            room += lines.total * np.maximum(np.minimum(lines.alignment, way) / lines.run, 1)
            traffic += lines.fetched * (2 if access is store else 1)
        occupied.append(room)
        moved.append(traffic * g.trips(box))
    saved = np.maximum(-np.diff(moved, axis=0, append=0), 0)

    cycles = g.zeros.copy()
    for level, (capacity, rate) in enumerate(zip(g.cpu.caches, _BYTES_PER_CYCLE, strict=True)):
        misses = np.clip((np.array(occupied) / capacity - 0.6) / 0.7, 0, 1)
        waiting = (misses * saved).sum(axis=0) / rate
        cycles += waiting
        g.features[f"traffic {level}"] = 100 * waiting * g.lanes / g.extents.prod()
    g.features |= {f"footprint {n}": room for n, room in enumerate(occupied[:-1])}
    return cycles


def cycles_per_byte(g: Geometry, size: Array) -> Array:
    """For streaming through a buffer of this size."""
    beyond = [np.clip(2 * size / capacity - 1, 0, 1) for capacity in g.cpu.caches]
    return np.asarray(sum(x / rate for x, rate in zip(beyond, _BYTES_PER_CYCLE, strict=True)))


def lines_of(access: Access, window: Array, packed: Array | bool = False) -> Lines:
    total = window.prod(axis=1) * access.item_bytes
    run, alignment = np.full(len(window), float(access.item_bytes)), np.zeros(len(window))
    contiguous, stride = np.ones(len(window), bool), access.item_bytes
    for extent, length in zip(window.T[::-1], access.shape[::-1], strict=True):
        alignment = np.where(
            ~contiguous & (alignment == 0) & (extent > 1), stride & -stride, alignment
        )
        run = np.where(contiguous, run * extent, run)
        contiguous &= extent == length
        stride *= int(length)
    run, alignment = np.where(packed, total, run), np.where(packed, 0, alignment)
    straddles = (alignment > 0) & (alignment < CACHE_LINE)
    rounded = (np.ceil(run / CACHE_LINE) + straddles) * CACHE_LINE
    return Lines(total / run * rounded, rounded, alignment)


def _is_packed(g: Geometry, access: Access) -> Array | bool:
    """Whether what the core reads lies together, because it was blocked or computed nearby."""
    feeder = g.group.feeder_of(access.tensor)
    if feeder is None:
        return False
    n = g.group.feeders.index(feeder)
    return np.asarray((g.tiling.blocked[:, n] > 0) | np.isin(g.tiling.places[:, n], (TILE, ROW)))
