"""The matcher: whether a stage is a sum of products, and how narrow its factors really are.

A formula widens its operands before it multiplies them, perhaps in other stages, and perhaps takes
a zero point from them and pads them. So a factor is followed back through casts, sums, selections
and the stages that hold those, to a narrow value and an offset that is the same in every term:

    X[i, k].astype("int32") - Z[i]            X[i, k], from 0 to 255, and the offset -Z[i]
    if_then_else(k < 5, the same, 0)          if_then_else(k < 5, X[i, k], Z[i]), and -Z[i]
    (W[k] & 15).astype("int32") - 8           W[k] & 15, from 0 to 15, and the offset -8

A whole number that multiplies every term alike, as in `a * b * 3`, multiplies the sum instead. A
float32 sum of whole numbers is a sum of integers, if it cannot grow large enough to be rounded.

The square of a difference, `(A[i, k] - B[j, k]) ** 2`, would have a word for each i and j. It is
expanded to -2 times the product of the two, plus their squares, which are summed apart.

Ranges come from dtypes and interval arithmetic. The values of constants are not looked at, since a
trace must also fit a layer that has other weights.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from schedules.dataflow import element_of
from schedules.state import Graph, StageState
from te.arith import ZERO, maximum, product
from te.lang import dtypes
from te.lang.expr import TRUE, Axis, Call, Const, Expr, Op, converted, nodes, select
from te.lang.irregular import irregularity
from te.lang.ranges import FormulaRanges, Range
from te.lang.reductions import Reduce, plain_reducer
from te.lang.tensor import ComputeOp, Read

_DEEPEST = 32  # casts, sums, selections and stages that a factor is followed through
_MOST_OPERATIONS = 256  # in a term of floats that may be whole numbers
_ROUNDINGS = (Op.ROUND, Op.FLOOR, Op.CEIL, Op.TRUNC)


class Factor(NamedTuple):
    """`whole` is `narrow + offset + literal`, in arithmetic that wraps around at 32 bits."""

    whole: Expr
    narrow: Expr
    offset: Expr | None = None  # in int32
    literal: int = 0

    @property
    def axes(self) -> set[Axis]:
        """Those that move its narrow value."""
        return axes_in(self.narrow)


def axes_in(formula: Expr) -> set[Axis]:
    return {node for node in nodes([formula]) if isinstance(node, Axis)}


def product_of(graph: Graph, stage: StageState) -> Product | None:
    """If the stage sums products of two whole numbers, or of two 16-bit floats in float32."""
    reduction = stage.op.reduction if isinstance(stage.op, ComputeOp) else None
    if reduction is None or reduction.reducer.plain is not plain_reducer(Op.ADD, reduction.dtype):
        return None
    if irregularity(stage.op):  # its words would hold every term for every element
        return None
    if reduction.dtype != "float32" and reduction.dtype not in dtypes.INTEGERS:
        return None
    found = Product(graph, reduction, reduction.sources[0])
    if found.factors or found.is_integer:
        return found if found.factors else None
    term = _in_integers(_RangesAcrossStages(graph), reduction.sources[0], _MOST_OPERATIONS)
    if term is None:
        return None
    found = Product(graph, reduction, term)
    return found if found.factors and found.sums_fit(term, "float32") else None


class Product:
    """`scale` times a sum of the products of two `factors`, over the terms for which `where` holds.

    The sums of the terms in `apart`, each of which only some axes move, are added to that.
    `term` is that of the reduction, or the same value in the dtype in which to work out the sum.
    """

    def __init__(self, graph: Graph, reduction: Reduce, term: Expr) -> None:
        self.graph, self.reduction, self.where = graph, reduction, reduction.where
        self.dtype, self.is_integer = term.dtype, term.dtype in dtypes.INTEGERS
        self.scale: Expr | None = None
        self._ranges = _RangesAcrossStages(graph)
        operands = self._operands(term)
        self.apart: list[Expr] = []
        if operands and operands[0] is operands[1] and self.is_integer and self.where is TRUE:
            operands = self._expanded_square(operands[0]) or operands
        # Those that the formula evaluates only under a condition which they do not hold themselves.
        self.unguarded: list[Expr] = []
        if operands and self.where is not TRUE:
            operands = self._masked(operands)
        self.factors = [self._factor(operand, _DEEPEST) for operand in operands]
        if not self.is_integer and any(x.narrow.dtype not in dtypes.HALVES for x in self.factors):
            self.factors = []

    @property
    def depths(self) -> list[Axis]:
        """The reduce axes that move both factors: a matrix product's k."""
        common = self.factors[0].axes & self.factors[1].axes
        return [axis for axis in self.reduction.axes if axis in common]

    def range_of(self, value: Expr) -> Range:
        """Of an integer."""
        self._ranges.of(value)
        return self._ranges.known[value]

    def sums_fit(self, term: Expr, dtype: str) -> bool:
        """Whether a dtype holds every partial sum, with this as the term."""
        count = product(maximum(axis.extent, ZERO) for axis in self.reduction.axes).value
        low, high = self.range_of(term)
        return count is not None and Range(low * count, high * count).fits(dtype)

    def _operands(self, term: Expr) -> Sequence[Expr]:
        """A 16-bit product is fused into its sum, and so is not rounded."""
        for _ in range(_DEEPEST):
            match term := self._unscaled(term):
                case Read() if _formula_behind(self.graph, term) is not None:
                    term = self._expanded(term)
                case Call(op=Op.CAST, operands=[inner]) if self._keeps_value(term):
                    term = inner
                case Call(op=Op.SELECT, operands=[test, kept, Const(value=0)]):
                    term, self.where = kept, _both(self.where, test)
                case Call(op=Op.SELECT, operands=[test, Const(value=0), kept]):
                    term, self.where = kept, _both(self.where, ~test)
                case Call(op=Op.MUL) if not self.is_integer or self._is_exact(term):
                    return [self._unscaled(x) for x in term.operands]
                case _:
                    break
        return ()

    def _expanded_square(self, root: Expr) -> Sequence[Expr]:
        """The two parts of a sum or a difference, if each has a spatial axis of its own."""
        for _ in range(_DEEPEST):
            match root:
                case Read() if _formula_behind(self.graph, root) is not None:
                    root = self._expanded(root)
                case Call(op=Op.CAST, operands=[inner]) if self._keeps_value(root):
                    root = inner
                case _:
                    break
        if not (isinstance(root, Call) and root.op in (Op.ADD, Op.SUB) and self._is_exact(root)):
            return ()
        parts = [converted(x, self.dtype) for x in root.operands]
        first, second = (axes_in(x).difference(self.reduction.axes) for x in parts)
        if first <= second or second <= first or any(map(self._is_invariant, parts)):
            return ()
        self.apart = [x * x if self.scale is None else x * x * self.scale for x in parts]
        twice = converted(Const(2 if root.op is Op.ADD else -2, "int64"), self.dtype)
        self.scale = twice if self.scale is None else self.scale * twice
        return parts

    def _unscaled(self, value: Expr) -> Expr:
        """Without the signs and factors that are the same in every term. `scale` takes those."""
        while self.is_integer and self._is_exact(value):
            match value:
                case Call(op=Op.NEG, operands=[rest]):
                    scale = converted(Const(-1, "int64"), self.dtype)
                case Call(op=Op.MUL, operands=[rest, scale]) if self._is_scale(scale):
                    pass
                case Call(op=Op.MUL, operands=[scale, rest]) if self._is_scale(scale):
                    pass
                case _:
                    break
            value, scale = rest, converted(scale, self.dtype)
            self.scale = scale if self.scale is None else self.scale * scale
        return value

    def _is_scale(self, value: Expr) -> bool:
        return self._is_invariant(value) and not value.needs_guard

    def _masked(self, operands: Sequence[Expr]) -> Sequence[Expr]:
        """A condition goes into a factor that has all its axes, where it guards the reads too.

        A sum of floats keeps it as well, since the other factor may be infinite.
        """
        needed = axes_in(self.where)
        owners = [n for n, x in enumerate(operands) if needed <= axes_in(x)]
        owner = max(owners, key=lambda n: operands[n].needs_guard, default=None)
        self.unguarded = [x for n, x in enumerate(operands) if n != owner]
        if owner is None:
            return operands
        masked = list(operands)
        masked[owner] = select(self.where, operands[owner], Const(0, operands[owner].dtype))
        self.where = TRUE if self.is_integer else self.where
        return masked

    def _factor(self, value: Expr, depth: int) -> Factor:
        found = self._followed(value, depth - 1) if depth else None
        return found._replace(whole=value) if found else Factor(value, value)

    def _followed(self, value: Expr, depth: int) -> Factor | None:
        """One step back from a factor, if there is one to take."""
        is_widened = dtypes.size_of(value.dtype) > (1 if self.is_integer else 2)
        match value:
            case Read() if is_widened and _formula_behind(self.graph, value) is not None:
                inner = self._factor(expanded := self._expanded(value), depth)
                return None if inner.narrow is expanded else inner
            case Call(op=Op.CAST, operands=[operand]) if self._keeps_value(value):
                return self._factor(operand, depth)
            case Call(op=Op.ADD | Op.SUB) if self.is_integer and self._is_exact(value):
                return self._without_offset(value, depth)
            case Call(op=Op.SELECT, operands=[test, kept, Const() as padding]):
                return self._padded(self._factor(kept, depth), test, padding)
            case Call(op=Op.SELECT, operands=[test, Const() as padding, kept]):
                return self._padded(self._factor(kept, depth), ~test, padding)
        return None

    def _without_offset(self, total: Call, depth: int) -> Factor | None:
        value, offset = total.operands
        if total.op is Op.ADD and self._is_invariant(value):
            value, offset = offset, value
        if not self._is_invariant(offset):
            return None
        inner, sign = self._factor(value, depth), 1 if total.op is Op.ADD else -1
        if (known := self.range_of(offset)).low == known.high:
            return inner._replace(literal=inner.literal + sign * known.low)
        offset = converted(offset, "int32") if sign > 0 else -converted(offset, "int32")
        return inner._replace(offset=offset if inner.offset is None else inner.offset + offset)

    def _padded(self, inner: Factor, test: Expr, padding: Const) -> Factor | None:
        """The narrow value is padded with what the offset turns into the factor's padding."""
        narrow = inner.narrow
        if not self.is_integer:
            filler: Expr = Const(padding.value, narrow.dtype)
            is_same = isinstance(filler, Const) and filler.value == padding.value
            return inner._replace(narrow=select(test, narrow, filler)) if is_same else None
        if not Range(number := int(padding.value) - inner.literal, number).fits("int32"):
            return None
        filler = Const(number, "int32")
        match inner.offset:
            case Call(op=Op.NEG, operands=[zero_point]) if not number:
                filler = zero_point
            case Expr() as offset:
                filler = filler - offset
        dtype = narrow.dtype if self.range_of(filler).fits(narrow.dtype) else "int32"
        if not self.range_of(narrow).fits(dtype):
            return None
        filler = Const(number, dtype) if inner.offset is None else converted(filler, dtype)
        return inner._replace(narrow=select(test, converted(narrow, dtype), filler))

    def _is_invariant(self, value: Expr) -> bool:
        return axes_in(value).isdisjoint(self.reduction.axes)

    def _keeps_value(self, cast: Expr) -> bool:
        [operand] = cast.operands
        if not self.is_integer:
            return cast.dtype == "float32" and operand.dtype in dtypes.HALVES
        if operand.dtype in dtypes.FLOATS or cast.dtype == "bool":
            return False
        return self._keeps_32_bits(cast, operand) or self.range_of(operand).fits(cast.dtype)

    def _is_exact(self, value: Expr) -> bool:
        """Whether an operation wraps around only in bits that the sum drops."""
        return self._keeps_32_bits(value) or not self._ranges.may_wrap(value)

    def _keeps_32_bits(self, *values: Expr) -> bool:
        sum_bytes = dtypes.size_of(self.dtype)
        return sum_bytes <= 4 and all(dtypes.size_of(x.dtype) >= sum_bytes for x in values)

    def _expanded(self, read: Read) -> Expr:
        return element_of(self.graph.producer(read.tensor).formula, read)


