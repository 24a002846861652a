"""What a group's loops wait for the caches.

The loops run through nested boxes, from one register tile out to everything. For each box there is
a footprint, the cache lines that one pass through it touches, and a traffic, those lines times the
number of passes. Going out by one box saves traffic, because its passes share data; but only in a
cache that holds the footprint of one pass. So each cache is charged the savings that it misses.

In a matrix product with a depth of 1,024, a register tile of 6×16 reads 24 KiB of A and 64 KiB of
B. The next tile of the sweep reads the same rows of A, but a 32 KiB L1 has lost them. With the
reduction in blocks of 256 the footprint is 22 KiB, and they stay.

Goto and van de Geijn size their blocks by this argument; here it is made for any access.

A product hides nearly all that streams in from L2 behind its multiply-adds. What lies further away
is wanted in bursts, by the first tile to read a row or by an epilogue, and stalls it unless it was
prefetched. So where the weights fit L2, a few whole rows make the best task, and ask for the next.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from schedules.lower.cpu.outputs import LEAST_SHARED_BYTES
from schedules.lower.ir import CACHE_LINE
from targets.llvm.cpu import Cpu
from targets.llvm.figures import CpuFigures
from te.lang.dtypes import Array
from tuner.space.analysis import Access
from tuner.space.cpu.estimate.geometry import Geometry
from tuner.space.cpu.tiling import INLINE, ROOT, STREAMS, TilingSketch
from tuner.space.fusion import Producer

_MICRO, _ROW, _TILE, _TASK = 0, 1, 3, 4  # among the nested boxes
_PART_OF_L2 = 1 / 4  # that one input of a tile can count on, beside the others and the output


class _Use(NamedTuple):
    """An access as the caches see it. It is made a `least` box at a time, or else a register tile.

    Scratch holds no more than its `most` box, and takes up the same lines again for the next.
    """

    access: Access
    weight: Array
    least: Array | None = None
    most: Array | None = None
    is_packed: Array | bool = False
    is_staggered: Array | bool = False


def memory_cycles(g: Geometry, sketch: TilingSketch) -> tuple[Array, Array]:
    """The cycles of all transfers, and those for which a product stalls.

    What a loop reuses between iterations stays in a cache if one iteration's data fits.
    """
    boxes = np.stack([box.T for box in _nested_boxes(g)], axis=1).T  # candidate, box, axis
    figures, trips = g.figures, np.ceil(g.extents / boxes).prod(axis=-1).T
    # Of what is moved: the part that is no constant, and the part of that which is prefetched.
    occupied, moved, of_data, prefetched = np.zeros((4, *trips.shape))
    streamed = {(x.tensor, *x.depends): sketch.is_prefetched(x, g.tiling) for x in sketch.streamed}
    # The hardware prefetches for a single loop that goes straight through its tensors.
    is_straight = np.full(len(g.zeros), not (g.group.producers or g.group.anchor.reduces))
    for use in _uses(g):
        box, times, is_held = boxes, trips, use.weight > 0
        if use.least is not None:
            is_inside = (boxes < use.least[:, None]).any(axis=-1).T
            box, is_held = np.maximum(box, use.least[:, None]), is_held & ~is_inside
            times = np.where(is_inside, g.trips(use.least), times)
        if use.most is not None:
            box = np.minimum(box, use.most[:, None])
            times = times * (boxes <= use.most[:, None]).all(axis=-1).T
        total, run, pitch = _lines(use.access, box, use.is_packed)
        is_straight &= pitch[_TASK] == 0
        crowding = _crowding(total, run, pitch * ~np.asarray(use.is_staggered), figures.way_bytes)
        occupied += total * crowding * is_held
        moved += (traffic := total * (1 + figures.cold_bytes / run) * times * use.weight)
        if sketch.is_product and use.access.source not in g.group.constants:
            if use.access.depends[g.is_spatial & (g.extents > 1)].all():
                traffic = np.maximum(traffic, traffic[_TASK])  # it comes in a task's runs
            of_data += traffic
            is_asked = streamed.get((use.access.tensor, *use.access.depends), 0)
            prefetched += np.minimum(traffic, traffic[_TASK]) * is_asked

    # What is fetched a whole task ahead has to wait in the cache, and pushes the present task out.
    room = np.maximum(1 - figures.prefetch_room * occupied[_TASK] / g.cpu.caches[1], -0.5)
    if sketch.is_product:  # whose next task reads much of the same
        needed = occupied[_TASK] + figures.prefetch_room / 2 * prefetched[_TASK] / trips[_TASK]
        room = 1 - share_of_misses(needed / g.cpu.caches[1], figures)
    # Asking for the output gains as much again, if it is as large as the inputs.
    written = 2 * g.group.store.size_bytes * figures.store_weight / moved[-1]
    asked = np.where(g.tiling.prefetch > 1, 1 + np.minimum(written, 1), g.tiling.prefetch)
    saved, unasked = _savings(moved), _savings(of_data) - room * _savings(prefetched)
    if sketch.is_product and g.group.is_fused and not g.group.is_whole.any():
        # Sums that wait for their epilogue are pushed out by all else that the task reads.
        unasked[_TASK] += (
            figures.scratch_passes * g.tiling.finish_apart * g.group.anchor.store.size_bytes
        )
    cycles, stalls = np.zeros((2, len(g.zeros)))
    for level, capacity in enumerate(g.cpu.caches):
        usable = capacity * (figures.product_share if sketch.is_product and level == 1 else 1)
        misses = share_of_misses(occupied / usable, figures) / figures.bytes_per_cycle[level]
        waiting = (misses * saved).sum(axis=0)
        if level:
            waiting *= figures.prefetch_weight ** (asked * room * ~is_straight)
            waiting *= figures.streams_weight ** _streams(g)
            stalls += figures.stall_weight * (misses * unasked).sum(axis=0)
        cycles += waiting
        g.features[f"traffic {level}"] = 100 * waiting * g.lanes / g.extents.prod()
    described = (_MICRO, _ROW, _TILE, _TASK)
    g.features |= {f"footprint {n}": occupied[level] for n, level in enumerate(described)}
    return cycles, stalls


def _savings(traffic: Array) -> Array:
    """What each box saves, beside the one inside it."""
    return np.asarray(np.maximum(-np.diff(traffic, axis=0, append=0), 0))


def _streams(g: Geometry) -> Array:
    """1 where a constant is read in several streams. With no reuse, more of them gain more."""
    in_streams = (g.tiling.blocked == STREAMS).any(axis=1)
    if not g.group.shares_constants:
        return np.asarray(in_streams)
    return np.asarray(in_streams * np.where(g.is_row.any(axis=1), 1, np.log2(g.vectors) / 2))


def share_of_misses(fullness: Array | float, figures: CpuFigures) -> Array:
    """Of the reuses of data that takes up this multiple of a cache."""
    ramp = figures.all_misses - figures.first_misses
    return np.asarray(np.clip((fullness - figures.first_misses) / ramp, 0, 1))


def prefetch_cycles(g: Geometry, sketch: TilingSketch) -> Array:
    """What it takes to ask for the next task's lines, and what the panels of constants cost."""
    cycles = g.zeros.copy()
    for access in sketch.streamed:
        is_asked = sketch.is_prefetched(access, g.tiling)
        lines = _lines(access, g.task)[0] / CACHE_LINE
        # The start of each row is found by division, if more than one dimension tells them apart.
        outer = access.extents(g.task)[:, :-1]
        rows = outer.prod(axis=1) * ((outer > 1).sum(axis=1) > 1)
        each = lines * _asking_cycles(g, sketch) + rows * g.figures.loop_cycles
        cycles += is_asked * each * g.trips(g.task)
    constants = (x for producer in sketch.large_constants for x in producer.constants)
    return cycles + sum(_panel_cycles(g, x) for x in constants)


