"""CUDA's contexts, and the memory and handles that belong to one.

A GPU has one primary context, which nearly every library uses. `pycuda.autoinit` makes another,
with an address space and a default stream of its own. A call runs in the context of its arrays.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from targets.cuda import driver
from targets.cuda.driver import Word, pointer, raw
from targets.errors import DeviceError

_POINTER_CONTEXT, _POINTER_DEVICE = 1, 9  # CUpointer_attribute
_CAPTURE_MODE_RELAXED = 2
_FREE = "cuMemFree_v2"
# Freeing memory waits for the whole GPU, so up to this much is kept for later calls.
_MOST_SPARE_BYTES = 64 << 20

_primaries: dict[int, Context] = {}  # by their handles
_others: dict[int, Context] = {}


class Owned(int):
    """A handle or an address, which is destroyed when the last reference goes, in any thread."""

    context: Context
    destroyer: str

    def __del__(self) -> None:
        self.context.destroy(self.destroyer, self)

    def __reduce__(self) -> NoReturn:
        raise TypeError("what belongs to a GPU's context cannot be pickled or copied")


class _Borrowed(Owned):
    """Memory that goes back to its context, for later work on the same stream."""

    kind: tuple[int, int]  # the stream and the size

    def __del__(self) -> None:
        self.context.give_back(self.kind, int(self))


class Context:
    """It is current within a `with` block, and the thread is left with the one that it had."""

    def __init__(self, handle: int, ordinal: int | None = None) -> None:
        """A primary context comes with the number of its GPU."""
        self.handle = pointer(handle)
        self.is_primary = ordinal is not None
        self._identity = None if self.is_primary else self._present_identity()
        self._process, self._popped = os.getpid(), Word()
        self._spare: dict[tuple[int, int], list[int]] = {}
        self._spare_bytes = 0
        with self:
            self.ordinal = driver.result("cuCtxGetDevice") if ordinal is None else ordinal

    def __enter__(self) -> None:
        if status := raw.cuCtxPushCurrent_v2(self.handle):
            raise driver.failure(status, "cuCtxPushCurrent")

    def __exit__(self, *_: object) -> None:
        raw.cuCtxPopCurrent_v2(self._popped)

    @property
    def is_alive(self) -> bool:
        """Its owner may have destroyed it, and its handle may then be that of a new one."""
        return self.is_primary or self._present_identity() == self._identity

    def create(self, creator: str, destroyer: str, *arguments: object) -> Owned:
        """It must be current."""
        with despite_captures():
            handle = Owned(driver.result(creator, *arguments))
        handle.context, handle.destroyer = self, destroyer
        return handle

    def destroy(self, destroyer: str, handle: int) -> None:
        """At exit the driver does that, and in a forked child it must not be called."""
        if not sys.is_finalizing() and os.getpid() == self._process and self.is_alive:
            with suppress(DeviceError), self, despite_captures():
                driver.attempt(destroyer, handle)

    def allocate(self, size: int) -> Owned:
        memory = Owned(self._new_memory(size))
        memory.context, memory.destroyer = self, _FREE
        return memory

    def borrow(self, stream: int, size: int) -> Owned:
        """Memory for work on a stream. Earlier work there may still be using it, which is safe."""
        try:
            address = self._spare[stream, size].pop()
            self._spare_bytes -= size
        except LookupError:
            address = self._new_memory(size)
        memory = _Borrowed(address)
        memory.context, memory.kind = self, (stream, size)
        return memory

    def give_back(self, kind: tuple[int, int], address: int) -> None:
        """The garbage collector may call this in the midst of any other method."""
        if (size := kind[1]) > _MOST_SPARE_BYTES:
            self.destroy(_FREE, address)
            return
        if self._spare_bytes + size > _MOST_SPARE_BYTES:
            self.free_spare_memory()
        self._spare.setdefault(kind, []).append(address)
        self._spare_bytes += size

    def free_spare_memory(self) -> None:
        spare, self._spare, self._spare_bytes = self._spare, {}, 0
        for addresses in list(spare.values()):
            with suppress(IndexError):
                while True:  # another thread may be taking one too
                    self.destroy(_FREE, addresses.pop())

    def _new_memory(self, size: int) -> int:
        with self, despite_captures():
            try:
                return driver.result("cuMemAlloc_v2", max(size, 1))
            except MemoryError:
                self.free_spare_memory()
                return driver.result("cuMemAlloc_v2", max(size, 1))

    def _present_identity(self) -> int | None:
        return None if raw.cuCtxGetId(self.handle, word := Word()) else word[0]


@functools.cache
def primary(ordinal: int) -> Context:
    handle = driver.primary_context(ordinal).handle
    return _primaries.setdefault(handle, Context(handle, ordinal))


def owner(address: int) -> Context | None:
    """The context in which this memory may be used; None if it is not CUDA's."""
    word, place = Word(), pointer(address)
    if not raw.cuPointerGetAttribute(word, _POINTER_CONTEXT, place) and (handle := word[0]):
        return _primaries.get(handle) or _context_of(handle)
    # Memory from a pool, or that is mapped by hand, belongs to a GPU and to none of its contexts.
    return None if raw.cuPointerGetAttribute(word, _POINTER_DEVICE, place) else primary(word[0])


def _context_of(handle: int) -> Context:
    if (found := _others.get(handle)) and found.is_alive:
        return found
    found, flags, is_active = Context(handle), Word(), Word()
    # To ask for the primary context would create it, which takes hundreds of MiB.
    driver.call("cuDevicePrimaryCtxGetState", found.ordinal, flags, is_active)
    if is_active[0] and driver.primary_context(found.ordinal).handle == handle:
        return primary(found.ordinal)
    _others[handle] = found
    return found


@contextmanager
def despite_captures() -> Iterator[None]:
    """For what is no part of the work that a stream may be capturing, in this thread or another.

    Otherwise CUDA refuses to allocate or to wait meanwhile, and the capture fails too.
    """
    driver.attempt("cuThreadExchangeStreamCaptureMode", mode := Word(_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        driver.attempt("cuThreadExchangeStreamCaptureMode", mode)
