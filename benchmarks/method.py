"""How contenders are checked and timed."""

import ctypes
import math
import os
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import psutil
from numpy.typing import NDArray

Array = NDArray[Any]
Call = Callable[[], Any]
Key = TypeVar("Key")

CORES = len(os.sched_getaffinity(0))
ROUNDS = 5
PAUSE_SECONDS = 0.2 if CORES > 1 else 0  # On one core, nobody has threads to wait for.
ROUND_SECONDS = 0.15
MIN_CALLS = 3
# Of the largest value. Reordered float32 sums pass; TF32, bfloat16 and a tanh GELU do not.
TOLERANCE = 2e-5


def keep_freed_pages() -> None:
    """Stop glibc from returning memory, or whoever allocates an output pays for page faults."""
    m_trim_threshold, m_mmap_max = -1, -4
    mallopt = ctypes.CDLL(None).mallopt
    if not (mallopt(m_trim_threshold, -1) and mallopt(m_mmap_max, 0)):
        raise RuntimeError("mallopt was refused, so times would not be comparable; use glibc")


def aligned_empty(shape: tuple[int, ...], dtype: str = "float32") -> Array:
    """An array that starts a cache line, so that no time depends on malloc's luck."""
    size = np.dtype(dtype).itemsize * math.prod(shape)
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def check(who: str, result: Any, want: Array, dtype: str, tolerance: float = TOLERANCE) -> float:
    """Return the relative error of a right, row-major result; refuse any other.

    Bytes are rounded from inexact floats, and so may be off by one. Wider integers are exact.
    """
    if str(getattr(result, "dtype", "")) == "torch.bfloat16":  # NumPy does not take it.
        result = result.float().numpy().astype("bfloat16")
    got = np.asarray(result)
    if got.dtype != dtype or got.shape != want.shape:
        raise AssertionError(f"{who} returned {got.dtype}{got.shape}, not {dtype}{want.shape}")
    if not got.flags.c_contiguous:
        raise AssertionError(f"{who} returned a strided view, not a row-major array")
    largest = np.abs(want).max() or 1
    error = float(np.abs(got - want).max() / largest)
    limit = (got.itemsize == 1) / largest if got.dtype.kind in "iub" else tolerance
    if not error <= limit:  # Written this way round to catch NaN.
        raise AssertionError(f"{who} is wrong: relative error {error:.1e}, limit {limit:.0e}")
    return error


def watch_other_load() -> Callable[[], float]:
    """Return a function that says how many of our cores others have used since, on average.

    Libraries that spin at a barrier run up to 50 times slower beside one busy process.
    """

    def others_seconds() -> float:
        cpus = psutil.cpu_times(percpu=True)
        ours = (cpus[index] for index in os.sched_getaffinity(0))
        busy: float = sum(cpu.user + cpu.nice + cpu.system + cpu.steal for cpu in ours)
        return busy - time.process_time()

    before, start = others_seconds(), time.perf_counter()
    return lambda: max(0, others_seconds() - before) / (time.perf_counter() - start)


def race(calls: Mapping[Key, Call], seconds: float = ROUND_SECONDS) -> dict[Key, list[float]]:
    """Each call's median seconds in every round. Rounds interleave, so drift hits all alike."""
    medians: dict[Key, list[float]] = {key: [] for key in calls}
    for _ in range(ROUNDS):
        for key, call in calls.items():
            time.sleep(PAUSE_SECONDS)  # The previous contender's threads are still spinning.
            medians[key].append(_median_seconds(call, seconds))
    return medians


def _median_seconds(call: Call, seconds: float) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(times) < MIN_CALLS:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
