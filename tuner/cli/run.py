"""`tune run`."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.live import Live
from rich.text import Text

import targets
from targets.timing import format_seconds
from tuner.api import Outcome, checked_budget, search
from tuner.cli.builtin import BUILT_IN
from tuner.cli.loading import load_workload
from tuner.cli.options import DatabaseOption, JsonOption
from tuner.database import database_path
from tuner.run import Progress

# Without a terminal, progress is a line every so many seconds.
_LOG_INTERVAL = 2.0


def run(
    workload: Annotated[
        str, typer.Argument(help=f"file.py:function, or one of {', '.join(BUILT_IN)}.")
    ],
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME=VALUE]...", help="Its parameters, such as m=512."),
    ] = None,
    target: Annotated[str, typer.Option(help='For example "llvm -threads=4".')] = "llvm",
    seconds: Annotated[
        float | None, typer.Option(help="Time to spend. Default: 30, unless --trials is given.")
    ] = None,
    trials: Annotated[int | None, typer.Option(help="Candidates to measure.")] = None,
    seed: Annotated[int | None, typer.Option(help="Seed of the search.")] = None,
    db: DatabaseOption = None,
    as_json: JsonOption = False,
) -> None:
    """Search for a fast schedule, and record it."""
    budget = checked_budget(seconds, trials)
    args, name = load_workload(workload, settings or []), " ".join([workload, *(settings or [])])
    try:
        with _live_progress() as report:
            outcome = search(args, target, budget, db, seed, name=name, report=report)
    except KeyboardInterrupt:
        print(f"tune: interrupted; finished trials are in {database_path(db)}", file=sys.stderr)
        raise typer.Exit(130) from None
    summary = _summary(outcome) | {"database": str(database_path(db))}
    if outcome.progress.stopped_because:
        print(f"tune: the kernel is {outcome.kernel.origin}", file=sys.stderr)
    print(json.dumps(summary, indent=2) if as_json else _as_text(summary))


@contextmanager
def _live_progress() -> Iterator[Callable[[Progress], None]]:
    console, last_logged = Console(stderr=True), -math.inf

    def log(progress: Progress) -> None:
        nonlocal last_logged
        if progress.elapsed >= last_logged + _LOG_INTERVAL:
            last_logged = progress.elapsed
            print(_status(progress), file=sys.stderr)

    if not console.is_terminal:
        yield log
        return
    # Redrawn only between trials: a refreshing thread would disturb the timings.
    with Live(
        "checking the default schedule", console=console, auto_refresh=False, transient=True
    ) as live:
        live.refresh()
        yield lambda progress: live.update(
            Text(f"{_bar(progress.fraction)} {_status(progress)}"), refresh=True
        )


def _bar(fraction: float, width: int = 16) -> str:
    return ("━" * round(width * fraction)).ljust(width, "·")


def _status(progress: Progress) -> str:
    best, done = progress.best or math.inf, progress.fraction
    left = progress.elapsed * (1 - done) / done
    return (
        f"best {format_seconds(best)}, {progress.operations / best / 1e9:.1f} GFLOP/s, "
        f"{progress.trials} trials, {left:.0f} s left"
    )


def _summary(outcome: Outcome) -> dict[str, Any]:
    kernel, task, progress = outcome
    best, default, elapsed = progress.best, progress.default, progress.elapsed
    flops = progress.operations / best if best else None
    peak = targets.peak_flops(task.target) if flops else None
    return {
        "id": task.id if best else None,
        "name": task.name,
        "signature": task.workload().signature,
        "device": task.device,
        "threads": task.threads,
        "origin": kernel.origin,
        "seconds": best,
        "default_seconds": default,
        "speed_over_default": default / best if best and default else None,
        "gflops": flops and flops / 1e9,
        "peak_gflops": peak and peak / 1e9,
        "share_of_peak": flops / peak if flops and peak else None,
        "trials": progress.trials,
        "failures": dict(progress.failures),
        "tuning_seconds": elapsed,
        "schedule": kernel.schedule,
    }


def _as_text(summary: dict[str, Any]) -> str:
    lines = [f"{summary['name']}: {summary['signature']}"]
    if summary["seconds"] is None:
        return "\n".join([*lines, f"  kernel   {summary['origin']}"])
    speed = ""
    if summary["gflops"]:
        speed = (
            f", {summary['gflops']:.1f} GFLOP/s, {summary['share_of_peak']:.0%} of this machine's "
            f"measured float32 peak ({summary['peak_gflops']:.0f} GFLOP/s)"
        )
    lines.append(f"  best     {format_seconds(summary['seconds'])}{speed}")
    if summary["default_seconds"]:
        lines.append(
            f"  default  {format_seconds(summary['default_seconds'])}; "
            f"the best is {summary['speed_over_default']:.2f}× as fast"
        )
    failures = "".join(f", {count} {status}" for status, count in summary["failures"].items())
    lines.append(f"  trials   {summary['trials']} in {summary['tuning_seconds']:.1f} s{failures}")
    lines.append(f"  record   {summary['id']} in {summary['database']}")
    return "\n".join(lines)
