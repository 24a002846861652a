"""The errors and the warning of this package."""

from te.errors import TilewrightError


class TuningError(TilewrightError, ValueError):
    """Tuning cannot start, or cannot give a checked kernel."""


class DatabaseError(TilewrightError):
    """A database or an export cannot be read or written. What was in it is unharmed."""


class TuningWarning(UserWarning):
    """The kernel is right, but is not as tuned as was asked for."""
