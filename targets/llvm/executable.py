"""Machine code: compiled in one process, and loaded in that one or another."""

from __future__ import annotations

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
    """A binary that is loaded. `graph` has the functions that it calls."""

    def __init__(self, binary: Binary, graph: Graph) -> None:
        self._binary = binary
        self._functions = functions = intrinsics.imported_functions(graph)
        imports = runtime.imports() | {name: address_of(x) for name, x in functions.items()}
        exports = [codegen.KERNEL, *([] if binary.prepare is None else [codegen.PREPARE])]
        self._library = jit.Library(binary.code, exports, imports)
        self.address = self._library.address(codegen.KERNEL)

    def precompute(
        self, constants: Sequence[Array], into: Sequence[Array] = (), *, argument_count: int
    ) -> list[Array]:
        """Do the work on the constants, which are in their layouts but need not be aligned.

        The results go `into` arrays of zeros, so that equal tensors have equal padding.
        """
        new = (aligned_empty((n,), "uint8", np.zeros) for n in self._binary.precomputed)
        precomputed = list(into or new)
        if (workspace := self._binary.prepare) is not None:
            buffers = [*[np.empty(0)] * argument_count, *constants, *precomputed]  # it reads none
            prepare = runtime.entry_point(
                self._library, codegen.PREPARE, [], buffers, [], workspace
            )
            self.check(prepare())
        return precomputed

    def entry_point(
        self,
        arguments: Sequence[Argument],
        buffers: Sequence[Array],
        sizes: Sequence[int],
        workspace: int,
    ) -> Callable[..., int]:
        """A function of the arrays, whose result is `NOT_AS_PLANNED` or else for `check`.

        `buffers` has the constants, and then what was precomputed.
        """
        return runtime.entry_point(
            self._library, codegen.KERNEL, arguments, buffers, sizes, workspace
        )

    def check(self, status: int) -> None:
        if status == runtime.OUT_OF_MEMORY:
            raise MemoryError(runtime.NO_MEMORY)
        assert status >= 0
        if status and (error := vars(intrinsics.raised).pop("error", None)):
            raise error
        if status:
            message = self._binary.failures[status - 1]
            raise (TargetError if message == codegen.REFUSED else OutOfBoundsError)(message)


def aligned_empty(
    shape: tuple[int, ...], dtype: str, allocate: Callable[..., Array] = np.empty
) -> Array:
    """An array that starts on a cache line, so that no vector access straddles two needlessly."""
    size = math.prod(shape) * dtypes.size_of(dtype)
    memory = allocate(size + CACHE_LINE, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % CACHE_LINE
    return np.ndarray(shape, dtypes.to_numpy(dtype), memory, start)
