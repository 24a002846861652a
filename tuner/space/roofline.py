"""Times that take no search space to work out, from counts of operations and bytes.

They are optimistic bounds, which say that a tactic or a format is not worth an estimate. A 3×3
convolution of 56×56×64 needs 0.6 ms for its multiply-adds, so Winograd's at 0.3 ms has won. See
Williams, Waterman and Patterson, "Roofline" (CACM 2009).
"""

from __future__ import annotations

import math
from typing import NamedTuple

from targets.device import Device, Rates
from te.lang import dtypes
from te.lang.shapes import Sizes
from te.lang.tensor import Tensor
from te.operator.graph import constant_tensors
from tuner.workload import Workload

_WORD_BYTES = 4
_COPY_TRAFFIC = 2.5  # a byte is read, and written to a line that is read first


class Work(NamedTuple):
    """What each call of a kernel has to do, whatever its schedule."""

    operations: float  # as so many of float32
    constant_bytes: int  # as they are packed
    argument_bytes: int


def work_of(workload: Workload, device: Device) -> Work:
    known = constant_tensors(workload.outputs)
    running = (op for op in workload.operations if op.output(0) not in known)
    read = {x for op in running for x in op.input_tensors}
    # An instruction may take the terms of a sum a word at a time.
    field = min((dtypes.size_of(x.dtype) for x in read), default=_WORD_BYTES)
    packed = (x.cost * field / _WORD_BYTES for x in device.instructions if field < _WORD_BYTES)
    arguments = set(workload.args)
    return Work(
        workload.operation_count * min([1, *packed]),
        sum(_bytes(x, workload.sizes) for x in read & known - arguments),
        sum(_bytes(x, workload.sizes) for x in arguments),
    )


def least_seconds(workload: Workload, device: Device) -> float:
    """For its arithmetic, or to stream its arguments and packed constants, whichever is longer."""
    return seconds_at(work_of(workload, device), device.nominal_rates)


def seconds_at(work: Work, rates: Rates) -> float:
    moved = work.constant_bytes + work.argument_bytes
    return rates.launch_seconds + max(work.operations / rates.operations, moved / rates.bytes)


def copy_seconds(tensor: Tensor, sizes: Sizes, device: Device) -> float:
    """From one format into another."""
    rates = device.nominal_rates
    return rates.launch_seconds + _COPY_TRAFFIC * _bytes(tensor, sizes) / rates.bytes


def _bytes(tensor: Tensor, sizes: Sizes) -> int:
    return math.prod(x.at(sizes) for x in tensor.extents) * dtypes.size_of(tensor.dtype)
