"""The figures by which the tuner estimates the time of a schedule on a GPU.

One table serves every architecture; the shared memory and the number of multiprocessors come from
`Gpu` itself. The estimate only has to rank schedules, and the learned cost model corrects it.

**None of these values has been measured on a GPU.** They are round numbers for a recent data-centre
GPU on paper, or guesses. On a machine with one, `python -m benchmarks.figures --target cuda` fits
the floats to tuning trials, and prints them beside the table.
"""

from __future__ import annotations

from typing import NamedTuple


class GpuFigures(NamedTuple):
    """Rates and limits are for one multiprocessor."""

    # On paper.
    hertz: float = 1.5e9
    line_bytes: int = 128  # that a warp takes from L1 or shared memory in one cycle
    sector_bytes: int = 32  # the least that is fetched from L2
    instructions_per_cycle: float = 4.0  # each for a whole warp
    mmas_per_cycle: float = 0.5  # tensor-core instructions
    l2_bytes_per_cycle: float = 40.0
    memory_bytes_per_cycle: float = 12.0
    l2_bytes: int = 20 << 20  # of the whole GPU, that any one multiprocessor can count on
    latency_cycles: float = 500.0  # of a load from global memory

    # Guessed.
    launch_cycles: float = 4000.0  # to start a kernel
    unused_weight: float = 0.3  # of a byte that a request leaves unused, against one from memory
    block_cycles: float = 100.0  # between the starts of two blocks
    atomic_cycles: float = 4.0  # between two atomic updates of one sector
    atomic_weight: float = 2.0  # of such an update, against a store
    barrier_cycles: float = 30.0
    double_buffer_weight: float = 0.3  # share of a fetch's latency that a second buffer leaves
    comfortable_registers: float = 216.0  # for a thread; with more, the compiler tends to spill
