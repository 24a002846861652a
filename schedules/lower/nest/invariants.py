"""Results of a tuple reduction that many elements have in common, kept and computed once for all.

An online softmax merges a maximum `m`, a sum `l` and a weighted sum `o` for each element `[i, j]`.
But only `o` differs along `j`. So the others lose that dimension, and get loops of their own, along
with whatever `o` needs of them:

    for i in range(64):                        ->   for i in vectorized(64):
        for j in vectorized(32):                        w[i] = exp(m[i] - M[i])
            w = exp(m[i, j] - M[i])                     m[i], l[i] = ...
            m[i, j], l[i, j] = ...                  for i in range(64):
            o[i, j] = o[i, j] * w + O[i, j]             for j in vectorized(32):
                                                            o[i, j] = o[i, j] * w[i] + O[i, j]

That is loop-invariant code motion and loop fission. LLVM cannot do it, since it does not know that
the copies of `m` are equal.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

from schedules.lower import ir
from schedules.lower.build import block, rewrite_values
from schedules.lower.ir import Apply, Assign, Buffer, Load, Stmt, Value
from schedules.lower.nest.loops import Loop, LoopHooks, wrap
from schedules.state import LoopKind
from te.arith import Index, Var
from te.lang.expr import Op
from te.walk import postorder

_FREE_TO_SPLIT = (LoopKind.SERIAL, LoopKind.UNROLLED, LoopKind.VECTORIZED)


@dataclass(frozen=True)
class Invariants:
    """The `results`, by position, that are the same all `along` some of the `innermost` loops."""

    results: Set[int] = frozenset()
    along: Set[Var] = frozenset()
    innermost: Sequence[Loop] = ()

    def loops_of(self, result: int, loops: Sequence[Loop]) -> list[Loop]:
        """Those along which a result has to be stored."""
        return [x for x in loops if result not in self.results or x.var not in self.along]

    def wrap(
        self, loops: Sequence[Loop], guards: Sequence[Index], body: Assign, hooks: LoopHooks
    ) -> Stmt:
        """As `loops.wrap` does, but with the invariant part of the body in loops of its own."""
        if not self.results:
            return wrap(loops, guards, body, hooks)
        others = [x for x in self.innermost if x.var not in self.along]
        pairs = list(zip(body.targets, body.values, strict=True))
        once = {target: value for target, value in pairs if not self._varies(target)}
        each = {target: value for target, value in pairs if target not in once}
        hoisted = self._hoisted(list(each.values()), {x.buffer for x in once})
        kept = {value: _scratch(value, others) for value in hoisted}
        values = rewrite_values(list(each.values()), lambda leaf: leaf, kept)
        first: Stmt = ir.NOTHING
        if once or kept:
            if others and all(x.kind is not LoopKind.VECTORIZED for x in others):
                others[-1] = replace(others[-1], kind=LoopKind.VECTORIZED)
            moving = {x.var for x in others}
            invariant = Assign((*once, *kept.values()), (*once.values(), *kept))
            first = wrap(others, [x for x in guards if x.variables & moving], invariant)
        hooks = _Before(hooks, self.innermost[0], first, [x.buffer for x in kept.values()])
        return wrap(loops, guards, Assign(tuple(each), tuple(values)), hooks)

    def _varies(self, value: Value) -> bool:
        variables = ir.variables_of(value)
        return any(x in self.along or isinstance(x, ir.DataVar) for x in variables)

    def _hoisted(self, values: Sequence[Value], overwritten: Set[Buffer]) -> list[Value]:
        """The largest invariant parts that are worth keeping, and what is about to be lost."""

        def is_hoisted(value: Value) -> bool:
            if isinstance(value, Load):
                return value.buffer in overwritten
            reads = any(isinstance(x, Load) for x in ir.parts([value]))
            return reads and value not in pinned and not self._varies(value)

        # A branch must not run early, and a fused product must not be rounded.
        pinned = set[Value]()
        for value in ir.parts(values):
            if isinstance(value, ir.IfThenElse):
                pinned.update(x for x in ir.parts(value.operands[1:]) if not x.speculatable)
            elif isinstance(value, Apply) and value.fuses:
                pinned.update(x for x in value.operands if isinstance(x, Apply) and x.op is Op.MUL)
        outermost = postorder(values, lambda x: () if is_hoisted(x) else x.operands)
        return list(filter(is_hoisted, outermost))


def find_invariants(
    step: Assign,
    loops: Sequence[Loop],
    guards: Sequence[Index],
    counts: Sequence[Index],
    hooks: LoopHooks,
) -> Invariants:
    """Of a reduction whose `step` takes a term where `counts` hold. Its targets are the totals."""
    innermost: list[Loop] = []
    for loop in reversed(loops):
        if loop.reduces or loop.tensorized or loop.kind not in _FREE_TO_SPLIT or hooks.has(loop):
            break
        innermost[:0] = [loop] if loop.extent.value != 1 else []
    free = {x.var for x in innermost if x.extent.low > 0}.difference(*(x.variables for x in counts))
    unused = [free - variables for variables in _dependences(step)]
    found = [Invariants()]
    for along in filter(None, unused):
        results = {n for n, own in enumerate(unused) if own >= along}
        is_tied = any(x.variables & along and x.loop_variables - along for x in guards)
        if not is_tied and len(results) < len(unused):
            found.append(Invariants(results, along, innermost))
    return max(found, key=lambda x: len(x.results))


def _dependences(step: Assign) -> list[set[Var]]:
    """The variables that each total depends on, by itself or through the others."""
    variables = list(map(ir.variables_of, step.values))
    reads = [set(ir.parts([value])) for value in step.values]
    for _ in step.values:
        for own, parts in zip(variables, reads, strict=True):
            own.update(*(x for x, y in zip(variables, step.targets, strict=True) if y in parts))
    return variables


def _scratch(value: Value, loops: Sequence[Loop]) -> Load:
    buffer = Buffer.dense("invariant", value.dtype, [x.extent for x in loops], "local")
    return Load(buffer, [x.index for x in loops])


class _Before(LoopHooks):
    """The same hooks, and a statement before one loop."""

    def __init__(self, hooks: LoopHooks, loop: Loop, first: Stmt, buffers: list[Buffer]) -> None:
        self._hooks, self._loop, self._first, self._buffers = hooks, loop, first, buffers

    def carries(self, loop: Loop) -> bool:
        return self._hooks.carries(loop)

    def inside(self, loop: Loop, body: Stmt) -> Stmt:
        return self._hooks.inside(loop, body)

    def around(self, loop: Loop, stmt: Stmt) -> Stmt:
        stmt, is_its_loop = self._hooks.around(loop, stmt), loop.var is self._loop.var
        return block([self._first, stmt], self._buffers) if is_its_loop else stmt
