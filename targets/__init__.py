"""Targets: compile a schedule for a device, and call it.

The names in `__all__` are the public interface; the submodules are private.
"""

from targets.errors import TargetError
from targets.kernel import Kernel, build
from targets.parameter import Parameter
from targets.peak import peak_flops
from targets.timing import Timing

__all__ = ["Kernel", "Parameter", "TargetError", "Timing", "build", "peak_flops"]
