"""Lowering the operations on words, which `pack_terms` brings in.

A word whose fields lie side by side is one load, and a sum of dots is what an instruction computes.
Whatever is left is written out with shifts, so every device can run every such schedule.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from schedules.lower import ir
from schedules.lower.build import map_children, rewrite_values
from schedules.lower.ir import Apply, Literal, Stmt, Value
from schedules.words import DOTS, FIELDS, Field
from schedules.words.dots import WORD
from te.arith import ONE, ZERO, Index
from te.lang import dtypes
from te.lang.opcodes import Op

DOT_OPERATIONS = DOTS.keys() - {Op.MUL}
OPERATIONS = DOT_OPERATIONS | {Op.WORD}


def load_whole_words(stmt: Stmt, scope: str | None = None) -> Stmt:
    """Read neighbouring fields as one word, from a view of their buffer.

        word(A[4 * k], A[4 * k + 1], A[4 * k + 2], A[4 * k + 3])   ->   A_as_words[k]

    Afterwards such words are loaded, broadcast, masked and transposed like any 32-bit elements.
    With a `scope`, that is done only for its buffers.
    """

    @functools.cache
    def view(buffer: ir.Buffer, count: int) -> ir.Buffer:
        shape = (buffer.size // count,)
        return ir.Buffer(f"{buffer.name}.as_words", WORD, shape, (ONE,), buffer.scope, buffer)

    def visit(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, ir.Assign):
            return map_children(stmt, visit)
        loads: dict[Value, Value] = {}
        for value in ir.parts(stmt.values):
            if (first := first_of_whole_word(value)) and scope in (None, first.buffer.scope):
                count = len(value.operands)
                loads[value] = ir.Load(view(first.buffer, count), [first.offset // count])
        if not loads:
            return stmt
        return replace(stmt, values=tuple(rewrite_values(stmt.values, lambda x: x, loads)))

    return visit(stmt)


def first_of_whole_word(value: Value) -> ir.Load | None:
    """The first field of a word whose fields are neighbours, and start at a multiple of a word."""
    if not (isinstance(value, Apply) and value.op is Op.WORD):
        return None
    fields = [x for x in value.operands if isinstance(x, ir.Load)]
    if len(fields) < len(value.operands) or fields[0].offset % len(fields) != ZERO:
        return None
    first = fields[0]
    are_neighbours = all(
        x.buffer is first.buffer and x.offset - first.offset == Index.of(n)
        for n, x in enumerate(fields)
    )
    return first if are_neighbours else None


class DotChain(NamedTuple):
    """`total + dots[0] + dots[1] + ...`, which is an instruction for each dot."""

    total: Value
    dots: list[Apply]


def dot_chain(node: Value) -> DotChain | None:
    """The node as a chain, if it is a dot, a sum of dots, or something else and such a sum."""
    if dots := _dots_in(node):
        return DotChain(Literal(0, node.dtype), dots)
    if isinstance(node, Apply) and node.op is Op.ADD and (dots := _dots_in(node.operands[1])):
        return DotChain(node.operands[0], dots)
    return None


def _dots_in(node: Value) -> list[Apply]:
    """The terms of a sum, if all are dots. Only integers may be added in another order."""
    if not isinstance(node, Apply):
        return []
    if node.op is Op.ADD and node.dtype == "int32" and (last := _dots_in(node.operands[1])):
        return (first := _dots_in(node.operands[0])) and first + last
    return [node] if node.op in DOT_OPERATIONS else []


def written_out(node: Apply) -> Value:
    """One of `OPERATIONS`, in terms of ordinary ones."""
    if node.op is Op.WORD:
        bits = 32 // len(node.operands)
        kind = Op.VIEW if node.operands[0].dtype in dtypes.FLOATS else Op.CAST
        fields = [Apply(Op.CAST, WORD, Apply(kind, f"uint{bits}", x)) for x in node.operands]
        return _total(Op.OR, [_shifted(Op.SHL, x, n * bits) for n, x in enumerate(fields)])
    dot, (left, right) = DOTS[node.op], node.operands
    pairs = zip(_fields(left, FIELDS[dot.left]), _fields(right, FIELDS[dot.right]), strict=True)
    return _total(Op.ADD, [Apply(Op.MUL, dot.dtype, a, b) for a, b in pairs])


def _fields(word: Value, field: Field) -> list[Value]:
    """Each is moved to the top of the word, which is where a float32 has a bfloat16."""
    rest = 32 - field.bits
    tops = [_shifted(Op.SHL, word, rest - n * field.bits) for n in range(field.per_word)]
    if field.values is None:
        mask = Literal((1 << 32) - (1 << rest), WORD)
        return [Apply(Op.VIEW, "float32", Apply(Op.AND, WORD, x, mask)) for x in tops]
    if field.dtype in dtypes.SIGNED:
        return [_shifted(Op.SHR, Apply(Op.CAST, "int32", x), rest) for x in tops]
    return [Apply(Op.CAST, "int32", _shifted(Op.SHR, x, rest)) for x in tops]


def _shifted(op: Op, value: Value, bits: int) -> Value:
    return Apply(op, value.dtype, value, Literal(bits, value.dtype)) if bits else value


def _total(op: Op, values: Sequence[Value]) -> Value:
    return functools.reduce(lambda a, b: Apply(op, a.dtype, a, b), values)
