"""Formulas to values of the loop IR, with inlined stages expanded and layouts applied.

With `B[i] = A[i] * 2` inlined, and `A` stored as `(i // 4, i % 4)`:

    B[i + 1] if i < 7 else 0   ->   A[(i + 1) // 4, (i + 1) % 4] * 2 if 6 - i >= 0 else 0

Afterwards every load is from a tensor that is stored. Integer arithmetic on axes has become an
`Index` and each comparison of indices a `Predicate`, which later passes can reason about. An index
that is read from data is bound by a `Let`, and a read that could not be proved in bounds is tested.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from schedules.errors import MAX_INDEX_OPERATIONS, MAX_OPERATIONS, ScheduleError
from schedules.lower import ir
from schedules.lower.build import all_of, apply, choose, holds, is_zero
from schedules.lower.ir import Value
from schedules.state import Graph, StageState
from te.arith import Index, Var
from te.lang import dtypes
from te.lang.expr import Axis, Call, Const, Expr, Op, Size, nodes
from te.lang.indexing import Unknown, as_index, difference, exact_index, unknowns
from te.lang.irregular import read_fault
from te.lang.reductions import Pick, Reducer
from te.lang.tensor import Read, Safety, Tensor
from te.walk import Recursion, each, unwind


@dataclass
class Formula:
    """A stage's values over its root axes. `results` read the reduction from `totals`."""

    results: list[Value]
    totals: list[Value] = field(default_factory=list)
    sources: list[Value] = field(default_factory=list)
    where: Value = ir.TRUE


@dataclass
class _Frame:
    """One use of a formula: where its axes are, and the parts translated so far."""

    name: str
    axes: Mapping[Var, Index]
    done: dict[Expr, Value] = field(default_factory=dict)
    accumulates: bool = False


