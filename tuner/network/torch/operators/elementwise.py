"""Elementwise operators. PyTorch converts the operands to the result's dtype, and then computes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

import te
from te import ops
from te.lang import Tensor, dtypes
from tuner.network.graph.operators import pointwise
from tuner.network.torch.registry import Result, as_dtype, converts, require

_where = te.if_then_else


def _scaled(x: Any, factor: Any) -> Any:
    return x if isinstance(factor, int | float) and factor == 1 else x * factor


def _power(x: Any, exponent: Any) -> Any:
    roots = {0.5: te.sqrt, -0.5: te.rsqrt}
    is_root = isinstance(exponent, float) and exponent in roots
    return roots[exponent](x) if is_root else te.power(x, exponent)


def _rounding(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: function(x) if x.dtype in dtypes.FLOATS else x


def _clamp(x: Any, low: Any, high: Any) -> Any:
    x = x if low is None else te.max(x, low)
    return x if high is None else te.min(x, high)


def _divide(a: Any, b: Any, mode: str | None = None) -> Any:
    return a / b if mode is None else a // b if mode == "floor" else te.truncdiv(a, b)


def _elu(x: Any, alpha: Any, scale: Any, input_scale: Any) -> Any:
    return _where(x > 0, _scaled(x, scale), te.expm1(_scaled(x, input_scale)) * (alpha * scale))


def _sign_bit(x: Any) -> Any:
    is_float = x.dtype in dtypes.FLOATS
    return (x.view(f"int{8 * dtypes.size_of(x.dtype)}") if is_float else x) < 0


def _copy_sign(x: Any, source: Any) -> Any:
    source = te.const(source, x.dtype) if isinstance(source, int | float) else source
    return _where(_sign_bit(source), -te.abs(x), te.abs(x))


def _ignoring_nan(extreme: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: _where(te.isnan(a), b, _where(te.isnan(b), a, extreme(a, b)))


_SAME_NAME = (
    "abs acos acosh asin asinh atan atan2 atanh cos cosh erf exp exp2 expm1 fmod log log10 log1p "
    "log2 rsqrt sigmoid sin sinh sqrt tan tanh"
)
_FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: getattr(te, name) for name in _SAME_NAME.split()},
    **{name: _rounding(getattr(te, name)) for name in ("ceil", "floor", "round", "trunc")},
    "add": lambda a, b, alpha: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha: a - _scaled(b, alpha),
    "mul": operator.mul,
    **dict.fromkeys(("div", "true_divide"), _divide),
    "neg": operator.neg,
    "pow": _power,
    "reciprocal": lambda x: 1 / x,
    "remainder": operator.mod,
    "sign": lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
    "copysign": _copy_sign,
    "maximum": te.max,
    "minimum": te.min,
    "fmax": _ignoring_nan(te.max),
    "fmin": _ignoring_nan(te.min),
    "clamp": _clamp,
    "hardtanh": _clamp,
    "relu": lambda x: te.max(x, 0),
    "leaky_relu": lambda x, slope: _where(x > 0, x, x * slope),
    "elu": _elu,
    "silu": lambda x: x * te.sigmoid(x),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), operator.lshift),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), operator.rshift),
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_TESTS: dict[str, Callable[..., Any]] = {
    "isnan": te.isnan,
    "isinf": te.isinf,
    "signbit": _sign_bit,
    "logical_and": lambda a, b: (a != 0) & (b != 0),
    "logical_or": lambda a, b: (a != 0) | (b != 0),
    "logical_xor": lambda a, b: (a != 0) ^ (b != 0),
    "logical_not": lambda x: x == 0,
}


def in_dtype(x: Any, dtype: str) -> Any:
    """An operand. A Python number stays one, and takes the dtype of what it meets."""
    if isinstance(x, Tensor):
        return as_dtype(x, dtype)
    if isinstance(x, te.Expr):
        return x.astype(dtype)
    require(not isinstance(x, complex), "a complex number")
    is_number = isinstance(x, int | float)
    return bool(x) if is_number and dtype == "bool" else int(x) if isinstance(x, bool) else x


def _arithmetic(name: str, out: Result, *arguments: Any) -> Tensor:
    return pointwise(name, _FORMULAS[name], *(in_dtype(x, out.working) for x in arguments))


def _comparison(name: str, out: Result, *operands: Any) -> Tensor:
    def example(x: Any) -> Any:
        value = x.meta["val"] if isinstance(x, fx.Node) else x
        if isinstance(value, torch.Tensor):
            return torch.empty([1][: value.ndim], dtype=value.dtype, device="meta")
        return {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}.get(type(value), value)

    common = str(torch.result_type(*map(example, out.node.args))).removeprefix("torch.")
    return pointwise(name, _COMPARISONS[name], *(in_dtype(x, common) for x in operands))


def _test(name: str, out: Result, *operands: Tensor) -> Tensor:
    return pointwise(name, _TESTS[name], *operands)


for _name in _FORMULAS:
    converts(_name)(functools.partial(_arithmetic, _name))
for _name in _COMPARISONS:
    converts(_name, widens=False)(functools.partial(_comparison, _name))
for _name in _TESTS:
    converts(_name)(functools.partial(_test, _name))


@converts("where.self", widens=False)
def _choose(out: Result, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return ops.where(as_dtype(condition, "bool"), as_dtype(a, out.dtype), as_dtype(b, out.dtype))


@converts("gelu.default")
def _gelu(out: Result, x: Tensor, approximate: str) -> Tensor:
    return ops.gelu(x, approximate)


def _gelu_slope(head: Any, x: Any, approximate: str) -> Any:
    if approximate == "none":
        density = te.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
        return head * (0.5 + 0.5 * te.erf(x * math.sqrt(0.5)) + x * density)
    scale, cubic = 2 * math.sqrt(2 / math.pi), 0.044715
    gate = te.sigmoid(scale * (x + cubic * x**3))
    return head * gate * (1 + x * (1 - gate) * scale * (1 + 3 * cubic * x * x))


@converts("gelu_backward.default")
def _gelu_backward(out: Result, head: Tensor, x: Tensor, approximate: str) -> Tensor:
    """As one operator, so that the forward graph has nothing to save but `x`."""
    return pointwise("gelu_backward", _gelu_slope, head, x, approximate)
