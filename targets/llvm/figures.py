"""The figures by which the tuner estimates the time of a schedule on a CPU.

One table serves every CPU; the vector width, the registers and the sizes of the caches come from
`Cpu` itself. The estimate only has to rank schedules, and the learned cost model corrects it.

No value here was measured directly. The nominal ones are round numbers that are typical of recent
x86 cores. The empirical ones were adjusted by trial, on a few x86 CPUs, until the best estimates
were fast schedules. None has been checked on Arm. `python -m benchmarks.figures` measures the
nominal rates on the present machine, fits the floats to tuning trials, and prints both beside the
table. A change here changes default schedules, so run the benchmarks after one.
"""

from __future__ import annotations

from typing import NamedTuple


class CpuFigures(NamedTuple):
    """Rates are for one core. A slowdown of 0.25 is 25% more time; a weight is a plain factor."""

    # Nominal.
    hertz: float = 3e9
    arithmetic_per_cycle: float = 2.0  # vector instructions
    loads_per_cycle: float = 2.0  # vectors, from L1
    latency_cycles: float = 4.0  # from one multiply-add to the next that needs its result
    l2_bytes_per_cycle: float = 32.0  # from L2 into L1
    l3_bytes_per_cycle: float = 14.0  # from L3 into L2
    memory_bytes_per_cycle: float = 7.0  # from memory into L3
    launch_cycles: float = 4000.0  # to start a parallel loop, and to wait for its end
    way_bytes: int = 4096  # L1 is indexed within a page: a larger one has more ways, not more sets

    # Empirical: instructions.
    issued_per_cycle: float = 3.2  # instructions of any kind, sustained
    loop_cycles: float = 8.0  # to enter and leave a loop
    short_loop_cycles: float = 2.0  # the same, for a loop of a few vectors
    store_cycles: float = 2.0  # the least for each vector that a producer stores
    ragged_store_cycles: float = 12.0  # more for each vector of a tile that is cut off by an edge
    round_trip_cycles: float = 2.0  # to store a vector and load it again
    horizontal_cycles: float = 12.0  # to reduce the lanes of a vector to one
    shuffle_loads: float = 1.5  # plain loads that a shuffled vector is worth, per unit of stride
    scalar_loads: float = 2.0  # the same, per lane, for a vector that is made of scalars
    gather_loads: float = 5.0  # the same, per lane, for a gather
    miss_loads: float = 8.0  # more for each lane, if the lanes evict each other from L1
    spill_slowdown: float = 0.25  # for each register that is lacking
    crowded_slowdown: float = 0.6  # of a long epilogue that runs within a register tile
    edge_slowdown: float = 0.5  # of a tile that keeps its tests of indices
    comfortable_statements: float = 48.0  # in an unrolled body; more strain the instruction cache
    long_code_slowdown: float = 0.02  # for each further multiple of that
    unpacking_weight: float = 0.6  # of an instruction that widens weights, against a multiply-add
    scanline_weight: float = 0.6  # of the count for scanlines, which knows no narrow lanes

    # Empirical: caches.
    not_overlapped: float = 0.25  # share of the lesser of arithmetic and waiting that is not hidden
    product_share: float = 0.8  # of L2, that is left for its weights by what streams through
    stall_weight: float = 1.5  # of a product's wait for data from beyond L2 that was not prefetched
    first_misses: float = 0.72  # share of a cache that data can fill before misses begin
    all_misses: float = 1.3  # share at which nothing is reused any more
    cold_bytes: float = 256.0  # at the start of a run, which the hardware does not prefetch in time
    store_weight: float = 1.5  # of a byte that is written, against one that is read
    crowding_bytes: int = 256  # rows that are a multiple of this apart crowd into few sets
    spare_ways: float = 2.0  # of L1, which the rows of a register tile must leave to other data
    conflict_slowdown: float = 0.25  # for each row too many in a set of L1
    streams_weight: float = 0.85  # of the wait for L3 and memory, when several streams are read
    prefetch_weight: float = 0.8  # of the same wait, when the next task is prefetched
    prefetch_cycles: float = 3.0  # to ask for one cache line, its address included
    prefetch_room: float = 4.0  # bytes of L2 that it takes to keep one byte for later
    panel_weight: float = 1.5  # of the wait for a panel of constants that was not prefetched
    late_panels: float = 0.15  # share of that wait that is left if it was
    scratch_passes: float = 2.0  # through a producer's buffer, each time that it is filled
    root_passes: float = 0.7  # further passes, if the producer has a loop nest of its own

    # Empirical: threads.
    task_cycles: float = 80.0  # to take one iteration of a parallel loop
    late_start: float = 0.2  # tasks by which the last thread is behind
    handover_cycles_per_byte: float = 0.07  # of a tensor that one core writes and another reads

    @property
    def bytes_per_cycle(self) -> tuple[float, float, float]:
        """Into L1, L2 and L3."""
        return self.l2_bytes_per_cycle, self.l3_bytes_per_cycle, self.memory_bytes_per_cycle
