"""What the sketches of a GPU have in common.

Each says what one thread does, as a `Cost`, and leaves the time to `estimate`. Each also has a knob
"inlines n" for every producer n that is not a reduction. One that is not inlined, and that the
sketch does not keep in the block, is a launch of its own, which the `outline` schedules and prices.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

import te
from schedules.lower.gpu.bindings import WARP
from schedules.lower.gpu.vectors import WIDEST_ACCESS
from targets.cuda.gpu import Gpu
from te.lang.dtypes import Array
from te.lang.tensor import Tensor
from tuner.space.analysis import NO_AXIS, Access, Summary
from tuner.space.emitter import Emitter, permute
from tuner.space.fusion import Producer
from tuner.space.gpu.estimate import Cost, Count, bytes_in, estimate
from tuner.space.sketch import Choice, Choices, Features, Options, Sketch

BLOCK = te.thread_axis("blockIdx.x")
THREADS = [te.thread_axis(f"threadIdx.{axis}") for axis in "xyz"]
SPARE_REGISTERS = 20  # that a thread needs for addresses and counters


class Term(NamedTuple):
    """One term of the anchor, with the producers that are inlined; and the others' kernels."""

    instructions: Count
    reads: list[tuple[Access, Count]]  # against the anchor's axes, and how often each is made
    producer_bytes: Count
    producer_kernels: Count


class GpuSketch(Sketch[Gpu]):
    @abstractmethod
    def cost(self, choices: Choices) -> Cost:
        """What one thread of each candidate does."""

    def estimate(self, choices: Choices) -> tuple[Array, Features]:
        return estimate(self.cost(choices), self.group, self.device)

    def knobs(self) -> Options:
        producers = enumerate(self.group.producers)
        return {f"inlines {n}": [1, 0] for n, x in producers if x.summary and not x.reduces}

    def box(self, *sides: tuple[Count, Count]) -> Array:
        """For each candidate, the given lengths along the given axes, and 1 along the rest."""
        lengths = [
            np.where(self.axes == np.reshape(axis, (-1, 1)), np.reshape(n, (-1, 1)), 1)
            for axis, n in sides
        ]
        return np.asarray(np.minimum(np.prod(np.broadcast_arrays(*lengths), axis=0), self.extents))

    def count(self, box: Array, axes: Array) -> Array:
        """How many such boxes cover these axes."""
        return np.asarray(np.ceil(self.extents / box)[:, axes].prod(axis=1))

    def term(
        self, choices: Choices, kept: Collection[Producer] = (), inlines_all: bool = False
    ) -> Term:
        """The producers that are `kept` in the block are the sketch's own business."""
        group, step, terms = self.group, self.anchor.step, self.anchor.terms
        reads: list[tuple[Access, Count]] = [(x, x.count) for x in step.accesses]
        reads += [(x, x.count / terms) for x in group.finishing_reads]
        instructions: Count = step.instructions + group.finishing_instructions / terms
        moved = kernels = np.zeros(1)
        figures = self.device.figures
        for n, producer in enumerate(group.producers):
            if producer.summary is None or producer in kept:
                continue
            inline, use = int(inlines_all) or choices.get(f"inlines {n}", 0), producer.use
            times = inline * sum(k for x, k in reads if x.source is use.source)
            reads = [(x, k * (1 - inline) if x.source is use.source else k) for x, k in reads]
            reads += [(x, times * x.count) for x in producer.indirect_reads]
            tests = 2 * producer.summary.step.tested.sum()
            instructions = instructions + times * (producer.instructions + tests)
            cycles = producer.seconds_alone * figures.hertz - figures.launch_cycles
            moved = moved + (1 - inline) * bytes_in(max(cycles, 0), self.device)
            kernels = kernels + 1 - inline
        return Term(instructions, reads, moved, kernels)

    def stride(self, access: Access, axis: Array) -> Array:
        """The step in memory along each candidate's axis. A constant is repacked to have 1."""
        strides = np.where(axis == NO_AXIS, 0, np.append(access.strides, 0)[axis])
        return np.minimum(strides, 1) if self.is_repacked(access) else strides

    def is_repacked(self, access: Access) -> bool:
        return (producer := self.group.producer_of(access)) is not None and producer.is_constant

    def is_tested(self, access: Access) -> Array:
        """Per axis: whether a condition such as padding may decide if a `Term`'s read is made."""
        tested = self.anchor.step.tested
        for x in self.group.producers:
            if x.summary and access in x.indirect_reads:
                tested = tested | (x.summary.step.tested[: x.summary.spatial] @ x.use.slopes > 0)
        return tested

    def lines(self, access: Access, stride: Count, vector: Count) -> Array:
        """The lines that a warp touches for one element per lane, with lanes `vector` apart."""
        line, item = self.device.figures.line_bytes, access.item_bytes
        step = np.minimum(stride * vector * item, line)
        in_one_access = np.where(stride == 1, np.minimum(vector, WIDEST_ACCESS / item), 1)
        return np.asarray(np.maximum(WARP * step / line, 1) / in_one_access)

    def inline_producers(self, e: Emitter, choice: Choice, kept: Collection[Producer] = ()) -> None:
        for n, producer in enumerate(self.group.producers):
            if producer.summary and producer not in kept and choice.get(f"inlines {n}"):
                e.stage_of(producer.summary).compute_inline()


def is_product(summary: Summary) -> bool:
    """Whether it is a reduction in which even the largest operand serves several elements."""
    largest = max(summary.step.accesses, key=lambda x: x.size_bytes, default=None)
    return largest is not None and summary.reuses(largest)


def repacked(e: Emitter, constant: Producer, last: int) -> tuple[Tensor, list[int]]:
    """A constant's copy in which an anchor's axis is contiguous, and its order of dimensions."""
    copy = e.copy_of(constant.use, "global")
    order = sorted(range(copy.ndim), key=lambda d: bool(constant.use.slopes[d, last]))
    permute(e.s[copy], order)
    return copy, order