def _asking_cycles(g: Geometry, sketch: TilingSketch) -> float:
    """For one line. Between a product's multiply-adds, a prefetch takes a slot that was free."""
    return 1 / g.figures.issued_per_cycle if sketch.is_product else g.figures.prefetch_cycles


def _panel_cycles(g: Geometry, constant: Access) -> Array:
    """The first tile to read a panel waits for it, unless it was asked for and had room."""
    figures, panel = g.figures, constant.extents(g.micro).prod(axis=1) * constant.item_bytes
    is_there = g.tiling.looks_ahead & (figures.prefetch_room * panel <= g.cpu.caches[1] / 2)
    passes = g.product(np.ceil(g.extents / g.tile), g.is_spatial & ~constant.depends)
    # The first pass finds it far away, and later ones do if L2 has not kept it.
    far = 1 + (passes - 1) * share_of_misses(constant.size_bytes / g.cpu.caches[1], figures)
    # If a task has one panel in several blocks, its last block does not know what comes next.
    is_alone = ~((g.tile > g.micro) & constant.depends).any(axis=1) & (g.blocks > 1)
    late = np.where(is_there, np.maximum(is_alone / g.blocks, figures.late_panels), 1)
    waiting = far * late * figures.panel_weight / figures.l3_bytes_per_cycle
    # A sweep that moves along the constant asks for it again with each row of register tiles.
    moves = (g.is_axis(g.tiling.sweep_axis) & constant.depends).any(axis=1)
    passes = np.where(moves, g.product(g.counts, g.is_spatial & ~constant.depends), passes)
    asking = passes * g.tiling.looks_ahead * figures.prefetch_cycles / CACHE_LINE / 2
    return np.asarray(constant.size_bytes * (waiting + asking))


