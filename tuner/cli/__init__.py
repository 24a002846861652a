"""The `tune` command. Results go to stdout, progress to stderr; a mistake exits with status 2."""

from __future__ import annotations

import sys

import typer

from te.errors import TilewrightError
from tuner.cli import cache, db, export, formats, loading, models, records, report, run

app = typer.Typer(
    help="Tune tensor expressions for this machine, and manage what tuning has found.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("run")(run.run)
app.command("formats")(formats.compare)
app.command("workloads")(loading.list_workloads)
app.command("list")(records.list_records)
app.command("show")(records.show)
app.command("explain")(models.explain)
app.command("report")(report.report)
app.command("export")(export.export)
app.add_typer(db.app, name="db")
app.add_typer(cache.app, name="cache")


def main() -> None:
    try:
        app(prog_name="tune")
    except (TilewrightError, MemoryError) as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))


def _fail(message: str) -> None:
    print(f"tune: {message}", file=sys.stderr)
    sys.exit(2)
