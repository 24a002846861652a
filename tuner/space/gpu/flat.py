"""The GPU's sketch for any group: each thread computes a small tile, straight from global memory.

    for block, thread in the tiles, with x fastest:
        for the reduction, unrolled if it is short:
            unrolled rows along y × selectors × a vector along x

The knobs are:

    x, vector    the axis along which neighbouring threads lie, and the elements of it in a tile
    y, rows      a second axis, and the elements of it in a tile
    threads      in a block

If y is x, a thread of an elementwise stage takes `rows` tiles that lie a block's width apart. That
puts as many loads in flight as a vector does, and needs no alignment.

It suits elementwise stages and short reductions, such as pooling, where L1 gives enough reuse.
"""

from __future__ import annotations

import numpy as np

from schedules import Schedule
from schedules.lower.gpu.bindings import WARP
from schedules.lower.gpu.vectors import WIDEST_ACCESS
from targets.cuda.gpu import Gpu
from te.lang.dtypes import Array
from te.lang.expr import Axis
from te.lang.shapes import Sizes
from tuner.space.analysis import NO_AXIS, Summary
from tuner.space.emitter import Emitter, in_order, mark, split
from tuner.space.gpu.estimate import Cost
from tuner.space.gpu.requests import SAMPLE_WARPS, Requests, Warps, arrangements, footprint
from tuner.space.gpu.sketch import BLOCK, SPARE_REGISTERS, THREADS, GpuSketch, repacked
from tuner.space.rules import fuse_short_rows
from tuner.space.sketch import Choice, Choices, Options

_UNROLLED_TERMS, _UNROLLED_STEP = 32, 4
_INDEXING_INSTRUCTIONS = 30


