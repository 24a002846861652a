"""Choosing among finalists that may be called in place, as in `step(x, g, x)`.

Nothing tells the tuner whether an elementwise formula is an update. Called in place, it has one
stream fewer through memory, and schedules that tie otherwise may then be 20% apart. So its
finalists are timed both ways, and the winner is the one with the least product:

                 apart    in place    product
    default       1.00      0.60       0.60
    prefetching   0.96      0.75       0.72     passed over
    one vector    0.98      0.58       0.57     the winner, with its time of 0.98
"""

from __future__ import annotations

from collections.abc import Mapping

from targets.parameter import Parameter
from te.lang import dtypes
from te.lang.dtypes import Array
from te.lang.tensor import ComputeOp
from tuner.workload import Workload

# Smaller arrays stay in a core's caches either way.
_LARGE_BYTES = 1 << 20


def updated_inputs(
    workload: Workload, arrays: Mapping[Parameter, Array]
) -> dict[Parameter, Parameter]:
    """For each large output of an elementwise workload, an input that it may be an update of."""
    if not all(_is_elementwise(op) for op in workload.operations if op.input_tensors):
        return {}
    pairs: dict[Parameter, Parameter] = {}
    for output in (x for x in arrays if x.is_output and x.dtype in dtypes.FLOATS):
        alike = [
            x
            for x, array in arrays.items()
            if not x.is_output and x not in pairs.values()
            if (array.shape, array.dtype) == (arrays[output].shape, arrays[output].dtype)
        ]
        if alike and arrays[output].nbytes >= _LARGE_BYTES:
            pairs[output] = alike[0]
    return pairs


def passed_over(apart: Mapping[int, float], in_place: Mapping[int, float]) -> set[int]:
    """The finalists that are ahead of the best only when their arrays are apart."""
    best = min(apart, key=lambda n: apart[n] * in_place[n])
    return {n for n in apart if apart[n] < apart[best]}


def _is_elementwise(op: object) -> bool:
    """Each read is at the stage's own element, or is of a tensor that is broadcast."""
    return (
        isinstance(op, ComputeOp)
        and op.reduction is None
        and all(
            read.tensor.extents != op.output(0).extents
            or all(x is axis for x, axis in zip(read.operands, op.axis, strict=True))
            for read in op.reads
        )
    )
