"""Merging equal expressions, so that writing one twice is the same as naming it.

    (A[i] - B[i]) * (A[i] - B[i])   ->   d * d, with one node for d = A[i] - B[i]

Whatever counts reads or operations afterwards sees each once. This is hash-consing, or a compiler's
value numbering. Operands keep their order, so the formula prints and serializes as it was written.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from te.lang.expr import TRUE, Call, Const, Expr, over, rewrite
from te.lang.tensor import Read


def merged(roots: Sequence[Expr]) -> list[Expr]:
    """The same formulas, in which no two literals, reads or operations are equal."""
    first: dict[Hashable, Expr] = {_label(TRUE, []): TRUE}

    def shared(node: Expr, operands: list[Expr]) -> Expr:
        if (label := _label(node, operands)) not in first:
            first[label] = over(node, operands)
        return first[label]

    return rewrite(roots, shared)


def _label(node: Expr, operands: Sequence[Expr]) -> Hashable:
    """Equal for nodes that are equal, given operands that are merged already."""
    match node:
        case Const():
            return node.dtype, repr(node.value)  # which tells 0.0 from -0.0
        case Call():
            return node.op, node.dtype, node.fuses, *map(id, operands)
        case Read():
            return id(node.tensor), node.safety, node.deferred, *map(id, operands)
    return id(node)
