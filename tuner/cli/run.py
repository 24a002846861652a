"""`tune run`."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.live import Live
from rich.text import Text

from targets import Kernel
from targets.target import parse_target
from targets.timing import format_seconds
from te.lang.formats import LINEAR
from te.lang.tensor import Tensor
from te.operator.report import Choice, Reformat, caveats
from tuner.api import tune_profiles
from tuner.cli import models, values
from tuner.cli.asked import Asked
from tuner.cli.options import (
    AlgorithmsOption,
    DatabaseOption,
    DirectOption,
    FormatsOption,
    JsonOption,
    ProfilesOption,
    SettingsArgument,
    ShapesOption,
    TargetOption,
    TrialsOption,
    UsageError,
    WorkloadArgument,
    WorkspaceOption,
    warnings_on_stderr,
)
from tuner.options import Options
from tuner.records.database import Location, database_path
from tuner.search.budget import Budget, Progress, Report
from tuner.search.loop import Outcome
from tuner.search.peak import peak_of

# Without a terminal, progress is a line every so many seconds.
_LOG_INTERVAL = 2.0


def run(
    workload: WorkloadArgument,
    settings: SettingsArgument = None,
    target: TargetOption = "llvm",
    seconds: Annotated[
        float | None,
        typer.Option(
            metavar="TIME",
            parser=values.seconds,
            help="Such as 90 or 5m. Default: 30, unless --trials is given.",
        ),
    ] = None,
    trials: TrialsOption = None,
    seed: Annotated[int | None, typer.Option(help="Seed of the search.")] = None,
    formats: FormatsOption = None,
    direct_io: DirectOption = False,
    profiles: ProfilesOption = None,
    algorithms: AlgorithmsOption = None,
    workspace_limit: WorkspaceOption = None,
    shapes: ShapesOption = None,
    state: Annotated[
        list[str] | None,
        typer.Option(
            metavar="INPUT=OUTPUT",
            help="An output of a model that is an input's next value, as in 'past.*=present.*'. "
            "Repeatable.",
        ),
    ] = None,
    cluster: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="Compile and measure on this Dask scheduler's workers."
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
    options = Options(target, db, seconds=seconds, trials=trials, seed=seed, cluster=cluster)
    asked = Asked(
        settings, formats, direct_io, profiles, algorithms, workspace_limit, shapes, state
    )
    if models.is_model(workload):
        if trials is not None:
            raise UsageError("--trials is for single workloads; a model takes --seconds")
        parse_target(target).check_runs_here()
        options = replace(options, seconds=budget.seconds, algorithms=asked.allowed_algorithms)
        with _interruptible(db):
            models.run_model(workload, asked, options, output, as_json)
        return
    if output:
        raise UsageError(f"--output is for ONNX models, and {workload} is none; see `tune export`")
    name = " ".join([workload, *(settings or [])])
    results = tuned(*asked.workload(workload, replace(options, name=name)))
    summaries = [_summary(*result) | {"database": str(database_path(db))} for result in results]
    if as_json:
        print(json.dumps(summaries if len(summaries) > 1 else summaries[0], indent=2))
    else:
        print("\n".join(map(_as_text, summaries)))


def tuned(args: Sequence[Tensor], options: Options) -> list[tuple[Kernel, Outcome]]:
    """Search, with progress and any warning on stderr."""
    with _interruptible(options.db), warnings_on_stderr(), _live_progress() as report:
        results = tune_profiles(args, options, report)
    for kernel, outcome in results:
        if outcome.progress.stopped_because or outcome.progress.share_of_peak:
            print(f"tune: the kernel is {kernel.origin}", file=sys.stderr)
    return results


@contextmanager
def _interruptible(db: Location) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print(f"tune: interrupted; finished trials are in {database_path(db)}", file=sys.stderr)
        raise typer.Exit(130) from None


@contextmanager
def _live_progress() -> Iterator[Report]:
    console, last_logged = Console(stderr=True), -math.inf

    def log(progress: Progress) -> None:
        nonlocal last_logged
        if progress.elapsed >= last_logged + _LOG_INTERVAL:
            last_logged = progress.elapsed
            print(progress, file=sys.stderr)

    if not console.is_terminal:
        yield log
        return
    # Redrawn only between trials: a refreshing thread would disturb the timings.
    with Live(
        "checking the default schedule", console=console, auto_refresh=False, transient=True
    ) as live:
        live.refresh()
        yield lambda progress: live.update(
            Text(f"{_bar(progress.fraction)} {progress}"), refresh=True
        )


def _bar(fraction: float, width: int = 16) -> str:
    return ("━" * round(width * fraction)).ljust(width, "·")


def _summary(kernel: Kernel, outcome: Outcome) -> dict[str, Any]:
    record, progress = outcome.record, outcome.progress
    best, default, elapsed = progress.best, progress.default, progress.elapsed
    if parse_target(record.target).is_emulated:
        best = default = None
    flops = progress.operations / best if best else None
    peak = peak_of(record) if flops else None
    return {
        "id": record.id if best and not outcome.unrecorded else None,
        "name": record.name,
        "signature": record.workload().signature,
        "device": record.device,
        "threads": record.threads,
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
        "launches": [x.as_data() for x in kernel.launches],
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
    lines += [f"  note     {x}" for x in caveats(x["tactic_name"] for x in summary["operators"])]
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
