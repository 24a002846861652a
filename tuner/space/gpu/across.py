"""Two sketches in which the threads of a block share a reduction.

A *row* is what one result reduces. The threads of a row take runs of its terms in turn. Lowering
then merges their partial results in a tree, as in Harris, "Optimizing Parallel Reduction in CUDA"
(2007), but by shuffles within a warp. Whichever lies contiguous in memory goes along threadIdx.x:

    the terms, as in sum(X[i, k], axis=k)     lanes along x, rows along y
    the rows, as in sum(X[k, i], axis=k)      rows *abreast* along x, lanes along y

The group's producers that reduce the same rows go first, in the same block. The knobs of both are:

    lanes      the threads that share one row
    rows       in a block
    vector     the elements of a run
    abreast    whether the rows go along threadIdx.x. With one lane, they always do.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from schedules import Stage
from schedules.lower.gpu.bindings import WARP
from te.lang.dtypes import Array
from te.lang.expr import TRUE, Axis
from tuner.space.analysis import NO_AXIS, Access, Summary
from tuner.space.emitter import Emitter, in_order, split
from tuner.space.fusion import Group, Producer, through
from tuner.space.gpu.estimate import Cost, Count
from tuner.space.gpu.requests import (
    SAMPLE_WARPS,
    Requests,
    Warps,
    arrangements,
    footprint,
    unravelled,
)
from tuner.space.gpu.sketch import BLOCK, SPARE_REGISTERS, THREADS, GpuSketch
from tuner.space.sketch import Choice, Choices, Options

_UNROLLED_STEPS, _LONGEST_IN_REGISTERS = 4, 32
_LANES = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024]
_ROWS = [1, 2, 4, 8, 16, 32, 64, 128, 256]


class _Sweep(NamedTuple):
    """A stage that goes along the rows once. Its `rows` and `terms` are axes, outermost first."""

    summary: Summary
    rows: Sequence[int]
    terms: Sequence[int]

    @property
    def length(self) -> float:
        return float(self.summary.extents[list(self.terms)].prod())


class _Work(NamedTuple):
    """For one term of a sweep."""

    instructions: Count
    reads: list[tuple[Access, Count]]


class Across(GpuSketch):
    """A long reduction with few results, such as a matrix times a vector, or a variance.

    for block, thread in the rows:
        each producer's reduction
        for the reduction: the lanes × a vector
        the epilogue
    """

    name = "across"

    def applies(self) -> bool:
        can_share = self.anchor.interleaves and self.anchor.terms > 1
        return self.anchor.reduces and (can_share or bool(self._reductions))

    def knobs(self) -> Options:
        can_share = all(x.summary.interleaves for x in self._sweeps if x.summary.reduces)
        longest, own = max(x.length for x in self._sweeps), self._sweeps[-1]
        # A few rows that adjoin are best taken all at once, however many they are.
        adjoining = [int(n) for n in self.extents[list(own.rows[-1:])] if n < _ROWS[-1]]
        return {
            "lanes": [n for n in _LANES if n == 1 or (can_share and n < 2 * longest)],
            "rows": sorted({*_ROWS, *adjoining}),
            "vector": [1, 2, 4, 8] if can_share else [1],
            "abreast": [0, 1] if own.rows else [0],
        } | ({} if self._reductions else super().knobs())

    def cost(self, choices: Choices) -> Cost:
        lanes, rows = choices["lanes"], choices["rows"]
        is_abreast, vector = (choices["abreast"] == 1) | (lanes == 1), choices["vector"]
        threads, merges = lanes * rows, sum(x.summary.reduces for x in self._sweeps)
        warps = np.ceil(threads / WARP)
        parts, seen = list[Requests](), set[object]()
        instructions, cached, reread, waits, held = np.zeros((5, len(lanes)))
        for sweep in self._sweeps:
            steps = np.ceil(sweep.length / (lanes * vector))
            each, own = steps * vector, self._warps(sweep, lanes, rows, vector, is_abreast)
            stays = each <= _LONGEST_IN_REGISTERS
            work, in_flight = self._work(sweep, choices), np.where(stays, steps, _UNROLLED_STEPS)
            is_loaded, live = np.zeros(len(lanes), bool), np.zeros(len(lanes))
            for access, times in work.reads:
                moves = access.depends[list(sweep.terms)].any()
                is_new = np.logical_not(stays & (access.source in seen))
                count = np.minimum(times * each, each if moves else 1) * is_new
                parts.append(self._requests(sweep, own, access, stays).times(count))
                by_row = rows if access.depends[list(sweep.rows)].any() else 1
                touched = by_row * (sweep.length if moves else 1) * access.item_bytes * is_new
                whole_sectors = self._footprint(sweep, access, rows) * is_new
                cached += np.minimum(parts[-1].sector_bytes * warps, whole_sectors)
                if self.anchor.has_reuse and access.depends[list(sweep.rows)].any():
                    # As in `gemv`: memory is slow to give a matrix in less than whole lines.
                    run = np.where(is_abreast, rows, lanes * vector) * access.item_bytes
                    cached += (
                        touched * np.maximum(self.device.figures.line_bytes / run - 1, 0) * moves
                    )
                reread += touched * (access.source in seen)
                is_loaded |= is_new & moves
                live += moves * np.minimum(times, 1)
            seen |= {access.source for access, _ in work.reads}
            instructions += each * work.instructions
            waits += is_loaded * np.ceil(steps / in_flight)
            held = np.maximum(held, np.minimum(live, 2) * in_flight * vector)
        # `own` and `each` are now those of the anchor.
        stores = own.requests(self.group.store).times(1 if self.anchor.reduces else each)
        requests, merging = (
            Requests.total([*parts, stores]),
            merging_steps(lanes, threads, is_abreast),
        )
        partials = sum(x.summary.partials for x in self._sweeps if x.summary.reduces)
        instructions += 2 * requests.instructions + 2 * partials * merging + SPARE_REGISTERS
        term = self.term(choices) if not self._reductions else None
        return Cost(
            blocks=np.ceil(self.extents[list(self._sweeps[-1].rows)].prod() / rows),
            threads=threads,
            instructions=instructions,
            registers=SPARE_REGISTERS + held,
            lines=requests.lines + partials * merging,
            cached_bytes=cached + stores.sector_bytes * warps,
            unused_bytes=requests.unused_bytes * warps,
            reread_bytes=reread,
            waits=waits + 1,
            barriers=merges * np.where(is_abreast, lanes > 1, lanes > WARP),
            producer_bytes=term.producer_bytes if term else 0,
            producer_kernels=term.producer_kernels if term else 0,
        )

    def emit(self, e: Emitter, choice: Choice) -> None:
        *producers, own = self._sweeps
        is_abreast = choice["abreast"] or choice["lanes"] == 1
        self.inline_producers(e, self._all_inlined if producers else choice)
        columns = [] if self.anchor.reduces else own.terms
        outer = [*e.others(*own.rows, *columns), *(e.epilogue_axes[n] for n in own.rows)]
        in_order(e.epilogue, *outer, *(e.epilogue_axes[n] for n in columns))
        blocks, rows = e.epilogue.split(e.epilogue.fuse(*outer), choice["rows"])
        e.epilogue.bind(blocks, BLOCK)
        e.epilogue.bind(rows, THREADS[0 if is_abreast else 1])
        for sweep in self._sweeps:
            stage, axes = e.stage_of(sweep.summary), e.axes_of(sweep.summary)
            if stage is not e.epilogue:
                stage.compute_at(e.epilogue, rows)
            if sweep.terms:
                _share(stage, [axes[n] for n in sweep.terms], choice, is_abreast)

    @cached_property
    def _reductions(self) -> list[Producer]:
        """Producers first."""
        return [producer for producer in reversed(self.group.producers) if producer.reduces]

    @cached_property
    def _sweeps(self) -> list[_Sweep]:
        """The anchor's is the last."""
        sweeps = []
        for summary in (*(x.summary for x in self._reductions if x.summary), self.anchor):
            long = np.flatnonzero(summary.extents > 1).tolist()
            rows = [n for n in long if n < summary.spatial]
            terms = list(range(summary.spatial, len(summary.axes)))
            if not summary.reduces:
                rows = row_axes(self.group)
                terms = [n for n in long if n not in rows]
            reads = [x for x, _ in self._reads(summary, summary.step.accesses)]
            if summary.commutes:
                terms = in_memory_order(terms, reads)
            sweeps.append(_Sweep(summary, in_memory_order(rows, reads), terms))
        return sweeps

    @property
    def _all_inlined(self) -> Choice:
        return dict.fromkeys(super().knobs(), 1)

    def _work(self, sweep: _Sweep, choices: Choices) -> _Work:
        if not self._reductions:
            return _Work(*self.term(choices)[:2])
        return self._inlined_work[sweep.summary]

    @cached_property
    def _inlined_work(self) -> dict[Summary, _Work]:
        """What does not change along a row is computed only once for it."""
        found = {}
        for summary, _, terms in self._sweeps:
            instructions, reads = summary.step.instructions, list[tuple[Access, Count]]()
            finishing = self.group.finishing_reads if summary is self.anchor else []
            for access, inlined in self._reads(summary, [*summary.step.accesses, *finishing]):
                if inlined is None:
                    reads.append((access, access.count))
                elif access.depends[list(terms)].any():
                    instructions += inlined.step.instructions
            # Several paths to one tensor, as in (x - m) * (x - m), mostly end in one load.
            distinct = {(x.source, x.slopes.tobytes()): (x, count) for x, count in reads}
            found[summary] = _Work(instructions, list(distinct.values()))
        return found

    def _reads(
        self, summary: Summary, accesses: Sequence[Access]
    ) -> Iterator[tuple[Access, Summary | None]]:
        """Against a stage's axes, with all producers inlined. A read of one comes with it."""
        waiting, seen = list(accesses), set[tuple[Producer, bytes]]()
        for access in waiting:
            producer = self.group.producer_of(access)
            if not (producer and producer.summary):
                yield access, None
            elif not producer.reduces and (key := (producer, access.slopes.tobytes())) not in seen:
                seen.add(key)
                yield access, producer.summary
                waiting += [
                    through(Producer(access, producer.summary), x) for x in producer.sources
                ]

    def _footprint(self, sweep: _Sweep, access: Access, rows: Array) -> Array:
        """Of a block with so many rows."""
        extents, left = sweep.summary.extents, rows
        box = np.tile(extents, (len(rows), 1))
        for n in reversed(sweep.rows):
            box[:, n] = np.minimum(np.ceil(left), extents[n])
            left = left / box[:, n]
        return footprint(access, box, self.device.figures.sector_bytes)

    def _requests(
        self, sweep: _Sweep, warps: Warps, access: Access, is_unrolled: Array
    ) -> Requests:
        """In a loop, a reduction's own condition becomes a guard, which a vector passes whole."""
        summary = sweep.summary
        tested = self.is_tested(access) if summary is self.anchor else summary.step.tested
        apart, reduction = warps.requests(access, tested), summary.stage.formula.reduction
        if reduction is None or reduction.where is TRUE or not tested.any():
            return apart
        pairs = zip(apart, warps.requests(access), strict=True)
        return Requests(*(np.where(is_unrolled, *pair) for pair in pairs))

    def _warps(self, sweep: _Sweep, *knobs: Array) -> Warps:
        (lanes, rows, vector, is_abreast), chosen = arrangements(*knobs)
        lanes, rows, vectors = lanes[:, None, None], rows[:, None, None], vector[:, None, None]
        thread, extents = np.arange(WARP), sweep.summary.extents
        numbers = SAMPLE_WARPS[:, None]
        row = np.where(is_abreast[:, None, None], thread, thread // lanes + numbers) % rows
        lane = np.where(is_abreast[:, None, None], thread // rows % lanes, thread % lanes)
        # Each warp of the sample is in another block, and at another step.
        steps = np.ceil(sweep.length / lanes / vectors).astype(int)
        term = np.minimum((numbers % steps * lanes + lane) * vectors, int(sweep.length) - vectors)
        places = unravelled(numbers * rows + row, sweep.rows, extents)
        places += unravelled(np.maximum(term, 0), sweep.terms, extents)
        along = np.full(len(vector), sweep.terms[-1] if sweep.terms else NO_AXIS)
        return Warps(sweep.summary, places, along, vector, chosen, self.device.figures)


class Rows(Across):
    """A stage whose producers reduce each of its rows, as in softmax. All of it is one kernel.

    for block, thread in the rows:
        each producer's reduction
        for the row: the lanes × a vector
    """

    name = "rows"

    def applies(self) -> bool:
        return bool(self._reductions) and not self.anchor.reduces


def row_axes(group: Group) -> list[int]:
    """The anchor's axes that tell its rows apart: those of its results, or of a producer's."""
    anchor, first = group.anchor, next((x for x in group.producers if x.reduces), None)
    is_spatial = np.arange(len(anchor.axes)) < anchor.spatial
    is_row = first.use.depends if first and not anchor.reduces else is_spatial
    return [int(n) for n in np.flatnonzero(is_row & (anchor.extents > 1))]


def in_memory_order(axes: Sequence[int], reads: Sequence[Access]) -> list[int]:
    """Outermost first, as the largest of the tensors that are read has them."""
    largest = max(reads, key=lambda x: x.size_bytes, default=None)
    if largest is None or not all(0 < largest.strides[n] < math.inf for n in axes):
        return list(axes)
    return sorted(axes, key=lambda n: -largest.strides[n])


def merging_steps(lanes: Array, threads: Array, is_abreast: Array) -> Array:
    """The shuffles, and the reads of shared memory, by which a thread gets its row's total."""
    together = np.where(is_abreast | (threads % WARP > 0), 1, np.minimum(lanes, WARP))
    return np.asarray(np.log2(together) + np.where(lanes > together, lanes / together + 1, 0))


def _share(stage: Stage, loops: Sequence[Axis], choice: Choice, is_abreast: bool) -> None:
    """A short row is unrolled whole, so that a later pass over it finds it in registers."""
    lanes, vector = choice["lanes"], choice["vector"]
    each = math.prod(loop.extent.high for loop in loops) / lanes
    count = math.ceil(each / vector) if 0 < each <= _LONGEST_IN_REGISTERS else _UNROLLED_STEPS
    in_order(stage, *loops)
    _, steps, threads, run = split(stage, stage.fuse(*loops), count, lanes, vector)
    stage.unroll(steps)
    if lanes > 1:
        stage.bind(threads, THREADS[1 if is_abreast else 0])
    if vector > 1:
        stage.vectorize(run)
