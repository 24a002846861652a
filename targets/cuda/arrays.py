"""Other libraries' arrays on a GPU: reading them at each call, checking them once, making more."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from targets.cuda.context import Context, owner, primary
from targets.cuda.driver import LEGACY_STREAM
from targets.parameter import Parameter
from te.errors import ArgumentError
from te.lang import dtypes

# The context and the stream of an array. It has no context if CUDA does not know its address.
Home = tuple[Context | None, int]
# Its form, its address and its home. Arrays of one form pass or fail a kernel's checks alike.
Reading = tuple[Any, int, Home | None]
# Given an array on the GPU and its context, it makes another there.
Maker = Callable[[Any, Context], tuple[Any, Reading]]

ON_HOST: Reading = None, 0, None


class _Readers(dict[type, Callable[[Any], Reading]]):
    def __missing__(self, kind: type) -> Callable[[Any], Reading]:
        self[kind] = _read_tensor if _library(kind) == "torch" else _read_interface
        return self[kind]


# By the type of a value. They are on the path of every call, and refuse nothing.
readers = _Readers()


def _read_interface(value: Any) -> Reading:
    try:
        interface = value.__cuda_array_interface__
        (address, is_read_only), strides = interface["data"], interface.get("strides")
        shape, typestr = tuple(interface["shape"]), interface["typestr"]
    except (AttributeError, RuntimeError, TypeError, KeyError):
        return ON_HOST
    form = type(value), shape, typestr, strides and tuple(strides), is_read_only
    # pycuda names no stream for work that is on the default one.
    return form, address, (owner(address), interface.get("stream") or LEGACY_STREAM)


def _read_tensor(value: Any) -> Reading:
    """PyTorch's interface takes several µs to make, and names no stream."""
    if not value.is_cuda:
        return ON_HOST
    try:
        form = value.shape, value.dtype, value.is_contiguous(), value.requires_grad, value.is_neg()
        address, ordinal = value.data_ptr(), value.get_device()
    except RuntimeError:  # as for a sparse one
        return ON_HOST
    return form, address, (primary(ordinal), _current_torch_stream()(ordinal) or LEGACY_STREAM)


@functools.cache
def _current_torch_stream() -> Callable[[int], int]:
    """By the function that Inductor's and Triton's launchers use, which makes no object."""
    return import_module("torch")._C._cuda_getCurrentRawStream  # type: ignore[no-any-return]


def shape_on_device(value: Any, parameter: Parameter) -> tuple[int, ...] | None:
    """The shape of a C-contiguous array of the right dtype; None for anything on the host."""
    name, dtype = parameter.name, parameter.dtype
    try:
        if (interface := getattr(value, "__cuda_array_interface__", None)) is None:
            return None
        shape, typestr = tuple(interface["shape"]), interface["typestr"]
        _, is_read_only = interface["data"]
        found = np.dtype(typestr)
    except (RuntimeError, TypeError, KeyError) as error:
        raise ArgumentError(f"'{name}' cannot be read as an array on the GPU: {error}") from None
    # The interface has no name for bfloat16 but two opaque bytes.
    called = "bfloat16" if typestr[1:] == "V2" else found.name if found.isnative else typestr
    if called != dtype:
        raise ArgumentError(f"'{name}' is {called}, expected {dtype}")
    if all(shape) and not _is_contiguous(shape, interface.get("strides"), dtype):
        raise ArgumentError(
            f"'{name}' is on the GPU and strided (strides {interface['strides']}), expected "
            "a C-contiguous array; make it one there"
        )
    if _library(type(value)) == "torch" and value.is_neg():
        raise ArgumentError(f"'{name}' is a negated view; pass its .resolve_neg()")
    if parameter.is_output and is_read_only:
        raise ArgumentError(f"output '{name}' is read-only, expected a writeable array")
    return shape


def maker(model: Any, shape: tuple[int, ...], dtype: str) -> Maker:
    """Of PyTorch's or CuPy's arrays if the model is one, and otherwise of pycuda's."""
    if (library := _library(type(model))) is None:
        return import_module("targets.cuda.results").maker(shape, dtype)  # type: ignore[no-any-return]
    module = import_module(library)
    kind = getattr(module, dtype) if library == "torch" else dtypes.to_numpy(dtype)

    def tensor(model: Any, _: Context) -> tuple[Any, Reading]:
        return (made := model.new_empty(shape, dtype=kind)), _read_tensor(made)

    def cupy_array(model: Any, _: Context) -> tuple[Any, Reading]:
        with model.device:
            return (made := module.empty(shape, kind)), _read_interface(made)

    return tensor if library == "torch" else cupy_array


def _library(kind: type) -> str | None:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((x for x in packages if x in ("torch", "cupy")), None)


def _is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: str) -> bool:
    dense = (math.prod(shape[n + 1 :]) * dtypes.size_of(dtype) for n in range(len(shape)))
    return strides is None or all(
        n == 1 or a == b for n, a, b in zip(shape, strides, dense, strict=True)
    )
