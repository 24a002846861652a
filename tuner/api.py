"""From tensors to a kernel: by searching, or from what is on record.

Both make a `Task` for each shape profile. `tune` then hands it to `search.loop.run`, and `build` to
`Lookup.best_or_default`. Either gives a variant and the trace of a schedule, which `Variant.kernel`
compiles with `targets.build`.
"""

from __future__ import annotations

import time
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from schedules import Schedule
from targets import Kernel
from targets.kernel import dispatching
from targets.target import parse_target
from te.lang.tensor import Tensor
from tuner.errors import TuningWarning
from tuner.lookup import Lookup
from tuner.measure.cluster import Cluster
from tuner.measure.pool import Workers
from tuner.options import Algorithms, Formats, Inputs, Options, Profiles
from tuner.records.database import Database, Location
from tuner.search import notebook
from tuner.search.budget import Budget, Progress, Report
from tuner.search.loop import Outcome, run
from tuner.space.template import Template, TemplateSpace
from tuner.task import Task
from tuner.variants import Variant
from tuner.workload import Workload


def tune(
    args: Sequence[Tensor],
    target: str = "llvm",
    seconds: float | None = None,
    trials: int | None = None,
    db: Location = None,
    seed: int | None = None,
    *,
    formats: Formats | None = None,
    direct_io: bool = False,
    profiles: Profiles | None = None,
    algorithms: Algorithms | None = None,
    workspace_limit: int | None = None,
    inputs: Inputs | None = None,
    start: Schedule | None = None,
    fixed: Schedule | None = None,
    template: Template | None = None,
    name: str | None = None,
    cluster: Any = None,
) -> Kernel:
    """Search for a fast schedule of a computation, and return its checked kernel.

    Every trial goes into the database, so a later search carries on from there, and `build` finds
    the winner.

    Args:
        args: The placeholders and outputs, in the order in which the kernel takes them.
        target: Such as `"llvm"`, `"llvm -threads=4"` or `"cuda"`.
        seconds: How long to search. Given neither this nor `trials`, 30.
        trials: How many schedules to measure, the default included. The search ends at whichever
            limit comes first.
        db: The database. By default `$TUNE_DB`, else one in your data folder.
        seed: Of the search's random choices.
        formats: For an argument, the format or formats that it may be passed in.
        direct_io: Fail rather than put a reformat next to an argument.
        profiles: Each gives every symbolic size a `(min, opt, max)`, and gets its own schedule.
        algorithms: Those that operators' tactics may belong to, such as `"direct"`.
        workspace_limit: The most bytes that the kernel's intermediates may take.
        inputs: An array for each placeholder, to check and time candidates on. They replace random
            ones, and give symbolic sizes their values.
        start: A hand schedule to try first, and to beat.
        fixed: A hand schedule whose steps every candidate begins with.
        template: A search space of your own: a function that defines knobs on a `Config`, and
            returns the schedule that its choices make.
        name: Of the record. By default, that of the last output.
        cluster: The address of a Dask scheduler, or a client of one. Its workers compile and
            measure, and the kernel and the record are for their device.

    Returns:
        The fastest kernel that passed its check; or, if the budget allowed no check, the default.
        Its `origin` says how the search went.

    Raises:
        TuningError: An option is invalid, or the default schedule fails.
        DatabaseError: The database cannot be read or written.

    Warns:
        TuningWarning: The search was cut short, or nothing could be checked in time.

    Examples:
        >>> X = te.placeholder((64, 256), name="X")
        >>> kernel = tuner.tune([X, te.ops.softmax(X)], trials=4)
        >>> kernel(np.zeros((64, 256), "float32")).shape
        (64, 256)
    """
    options = Options(
        target=target,
        db=db,
        formats=formats,
        direct_io=direct_io,
        profiles=profiles,
        algorithms=algorithms,
        workspace_limit=workspace_limit,
        start=start,
        fixed=fixed,
        template=template,
        seconds=seconds,
        trials=trials,
        seed=seed,
        name=name,
        inputs=inputs,
        cluster=cluster,
    )
    with notebook.live_progress() as report:
        results = tune_profiles(args, options, report)
    for kernel, outcome in results:
        if outcome.progress.stopped_because:
            warnings.warn(kernel.origin, TuningWarning, stacklevel=2)
    return dispatching([kernel for kernel, _ in results])


