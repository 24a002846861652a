"""Ways to build a schedule and run it, watching the memory around its arguments."""

import ctypes
import mmap
import platform
from typing import NamedTuple
from unittest import mock

import numpy as np

import targets
from schedules.lower.program import Program
from schedules.schedule import graph_of
from schedules.state import Graph
from targets.compilation import Compilation
from targets.llvm import codegen
from targets.llvm.runtime import poison_workspace
from targets.target import parse_target
from tests.fuzz import aarch64

# Whether it is the end of each buffer that meets a fence, and the byte that poisons the rest.
FENCES = ((True, 0xFF), (False, 0x5A))
EMULATED_SHARE = 0.05

_PROT_NONE = 0
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class Fenced:
    """A copy of an array with one end against an unreadable page, and poison at the other."""

    def __init__(self, array, at_end, poison):
        page = mmap.PAGESIZE
        inside = (array.nbytes // page + 2) * page
        memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
        for fence in (0, page + inside):
            assert _mprotect(memory.ctypes.data + fence, page, _PROT_NONE) == 0
        memory = memory[page:-page]
        memory[:] = self.poison = poison
        start = inside - array.nbytes if at_end else 0
        self.zone = memory[:start] if at_end else memory[array.nbytes :]
        self.array = np.ndarray(array.shape, array.dtype, memory, start)
        self.array[...] = array


def run_natively(kernel, arrays):
    """Call with each end of the arguments against a fence, yielding the arrays after each call."""
    for at_end, poison in FENCES:
        fenced = [Fenced(array, at_end, poison) for array in arrays]
        for parameter, x in zip(kernel.parameters, fenced, strict=True):
            if parameter.is_output:
                x.array.reshape(-1).view(np.uint8)[:] = poison
        poison_workspace()
        kernel(*(x.array for x in fenced))
        for parameter, x in zip(kernel.parameters, fenced, strict=True):
            assert (x.zone == x.poison).all(), f"memory next to {parameter.name} was written"
        yield [x.array.copy() for x in fenced]


def _native_targets():
    weights = {"llvm": 7, "llvm -threads=3": 1.5}
    if platform.machine() == "x86_64":
        weights |= {
            "llvm -mcpu=x86-64": 1.5,
            "llvm -mcpu=x86-64-v3": 0.5,
            "llvm -mcpu=x86-64-v4": 2,
        }
    return {target: weight for target, weight in weights.items() if parse_target(target).runs_here}


NATIVE_TARGETS = _native_targets()


def draw_target(rng):
    """A target, and whether its program may call Python, which is alike on every host."""
    native = rng.choices(list(NATIVE_TARGETS), list(NATIVE_TARGETS.values()))[0]
    emulated = rng.choice(aarch64.TARGETS)
    if rng.random() < EMULATED_SHARE:
        return native if aarch64.missing_tools() else emulated, False
    return native, True


def is_gpu(target):
    return target.startswith("cuda")


def run_on_gpu(kernel, arrays):
    """The emulator poisons outputs and scratch itself, and its sanitizer watches their ends."""
    arrays = [array.copy() for array in arrays]
    kernel(*arrays)
    yield arrays


class Built(NamedTuple):
    """A kernel, with the very program that was compiled for it."""

    kernel: targets.Kernel
    graph: Graph
    program: Program
    code: Compilation

    def run(self, arrays, sizes):
        """Yield the arrays after a call with each of `FENCES`."""
        if is_gpu(self.kernel.target):
            return run_on_gpu(self.kernel, arrays)
        if aarch64.is_emulated(self.kernel.target):
            return aarch64.run(self, arrays, sizes, FENCES)
        return run_natively(self.kernel, arrays)


def build(schedule, arguments, target):
    if is_gpu(target):
        kernel = targets.build(schedule, arguments, target)
        if parse_target(target).is_emulated:  # the same text must suit NVRTC too
            kernel.source("ptx")
        code = kernel._routine.calls[0].code
        return Built(kernel, graph_of(schedule), code.program, code)
    with mock.patch.object(codegen, "ModuleWriter", wraps=codegen.ModuleWriter) as writer:
        kernel = targets.build(schedule, arguments, target)
    program, _ = writer.call_args.args
    return Built(kernel, graph_of(schedule), program, kernel._routine.calls[0].code)
