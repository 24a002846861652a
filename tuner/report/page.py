"""One page of HTML, which needs no other file, about records and engines."""

from __future__ import annotations

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files
from typing import Any

from targets.peak import peak_bandwidth, peak_flops
from targets.timing import format_seconds
from te.errors import TilewrightError
from te.lang import dtypes
from te.operator.report import caveats
from te.text.highlight import highlighted
from te.version import __version__
from tuner.network.engine import Engine
from tuner.records.database import Database
from tuner.records.schema import Record, Trial, ranked
from tuner.report.source import rebuilding_source
from tuner.search import charts
from tuner.search.peak import is_from_here

_ROOF_SECONDS = 0.05


def render(database: Database, records: Sequence[Record], engines: Mapping[str, Engine]) -> str:
    """Engines are timed now, and so are the limits of this machine if a record is from it."""
    import jinja2

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["seconds"] = lambda x: format_seconds(x) if x else "–"
    workloads = [_workload(record, database) for record in records]
    environment.filters["highlighted"] = _highlighter([x.get("source", "") for x in workloads])
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        release=__version__,
        networks=[_network(name, engine) for name, engine in engines.items()],
        workloads=workloads,
    )


def _network(name: str, engine: Engine) -> dict[str, Any]:
    times = engine.layer_seconds()
    layers = zip(engine.layers, times, strict=True)
    notes = caveats(layer.tactic for layer in engine.layers)
    return {"name": name, "engine": engine, "times": times, "layers": list(layers), "notes": notes}


def _workload(record: Record, database: Database) -> dict[str, Any]:
    trials, workload = database.trials(record), record.workload()
    entry = {
        "record": record,
        "signature": workload.signature,
        "trials": len(trials),
        "failures": _failures(trials),
        "best": None,
    }
    if not (best := next(iter(ranked(trials)), None)):
        return entry
    size = sum(
        math.prod(workload.shape(x)) * dtypes.size_of(x.dtype)
        for x in (*workload.args, *workload.constants)
    )
    work = charts.RooflinePoint(workload.operation_count, size, best.time)
    roofs = _roofs(record.target) if is_from_here(record) else None
    variant, first = (
        database.variant(record, best.variant),
        next(x for x in trials if x.status == "ok"),
    )
    try:
        own = variant.workload(record) if variant.description else workload
        source = rebuilding_source(record, variant, own, best)
    except TilewrightError as error:
        source = f"# This release refuses it: {error}"
    return entry | {
        "best": best.time,
        # Times from one race can be compared, and so can those of single trials.
        "gain": first.retimed / best.time
        if first.retimed
        else first.time / (best.seconds or best.time),
        "work": work,
        "roofs": roofs,
        "tactics": [str(choice) for choice in variant.choices if choice.tactic],
        "charts": charts.of_search(trials, work, roofs),
        "source": source,
    }


def _highlighter(sources: Sequence[str]) -> Callable[[str], str]:
    """It gives HTML for any of these programs. They share most lines, and each is coloured once."""
    lines = list(dict.fromkeys(line for source in sources for line in source.split("\n") if line))
    body = re.sub(r"^.*?<pre[^>]*>", "", highlighted("\n".join(lines)))
    coloured = dict(zip(lines, body.split("\n"), strict=False))
    return lambda source: "\n".join(coloured.get(line, "") for line in source.split("\n"))


def _failures(trials: Sequence[Trial]) -> list[list[Trial]]:
    """By cause, commonest first. Messages that differ only in their numbers are one cause."""
    causes = defaultdict(list)
    for trial in (trial for trial in trials if trial.status != "ok"):
        causes[trial.status, re.sub(r"-?\d[\d,.e+-]*", "", trial.error or "")].append(trial)
    return sorted(causes.values(), key=len, reverse=True)


@functools.cache
def _roofs(target: str) -> charts.Roofs:
    return charts.Roofs(peak_flops(target, _ROOF_SECONDS), peak_bandwidth(target, _ROOF_SECONDS))
