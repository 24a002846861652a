"""What a group's producers cost in each of their places.

Placing a producer trades repeated work against locality, as in Halide. For the padding of a 3×3
convolution:

    inline    computed for every load, up to nine times over, but never stored
    row       computed for each sweep, with a border that its neighbours compute again
    tile      likewise for each cache tile, where the border is a smaller share
    root      computed once, but written to memory whole and read back by other cores
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from targets.llvm.shuffles import QUAD
from te.lang.dtypes import Array
from tuner.space.analysis import NO_AXIS, Access
from tuner.space.cpu.estimate.geometry import Geometry
from tuner.space.cpu.estimate.memory import cycles_per_byte
from tuner.space.cpu.tiling import INLINE, ROOT
from tuner.space.fusion import PRODUCER_VECTORS, Producer, through


def producer_cycles(g: Geometry) -> tuple[Array, Array]:
    """The work of the producers inside the group's tasks, and the time of those before them."""
    inside, before, scratch = np.zeros((3, len(g.zeros)))
    evaluations: dict[Producer, Array] = {}  # in vectors
    for producer in (x for x in g.group.producers if not x.is_constant):
        place = g.place_of(producer)
        box = g.box_at(place)
        if producer.read_after_reducing:
            box = np.where(g.is_spatial, box, g.extents)
        region = np.where(producer.is_selector, producer.use.shape, producer.use.extents(box))
        vectors, stored = _as_a_stage(g, producer, region)
        trips = g.trips(box)
        vectors, stored = vectors * trips, stored * trips
        reads, inlined = _inlined(g, producer, evaluations)

        evaluations[producer] = np.where(place == INLINE, reads, vectors)
        inside += np.where(place == INLINE, inlined, stored * (place != ROOT))
        before += (place == ROOT) * _before_the_tasks(g, producer, stored)
        scratch += (place != INLINE) * region.prod(axis=1) * producer.use.item_bytes
    g.features["scratch"] = scratch
    return inside, before


def _before_the_tasks(g: Geometry, producer: Producer, cycles: Array) -> Array:
    """At the root, it has a pass through memory of its own, and then changes cores."""
    size, anchor = producer.use.size_bytes, g.group.anchor
    if loops := anchor.block_loops:  # then it stays on its core, and a copy may serve many blocks
        around = loops if producer.summary else anchor.loops_around(producer.use)
        return cycles / math.prod(x.trips for x in loops[len(around) :])
    passed = np.maximum(size, _largest_read(g, producer))
    cycles = cycles + size * g.figures.handover_cycles_per_byte
    cycles += passed * g.figures.root_passes * cycles_per_byte(g.cpu, passed)
    if producer.is_worth_threads:
        return cycles / g.cpu.threads + 2 * g.figures.launch_cycles
    return cycles


def _largest_read(g: Geometry, producer: Producer) -> Array:
    """The bytes of the largest stored tensor that it reads, itself or through inlined producers."""
    largest = g.zeros
    for access in producer.sources:
        size = g.zeros + access.size_bytes
        if (source := g.group.producer_of(access)) and source.summary:
            size = np.where(g.place_of(source) == INLINE, _largest_read(g, source), size)
        largest = np.maximum(largest, size)
    return largest


def _as_a_stage(g: Geometry, producer: Producer, region: Array) -> tuple[Array, Array]:
    """The vectors and cycles for one region: runs along one axis, in loops over the rest."""
    use, summary, along = producer.use, producer.summary, producer.vector_axis
    figures, across = g.figures, along >= len(use.shape)
    if along == NO_AXIS:
        run, loads = g.zeros + 1, g.zeros + 1
    else:
        run = summary.extents[along] + g.zeros if summary and across else region[:, along]
        costs = (x.count * _load_cost(g, producer, x) for x in producer.sources)
        loads = sum(costs, g.zeros) if producer.sources else g.zeros + 1
    if (blocked := g.is_blocked(producer)).any():  # then the runs are the blocks
        by_vector = (g.is_vector & use.is_exact).any(axis=1)
        axis = np.where(by_vector, g.tiling.vector_axis, g.tiling.row_axis)
        strides = (producer.indirect_reads[0] if producer.sources else use).strides
        run = np.where(blocked, g.tiling.register[np.arange(len(axis)), axis], run)
        in_quads = np.array([bool(producer.transposed_runs(n)) for n in range(len(strides))])
        loads = np.where(blocked, g.strided_cost(strides[axis], in_quads[axis] & by_vector), loads)

    elements = region.prod(axis=1)
    runs = elements * producer.terms / run
    vectors = runs * np.ceil(run / g.lanes)
    cycles = vectors * np.maximum(_vector_cycles(g, producer, loads), figures.store_cycles)
    each_run = np.where(run > 8 * g.lanes, figures.loop_cycles, figures.short_loop_cycles)
    cycles += runs * each_run + figures.loop_cycles
    finish = summary.finish.instructions if summary else 0
    merging = PRODUCER_VECTORS + figures.horizontal_cycles
    cycles += elements * (finish + merging if across else finish / g.lanes)

    size = elements * use.item_bytes
    cycles += figures.scratch_passes * size * cycles_per_byte(g.cpu, size)
    return vectors, cycles


