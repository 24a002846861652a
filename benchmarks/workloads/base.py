"""One job, stated once for each contender."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from benchmarks.lazy import te
from benchmarks.method import TOLERANCE, Array, Call, aligned_empty

Forms = dict[str, Call]
"""The ways in which one library can do a job, by name. All are timed and the fastest counts."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One job. Each function takes the inputs, then the constants, as its own kind of tensor.

    A library may repack constants before it returns its forms, but never inputs.
    """

    inputs: dict[str, Array]
    constants: dict[str, Array] = field(default_factory=dict)
    formula: Callable[..., te.Tensor]
    numpy: Callable[..., Forms] | None = None
    pytorch: Callable[..., Forms] | None = None
    scipy: Callable[..., Forms] | None = None
    opencv: Callable[..., Forms] | None = None
    c: str | None = None
    """The source of a function `run`, which takes the address of each array and of the result."""
    onnx: dict[str, str] = field(default_factory=dict)
    """Equivalent graphs by name: nodes in ONNX's text syntax, which end by defining `y`."""
    not_for_openvino: tuple[str, ...] = ()
    reference: Callable[..., Array] | None = None
    """Needed only where NumPy is not a contender."""
    flops: int | None = None
    """Given only where multiply-adds set the pace."""
    result: str | None = None
    """The result's dtype, if it is not the first input's."""
    tolerance: float = TOLERANCE
    """For floats, as a share of the largest result."""
    in_place: bool = False
    """Whether every contender writes the result over the first input."""

    @property
    def arrays(self) -> list[Array]:
        return [*self.inputs.values(), *self.constants.values()]

    @property
    def dtype(self) -> str:
        """Of the result."""
        return self.result or str(self.arrays[0].dtype)

    def declared(self) -> list[te.Tensor]:
        """The arguments of our kernel."""
        inputs = [
            te.placeholder(x.shape, x.dtype.name, name.upper()) for name, x in self.inputs.items()
        ]
        constants = [te.constant(x, name=name.upper()) for name, x in self.constants.items()]
        return [*inputs, self.formula(*inputs, *constants)]

    def expected(self) -> Array:
        """The answer, computed by NumPy in float64."""
        arrays = [array.astype(np.float64) for array in self.arrays]
        if self.reference:
            return self.reference(*arrays)
        assert self.numpy
        return np.asarray(next(iter(self.numpy(*arrays).values()))())


def normal(*shape: int, fan_in: int = 1) -> Array:
    """Random values, scaled so that a sum of `fan_in` products does not drown its bias."""
    array = aligned_empty(shape)
    _random.standard_normal(dtype=np.float32, out=array)
    array *= fan_in**-0.5
    return array


def uniform(*shape: int, dtype: str) -> Array:
    """Random integers over the whole range of their dtype, but for an asymmetric minimum."""
    array, limits = aligned_empty(shape, dtype), np.iinfo(dtype)
    array[...] = _random.integers(max(limits.min, -limits.max), limits.max + 1, shape)
    return array


def ints(**lists: list[int]) -> str:
    """ONNX nodes that name lists of integers."""
    return " ".join(f"{name} = Constant<value_ints={value}>()" for name, value in lists.items())


_random = np.random.default_rng(0)
