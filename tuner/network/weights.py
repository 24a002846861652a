"""Holding each weight once: as its kernels read it, and in one copy however many do.

A kernel packs its weights when it is loaded, and then reads only the packed ones. So the packing is
done here, for good, and the originals are let go. Two kernels of a layer that pack alike make
equal bytes, as do layers whose weights are tied, and equal arrays become one. A layer's further
kernel is not worth a second copy, and is left out if it would need one.
"""

from __future__ import annotations

import functools
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import islice

import numpy as np

from targets import host
from targets.compilation import Compilation
from targets.device import Device
from te.arith import Var
from te.lang.dtypes import Array
from te.lang.tensor import ExternOp
from te.text import serialize
from tuner.network.program import EngineProgram, LayerCall, LayerKernel, PortableCode, workload_of
from tuner.workload import Workload

# Stands for a constant that no call reads.
DROPPED = np.zeros(0, np.uint8)
_SAMPLED_BYTES, _COMPARED_BYTES = 4096, 1 << 20
# What a layer's further kernel may hold for itself: this part of the first's weights, or this much.
_UNSHARED_PART, _UNSHARED_BYTES = 1 / 16, 1 << 15
_MOST_THREADS = 8

Packing = Callable[[], list[Array] | None]


class Weights:
    """Those of all the programs of one engine."""

    def __init__(self, device: Device) -> None:
        self._precomputer = functools.cache(device.precomputer)
        self._stripped = functools.cache(_without_values)
        self._unread = functools.cache(Compilation.constants_for_prepare_alone)
        self._arrays: dict[Hashable, list[Array]] = defaultdict(list)

    def packed(self, program: EngineProgram) -> EngineProgram:
        """Most of the time goes to the system, for fresh pages. Threads share that out too."""
        kernels, threads = program.kernels, min(host.usable_cores(), _MOST_THREADS)
        jobs = dict(enumerate(self._jobs(program)))
        largest_first = sorted(jobs, key=lambda n: -sum(kernels[n].bytes_by_array.values()))
        with ThreadPoolExecutor(threads) as pool:
            results = _in_order(pool, map(jobs.pop, largest_first), ahead=4 * threads)
            for n, precomputed in zip(largest_first, results, strict=True):
                kernels[n] = self._packed(kernels[n], precomputed)
        left = iter(kernels)
        calls = [_sharing(x, list(islice(left, len(x.kernels)))) for x in program.calls]
        return replace(program, calls=calls)

    def _jobs(self, program: EngineProgram) -> Iterator[Packing]:
        """One for each kernel.

        What a layer's further ones make is seldom kept, so it has pages of its own. It does not
        come from `malloc`, which would keep them in the arena of the thread that asked.
        """
        firsts = (call.kernels[0].code for call in program.calls)
        sizes = [n for code in firsts if self._precomputer(code) for n in code.binary.precomputed]
        room = iter(host.in_huge_pages(sizes))
        for call in program.calls:
            for n, (code, constants, *_) in enumerate(call.kernels):
                if precompute := self._precomputer(code):
                    needed = code.binary.precomputed
                    into = host.in_huge_pages(needed) if n else [next(room) for _ in needed]
                    yield functools.partial(precompute, constants, into)
                else:
                    yield lambda: None

    def _packed(self, kernel: LayerKernel, precomputed: list[Array] | None) -> LayerKernel:
        if precomputed is None:
            return kernel
        code, constants = kernel.code, kernel.constants
        stripped, renamed = self._stripped(code)
        return kernel._replace(
            code=stripped,
            constants=[
                DROPPED if n in self._unread(code) else self._shared(x)
                for n, x in enumerate(constants)
            ],
            sizes={renamed[var]: size for var, size in kernel.sizes.items()},
            precomputed=list(map(self._shared, precomputed)),
        )

    def _shared(self, array: Array) -> Array:
        """An array with the same bytes. Code has only its address, so its shape does not matter."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        sample = data[:: max(len(data) // _SAMPLED_BYTES, 1) | 1].tobytes()
        alike = self._arrays[len(data), zlib.crc32(sample)]
        parts = [slice(n, n + _COMPARED_BYTES) for n in range(0, len(data), _COMPARED_BYTES)]
        for other in alike:
            if all(np.array_equal(data[part], other[part]) for part in parts):
                return other
        alike.append(data := data.copy() if _is_borrowed(data) else data)
        return data


def _in_order(pool: Executor, jobs: Iterable[Packing], ahead: int) -> Iterator[list[Array] | None]:
    """Unlike `pool.map`, it holds few results at a time. Many turn out to be copies of others."""
    begun = deque[Future[list[Array] | None]]()
    for job in jobs:
        begun.append(pool.submit(job))
        if len(begun) > ahead:
            yield begun.popleft().result()
    while begun:
        yield begun.popleft().result()


def _sharing(call: LayerCall, kernels: Sequence[LayerKernel]) -> LayerCall:
    """With the first of these, and those that share its weights."""
    first, *others = kernels
    held = _on_device(first)

    def shares_them(kernel: LayerKernel) -> bool:
        own = sum(size for x, size in _on_device(kernel).items() if x not in held)
        return own <= max(_UNSHARED_PART * sum(held.values()), _UNSHARED_BYTES)

    return call._replace(kernels=[first, *filter(shares_them, others)])


def _is_borrowed(array: Array) -> bool:
    """Whether it is a view of a model's file, which may change once the engine has been made."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return isinstance(owner, memoryview)


def _on_device(kernel: LayerKernel) -> dict[int, int]:
    held = kernel.bytes_by_array
    if kernel.precomputed is None:  # a GPU packs for each kernel, when it is loaded
        held[id(kernel)] = sum(kernel.code.binary.precomputed)
    return held


def _without_values(code: Compilation) -> tuple[Compilation, dict[Var, Var]]:
    """The same code, with a schedule that does not keep the original weights alive."""
    old = workload_of(code)
    functions = [op.function for op in old.operations if isinstance(op, ExternOp)]
    new = Workload(serialize.load(old.description["computation"], None, functions))
    renamed = dict(zip(old.size_variables, new.size_variables, strict=True))
    schedule = new.replay(code.schedule.to_json())
    return PortableCode.of(code, old).compilation(schedule, new), renamed
