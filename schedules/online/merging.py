"""The formulas of an online merge.

The stage's formula is expanded through every stage that depends on the maximum. Each sum that is
met on the way leaves a stage of partial sums, and a `Total` in its own place. One reduction over
the blocks then gives all the totals.

Rescaling changes roundings and nothing else, which takes care at the edges:

- A block whose scores are all -inf has powers of 0. A whole row of them is NaN, as declared.
- A sum of no terms is 0, whatever factor has moved out of it.
- Masked terms are skipped, but `0 * V[k]` is NaN if `V[k]` is not finite. So one pass finds the
  first and the last such `k`, and a result that has skipped either is NaN.
- If a dtype is asked for the weights, the formula's own roundings to 16 bits give way to that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn

import numpy as np

from schedules import dataflow
from schedules.errors import ScheduleError
from schedules.online.masks import Limit, Masked, all_of, conjuncts, is_among, limits_of, unmasked
from schedules.online.terms import Factor, Term, Total, is_rounded, term_of, unrounded, widened
from schedules.online.weights import Pieces, is_widened
from schedules.state import Graph, StageState
from te.arith import ONE, ZERO, Index, ceil_div, maximum, minimum
from te.lang import dtypes
from te.lang.expr import TRUE, Axis, Const, Expr, Op, call, from_index, nodes, rewrite, select
from te.lang.indexing import exact_index
from te.lang.reductions import Reduce, Reducer, ReducerOperand, plain_reducer
from te.lang.sharing import merged
from te.lang.tensor import ComputeOp, Read, Safety, Tensor
from te.walk import postorder

_MOST_DEPENDENTS = 32  # stages between the maximum and the result


def nearest_maximum(graph: Graph, stage: StageState) -> StageState | None:
    """The last of the stages before this one that is just a maximum of floats along one axis."""
    for source in reversed(postorder(graph.inputs(stage), graph.inputs)):
        match source.op:
            case ComputeOp(body=(Reduce(axes=[_]) as reduction,)) if _is_plain(reduction, Op.MAX):
                return source
    return None


def merge_online(
    graph: Graph, stage: StageState, block: int, weights: str | None = None
) -> list[StageState]:
    """Rewrite the stage, and return the new ones that hold a block each, producers first."""
    dataflow.check_reduction_can_move(stage, "merge", "merge_online")
    merger = _Merger(graph, stage, block, weights)
    formula = merger.formula()
    added = {op: graph.add(op) for op in merger.new}
    graph.set_formula(stage, formula)
    dataflow.replace_reduction_loops(stage, [merger.blocks])
    return [added[op] for op in merger.partials]


class _Merger:
    """All formulas here are over the stage's own axes, and over `k` for the whole row."""

    def __init__(self, graph: Graph, stage: StageState, block: int, weights: str | None) -> None:
        self.graph, self.op, self.weights = graph, stage.formula, weights
        if (found := nearest_maximum(graph, stage)) is None:
            self._refuse("it depends on no maximum of floats along one axis")
        self.maximum, self.dependents = found, self._dependents(stage, found)
        [axis] = found.formula.reduce_axis
        self.dtype = dtypes.accumulator(found.outputs[0].dtype)
        self.block = min(block, axis.extent.value or block)
        allowed = [self.dtype, *dtypes.HALVES] if self.dtype == "float32" else [self.dtype]
        if weights is not None and weights not in allowed:
            self._refuse(f"its weights can be {' or '.join(allowed)}, and not {weights!r}")
        self.k = Axis(axis.name, ZERO, axis.extent, is_reduction=True)
        count = ceil_div(axis.extent, self.block)
        self.blocks = Axis(f"{axis.name}o", ZERO, count, is_reduction=True)
        self.within = Axis(f"{axis.name}i", ZERO, Index.of(self.block), is_reduction=True)
        self.is_ragged = count * self.block != axis.extent

        self.new: list[ComputeOp] = []
        self.partials: list[ComputeOp] = []
        self.largest = Total(found.name, self.dtype)
        self.sources: dict[Total, Expr] = {}  # each total's partial result
        self.limits: list[Sequence[Limit]] = []  # beyond which each of those has no terms
        self.scores: Masked
        self.power: Callable[[Expr], Expr] | None = None
        self._powers: Expr
        self._tests: dict[Expr, Expr] = {}
        self._elements: dict[tuple[Tensor, tuple[object, ...]], Expr] = {}

    def formula(self) -> ComputeOp:
        body = self._expanded(self.op, self.op.body, {})
        if self.power is None:
            self._refuse(f"it depends on no sum of exp(x - {self.maximum.name})")
        first, *others = self.limits
        common = [x for x in first if all(x in other for other in others)]
        ends = (self.blocks * self.block + (0 if x.is_last else self.block - 1) for x in common)
        is_needed = all_of(map(self._holds, common, ends))
        reducer = _rescaling(self.power, len(self.sources) - 1, self.dtype)
        reduction = Reduce(reducer, list(self.sources.values()), [self.blocks], is_needed)
        totals = dict[Expr, Expr](zip(self.sources, reduction.results(), strict=True))
        return ComputeOp(
            self.op.name, self.op.axis, merged(rewrite(body, lambda x, _: totals.get(x)))
        )

    def _dependents(self, stage: StageState, maximum: StageState) -> set[StageState]:
        found = {maximum}
        for other in postorder([stage], self.graph.inputs):
            if other is maximum or not found.isdisjoint(self.graph.inputs(other)):
                found.add(other)
                if not isinstance(other.op, ComputeOp) or other.op.needs_a_scan:
                    self._refuse(f"'{other.name}' is an extern, or part of a scan")
                if other.attached or (other.attachment and other is not stage):
                    self._refuse(f"'{other.name}' shares a loop nest. Call merge_online first")
        if len(found) > _MOST_DEPENDENTS:
            self._refuse(f"more than {_MOST_DEPENDENTS} stages lie between it and '{maximum.name}'")
        return found

    def _expanded(
        self,
        op: ComputeOp,
        roots: Sequence[Expr],
        values: Mapping[Axis, Expr],
        guarded: bool = False,
    ) -> list[Expr]:
        """Parts of a formula, with totals in place of all that they read of the maximum."""
        if op.reduction is not None:
            if len(op.reduce_axis) != 1 or op.reduce_axis[0].extent != self.k.extent:
                self._refuse(f"'{op.name}' and '{self.maximum.name}' reduce over unlike axes")
            [axis] = op.reduce_axis
            start = axis.start
            values = {**values, axis: self.k if start == ZERO else self.k + from_index(start)}

        def replace(node: Expr, operands: list[Expr]) -> Expr | None:
            if isinstance(node, Reduce):
                return self._sum(op.name, node.with_operands(operands))
            if isinstance(node, Read) and self.graph.producer(node.tensor) in self.dependents:
                return self._element(Read(node.tensor, operands, node.safety))
            return None

        return rewrite(dataflow.substitute(roots, values, guarded), replace)

    def _element(self, read: Read) -> Expr:
        stage, indices = self.graph.producer(read.tensor), tuple(map(exact_index, read.operands))
        op, is_whole = stage.formula, stage.formula.reduction is not None
        if read.safety is Safety.CHECKED or None in indices:
            self._refuse(f"'{op.name}' is read at an index that depends on data")
        if is_whole and (read.needs_guard or self.k in set(nodes(read.operands))):
            self._refuse(f"'{op.name}' is not read at one fixed place for the whole of a row")
        if (key := (read.tensor, indices)) not in self._elements:
            values = dict(zip(op.axis, read.operands, strict=True))
            if stage is self.maximum:
                self._elements[key] = self._maximum(op, values)
            else:
                root = op.body[read.tensor.value_index]
                [self._elements[key]] = self._expanded(op, [root], values, read.needs_guard)
        return self._elements[key]

    def _maximum(self, op: ComputeOp, values: Mapping[Axis, Expr]) -> Expr:
        if self.sources:
            self._refuse(f"each of its elements reads '{op.name}' at more than one place")
        score, where = self._expanded(op, op.body[0].operands, values)
        score, masks = unmasked(widened(score), self.graph)
        self.scores = Masked(score, conjuncts(where) + masks)
        self._add_partial(self.largest, Op.MAX, score, self.scores.masks, [self.within])
        self.limits.append(limits_of(self.scores.masks, self.k))
        return self.largest.astype(op.body[0].dtype)

    def _sum(self, name: str, reduction: Expr) -> Expr:
        """What a sum comes to, given the totals."""
        assert isinstance(reduction, Reduce)
        is_sum = _is_plain(reduction, Op.ADD) and reduction.dtype == self.dtype
        source = reduction.sources[0]
        exact = unrounded(source) if self.weights else source
        term = is_sum and term_of(exact, reduction.where, self.largest, self.k)
        if not term:
            self._refuse(
                f"'{name}' is not a {self.dtype} sum of products with exp(x - {self.maximum.name})"
            )
        score, zeroing = unmasked(term.score, self.graph)
        masks = [x for x in term.layers if isinstance(x, Expr)]
        own, its = masks + zeroing, self.scores.masks
        is_masked_alike = all(is_among(x, own) and is_among(x, its) for x in own + its)
        if not (is_among(score, [self.scores.value]) and is_masked_alike):
            self._refuse(f"'{self.maximum.name}' is not the maximum of just the scores in '{name}'")

        total = Total(name, self.dtype)
        pieces = self._pieces(source, term)
        skips_nan = self._add_partial_sum(total, term, zeroing, pieces)
        result: Expr = total * (1 / pieces.scale) if pieces and pieces.scale != 1 else total
        result = select(self.largest == -math.inf, math.nan, result)
        is_tested = False
        for layer in reversed(term.layers):
            if isinstance(layer, Factor) and layer.is_outer:
                result, is_tested = layer.applied_to(result), False
            elif isinstance(layer, Expr):
                # With no term that passes, the total is 0, or NaN from a factor outside the mask.
                result = result if is_tested else select(self._any(name, masks), result, total)
                masks, is_tested = masks[:-1], True
        if self.k.extent.low <= 0:
            result = select(from_index(self.k.extent) > 0, result, 0)
        return result if skips_nan is None else select(skips_nan, math.nan, result)

    def _pieces(self, source: Expr, term: Term) -> Pieces | None:
        """Those of its weights, if they are to have 16 bits, as their one other factor has."""
        inner = [x for x in term.layers if isinstance(x, Factor) and not x.is_outer]
        if self.weights not in dtypes.HALVES or [x.operation.op for x in inner] != [Op.MUL]:
            return None
        assert self.weights
        if not is_widened(inner[0].other, self.weights, self.graph):
            return None
        rounds = is_rounded(source, self.weights, self.k)
        return Pieces.for_results(self.weights, rounds, self.op.body)

    def _add_partial_sum(
        self, total: Total, term: Term, zeroing: list[Expr], pieces: Pieces | None
    ) -> Expr | None:
        """Returns where the terms that it skips would have made the sum NaN, if they can.

        The masks outside all of a term's factors drop it. Those inside all of them, with `zeroing`,
        only make its power 0.
        """
        layers = [x for x in term.layers if isinstance(x, Expr) or not x.is_outer] + zeroing
        factors = [n for n, x in enumerate(layers) if isinstance(x, Factor)]
        first, last = (factors[0], factors[-1]) if factors else (len(layers), len(layers))
        dropping = [x for x in layers[:first] if isinstance(x, Expr)]
        value, zero = self._powers_of(term), Const(0, self.dtype)
        dropped: Expr = zero
        axes = [self.within]
        if pieces:
            piece = Axis("piece", ZERO, Index.of(pieces.number), is_reduction=True)
            axes = [piece] * (pieces.number > 1) + axes
            weights = self._stage("weights.rf", pieces.of(value, piece), [self.blocks], axes)
            value = weights.astype(self.dtype)
        for n, layer in reversed(list(enumerate(layers))[first:]):
            if isinstance(layer, Factor):
                value, dropped = layer.applied_to(value), layer.applied_to(dropped)
            elif n < last:
                value = select(layer, value, zero)

        is_nan = all_of([*dropping, call(Op.ISNAN, dropped)])
        limits = limits_of((x for x in layers[last:] if isinstance(x, Expr)), self.k)
        # The search for NaN pays only if many results share it.
        searched = {x.var for x in nodes([is_nan]) if isinstance(x, Axis)}
        is_shared = any(x.place.loop_variables - searched for x in limits)
        limits = limits if is_shared and last - first < len(factors) else []
        skipping = [self._holds(x, self.k) for x in limits]
        # A plain product takes the terms whose powers are 0, unless it can skip their whole block.
        tested = dropping if self.weights else [*dropping, *skipping]
        self._add_partial(total, Op.ADD, value, tested, axes)
        self.limits.append(limits_of([*dropping, *skipping], self.k))
        return self._skips(total.name, is_nan, limits) if limits else None

    def _powers_of(self, term: Term) -> Expr:
        """A read of the powers within a block. They are 0 where the maximum's masks fail."""
        if self.power is None:
            self.power = term.power
            floor = float(np.finfo(dtypes.to_numpy(self.dtype)).min)
            gap = self.scores.value - call(Op.MAX, self.sources[self.largest], floor)
            powers, counts = self._in_block(term.power(gap), self.scores.masks)
            powers = powers if counts is TRUE else select(counts, powers, 0)
            self._powers = self._stage("powers.rf", powers, [self.blocks], [self.within])
        elif not is_among(term.power(self.largest), [self.power(self.largest)]):
            self._refuse("its sums take different powers of the scores")
        return self._powers

    def _add_partial(
        self, total: Total, op: Op, term: Expr, masks: Sequence[Expr], axes: Sequence[Axis]
    ) -> None:
        term, where = self._in_block(term, masks)
        reduction = Reduce(plain_reducer(op, self.dtype), [term], axes, where)
        self.sources[total] = self._stage(f"{total.name}.rf", reduction, [self.blocks])

    def _in_block(self, value: Expr, masks: Sequence[Expr]) -> list[Expr]:
        """A value and its condition, over `blocks` and `within` in place of `k`."""
        inside = [self.k < from_index(self.k.extent)] if self.is_ragged else []
        place = {self.k: self.blocks * self.block + self.within}
        value, *tests = dataflow.substitute([value, *inside, *masks], place, self.is_ragged)
        return [value, all_of(tests)]

    def _any(self, name: str, masks: Sequence[Expr]) -> Expr:
        """Whether a row has any term that passes these masks."""
        test = all_of(masks)
        if not (known := [x for x in self._tests if is_among(test, [x])]):
            reduction = Reduce(plain_reducer(Op.MAX, "bool"), [TRUE], [self.k], test)
            self._tests[test] = self._stage(f"{name}.any", reduction)
        return self._tests[known[0] if known else test]

    def _skips(self, name: str, is_nan: Expr, limits: Sequence[Limit]) -> Expr:
        """Whether some term that `is_nan` lies beyond one of the limits."""
        dtype = "int32" if self.k.extent.high < 2**31 else dtypes.INDEX
        is_safe = []
        for is_last in dict.fromkeys(x.is_last for x in limits):
            reducer = plain_reducer(Op.MAX if is_last else Op.MIN, dtype)
            search = Reduce(reducer, [self.k.astype(dtype)], [self.k], is_nan)
            end = self._stage(f"{name}.{'last' if is_last else 'first'}_nan", search)
            for limit in (x for x in limits if x.is_last == is_last):
                place = maximum(minimum(limit.place, self.k.extent), -ONE)
                is_safe.append(limit.admits(end, self._formula(place).astype(dtype)))
        return ~all_of(is_safe)

    def _holds(self, limit: Limit, k: Expr) -> Expr:
        return limit.admits(k, self._formula(limit.place))

    def _formula(self, index: Index) -> Expr:
        return from_index(index, {axis.var: axis for axis in self.op.axis})

    def _stage(
        self, name: str, value: Expr, before: Sequence[Axis] = (), after: Sequence[Axis] = ()
    ) -> Expr:
        """A read of a new stage that holds a value, over only the axes that it depends on."""
        used = set(nodes([value]))
        axes = [*before, *(axis for axis in self.op.axis if axis in used), *after]
        own = dataflow.spatial_copies(axes)
        op = ComputeOp(
            name, own, merged(dataflow.substitute([value], dict(zip(axes, own, strict=True))))
        )
        self.new.append(op)
        self.partials += [op] if before else []
        return Read(op.output(0), axes)

    def _refuse(self, why: str) -> NoReturn:
        raise ScheduleError(f"cannot merge '{self.op.name}' online: {why}.")


def _is_plain(reduction: Reduce, op: Op) -> bool:
    plain = reduction.reducer.plain
    return plain is not None and plain.op is op and reduction.dtype in dtypes.FLOATS


def _rescaling(power: Callable[[Expr], Expr], sums: int, dtype: str) -> Reducer:
    """Merges a maximum, and sums of powers that are relative to it. Only one side is rescaled."""

    def operands(side: str) -> Iterable[ReducerOperand]:
        return (ReducerOperand(f"{side}{n}", dtype) for n in range(1 + sums))

    left, right = tuple(operands("x")), tuple(operands("y"))
    a, b = left[0], right[0]
    weight = power(select(a == b, 0, -abs(a - b)))  # two infinities have no difference
    rises = b > a
    rescaled = [
        select(rises, x, y) * weight + select(rises, y, x)
        for x, y in zip(left[1:], right[1:], strict=True)
    ]
    identity = Const(-math.inf, dtype), *(Const(0, dtype) for _ in rescaled)
    return Reducer("online", left, right, (call(Op.MAX, a, b), *rescaled), identity)
