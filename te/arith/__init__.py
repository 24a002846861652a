"""Index arithmetic. It knows nothing of tensors.

`index` has the canonical form, on which the rest builds: `prove` shows an index not to be negative,
`intervals` bounds it while some loops run, `invert` solves an index map for its inputs,
`clamps` finds where a `min` or a `max` has no effect, and `equations` takes equal sizes apart.
"""

from te.arith.clamps import in_step, unclamped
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
from te.arith.intervals import Interval, each_side, interval, lowest, solved, union
from te.arith.invert import invert
from te.arith.numeric import as_data, evaluator, from_data
from te.arith.prove import prove

__all__ = [
    "ONE",
    "ZERO",
    "Atom",
    "Compound",
    "Div",
    "Index",
    "Interval",
    "Max",
    "Min",
    "Mod",
    "Product",
    "Var",
    "as_data",
    "ceil_div",
    "each_side",
    "evaluator",
    "from_data",
    "in_step",
    "interval",
    "invert",
    "lowest",
    "maximum",
    "minimum",
    "product",
    "prove",
    "row_major",
    "simplest_test",
    "solved",
    "unclamped",
    "union",
    "unravel",
]
