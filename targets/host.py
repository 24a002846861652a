"""All that is particular to Linux. A port to another system starts by rewriting this module.

It has Linux's account of the machine (cores, quotas, caches, Arm's extensions), the names of system
libraries, the numbers that native code passes to system calls, a lock among all the machine's
processes, and what makes `fork` safe beside other threads. The rest of Tilewright assumes only
POSIX, and that an exported library is for Linux too.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import gc

# Its handler of `fork` takes a lock that imports need. Those that register first run last.
import logging  # noqa: F401
import math
import mmap
import os
import re
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from te.lang.dtypes import Array

if sys.platform != "linux":
    raise ImportError(
        f"Tilewright builds and runs kernels only on Linux, and this is {sys.platform!r}. Use a "
        "Linux container or virtual machine, such as Docker's or WSL"
    )

T = TypeVar("T")
Lock = AbstractContextManager[Any]

MATHS_LIBRARY, CUDA_DRIVER = "libm.so.6", "libcuda.so.1"
# The runtime's LLVM IR names these with a dollar sign.
NATIVE_CONSTANTS = {"CLOCK_MONOTONIC": time.CLOCK_MONOTONIC, "MADV_HUGEPAGE": mmap.MADV_HUGEPAGE}

# Extensions of AArch64 that kernels may use, by LLVM's names: for each word of the auxiliary vector
# (AT_HWCAP and AT_HWCAP2), each one's bit. See Linux's <asm/hwcap.h>.
AARCH64_HWCAPS = {
    16: {"neon": 1, "lse": 8, "sha3": 17, "dotprod": 20, "sve": 22},
    26: {"sve2": 1, "i8mm": 13},
}

PACKAGES = "te", "schedules", "targets", "tuner"
_OBJECTS_BETWEEN_COLLECTIONS, _NEVER = 50_000, 1 << 30
_NAP_SECONDS = 0.02
_fork_locks: list[Lock] = []
_forking = threading.local()


def usable_cores() -> int:
    """The cores in the affinity mask, or fewer if a cgroup's quota pays for no more."""
    return math.ceil(min(len(os.sched_getaffinity(0)), cpu_quota()))


@functools.cache
def cpu_quota(root: Path = Path("/")) -> float:
    """How many cores' worth of time this process may take: 1.5 under `docker --cpus=1.5`.

    Its own cgroup and each one above it may set a quota, and the least counts. See cgroups(7).
    """
    quotas = [math.inf]
    with suppress(OSError):
        for group, files in _cpu_cgroups(root):
            # A group may lack the controller. No limit is "max" in version 2, and -1 in version 1.
            with suppress(OSError):
                quota, period = " ".join((group / x).read_text() for x in files).split()
                if quota.isdecimal():
                    quotas.append(int(quota) / int(period))
    return min(quotas)


