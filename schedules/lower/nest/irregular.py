"""The condition of a scatter or of ragged rows, as guards on numbers that are read from data.

    total += V[k] if i == I[k] else 0      ->      place = I[k]
                                                   if i >= place and i <= place:
                                                       total += V[k]

The pass `hoist_data_bounds` then reads each number as early as it can, so that the guards become
the bounds of loops.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import NamedTuple

from schedules.lower import ir
from schedules.lower.build import all_of, apply, holds, rewrite_values, when
from schedules.lower.ir import Stmt, Value
from schedules.lower.nest.loops import Loop
from schedules.state import LoopKind
from te.arith import ONE, ZERO, Index, Var, prove
from te.lang import dtypes
from te.lang.expr import Op

_FARTHEST = 1 << 60


class DataGuards(NamedTuple):
    """A term counts only if `tests` hold, and then `guards`, in which variables are `numbers`."""

    tests: Sequence[Value] = ()
    numbers: Sequence[tuple[ir.DataVar, Value]] = ()
    guards: Sequence[Index] = ()

    def around(self, update: Stmt) -> Stmt:
        update = when(all_of(map(holds, self.guards)), update)
        for var, value in self.numbers:
            update = ir.Bind(var, value, update)
        return when(all_of(self.tests), update)


def data_guards(where: Value, lanes: Set[Var]) -> tuple[DataGuards, Value]:
    """Guards for a condition, and what is left of it where they hold.

    What differs between the `lanes` of a tile stays in the condition: a guard on those marks lanes
    whose totals may be anything.
    """
    tests, numbers, guards = list[Value](), list[tuple[ir.DataVar, Value]](), list[Index]()
    settled: dict[Value, Value] = {}
    kept: set[Var] = set()  # in tests that stay, and that may be what makes a read safe
    for part in _in_order(where):
        variables = {var for var in ir.variables_of(part) if not var.is_size}
        if (found := _comparison(part)) and variables.isdisjoint(lanes | kept):
            op, index, number, sign = found
            low, high = int(max(index.low - 1, -_FARTHEST)), int(min(index.high + 1, _FARTHEST))
            numbers.append((var := ir.DataVar("place", low, high), _clipped(number, low, high)))
            gap = (var.index - index) * sign
            guards += [gap, -gap] if op is Op.EQ else [gap - (op is Op.LT)]
            settled[part] = ir.TRUE
        elif not _reads(part) and variables.isdisjoint(lanes):
            tests.append(part)
            settled[part] = ir.TRUE
        elif not _reads(part):
            kept |= variables
    if not numbers:
        return DataGuards(), where
    return DataGuards(tests, numbers, guards), rewrite_values([where], lambda x: x, settled)[0]


def rises(value: Value, start: Value, loops: Sequence[Loop]) -> bool:
    """Whether a value is above `start`, and grows with each term that the loops take."""
    if not (isinstance(value, ir.Position) and isinstance(start, ir.Literal)):
        return False
    index, reach = value.index, ZERO  # how far the loops inside move it
    for loop in reversed([x for x in loops if x.reduces and x.extent != ONE]):
        step = index.substitute({loop.var: loop.index + 1}) - index
        is_in_turn = loop.kind in (LoopKind.SERIAL, LoopKind.UNROLLED)
        if not is_in_turn or step.loop_variables or not prove(step - reach - 1):
            return False
        reach += step * (loop.extent - 1)
    return bool(index.low > start.number)


def _in_order(condition: Value) -> list[Value]:
    """The parts that must all hold. One that is on indices alone may guard those after it."""
    match condition:
        case ir.Apply(op=Op.AND, operands=parts):
            return [y for x in parts for y in _in_order(x)]
        case (
            ir.IfThenElse(operands=(guard, test, ir.Literal(number=0)))
            | ir.Apply(op=Op.SELECT, operands=(guard, test, ir.Literal(number=0)))
        ) if not _reads(guard):
            return [*_in_order(guard), *_in_order(test)]
    return [condition]


def _reads(value: Value) -> bool:
    return any(isinstance(x, ir.Load | ir.Fail) for x in ir.parts([value]))


def _comparison(test: Value) -> tuple[Op, Index, Value, int] | None:
    """If it compares an index with a number: the two, and 1 if the number is on the right."""
    match test:
        case ir.Apply(op=Op.EQ | Op.LT | Op.LE as op, operands=(left, right)):
            if isinstance(left, ir.Position) and not isinstance(right, ir.Literal):
                return op, left.index, right, 1
            if isinstance(right, ir.Position) and not isinstance(left, ir.Literal):
                return op, right.index, left, -1
    return None


def _clipped(number: Value, low: int, high: int) -> Value:
    """It compares as before, and the bounds that are made of it cannot overflow."""
    for op, end in (Op.MAX, low), (Op.MIN, high):
        number = apply(op, dtypes.INDEX, number, ir.Literal(end, dtypes.INDEX))
    return number
