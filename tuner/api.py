"""From tensors to a kernel: by searching, or from what is on record."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

import targets
from schedules import Schedule, ScheduleError, lower
from targets import Kernel
from targets.llvm.cpu import Cpu
from targets.target import parse_target
from targets.timing import format_seconds
from te import dtypes
from te.dtypes import Array
from te.errors import ArgumentError
from te.shapes import as_array, bind_sizes, check_array
from te.tensor import Tensor
from tuner.database import Database, Location
from tuner.errors import TuningError, TuningWarning
from tuner.records import Task, ranked
from tuner.run import Budget, Job, Progress, extends, run
from tuner.space import DerivedSpace
from tuner.space.template import Template, TemplateSpace
from tuner.workload import Workload

DEFAULT_SECONDS = 30.0


class Outcome(NamedTuple):
    kernel: Kernel
    task: Task
    progress: Progress


class ByHand(NamedTuple):
    """The ways in which a user can guide the search."""

    start: Schedule | None = None
    fixed: Schedule | None = None
    template: Template | None = None

    def check(self, args: Sequence[Tensor]) -> None:
        start, fixed, template = self
        if template and (fixed or start):
            raise TuningError("a template makes whole schedules, so it takes no start= or fixed=")
        if start:
            lower(start, args)  # refused now, it is not just one failed trial among many
        if fixed and start:
            same_layouts = Workload.of(args, start).key == Workload.of(args, fixed).key
            if not (same_layouts and extends(start.to_json(), fixed.to_json())):
                raise TuningError(
                    "start= must begin with the steps of fixed=, and keep its layouts"
                )


_UNGUIDED = ByHand()


def tune(
    args: Sequence[Tensor],
    target: str = "llvm",
    seconds: float | None = None,
    trials: int | None = None,
    db: Location = None,
    seed: int | None = None,
    *,
    inputs: Mapping[Tensor, npt.ArrayLike] | None = None,
    start: Schedule | None = None,
    fixed: Schedule | None = None,
    template: Template | None = None,
    name: str | None = None,
) -> Kernel:
    """Search for a fast schedule of the outputs among `args`, and return its checked kernel.

    The search ends after `seconds` or `trials`, whichever comes first; given neither, after 30 s.
    Every trial goes into the database `db`, under `name`, and a later run carries on from there.

    `inputs` replaces the random arrays that candidates are checked and timed on, and gives symbolic
    sizes their values. `start` is a hand schedule to try first and to beat. `fixed` is one whose
    steps every candidate begins with. `template` is a search space of your own: a function that
    defines knobs on a `Config`, and returns the schedule that its choices make.
    """
    budget = checked_budget(seconds, trials)
    hand = ByHand(start, fixed, template)
    outcome = search(args, target, budget, db, seed, name, inputs, hand)
    if outcome.progress.stopped_because:
        warnings.warn(outcome.kernel.origin, TuningWarning, stacklevel=2)
    return outcome.kernel


def build(
    args: Sequence[Tensor],
    target: str = "llvm",
    db: Location = None,
    *,
    fixed: Schedule | None = None,
) -> Kernel:
    """The best kernel on record for this computation and device, else the default schedule's.

    `kernel.origin` says which, and why. If the database has the computation for another dtype or
    device only, that is a `TuningWarning` too.
    """
    workload, cpu = Workload.of(args, fixed), parse_target(target)
    start = fixed.to_json() if fixed else workload.boundary
    with Database(db) as database:
        relatives = database.tasks(workload.family)
        matches = [task for task in relatives if task.key == workload.key and task.ran_on(cpu)]
        trials = [trial for task in reversed(matches) for trial in ranked(database.trials(task))]
    try:
        if best := next((trial for trial in trials if extends(trial.trace, start)), None):
            origin = f"tuned, on record at {format_seconds(best.time)}"
            return _kernel(workload, best.trace, args, target, origin)
        others = [task for task in relatives if task not in matches]
        reason, is_near = _explain_miss(workload, cpu, others, database)
    except ScheduleError as error:
        reason, is_near = f"the schedule on record was refused: {error}", True
    _, trace = DerivedSpace(workload.outputs, start, cpu, workload.sizes).default(workload.args)
    kernel = _kernel(workload, trace, args, target, f"the default schedule, since {reason}")
    if is_near:
        warnings.warn(kernel.origin, TuningWarning, stacklevel=2)
    return kernel


def checked_budget(seconds: float | None, trials: int | None) -> Budget:
    if seconds is not None and not (isinstance(seconds, numbers.Real) and 0 <= seconds < math.inf):
        raise TuningError(f"seconds must be a finite number, 0 or more, not {seconds!r}")
    if trials is not None and not (isinstance(trials, numbers.Integral) and trials >= 0):
        raise TuningError(f"trials must be a whole number, 0 or more, not {trials!r}")
    if seconds is None:
        seconds = DEFAULT_SECONDS if trials is None else math.inf
    return Budget(seconds, math.inf if trials is None else trials)


def search(
    args: Sequence[Tensor],
    target: str,
    budget: Budget,
    db: Location,
    seed: int | None = None,
    name: str | None = None,
    inputs: Mapping[Tensor, npt.ArrayLike] | None = None,
    by_hand: ByHand = _UNGUIDED,
    report: Callable[[Progress], None] = lambda progress: None,
) -> Outcome:
    """`tune`, with the figures that the command line shows."""
    progress, (start, fixed, template) = Progress(budget), by_hand
    if seed is not None and not (isinstance(seed, numbers.Integral) and seed >= 0):
        raise TuningError(f"seed must be a whole number, 0 or more, not {seed!r}")
    by_hand.check(args)
    space = TemplateSpace(template, args) if template else None
    workload = space.workload if space else Workload.of(args, fixed or start)
    workload, arrays = _with_inputs(workload, inputs)
    cpu = parse_target(target)
    cpu.check_runs_here()
    progress.operations = workload.operation_count
    name = _printable(name or workload.outputs[-1].name)
    task = Task.of(workload, name, target, cpu.device, cpu.threads)
    prefix = fixed.to_json() if fixed else workload.boundary
    first = [start.to_json()] if start else []
    job = Job(workload, task, cpu, prefix, space, first, arrays, seed)
    with Database(db, create=True) as database:
        trace = run(job, database, progress, report)
    origin = "the default schedule" if progress.default_won else "tuned"
    if progress.stopped_because:
        origin += f"; the search stopped early: {progress.stopped_because}"
    return Outcome(_kernel(workload, trace, args, target, origin), task, progress)


def _printable(name: str) -> str:
    return "".join(c if c.isprintable() else "?" for c in str(name))


def _kernel(
    workload: Workload, trace: str, args: Sequence[Tensor], target: str, origin: str
) -> Kernel:
    kernel = targets.build(workload.replay(trace), args, target)
    kernel.origin = origin
    return kernel


def _with_inputs(
    workload: Workload, inputs: Mapping[Tensor, npt.ArrayLike] | None
) -> tuple[Workload, list[Array] | None]:
    """The workload at the sizes of the user's arrays, and those arrays, checked."""
    if inputs is None:
        if workload.size_variables:
            raise TuningError(
                f"tuning needs values for the sizes {workload.size_variables}: "
                "pass example arrays as inputs="
            )
        return workload, None
    for tensor in workload.inputs:
        if not isinstance(inputs, Mapping) or tensor not in inputs:
            raise ArgumentError(
                f"inputs= must map each placeholder to an array, but lacks '{tensor.name}'"
            )
    arrays = {
        tensor: as_array(inputs[tensor], tensor.name, tensor.dtype) for tensor in workload.inputs
    }
    sizes = bind_sizes(
        [(x.name, x.extents, array.shape) for x, array in arrays.items()], workload.operations
    )
    workload = Workload(
        workload.outputs, workload.boundary, [sizes[var] for var in workload.size_variables]
    )
    for tensor, array in arrays.items():
        check_array(array, tensor.name, tensor.dtype, workload.shape(tensor))
    return workload, [np.asarray(array, dtypes.to_numpy(x.dtype)) for x, array in arrays.items()]


def _explain_miss(
    workload: Workload, cpu: Cpu, relatives: Sequence[Task], database: Database
) -> tuple[str, bool]:
    """Why there is no record, and whether there is one that the user may have expected to fit."""
    has = f"{database.path} has this computation only"
    for task in relatives:
        if task.key == workload.key:
            return (
                f"{has} for {task.device} with {task.threads} threads, "
                f"not {cpu.device} with {cpu.threads}",
                True,
            )
    others = [task.workload() for task in reversed(relatives[-20:])]
    for other in others:
        same_shapes = list(map(other.shape, other.args)) == list(map(workload.shape, workload.args))
        if same_shapes and other.signature != workload.signature:
            return f"{has} as {other.signature}, not {workload.signature}", True
    if others:
        return f"{has} with other shapes, literals or layouts, such as {others[0].signature}", False
    return f"{database.path} has no record of this computation", False
