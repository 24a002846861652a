"""The bounds check: each read is proved safe when it is declared, or refused, or left to run time.

A read has two limits for each dimension, `index` and `extent - 1 - index`, neither of which may be
negative. The conditions on the way to it are facts to prove them from. With `X`, `I` and `i` all
of extent 4:

    te.if_then_else(i < 3, X[i + 1], 0)    proved: the limit 2 - i is the very fact
    X[i ^ 1]                               proved, by trying every point
    X[i + 1]                               refused: it runs from 1 to 4
    X[I[i]]                                checked when the kernel runs

Proving a check needless from the branches that lead to it is the idea of Bodík, Gupta and Sarkar,
"ABCD: Eliminating Array Bounds Checks on Demand" (2000). Here it is done once, on the formula, so
the verdict holds under every schedule.

One verdict has to wait. `S[t - 1] + X[t]` is out of bounds in row 0, but is right as the update of
a scan, which is declared later and never computes that row. The limits that only the first rows
break are marked as deferred; `te.scan` proves them, and any other use of the formula is refused.
The same goes for any other axis, and for `S[t + 1] + X[t]`, whose scan would run in reverse.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from te.arith import ONE, ZERO, Index, Max, Var, prove
from te.errors import DeclarationError
from te.lang import dtypes
from te.lang.expr import TRUE, Axis, Call, Const, Expr, Op, Size, nodes, rewrite
from te.lang.indexing import as_index, exact_index, implied_facts
from te.lang.meaning import formula_at
from te.lang.reductions import Reduce
from te.lang.tensor import (
    ComputeOp,
    PlaceholderOp,
    Read,
    Safety,
    Tensor,
    Time,
    operations,
    out_of_bounds,
)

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
    parts = nodes(body)
    reductions = [node for node in parts if isinstance(node, Reduce)]
    all_axes = [*axes, *(axis for reduction in reductions for axis in reduction.axes)]
    reads = [node for node in parts if isinstance(node, Read)]
    doubtful = {read for read in reads if not _is_proved(read, [], all_axes)}
    if not doubtful and all(x.safety is Safety.PROVED and not x.deferred for x in reads):
        return list(body)
    unproved: set[Expr] = set()
    deferred: dict[Expr, set[int]] = {}
    for read, guard in _guarded_reads(body, doubtful, unproved):
        guards = list(_chain(guard))
        if _is_proved(read, guards, all_axes):
            continue
        if early := _early_limits(read, guards, all_axes, body):
            deferred.setdefault(read, set()).update(early)
        if not _is_safe(name, read, guards, all_axes, early):
            unproved.add(read)

    def mark(node: Expr, operands: list[Expr]) -> Expr | None:
        if not isinstance(node, Read):
            return None
        safety = Safety.GUARDED if node in doubtful else Safety.PROVED
        safety = Safety.CHECKED if node in unproved else safety
        return Read(node.tensor, operands, safety, tuple(sorted(deferred.get(node, ()))))

    return rewrite(body, mark)


def reads_only_the_past(
    body: Sequence[Expr], axis: Axis, time: Time, tensors: Sequence[Tensor], start: Index
) -> bool:
    """Whether, from step `start` on, each row of a formula reads only earlier rows of `tensors`."""
    wanted = {x for x in nodes(body) if isinstance(x, Read) and x.tensor in tensors}
    is_late = time.step(axis.var.index, axis.extent) - start
    return _hold_from(body, wanted, is_late, lambda x: [lag(x, axis, time) - 1])


def lag(read: Read, axis: Axis, time: Time) -> Index:
    """How many steps back a formula whose time is `axis` reads."""
    return time.lag(as_index(read.operands[time.dimension]), axis.var.index)


def is_in_bounds_from(op: ComputeOp, read: Read, time: Time, start: Index) -> bool:
    """Whether the deferred limits of a read hold from step `start` of its formula on."""
    limits, axis = [_limits(read)[n] for n in read.deferred], op.axis[time.dimension]
    is_late = time.step(axis.var.index, axis.extent) - start
    return _hold_from(op.body, {read}, is_late, lambda _: limits)


def _hold_from(
    body: Sequence[Expr], reads: set[Read], fact: Index, limits: Callable[[Read], list[Index]]
) -> bool:
    given_up: set[Expr] = set()
    return all(
        prove(limit, [fact, *(x for link in _chain(guard) for x in link.facts)])
        for read, guard in _guarded_reads(body, reads, given_up)
        for limit in limits(read)
    ) and given_up.isdisjoint(reads)


def _early_limits(
    read: Read, guards: Sequence[_Guard], axes: Sequence[Axis], body: Sequence[Expr]
) -> list[int]:
    """The limits to defer, along the first axis and direction that leave the read in bounds."""
    spatial = (n for n, axis in enumerate(axes) if not axis.is_reduction)
    times = (Time(n, reverse) for n in spatial for reverse in (False, True))
    found = [x for time in times if (x := _early_along(time, read, guards, axes, body))]
    found.sort(key=lambda early: len(found) > 1 and _is_refused(read, guards, axes, early))
    return found[0] if found else []


def _early_along(
    time: Time, read: Read, guards: Sequence[_Guard], axes: Sequence[Axis], body: Sequence[Expr]
) -> list[int]:
    """The limits that fail at the first step and grow from there, if a scan may follow."""
    axis = axes[time.dimension]
    early = [n for n, limit in enumerate(_limits(read)) if _starts_negative(limit, axis, time)]
    is_overrun = time.reverse and body[0] is read  # a bare `X[i + 1]` is far more often a mistake
    if not early or is_overrun or not _may_be_a_step(body, axis, time):
        return []
    tests_time = axis in set(nodes(guard.condition for guard in guards))
    if tests_time and any(_is_padding(formula, read) for formula in body):
        return []
    if not tests_time and time == Time() and _is_earlier_row(read, axis):
        return early
    conditions = [guard for guard in guards if guard.condition is not TRUE]
    return early if _is_refused(read, conditions, axes) else []


def _is_refused(
    read: Read, guards: Sequence[_Guard], axes: Sequence[Axis], given: Sequence[int] = ()
) -> bool:
    try:
        _is_safe("", read, guards, axes, given)
    except DeclarationError:
        return True
    return False


def _starts_negative(limit: Index, axis: Axis, time: Time) -> bool:
    growth, _ = limit.partition(lambda atom, _: axis.var in atom.variables)
    grows = bool(growth.terms) and all((k < 0) == time.reverse for k in growth.terms.values())
    return grows and limit.substitute({axis.var: time.row(ZERO, axis.extent)}).low < 0


def _may_be_a_step(body: Sequence[Expr], axis: Axis, time: Time) -> bool:
    """Whether a formula, or one behind it, reads a state or an input only at earlier rows.

    Any placeholder may be a state. Another tensor is taken for an input if it has fewer rows.
    """
    read, n = [node.tensor.op for node in nodes(body) if isinstance(node, Read)], time.dimension
    stages = [(body, axis)] + [
        (op.body, op.axis[n])
        for op in operations(read)
        if isinstance(op, ComputeOp) and op.axis[n:] and op.axis[n].extent == axis.extent
    ]
    return any(
        reads_only_the_past(formulas, now, time, [tensor], ONE)
        for formulas, now in stages
        for tensor in {node.tensor for node in nodes(formulas) if isinstance(node, Read)}
        if tensor.ndim > n
        if isinstance(tensor.op, PlaceholderOp) or (axis.extent - tensor.extents[n]).low > 0
    )


def _is_padding(formula: Expr, read: Read) -> bool:
    if not isinstance(formula, Call) or formula.op is not Op.SELECT:
        return False
    return all(branch is read or isinstance(branch, Const) for branch in formula.operands[1:])


def _is_earlier_row(read: Read, time: Axis) -> bool:
    """Whether it has the very form of a state's read, `S[t - 1]`."""
    tensor = read.tensor
    is_state = isinstance(tensor.op, PlaceholderOp) and tensor.extents[0] == time.extent
    return is_state and (lag(read, time, Time()).value or 0) > 0


