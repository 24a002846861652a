"""Assigning buffers to the slots of an arena, so that those whose lifetimes do not meet share one.

A slot is as long as the longest buffer in it. That is worked out at each call, so one assignment
serves all sizes. The largest buffers are placed first, each in the shortest slot that is free for
its whole life: "greedy by size" in Pisarchyk and Lee, "Efficient Memory Management for Deep Neural
Net Inference" (2020). In the chain a -> b -> c, `a` is dead when `c` is computed, so the two share
a slot, and `b` has the other.
"""

from __future__ import annotations

import bisect
from collections.abc import Hashable, Iterable, Mapping, Sequence


def assign_slots(
    uses: Sequence[Iterable[Hashable]], sizes: Mapping[Hashable, int]
) -> dict[Hashable, int]:
    """The slot of each buffer that some step uses, given its typical bytes."""
    lives: dict[Hashable, tuple[int, int]] = {}  # the first step and the last
    for n, used in enumerate(uses):
        lives |= {buffer: (lives.get(buffer, (n, n))[0], n) for buffer in used}
    tenants: list[list[tuple[int, int]]] = []  # for each slot, their lives in order
    slots = {}
    for buffer in sorted(lives, key=lambda buffer: -sizes[buffer]):
        free = (n for n in reversed(range(len(tenants))) if _is_free(tenants[n], *lives[buffer]))
        slots[buffer] = slot = next(free, len(tenants))
        if slot == len(tenants):
            tenants.append([])
        bisect.insort(tenants[slot], lives[buffer])
    return slots


def _is_free(lives: Sequence[tuple[int, int]], first: int, last: int) -> bool:
    later = bisect.bisect(lives, last, key=lambda life: life[0])
    return not later or lives[later - 1][1] < first
