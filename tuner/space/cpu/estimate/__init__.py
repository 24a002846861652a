"""The analytic model of a CPU: cycles for each tiling of a group, with nothing compiled or run.

    arithmetic = the loops' instructions, if all their data were in L1
    memory     = the wait for data from L2, L3 and memory
    work       = the greater of the two, a part of the lesser, and a product's stalls
    cycles     = the busiest thread's share of the work, and the producers that run before it

A product of 1024×1024 matrices has 2³⁰ multiply-adds. In vectors of 8, at two a cycle, that is 67
million cycles at best. A register tile of 6×2 vectors comes close; one of 1×1 waits four cycles for
each result, and takes eight times as long.

Taking the greater of the two is the roofline model (Williams, Waterman and Patterson, CACM 2009).
Working out the core's time apart from the transfers between each pair of caches follows the
Execution-Cache-Memory model (Stengel, Treibig, Hager and Wellein, ICS 2015). The hardware's figures
are in `targets.llvm.figures`.

The estimate only has to put good candidates near the top. The learned cost model corrects it, with
what is worked out on the way as its features.
"""

from __future__ import annotations

import numpy as np

from te.lang.dtypes import Array
from tuner.space.analysis import NO_AXIS
from tuner.space.cpu.estimate.arithmetic import finish_cycles, innermost_cycles
from tuner.space.cpu.estimate.geometry import Geometry
from tuner.space.cpu.estimate.memory import memory_cycles, prefetch_cycles
from tuner.space.cpu.estimate.overheads import (
    busiest_share,
    long_code_weight,
    overlapped,
    soft_maximum,
)
from tuner.space.cpu.estimate.producers import producer_cycles
from tuner.space.cpu.tiling import Tiling, TilingSketch
from tuner.space.sketch import Features

PLACE_FEATURES = ("place 0", "place 1", "place 2", "place 3")  # of the first producers
FEATURES = (
    *("scratch", "rows", "vectors", "accumulators", "registers", "conflicts", "unrolled"),
    *("loads per step", "cycles per step", "fill", "edge", "window", "depth", "store cost"),
    *("traffic 0", "traffic 1", "traffic 2"),
    *("footprint 0", "footprint 1", "footprint 2", "footprint 3"),
    *PLACE_FEATURES,
    *("blocks", "finish apart", "prefetch", "looks ahead", "order", "vector axis", "row axis"),
    *("sweep axis", "sweeps along vector", "sweep", "sweeps", "tile along vector"),
    *("cycles", "arithmetic", "memory", "producers inside", "producers before"),
    *("tasks", "imbalance", "statements", "sketch"),
)
# These only break ties: where nothing speaks for a prefetch or for finishing apart, do without.
_PREFETCH_SLOWDOWN, _APART_SLOWDOWN = 0.01, 0.005
_PRODUCT_SOFTNESS = 12  # it hides nearly all of the lesser of arithmetic and transfers


def estimate(sketch: TilingSketch, tiling: Tiling[Array]) -> tuple[Array, Features]:
    """The seconds that each tiling takes, and its features."""
    g, threads, figures = Geometry(sketch, tiling), sketch.device.threads, sketch.device.figures
    inside, before = producer_cycles(g)
    arithmetic = (
        innermost_cycles(g)
        + finish_cycles(g) / sketch.anchor.blocks_of_terms
        + inside
        + prefetch_cycles(g, sketch)
    )
    memory, stalls = memory_cycles(g, sketch)
    if sketch.is_product:
        work = soft_maximum([arithmetic, memory], _PRODUCT_SOFTNESS) + stalls
    else:
        work = overlapped(arithmetic, memory, figures)

    tasks, shared_out = g.trips(g.task), g.is_spatial & ~sketch.may_be_short
    sure = g.product(np.ceil(g.extents / g.task), shared_out)
    fullest = g.product(g.task / g.extents, shared_out)
    share = np.where(tiling.parallel, busiest_share(sure, fullest, threads, figures), 1)
    cycles = (work + tasks * figures.task_cycles) * share + tiling.parallel * figures.launch_cycles
    cycles = (cycles + before) * max(g.group.epilogue.repeats, 1)

    statements = g.body.prod(axis=1) * (1 + sketch.anchor.step.instructions / 8)
    if sketch.matrix:
        statements *= np.where(tiling.is_matrix, 1 / sketch.matrix.vectors, 1)
    results = g.product(g.registers, g.is_spatial)
    statements += np.where(tiling.finish_apart, 0, results * g.group.finishing_instructions / 8)
    cycles *= long_code_weight(statements, figures)
    cycles *= np.maximum(g.features["scratch"] * threads / max(sketch.workspace_limit, 1), 1) ** 2
    cycles *= 1 + _PREFETCH_SLOWDOWN * (tiling.prefetch + tiling.looks_ahead)
    cycles *= 1 + _APART_SLOWDOWN * tiling.finish_apart

    g.features |= _choices(g) | {
        "cycles": cycles,
        "arithmetic": arithmetic / work,
        "memory": memory / work,
        "producers inside": inside / work,
        "producers before": before / cycles,
        "tasks": tasks,
        "imbalance": share * threads,
        "statements": statements,
    }
    return cycles / figures.hertz, g.features


def _choices(g: Geometry) -> Features:
    """The knobs themselves, in terms that mean the same in every workload."""
    t, spatial = g.tiling, g.group.anchor.spatial
    places = (1 + t.places + 0.5 * t.blocked).T
    return dict(zip(PLACE_FEATURES, places, strict=False)) | {
        "blocks": g.blocks,
        "finish apart": t.finish_apart,
        "prefetch": t.prefetch,
        "looks ahead": t.looks_ahead,
        "order": t.order,
        "vector axis": len(g.extents) - t.vector_axis,
        "row axis": np.where(t.row_axis == NO_AXIS, 0, spatial - t.row_axis),
        "sweep axis": np.where(t.sweep_axis == NO_AXIS, 0, spatial - t.sweep_axis),
        "sweeps along vector": t.sweep_axis == t.vector_axis,
        "sweep": g.row.prod(axis=1) / g.micro.prod(axis=1),
        "sweeps": g.tile.prod(axis=1) / g.row.prod(axis=1),
        "tile along vector": g.product(g.tile, g.is_vector),
    }
