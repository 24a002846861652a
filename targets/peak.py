"""The machine's limits: a product that never leaves the first cache, and a copy that fits none."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

import schedules
import te
from targets.building import build
from targets.errors import TargetError
from targets.llvm.cpu import Cpu
from targets.llvm.executable import aligned_empty
from targets.target import parse_target

_ROWS, _DEPTH, _REPEATS, _TASKS_PER_THREAD = 6, 64, 64, 32
_COPIED = 1 << 10, 1 << 16  # 256 MiB


def peak_flops(target: str = "llvm", seconds: float = 0.2) -> float:
    """Float32 operations a second over all of the target's threads, counting an FMA as two."""
    return _gauge(target)(seconds)


def peak_bandwidth(target: str = "llvm", seconds: float = 0.2) -> float:
    """Bytes read and written in a second, over all of the target's threads."""
    x = te.placeholder(_COPIED)
    y = te.compute(x.shape, lambda i, j: x[i, j])
    s = schedules.create_schedule(y)
    s[y].parallel(y.op.axis[0])
    s[y].vectorize(y.op.axis[1])
    array = np.ones(x.shape, np.float32)
    return 2 * array.nbytes / build(s, [x, y], target).benchmark(array, seconds=seconds).best


@functools.cache
def _gauge(target: str) -> Callable[[float], float]:
    if not isinstance(cpu := parse_target(target), Cpu):
        raise TargetError(f"the peak is measured only for CPUs, not for {target!r}")
    # Three quarters of the registers accumulate, in a tile that needs few loads.
    tasks, width = cpu.threads * _TASKS_PER_THREAD, cpu.registers // 8 * cpu.vector_bytes // 4
    a, b = te.placeholder((_DEPTH, _ROWS)), te.placeholder((_DEPTH, width))
    again, k = te.reduce_axis((0, _REPEATS)), te.reduce_axis((0, _DEPTH))
    c = te.compute(
        (tasks, _ROWS, width), lambda t, i, j: te.sum(a[k, i] * b[k, j], axis=[again, k])
    )
    s = schedules.create_schedule(c)
    t, i, j = c.op.axis
    ko, ki = s[c].split(k, 4)
    s[c].reorder(t, again, ko, ki, i, j)
    s[c].parallel(t)
    s[c].unroll(ki)
    s[c].vectorize(j)
    # Loads that straddle cache lines would cost a tenth, and a search would then end too early.
    ones = [aligned_empty(x.shape, x.dtype) for x in (a, b)]
    for array in ones:
        array.fill(1)
    kernel, operations = build(s, [a, b, c], target), 2 * tasks * _ROWS * width * _REPEATS * _DEPTH
    return lambda seconds: operations / kernel.benchmark(*ones, seconds=seconds).best
