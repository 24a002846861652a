"""ONNX's protobuf classes, without the rest of its package.

`import onnx` imports `ml_dtypes`, which registers thousands of loops with NumPy, and NumPy compares
each with all the earlier ones. That takes about a second, as long as compiling a small model. The
classes are in a generated module that needs only protobuf, so that one is run by itself. Protobuf
makes one class for each kind of message, so these are the very ones that `onnx` has, or will have.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Any

from google.protobuf.internal import api_implementation

__all__ = [
    "AttributeProto",
    "FunctionProto",
    "GraphProto",
    "ModelProto",
    "NodeProto",
    "TensorProto",
    "TypeProto",
    "ValueInfoProto",
]


def _generated_module() -> Any:
    # Protobuf's fallback in pure Python would make a second class for each.
    if "onnx" not in sys.modules and api_implementation.Type() == "upb":
        package = importlib.util.find_spec("onnx")
        folders = package and package.submodule_search_locations
        if (spec := PathFinder.find_spec("onnx_ml_pb2", folders or [])) and spec.loader:
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
            return module
    return importlib.import_module("onnx")


if TYPE_CHECKING:
    from onnx import (
        AttributeProto,
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        TensorProto,
        TypeProto,
        ValueInfoProto,
    )
else:
    _module = _generated_module()
    globals().update({name: getattr(_module, name) for name in __all__})
