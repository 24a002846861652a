"""The knobs of the CPU's tiled nest, and what they mean, for a whole population at once.

`tiled` shows the loops. The knobs are:

    vector axis         the axis along which vectors lie; it may be one of the reduction
    row axis            the axis along which the register tile has its rows
    sweep axis          the axis along which one register tile follows another
    register tile       its rows, and its vectors in each row
    tiles along n       into how many cache tiles the spatial axis n is cut
    reduction blocks    into how many blocks the longest axis of the reduction is cut
    reduction order     whether that axis is as declared, outermost or innermost
    unroll              the most terms of the reduction that are unrolled
    finish apart        whether the epilogue waits for a whole cache tile of the anchor
    prefetch            of the next task: 0 for nothing, 1 for its inputs, 2 for its output too
    look ahead          whether large constants are prefetched, a panel before they are read
    parallel            whether threads share the cache tiles
    place of n          where producer n is computed: "root", "tile", "row" or "inline"
    blocks in n         whether producer n is packed: 0, PANELS or STREAMS

Knobs are set independently, so that a search can mutate them freely. `decode` settles what clashes.
For a product of 1024×1024 matrices with vectors of 8, "register tile" [6, 2] and 4 "tiles along"
each axis become a register tile of 6×16 in a cache tile of 258×256.
"""

from __future__ import annotations

import itertools
import math
from functools import cache, cached_property
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from schedules.lower.ir import CACHE_LINE
from schedules.state import LoopKind
from targets.llvm.cpu import Cpu
from te.lang.dtypes import Array
from tuner.space.analysis import NO_AXIS, Access, Summary
from tuner.space.fusion import Group, Producer
from tuner.space.sketch import Choices, Options, Sketch

# Where a producer is computed, from the outside in. An inlined copy is no copy.
ROOT, TILE, ROW, INLINE = range(4)
_PLACES = np.array(["root", "tile", "row", "inline"])
# A producer is packed in blocks as wide as the register tile, or only as a cache line: memory
# delivers several streams faster than one.
PANELS, STREAMS = 1, 2

_UNROLL_BUDGETS = (1, 2, 3, 4, 8, 9, 16, 27)
_SHORTEST_BLOCK, _LONG_BLOCK = 32, 384  # steps of one axis, and terms in all
# A product of few rows waits for its weights, and memory is slow to deliver short pieces of them.
_SHORTEST_STREAM = 384
_LEAST_REUSE, _REUSE_OF_A_PRODUCT = 8, 16
_SMALLEST_STREAM = 1 / 8  # of L2
# A chain has many nests, each with versions for its masks and edges, to compile for each trial.
_UNROLLED_IN_A_CHAIN, _LIGHT_TILE_IN_A_CHAIN = 2, 4

_T = TypeVar("_T")


class Tiling(NamedTuple, Generic[_T]):
    """Decoded knobs: arrays with a row for each candidate, or the plain values of one."""

    vector_axis: _T
    row_axis: _T
    sweep_axis: _T
    order: _T  # an index into `TilingSketch.orders`
    finish_apart: _T
    prefetch: _T
    looks_ahead: _T
    parallel: _T
    is_matrix: _T  # whether one instruction multiplies the whole register tile
    # For each axis of the anchor:
    register: _T  # the register tile; along a reduce axis, its vector width or 1
    tile: _T  # the cache tile, and the block of the reduction
    unrolled: _T  # the terms that are unrolled
    slides: _T  # whether it is unrolled, and the rows' sliding windows overlap along it
    # For each producer:
    places: _T
    blocked: _T


def distinct(tilings: Tiling[Array]) -> tuple[Tiling[Array], Array]:
    """A population without its repeats, and the place in it of each original candidate."""
    columns = np.vstack([x.T for x in tilings], dtype=np.int64, casting="unsafe")
    hashes = np.einsum("k,kn->n", _multipliers(len(columns)), columns)
    _, firsts, places = np.unique(hashes, return_index=True, return_inverse=True)
    return Tiling(*(x.T.take(firsts, axis=-1).T for x in tilings)), places


@cache
def _multipliers(count: int) -> Array:
    """Sums of products with these wrap around, and are hashes of 64 bits."""
    return np.random.default_rng(0).integers(1 << 63, size=count) | 1


