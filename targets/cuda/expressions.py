"""Snippet generation for a GPU: indices and values of the loop IR, as CUDA C++.

Values form a graph, and C++ is a tree. So a node that is used twice, or whose text is long, is
given a name on a line of its own. `(A[i] + 1) * (A[i] + 1)`, with the sum shared, becomes

    const float t = tw::add(A[i], 1.0f);
    ... tw::multiply(t, t)

A GPU's integer units are 32 bits wide, so an index is an `int` wherever its range fits in one.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from schedules.errors import check_repeated_operations
from schedules.lower import ir, words
from targets.cuda.instructions import LANE_TABLE
from targets.export.names import Identifiers
from te.arith import Atom, Compound, Div, Index, Max, Min, Mod, Var
from te.lang import dtypes
from te.lang.dtypes import HALVES
from te.lang.expr import Op
from te.lang.notation import ATOM, Snippet
from te.walk import Recursion, each, unwind

STORED_TYPES = {
    "bool": "u8",
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "float",
    "float64": "double",
    **{dtype: dtype[0] + dtype.lstrip("uint") for dtype in dtypes.INTEGERS},
}
VALUE_TYPES = STORED_TYPES | {"bool": "bool"} | dict.fromkeys(HALVES, "float")

# C++'s precedences, from the loosest. `ATOM` is above them all.
CHOICE, EITHER, BOTH, COMPARISON, SUM, PRODUCT, UNARY = range(ATOM - 7, ATOM)

_COMPARISONS = {Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="}
# nvcc would fuse the operators `+`, `-` and `*` as it saw fit, so those are calls.
_FLOAT_INFIX = {Op.DIV: ("/", PRODUCT)}
_BOOL_INFIX = {Op.AND: ("&&", BOTH), Op.OR: ("||", EITHER), Op.XOR: ("!=", COMPARISON)}
_BITWISE = {Op.AND: "&", Op.OR: "|", Op.XOR: "^"}
# These give a 16-bit float that needs no rounding.
_EXACT = (Op.NEG, Op.ABS, Op.MAX, Op.MIN, Op.SELECT, Op.VIEW)
_LONGEST_EXPRESSION = 100


def fits_int(index: Index) -> bool:
    """Whether 32 bits hold every partial sum of an index."""
    parts = (abs(k) * max(-atom.low, atom.high) for atom, k in index.terms.items())
    return abs(index.constant) + sum(parts) < 2**31


def variable_type(var: Var) -> str:
    """A loop's variable goes one past its last value."""
    return "int" if fits_int(var.index + 1) and not isinstance(var, ir.DataVar) else "i64"


