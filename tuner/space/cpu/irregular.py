"""The CPU's sketch for a scatter or for ragged rows.

    for task in parallel(parts of one axis):
        for the other axes that are not scattered:
            for the terms:
                the scattered axes, which data narrows to one place
                    a vector along a free axis

The knobs are:

    parts, parts along    into how many tasks an axis is cut, and which
    inner axis            one that goes inside the terms; it is vectorized if it is free
    vectors               of that axis, for ragged rows; or else of their terms, if not 0

Each task owns its elements, so no two threads write the same one. If that axis is scattered, each
task looks at every update, and takes its own. Where there are far more updates than elements,
`rules` has first given each thread a copy of the result.
"""

from __future__ import annotations

import numpy as np

from targets.llvm.cpu import Cpu
from te.lang.dtypes import Array
from te.lang.expr import Axis
from tuner.space.analysis import NO_AXIS
from tuner.space.cpu.estimate.overheads import busiest_share
from tuner.space.emitter import Emitter, in_order, mark
from tuner.space.fusion import IrregularGroup
from tuner.space.sketch import Choice, Choices, Features, Options, Sketch

_PARTS_PER_THREAD = (1, 4, 16)
_MISPREDICTION_CYCLES = 15


class Irregular(Sketch[Cpu]):
    name, takes = "irregular", IrregularGroup
    group: IrregularGroup

    @property
    def lanes(self) -> int:
        return self.device.vector_bytes // self.anchor.widest_bytes

    def knobs(self) -> Options:
        group, shared = self.group, [n * self.threads for n in _PARTS_PER_THREAD]
        inner = [n for n in self.long if not group.is_scattered[n]][-1:]
        inner = [n for n in inner if group.is_scattered.any() or not group.is_deciding[n]]
        reduction = self.anchor.stage.formula.reduction
        has_lanes = bool(inner or (reduction is not None and reduction.reducer.plain))
        return {
            "parts": [1, *shared] if self.threads > 1 and self.long else [1],
            "parts along": self.long or [NO_AXIS],
            "inner axis": [*inner, NO_AXIS],
            "vectors": [0, 1, 2, 4] if has_lanes and not group.is_scattered.any() else [0],
        }

    def estimate(self, choices: Choices) -> tuple[Array, Features]:
        group, figures = self.group, self.device.figures
        along, inner = (self.axes == choices[x][:, None] for x in ("parts along", "inner axis"))
        parts = np.minimum(choices["parts"], np.where(along, self.extents, 1).prod(axis=1))
        # The elements that one term updates, of those that one task owns.
        row = np.ceil(np.where(inner, self.extents / np.where(along, parts[:, None], 1), 1))
        row, is_vector = row.prod(axis=1), (inner & ~group.is_deciding).any(axis=1)
        if group.is_scattered.any():
            is_shared = (along & group.is_scattered).any(axis=1) & (parts > 1)
            cycles = self._scatter_cycles(row, is_vector, np.where(is_shared, parts, 1))
            # With the axis that is contiguous outside, each element is in a line of its own.
            is_outside = (self.group.store.strides == 1) & self.is_spatial & ~group.is_scattered
            touched = group.terms + 2 * self.extents[self.is_spatial].prod()
            cycles = cycles + (is_outside & ~inner).any(axis=1) * touched * figures.miss_loads
        else:
            cycles = self._ragged_cycles(row, is_vector, choices["vectors"])
        share = np.where(parts > 1, busiest_share(parts, 1 / parts, self.threads, figures), 1)
        cycles = cycles * share + (parts > 1) * (
            figures.launch_cycles + parts * figures.task_cycles
        )
        return cycles / figures.hertz, {
            "cycles": cycles,
            "tasks": parts,
            "vectors": choices["vectors"],
            "vector axis": choices["inner axis"] + 1,
            "sweep axis": (parts > 1) * (choices["parts along"] + 1),
        }

    @property
    def _step_cycles(self) -> float:
        step = self.anchor.step
        issued = step.instructions + sum(access.count for access in step.accesses) + 2
        return issued / self.device.figures.issued_per_cycle

    def _scatter_cycles(self, row: Array, is_vector: Array, owners: Array) -> Array:
        """Each of several `owners` reads every index, and cannot foresee which are its own."""
        figures, lanes = self.device.figures, np.where(is_vector, self.lanes, 1)
        finding = figures.short_loop_cycles * owners + (owners > 1) * _MISPREDICTION_CYCLES
        updates = self.group.terms / row * (np.ceil(row / lanes) * self._step_cycles + finding)
        elements = self.extents[self.is_spatial].prod()
        return np.asarray(updates + elements / lanes * 2 * figures.store_cycles)

    def _ragged_cycles(self, row: Array, is_vector: Array, vectors: Array) -> Array:
        """The end of each row is mispredicted. Terms in lanes take a ragged vector, and a merge."""
        figures, terms = self.device.figures, self.group.terms
        width = np.maximum(vectors, 1) * self.lanes
        row, rows = np.minimum(row, width), self.extents[self.is_spatial].prod()
        in_turn = np.maximum(np.ceil(row / self.lanes) * self._step_cycles, figures.latency_cycles)
        gathers = sum(not np.isfinite(x.strides[-1]) for x in self.anchor.step.accesses)
        each = self._step_cycles + gathers * self.lanes * figures.gather_loads / 2
        in_lanes = (terms / width + rows) * vectors * each + rows * figures.horizontal_cycles
        cycles = np.where(is_vector | (vectors == 0), terms / row * in_turn, in_lanes)
        return np.asarray(cycles + rows / row * _MISPREDICTION_CYCLES)

    def emit(self, e: Emitter, choice: Choice) -> None:
        stage, group, inner = e.anchor, self.group, choice["inner axis"]
        axes, terms = dict(enumerate(e.spatial)), list(e.reduce_axes)
        tasks, rows, vector = list[Axis](), list[Axis](), list[Axis]()
        if choice["parts"] > 1:
            n = choice["parts along"]
            task, axes[n] = stage.split(axes[n], nparts=choice["parts"])
            tasks.append(task)
        if inner != NO_AXIS:
            (rows if group.is_deciding[inner] else vector).append(axes.pop(inner))
        if vector and not group.is_scattered.any():  # so that its sums stay in registers
            axes[inner], vector[0] = stage.split(vector[0], max(choice["vectors"], 1) * self.lanes)
        elif choice["vectors"] and not vector:
            terms[-1], *vector = stage.split(terms[-1], choice["vectors"] * self.lanes)
        scattered = [axes.pop(n) for n in list(axes) if group.is_scattered[n]]
        in_order(stage, *tasks, *axes.values(), *terms, *rows, *scattered, *vector)
        mark(stage, vectorized=vector)
        for task in tasks:
            stage.parallel(task)
