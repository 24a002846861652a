"""The gradient of one `te.compute`, for each tensor that it reads.

A formula that goes on from a reduction is first taken apart, so that a stage either has no
reduction or is one. Each term of a sum then gets the sum's gradient, and the terms that equal a
maximum share the maximum's. Any other reducer is written as a scan over its terms, which needs no
inverse of it: a product's gradient is right where a factor is 0.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from te.arith import ZERO, invert, product, row_major, unravel
from te.autodiff.derivatives import Activity, Term, terms_of_reads
from te.autodiff.formulas import (
    as_formula,
    declared,
    holds,
    reduce_axis,
    replaced,
    resized_axes,
    substituted,
)
from te.autodiff.strides import transposed_by_phases
from te.autodiff.transpose import Terms
from te.lang import dtypes, isnan, placeholder, reductions
from te.lang.declare import checked_compute
from te.lang.expr import TRUE, Call, Const, Expr, Op, converted, nodes, rewrite, select
from te.lang.indexing import exact_index, int_or_expr
from te.lang.irregular import conjuncts, irregularity
from te.lang.opcodes import TRANSCENDENTALS
from te.lang.recurrence import checked_scan
from te.lang.reductions import Reduce
from te.lang.tensor import ComputeOp, Read, Tensor, axes_of, spatial_axes

# A part of the gradient of a tensor.
Part = tuple[Tensor, Tensor]
_MAY_BE_INFINITE = TRANSCENDENTALS | {Op.DIV, Op.SQRT}


def is_just_a_reduction(op: ComputeOp) -> bool:
    results = op.reduction.results() if op.reduction is not None else []
    places = [0 if x is op.reduction else getattr(x, "position", None) for x in op.body]
    return places == list(range(len(results)))


def reduction_apart(op: ComputeOp) -> tuple[ComputeOp, list[Expr]]:
    """The reduction as a stage of its own, and the formulas over the same axes that read that."""
    assert op.reduction is not None
    stage = _redeclared(f"{op.name}.{op.reduction.reducer.name}", op, op.reduction.results())

    def read(node: Expr, _: list[Expr]) -> Expr | None:
        position = 0 if node is op.reduction else getattr(node, "position", None)
        return None if position is None else stage.output(position)(*op.axis)

    return stage, rewrite(op.body, read)


def elementwise_parts(
    op: ComputeOp, body: Sequence[Expr], heads: Mapping[Tensor, Tensor], activity: Activity
) -> Iterator[Part]:
    """`body` has the stage's formulas, with no reduction in them."""
    gradients = {body[x.value_index]: head(*op.axis) for x, head in heads.items()}
    roots = [(body[x.value_index], Term((), head(*op.axis))) for x, head in heads.items()]
    stored = {y: x(*op.axis) for x, y in zip(op.outputs, body, strict=True) if _is_costly(y)}
    is_risky = any(isinstance(x, Call) and x.op in _MAY_BE_INFINITE for x in nodes(body))
    for read, (guard, value) in terms_of_reads(op.name, roots, activity, _ties(op, body)):
        value = replaced(value, stored)
        if is_risky:  # A later stage may have chosen another branch, where this one is infinite.
            is_unused = holds((isnan(value), *(x == 0 for x in gradients.values())))
            value = select(is_unused, Const(0, value.dtype), value)
        yield _part(read, Terms(op.axis, read.operands, value, guard))


def reduction_parts(
    op: ComputeOp, heads: Mapping[Tensor, Tensor], activity: Activity, first_wins: bool
) -> Iterator[Part]:
    """Of a stage that is just a reduction, and `has_direct_gradient`."""
    reduction = op.reduction
    assert reduction is not None
    plain = reduction.reducer.plain
    guard = tuple(test for test in conjuncts(reduction.where) if test is not TRUE)
    if plain and plain.op is not Op.ADD:
        if first_wins:
            guard += (_position(reduction) == _over_winners(op, first_wins)(*op.axis),)
        else:
            [(result, head)], count = heads.items(), _over_winners(op)
            share = head(*op.axis) / converted(count(*op.axis), head.dtype)
            heads = {result: declared(f"{op.name}.share", op.axis, share)}
            guard += (_wins(op),)
    elif _takes_last(reduction):
        guard += (reduction.sources[0] == op.output(0)(*op.axis),)
    roots = [(reduction.sources[x.value_index], Term(guard, y(*op.axis))) for x, y in heads.items()]
    for read, term in terms_of_reads(op.name, roots, activity, {}):
        terms = Terms([*op.axis, *op.reduce_axis], read.operands, term.value, term.guard)
        yield _part(read, _regular(op, terms))


def has_direct_gradient(reduction: Reduce) -> bool:
    floats = {n for n, x in enumerate(reduction.sources) if x.dtype in dtypes.FLOATS}
    reducer = reduction.reducer
    return bool(reducer.plain) or floats <= set(reducer.sums) or _takes_last(reduction)


