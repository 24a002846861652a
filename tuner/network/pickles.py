"""Unpickling the functions in an engine, whichever release saved it.

A pickle names each class and function by the module that defined it at the time. Those modules are
private and may move, so a name that has moved is looked up where it is today.
"""

from __future__ import annotations

import importlib
import io
import pickle
from types import ModuleType
from typing import Any

from targets.host import PACKAGES

_MOVED_TO_LANG = (
    *("bounds", "declare", "dlpack", "dtypes", "foreign", "formats", "indexing", "intrinsic"),
    *("printer", "profiles", "recurrence", "shapes", "threads"),
)
# A module of release 0.1, and the modules that hold its private names today.
_MOVED: dict[str, tuple[str, ...]] = {
    **{f"te.{name}": (f"te.lang.{name}",) for name in _MOVED_TO_LANG},
    "te.expr": ("te.lang.expr", "te.lang.reductions", "te.lang.tensor"),
    "te.external": ("te.lang.foreign",),
    "te.functions": ("te.lang.functions", "te.lang.maths", "te.lang.reductions"),
    "te.ops.coordinates": ("te.ops.resampling",),
    "te.ops.depthwise_rules": ("te.ops.depthwise",),
    "te.ops.depthwise_weights": ("te.ops.depthwise",),
    "te.ops.requantization": ("te.ops.quantized",),
    "te.tensor": ("te.lang.tensor", "te.operator.definition"),
    "te.protocol.operator": ("te.operator.operator", "te.operator.definition"),
    "tuner.measure.shipping": ("tuner.measure.payload",),
}
# What has also changed its name.
_RENAMED = {
    ("te.expr", "Parameter"): ("te.lang.reductions", "ReducerOperand"),
    ("te.formats", "_Format"): ("te.lang.formats", "_Blocking"),
    ("te.ops.convolution", "_winograd_tactics"): ("te.ops.convolution", "winograd_tactics"),
    ("te.ops.formulas", "unflat"): ("te.arith", "unravel"),
    ("te.ops.layouts", "Layout"): ("te.ops.layouts", "AxisOrder"),
    ("te.ops.movement", "_folded"): ("te.ops.movement", "brought_inside"),
}


def loads(data: bytes) -> Any:
    """`pickle.loads`, which follows the names that have moved."""
    return _Unpickler(io.BytesIO(data)).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module.partition(".")[0], name) == ("cloudpickle", "subimport"):
            return _import
        try:
            return super().find_class(*_RENAMED.get((module, name), (module, name)))
        except (ImportError, AttributeError):
            for home in _homes(module):
                if hasattr(importlib.import_module(home), name.partition(".")[0]):
                    return super().find_class(home, name)
            raise


def _homes(module: str) -> list[str]:
    """Where to look for what `module` held. Its package has the public names for good."""
    package = module.partition(".")[0]
    return [*_MOVED.get(module, ()), package] if package in PACKAGES else []


def _import(module: str) -> ModuleType:
    """cloudpickle saves `te.formats` with any function that says both `te` and `formats`."""
    try:
        return importlib.import_module(module)
    except ImportError:
        if homes := _homes(module):
            return importlib.import_module(homes[0])
        raise
