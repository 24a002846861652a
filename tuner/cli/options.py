"""What several commands share."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from te.errors import TilewrightError
from tuner.database import Database
from tuner.records import Task

DatabaseOption = Annotated[
    Path | None,
    typer.Option(
        "--db",
        metavar="FILE",
        help="The database. Default: $TUNE_DB, else one in your data folder.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
IdArgument = Annotated[
    str, typer.Argument(metavar="ID", help="An id from `tune list`, the start of one, or a name.")
]
WorkloadArgument = Annotated[
    str, typer.Argument(help="file.py:function, model.onnx, or a name from `tune workloads`.")
]
SettingsArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[NAME=VALUE]...", help="Its parameters, such as m=512."),
]
TargetOption = Annotated[str, typer.Option(help='For example "llvm -threads=4" or "cuda".')]
TrialsOption = Annotated[int | None, typer.Option(help="Candidates to measure.")]
AlgorithmsOption = Annotated[
    str | None, typer.Option(metavar="NAME,...", help='Those allowed, such as "direct".')
]


class UsageError(TilewrightError):
    """A mistake on the command line, or in a file that it names."""


def find_task(database: Database, wanted: str) -> Task:
    tasks = database.tasks()
    found = [task for task in tasks if task.name == wanted]
    found = found or [
        x for x in tasks if wanted and (x.id.startswith(wanted) or x.name.startswith(f"{wanted} "))
    ]
    if not found:
        raise UsageError(
            f"{database.path} has no record {wanted!r}; `tune list` shows those that it has"
        )
    if len(found) > 1:
        raise UsageError(f"{wanted!r} could be any of {', '.join(task.id for task in found)}")
    return found[0]


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for cells in rows:
        print("  ".join(map(str.ljust, cells, widths)).rstrip())
