"""Which reductions get launches of their own, and which are split over several blocks.

Only the threads of one block can share a reduction, so one with few results leaves most of a GPU
idle. `rfactor` cuts its terms into parts, whose partial results a second launch then reduces:

    S = sum(X[k])                     P[p] = sum(X[65536 * p + k])      1,024 blocks
    for 2²⁶ terms, in 1 block    ->   S = sum(P[p])                     1 block

The partial results are an ordinary stage, for any sketch. For a matrix product this is split-K. It
costs a launch and a trip through memory, so the space keeps the reductions as they were too, and
the estimate or the search decides. Unlike atomic additions, it gives the same bits on every run.

A running total with few channels is cut into blocks by `factor_scan` in the same way.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from schedules.lower.gpu.bindings import WARP
from schedules.prefixes import running_total
from targets.cuda.gpu import Gpu
from te.lang.tensor import ScanOp
from te.walk import postorder
from tuner.space.analysis import Summary
from tuner.space.factoring import Factoring, ReductionParts, ScanBlocks
from tuner.space.fusion import Group, IrregularGroup, Producer
from tuner.space.gpu.across import in_memory_order, row_axes
from tuner.space.gpu.sketch import is_product
from tuner.space.rules import is_untouched
from tuner.space.scans import ScanGroup

# For each way to split, the blocks that it would give each multiprocessor.
_BLOCKS = {"split": 2, "finely split": 8}
# For a running total: the steps in a block, and about those that are left to take in turn.
_SCAN_BLOCKS, _SCANNED_STEPS = {"split": 16, "finely split": 8}, 128
_FULL_THREADS = 1024  # of a multiprocessor
# Of a product: about the side of a block's tile, and the fewest terms that pay for storing it.
_TILE_SIDE, _LEAST_DEPTH = 90, 64
_LEAST_TERMS = 4096  # of a block, in all its rows
_ALIGNED_TERMS = [32, 8]  # a part of so many is whole chunks of a product, or at least vectors
_LEEWAY = 1.5  # in the number of parts
_SHORT = 4  # how many times fewer terms a producer has than a row, if it is short


def producers_apart(group: Group, gpu: Gpu, workspace_limit: float) -> list[Producer]:
    """Those that need launches of their own, unless all the reductions are of the group's rows.

    A product cannot wait for a reduction in its loops. It leaves out the whole of such an operand,
    if there is room, so that a softmax, say, is still one launch.
    """
    reductions = [x for x in group.producers if x.reduces]
    if is_product(group.anchor):
        following = postorder(reductions, lambda x: x.users)
        fitting = (x for x in following if x.use.size_bytes <= workspace_limit)
        return [x for x in fitting if x.anchor_reads and x.summary] or reductions
    return [x for x in reductions if not _reduces_rows(group, x, gpu)]


def _reduces_rows(group: Group, producer: Producer, gpu: Gpu) -> bool:
    """Whether each of the group's rows needs one of its results, which is worth computing there."""
    anchor, use, rows = group.anchor, producer.use, row_axes(group)
    moving = np.flatnonzero(use.depends & (anchor.extents > 1))
    if use.spread.any() or not set(moving) <= set(rows):
        return False
    count = anchor.extents[rows].prod()
    is_short = _SHORT * producer.terms < anchor.extents.prod() / count
    if count > use.shape.prod():  # several rows would compute the same
        return bool(is_short)
    # A few long rows are worth a block each only for the sake of their own reductions.
    is_small = anchor.extents.prod() <= _SHORT * _LEAST_TERMS
    return bool(anchor.reduces or is_small or count >= gpu.multiprocessors or not is_short)


def factorings(groups: Sequence[Group], gpu: Gpu) -> dict[str, list[Factoring]]:
    """By name, each way to split the reductions that would give too few blocks."""
    found: dict[str, list[Factoring]] = {}
    reductions = [x for group in groups for x in _reductions(group)]
    for name, each in _BLOCKS.items():
        way = [own for x in reductions if (own := _factoring(x, each, gpu))]
        way += [own for x in groups if (own := _scan_blocks(x, _SCAN_BLOCKS[name], gpu))]
        if way and way not in found.values():
            found[name] = way
    return found


