"""Charts of one workload's trials, as HTML images. No text of a user's is drawn in them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from targets.timing import format_seconds
from tuner.records.schema import Trial
from tuner.search.plot import Plot, Point, Scale, image

_POINT, _BEST, _FAILED, _GUIDE = "#5b8fb9", "#c2452d", "#777777", "#444444"
_BLUES = "#a6cde4", "#6aaed6", "#3b8bc2", "#1764ab", "#08306b"
_MARGIN = 1.1  # the factor by which a scale of times reaches beyond them


class Roofs(NamedTuple):
    """A machine's float32 operations and bytes of memory, each for one second."""

    flops: float
    bandwidth: float


class RooflinePoint(NamedTuple):
    """A kernel's operations, the bytes that it must read and write, and its time."""

    operations: int
    bytes: int
    seconds: float


def of_search(
    trials: Sequence[Trial], work: RooflinePoint | None = None, roofs: Roofs | None = None
) -> str:
    """At least one trial must have succeeded."""
    times = [x.seconds if x.status == "ok" else None for x in trials]
    pairs = [(x.predicted, y) for x, y in zip(trials, times, strict=True) if x.predicted and y]
    plots = {"convergence": _convergence(times)}
    if pairs:
        plots["predicted against measured time"] = _predictions(pairs)
    if work and work.operations:
        plots["the best kernel on the roofline"] = _roofline(work, roofs)
    return image(list(plots.values()), f"Charts: {'; '.join(plots)}")


def _convergence(times: Sequence[float | None]) -> Plot:
    """A trial that failed has no time."""
    timed = [(n, time) for n, time in enumerate(times, 1) if time]
    seconds = _scale_of_times("", [time for _, time in timed])
    plot = Plot("Convergence", Scale("trial", 0, len(times) + 1, is_logarithmic=False), seconds)
    plot.dots(timed, _POINT, "trial")
    steps = timed[:1]
    for n, time in timed:
        if time < (best := steps[-1][1]):
            steps += [(n, best), (n, time)]
    plot.line([*steps, (len(times), steps[-1][1])], _BEST, "best so far")
    if failed := [(n, seconds.high) for n, time in enumerate(times, 1) if not time]:
        plot.crosses(failed, _FAILED, "failed")
    return plot


def _predictions(pairs: Sequence[Point]) -> Plot:
    scale = _scale_of_times("predicted", [time for pair in pairs for time in pair])
    plot = Plot("Cost model (later is darker)", scale, scale._replace(label="measured"))
    plot.line([(scale.low, scale.low), (scale.high, scale.high)], _GUIDE)
    for n, blue in enumerate(_BLUES):
        start, stop = (len(pairs) * k // len(_BLUES) for k in (n, n + 1))
        plot.dots(pairs[start:stop], blue)
    return plot


def _roofline(work: RooflinePoint, roofs: Roofs | None) -> Plot:
    intensity, speed = work.operations / max(work.bytes, 1), work.operations / work.seconds / 1e9
    ridge = roofs.flops / roofs.bandwidth if roofs else intensity
    across = min(intensity, ridge) / 8, ridge, max(intensity, ridge) * 8
    roof = [(x, min(x * roofs.bandwidth, roofs.flops) / 1e9) for x in across] if roofs else []
    heights = [speed, *(height for _, height in roof)]
    plot = Plot(
        "Roofline",
        Scale("operations for each byte", across[0], across[-1]),
        Scale("GFLOP/s", min(heights) / 1.5, max(heights) * 1.5),
    )
    if roofs:
        limits = f"{roofs.bandwidth / 1e9:.0f} GB/s, {roofs.flops / 1e9:.0f} GFLOP/s"
        plot.line(roof, _GUIDE, limits)
    plot.dots([(intensity, speed)], _BEST, f"{speed:.3g} GFLOP/s", size=8)
    return plot


def _scale_of_times(label: str, times: Sequence[float]) -> Scale:
    return Scale(label, min(times) / _MARGIN, max(times) * _MARGIN, format_seconds)
