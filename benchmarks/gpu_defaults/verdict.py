"""Whether the main launches of a default schedule fill the GPU, use their sectors, and spill."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import tuner
from benchmarks.gpu_defaults.formulas import Case
from targets.target import parse_target

LEAST_FILL = LEAST_SECTOR_USE = 0.8
# A warp for each of a multiprocessor's four schedulers.
FULL_THREADS = 128
# A launch is a main one if it has this share of the kernel's cycles in L1 and shared memory.
MAIN_SHARE = 0.1
# With fewer such cycles than a launch takes, one multiprocessor could do all the work in time.
LAUNCH_CYCLES = 4000


class Verdict(NamedTuple):
    """Each figure is the worst among the main launches, but for spills, which are of them all."""

    launches: int
    fill: float
    sector_use: float
    block_sector_use: float
    conflicts: float  # for each request of shared memory
    occupancy: float
    spill_bytes: int

    @property
    def faults(self) -> list[str]:
        found = {
            "fill": self.fill < LEAST_FILL,
            "sectors": self.sector_use < LEAST_SECTOR_USE,
            "spills": self.spill_bytes > 0,
        }
        return [name for name, fails in found.items() if fails]


def judge(case: Case, arch: str) -> Verdict:
    target = f"cuda -arch={arch}"
    counted = tuner.build(case.args(), target).count_accesses(*case.arrays())
    launches = [x for x in counted if x.counts and not x.runs_at_build]
    main = [x for x in launches if _cycles(x) >= MAIN_SHARE * sum(map(_cycles, launches))]
    main = main or [max(launches, key=_cycles)]
    return Verdict(
        launches=sum(x.counts.launches for x in launches),
        fill=min(_fill(x, parse_target(target).multiprocessors) for x in main),
        sector_use=min(x.counts.sector_use for x in main),
        block_sector_use=min(x.counts.block_sector_use for x in main),
        conflicts=max(x.counts.bank_conflicts / max(x.counts.shared_requests, 1) for x in main),
        occupancy=min(x.occupancy for x in main),
        spill_bytes=sum(x.spill_bytes for x in launches),
    )


def _cycles(launch: Any) -> int:
    counts = launch.counts
    return counts.loads.lines + counts.stores.lines + counts.shared_wavefronts


def _fill(launch: Any, multiprocessors: int) -> float:
    """The share of the multiprocessors that get a block, or of the schedulers that get a warp."""
    counts = launch.counts
    if _cycles(launch) / counts.launches < LAUNCH_CYCLES:
        return 1.0
    warps = counts.active_threads / counts.launches / FULL_THREADS
    return min(math.prod(launch.grid), warps, multiprocessors) / multiprocessors