class ExpressionWriter:
    """What is used twice, or is long, gets a line of its own in `lines`."""

    def __init__(self, names: Identifiers, failure_code: Callable[[str], int]) -> None:
        self.names = names
        self.lines: list[str] = []
        self._failure_code = failure_code
        self._known: dict[ir.Value, Snippet] = {}
        self._uses: Counter[ir.Value] = Counter()
        self._work = 0

    def index(self, index: Index) -> Snippet:
        is_wide = not fits_int(index)
        terms = sorted(index.terms.items(), key=lambda term: (term[1] < 0, -abs(term[1])))
        parts = []
        for atom, k in terms:
            code = self._atom(atom)
            if is_wide and not _is_wide(atom):
                code = Snippet(f"(i64){code.within(UNARY)}", UNARY)
            if abs(k) != 1:
                code = Snippet(f"{abs(k)} * {code.within(UNARY)}", PRODUCT)
            parts.append((k, code))
        if index.constant or not parts:
            parts.append((index.constant, Snippet(str(abs(index.constant)))))
        if len(parts) == 1 and parts[0][0] >= 0:
            return parts[0][1]
        text = " ".join(f"{'-' if k < 0 else '+'} {code.within(PRODUCT)}" for k, code in parts)
        return Snippet(text[2:] if text[0] == "+" else "-" + text[2:], SUM)

    def element(self, load: ir.Load) -> str:
        array = self.names.of(load.buffer.memory, load.buffer.memory.name)
        if load.buffer.base:
            array = f"((const {STORED_TYPES[load.dtype]}*){array})"
        return f"{array}[{self.index(load.indices[0]).text}]"

    def condition(self, value: ir.Value) -> str:
        self._start([value])
        return unwind(self._value(value)).text

    def stored(self, values: Sequence[ir.Value]) -> list[str]:
        """Values as memory holds them. If there are several, none changes when one is stored."""
        self._start(values)
        if len(values) == 1:
            return [self._stored(values[0]).text]
        return [self._named(self._stored(x), STORED_TYPES[x.dtype]).text for x in values]

    def _stored(self, value: ir.Value) -> Snippet:
        if value.dtype not in HALVES:
            return unwind(self._value(value))
        if isinstance(value, ir.Load):
            return Snippet(self.element(value))
        if isinstance(value, ir.Apply) and self._uses[value] == 1:  # so it is rounded only once
            return _narrowed(unwind(self._applied(value)), value.dtype)
        return _narrowed(unwind(self._value(value)), value.dtype)

    def _start(self, roots: Sequence[ir.Value]) -> None:
        parts = ir.parts(roots)
        self._known, self._work = {}, -len(parts)
        self._uses = Counter([*roots, *(operand for part in parts for operand in part.operands)])

    @contextmanager
    def _nested(self) -> Iterator[list[str]]:
        """Lines that will be in braces, outside which their variables do not exist."""
        outer, count = self.lines, len(self._known)
        self.lines = []
        yield self.lines
        self.lines = outer
        while len(self._known) > count:
            self._known.popitem()

    def _named(self, code: Snippet, c_type: str) -> Snippet:
        self.lines.append(f"const {c_type} {(name := self.names.fresh('t'))} = {code.text};")
        return Snippet(name)

    def _value(self, node: ir.Value) -> Recursion[Snippet]:
        if node not in self._known:
            self._work += 1
            check_repeated_operations(self._work)
            code = yield from self._compute(node)
            # A shuffle stands alone, since every lane must make it, and in the same order.
            is_shared = self._uses[node] > 1 and not isinstance(node, ir.Literal)
            if is_shared or len(code.text) > _LONGEST_EXPRESSION or isinstance(node, ir.Shuffle):
                code = self._named(code, VALUE_TYPES[node.dtype])
            self._known[node] = code
        return self._known[node]

    def _compute(self, node: ir.Value) -> Recursion[Snippet]:
        match node:
            case ir.Literal():
                return _literal(node.number, node.dtype)
            case ir.Position():
                return Snippet(f"(i64){self.index(node.index).within(UNARY)}", UNARY)
            case ir.Predicate():
                return self._holds(node.index)
            case ir.Load(dtype="bool"):
                return Snippet(f"{self.element(node)} != 0", COMPARISON)
            case ir.Load():
                return _widened(Snippet(self.element(node)), node.dtype)
            case ir.Fail():
                number = self._failure_code(node.message)
                return Snippet(f"tw::fail<{VALUE_TYPES[node.dtype]}>(status, {number})")
            case ir.Shuffle(operands=(value,)):
                return Snippet(f"tw::shuffle({(yield self._value(value)).text}, {node.distance})")
            case ir.Let(operands=(bound, body)):
                index = (yield self._value(bound)).text
                self.names.forget(node.var)  # each branch that needs it has its own
                self.lines.append(f"const i64 {self.names.of(node.var, node.var.name)} = {index};")
                result: Snippet = yield self._value(body)
                return result
            case ir.IfThenElse():
                return (yield from self._chosen(node))
        assert isinstance(node, ir.Apply)
        if (chain := words.dot_chain(node)) and all(x.op in LANE_TABLE for x in chain.dots):
            return (yield from self._dots(chain))
        if node.op is Op.WORD and all(_is_rounded_float(x) for x in node.operands):
            floats = yield from each(self._value(x.operands[0]) for x in node.operands)
            name = f"tw::to_{STORED_TYPES[node.operands[0].dtype]}_pair"
            return Snippet(f"{name}({', '.join(x.text for x in floats)})")
        if small := _small_whole_number(node):
            number = (yield self._value(small[0])).text
            return Snippet(f"tw::small_to_float({number}, {small[1]})")
        first = node.operands[0]
        if node.op is Op.VIEW and isinstance(first, ir.Load) and first.dtype in HALVES:
            bits = f"tw::bits_as<{STORED_TYPES[node.dtype]}>({self.element(first)})"
            return _widened(Snippet(bits), node.dtype)  # with no trip through a float
        if node.op in words.OPERATIONS:
            self._uses.update(node.operands)  # each word is read once for each of its fields
            return (yield from self._value(words.written_out(node)))
        code = yield from self._applied(node)
        return code if node.op in _EXACT else _widened(_narrowed(code, node.dtype), node.dtype)

    def _dots(self, chain: words.DotChain) -> Recursion[Snippet]:
        total: Snippet = yield self._value(chain.total)
        for dot in chain.dots:
            left, right = (yield self._value(dot.operands[0])), (yield self._value(dot.operands[1]))
            total = Snippet(
                f"tw::{LANE_TABLE[dot.op].name}({left.text}, {right.text}, {total.text})"
            )
        return total

    def _chosen(self, node: ir.IfThenElse) -> Recursion[Snippet]:
        test, branches = (yield self._value(node.operands[0])), []
        for branch in node.operands[1:]:
            with self._nested() as lines:
                branches.append((lines, (yield self._value(branch))))
        (first, taken), (second, other) = branches
        if not first and not second:
            return _choice(test, taken, other)
        name = self.names.fresh("t")
        self.lines += [f"{VALUE_TYPES[node.dtype]} {name};", f"if ({test.text}) {{"]
        self.lines += [f"  {line}" for line in (*first, f"{name} = {taken.text};")] + ["} else {"]
        self.lines += [f"  {line}" for line in (*second, f"{name} = {other.text};")] + ["}"]
        return Snippet(name)

    def _applied(self, node: ir.Apply) -> Recursion[Snippet]:
        """Before any rounding to 16 bits."""
        if fused := node.multiply_add():
            codes = yield from each(map(self._value, fused))
            return Snippet(f"tw::fma({', '.join(code.text for code in codes)})")
        operands = yield from each(map(self._value, node.operands))
        return _operation(node.op, node.operands[-1].dtype, node.dtype, operands)

    def _holds(self, index: Index) -> Snippet:
        """Comparing the two sides cannot overflow where their difference would."""
        falling, rest = index.partition(lambda _, k: k < 0)
        if not rest.terms:
            sides, symbol = (-falling, rest + 1), "<"
        else:
            sides, symbol = (rest - rest.constant, -falling - rest.constant), ">="
        return Snippet(f" {symbol} ".join(self.index(side).text for side in sides), COMPARISON)

    def _atom(self, atom: Atom) -> Snippet:
        if isinstance(atom, Var):
            return Snippet(self.names.of(atom, atom.name))
        assert isinstance(atom, Compound)
        codes, c_type = list(map(self.index, atom.operands)), "i64" if _is_wide(atom) else "int"
        if isinstance(atom, Div | Mod) and atom.operands[0].low >= 0 and atom.operands[1].low > 0:
            # Unsigned, a division by a power of two is a shift.
            a, b = codes[0].within(UNARY), codes[1].within(UNARY)
            unsigned = "u64" if _is_wide(atom) else "u32"
            return Snippet(f"{c_type}(({unsigned}){a} {'/' if isinstance(atom, Div) else '%'} {b})")
        functions = {Div: "floor_divide", Mod: "remainder", Min: "minimum", Max: "maximum"}
        if function := functions.get(type(atom)):
            return Snippet(f"tw::{function}<{c_type}>({', '.join(code.text for code in codes)})")
        return Snippet(f"({c_type})" + " * ".join(code.within(UNARY) for code in codes), PRODUCT)


