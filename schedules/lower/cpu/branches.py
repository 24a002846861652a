"""Tests that the branches around them have settled, and the code that they make dead.

A tile's versions for its edges start as copies of the whole tile. Each holds tests whose answers
the choice of that version has given, and versions of its own that can never be reached:

    if x >= 1 and x < 9:                           ->   if x >= 1 and x < 9:
        P[x] = X[x - 1]                                     P[x] = X[x - 1]
    else:                                               else:
        P[x] = X[x - 1] if x >= 1 and x < 9 else 0          P[x] = 0

A branch that is taken gives a fact for each of its conditions. One that is not taken says only that
they do not all hold. Once all but one of those are facts, the last is known to fail: the unit
propagation of a SAT solver. LLVM's jump threading finds some of this too, but only after the dead
code has been unrolled, written out and optimized.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from schedules.lower import ir
from schedules.lower.build import conjuncts, map_children, rewrite_values, when
from schedules.lower.ir import Stmt, Value
from schedules.state import LoopKind
from te.arith import Index
from te.lang.opcodes import Op


class _Known(NamedTuple):
    """None of the `facts` is negative. In each of the `denials`, some index is."""

    facts: Sequence[Index] = ()
    denials: Sequence[Sequence[Index]] = ()

    def shows(self, test: Index) -> bool:
        """Whether `test >= 0` is plain from one fact."""
        return any(x.variables <= test.variables and (test - x).low >= 0 for x in self.facts)

    def refutes(self, tests: Sequence[Index]) -> bool:
        """Whether they cannot all hold."""
        if any(self.shows(-1 - test) for test in tests):
            return True
        supposed = _Known([*self.facts, *tests])
        return any(all(map(supposed.shows, denial)) for denial in self.denials)

    def learning(self, facts: Sequence[Index] = (), denial: Sequence[Index] = ()) -> _Known:
        known = _Known([*self.facts, *facts])
        pending = [*self.denials, denial] if denial else self.denials
        left = [[x for x in tests if not known.shows(x)] for tests in pending]
        failing = [-1 - tests[0] for tests in left if len(tests) == 1]
        return _Known([*known.facts, *failing], [tests for tests in left if len(tests) > 1])


_NOTHING_KNOWN = _Known()


def prune_branches(stmt: Stmt, known: _Known = _NOTHING_KNOWN, in_lanes: bool = False) -> Stmt:
    """Drop each test of indices whose answer is plain from the `if` statements around it.

    Afterwards the versions of a tile hold little that cannot run. A test within a vector is a mask,
    which does not keep the other lanes from computing, so nothing is learned from it.
    """
    match stmt:
        case ir.Assign(targets, values) if any(known):
            return ir.Assign(targets, tuple(_settled(values, known)))
        case ir.If(condition, then, otherwise):
            [condition] = _settled([condition], known)
            if isinstance(condition, ir.Literal):
                return prune_branches(then if condition.number else otherwise, known, in_lanes)
            taken = skipped = known
            if not in_lanes:
                tests = _tests(condition)
                taken = known.learning(facts=tests)
                if all(isinstance(x, ir.Predicate) for x in conjuncts(condition)):
                    skipped = known.learning(denial=tests)
            then = prune_branches(then, taken, in_lanes)
            return when(condition, then, prune_branches(otherwise, skipped, in_lanes))
        case ir.For(kind=LoopKind.VECTORIZED):
            in_lanes = True
    return map_children(stmt, lambda child: prune_branches(child, known, in_lanes))


def _tests(condition: Value) -> list[Index]:
    """The indices that are not negative where it holds."""
    return list(dict.fromkeys(x.index for x in conjuncts(condition) if isinstance(x, ir.Predicate)))


def _settled(roots: Sequence[Value], known: _Known) -> list[Value]:
    answers: dict[Value, Value] = {}
    for value in ir.parts(roots):
        is_test = isinstance(value, ir.Predicate) or (
            isinstance(value, ir.Apply) and value.op is Op.AND and value.dtype == "bool"
        )
        if isinstance(value, ir.Predicate) and known.shows(value.index):
            answers[value] = ir.TRUE
        elif is_test and known.refutes(_tests(value)):
            answers[value] = ir.FALSE
    return rewrite_values(roots, lambda leaf: leaf, answers) if answers else list(roots)