def as_scan(op: ComputeOp) -> Sequence[Tensor]:
    """The results of a stage that is just a reduction, from a scan over its terms in order."""
    reduction = op.reduction
    assert reduction is not None
    reducer, extents = reduction.reducer, [x.extent for x in op.reduce_axis]
    [t], axes = spatial_axes(["t"], [product(extents)]), axes_of(op.output(0))
    steps = zip(op.reduce_axis, unravel(t.var.index, extents), strict=True)
    values = {x: as_formula(x.start + step) for x, step in steps} | dict(zip(op.axis, axes))  # noqa: B905
    where, *terms = substituted([reduction.where, *reduction.sources], values)
    shape = [int_or_expr(x.extent) for x in (t, *axes)]
    states = [placeholder(shape, x.dtype, f"{op.name}.state") for x in terms]
    pairs = list(zip(states, reducer.identity, strict=True))
    before = [select(t > 0, state(t - 1, *axes), identity) for state, identity in pairs]
    operands: dict[Expr, Expr] = dict(zip(reducer.left + reducer.right, before + terms))  # noqa: B905
    merged = [replaced(x, operands) for x in reducer.combined]
    body = [
        x if where is TRUE else select(where, x, y) for x, y in zip(merged, before, strict=True)
    ]
    updates = checked_compute(f"{op.name}.step", [t, *axes], body).outputs
    totals = from_nothing(f"{op.name}.totals", updates, states, 0, reverse=False)
    last = as_formula(t.extent - 1)
    ends = zip(totals, reducer.identity, strict=True)
    return [declared(op.name, axes, select(last >= 0, x(last, *axes), y)) for x, y in ends]


def from_nothing(
    name: str, updates: Sequence[Tensor], states: Sequence[Tensor], axis: int, reverse: bool
) -> Sequence[Tensor]:
    """A scan with no initial rows, whose updates guard their reads of the states."""
    inits = []
    for state in states:
        axes = resized_axes(state, axis, ZERO)
        inits.append(declared(f"{name}.init", axes, Const(0, state.dtype)))
    return checked_scan(name, inits, list(updates), list(states), axis, reverse).outputs


def _part(read: Read, terms: Terms) -> Part:
    x, value = read.tensor, terms.value
    if isinstance(value, Read) and not terms.guard and value.tensor.extents == x.extents:
        same = (list(map(id, own)) for own in (terms.axes, terms.indices, value.operands))
        if len({tuple(own) for own in same}) == 1:
            return x, value.tensor
    return x, transposed_by_phases(terms, axes_of(x), f"{x.name}.grad")


def _regular(op: ComputeOp, terms: Terms) -> Terms:
    """A scatter's term goes to one place, so its gradient is a gather from there."""
    if (found := irregularity(op)) is None:
        return terms
    places = {id(place): axis for axis, place in found.places.items()}
    bounds = set(map(id, (*found.starts.values(), *found.stops.values())))
    guard, rows = list[Expr](), list[Expr]()
    for test in terms.guard:
        if len(test.operands) == 2 and id(place := test.operands[1]) in places:
            guard += [place >= 0] * (not isinstance(place, Read))
        else:
            (guard if bounds.isdisjoint(map(id, test.operands)) else rows).append(test)
    return terms._replace(guard=tuple(guard), rows=tuple(rows)).at(found.places)


def _wins(op: ComputeOp) -> Expr:
    assert op.reduction is not None
    [term] = op.reduction.sources
    return (term == op.output(0)(*op.axis)) | isnan(term)


def _over_winners(op: ComputeOp, first: bool = False) -> Tensor:
    """How many terms equal a maximum; or the position of the first."""
    reduction = op.reduction
    assert reduction is not None
    if first:
        position = select(_wins(op), _position(reduction), Const(2**31 - 1, "int32"))
        formula = reductions.min(position, reduction.axes, where=reduction.where)
    else:
        one = converted(_wins(op), dtypes.accumulator(reduction.dtype))
        formula = reductions.sum(one, reduction.axes, reduction.where)
    return _redeclared(f"{op.name}.{'first' if first else 'ties'}", op, [formula]).output(0)


def _position(reduction: Reduce) -> Expr:
    steps = [x.var.index - x.start for x in reduction.axes]
    return converted(as_formula(row_major(steps, [x.extent for x in reduction.axes])), "int32")


def _ties(op: ComputeOp, body: Sequence[Expr]) -> dict[Expr, Expr]:
    """A maximum's `init` shares evenly with its terms."""
    plain = op.reduction.reducer.plain if op.reduction is not None else None
    merges = (x for x in nodes(body) if plain and isinstance(x, Call) and x.op is plain.op)
    ties: dict[Expr, Expr] = {}
    for read in (x for merge in merges for x in merge.operands if merge.op is not Op.ADD):
        if isinstance(read, Read) and read.tensor not in op.input_tensors:
            stage = read.tensor.op
            assert isinstance(stage, ComputeOp)
            ties[read] = converted(_over_winners(stage)(*op.axis), read.dtype)
    return ties


def _takes_last(reduction: Reduce) -> bool:
    """Whether it takes the term with the greatest key, which differs for all, as a scatter does."""
    if not reduction.reducer.follows_first or not (key := exact_index(reduction.sources[0])):
        return False
    variables = [x.var for x in reduction.axes]
    is_own = key.loop_variables <= set(variables)
    return is_own and invert([key], [reduce_axis("key", ZERO).var.index], variables) is not None


def _is_costly(formula: Expr) -> bool:
    return isinstance(formula, Call) and formula.op in _MAY_BE_INFINITE


def _redeclared(name: str, op: ComputeOp, body: Sequence[Expr]) -> ComputeOp:
    axes = axes_of(op.output(0))
    return checked_compute(name, axes, substituted(body, dict(zip(op.axis, axes, strict=True))))