class _RangesAcrossStages(FormulaRanges):
    """A read has the range of the formula behind it, and a cast that of the clip before it."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph

    def sources(self, node: Expr) -> Sequence[Expr]:
        if node.dtype in dtypes.FLOATS:
            return ()
        if isinstance(node, Read):
            return [] if (formula := _formula_behind(self.graph, node)) is None else [formula]
        return node.operands

    def unwrapped(self, node: Expr) -> Range | None:
        match node:
            case Read():
                return next((self.known[formula] for formula in self.sources(node)), None)
            case Call(op=Op.CAST, operands=[x]) if (
                x.dtype in dtypes.FLOATS and node.dtype != "bool"
            ):
                return self._clipped(x, Range(*dtypes.integer_range(node.dtype)))
        return super().unwrapped(node)

    def _clipped(self, value: Expr, limits: Range) -> Range:
        """Of a float that is made an integer within `limits`. NaN becomes 0."""
        low, high = limits
        for _ in range(_DEEPEST):
            match value:
                case Read() if (formula := _formula_behind(self.graph, value)) is not None:
                    value = formula
                case Call(op=op, operands=[inner]) if op in _ROUNDINGS:
                    value = inner
                case Call(op=Op.MIN, operands=[x, Const(value=n)] | [Const(value=n), x]) if n >= 0:
                    value, high = x, math.ceil(min(n, high))
                case Call(op=Op.MAX, operands=[x, Const(value=n)] | [Const(value=n), x]) if n <= 0:
                    value, low = x, math.floor(max(n, low))
                case _:
                    break
        return Range(low, high)


def _in_integers(ranges: _RangesAcrossStages, value: Expr, budget: int) -> Expr | None:
    """A float32 as an int64, if it is made of whole numbers and is never rounded.

    It looks at no more than about `budget` operations.
    """

    def whole(*operands: Expr) -> list[Expr]:
        found = []
        for operand in operands:
            if (x := _in_integers(ranges, operand, (budget - 1) // len(operands))) is None:
                return []
            found.append(x)
        return found

    result: Expr
    match value:
        case _ if budget < 0:
            return None
        case Const() if float(value.value).is_integer() and abs(value.value) < 2**31:
            result = Const(int(value.value), "int64")
        case Call(op=Op.CAST, operands=[x]) if x.dtype not in dtypes.FLOATS and x.dtype != "uint64":
            result = converted(x, "int64")
        case Call(op=Op.ADD | Op.SUB | Op.MUL | Op.NEG) if operands := whole(*value.operands):
            result = Call(value.op, "int64", operands)
        case Call(op=Op.SELECT, operands=[test, a, b]) if operands := whole(a, b):
            result = select(test, *operands)
        case Read() if _formula_behind(ranges.graph, value) is not None:
            behind = element_of(ranges.graph.producer(value.tensor).formula, value)
            return _in_integers(ranges, behind, budget - 1)
        case _:
            return None
    values = ranges.of(result)
    return result if values and values.fits("float32") else None


def _formula_behind(graph: Graph, read: Read) -> Expr | None:
    """That of an elementwise stage which no hand schedule has tied to a loop."""
    stage = graph.producer(read.tensor)
    is_tied = stage.attachment or stage.attached or stage.stored_for
    if is_tied or not isinstance(stage.op, ComputeOp) or stage.op.reduction is not None:
        return None
    is_plain = not any(index.reads_data for index in read.operands)
    return stage.op.body[read.tensor.value_index] if is_plain else None


def _both(first: Expr, second: Expr) -> Expr:
    """The second is evaluated only where the first holds."""
    if first is TRUE:
        return second
    return select(first, second, False) if second.needs_guard else first & second
