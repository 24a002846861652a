"""`tune run model.onnx`, and `tune explain`."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from targets.output import check
from tuner.cli.asked import Asked
from tuner.cli.options import JsonOption, UsageError, warnings_on_stderr, writing
from tuner.cli.summary import summary
from tuner.network.compiler import engine_of
from tuner.network.engine import Engine, load_engine
from tuner.network.model import Model
from tuner.options import Options
from tuner.records.database import database_files
from tuner.records.schema import one_line
from tuner.search.budget import Progress, Report


def is_model(workload: str) -> bool:
    """A name that ends in .onnx; or a path, as in ./model, of any file but a Python one."""
    path = Path(workload)
    return path.suffix.lower() == ".onnx" or (
        path.suffix != ".py" and os.sep in workload and path.is_file()
    )


def run_model(
    path: str, asked: Asked, options: Options, output: Path | None, as_json: bool
) -> None:
    def read(borrows: bool) -> Model:
        model = asked.model(path, borrows)
        if output:  # before the search, and not only after it
            check(output, UsageError, {**model.sources, **database_files(options.db)})
        return model

    with warnings_on_stderr():
        engine = engine_of(path, asked, options, read, _announcer())
    if output:
        engine.save(output)
    with writing(output):
        print(_as_json(engine) if as_json else summary(engine))


def explain(
    engine: Annotated[Path, typer.Argument(help="A file from `tune run model.onnx -o`.")],
    as_json: JsonOption = False,
) -> None:
    """Time each layer of a saved engine, and list its rewrites and reformats.

    This runs the engine's machine code and any Python that is pickled in it, so give only one that
    you trust.
    """
    loaded = load_engine(engine)
    print(_as_json(loaded) if as_json else f"{loaded!r}\n\n{loaded.explain()}")


def _announcer() -> Report:
    seen = set()

    def announce(progress: Progress) -> None:
        if (name := progress.name) not in seen:
            seen.add(name)
            print(f"tuning {one_line(name)} for {progress.budget.seconds:.0f} s", file=sys.stderr)

    return announce


def _as_json(engine: Engine) -> str:
    times = engine.layer_seconds()
    layers = [x._asdict() | {"seconds": time} for x, time in zip(engine.layers, times, strict=True)]
    everything = {
        "target": engine.target,
        "seconds": sum(times),
        "workspace_bytes": engine.workspace_bytes,
        "formats": {x.name: x.format for x in (*engine.inputs, *engine.outputs)},
        "layers": layers,
        "rewrites": [rewrite._asdict() for rewrite in engine.rewrites],
        "reformats": [reformat._asdict() for reformat in engine.reformats],
    }
    return json.dumps(everything, indent=2)
