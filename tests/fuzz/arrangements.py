"""A check that slices, and outputs that are inputs, give the bits of dense and distinct arrays."""

from unittest import mock

import numpy as np

from targets.llvm import kernel as cpu_kernel
from targets.llvm.runtime import poison_workspace
from te.lang import dtypes
from tests.fuzz.executors import FENCES, Fenced


def check_arrangements(kernel, arrays, rng, in_place_share=0.9):
    """Call with arguments that are arranged at random, and name the features that took no copy."""
    parameters, features = kernel.parameters, set()
    inputs = [n for n, x in enumerate(parameters) if not x.is_output]
    outputs = [n for n, x in enumerate(parameters) if x.is_output]
    targets = {}
    for m in outputs:
        kind = arrays[m].dtype, arrays[m].shape
        alike = [
            n for n in inputs if n not in targets and (arrays[n].dtype, arrays[n].shape) == kind
        ]
        if alike and rng.random() < in_place_share:
            targets[rng.choice(alike)] = m
    # For the outer axes of each view, the gap after each step, or None to broadcast.
    gaps = {
        n: [rng.choice((0, 1, 3, 16, -1, None)) for _ in arrays[n].shape[1:]]
        for n in inputs
        if n not in targets and arrays[n].ndim > 1 and arrays[n].size and rng.random() < 0.8
    }
    for scale, fence in enumerate(FENCES if gaps or targets else (), 1):
        given = [Fenced(x, *fence).array for x in arrays]
        for n, own in gaps.items():
            given[n] = _fenced_view(arrays[n], [gap and gap * scale for gap in own], *fence)
        dense = [x.copy() for x in given]
        kernel(*dense)
        for n, m in targets.items():
            given[m] = given[n]
        with mock.patch.object(cpu_kernel, "_SMALL_COPY_BYTES", 0):
            plan, ready = kernel._prepare(given)
            poison_workspace()
            kernel(*given)
        for n, parameter in enumerate(parameters):
            if n not in targets:
                how = f"with the strides {[x.strides for x in given]} and the targets {targets}"
                assert _bits(given[n]) == _bits(dense[n]), f"{parameter.name} differs {how}"
        [(_, code, _)] = kernel._loaded.values()
        present = {
            "view": not all(x.flags.c_contiguous for x in ready),
            "run-time stride": len(code.bound(kernel._arrangement(ready), plan.sizes).sizes)
            > len(plan.sizes),
            "update in place": any(np.shares_memory(ready[n], given[n]) for n in targets),
        }
        features |= {name for name, is_present in present.items() if is_present}
    return features


def _fenced_view(array, gaps, at_end, poison):
    """With poison between its rows, and an element against a fence. A negative gap reverses."""
    strides, span = [array.itemsize], array.shape[-1] * array.itemsize
    for extent, gap in zip(array.shape[-2::-1], gaps[::-1], strict=True):
        step = 0 if gap is None else span + abs(gap) * array.itemsize
        strides.insert(0, -step if gap and gap < 0 else step)
        span += (extent - 1) * step
    start = -sum((n - 1) * min(x, 0) for n, x in zip(array.shape, strides, strict=True))
    memory = Fenced(np.full(span, poison, np.uint8), at_end, poison).array
    view = np.ndarray(array.shape, array.dtype, memory, start, strides)
    view[...] = array
    return view


def _bits(array):
    """Which NaN an operation gives depends on the order that the compiler gives its operands."""
    if array.dtype.name in dtypes.FLOATS:
        array = np.where(np.isnan(array), np.array(np.nan, array.dtype), array)
    return array.tobytes()