def _is_safe(
    name: str, read: Read, guards: Sequence[_Guard], axes: Sequence[Axis], given: Sequence[int] = ()
) -> bool:
    """Whether a read needs no check, if the `given` limits hold. One that is wrong is refused."""
    assumed = [*guards]
    for n in given:
        index, extent = read.operands[n // 2], read.tensor.shape[n // 2]
        assumed.append(_under(index < extent if n % 2 else index >= 0, True, None))
    if (given and _is_proved(read, assumed, axes)) or _holds_at_every_point(name, read, assumed):
        return True
    _refuse_at_corners(name, read, guards, axes, given)
    return False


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


def _limits(read: Read) -> list[Index]:
    return read.limits(map(as_index, read.operands))


def _is_proved(read: Read, guards: Sequence[_Guard], axes: Sequence[Axis]) -> bool:
    pairs = zip(read.operands, read.tensor.extents, strict=True)
    doubtful = [n for n, pair in enumerate(pairs) if not _is_plainly_within(*pair)]
    if not doubtful:
        return True
    facts = [fact for guard in guards for fact in guard.facts]
    used = set(nodes(read.operands))
    running = [axis for axis in axes if not axis.is_reduction or axis in used]
    if any(fact.high < 0 for fact in facts) or any(axis.extent.high <= 0 for axis in running):
        return True  # It is never reached.
    facts += [_unless_empty(axis.extent) - 1 for axis in running if axis.extent.terms]
    return all(prove(x, facts) for n, x in enumerate(_limits(read)) if n // 2 in doubtful)


def _is_plainly_within(index: Expr, extent: Index) -> bool:
    """Whether it is an axis of just that extent, or its range shows it. Most need no proof."""
    if isinstance(index, Axis) and index.start == ZERO and index.extent == extent:
        return True
    return as_index(index).low >= 0 and as_index(index).high < extent.low


def _unless_empty(extent: Index) -> Index:
    """`max(n - 1, 0)` is `n - 1` in a loop that runs."""
    operands = extent.atom.operands if isinstance(extent.atom, Max) else ()
    others = [x for x in operands if x != ZERO]
    return others[0] if len(others) == 1 else extent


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
                behaviour = f"runs from {taken.min()} to {taken.max()}"
                raise DeclarationError(out_of_bounds(name, read, dimension, behaviour))
            return False
    # A kernel may round floats a little differently, and so land on another element.
    return complete and not any(part.dtype in dtypes.FLOATS for part in parts)


def _near_ends(axis: Axis, count: float) -> dtypes.Array:
    first, stop = int(axis.start), int(axis.start + axis.extent)
    if stop - first <= 2 * count:
        return np.arange(first, stop)
    near = np.arange(int(count))
    return np.concatenate([first + near, stop - int(count) + near])


def _refuse_at_corners(
    name: str, read: Read, guards: Sequence[_Guard], axes: Sequence[Axis], given: Sequence[int]
) -> None:
    """Refuse a read that is out of bounds, whatever the sizes, where its axes start or end."""
    if guards or not all(map(exact_index, read.operands)):
        return
    facts = [axis.extent - 1 for axis in axes]
    for n, limit in enumerate(_limits(read)):
        if n in given:
            continue
        moving = [axis.var for axis in axes if axis.var in limit.variables][:8]
        for corner in itertools.product(*((var.first, var.last or var.first) for var in moving)):
            values: dict[Var, Index] = dict(zip(moving, corner, strict=True))
            if prove(-1 - limit.substitute(values), facts):
                index = as_index(read.operands[n // 2]).substitute(values)
                raise DeclarationError(out_of_bounds(name, read, n // 2, f"reaches {index}"))
