"""Elementwise operators, activations and matrix products."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

import te
from te import ops
from te.errors import UnsupportedError
from te.lang import dtypes
from te.lang.tensor import Tensor
from te.ops.checks import expect, expect_rank, same_shape
from tuner.network.graph.constants import scalar_of
from tuner.network.graph.operators import bit_cast, filled, pointwise
from tuner.network.onnx.registry import Context, Dtype, Static, converts


def _truncated_remainder(a: Any, b: Any) -> Any:
    """On integers, in the operations that shape arithmetic can follow."""
    return te.fmod(a, b) if a.dtype in dtypes.FLOATS else a - te.truncdiv(a, b) * b


def _power(base: Any, exponent: Any) -> Any:
    if base.dtype in dtypes.FLOATS:
        return te.power(base, exponent.astype(base.dtype))
    real = te.power(base.astype("float64"), exponent.astype("float64"))
    # A whole power may come out an ulp short.
    is_whole = te.all(exponent >= 0, te.floor(exponent) == exponent)
    return te.if_then_else(is_whole, te.round(real), real).astype(base.dtype)


_FORMULAS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("And", "BitwiseAnd"), operator.and_),
    **dict.fromkeys(("Or", "BitwiseOr"), operator.or_),
    **dict.fromkeys(("Xor", "BitwiseXor"), operator.xor),
    **dict.fromkeys(("Not", "BitwiseNot"), operator.invert),
    "GreaterOrEqual": operator.ge,
    "LessOrEqual": operator.le,
    "Ceil": te.ceil,
    "Floor": te.floor,
    "Round": te.round,
    "IsNaN": te.isnan,
    "Sin": te.sin,
    "Cos": te.cos,
    "Sign": te.sign,
    "Reciprocal": lambda x: 1 / x,
    "Tan": te.tan,
    "Asin": te.asin,
    "Acos": te.acos,
    "Atan": te.atan,
    "Sinh": te.sinh,
    "Cosh": te.cosh,
    "Asinh": te.asinh,
    "Acosh": te.acosh,
    "Atanh": te.atanh,
    "Expm1": te.expm1,
    "Log1p": te.log1p,
}
_VARIANTS: dict[str, Callable[..., Any]] = {
    "Div": te.truncdiv,
    "Mod": operator.mod,
    "Fmod": _truncated_remainder,
    "Pow": _power,
    "LEFT": operator.lshift,
    "RIGHT": operator.rshift,
}
_LIBRARY: dict[str, Callable[..., Tensor]] = {
    "Abs": ops.abs,
    "Add": ops.add,
    "Equal": ops.equal,
    "Erf": ops.erf,
    "Exp": ops.exp,
    "Greater": ops.greater,
    "HardSwish": ops.hard_swish,
    "Less": ops.less,
    "Log": ops.log,
    "Mul": ops.multiply,
    "Neg": ops.negative,
    "Relu": ops.relu,
    "Sigmoid": ops.sigmoid,
    "Softplus": ops.softplus,
    "Sqrt": ops.sqrt,
    "Sub": ops.subtract,
    "Tanh": ops.tanh,
    "Where": ops.where,
}


def elementwise(operands: Sequence[Tensor], function: str) -> Tensor:
    return pointwise(function.lower(), (_FORMULAS | _VARIANTS)[function], *operands)


def _register(op_type: str, function: Callable[..., Tensor]) -> None:
    converts(op_type)(lambda *inputs: function(*inputs))


for _name, _function in _LIBRARY.items():
    _register(_name, _function)
for _name in _FORMULAS:
    _register(_name, functools.partial(lambda name, *inputs: elementwise(inputs, name), _name))
for _name, _function in {"Max": ops.maximum, "Min": ops.minimum, "Sum": ops.add}.items():
    _register(_name, functools.partial(lambda merge, *x: functools.reduce(merge, x), _function))


@converts("Mean")
def _mean(*inputs: Tensor) -> Tensor:
    return ops.divide(functools.reduce(ops.add, inputs), len(inputs))


@converts("Div")
def _div(a: Tensor, b: Tensor) -> Tensor:
    return ops.divide(a, b) if a.dtype in dtypes.FLOATS else elementwise([a, b], "Div")


@converts("Mod")
def _mod(a: Tensor, b: Tensor, *, fmod: Literal[0, 1]) -> Tensor:
    return elementwise([a, b], "Fmod" if fmod else "Mod")


@converts("Pow")
def _pow(base: Tensor, exponent: Tensor) -> Tensor:
    """As a literal, a small whole exponent becomes products."""
    number = scalar_of(exponent) if exponent.ndim <= base.ndim else None
    if number is not None and (
        base.dtype in dtypes.FLOATS or (type(number) is int and number >= 0)
    ):
        return ops.power(base, number)
    return elementwise([base, exponent], "Pow")


@converts("BitShift")
def _bit_shift(x: Tensor, y: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return elementwise([x, y], direction)


@converts("IsInf")
def _is_inf(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    if detect_negative and detect_positive:
        return ops.equal(ops.abs(x), math.inf)
    return ops.equal(x, math.inf if detect_positive else -math.inf if detect_negative else math.nan)


@converts("Cast")
def _cast(x: Tensor, *, to: Dtype, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The other two concern only 8-bit floats, which are refused."""
    return x if x.dtype == to else ops.cast(x, to)


