"""From a schedule to a kernel, on whichever target is named."""

from __future__ import annotations

from collections.abc import Sequence

from schedules import Schedule
from targets.cuda.kernel import CudaKernel
from targets.kernel import Kernel
from targets.llvm.cpu import Cpu
from targets.llvm.kernel import CpuKernel
from targets.target import parse_target
from te.tensor import Tensor


def build(
    schedule: Schedule, args: Sequence[Tensor], target: str = "llvm", name: str = "kernel"
) -> Kernel:
    """Compile a schedule. `args` lists its placeholders and outputs, in the order of the call."""
    device = parse_target(target)
    if isinstance(device, Cpu):
        return CpuKernel(schedule, args, device, target, name)
    return CudaKernel(schedule, args, device, target, name)
