"""How times, sizes, shapes and ranges may be typed."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from typing import Any, TypeVar

import typer

from targets import amounts

T = TypeVar("T")

_WORDS = {"true": True, "false": False, "none": None}
TIMES = "[xX×]"


def seconds(text: str) -> float:
    return _parsed(amounts.seconds, text)


def byte_count(text: str) -> int:
    return _parsed(amounts.byte_count, text)


def _parsed(parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def literal(text: str) -> Any:
    """A Python literal, or else the text."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return _WORDS.get(text.lower(), text)


def with_shapes(text: str) -> Any:
    """As `literal`, but "1x8x8" is a tuple, and "1x8,4x8" a tuple of two."""
    return literal(re.sub(rf"\b\d+({TIMES}\d+)+\b", _as_tuple, text))


def _as_tuple(shape: re.Match[str]) -> str:
    return f"({re.sub(TIMES, ',', shape[0])})"


def names(text: str) -> list[str]:
    """From "a,b" or "a, b"."""
    return [name.strip() for name in text.split(",")]
