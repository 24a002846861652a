"""The operators of `te.ops` whose gradients are not just those of their formulas.

Either the formula has a kink, at which PyTorch's choice is taken; or it takes a detour for
accuracy, as a softmax does by its maximum, whose gradients would only cancel.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from te import lang, ops
from te.autodiff.backward import Rule, backward
from te.lang import Tensor
from te.lang.tensor import listed_tensors
from te.operator.definition import Definition, overrides
from te.ops.base import BuiltIn
from te.ops.checks import distinct_axes
from te.ops.elementwise import broadcast
from te.ops.formulas import tabulate, wide
from te.ops.reductions import reduced, without

Tensors = Sequence[Tensor]
Gradients = Sequence[Tensor | None]


def rule_of(operator: Definition) -> Rule | None:
    if isinstance(operator, BuiltIn):
        found = (y for x, y in _RULES.items() if inspect.unwrap(x) is operator.function)
        return next((functools.partial(rule, operator) for rule in found), None)
    return operator.gradient if overrides(operator, "gradient") else None


def _elementwise(derivative: Callable[..., Any]) -> Callable[..., Gradients]:
    """`derivative` takes the gradient of the result, the operand, and the operator's attributes."""

    def rule(operator: BuiltIn, inputs: Tensors, _: Tensors, heads: Tensors) -> Gradients:
        [x], [head] = inputs, heads

        def element(*i: Any) -> Any:
            return derivative(wide(head[i]), wide(x[i]), **operator.settings).astype(x.dtype)

        return [tabulate(x.shape, element, f"{x.name}.grad")]

    return rule


def _clip(g: Any, x: Any, low: float | None, high: float | None) -> Any:
    tests = [*([] if low is None else [x >= low]), *([] if high is None else [x <= high])]
    return lang.if_then_else(lang.all(*tests), g, 0)


def _softmax(operator: BuiltIn, inputs: Tensors, outputs: Tensors, heads: Tensors) -> Gradients:
    [x], [y], [g] = inputs, outputs, heads
    along = distinct_axes(x, operator.settings["axes"])
    mean = reduced(x, along, False, lambda i, r: lang.sum(wide(g[i]) * wide(y[i]), r), "mean.grad")

    def element(*i: Any) -> Any:
        return (wide(y[i]) * (wide(g[i]) - mean[without(i, along)])).astype(x.dtype)

    return [tabulate(x.shape, element, f"{x.name}.grad")]


def _log_softmax(operator: BuiltIn, inputs: Tensors, outputs: Tensors, heads: Tensors) -> Gradients:
    [x], [y], [g] = inputs, outputs, heads
    along = distinct_axes(x, operator.settings["axes"])
    total = reduced(x, along, False, lambda i, r: lang.sum(wide(g[i]), r), "total.grad")

    def element(*i: Any) -> Any:
        return (wide(g[i]) - lang.exp(wide(y[i])) * total[without(i, along)]).astype(x.dtype)

    return [tabulate(x.shape, element, f"{x.name}.grad")]


def _of_formula(
    results: Any, inputs: Tensors, heads: Tensors, first_wins: bool = False
) -> Gradients:
    """A tensor that is passed twice gets its whole gradient once."""
    first = [(listed_tensors(results, "a formula")[0], heads[0])]
    found = backward(first, inputs, rule_of, inputs, first_wins)
    return [found.pop(x, None) for x in inputs]


def _max_pool(operator: BuiltIn, inputs: Tensors, _: Tensors, heads: Tensors) -> Gradients:
    return _of_formula(operator.formula(*inputs), inputs, heads, first_wins=True)


def _prelu(operator: BuiltIn, inputs: Tensors, _: Tensors, heads: Tensors) -> Gradients:
    y = broadcast(lambda x, k: lang.if_then_else(x > 0, x, x * k), "prelu", *inputs)
    return _of_formula(y, inputs, heads)


def _norm(operator: BuiltIn, inputs: Tensors, _: Tensors, heads: Tensors) -> Gradients:
    """The root of a sum of zeros is infinitely steep, but they get 0."""
    [x], [g] = inputs, _of_formula(operator.formula(*inputs), inputs, heads)

    def element(*i: Any) -> Any:
        assert g
        return lang.if_then_else(lang.isnan(g[i]) & (x[i] == 0), 0, g[i])

    return [g and tabulate(x.shape, element, f"{x.name}.grad")]


_where = lang.if_then_else
_RULES: dict[Callable[..., Any], Callable[..., Gradients]] = {
    ops.relu: _elementwise(lambda g, x: _where(x <= 0, 0, g)),
    ops.clip: _elementwise(_clip),
    ops.leaky_relu: _elementwise(lambda g, x, alpha: _where(x > 0, g, g * alpha)),
    ops.elu: _elementwise(lambda g, x, alpha: _where(x > 0, g, g * alpha * lang.exp(x))),
    ops.softplus: _elementwise(lambda g, x: g * lang.sigmoid(x)),
    ops.prelu: _prelu,
    ops.softmax: _softmax,
    ops.log_softmax: _log_softmax,
    ops.max_pool: _max_pool,
    ops.global_max_pool: _max_pool,
    ops.reduce_l2: _norm,
    ops.lp_pool: _norm,
    ops.global_lp_pool: _norm,
}
