"""Tensor expressions: say what to compute, as a formula.

A tensor is an input, a constant, or a formula that gives each element from its indices. Nothing is
computed until it is evaluated, or built into a kernel. The names in `__all__` are the public
interface; the submodules are private.

Examples:
    >>> A = te.placeholder((2, 3), name="A")
    >>> r = te.reduce_axis((0, 3), name="r")
    >>> S = te.compute((2,), lambda i: te.sum(A[i, r], axis=r), name="S")
    >>> te.evaluate(S, {A: [[1, 2, 3], [4, 5, 6]]}).tolist()
    [6.0, 15.0]
"""

from te import lang, ops
from te.autodiff import gradient
from te.errors import (
    ArgumentError,
    DeclarationError,
    DtypeWarning,
    OperatorError,
    OutOfBoundsError,
    TilewrightError,
)
from te.evaluator import evaluate
from te.lang import *  # noqa: F403
from te.operator.definition import Descriptor, Tactic
from te.operator.operator import Operator
from te.operator.realize import with_tactics
from te.version import __version__

__all__ = [
    "ArgumentError",
    "DeclarationError",
    "Descriptor",
    "DtypeWarning",
    "Operator",
    "OperatorError",
    "OutOfBoundsError",
    "Tactic",
    "TilewrightError",
    "__version__",
    "evaluate",
    "gradient",
    "ops",
    "with_tactics",
]
__all__ += lang.__all__