def _is_rounded_float(value: ir.Value) -> bool:
    is_cast = isinstance(value, ir.Apply) and value.op is Op.CAST
    return is_cast and value.dtype in HALVES and value.operands[0].dtype == "float32"


def _small_whole_number(value: ir.Value) -> tuple[ir.Value, int] | None:
    """`(x, zero)`, if the value is the float32 `x - zero` and neither has more than 16 bits."""
    match value:
        case ir.Apply(op=Op.SUB, operands=(ir.Apply(op=Op.CAST) as x, ir.Literal(number=zero))):
            found = _small_whole_number(x)
            return (found[0], int(zero)) if found and abs(zero) < 2**16 and zero % 1 == 0 else None
        case ir.Apply(op=Op.CAST, dtype="float32", operands=(x,)) if x.dtype in dtypes.INTEGERS:
            masks = x.operands if isinstance(x, ir.Apply) and x.op is Op.AND else ()
            is_masked = any(isinstance(y, ir.Literal) and 0 <= y.number < 2**16 for y in masks)
            return (x, 0) if is_masked or dtypes.size_of(x.dtype) <= 2 else None
    return None


def _is_wide(atom: Atom) -> bool:
    if isinstance(atom, Var):
        return variable_type(atom) == "i64"
    assert isinstance(atom, Compound)
    return not all(map(fits_int, (atom.index, *atom.operands)))


