"""Shape profiles: the range of each symbolic size, and the value that it is tuned at."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from te.arith import Index, Var
from te.errors import ArgumentError, DeclarationError
from te.lang.expr import Size
from te.lang.relations import Relation
from te.lang.shapes import Sizes, size_variables, solve_sizes
from te.lang.tensor import Tensor

# The max of a network's size that no profile limits.
OPEN = 2**31 - 1
_LARGE = 512


class Range(NamedTuple):
    min: int
    opt: int
    max: int


class Profile(dict[Var, Range]):
    """A range for every size of a computation. A network's has the relations among them too."""

    relations: Sequence[Relation] = ()

    def at(self, opt: Sizes, relations: Sequence[Relation] = ()) -> Profile:
        """The same ranges, with another opt and these relations."""
        profile = Profile({var: x._replace(opt=opt[var]) for var, x in self.items()})
        profile.relations = relations
        return profile

    @property
    def opt(self) -> Sizes:
        return {var: bounds.opt for var, bounds in self.items()}

    @property
    def large(self) -> Sizes:
        """Sizes at which memory matters: lengths grow where they may, but not a batch of 1."""
        grown = {var: min(max(x.opt, _LARGE), x.max) for var, x in self.items() if x.opt > 1}
        return {**self.opt, **grown}

    def covers(self, sizes: Sizes) -> bool:
        return all(bounds.min <= sizes[var] <= bounds.max for var, bounds in self.items())

    def distance(self, sizes: Sizes) -> float:
        """How far the sizes are from those that were tuned, by their ratios."""
        return sum(abs(math.log((sizes[var] + 1) / (x.opt + 1))) for var, x in self.items())

    def range_of(self, extent: Index) -> Range:
        """An extent may fall as a size grows, as `n - m` does, so every corner is tried."""
        variables = list(extent.variables)
        corners = itertools.product(*((self[var].min, self[var].max) for var in variables))
        opt = extent.at(self.opt)
        values = [opt, *(extent.at(dict(zip(variables, x, strict=True))) for x in corners)]
        return Range(max(min(values), 0), opt, max(values))

    def interval(self, amount: Index) -> tuple[float, float]:
        """Bounds that hold between the corners too."""
        bounded = {var: Var(var.name, x.min, x.max).index for var, x in self.items()}
        ranged = amount.substitute(bounded)
        return ranged.low, ranged.high

    def __str__(self) -> str:
        return ", ".join(f"{x.min} ≤ {var.name} ≤ {x.max}" for var, x in self.items())


def nearest(profiles: Sequence[Profile], sizes: Sizes) -> int | None:
    """The position of the one that was tuned nearest to the sizes, among those that cover them."""
    covering = [n for n, profile in enumerate(profiles) if profile.covers(sizes)]
    return min(covering, key=lambda n: profiles[n].distance(sizes), default=None)


def checked_profile(
    given: object, variables: Sequence[Var], defaults: Mapping[Var, Range] | None = None
) -> Profile:
    """From sizes or their names to (min, opt, max), or from tensors to three such shapes."""
    if not isinstance(given, Mapping):
        raise DeclarationError(f"a profile maps each size to (min, opt, max), got {given!r}")
    found: dict[Var, Range] = {}
    for key, bounds in given.items():
        if isinstance(key, Tensor):
            ranges = _from_shapes(key, bounds)
        else:
            ranges = {_variable(key, variables): bounds}
        for var, numbers in ranges.items():
            if found.setdefault(var, checked := _checked_range(var, numbers)) != checked:
                raise DeclarationError(
                    f"the profile gives size '{var.name}' both {tuple(found[var])} and "
                    f"{tuple(checked)}"
                )
    found = {**(defaults or {}), **found}
    for var in variables:
        if var not in found:
            raise DeclarationError(f"the profile gives no (min, opt, max) for size '{var.name}'")
    return Profile({var: found[var] for var in variables})


def profile_of(inputs: Sequence[Tensor], given: Mapping[Any, Any]) -> Profile:
    """For the sizes of a network's inputs, which are open unless given. A key may name an input."""
    by_name = {tensor.name: tensor for tensor in inputs}
    keyed = {by_name.get(key, key) if isinstance(key, str) else key: x for key, x in given.items()}
    defaults: dict[Var, Range] = {}
    for tensor in inputs:
        for axis, extent in enumerate(tensor.extents):
            for var in extent.variables:
                defaults.setdefault(var, Range(0, typical_length(tensor, axis), OPEN))
    return checked_profile(keyed, size_variables(tensor.op for tensor in inputs), defaults)


def typical_length(tensor: Tensor, axis: int) -> int:
    """A guess at a symbolic axis of a network's input, for schedules to be chosen at."""
    others = [x for n, x in enumerate(tensor.extents) if n not in (0, axis) and x.terms]
    if tensor.ndim == 1:
        return 1024
    if axis == 0:  # a batch, or the rows of a table
        return 32 if tensor.ndim == 2 and not others else 1
    return 224 if tensor.ndim == 4 and others else 32 if tensor.ndim > 4 else 128


def _variable(key: object, variables: Sequence[Var]) -> Var:
    if isinstance(key, Size):
        matches: list[Var] = [var for var in variables if var is key.var]
    else:
        matches = [var for var in variables if isinstance(key, str) and var.name == key]
    if len(matches) != 1:
        raise DeclarationError(
            f"the profile names {key!r}, which is not exactly one of the symbolic sizes "
            f"{list(variables)}"
        )
    return matches[0]


def _checked_range(var: Var, bounds: Any) -> Range:
    is_triple = isinstance(bounds, list | tuple) and len(bounds) == 3
    if not (is_triple and all(isinstance(x, Integral) for x in bounds)) or not (
        0 <= bounds[0] <= bounds[1] <= bounds[2]
    ):
        raise DeclarationError(
            f"size '{var.name}' needs three whole numbers with 0 ≤ min ≤ opt ≤ max, got {bounds!r}"
        )
    return Range(*map(int, bounds))


def _from_shapes(tensor: Tensor, shapes: Any) -> dict[Var, tuple[int, ...]]:
    try:
        least, usual, most = (solve_sizes([(tensor.name, tensor.extents, x)]) for x in shapes)
    except ArgumentError as error:
        raise DeclarationError(f"in the profile, {error}") from None
    except (TypeError, ValueError):
        raise DeclarationError(
            f"the profile needs the min, opt and max shapes of '{tensor.name}', got {shapes!r}"
        ) from None
    return {var: (least[var], usual[var], most[var]) for var in usual}
