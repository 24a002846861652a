"""The GPU's sketch for a scatter or for ragged rows: each thread owns some elements.

    for block, thread in the elements, or in tiles of the scattered axes:
        for the terms:
            the place in the tile, if the term goes there

It uses no atomics, so a thread of a scatter looks at every update of its row. The knobs are the
`threads` of a block, and the `tile` of each.
"""

from __future__ import annotations

import numpy as np

from te.lang.expr import Axis
from tuner.space.emitter import Emitter, in_order
from tuner.space.fusion import IrregularGroup
from tuner.space.gpu.estimate import Cost
from tuner.space.gpu.sketch import BLOCK, SPARE_REGISTERS, THREADS, GpuSketch
from tuner.space.sketch import Choice, Choices, Options


class Irregular(GpuSketch):
    name, takes = "irregular", IrregularGroup
    group: IrregularGroup

    def knobs(self) -> Options:
        tiles = [1, 4, 16, 64] if self.group.is_scattered.any() else [1]
        return {"threads": [64, 128, 256], "tile": tiles}

    def cost(self, choices: Choices) -> Cost:
        group, elements = self.group, self.extents[self.is_spatial].prod()
        tile = np.minimum(choices["tile"], self.extents[self._tiled].prod())
        terms = group.terms / elements * self.extents[group.is_scattered].prod()
        loads = terms * sum(access.count for access in self.anchor.step.accesses) + 2 * tile
        return Cost(
            blocks=np.ceil(elements / tile / choices["threads"]),
            threads=choices["threads"],
            instructions=terms * self.anchor.step.instructions + 2 * loads,
            registers=SPARE_REGISTERS + 0 * tile,
            lines=loads,
            cached_bytes=8 * loads,
            waits=terms + 1,
            results=tile,
        )

    def emit(self, e: Emitter, choice: Choice) -> None:
        stage, outer, inner = e.anchor, list(e.spatial), list[Axis]()
        for n in self._tiled if choice["tile"] > 1 else ():
            outer[n], *inner = stage.split(outer[n], choice["tile"])
        in_order(stage, *outer, *e.reduce_axes, *inner)
        blocks, threads = stage.split(stage.fuse(*outer), choice["threads"])
        stage.bind(blocks, BLOCK)
        stage.bind(threads, THREADS[0])

    @property
    def _tiled(self) -> list[int]:
        """The last scattered axis, if there is any."""
        return [int(n) for n in np.flatnonzero(self.group.is_scattered)[-1:]]
