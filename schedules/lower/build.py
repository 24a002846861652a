"""Constructors of loop IR that fold what is known, and rewriting in terms of them.

Every index knows its range, so a condition on one is often settled as soon as it is built. With
`i` from 0 to 3:

    holds(9 - i)                  is TRUE
    when(TRUE, stmt)              is stmt
    when(a, when(b, stmt))        is one `if a and b`
    block([NOTHING, stmt])        is stmt

`rewrite`, `substitute` and `map_children` rebuild through these constructors. So there is no
simplifying pass: a pass that gives a variable a value gets dead branches removed as it goes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from functools import reduce

from schedules.lower import ir
from schedules.lower.ir import Stmt, Value
from te.arith import Index, Var, lowest, simplest_test
from te.arith.index import Memo
from te.lang import dtypes
from te.lang.expr import Op

Replace = Callable[[Value], Value]

_FOLDED = frozenset({Op.SELECT, Op.NOT, Op.AND, Op.OR, Op.LE, Op.EQ})


def holds(index: Index) -> Value:
    """The condition `index >= 0`."""
    if index.low >= 0 or index.high < 0:
        return ir.TRUE if index.low >= 0 else ir.FALSE
    return ir.Predicate(simplest_test(index))


def holds_throughout(condition: Value, running: Set[Var]) -> Value:
    """A test without the `running` variables, which implies the condition for all their values."""
    worst = lowest(condition.index, running) if isinstance(condition, ir.Predicate) else None
    return ir.FALSE if worst is None else holds(worst)


def is_zero(index: Index) -> Value:
    return apply(Op.EQ, "bool", ir.Position(index), ir.Literal(0, dtypes.INDEX))


def apply(op: Op, dtype: str, *operands: Value, fuses: bool = False) -> Value:
    """Only conditions fold here: `x * 0` is not 0, and the rest is the code generator's job."""
    if op not in _FOLDED:
        return ir.Apply(op, dtype, *operands, fuses=fuses)
    match op, operands:
        case Op.SELECT, (ir.Literal(number=taken), if_true, if_false):
            return if_true if taken else if_false
        case Op.NOT, (ir.Literal(dtype="bool", number=truth),):
            return ir.FALSE if truth else ir.TRUE
        case Op.NOT, (ir.Predicate(index=index),):
            return holds(-1 - index)
        case (
            (Op.AND | Op.OR),
            (ir.Literal(dtype="bool") as known, other) | (other, ir.Literal(dtype="bool") as known),
        ):
            return other if bool(known.number) == (op is Op.AND) else known
        case Op.LE, (ir.Literal(number=least), ir.Position(index=index)) if least <= index.low:
            return ir.TRUE
        case Op.EQ, (ir.Position(index=index), ir.Literal(number=0)):
            if index.low == index.high or not index.low <= 0 <= index.high:
                return ir.TRUE if index.low == 0 else ir.FALSE
    return ir.Apply(op, dtype, *operands, fuses=fuses)


def choose(condition: Value, if_true: Value, if_false: Value) -> Value:
    """A selection that evaluates only the branch that it takes."""
    if isinstance(condition, ir.Literal):
        return if_true if condition.number else if_false
    match if_true, if_false:
        case ir.Literal(dtype="bool", number=1), ir.Literal(number=0):
            return condition
    return ir.IfThenElse(condition, if_true, if_false)


def all_of(conditions: Iterable[Value]) -> Value:
    start: Value = ir.TRUE
    return reduce(lambda a, b: apply(Op.AND, "bool", a, b), conditions, start)


def conjuncts(condition: Value) -> list[Value]:
    """The conditions that `all_of` joined."""
    if isinstance(condition, ir.Apply) and condition.op is Op.AND:
        return [part for operand in condition.operands for part in conjuncts(operand)]
    return [condition]


def block(body: Iterable[Stmt], buffers: Sequence[ir.Buffer] = ()) -> Stmt:
    """Statements in order. Inner blocks without buffers are merged into it."""
    flat: list[Stmt] = []
    for stmt in body:
        flat += stmt.body if isinstance(stmt, ir.Block) and not stmt.buffers else [stmt]
    if not flat:
        return ir.NOTHING
    return flat[0] if len(flat) == 1 and not buffers else ir.Block(tuple(flat), tuple(buffers))


def when(condition: Value, then: Stmt, otherwise: Stmt = ir.NOTHING) -> Stmt:
    """An `if` statement. A test inside it that may read out of bounds stays inside."""
    if isinstance(condition, ir.Literal):
        return then if condition.number else otherwise
    if then is otherwise:
        return then
    if otherwise is ir.NOTHING and ir.is_guard(then) and then.condition.speculatable:
        return ir.If(all_of([condition, then.condition]), then.then, ir.NOTHING)
    return ir.If(condition, then, otherwise)


