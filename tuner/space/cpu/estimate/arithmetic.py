"""What a group's own loops cost if all their data is in L1.

The innermost loop is held to the slowest of four bounds. For one step of a matrix product, with a
register tile of 6 rows and 2 vectors:

    arithmetic    12 multiply-adds, two a cycle                       6 cycles
    loads         6 of one operand and 2 of the other, two a cycle    4
    issue         those 20, and 3 for the loop, at 3.2 a cycle        7.2
    latency       each accumulator waits for its last value           4

Unrolling spreads the loop's own instructions over more steps.
"""

from __future__ import annotations

import numpy as np

from schedules.lower.cpu.vectors import OVERLAPPED_VECTORS
from schedules.lower.nest.runs import LONGEST_RUN, MOST_PLAIN_MERGES
from targets.llvm.instructions import TileInstruction
from te.lang import dtypes
from te.lang.dtypes import Array
from tuner.space.analysis import Access
from tuner.space.cpu.estimate.geometry import Geometry
from tuner.space.cpu.estimate.overheads import soft_maximum
from tuner.space.cpu.tiling import INLINE

_LOOP_INSTRUCTIONS = 3  # to count, compare and branch
_COMPENSATION_CYCLES = 4  # for each vector that is merged
_MOST_DOTS_IN_A_STEP = 2  # of a plain product, whose constant has two words in one
_COST_WITH_OWN_ADD = 1.5  # of a row that multiplies, and then adds by another instruction
_MOST_REGISTERS_UNROLLED = 30  # of 32: LLVM starts the next step's loads early, and then spills
_LONG_EPILOGUE = 24  # instructions
_SOFTNESS = 8  # the order of the norm that stands for a maximum


def innermost_cycles(g: Geometry) -> Array:
    """The innermost loop is bound by arithmetic, loads, issue width or latency."""
    anchor, figures = g.group.anchor, g.figures
    accumulators, steps = g.registers.prod(axis=1), g.tiling.unrolled.prod(axis=1)
    window = g.product(g.tiling.unrolled, g.tiling.slides)
    registers = _registers_needed(g, accumulators, window)
    room = np.minimum(g.cpu.registers, np.where(steps > 1, _MOST_REGISTERS_UNROLLED, np.inf))
    spills, conflicts = np.maximum(registers - room, 0) * anchor.reduces, _conflicts(g)
    arithmetic = _instructions(g)
    loads = _loads(g, anchor.step.accesses, g.body)
    bounds = [
        arithmetic / figures.arithmetic_per_cycle,
        loads / figures.loads_per_cycle,
        (arithmetic + loads + _LOOP_INSTRUCTIONS) / figures.issued_per_cycle,
        steps * figures.latency_cycles * max(anchor.chain, len(anchor.step.dots)) * anchor.reduces,
    ]
    body = soft_maximum(bounds, _SOFTNESS)
    if g.matrix:
        body = np.where(g.tiling.is_matrix, _matrix_cycles(g, g.matrix), body)
        spills *= ~(g.tiling.is_matrix & g.matrix.has_registers)
    body *= (1 + figures.spill_slowdown * spills) * (1 + figures.conflict_slowdown * conflicts)

    in_vectors = np.where(g.is_vector, np.ceil(g.extents / g.lanes), g.extents).prod(axis=1)
    fill, edge = in_vectors / (g.bodies * steps * accumulators), _share_at_edges(g)
    g.features |= {
        "rows": accumulators / g.vectors,
        "vectors": g.vectors,
        "accumulators": accumulators,
        "registers": registers,
        "conflicts": conflicts,
        "unrolled": steps,
        "loads per step": loads / (accumulators * steps),
        "cycles per step": body / (accumulators * steps),
        "fill": fill,
        "edge": edge,
        "window": window,
        "depth": g.bodies / g.register_tiles / g.blocks,
    }
    # A last tile with fewer rows or vectors is faster than a whole one, if not in proportion.
    return np.asarray(g.bodies * np.sqrt(fill) * body * (1 + figures.edge_slowdown * edge))


def finish_cycles(g: Geometry) -> Array:
    """What the register tiles cost outside their reductions."""
    group, figures, results = g.group, g.figures, np.where(g.is_spatial, g.registers, 1)
    count, store = results.prod(axis=1), g.vector_cost(group.store) * group.results_per_sum
    finishing = group.finishing_instructions * _weight_of_epilogue(g)
    cycles = count * (store + finishing / figures.arithmetic_per_cycle)
    cycles += _loads(g, group.finishing_reads, results) / figures.loads_per_cycle
    cycles += group.is_whole.any() * count * figures.round_trip_cycles
    ragged = (g.is_vector & g.is_spatial & (g.extents % g.tiling.register > 0)) / g.counts
    cycles += ragged.sum(axis=1) * count * figures.ragged_store_cycles * g.blocks
    if group.anchor.reduces:
        merges = g.vector_reduces * count * group.anchor.partials * group.anchor.chain
        cycles += merges * (g.vectors - 1 + figures.horizontal_cycles)
        # Between the blocks of a reduction, the tile goes out to memory and comes back.
        reloads = ((g.blocks - 1) * 2 * store + (g.blocks > 1)) * count
        cycles += g.blocks * 2 * figures.loop_cycles + reloads
        if not group.is_fused and group.store.tensor.dtype in dtypes.FLOATS:
            # So it does between the runs of a long sum, where no rows are transposed together.
            runs = np.ceil(g.product(g.tile / g.tiling.register, ~g.is_spatial) / LONGEST_RUN)
            strided = g.vector_cost(group.store, joins_rows=False) - 1
            cycles += (g.blocks * runs - 1) * 2 * strided * count
        if group.anchor.store.tensor.dtype in dtypes.FLOATS:  # many blocks need Kahan's sum
            cycles += (g.blocks > MOST_PLAIN_MERGES) * g.blocks * count * _COMPENSATION_CYCLES
    g.features["store cost"] = store
    return np.asarray(g.register_tiles * cycles + g.trips(g.row) * figures.loop_cycles)


