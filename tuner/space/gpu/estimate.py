"""The analytic model of a GPU: a kernel is bound by issue slots, memory or latency.

A sketch says what one thread does, as a `Cost`. From that follow the blocks that fit on a
multiprocessor at once, and a lower bound on the cycles from each resource. The greatest decides, as
in the roofline model (Williams, Waterman and Patterson, CACM 2009). To add two vectors of 2²⁴
floats on 132 multiprocessors, with a thread for each element and 256 in a block:

    instructions    497 blocks × 8 warps × 36, at four a cycle              36,000 cycles
    memory          192 MiB, at 132 × 12 bytes a cycle                     127,000
    latency         63 waves of 8 blocks, each of which waits twice         65,000

The hardware's figures are in `targets.cuda.figures`. The estimate only has to put good candidates
near the top. The learned cost model corrects it, with the cost and the bounds as its features.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from schedules.lower.gpu.bindings import WARP
from targets.cuda.description import MOST_THREADS
from targets.cuda.gpu import Gpu
from te.lang.dtypes import Array
from tuner.space.fusion import Group
from tuner.space.sketch import Features

IMPOSSIBLE = 1e3  # a penalty that puts a candidate behind all that can run

Count = Array | float


class Cost(NamedTuple):
    """Of one kernel, with a value for each candidate. Work is counted for one thread, or warp."""

    blocks: Count
    threads: Count
    instructions: Count
    registers: Count
    lines: Count  # accesses of L1 or of shared memory, by a warp
    cached_bytes: Count  # that a block takes from L2
    waits: Count  # for global memory, one after the other
    shared_bytes: Count = 0
    barriers: Count = 0
    mmas: Count = 0
    results: Count = 1  # elements of the output that a thread computes
    producer_bytes: Count = 0  # that memory could move in the time of the group's other kernels
    producer_kernels: Count = 0
    unused_bytes: Count = 0  # of the sectors that a block's requests touch
    reread_bytes: Count = 0  # that a block goes through again, and hopes to find in L2


_BOUNDS = [f"{name} bound" for name in ("instruction", "L1", "mma", "L2", "memory", "latency")]
FEATURES = ("sketch", *Cost._fields, "resident warps", *_BOUNDS)


def estimate(c: Cost, group: Group, gpu: Gpu) -> tuple[Array, Features]:
    """The seconds that each candidate takes, and its features. Bounds are given as percentages."""
    figures, warps = gpu.figures, np.ceil(c.threads / WARP)
    resident = gpu.resident_blocks(c.threads, c.registers, c.shared_bytes)
    busiest = np.ceil(c.blocks / gpu.multiprocessors)
    waves = np.ceil(busiest / np.maximum(resident, 1))
    bandwidth = figures.memory_bytes_per_cycle * gpu.multiprocessors
    stalls = c.waits * figures.latency_cycles + c.barriers * figures.barrier_cycles
    issuing = warps * c.instructions / figures.instructions_per_cycle
    # The busy multiprocessors can take over only some of the bandwidth of the idle ones.
    imbalance = busiest * gpu.multiprocessors / c.blocks
    at_once = np.minimum(resident * gpu.multiprocessors, c.blocks)
    is_lost = c.reread_bytes * at_once > figures.l2_bytes
    wasted = is_lost * c.reread_bytes + figures.unused_weight * c.unused_bytes
    from_memory = _stored_bytes(group) + wasted * c.blocks
    bounds = np.broadcast_arrays(
        busiest * np.maximum(issuing, figures.block_cycles),
        busiest * warps * c.lines,
        busiest * warps * c.mmas / figures.mmas_per_cycle,
        busiest * c.cached_bytes / figures.l2_bytes_per_cycle,
        from_memory / bandwidth * imbalance**0.5,
        waves * (stalls + c.instructions),
    )
    # A soft maximum: two bounds that are nearly met together are not met.
    cycles = np.linalg.norm(bounds, ord=3, axis=0) + c.producer_bytes / bandwidth
    cycles += figures.launch_cycles * (1 + c.producer_kernels)
    cycles *= max(group.epilogue.repeats, 1)
    cycles *= np.maximum(c.registers / figures.comfortable_registers, 1) ** 4
    cycles *= np.where((resident < 1) | (c.threads > MOST_THREADS), IMPOSSIBLE, 1)
    shares = {name: 100 * bound / cycles for name, bound in zip(_BOUNDS, bounds, strict=True)}
    return cycles / figures.hertz, c._asdict() | {"resident warps": resident * warps} | shares


def bytes_in(cycles: Count, gpu: Gpu) -> Count:
    """How many memory moves in that time."""
    return cycles * gpu.figures.memory_bytes_per_cycle * gpu.multiprocessors


def _stored_bytes(group: Group) -> float:
    """What must come from memory and go there, whatever the schedule."""
    inside = {member.stage for member in group.members}
    outside = {x.tensor: x for y in group.members for x in y.accesses if x.source not in inside}
    return sum(x.size_bytes for x in (*outside.values(), group.epilogue.store))