@converts("CastLike")
def _cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _cast(x, to=like.dtype)


@converts("BitCast")
def _bit_cast(x: Tensor, *, to: Dtype, node: Context) -> Tensor:
    if (source := node.input_dtypes[0]) != x.dtype:
        raise UnsupportedError(f"BitCast of {source}")
    return x if x.dtype == to else bit_cast(x, to)


@converts("Clip")
def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """Bounds are attributes up to opset 10."""
    numbers = [scalar_of(bound) if isinstance(bound, Tensor) else bound for bound in (min, max)]
    if [bound is None for bound in numbers] == [min is None, max is None]:
        return ops.clip(x, *numbers)
    x = x if min is None else ops.maximum(x, min)
    return x if max is None else ops.minimum(x, max)


@converts("LeakyRelu")
def _leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return ops.leaky_relu(x, alpha)


@converts("PRelu")
def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    return ops.prelu(x, slope)


@converts("Elu")
def _elu(x: Tensor, *, alpha: float) -> Tensor:
    return ops.elu(x, alpha)


@converts("Celu")
def _celu(x: Tensor, *, alpha: float) -> Tensor:
    below = ops.multiply(elementwise([ops.divide(x, alpha)], "Expm1"), alpha)
    return ops.where(ops.less(x, 0), below, x)


@converts("Selu")
def _selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return ops.multiply(ops.elu(x, alpha), gamma)


@converts("HardSigmoid")
def _hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return ops.hard_sigmoid(x, alpha, beta)


@converts("Gelu")
def _gelu(x: Tensor, *, approximate: Literal["none", "tanh"]) -> Tensor:
    return ops.gelu(x, approximate)


@converts("Identity")
@converts("OptionalGetElement")
def _identity(x: Tensor) -> Tensor:
    return x


@converts("Dropout")
def _dropout(
    x: Tensor, ratio: Any = 0.5, training: Static = False, *, seed: int = 0, node: Context
) -> Any:
    """In inference nothing is dropped, whatever the ratio and the seed."""
    if training and scalar_of(ratio if isinstance(ratio, Tensor) else None) != 0:
        raise UnsupportedError("Dropout in training mode")
    return x, filled(x.shape, 1, x.dtype) if node.opset < 10 else filled(x.shape, True, "bool")


@converts("MatMul")
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return ops.matmul(a, b)


@converts("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Tensor:
    expect_rank("B", b, 2, 2)
    y = product = ops.matmul(
        a, b, transpose_a=bool(transA) and a.ndim > 1, transpose_b=bool(transB)
    )
    y = y if alpha == 1 else ops.multiply(y, alpha)
    if c is not None and beta != 0:
        y = ops.add(y, c if beta == 1 else ops.multiply(c, beta))
        wanted = f"one that broadcasts to {product.shape}"
        expect(same_shape(y.shape, product.shape), "the shape of C", c.shape, wanted)
    return _cast(y, to=a.dtype)
