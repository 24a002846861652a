"""Warnings for formulas whose dtypes follow NumPy's rules, but hardly their author's intent.

    te.sum(A[i, k] * B[k, j], axis=k, dtype="int32")    int8 products wrap before they are widened
    S[i, j] / np.sqrt(64)                               float32 meets a float64, and becomes one

A whole formula is examined, so that one which converts its result back is left alone. So is a dtype
that the author has named, with `astype` or `dtype=`.
"""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from te.errors import DtypeWarning
from te.lang import dtypes
from te.lang.expr import Call, Const, Expr, Op, nodes
from te.lang.ranges import RULES, FormulaRanges, Range
from te.lang.reductions import Reduce
from te.lang.tensor import ConstantOp, Read, Tensor
from te.walk import postorder

_IS_REPEAT: ContextVar[bool] = ContextVar("is_repeat", default=False)
# A mask, a shift or a choice by data after a wrapped value suggests that it is meant to wrap.
_ARITHMETIC = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.ABS, Op.MAX, Op.MIN, Op.FLOORDIV})


@contextmanager
def declared_again() -> Iterator[None]:
    """For running a user's formulas once more. They have had their warnings."""
    token = _IS_REPEAT.set(True)
    try:
        yield
    finally:
        _IS_REPEAT.reset(token)


def warn_of_traps(outputs: Sequence[Tensor], body: Sequence[Expr]) -> None:
    """For a public function to call. The warnings point at the line that called that."""
    caller = sys._getframe(2).f_globals.get("__name__", "")
    if _IS_REPEAT.get() or caller.startswith(("te.", "tuner.")):
        return
    complaints = [_wrapped_then_widened(body)]
    for tensor, formula in zip(outputs, body, strict=True):
        if parts := _float64_by_default(formula):
            complaints.append(_widened_floats(parts))
            # If it widened nothing itself, it may yet widen a float32 that it meets.
            tensor._is_float64_by_default = complaints[-1] is None
    for complaint in dict.fromkeys(filter(None, complaints)):
        warnings.warn(f"in '{outputs[0].op.name}', {complaint}", DtypeWarning, stacklevel=3)


def _float64_by_default(formula: Expr) -> list[Expr]:
    """The float64 nodes that a result comes from, unless some of them is meant to be float64."""
    parts = postorder(_doubles([formula]), lambda node: _doubles(node.operands))
    is_meant = any(
        part.has_named_dtype or (isinstance(part, Read) and not part.tensor._is_float64_by_default)
        for part in parts
    )
    return [] if is_meant else parts


def _doubles(values: Sequence[Expr]) -> list[Expr]:
    return [value for value in values if value.dtype == "float64"]


def _widened_floats(parts: Sequence[Expr]) -> str | None:
    for part in parts:
        operands = list(map(_before_cast, _doubles(part.operands)))
        narrow = [x for x in operands if x.dtype in dtypes.FLOATS and x.dtype != "float64"]
        if not narrow:
            continue
        dtype = narrow[0].dtype
        match [x for x in operands if x not in set(narrow)]:
            case [] | [Const()]:
                cause, remedy = "a 64-bit number", f'float(x) or te.const(x, "{dtype}") for that x'
            case [other, *_]:
                cause, remedy = f"{other.dtype} `{other}`", f'.astype("{dtype}") after the latter'
        return (
            f"{dtype} `{narrow[0]}` meets {cause}, so the result is float64. To stay in {dtype}, "
            f'write {remedy}. If float64 is meant, say so with .astype("float64").'
        )
    return None


def _before_cast(value: Expr) -> Expr:
    return value.operands[0] if _is(value, Op.CAST) else value


def _is(value: Expr, op: Op) -> bool:
    return isinstance(value, Call) and value.op is op


def _wrapped_then_widened(body: Sequence[Expr]) -> str | None:
    ranges = _LikelyRanges()
    for cast in nodes(body):
        value = _before_cast(cast)
        if value.dtype not in dtypes.INTEGERS or not _is_suspect(value, cast):
            continue
        for part in postorder([value], _arithmetic_operands):
            if _arithmetic_operands(part) and ranges.may_wrap(part):
                wide = cast.dtype if cast.dtype in dtypes.INTEGERS else "int32"
                remedy = f'Write .astype("{wide}") after an operand'
                if isinstance(part, Reduce):
                    remedy = f'Give the sum dtype="{wide}"'
                return (
                    f"`{part}` is {part.dtype}, and may wrap around before it becomes "
                    f"{cast.dtype}. {remedy}. If it is meant to wrap, say so with "
                    f'.astype("{part.dtype}").'
                )
    return None


def _is_suspect(value: Expr, cast: Expr) -> bool:
    """32 bits seldom overflow, so there only a product of data that is widened by name counts."""
    size = dtypes.size_of(value.dtype)
    if size < 4:
        return dtypes.size_of(cast.dtype) > size
    is_product = _is(value, Op.MUL) and all(x.reads_data for x in value.operands)
    return size == 4 and is_product and cast.has_named_dtype and cast.dtype in ("int64", "uint64")


def _arithmetic_operands(node: Expr) -> Sequence[Expr]:
    if node.has_named_dtype:
        return ()
    if isinstance(node, Reduce):
        return node.sources if node.reducer.op else ()
    if _is(node, Op.SELECT) and not node.operands[0].reads_data:  # padding
        return node.operands[1:]
    return node.operands if isinstance(node, Call) and node.op in _ARITHMETIC else ()


class _LikelyRanges(FormulaRanges):
    """A warning may go by the values of constants, and by what a formula is likely to mean."""

    def unwrapped(self, node: Expr) -> Range | None:
        match node:
            case Read(tensor=Tensor(op=ConstantOp(value=array))) if array.size:
                return Range(int(array.min()), int(array.max()))
            case Reduce() if node.reducer.op is Op.ADD:
                count = math.prod(int(min(axis.extent.high, 2**63)) for axis in node.axes)
                return RULES[Op.MUL](self.known[node.sources[0]], Range(0, count))
            case Call(op=Op.SUB, operands=[a, b]) if _is(a, Op.MAX) or _is(b, Op.MIN):
                # The usual way to keep a difference from going negative.
                return Range(0, self.known[a].high - self.known[b].low)
        return super().unwrapped(node)
