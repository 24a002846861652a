"""The native code that every kernel shares: the entry from Python, and the thread pool.

It is written in LLVM IR and compiled on first use, so that Tilewright needs no C compiler.

**The entry point** (entry.ll). Passing arrays through `ctypes` takes microseconds, which is longer
than a small kernel runs. So a kernel is called as a C extension's function is, by CPython's
`METH_FASTCALL` convention ("Common Object Structures", in the manual of the C API). One native
function serves all kernels. Its `self` is a plan, which says what to call and which arrays fit:

    run = entry_point(library, "tilewright_kernel", [Argument("float32", (4,), False), ...], ...)
    run(x, y)          # 0: it compared the arrays' headers with the plan, and ran without the GIL
    run(x[::-1], y)    # NOT_AS_PLANNED: nothing ran. Python converts x, or says what is wrong

**The thread pool** (pool.ll) runs parallel loops. **A sequence** (sequence.ll) calls kernels
in turn, and looks like one kernel to the entry point. Each file describes its own workings.
"""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Sequence
from string import Template
from typing import Any, NamedTuple

import numpy as np

from targets import host
from targets.llvm import jit
from targets.llvm.codegen import PARALLEL_FOR
from targets.sources import read_source
from te.lang import dtypes
from te.lang.dtypes import Array

NOT_AS_PLANNED, OUT_OF_MEMORY = -1, -2
NO_MEMORY = "there is not enough memory for the kernel's intermediate tensors"
# More than any machine has, and little enough to add to.
MOST_BYTES = 1 << 62

_CALL, _RESET, _POISON = "tilewright_call", "tilewright_reset_pool", "tilewright_poison_workspace"
_SEQUENCE, _USE_TEAM = "tilewright_sequence", "tilewright_use_team"
_METH_FASTCALL = 0x80
_CONTIGUOUS, _ALIGNED, _WRITEABLE = 0x1, 0x100, 0x400

_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
_loading = host.fork_lock()


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class Argument(NamedTuple):
    """The array that an entry point takes at one position."""

    dtype: str
    shape: tuple[int, ...]
    is_output: bool
    strides: tuple[int, ...] = ()
    """In bytes, for an array that is not C-contiguous."""
    target: int | None = None
    """The position of the output whose memory this input is."""

    @property
    def bounds(self) -> tuple[int, int]:
        """Where its memory starts and ends, in bytes from its first element."""
        size = dtypes.size_of(self.dtype)
        if not self.strides:
            return 0, min(math.prod(self.shape) * size, MOST_BYTES)
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return sum(x for x in reaches if x < 0), sum(x for x in reaches if x > 0) + size


class _PackedPlan(bytes):
    """What entry.ll reads, with references that keep everything it points at alive."""

    owners: Any


def pool_source(architecture: str) -> str:
    return _read("pool.ll") + _read(f"pool_{architecture}.ll")


def imports() -> dict[str, int]:
    """The addresses that a kernel's code needs."""
    return {PARALLEL_FOR: _runtime().library.address(PARALLEL_FOR)}


def entry_point(
    library: jit.Library,
    name: str,
    arguments: Sequence[Argument],
    buffers: Sequence[Array],
    sizes: Sequence[int] | Array,
    workspace: int,
) -> Callable[..., int]:
    """A function of exactly these arrays, which calls a kernel with them and with `buffers`."""
    addresses = np.array([buffer.ctypes.data for buffer in buffers], np.uint64)
    lengths = [np.asarray(sizes, np.int64)]
    lengths += [np.array(x.shape + x.strides, np.int64) for x in arguments]
    words = [library.address(name), min(workspace, MOST_BYTES), len(arguments), len(buffers)]
    words += [addresses.ctypes.data, lengths[0].ctypes.data, id(np.ndarray), object.__basicsize__]
    for n, (x, stored) in enumerate(zip(arguments, lengths[1:], strict=True)):
        flags = (0 if x.strides else _CONTIGUOUS) | (_ALIGNED | _WRITEABLE if x.is_output else 0)
        words += [id(dtypes.to_numpy(x.dtype)), flags, len(x.shape), stored.ctypes.data]
        words += [len(stored), *x.bounds, x.is_output, n if x.target is None else x.target]
    plan = _PackedPlan(struct.pack(f"{len(words)}q", *words))
    plan.owners = library, buffers, addresses, lengths
    function: Callable[..., int] = _new_function(ctypes.addressof(_runtime().method), plan, None)
    return function


def sequence_entry_point(
    arguments: Sequence[Argument], table: Array, owned: Sequence[Array], arena: int
) -> Callable[..., int]:
    """A function that makes the calls in a table, which sequence.ll describes."""
    return entry_point(_runtime().library, _SEQUENCE, arguments, owned, table, arena)


def poison_workspace() -> None:
    _runtime().procedure(_POISON)()


class OpenMpTeam:
    """Within a `with` of this, parallel loops run on the OpenMP threads of a loaded library.

    Nothing changes if it has none.
    """

    def __init__(self, library: str) -> None:
        own = ctypes.CDLL(library)  # whose dependencies are searched too
        self._start = getattr(own, "GOMP_parallel", None)
        self._numbering = getattr(own, "omp_get_thread_num", None)
        signature = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
        self._use = signature(_runtime().library.address(_USE_TEAM))

    def __enter__(self) -> None:
        self._use(self._start, self._numbering)

    def __exit__(self, *_: object) -> None:
        self._use(None, self._numbering)


class _Runtime:
    def __init__(self) -> None:
        machine = jit.host_machine()
        template = Template(_read("entry.ll") + _read("sequence.ll"))
        entries = template.substitute(host.NATIVE_CONSTANTS)
        code = jit.object_code(pool_source(machine.triple.partition("-")[0]) + entries, machine)
        names = [_CALL, _RESET, _POISON, _SEQUENCE, _USE_TEAM, PARALLEL_FOR]
        self.library = jit.Library(code, names)
        self.method = _MethodDefinition(b"kernel", self.library.address(_CALL), _METH_FASTCALL)
        self.procedure(_RESET)()
        host.in_forked_child(self.procedure(_RESET))
        # The pool's threads run this code to the last, so it must outlive the interpreter.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def procedure(self, name: str) -> Callable[[], None]:
        return ctypes.CFUNCTYPE(None)(self.library.address(name))


def _runtime() -> _Runtime:
    with _loading:
        return _load()


_load = functools.cache(_Runtime)
_read = functools.partial(read_source, __package__)
