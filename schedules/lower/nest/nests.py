"""One stage's loops: their extents, the axes in terms of them, and the guards that they need.

The stage's splits and fuses are applied to the region that it must compute, which may be far less
than its tensor. For the region `i in [4 * io, 4 * io + 4]` of 10 elements, with `i` split by 2:

    loops     a in range(3), b in range(2)
    element   4 * io + 2 * a + b
    guards    2 * a + b < 5               the split runs past the region
              4 * io + 2 * a + b < 10     the region runs past the tensor

Afterwards the iterations that pass the guards visit each element of the region once. Guards that
ranges show to be always true are left out. TVM's InferBound derives extents in the same way.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from schedules.errors import ScheduleError
from schedules.lower.nest.loops import Loop, first_reduction_loop, necessary
from schedules.lower.nest.regions import Access, Region
from schedules.lower.nest.runs import cut_into_runs
from schedules.state import (
    WITHIN_BLOCK,
    Fuse,
    LoopKind,
    Split,
    StageState,
    axis_offsets,
    loop_extents,
)
from te.arith import ONE, ZERO, Index, Interval, Var, ceil_div, maximum
from te.lang.expr import Axis
from te.lang.irregular import irregularity
from te.lang.tensor import ScanOp, Tensor


class Nest:
    """The loops in which a stage computes its `region`, inside the loops `around` it.

    `element` is the one that an iteration computes. Substituted in turn, `steps` give each stored
    axis and reduce axis in terms of the loops. Both hold wherever none of `guards` is negative.
    """

    def __init__(
        self,
        stage: StageState,
        region: Region,
        around: list[Loop],
        ignored_kinds: Collection[LoopKind],
        run_length: Callable[[Sequence[Loop]], float],
    ) -> None:
        self.stage, self.region, self.around = stage, region, around
        box = dict(zip(stage.stored_axes, region.bounding_box, strict=True))
        box |= {axis: Interval(axis.start, axis.extent - 1) for axis in stage.op.reduce_axis}
        firsts = {axis: interval.first for axis, interval in box.items()}
        self.extents = loop_extents(stage.relations, {axis: box[axis].width + 1 for axis in box})

        loops = [_loop(stage, axis, self.extents[axis], ignored_kinds) for axis in stage.loops]
        self.loops = _vector_innermost(stage, loops)
        leaves = {loop.axis: loop.index for loop in loops}
        for axis in (x for x, kind in stage.kinds.items() if kind is LoopKind.REVERSED):
            leaves[axis] = self.extents[axis] - 1 - leaves[axis]
        offsets, guards = axis_offsets(stage.relations, self.extents, leaves)
        self.steps = _steps(stage.relations, self.extents, firsts, leaves)
        self.element = [firsts[axis] + offsets[axis] for axis in stage.stored_axes]
        for axis, index in zip(stage.stored_axes, self.element, strict=True):
            guards += [index, axis.extent - 1 - index]
        reduction = stage.formula.reduction
        is_sum = reduction is not None and reduction.reducer.adds_floats
        # Each run would visit every element of a scatter, and every row would visit every run.
        is_sum &= not irregularity(stage.op)
        virtual = [loop for loop in around if loop.kind is LoopKind.VIRTUAL]
        if is_sum and (cut := cut_into_runs(self.loops, run_length([*virtual, *self.loops]))):
            guards = self._cut(*cut, guards)
        self._all_guards = [*guards, *region.guards(self.element)]
        self.guards = necessary(self._all_guards)

    @property
    def spatial_guards(self) -> list[Index]:
        """For the spatial loops by themselves. In `guards`, that of a term may stand in for one."""
        terms = {loop.var for loop in self.loops if loop.reduces}
        return necessary(x for x in self._all_guards if terms.isdisjoint(x.variables))

    def _cut(self, position: int, length: int | None, guards: list[Index]) -> list[Index]:
        """Mark where each run of a long sum begins, and return the guards in the new loops."""
        position += first_reduction_loop(self.loops[position:])
        whole = self.loops[position]
        if length is None:
            self.loops[position] = replace(whole, begins_run=True)
            return guards
        if any(isinstance(x.op, ScanOp) for x in self.stage.attached_at(whole.axis)):
            # A scan goes on along one loop, which must stay whole. Each iteration is then a run.
            axis = Axis(f"{whole.axis.name}.run", ZERO, ONE, is_reduction=True)
            run = Loop(axis, axis.var, ONE, LoopKind.SERIAL, begins_run=True)
            self.loops.insert(position + 1, run)
            return guards
        # Even a sum of no terms has one run, so that the first can always set the total.
        count = maximum(ceil_div(whole.extent, length), ONE)
        axis = Axis(f"{whole.axis.name}.run", ZERO, count, is_reduction=True)
        runs = Loop(axis, axis.var, count, LoopKind.SERIAL)
        var = Var(whole.var.name, 0, length - 1)
        within = replace(whole, var=var, extent=Index.of(length), begins_run=True)
        self.loops[position : position + 1] = runs, within
        self.steps.append({whole.var: runs.index * length + within.index})
        inside = whole.extent - 1 - whole.index
        return [guard.substitute(self.steps[-1]) for guard in (*guards, inside)]

    def in_loops(self, indices: Access) -> list[Index]:
        """Indices over the stage's axes, rewritten over its loops."""
        return [functools.reduce(Index.substitute, self.steps, index) for index in indices]

    def position(self, axis: Axis) -> int:
        return next(n for n, loop in enumerate(self.loops) if loop.axis is axis)

    def down_to(self, axis: Axis) -> list[Loop]:
        """All the loops around the body of one of the stage's own, outermost first."""
        return self.around + self.loops[: self.position(axis) + 1]


