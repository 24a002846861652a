"""Holding each weight once: as its kernels read it, and in one copy however many do.

A kernel packs its weights when it is loaded, and then reads only the packed ones. So the packing is
done here, for good, and the originals are let go. Two kernels of a layer that pack alike make
equal bytes, as do layers whose weights are tied, and equal arrays become one. A layer's further
kernel is not worth a second copy, and is left out if it would need one.
"""

from __future__ import annotations

import functools
import zlib
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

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


class Weights:
    """Those of all the programs of one engine."""

    def __init__(self, device: Device) -> None:
        self._precomputer = functools.cache(device.precomputer)
        self._stripped = functools.cache(_without_values)
        self._unread = functools.cache(Compilation.constants_for_prepare_alone)
        self._arrays: dict[Hashable, list[Array]] = defaultdict(list)

    def packed(self, program: EngineProgram) -> EngineProgram:
        return replace(program, calls=list(map(self._packed_once, program.calls)))

    def _packed_once(self, call: LayerCall) -> LayerCall:
        first, *others = map(self._packed, call.kernels)
        held = _on_device(first)

        def shares_them(kernel: LayerKernel) -> bool:
            own = sum(size for x, size in _on_device(kernel).items() if x not in held)
            return own <= max(_UNSHARED_PART * sum(held.values()), _UNSHARED_BYTES)

        return call._replace(kernels=[first, *filter(shares_them, others)])

    def _packed(self, kernel: LayerKernel) -> LayerKernel:
        code, constants = kernel.code, kernel.constants
        if kernel.precomputed is not None or not (precompute := self._precomputer(code)):
            return kernel
        stripped, renamed = self._stripped(code)
        return kernel._replace(
            code=stripped,
            constants=[
                DROPPED if n in self._unread(code) else self._shared(x)
                for n, x in enumerate(constants)
            ],
            sizes={renamed[var]: size for var, size in kernel.sizes.items()},
            precomputed=list(map(self._shared, precompute(list(map(_aligned, constants))))),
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


def _aligned(array: Array) -> Array:
    return array if array.flags.aligned else array.copy()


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
