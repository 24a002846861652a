"""Tools for an equation between symbolic sizes: common factors, cases and periods.

>>> from te.arith import Var, minimum
>>> b, n = Var("b").index, Var("n").index
>>> cancelled(6 * b * n, 8 * b)
(3 * n, 4)

An index with `min` or `max` is plain in each of a few cases, and one with `//` or `%` repeats:

>>> for leads, (x,) in cases([minimum(n, Index.of(8))], lambda claim, facts: False):
...     print(x, "if", *leads, "> 0")
n if 8 - n > 0
8 if n - 8 > 0
>>> period(n // 2 - 2 * (n // 4), n.atom)
4
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

from te.arith.index import ONE, Atom, Compound, Div, Index, Max, Min, Mod, Var, maximum, product

LONGEST_PERIOD = 4096  # that is tried step by step

# Whether a claim is not negative, given some more facts.
Prover = Callable[[Index, Sequence[Index]], bool]


def cancelled(a: Index, b: Index) -> tuple[Index, Index]:
    """Both without the factor that all their terms share."""
    terms = [(Counter(atom.factors), k) for x in (a, b) for atom, k in x.terms.items()]
    terms += [(Counter(), x.constant) for x in (a, b) if x.constant]
    if not terms:
        return a, b
    shared = functools.reduce(operator.and_, (factors for factors, _ in terms))
    factor = product(shared.elements()) * math.gcd(*(k for _, k in terms))
    return a // factor, b // factor


def quotient(x: Index, divisor: Index) -> Index:
    """`x // divisor` wherever a symbolic divisor is positive, in a form that is safe elsewhere."""
    if (whole := x // divisor) * divisor == x or not divisor.terms:
        return whole
    x, divisor = cancelled(x, divisor)
    return x // (maximum(divisor, ONE) if divisor.terms else divisor)


def rebuilt(index: Index, change: Callable[[Atom], Index | None]) -> Index:
    """With atoms replaced, from the inside out. None keeps one."""

    def of_atom(atom: Atom) -> Index:
        if isinstance(atom, Compound):
            operands = tuple(rebuilt(x, change) for x in atom.operands)
            if operands != atom.operands:
                return rebuilt(type(atom).apply(*operands), change)
        return change(atom) or atom.index

    return sum((of_atom(atom) * k for atom, k in index.terms.items()), Index.of(index.constant))


def sides(atom: Atom) -> list[tuple[Index, Index]]:
    """Each operand of a `min` or a `max`, with what is not negative where it is the one taken."""
    if not isinstance(atom, Min | Max):
        return []
    a, b = atom.operands
    lead = b - a if isinstance(atom, Min) else a - b
    return [(a, lead), (b, -lead)]


def cases(
    indices: Sequence[Index], holds: Prover, leads: Sequence[Index] = ()
) -> Iterator[tuple[Sequence[Index], Sequence[Index]]]:
    """The indices without `min` and `max`, as they are where some others are all positive.

    They are the same where those are 0, but a case that only ties allow is left out.
    """
    atom = next((atom for x in indices for atom in _inside_out(x) if sides(atom)), None)
    if atom is None:
        yield leads, indices
        return
    facts = [x - 1 for x in leads]
    possible = [(x, lead) for x, lead in sides(atom) if not holds(-lead, facts)]
    for taken, lead in possible or sides(atom)[:1]:
        plain = [rebuilt(x, {atom: taken}.get) for x in indices]
        yield from cases(plain, holds, [*leads, lead] if len(possible) > 1 else leads)


def period(index: Index, var: Var) -> int:
    """After this many steps of `var`, each division by a constant has the same remainder again."""
    periods = [1]
    for atom in index.terms:
        if isinstance(atom, Compound) and var in atom.variables:
            divisor = isinstance(atom, Div | Mod) and atom.operands[1].value
            periods += [period(x, var) * (divisor or 1) for x in atom.operands]
    return math.lcm(*periods)


def as_one_quotient(index: Index) -> Index:
    """`k * ((a * n + b) // d) + c`, if an index in just one size is that.

    >>> n = Var("n").index
    >>> as_one_quotient(n + (-n) % 4), as_one_quotient(n - n // 2)
    (4 * ((n + 3) // 4), (n + 1) // 2)
    """
    compounds = [atom for atom in _inside_out(index) if isinstance(atom, Compound)]
    repeats = all(isinstance(x, Div | Mod) and x.operands[1].value for x in compounds)
    if not (compounds and repeats and len(index.variables) == 1):
        return index
    [var] = index.variables
    if (length := period(index, var)) > LONGEST_PERIOD:
        return index
    # Both forms rise by as much in each period, so they are equal if they are so in the first.
    values = [index.at({var: n}) for n in range(length + 1)]
    step = math.gcd(*(x - values[0] for x in values)) or 1
    counts = [(x - values[0]) // step for x in values]
    slope, divisor = Fraction(counts[-1], length).as_integer_ratio()
    offset = max(count * divisor - slope * n for n, count in enumerate(counts))
    if offset >= divisor + min(count * divisor - slope * n for n, count in enumerate(counts)):
        return index
    return (var.index * slope + offset) // divisor * step + values[0]


def _inside_out(index: Index) -> Iterator[Atom]:
    for atom in index.terms:
        for operand in atom.operands if isinstance(atom, Compound) else ():
            yield from _inside_out(operand)
        yield atom
