"""Timing a call.

Reading the clock costs about as much as a small kernel, so calls are timed in batches. The batch
grows fourfold until it lasts 100 µs, and each batch after that is one sample. For a call of 1 µs:

    batches of 1, 4, 16 and 64 calls    too short, and dropped
    batches of 256 calls                samples, each divided by 256, until the time is up

Noise only ever adds time, and has a long tail, so the result is the minimum and the quartiles, not
a mean. Chen and Revels make the case for batches and for the minimum in "Robust benchmarking in
noisy environments" (2016).
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

# Calls are timed in batches at least this long, so that reading the clock costs little.
_SHORTEST_BATCH = 100e-6
_UNITS = (1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")


@dataclass(frozen=True)
class Timing:
    """How long a call takes, in seconds, as measured by `Kernel.benchmark` or `Engine.benchmark`.

    Attributes:
        median: The typical sample.
        spread: The interquartile range of the samples.
        best: The fastest sample, which other work on the machine disturbs least.
        samples: How many there were. Each is the mean of a batch of calls.

    Examples:
        >>> print(targets.Timing(median=2.5e-3, spread=1e-4, best=2.4e-3, samples=200))
        2.5 ms ± 2.0% (200 samples)
    """

    median: float
    spread: float
    best: float
    samples: int

    def __str__(self) -> str:
        each_way = self.spread / self.median / 2
        return f"{format_seconds(self.median)} ± {each_way:.1%} ({self.samples} samples)"


class LoadedKernel(NamedTuple):
    """Code that is ready to run on fixed arrays, as the tuner needs it."""

    once: Callable[[], float]
    """Poisons the scratch memory, runs, fills the host's outputs, and gives the run's seconds."""
    time: Callable[[float], Timing]
    """Times it for about so many seconds."""
    call: Callable[[], None] | None = None
    """Just runs it, on a device where the caller's clock can time a single call."""
    after_reading: Callable[[int], Callable[[], float]] | None = None
    """Elsewhere: given some bytes, a function that reads so many others and then the arguments,
    and then gives the seconds of one call."""


def wall_clock(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def time_calls(
    call: Callable[[], object],
    seconds: float,
    samples: int = 3,
    clock: Callable[[Callable[[], object]], float] = wall_clock,
    shortest: float = _SHORTEST_BATCH,
) -> Timing:
    """Time a `call` that is already warm, for about `seconds` and at least `samples` times."""

    def batch_seconds(batch: int) -> float:
        def run_batch() -> None:
            for _ in range(batch):
                call()

        return clock(run_batch)

    return time_batches(batch_seconds, seconds, samples, shortest)


def time_batches(
    batch_seconds: Callable[[int], float], seconds: float, samples: int, shortest: float
) -> Timing:
    """Likewise, with a function that makes so many calls and gives the time that they took."""
    times: list[float] = []
    batch, stop = 1, time.perf_counter() + seconds
    while len(times) < samples or time.perf_counter() < stop:
        elapsed = batch_seconds(batch)
        # A first batch that was interrupted seems long enough, and those after it show otherwise.
        if elapsed < shortest / (2 if times else 1):
            batch *= 4
        else:
            times.append(elapsed / batch)
    low, median, high = statistics.quantiles(times, method="inclusive") if times[1:] else times * 3
    return Timing(median, high - low, min(times), len(times))


def format_seconds(seconds: float) -> str:
    scale, unit = next((x for x in _UNITS if seconds >= 0.9995 * x[0]), _UNITS[-1])
    value = seconds / scale
    return f"{value:.3g} {unit}" if value < 999.5 else f"{value:.0f} {unit}"