def _load_cost(g: Geometry, producer: Producer, access: Access) -> Array:
    """Along its own vectors. Their pattern is constant only if it computes all of that axis."""
    along, use = producer.vector_axis, producer.use
    if np.isfinite(stride := access.strides[along]) or along >= len(use.shape):
        return g.strided_cost(stride, access.in_quads)
    is_whole = use.extents(g.box_at(g.place_of(producer)))[:, along] == use.shape[along]
    return g.strided_cost(np.where(is_whole, access.unrolled_stride, stride))


def _inlined(g: Geometry, producer: Producer, counts: dict[Producer, Array]) -> tuple[Array, Array]:
    """The vectors and the cycles if it is computed at each read. `counts` has its users' reads."""
    # Not from `use`, which may have been widened to cover readers that move differently.
    reads = g.bodies * _distinct_reads(g, producer, g.group.anchor.step.accesses, g.body)
    reads += g.register_tiles * _distinct_reads(g, producer, g.group.finishing_reads, g.registers)
    for user in producer.users:
        reads += counts[user] * sum(
            x.count for x in user.sources if x.source is producer.use.source
        )
    if producer.unpacks:
        return reads, _unpacking_in_registers(g, producer, reads)
    loads = sum(x.count * _inlined_load_cost(g, producer, x) for x in producer.sources)
    # One load is the reader's own, and is counted there.
    return reads, reads * _vector_cycles(g, producer, np.maximum(loads - 1, 0))


def _unpacking_in_registers(g: Geometry, unpacker: Producer, reads: Array) -> Array:
    """An unrolled body loads each word and each scale once. Its shifts are known if it is whole."""
    parts = unpacker.constants
    loads = sum(g.product(np.ceil(g.body * x.slopes.sum(axis=0)), x.depends) for x in parts)
    is_whole = (g.tiling.unrolled % unpacker.periods == 0).all(axis=1)
    # LLVM starts on all the words of a body at once, and runs out of registers.
    crowding = 1 + 0.03 * (np.ceil(g.tiling.unrolled / unpacker.periods).prod(axis=1) - 1)
    # Unlike the anchor's multiply-adds, much of this can go to ports that would be idle.
    instructions = reads * unpacker.instructions * np.where(is_whole, crowding, 1.5)
    instructions += g.bodies * loads + reads  # the first widens a load, or picks a field
    return np.asarray(instructions * g.figures.unpacking_weight / g.figures.arithmetic_per_cycle)


def _distinct_reads(g: Geometry, producer: Producer, accesses: list[Access], body: Array) -> Array:
    own = (x for x in accesses if g.group.producer_of(x) is producer)
    return sum((g.distinct_loads(x, body) for x in own), g.zeros)


def _inlined_load_cost(g: Geometry, producer: Producer, access: Access) -> Array:
    """Its lanes lie along the vectors of the stage that it ends up in, which may be a producer."""
    if producer.anchor_reads or not producer.users:
        return g.vector_cost(through(producer, access))
    user = producer.users[0]
    read = next((x for x in user.sources if x.source is producer.use.source), None)
    if read is None or user.vector_axis == NO_AXIS:
        return g.zeros + 1
    run = 1 + read.spread[access.strides[: len(read.shape)] == 1].max(initial=0)
    access = through(replace(producer, use=read), access)
    access = replace(access, in_quads=access.in_quads or run >= QUAD)
    own = _load_cost(g, user, access)
    return np.where(g.place_of(user) == INLINE, _inlined_load_cost(g, user, access), own)


def _vector_cycles(g: Geometry, producer: Producer, loads: Array) -> Array:
    """For one vector of its formula."""
    arithmetic = producer.instructions / g.figures.arithmetic_per_cycle
    weight = g.figures.unpacking_weight if producer.unpacks else 1
    return (arithmetic + loads / g.figures.loads_per_cycle) * weight
