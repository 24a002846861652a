"""The error of this package."""

from te.errors import TilewrightError


class TargetError(TilewrightError, ValueError):
    """A target is unknown, or this machine cannot run code that was built for it."""


class DeviceError(TargetError):
    """A GPU, or its emulator, failed while running a kernel."""
