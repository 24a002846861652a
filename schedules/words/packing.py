"""The rewriting itself: each factor's fields, its words and their sums, and the product of those.

A factor is its fields plus an offset, `a + α`. Where its narrow value does not fit them, the offset
takes the difference: an int8 is a uint8 less 128. Over K terms,

    Σ (a + α) * (b + β)  =  Σ a * b  +  β * Σ a  +  α * Σ b  +  K * α * β

and that holds in arithmetic that wraps around, too. The sum of a constant is taken once, at build.
A sum that no two results share is taken along with the product, to spare a pass through memory.

Whole numbers may also be float32, one to a word, if no sum is rounded. A multiply-add is then one
instruction, where that of integers is two or three.

A constant that needs only half of each byte is stored so. Two words of 4-bit weights are one, and
are told apart in registers, by `w & 0x0F0F0F0F` and `(w >> 4) & 0x0F0F0F0F`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

from schedules import dataflow
from schedules.errors import ScheduleError
from schedules.state import Graph, StageState
from schedules.words.coordinates import Coordinates
from schedules.words.dots import DOTS, FIELDS, WORD
from schedules.words.factors import Factor, Product, axes_in, product_of
from te.arith import ONE, ZERO, Index, ceil_div, maximum, product
from te.errors import DeclarationError
from te.lang import dtypes
from te.lang.bounds import with_proved_reads
from te.lang.expr import (
    TRUE,
    Axis,
    Call,
    Const,
    Expr,
    Op,
    converted,
    from_index,
    nodes,
    rewrite,
    select,
)
from te.lang.indexing import exact_index
from te.lang.ranges import Range
from te.lang.reductions import Reduce, plain_reducer
from te.lang.sharing import merged
from te.lang.tensor import ComputeOp, Read, Safety, Tensor, spatial_axes

_T = TypeVar("_T")


def pack_terms(graph: Graph, stage: StageState, axis: Axis, fields: Sequence[str]) -> list[Tensor]:
    """Rewrite the stage, and return the words of each factor."""
    dataflow.check_reduction_can_move(stage, "pack the terms of", "pack_terms")
    if (found := product_of(graph, stage)) is None:
        raise ScheduleError(
            f"cannot pack the terms of '{stage.name}': it is not a sum of products of two "
            "integers, or of two 16-bit floats in float32."
        )
    packing = Packing(stage, found, axis, fields)
    formula = packing.formula()
    for op in packing.new:
        graph.add(op)
    graph.set_formula(stage, formula)
    dataflow.replace_reduction_loops(stage, list(formula.reduce_axis))
    return [operand.words for operand in packing.operands]


class Packing:
    """One way to pack a product. Making it checks that it can be done, and changes nothing."""

    def __init__(
        self, stage: StageState, found: Product, depth: Axis, fields: Sequence[str]
    ) -> None:
        self.op, self.product, self.depth = stage.formula, found, depth
        if not isinstance(depth, Axis) or depth not in set(self.op.reduce_axis):
            self.refuse(f"'{depth}' is not one of its reduce axes, {list(self.op.reduce_axis)}")
        if stage.attached or any(stage in found.graph.cell(x) for x in found.graph.scans()):
            self.refuse("it is part of a scan, or has a stage attached")
        self.dot, self._is_swapped = self._operation(fields)
        self.new: list[ComputeOp] = []
        pairs = zip(found.factors, fields, strict=True)
        self.operands = [Operand(self, factor, name) for factor, name in pairs]
        self.words_per_step = max(operand.folds for operand in self.operands)
        self.terms_per_step = self.words_per_step * self.operands[0].field.per_word
        self.steps = ceil_div(depth.extent, self.terms_per_step)
        self.is_padded = self.steps * self.terms_per_step != depth.extent
        has_offsets = any(operand.offset is not None for operand in self.operands)
        if found.where is not TRUE and (has_offsets or depth in axes_in(found.where)):
            self.refuse(f"its condition, {found.where}, cannot be made part of one factor")
        if dtypes.size_of(found.dtype) > 4 and not self.sums_fit("int32"):
            self.refuse("its sum may need more than 32 bits")

    def formula(self) -> ComputeOp:
        """The stage's new formula. The stages that it reads are then in `new`."""
        for operand in self.operands:
            operand.declare()
        left, right = self.operands
        pairs = (left, right), (right, left)
        corrections = [(x, other.offset) for x, other in pairs if other.offset is not None]

        def term(step: Axis, n: int) -> Expr:
            own = (
                offset * x.field_sum(x.word(step, n))
                for x, offset in corrections
                if not x.is_shared
            )
            return functools.reduce(
                operator.add, [*own, self.dot_of(left.word(step, n), right.word(step, n))]
            )

        total = self.sum_of_words(self.op.reduce_axis, term, self.product.where)
        if self.product.is_integer:
            total = converted(total, "int32")
        for operand, offset in corrections:
            if operand.is_shared:
                total += offset * operand.sums()
        if left.offset is not None and right.offset is not None:
            total += left.offset * right.offset * converted(from_index(self._terms), "int32")
        if (scale := self.product.scale) is not None:
            total = converted(total, scale.dtype) * scale
        for square in self.product.apart:
            total += self.summed_apart(square, self.op.reduce_axis, f"{self.op.name}.squares")
        whole = self.product.reduction
        total = converted(total, whole.dtype)
        body = rewrite(self.op.body, lambda node, _: total if node is whole else None)
        return ComputeOp(self.op.name, self.op.axis, merged(body))

    def dot_of(self, *words: Expr) -> Expr:
        """Of a word of each factor, in their order."""
        return Call(self.dot, DOTS[self.dot].dtype, words[:: -1 if self._is_swapped else 1])

    def sum_of_words(
        self, axes: Sequence[Axis], term: Callable[[Axis, int], Expr], where: Expr = TRUE
    ) -> Expr:
        """A sum over `axes`, in steps along the depth. `term` is for the nth word of a step."""
        step = self.depth
        if self.terms_per_step > 1:
            step = Axis(step.name, ZERO, self.steps, is_reduction=True)
        total = functools.reduce(operator.add, (term(step, n) for n in range(self.words_per_step)))
        axes = [step if axis is self.depth else axis for axis in axes]
        return Reduce(plain_reducer(Op.ADD, total.dtype), [total], axes, where)

    def summed_apart(self, term: Expr, axes: Sequence[Axis], name: str) -> Expr:
        """The read of a new stage that sums over `axes`, and has only the axes that it needs."""
        moving = axes_in(term)
        spatial = [axis for axis in self.op.axis if axis in moving]
        total = Reduce(plain_reducer(Op.ADD, term.dtype), [term], axes, TRUE)
        copies = dataflow.spatial_copies(spatial)
        body = dataflow.substitute([total], dict(zip(spatial, copies, strict=True)))
        self.new.append(ComputeOp(name, copies, body))
        return Read(self.new[-1].output(0), spatial)

    def sums_fit(self, dtype: str) -> bool:
        """Whether a dtype holds every partial sum of the two factors' products."""
        a, b = (converted(factor.whole, "int64") for factor in self.product.factors)
        return self.product.sums_fit(a * b, dtype)

    def refuse(self, why: str) -> NoReturn:
        raise ScheduleError(f"cannot pack the terms of '{self.op.name}': {why}.")

    @property
    def _terms(self) -> Index:
        return product(maximum(axis.extent, ZERO) for axis in self.op.reduce_axis)

    def _operation(self, fields: Sequence[str]) -> tuple[Op, bool]:
        """The one that takes these fields, and whether it takes them the other way round."""
        given = list(fields) if isinstance(fields, list | tuple) else []
        pairs = {op: [dot.left, dot.right] for op, dot in DOTS.items()}
        op = next((op for op, pair in pairs.items() if pair in (given, given[::-1])), None)
        if op is None:
            self.refuse(f"fields must be one of {list(pairs.values())}, not {fields!r}")
        return op, given[0] != DOTS[op].left


