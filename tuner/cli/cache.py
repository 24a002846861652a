"""`tune cache`."""

from __future__ import annotations

from typing import get_args

import typer
from rich.filesize import decimal

from targets import cache
from tuner.records.schema import table

app = typer.Typer(help="Show the compile cache, or clear it.")


@app.callback(invoke_without_command=True)
def _show_by_default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        show()


@app.command("show")
def show() -> None:
    """Say where it is, and what it holds."""
    if (folder := cache.folder()) is None:
        print("the compile cache is off")
        return
    files, rows = cache.files(), [["KIND", "ENTRIES", "SIZE"]]
    for kind in get_args(cache.Kind):
        sizes = [file.bytes for file in files if file.kind == kind]
        rows.append([kind, str(len(sizes)), decimal(sum(sizes))])
    total = sum(file.bytes for file in files)
    print(f"{folder} holds {decimal(total)} of at most {decimal(cache.size_limit())}")
    print(table(rows))


@app.command("clear")
def clear() -> None:
    """Remove its entries. Tuning records are not among them."""
    for file in (files := cache.files()):
        file.path.unlink(missing_ok=True)
    print(f"removed {len(files)} entries of {decimal(sum(file.bytes for file in files))}")
