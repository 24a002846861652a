"""Wide loads and stores. A thread has no vector arithmetic, but can move 16 bytes at once.

    for i in vectorized(4):               ->   copy(&a[0], &A[4 * tx], bytes=16)
        B[4 * tx + i] = A[4 * tx + i] * 2      for i in unrolled(4):
                                                   b[i] = a[i] * 2
                                               copy(&B[4 * tx], &b[0], bytes=16)

These are the `float4` accesses of hand-written CUDA. One must be aligned to its size, so it is as
wide as the index can be shown to allow. Where the lanes have a guard, one test of them all chooses
between the copies and the loop as it was.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import cast

from schedules.lower import ir
from schedules.lower.build import (
    all_of,
    block,
    conjuncts,
    holds_throughout,
    map_children,
    rewrite_values,
    when,
)
from schedules.lower.ir import Stmt, Value
from schedules.lower.passes import strip_mined
from schedules.state import LoopKind
from te.arith import Index, Var
from te.lang import dtypes
from te.walk import postorder

WIDEST_ACCESS = 16
_MOST_LANES = 16


def widen_accesses(stmt: Stmt) -> Stmt:
    """Copy the contiguous, aligned accesses of each vectorized loop whole, through registers.

    Afterwards no loop is vectorized: the arithmetic is an unrolled loop over the lanes.
    """
    if not isinstance(stmt, ir.For) or stmt.kind is not LoopKind.VECTORIZED:
        return map_children(stmt, widen_accesses)
    if stmt.count is not None and stmt.count <= _MOST_LANES:
        return _widened(replace(stmt, kind=LoopKind.UNROLLED))
    outer, inner = strip_mined(stmt, _MOST_LANES)
    return replace(outer, body=_widened(replace(inner, kind=LoopKind.UNROLLED)))


def _widened(loop: ir.For) -> Stmt:
    def over(body: Stmt) -> Stmt:
        return ir.NOTHING if body is ir.NOTHING else _widened(replace(loop, body=body))

    match loop.body:
        case ir.If(condition, then, otherwise) if loop.var not in ir.variables_of(condition):
            return when(condition, over(then), over(otherwise))
        case ir.If(condition, then, ir.NOTHING):
            every_lane = [_for_every_lane(part, loop.var) for part in conjuncts(condition)]
            whole = over(then)
            return when(all_of(every_lane), whole, loop) if ir.contains(whole, ir.Copy) else loop
        case ir.Assign(targets, (ir.IfThenElse(operands=(condition, taken, other)),)) if (
            _is_same_in_all_lanes(condition, loop.var)
        ):
            branches = (over(ir.Assign(targets, (x,))) for x in (taken, other))
            return padded(condition, other, *branches)
        case ir.Assign(targets, (ir.Let(var=var, operands=(bound, body)),)) if (
            loop.var not in ir.variables_of(bound)
        ):
            return ir.Bind(var, bound, over(ir.Assign(targets, (body,))))
        case ir.Assign((to,), (ir.Load() as x,)) if width := min(_width(to, loop), _width(x, loop)):
            return _copies(to, x, loop, width)
        case ir.Assign():
            return _through_registers(loop, loop.body)
    return loop


def padded(condition: Value, padding: Value, taken: Stmt, otherwise: Stmt) -> Stmt:
    """A choice between two statements. Copies to shared memory can pad with zeros themselves."""
    copies = taken.body if isinstance(taken, ir.Block) else [taken]
    plain = [x for x in copies if isinstance(x, ir.Copy) and x.target.buffer.scope == "shared"]
    is_zero = isinstance(padding, ir.Literal) and repr(float(padding.number)) == "0.0"
    if not is_zero or len(plain) < len(copies) or any(x.only_if for x in plain):
        return when(condition, taken, otherwise)
    return block(replace(copy, only_if=condition) for copy in plain)


def _for_every_lane(condition: Value, lane: Var) -> Value:
    return holds_throughout(condition, {lane}) if lane in ir.variables_of(condition) else condition


def _is_same_in_all_lanes(condition: Value, lane: Var) -> bool:
    return lane not in ir.variables_of(condition) and all(
        isinstance(x, ir.Predicate) for x in conjuncts(condition)
    )


def _through_registers(loop: ir.For, assign: ir.Assign) -> Stmt:
    # What is under a lane's own condition, or at its own index from data, is read where it stands.
    certain = postorder(assign.values, lambda x: x.operands[: None if _is_eager(x) else 1])
    lane, shape = [loop.var.index - loop.start], [loop.stop - loop.start]
    buffers: list[ir.Buffer] = []

    def register(element: ir.Load) -> ir.Load:
        name = f"{element.buffer.name}.lanes"
        buffers.append(ir.Buffer.dense(name, element.dtype, shape, ir.REGISTER))
        return ir.Load(buffers[-1], lane)

    held = {x: register(x) for x in certain if isinstance(x, ir.Load) and _width(x, loop)}
    runs = {x: register(inner) for x in certain if (inner := _padded_run(x, loop))}
    kept = {target: register(target) for target in assign.targets if _width(target, loop)}
    values = rewrite_values(assign.values, lambda x: x, dict([*held.items(), *runs.items()]))
    targets = tuple(kept.get(x, x) for x in assign.targets)
    return block(
        [
            *(_copies(held[x], x, loop, _width(x, loop)) for x in held),
            *(_widened(replace(loop, body=ir.Assign((runs[x],), (x,)))) for x in runs),
            replace(loop, body=ir.Assign(targets, tuple(values))),
            *(_copies(x, kept[x], loop, _width(x, loop)) for x in kept),
        ],
        buffers,
    )


def _is_eager(value: Value) -> bool:
    """Whether it always computes all its operands. The others always compute their first."""
    return not isinstance(value, ir.IfThenElse | ir.Let)


def _padded_run(value: Value, loop: ir.For) -> ir.Load | None:
    """The read in `x[i] if inside else 0`, if all lanes are inside together and lie in a run.

    The same for a row that a number from data picks for them all, as in `x[rows[n], i]`.
    """
    match value:
        case ir.IfThenElse(operands=(condition, ir.Load() as element, _)):
            is_run = _is_same_in_all_lanes(condition, loop.var) and _width(element, loop)
            return element if is_run else None
        case ir.Let(operands=(bound, body)) if loop.var not in ir.variables_of(bound):
            is_run = isinstance(body, ir.Load) and _width(body, loop) > 0
            return cast(ir.Load, body) if is_run else _padded_run(body, loop)
    return None


def _width(element: ir.Load, loop: ir.For) -> int:
    """The bytes of each access that covers the lanes, or 0 if that gains nothing."""
    [index], size = element.indices, dtypes.size_of(element.dtype)
    if element.buffer.scope not in ("global", "shared") or index.stride(loop.var) != 1:
        return 0
    first = index.substitute({loop.var: loop.start})
    lanes = math.gcd(WIDEST_ACCESS // size, loop.count or 1, common_factor(first))
    return lanes * size if lanes > 1 else 0


def common_factor(index: Index) -> int:
    """It divides every value of the index."""
    return math.gcd(index.constant, *index.terms.values())


def _copies(target: ir.Load, source: ir.Load, loop: ir.For, width: int) -> Stmt:
    def at(element: ir.Load, lane: int) -> ir.Load:
        return ir.Load(element.buffer, [element.indices[0].substitute({loop.var: Index.of(lane)})])

    lanes = range(int(loop.start), int(loop.stop), width // dtypes.size_of(target.dtype))
    return block(ir.Copy(at(target, lane), at(source, lane), width) for lane in lanes)
