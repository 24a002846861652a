"""Ways to cut a reduction or a running total into parts that do not wait for each other."""

from __future__ import annotations

from typing import NamedTuple

from schedules import Schedule
from schedules.schedule import graph_of
from tuner.space.emitter import in_order


class ReductionParts(NamedTuple):
    """The reduction at `position`, with its reduce axes in this `order`.

    A part is one step of each of the first few, which are taken `whole`, and `length` steps of the
    next. If it `fuses`, that is all the others as one.
    """

    position: int
    order: tuple[int, ...]
    whole: int
    length: int
    fuses: bool
    pads: bool

    def apply(self, schedule: Schedule) -> None:
        op = graph_of(schedule).stages[self.position].op
        stage, axes = schedule[op], [op.reduce_axis[n] for n in self.order]
        in_order(stage, *axes)
        cut = stage.fuse(*axes[self.whole :]) if self.fuses else axes[self.whole]
        parts, _ = stage.split(cut, self.length)
        schedule.rfactor(op.output(0), stage.fuse(*axes[: self.whole], parts), pad=self.pads)


class ScanBlocks(NamedTuple):
    """The scan at `position` goes in blocks of this `length`, as do its carries, `levels` deep."""

    position: int
    length: int
    levels: int

    def apply(self, schedule: Schedule) -> None:
        [tensor] = graph_of(schedule).stages[self.position].outputs
        for _ in range(self.levels):
            tensor = schedule.factor_scan(tensor, self.length)


Factoring = ReductionParts | ScanBlocks
