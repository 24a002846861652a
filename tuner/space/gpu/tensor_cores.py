"""The GPU's sketch for a sum of products on tensor cores, by any row of its table.

    for block:
        for threadIdx.z, threadIdx.y in its warps:
            for chunks of the reduction:
                all threads fetch the operands' regions together
                for the chunk, unrolled: each 16×8 tile of the warp, by one instruction
        the epilogue, if there is one, from the block's sums in shared memory

The knobs are those of `staged`, but for:

    warps            along x and along y
    columns, rows    the tile of a warp

A row multiplies 16-bit floats as they are. Bytes come in the words that `products` has packed them
into, as for a CPU. So zero points, signs and tails are settled before the sketch sees them.

One operand must not move with x, nor the other with y. The tiles of block, warp and instruction are
the three levels of NVIDIA's CUTLASS.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from schedules import Stage
from schedules.lower.gpu.bindings import WARP
from schedules.lower.gpu.fragments import COLUMNS, DEPTH_BYTES, ROWS, tensor_core
from schedules.lower.gpu.vectors import WIDEST_ACCESS
from schedules.lower.words import DOT_OPERATIONS
from schedules.state import StageState
from schedules.words import DOTS, product_of
from schedules.words.dots import WORD
from te.lang import dtypes
from te.lang.expr import TRUE, Call, Expr, Op
from te.lang.indexing import as_index
from te.lang.tensor import ComputeOp, Read
from tuner.space.analysis import Access
from tuner.space.emitter import Emitter, in_order, mark, permute, split
from tuner.space.gpu.estimate import Cost
from tuner.space.gpu.sketch import BLOCK, SPARE_REGISTERS, THREADS
from tuner.space.gpu.staged import ChunkedSketch, fetch, spread
from tuner.space.sketch import Choice, Choices, Options, population_of


class _Operand(NamedTuple):
    """A `source` that the anchor reads either itself or through the `cast` stage."""

    source: StageState
    cast: StageState | None
    dimensions: dict[int, int]  # that each of the anchor's axes moves, if it moves just one
    access: Access
    is_constant: bool
    field: str


class TensorCores(ChunkedSketch):
    name = "tensorcores"

    def applies(self) -> bool:
        fields = tuple(operand.field for operand in self._operands)
        rows = {row.fields for row in self.device.tile_instructions}
        return {fields, fields[::-1]} <= rows and bool(self._depths() and self._pairs())

    @property
    def deep(self) -> int:
        return max(self._depths(), key=lambda n: self.extents[n])

    def knobs(self) -> Options:
        knobs: Options = {
            "axes": self._pairs(),
            "whole window": self.window_options(),
            "warps": [[x, y] for x in (1, 2, 4) for y in (1, 2, 4)],
            "columns": [16, 32, 64],
            "rows": [16, 32, 64],
            "depth": [self._depth * n for n in (1, 2, 4)],
            "double": [0, 1],
        }
        return knobs | super().knobs()

    def cost(self, choices: Choices) -> Cost:
        (x, y), (across, down) = choices["axes"].T, choices["warps"].T
        tile = self.box((x, across * choices["columns"]), (y, down * choices["rows"]))
        columns = np.minimum(choices["columns"], self.extents[x])
        rows = np.minimum(choices["rows"], self.extents[y])
        chunk, warps, results = self.chunk(choices), across * down, rows * columns / WARP
        chunks = self.count(chunk, ~self.is_spatial)
        steps = chunks * chunk.prod(axis=1) / self._depth
        regions = sum(a.access.extents(tile * chunk).prod(axis=1) for a in self._operands)
        size, term = regions * self._item_bytes, self.term(population_of(self._inlined))
        mmas = steps * rows * columns / (ROWS * COLUMNS)
        loads = steps * (rows + columns) / 4  # lines of shared memory
        fetches = chunks * size / WIDEST_ACCESS / (warps * WARP)
        fetched_lines = 2 * chunks * size / self.device.figures.line_bytes / warps
        scattered = np.where(self.group.store.strides[x] == 1, 1, 4)
        staging = self.staging_cost(choices, chunks, size)
        if self.group.is_fused:
            staging["shared_bytes"] += tile.prod(axis=1) * self.anchor.store.item_bytes
        return Cost(
            blocks=self.count(tile, self.is_spatial),
            threads=warps * WARP,
            instructions=mmas + loads / 2 + 10 * fetches + 6 * results,
            registers=2 * SPARE_REGISTERS + results + (rows + columns) / 2,
            lines=loads + fetched_lines + results * scattered,
            cached_bytes=chunks * size + 2 * tile.prod(axis=1) * scattered,
            mmas=mmas,
            results=results,
            producer_bytes=term.producer_bytes,
            producer_kernels=term.producer_kernels,
            **staging,
        )

    def emit(self, e: Emitter, choice: Choice) -> None:
        anchor, (x, y), (across, down) = e.anchor, choice["axes"], choice["warps"]
        a, b = sorted(self._operands, key=lambda operand: y not in operand.dimensions)
        # The instruction wants the depth contiguous in both. Only a constant is worth repacking.
        is_transposed = b.is_constant or bool(b.access.strides[x] != 1)
        lasts, threads = (self.deep, self.deep if is_transposed else x), [WARP, down, across]
        self.inline_producers(e, self._inlined)
        staged = [(z, n, self._stage(e, z, n)) for z, n in zip((a, b), lasts, strict=True)]

        block_y, rows = e.epilogue.split(e.epilogue_axes[y], down * choice["rows"])
        block_x, columns = e.epilogue.split(e.epilogue_axes[x], across * choice["columns"])
        outer, units = [*e.others(x, y), block_y, block_x], []
        in_order(e.epilogue, *outer, rows, columns)
        e.epilogue.bind(block := e.epilogue.fuse(*outer), BLOCK)
        if self.group.is_fused:
            store = self.group.store
            vector = WIDEST_ACCESS // store.item_bytes if store.strides[x] == 1 else 1
            spread(e.epilogue, [rows, columns], threads, vector)
            # The epilogue reads rows along x, which padding keeps in different banks.
            order = sorted(range(self.anchor.spatial), key=lambda n: (n == x, n == y))
            permute(anchor, [anchor.leaf_iter_vars.index(e.anchor_axes[n]) for n in order])
            *units, rows, columns = anchor.leaf_iter_vars[: len(order)]
            anchor.storage_align(rows, 2 * COLUMNS, COLUMNS)
            anchor.set_scope("shared")
            anchor.compute_at(e.epilogue, block)
        warp_y, tiles_y, i = split(anchor, rows, choice["rows"] // ROWS, ROWS)
        warp_x, tiles_x, j = split(anchor, columns, choice["columns"] // COLUMNS, COLUMNS)
        depth = self._depth
        chunks, steps, k = split(anchor, e.anchor_axes[self.deep], choice["depth"] // depth, depth)
        outside, inside = self.around_chunks(e, choice)
        terms = [*outside, chunks, *inside, steps]
        in_order(anchor, *units, warp_x, warp_y, *terms, tiles_y, tiles_x, i, j, k)
        anchor.bind(warp_x, THREADS[2])
        anchor.bind(warp_y, THREADS[1])
        mark(anchor, [*inside, steps])
        anchor.tensorize(i, tensor_core((a.field, b.field), is_transposed))
        for operand, last, stage in staged:
            stage.compute_at(anchor, chunks)
            is_contiguous = operand.is_constant or operand.access.strides[last] == 1
            widest = WIDEST_ACCESS // self._item_bytes if is_contiguous else 1
            vector = math.gcd(widest, int(self.extents[last]))
            fetch(stage, threads, vector, pads=True, doubles=choice["double"])

    def _stage(self, e: Emitter, operand: _Operand, last: int) -> Stage:
        """A shared copy of its elements, in which the anchor's axis `last` is contiguous."""
        [source], reader = e.twin(operand.source).outputs, e.twin(operand.cast or self.anchor.stage)
        order = sorted(range(source.ndim), key=lambda d: d == operand.dimensions[last])
        for scope in ["global", "shared"] if operand.is_constant else ["shared"]:
            if operand.cast:
                source = e.s.cache_read(source, scope, [reader.op])
            else:
                source = e.cache(operand.access, source, scope)
            permute(stage := e.s[source], order)
        if operand.cast and not reader.inlined:
            e.s[reader.op].compute_inline()
        return stage

    def _depths(self) -> list[int]:
        """The axes that can be the instruction's k."""
        long = (n for n in self.reduced if self.extents[n] >= self._depth)
        return [n for n in long if all(n in operand.dimensions for operand in self._operands)]

    def _pairs(self) -> list[list[int]]:
        """The axes x and y that can be its n and m: each moves one operand, and not the other."""
        a, b = self._operands
        of_a = {n for n in a.dimensions if not b.access.depends[n]}
        of_b = {n for n in b.dimensions if not a.access.depends[n]}
        pairs = ([x, y] for x in self.long for y in self.long if {x, y} & of_a and {x, y} & of_b)
        return [[x, y] for x, y in pairs if self.extents[x] >= COLUMNS and self.extents[y] >= ROWS]

    @property
    def _depth(self) -> int:
        """The elements that one instruction sums."""
        return DEPTH_BYTES // self._item_bytes

    @property
    def _item_bytes(self) -> int:
        return dtypes.size_of(self._operands[0].source.outputs[0].dtype)

    @cached_property
    def _inlined(self) -> Choice:
        """Every producer, as long as a word is still fetched by one load.

        If its fields are neighbours, they are stored. If not, the word is.
        """
        stored: set[StageState] = set()
        for producer in self.group.producers:
            if (own := producer.summary) and own.store.tensor.dtype == WORD:
                stored |= (
                    {own.stage} if producer.instructions else {x.source for x in producer.sources}
                )
        producers = enumerate(self.group.producers)
        return {
            f"inlines {n}": int(not x.reduces and x.summary.stage not in stored)
            for n, x in producers
            if x.summary
        }

    @cached_property
    def _operands(self) -> list[_Operand]:
        """Two, if the anchor is a sum of all the products of two tensors that it reads itself."""
        stage, factors = self.anchor.stage, self._factors()
        if (
            stage.layout
            or stage.relations
            or not {x for x, _ in factors} <= set(stage.formula.reads)
        ):
            return []
        operands = [x for read, field in factors if (x := self._operand(read, field))]
        return operands if len({x.cast or x.access for x in operands}) == 2 else []

    def _factors(self) -> list[tuple[Expr, str | None]]:
        """Those of each term. Words come with the name of their fields."""
        if (
            reduction := self.anchor.stage.formula.reduction
        ) is None or reduction.where is not TRUE:
            return []
        if isinstance(term := reduction.sources[0], Call) and term.op in DOT_OPERATIONS:
            return list(zip(term.operands, DOTS[term.op][:2], strict=True))
        product = product_of(self.group.graph, self.anchor.stage)
        is_whole = product and not product.is_integer and product.where is TRUE
        return [(_uncast(x.whole), None) for x in product.factors] if product and is_whole else []

    def _operand(self, read: Expr, field: str | None) -> _Operand | None:
        if not isinstance(read, Read) or read.needs_guard:
            return None
        source, cast = self.group.graph.producer(read.tensor), None
        accesses = (x for x in self.anchor.step.accesses if x.source is source)
        access = max(accesses, key=lambda x: read in x.reads, default=None)
        if read.dtype == "float32" and isinstance(source.op, ComputeOp) and not source.is_output:
            inner, axes = _uncast(source.op.body[0]), source.op.axis
            if isinstance(inner, Read) and list(map(id, inner.operands)) == list(map(id, axes)):
                source, cast = self.group.graph.producer(inner.tensor), source
        if access is None or len(source.outputs) > 1:
            return None
        indices, dimensions = [as_index(index) for index in read.operands], {}
        for n, axis in enumerate(self.anchor.axes):
            moved = [d for d, index in enumerate(indices) if axis.var in index.variables]
            if len(moved) == 1 and (indices[moved[0]].stride(axis.var) or 0) > 0:
                dimensions[n] = moved[0]
        is_constant = source in self.group.constants
        return _Operand(
            source, cast, dimensions, access, is_constant, field or source.outputs[0].dtype
        )


def _uncast(value: Expr) -> Expr:
    is_widening = isinstance(value, Call) and value.op is Op.CAST and value.dtype == "float32"
    return value.operands[0] if is_widening else value