def cycles_per_byte(cpu: Cpu, size: Array | float) -> Array:
    """For streaming through a buffer of this size."""
    levels = zip(cpu.caches, cpu.figures.bytes_per_cycle, strict=True)
    return np.asarray(sum(np.clip(2 * size / held - 1, 0, 1) / rate for held, rate in levels))


def _lines(access: Access, box: Array, packed: Array | bool = False) -> tuple[Array, Array, Array]:
    """The cache lines that an access touches within a box.

    Returns their bytes in all, their bytes in each contiguous run, and the distance between runs,
    which is 0 if there is only one. Each has the candidates along its last axis.
    """
    region = access.extents(box).T
    total = region.prod(axis=0) * access.item_bytes
    run, pitch = np.full(total.shape, float(access.item_bytes)), np.zeros(total.shape, int)
    is_broken, stride = np.zeros(total.shape, bool), access.item_bytes
    for extent, length in zip(region[::-1], access.shape[::-1].tolist(), strict=True):
        if length > 1:
            pitch += (is_broken & (extent > 1) & (pitch == 0)) * stride
            run *= np.maximum(extent * ~is_broken, 1)  # which is far faster than `where`
            is_broken |= extent != length
            stride *= int(length)
    if packed is not False:
        run, pitch = np.where(packed, total, run), pitch * ~np.asarray(packed)
    straddles = pitch & (CACHE_LINE - 1) > 0
    rounded = (np.ceil(run / CACHE_LINE) + straddles) * CACHE_LINE
    return total / run * rounded, rounded, pitch


def _crowding(total: Array, run: Array, pitch: Array, way: int) -> Array | float:
    """The room that runs take in a cache, for their size, when they share its sets.

    They do if they are a large power of two apart, or so nearly a way that they only creep on.
    A way is a power of two itself, so masks can stand in for remainders, which are far slower.
    """
    if not pitch.any():
        return 1
    creep = np.minimum(pitch & (way - 1), -pitch & (way - 1)).astype(float)
    creeping = ((creep < run) & (pitch > 0)) * float(way) / (run + (total / run - 1) * creep)
    aligned = np.minimum(pitch & -pitch, way) / run
    return np.asarray(np.maximum(np.maximum(aligned, creeping), 1))


