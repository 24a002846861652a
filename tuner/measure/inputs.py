"""Random inputs on which a wrong kernel shows."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from te.lang import dtypes
from te.lang.dtypes import Array
from te.lang.expr import Expr, nodes
from te.lang.irregular import irregularity
from te.lang.tensor import ComputeOp, Read, Tensor, operations
from tuner.workload import Workload

_LARGEST_INTEGER = 255
# The rounding errors of random terms cancel, but a value that keeps recurring makes a sum drift.
_RECURRING_VALUE, _LONG_SUM = 0.7, 1 << 14


def random_inputs(
    workload: Workload,
    positive: bool = False,
    halvings: int = 0,
    recurring: bool = False,
    scale: float = 1,
) -> dict[Tensor, Array]:
    """Signed values unless `positive`; integers that index a tensor are within it.

    Halving their range makes room for arithmetic on them. `recurring` makes half the floats equal,
    and `scale` multiplies them all.
    """
    random = np.random.default_rng(0)
    limits = {x: last >> halvings for x, last in _index_limits(workload).items()}
    arrays = {}
    for tensor in workload.inputs:
        shape, dtype = workload.shape(tensor), dtypes.to_numpy(tensor.dtype)
        if tensor.dtype in dtypes.FLOATS:
            values = random.standard_normal(
                shape, np.float64 if dtype == np.float64 else np.float32
            )
            if recurring:
                values = np.where(
                    random.integers(2, size=shape, dtype=bool), values, _RECURRING_VALUE
                )
            values *= scale
            arrays[tensor] = np.asarray(np.abs(values) if positive else values, dtype)
            continue
        low, high = dtypes.integer_range(tensor.dtype)
        low = 0 if positive or tensor in limits else max(low, -_LARGEST_INTEGER)
        high = min(high, limits.get(tensor, _LARGEST_INTEGER))
        arrays[tensor] = np.asarray(random.integers(low, max(high, 0), shape, dtype, endpoint=True))
    for tensor in _row_starts(workload) & arrays.keys():
        arrays[tensor].sort(axis=-1)
    return arrays


def has_long_sum(workload: Workload) -> bool:
    return any(
        math.prod(axis.extent.at(workload.sizes) for axis in op.reduce_axis) >= _LONG_SUM
        for op in workload.operations
        if isinstance(op, ComputeOp) and op.reduction is not None
        if op.reduction.reducer.adds_floats
    )


def _row_starts(workload: Workload) -> set[Tensor]:
    """The tensors from which ragged rows take both their bounds, as those of a CSR matrix do."""

    def read_by(bounds: Mapping[Expr, Expr]) -> set[Tensor]:
        return {x.tensor for x in nodes(bounds.values()) if isinstance(x, Read) and x.operands}

    found = filter(None, map(irregularity, workload.operations))
    return {tensor for x in found for tensor in read_by(x.starts) & read_by(x.stops)}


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