def _cpu_cgroups(root: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """The folder of each cgroup around this process, and the files of its quota and period."""
    own: dict[str, Path] = {}
    for line in (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines():
        _, controllers, path = line.split(":", 2)
        own |= dict.fromkeys(controllers.split(","), Path(path))
    for line in (root / "proc/self/mountinfo").read_text(errors="surrogateescape").split("\n")[:-1]:
        fields = line.split(" ")
        kind, options = fields[fields.index("-") + 1], fields[-1].split(",")
        files: tuple[str, ...]
        if kind == "cgroup2" and "" in own:
            group, files = own[""], ("cpu.max",)
        elif kind == "cgroup" and "cpu" in options and "cpu" in own:
            group, files = own["cpu"], ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        else:
            continue
        # A container's mount shows only the groups from `top` down.
        top, mount = (re.sub(r"\\([0-7]{3})", lambda x: chr(int(x[1], 8)), x) for x in fields[3:5])
        if group.is_relative_to(top):
            inner = group.relative_to(top)
            yield from ((root / mount.lstrip("/") / x, files) for x in (inner, *inner.parents))


@functools.cache
def cpu_model(root: Path = Path("/")) -> str | None:
    """The processor's name. An Arm one has only numbers, and may have cores of several kinds."""
    lines = [x.partition(":") for x in (root / "proc/cpuinfo").read_text().splitlines()]
    makers, parts, names = (
        [value.strip() for key, _, value in lines if key.strip() == wanted]
        for wanted in ("CPU implementer", "CPU part", "model name")
    )
    if kinds := sorted({f"{maker}:{part}" for maker, part in zip(makers, parts, strict=False)}):
        return f"Arm {' '.join(kinds)}"
    return names[0] if names else None


def aarch64_features() -> dict[str, bool]:
    """Whether this AArch64 process may use each of the extensions in `AARCH64_HWCAPS`."""
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return {
        name: bool(getauxval(word) >> bit & 1)
        for word, bits in AARCH64_HWCAPS.items()
        for name, bit in bits.items()
    }


@functools.cache
def cache_sizes() -> dict[int, int]:
    """The bytes of data cache at each level that Linux knows of."""
    return {
        int(size.with_name("level").read_text()): int(size.read_text().strip("K\n")) << 10
        for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        if size.with_name("type").read_text().strip() != "Instruction"
    }


def names_descriptor(path: Path) -> bool:
    """Whether it stands for a file that is already open, as /dev/stdout and /dev/fd/3 do."""
    for _ in range(40):  # Linux follows no more links
        if re.fullmatch(r"/proc/\d+(/task/\d+)?/fd", os.path.realpath(path.parent)):
            return True
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return False


def is_stdout(path: Path) -> bool:
    return names_descriptor(path) and path.samefile("/dev/stdout")


def try_machine_lock(name: str) -> Lock | None:
    """Take a lock among all processes, whichever user's they are; or None if another has it.

    It is the name of an abstract socket, which leaves no file and goes with its process. The end
    of a `with` block on the result releases it. See unix(7).
    """
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0tilewright {name}")
    except OSError as error:
        lock.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    return lock


@contextmanager
def collecting_seldom(is_brief: bool = False) -> Iterator[None]:
    """For work that makes many objects that last, which each collection would walk through.

    If it `is_brief`, none of them joins the oldest generation, which has all that is imported.
    """
    before = gc.get_threshold()
    if not 0 < before[0] < _OBJECTS_BETWEEN_COLLECTIONS:  # then another has seen to it
        yield
        return
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, _NEVER if is_brief else before[1])
    try:
        yield
    finally:
        gc.set_threshold(*before)


def return_free_memory(only_recent: bool = False) -> None:
    """Collect garbage, and have glibc give the system the pages of freed blocks, which it keeps."""
    gc.collect(1 if only_recent else 2)
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def in_huge_pages(sizes: Sequence[int]) -> list[Array]:
    """Arrays of so many zero bytes, side by side. Each gives its memory back when it goes.

    Linux hands out and looks up pages of 2 MiB far faster than small ones. But NumPy asks for them
    only for an array of 4 MiB, and most of a network's weights are smaller.
    """
    lengths = [size + -size % mmap.PAGESIZE for size in sizes]
    try:
        block = mmap.mmap(-1, max(sum(lengths), 1), mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {sum(lengths):,} bytes: {error.strerror}") from None
    with suppress(OSError):  # Linux may be built without them
        block.madvise(mmap.MADV_HUGEPAGE)
    arrays, start = [], 0
    for size, length in zip(sizes, lengths, strict=True):
        arrays.append(array := np.ndarray((size,), np.uint8, block, start))
        if length:
            weakref.finalize(array, block.madvise, mmap.MADV_DONTNEED, start, length).atexit = False
        start += length
    return arrays


class Background(threading.Thread, Generic[T]):
    """Work that is done on a thread of its own, and that the process's exit waits for.

    Each waits for the earlier ones, so that together they take one core.
    It must be safe beside a `fork`: it calls no BLAS, and takes no lock but a `fork_lock`.
    """

    def __init__(self, function: Callable[[], T]) -> None:
        super().__init__(name="tilewright", daemon=False)
        self._function, self._outcome = function, Future[T]()
        self._earlier = _background_threads()
        try:
            self.start()
        except RuntimeError:  # no more threads can be had
            self.run()

    def run(self) -> None:
        while self._earlier:
            self._earlier.pop().join()
        try:
            self._outcome.set_result(vars(self).pop("_function")())
        except Exception as error:
            self._outcome.set_exception(error)

    def result(self) -> T:
        return self._outcome.result()


def wait_for_background() -> None:
    for thread in _background_threads():
        thread.join()


def _background_threads() -> list[threading.Thread]:
    return [x for x in threading.enumerate() if isinstance(x, Background) and x.is_alive()]


def has_busy_threads() -> bool:
    """Whether a thread of the user's may be at work. OpenBLAS would hang if that met a `fork`."""
    if sum(not isinstance(x, Background) for x in threading.enumerate()) == 1:
        return False
    wait_for_background()
    before = time.process_time()
    time.sleep(_NAP_SECONDS)
    return time.process_time() - before > _NAP_SECONDS / 10


def in_forked_child(function: Callable[[], None]) -> None:
    os.register_at_fork(after_in_child=function)


def fork_lock(innermost: Lock | None = None) -> Lock:
    """A reentrant lock that `fork` waits for, so that a child never finds its work half done.

    A child has only the thread that forked. Whatever another had locked, in LLVM, NVRTC, SQLite or
    an import, would stay locked for ever. A thread must not hold two of these locks, except that
    it may take the `innermost`, a library's own, while it holds another.
    """
    lock = innermost or threading.RLock()
    _fork_locks.insert(len(_fork_locks) if innermost else 0, lock)
    return lock


def _before_fork() -> None:
    _forking.held = held = ExitStack()
    for lock in list(_fork_locks):
        held.enter_context(lock)
    _forking.is_alone = len(sys._current_frames()) == 1


def _after_fork() -> None:
    _forking.held.close()


def _unlock_cached_properties() -> None:
    """Python 3.11 has a lock in each `cached_property`, which another thread may have held."""
    if _forking.is_alone:  # the search below copies thousands of pages
        return
    modules = [x for name, x in sys.modules.items() if name.partition(".")[0] in PACKAGES]
    for owner in {x for module in modules for x in vars(module).values() if isinstance(x, type)}:
        for member in vars(owner).values():
            if isinstance(member, functools.cached_property):
                vars(member)["lock"] = threading.RLock()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
if sys.version_info < (3, 12):
    in_forked_child(_unlock_cached_properties)

# Around the import of a large package that is put off until it is needed.
importing = fork_lock()
