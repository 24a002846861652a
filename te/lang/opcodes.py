"""The elementwise operations, and NumPy's names for them."""

import enum
import operator
from collections.abc import Callable
from typing import Any


class Op(enum.Enum):
    """An elementwise operation. The value is the name of the NumPy function that defines it."""

    __hash__ = object.__hash__  # an enum's own is slow, and passes look operations up all the time

    ADD = "add"
    SUB = "subtract"
    MUL = "multiply"
    DIV = "divide"
    FLOORDIV = "floor_divide"
    MOD = "remainder"
    FMOD = "fmod"
    POW = "power"
    NEG = "negative"
    ABS = "absolute"
    MAX = "maximum"
    MIN = "minimum"
    LT = "less"
    LE = "less_equal"
    EQ = "equal"
    NE = "not_equal"
    AND = "bitwise_and"
    OR = "bitwise_or"
    XOR = "bitwise_xor"
    NOT = "invert"
    SHL = "left_shift"
    SHR = "right_shift"
    EXP = "exp"
    LOG = "log"
    SQRT = "sqrt"
    TANH = "tanh"
    SIN = "sin"
    COS = "cos"
    TAN = "tan"
    SINH = "sinh"
    COSH = "cosh"
    ASIN = "arcsin"
    ACOS = "arccos"
    ATAN = "arctan"
    ATAN2 = "arctan2"
    ASINH = "arcsinh"
    ACOSH = "arccosh"
    ATANH = "arctanh"
    EXP2 = "exp2"
    EXPM1 = "expm1"
    LOG2 = "log2"
    LOG10 = "log10"
    LOG1P = "log1p"
    FLOOR = "floor"
    CEIL = "ceil"
    TRUNC = "trunc"
    ROUND = "rint"
    ISNAN = "isnan"
    SELECT = "where"
    # NumPy has no function by these names.
    ERF = "erf"
    SIGMOID = "sigmoid"
    POPCOUNT = "popcount"
    CAST = "cast"
    VIEW = "view"
    # Only a schedule writes these; see `schedules.words`.
    WORD = "word"
    DOT_U8_S8 = "dot_u8_s8"
    DOT_U7_S8 = "dot_u7_s8"
    DOT_S8 = "dot_s8"
    DOT_U8 = "dot_u8"
    DOT_S16 = "dot_s16"
    DOT_BF16 = "dot_bf16"


COMPARISONS = frozenset({Op.LT, Op.LE, Op.EQ, Op.NE})
TRANSCENDENTALS = frozenset(
    {Op.EXP, Op.EXP2, Op.EXPM1, Op.LOG, Op.LOG2, Op.LOG10, Op.LOG1P, Op.POW, Op.ERF, Op.SIGMOID}
    | {Op.SIN, Op.COS, Op.TAN, Op.ASIN, Op.ACOS, Op.ATAN, Op.ATAN2}
    | {Op.SINH, Op.COSH, Op.TANH, Op.ASINH, Op.ACOSH, Op.ATANH}
)

# NumPy's names for Python's binary operators.
PYTHON_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "power": operator.pow,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": lambda a, b: b == a,  # mirrored, as Python does with its own numbers
    "not_equal": lambda a, b: b != a,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
}
# What to write for NumPy's other functions.
IN_PLACE_OF = {
    **{
        op.value: f"te.{op.name.lower()}"
        for op in (*TRANSCENDENTALS, Op.SQRT, Op.ABS, Op.MAX, Op.MIN, Op.FMOD, Op.ISNAN)
    },
    **{
        name: f"te.{name}"
        for name in "floor ceil trunc round sign isinf isfinite where clip sum max min".split()  # noqa: SIM905
    },
    "rint": "te.round",
    "logical_and": "te.all",
    "logical_or": "te.any",
}
