"""A record as a program."""

from __future__ import annotations

from schedules.schedule import schedule_source
from targets.timing import format_seconds
from te.lang.printer import Names, declaration_source
from te.operator.report import caveats
from tuner.records.schema import Record, StoredVariant, Trial, one_line
from tuner.workload import Workload

_IMPORTS = "import numpy as np\n\nimport schedules\nimport targets\nimport te"


def rebuilding_source(
    record: Record, variant: StoredVariant, workload: Workload, trial: Trial
) -> str:
    """Python that declares, schedules and builds a trial's kernel. `workload` is the variant's."""
    names = Names(reserved=["kernel"])
    about = (
        f"{record.name}: {format_seconds(trial.time)} on {record.device}, {record.threads} threads"
    )
    notes = [about, *map(str, variant.choices), *(f"reformats {x}" for x in variant.reformats)]
    notes += caveats(choice.tactic_name for choice in variant.choices)
    parts = [
        "".join(f"# {one_line(note)}\n" for note in notes) + _IMPORTS,
        declaration_source(workload.outputs, names),
        schedule_source(workload.replay(trial.trace), names),
    ]
    args = ", ".join(names.of(tensor, tensor.name) for tensor in workload.args)
    return "\n\n".join([*parts, f"kernel = targets.build(s, [{args}], target={record.target!r})"])
