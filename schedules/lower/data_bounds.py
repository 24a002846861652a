"""The pass that makes a scatter cost its updates, and ragged rows their terms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from schedules.lower import ir
from schedules.lower.build import all_of, conjuncts, holds, map_children, when
from schedules.lower.ir import Stmt
from schedules.state import LoopKind
from te.arith import Index, Var, lowest


def hoist_data_bounds(stmt: Stmt) -> Stmt:
    """Read each number that guards an update outside the loops that do not change it.

        for k in range(n):                 ->   for k in range(n):
            for i in range(m):                      place = I[k]
                place = I[k]                        for i in range(m):
                if i == place:                          if i == place:
                    H[i] += V[k]                            H[i] += V[k]

    Afterwards each of its guards is right inside the last loop that it depends on, and the loops
    around that have it at its best. `narrow_loops` then makes them all bounds.
    """
    return _visited(stmt) if ir.contains(stmt, ir.Bind) else stmt


def _visited(stmt: Stmt) -> Stmt:
    nest: list[ir.For | ir.If] = []
    inner = stmt
    while ir.is_guard(inner) or (isinstance(inner, ir.For) and inner.kind is not LoopKind.PARALLEL):
        assert isinstance(inner, ir.For | ir.If)
        nest.append(inner)
        inner = ir.children(inner)[0]
    return _hoisted(nest, inner) if isinstance(inner, ir.Bind) else map_children(stmt, _visited)


def _hoisted(nest: Sequence[ir.For | ir.If], body: Stmt) -> Stmt:
    binds: list[ir.Bind] = []
    while isinstance(body, ir.Bind):
        binds.append(body)
        body = body.body
    guards: list[Index] = []
    if ir.is_guard(body):
        tests = conjuncts(body.condition)
        moving = [x for x in tests if isinstance(x, ir.Predicate) and ir.depends_on_data(x.index)]
        guards, body = (
            [x.index for x in moving],
            when(all_of(x for x in tests if x not in moving), body.then),
        )

    def guarded(body: Stmt, variables: set[Var]) -> tuple[Stmt, list[Index]]:
        here = [guard for guard in guards if guard.variables & variables]
        guards[:] = [guard for guard in guards if guard not in here]
        return when(all_of(map(holds, here)), body), here

    def bound(body: Stmt, ready: Sequence[ir.Bind]) -> Stmt:
        body, _ = guarded(body, {bind.var for bind in ready})
        for bind in ready:
            binds.remove(bind)
            body = replace(bind, body=body)
        return body

    for outer in reversed(nest):
        if isinstance(outer, ir.If):
            # A test on the variables of a number, or on sizes, may be what makes its read safe.
            tested = {var for var in ir.variables_of(outer.condition) if not var.is_size}
            ready = [x for x in binds if not tested or tested & ir.variables_of(x.value)]
            body = when(outer.condition, bound(body, ready))
            continue
        body = bound(body, [x for x in binds if outer.var in ir.variables_of(x.value)])
        body, here = guarded(body, {outer.var})
        at_best = (lowest(-guard, {outer.var}) for guard in here)
        guards += [-x for x in at_best if x and _has_loops(x)]
        body = replace(outer, body=body)
    return bound(body, list(binds))


def _has_loops(index: Index) -> bool:
    return any(not isinstance(var, ir.DataVar) for var in index.loop_variables)
