"""Machine code: compiled in one process, and loaded in that one or another."""

from __future__ import annotations

import copy
import ctypes
import math
from collections.abc import Callable, Sequence

import numpy as np

from schedules.lower.ir import CACHE_LINE
from schedules.lower.program import Program
from schedules.schedule import Schedule
from schedules.state import Graph
from targets.compilation import Binary, Compilation
from targets.errors import TargetError
from targets.llvm import codegen, intrinsics, jit, runtime
from targets.llvm.description import CpuDescription
from targets.llvm.runtime import Argument
from te.errors import OutOfBoundsError
from te.lang import dtypes
from te.lang.dtypes import Array
from te.lang.foreign import address_of
from te.lang.tensor import Tensor


def compile_program(
    program: Program, schedule: Schedule, args: Sequence[Tensor], cpu: CpuDescription
) -> Compilation:
    """Generate the code of a schedule's loops, which have been through the passes."""
    writer = codegen.ModuleWriter(program, cpu)
    code = jit.object_code(source := str(writer.module), cpu.machine)
    binary = Binary.of(program, code, writer.prepare_workspace, list(writer.failures))
    return Compilation(schedule, args, program.sizes, writer.workspace, binary, source)


class CpuExecutable:
    """A binary that is loaded, and has done its work on the constants."""

    def __init__(
        self, binary: Binary, constants: Sequence[Array], graph: Graph, argument_count: int
    ) -> None:
        """`constants` are in their layouts, and `graph` has the functions that the code calls."""
        self._binary = binary
        self._functions = intrinsics.imported_functions(graph)
        early = binary.prepare
        self._library = self._link(binary)
        precomputed = [aligned_empty((size,), "uint8") for size in binary.precomputed]
        self._buffers = [*constants, *precomputed]
        if early is not None:
            buffers = [np.empty(0)] * argument_count + self._buffers  # it reads no argument
            prepare = runtime.entry_point(self._library, codegen.PREPARE, [], buffers, [], early)
            self.check(prepare())

    def with_code(self, binary: Binary) -> CpuExecutable:
        """Other code for the same schedule, which shares the constants and the work on them."""
        other = copy.copy(self)
        other._binary, other._library = binary, self._link(binary)
        return other

    def entry_point(
        self, arguments: Sequence[Argument], sizes: Sequence[int], workspace: int
    ) -> Callable[..., int]:
        """A function of the arrays, whose result is `NOT_AS_PLANNED` or else for `check`."""
        return runtime.entry_point(
            self._library, codegen.KERNEL, arguments, self._buffers, sizes, workspace
        )

    @property
    def addresses(self) -> tuple[int, list[int]]:
        """Of its function, and of the buffers that follow the arguments."""
        return self._library.address(codegen.KERNEL), [x.ctypes.data for x in self._buffers]

    def check(self, status: int) -> None:
        if status == runtime.OUT_OF_MEMORY:
            raise MemoryError("there is not enough memory for the kernel's intermediate tensors")
        assert status >= 0
        if status and (error := vars(intrinsics.raised).pop("error", None)):
            raise error
        if status:
            message = self._binary.failures[status - 1]
            raise (TargetError if message == codegen.REFUSED else OutOfBoundsError)(message)

    def _link(self, binary: Binary) -> jit.Library:
        imports = runtime.imports() | {name: address_of(x) for name, x in self._functions.items()}
        exports = [codegen.KERNEL, *([] if binary.prepare is None else [codegen.PREPARE])]
        return jit.Library(binary.code, exports, imports)


def aligned_empty(shape: tuple[int, ...], dtype: str) -> Array:
    """An array that starts on a cache line, so that no vector access straddles two needlessly."""
    size = math.prod(shape) * dtypes.size_of(dtype)
    memory = np.empty(size + CACHE_LINE, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % CACHE_LINE
    return np.ndarray(shape, dtypes.to_numpy(dtype), memory, start)
