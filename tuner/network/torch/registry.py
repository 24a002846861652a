"""The converter of each operator of ATen.

A converter takes a `Result`, and then every argument of the operator's schema, in order. Those that
only say how to allocate the result are left out. A symbolic integer arrives as an expression, and
any other symbolic number as a tensor of no dimensions.

It returns a tensor or several, and may put None for one that is not used. The importer converts
them to the dtypes that PyTorch gives. To leave a call to PyTorch, it raises a `TilewrightError`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

from te import ops
from te.errors import UnsupportedError
from te.lang import Tensor, dtypes
from tuner.network.graph.widening import widen

Function = TypeVar("Function", bound=Callable[..., Any])


class Result(NamedTuple):
    """What PyTorch says of a node: its first result, and the positions of those that are used.

    `seed` gives a tensor of two random integers, which are new at each run.
    """

    shape: tuple[Any, ...]
    dtype: str
    used: Collection[int]
    node: Any
    seed: Callable[[], Tensor]

    @property
    def working(self) -> str:
        """The dtype that it is computed in."""
        return "float32" if self.dtype in dtypes.HALVES else self.dtype


class Converter(NamedTuple):
    function: Callable[..., Any]
    widens: bool


# By names such as "add.Tensor" and "prims.iota.default", or "add" for all its overloads.
CONVERTERS: dict[str, Converter] = {}


def converts(*names: str, widens: bool = True) -> Callable[[Function], Function]:
    """If it `widens`, it is given float32 for 16-bit floats, in which PyTorch computes too."""

    def register(function: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(names, Converter(function, widens)))
        return function

    return register


def name_of(operator: Any) -> str:
    return str(operator).removeprefix("aten.")


def converter_of(operator: Any) -> Converter | None:
    name = name_of(operator)
    return CONVERTERS.get(name) or CONVERTERS.get(name.rpartition(".")[0])


def require(holds: object, lacking: str) -> None:
    if not holds:
        raise UnsupportedError(lacking)


def as_dtype(x: Tensor, dtype: str) -> Tensor:
    if x.dtype in dtypes.HALVES and dtype == "float32":
        return widen(x)
    return x if x.dtype == dtype else ops.cast(x, dtype)
