"""What a model needs of its symbolic dimensions, learned while it is imported.

Operators take two extents for equal only if their forms are. When one refuses, the model needs the
two to be equal anyway, so that is recorded, to be checked when the inputs arrive. The first of
these that applies then makes the forms equal:

    total = past + seq          a variable is eliminated: `total` becomes `past + seq`
    min(seq, 512) = seq         only one case of the clamp fits: `seq ≤ 512` becomes a fact
    2 * (h // 2) = h            only one remainder fits: `h` becomes `2 * (h // 2)`
    h // 4 = 56                 none: the operator's input is declared again with the other extent

After the first three the import starts again, with what it now knows. A model may have a name for
each dimension of each layer's cache, so after a few starts an attempt goes on to the end and learns
all that it can. Only the user's own variables ever appear, so a message can name them. The choice
among the four is a matter of how many inputs are accepted and how plain the formulas get: whatever
is assumed is checked.

PyTorch's `ShapeEnv` likewise turns equalities into replacements and the rest into guards.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from te.arith import ONE, ZERO, Atom, Div, Index, Mod, Var, maximum, prove
from te.arith.equations import (
    LONGEST_PERIOD,
    as_one_quotient,
    cancelled,
    cases,
    period,
    rebuilt,
    sides,
)
from te.errors import DeclarationError, ModelError, UnsupportedError
from te.lang.profiles import Profile
from te.lang.relations import Relation, spelled
from te.lang.shapes import Sizes
from tuner.network.hints import satisfying

_MOST_CASES, _MOST_FACTS = 64, 4
_HASTY_STARTS = 4


class Learned(Exception):
    """The import must start again. With a new fact, even nodes with the same inputs may change."""

    def __init__(self, is_fact: bool) -> None:
        self.is_fact = is_fact


def _refuse(relation: Relation) -> None:
    raise UnsupportedError(f"sizes that depend on data, with {relation.text}")


class Relations:
    """`place` names the node that is being imported.

    What cannot be checked on arrival goes to `check_later`, and nothing is learned from it. That is
    so if it has one of the `later_sizes`, or while the node `is_conditional` and may never run.
    """

    def __init__(self, profiles: Sequence[Profile] = ()) -> None:
        self.place = "the model"
        self.is_conditional = False
        self.check_later: Callable[[Relation], None] = _refuse
        self.later_sizes = Profile()
        self.values: dict[Var, Index] = {}
        self._given = list(profiles) or [Profile()]
        self._eliminations: dict[Var, Relation] = {}
        self._checks: dict[Index, Relation] = {}
        self._facts: list[Index] = []
        self._extents: dict[Index, None] = {}
        self._periods: dict[Var, int] = {}
        self._proofs: dict[Index, bool] = {}
        self._starts = 0
        self._is_outdated = False
        self._renamed: dict[Var, Index] = {}  # which this attempt's tensors still have

    @property
    def recorded(self) -> list[Relation]:
        checks = (x for x in self._checks.values() if x.slack.substitute(self.values).low < 0)
        return [*self._eliminations.values(), *checks]

    def profiles(self, given: Sequence[Profile]) -> list[Profile]:
        """With the relations, and an opt at which they hold."""
        recorded = self.recorded
        return [x.at(satisfying(x, recorded, self.values), recorded) for x in given]

    @contextmanager
    def within(self, is_conditional: bool) -> Iterator[None]:
        """While a subgraph of the node is imported."""
        around, self.is_conditional = (self.place, self.is_conditional), is_conditional
        try:
            yield
        finally:
            self.place, self.is_conditional = around

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Raises `Learned` at its end, if it has not done so at once."""
        self._starts, self._is_outdated, self._renamed = self._starts + 1, False, {}
        try:
            yield
        except (Learned, ModelError):
            if not self._is_outdated:
                raise
        if self._is_outdated:
            raise Learned(is_fact=True)

    def opt(self) -> Sizes:
        """The sizes that schedules are chosen for."""
        return satisfying(self._given[0], self.recorded, self.values) | self.later_sizes.opt

    def hint(self, index: Index) -> int:
        """Its value at the opt."""
        return index.at(self.opt())

    def holds(self, claim: Index, facts: Sequence[Index] = ()) -> bool:
        """Whether it is shown not to be negative, at any sizes that the model is run at."""
        claim = claim.substitute(self._renamed)
        if claim.low >= 0 or claim.high < 0:
            return claim.low >= 0
        if facts:
            return all(self._holds_in(x, claim, facts) for x in self._given)
        if claim not in self._proofs:
            self._proofs[claim] = all(self._holds_in(x, claim, ()) for x in self._given)
        return self._proofs[claim]

    def holds_unless_empty(self, claim: Index) -> bool:
        """Likewise, where no tensor so far has an extent of 0."""
        extents = (*(var.index for var in claim.variables), *self._extents)
        facts = [x - 1 for x in extents if x.variables <= claim.variables]
        return self._is_known_on_arrival(claim) and self.holds(claim, facts)

    def may_be_equal(self, a: Index, b: Index) -> bool:
        return not (self.holds(a - b - 1) or self.holds(b - a - 1))

    def settled(self, index: Index) -> Index:
        """Without a `min` or a `max` that always takes the same side, or a needless remainder."""

        def taken(atom: Atom) -> Index | None:
            if isinstance(atom, Div | Mod) and atom.operands[1].low < 1:
                # A formula cannot know what is known here.
                x, divisor = atom.operands[0], maximum(atom.operands[1], ONE)
                return x // divisor if isinstance(atom, Div) else x % divisor
            return next((x for x, lead in sides(atom) if self.holds(lead)), None)

        index = rebuilt(index, taken)
        if len(index.terms) > 1:
            return min(index, as_one_quotient(index), key=lambda x: x.nodes)
        return index

    def as_is_typical(self, index: Index) -> Index:
        """Each `min` and `max` is assumed to take the side that it takes at the opt."""

        def taken(atom: Atom) -> Index | None:
            for side, lead in sides(atom):
                if self._is_known_on_arrival(lead) and self.hint(lead) > 0:
                    self.assume(lead)
                    return side
            return None

        return self.settled(rebuilt(index, taken))

    def plainest(self, extent: Index) -> Index:
        """Also without clamps that make up for each other, as in a `roll`'s two parts."""
        extent = self.settled(extent)
        if sum(bool(sides(atom)) for atom in extent.terms) > 1:
            _, (x,) = next(cases([extent], self.holds))
            if self.holds(x - extent) and self.holds(extent - x):
                return x
        return extent

    def note(self, fact: Index) -> None:
        """Remember that it is not negative, which follows from what is known."""
        if fact.low < 0 and fact not in self._facts and self._is_known_on_arrival(fact):
            self._facts.append(fact)
            self._proofs = {claim: True for claim, holds in self._proofs.items() if holds}

    def assume(self, claim: Index, text: str = "") -> None:
        """From here on it is not negative."""
        if not self.holds(claim := claim.substitute(self._renamed)):
            relation = Relation.at_least_zero(claim, self.place)
            self._check(relation._replace(text=text or relation.text))
            self.note(relation.slack)
            self.note(claim)

    def expect_extent(self, extent: Index) -> None:
        """It is not negative. Where that cannot be checked on arrival, kernels see to it."""
        if extent.terms and self._is_known_on_arrival(extent):
            self._extents[extent] = None
            self.assume(extent)

    def equate(self, a: Index, b: Index) -> None:
        """Raises `Learned`; or returns, and leaves it to the caller to use one for the other."""
        a, b = (self.settled(x.substitute(self._renamed)) for x in (a, b))
        if a == b:
            return
        relation = Relation.equal(a, b, self.place)
        if not self.may_be_equal(a, b):
            raise DeclarationError(f"no sizes that are allowed have {relation.text}")
        if self._is_known_on_arrival(a - b):
            if self._eliminate_linear(a, b) or self._choose_case(a, b):
                self._is_outdated = True
                self.equate(a, b)
                return
            self._eliminate_periodic(relation)
        self._check(relation)

    def _is_known_on_arrival(self, index: Index) -> bool:
        return not self.is_conditional and index.variables <= self._given[0].keys()

    def _check(self, relation: Relation) -> None:
        if self._is_known_on_arrival(relation.slack):
            # A message should give the bound that counts: h ≥ 32, and not first h ≥ 2.
            kept = (x for x in self._checks.items() if not (x[0] - relation.slack).low > 0)
            self._checks = dict(kept)
            self._checks.setdefault(relation.slack, relation)
        else:
            self.check_later(relation)

    def _holds_in(self, profile: Profile, claim: Index, more: Sequence[Index]) -> bool:
        used = claim.variables.union(*(x.variables for x in more))
        # A proof that fails tries every fact, so few are given that bring in other sizes.
        others = [x for x in self._facts if x.variables & used and not x.variables <= used]
        facts = [*more, *(x for x in self._facts if x.variables <= used), *others[:_MOST_FACTS]]
        for var, bounds in profile.items():
            if (value := self.values.get(var, var.index)).variables & used:
                facts += [x for x in (value - bounds.min, bounds.max - value) if x.low < 0]
        return profile.interval(claim)[0] >= 0 or prove(claim, list(dict.fromkeys(facts)))

    def _eliminate_linear(self, a: Index, b: Index) -> bool:
        """Of the variables that it can be solved for, one that is a sum of others, or the last."""
        solutions = {}
        for gap in (a - b, cancelled(a - b, ZERO)[0]):
            for var in (var for var in self._given[0] if var in gap.variables):
                own = self.values.get(var, var.index)
                for value in (own - gap, own + gap):
                    if var not in value.variables:
                        solutions[var] = value
        if solutions:
            order = list(self._given[0])
            var = max(solutions, key=lambda x: (self.holds(solutions[x]), order.index(x)))
            if earlier := self._eliminations.get(var):  # that it is a multiple is still needed
                self._checks[earlier.slack] = earlier
            self._eliminations[var] = Relation.equal(var.index, solutions[var], self.place)
            self._replace(found := {var: solutions[var]})
            if self._starts <= _HASTY_STARTS or not isinstance(solutions[var].atom, Var):
                raise Learned(is_fact=False)
            self._renamed = {k: x.substitute(found) for k, x in self._renamed.items()} | found
        return bool(solutions)

    def _choose_case(self, a: Index, b: Index) -> bool:
        """Assume the sides of the clamps, if in all other cases a tensor is empty or misfits."""
        found = list(itertools.islice(cases([a, b], self.holds), _MOST_CASES + 1))
        if len(found) > _MOST_CASES or all(x == y for _, (x, y) in found):
            return False
        viable = []
        for leads, (x, y) in found:
            failures = [x - y - 1, y - x - 1, *([-x, -y] if ZERO not in (a, b) else [])]
            if not any(self.holds(claim, [lead - 1 for lead in leads]) for claim in failures):
                viable.append(leads)
        if len(viable) == 1 and (new := [x for x in viable[0] if not self.holds(x)]):
            for lead in new:
                self.assume(lead)
            if self._starts <= _HASTY_STARTS:
                raise Learned(is_fact=True)
            return True
        return False

    def _eliminate_periodic(self, relation: Relation) -> None:
        """Remainders are tried at large sizes, together with the relations that gave none."""
        variables = [var for var in self._given[0] if var in relation.slack.variables]
        earlier = (x.slack.substitute(self.values) for x in self._checks.values())
        slacks = [relation.slack]
        slacks += [x for x in earlier if x.variables <= set(variables) and x not in self._facts]
        periods = {var: math.lcm(*(period(x, var) for x in slacks)) for var in variables}
        if max(periods.values()) > LONGEST_PERIOD:
            return

        def fits(remainders: Sizes) -> bool:
            for turns in (37, 102):
                sizes = {
                    x: periods[x] * (turns + 6 * n) + remainders[x] for n, x in enumerate(variables)
                }
                if any(slack.at(sizes) < 0 for slack in slacks):
                    return False
            return True

        alike = (dict.fromkeys(variables, n) for n in range(max(periods.values())))
        if (base := next(filter(fits, alike), None)) is None:
            return
        values = {}
        for var, length in periods.items():
            found = [n for n in range(length) if fits(base | {var: n})]
            step = math.gcd(length, *(n - base[var] for n in found))
            rest, known = base[var] % step, self._periods.get(var, 1)
            if len(found) * step == length and step > known and step % known == 0:
                value = var.index // step * step + rest
                # This one must imply the one that it takes the place of.
                if self.values.get(var, var.index).substitute({var: value}) != value:
                    continue
                name = spelled(var.index)
                text = f"{name} % {step} = {rest}" if rest else f"{name} to be a multiple of {step}"
                exact = Relation.equal(var.index, value, self.place)
                self._eliminations[var], self._periods[var] = exact._replace(text=text), step
                values[var] = value
        if values:
            self._replace(values)
            raise Learned(is_fact=False)

    def _replace(self, values: dict[Var, Index]) -> None:
        self.values = {var: x.substitute(values) for var, x in self.values.items()} | values
        facts = (x.substitute(values) for x in self._facts)
        self._facts, self._proofs = [x for x in dict.fromkeys(facts) if x.low < 0], {}
