"""The workloads that `tune run` knows by name. Each returns its arguments, as a user's does.

A few common layers go by their sizes. The rest are the functions of `te.ops` themselves: they take
a shape for each operand, and pass their other settings on.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import te
from te import Tensor, ops
from te.errors import DeclarationError
from te.lang import dtypes
from te.lang.tensor import ConstantOp
from te.ops.layouts import AxisOrder

Workload = Callable[..., list[Tensor]]


def matmul(m: int = 1024, n: int = 1024, k: int = 1024, dtype: str = "float32") -> list[Tensor]:
    """(m, k) @ (k, n)."""
    a, b = te.placeholder((m, k), dtype, name="A"), te.placeholder((k, n), dtype, name="B")
    return [a, b, ops.matmul(a, b)]


def dense(m: int = 128, n: int = 3072, k: int = 768, dtype: str = "float32") -> list[Tensor]:
    """(m, k) @ constant (k, n), plus a bias."""
    x = te.placeholder((m, k), dtype, name="X")
    return [x, ops.dense(x, _random((k, n), dtype, "W"), _random((n,), dtype, "bias"))]


def conv2d(
    batch: int = 1,
    height: int = 56,
    width: int = 56,
    channels: int = 64,
    filters: int = 64,
    kernel: int = 3,
    stride: int = 1,
    dtype: str = "float32",
    layout: str = "NHWC",
) -> list[Tensor]:
    """With constant weights, padding that keeps the size, a bias and ReLU."""
    x = _image(batch, channels, height, width, dtype, layout)
    weights = _random((filters, channels, kernel, kernel), dtype, "W")
    bias = _random((filters,), dtype, "bias")
    y = ops.conv(x, weights, bias, strides=stride, padding=_centred(kernel), layout=layout)
    return [x, ops.relu(y)]


def depthwise_conv2d(
    batch: int = 1,
    height: int = 112,
    width: int = 112,
    channels: int = 32,
    kernel: int = 3,
    stride: int = 1,
    dtype: str = "float32",
    layout: str = "NHWC",
) -> list[Tensor]:
    """Like conv2d, with one filter for each channel."""
    x = _image(batch, channels, height, width, dtype, layout)
    weights = _random((1, kernel, kernel, channels), dtype, "W")
    bias = _random((channels,), dtype.replace("bfloat16", "float32"), "bias")
    options: dict[str, Any] = {"strides": stride, "padding": _centred(kernel), "layout": layout}
    return [x, ops.relu(ops.depthwise_conv(x, weights, bias, weight_format="1HWO", **options))]


def softmax(m: int = 1536, n: int = 512, dtype: str = "float32") -> list[Tensor]:
    """Along the rows of an (m, n) matrix."""
    x = te.placeholder((m, n), dtype, name="X")
    return [x, ops.softmax(x)]


class _Input(NamedTuple):
    """An operand's default shape. Its dtype is the workload's, unless it has one."""

    shape: tuple[int, ...]
    dtype: str | None = None


class _Constant(NamedTuple):
    """Without a shape it is a row, as long as an axis of the first or the second operand."""

    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    like: tuple[int, int] = (0, 1)
    is_positive: bool = False


def _operator(
    function: Callable[..., Any], dtype: str = "float32", alias: str = "", **defaults: Any
) -> Workload:
    """`defaults` are operands, and attributes that need a value. A Quantization is `scale,zero`."""
    operands = {k: v for k, v in defaults.items() if isinstance(v, _Input | _Constant)}
    own = {name: x.default for name, x in inspect.signature(function).parameters.items()}
    # `dtype` is the operands', so the operator's own goes by another name.
    renamed = {"result_dtype" if name == "dtype" else name: x for name, x in own.items()}
    settings: dict[str, Any] = (
        renamed
        | defaults
        | {name: x.shape or "auto" for name, x in operands.items()}
        | {"dtype": dtype}
    )

    def workload(**given: Any) -> list[Tensor]:
        values, made = settings | given, list[Tensor]()
        common = values.pop("dtype")
        if given.get("sizes") is not None and "scales" not in given:
            values["scales"] = None
        for name, operand in operands.items():
            if values[name] is not None:
                made.append(_operand(name, operand, values[name], common, made))
                values[name] = made[-1]
        for name, value in values.items():
            if name.endswith("quantization") and value is not None:
                values[name] = ops.Quantization(*(value if isinstance(value, tuple) else [value]))
        results = function(**{name.removeprefix("result_"): x for name, x in values.items()})
        inputs = [tensor for tensor in made if not isinstance(tensor.op, ConstantOp)]
        return [*inputs, *(results if isinstance(results, tuple) else [results])]

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter(name, keyword, default=x) for name, x in settings.items()]
    vars(workload)["__signature__"] = inspect.Signature(parameters)
    workload.__name__ = alias or function.__name__
    return workload


def _operand(
    name: str, operand: _Input | _Constant, shape: Any, dtype: str, earlier: list[Tensor]
) -> Tensor:
    if isinstance(operand, _Input):
        return te.placeholder(shape, operand.dtype or dtype, name)
    if shape == "auto":
        source, axis = earlier[operand.like[0]], operand.like[1]
        if not -source.ndim <= axis < source.ndim:
            raise DeclarationError(
                f"the shape of {name} does not follow from '{source.name}'; give it"
            )
        shape = source.shape[axis]
    return _random(shape, operand.dtype or dtype, name, operand.is_positive)


def _random(shape: Any, dtype: str, name: str, is_positive: bool = False) -> Tensor:
    like = te.placeholder(shape, dtype, name)  # which checks the shape and the dtype
    values = np.random.default_rng(0).standard_normal(like.shape, np.float32)
    values = np.abs(values) if is_positive or like.dtype in dtypes.UNSIGNED else values
    return te.constant(values if like.dtype in dtypes.FLOATS else 30 * values, dtype, name)


def _image(batch: int, channels: int, height: int, width: int, dtype: str, layout: str) -> Tensor:
    view = AxisOrder(layout).stored(te.placeholder((batch, channels, height, width), dtype))
    return te.placeholder(view.shape, dtype, name="X")


def _centred(kernel: int) -> list[tuple[int, int]]:
    return [((kernel - 1) // 2, kernel // 2)] * 2


def concat(a: Tensor, b: Tensor, axis: int = 1) -> Tensor:
    return ops.concat([a, b], axis)


def einsum(a: Tensor, b: Tensor, equation: str = "bik,bjk->bij") -> Tensor:
    return ops.einsum(equation, a, b)


_HEADS, _ANGLES = _Input((8, 512, 64)), _Constant((512, 32))
_IMAGE, _MATRIX, _BY_FILTER = _Input((1, 64, 56, 56)), _Input((512, 768)), _Constant(like=(1, 0))
_QUANTIZED: dict[str, Any] = {
    "input_quantization": (0.02, 128),
    "weight_quantization": 0.001,
    "output_quantization": (0.1, 128),
}
_OF_AN_IMAGE = """abs elu erf exp gelu global_average_pool global_lp_pool global_max_pool
    hard_sigmoid hard_swish leaky_relu log negative relu sigmoid silu softplus sqrt tanh"""
_OF_ROWS = "reduce_l2 reduce_max reduce_mean reduce_min reduce_prod reduce_sum log_softmax"
_OF_TWO = "add divide equal greater less maximum minimum multiply power subtract"

_WORKLOADS: list[Workload] = [
    *(matmul, dense, conv2d, depthwise_conv2d, softmax),
    _operator(
        ops.conv, x=_IMAGE, weights=_Constant((64, 64, 3, 3)), bias=_BY_FILTER, padding="same"
    ),
    _operator(
        ops.conv_transpose,
        x=_Input((1, 64, 28, 28)),
        weights=_Constant((64, 32, 4, 4)),
        bias=_Constant(like=(1, 1)),
        strides=2,
        padding=1,
    ),
    _operator(
        ops.depthwise_conv,
        x=_IMAGE,
        weights=_Constant((64, 1, 3, 3)),
        bias=_BY_FILTER,
        weight_format="O1HW",
        padding="same",
    ),
    _operator(
        ops.depthwise_conv,
        "uint8",
        "quantized_depthwise_conv",
        x=_IMAGE,
        weights=_Constant((64, 1, 3, 3), "int8"),
        bias=_BY_FILTER._replace(dtype="int32"),
        weight_format="O1HW",
        padding="same",
        **_QUANTIZED,
    ),
    _operator(
        ops.quantized_conv,
        "uint8",
        x=_IMAGE,
        weights=_Constant((64, 64, 3, 3), "int8"),
        bias=_BY_FILTER._replace(dtype="int32"),
        padding="same",
        **_QUANTIZED,
    ),
    _operator(ops.quantize, x=_IMAGE, quantization=(0.02, 128)),
    _operator(ops.dequantize, "uint8", x=_IMAGE, quantization=(0.02, 128)),
    *(
        _operator(pool, x=_IMAGE, window=3, strides=2, padding=1)
        for pool in (ops.max_pool, ops.average_pool, ops.lp_pool)
    ),
    _operator(ops.grid_sample, x=_Input((1, 32, 64, 64)), grid=_Input((1, 64, 64, 2))),
    _operator(ops.resize, x=_IMAGE, scales=1.5, mode="linear"),
    _operator(ops.upsample, x=_IMAGE, scales=2),
    _operator(ops.transpose, x=_IMAGE, axes=(0, 2, 3, 1)),
    _operator(ops.permute, x=_IMAGE, mapping=(0, 3, 1, 2)),
    _operator(ops.reshape, x=_IMAGE, shape=(64, -1)),
    _operator(concat, a=_IMAGE, b=_IMAGE),
    _operator(ops.slice, x=_IMAGE, starts=0, ends=32, axes=1),
    _operator(ops.pad, x=_IMAGE, padding=(0, 0, 1, 1)),
    _operator(ops.gather, x=_Input((8192, 768)), indices=_Input((512,), "int64")),
    *(_operator(move, x=_IMAGE, block=2) for move in (ops.depth_to_space, ops.space_to_depth)),
    _operator(ops.batch_to_space, x=_Input((4, 64, 28, 28)), block=2),
    _operator(ops.space_to_batch, x=_IMAGE, block=2),
    _operator(ops.batch_matmul, a=_Input((12, 128, 64)), b=_Input((12, 64, 128))),
    _operator(
        ops.layer_norm, x=_MATRIX, scale=_Constant(like=(0, -1)), bias=_Constant(like=(0, -1))
    ),
    _operator(
        ops.batch_norm,
        x=_IMAGE,
        scale=_Constant(),
        bias=_Constant(like=(1, 0)),
        mean=_Constant(like=(1, 0)),
        variance=_Constant(like=(1, 0), is_positive=True),
    ),
    _operator(ops.rms_norm, x=_MATRIX, scale=_Constant(like=(0, -1))),
    _operator(ops.attention, query=_HEADS, key=_HEADS, value=_HEADS),
    _operator(ops.rotary, x=_HEADS, cos=_ANGLES, sin=_ANGLES),
    _operator(einsum, a=_HEADS, b=_HEADS),
    _operator(ops.cumsum, x=_MATRIX),
    _operator(ops.sort, x=_MATRIX),
    _operator(ops.top_k, x=_MATRIX, k=8),
    _operator(ops.where, condition=_IMAGE._replace(dtype="bool"), a=_IMAGE, b=_IMAGE),
    _operator(ops.cast, x=_IMAGE, result_dtype="float16"),
    _operator(ops.clip, x=_IMAGE, low=0, high=6),
    _operator(ops.prelu, x=_IMAGE, slope=_Constant((64, 1, 1))),
    *(_operator(find, x=_MATRIX) for find in (ops.argmax, ops.argmin)),
    *(_operator(getattr(ops, name), x=_MATRIX, axes=-1) for name in _OF_ROWS.split()),
    *(_operator(getattr(ops, name), x=_IMAGE) for name in _OF_AN_IMAGE.split()),
    *(_operator(getattr(ops, name), a=_IMAGE, b=_IMAGE) for name in _OF_TWO.split()),
]
BUILT_IN = {workload.__name__: workload for workload in _WORKLOADS}