def _nested_boxes(g: Geometry) -> list[Array]:
    """From a register tile to everything.

    Between its sweep and the whole of a cache tile, and between a task and all tasks, is one more:
    with the innermost of the loops that are left.
    """

    def next_out(box: Array, limit: Array) -> Array:
        innermost = np.where(box < limit, np.arange(len(g.extents)), -1).max(axis=1, initial=-1)
        return np.where(g.is_axis(innermost), limit, box)

    tasks = next_out(g.task, g.whole)
    inside = [g.micro, g.row, next_out(g.row, g.tile), g.tile]
    return [*inside, g.task, tasks, next_out(tasks, g.whole), g.whole]


def _uses(g: Geometry) -> Iterator[_Use]:
    group, once, is_apart = g.group, g.zeros + 1, g.tiling.finish_apart
    written = once * g.figures.store_weight
    finishing = np.where(is_apart[:, None], g.task, g.micro)
    yield _Use(group.store, written, finishing)
    if group.is_fused:
        yield _Use(group.anchor.store, is_apart * written, most=g.task, is_packed=True)
    for access in (*group.anchor.step.accesses, *group.finishing_reads):
        if (producer := group.producer_of(access)) is None:
            yield _Use(access, once, None if access in group.anchor.accesses else finishing)
            continue
        place, is_blocked = g.place_of(producer), g.is_blocked(producer)
        is_stored = place != INLINE
        is_packed = is_blocked | (is_stored & (place != ROOT))
        most = np.where(is_stored[:, None], g.box_at(place), g.whole)
        weight = once * (is_stored & ~_is_in_output(g, producer, access) if producer.summary else 1)
        yield _Use(access, weight, None, most, is_packed, is_stored & group.anchor.reduces)
    # What several stages read comes from memory once, if L2 holds it for the next.
    earlier = [(x, once > 0) for x in group.anchor.accesses if not group.producer_of(x)]
    for producer in (x for x in group.producers if not x.is_constant):
        place = _evaluated_at(g, producer)
        is_inside = (place != ROOT) & ((place != INLINE) | bool(producer.summary))
        for source in producer.indirect_reads or [producer.use]:
            if not (producer.summary and group.producer_of(source)):
                elements = source.extents(box := g.box_at(place)).prod(axis=1)
                stays = elements * source.item_bytes <= _PART_OF_L2 * g.cpu.caches[1]
                others = (
                    x.extents(box).prod(axis=1) * y for x, y in earlier if x.tensor is source.tensor
                )
                shared = np.minimum(np.max([g.zeros, *others], axis=0) / elements, 1)
                yield _Use(source, is_inside * (1 - shared * stays), box, None, producer.unpacks)
                earlier.append((source, is_inside & stays))


def _is_in_output(g: Geometry, producer: Producer, access: Access) -> Array:
    """Whether lowering will keep it in the lines of the output, which are counted already."""
    store, place = g.group.store, g.place_of(producer)
    is_alike = access.indices == store.indices and access.item_bytes == store.item_bytes
    if g.group.anchor.reduces or not (is_alike and store.source.is_output):
        return g.zeros > 0
    region, own = (x.extents(g.box_at(place)) for x in (producer.use, store))
    is_large = region.prod(axis=1) * access.item_bytes >= LEAST_SHARED_BYTES
    return np.asarray(is_large & (region == own).all(axis=1))


def _evaluated_at(g: Geometry, producer: Producer) -> Array:
    """Its place; or if it is inlined, that of a producer that reads it."""
    place, users = g.place_of(producer), producer.users
    return np.where(place == INLINE, _evaluated_at(g, users[0]), place) if users else place
