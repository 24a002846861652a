"""`tune run`."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.live import Live
from rich.text import Text

import targets
from targets.target import parse_target
from targets.timing import format_seconds
from te.formats import LINEAR, checked_format, formats_of_rank
from te.protocol.report import Choice, Reformat
from te.tensor import Tensor
from tuner.cli import models
from tuner.cli.loading import load_workload, parsed_profile
from tuner.cli.options import (
    AlgorithmsOption,
    DatabaseOption,
    JsonOption,
    SettingsArgument,
    TargetOption,
    TrialsOption,
    UsageError,
    WorkloadArgument,
)
from tuner.database import Location, database_path
from tuner.network.compiler import Job
from tuner.progress import Budget, Progress
from tuner.request import Request
from tuner.tuning import Options, Outcome, search

# Without a terminal, progress is a line every so many seconds.
_LOG_INTERVAL = 2.0


def run(
    workload: WorkloadArgument,
    settings: SettingsArgument = None,
    target: TargetOption = "llvm",
    seconds: Annotated[
        float | None, typer.Option(help="Time to spend. Default: 30, unless --trials is given.")
    ] = None,
    trials: TrialsOption = None,
    seed: Annotated[int | None, typer.Option(help="Seed of the search.")] = None,
    formats: Annotated[
        list[str] | None,
        typer.Option(
            "--format",
            metavar="[TENSOR=]FORMAT,...",
            help="Those allowed for one argument, or for all of a rank to have them. Repeatable.",
        ),
    ] = None,
    direct_io: Annotated[
        bool, typer.Option("--direct-io", help="Fail rather than reformat an argument.")
    ] = False,
    profiles: Annotated[
        list[str] | None,
        typer.Option(
            "--profile",
            metavar='"SIZE=MIN,OPT,MAX ..."',
            help="A range for each symbolic size. Repeat it for several profiles.",
        ),
    ] = None,
    algorithms: AlgorithmsOption = None,
    workspace_limit: Annotated[
        int | None, typer.Option(metavar="BYTES", help="For intermediates.")
    ] = None,
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shape",
            metavar="NAME=N,...",
            help="Of a model's input, or of one named dimension. Repeatable.",
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="ENGINE", help="Save a model's engine.")
    ] = None,
    db: DatabaseOption = None,
    as_json: JsonOption = False,
) -> None:
    """Search for a fast schedule, or those of a model's layers, and record what is found."""
    budget = Budget.of(seconds, trials)
    ranges = list(map(parsed_profile, profiles)) if profiles else None
    if models.is_model(workload):
        others = {
            "NAME=VALUE": settings or None,
            "--trials": trials,
            "--direct-io": direct_io or None,
            "--workspace-limit": workspace_limit,
        }
        for option in (name for name, value in others.items() if value is not None):
            raise UsageError(
                f"{option} is for single workloads; a model takes --seconds and --shape"
            )
        parse_target(target).check_runs_here()
        job = Job(
            target, budget.seconds, db, tuple(algorithms.split(",")) if algorithms else None, seed
        )
        with _interruptible(db):
            models.run_model(workload, shapes or [], formats or [], ranges, job, output, as_json)
        return
    if shapes or output:
        raise UsageError(f"--shape and --output are for ONNX models, and {workload} is none")
    args, name = load_workload(workload, settings or []), " ".join([workload, *(settings or [])])
    request = Request.of(
        args,
        _formats(formats or [], args),
        direct_io,
        ranges,
        None if algorithms is None else algorithms.split(","),
        workspace_limit,
    )
    outcomes = tuned(args, request, budget, Options(target, db, seed, name))
    summaries = [_summary(x) | {"database": str(database_path(db))} for x in outcomes]
    if as_json:
        print(json.dumps(summaries if len(summaries) > 1 else summaries[0], indent=2))
    else:
        print("\n".join(map(_as_text, summaries)))


def tuned(
    args: Sequence[Tensor], request: Request, budget: Budget, options: Options
) -> list[Outcome]:
    """Search, with progress and any warning on stderr."""
    with _interruptible(options.db), _live_progress() as report:
        _, outcomes = search(args, request, budget, replace(options, report=report))
    for outcome in outcomes:
        if outcome.progress.stopped_because or outcome.progress.share_of_peak:
            print(f"tune: the kernel is {outcome.kernel.origin}", file=sys.stderr)
    return outcomes