class Operand:
    """One factor, as fields and an `offset`. A stored word holds `folds` words of them."""

    words: Tensor
    _fields: Tensor

    def __init__(self, packing: Packing, factor: Factor, field: str) -> None:
        self._packing, self.field = packing, FIELDS[field]
        graph, reads = (
            packing.product.graph,
            [x for x in nodes([factor.narrow]) if isinstance(x, Read)],
        )
        self.name = max(reads, key=lambda x: x.tensor.ndim).name if reads else packing.op.name
        constants = graph.constant_stages([x for stage in graph.outputs for x in stage.outputs])
        self.is_constant = all(graph.producer(read.tensor) in constants for read in reads)
        self.value, self.offset, self.folds, self.flips_sign = factor.narrow, None, 1, False
        self.bits = self.field.bits  # that its values need
        if self.field.values and packing.product.is_integer:
            self.offset = self._fit(factor, self.field.values, field)
        elif packing.product.is_integer and field == "float32":
            if not packing.sums_fit(field):
                packing.refuse("its sum may pass 2**24, and would be rounded in float32")
            low, high = packing.product.range_of(factor.whole)
            self.value, self.bits = factor.whole, (high - low).bit_length()
        elif packing.product.is_integer or self.field.dtype not in (self.value.dtype, "float32"):
            packing.refuse(f"`{factor.whole}` is {self.value.dtype}, which {field} does not hold")
        self._gathers = any(read.safety is Safety.CHECKED for read in reads)
        self._may_check = self._gathers and factor.whole not in set(packing.product.unguarded)
        self._depth = packing.depth if self.field.per_word > 1 else None
        self.coordinates = Coordinates(self.value, self._depth, merged=not self._gathers)

    def _fit(self, factor: Factor, room: Range, field: str) -> Expr | None:
        """Make `value` fit the room of a field, and return what that leaves of the factor."""
        range_of, half = self._packing.product.range_of, Range(0, (1 << self.field.bits // 2) - 1)
        values, offset, literal = range_of(factor.narrow), factor.offset, factor.literal
        self.bits = (values.high - values.low).bit_length()
        if self.is_constant and self.field.bits == 8 and self.bits <= 4:
            room, self.folds = half, 2
        if offset is not None and _holds(room, whole := range_of(factor.whole)):
            self.value, values, offset, literal = factor.whole, whole, None, 0
        shifts = (literal, 0, room.low - values.low)
        shift = next(
            (n for n in shifts if _holds(room, Range(values.low + n, values.high + n))), None
        )
        if shift is None:
            self._packing.refuse(
                f"`{factor.narrow}` runs from {values.low} to {values.high}, which {field} does "
                "not hold"
            )
        # Adding half of a field's range inverts its highest bit, in four fields at once.
        is_byte = self.value.dtype in ("uint8", "int8") and self.field.bits == 8
        self.flips_sign = is_byte and abs(shift) == 128 and not self.is_constant
        if shift and not self.flips_sign:
            self.value = converted(self.value, "int32") + _int32(shift)
        if literal != shift:
            offset = _int32(literal - shift) if offset is None else offset + _int32(literal - shift)
        if offset is None:
            return None
        if (proved := _proved(self._packing.op.axis, offset)) is None:
            self._packing.refuse(f"its offset, {offset}, is not in bounds for every element")
        return proved

    @property
    def is_view(self) -> bool:
        """Whether its words are in a tensor already. Those of a window, `X[i + k]`, overlap."""
        if not (isinstance(read := self.value, Read) and read.dtype == self._stored_dtype):
            return False
        depth, count = self._packing.depth, self.field.per_word
        moved = [exact_index(x) for x in read.operands if depth in axes_in(x)]
        if len(moved) != 1 or moved[0] is None:
            return False
        rest = moved[0] - depth.var.index
        return depth.var not in rest.variables and (rest + depth.start) % count == ZERO

    @property
    def is_shared(self) -> bool:
        """Whether the sum of a word's fields serves several results, or several calls."""
        op, moving = self._packing.op, axes_in(self.value)
        is_reused = any(x.extent != ONE and x not in moving for x in op.axis)
        return self.is_constant or is_reused or len(op.reduce_axis) > 1

    @property
    def _stored_dtype(self) -> str:
        """That of the fields. A word takes only their bits, so their signs do not matter."""
        is_as_wide = dtypes.size_of(self.value.dtype) * 8 == self.field.bits
        is_kept = is_as_wide and self.value.dtype != "bool" and self.field.per_word > 1
        return self.value.dtype if is_kept else self.field.dtype

    def declare(self) -> None:
        """Add the stages of its fields and its words."""
        if (fields := self._fields_formula()) is None:
            self.coordinates = Coordinates(self.value, self._depth, merged=False)
        if fields is None and (fields := self._fields_formula()) is None:
            self._packing.refuse(f"`{self.value}` is in bounds only under the sum's condition")
        self._packing.new.append(fields)
        self.words = self._fields = fields.output(0)
        if self.field.per_word == 1:
            return
        axes = self._axes(self._packing.steps * (self._packing.words_per_step // self.folds))
        depth = axes[self.coordinates.depth]
        word = self._joined(axes, depth * self.folds if self.folds > 1 else depth)
        if self.folds > 1:
            word |= self._joined(axes, depth * 2 + 1) << self.field.bits // 2
        self._packing.new.append(ComputeOp(f"{self.name}.words", axes, [word]))
        self.words = self._packing.new[-1].output(0)

    def word(self, step: Axis, n: int) -> Expr:
        """The nth word of a step."""
        count, positions = self._packing.words_per_step // self.folds, self.coordinates.positions
        word: Expr = Read(
            self.words, self._along(positions, step * count + n if count > 1 else step)
        )
        if self.folds == 1:
            return word
        half = self.field.bits // 2
        return (word >> half if n else word) & self.field.in_each((1 << half) - 1)

    def field_sum(self, word: Expr) -> Expr:
        """Of one of its words: the dot with a word of ones."""
        words = word, Const(self.field.in_each(1), WORD)
        return self._packing.dot_of(*words[:: 1 if self is self._packing.operands[0] else -1])

    def sums(self) -> Expr:
        """The sum of its fields over all terms: first along the depth, and then over a window.

        It makes its own words, so that the product alone decides how `words` are laid out.
        """
        packing, depth, name = self._packing, self.coordinates.depth, f"{self.name}.sums"
        axes = self._axes(ZERO)

        def own(step: Axis, n: int) -> Expr:
            return self.field_sum(self._joined(axes, step * packing.words_per_step + n))

        total = packing.sum_of_words([packing.depth], own)
        packing.new.append(ComputeOp(name, _without(axes, depth), merged([total])))
        total = Read(packing.new[-1].output(0), _without(self.coordinates.positions, depth))
        window = [axis for axis in packing.op.reduce_axis if axis is not packing.depth]
        return packing.summed_apart(total, window, f"{self.name}.totals") if window else total

    def _fields_formula(self) -> ComputeOp | None:
        """Padded to whole steps. None if a read can no longer be shown to be in bounds."""
        packing, dtype = self._packing, self._stored_dtype
        axes = self._axes(packing.steps * packing.terms_per_step)
        value = converted(self.coordinates.formula_at([axis.var.index for axis in axes]), dtype)
        if packing.is_padded:
            zero = 0 if not self.flips_sign else 128 if dtype == "uint8" else -128
            is_term = axes[self.coordinates.depth] < from_index(packing.depth.extent)
            value = select(is_term, value, Const(zero, dtype))
        if (proved := _proved(axes, value, self._may_check)) is None:
            return None
        kind = "words" if self.field.per_word == 1 else "fields"
        return ComputeOp(f"{self.name}.{kind}", axes, [proved])

    def _joined(self, positions: Sequence[Expr], word: Expr) -> Expr:
        count = self.field.per_word
        fields = [
            Read(self._fields, self._along(positions, word * count + n)) for n in range(count)
        ]
        joined = Call(Op.WORD, WORD, fields)
        return joined ^ self.field.in_each(128) if self.flips_sign else joined

    def _axes(self, depth: Index) -> list[Axis]:
        return spatial_axes(self.coordinates.names, self.coordinates.shape(depth))

    def _along(self, positions: Sequence[Expr], depth: Expr) -> list[Expr]:
        return [depth if n == self.coordinates.depth else x for n, x in enumerate(positions)]


def _proved(axes: Sequence[Axis], formula: Expr, may_check: bool = False) -> Expr | None:
    """A formula over these axes, if its reads stay in bounds without the guards that they had."""
    try:
        [proved] = with_proved_reads("", axes, merged([formula]))
    except DeclarationError:
        return None
    reads = [x for x in nodes([proved]) if isinstance(x, Read)]
    is_unsafe = any(x.deferred or (x.safety is Safety.CHECKED and not may_check) for x in reads)
    return None if is_unsafe else proved


def _without(items: Sequence[_T], position: int) -> list[_T]:
    return [*items[:position], *items[position + 1 :]]


def _holds(room: Range, values: Range) -> bool:
    return room | values == room


def _int32(number: int) -> Expr:
    return Const((number + 2**31) % 2**32 - 2**31, "int32")
