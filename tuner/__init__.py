"""The tuner: find a fast schedule for a formula, and remember it.

The names in `__all__` are the public interface; the submodules are private.
"""

import numpy.random  # noqa: F401 (now, since a fork during a first build would leave it half done)

from te.errors import ModelError, UnsupportedError
from tuner import onnx_backend, torch_backend
from tuner.api import build, tune
from tuner.errors import DatabaseError, TuningError, TuningWarning
from tuner.network.compiler import compile_model
from tuner.network.context import Context
from tuner.network.engine import Engine, load_engine
from tuner.space.template import Config
from tuner.tracing.decorator import JitFunction, jit

__all__ = [
    "Config",
    "Context",
    "DatabaseError",
    "Engine",
    "JitFunction",
    "ModelError",
    "TuningError",
    "TuningWarning",
    "UnsupportedError",
    "build",
    "compile_model",
    "jit",
    "load_engine",
    "onnx_backend",
    "torch_backend",
    "tune",
]
