"""Pruning branches, on random nests of tests, against following each of them by hand."""

import itertools
import random

from schedules.lower import ir
from schedules.lower.build import all_of, block, choose, holds, when
from schedules.lower.cpu.branches import prune_branches
from schedules.state import LoopKind
from te.arith import ZERO, Index, Var
from te.lang.opcodes import Op

I, J = Var("i", 0, 5), Var("j", 0, 5)
TARGET = ir.Load(ir.Buffer.dense("Y", "int32", []), [])
FROM_DATA = ir.Load(ir.Buffer.dense("flag", "bool", []), [])


def condition(draw):
    """There are few forms, so that tests often bear on each other."""
    forms = [I.index, J.index, I.index + J.index, 2 * I.index - J.index]
    tests = [
        holds((draw.choice(forms) - draw.randint(1, 4)) * draw.choice([1, -1]))
        for _ in range(draw.randint(1, 2))
    ]
    return all_of([*tests, FROM_DATA] if draw.random() < 0.1 else tests)


def nest(draw, depth):
    if not depth:
        numbers = (ir.Literal(draw.randrange(10**6), "int32") for _ in range(2))
        return ir.Assign((TARGET,), (choose(condition(draw), *numbers),))
    otherwise = nest(draw, depth - 1) if draw.random() < 0.8 else ir.NOTHING
    return when(condition(draw), nest(draw, depth - 1), otherwise)


def value_of(value, point):
    match value:
        case ir.Literal():
            return value.number
        case ir.Predicate():
            return value.index.at(point) >= 0
        case ir.Apply(op=Op.AND):
            return all(value_of(x, point) for x in value.operands)
        case ir.IfThenElse(operands=(test, if_true, if_false)):
            return value_of(if_true if value_of(test, point) else if_false, point)
    return point[value]


def stored(stmt, point):
    while isinstance(stmt, ir.If):
        stmt = stmt.then if value_of(stmt.condition, point) else stmt.otherwise
    return None if stmt is ir.NOTHING else value_of(stmt.values[0], point)


def test_a_pruned_nest_is_smaller_and_stores_the_same_at_every_point():
    draw, before, after = random.Random(0), 0, 0
    for _ in range(200):
        whole = nest(draw, depth=4)
        pruned = prune_branches(whole)
        for i, j, flag in itertools.product(range(6), range(6), (False, True)):
            point = {I: i, J: j, FROM_DATA: flag}
            assert stored(pruned, point) == stored(whole, point)
        before += len(ir.values(whole))
        after += len(ir.values(pruned))
    assert after < 0.7 * before


def test_a_mask_settles_nothing():
    inner = ir.Assign((TARGET,), (holds(2 - I.index),))
    masked = when(holds(2 - I.index), block([inner, inner]))
    vector = ir.For(I, ZERO, Index.of(6), LoopKind.VECTORIZED, masked)
    assert ir.TRUE not in ir.values(prune_branches(vector))
    assert ir.TRUE in ir.values(prune_branches(masked))
