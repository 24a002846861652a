"""Every read is proved in bounds when it is declared, or refused, or marked to be checked."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from te import dtypes
from te.arith import Index, Var, prove
from te.errors import DeclarationError
from te.evaluator import formula_at
from te.expr import Axis, Call, Expr, Op, Read, Reduce, Safety, Size, nodes, rewrite
from te.indexing import as_index, exact_index, implied_facts
from te.tensor import ComputeOp, PlaceholderOp, Tensor

# Where algebra fails, this many points are simply tried.
_MAX_POINTS = 1 << 20
# A shared read is proved under this many different sets of guards, then just checked.
_MAX_CONTEXTS = 16


class _Guard(NamedTuple):
    """One condition on the way to a node, and the guard before it."""

    condition: Expr
    truth: bool
    facts: list[Index]
    outer: _Guard | None


def with_proved_reads(name: str, axes: Sequence[Axis], body: Sequence[Expr]) -> list[Expr]:
    """`body`, with each read's safety marked. One that is surely wrong is refused."""
    reductions = [node for node in nodes(body) if isinstance(node, Reduce)]
    all_axes = [*axes, *(axis for reduction in reductions for axis in reduction.axes)]
    doubtful = {
        node
        for node in nodes(body)
        if isinstance(node, Read) and not _is_proved(node, [], all_axes)
    }
    unproved: set[Expr] = set()
    recurrent: set[Expr] = set()
    for read, guard in _guarded_reads(body, doubtful, unproved):
        guards = list(_chain(guard))
        if _is_proved(read, guards, all_axes):
            continue
        if _may_be_recurrence(read, guards, all_axes, body):
            recurrent.add(read)
        elif not _holds_at_every_point(name, read, guards):
            _refuse_at_corners(name, read, guards, all_axes)
            unproved.add(read)

    def mark(node: Expr, operands: list[Expr]) -> Expr | None:
        if not isinstance(node, Read):
            return None
        if node in unproved or node in recurrent:
            return Read(
                node.tensor, operands, Safety.CHECKED if node in unproved else Safety.RECURRENT
            )
        return Read(node.tensor, operands, Safety.GUARDED if node in doubtful else Safety.PROVED)

    return rewrite(body, mark)


def reads_only_the_past(op: ComputeOp, states: Sequence[Tensor], start: Index) -> bool:
    """Whether, from row `start` on, each row of `op` reads only earlier rows of the states."""
    now = op.axis[0].var.index
    wanted = {read for read in op.reads if read.tensor in states}
    given_up: set[Expr] = set()
    return all(
        prove(
            now - 1 - as_index(read.operands[0]),
            [now - start, *(x for g in _chain(guard) for x in g.facts)],
        )
        for read, guard in _guarded_reads(op.body, wanted, given_up)
    ) and given_up.isdisjoint(wanted)


def _may_be_recurrence(
    read: Read, guards: Sequence[_Guard], axes: Sequence[Axis], body: Sequence[Expr]
) -> bool:
    """Whether a read that starts too early is shaped like `state[t - 1]` in the update of a scan.

    A scan is declared after its update, so the verdict on such a read has to wait. A formula that
    only shifts a tensor, reads its current row too, or tests `t`, is taken to be no update.
    """
    tensor = read.tensor
    if not (isinstance(tensor.op, PlaceholderOp) and tensor.ndim and axes) or body[0] is read:
        return False
    time = axes[0]
    if (
        time.is_reduction
        or time.extent != tensor.extents[0]
        or time in set(nodes(x.condition for x in guards))
    ):
        return False
    reads = [node for node in nodes(body) if isinstance(node, Read) and node.tensor is tensor]
    lags = [(time.var.index - as_index(x.operands[0])).value for x in reads]
    late_enough = _Guard(time, True, [as_index(read.operands[0])], None)
    return all(lag and lag > 0 for lag in lags) and _is_proved(read, [*guards, late_enough], axes)


def _guarded_reads(
    body: Sequence[Expr], wanted: set[Read], given_up: set[Expr]
) -> Iterator[tuple[Read, _Guard | None]]:
    """Each wanted read, once for each chain of guards that leads to it."""
    relevant: set[Expr] = set()
    for node in nodes(body):
        if node in wanted or any(operand in relevant for operand in node.operands):
            relevant.add(node)
    contexts: dict[Expr, list[_Guard | None]] = {}
    pending: list[tuple[Expr, _Guard | None]] = [(root, None) for root in body]
    while pending:
        node, guard = pending.pop()
        seen = contexts.setdefault(node, [])
        if node not in relevant or node in given_up or any(guard is other for other in seen):
            continue
        if len(seen) == _MAX_CONTEXTS:
            given_up.update(nodes([node]))
            continue
        seen.append(guard)
        if isinstance(node, Read) and node in wanted:
            yield node, guard
        if isinstance(node, Call) and node.op is Op.SELECT:
            condition, if_true, if_false = node.operands
            pending.append((condition, guard))
            pending.append((if_true, _under(condition, True, guard)))
            pending.append((if_false, _under(condition, False, guard)))
        elif isinstance(node, Reduce):
            # A reduction runs whether or not a branch around it is taken.
            inside = _under(node.where, True, None)
            pending += [(node.where, None), *((source, inside) for source in node.sources)]
        else:
            pending += [(operand, guard) for operand in node.operands]


