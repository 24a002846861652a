"""A function, for each value of its arguments that are not arrays.

f(x, [y, z], axis=1)    ->    the arrays [x, y, z], and a key that has None in their places
"""

from __future__ import annotations

import inspect
import sys
import uuid
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from te.errors import ArgumentError
from te.lang import Tensor
from tuner.options import Options
from tuner.tracing.traced import Traced

_MOST_SETTINGS = 256
_NUMBERS: dict[str, Callable[[str], Any]] = {"bool": "True".__eq__, "int": int, "float": float}

# `torch.compile` can take text for a constant, and checks that it stays the same.
BY_NAME: weakref.WeakValueDictionary[str, Overloads] = weakref.WeakValueDictionary()


def sorted_arguments(
    args: Any, keywords: Mapping[str, Any], settled: Callable[[Any], Any] = lambda number: number
) -> tuple[list[Any], Hashable]:
    """The arrays and the key. `settled` gives the value of a number that may be symbolic."""
    arrays: list[Any] = []

    def key(values: Any) -> tuple[Any, ...]:
        rest: list[Any] = []
        for x in values:
            if isinstance(x, (list, tuple)):
                rest.append(("list" if isinstance(x, list) else "tuple", key(x)))
            elif type(x) in (bool, int, float):  # as text, in which 1, 1.0 and True differ
                rest.append((type(x).__name__, f"{settled(x)}"))
            elif isinstance(x, (np.generic, Tensor)) or hasattr(x, "__dlpack__"):
                rest.append(None)
                arrays.append(x)
            else:
                rest.append(("value", x))
        return tuple(rest)

    return arrays, (key(args), tuple(keywords), key(keywords.values()))


class Overloads:
    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self.function, self.options = function, options
        self.name = uuid.uuid4().hex
        self._traced: dict[Hashable, Traced] = {}
        BY_NAME[self.name] = self

    def everything(self) -> list[Traced]:
        """With their gradients."""
        found = list(self._traced.values())
        for function in found:
            found += function.gradients.values()
        return found

    def find(self, rest: Any) -> Traced:
        name = self.options.name
        try:
            if (found := self._traced.get(rest)) is not None:
                return found
        except TypeError as error:
            raise ArgumentError(
                f"{name} takes arrays, and else only values that can be hashed: {error}"
            ) from None
        if len(self._traced) == _MOST_SETTINGS:
            raise ArgumentError(
                f"{name} has been compiled for {_MOST_SETTINGS} values of the arguments that are "
                "not arrays; pass a number that keeps changing as an array of shape ()"
            )

        def called(function: Callable[..., Any], values: Iterator[Any]) -> Any:
            args, names, others = _restored(rest[0], values), rest[1], _restored(rest[2], values)
            return function(*args, **dict(zip(names, others, strict=True)))

        def formula(*tensors: Tensor) -> Any:
            return called(self.function, iter(tensors))

        bound = called(inspect.signature(self.function).bind, map(_Slot, range(sys.maxsize)))
        names = sorted((x, name) for name, y in bound.arguments.items() for x in _slots(y))
        return self._traced.setdefault(rest, Traced(formula, [x for _, x in names], self.options))


class _Slot(int):
    """Stands for the array at this position."""


def _restored(rest: tuple[Any, ...], arrays: Iterator[Any]) -> list[Any]:
    def value(kind: str, x: Any) -> Any:
        if kind in ("list", "tuple"):
            return _restored(x, arrays) if kind == "list" else tuple(_restored(x, arrays))
        return _NUMBERS[kind](x) if kind in _NUMBERS else x

    return [next(arrays) if x is None else value(*x) for x in rest]


def _slots(value: Any) -> list[_Slot]:
    if isinstance(value, list | tuple | dict):
        return [
            x for y in (value.values() if isinstance(value, dict) else value) for x in _slots(y)
        ]
    return [value] if isinstance(value, _Slot) else []