class TilingSketch(Sketch[Cpu]):
    """A sketch that has these knobs. Its estimate and its schedule start from `decode`."""

    def __init__(self, group: Group, device: Cpu, workspace_limit: float) -> None:
        super().__init__(group, device, workspace_limit)
        anchor, reduced = self.anchor, self.reduced
        self.lanes = device.vector_bytes // anchor.widest_bytes
        dots, rows = anchor.step.dots, device.tile_instructions
        self.matrix = rows.get(dots[0]) if dots and anchor.step.instructions == 1 else None
        self.is_product = _is_product(group)
        self.streamed = [] if anchor.block_loops else _streamed(group, device)
        self.large_constants = [x for x in group.producers if self._is_worth_a_look_ahead(x)]
        # The symbolic rows of a layer's product. However few, lanes and threads need work.
        self.may_be_short = np.zeros(len(self.axes), bool)
        if group.shares_constants and any(x.constants for x in group.producers):
            self.may_be_short[:] = [bool(axis.extent.terms) for axis in anchor.axes]
        # For each pair of axes, whether they move along one dimension of some read.
        moves = np.vstack([np.zeros(len(self.axes)), *(x.slopes for x in anchor.step.accesses)]) > 0
        self._overlaps = moves.T @ moves
        # Another order of the terms could change how a reducer of the user's breaks ties.
        self.orders, self._longest = [reduced], NO_AXIS
        if reduced and anchor.commutes:
            self._longest = longest = max(reduced, key=lambda n: self.extents[n])
            others = [n for n in reduced if n != longest]
            self.orders += [x for x in ([longest, *others], [*others, longest]) if x != reduced]
        for unpacker in (x for x in group.producers if x.unpacks and reduced):  # word by word
            self.orders = [x for x in self.orders if unpacker.periods[x[-1]] > 1] or self.orders

    def knobs(self) -> Options:
        by_hand, extents = self.group.epilogue.stage.kinds.values(), self.extents
        can_vectorize = LoopKind.VECTORIZED not in by_hand and not self.anchor.stage.intrinsic
        can_parallelize = LoopKind.PARALLEL not in by_hand and self.threads > 1 and self.long
        shortest = _SHORTEST_STREAM if self.may_be_short.any() else _SHORTEST_BLOCK
        blocks = 1.0
        if self._longest != NO_AXIS:  # the other axes may make even one step of it long enough
            length = extents[self._longest]
            blocks = max(length / shortest, min(length, self.anchor.terms / _LONG_BLOCK))
        tiles = [extents[n] if n in self.long else 1 for n in range(self.anchor.spatial)]
        most_unrolled = math.inf
        if self.anchor.block_loops:
            most_unrolled = 1 if self.anchor.step.tested.any() else _UNROLLED_IN_A_CHAIN
        knobs: Options = {
            "vector axis": self._vector_axes() if can_vectorize else [],
            "row axis": self.long,
            "sweep axis": self.long,
            "register tile": self._register_tiles(),
            **{f"tiles along {n}": divisions(most) for n, most in enumerate(tiles)},
            "reduction blocks": divisions(blocks),
            "reduction order": list(range(len(self.orders))),
            "unroll": [n for n in _UNROLL_BUDGETS if n <= min(self.anchor.terms, most_unrolled)],
            "finish apart": [0, 1] if self.group.is_fused else [0],
            "prefetch": [0, *sorted({self.prefetch_level(access) for access in self.streamed})],
            "look ahead": [0, 1] if self.large_constants else [0],
            "parallel": [0, 1] if can_parallelize else [0],
        }
        for n, producer in enumerate(self.group.producers):
            reuse = _reuse(self.anchor, producer.use)
            knobs[f"place of {n}"] = _PLACES[_places(producer, reuse)].tolist()
            knobs[f"blocks in {n}"] = _blockings(producer, self.anchor.reduces)
            if self.is_shared(producer):
                knobs |= {f"place of {n}": ["root"], f"blocks in {n}": [STREAMS]}
        return {name: options or [NO_AXIS] for name, options in knobs.items()}

    def niche(self) -> Options:
        """The register tiles and depths of the matrix instruction."""
        if not self.matrix:
            return {}
        rows, columns, depths = self.matrix.shapes
        tiles = [[m, n // self.lanes] for m, n in itertools.product(rows, columns)]
        return {"register tile": tiles, "unroll": list(depths)}

    def decode(self, choices: Choices) -> Tiling[Array]:
        """A knob that has no effect given the others, or that clashes, is set to one value."""
        axes, (rows, vectors) = self.axes, choices["register tile"].T
        vector_axis, row_axis = choices["vector axis"], choices["row axis"]
        row_axis = np.where((row_axis == vector_axis) | (rows == 1), NO_AXIS, row_axis)
        is_vector, is_row = self.is_axis(vector_axis), self.is_axis(row_axis)
        register = np.where(is_row, rows[:, None], 1)
        register = np.where(is_vector, vectors[:, None] * self.lanes, register)
        register = np.minimum(np.where(self.anchor.is_selector, np.inf, register), self.extents)
        # A tile that divides the block lies in step with the panels that are packed for it.
        for n in np.flatnonzero(self.anchor.is_cut).tolist():
            sides = np.arange(1, self.extents[n] + 1)
            divisors = sides[self.extents[n] % sides == 0]
            register[:, n] = divisors[np.searchsorted(divisors, register[:, n], "right") - 1]

        vector_reduces = (is_vector & ~self.is_spatial).any(axis=1)
        order = np.where(vector_reduces, 0, choices["reduction order"])
        unrolled = self._unrolled[order, np.where(vector_reduces, 1, choices["unroll"])]
        unrolled = np.asfortranarray(unrolled)

        # Tiles are counted rather than sized, so that they come out nearly equal.
        parts, unit = np.ones_like(register), register * unrolled
        for n in self.long:
            parts[:, n] = choices[f"tiles along {n}"]
        if (longest := self._longest) != NO_AXIS:
            rolled = ~vector_reduces & (unrolled[:, longest] < self.extents[longest])
            parts[:, longest] = np.where(rolled, choices["reduction blocks"], 1)
        for producer in (x for x in self.group.producers if x.unpacks):  # in whole words
            unit = np.lcm(unit.astype(int), producer.periods)
        tile = np.ceil(np.ceil(self.extents / unit) / parts) * unit
        has_tasks = ((tile < self.extents) & self.is_spatial).any(axis=1)
        is_cut = ((tile < self.extents) & ~self.is_spatial).any(axis=1)
        apart = is_cut | (choices["finish apart"] > 0) | self.group.is_whole.any()
        apart &= self.group.is_fused

        # The sweep is the innermost loop that has more than one iteration.
        moves = (tile > register) & self.is_spatial
        is_possible = (moves & self.is_axis(choices["sweep axis"])).any(axis=1)
        last_moving = np.where(moves, axes, NO_AXIS).max(axis=1, initial=NO_AXIS)
        tiling = Tiling(
            vector_axis=vector_axis,
            row_axis=row_axis,
            sweep_axis=np.where(is_possible, choices["sweep axis"], last_moving),
            order=order,
            finish_apart=apart,
            prefetch=choices["prefetch"] * (has_tasks & moves.any(axis=1)),
            looks_ahead=(choices["look ahead"] > 0) & moves.any(axis=1),
            parallel=(choices["parallel"] > 0) & has_tasks,
            is_matrix=np.zeros(len(order), bool),
            register=register,
            tile=tile,
            unrolled=unrolled,
            slides=(is_row @ self._overlaps) & (unrolled > 1),
            places=(places := self._decode_places(choices, moves.sum(axis=1) > 1, is_cut | apart)),
            blocked=self._decode_blocks(choices, register, is_vector) * (places != INLINE),
        )
        return tiling._replace(is_matrix=self._fits_matrix(tiling)) if self.matrix else tiling

    def is_axis(self, chosen: Array) -> Array:
        """For each candidate and axis, whether it is the chosen one.

        NumPy reduces over a few axes many times faster if each is contiguous over the candidates.
        So is this, and whatever is computed from it.
        """
        return np.asarray(self.axes[:, None] == chosen).T

    def is_shared(self, producer: Producer) -> bool:
        """Whether kernels for other sizes read it too. Streams suit register tiles of any width."""
        return self.group.shares_constants and producer.is_constant

    def prefetch_level(self, access: Access) -> int:
        """The least value of the knob "prefetch" that covers this tensor."""
        return 2 if access.source is self.group.epilogue.stage else 1

    def is_prefetched(self, access: Access, t: Tiling[Array]) -> Array:
        """Whether a task asks for the next one's part of a streamed tensor, which is another."""
        is_cut = (t.tile < self.extents) & self.is_spatial
        fastest = np.where(is_cut, self.axes, 0).max(axis=-1)
        is_left = np.logical_and(t.looks_ahead, access.source in self.group.constants)
        is_asked = np.greater_equal(t.prefetch, self.prefetch_level(access))
        return np.asarray(is_asked & access.depends[fastest] & ~is_left)

    def _fits_matrix(self, t: Tiling[Array]) -> Array:
        """The rows' words must be neighbours along the depth, and the others along the lanes."""
        assert self.matrix
        depths = np.array([order[-1] for order in self.orders])[t.order]
        sides = [self.is_axis(axis) for axis in (t.row_axis, t.vector_axis, depths)]
        fits, (is_row, is_vector, is_depth) = ~t.slides.any(axis=1), sides
        for side, lengths in zip(sides, self.matrix.shapes, strict=True):
            length = (side * np.where(self.is_spatial, t.register, t.unrolled)).sum(axis=1)
            fits &= np.isin(length, lengths)
        for access in self.anchor.step.accesses:
            has_rows, has_lanes = ((x & access.depends).any(axis=1) for x in (is_row, is_vector))
            is_run = np.broadcast_to(access.strides == 1, is_row.shape)
            if producer := self.group.producer_of(access):
                n = self.group.producers.index(producer)
                is_run = np.where(t.blocked[:, [n]] > 0, access.is_exact, is_run)
                fits &= (t.places[:, n] != INLINE) | (producer.instructions == 0)
            wanted = np.where(np.expand_dims(has_rows, 1), is_depth, is_vector & self.is_spatial)
            fits &= (has_rows != has_lanes) & (wanted & is_run).any(axis=1)
        return np.asarray(fits)

    def _decode_places(self, choices: Choices, has_rows: Array, finishes_late: Array) -> Array:
        """Where each producer is computed: as chosen, but no further in than its readers."""
        places = np.zeros((len(has_rows), len(self.group.producers)), np.int64)
        deepest: dict[Producer, Array] = {}
        for n, producer in enumerate(self.group.producers):
            wanted = (choices[f"place of {n}"][:, None] == _PLACES).argmax(axis=1)
            limit = np.where(has_rows & ~(finishes_late & producer.read_after_reducing), ROW, TILE)
            deepest[producer] = np.min([wanted, limit, *(deepest[x] for x in producer.users)], 0)
            places[:, n] = np.where(wanted == INLINE, INLINE, deepest[producer])
        return places

    def _decode_blocks(self, choices: Choices, register: Array, is_vector: Array) -> Array:
        """How each producer is packed: as chosen, if the register tile takes blocks of it."""
        blocked = np.zeros((len(register), len(self.group.producers)), np.int64)
        for n, producer in enumerate(self.group.producers):
            sides = register * (producer.use.is_exact & self.is_spatial)
            lines = (sides * is_vector).sum(axis=1) * producer.use.item_bytes / CACHE_LINE
            # A panel in one piece is prefetched with no divisions.
            is_whole = (choices["look ahead"] > 0) & (producer in self.large_constants)
            most = np.where((lines > 1) & (lines % 1 == 0) & ~is_whole, STREAMS, PANELS)
            blocked[:, n] = np.minimum(choices[f"blocks in {n}"], most) * (sides > 1).any(axis=1)
            if self.is_shared(producer):
                blocked[:, n] = np.where(lines > 1, STREAMS, PANELS)
        return blocked

    @cached_property
    def _unrolled(self) -> Array:
        """The terms that are unrolled along each axis, by order and by budget.

        Inner reduce axes are unrolled whole while the budget lasts, or the innermost in part.
        """
        table = np.ones((len(self.orders), max(_UNROLL_BUDGETS) + 1, len(self.extents)))
        for (n, axes), steps in itertools.product(enumerate(self.orders), _UNROLL_BUDGETS):
            left = steps
            for axis in reversed(axes):
                extent = int(self.extents[axis])
                if self.anchor.axes[axis].extent.terms or (extent > left and left < steps):
                    break
                # A factor that does not divide would put a test in the innermost loop.
                table[n, steps, axis] = max(k for k in range(1, left + 1) if extent % k == 0)
                if extent > left:
                    break
                left //= extent
        return table

    def _vector_axes(self) -> list[int]:
        """Axes along which something is contiguous, or can be packed to be."""
        anchor, accesses = self.anchor, [*self.anchor.step.accesses, self.group.store]
        contiguous = {n for access in accesses for n in np.flatnonzero(access.strides == 1)}
        packable = {n for x in self.group.producers if anchor.reduces for n in x.use.exact}
        across = [n for n in self.reduced if n in contiguous and anchor.extents[n] > 1]
        if not anchor.block_loops:  # transposed tiles pay only if they are whole, which is unknown
            packable -= {n for n in self.long if anchor.axes[n].extent.terms}
        axes = [n for n in self.long if n in contiguous | packable or n == self.long[-1]]
        axes = [n for n in axes if not self.may_be_short[n]] or axes
        if axes and any(x.unpacks for x in self.group.producers):  # whose words hold the terms
            return axes
        return axes + across if anchor.interleaves else axes

    def _register_tiles(self) -> list[list[int]]:
        """Pairs of rows and vectors."""
        longest = max(self.extents[self.long], default=1)
        most = self.device.registers if self.reduced else 1 if self.anchor.is_selector.any() else 8
        if self.anchor.block_loops and not self.anchor.has_reuse:
            most = min(most, _LIGHT_TILE_IN_A_CHAIN)
        tiles = [
            [rows, vectors]
            for vectors in (1, 2, 3, 4, 6, 8)
            for rows in range(1, most // vectors + 1)
            if rows <= longest
            and (vectors - 1) * self.lanes < max(self.extents, default=1)
            and (self.reduced or rows.bit_count() == 1)
        ]
        if self.matrix and self.matrix.has_registers:
            tiles += [x for x in self.niche()["register tile"] if x not in tiles]
        return tiles

    def _is_worth_a_look_ahead(self, producer: Producer) -> bool:
        """Without reuse, there is no arithmetic to hide the wait behind."""
        # Constants are mostly a network's weights, which its other layers push out of L2.
        is_large = sum(x.size_bytes for x in producer.constants) > self.device.caches[0]
        reuse = _LEAST_REUSE * (2 if self.group.shares_constants else 1)
        return bool(is_large and self.anchor.reduces and _reuse(self.anchor, producer.use) >= reuse)


def _streamed(group: Group, cpu: Cpu) -> list[Access]:
    """The group's uses of tensors that are stored whole, and that will not stay in L2."""
    indirect = [x for producer in group.producers for x in producer.indirect_reads]
    inside = {producer.use.source for producer in group.producers if producer.summary}
    uses = [*group.anchor.step.accesses, *group.finishing_reads, *indirect, group.store]
    outside = [x for x in uses if x.source not in inside and not x.source.attachment]
    if group.shares_constants:  # they are streams already, and "look ahead" serves them if need be
        outside = [x for x in outside if x.source not in group.constants]
    is_product = _is_product(group)  # whose operands count apart, even if they are one tensor
    tensors = list({(x.tensor, *x.depends * is_product): x for x in outside}.values())
    # A product has time to spare for prefetches, and asks even for what only overflows in all.
    crowd = is_product and sum(x.size_bytes for x in tensors) > cpu.caches[1]
    shares = (_SMALLEST_STREAM if crowd and x.source not in group.constants else 1 for x in tensors)
    return [x for x, n in zip(tensors, shares, strict=True) if x.size_bytes > n * cpu.caches[1]]


def _is_product(group: Group) -> bool:
    """Whether it uses all that it reads so often that arithmetic bounds it, if the data is near."""
    anchor = group.anchor
    terms = [x for x in anchor.step.accesses if x.depends[anchor.spatial :].any()]
    return bool(terms) and all(_reuse(anchor, x) >= _REUSE_OF_A_PRODUCT for x in terms)


def _reuse(anchor: Summary, access: Access) -> float:
    """The results that share each element."""
    return float(anchor.extents[: anchor.spatial][~access.depends[: anchor.spatial]].prod())


def divisions(extent: float) -> list[int]:
    """Numbers of parts to cut an extent into, from one up to all."""
    ladder = {n << shift for n in (1, 3, 5, 7) for shift in range(24 if n <= 3 else 3)}
    return sorted({n for n in ladder if n < extent} | {max(int(extent), 1)})


def _places(producer: Producer, reuse: float) -> list[int]:
    if producer.is_constant:
        return [ROOT, INLINE]
    if producer.unpacks:
        return [TILE, ROW, INLINE] if reuse > 1 else [INLINE]
    if producer.is_selector.any():  # which only pays if all its choices are computed together
        return [ROOT, TILE]
    places = [ROOT] if producer.use.wraps else [ROOT, TILE, ROW]
    return places if producer.reduces or producer.use.is_words else [*places, INLINE]


def _blockings(producer: Producer, anchor_reduces: bool) -> list[int]:
    if producer.summary is None:
        return [PANELS, STREAMS] if producer.is_constant else [PANELS]
    if producer.unpacks:
        return [PANELS]
    is_simple = not (producer.reduces or producer.is_selector.any())
    return [0, PANELS] if anchor_reduces and producer.anchor_reads and is_simple else [0]
