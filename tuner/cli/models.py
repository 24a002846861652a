"""`tune run model.onnx`, and `tune explain`."""

from __future__ import annotations

import json
import os
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from te.formats import formats_of_rank
from tuner.cli.options import JsonOption, UsageError
from tuner.network.compiler import Job, build_engine
from tuner.network.engine import Engine, load_engine
from tuner.network.model import Model, read_model
from tuner.progress import Progress
from tuner.records import one_line


def is_model(workload: str) -> bool:
    """Any file but a Python one is taken for a model, whatever its name."""
    path = Path(workload)
    return path.suffix.lower() == ".onnx" or (
        path.suffix != ".py" and os.sep in workload and path.is_file()
    )


def run_model(
    path: str,
    shapes: Sequence[str],
    formats: Sequence[str],
    profiles: Sequence[dict[str, Any]] | None,
    job: Job,
    output: Path | None,
    as_json: bool,
) -> None:
    if output and (output.is_dir() or not os.access(output.parent, os.W_OK)):
        raise UsageError(
            f"cannot write {output}: it must be a file in a folder that can be written"
        )
    if output and output.exists() and os.path.exists(path) and output.samefile(path):
        raise UsageError(f"-o {output} would overwrite the model")
    named = {name: listed.split(",") for name, _, listed in (x.rpartition("=") for x in formats)}
    for_all = named.pop("", None)
    model = read_model(path, _shapes(shapes), named, profiles)
    with warnings.catch_warnings(record=True) as caught:
        engine = build_engine(_in_formats(model, for_all, named), replace(job, report=_announcer()))
    for warning in caught:
        print(f"tune: {warning.message}", file=sys.stderr)
    if output:
        engine.save(output)
    _print(engine, as_json)


def explain(
    engine: Annotated[Path, typer.Argument(help="A file from `tune run model.onnx -o`.")],
    as_json: JsonOption = False,
) -> None:
    """Time each layer of a saved engine, and list its rewrites and reformats."""
    _print(load_engine(engine), as_json)


def _shapes(given: Sequence[str]) -> dict[str, Any]:
    """One number is a dimension's, unless a comma follows it."""
    shapes: dict[str, Any] = {}
    for text in given:
        name, _, listed = text.rpartition("=")
        numbers = listed.strip("()[] ").replace("x", ",").removesuffix(",").split(",")
        if not name or not all(number.strip().isdecimal() for number in numbers):
            raise UsageError(
                f"expected --shape NAME=1,3,224,224 or --shape DIMENSION=8, got {text!r}"
            )
        shapes[name] = tuple(map(int, numbers)) if numbers[1:] or "," in listed else int(numbers[0])
    return shapes


def _in_formats(model: Model, names: Sequence[str] | None, named: Collection[str]) -> Model:
    """Formats that name no tensor are for every other argument whose rank can have them."""
    if not names:
        return model
    arguments = [
        *((x.name, x) for x in model.inputs),
        *zip(model.output_names, model.outputs, strict=True),
    ]
    able = [
        set(names) <= set(formats_of_rank(x.ndim)) and name not in named for name, x in arguments
    ]
    if not any(able):
        raise UsageError(f"no input or output of the model can have the format {','.join(names)}")
    pairs = zip(able, model.formats, strict=True)
    return model._replace(formats=[tuple(names) if can else own for can, own in pairs])


def _announcer() -> Callable[[str, Progress], None]:
    seen = set()

    def announce(name: str, progress: Progress) -> None:
        if name not in seen:
            seen.add(name)
            print(f"tuning {one_line(name)} for {progress.budget.seconds:.0f} s", file=sys.stderr)

    return announce


def _print(engine: Engine, as_json: bool) -> None:
    if not as_json:
        print(f"{engine!r}\n\n{engine.explain()}")
        return
    times = engine.layer_seconds()
    layers = [x._asdict() | {"seconds": time} for x, time in zip(engine.layers, times, strict=True)]
    summary = {
        "target": engine.target,
        "seconds": sum(times),
        "workspace_bytes": engine.workspace_bytes,
        "formats": {x.name: x.format for x in (*engine.inputs, *engine.outputs)},
        "layers": layers,
        "rewrites": [rewrite._asdict() for rewrite in engine.rewrites],
        "reformats": [reformat._asdict() for reformat in engine.reformats],
    }
    print(json.dumps(summary, indent=2))
