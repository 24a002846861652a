"""`tune export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

import targets
from targets.export.interface import files_of
from targets.kernel import restrict
from targets.output import check
from targets.target import parse_target
from te.lang.profiles import Profile, Range
from te.lang.tensor import ExternOp
from tuner.api import build_profiles
from tuner.cli.asked import Asked
from tuner.cli.builtin import BUILT_IN
from tuner.cli.loading import script_of
from tuner.cli.options import (
    AlgorithmsOption,
    DatabaseOption,
    DirectOption,
    FormatsOption,
    ProfilesOption,
    SettingsArgument,
    ShapesOption,
    UsageError,
    WorkspaceOption,
    best_of,
    find_record,
    warnings_on_stderr,
)
from tuner.network.compiler import engine_of
from tuner.network.engine import Engine, load_engine
from tuner.options import Options
from tuner.records.database import Database, Location, database_files
from tuner.records.schema import one_line


def export(
    source: Annotated[
        str,
        typer.Argument(
            metavar="ID|WORKLOAD|ENGINE",
            help="A record, a workload, model.onnx, or a saved engine.",
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="FILE.so; for a GPU, FILE.cu.")
    ],
    settings: SettingsArgument = None,
    name: Annotated[
        str | None, typer.Option(help="Of the C function. Default: the file's.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(help="Default: the record's or the engine's, or else llvm.")
    ] = None,
    formats: FormatsOption = None,
    direct_io: DirectOption = False,
    profiles: ProfilesOption = None,
    algorithms: AlgorithmsOption = None,
    workspace_limit: WorkspaceOption = None,
    shapes: ShapesOption = None,
    db: DatabaseOption = None,
) -> None:
    """Write a library and a C header that need no Python, with the best schedules on record.

    Loading a saved engine runs its machine code and any Python that is pickled in it, so give only
    one that you trust.
    """
    sources = dict(database_files(db))
    if script := script_of(source):
        sources[script] = "the script"
    for file in files_of(output):
        check(file, UsageError, sources)
    asked = Asked(settings, formats, direct_io, profiles, algorithms, workspace_limit, shapes)
    with warnings_on_stderr():
        built = _built(source, asked, target, db)
    written = (
        built.export(output, name, target)
        if isinstance(built, Engine)
        else built.export(output, name)
    )
    print(*map(one_line, repr(built).splitlines()), *(f"wrote {x}" for x in written), sep="\n")


def _built(source: str, asked: Asked, target: str | None, db: Location) -> targets.Kernel | Engine:
    if source.lower().endswith(".onnx"):
        # An engine is loaded as it is built, so another machine gets this one's schedules.
        here = target if target and parse_target(target).runs_here else "llvm"
        options = Options(here, db, algorithms=asked.allowed_algorithms)
        return engine_of(source, asked, options, lambda borrows: asked.model(source, borrows))
    if source in BUILT_IN or script_of(source):
        return build_profiles(*asked.workload(source, Options(target or "llvm", db)))
    if asked.is_anything:
        raise UsageError(f"{source!r} is no workload, so it takes only --target, --name and --db")
    return load_engine(source) if Path(source).is_file() else _from_record(source, target, db)


def _from_record(wanted: str, target: str | None, db: Location) -> targets.Kernel:
    with Database(db) as database:
        variant, trial = best_of(record := find_record(database, wanted), database)
    workload = variant.workload(record)
    if workload.constants or any(isinstance(op, ExternOp) for op in workload.operations):
        raise UsageError(
            f"a record holds no weights or externs, and {record.id} needs some; export it from its "
            "source, as in `tune export file.py:function`"
        )
    kernel = targets.build(workload.replay(trial.trace), workload.args, target or record.target)
    kernel.origin = f"tuned on {record.device}"
    declared = record.workload()
    if ranges := declared.request.get("profile"):
        # A tactic's formula may mention the sizes in another order.
        names = [var.name for var in declared.size_variables]
        if len(set(names)) < len(names):
            raise UsageError(f"{record.id} has sizes of the same name; export it from its source")
        named = {var: Range(*ranges[names.index(var.name)]) for var in workload.size_variables}
        restrict(kernel, Profile(named))
    return kernel
