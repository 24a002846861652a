"""The values of tensors that decide shapes: numbers, or arithmetic on symbolic sizes.

An element's formula is followed back to the sizes, and simplified from the leaves up. Whatever is a
whole number becomes an index, in any dtype. A condition that the sizes leave open is 0 or 1, so
that a choice is right on both of its sides:

    Where(n < 8, 8, n)                          max(n, 8)
    Cast(Ceil(Cast(n, float) / 7.0), int64)     (n + 6) // 7, for n up to 2²⁴
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from te.arith import ONE, ZERO, Index, maximum, minimum, prove
from te.arith.equations import quotient
from te.errors import UnsupportedError
from te.evaluator import evaluate
from te.lang import dtypes
from te.lang.dtypes import Array
from te.lang.expr import TRUE, Call, Const, Expr, Op, Size, converted, from_index
from te.lang.indexing import exact_index, int_or_expr
from te.lang.meaning import formula_at
from te.lang.reductions import Reduce
from te.lang.relations import spelled
from te.lang.shapes import size_variables
from te.lang.tensor import ComputeOp, Read, Tensor, input_placeholders, operations
from tuner.network.graph.constants import holding, value_of
from tuner.network.onnx.relations import Relations
from tuner.network.onnx.rounding import as_quotient

_ROUNDINGS = (Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND)
_SIGNS = {Op.LT: "<", Op.LE: "≤", Op.EQ: "=", Op.NE: "≠"}
_OPPOSITES = {"<": "≥", "≤": ">", "=": "≠", "≠": "="}
_PLAIN: dict[Op, Callable[..., Index]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.NEG: operator.neg,
    Op.MIN: minimum,
    Op.MAX: maximum,
    Op.ABS: lambda x: maximum(x, -x),
    **dict.fromkeys((Op.CAST, *_ROUNDINGS), lambda x: x),
}
_LOGIC: dict[Op, Callable[..., Index]] = {
    Op.AND: minimum,
    Op.OR: maximum,
    Op.NOT: lambda x: 1 - x,
    Op.XOR: lambda x, y: maximum(x - y, y - x),
}
# A reduction over a shape has about as many terms as a tensor has axes.
_MOST_TERMS = 64
# Products of longer indices would be too long for a formula, so their conditions are assumed.
_MOST_NODES = 48


def static_value(
    tensor: Tensor, relations: Relations, examples: Mapping[str, Array], used: set[str]
) -> Any:
    """A number or a tuple. The names of the inputs that it took from `examples` go into `used`.

    A bool that the sizes leave open is assumed to be as at their typical values.
    """
    if (value := value_of(tensor)) is None:
        ops = operations([tensor.op])
        inputs = input_placeholders(ops)
        if unknown := [x.name for x in inputs if x.name not in examples]:
            raise UnsupportedError(
                f"'{tensor.name}' must be known when the model is compiled, but depends on the "
                f"values of the inputs {unknown}"
            )
        if size_variables(ops):
            return SizeArithmetic(relations).values(tensor)
        used.update(x.name for x in inputs)
        value = evaluate(tensor, {x: examples[x.name] for x in inputs})
    return tuple(value.reshape(-1).tolist()) if value.ndim else value.item()


def fixed_extents(tensor: Tensor, relations: Relations) -> list[Tensor] | None:
    """As a constant, a part of a symbolic shape that is fixed, such as the width of a head."""
    op = tensor.op
    if not (
        tensor.dtype == "int64" and isinstance(op, ComputeOp) and op.is_copy and len(op.reads) == 1
    ):
        return None
    shape = op.reads[0].tensor
    is_shape = isinstance(shape.op, ComputeOp) and not shape.op.reads
    if not is_shape or math.prod(x.high for x in tensor.extents) > _MOST_TERMS:
        return None
    with contextlib.suppress(UnsupportedError):
        values = SizeArithmetic(relations).values(tensor)
        if all(isinstance(x, int) for x in (values if tensor.ndim else [values])):
            return [holding(np.array(values, "int64").reshape(tensor.shape), tensor.name)]
    return None


class SizeArithmetic:
    """Simplifies formulas of sizes, and keeps the index that each whole one is."""

    def __init__(self, relations: Relations) -> None:
        self._relations = relations
        self._indices: dict[Expr, Index] = {}
        self._comparisons: dict[Index, tuple[Index, str, Index]] = {}
        self._element = functools.cache(self._element_at)

    def values(self, tensor: Tensor) -> Any:
        """Each is a number, an extent, or a formula of sizes in floats."""
        refusal = UnsupportedError(
            f"'{tensor.name}' follows from a symbolic dimension in a way that integer arithmetic "
            "cannot say; give fixed shapes"
        )
        if any(extent.terms for extent in tensor.extents):
            raise refusal
        values: list[Any] = []
        for at in np.ndindex(tensor.shape):
            if isinstance(expr := self._element(tensor, at), Const):
                values.append(expr.value)
            elif index := self._index(expr):
                values.append(self._decided(index) if expr.dtype == "bool" else int_or_expr(index))
            elif expr.dtype in dtypes.FLOATS and not expr.reads_data:
                values.append(expr)
            else:
                raise refusal
        return tuple(values) if tensor.ndim else values[0]

    def extent(self, formula: Expr) -> Any:
        """The integer that a formula of sizes is."""
        if index := self._index(self._simplified(formula, {})):
            return int_or_expr(index)
        raise UnsupportedError(
            f"the extent `{formula}`, which rounds in a way that integer arithmetic cannot say; "
            "give fixed shapes"
        )

    def decide(self, condition: Expr) -> bool:
        index = self._index(self._simplified(condition, {}))
        assert index
        return self._decided(index) if index.terms else bool(index.constant)

    def _element_at(self, source: Tensor, at: tuple[Index | None, ...]) -> Expr:
        places = [Index.of(i) for i in at if i is not None]
        limits = [x for i, n in zip(places, source.extents, strict=False) for x in (i, n - 1 - i)]
        if len(places) < len(at) or any(x.high < 0 for x in limits):
            return Read(source, [])  # only a branch that is not taken may hold this
        if (value := value_of(source)) is not None and not any(i.terms for i in places):
            return Const(value[tuple(map(int, places))].item(), source.dtype)
        if not isinstance(op := source.op, ComputeOp):
            return Read(source, [])
        for limit in limits:
            self._relations.assume(limit)
        axes = {x: self._whole(i, x.dtype) for x, i in zip(op.axis, places, strict=True)}
        return self._simplified(op.body[source.value_index], dict(axes.items()))

    def _simplified(self, node: Expr, known: dict[Expr, Expr]) -> Expr:
        """`known` begins with the axes. A branch that is not taken is not looked at."""
        if node in known:
            return known[node]
        if isinstance(node, Call) and node.op is Op.SELECT:
            condition = self._simplified(node.operands[0], known)
            if isinstance(condition, Const):
                return self._simplified(node.operands[1 if condition.value else 2], known)
        result = node
        if isinstance(node, Reduce):
            result = self._reduced(node, known)
        elif isinstance(node, Read | Call):
            operands = [self._simplified(x, known) for x in node.operands]
            if isinstance(node, Read):
                result = self._element(node.tensor, tuple(map(self._index, operands)))
            else:
                result = self._applied(Call(node.op, node.dtype, operands))
        known[node] = result
        return result

    def _reduced(self, node: Reduce, known: Mapping[Expr, Expr]) -> Expr:
        """Term by term, as for the product of a shape."""
        reducer, ranges = node.reducer, [(x.start, x.extent) for x in node.axes]
        is_symbolic = any(x.terms for pair in ranges for x in pair)
        if is_symbolic or len(node.sources) > 1 or node.where is not TRUE:
            return node
        if math.prod(int(count) for _, count in ranges) > _MOST_TERMS:
            return node
        total = reducer.identity[0]
        for at in itertools.product(*(range(int(x), int(x + count)) for x, count in ranges)):
            axes: dict[Expr, Expr] = {
                x: Const(i, x.dtype) for x, i in zip(node.axes, at, strict=True)
            }
            term = self._simplified(node.sources[0], {**known, **axes})
            pair: dict[Expr, Expr] = {reducer.left[0]: total, reducer.right[0]: term}
            total = self._simplified(reducer.combined[0], pair)
        return total

    def _index(self, expr: Expr) -> Index | None:
        if isinstance(expr, Const):
            is_whole = abs(expr.value) <= 2**63 - 1 and expr.value == int(expr.value)
            return Index.of(int(expr.value)) if is_whole else None
        return expr.var.index if isinstance(expr, Size) else self._indices.get(expr)

    def _whole(self, index: Index, dtype: str) -> Expr:
        """A narrow dtype must hold it exactly."""
        index = self._relations.settled(index)
        if not index.terms:
            return Const(formula_at(converted(from_index(index), dtype), {}).item(), dtype)
        if dtype not in ("bool", dtypes.INDEX):
            most = 2 ** (np.finfo(dtype).nmant + 1) if dtype.startswith("float") else 256
            low, high = dtypes.integer_range(dtype) if dtype in dtypes.INTEGERS else (-most, most)
            self._relations.assume(high - index)
            self._relations.assume(index - low)
        expr = converted(from_index(index), dtype)
        self._indices[expr] = index
        return expr

    def _applied(self, node: Call) -> Expr:
        operands = node.operands
        if all(isinstance(operand, Const) for operand in operands):
            return Const(formula_at(node, {}).item(), node.dtype)
        indices = [index for operand in operands if (index := self._index(operand))]
        if len(indices) == len(operands):
            index = self._of_indices(node, indices)
        elif node.op in _ROUNDINGS or (node.op is Op.CAST and node.dtype in dtypes.INTEGERS):
            index = self._rounded(node)
        else:
            index = None
        if index and index.nodes > _MOST_NODES and node.dtype != "bool":
            index = self._relations.as_is_typical(index)
        is_exact = index and (not index.terms or exact_index(from_index(index)))
        return self._whole(index, node.dtype) if index and is_exact else node

    def _of_indices(self, call: Call, operands: Sequence[Index]) -> Index | None:
        relations, op = self._relations, call.op
        if op in _SIGNS:
            return self._compared(operands[0], _SIGNS[op], operands[1])
        if op is Op.CAST and call.dtype == "bool":
            return self._compared(operands[0], "≠", ZERO)
        if op is Op.SELECT:
            return self._chosen(*operands)
        if op in _LOGIC:
            return _LOGIC[op](*operands) if call.dtype == "bool" else None
        if op is Op.MUL and all(map(relations.holds, operands)):
            relations.note(operands[0] * operands[1])  # which is hard to see once multiplied out
        if op in (Op.FLOORDIV, Op.MOD, Op.FMOD, Op.DIV):
            return self._divided(op, *operands)
        if op is Op.SQRT:
            return next((x for x in _roots(operands[0]) if relations.holds(x)), None)
        return _PLAIN[op](*operands) if op in _PLAIN else None

    def _divided(self, op: Op, x: Index, divisor: Index) -> Index | None:
        if divisor == ZERO:
            return None
        if divisor.terms:
            self._relations.assume(divisor - 1)
        whole = quotient(x, divisor)
        rest = x - whole * divisor
        if op is Op.DIV:
            return whole if rest == ZERO else None
        if op is Op.FMOD and not (self._relations.holds(x) and self._relations.holds(divisor)):
            return None
        if op is Op.FLOORDIV:
            return whole
        return x % (maximum(divisor, ONE) if divisor.terms else divisor) if rest != ZERO else ZERO

    def _compared(self, a: Index, sign: str, b: Index) -> Index:
        relations, gap = self._relations, b - a
        if sign == "<" and b == ZERO and relations.holds_unless_empty(a):
            # Exporters write a division that truncates for one that rounds down.
            relations.assume(a)
            return ZERO
        if sign in "<≤":
            index = minimum(maximum(gap + (sign == "≤"), ZERO), ONE)
        else:
            # Exporters ask whether an extent is -1, which stands for "as it is".
            if b == -ONE and not relations.holds(a) and relations.hint(a) >= 0:
                relations.assume(a)
                return Index.of(int(sign == "≠"))
            differs = minimum(maximum(gap, -gap), ONE)
            index = differs if sign == "≠" else 1 - differs
        index = relations.settled(index)
        self._comparisons[index], self._comparisons[1 - index] = (
            (a, sign, b),
            (a, _OPPOSITES[sign], b),
        )
        return index

    def _chosen(self, condition: Index, if_true: Index, if_false: Index) -> Index:
        lead = if_true - if_false
        a, sign, b = self._comparisons.get(condition, (ZERO, "=", ZERO))
        if sign in "<≤≥>":
            taken = (b - a if sign in "<≤" else a - b) - (sign in "<>")
            for extremum, x in ((maximum, lead), (minimum, -lead)):
                if prove(x, [taken]) and prove(-x, [-1 - taken]):
                    return extremum(if_true, if_false)
        if exact_index(from_index(both := if_false + lead * condition)):
            return both
        return if_true if self._decided(condition) else if_false

    def _decided(self, condition: Index) -> bool:
        relations = self._relations
        value = relations.hint(condition)
        claim, text = condition - 1 if value else -condition, ""
        if comparison := self._comparisons.get(condition if value else 1 - condition):
            a, sign, b = comparison
            if sign == "=":
                relations.equate(a, b)
            elif sign == "≠":
                text = f"{spelled(a)} ≠ {spelled(b)}"
            else:
                claim = (b - a if sign in "<≤" else a - b) - (sign in "<>")
        relations.assume(claim, text)
        return bool(value)

    def _rounded(self, call: Call) -> Index | None:
        """A float that is rounded: a ratio of two whole numbers, or any formula of just one."""
        [x] = call.operands
        if x.reads_data or x.dtype not in dtypes.FLOATS:
            return None
        if isinstance(x, Call) and x.op is Op.DIV and call.op is not Op.ROUND:
            a, b = map(self._index, x.operands)
            # A ratio of numbers that the dtype holds is never rounded on to a whole one.
            if a and b and self._relations.holds(b - 1):
                if call.op is Op.CEIL:
                    return quotient(a + b - 1, b)
                if call.op is Op.FLOOR or self._relations.holds(a):
                    return quotient(a, b)
        return self._fitted(call)

    def _fitted(self, call: Call) -> Index | None:
        """A quotient is fitted on each side of 0 that the formula's one whole number can be on."""
        relations, argument = self._relations, Size("argument")
        found: dict[Index, None] = {}

        def formula(node: Expr, sign: int) -> Expr:
            if not isinstance(node, Const) and (index := self._index(node)):
                found[index] = None
                return converted(argument * sign, node.dtype)
            operands = [formula(x, sign) for x in node.operands]
            return node.with_operands(operands) if operands else node

        formulas = {sign: formula(call, sign) for sign in (1, -1)}
        if len(found) != 1:
            return None
        [index] = found
        sides = []
        for sign in [1] if relations.holds(index) else [1, -1]:
            fit, n = as_quotient(formulas[sign], argument), index * sign
            if not fit or (fit.is_cut_short and not relations.holds(fit.limit - n)):
                return None
            sides.append((fit, n))
        total = sides[0][0].at(ZERO)
        for fit, n in sides:
            relations.assume(fit.limit - n)
            total += fit.at(relations.settled(maximum(n, ZERO))) - fit.at(ZERO)
        return total


def _roots(square: Index) -> list[Index]:
    """The whole square root of `4 * n * n`, and the like."""
    if len(square.terms) != 1 or square.constant:
        return []
    [(atom, k)] = square.terms.items()
    factors = list(atom.factors)
    root = Index.of(round(abs(k) ** 0.5))
    for factor in dict.fromkeys(factors):
        for _ in range(factors.count(factor) // 2):
            root *= factor
    return [root] if root * root == square else []