class Translator:
    """Reads become loads from `whole(tensor)`, a buffer of the tensor's entire stored shape."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._buffers: dict[Tensor, ir.Buffer] = {}
        self.tensors: dict[ir.Buffer, Tensor] = {}
        # For each load, the reads that have come to it.
        self.origins: dict[Value, set[Read]] = defaultdict(set)
        self._elements: dict[tuple[Tensor, tuple[Index, ...]], Value] = {}
        self._stage_name = ""
        self._work = 0

    def whole(self, tensor: Tensor) -> ir.Buffer:
        if tensor not in self._buffers:
            extents = self._graph.producer(tensor).stored_extents(tensor)
            self._buffers[tensor] = ir.Buffer.dense(tensor.name, tensor.dtype, extents)
            self.tensors[self._buffers[tensor]] = tensor
        return self._buffers[tensor]

    def formula(self, stage: StageState) -> Formula:
        """What a stage stores. In the padding of its layout, that is 0."""
        op = stage.formula
        axes: dict[Var, Index] = {}
        is_element: Value = ir.TRUE
        if stage.layout:
            element, tests = stage.layout.logical([axis.var.index for axis in stage.stored_axes])
            axes = dict(zip((axis.var for axis in op.axis), element, strict=True))
            is_element = all_of(map(holds, tests))
        formula = Formula([])
        given: dict[Expr, Value] = {}
        if (reduction := op.reduction) is not None:
            *formula.sources, where = self.translate(op.name, reduction.operands, axes)
            formula.where = choose(is_element, where, ir.FALSE)
            formula.totals = [Value(source.dtype) for source in reduction.sources]
            given = {x: formula.totals[x.position] for x in nodes(op.body) if isinstance(x, Pick)}
            given[reduction] = formula.totals[0]
        results = self.translate(op.name, op.body, axes, given)
        formula.results = [choose(is_element, x, ir.Literal(0, x.dtype)) for x in results]
        return formula

    def translate(
        self,
        name: str,
        formulas: Sequence[Expr],
        axes: Mapping[Var, Index],
        given: Mapping[Expr, Value] | None = None,
    ) -> list[Value]:
        """The values of stage `name`'s formulas, in which the `given` parts are already known."""
        self._elements, self._stage_name, self._work = {}, name, 0
        frame = _Frame(name, axes, dict(given or {}))
        return unwind(each(self._value(formula, frame) for formula in formulas))

    def combine(
        self, reducer: Reducer, totals: Sequence[Value], terms: Sequence[Value]
    ) -> list[Value]:
        """One step of a reduction, whose additions may fuse the products that they take."""
        reducer = reducer.plain or reducer
        given = zip(reducer.left + reducer.right, [*totals, *terms], strict=True)
        frame = _Frame(reducer.name, {}, dict(given), accumulates=True)
        return unwind(each(self._value(formula, frame) for formula in reducer.combined))

    def _value(self, node: Expr, frame: _Frame) -> Recursion[Value]:
        if node not in frame.done:
            frame.done[node] = yield from self._translate(node, frame)
        return frame.done[node]

    def _translate(self, node: Expr, frame: _Frame) -> Recursion[Value]:
        if isinstance(node, Const):
            return ir.Literal(node.value, node.dtype)
        if isinstance(node, Read):
            return (yield from self._read(node, frame))
        assert isinstance(node, Call | Axis | Size)
        if node.dtype == dtypes.INDEX and not node.reads_data and (index := exact_index(node)):
            return ir.Position(self._index(index, frame.axes))
        assert isinstance(node, Call)
        if gap := difference(node):
            gap = self._index(gap, frame.axes)
            if node.op in (Op.LT, Op.LE):
                return holds(gap - int(node.op is Op.LT))
            return is_zero(gap) if node.op is Op.EQ else apply(Op.NOT, "bool", is_zero(gap))
        operands = yield from each(self._value(operand, frame) for operand in node.operands)
        if node.op is Op.SELECT and any(branch.needs_guard for branch in node.operands[1:]):
            return choose(*operands)
        fuses = node.fuses or (frame.accumulates and node.op in (Op.ADD, Op.SUB))
        return apply(node.op, node.dtype, *operands, fuses=fuses)

    def _read(self, read: Read, frame: _Frame) -> Recursion[Value]:
        tensor, declared = read.tensor, [as_index(index) for index in read.operands]
        data: dict[Unknown, ir.DataVar] = {
            var: ir.DataVar("index", var.first, var.last) for var in unknowns(declared)
        }
        axes = dict(frame.axes)
        axes.update((var, new.index) for var, new in data.items())
        indices = tuple(self._index(index, axes) for index in declared)
        value = yield from self._element(tensor, indices)
        if not self._graph.producer(tensor).inlined:
            self.origins[value].add(read)
        if read.safety is Safety.CHECKED:
            inside = all_of(map(holds, read.limits(indices)))
            failure = ir.Fail(read_fault(frame.name, tensor), tensor.dtype)
            value = choose(inside, value, failure)
        if read.deferred:
            # A stage of a scan may be asked for more rows than are needed. Those are never used.
            is_late = all_of(holds(read.limits(indices)[n]) for n in read.deferred)
            value = choose(is_late, value, ir.Literal(0, tensor.dtype))
        for var, new in data.items():
            bound = yield self._value(var.expr, frame)
            if bound.dtype != dtypes.INDEX:
                bound = apply(Op.CAST, dtypes.INDEX, bound)
            value = ir.Let(new, bound, value)
        return value

    def _element(self, tensor: Tensor, indices: tuple[Index, ...]) -> Recursion[Value]:
        if (tensor, indices) not in self._elements:
            stage = self._graph.producer(tensor)
            if stage.inlined:
                op = stage.formula
                axes = dict(zip((axis.var for axis in op.axis), indices, strict=True))
                frame = _Frame(op.name, axes)
                value = yield self._value(op.body[tensor.value_index], frame)
                self._work += len(frame.done)
                if self._work > MAX_OPERATIONS:
                    self._refuse(f"a formula of more than {MAX_OPERATIONS:,} operations")
            else:
                layout = stage.layout_of(tensor)
                value = ir.Load(self.whole(tensor), layout.stored(indices) if layout else indices)
            self._elements[tensor, indices] = value
        return self._elements[tensor, indices]

    def _index(self, index: Index, axes: Mapping[Var, Index]) -> Index:
        index = index.substitute(axes)
        if index.nodes > MAX_INDEX_OPERATIONS:
            self._refuse(f"an index of more than {MAX_INDEX_OPERATIONS:,} operations")
        return index

    def _refuse(self, what: str) -> NoReturn:
        raise ScheduleError(
            f"inlining into '{self._stage_name}' makes {what}, which is the limit. "
            "Leave some of its producers at the root, or use compute_at."
        )
