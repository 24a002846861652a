"""Proofs that an index is not negative: a bounded search that eliminates one atom at a time.

A step puts a bound in place of an atom, taken from a fact or from what the atom is, and so gives a
claim that implies the last one. It ends when a claim's range shows it. For `n - 1 - i // 2 >= 0`,
with `i` from 0 to `2 * n - 1`:

    n - 1 - i // 2    ->    2 * n - 1 - i    ->    0

>>> from te.arith import Var
>>> n = Var("n").index
>>> i = Var("i", 0, 2 * n - 1).index
>>> prove(n - 1 - i // 2), prove(n - 1 - i), prove(n - 1 - i, facts=[n - 2 - i])
(True, False, True)

This is Fourier-Motzkin elimination, led by one goal, with each inequality tightened to integers as
in Pugh, "The Omega Test" (1991). Unlike that test it is incomplete, and gives up after a few
hundred steps: every tuning trial is a compilation, and a failed proof only leaves a guard or a
check in the code.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from te.arith.index import Atom, Div, Index, Max, Min, Mod, Product, product

_MAX_STEPS = 400
_MAX_DEPTH = 24


def prove(claim: Index, facts: Sequence[Index] = ()) -> bool:
    """Whether `claim >= 0` follows from `fact >= 0` for each fact. False means "not shown"."""
    return claim.low >= 0 or _Search(facts).holds(claim, _MAX_DEPTH)


class _Search:
    def __init__(self, facts: Sequence[Index]) -> None:
        self.facts = list(map(_lowest_terms, facts))
        self.steps = 0
        self.tried: set[Index] = set()
        self.proved: set[Index] = set()

    def holds(self, claim: Index, depth: int) -> bool:
        if claim.low >= 0 or any((claim - fact).low >= 0 for fact in self.facts):
            return True
        if claim in self.tried or claim.high < 0 or not depth or self.steps > _MAX_STEPS:
            return claim in self.proved
        self.tried.add(claim)
        self.steps += 1
        # Sizes go last, and compounds first: the bounds of an atom bring in simpler ones.
        for atom in sorted(claim.terms, key=lambda a: (not a.index.loop_variables, -a.nodes)):
            for goals in self._sufficient(claim, atom):
                if all(self.holds(_lowest_terms(goal), depth - 1) for goal in goals):
                    self.proved.add(claim)
                    return True
        return False

    def _sufficient(self, claim: Index, atom: Atom) -> Iterator[list[Index]]:
        """Sets of claims without `atom`, each of which implies `claim`."""
        k = claim.terms[atom]
        rest = claim.without(atom)
        for fact in self.facts:
            if (j := fact.terms.get(atom, 0)) * k > 0:
                yield [claim * abs(j) - fact * abs(k)]
        if end := atom.end(upper=k < 0):
            yield [rest + end * k]
        match atom:
            case Div((x, d)):
                # x - d + 1 <= d * (x // d) <= x
                if k == 1:
                    yield [rest * d + x]
                elif k == -1:
                    yield [(rest + 1) * d - 1 - x]
                else:
                    yield [rest * d + (x - d + 1 if k > 0 else x) * k]
                if k > 0:
                    yield [x, rest]
            case Mod((x, _)) if k < 0:
                yield [x, rest + x * k]
            case Min(operands) | Max(operands):
                goals = [rest + operand * k for operand in operands]
                needs_all = isinstance(atom, Min) == (k > 0)
                yield from [goals] if needs_all else ([goal] for goal in goals)
            case Product(factors):
                for n, factor in enumerate(factors):
                    others = product([*factors[:n], *factors[n + 1 :]])
                    if others.low >= 0 and factor.atom and (end := factor.atom.end(upper=k < 0)):
                        yield [rest + end * others * k]


def _lowest_terms(claim: Index) -> Index:
    """`4*i - 1 >= 0` is `i - 1 >= 0`: rounding down loses nothing among integers."""
    return claim // divisor if (divisor := math.gcd(*claim.terms.values())) > 1 else claim
