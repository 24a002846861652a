"""The primitives that rewrite formulas. Most of them add a stage.

    cache_read     B[i] = f(A[i])            ->   A'[i] = A[i];  B[i] = f(A'[i])
      by axes      B[i] = f(A[i + k])        ->   A'[i, k] = A[i + k];  B[i] = f(A'[i, k])
    cache_write    B[i] = f(A[i])            ->   B'[i] = f(A[i]);  B[i] = B'[i]
    rfactor        B = sum(A[4 * ko + ki])   ->   R[ki] = sum(A[4 * ko + ki]);  B = sum(R[ki])

Each leaves ordinary formulas behind, so lowering has no case for any of them.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence, Set
from functools import reduce

from schedules.errors import ScheduleError
from schedules.state import Fuse, Graph, Split, StageState, axis_offsets
from te.arith import ZERO, product, row_major, unravel
from te.lang import dtypes
from te.lang.expr import TRUE, Axis, Call, Const, Expr, Op, from_index, nodes, rewrite, select
from te.lang.reductions import Pick, Reduce, plain_reducer
from te.lang.sharing import merged
from te.lang.tensor import ComputeOp, Read, Safety, ScanOp, Tensor, axes_of, spatial_axes
from te.operator.graph import copy_of, rewired

MOST_UNROLLED_TERMS = 64


def cache_read(
    graph: Graph,
    tensor: Tensor,
    scope: str,
    readers: Sequence[StageState],
    reads: Sequence[int] | None = None,
) -> StageState:
    formulas = {reader: reader.op for reader in readers}
    for reader, op in formulas.items():
        if isinstance(op, ComputeOp) and tensor not in op.input_tensors and reads is None:
            body = _through_inlined(graph, op.body, graph.producer(tensor))
            formulas[reader] = op = ComputeOp(op.name, op.axis, body)
        if not isinstance(op, ComputeOp) or tensor not in op.input_tensors:
            raise ScheduleError(
                f"cannot cache '{tensor.name}' for '{reader.name}': that has no formula that reads "
                f"it directly. It reads {[x.name for x in reader.op.input_tensors]}."
            )
    chosen = None if reads is None else _chosen_reads(tensor, readers, reads)
    cache = graph.add(copy_of(tensor, f"{tensor.name}.{scope}").op)
    cache.scope = scope
    for reader, op in formulas.items():
        graph.set_formula(reader, rewired(op, {tensor: cache.outputs[0]}, chosen))
    return cache


def _chosen_reads(tensor: Tensor, readers: Sequence[StageState], reads: Sequence[int]) -> set[Read]:
    if len(readers) != 1:
        raise ScheduleError(
            f"cannot cache some reads of '{tensor.name}' for {len(readers)} readers: reads are "
            "numbered within one formula. Give one reader, or leave out reads=."
        )
    own = {n: x for n, x in enumerate(readers[0].formula.reads) if x.tensor is tensor}
    is_list = isinstance(reads, list | tuple) and len(reads) > 0
    if not (is_list and all(type(n) is int and n in own for n in reads)):
        raise ScheduleError(
            f"cannot cache reads {reads!r} of '{tensor.name}' for '{readers[0].name}': give a list "
            f"of some of the numbers in {own}."
        )
    return {own[n] for n in reads}


def cache_by_axes(
    graph: Graph, tensor: Tensor, scope: str, reader: StageState, axes: Sequence[Sequence[Axis]]
) -> StageState:
    """A copy of what one read takes at each value of some axes. For a window, that is im2col."""
    op, action = _formula(reader, "cache a read of"), f"cache '{tensor.name}' for '{reader.name}'"
    are_lists = isinstance(axes, list | tuple) and all(isinstance(x, list | tuple) for x in axes)
    listed = [axis for group in axes for axis in group] if are_lists else []
    own = {*op.axis, *op.reduce_axis}
    are_own = are_lists and all(isinstance(x, Axis) and x in own for x in listed)
    if not (are_own and all(axes) and len(set(listed)) == len(listed)):
        raise ScheduleError(
            f"cannot {action}: for each dimension, axes= takes a list of some of "
            f"{[*op.axis, *op.reduce_axis]}, with none twice, and not {axes!r}."
        )
    others = {axis for axis in own.difference(listed) if axis.extent.value != 1}
    body = _through_inlined(graph, op.body, graph.producer(tensor), others)
    reads = (x for x in nodes(body) if isinstance(x, Read) and x.tensor is tensor)
    needs = {x: len(_axes_in(x)) for x in reads if others.isdisjoint(_axes_in(x))}
    chosen = [x for x, count in needs.items() if count == max(needs.values())]
    if len(chosen) != 1 or (chosen[0].needs_guard and not _has_plain_indices(chosen[0])):
        why = f"{len(chosen)} of its reads of that need only the axes {listed}, and one must"
        why = why if len(chosen) != 1 else "the read is at an index that has to be checked"
        raise ScheduleError(f"cannot {action}: {why}.")

    names = ("_".join(x.name for x in group) for group in axes)
    dimensions = spatial_axes(names, (product(x.extent for x in group) for group in axes))
    variables = {x.var: x for x in (*listed, *dimensions)}
    values: dict[Axis, Expr] = {axis: from_index(axis.start) for axis in own}
    place = []
    for group, dimension in zip(axes, dimensions, strict=True):
        extents = [axis.extent for axis in group]
        digits = zip(group, unravel(dimension.var.index, extents), strict=True)
        values |= {axis: from_index(axis.start + digit, variables) for axis, digit in digits}
        offset = row_major([x.var.index - x.start for x in group], extents)
        place.append(from_index(offset, variables))
    [element] = substitute(chosen, values)
    cache = graph.add(ComputeOp(f"{tensor.name}.{scope}", dimensions, [_or_zero(element)]))
    cache.scope, copy = scope, Read(cache.outputs[0], place)
    body = rewrite(body, lambda node, _: copy if node is chosen[0] else None)
    graph.set_formula(reader, ComputeOp(op.name, op.axis, body))
    return cache


def _has_plain_indices(read: Read) -> bool:
    return (
        not any(x.reads_data for x in read.operands)
        and read.safety is Safety.GUARDED
        and not read.deferred
    )


def _or_zero(read: Expr) -> Expr:
    """A read that its reader's conditions had kept within bounds, with a guard of its own."""
    if not (isinstance(read, Read) and read.needs_guard):
        return read
    pairs = zip(read.operands, read.tensor.extents, strict=True)
    tests = (x for index, extent in pairs for x in (index >= 0, index < from_index(extent)))
    inside: Expr = TRUE
    for test in tests:
        inside &= test
    return select(inside, read, Const(0, read.dtype))