class Reader(NamedTuple):
    """A read of `tensor` by the stage of `nest`, at `indices` over that stage's axes.

    What is read has an effect only where none of `guards`, over the same axes, is negative.
    """

    nest: Nest
    indices: Access
    after_reducing: bool
    guards: Sequence[Index]
    tensor: Tensor


def _vector_innermost(stage: StageState, loops: Sequence[Loop]) -> list[Loop]:
    """Lanes are independent, so a vectorized loop can always go innermost.

    They cannot each run a stage. If one is attached there, a loop of one iteration stays behind for
    it, in which its region serves all the lanes.
    """
    outer, vectors = [], []
    for loop in loops:
        if loop.kind is not LoopKind.VECTORIZED:
            outer.append(loop)
        elif stage.attached_at(loop.axis):
            outer.append(Loop(loop.axis, Var(loop.axis.name, 0, 0), ONE, LoopKind.SERIAL))
            lanes = Axis(loop.axis.name, ZERO, loop.extent, is_reduction=loop.reduces)
            vectors.append(replace(loop, axis=lanes))
        else:
            vectors.append(loop)
    return outer + vectors


def _steps(
    relations: Sequence[Split | Fuse],
    extents: Mapping[Axis, Index],
    firsts: Mapping[Axis, Index],
    leaves: Mapping[Axis, Index],
) -> list[dict[Var, Index]]:
    """A step ends before each split that runs past the end of an inner axis.

    `(6 * a + b) // 6` is `a` while `b` is known to be below 6, but not once it is `4 * c + d`.
    """
    overruns = [
        n
        for n, x in enumerate(relations)
        if isinstance(x, Split) and x.parent not in firsts
        if extents[x.outer] * extents[x.inner] != extents[x.parent]
    ]
    steps: list[dict[Var, Index]] = []
    variables = {axis: axis.var for axis in firsts}
    for start, stop in itertools.pairwise([0, *overruns, None]):
        inner = {axis: Var(axis.name, 0, extent - 1) for axis, extent in extents.items() if stop}
        ends = {axis: var.index for axis, var in inner.items()} or leaves
        offsets, _ = axis_offsets(relations[start:stop], extents, ends)
        origins = {} if steps else firsts
        steps.append(
            {var: origins.get(x, ZERO) + offsets[x] for x, var in variables.items() if x in offsets}
        )
        variables = inner
    return steps


def _loop(
    stage: StageState, axis: Axis, extent: Index, ignored_kinds: Collection[LoopKind]
) -> Loop:
    kind = stage.kinds.get(axis, LoopKind.SERIAL)
    if kind in ignored_kinds or kind is LoopKind.REVERSED:
        kind = LoopKind.SERIAL
    if kind in (LoopKind.UNROLLED, *WITHIN_BLOCK) and extent.terms:
        verb = "unroll" if kind is LoopKind.UNROLLED else "bind"
        raise ScheduleError(
            f"cannot {verb} axis '{axis.name}' of '{stage.name}': its extent, {extent}, is not a "
            f"constant. Split it, and {verb} the inner half."
        )
    return Loop(axis, Var(axis.name, 0, extent - 1), extent, kind, axis in stage.tensorized_loops)
