"""Index arithmetic: a canonical form, ranges, proofs and inverses. It knows nothing of tensors."""

from te.arith.clamps import unclamped
from te.arith.index import (
    ONE,
    ZERO,
    Atom,
    Compound,
    Div,
    Index,
    Max,
    Min,
    Mod,
    Product,
    Var,
    ceil_div,
    maximum,
    minimum,
    product,
    row_major,
    simplest_test,
    unravel,
)
from te.arith.invert import invert
from te.arith.prove import prove
from te.arith.span import Span, lowest, span, union

__all__ = [
    "ONE",
    "ZERO",
    "Atom",
    "Compound",
    "Div",
    "Index",
    "Max",
    "Min",
    "Mod",
    "Product",
    "Span",
    "Var",
    "ceil_div",
    "invert",
    "lowest",
    "maximum",
    "minimum",
    "product",
    "prove",
    "row_major",
    "simplest_test",
    "span",
    "unclamped",
    "union",
    "unravel",
]