def _axes_in(value: Expr) -> set[Axis]:
    return {x for x in nodes([value]) if isinstance(x, Axis)}


def _through_inlined(
    graph: Graph, body: Sequence[Expr], source: StageState, others: Set[Axis] = frozenset()
) -> Sequence[Expr]:
    """A formula with those of the inlined stages in it that lead to `source`.

    One stays as it is if all that it reads of the source moves with some of the `others`.
    """

    def expanded(node: Expr, operands: list[Expr]) -> Expr | None:
        if isinstance(node, Read) and node.safety is not Safety.CHECKED:
            stage = graph.producer(node.tensor)
            if stage.inlined and graph.feeds(source, stage) and not stage.formula.needs_a_scan:
                element = element_of(stage.formula, Read(node.tensor, operands, node.safety))
                [element] = _through_inlined(graph, [element], source, others)
                reads = (x for x in nodes([element]) if isinstance(x, Read))
                own = (x for x in reads if x.tensor in source.outputs)
                return element if any(others.isdisjoint(_axes_in(x)) for x in own) else None
        return None

    return merged(rewrite(body, expanded))


def cache_write(graph: Graph, stage: StageState, scope: str) -> StageState:
    if isinstance(stage.op, ScanOp):
        return _cache_scan(graph, stage, stage.op, scope)
    check_reduction_can_move(stage, "cache the writes of", "cache_write")
    op = stage.formula
    axes = spatial_copies(op.axis)
    body = substitute(op.body, dict(zip(op.axis, axes, strict=True)))
    cache = graph.add(ComputeOp(f"{op.name}.{scope}", axes, body))
    cache.scope = scope
    graph.set_formula(stage, ComputeOp(op.name, op.axis, [Read(x, op.axis) for x in cache.outputs]))
    replace_reduction_loops(stage, [])
    return cache


def _cache_scan(graph: Graph, stage: StageState, op: ScanOp, scope: str) -> StageState:
    """The copy has loops, to which the scan can be attached."""
    if stage.attachment or len({x.extents for x in op.outputs}) > 1:
        why = "it is attached. Call cache_write first"
        why = why if stage.attachment else "its results differ in shape. Add stages that copy them"
        raise ScheduleError(f"cannot cache the writes of '{op.name}': {why}.")
    cache = graph.add(
        ScanOp(f"{op.name}.{scope}", op.init, op.update, op.state_placeholder, op.time)
    )
    cache.stored_for = cache.op
    axes = axes_of(op.update[0])
    graph.set_formula(stage, ComputeOp(op.name, axes, [Read(x, axes) for x in cache.outputs]))
    stage.axes, stage.loops = axes, list(axes)
    if stage.stored_for is op:
        stage.stored_for = None
    return cache


