"""Arithmetic in the narrowest lanes that give the same answer.

A formula widens its bytes so that their sum cannot wrap, mostly to int32 or to float32. But a
register holds twice as many lanes of 16 bits, which often suffice:

    T[i] = int32(A[i]) + 2 * int32(A[i + 1])   ->   T[i] = uint16(A[i]) + 2 * uint16(A[i + 1])
    B[i] = uint8((T[i] + T[i + 1]) >> 3)            B[i] = uint8((T[i] + T[i + 1]) >> 3)
    with T of int32                                 with T of uint16

Two things allow it. `ranges` shows that a value fits. And the low bits of a sum, a product or a
bitwise operation depend only on the low bits of its operands, so what a reader drops need not be
computed. LLVM's vectorizer finds its "minimum value sizes" likewise, but only within one loop.

Going back to wide lanes takes instructions too. So an expression is narrowed only if that saves
several, and a buffer only if its readers can use it as it is.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from schedules.lower import ir
from schedules.lower.build import apply, block, choose, map_children, when
from schedules.lower.cpu.ranges import buffer_ranges, value_ranges
from schedules.lower.ir import Buffer, Stmt, Value
from schedules.state import LoopKind
from te.lang import dtypes
from te.lang.opcodes import COMPARISONS, Op
from te.lang.ranges import Range, holding
from te.walk import Recursion, each, unwind

# So many operations on narrow lanes pay for widening their result.
WORTH_WIDENING = 3

# The low bits of these follow from the low bits of their operands.
_MODULAR = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.NOT, Op.AND, Op.OR, Op.XOR, Op.SELECT})
# These mean the same in any dtype that holds their operands and their result.
_ON_VALUES = frozenset({Op.MIN, Op.MAX, Op.ABS, Op.FLOORDIV, Op.MOD, Op.SHL, Op.SHR, *COMPARISONS})
# x86 cannot multiply or shift lanes of 8 bits.
_ON_BYTES = frozenset({Op.MIN, Op.MAX, Op.SELECT, *COMPARISONS})


def narrow_integers(stmt: Stmt, vector_bytes: int) -> Stmt:
    """Compute vectors of whole numbers, and keep them in scratch, in the narrowest dtype that pays.

    Afterwards every argument gets the very same bits as before.
    """
    if all(load.dtype in dtypes.FLOATS for load in ir.loads(stmt)):
        return stmt
    candidates = _movable_scratch(stmt)
    # An integer's range is of use even if it stays wide. A float would be converted at each load.
    integers = {x for x in candidates if x.dtype in dtypes.INTEGERS}
    while True:
        held = buffer_ranges(stmt, candidates | integers)
        fitted = {x: replace(x, dtype=holding(held[x])) for x in candidates & held.keys()}
        narrower = {
            x: y for x, y in fitted.items() if dtypes.size_of(y.dtype) < dtypes.size_of(x.dtype)
        }
        rewriter = _Rewriter(held, narrower, vector_bytes)
        result = rewriter.statement(stmt)
        refused = {x for x in narrower if rewriter.widenings[x] >= WORTH_WIDENING}
        refused |= fitted.keys() - narrower.keys() - integers
        if not refused:
            return result
        candidates -= refused


def _movable_scratch(body: Stmt) -> set[Buffer]:
    """The scratch buffers whose dtype no call, view or reduction across lanes relies on."""
    scratch: set[Buffer] = set()
    fixed: set[Buffer] = set()
    for stmt in ir.statements(body):
        if isinstance(stmt, ir.Block):
            scratch.update(x for x in stmt.buffers if x.dtype != "bool")
        elif isinstance(stmt, ir.Invoke):
            fixed.update(x.buffer for x in ir.loads(stmt))
        elif isinstance(stmt, ir.For) and stmt.kind is LoopKind.VECTORIZED and stmt.reduces:
            fixed |= ir.written(stmt)
    return scratch - fixed - {x.buffer.memory for x in ir.loads(body) if x.buffer.base}


class _Rewriter:
    """`widenings` counts, for each narrower buffer, the loads that are widened again at once."""

    def __init__(
        self, held: Mapping[Buffer, Range], narrower: Mapping[Buffer, Buffer], vector_bytes: int
    ) -> None:
        self.held, self.narrower, self.vector_bytes = held, narrower, vector_bytes
        self.widenings = Counter[Buffer]()

    def statement(self, stmt: Stmt, least_bytes: int = 8, repeats: int = 1) -> Stmt:
        """No lane is to get narrower than `least_bytes`. In a reduction, each load `repeats`."""
        match stmt:
            case ir.For(kind=LoopKind.VECTORIZED, reduces=False):
                least_bytes = 2 if 2 * (stmt.stop - stmt.start).high >= self.vector_bytes else 4
            case ir.For(reduces=True):
                repeats = WORTH_WIDENING
            case ir.Block():
                body = [self.statement(x, least_bytes, repeats) for x in stmt.body]
                return block(body, [self.narrower.get(x, x) for x in stmt.buffers])
            case ir.Assign():
                targets = tuple(map(self.element, stmt.targets))
                values = _Values(self, stmt.values, least_bytes, repeats)
                pairs = zip(stmt.values, targets, strict=True)
                return ir.Assign(targets, tuple(unwind(values.as_(x, y.dtype)) for x, y in pairs))
            case ir.If(condition, then, otherwise):
                test = unwind(_Values(self, (condition,), 8, repeats).as_(condition, "bool"))
                branches = (self.statement(x, least_bytes, repeats) for x in (then, otherwise))
                return when(test, *branches)
            case ir.Bind(value=value):
                number = _Values(self, (value,), 8, repeats).as_(value, value.dtype)
                stmt = replace(stmt, value=unwind(number))
            case ir.Prefetch(element):
                return ir.Prefetch(self.element(element))
        return map_children(stmt, lambda child: self.statement(child, least_bytes, repeats))

    def element(self, load: ir.Load) -> ir.Load:
        buffer = self.narrower.get(load.buffer)
        return ir.Load(buffer, load.indices) if buffer else load


class _Values:
    """Rewrites the values of one statement, from the results back."""

    def __init__(
        self, owner: _Rewriter, roots: tuple[Value, ...], least_bytes: int, repeats: int
    ) -> None:
        self.owner, self.least_bytes, self.repeats = owner, least_bytes, repeats
        self.ranges = value_ranges(roots, owner.held)
        self._done: dict[tuple[Value, str], Value] = {}
        # The operations, in each value, that 16 bits would do for.
        self._savings = Counter[Value]()
        for value in ir.parts(roots):
            if value in self.ranges and dtypes.size_of(holding(self.ranges[value])) <= 2:
                own = isinstance(value, ir.Apply) and value.op is not Op.CAST
                inside = sum(self._savings[x] for x in value.operands)
                self._savings[value] = min(own + inside, WORTH_WIDENING)

    def as_(self, value: Value, dtype: str) -> Recursion[Value]:
        """A value in its own dtype; or a whole number in any, in which it may wrap around."""
        if (value, dtype) not in self._done:
            self._done[value, dtype] = yield from self._rewritten(value, dtype)
        return self._done[value, dtype]

    def _rewritten(self, value: Value, dtype: str) -> Recursion[Value]:
        if isinstance(value, ir.Literal):
            return value if dtype == value.dtype else _literal(int(value.number), dtype)
        if isinstance(value, ir.Load):
            element = self.owner.element(value)
            is_widened = dtypes.size_of(dtype) > max(dtypes.size_of(element.dtype), 2)
            self.owner.widenings[value.buffer] += self.repeats * is_widened
            return _cast(element, dtype)
        if self._is_idle_cast(value, dtype):
            return (yield from self.as_(value.operands[0], dtype))
        # What chooses among values, be it a condition or an index from data, keeps its dtype.
        op = value.op if isinstance(value, ir.Apply) else Op.SELECT
        data = value.operands[1:] if op is Op.SELECT else value.operands
        lanes = self._working_dtype(value, op, data, dtype)
        wanted = [x.dtype for x in value.operands]
        if lanes:
            wanted[-len(data) :] = [lanes] * len(data)
        operands = yield from each(map(self.as_, _needed_operands(value), wanted))
        if operands == list(value.operands):
            result = value
        elif isinstance(value, ir.Apply):
            own = lanes if lanes and op not in COMPARISONS else value.dtype
            result = apply(op, own, *operands, fuses=value.fuses)
        elif isinstance(value, ir.Let):
            result = ir.Let(value.var, *operands)
        else:
            result = choose(*operands)
        return _cast(result, dtype)

    def _is_idle_cast(self, value: Value, dtype: str) -> bool:
        """Whether it is a cast that changes no bit that `dtype` keeps."""
        if not (isinstance(value, ir.Apply) and value.op is Op.CAST and value in self.ranges):
            return False
        [operand] = value.operands
        if operand not in self.ranges or "bool" in (operand.dtype, value.dtype):
            return False
        are_integers = {operand.dtype, value.dtype, dtype}.issubset(dtypes.INTEGERS)
        drops_more = are_integers and dtypes.size_of(dtype) <= dtypes.size_of(value.dtype)
        return drops_more or self.ranges[operand].fits(value.dtype)

    def _working_dtype(
        self, value: Value, op: Op, data: Sequence[Value], wanted: str
    ) -> str | None:
        """That in which to apply `op` to `data`, unless it is the one they were declared in."""
        if op not in _MODULAR | _ON_VALUES or len({x.dtype for x in data}) != 1:
            return None
        declared = data[0].dtype
        if declared == "bool" or any(x not in self.ranges for x in (value, *data)):
            return None
        needed = self.ranges[value]
        if op not in _MODULAR:
            needed = functools.reduce(operator.or_, map(self.ranges.__getitem__, data), needed)
        size, room = dtypes.size_of(holding(needed)), dtypes.size_of(wanted)
        is_for_integer = wanted in dtypes.INTEGERS
        if op in _MODULAR and is_for_integer:
            size = min(size, room)
        if self.least_bytes > 2 or op not in _ON_BYTES:
            size = max(size, self.least_bytes)
        if room > 2 and self._savings[value] < WORTH_WIDENING:
            size = max(size, 4)
        if declared in dtypes.FLOATS:
            if size > 2 and not is_for_integer:
                return None
        elif size >= dtypes.size_of(declared):
            return None
        dtype = holding(needed, size)
        if dtypes.size_of(dtype) > size or (op in _MODULAR and is_for_integer and room == size):
            return wanted if room == size else f"uint{8 * size}"
        return dtype


def _needed_operands(value: Value) -> Sequence[Value]:
    """A cast from a float saturates, so it needs no clip to the range of its dtype before it."""
    if not (isinstance(value, ir.Apply) and value.op is Op.CAST and value.dtype in dtypes.INTEGERS):
        return value.operands
    (low, high), [x] = dtypes.integer_range(value.dtype), value.operands
    while isinstance(x, ir.Apply) and x.dtype in dtypes.FLOATS:
        match x.op, x.operands:
            case Op.MIN, (inner, ir.Literal(number=n)) | (ir.Literal(number=n), inner) if n >= high:
                x = inner
            case Op.MAX, (inner, ir.Literal(number=n)) | (ir.Literal(number=n), inner) if n <= low:
                x = inner
            case _:
                break
    return [x]


def _cast(value: Value, dtype: str) -> Value:
    return value if value.dtype == dtype else ir.Apply(Op.CAST, dtype, value)


def _literal(number: int, dtype: str) -> Value:
    if dtype in dtypes.FLOATS:
        return ir.Literal(float(number), dtype)
    low, high = dtypes.integer_range(dtype)
    return ir.Literal((number - low) % (high - low + 1) + low, dtype)
