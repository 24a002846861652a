"""Where each stage runs, and how much of it: decided from the consumers back to the producers.

A stage at the root computes its whole tensor. An attached stage computes only what is read inside
one iteration of its attach point. That depends on the loops of its readers, and those on *their*
regions, so the stages are visited outputs first. A `Placement` prints what was decided. For
`C[i] = B[i] + B[i + 1]`, with `B` attached to the outer half of a split by 4:

    B: at axis 'io' of 'C'
        C reads [4 * io + ii]
        C reads [4 * io + ii + 1]
        computes i in [4 * io, 4 * io + 4]
    C: at the root
        computes i in [0, 7]

Afterwards each stage that is needed has a `Nest`, and every read of it falls within its region.
This walk is Halide's bounds inference (Ragan-Kelley et al., PLDI 2013), and TVM's InferBound.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NoReturn

from schedules.errors import MAX_LOOP_DEPTH, ScheduleError
from schedules.lower.build import choose
from schedules.lower.ir import Literal, Load, Value, parts
from schedules.lower.nest.backend import Backend
from schedules.lower.nest.conditions import Guards, common, guards_of_use, on_elements
from schedules.lower.nest.loops import Loop
from schedules.lower.nest.nests import Nest, Reader
from schedules.lower.nest.regions import Access, Region, infer_region
from schedules.lower.nest.scans import ScanNest
from schedules.lower.nest.sliding import sliding
from schedules.lower.nest.translate import Formula, Translator
from schedules.state import WITHIN_BLOCK, Graph, StageState
from te.arith import in_step
from te.lang.tensor import ComputeOp, ScanOp, Tensor


class Placement:
    """The nest and the formula of each stage that has loops, and the reads of every stage.

    A stage that nothing turns out to read gets no nest.
    """

    def __init__(self, graph: Graph, arguments: Sequence[Tensor], backend: Backend) -> None:
        self.graph, self.arguments, self.backend = graph, arguments, backend
        self.translator = Translator(graph)
        self.nests: dict[StageState, Nest] = {}
        self.formulas: dict[StageState, Formula] = {}
        self.readers: dict[StageState, list[Reader]] = {stage: [] for stage in graph.stages}
        self.scans: dict[StageState, ScanNest] = {}
        self.cells: dict[StageState, ScanNest] = {}  # the scan of each stage in a cell
        passed = set(arguments)
        for stage in reversed(graph.in_order()):
            is_read = self.readers[stage] or stage.stored_for or passed.intersection(stage.outputs)
            if isinstance(stage.op, ScanOp):
                self._open_scan(stage, stage.op)
            elif (
                isinstance(stage.op, ComputeOp)
                and (is_read or stage.attached)
                and not stage.inlined
            ):
                self._place(stage)
        for scan in (scan for scan in self.scans.values() if scan.around):
            self._fold(scan)

    def root_of(self, stage: StageState) -> StageState:
        """The outermost stage that this one runs inside, or else itself."""
        while stage.attachment or stage in self.cells:
            stage = stage.attachment.stage if stage.attachment else self.cells[stage].stage
        return stage

    def is_attached(self, stage: StageState) -> bool:
        """Whether it is attached, or else runs in the steps of a scan that is."""
        return bool(stage.attachment or (stage in self.cells and self.cells[stage].around))

    def scope(self, stage: StageState) -> str:
        """The memory that holds a stage's buffer."""
        is_in_attached_scan = self.is_attached(stage) and not stage.attachment
        return "local" if is_in_attached_scan else self.backend.scope(stage)

    def guards_of_use(self, stage: StageState) -> Guards:
        """What holds of a stage's stored axes, at each element that has an effect on a reader."""
        if stage.stored_for or stage.is_update or set(self.arguments).intersection(stage.outputs):
            return ()
        axes = [axis.var for axis in stage.stored_axes]
        return common(on_elements(x.guards, x.indices, axes) for x in self.readers[stage])

    def __repr__(self) -> str:
        lines = []
        for stage in self.graph.in_order():
            if stage.inlined:
                lines.append(f"{stage.name}: inlined")
            elif nest := self.nests.get(stage):
                lines += self._described(nest)
            elif scan := self.scans.get(stage):
                lines.append(f"{stage.name}: at {self._attach_point(stage, scan.around)}")
                lines.append(f"    computes {scan}")
        return "\n".join(lines)

    def _described(self, nest: Nest) -> Iterator[str]:
        yield f"{nest.stage.name}: at {self._attach_point(nest.stage, nest.around)}"
        for reader, indices, *_ in self.readers[nest.stage] if nest.around else ():
            yield f"    {reader.stage.name} reads {reader.in_loops(indices)}"
        yield f"    computes {nest.region}"

    def _attach_point(self, stage: StageState, around: Sequence[Loop]) -> str:
        if not around:
            return "the root"
        parent = stage.attachment.stage if stage.attachment else self.cells[stage].stage
        return f"axis '{around[-1].axis.name}' of '{parent.name}'"

    def _open_scan(self, stage: StageState, op: ScanOp) -> None:
        around = self._loops_around(stage)
        reads: dict[Tensor, list[Access]] = {}
        for reader, access in self._reads(stage, around) if around else ():
            reads.setdefault(reader.tensor, []).append(access)
        scan = self.scans[stage] = ScanNest(self.graph, stage, around, reads)
        cell = self.graph.cell(op)
        self.cells |= dict.fromkeys(cell, scan)
        for step in cell:
            if step.attachment and step.attachment.stage not in cell:
                raise ScheduleError(
                    f"cannot compute '{step.name}' inside '{step.attachment.stage.name}': it is "
                    f"part of each step of scan '{op.name}'. Attach the scan itself."
                )

    def _fold(self, scan: ScanNest) -> None:
        """Give an attached scan its buffers, now that it is known what its cell reads."""
        op, graph, around = scan.op, self.graph, [*scan.around, scan.loop]
        inside = [stage for stage, nest in self.nests.items() if scan.loop in nest.around]
        self.backend.check_scan(scan.stage, inside, self.readers[scan.stage])
        for n, pair in enumerate(zip(op.state_placeholder, op.update, strict=True)):
            state, update = map(graph.producer, pair)
            for stage in (state, update):
                for reader, access in self._reads(stage, around):
                    scan.check_read(reader.nest.stage, stage, access)
            scan.fold(n, self.nests[update], self._reads(state, around))

    def _place(self, stage: StageState) -> None:
        around, backend = self._loops_around(stage), self.backend
        region = self._region(stage, around)
        nest = self.nests[stage] = Nest(
            stage, region, around, backend.ignored_kinds, backend.run_length
        )
        formula = self.formulas[stage] = self.translator.formula(stage)
        backend.check(nest, self.readers[stage])
        if len(around) + len(nest.loops) > MAX_LOOP_DEPTH:
            raise ScheduleError(
                f"the loops of '{stage.name}' nest more than {MAX_LOOP_DEPTH} deep, which is the "
                "limit. Attach it further out."
            )
        terms = [choose(formula.where, x, Literal(0, x.dtype)) for x in formula.sources]
        self._note_reads(nest, [*formula.sources, formula.where], terms, after_reducing=False)
        self._note_reads(
            nest, formula.results, formula.results, after_reducing=bool(formula.totals)
        )

    def _loops_around(self, stage: StageState) -> list[Loop]:
        if stage.attachment and stage.attachment.stage not in self.nests:
            raise ScheduleError(
                f"cannot compute '{stage.name}' inside '{stage.attachment.stage.name}': that is no "
                "longer computed, since merge_online took its place. Attach it to another reader."
            )
        if stage.attachment:
            return self.nests[stage.attachment.stage].down_to(stage.attachment.axis)
        scan = self.cells.get(stage)
        return [*scan.around, scan.loop] if scan else []

    def _region(self, stage: StageState, around: Sequence[Loop]) -> Region:
        if stage.is_update:
            return self.cells[stage].region(stage, self.cells[stage].row)
        if not around:
            return Region.whole(stage.stored_axes)
        # What a block shares must serve all its threads at once.
        running = WITHIN_BLOCK if self.backend.serves_block(stage) else ()
        fixed = {loop.var for loop in around if loop.kind not in running}
        region = infer_region(stage.stored_axes, list(self._accesses(stage, around)), fixed)
        return sliding(stage, region, around[-1]) if stage.slides else region

    def _note_reads(
        self, nest: Nest, values: Sequence[Value], effects: Sequence[Value], after_reducing: bool
    ) -> None:
        """Of the loads in `values`, which count as they do in `effects`."""
        guards = guards_of_use(effects)
        for load in parts(values):
            if isinstance(load, Load):
                tensor = self.translator.tensors[load.buffer]
                reader = Reader(nest, load.indices, after_reducing, guards.get(load, ()), tensor)
                self.readers[self.graph.producer(tensor)].append(reader)

    def _reads(self, producer: StageState, around: Sequence[Loop]) -> list[tuple[Reader, Access]]:
        return list(zip(self.readers[producer], self._accesses(producer, around), strict=True))

    def _accesses(self, producer: StageState, around: Sequence[Loop]) -> Iterator[Access]:
        """Each read of a producer that has these loops around it, in terms of loop variables."""
        loop = around[-1]

        def refuse(why: str) -> NoReturn:
            where = self._attach_point(producer, around)
            raise ScheduleError(f"cannot compute '{producer.name}' at {where}: {why}.")

        for nest, indices, after_reducing, *_ in self.readers[producer]:
            indices = [in_step(index, set(nest.region.axes)) for index in indices]
            if loop in nest.loops:
                outer = nest.loops[: nest.loops.index(loop) + 1]
                if after_reducing and any(x.reduces for x in outer):
                    refuse("it is also read after the reduction. Attach it further out")
                yield nest.in_loops(indices)
            elif loop in nest.around:
                # All of the reader runs inside the loop, so its own schedule does not matter.
                values = dict(zip(nest.region.axes, nest.region.any_element(), strict=True))
                yield [index.substitute(values) for index in indices]
            else:
                refuse(
                    f"'{nest.stage.name}' reads it too, outside that loop. Attach "
                    f"'{nest.stage.name}' there as well, or '{producer.name}' further out"
                )
