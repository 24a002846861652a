"""Where scratch buffers lie within the one block of memory that a call is given."""

from __future__ import annotations

from collections import defaultdict

from te.arith import ZERO, Index, ceil_div

_CACHE_LINE = 64


class Workspace:
    """A buffer takes the place of a dead one of equal size, which suits symbolic sizes too."""

    def __init__(self) -> None:
        self.size = ZERO
        self._free: dict[Index, list[Index]] = defaultdict(list)

    def take(self, size: Index) -> Index:
        """The offset of `size` bytes."""
        if self._free[size]:
            return self._free[size].pop()
        offset = self.size
        self.size += ceil_div(size, _CACHE_LINE) * _CACHE_LINE
        return offset

    def give_back(self, offset: Index, size: Index) -> None:
        self._free[size].append(offset)