def _literal(number: float, dtype: str) -> Snippet:
    c_type = VALUE_TYPES[dtype]
    if dtype == "bool":
        return Snippet("true" if number else "false")
    if dtype == "int32" and abs(number) < 2**31:
        return Snippet(str(number), UNARY)
    if dtype in dtypes.INTEGERS:
        return Snippet(f"{c_type}({number if abs(number) < 2**63 else f'{number % 2**64}ull'})")
    if math.isfinite(number):
        text = repr(float(number)) if dtype == "float64" else f"{np.float32(number)!s}f"
        return Snippet(text, UNARY)
    name = "tw::nan()" if math.isnan(number) else f"{'-' * (number < 0)}tw::infinity()"
    return Snippet(f"(double){name}" if dtype == "float64" else name, UNARY)


def _narrowed(x: Snippet, dtype: str) -> Snippet:
    """A value as memory holds it. Only a 16-bit float differs, which is computed as a `float`."""
    return Snippet(f"tw::to_{STORED_TYPES[dtype]}({x.text})") if dtype in HALVES else x


def _widened(x: Snippet, dtype: str) -> Snippet:
    return Snippet(f"tw::widen({x.text})") if dtype in HALVES else x


def _choice(test: Snippet, taken: Snippet, other: Snippet) -> Snippet:
    return Snippet(f"{test.within(EITHER)} ? {taken.within(EITHER)} : {other.text}", CHOICE)


def _operation(op: Op, source: str, result: str, operands: Sequence[Snippet]) -> Snippet:
    x, c_type = operands[0], VALUE_TYPES[result]
    infix = _BOOL_INFIX if source == "bool" else _FLOAT_INFIX if source in dtypes.FLOATS else {}
    if op is Op.SELECT:
        return _choice(*operands)
    if op is Op.CAST:
        return _cast(x, source, result)
    if op is Op.VIEW:
        bits = _narrowed(x, source).text
        return _widened(Snippet(f"tw::bits_as<{STORED_TYPES[result]}>({bits})"), result)
    if op in _COMPARISONS or op in infix:
        symbol, level = infix.get(op) or (_COMPARISONS[op], COMPARISON)
        left = x.within(level + (level == COMPARISON))
        return Snippet(f"{left} {symbol} {operands[1].within(level + 1)}", level)
    if op is Op.ISNAN:
        return Snippet(f"tw::is_nan({x.text})")
    if op in _BITWISE:
        return Snippet(f"{c_type}({x.within(UNARY)} {_BITWISE[op]} {operands[1].within(UNARY)})")
    if op is Op.NOT and source == "bool":
        return Snippet(f"!{x.within(ATOM)}", UNARY)
    if op is Op.NOT:
        return Snippet(f"{c_type}(~{x.within(UNARY)})")
    if op is Op.NEG and source in dtypes.FLOATS:
        return Snippet(f"-{x.within(ATOM)}", UNARY)
    if op is Op.ABS and source == "bool":
        return x
    return Snippet(f"tw::{op.value}({', '.join(operand.text for operand in operands)})")


def _cast(x: Snippet, source: str, result: str) -> Snippet:
    if result == "bool":
        return Snippet(f"{x.within(SUM)} != 0", COMPARISON)
    if source in dtypes.FLOATS and result in dtypes.INTEGERS:
        return Snippet(f"tw::saturate<{VALUE_TYPES[result]}>({x.text})")
    if VALUE_TYPES[source] == VALUE_TYPES[result] or (source == "float64" and result in HALVES):
        return x
    return Snippet(f"{VALUE_TYPES[result]}({x.text})")
