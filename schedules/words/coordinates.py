"""What indexes the words of a factor.

The axes that move it would do, but a convolution's image would then be stored once for each tap.
Its formula has `y` and `r` only as `y + r`, so that sum can be one coordinate. With `c` as the
depth, which is the axis that words are made along:

    X[n, c, 2 * y + r - 1] if 2 * y + r >= 1 else 0          coordinates n, c, and u for 2 * y + r
    X[n, 4 * (f // 8) + c, y]                                n, g for f // 8, c, y

Coordinates must vary independently, so any two that share an axis are replaced by their axes. They
come in the order of the dimensions that they index, so that words lie as their fields do.
Words of one field have no depth.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from te.arith import ZERO, Index, Product, Var, interval, maximum, product
from te.lang import dtypes
from te.lang.expr import Axis, AxisVar, Call, Const, Expr, converted, from_index, nodes, rewrite
from te.lang.indexing import difference, exact_index
from te.lang.tensor import Read
from te.walk import postorder


class Coordinates:
    """Those of a formula: sums of its axes if they may be `merged`, or else the axes themselves."""

    def __init__(self, formula: Expr, depth: Axis | None, merged: bool) -> None:
        self._formula, self._depth = formula, None if depth is None else depth.var
        self._indices = _indices_in(formula)
        found = [x for index in self._indices.values() for x in self._coordinates_in(index)]
        sums = {x for x in found if not merged or not _is_dense(x)}
        for a, b in itertools.combinations(dict.fromkeys(found), 2):
            if a.loop_variables & b.loop_variables:
                sums |= {a, b}
        apart = [y for x in found for y in (_variables(x) if x in sums else [x])]
        deep = [] if depth is None else [depth.var.index]
        self._all = list(dict.fromkeys([*apart, *deep]))
        self.depth = self._all.index(deep[0]) if deep else len(self._all)
        """The position of the depth among them, or else past their end."""
        bounds = [interval(x, x.loop_variables) for x in self._all]
        self._firsts = [x.first for x in bounds if x]
        self.extents = [maximum(x.width + 1, ZERO) for x in bounds if x]
        self.names = ["_".join(var.name for var in _in_order(x)) for x in self._all]

    @property
    def positions(self) -> list[Expr]:
        """Each coordinate, from 0, in terms of the formula's own axes."""
        return [_expression(x - first) for x, first in zip(self._all, self._firsts, strict=True)]

    def shape(self, depth: Index) -> list[Index]:
        """Their extents, with this one for the depth."""
        return [depth if n == self.depth else x for n, x in enumerate(self.extents)]

    def formula_at(self, positions: Sequence[Index]) -> Expr:
        """The formula, with each coordinate at a position."""
        values = {
            x: first + n for x, first, n in zip(self._all, self._firsts, positions, strict=True)
        }
        variables = {x.atom: value for x, value in values.items() if isinstance(x.atom, Var)}

        def moved(node: Expr, _: list[Expr]) -> Expr | None:
            if (index := self._indices.get(node)) is None:
                return None
            coordinate, scale = self._split(index)
            if coordinate in values:
                index = (index - coordinate * scale).substitute(variables) + values[
                    coordinate
                ] * scale
            else:
                index = index.substitute(variables)
            if isinstance(node, Call) and node.dtype == "bool":
                return node.with_operands([Const(0, dtypes.INDEX), _expression(index)])
            return converted(_expression(index), node.dtype)

        return rewrite([self._formula], moved)[0]

    def _coordinates_in(self, index: Index) -> list[Index]:
        """An axis that shares a division with the depth has to be a coordinate by itself."""
        deep, _ = index.partition(lambda atom, _: self._depth in atom.variables)
        coordinate, _ = self._split(index)
        return [*([coordinate] if coordinate.terms else []), *_variables(deep)]

    def _split(self, index: Index) -> tuple[Index, int]:
        """The part of an index that only other axes move: in its lowest terms, and their factor."""
        terms = {
            atom: k
            for atom, k in index.terms.items()
            if self._depth not in atom.variables and atom.index.loop_variables
        }
        scale = math.gcd(*terms.values()) * (-1 if sum(terms.values()) < 0 else 1)
        return Index({atom: k // scale for atom, k in terms.items()}), scale


def _indices_in(formula: Expr) -> dict[Expr, Index]:
    """Its largest parts that are arithmetic on axes, those of the read of most dimensions first.

    A comparison of two counts as their difference.
    """

    def index_of(node: Expr) -> Index | None:
        return None if node.reads_data else difference(node) or exact_index(node)

    reads = sorted(
        (x for x in nodes([formula]) if isinstance(x, Read)), key=lambda x: -x.tensor.ndim
    )
    parts = postorder([*reads, formula], lambda x: () if index_of(x) else x.operands)
    return {x: index for x in parts if not isinstance(x, Const) and (index := index_of(x))}


def _is_dense(coordinate: Index) -> bool:
    """Whether it has no more values to store than its axes have."""
    bounds = interval(coordinate, variables := coordinate.loop_variables)
    if bounds is None or any(isinstance(atom, Product) for atom in coordinate.terms):
        return False
    points = product(var.last - var.first + 1 for var in variables if var.last)
    return (bounds.width + 1 - points).low <= 0


def _in_order(index: Index) -> list[Var]:
    """Its axes, those with the longest steps first."""
    atoms = sorted(index.terms, key=lambda atom: -abs(index.terms[atom]))
    inner = postorder(atoms, lambda x: [y for z in getattr(x, "operands", ()) for y in z.terms])
    return [x for x in inner if isinstance(x, AxisVar)]


def _variables(index: Index) -> list[Index]:
    return [var.index for var in _in_order(index)]


def _expression(index: Index) -> Expr:
    return from_index(index, {x: x.axis for x in index.variables if isinstance(x, AxisVar)})
