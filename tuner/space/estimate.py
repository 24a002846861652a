"""The analytic model: cycles for a group's candidates, from registers, caches and balance.

Its constants are typical of recent cores, and were fitted to none. It only has to put good
candidates near the top; the learned model corrects it from its own intermediate figures.
"""

from __future__ import annotations

import numpy as np

from te.dtypes import Array
from tuner.space.base import Estimate
from tuner.space.emit import FEEDER_VECTORS, PARALLEL_FROM, feeder_vector_axis
from tuner.space.groups import Feeder, over, through
from tuner.space.summary import Access, Work
from tuner.space.tiling import INLINE, NO_AXIS, ROOT, ROW, TILE, GroupKnobs, Tiling

_HERTZ = 3e9
_ARITHMETIC_PER_CYCLE, _LOADS_PER_CYCLE, _ISSUED_PER_CYCLE = 2, 2, 4.5
_LATENCY = 4
_BYTES_PER_CYCLE = (28.0, 14.0, 5.0)  # into each level of cache, for one core
_CACHE_LINE, _CACHE_WAYS = 64, 8
# A run of contiguous bytes starts with about this much that the prefetchers do not bring in time.
_COLD_BYTES = 128
_LOOP_CYCLES, _TASK_CYCLES, _LAUNCH_CYCLES, _HORIZONTAL_CYCLES = 8, 40, 4000, 12
_MASKED_STORE_CYCLES = 12
_EDGE_SLOWDOWN = 0.5
# Statements beyond these strain the instruction cache, and the patience of whoever compiles them.
_COMFORTABLE_STATEMENTS = 160


def estimate(knobs: GroupKnobs, tiling: Tiling) -> Estimate:
    return _Model(knobs, tiling).estimate()


