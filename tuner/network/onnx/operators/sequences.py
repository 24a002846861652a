"""Sequences of tensors, which loops collect. One whose tensors are known costs nothing to run."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from te import ops
from te.arith import ONE
from te.lang.expr import Const
from te.lang.tensor import ComputeOp, Tensor
from te.ops.checks import axis_of, expect, expect_dtype, expect_extent
from te.ops.formulas import simplified
from te.ops.movement import window
from tuner.network.flow.builder import Type, full
from tuner.network.onnx.operators.control import scalar
from tuner.network.onnx.registry import Context, Dtype, converts
from tuner.network.onnx.surroundings import is_data

_POSITIONS = ["int32", "int64"]


@converts("SequenceEmpty")
def _empty(*, dtype: Dtype = None, node: Context) -> Tensor:
    return node.around.flow.sequence([], dtype or "float32", node.outputs[0])


@converts("SequenceConstruct")
def _construct(*parts: Tensor, node: Context) -> Tensor:
    return node.around.flow.sequence(parts, parts[0].dtype, node.outputs[0])


@converts("SequenceLength")
def _length(sequence: Tensor, *, node: Context) -> Tensor:
    flow = node.around.flow
    if sequence in flow.parts:
        return full((), len(flow.parts[sequence]), "int64")
    return flow.apply("length", [sequence], Type("int64", ()), node.outputs[0])


@converts("SequenceAt")
def _at(sequence: Tensor, position: Tensor, *, node: Context) -> Tensor:
    if known := _known(sequence, position, node):
        return known[0][known[1]]
    return _apply("at", [sequence, position], _element(sequence, node), node)


@converts("SequenceInsert")
def _insert(
    sequence: Tensor, x: Tensor, position: Tensor | None = None, *, node: Context
) -> Tensor:
    flow, name = node.around.flow, node.outputs[0]
    if known := _known(sequence, position, node, may_be_end=True):
        parts, at = known
        return flow.sequence([*parts[:at], x, *parts[at:]], sequence.dtype, name)
    kind = flow.type_of(sequence).joined(Type(x.dtype, x.extents, True), f"'{name}'")
    return _apply("insert", [sequence, x, *filter(None, [position])], kind, node)


@converts("SequenceErase")
def _erase(sequence: Tensor, position: Tensor | None = None, *, node: Context) -> Tensor:
    flow, position = node.around.flow, position or full((), -1, "int64")
    if known := _known(sequence, position, node):
        parts, at = known
        return flow.sequence([*parts[:at], *parts[at + 1 :]], sequence.dtype, node.outputs[0])
    return _apply("erase", [sequence, position], flow.type_of(sequence), node)


@converts("SplitToSequence")
def _split(
    x: Tensor, split: Tensor | None = None, *, axis: int, keepdims: int, node: Context
) -> Tensor:
    """PyTorch's `unbind` gives a split of 1, and ONNX Runtime then still drops the axis."""
    along, split = axis_of(x, axis), split or full((), 1, "int64")
    expect_dtype("split", split, _POSITIONS)
    is_counted = not any(extent.terms for extent in split.extents)
    lengths, total = node.around.elements(split) if is_counted else [], x.shape[along]
    each = lengths[0] if split.ndim == 0 and isinstance(lengths[0], int) else None
    keeps = bool(keepdims) or each != 1
    if each is not None and isinstance(total, int):
        expect(each > 0, "split", each, "1 or more")
        lengths = [min(each, total - start) for start in range(0, total, each)]
    elif split.ndim == 0 or not is_counted or any(map(is_data, lengths)):
        own = [ONE if each == 1 or _is_all_ones(split) else None] * keeps
        kind = Type(x.dtype, (*x.extents[:along], *own, *x.extents[along + 1 :]), is_sequence=True)
        return _apply("split", [x, split], kind, node, axis=along, keepdims=keeps)
    expect_extent("the sum of split", simplified(sum(lengths)), total)
    starts = map(simplified, itertools.accumulate([0, *lengths]))
    parts = [window(x, along, start, n) for start, n in zip(starts, lengths, strict=False)]
    if not keeps:
        parts = [ops.reshape(part, (*x.shape[:along], *x.shape[along + 1 :])) for part in parts]
    return node.around.flow.sequence(parts, x.dtype, node.outputs[0])


def _is_all_ones(x: Tensor) -> bool:
    element = x.op.body[x.value_index] if isinstance(x.op, ComputeOp) else None
    return isinstance(element, Const) and element.value == 1


@converts("ConcatFromSequence")
def _concat(sequence: Tensor, *, axis: int, new_axis: int, node: Context) -> Tensor:
    element = _element(sequence, node)
    extents = list(element.extents or ())
    rank = len(extents) + bool(new_axis)
    expect(-rank <= axis < rank, "axis", axis, f"from {-rank} to {rank - 1}")
    axis %= rank
    if (parts := node.around.flow.parts.get(sequence)) is not None:
        if new_axis:
            parts = [ops.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts]
        return ops.concat(parts, axis)
    extents[axis : axis + (not new_axis)] = [None]
    kind = element._replace(extents=tuple(extents))
    return _apply("join", [sequence], kind, node, axis=axis, is_new_axis=bool(new_axis))


def _known(
    sequence: Tensor, position: Tensor | None, node: Context, may_be_end: bool = False
) -> tuple[Sequence[Tensor], int] | None:
    """The tensors and the position among them, if both are known."""
    at = position and node.around.elements(scalar(position, "position", _POSITIONS))[0]
    if (parts := node.around.flow.parts.get(sequence)) is None or not isinstance(at, int | None):
        return None
    at, last = len(parts) if at is None else at, len(parts) - (not may_be_end)
    expect(-len(parts) <= at <= last, "position", at, f"from {-len(parts)} to {last}")
    return parts, at + len(parts) if at < 0 else at


def _element(sequence: Tensor, node: Context) -> Type:
    kind = node.around.flow.type_of(sequence)
    expect(kind.extents is not None, f"'{sequence.name}'", "empty", "a sequence with a tensor")
    return kind._replace(is_sequence=False)


def _apply(
    kind: str, operands: Sequence[Tensor], result: Type, node: Context, **more: Any
) -> Tensor:
    around = node.around
    return around.flow.apply(kind, operands, result, node.outputs[0], place=around.place, **more)