def _under(condition: Expr, truth: bool, outer: _Guard | None) -> _Guard:
    return _Guard(condition, truth, implied_facts(condition, truth), outer)


def _chain(guard: _Guard | None) -> Iterator[_Guard]:
    while guard is not None:
        yield guard
        guard = guard.outer


def _limits(read: Read) -> Iterator[tuple[int, Index]]:
    """For each dimension, the two indices that must not be negative."""
    for dimension, extent in enumerate(read.tensor.extents):
        index = as_index(read.operands[dimension])
        yield dimension, index
        yield dimension, extent - 1 - index


def _is_proved(read: Read, guards: Sequence[_Guard], axes: Sequence[Axis]) -> bool:
    facts = [fact for guard in guards for fact in guard.facts]
    if any(fact.high < 0 for fact in facts) or any(
        axis.extent.high <= 0 and not axis.is_reduction for axis in axes
    ):
        return True
    used = set(nodes(read.operands))
    running = [axis for axis in axes if not axis.is_reduction or axis in used]
    if any(axis.extent.high <= 0 for axis in running):
        return True
    facts += [axis.extent - 1 for axis in running if axis.extent.terms]
    return all(prove(limit, facts) for _, limit in _limits(read))


def _holds_at_every_point(name: str, read: Read, guards: Sequence[_Guard]) -> bool:
    """Try the points of static axes: all of them, or those near the ends if there are too many."""
    if any(index.reads_data for index in read.operands):
        return False
    usable = [guard for guard in guards if not guard.condition.reads_data]
    parts = nodes([*read.operands, *(guard.condition for guard in usable)])
    used = [part for part in parts if isinstance(part, Axis)]
    lengths = [*read.tensor.extents, *(x for axis in used for x in (axis.start, axis.extent))]
    if any(isinstance(part, Size) for part in parts) or any(x.terms for x in lengths):
        return False
    complete = math.prod(int(axis.extent) for axis in used) <= _MAX_POINTS
    each_end = math.inf if complete else max(1, int(_MAX_POINTS ** (1 / len(used))) // 2)
    grid = dict(zip(used, np.ix_(*(_near_ends(axis, each_end) for axis in used)), strict=True))
    reached = np.ones([values.size for values in grid.values()], dtype=bool)
    for guard in usable:
        reached &= formula_at(guard.condition, grid) == guard.truth
    for dimension, extent in enumerate(read.tensor.extents):
        taken = np.broadcast_to(formula_at(read.operands[dimension], grid), reached.shape)[reached]
        if taken.size and not 0 <= taken.min() <= taken.max() < int(extent):
            if len(usable) == len(guards):
                _refuse(name, read, dimension, f"runs from {taken.min()} to {taken.max()}")
            return False
    # A kernel may round floats a little differently, and so land on another element.
    return complete and not any(part.dtype in dtypes.FLOATS for part in parts)


def _near_ends(axis: Axis, count: float) -> dtypes.Array:
    first, stop = int(axis.start), int(axis.start + axis.extent)
    if stop - first <= 2 * count:
        return np.arange(first, stop)
    return np.concatenate(
        [np.arange(first, first + int(count)), np.arange(stop - int(count), stop)]
    )


def _refuse_at_corners(
    name: str, read: Read, guards: Sequence[_Guard], axes: Sequence[Axis]
) -> None:
    """Refuse a read that is out of bounds, whatever the sizes, where its axes start or end."""
    if guards or not all(map(exact_index, read.operands)):
        return
    facts = [axis.extent - 1 for axis in axes]
    for dimension, limit in _limits(read):
        moving = [axis.var for axis in axes if axis.var in limit.variables][:8]
        for corner in itertools.product(*((var.first, var.last or var.first) for var in moving)):
            values: dict[Var, Index] = dict(zip(moving, corner, strict=True))
            if prove(-1 - limit.substitute(values), facts):
                index = as_index(read.operands[dimension]).substitute(values)
                _refuse(name, read, dimension, f"reaches {index}")


def _refuse(name: str, read: Read, dimension: int, behaviour: str) -> None:
    raise DeclarationError(
        f"'{name}' reads '{read.tensor.name}' out of bounds: index `{read.operands[dimension]}` "
        f"{behaviour}, but dimension {dimension} has extent {read.tensor.extents[dimension]}. "
        "Change the shape, or guard the read with te.if_then_else (inside any reduction)."
    )
