"""What any loop nest loses to overlap, to threads and to the length of its code."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from targets.llvm.figures import CpuFigures
from te.lang.dtypes import Array


def overlapped(a: Array, b: Array, figures: CpuFigures) -> Array:
    """The cycles of two things that go on at once: the greater, and a part of the lesser."""
    return np.asarray(np.maximum(a, b) + figures.not_overlapped * np.minimum(a, b))


def soft_maximum(bounds: Sequence[Array], order: float) -> Array:
    """A norm: two bounds that are nearly met together are not met."""
    return np.asarray(np.linalg.norm(bounds, ord=order, axis=0))


def busiest_share(tasks: Array, fullest: Array, threads: int, figures: CpuFigures) -> Array:
    """The busiest thread's share of the work, of which the fullest task is the share `fullest`.

    With only one task each, a thread that starts late cannot be helped.
    """
    return np.asarray(np.minimum(1, (np.ceil(tasks / threads) + figures.late_start) * fullest))


def long_code_weight(statements: Array, figures: CpuFigures) -> Array:
    """Long code strains the instruction cache, and the patience of whoever compiles it."""
    excess = np.maximum(statements / figures.comfortable_statements - 1, 0)
    return np.asarray(1 + figures.long_code_slowdown * excess)
