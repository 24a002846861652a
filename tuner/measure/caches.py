"""Timing a layer with the caches as its network leaves them.

Called again and again, a kernel finds its weights, its scratch and its code in the caches. In a
network, all the other layers have run since its last call. Only its arguments are fresh: the inputs
have just been written, and the outputs lie where an earlier layer's did. Schedules rank differently
then: prefetching pays, and larger weights, such as Winograd's, cost more. So before each timed
call, the threads read as many bytes as the rest of the network has, and then the arguments:

    read 64 MiB of filler    read the arguments    [ call ]    read 64 MiB of filler    ...

Flushing only the weights is quicker, but leaves the scratch warm, and was no nearer to the times in
a network than doing nothing. A GPU does the same reading by itself, through its L2 cache.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

import schedules
import te
from schedules.lower.ir import CACHE_LINE
from targets.device import Device
from targets.host import cache_sizes
from targets.timing import LoadedKernel, Timing, time_batches, time_calls, wall_clock
from te.lang.dtypes import Array
from te.lang.expr import Expr

_BLOCK = _LINES, _LANES = 64, CACHE_LINE // 4  # of int32
_BLOCK_BYTES = _LINES * CACHE_LINE
# Less than this displaces too little to matter.
_LEAST_BYTES = 256 << 10
# More would make no cache colder, or would take more than a few milliseconds.
_MOST_CACHES, _MOST_BYTES_PER_THREAD = 2, 32 << 20


def in_network(
    kernel: LoadedKernel, device: Device, arguments: Sequence[Array], other_bytes: int
) -> LoadedKernel:
    """The kernel, timed as one of layers that use `other_bytes` between its calls."""
    if other_bytes < _LEAST_BYTES:
        return kernel
    if kernel.after_reading:
        one_call = kernel.after_reading(other_bytes)
        return kernel._replace(
            time=lambda seconds: time_batches(lambda _: one_call(), seconds, 1, 0)
        )
    if (call := kernel.call) is None:
        return kernel
    reads = [_reading(device, x) for x in (_filler(device)[:other_bytes], *arguments)]

    def clock(work: Callable[[], object]) -> float:
        for read in reads:
            read()
        return wall_clock(work)

    def time(seconds: float) -> Timing:
        return time_calls(call, seconds, samples=1, clock=clock, shortest=0)

    return kernel._replace(time=time)


def read_bandwidth(device: Device, size: int, seconds: float = 0.03) -> float:
    """The bytes a second at which a CPU reads so many bytes, again and again."""
    array = np.ones(max(min(size, _most_bytes(device)), _LEAST_BYTES), np.uint8)
    return array.nbytes / time_calls(_reading(device, array), seconds).best


def _most_bytes(device: Device) -> int:
    most = device.threads * _MOST_BYTES_PER_THREAD
    return min(_MOST_CACHES * cache_sizes().get(3, most), most)


@functools.cache
def _filler(device: Device) -> Array:
    # Pages that were never written would all be the same one.
    return np.ones(_most_bytes(device), np.uint8)


def _reading(device: Device, array: Array) -> Callable[[], object]:
    """A function that reads each cache line of an array, with a part for each thread."""
    count = array.nbytes // _BLOCK_BYTES
    words = array.reshape(-1).view(np.uint8)[: count * _BLOCK_BYTES].view(np.int32)
    sums = np.empty((count, _LANES), np.float32)
    return functools.partial(_reader(device), words.reshape(count, *_BLOCK), sums)


@functools.cache
def _reader(device: Device) -> Callable[[Array, Array], object]:
    """It multiplies whole vectors, as layers do. A CPU whose wide units have been idle for a
    millisecond slows down to wake them, which doubled the time of a small layer at random."""
    count, line = te.var("count"), te.reduce_axis((0, _LINES))
    words = te.placeholder((count, *_BLOCK), "int32")

    def squares(block: Expr, lane: Expr) -> Expr:
        value = words[block, line, lane].astype("float32")
        return te.sum(value * value, axis=line)

    sums = te.compute((count, _LANES), squares)
    s, (block, lane) = schedules.create_schedule(sums), sums.op.axis
    s[sums].reorder(block, line, lane)
    s[sums].parallel(block)
    s[sums].vectorize(lane)
    return device.build(s, [words, sums], device.kind, "read")