def _weight_of_epilogue(g: Geometry) -> Array | float:
    """A maths function is slow within a register tile. Apart, it takes several vectors at once."""
    if not (g.group.is_fused and g.group.finishing_instructions > _LONG_EPILOGUE):
        return 1
    pieces = g.product(g.tile, g.is_vector) / (OVERLAPPED_VECTORS * g.lanes)
    within = 1 + g.figures.crowded_slowdown * (g.height > 1)
    apart = np.minimum(np.ceil(pieces) / pieces, 1 + g.figures.crowded_slowdown)
    return np.where(g.tiling.finish_apart, apart, within)


def _matrix_cycles(g: Geometry, matrix: TileInstruction) -> Array:
    """For a body that is multiplied whole. A unit with registers of its own is always as deep."""
    accumulators, steps = g.registers.prod(axis=1), g.tiling.unrolled.prod(axis=1)
    depth = g.tiling.unrolled.max(axis=1)
    loads = g.vectors * steps + accumulators / g.vectors * steps / np.minimum(depth, g.lanes)
    if matrix.has_registers:
        steps = steps / depth * matrix.shapes.depths[-1]
    arithmetic = accumulators * steps * matrix.cost / g.figures.arithmetic_per_cycle
    bounds = [arithmetic, loads / g.figures.loads_per_cycle]
    return soft_maximum(bounds, _SOFTNESS)


def _instructions(g: Geometry) -> Array:
    """Of an unrolled body. Its rows share the words that they unpack, and what they widen."""
    step, rows = g.group.anchor.step, g.cpu.lane_instructions
    each = step.instructions - sum(step.shared.values())
    each += sum(rows[op].cost - 1 for op in step.dots if op in rows)
    shared = (count * g.product(g.body, np.array(moves)) for moves, count in step.shared.items())
    total = each * g.body.prod(axis=1) + g.figures.unpacking_weight * sum(shared)
    for access in step.accesses if g.group.anchor.reduces and not step.dots else ():
        if access.item_bytes < g.group.anchor.store.item_bytes:
            total -= access.count * g.body.prod(axis=1) - g.distinct_loads(access, g.body)
    return np.asarray(total)


def _loads(g: Geometry, accesses: list[Access], body: Array) -> Array:
    return sum((g.distinct_loads(x, body) * g.load_cost(x) for x in accesses), g.zeros)


def _registers_needed(g: Geometry, accumulators: Array, window: Array) -> Array:
    """What the rows share waits in registers, as does a sliding window."""
    step, partials = g.group.anchor.step, g.group.anchor.partials
    needed = accumulators * partials + (1 + 2 * partials if step.instructions > 1 else 1)
    if len(step.dots) > _MOST_DOTS_IN_A_STEP:  # then they are a block, with sums of its own
        needed += accumulators
    rows = g.cpu.lane_instructions
    if any(rows[op].cost >= _COST_WITH_OWN_ADD for op in step.dots if op in rows):
        needed += 2  # for the products that are on their way to being added
    for access in step.accesses:
        one_row = g.product(g.registers, g.is_vector & access.depends) * window
        shared = g.is_row.any(axis=1) & ~(g.is_row & access.depends).any(axis=1)
        needed += np.where(shared, one_row, (window > 1) * (one_row - 1))
    for unpacker in (x for x in g.group.producers if x.unpacks):  # its words and its scales
        lasting = (x for x in unpacker.constants if (x.slopes[:, ~g.is_spatial] < 1).all())
        held = sum(g.product(g.registers, x.depends) for x in lasting)
        needed += (g.place_of(unpacker) == INLINE) * (held + 2)
    return np.asarray(needed)


def _conflicts(g: Geometry) -> Array:
    """The most rows too many in a set of L1, of any tensor that is read where it lies."""
    excess = g.zeros
    for access in g.group.anchor.step.accesses if g.group.anchor.reduces else ():
        producer = g.group.producer_of(access)
        is_in_place = g.place_of(producer) == INLINE if producer else True
        too_many = g.lines_too_many(access, g.tiling.row_axis, g.height)
        excess = np.maximum(excess, is_in_place * too_many)
    return excess


def _share_at_edges(g: Geometry) -> Array:
    """Tiles at both ends of an axis that a condition tests, such as padding, keep the test."""
    tested = g.group.anchor.step.tested + np.zeros_like(g.counts)
    for producer in g.group.producers:
        if producer.summary and producer.anchor_reads:
            own = producer.summary.step.tested[: producer.summary.spatial]
            tested += np.outer(g.place_of(producer) == INLINE, own @ producer.use.slopes > 0)
    ends = 2.0 * ((tested > 0) & ~g.group.anchor.is_cut)  # few blocks lie at an edge
    if g.group.anchor.step.tested[~g.is_spatial].any():  # then so does a ragged tile, in each term
        ends = np.maximum(ends, g.extents % g.tiling.register > 0)
    return 1 - g.product(np.maximum(1 - ends / g.counts, 0), g.is_spatial)
