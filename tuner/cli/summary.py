"""What `tune run` says of an engine: one screen, however large the model is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from targets import Parameter
from targets.timing import format_seconds
from te.operator.report import caveats
from tuner.network.engine import Engine
from tuner.records.schema import one_line, table

_COLUMNS, _KIND_COLUMNS = 80, 46
_MOST_KINDS, _MOST_TENSORS = 8, 2


def summary(engine: Engine) -> str:
    """Its inputs and outputs, and its time by kind of layer. A kind is a set of operators."""
    times = engine.layer_seconds()
    kinds: dict[str, list[int]] = defaultdict(list)
    for n, layer in enumerate(engine.layers):
        kinds[" ".join(dict.fromkeys(layer.operators))].append(n)
    ranked = sorted(kinds.items(), key=lambda kind: -sum(times[n] for n in kind[1]))
    if rest := ranked[_MOST_KINDS:]:
        ranked[_MOST_KINDS:] = [(f"{len(rest)} more", [n for _, own in rest for n in own])]

    rows = [["OPERATORS", "LAYERS", "TUNED", "TIME", "SHARE"]]
    for name, own in [*ranked, ("all", list(range(len(times))))]:
        seconds, tuned = sum(times[n] for n in own), sum(engine.layers[n].is_tuned for n in own)
        figures = len(own), tuned, format_seconds(seconds), f"{seconds / (sum(times) or 1):.1%}"
        rows.append([_shortened(name, _KIND_COLUMNS), *map(str, figures)])
    counts = f"{len(engine.rewrites)} rewrites, {len(engine.reformats)} reformats"
    lines = [
        f"Engine for {engine.target}",
        *_tensors(engine.inputs, "inputs"),
        *_tensors(engine.outputs, "outputs"),
        "",
        table(rows),
        "",
        f"{counts}. `tune explain` lists them, and each layer.",
        *caveats(layer.tactic for layer in engine.layers),
    ]
    return "\n".join(lines)


def _tensors(parameters: Sequence[Parameter], role: str) -> Iterator[str]:
    for parameter in parameters[:_MOST_TENSORS]:
        yield f"  {_shortened(repr(parameter), _COLUMNS - 2)}"
    if more := parameters[_MOST_TENSORS:]:
        yield f"  and {len(more)} more {role}"


def _shortened(text: str, columns: int) -> str:
    text = one_line(text)
    return text if len(text) <= columns else f"{text[: columns - 3]}..."