@contextmanager
def _interruptible(db: Location) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print(f"tune: interrupted; finished trials are in {database_path(db)}", file=sys.stderr)
        raise typer.Exit(130) from None


def _formats(given: Sequence[str], args: Sequence[Tensor]) -> dict[Tensor, list[str]]:
    formats: dict[Tensor, list[str]] = {}
    for text in given:
        name, _, listed = text.rpartition("=")
        names = listed.split(",")
        tensors = [x for x in args if x.name == name] if name else able_to_take(names, args)
        if not tensors:
            raise UsageError(
                f"--format names {name!r}, but the arguments are {[x.name for x in args]}"
            )
        formats |= dict.fromkeys(tensors, names)
    return formats


def able_to_take(names: Sequence[str], args: Sequence[Tensor]) -> list[Tensor]:
    """The arguments whose rank is high enough for some formats. At least one must be."""
    for name in names:
        checked_format(name, max(tensor.ndim for tensor in args))
    return [tensor for tensor in args if set(names) <= set(formats_of_rank(tensor.ndim))]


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
    kernel, task, progress, unrecorded = outcome
    best, default, elapsed = progress.best, progress.default, progress.elapsed
    if parse_target(task.target).is_emulated:
        best = default = None
    flops = progress.operations / best if best else None
    peak = targets.peak_flops(task.target) if flops and not kernel.launches else None
    return {
        "id": task.id if best and not unrecorded else None,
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
        "profile": kernel.profile,
        "formats": {x.name: x.format for x in kernel.parameters},
        "operators": [choice._asdict() for choice in kernel.choices],
        "reformats": [reformat._asdict() for reformat in kernel.reformats],
        "workspace_bytes": kernel.workspace_bytes,
        "launches": [x._asdict() | {"grid": list(map(str, x.grid))} for x in kernel.launches],
        "schedule": kernel.schedule,
    }


def _as_text(summary: dict[str, Any]) -> str:
    lines = [f"{summary['name']}: {summary['signature']}"]
    for size, bounds in (summary["profile"] or {}).items():
        lines.append(f"  profile  {size} from {bounds[0]} to {bounds[2]}, tuned at {bounds[1]}")
    if set(summary["formats"].values()) != {LINEAR}:
        lines.append(
            f"  formats  {', '.join(f'{k} in {v}' for k, v in summary['formats'].items())}"
        )
    lines += [f"  tactic   {Choice(**x)}" for x in summary["operators"] if x["tactic"]]
    lines += [f"  reformat {Reformat(**x)}" for x in summary["reformats"]]
    if summary["seconds"] is None:
        return "\n".join([*lines, _trials(summary), f"  kernel   {summary['origin']}"])
    speed = ""
    if summary["gflops"]:
        speed = f", {summary['gflops']:.1f} GFLOP/s"
        if summary["peak_gflops"]:
            speed += (
                f", {summary['share_of_peak']:.0%} of this machine's measured float32 peak "
                f"({summary['peak_gflops']:.0f} GFLOP/s)"
            )
        if any(choice["tactic"] for choice in summary["operators"]):
            speed += ", counting the declared formula's operations"
    lines.append(f"  best     {format_seconds(summary['seconds'])}{speed}")
    if summary["default_seconds"]:
        lines.append(
            f"  default  {format_seconds(summary['default_seconds'])}; "
            f"the best is {summary['speed_over_default']:.2f}× as fast"
        )
    lines.append(_trials(summary))
    lines.append(f"  scratch  {summary['workspace_bytes']:,} bytes")
    record = f"{summary['id']} in {summary['database']}" if summary["id"] else summary["origin"]
    lines.append(f"  record   {record}")
    return "\n".join(lines)


def _trials(summary: dict[str, Any]) -> str:
    failures = "".join(f", {count} {status}" for status, count in summary["failures"].items())
    return f"  trials   {summary['trials']} in {summary['tuning_seconds']:.1f} s{failures}"
