"""From a schedule to one program: place each stage, then write its loops around its formula."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from schedules.errors import MAX_LOOP_DEPTH, ScheduleError
from schedules.lower import ir
from schedules.lower.build import all_of, block, choose, holds, rewrite_values, substitution
from schedules.lower.hints import auto_unroll, prefetch
from schedules.lower.ir import Assign, Buffer, Literal, Load, Program, Stmt, Value
from schedules.lower.nests import Loop, Nest, wrap
from schedules.lower.reductions import Reduction, first_reduction_loop
from schedules.lower.translate import Translator
from schedules.lower.windows import Access, Window, infer_window
from schedules.state import Graph, LoopKind, StageState
from te.arith import ONE, Index, Var
from te.expr import Expr, Pick, nodes
from te.shapes import size_variables
from te.tensor import ComputeOp, ConstantOp, PlaceholderOp, Tensor


@dataclass
class _Formula:
    """A stage's values over its root axes. `results` read the reduction from `totals`."""

    results: list[Value]
    totals: list[Value] = field(default_factory=list)
    sources: list[Value] = field(default_factory=list)
    where: Value = ir.TRUE


@dataclass
class _Reader:
    stage: StageState
    indices: Access
    after_reducing: bool


def assemble(graph: Graph, arguments: Sequence[Tensor]) -> Program:
    return _Assembler(graph, arguments).program()