class Flat(GpuSketch):
    name = "flat"

    def knobs(self) -> Options:
        longest = max(self.extents[self.long], default=1)
        has_rows = bool(self.long[1:]) or not self.anchor.reduces
        return {
            "x": self.long[::-1] or [NO_AXIS],
            "y": self.long or [NO_AXIS],
            "vector": [n for n in (1, 2, 4, 8) if n <= longest],
            "rows": [n for n in (1, 2, 4, 8) if n <= (longest if has_rows else 1)],
            "threads": [64, 128, 256, 512],
        } | super().knobs()

    def cost(self, choices: Choices) -> Cost:
        x, y, threads, term = choices["x"], choices["y"], choices["threads"], self.term(choices)
        figures, terms, warps = self.device.figures, self.anchor.terms, threads / WARP
        rows = np.where(x == y, 1, choices["rows"])
        turns = np.where((x == y) & (not self.anchor.reduces), choices["rows"], 1)
        tile = self._tile(x, choices["vector"], y, rows)
        turns = np.minimum(turns, np.ceil(self.count(tile, self.is_spatial) / threads))
        results, whole = tile.prod(axis=1), np.where(self.is_spatial, tile, self.extents)
        lanes, block = self._warps(x, choices["vector"], y, rows), self._block(x, whole, threads)
        stores = lanes.requests(self.group.store).times(results)
        parts, cached, live = [stores], stores.sector_bytes * warps, results * 0
        for access, times in term.reads:
            count = times * terms * np.where(access.depends, tile, 1).prod(axis=1)
            if terms <= _UNROLLED_TERMS:  # overlapping windows then share their loads
                count = np.minimum(count, access.extents(whole).prod(axis=1))
            if self.is_repacked(access):
                loads = self._repacked(np.append(access.depends, False)[x], access.item_bytes)
            else:
                loads = lanes.requests(access, self.is_tested(access))
            parts.append(loads.times(count))
            touched = footprint(access, block, figures.sector_bytes)
            cached = cached + np.minimum(parts[-1].sector_bytes * warps, touched)
            live += count / terms
        requests = Requests.total(parts)
        work = results * (terms * term.instructions + 1) + 2 * requests.instructions
        return Cost(
            blocks=np.ceil(self.count(tile, self.is_spatial) / threads / turns),
            threads=threads,
            instructions=turns * work + _INDEXING_INSTRUCTIONS * (1 + turns) / 2,
            registers=SPARE_REGISTERS + turns * (results + live * min(terms, _UNROLLED_STEP)),
            lines=turns * requests.lines,
            cached_bytes=turns * cached,
            unused_bytes=turns * requests.unused_bytes * warps,
            waits=(1 if terms <= _UNROLLED_TERMS else terms / _UNROLLED_STEP) + 1,
            results=turns * results,
            producer_bytes=term.producer_bytes,
            producer_kernels=term.producer_kernels,
        )

    def emit(self, e: Emitter, choice: Choice) -> None:
        epilogue, x, is_fused = e.epilogue, choice["x"], self.group.is_fused
        y = choice["y"] if choice["rows"] > 1 and choice["y"] != x else NO_AXIS
        turns = [choice["rows"]] * (choice["y"] == x and not self.anchor.reduces)
        selectors = np.flatnonzero(self.anchor.is_selector).tolist()
        self.inline_producers(e, choice)
        for producer in self.group.producers:
            if producer.is_constant and x != NO_AXIS and producer.use.strides[x] > 1:
                repacked(e, producer, x)
        outer = e.others(x, *selectors) + ([] if x == NO_AXIS else [e.epilogue_axes[x]])
        rows, lanes = list[Axis](), list[Axis]()
        for axis, factor, inner in ((y, choice["rows"], rows), (x, choice["vector"], lanes)):
            if axis != NO_AXIS and factor > 1:
                whole = e.epilogue_axes[axis]
                first, rest = epilogue.split(whole, factor)
                outer = [first if loop is whole else loop for loop in outer]
                inner.append(rest)
        rows += [e.epilogue_axes[n] for n in selectors]
        in_order(epilogue, *outer, *([] if is_fused else e.reduce_axes), *rows, *lanes)
        factors = [*(n for n in turns if n > 1), choice["threads"]]
        blocks, *apart, threads = split(epilogue, epilogue.fuse(*outer), *factors)
        in_order(epilogue, threads, *apart)
        epilogue.bind(blocks, BLOCK)
        epilogue.bind(threads, THREADS[0])
        mark(epilogue, [*apart, *rows], lanes)
        if is_fused:
            e.anchor.compute_at(epilogue, threads)
            rows = [e.anchor_axes[y]] if y != NO_AXIS else []
            lanes = [e.anchor_axes[x]] if lanes else []
            e.put_innermost(*e.reduce_axes, *rows, *lanes)
            mark(e.anchor, rows, lanes)
        terms = e.reduce_axes
        if self.anchor.terms > _UNROLLED_TERMS or any(axis.extent.terms for axis in terms):
            _, *terms = e.anchor.split(terms[-1], _UNROLLED_STEP)
        mark(e.anchor, terms)

    def _tile(self, x: Array, vector: Array, y: Array, rows: Array) -> Array:
        return np.where(self.anchor.is_selector, self.extents, self.box((x, vector), (y, rows)))

    def _fastest_first(self, x: Array) -> list[Array]:
        """For each loop that threads are numbered along, a mask of each candidate's axis."""
        is_x = self.axes == x[:, None]
        return [is_x, *((self.axes == n) & ~is_x for n in reversed(self.long))]

    def _warps(self, *knobs: Array) -> Warps:
        (x, vector, y, rows), chosen = arrangements(*knobs)
        tile = self._tile(x, vector, y, rows).astype(np.int64)
        counts = np.ceil(self.extents / tile).astype(np.int64)
        numbers = SAMPLE_WARPS[:, None] * WARP + np.arange(WARP)
        places = np.zeros((len(x), *numbers.shape, len(self.axes)), np.int64)
        for is_axis in self._fastest_first(x):
            count = np.where(is_axis, counts, 1).prod(axis=1)
            numbers, place = np.divmod(numbers, count[:, None, None])
            places += place[..., None] * (tile * is_axis)[:, None, None]
        vector = np.where(self.axes == x[:, None], tile, 1).prod(axis=1)
        return Warps(self.anchor, places, x, vector, chosen, self.device.figures)

    def _block(self, x: Array, own: Array, threads: Array) -> Array:
        """The box that so many threads cover, each with its `own`."""
        box, left = own, threads[:, None]
        for is_axis in self._fastest_first(x):
            count = np.where(is_axis, np.minimum(np.ceil(self.extents / own), left), 1)
            box, left = box * count, left / count.prod(axis=1, keepdims=True)
        return np.asarray(np.minimum(box, self.extents))

    def _repacked(self, moves: Array, item_bytes: int) -> Requests:
        """The lanes read neighbours in a constant's copy, or else all the same element."""
        size = np.where(moves, WARP * item_bytes, self.device.figures.sector_bytes)
        return Requests(1, np.maximum(size / self.device.figures.line_bytes, 1), size)


def lengthen_rows(schedule: Schedule, summary: Summary, sizes: Sizes, gpu: Gpu) -> None:
    """A row that is not whole vectors keeps all the rows after it from being aligned."""
    lanes = WIDEST_ACCESS // min(x.item_bytes for x in (summary.store, *summary.accesses))
    fuse_short_rows(schedule, summary, sizes, lambda length: length % lanes > 0)