def rfactor(
    graph: Graph, stage: StageState, axis: Axis, factor_axis: int, pad: bool = False
) -> StageState:
    op = _formula(stage, "rfactor")
    loops, whole = _reduction_loops(stage), op.reduction
    if whole is None or not isinstance(axis, Axis) or axis not in set(loops):
        raise ScheduleError(
            f"cannot rfactor '{op.name}' over '{axis}': that is not one of its reduction "
            f"loops, {loops}."
        )
    for loop in loops:
        if use := stage.use_of(loop):
            raise ScheduleError(
                f"cannot rfactor '{op.name}': of its axis '{loop}', {use}. Call rfactor first."
            )
    rank = len(op.axis)
    if type(factor_axis) is not int or not -rank - 1 <= factor_axis <= rank:
        raise ScheduleError(
            f"cannot rfactor '{op.name}': factor_axis must be from {-rank - 1} to {rank}, "
            f"not {factor_axis!r}."
        )
    place = factor_axis % (rank + 1)

    # The partial results: the same reduction, with `axis` as one more spatial axis.
    spatial, [kept] = spatial_copies(op.axis), spatial_copies([axis])
    offsets, guards = axis_offsets(
        [x for x in stage.relations if _is_reduction(x)],
        {x: x.extent for x in stage.axes},
        {x: kept.var.index if x is axis else x.var.index - x.start for x in loops},
    )
    variables = {x.var: x for x in (*loops, kept)}
    values: dict[Axis, Expr] = dict(zip(op.axis, spatial, strict=True))
    values |= {x: from_index(x.start + offsets[x], variables) for x in whole.axes}
    operands = whole.operands
    if pad and len(guards) == 1 and (term := _padded_product(graph, stage, whole)) is not None:
        operands, guards = (term, TRUE), []
    *sources, where = substitute(operands, values, guarded=bool(guards))
    if guards:
        inside = reduce(lambda a, b: a & b, (from_index(x, variables) >= 0 for x in guards))
        where = inside if where is TRUE else select(inside, where, False)
    part = Reduce(whole.reducer, sources, [x for x in loops if x is not axis], where)
    axes = [*spatial[:place], kept, *spatial[place:]]
    partial = graph.add(ComputeOp(f"{op.name}.rf", axes, part.results()))

    across = Axis(axis.name, ZERO, axis.extent, is_reduction=True)
    indices = [*op.axis[:place], across, *op.axis[place:]]
    total = Reduce(whole.reducer, [Read(x, indices) for x in partial.outputs], [across], TRUE)
    body = rewrite(op.body, lambda node, _: total if node is whole else None)
    graph.set_formula(stage, ComputeOp(op.name, op.axis, body))
    replace_reduction_loops(stage, [across])
    return partial


def _padded_product(graph: Graph, stage: StageState, whole: Reduce) -> Expr | None:
    """The term, from copies of its two factors that are zero where the one split overshoots."""
    splits = [x for x in stage.relations if isinstance(x, Split) and _is_reduction(x)]
    is_sum = whole.reducer.plain is plain_reducer(Op.ADD, whole.dtype) and whole.where is TRUE
    if not (is_sum and len(splits) == 1 and splits[0].parent in set(whole.axes)):
        return None
    [(k, outer, inner, *_)], term = splits, _uncast(whole.sources[0])
    factors = term.operands if isinstance(term, Call) and term.op is Op.MUL else ()
    reads = [x for x in map(_uncast, factors) if isinstance(x, Read) and not x.needs_guard]
    places = [[n for n, x in enumerate(read.operands) if k in set(nodes([x]))] for read in reads]
    if len(reads) != 2 or k.start != ZERO:
        return None
    if not all(len(n) == 1 and x.operands[n[0]] is k for x, n in zip(reads, places, strict=True)):
        return None
    padded: dict[Expr, Expr] = {}
    for read, [n] in zip(reads, places, strict=True):
        source = _before_widening(graph, read.tensor)
        axes = list(axes_of(source))
        [axes[n]] = spatial_axes([axes[n].name], [outer.extent * inner.extent])
        element = Read(source, axes, Safety.GUARDED)
        body = select(axes[n] < from_index(k.extent), element, Const(0, source.dtype))
        [copy] = graph.add(ComputeOp(f"{source.name}.padded", axes, [body])).outputs
        padded[read] = Read(copy, read.operands).astype(read.dtype)
    return rewrite(whole.sources, lambda node, _: padded.get(node))[0]


def _uncast(value: Expr) -> Expr:
    return value.operands[0] if isinstance(value, Call) and value.op is Op.CAST else value


