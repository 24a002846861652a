"""Calling an operator on tensors, which declares what it means."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from te.errors import DeclarationError
from te.evaluator import evaluate
from te.lang import ExternOp, PlaceholderOp, Tensor, constant, placeholder
from te.lang.dlpack import is_foreign_tensor
from te.lang.dtypes import Array
from te.lang.formats import LINEAR
from te.operator.definition import Application, Definition, blamed, overrides
from te.operator.graph import constant_tensors
from te.operator.negotiation import Negotiation
from te.operator.realize import Decision, check_outputs, computed, declared, signature


class Operator(Definition):
    """An operator of your own: subclass this, and call an instance on tensors.

    A simple one needs only `formula`. One without a formula needs `output_shapes`, `output_types`,
    and `run` or `tactics`. The other methods offer formats and tactics for the tuner to choose
    among.

    Attributes:
        version: Part of its identity in records. Change it when its kernels change.
        format_combination_limit: The most combinations of formats to consider.

    Examples:
        >>> class Scale(te.Operator):
        ...     def __init__(self, factor):
        ...         self.factor = factor
        ...
        ...     def formula(self, x):
        ...         return te.compute(x.shape, lambda *i: self.factor * x[i])
        >>> Y = Scale(3)(np.array([1, 2]))
        >>> Y.operator, te.evaluate(Y).tolist()
        (Scale(factor=3), [3, 6])
    """

    def __call__(self, *inputs: Any) -> Any:
        """Apply the operator, which declares its outputs.

        Args:
            *inputs: Tensors, or arrays that become constants.

        Returns:
            The output tensor, or a tuple of several.

        Raises:
            OperatorError: It refused its inputs, broke the protocol or raised an exception.
        """
        with blamed(self.name, "its call"):
            tensors = tuple(as_tensor(x, f"{self.name}.input{n}") for n, x in enumerate(inputs))
            # The outputs keep their meaning if the instance is changed and called again.
            operator = copy.copy(self)
        if overrides(operator, "formula"):
            outputs = declared(operator, operator.formula, tensors)
            if overrides(operator, "output_shapes") or overrides(operator, "output_types"):
                check_outputs(operator, "its formula", outputs, signature(operator, tensors))
        else:
            outputs = _by_first_tactic(operator, tensors)
        # An operator that the formula itself used is now part of this one's insides.
        application = Application(
            operator, tensors, outputs, tuple(x._application for x in outputs)
        )
        for tensor in outputs:
            tensor._application = application
        return outputs[0] if len(outputs) == 1 else outputs


def as_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray | np.generic) or is_foreign_tensor(value):
        return constant(value, name=name)
    raise DeclarationError(f"'{name}' is {value!r}, expected a tensor or an array")


def _by_first_tactic(operator: Operator, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """What an operator with no formula means: its first tactic, in its first combination."""
    kernel = _declared_at_each_call(operator, inputs)
    stand_ins = ExternOp(operator.name, inputs, *signature(operator, inputs), kernel).outputs
    if any(extent.terms for tensor in inputs for extent in tensor.extents):
        return stand_ins
    node = Application(operator, inputs, stand_ins)
    negotiation = Negotiation(node, constant_tensors(inputs), None)
    formats = negotiation.combinations({})[0]
    decision = Decision(negotiation.offers(formats)[0], (LINEAR,) * len(formats))
    return tuple(computed(node, decision, inputs, {}))


def _declared_at_each_call(operator: Operator, inputs: Sequence[Tensor]) -> Callable[..., Any]:
    """Until a build gives it a profile, an operator can be configured only for one call."""
    constants = constant_tensors(inputs)
    roles = [(tensor.name, tensor in constants) for tensor in inputs]

    def first_tactic(arrays: list[Array], _outputs: list[Array]) -> Any:
        fed = {
            constant(x, name=name) if is_constant else placeholder(x.shape, x.dtype, name): x
            for (name, is_constant), x in zip(roles, arrays, strict=True)
        }
        given = {tensor: x for tensor, x in fed.items() if isinstance(tensor.op, PlaceholderOp)}
        return evaluate(list(_by_first_tactic(operator, tuple(fed))), given)

    return first_tactic