def tune_profiles(
    args: Sequence[Tensor], options: Options, report: Report
) -> list[tuple[Kernel, Outcome]]:
    """One search for each shape profile. They share the budget equally."""
    started, budget = time.monotonic(), Budget.of(options.seconds, options.trials)
    options = options.checked(args)
    template = TemplateSpace(options.template, args) if options.template else None
    workload = template.workload if template else Workload.of(args, options.fixed or options.start)
    profiles = options.checked_profiles(workload)
    sizes, arrays = options.checked_inputs(workload, profiles)
    workload = workload.at(sizes) if sizes else workload
    results: list[tuple[Kernel, Outcome]] = []
    with connect(options) as workers:
        cluster = workers if isinstance(workers, Cluster) else None
        target = cluster.target if cluster else options.target
        device = cluster.device if cluster else parse_target(target)
        for n, profile in enumerate(profiles):
            spent = time.monotonic() - started, sum(x.progress.trials for _, x in results)
            progress = Progress(budget.share(len(profiles) - n, *spent), name=options.name)
            task = Task(workload, options, device, profile)
            inputs = arrays if task.workload.sizes == sizes else None
            outcome = run(task, progress, report, workers, template, inputs)
            kernel = outcome.variant.kernel(outcome.trace, args, target)
            kernel.origin = outcome.origin
            notebook.illustrate(kernel, outcome.trials)
            results.append((kernel, outcome))
            options = options.settled(outcome.variant.formats)
    return results


def connect(options: Options) -> Cluster | Workers:
    """What compiles and measures, for any number of runs. It is a context manager."""
    if options.cluster is not None:
        return Cluster(options.cluster, options.target)
    parse_target(options.target).check_runs_here()
    with Database(options.db):  # so that no process is started for one that cannot be read
        return Workers()


def build(
    args: Sequence[Tensor],
    target: str = "llvm",
    db: Location = None,
    *,
    formats: Formats | None = None,
    direct_io: bool = False,
    profiles: Profiles | None = None,
    algorithms: Algorithms | None = None,
    workspace_limit: int | None = None,
    fixed: Schedule | None = None,
    require_record: bool = False,
) -> Kernel:
    """Build the best kernel on record for this computation and device, else the default one.

    A record is found only with the `formats`, `direct_io`, `profiles`, `algorithms` and
    `workspace_limit` that it was tuned with.

    Args:
        args: The placeholders and outputs, in the order in which the kernel takes them.
        target: Such as `"llvm"` or `"cuda"`. It need not run on this machine.
        db: The database. By default `$TUNE_DB`, else one in your data folder.
        formats: For an argument, the format or formats that it may be passed in.
        direct_io: Fail rather than put a reformat next to an argument.
        profiles: Each gives every symbolic size a `(min, opt, max)`, and gets its own schedule.
        algorithms: Those that operators' tactics may belong to, such as `"direct"`.
        workspace_limit: The most bytes that the kernel's intermediates may take.
        fixed: A hand schedule whose steps the kernel's must begin with.
        require_record: Fail rather than take the default schedule.

    Returns:
        A kernel whose `origin` says which schedule it has, and why.

    Raises:
        TuningError: An option is invalid, a required record is missing, or the default schedule
            is on record as wrong.
        DatabaseError: The file is not a tuning database that this release can read.

    Warns:
        TuningWarning: The database has the computation only for another dtype or device.

    Examples:
        >>> X = te.placeholder((4,), name="X")
        >>> Y = te.compute((4,), lambda i: 2 * X[i] + 1, name="Y")
        >>> tuner.build([X, Y])(np.arange(4, dtype="float32"))
        array([1., 3., 5., 7.], dtype=float32)
    """
    options = Options(
        target=target,
        db=db,
        formats=formats,
        direct_io=direct_io,
        profiles=profiles,
        algorithms=algorithms,
        workspace_limit=workspace_limit,
        fixed=fixed,
        require_record=require_record,
    )
    return build_profiles(args, options)


def build_profiles(args: Sequence[Tensor], options: Options) -> Kernel:
    """One lookup for each shape profile, and a kernel that calls whichever fits."""
    options, kernels = options.checked(args), []
    workload, device = Workload.of(args, options.fixed), parse_target(options.target)
    compile_trace = partial(Variant.kernel, args=args, target=options.target)
    for profile in options.checked_profiles(workload):
        with Database.for_build(options.db) as database:
            lookup = Lookup(Task(workload, options, device, profile), database, compile_trace)
        variant, _, kernel = lookup.best_or_default()
        kernel.origin = lookup.origin
        if lookup.winner:
            notebook.illustrate(kernel, lookup.winner.trials)
        elif lookup.miss.is_near:
            warnings.warn(kernel.origin, TuningWarning, stacklevel=3)
        kernels.append(kernel)
        options = options.settled(variant.formats)
    return dispatching(kernels)
