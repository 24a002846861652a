"""From placed stages to one program: each stage's loops around its formula, outermost first.

Stages at the root follow each other, producers first. An attached stage goes at the top of the
body of its attach point, with a buffer the size of its region, and each access to it is made
relative to the start of that region:

    for io in range(2):
        B = global_buffer(float32[5])             # holds [4 * io, 4 * io + 4]
        for i in range(5):
            B[i] = A[4 * io + i] * 2.0
        for ii in range(4):
            C[4 * io + ii] = B[ii] + B[ii + 1]    # was B[4 * io + ii] + ...

Afterwards there are no stages or tensors, only loops and buffers, and every element is computed
before it is read. `schedules.lower(s, args, until="assemble")` prints the result.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence, Set

from schedules.errors import ScheduleError
from schedules.lower.build import all_of, assuming, block, holds, rewrite_values, substitution, when
from schedules.lower.ir import (
    Apply,
    Assign,
    Buffer,
    Invoke,
    Literal,
    Load,
    Position,
    Stmt,
    Value,
    parts,
)
from schedules.lower.nest.alignment import padded, swizzled
from schedules.lower.nest.conditions import (
    Guards,
    can_fail,
    common,
    guards_of_use,
    is_safe,
    somewhere,
    split_condition,
    without_identities,
)
from schedules.lower.nest.irregular import DataGuards, data_guards, rises
from schedules.lower.nest.loops import Loop, LoopHooks, first_reduction_loop, necessary, wrap
from schedules.lower.nest.nests import Nest
from schedules.lower.nest.placement import Placement
from schedules.lower.nest.pragmas import auto_unroll, prefetch
from schedules.lower.nest.reductions import Reduction
from schedules.lower.nest.regions import Access
from schedules.lower.nest.scans import ScanNest
from schedules.lower.nest.tensorize import tensorize
from schedules.lower.program import Program
from schedules.state import LoopKind, PrefetchRequest, StageState
from te.arith import ZERO
from te.lang.expr import Axis
from te.lang.foreign import extern_sizes
from te.lang.interleaving import interleaving, term_position
from te.lang.irregular import irregularity
from te.lang.opcodes import TRANSCENDENTALS
from te.lang.shapes import size_variables
from te.lang.tensor import ConstantOp, ExternOp, ScanOp, Tensor


def assemble(placement: Placement) -> Program:
    """The program of placed stages. Those that depend on constants alone run once, at build."""
    graph, arguments, passed = placement.graph, placement.arguments, set(placement.arguments)
    early = graph.constant_stages(passed)
    assembler = _Assembler(placement, early)
    # By whether they belong to `prepare`.
    parts: dict[bool, list[Stmt]] = {True: [], False: []}
    scratch: dict[bool, list[Buffer]] = {True: [], False: []}
    precomputed: list[Buffer] = []
    for stage in graph.in_order():
        nest = placement.nests.get(stage)
        is_whole = isinstance(stage.op, ScanOp | ExternOp) and not stage.attachment
        if is_whole or (nest and not nest.around):
            parts[stage in early].append(assembler.statement(stage))
            roots = {placement.root_of(reader.nest.stage) for reader in placement.readers[stage]}
            outlives = stage in early and (stage.stored_for or not roots <= early)
            buffers = [assembler.buffer(tensor) for tensor in stage.outputs if tensor not in passed]
            (precomputed if outlives else scratch[stage in early]).extend(buffers)
    constants = [op.output(0) for op in graph.declared if isinstance(op, ConstantOp)]
    unused = [tensor.op for tensor in arguments if not graph.find(tensor.op)]
    return Program(
        arguments=tuple(map(assembler.buffer, arguments)),
        constants=tuple((assembler.buffer(tensor), tensor) for tensor in constants),
        precomputed=tuple(precomputed),
        sizes=tuple(size_variables([*graph.declared, *unused])),
        prepare=block(parts[True], scratch[True]),
        body=block(parts[False], scratch[False]),
    )


class _Assembler:
    """Gives each tensor a buffer, and each stage its statement."""

    def __init__(self, placement: Placement, early: Set[StageState]) -> None:
        self.placement, self._early = placement, early
        self.graph, self.nests, self.backend = placement.graph, placement.nests, placement.backend
        self.order = {stage: n for n, stage in enumerate(self.graph.in_order())}
        self._buffers: dict[Tensor, Buffer] = {}
        # A scan's state and its update are both its result.
        self._results = {
            tensor: result
            for op in self.graph.scans()
            for tensor, result in zip(op.state_placeholder + op.update, op.outputs * 2, strict=True)
        }
        self._folded = {x: y for scan in placement.scans.values() for x, y in scan.storage.items()}

    def buffer(self, tensor: Tensor) -> Buffer:
        tensor = self._results.get(tensor, tensor)
        if tensor not in self._buffers:
            stage = self.graph.find(tensor.op)
            if region := self._folded.get(tensor):
                self._buffers[tensor] = Buffer.dense(
                    tensor.name, tensor.dtype, region.shape, "local"
                )
            elif stage in self.nests:
                nest, scope = self.nests[stage], self.placement.scope(stage)
                dense = Buffer.dense(tensor.name, tensor.dtype, nest.region.shape, scope)
                self._buffers[tensor] = padded(dense, nest)
            else:
                extents = stage.stored_extents(tensor) if stage else tensor.extents
                self._buffers[tensor] = Buffer.dense(tensor.name, tensor.dtype, extents)
        return self._buffers[tensor]

    def statement(self, stage: StageState) -> Stmt:
        if isinstance(op := stage.op, ScanOp):
            return self._scan(self.placement.scans[stage])
        if isinstance(op, ExternOp):
            addresses = [Load(x, [ZERO] * len(x.shape)) for x in map(self.buffer, op.arguments)]
            sizes = [Position(var.index) for var in extern_sizes(op)]
            return Invoke(op, (*addresses, *sizes), stage.position)
        loops = self._loops(stage)
        if self.placement.is_attached(stage):
            return self.backend.attached(stage, list(map(self.buffer, stage.outputs)), loops)
        return self.backend.at_root(stage.name, loops)

    def in_one_loop(self, stages: Sequence[StageState], *then: Stmt) -> Stmt:
        """Stages that share a loop, with their scratch, and what follows them there."""
        placed = (x for x in stages if x in self.nests or x in self.placement.scans)
        stages = sorted(placed, key=self.order.__getitem__)
        scratch = self.scratch([stage for stage in stages if not self.is_carried(stage)])
        return block([*map(self.statement, stages), *then], scratch)

    def is_carried(self, stage: StageState) -> bool:
        """Whether its buffer outlives an iteration of its attach point."""
        scan = self.placement.scans.get(stage)
        return bool(scan.stride) if scan else stage.slides

    def scratch(self, stages: Sequence[StageState]) -> list[Buffer]:
        return [self.buffer(x) for stage in stages for x in stage.outputs if x not in self._results]

    def _element(self, tensor: Tensor, indices: Access) -> Load:
        tensor = self._results.get(tensor, tensor)
        nest = self.nests.get(self.graph.producer(tensor))
        region = nest.region if nest else self._folded.get(tensor)
        element = Load(self.buffer(tensor), region.local(indices) if region else indices)
        return swizzled(element, nest.stage) if nest else element

    def _scan(self, scan: ScanNest) -> Stmt:
        """Its steps, after its initial rows unless an earlier iteration has left it a state."""
        cell = self.in_one_loop([x for x in self.graph.cell(scan.op) if not x.attachment])
        guards = necessary(scan.guards) if scan.around else []
        steps = wrap([scan.loop], guards, assuming(cell, scan.guards))
        return steps if scan.stride else block([self.initial_rows(scan), steps])

    def initial_rows(self, scan: ScanNest) -> Stmt:
        """Each is copied from its init by the spatial loops of its update."""
        op, backend, copies = scan.op, self.backend, []
        axis = Axis("row", ZERO, op.start, is_reduction=False)
        rows = Loop(axis, axis.var, op.start, LoopKind.SERIAL)
        for init, update in zip(op.init, op.update, strict=True):
            stage = self.graph.producer(update)
            region = scan.region(stage, op.time.row(rows.index, op.length))
            nest = Nest(stage, region, scan.around, backend.ignored_kinds, backend.run_length)
            source = list(nest.element)
            source[op.time.dimension] = op.time.row(rows.index, op.start)
            target = self._element(update, nest.element)
            copy: Stmt = Assign((target,), (self._element(init, source),))
            copy = wrap([x for x in nest.loops if not x.reduces], nest.spatial_guards, copy)
            copies.append(copy if scan.around else backend.at_root(init.name, copy))
        return wrap([rows], [], block(copies))

    def _loops(self, stage: StageState) -> Stmt:
        nest, formula = self.nests[stage], self.placement.formulas[stage]
        op, translator, hooks = stage.formula, self.placement.translator, _StageHooks(self, nest)
        steps = list(map(substitution, nest.steps))

        def localize(leaf: Value) -> Value:
            for step in steps:
                leaf = step(leaf)
            if isinstance(leaf, Load):
                return self._element(translator.tensors[leaf.buffer], leaf.indices)
            return leaf

        targets = tuple(self._element(tensor, nest.element) for tensor in stage.outputs)
        results = rewrite_values(formula.results, localize)
        if op.reduction is None:
            return wrap(nest.loops, nest.guards, self._assignment(nest, targets, results), hooks)
        reducer = op.reduction.reducer

        def finish(totals: Sequence[Value]) -> list[Value]:
            known = dict(zip(formula.totals, totals, strict=True))
            return rewrite_values(results, lambda leaf: known.get(leaf, leaf))

        *sources, where = rewrite_values([*formula.sources, formula.where], localize)
        identity = translator.translate(op.name, reducer.identity, {})
        counts: Guards = ()
        is_always_safe = False
        chosen = DataGuards()
        is_atomic = self.backend.updates_atomically(nest)
        lanes = [x for x in nest.loops if x.is_side_by_side and x.reduces and not is_atomic]
        if irregularity(op) and (reducer.plain or not lanes):
            tile = {x.var for x in nest.loops if x.kind is LoopKind.VECTORIZED and not x.reduces}
            chosen, where = data_guards(where, tile)
        if not stage.intrinsic:  # which takes a whole tile, whatever counts of it
            sources, where, counts = _with_guards(sources, where, identity, nest)
            is_always_safe = bool(counts) and is_safe(sources, [*counts, *nest.guards])
            counts += self._guards_of_results(nest, results, formula.totals)
        reduction = Reduction(
            op.name,
            targets,
            identity,
            sources,
            where,
            counts,
            combine=functools.partial(translator.combine, reducer),
            sums=reducer.sums,
            finish=None if results == formula.totals else finish,
            hooks=hooks,
            is_always_safe=is_always_safe,
            chosen=chosen,
        )
        if is_atomic:
            return self.backend.atomic_updates(nest, reduction)
        if not reducer.plain and lanes:
            position = localize(Position(term_position(op.reduction)))
            reduction = reduction.interleaved(interleaving(op.reduction), position, translator)
        first = first_reduction_loop(nest.loops)
        inner = {loop.var for loop in nest.loops[first:]}
        guards = [guard for guard in nest.guards if guard.variables.isdisjoint(inner)]
        is_scatter = bool(chosen.guards) and not (stage.intrinsic or can_fail(results))
        if is_scatter and reducer.follows_first and rises(sources[0], identity[0], nest.loops):
            body = reduction.overwritten(nest.loops[first:], nest.guards)
        else:
            body = self.backend.reduce(stage, reduction, nest.loops[first:], nest.guards)
        return wrap(nest.loops[:first], guards, body, hooks)

    def _assignment(self, nest: Nest, targets: Sequence[Load], results: Sequence[Value]) -> Stmt:
        """Of a stage with no reduction. Only maths functions cost enough to be worth skipping."""
        assignment = Assign(tuple(targets), tuple(results))
        if not any(isinstance(x, Apply) and x.op in TRANSCENDENTALS for x in parts(results)):
            return assignment
        counts = necessary(self._guards_of_results(nest, results, ()))
        zeros = Assign(tuple(targets), tuple(Literal(0, x.dtype) for x in targets))
        return when(all_of(map(holds, counts)), assignment, zeros)

    def _guards_of_results(
        self, nest: Nest, results: Sequence[Value], totals: Sequence[Value]
    ) -> Guards:
        """What holds of a stage's tiles, wherever one of their results has an effect."""
        used = guards_of_use(results)
        own = common(used[total] for total in totals if total in used)
        readers = () if can_fail(results) else self.placement.guards_of_use(nest.stage)
        if self.placement.root_of(nest.stage) in self._early:  # it serves calls of every size
            readers = tuple(x for x in readers if x.variables == x.loop_variables)
        tile = {x.var for x in nest.loops if x.kind in (LoopKind.VECTORIZED, LoopKind.UNROLLED)}
        return somewhere([*own, *nest.in_loops(readers)], tile)


