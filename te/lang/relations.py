"""Conditions on symbolic sizes, which are checked when the arrays arrive."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from te.arith import Div, Index, Var, minimum
from te.errors import ArgumentError

Named = tuple[str, Sequence[Index]]  # an array's name and its extents


class Relation(NamedTuple):
    """It holds where `slack` is not negative. `text` says it, and `origin` what needs it."""

    slack: Index
    text: str
    origin: str

    @staticmethod
    def equal(a: Index, b: Index, origin: str) -> Relation:
        return Relation(minimum(a - b, b - a), f"{spelled(a)} = {spelled(b)}", origin)

    @staticmethod
    def at_least_zero(slack: Index, origin: str) -> Relation:
        """`(h - 3) // 2 - 1` reads "h ≥ 5"."""
        rest = slack
        while len(rest.terms) == 1:
            [(atom, k)] = rest.terms.items()
            bound = rest.constant // abs(k)
            rest = (atom.index if k > 0 else -atom.index) + bound
            if not (isinstance(atom, Div) and (divisor := atom.operands[1].value)):
                break
            x = atom.operands[0]
            rest = x + bound * divisor if k > 0 else (bound + 1) * divisor - 1 - x
        more, less = rest.partition(lambda _, k: k > 0)
        if more.terms:
            return Relation(rest, f"{spelled(more)} ≥ {spelled(-less)}", origin)
        return Relation(rest, f"{spelled(less.constant - less)} ≤ {less.constant}", origin)

    def holds(self, sizes: Mapping[Var, int]) -> bool:
        return self.slack.at(sizes) >= 0

    def __str__(self) -> str:
        return f"{self.origin} needs {self.text}"


def spelled(index: Index) -> str:
    """A model may name a dimension "past + 1", which must not read as a sum."""
    return index.format(_quoted)


def check_relations(
    relations: Iterable[Relation], sizes: Mapping[Var, int], arrays: Iterable[Named] = ()
) -> None:
    """An exporter's name for a size may mean nothing, so the error says which axis has it."""
    if broken := next((x for x in relations if not x.holds(sizes)), None):
        places: dict[Index, str] = {}
        for name, extents in arrays:
            for axis, extent in enumerate(extents):
                places.setdefault(extent, f" (axis {axis} of '{name}')")
        used = [var for var in sizes if var in broken.slack.variables]
        given = (f"{_quoted(var)}={sizes[var]}{places.get(var.index, '')}" for var in used)
        raise ArgumentError(f"{broken}, but the inputs have {', '.join(given)}")


def _quoted(var: Var) -> str:
    return var.name if var.name.replace(".", "_").isidentifier() else repr(var.name)
