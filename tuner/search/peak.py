"""The least work that any schedule of a workload must do."""

from __future__ import annotations

import math

from schedules.online.masks import tests_indices
from targets.errors import TargetError
from targets.peak import peak_flops
from targets.target import parse_target
from te.lang import dtypes
from te.lang.expr import Call, Op, nodes
from te.lang.irregular import irregularity
from te.lang.tensor import ComputeOp, Tensor
from te.operator.graph import constant_tensors
from tuner.records.schema import Record
from tuner.workload import Workload

# A kernel at this share of the peak has less to gain than timings can tell.
AT_THE_LIMIT = 0.95


def product_flops(workload: Workload) -> int:
    """Those of its sums of float products, in float32 operations. Nothing else is counted."""
    if _may_skip_products(workload):
        return 0
    total, known = 0, constant_tensors(workload.outputs)
    for op in workload.operations:
        if isinstance(op, ComputeOp) and op.reduction is not None and op.output(0) not in known:
            term, axes = op.reduction.sources[0], (*op.axis, *op.reduce_axis)
            is_product = (
                isinstance(term, Call) and term.op is Op.MUL and term.dtype in dtypes.FLOATS
            )
            # A product that ignores an axis could be shared along it.
            used = set(nodes([term]))
            plain = op.reduction.reducer.plain
            if is_product and plain and plain.op is Op.ADD:
                count = math.prod(x.extent.at(workload.sizes) for x in axes if x in used)
                total += count * (4 if term.dtype == "float64" else 2)
    return total


def _may_skip_products(workload: Workload) -> bool:
    """Whether indices select among the terms of a reduction, or among its results."""
    reduced: set[Tensor] = set()
    for op in (x for x in workload.operations if isinstance(x, ComputeOp)):
        if op.reduction is not None and (tests_indices(op.reduction.where) or irregularity(op)):
            return True
        if op.reduction is not None or not reduced.isdisjoint(op.input_tensors):
            reduced.update(op.outputs)
            selections = (x for x in nodes(op.body) if isinstance(x, Call) and x.op is Op.SELECT)
            if any(tests_indices(x.operands[0]) for x in selections):
                return True
    return False


def is_from_here(record: Record) -> bool:
    """Whether this machine timed it, on a device whose limits can be measured here."""
    try:
        return (device := parse_target(record.target)).has_peak and record.ran_on(device)
    except TargetError:  # it names a GPU, or a CPU that only its own machine knows
        return False


def peak_of(record: Record) -> float | None:
    return peak_flops(record.target) if is_from_here(record) else None