def _with_guards(
    sources: Sequence[Value], where: Value, identity: Sequence[Value], nest: Nest
) -> tuple[list[Value], Value, Guards]:
    """A reduction's terms, their condition, and the part of it that can shorten a loop."""
    rolled = {x.var for x in nest.loops if x.reduces and x.kind is LoopKind.SERIAL}
    bare, condition = without_identities(sources, where, identity)
    guards, rest = split_condition(condition, lambda x: not rolled.isdisjoint(x.variables))
    if not guards:
        return list(sources), where, ()
    # A guard on the lanes of a tile marks those past an edge, whose totals may be anything. These
    # lanes must keep theirs, so they keep the condition, and the guard is that of the whole vector.
    lanes = {x.var for x in nest.loops if x.kind is LoopKind.VECTORIZED and not x.reduces}
    by_lane = [holds(x) for x in guards if not lanes.isdisjoint(x.variables)]
    return list(bare), all_of([*by_lane, rest]), somewhere(guards, lanes)


class _StageHooks(LoopHooks):
    """What hangs on a stage's loops: attached stages, prefetches, pragmas and an intrinsic."""

    def __init__(self, assembler: _Assembler, nest: Nest) -> None:
        self.assembler, self.nest, self.stage = assembler, nest, nest.stage

    def has(self, loop: Loop) -> bool:
        return bool(self.stage.attached_at(loop.axis))

    def carries(self, loop: Loop) -> bool:
        return bool(self._sliding_along(loop))

    def inside(self, loop: Loop, body: Stmt) -> Stmt:
        can_prefetch = self.assembler.backend.prefetches and loop.kind is not LoopKind.VECTORIZED
        wanted = self.stage.prefetches if can_prefetch else []
        prefetches = [self._prefetch(loop, x) for x in wanted if x.axis is loop.axis]
        attached = self.stage.attached_at(loop.axis)
        return block([*prefetches, self.assembler.in_one_loop(attached, body)])

    def around(self, loop: Loop, stmt: Stmt) -> Stmt:
        if self.stage.intrinsic and self.stage.intrinsic[0] is loop.axis:
            return tensorize(self.stage, self.nest.loops[self.nest.position(loop.axis) :], stmt)
        steps = self.stage.unroll_limits.get(loop.axis)
        scans = self.assembler.placement.scans
        carried = (scans[x] for x in self._sliding_along(loop) if x in scans)
        stmt = block([*map(self.assembler.initial_rows, carried), stmt])
        if steps:
            stmt = auto_unroll(stmt, steps, self.nest.down_to(loop.axis)[:-1])
        return block([stmt], self.assembler.scratch(self._sliding_along(loop)))

    def _sliding_along(self, loop: Loop) -> list[StageState]:
        return list(filter(self.assembler.is_carried, self.stage.attached_at(loop.axis)))

    def _prefetch(self, loop: Loop, request: PrefetchRequest) -> Stmt:
        placement, tensor = self.assembler.placement, request.tensor
        source = placement.graph.producer(tensor)
        nest = placement.nests.get(source)
        state_of = (x for x in placement.scans.values() if tensor in x.op.state_placeholder)
        if source.inlined or source.attachment or any(x and x.around for x in (nest, *state_of)):
            raise ScheduleError(
                f"cannot prefetch '{tensor.name}' in '{self.stage.name}': it is not stored whole. "
                "Prefetch what it is computed from."
            )
        accesses: list[Access] = [self.nest.element] if source is self.stage else []
        for nest, indices, *_ in placement.readers[source]:
            if nest is self.nest or loop.var in {outer.var for outer in nest.around}:
                accesses.append(nest.in_loops(indices))
        fixed = {x.var for x in self.nest.down_to(loop.axis)}
        return prefetch(self.assembler.buffer(tensor), accesses, fixed, loop.var, request.distance)
