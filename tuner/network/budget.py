"""Sharing the time for tuning among layers, by how much each could gain."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)

# A shorter search would be all start-up and checking.
SHORTEST_SEARCH = 3.0
# However near the arithmetic peak a layer is, this share of its time is taken to be winnable.
_LEAST_GAIN = 0.1
# After so many trials, half of what could be won is taken to be out of reach.
_HALVING_TRIALS = 40


def gain(seconds: float, floor: float, trials: int) -> float:
    """Of all the uses of a layer, which take `seconds` and could not take less than `floor`."""
    return max(seconds - floor, _LEAST_GAIN * seconds) / (1 + trials / _HALVING_TRIALS)


def shares(gains: Mapping[Key, float], seconds: float) -> dict[Key, float]:
    """Largest first. A search finds about as much in each doubling of its time, so time should be
    in proportion to the gain, on top of what it takes to start."""
    ranked = sorted(gains, key=gains.__getitem__, reverse=True)
    chosen, total = ranked[:1], sum(gains[key] for key in ranked[:1])
    for key in ranked[1:]:
        spare = seconds - SHORTEST_SEARCH * (len(chosen) + 1)
        if spare * gains[key] < SHORTEST_SEARCH / 2 * (total + gains[key]) or not gains[key]:
            break
        chosen.append(key)
        total += gains[key]
    start = min(SHORTEST_SEARCH, seconds)
    spare = seconds - start * len(chosen)
    return {key: start + spare * (gains[key] / total if total else 1) for key in chosen}
