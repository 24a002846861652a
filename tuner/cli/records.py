"""`tune list` and `tune show`."""

from __future__ import annotations

import json
import sys
from typing import Annotated, Any

import typer

import schedules
from schedules.schedule import schedule_source
from targets.llvm import jit
from targets.llvm.executable import compile_schedule
from targets.target import parse_target
from targets.timing import format_seconds
from te.printer import Names, declaration_source
from tuner.cli.options import DatabaseOption, IdArgument, JsonOption, UsageError, find_task
from tuner.database import Database
from tuner.records import Task, Trial, ranked

_IMPORTS = "import numpy as np\n\nimport schedules\nimport targets\nimport te"


def list_tasks(db: DatabaseOption = None, as_json: JsonOption = False) -> None:
    """List what has been tuned, with the best time of each."""
    with Database(db) as database:
        rows = [_row(task, database.trials(task)) for task in database.tasks()]
    if as_json:
        print(json.dumps(rows, indent=2))
    elif not rows:
        print(f"{database.path} has no records", file=sys.stderr)
    else:
        table = [
            ["ID", "NAME", "BEST", "GFLOP/S", "TRIALS", "THREADS", "DEVICE", "TENSORS"],
            *map(_cells, rows),
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for cells in table:
            print(
                "  ".join(
                    cell.ljust(width) for cell, width in zip(cells, widths, strict=True)
                ).rstrip()
            )


def show(
    wanted: IdArgument,
    loops: Annotated[bool, typer.Option("--loops", help="Print its loops instead.")] = False,
    asm: Annotated[bool, typer.Option("--asm", help="Print its assembly instead.")] = False,
    llvm: Annotated[bool, typer.Option("--llvm", help="Print its LLVM IR instead.")] = False,
    db: DatabaseOption = None,
) -> None:
    """Print a record's best schedule, as Python that declares, schedules and builds the kernel."""
    with Database(db) as database:
        task = find_task(database, wanted)
        trials = ranked(database.trials(task))
    if not trials:
        raise UsageError(f"no trial of {task.id} succeeded")
    workload = task.workload()
    schedule = workload.replay(trials[0].trace)
    if loops:
        print(schedules.lower(schedule, workload.args))
    if asm or llvm:
        cpu = parse_target(task.target)
        _, ir, _ = compile_schedule(schedule, workload.args, cpu)
        for asked, convert in ((llvm, jit.optimized_ir), (asm, jit.assembly)):
            if asked:
                print(convert(ir, cpu.machine))
    if not (loops or asm or llvm):
        names = Names(reserved=["kernel"])
        time = format_seconds(trials[0].time)
        about = f"{task.name}: {time} on {task.device}, {task.threads} threads"
        parts = [
            f"# {' '.join(about.split())}\n{_IMPORTS}",
            declaration_source(workload.outputs, names),
            schedule_source(schedule, names),
        ]
        args = ", ".join(names.of(tensor, tensor.name) for tensor in workload.args)
        print(*parts, f"kernel = targets.build(s, [{args}], target={task.target!r})", sep="\n\n")


def _row(task: Task, trials: list[Trial]) -> dict[str, Any]:
    workload = task.workload()
    best = next((trial.time for trial in ranked(trials)), None)
    return {
        "id": task.id,
        "name": task.name,
        "signature": workload.signature,
        "seconds": best,
        "gflops": best and workload.operation_count / best / 1e9,
        "trials": len(trials),
        "device": task.device,
        "threads": task.threads,
    }


def _cells(row: dict[str, Any]) -> list[str]:
    speed = (
        [format_seconds(row["seconds"]), f"{row['gflops']:.1f}"] if row["seconds"] else ["-", "-"]
    )
    return [
        row["id"],
        row["name"],
        *speed,
        str(row["trials"]),
        str(row["threads"]),
        row["device"],
        row["signature"],
    ]
