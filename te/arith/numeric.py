"""Indices as plain data and as plain Python, for those who store them or evaluate them often."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from te.arith.index import Atom, Compound, Div, Index, Max, Min, Mod, Product, Var

_KINDS: dict[str, type[Compound]] = {x.__name__.lower(): x for x in (Div, Mod, Min, Max, Product)}


def evaluator(indices: Sequence[Index]) -> Callable[[Mapping[Var, int]], list[int]]:
    """A function that gives the value of each index, far more quickly than `Index.at`.

    >>> n = Var("n")
    >>> evaluator([4 * n.index, (n.index + 1) // 2])({n: 5})
    [20, 3]
    """
    variables = list({var for index in indices for var in index.variables})
    names = {var: f"x{n}" for n, var in enumerate(variables)}
    body = ", ".join(index.format(names.__getitem__) for index in indices)
    function = eval(f"lambda {', '.join(names.values())}: [{body}]")

    def values(sizes: Mapping[Var, int]) -> list[int]:
        try:
            return list(function(*[sizes[var] for var in variables]))
        except ZeroDivisionError:  # which is 0 for an index
            return [index.at(sizes) for index in indices]

    return values


def as_data(index: Index, variables: Sequence[Var]) -> Any:
    """For JSON: a number, or the constant followed by a coefficient and an atom for each term.

    >>> n = Var("n")
    >>> as_data(4 * n.index + n.index // 2 + 1, [n])
    [1, [4, 0], [1, ['div', [0, [1, 0]], 2]]]
    """

    def atom(x: Atom) -> Any:
        if isinstance(x, Var):
            return variables.index(x)
        assert isinstance(x, Compound)
        return [type(x).__name__.lower(), *(as_data(y, variables) for y in x.operands)]

    terms = [[coefficient, atom(x)] for x, coefficient in index.terms.items()]
    return [index.constant, *terms] if terms else index.constant


def from_data(data: Any, variables: Sequence[Var]) -> Index:
    """The inverse of `as_data`."""

    def atom(x: Any) -> Index:
        if isinstance(x, int):
            return variables[x].index
        return _KINDS[x[0]].apply(*(from_data(y, variables) for y in x[1:]))

    if isinstance(data, int):
        return Index.of(data)
    constant, *terms = data
    return sum((atom(x) * int(coefficient) for coefficient, x in terms), Index.of(int(constant)))
