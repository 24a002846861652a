"""Applying an operator to inputs whose extents are equal, but differ in form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from te.arith import ONE, ZERO, Index
from te.errors import DeclarationError
from te.lang.indexing import int_or_expr
from te.lang.tensor import Tensor
from te.ops.checks import ExtentMismatch
from te.ops.movement import window
from tuner.network.onnx.relations import Relations

Result = TypeVar("Result")


def fitted(apply: Callable[..., Result], arguments: Sequence[Any], relations: Relations) -> Result:
    """Each pair of extents that the operator takes for unequal becomes a relation."""
    tried: set[tuple[Index, Index]] = set()
    while True:
        try:
            return apply(*arguments)
        except DeclarationError as error:
            cause = error if isinstance(error, ExtentMismatch) else error.__cause__
            if not isinstance(cause, ExtentMismatch):
                raise
            a, b = _to_equate(cause.given, cause.wanted, relations)
            if {(a, b), (b, a)} & tried or not relations.may_be_equal(a, b):
                raise
            tried.add((a, b))
            relations.equate(a, b)
            present = {n for x in arguments if isinstance(x, Tensor) for n in x.extents}
            old, new = max((a, b), (b, a), key=lambda pair: (pair[0] in present, pair[0].nodes))
            arguments = [
                with_extent(x, old, new) if isinstance(x, Tensor) else x for x in arguments
            ]


def with_extent(x: Tensor, old: Index, new: Index) -> Tensor:
    """The same tensor, given that the two are equal."""
    for axis in (n for n, extent in enumerate(x.extents) if extent == old):
        x = window(x, axis, 0, int_or_expr(new))
    return x


def with_plain_extents(x: Tensor, relations: Relations) -> Tensor:
    """Operators add extents up as they come. What is known of the sizes may give a plainer form."""
    for extent in dict.fromkeys(n for n in x.extents if n.nodes > 1 + len(n.terms)):
        if (plain := relations.plainest(extent)).nodes < extent.nodes:
            x = with_extent(x, extent, plain)
    return x


def _to_equate(a: Index, b: Index, relations: Relations) -> tuple[Index, Index]:
    """An extent that is at most 1, as that of `x[:1]` is, is meant to be broadcast."""
    units = [x for x in (a, b) if x.terms and relations.holds(1 - x)]
    return (units[0], ONE) if units and ZERO not in (a, b) else (a, b)
