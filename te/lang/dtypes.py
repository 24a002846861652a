"""Element types. A dtype is named by a string, and means what it means in NumPy."""

import functools
from typing import Any

import numpy as np
import numpy.typing as npt

from te.errors import DeclarationError

Array = npt.NDArray[Any]

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = SIGNED + UNSIGNED
ALL = ("bool", *INTEGERS, *FLOATS)
INDEX = "int64"
# As frameworks abbreviate them. Integers get none, since NumPy's "i8" is eight bytes.
_SHORT = {"bf16": "bfloat16"} | {f"{x}{n}": f"float{n}" for x in ("fp", "f") for n in (16, 32, 64)}


@functools.cache
def to_numpy(dtype: str) -> np.dtype[Any]:
    """NumPy's dtype of this name: always the same object, so that kernels may compare addresses."""
    if dtype == "bfloat16":
        # This teaches NumPy the name. It takes over a second, which other dtypes should not cost.
        import ml_dtypes  # noqa: F401
    return np.dtype(dtype)


def canonical(dtype: npt.DTypeLike) -> str:
    """The name of a dtype given in any way that NumPy accepts, or as "fp16" or "bf16"."""
    if type(dtype) is str and dtype in ALL and dtype != "bfloat16":  # NumPy is slow to name one
        return dtype
    try:
        known = to_numpy(_SHORT.get(dtype.lower(), dtype)) if isinstance(dtype, str) else dtype
        name = None if known is None else np.dtype(known).name
    except (TypeError, ValueError, SyntaxError):
        name = None
    if name is None or name not in ALL:
        raise DeclarationError(f"dtype {dtype!r} is not supported; use one of {', '.join(ALL)}")
    return name


def size_of(dtype: str) -> int:
    """Bytes per element."""
    return to_numpy(dtype).itemsize


def integer_range(dtype: str) -> tuple[int, int]:
    """The least and the greatest value of an integer dtype, or of bool."""
    if dtype == "bool":
        return 0, 1
    bits = 8 * size_of(dtype)
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if dtype in SIGNED else (0, (1 << bits) - 1)


def float_limits(dtype: str) -> Any:
    """`np.finfo`, for bfloat16 too."""
    if dtype != "bfloat16":
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def extremes(dtype: str) -> tuple[float, float]:
    """The identities of max and min."""
    return (-np.inf, np.inf) if dtype in FLOATS else integer_range(dtype)


def accumulator(dtype: str) -> str:
    """The dtype in which a sum of `dtype` is accumulated."""
    return "float32" if dtype in HALVES else dtype
