"""Times and sizes as people type them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from fractions import Fraction

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
# A bare letter is a power of two, as for Docker and trtexec.
_BYTES = {"": 1, "b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in {"": 1024, "ib": 1024, "b": 1000}.items()
}


def seconds(text: str) -> float:
    return float(_amount(text, _SECONDS, "a time such as 30, 30s, 500ms, 2m or 1h"))


def byte_count(text: str) -> int:
    return int(_amount(text, _BYTES, "bytes, such as 4096, 64KiB, 500MB or 1.5GB"))


def _amount(text: str, units: Mapping[str, float], wanted: str) -> Fraction | float:
    pattern = r"([-+]?[\d_.]{1,40}(?:e[-+]?\d{1,2})?) *([a-z]*)"
    if (match := re.fullmatch(pattern, text.strip().lower())) and match[2] in units:
        with suppress(ValueError):
            return Fraction(match[1]) * units[match[2]]
    raise ValueError(f"expected {wanted}, got {text!r}")
