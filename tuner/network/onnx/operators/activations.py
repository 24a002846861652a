"""Activations that another operator names in an attribute."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import te
from te.errors import UnsupportedError
from te.lang.tensor import Tensor
from te.ops.base import Operand, built_in
from te.ops.formulas import mapped

Activation = tuple[Any, ...]  # a name, and then the parameters that it takes


def _elu(x: Any, alpha: float) -> Any:
    return te.if_then_else(x < 0, alpha * te.expm1(x), x)


def _softplus(x: Any) -> Any:
    return te.max(x, 0) + te.log1p(te.exp(-te.abs(x)))


# Each function, and the defaults of its parameters.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (lambda x: te.max(x, 0), ()),
    "tanh": (te.tanh, ()),
    "sigmoid": (te.sigmoid, ()),
    "affine": (lambda x, a, b: a * x + b, (1.0, 0.0)),
    "clip": (te.clip, (-float("inf"), float("inf"))),
    "leakyrelu": (lambda x, a: te.if_then_else(x < 0, a * x, x), (0.01,)),
    "thresholdedrelu": (lambda x, a: te.if_then_else(x < a, 0, x), (1.0,)),
    "scaledtanh": (lambda x, a, b: a * te.tanh(b * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, a, b: te.clip(a * x + b, 0, 1), (0.2, 0.5)),
    "hardswish": (lambda x: x * te.clip(x / 6 + 0.5, 0, 1), ()),
    "elu": (_elu, (1.0,)),
    "selu": (lambda x, a, gamma: gamma * _elu(x, a), (1.6732632423543772, 1.0507009873554805)),
    "softsign": (lambda x: x / (1 + te.abs(x)), ()),
    "softplus": (_softplus, ()),
    "parametricsoftplus": (lambda x, a, b: a * _softplus(b * x), (1.0, 1.0)),
}


def named(name: str, *supplies: Iterable[float]) -> Activation:
    """Each parameter that it takes is the next of a supply, or else the default."""
    if name.lower() not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {name!r}")
    defaults = _ACTIVATIONS[name.lower()][1]
    supplies += ((),) * len(defaults)
    return name.lower(), *map(next, map(iter, supplies), defaults)


def activate(activation: Activation, x: Any) -> Any:
    name, *parameters = activation
    return _ACTIVATIONS[name][0](x, *parameters)


@built_in(is_elementwise=True)
def activated(x: Operand, activation: Activation) -> Tensor:
    return mapped(x, lambda value: activate(activation, value), activation[0])