def _before_widening(graph: Graph, tensor: Tensor) -> Tensor:
    """What a tensor is only a cast of, or else itself."""
    op = graph.producer(tensor).op
    inner = _uncast(op.body[0]) if isinstance(op, ComputeOp) and len(op.body) == 1 else None
    if isinstance(inner, Read) and list(map(id, inner.operands)) == list(map(id, op.axis)):
        return inner.tensor if inner.tensor.extents == tensor.extents else tensor
    return tensor


def unroll_reduction(graph: Graph, stage: StageState) -> None:
    check_reduction_can_move(stage, "unroll the reduction of", "unroll_reduction")
    op = stage.formula
    whole, extents = op.reduction, [axis.extent for axis in op.reduce_axis]
    if whole is None or not 0 < (product(extents).value or 0) <= MOST_UNROLLED_TERMS:
        raise ScheduleError(
            f"cannot unroll the reduction of '{op.name}': it needs one of 1 to "
            f"{MOST_UNROLLED_TERMS} terms, and has axes of the extents {extents}."
        )
    reducer, totals = whole.reducer, list(whole.reducer.identity)
    for steps in itertools.product(*(range(int(extent)) for extent in extents)):
        values = {x: from_index(x.start + n) for x, n in zip(whole.axes, steps, strict=True)}
        *terms, where = substitute(whole.operands, values)
        given = dict[Expr, Expr](zip(reducer.left + reducer.right, totals + terms, strict=True))
        combined = rewrite(reducer.combined, lambda node, _, given=given: given.get(node))  # type: ignore[misc]
        if reducer.plain is plain_reducer(Op.ADD, whole.dtype) and whole.dtype in dtypes.FLOATS:
            combined = [Call(Op.ADD, whole.dtype, totals + terms, fuses=True)]  # as in its loop
        pairs = zip(combined, totals, strict=True)
        totals = combined if where is TRUE else [select(where, new, old) for new, old in pairs]

    def total(node: Expr, _: list[Expr]) -> Expr | None:
        if isinstance(node, Pick):
            return totals[node.position]
        return totals[0] if node is whole else None

    graph.set_formula(stage, ComputeOp(op.name, op.axis, merged(rewrite(op.body, total))))
    replace_reduction_loops(stage, [])


def check_reduction_can_move(stage: StageState, action: str, primitive: str) -> None:
    """Refuse to hand a stage's reduction to another, if its loops have been scheduled."""
    op = _formula(stage, action)
    if len(_reduction_loops(stage)) != len(op.reduce_axis) or any(
        axis not in set(stage.loops) or stage.use_of(axis) for axis in op.reduce_axis
    ):
        raise ScheduleError(
            f"cannot {action} '{op.name}': its reduction, which moves to a new stage, is "
            f"scheduled already. Call {primitive} first."
        )


def _formula(stage: StageState, action: str) -> ComputeOp:
    if not isinstance(stage.op, ComputeOp):
        raise ScheduleError(f"cannot {action} '{stage.name}': it has no formula.")
    if stage.intrinsic:
        raise ScheduleError(
            f"cannot {action} '{stage.name}': it is tensorized. Do that afterwards."
        )
    return stage.op


def spatial_copies(axes: Sequence[Axis]) -> list[Axis]:
    return spatial_axes((axis.name for axis in axes), (axis.extent for axis in axes))


def substitute(
    roots: Sequence[Expr], values: Mapping[Axis, Expr], guarded: bool = False
) -> list[Expr]:
    """`guarded` says that the values may overshoot, and that a condition will see to it."""

    def replace(node: Expr, operands: list[Expr]) -> Expr | None:
        if guarded and isinstance(node, Read) and node.safety is Safety.PROVED:
            return Read(node.tensor, operands, Safety.GUARDED)
        return values.get(node) if isinstance(node, Axis) else None

    return rewrite(roots, replace)


def element_of(op: ComputeOp, read: Read) -> Expr:
    """The formula for what a read of one of `op`'s tensors takes."""
    values = dict(zip(op.axis, read.operands, strict=True))
    return substitute([op.body[read.tensor.value_index]], values, read.needs_guard)[0]


def _reduction_loops(stage: StageState) -> list[Axis]:
    return [loop for loop in stage.loops if loop.is_reduction]


def _is_reduction(relation: Split | Fuse) -> bool:
    return (relation.parent if isinstance(relation, Split) else relation.fused).is_reduction


def replace_reduction_loops(stage: StageState, loops: list[Axis]) -> None:
    stage.relations = [relation for relation in stage.relations if not _is_reduction(relation)]
    stage.loops = [loop for loop in stage.loops if not loop.is_reduction] + loops
    stage.axes += loops
