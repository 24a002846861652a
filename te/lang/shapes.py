"""Checking users' arrays against tensors, and binding symbolic sizes from them.

Each symbolic extent and its real length are an equation. Those that are linear in one unknown size
are solved in turn, and then all are checked: `(n + m, 2 * n + 1)` given `(5, 7)` has n = 3, m = 2.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from te.arith import Index, Var
from te.errors import ArgumentError
from te.lang import dtypes
from te.lang.dlpack import from_dlpack, is_foreign_tensor
from te.lang.dtypes import Array
from te.lang.expr import Size, from_index, nodes
from te.lang.tensor import ComputeOp, Operation

Sizes = dict[Var, int]


def as_array(value: Any, name: str, dtype: str) -> Array:
    """A NumPy view of an array or a DLPack tensor. Python numbers and lists are converted."""
    if isinstance(value, np.ndarray | np.generic):
        if hasattr(value, "mask"):
            raise ArgumentError(f"'{name}' is a masked array; say what to use with .filled(...)")
        return np.asarray(value)
    try:
        if is_foreign_tensor(value):
            return from_dlpack(value)
        array = np.asarray(value, dtypes.to_numpy(dtype) if _is_literal_of(dtype, value) else None)
    except (BufferError, RuntimeError, ValueError, OverflowError) as error:
        raise ArgumentError(f"'{name}' cannot be read as an array on the CPU: {error}") from None
    if array.dtype == object:
        raise ArgumentError(f"'{name}' must be an array, got {type(value).__name__}")
    return array


def _is_literal_of(dtype: str, value: object) -> bool:
    """Whether it is Python numbers, or lists of them, of a kind that `dtype` holds."""
    kind = bool if dtype == "bool" else Real if dtype in dtypes.FLOATS else Integral
    is_literal = isinstance(value, int | float | list | tuple)
    return is_literal and all(isinstance(x, kind) for x in np.array(value, object).flat)


def check_array(array: Array, name: str, dtype: str, shape: tuple[int, ...]) -> None:
    if array.dtype.name != dtype:
        raise ArgumentError(
            f"'{name}' is {array.dtype.name}, expected {dtype}; convert it with .astype('{dtype}')"
        )
    if array.shape != shape:
        raise ArgumentError(f"'{name}' has shape {array.shape}, expected {shape}")


def concrete_shape(extents: Sequence[Index], sizes: Sizes) -> tuple[int, ...]:
    return tuple([x.at(sizes) if x.terms else x.constant for x in extents])


def size_variables(ops: Iterable[Operation]) -> list[Var]:
    """The symbolic sizes that these operations mention, in an order that ignores their names."""
    found: dict[Var, None] = {}
    for op in ops:
        formulas = [x for tensor in op.outputs for x in tensor.shape if not isinstance(x, int)]
        if isinstance(op, ComputeOp):
            formulas += op.body
        formulas += [from_index(x) for axis in op.reduce_axis for x in (axis.start, axis.extent)]
        found |= {node.var: None for node in nodes(formulas) if isinstance(node, Size)}
    return list(found)


def solve_sizes(arrays: Sequence[tuple[str, Sequence[Index], Sequence[int]]]) -> Sizes:
    """The sizes that follow from each array's name, declared extents and real shape."""
    # A decoder has dozens of arrays that are alike.
    distinct: dict[tuple[Sequence[Index], Sequence[int]], str] = {}
    for name, extents, shape in arrays:
        distinct.setdefault((tuple(extents), tuple(shape)), name)
    arrays = [(name, *key) for key, name in distinct.items()]
    equations = []
    for name, extents, shape in arrays:
        if len(extents) != len(shape):
            raise ArgumentError(f"'{name}' has shape {tuple(shape)}, expected {tuple(extents)}")
        equations += [pair for pair in zip(extents, shape, strict=True) if pair[0].terms]
    sizes: Sizes = {}
    for extent, length in equations:
        if isinstance(atom := extent.atom, Var):
            sizes.setdefault(atom, length)
    while equations := [x for x in equations if not x[0].variables <= sizes.keys()]:
        known = {var: Index.of(value) for var, value in sizes.items()}
        for extent, length in equations:
            rest = extent.substitute(known)
            if len(rest.variables) == 1 and (
                step := rest.stride(var := next(iter(rest.variables)))
            ):
                # A length that no size gives is reported below.
                sizes[var] = max(0, (length - rest.constant) // step)
                break
        else:
            break
    for name, extents, shape in arrays:
        if all(extent.variables <= sizes.keys() for extent in extents):
            _check_shape(name, extents, tuple(shape), sizes)
    return sizes


def _check_shape(name: str, extents: Sequence[Index], shape: tuple[int, ...], sizes: Sizes) -> None:
    if shape != (expected := concrete_shape(extents, sizes)):
        used = {var: n for var, n in sizes.items() if any(var in x.variables for x in extents)}
        why = f": that is {tuple(extents)} with {listed_sizes(used)}" if used else ""
        raise ArgumentError(f"'{name}' has shape {shape}, expected {expected}{why}")


def listed_sizes(sizes: Sizes) -> str:
    return ", ".join(f"{var.name}={value}" for var, value in sizes.items())


def check_sizes(sizes: Sizes, needed: Iterable[Var], extents: Iterable[tuple[str, Index]]) -> None:
    """Every size is bound, and no tensor, given by name and extent, has a negative length."""
    for var in needed:
        if var not in sizes:
            raise ArgumentError(
                f"size '{var.name}' does not follow from the arrays that were given"
            )
    for name, extent in extents:
        if (length := extent.at(sizes)) < 0:
            raise ArgumentError(
                f"with {listed_sizes(sizes)}, extent {extent} of '{name}' would be {length}"
            )


def doubtful_extents(ops: Iterable[Operation]) -> list[tuple[str, Index]]:
    """Extents such as `n - 2`, which are negative for some sizes."""
    return [(op.name, x) for op in ops for t in op.outputs for x in t.extents if x.low < 0]


def bind_sizes(
    arrays: Sequence[tuple[str, Sequence[Index], Sequence[int]]], ops: Sequence[Operation]
) -> Sizes:
    sizes = solve_sizes(arrays)
    check_sizes(sizes, size_variables(ops), doubtful_extents(ops))
    return sizes
