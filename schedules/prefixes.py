"""`factor_scan`: a running total in blocks, most of whose work no longer waits for the step before.

Row t of `S[t] = S[t - 1] + X[t - 1]` is the sum of a prefix of X, and like any sum it may be
regrouped. With blocks of 4:

    X           3  1  4  1 | 5  9  2  6 | 5  3
    totals               9 |         22 |          a reduction
    carries     0          | 9          | 31       a scan, of a quarter of the steps
    S           0  3  4  8 | 9 14 23 25 | 31 36    each row's carry, and its block's terms so far

The carries are a running total again, and can be factored in turn. This is the "reduce, then scan"
way to compute prefix sums in parallel. Like `dataflow`'s primitives, it leaves ordinary formulas.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from schedules.dataflow import MOST_UNROLLED_TERMS, spatial_copies
from schedules.errors import ScheduleError
from schedules.state import Graph, StageState
from te.arith import ONE, ZERO, Index, maximum, minimum
from te.lang.expr import TRUE, Axis, Call, Expr, Op, call, from_index, nodes, rewrite, select
from te.lang.indexing import exact_index
from te.lang.reductions import Reduce, plain_reducer
from te.lang.sharing import merged
from te.lang.tensor import ComputeOp, PlaceholderOp, Read, Safety, ScanOp, Tensor, spatial_axes


class RunningTotal(NamedTuple):
    """Each step merges a `term`, which is over the axes of the `update`, into the row before."""

    update: ComputeOp
    merge: Op
    term: Expr


def running_total(graph: Graph, scan: ScanOp) -> RunningTotal | None:
    """None unless it is a sum, a maximum or a minimum. A 16-bit float sum rounds at each step."""
    if len(cell := graph.cell(scan)) != 1 or scan.start != ONE:
        return None
    update, [state, *others], time = cell[0].formula, scan.state_placeholder, scan.time
    step, before = update.body[0], [axis.var.index for axis in update.axis]
    before[time.dimension] += 1 if time.reverse else -1
    if others or update.reduction or not isinstance(step, Call) or step.dtype == "bool":
        return None
    if step.op not in (Op.MAX, Op.MIN) and (step.op is not Op.ADD or "float16" in step.dtype):
        return None
    for old, term in (step.operands, step.operands[::-1]):
        is_before = isinstance(old, Read) and list(map(exact_index, old.operands)) == before
        reads_state = any(isinstance(x, Read) and x.tensor is state for x in nodes([term]))
        if is_before and isinstance(old, Read) and old.tensor is state and not reads_state:
            return RunningTotal(update, step.op, term)
    return None


def factor_scan(graph: Graph, stage: StageState, length: int) -> StageState:
    scan, total = _checked(graph, stage, length)
    time, [init], dtype = scan.time, scan.init, total.term.dtype
    reducer = plain_reducer(total.merge, dtype)
    [nothing] = reducer.identity
    blocks = (scan.length - 1) // length

    def axes_with(rows: Index) -> list[Axis]:
        axes = spatial_copies(total.update.axis)
        [axes[time.dimension]] = spatial_axes([axes[time.dimension].name], [rows])
        return axes

    def at(axes: Sequence[Axis], row: Index, *more: Axis) -> list[Expr]:
        place = from_index(row, {x.var: x for x in (*axes, *more)})
        return [place if n == time.dimension else axis for n, axis in enumerate(axes)]

    def term(axes: Sequence[Axis], step: Index, *more: Axis) -> Expr:
        indices = at(axes, time.row(step, scan.length), *more)
        return _term_at(total, indices, may_have_no_step=scan.length.low < 2)

    axes, k = axes_with(blocks), Axis("k", ZERO, Index.of(length), is_reduction=True)
    terms = [term(axes, axes[time.dimension].var.index * length + k.var.index + 1, k)]
    sums = Reduce(reducer, terms, [k], TRUE).results()
    [totals] = graph.add(ComputeOp(f"{scan.name}.totals", axes, sums)).outputs

    axes = axes_with(blocks + 1)
    [state] = PlaceholderOp(f"{scan.name}.state", [x.extent for x in axes], dtype).outputs
    before = at(axes, axes[time.dimension].var.index - 1)
    step = call(total.merge, *(Read(x, before, Safety.GUARDED) for x in (state, totals)))
    [update] = ComputeOp(f"{scan.name}.carry", axes, [step]).outputs
    carries = ScanOp(
        f"{scan.name}.carries", [init], [update], [state], time._replace(reverse=False)
    )
    _replace_cell(graph, scan, carries)

    axes = axes_with(scan.length)
    steps = time.step(axes[time.dimension].var.index, scan.length)
    latest = maximum(steps - 1, ZERO)
    taken = from_index(minimum(steps, latest % length + 1), {x.var: x for x in axes})
    row: Expr = Read(carries.output(0), at(axes, latest // length))
    for n in range(1, length + 1):
        # All of a block's terms can be read, and then chosen from with no branch.
        own = term(axes, minimum(latest // length * length + n, scan.length - 1))
        row = call(total.merge, row, select(taken >= n, own, nothing))
    graph.set_formula(stage, ComputeOp(scan.name, axes, merged([row])))
    stage.axes, stage.loops = list(axes), list(axes)
    if stage.stored_for is scan:
        stage.stored_for = None
    return graph.producer(carries.output(0))


def _checked(graph: Graph, stage: StageState, length: int) -> tuple[ScanOp, RunningTotal]:
    def refusal(why: str) -> ScheduleError:
        return ScheduleError(f"cannot factor scan '{stage.name}': {why}.")

    if not isinstance(scan := stage.op, ScanOp):
        raise refusal("it is not a scan. For a reduction, use rfactor")
    if type(length) is not int or not 2 <= length <= MOST_UNROLLED_TERMS:
        raise refusal(f"a block has from 2 to {MOST_UNROLLED_TERMS} steps, not {length!r}")
    if not (total := running_total(graph, scan)):
        raise refusal(
            "it must start from one row, and each step must be the sum, the maximum or the minimum "
            "of the row before and of a term that does not depend on it"
        )
    [update] = graph.cell(scan)
    if stage.attachment or update.relations or update.kinds or update.attached:
        raise refusal("it is scheduled already. Call factor_scan first")
    if any(update in graph.inputs(x) for x in graph.in_order() if x is not stage):
        raise refusal(f"other stages read its update, '{update.name}'")
    return scan, total


def _term_at(total: RunningTotal, indices: Sequence[Expr], may_have_no_step: bool) -> Expr:
    """Its reads are in bounds at every step, though not in the first row."""
    values = dict[Expr, Expr](zip(total.update.axis, indices, strict=True))

    def replaced(node: Expr, operands: list[Expr]) -> Expr | None:
        if isinstance(node, Read):
            is_guarded = may_have_no_step and node.safety is Safety.PROVED
            return Read(node.tensor, operands, Safety.GUARDED if is_guarded else node.safety)
        return values.get(node)

    return rewrite([total.term], replaced)[0]


def _replace_cell(graph: Graph, old: ScanOp, new: ScanOp) -> None:
    def stages(scan: ScanOp) -> list[StageState]:
        tensors: list[Tensor] = [*scan.state_placeholder, *scan.update]
        return [graph.find(x.op) or graph.add(x.op) for x in tensors]

    for stage in stages(old):
        stage.stored_for, stage.is_update = None, False
    for stage in (*stages(new), graph.add(new), graph.producer(new.init[0])):
        stage.stored_for = new
    graph.producer(new.update[0]).is_update = True
