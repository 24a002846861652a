"""Size buckets: the sizes for which a layer gets a kernel of its own.

A kernel is right at every size, but fast only near the one that it was scheduled for. What changes
is its arithmetic intensity, the operations for each element that it reads or writes. For a dense
layer of 576 by 1536:

    rows    intensity    what makes it fast
       1            2    streaming the weights from memory, on every thread
     128          196    tiles for the caches, and fetching the next weights behind the arithmetic

So a layer has a kernel for its profile's opt, and one more for a size of 1 or 64 where its
intensity is of another kind. An elementwise layer's never changes, and it has just one.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from te.arith import Var
from te.lang.profiles import Profile, Range
from tuner.workload import Workload

_SIZES = (64, 1)
_FEW = 8  # rows, which one register tile holds
# Intensities are alike within this factor. Arithmetic bounds all that are above the highest.
_ALIKE, _HIGHEST_INTENSITY = 2, 64
# A layer with less to do takes a microsecond or two with any schedule.
_LEAST_OPERATIONS = 1 << 14


class Bucket(NamedTuple):
    """Some values of one size, and the `opt` that their kernel is scheduled for."""

    size: Var
    values: Range

    def within(self, profile: Profile) -> Profile:
        """The profile, but with this opt."""
        return profile.at(profile.opt | {self.size: self.values.opt})


def buckets_of(workload: Workload, profile: Profile) -> list[Bucket]:
    """The first is at the profile's opt. There are none if one kernel will do."""
    if (size := _varying_size(workload, profile)) is None:
        return []
    least, opt, most = profile[size]
    intensities = {opt: _intensity(workload)}
    for value in (x for x in _SIZES if least <= x <= most):
        there = workload.at({**profile.opt, size: value})
        own = _intensity(there)
        is_alike = any(x / _ALIKE < own < x * _ALIKE for x in intensities.values())
        if not is_alike and there.operation_count >= _LEAST_OPERATIONS:
            intensities[value] = own
    # A kernel that takes all its rows at once would read its weights again for one more.
    ranges = [Range(least, x, x if x <= _FEW else most) for x in intensities]
    return [Bucket(size, x) for x in ranges] if len(ranges) > 1 else []


def _varying_size(workload: Workload, profile: Profile) -> Var | None:
    """The results' longest, such as a sequence's length. An image has two, and stays large."""
    extents = (extent for tensor in workload.outputs for extent in tensor.extents)
    used = {var for extent in extents for var in extent.variables}
    sizes = [x for x in workload.size_variables if x in used and profile[x].min < profile[x].max]
    if sum(profile[x].opt > _FEW for x in sizes) > 1:
        return None
    return max(reversed(sizes), key=lambda x: profile[x].opt, default=None)


def _intensity(workload: Workload) -> float:
    elements = sum(math.prod(workload.shape(x)) for x in (*workload.args, *workload.constants))
    return min(max(workload.operation_count / max(elements, 1), 1), _HIGHEST_INTENSITY)
