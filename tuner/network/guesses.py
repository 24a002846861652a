"""The formats that suit a layer, guessed from its indices alone.

Vectors run along one axis of a layer, and each tensor is best stored with the dimension that this
axis moves as its last. Following the axis from stage to stage gives a format for each argument:

    T[n, c, y, x] = X[n, y, x, c]            the axis c moves dimension 3 of X: row-major
    Y[n, c, y, x] = max(T[n, c, y + r, x + s], axis=[r, s])       and 1 of Y: channels last

A window that slides along rows, or a sum over channels, makes the channels that axis. Along a row
its vectors would meet padding, strides and ragged ends. Any other layer has no preference, and so
follows its neighbours.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

from te.lang.formats import LINEAR
from te.lang.indexing import as_index
from te.lang.tensor import ComputeOp, Read, Tensor
from te.operator.graph import constant_tensors
from tuner.workload import Workload

CHANNELS_LAST = {4: "HWC", 5: "DHWC"}
_CHANNELS = 1

# A format for each argument, or None where it does not matter.
Guess = tuple[str | None, ...]


def along_channels(workload: Workload) -> tuple[Guess, bool]:
    """The formats for vectors that run along the channels, and whether the layer prefers that."""
    known = constant_tensors(workload.outputs)
    ops = [x for x in workload.operations if isinstance(x, ComputeOp) and x.output(0) not in known]
    reads = {op: [read for read in op.reads if read.tensor not in known] for op in ops}
    # Two dimensions are neighbours if one spatial axis moves both.
    neighbours: dict[Hashable, list[Hashable]] = defaultdict(list)
    for op in ops:
        for position, axis in enumerate(op.axis):
            moved = [(output, position) for output in op.outputs]
            moved += [(x.tensor, n) for x in reads[op] for n in _moved_by({axis.var}, x)]
            for other in moved[1:]:
                neighbours[moved[0]].append(other)
                neighbours[other].append(moved[0])

    images = [x for op in ops for x in _images_of(op, reads[op])]
    seeds = images or [x for x in workload.args if x.ndim in CHANNELS_LAST][-1:]
    inner = _reached([(x, _CHANNELS) for x in seeds], neighbours)
    return tuple(_format(x, inner) for x in workload.args), bool(images)


def _reached(seeds: list[Hashable], neighbours: Mapping[Hashable, list[Hashable]]) -> set[Hashable]:
    found = set(seeds)
    while seeds:
        seeds = [x for seed in seeds for x in neighbours[seed] if x not in found]
        found.update(seeds := list(set(seeds)))
    return found


def _moved_by(variables: set[Hashable], read: Read) -> list[int]:
    return [n for n, x in enumerate(read.operands) if variables & as_index(x).variables]


def _images_of(op: ComputeOp, reads: Sequence[Read]) -> Iterator[Tensor]:
    """The tensors of a reduction that prefers channels. A product of two variables has none."""
    spatial, reduced = ({x.var for x in axes} for axes in (op.axis, op.reduce_axis))
    for read in (x for x in reads if x.tensor.ndim in CHANNELS_LAST):
        summed = _moved_by({*reduced}, read)
        slides = {read.tensor.ndim - 1}.intersection(summed, _moved_by({*spatial}, read))
        if slides or (_CHANNELS in summed and len({x.tensor for x in reads}) == 1):
            yield read.tensor
            yield from (x for x in op.outputs if x.ndim >= read.tensor.ndim)


def _format(tensor: Tensor, inner: set[Hashable]) -> str | None:
    own = (n for n in range(tensor.ndim) if (tensor, n) in inner)
    found = {CHANNELS_LAST.get(tensor.ndim) if n == _CHANNELS else LINEAR for n in own}
    return found.pop() if len(found) == 1 else None
