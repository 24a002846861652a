"""How near a kernel is to the machine's peak, which ends a search if it is very near.

A neighbour lowers the peak that is measured, and a middling kernel would then seem to be at the
limit. So the peak is the highest ever seen, and counts only once it has been measured while this
process had a core for each thread.
"""

from __future__ import annotations

import math
from time import monotonic, process_time

from targets.device import Device
from targets.timing import LoadedKernel

_ROUNDS, _TURN_SECONDS = 7, 0.002
# Below this share, a first look is enough.
_NEAR = 0.9
# The system adds up its threads' time only every few milliseconds.
_WATCHED_SECONDS, _SHARE_OF_CORES = 0.06, 0.9
# A kernel that is this far above the peak shows that it is not the limit.
_ABOVE = 1.03


class Limit:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._peak = 0.0
        self._had_every_core = False

    def share(self, kernel: LoadedKernel, flops: int) -> float:
        """Of the peak, for a kernel that does so many operations; or 0 if there is no telling."""
        seconds = math.inf
        for _ in range(_ROUNDS):
            self._measure(_TURN_SECONDS)
            seconds = min(seconds, kernel.time(_TURN_SECONDS).median)
            if flops / seconds < _NEAR * self._peak:
                return flops / seconds / self._peak
        if not self._had_every_core:
            start, used = monotonic(), process_time()
            self._measure(_WATCHED_SECONDS)
            cores = (process_time() - used) / (monotonic() - start)
            self._had_every_core = cores >= _SHARE_OF_CORES * self._device.threads
        share = flops / seconds / self._peak
        return share if self._had_every_core and share <= _ABOVE else 0

    def _measure(self, seconds: float) -> None:
        self._peak = max(self._peak, self._device.peak_flops(seconds))
