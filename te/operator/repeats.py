"""Declaring a formula once for all the calls that have the same attributes and shapes.

A Transformer makes the same few dozen calls in each of its blocks, and most of the work of a call
is to build its formula and prove its reads. While a graph is only being edited, hardly any formula
is looked at. So within `sharing_formulas`, a call is declared once, on placeholders:

    matmul(x1, w1)    T[i, j] = sum(A[i, k] * B[k, j])    and a copy of T, with A = x1 and B = w1
    matmul(x2, w2)                                        a copy of T, with A = x2 and B = w2

What holds of placeholders holds of any tensors. A copy has its shape and its inputs at once, and
gets its formula only when something asks for that.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple

from te.errors import DeclarationError
from te.lang import ComputeOp, ConstantOp, PlaceholderOp, Tensor
from te.operator.definition import Application
from te.operator.graph import reached_without, rewired


class _Formula(NamedTuple):
    call: Application
    computes: list[ComputeOp]

    def on(self, inputs: tuple[Tensor, ...]) -> Any:
        new = dict(zip(self.call.inputs, inputs, strict=True))
        for op in self.computes:
            new.update(zip(op.outputs, _Copy(op, new).outputs, strict=True))
        outputs = tuple([new[x] for x in self.call.outputs])
        call = Application(self.call.operator, inputs, outputs)
        for tensor in outputs:
            tensor._application = call
        return outputs[0] if len(outputs) == 1 else outputs


_FORMULAS: ContextVar[dict[Hashable, _Formula | None] | None] = ContextVar("formulas", default=None)


@contextmanager
def sharing_formulas(is_on: bool = True) -> Iterator[None]:
    """For a graph whose operators will be declared again before they are scheduled.

    The tensors mean what they always do. But their formulas share axes, may have the names of
    another call's, and make no use of a constant's values.
    """
    token = _FORMULAS.set({} if is_on else None)
    try:
        yield
    finally:
        _FORMULAS.reset(token)


def applied_once(operator: Any, inputs: tuple[Any, ...], apply: Callable[..., Any]) -> Any:
    """What `apply` gives for these inputs. It must follow from the operator's `identity`."""
    formulas = _FORMULAS.get()
    if formulas is None or not all(isinstance(x, Tensor) for x in inputs):
        return apply(*inputs)
    key = operator.identity, *[(x.extents, x.dtype) for x in inputs]
    if key not in formulas:
        with sharing_formulas(is_on=False):
            formulas[key] = _on_placeholders(inputs, apply)
    return formula.on(inputs) if (formula := formulas[key]) else apply(*inputs)


def original_of(op: ComputeOp) -> ComputeOp:
    """An operation with the same formula, but perhaps on other tensors. It costs nothing."""
    return op.original if isinstance(op, _Copy) else op


def _on_placeholders(inputs: Sequence[Tensor], apply: Callable[..., Any]) -> _Formula | None:
    """None for a formula that needs more than shapes, is refused, or has a scan or an extern."""
    try:
        results = apply(*(PlaceholderOp(x.name, x.extents, x.dtype).output(0) for x in inputs))
    except DeclarationError:
        return None
    call = (results[0] if isinstance(results, tuple) else results)._application
    ops = reached_without(call.outputs, call.inputs)
    if not all(isinstance(op, ComputeOp | ConstantOp) for op in ops):
        return None
    return _Formula(call, [op for op in ops if isinstance(op, ComputeOp)])


class _Copy(ComputeOp):
    """The `original`, on the `new` tensors."""

    def __init__(self, original: ComputeOp, new: Mapping[Tensor, Tensor]) -> None:
        self.original, self._new = original, new
        self.name, self.axis, self.reduce_axis = original.name, original.axis, original.reduce_axis
        self.input_tensors = tuple(dict.fromkeys([new.get(x, x) for x in original.input_tensors]))
        self.outputs = tuple(
            Tensor(self, x.extents, x.dtype, x.name, x.value_index) for x in original.outputs
        )

    @cached_property
    def _rewired(self) -> Any:
        return rewired(self.original, self._new)

    body = property(lambda self: self._rewired.body)
    reads = property(lambda self: self._rewired.reads)
    reduction = property(lambda self: self._rewired.reduction)
    is_copy = property(lambda self: self.original.is_copy)
