"""The tuner: find a fast schedule for a formula, and remember it.

The names in `__all__` are the public interface; the submodules are private.
"""

from tuner.api import build, tune
from tuner.errors import DatabaseError, TuningError, TuningWarning
from tuner.space.template import Config

__all__ = ["Config", "DatabaseError", "TuningError", "TuningWarning", "build", "tune"]
