"""A row of a device's table of instructions for sums of products.

The tuner knows instructions only through these rows, so a new one needs a row and nothing else.
The tables are in `llvm/instructions.py` and `cuda/instructions.py`.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Instruction:
    """`c[i, j] += a[i, k] * b[k, j]`, for narrow `a` and `b` and a `c` of 32 bits."""

    name: str
    fields: tuple[str, str]
    """What `a` and `b` hold, by the names that `pack_terms` takes."""
    features: frozenset[str] = frozenset()
    """What the device must have."""
    cost: float = 1
    """Its time for one word in each lane of a vector, in multiply-adds of float32."""
    has_run: bool = True
    """Whether its results have ever been checked. If not, a target must ask for it by a feature."""
