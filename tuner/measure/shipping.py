"""Getting the functions of externs and intrinsics from the running program to a worker."""

from __future__ import annotations

import ctypes
import io
import os
import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle

from te import serialize
from te.foreign import address_of, is_c_function
from te.intrinsic import FUNCTIONS, checked_intrinsic
from te.tensor import ExternOp
from tuner.errors import TuningError
from tuner.workload import Workload


class _SymbolInfo(ctypes.Structure):
    _fields_ = (
        ("library", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A C function travels as the path of its library and its name there."""

    def reducer_override(self, value: Any) -> Any:
        if not is_c_function(value):
            return super().reducer_override(value)
        info, address = _SymbolInfo(), address_of(value)
        found = ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), ctypes.byref(info))
        if not found or info.address != address:
            raise pickle.PicklingError("a C function must be one that a shared library exports")
        return _find, (os.path.abspath(os.fsdecode(info.library)), info.name.decode())


def _find(library: str, name: str) -> Any:
    return ctypes.CDLL(library)[name]


def pack_functions(workload: Workload, intrinsics: Sequence[str]) -> bytes:
    externs = [op.function for op in workload.operations if isinstance(op, ExternOp)]
    declared = [FUNCTIONS[name] for name in intrinsics if name in FUNCTIONS]
    described = [(x.name, serialize.dump(x.op.outputs), function) for x, function in declared]
    stream = io.BytesIO()
    try:
        _Pickler(stream).dump((externs, described))
    except (pickle.PicklingError, TypeError, ValueError) as error:
        raise TuningError(
            f"an extern or an intrinsic cannot be sent to the tuner's workers: {error}"
        ) from None
    return stream.getvalue()


def unpack_functions(packed: bytes) -> list[Any]:
    """Declare the intrinsics in this process, and return the externs' functions."""
    externs, described = pickle.loads(packed)
    for name, pattern, function in described:
        FUNCTIONS[name] = checked_intrinsic(name, serialize.load(pattern)[0].op), function
    return list(externs)
