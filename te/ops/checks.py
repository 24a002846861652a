"""Checking what an operator is given. Each refusal says what a thing is, and what was expected."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

from te.errors import DeclarationError
from te.lang import Tensor, dtypes
from te.lang.indexing import as_extent


class ExtentMismatch(DeclarationError):
    """Two extents differ in form. A network's importer may yet make them equal."""

    def __init__(self, message: str, given: Any = 0, wanted: Any = 0) -> None:
        super().__init__(message)
        self.given, self.wanted = as_extent(given, "an extent"), as_extent(wanted, "an extent")


def expect(holds: object, subject: str, given: object, expected: object) -> None:
    if not holds:
        raise DeclarationError(f"{subject} is {given}, expected {expected}")


def called(role: str, tensor: Tensor) -> str:
    return role if tensor.name == role else f"{role} '{tensor.name}'"


def either(options: Collection[object]) -> str:
    *others, last = map(str, options)
    return f"{', '.join(others)} or {last}" if others else last


def expect_choice(name: str, value: object, options: Collection[str]) -> None:
    is_known = isinstance(value, str) and value in options
    expect(is_known, name, repr(value), either([repr(option) for option in options]))


def expect_dtype(role: str, tensor: Tensor, allowed: Collection[str] = dtypes.FLOATS) -> None:
    subject = f"the dtype of {called(role, tensor)}"
    expect(tensor.dtype in allowed, subject, tensor.dtype, either(allowed))


def expect_rank(role: str, tensor: Tensor, least: int, most: int | None = None) -> None:
    wanted = f"at least {least}" if most is None else either(range(least, most + 1))
    is_within = tensor.ndim >= least and (most is None or tensor.ndim <= most)
    expect(is_within, f"the rank of {called(role, tensor)}", tensor.ndim, wanted)


def expect_shape(role: str, tensor: Tensor, shape: Sequence[Any]) -> None:
    subject = f"the shape of {called(role, tensor)}"
    expect(tensor.ndim == len(shape), subject, tensor.shape, tuple(shape))
    for a, b in zip(tensor.shape, shape, strict=True):
        expect_equal(a, b, subject, tensor.shape, tuple(shape))


def expect_extent(subject: str, given: Any, wanted: Any, described: str | None = None) -> None:
    expect_equal(given, wanted, subject, given, described or wanted)


def expect_equal(a: Any, b: Any, subject: str, given: object, expected: object) -> None:
    """Every check that two extents are equal comes here."""
    if not same(a, b):
        raise ExtentMismatch(f"{subject} is {given}, expected {expected}", a, b)


def expect_at_least(subject: str, extent: Any, least: int) -> None:
    """A symbolic extent passes, since only a call can tell."""
    expect(not isinstance(extent, int) or extent >= least, subject, extent, f"{least} or more")


def same(a: Any, b: Any) -> bool:
    """Whether two extents are equal, whatever values their symbolic sizes take."""
    if type(a) is type(b) is int:
        return a == b
    return as_extent(a, "an extent") == as_extent(b, "an extent")


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def real(name: str, value: Any) -> float:
    expect(isinstance(value, Real), name, repr(value), "a number")
    return float(value)


def whole(name: str, value: Any) -> int:
    expect(is_whole(value) and value >= 1, name, repr(value), "a whole number, 1 or more")
    return int(value)


def per_axis(name: str, value: Any, count: int, least: int | None = 1) -> list[int]:
    """One whole number for all of `count` axes, or one for each."""
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    is_valid = all(is_whole(x) and (least is None or x >= least) for x in values)
    wanted = f"one whole number or {count}" + ("" if least is None else f", each {least} or more")
    expect(len(values) == count and is_valid, name, repr(value), wanted)
    return list(map(int, values))


def both_ends(name: str, value: Any, count: int, least: int | None = 0) -> list[tuple[int, int]]:
    """Amounts before and after each axis: as pairs, alike at both ends, or all befores first."""
    if isinstance(value, list | tuple):
        if len(value) == count and all(isinstance(pair, list | tuple) for pair in value):
            ends = [per_axis(f"a pair of {name}", pair, 2, least) for pair in value]
            return [(before, after) for before, after in ends]
        wanted = (
            f"one whole number, {count}, {2 * count} (all begins, then all ends) or {count} pairs"
        )
        expect(len(value) in (count, 2 * count), name, repr(value), wanted)
        flat = per_axis(name, value, len(value), least)
        return list(zip(flat[:count], flat[len(flat) - count :], strict=True))
    return [(amount, amount) for amount in per_axis(name, value, count, least)]


def axis_of(tensor: Tensor, axis: Any, name: str = "axis") -> int:
    """An axis that may count from the end, as one that does not."""
    rank = tensor.ndim
    wanted = f"from {-rank} to {rank - 1} for '{tensor.name}'" if rank else "none, for a scalar"
    expect(is_whole(axis) and -rank <= axis < rank, name, repr(axis), wanted)
    return int(axis % rank)


def distinct_axes(tensor: Tensor, axes: Any, name: str = "axes") -> list[int]:
    """One axis or several; None stands for all."""
    listed = range(tensor.ndim) if axes is None else axes if isinstance(axes, tuple) else [axes]
    found = [axis_of(tensor, axis, f"one of {name}") for axis in listed]
    expect(len(set(found)) == len(found), name, axes, "each axis at most once")
    return found
