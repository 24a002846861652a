"""Random inputs on which a wrong kernel shows."""

from __future__ import annotations

import numpy as np

from te import dtypes
from te.dtypes import Array
from te.expr import Read, nodes
from te.tensor import ComputeOp, Tensor, operations
from tuner.workload import Workload

_LARGEST_INTEGER = 255


def random_inputs(
    workload: Workload, positive: bool = False, halvings: int = 0
) -> dict[Tensor, Array]:
    """Signed values unless `positive`; integers that index a tensor are within it.

    Halving their range makes room for arithmetic on them.
    """
    random, limits = (
        np.random.default_rng(0),
        {x: last >> halvings for x, last in _index_limits(workload).items()},
    )
    arrays = {}
    for tensor in workload.inputs:
        shape, dtype = workload.shape(tensor), dtypes.to_numpy(tensor.dtype)
        if tensor.dtype in dtypes.FLOATS:
            values = random.standard_normal(
                shape, np.float64 if dtype == np.float64 else np.float32
            )
            arrays[tensor] = np.asarray(np.abs(values) if positive else values, dtype)
            continue
        low, high = dtypes.integer_range(tensor.dtype)
        low = 0 if positive or tensor in limits else max(low, -_LARGEST_INTEGER)
        high = min(high, limits.get(tensor, _LARGEST_INTEGER))
        arrays[tensor] = np.asarray(random.integers(low, max(high, 0), shape, dtype, endpoint=True))
    return arrays


def _index_limits(workload: Workload) -> dict[Tensor, int]:
    """For each tensor that an index is computed from, the last valid index."""
    limits: dict[Tensor, int] = {}
    reads = [read for op in workload.operations if isinstance(op, ComputeOp) for read in op.reads]
    for read in reads:
        for index, extent in zip(read.operands, workload.shape(read.tensor), strict=True):
            for op in operations(x.tensor.op for x in nodes([index]) if isinstance(x, Read)):
                for tensor in op.outputs:
                    limits[tensor] = min(limits.get(tensor, extent - 1), extent - 1)
    return limits