class _Assembler:
    def __init__(self, graph: Graph, arguments: Sequence[Tensor]) -> None:
        self.graph = graph
        self.arguments = arguments
        self.translator = Translator(graph)
        self.stages = graph.in_order()
        self.order = {stage: n for n, stage in enumerate(self.stages)}
        self.readers: dict[StageState, list[_Reader]] = {stage: [] for stage in self.stages}
        self.formulas: dict[StageState, _Formula] = {}
        self.nests: dict[StageState, Nest] = {}
        self.around: dict[StageState, list[Loop]] = {}  # the loops that a stage is inside
        self.roots: dict[StageState, StageState] = {}
        self.buffers: dict[Tensor, Buffer] = {}

    def program(self) -> Program:
        passed = set(self.arguments)
        for stage in reversed(self.stages):
            wanted = self.readers[stage] or passed.intersection(stage.outputs)
            if isinstance(stage.op, ComputeOp) and not stage.inlined and (wanted or stage.guests):
                self._place(stage)

        constants = [stage for stage in self.graph.stages if isinstance(stage.op, ConstantOp)]
        early = self._constant_stages(passed)
        parts: dict[bool, list[Stmt]] = {True: [], False: []}
        scratch: dict[bool, list[Buffer]] = {True: [], False: []}
        precomputed = []
        for stage in self.stages:
            if stage in self.nests and not stage.attachment:
                parts[stage in early].append(self._statement(stage))
                buffers = [self._buffer(x) for x in stage.outputs if x not in passed]
                if stage in early and any(
                    self.roots[x.stage] not in early for x in self.readers[stage]
                ):
                    precomputed += buffers
                else:
                    scratch[stage in early] += buffers
        unused = [x.op for x in self.arguments if not self.graph.find(x.op)]
        return Program(
            arguments=tuple(map(self._buffer, self.arguments)),
            constants=tuple((self._buffer(x.outputs[0]), x.outputs[0]) for x in constants),
            precomputed=tuple(precomputed),
            sizes=tuple(size_variables([*self.graph.declared, *unused])),
            prepare=block(parts[True], scratch[True]),
            body=block(parts[False], scratch[False]),
        )

    def _constant_stages(self, passed: set[Tensor]) -> set[StageState]:
        """The stages that are the same at every call."""
        found: set[StageState] = set()
        for stage in self.stages:
            if isinstance(stage.op, PlaceholderOp) or passed.intersection(stage.outputs):
                continue
            symbolic = any(extent.terms for extent in stage.stored_extents(stage.outputs[0]))
            if found.issuperset(self.graph.inputs(stage)) and not (
                symbolic or size_variables([stage.op])
            ):
                found.add(stage)
        return found

    # Placing stages, consumers first.

    def _place(self, stage: StageState) -> None:
        self.around[stage], self.roots[stage] = [], stage
        window = Window.whole(stage.stored_axes)
        if stage.attachment:
            host, axis = stage.attachment
            if host not in self.nests:
                raise ScheduleError(
                    f"cannot compute '{stage.name}' inside '{host.name}': that no longer reads it."
                )
            outer = self.nests[host].loops[: self.nests[host].position(axis) + 1]
            self.around[stage], self.roots[stage] = self.around[host] + outer, self.roots[host]
            accesses = list(self._accesses(stage, outer[-1]))
            window = infer_window(stage.stored_axes, accesses, {x.var for x in self.around[stage]})
        nest = self.nests[stage] = Nest(stage, window)
        if len(self.around[stage]) + len(nest.loops) > MAX_LOOP_DEPTH:
            raise ScheduleError(
                f"the loops of '{stage.name}' nest more than {MAX_LOOP_DEPTH} deep, which is the "
                "limit. Attach it further out."
            )
        formula = self.formulas[stage] = self._translate(stage)
        for values, is_late in (
            (formula.results, True),
            ([*formula.sources, formula.where], False),
        ):
            for load in ir.parts(values):
                if isinstance(load, Load) and (tensor := self.translator.tensors.get(load.buffer)):
                    reader = _Reader(stage, load.indices, is_late and bool(formula.totals))
                    self.readers[self.graph.producer(tensor)].append(reader)

    def _accesses(self, producer: StageState, loop: Loop) -> Iterator[Access]:
        """Each read of `producer`, which is computed in `loop`, in terms of loop variables."""
        assert producer.attachment
        host, axis = producer.attachment
        where = f"cannot compute '{producer.name}' at axis '{axis.name}' of '{host.name}'"
        for reader in self.readers[producer]:
            nest = self.nests[reader.stage]
            if loop in nest.loops:
                if reader.after_reducing and any(
                    x.reduces for x in nest.loops[: nest.loops.index(loop) + 1]
                ):
                    raise ScheduleError(
                        f"{where}: it is also read after the reduction. Attach it further out."
                    )
                values = nest.values
            elif loop in self.around[reader.stage]:
                # All of the reader runs inside the loop, so its own schedule does not matter.
                values = dict(zip(nest.window.axes, nest.window.any_element(), strict=True))
            else:
                raise ScheduleError(
                    f"{where}: '{reader.stage.name}' reads it too, outside that loop. Attach "
                    f"'{reader.stage.name}' there as well, or '{producer.name}' further out."
                )
            yield [index.substitute(values) for index in reader.indices]

    def _translate(self, stage: StageState) -> _Formula:
        op = stage.formula
        axes: dict[Var, Index] = {}
        is_element: Value = ir.TRUE
        if stage.layout:
            element, tests = stage.layout.logical([axis.var.index for axis in stage.stored_axes])
            axes = dict(zip((axis.var for axis in op.axis), element, strict=True))
            is_element = all_of(map(holds, tests))
        formula = _Formula([])
        given: dict[Expr, Value] = {}
        if (reduction := op.reduction) is not None:
            *formula.sources, where = self.translator.translate(op.name, reduction.operands, axes)
            formula.where = choose(is_element, where, ir.FALSE)
            formula.totals = [Value(source.dtype) for source in reduction.sources]
            given = {x: formula.totals[x.position] for x in nodes(op.body) if isinstance(x, Pick)}
            given[reduction] = formula.totals[0]
        results = self.translator.translate(op.name, op.body, axes, given)
        formula.results = [choose(is_element, x, Literal(0, x.dtype)) for x in results]
        return formula

    # Writing statements, from the outside in.

    def _buffer(self, tensor: Tensor) -> Buffer:
        if tensor not in self.buffers:
            stage = self.graph.find(tensor.op)
            if stage in self.nests:
                shape = self.nests[stage].window.shape
                buffer = _aligned(
                    Buffer.dense(tensor.name, tensor.dtype, shape, stage.scope), self.nests[stage]
                )
            elif stage:
                buffer = self.translator.whole(tensor)
            else:
                buffer = Buffer.dense(tensor.name, tensor.dtype, tensor.extents)
            self.buffers[tensor] = buffer
        return self.buffers[tensor]

    def _element(self, tensor: Tensor, indices: Access) -> Load:
        nest = self.nests.get(self.graph.producer(tensor))
        return Load(self._buffer(tensor), nest.window.local(indices) if nest else indices)

    def _statement(self, stage: StageState) -> Stmt:
        nest, formula = self.nests[stage], self.formulas[stage]
        op = stage.formula
        in_loops = substitution(nest.values)

        def localize(leaf: Value) -> Value:
            leaf = in_loops(leaf)
            if isinstance(leaf, Load):
                return self._element(self.translator.tensors[leaf.buffer], leaf.indices)
            return leaf

        def decorate(loop: Loop, body: Stmt) -> Stmt:
            guests = [
                x for x, axis in stage.guests.items() if axis is loop.axis and x in self.nests
            ]
            guests.sort(key=self.order.__getitem__)
            hints = [
                self._prefetch(nest, loop, x.tensor, x.distance)
                for x in stage.prefetches
                if x.axis is loop.axis and loop.kind is not LoopKind.VECTORIZED
            ]
            buffers = [self._buffer(tensor) for guest in guests for tensor in guest.outputs]
            return block([*hints, *map(self._statement, guests), body], buffers)

        targets = tuple(self._element(tensor, nest.element) for tensor in stage.outputs)
        results = rewrite_values(formula.results, localize)
        loops, guards = nest.loops, nest.guards
        body: Stmt = Assign(targets, tuple(results))
        if op.reduction is not None:
            reducer = op.reduction.reducer

            def pure(formulas: Sequence[Expr], arguments: Sequence[Value]) -> list[Value]:
                given: dict[Expr, Value] = dict(
                    zip(reducer.left + reducer.right, arguments, strict=False)
                )
                return self.translator.translate(op.name, formulas, {}, given)

            def finish(totals: Sequence[Value]) -> list[Value]:
                known = dict(zip(formula.totals, totals, strict=True))
                return rewrite_values(results, lambda leaf: known.get(leaf, leaf))

            *sources, where = rewrite_values([*formula.sources, formula.where], localize)
            reduction = Reduction(
                op.name,
                targets,
                pure(reducer.identity, []),
                sources,
                where,
                combine=lambda left, right: pure(reducer.combined, [*left, *right]),
                finish=None if results == formula.totals else finish,
                decorate=decorate,
            )
            first = first_reduction_loop(loops)
            body = reduction.statement(loops[first:], guards)
            inner = {loop.var for loop in loops[first:]}
            loops, guards = (
                loops[:first],
                [guard for guard in guards if not guard.variables & inner],
            )
        statement = wrap(loops, guards, body, decorate)
        for axis, steps in stage.unroll_limits.items():
            statement = auto_unroll(
                statement, [x.var for x in nest.loops[nest.position(axis) :]], steps
            )
        return statement

    def _prefetch(self, nest: Nest, loop: Loop, tensor: Tensor, distance: int) -> Stmt:
        source = self.graph.producer(tensor)
        if source.inlined or source.attachment:
            raise ScheduleError(
                f"cannot prefetch '{tensor.name}' in '{nest.stage.name}': it is not stored whole. "
                "Prefetch what it is computed from."
            )
        accesses = []
        for reader in self.readers[source]:
            other = self.nests[reader.stage]
            if other is nest or loop.var in {x.var for x in self.around[reader.stage]}:
                accesses.append([index.substitute(other.values) for index in reader.indices])
        fixed = {
            x.var for x in self.around[nest.stage] + nest.loops[: nest.position(loop.axis) + 1]
        }
        return prefetch(self._buffer(tensor), accesses, fixed, loop.var, distance)


def _aligned(buffer: Buffer, nest: Nest) -> Buffer:
    """The buffer with the strides that `storage_align` asks for."""
    wanted = {axis.var.index: pair for axis, pair in nest.stage.alignments.items()}
    if not wanted:
        return buffer
    strides, stride = [], ONE
    for coordinate, extent in reversed(
        list(zip(nest.window.coordinates, buffer.shape, strict=True))
    ):
        factor, offset = wanted.get(coordinate, (1, 0))
        strides.append(stride + (offset - stride) % factor)
        stride = strides[-1] * extent
    return replace(buffer, strides=tuple(reversed(strides)))