class _Model:
    def __init__(self, knobs: GroupKnobs, tiling: Tiling) -> None:
        self.knobs, self.t, self.group, self.cpu = knobs, tiling, knobs.group, knobs.cpu
        self.features: dict[str, Array | float] = {}
        extents, spatial, axes = knobs.extents, knobs.is_spatial, np.arange(len(knobs.extents))
        self.zeros = np.zeros(len(tiling.order))
        self.is_vector = axes == tiling.vector_axis[:, None]
        self.width = np.where(self.is_vector, tiling.register, 1).prod(axis=1)
        self.vectors = np.ceil(self.width / knobs.lanes)
        # Registers along each axis of the register tile, and of the unrolled body.
        self.registers = np.where(self.is_vector, self.vectors[:, None], tiling.register)
        self.body = self.registers * tiling.unrolled

        # The boxes that the axes run through, from one register tile out to everything.
        tile = np.minimum(tiling.tile, extents)
        micro = np.where(spatial, tiling.register, tile)
        row = np.where(axes == tiling.sweep_axis[:, None], tile, micro)
        self.task = np.where(spatial, tile, extents)
        whole = np.broadcast_to(extents, tile.shape)
        self.boxes = [micro, row, tile, self.task, whole]
        self.windows = {ROOT: whole, TILE: tile, ROW: row, INLINE: micro}
        self.counts = np.ceil(extents / tiling.register)
        self.register_tiles = np.where(spatial, self.counts, 1).prod(axis=1)
        self.blocks = np.where(spatial, 1, np.ceil(extents / tile)).prod(axis=1)
        self.bodies = np.ceil(extents / (tiling.register * tiling.unrolled)).prod(axis=1)

        self.head_work = [self.group.core.finish]
        if self.group.head is not self.group.core:
            self.head_work.append(self.group.head.step)

    def estimate(self) -> Estimate:
        t, threads = self.t, self.cpu.threads
        inside, outside = self._feeder_cycles()
        arithmetic = self._core_cycles() + self._finish_cycles() + inside
        memory = self._memory_cycles()
        work = np.maximum(arithmetic, memory) + 0.3 * np.minimum(arithmetic, memory)

        tasks = self._trips(self.task)
        fullest = np.where(self.knobs.is_spatial, self.task / self.knobs.extents, 1).prod(axis=1)
        # With only one task each, a thread that starts late cannot be helped.
        share = np.minimum(1, np.ceil(tasks / threads) * fullest + 0.03 * fullest)
        share = np.where(t.parallel, share, 1)
        cycles = (work + tasks * _TASK_CYCLES) * share + t.parallel * _LAUNCH_CYCLES + outside
        statements = self.body.prod(axis=1) * (1 + self.group.core.step.instructions / 8)
        cycles *= 1 + 0.1 * np.maximum(statements / _COMFORTABLE_STATEMENTS - 1, 0)
        # Whether these two pay is left to measurement; the default does without.
        cycles *= (1 + 0.002 * t.prefetch + 0.001 * t.finish_apart) * max(
            self.group.head.repeats, 1
        )

        self.features |= {
            "cycles": cycles,
            "arithmetic": arithmetic / work,
            "memory": memory / work,
            "feeders inside": inside / work,
            "feeders outside": outside / cycles,
            "tasks": tasks,
            "imbalance": share * threads,
            "statements": statements,
            "blocks": self.blocks,
            "finish apart": t.finish_apart,
            "prefetch": t.prefetch,
            "order": t.order,
            "vector axis": len(self.knobs.extents) - t.vector_axis,
            "row axis": np.where(t.row_axis == NO_AXIS, 0, self.group.core.spatial - t.row_axis),
            "sweep axis": np.where(
                t.sweep_axis == NO_AXIS, 0, self.group.core.spatial - t.sweep_axis
            ),
            "sweeps along vector": t.sweep_axis == t.vector_axis,
            "sweep": self.boxes[1].prod(axis=1) / self.boxes[0].prod(axis=1),
            "sweeps": self.boxes[2].prod(axis=1) / self.boxes[1].prod(axis=1),
            "tile along vector": np.where(self.is_vector, self.boxes[2], 1).prod(axis=1),
        }
        for n in range(4):  # the feeders nearest the core
            there = n < len(self.group.feeders)
            self.features[f"place {n}"] = 1 + t.places[:, n] + 0.5 * t.blocked[:, n] if there else 0
        columns = [np.log1p(feature + self.zeros) for feature in self.features.values()]
        return Estimate(cycles / _HERTZ, np.stack(columns, axis=1))

    def _core_cycles(self) -> Array:
        """The innermost loop is bound by arithmetic, loads, issue width or latency."""
        step, reduces = self.group.core.step, self.group.core.reduces
        accumulators, steps = self.registers.prod(axis=1), self.t.unrolled.prod(axis=1)
        arithmetic = step.instructions * accumulators * steps
        loads, needed = self.zeros.copy(), accumulators + 1 + (step.instructions > 1) * 2
        is_row = np.arange(len(self.knobs.extents)) == self.t.row_axis[:, None]
        window = np.where(self.t.slides, self.t.unrolled, 1).prod(axis=1)
        for access in step.accesses:
            loads += self._distinct(access, self.body) * self._load_cost(access)
            # What the rows share waits in registers, as does a sliding window.
            one_row = (
                np.where((self.is_vector & access.depends).any(axis=1), self.vectors, 1) * window
            )
            shared = is_row.any(axis=1) & ~(is_row & access.depends).any(axis=1)
            needed += np.where(shared, one_row, (window > 1) * (one_row - 1))
        spills = np.maximum(needed - self.cpu.registers, 0) * reduces
        loads += 2 * spills * steps
        bounds = [
            arithmetic / _ARITHMETIC_PER_CYCLE,
            loads / _LOADS_PER_CYCLE,
            (arithmetic + loads + 3) / _ISSUED_PER_CYCLE,
            steps * _LATENCY * reduces,
        ]
        # Two bounds that are nearly met together are not met.
        body = np.linalg.norm(bounds, ord=12, axis=0) + spills * steps

        tested = step.tested + np.zeros_like(self.counts)
        for n, feeder in enumerate(self.group.feeders):
            if feeder.summary and feeder.core_reads:
                moved = feeder.summary.step.tested[: feeder.summary.spatial] @ feeder.use.slopes > 0
                tested += np.outer(self.t.places[:, n] == INLINE, moved)
        edges = np.minimum(2 * (tested > 0) / self.counts, 1)
        edge = 1 - np.where(self.knobs.is_spatial, 1 - edges, 1).prod(axis=1)
        needed_bodies = np.where(
            self.is_vector, np.ceil(self.knobs.extents / self.knobs.lanes), self.knobs.extents
        ).prod(axis=1)
        fill = needed_bodies / (self.bodies * steps * accumulators)
        self.features |= {
            "rows": accumulators / self.vectors,
            "vectors": self.vectors,
            "accumulators": accumulators,
            "registers": needed,
            "unrolled": steps,
            "loads per step": loads / (accumulators * steps),
            "cycles per step": body / (accumulators * steps),
            "fill": fill,
            "edge": edge,
            "window": window,
            "depth": self.bodies / self.register_tiles / self.blocks,
        }
        # A last tile with fewer rows or vectors is faster than a whole one, if not in proportion.
        return np.asarray(self.bodies * np.sqrt(fill) * body * (1 + _EDGE_SLOWDOWN * edge))

    def _finish_cycles(self) -> Array:
        """What each register tile costs outside its reduction."""
        spatial, core = self.knobs.is_spatial, self.group.core
        results = np.where(spatial, self.registers, 1)
        count = results.prod(axis=1)
        store = self._gather_cost(over(self.group.head.store, len(spatial)).strides)
        cycles = count * store
        for work in self.head_work:
            cycles += count * work.instructions / _ARITHMETIC_PER_CYCLE
            for access in self._outside_accesses(work):
                cycles += (
                    self._distinct(access, results) * self._load_cost(access) / _LOADS_PER_CYCLE
                )
        masked = (
            self.is_vector & spatial & (self.knobs.extents % self.t.register > 0)
        ) / self.counts
        cycles += masked.sum(axis=1) * count * _MASKED_STORE_CYCLES * self.blocks
        if core.reduces:
            across = (self.is_vector & ~spatial).any(axis=1)
            cycles += across * count * self.vectors * _HORIZONTAL_CYCLES
            cycles += self.blocks * 2 * _LOOP_CYCLES + (self.blocks - 1) * count * 2 * store
            cycles += (self.blocks > 1) * count
        sweeps = self._trips(self.boxes[1])
        self.features["store cost"] = store
        return np.asarray(self.register_tiles * cycles + sweeps * _LOOP_CYCLES)

    def _feeder_cycles(self) -> tuple[Array, Array]:
        """The work of feeders within the group's tasks, and the time of those before them."""
        inside, outside, lanes = self.zeros.copy(), self.zeros.copy(), self.knobs.lanes
        stored = self.zeros.copy()
        evaluations: dict[Feeder, Array] = {}  # in vectors
        for n, feeder in enumerate(self.group.feeders):
            if feeder.is_constant:
                continue
            use, summary, place = feeder.use, feeder.summary, self.t.places[:, n]
            box = np.choose(place[:, None], [self.windows[x] for x in (ROOT, TILE, ROW, INLINE)])
            if feeder.read_after_reducing:
                box = np.where(self.knobs.is_spatial, box, self.knobs.extents)
            window, trips = use.extents(box), self._trips(box)
            elements = window.prod(axis=1)
            terms = summary.extents[summary.spatial :].prod() if summary else 1
            instructions = summary.step.instructions if summary else 0
            sources = summary.step.accesses if summary else []

            # As a stage of its own: a loop of vectors along one axis, inside the others.
            along = feeder_vector_axis(feeder)
            across = along >= len(use.shape)
            if across and summary:
                run = summary.extents[along] + self.zeros
            else:
                run = window[:, along] if along != NO_AXIS else self.zeros + 1
            loads = (
                sum(
                    x.count * _gather_cost(x.strides[along], lanes)
                    for x in sources
                    if along != NO_AXIS
                )
                or 1
            )
            blocked = self.t.blocked[:, n] > 0
            if blocked.any():
                by_vector = (self.is_vector & use.is_exact).any(axis=1)
                axis = np.where(by_vector, self.t.vector_axis, self.t.row_axis)
                strides = (through(feeder, sources[0]) if sources else use).strides
                run = np.where(blocked, self.t.register[np.arange(len(axis)), axis], run)
                loads = np.where(blocked, _gather_cost(strides[axis], lanes), loads)
            runs = trips * elements * terms / run
            vectors = runs * np.ceil(run / lanes)
            each = np.maximum(instructions / _ARITHMETIC_PER_CYCLE + loads / _LOADS_PER_CYCLE, 1)
            alone = (
                vectors * each
                + runs * np.where(run > 8 * lanes, _LOOP_CYCLES, 1)
                + trips * _LOOP_CYCLES
            )
            alone += across * trips * elements * FEEDER_VECTORS * _HORIZONTAL_CYCLES
            if summary:
                alone += trips * elements * summary.finish.instructions / (1 if across else lanes)
            size = elements * use.item_bytes
            fetched = trips * self._fetched_bytes(use, window, packed=False)
            if feeder.core_reads and not any(self.group.feeder_of(x.tensor) for x in sources):
                alone += fetched * self._cycles_per_byte(use.shape.prod() * use.item_bytes) / 2
            alone += trips * size * self._cycles_per_byte(size)

            # Inlined: once for each evaluation of whatever reads it.
            reads = feeder.core_reads * self.bodies * self._distinct(use, self.body)
            if feeder.read_after_reducing and not feeder.users:
                reads = reads + self.register_tiles * self._distinct(use, self.registers)
            reads = sum((evaluations[user] * use.count for user in feeder.users), reads)
            gathers = sum(x.count * self._gather_cost(through(feeder, x).strides) for x in sources)
            inlined = reads * (
                instructions / _ARITHMETIC_PER_CYCLE + np.maximum(gathers - 1, 0) / _LOADS_PER_CYCLE
            )

            evaluations[feeder] = np.where(place == INLINE, reads, vectors)
            inside += np.where(place == INLINE, inlined, np.where(place == ROOT, 0, alone))
            if use.shape.prod() * terms >= PARALLEL_FROM:
                alone = alone / self.cpu.threads + 2 * _LAUNCH_CYCLES
            outside += np.where(place == ROOT, alone, 0)
            stored += np.where(place == INLINE, 0, size)
        self.features["scratch"] = stored
        return inside, outside

    def _memory_cycles(self) -> Array:
        """What a loop reuses between iterations stays in a cache if one iteration's data fits."""
        accesses = [
            *self.group.core.step.accesses,
            over(self.group.head.store, len(self.knobs.extents)),
        ]
        accesses += [access for work in self.head_work for access in self._outside_accesses(work)]
        occupied, moved = [], []
        for box in self.boxes:
            room, traffic = self.zeros.copy(), self.zeros.copy()
            for access in accesses:
                window, packed = access.extents(box), self._is_packed(access)
                lines, run, pitch = _lines(access, window, packed)
                # Rows that are a large power of two apart crowd into a few sets of a cache.
                room += lines * np.clip(
                    pitch / run,
                    1,
                    self.cpu.caches[0]
                    / _CACHE_WAYS
                    / run.clip(max=self.cpu.caches[0] / _CACHE_WAYS),
                )
                traffic += (
                    lines
                    * (1 + _COLD_BYTES / run)
                    * (2 if access.tensor in self.group.head.stage.outputs else 1)
                )
            occupied.append(room)
            moved.append(traffic * self._trips(box))
        cycles = self.zeros.copy()
        for level, (capacity, rate) in enumerate(
            zip(self.cpu.caches, _BYTES_PER_CYCLE, strict=True)
        ):
            misses = [np.clip((room / capacity - 0.6) / 0.7, 0, 1) for room in occupied]
            saved = [
                np.maximum(a - b, 0) for a, b in zip(moved, [*moved[1:], self.zeros], strict=True)
            ]
            waiting = np.multiply(misses, saved).sum(axis=0) / rate
            cycles += waiting
            self.features[f"traffic {level}"] = (
                100 * waiting * self.knobs.lanes / self.knobs.extents.prod()
            )
        self.features |= {f"footprint {n}": room for n, room in enumerate(occupied[:-1])}
        return cycles

    def _outside_accesses(self, work: Work) -> list[Access]:
        """The head's reads against the core's axes, other than those of the core itself."""
        core = self.group.core
        return [
            over(x, len(core.axes)) for x in work.accesses if x.tensor not in core.stage.outputs
        ]

    def _trips(self, box: Array) -> Array:
        return np.asarray(np.ceil(self.knobs.extents / box).prod(axis=1))

    def _distinct(self, access: Access, body: Array) -> Array:
        """The different loads that an unrolled body makes: overlapping windows share some."""
        along = np.where(self.is_vector & access.depends, body, 1).prod(axis=1)
        scalar = np.where(self.is_vector, 1, body)
        apart = np.where(access.depends, scalar, 1).prod(axis=1) * access.count
        return np.asarray(along * np.minimum(apart, access.extents(scalar).prod(axis=1)))

    def _load_cost(self, access: Access) -> Array:
        cost = self._gather_cost(access.strides)
        if feeder := self.group.feeder_of(access.tensor):
            exact = (self.is_vector & access.is_exact).any(axis=1)
            blocked = self.t.blocked[:, self.group.feeders.index(feeder)] > 0
            across = (self.is_vector & ~self.knobs.is_spatial).any(axis=1)
            cost = np.where(
                blocked & across, self.knobs.lanes * 2, np.where(blocked & exact, 1, cost)
            )
        return cost

    def _gather_cost(self, strides: Array) -> Array:
        return _gather_cost(np.where(self.is_vector, strides, 0).sum(axis=1), self.knobs.lanes)

    def _is_packed(self, access: Access) -> Array:
        """Whether what the core reads lies together, because it was blocked or computed nearby."""
        feeder = self.group.feeder_of(access.tensor)
        if feeder is None:
            return self.zeros > 0
        n = self.group.feeders.index(feeder)
        return np.asarray((self.t.blocked[:, n] > 0) | np.isin(self.t.places[:, n], (TILE, ROW)))

    def _fetched_bytes(self, access: Access, window: Array, packed: bool) -> Array:
        lines, run, _ = _lines(access, window, self.zeros + packed > 0)
        return np.asarray(lines * (1 + _COLD_BYTES / run))

    def _cycles_per_byte(self, size: Array | float) -> Array:
        """For streaming through a buffer of this size."""
        beyond = [np.clip((size / capacity - 0.5) / 0.5, 0, 1) for capacity in self.cpu.caches]
        return np.asarray(sum(x / rate for x, rate in zip(beyond, _BYTES_PER_CYCLE, strict=True)))


def _gather_cost(stride: Array, lanes: int) -> Array:
    """A vector load or store with this stride, in plain ones."""
    return np.select(
        [stride <= 1, stride <= 4, np.isfinite(stride)], [1, 1.5 * stride, 2 * lanes], 5 * lanes
    )


def _lines(access: Access, window: Array, packed: Array) -> tuple[Array, Array, Array]:
    """The bytes of cache lines in a window and in each contiguous run, and the runs' alignment."""
    total = window.prod(axis=1) * access.item_bytes
    run, pitch = np.full(len(window), float(access.item_bytes)), np.zeros(len(window))
    contiguous, stride = np.ones(len(window), bool), access.item_bytes
    for dimension in reversed(range(len(access.shape))):
        extent = window[:, dimension]
        pitch = np.where(~contiguous & (pitch == 0) & (extent > 1), stride & -stride, pitch)
        run = np.where(contiguous, run * extent, run)
        contiguous &= extent == access.shape[dimension]
        stride *= int(access.shape[dimension])
    run = np.where(packed, total, run)
    rounded = np.ceil(run / _CACHE_LINE) * _CACHE_LINE
    return total / run * rounded, rounded, np.where(packed, 0, pitch)
