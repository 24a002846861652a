"""`tune list` and `tune show`."""

from __future__ import annotations

import json
import sys
from typing import Annotated, Any

import typer

import schedules
import targets
from targets.target import kind_of
from targets.timing import format_seconds
from tuner.cli.options import (
    DatabaseOption,
    IdArgument,
    JsonOption,
    best_of,
    find_record,
)
from tuner.records.database import Database
from tuner.records.schema import Summary, one_line, table
from tuner.report.source import rebuilding_source


def list_records(db: DatabaseOption = None, as_json: JsonOption = False) -> None:
    """List what has been tuned, with the best time of each."""
    with Database(db) as database:
        rows = [_row(summary, database) for summary in database.summaries()]
    if as_json:
        print(json.dumps(rows, indent=2))
    elif not rows:
        print(f"{database.path} has no records", file=sys.stderr)
    else:
        header = [
            "ID",
            "NAME",
            "BEST",
            "GFLOP/S",
            "TRIALS",
            "THREADS",
            "DEVICE",
            "TACTIC",
            "TENSORS",
        ]
        print(table([header, *map(_cells, rows)]))


def show(
    wanted: IdArgument,
    loops: Annotated[bool, typer.Option("--loops", help="Print its loops instead.")] = False,
    asm: Annotated[bool, typer.Option("--asm", help="Print its assembly instead.")] = False,
    llvm: Annotated[bool, typer.Option("--llvm", help="Print its LLVM IR instead.")] = False,
    cuda: Annotated[bool, typer.Option("--cuda", help="Print its CUDA C++ instead.")] = False,
    ptx: Annotated[bool, typer.Option("--ptx", help="Print its PTX instead.")] = False,
    db: DatabaseOption = None,
) -> None:
    """Print a record's best schedule, as Python that declares, schedules and builds the kernel."""
    with Database(db) as database:
        variant, best = best_of(record := find_record(database, wanted), database)
    workload = variant.workload(record)
    schedule = workload.replay(best.trace)
    if loops:
        print(schedules.lower(schedule, workload.args, for_gpu=kind_of(record.target) == "cuda"))
    languages = [
        name
        for name, asked in {"llvm": llvm, "asm": asm, "cuda": cuda, "ptx": ptx}.items()
        if asked
    ]
    if languages:
        kernel = targets.build(schedule, workload.args, record.target)
        print(*map(kernel.source, languages), sep="\n")
    if not (loops or languages):
        print(rebuilding_source(record, variant, workload, best))


def _row(summary: Summary, database: Database) -> dict[str, Any]:
    record, trials, winner = summary
    best = winner and winner.time
    variant = database.variant(record, winner.variant if winner else "")
    return {
        "id": record.id,
        "name": record.name,
        "signature": record.signature,
        "seconds": best,
        "gflops": best and record.operations / best / 1e9,
        "trials": trials,
        "device": record.device,
        "threads": record.threads,
        "request": record.description.get("request", {}),
        "formats": variant.formats,
        "operators": [choice._asdict() for choice in variant.choices],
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
        one_line(
            ", ".join(f"{x['tactic_name'] or x['tactic']}" for x in row["operators"] if x["tactic"])
            or "-"
        ),
        one_line(row["signature"]),
    ]