def _scan_blocks(group: Group, length: int, gpu: Gpu) -> ScanBlocks | None:
    if not isinstance(group, ScanGroup) or group.steps <= _SCANNED_STEPS * _SHORT:
        return None
    graph, op = group.graph, group.scan.op
    channels = math.prod(group.channels.values())
    if channels >= gpu.multiprocessors * _FULL_THREADS or not isinstance(op, ScanOp):
        return None
    # A scan that had no reader has been moved, and has left a copy in its place.
    position = (group.scan if op in graph.declared else group.last.stage).position
    levels = math.ceil(math.log(group.steps / _SCANNED_STEPS, length))
    return ScanBlocks(position, length, levels) if running_total(graph, op) else None


def _reductions(group: Group) -> list[Summary]:
    """Those that may be split. In a scan's cell, that would add a launch to every step."""
    steps = {stage for scan in group.graph.scans() for stage in group.graph.cell(scan)}
    members = [] if isinstance(group, IrregularGroup) else dict.fromkeys(group.members)
    free = (x for x in members if is_untouched(x.stage, but_for_layout=True))
    return [x for x in free if x.reduces and x.stage not in steps]


def _factoring(summary: Summary, each: int, gpu: Gpu) -> Factoring | None:
    results, reads = summary.extents[: summary.spatial].prod(), summary.step.accesses
    axes = list(range(summary.spatial, len(summary.axes)))
    if summary.commutes:
        axes = in_memory_order(axes, reads)
    if is_product(summary):
        sharers = (summary.extents[: summary.spatial][~x.depends[: summary.spatial]] for x in reads)
        sides = sorted(min(x.prod(), _TILE_SIDE) for x in sharers)
        together, least = math.prod(sides[-2:]), _LEAST_DEPTH
        if summary.commutes and summary.extents[axes[0]] < _ALIGNED_TERMS[0]:
            axes.sort(key=lambda n: bool(summary.extents[n] < _LEAST_DEPTH))
    else:
        largest = max(reads, key=lambda x: x.size_bytes, default=None)
        is_along_terms = largest is None or 1 in largest.strides[summary.spatial :]
        together = 1 if is_along_terms else min(results, WARP)
        least = int(_LEAST_TERMS / together)
    blocks = math.ceil(results / together)
    if blocks >= min(_BLOCKS.values()) * gpu.multiprocessors:
        return None
    return _into(summary, axes, min(each * gpu.multiprocessors / blocks, summary.terms / least))


def _into(summary: Summary, axes: Sequence[int], parts: float) -> Factoring | None:
    """About so many parts: the first axes whole, and as much of the next as it takes."""
    if parts < 2:
        return None

    def runs_on(first: int) -> bool:
        """Whether the terms from this axis on are one run, in rows that are not whole vectors."""
        rest, steps = list(axes[first:]), np.cumprod([1, *extents[:first:-1]])[::-1]
        is_dense = all((x.strides[rest] == steps).all() for x in summary.step.accesses)
        is_fixed = not any(summary.axes[n].extent.terms for n in rest[1:])
        return bool(rest[1:] and is_dense and is_fixed and extents[-1] % _ALIGNED_TERMS[-1])

    whole, extents = 0, summary.extents[list(axes)]
    while whole < len(axes) - 1 and extents[whole] * _LEEWAY < parts and not runs_on(whole):
        parts, whole = parts / extents[whole], whole + 1
    fuses = runs_on(whole)
    extent = extents[whole:].prod() if fuses else extents[whole]
    is_innermost = fuses or extents[whole + 1 :].prod() == 1
    length = _part_length(int(extent), parts, is_innermost)
    is_fixed = not summary.axes[axes[whole]].extent.terms
    pads = is_product(summary) and not (is_fixed and extent % length == 0)
    order = tuple(n - summary.spatial for n in axes)
    return ReductionParts(summary.stage.position, order, whole, length, fuses, pads)


def _part_length(extent: int, parts: float, is_innermost: bool) -> int:
    """One that divides the extent, if any is near: its terms then need no guard."""
    wanted = max(extent / parts, 1)
    units = _ALIGNED_TERMS if is_innermost or wanted >= _ALIGNED_TERMS[0] else [1]
    counts = range(max(math.ceil(parts / _LEEWAY), 2), math.floor(parts * _LEEWAY) + 1)
    for unit in units:
        if even := [extent // n for n in counts if extent % (n * unit) == 0]:
            return min(even, key=lambda n: abs(math.log(n / wanted)))
    # With two significant bits, the lanes of a block divide it.
    unit = max(units[0], 1 << max(int(math.log2(wanted)) - 1, 0))
    return math.ceil(wanted / unit) * unit
