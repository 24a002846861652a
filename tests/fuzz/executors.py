"""Ways to build a schedule and run it, watching the memory around its arguments."""

import ctypes
import mmap
import platform

import numpy as np

import targets
from targets.llvm.runtime import poison_workspace
from targets.target import parse_target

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
    for at_end, poison in ((True, 0xFF), (False, 0x5A)):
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


# Each target, with its weight and a function like `run_natively`.
EXECUTORS = {target: (weight, run_natively) for target, weight in _native_targets().items()}


def draw_target(rng):
    return rng.choices(list(EXECUTORS), [weight for weight, _ in EXECUTORS.values()])[0]


def build(schedule, arguments, target):
    """The kernel, and the function that runs it."""
    return targets.build(schedule, arguments, target), EXECUTORS[target][1]