def rewrite_values(
    roots: Sequence[Value], replace_leaf: Replace, given: Mapping[Value, Value] | None = None
) -> list[Value]:
    """Replace the values that have no operands or are `given`, and fold what is above them."""
    new: dict[Value, Value] = dict(given or {})
    for node in ir.parts(roots):
        if node in new:
            continue
        if not node.operands:
            new[node] = replace_leaf(node)
        elif (operands := tuple(map(new.__getitem__, node.operands))) == node.operands:
            new[node] = node
        elif isinstance(node, ir.Apply):
            new[node] = apply(node.op, node.dtype, *operands, fuses=node.fuses)
        elif isinstance(node, ir.Shuffle):
            new[node] = ir.Shuffle(operands[0], node.distance)
        elif isinstance(node, ir.Let):
            new[node] = ir.Let(node.var, *operands)
        else:
            new[node] = choose(*operands)
    return [new[root] for root in roots]


def rewrite(
    stmt: Stmt, replace_leaf: Replace, inside: Callable[[Stmt], Stmt] | None = None
) -> Stmt:
    """Replace leaf values in a statement; and in those it holds too, unless `inside` does that."""
    inside = inside or (lambda child: rewrite(child, replace_leaf))
    match stmt:
        case ir.Assign(targets, values):
            new = rewrite_values([*targets, *values], replace_leaf)
            loads = tuple(x for x in new[: len(targets)] if isinstance(x, ir.Load))
            return ir.Assign(loads, tuple(new[len(targets) :]), stmt.is_atomic)
        case ir.Bind(value=value):
            stmt = replace(stmt, value=rewrite_values([value], replace_leaf)[0])
        case ir.Prefetch(element):
            load = replace_leaf(element)
            assert isinstance(load, ir.Load)
            return ir.Prefetch(load)
        case ir.AllReduce():
            totals = map(replace_leaf, stmt.totals)
            return replace(stmt, totals=tuple(x for x in totals if isinstance(x, ir.Load)))
        case ir.Invoke() | ir.Fragment():
            return replace(stmt, arguments=tuple(map(replace_leaf, stmt.arguments)))
        case ir.If(condition, then, otherwise):
            [condition] = rewrite_values([condition], replace_leaf)
            if isinstance(condition, ir.Literal):
                return inside(then if condition.number else otherwise)
            return when(condition, inside(then), inside(otherwise))
    return map_children(stmt, inside)


def assuming(stmt: Stmt, guards: Sequence[Index]) -> Stmt:
    """A statement without the tests that pass wherever none of `guards` is negative."""
    facts = [*guards, *map(simplest_test, guards)]

    def settle(leaf: Value) -> Value:
        follows = isinstance(leaf, ir.Predicate) and any((leaf.index - x).low >= 0 for x in facts)
        return ir.TRUE if follows else leaf

    return rewrite(stmt, settle)


def map_children(stmt: Stmt, function: Callable[[Stmt], Stmt]) -> Stmt:
    """A statement with a function applied to those directly inside it. Passes recurse so."""
    match stmt:
        case ir.For():
            if (body := function(stmt.body)) is ir.NOTHING:
                return body
            return stmt if body is stmt.body else stmt.over(stmt.start, stmt.stop, body)
        case ir.If():
            return when(stmt.condition, function(stmt.then), function(stmt.otherwise))
        case ir.Block():
            return block(map(function, stmt.body), stmt.buffers)
        case ir.Bind() | ir.Launch() | ir.CooperativeFetch():
            body = function(stmt.body)
            return ir.NOTHING if body is ir.NOTHING else replace(stmt, body=body)
    return stmt


def substitution(values: Mapping[Var, Index], memo: Memo | None = None) -> Replace:
    """A replacement of leaves that gives variables new values."""

    def replace_leaf(leaf: Value) -> Value:
        match leaf:
            case ir.Load():
                return ir.Load(leaf.buffer, [x.substitute(values, memo) for x in leaf.indices])
            case ir.Predicate():
                return holds(leaf.index.substitute(values, memo))
            case ir.Position():
                return ir.Position(leaf.index.substitute(values, memo))
        return leaf

    return replace_leaf


def substitute(stmt: Stmt, values: Mapping[Var, Index]) -> Stmt:
    if isinstance(stmt, ir.For):
        stmt = stmt.over(stmt.start.substitute(values), stmt.stop.substitute(values), stmt.body)
    return rewrite(stmt, substitution(values), lambda child: substitute(child, values))
