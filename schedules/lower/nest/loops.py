"""Loops that have no body yet, and how a list of them goes around a statement, with its guards.

A guard is an index that must not be negative. Each goes as far out as it can: right inside the
last loop that it depends on. With the guards `9 - 4 * io - ii` and `n - 1 - j`:

    for io in range(3):
        for ii in range(4):
            if 4 * io + ii < 10:
                for j in range(8):
                    if j < n:
                        body

That is where `narrow_loops` looks for them, to turn them into bounds.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from schedules.lower.build import all_of, block, holds, when
from schedules.lower.ir import NOTHING, For, Stmt
from schedules.state import THREADS, LoopKind
from te.arith import ZERO, Index, Var, lowest, prove, simplest_test
from te.lang.expr import Axis


@dataclass(frozen=True, eq=False)
class Loop:
    """A loop of a stage, from 0 to `extent`. One of a single iteration never becomes a `For`."""

    axis: Axis
    var: Var
    extent: Index
    kind: LoopKind
    tensorized: bool = False
    begins_run: bool = False  # of a long sum: it and the loops inside it start from zero

    @property
    def reduces(self) -> bool:
        return self.axis.is_reduction

    @property
    def is_side_by_side(self) -> bool:
        """Whether its iterations are the lanes of a vector, or a GPU's threads."""
        return self.kind is LoopKind.VECTORIZED or self.kind in THREADS

    @property
    def index(self) -> Index:
        return ZERO if self.extent.value == 1 else self.var.index


def first_reduction_loop(loops: Sequence[Loop]) -> int:
    """Where partial results begin to exist. That is never inside a vector or an intrinsic."""
    inside = (
        n for n, x in enumerate(loops) if x.reduces or x.tensorized or x.kind is LoopKind.VECTORIZED
    )
    return next(inside, len(loops))


def necessary(guards: Iterable[Index]) -> list[Index]:
    """The guards that can fail, without those that another one implies."""
    kept: list[Index] = []
    for guard in map(simplest_test, guards):
        # Ranges alone are exact for a sum of loop variables.
        subtle = any(not isinstance(atom, Var) or atom.is_size for atom in guard.terms)
        if any((guard - other).low >= 0 for other in (ZERO, *kept)) or (subtle and prove(guard)):
            continue
        kept = [other for other in kept if (other - guard).low < 0] + [guard]
    return kept


class LoopHooks:
    """What `wrap` adds to each loop, inside it and around it. These add nothing."""

    def has(self, loop: Loop) -> bool:
        """Whether stages are attached to it."""
        return False

    def carries(self, loop: Loop) -> bool:
        """Whether what is added inside it builds on the iteration before, and so can skip none."""
        return False

    def inside(self, loop: Loop, body: Stmt) -> Stmt:
        return body

    def around(self, loop: Loop, stmt: Stmt) -> Stmt:
        return stmt


_PLAIN = LoopHooks()


def wrap(
    loops: Sequence[Loop], guards: Sequence[Index], body: Stmt, hooks: LoopHooks = _PLAIN
) -> Stmt:
    """`body` inside `loops`, with each guard right inside the last loop that it depends on."""
    guards = list(guards)
    for loop in reversed(loops):
        here = [guard for guard in guards if loop.var in guard.variables]
        # Outer loops get the guard at its best, so that they skip tiles that are wholly outside.
        weaker = [-x for guard in here if (x := lowest(-guard, {loop.var})) and x.loop_variables]
        if here or loop is loops[-1]:
            guards = necessary([*(guard for guard in guards if guard not in here), *weaker])
        if hooks.carries(loop):  # then only the last iterations can be skipped whole
            ends = [guard for guard in here if (guard.stride(loop.var) or 0) < 0]
            body, here = when(all_of(holds(x) for x in here if x not in ends), body), ends
        body = when(all_of(map(holds, here)), hooks.inside(loop, body))
        if body is NOTHING or loop.extent.high <= 0:
            body = NOTHING
        elif loop.extent.value != 1:
            body = For(loop.var, ZERO, loop.extent, loop.kind, body, loop.reduces)
        body = hooks.around(loop, body)
    return when(all_of(map(holds, guards)), block([body]))
