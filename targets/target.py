"""Target strings."""

from __future__ import annotations

from targets.errors import TargetError
from targets.llvm.cpu import Cpu, describe_cpu

_LLVM_OPTIONS = ("mcpu", "mtriple", "threads")


def parse_target(target: str) -> Cpu:
    """The device that a string such as "llvm" or "llvm -mcpu=haswell -threads=4" names."""
    kind, *words = (target.split() if isinstance(target, str) else []) or [target]
    if kind != "llvm":
        raise TargetError(f"unknown target {kind!r}; the only target is 'llvm'")
    options = {}
    for word in words:
        name, _, value = word.lstrip("-").partition("=")
        if name not in _LLVM_OPTIONS or not value:
            known = ", ".join(f"-{option}=..." for option in _LLVM_OPTIONS)
            raise TargetError(f"target option {word!r} is not one of {known}")
        options[name] = value
    return describe_cpu(**options)
