"""`tune report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from tuner.cli.options import DatabaseOption, UsageError, find_task
from tuner.database import Database
from tuner.network.engine import load_engine
from tuner.report.page import render


def report(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.html", help="The page.")],
    wanted: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[ID|ENGINE]...", help="Records and saved engines. Default: every record."
        ),
    ] = None,
    db: DatabaseOption = None,
) -> None:
    """Write one page of HTML with each record's search and best schedule, and engines' layers."""
    if output.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"the page must be called FILE.html, not {output}")
    files = [Path(word) for word in wanted or () if Path(word).is_file()]
    with Database(db) as database:
        named = [find_task(database, word) for word in wanted or () if Path(word) not in files]
        tasks = named or database.tasks()
        if not (tasks or files):
            raise UsageError(f"{database.path} has no records; `tune run` makes some")
        page = render(database, tasks, {str(file): load_engine(file) for file in files})
    output.write_text(page, encoding="utf-8", errors="replace")
    print(f"wrote {output}")
