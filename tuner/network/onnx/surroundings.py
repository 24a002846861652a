"""What a converter needs if its node has subgraphs, or its shapes depend on data."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from te.arith import Index
from te.errors import UnsupportedError
from te.evaluator import evaluate
from te.lang import dtypes
from te.lang.expr import Const, Expr, as_expr
from te.lang.indexing import exact_index, int_or_expr
from te.lang.shapes import size_variables
from te.lang.tensor import ComputeOp, Read, Tensor, input_placeholders, operations
from te.ops.formulas import tabulate
from tuner.network.flow.builder import TYPICAL, Flow
from tuner.network.onnx.messages import GraphProto
from tuner.network.onnx.relations import Relations
from tuner.network.onnx.static import SizeArithmetic

_LONGEST = 64  # elements of a tensor that are followed one by one


class Surroundings(NamedTuple):
    """`declare` gives a subgraph's outputs from its inputs, and `captured` what those may read.

    `static` gives a tensor as a `Static` input would arrive.
    """

    flow: Flow
    relations: Relations
    place: str
    declare: Callable[[GraphProto, Sequence[Tensor]], Sequence[Tensor]]
    captured: Sequence[Tensor]
    static: Callable[[Tensor], Any]

    def elements(self, tensor: Tensor) -> list[Any]:
        """Each is a number, or arithmetic on sizes, or else a read of data."""
        if any(extent.terms for extent in tensor.extents):
            raise UnsupportedError(f"a shape of '{tensor.name}', whose length is symbolic")
        ops = operations([tensor.op])
        if not (input_placeholders(ops) or size_variables(ops)):
            return list(evaluate(tensor, {}).reshape(-1).tolist())
        follower = _Follower(self.relations, self.flow)
        return [follower.value(tensor, at) for at in np.ndindex(tensor.shape)]

    def size(self, value: Any, name: str, refusal: str = "", typical: int = TYPICAL) -> Any:
        """An integer as an extent. `refusal` says, with `{}` for it, what a negative one means."""
        if not is_data(value):
            return _plain(value) if isinstance(value, Expr) else value
        key = (value.tensor, *(x.value for x in value.operands)) if _is_copy(value) else object()
        if key not in self.flow.known:
            refusal = f"{self.place}: {refusal or f'{name} is {{}}, which is no extent'}"
            count = tabulate((), lambda: value.astype("int64"), "size")
            self.flow.known[key] = self.flow.size(count, name, refusal, typical)
        return self.flow.known[key]

    def check(self, holds: Any, refusal: str) -> None:
        if holds is not True:
            condition = tabulate((), lambda: as_expr(holds), "check")
            self.flow.check(condition, f"{self.place}: {refusal}")


class _Follower(SizeArithmetic):
    """Follows an element back through short tensors, as exporters gather and join extents.

    What is neither arithmetic on sizes nor a copy of another element stays a read.
    """

    def __init__(self, relations: Relations, flow: Flow) -> None:
        super().__init__(relations)
        self._known = flow.known

    def value(self, tensor: Tensor, at: tuple[int, ...]) -> Any:
        found = self._element(tensor, tuple(map(Index.of, at)))
        if isinstance(found, Const):
            return found.value
        if found.dtype in dtypes.INTEGERS and (index := self._index(found)):
            return int_or_expr(index)
        return found if _is_copy(found) else _read(tensor, at)

    def _element_at(self, source: Tensor, at: tuple[Index | None, ...]) -> Expr:
        place = tuple(i.constant for i in at if i is not None and not i.terms)
        if len(place) < len(at):
            return Read(source, [])
        size = self._known.get((source, *place))
        if size is not None and source.dtype in dtypes.INTEGERS:
            return self._whole(size.var.index, source.dtype)
        is_fixed = all(isinstance(n, int) for n in source.shape)
        if not (is_fixed and math.prod(source.shape) <= _LONGEST):
            return _read(source, place)
        op = source.op
        if isinstance(op, ComputeOp) and op.reduce_axis and input_placeholders(operations([op])):
            return _read(source, place)
        found = super()._element_at(source, at)
        is_known = isinstance(found, Const) or self._index(found) or not found.reads_data
        return found if is_known or _is_copy(found) else _read(source, place)


def _read(tensor: Tensor, at: Sequence[int]) -> Expr:
    return Read(tensor, [Const(i, "int64") for i in at])


def _is_copy(value: Any) -> bool:
    if not (isinstance(value, Read) and len(value.operands) == value.tensor.ndim):
        return False
    return all(isinstance(x, Const) for x in value.operands)


def is_data(value: Any) -> bool:
    return isinstance(value, Expr) and not exact_index(value)


def _plain(value: Expr) -> Any:
    return int_or_expr(index) if (index := exact_index(value)) else value
