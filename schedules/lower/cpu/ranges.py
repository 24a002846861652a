"""The least and the greatest that each whole number can be: value range analysis.

An input may be anything that its dtype holds, and each operation follows by interval arithmetic. A
scratch buffer holds what is stored in it, and a sum grows by at most its term at each step:

    T[i] = A[i].astype("int32") * 4 - 1      with A of uint8, from -1 to 1019
    S[i] = 0
    for k in range(3):
        S[i] += T[i + k]                     from -3 to 3057

What may wrap around has the range of its dtype. A float has a range only if it is surely a whole
number, exact, and not -0.0, so that an integer can stand for it. The values of constants are not
looked at, since layers that differ only in those share their code.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from schedules.lower import ir
from schedules.lower.ir import Buffer, Stmt, Value
from te.lang import dtypes
from te.lang.expr import Op
from te.lang.ranges import RULES, Range, at_corners


def value_ranges(roots: Sequence[Value], held: Mapping[Buffer, Range]) -> dict[Value, Range]:
    """Of all the parts of some values that are whole numbers, given what some buffers hold."""
    ranges: dict[Value, Range] = {}
    for value in ir.parts(roots):
        found = _range(value, ranges, held)
        if found and found.fits(value.dtype):
            ranges[value] = found
        elif value.dtype not in dtypes.FLOATS:
            ranges[value] = Range(*dtypes.integer_range(value.dtype))
    return ranges


def buffer_ranges(body: Stmt, wanted: Set[Buffer]) -> dict[Buffer, Range]:
    """Of those wanted buffers that hold only whole numbers. Only assignments may write them."""
    stores = [store for store in _stores(body, (), {}) if store.target.buffer in wanted]
    pending = Counter(store.target.buffer for store in stores)
    held: dict[Buffer, Range] = {}
    # So far: what has been stored outright, and what has been added to that.
    stored: dict[Buffer, Range] = {}
    added = dict.fromkeys(pending, Range(0, 0))
    for target, value, repeats in stores:
        op, term = _as_update(target, value)
        buffer, found = target.buffer, value_ranges([term], held).get(term)
        if found is None or (op is Op.ADD and math.isinf(repeats)):
            continue  # it stays pending
        if op is Op.ADD:
            growth = at_corners(operator.mul, found, Range(0, int(repeats)))
            added[buffer] = at_corners(operator.add, added[buffer], growth)
        else:
            stored[buffer] = stored.get(buffer, found) | found
        pending[buffer] -= 1
        if not pending[buffer] and buffer in stored:
            total = at_corners(operator.add, stored[buffer], added[buffer])
            held |= {buffer: total} if total.fits(buffer.dtype) else {}
    return held


class _Store(NamedTuple):
    """`repeats` is how often it may run for one element."""

    target: ir.Load
    value: Value
    repeats: float


def _stores(stmt: Stmt, loops: tuple[ir.For, ...], born: Mapping[Buffer, int]) -> Iterator[_Store]:
    """In the order of the text. `born` has the number of `loops` that are around each buffer."""
    if isinstance(stmt, ir.Assign):
        for target, value in zip(stmt.targets, stmt.values, strict=True):
            within = loops[born.get(target.buffer, 0) :]
            again = (x for x in within if x.reduces or not target.offset.stride(x.var))
            yield _Store(target, value, math.prod(max((x.stop - x.start).high, 1) for x in again))
    elif isinstance(stmt, ir.For):
        loops = (*loops, stmt)
    elif isinstance(stmt, ir.Block):
        born = {**born, **dict.fromkeys(stmt.buffers, len(loops))}
    for child in ir.children(stmt):
        yield from _stores(child, loops, born)


def _as_update(target: ir.Load, value: Value) -> tuple[Op | None, Value]:
    """The operation and the term, for a step of a sum, a max or a min; else None and the value."""

    def is_target(x: Value) -> bool:
        return isinstance(x, ir.Load) and (x.buffer, x.indices) == (target.buffer, target.indices)

    if isinstance(value, ir.IfThenElse) and is_target(value.operands[2]):
        value = value.operands[1]
    if isinstance(value, ir.Apply) and value.op in (Op.ADD, Op.MAX, Op.MIN):
        return (value.op, value.operands[1]) if is_target(value.operands[0]) else (None, value)
    return None, value


def _range(
    value: Value, known: Mapping[Value, Range], held: Mapping[Buffer, Range]
) -> Range | None:
    """As if it could not wrap around."""
    match value:
        case ir.Literal(number=number):
            is_whole = number % 1 == 0 and (number != 0 or math.copysign(1, number) > 0)
            return Range(int(number), int(number)) if is_whole else None
        case ir.Load(buffer=buffer):
            return held.get(buffer)
        case ir.Let(operands=(_, body)):
            return known.get(body)
        case ir.IfThenElse(operands=(_, a, b)) | ir.Apply(op=Op.SELECT, operands=(_, a, b)):
            return known[a] | known[b] if a in known and b in known else None
        case ir.Apply(op=op) if op in RULES and all(x in known for x in value.operands):
            operands = [known[x] for x in value.operands]
            is_float = value.dtype in dtypes.FLOATS
            return None if is_float and not _stays_whole(op, operands) else RULES[op](*operands)
    return None


def _stays_whole(op: Op, operands: Sequence[Range]) -> bool:
    """Of an operation on floats. Zero times a negative number is -0.0."""
    if op is Op.MUL:
        return not any(a.has(0) and b.low < 0 for a, b in itertools.permutations(operands))
    return op in (Op.ADD, Op.SUB, Op.ABS, Op.MIN, Op.MAX, Op.CAST)
