"""Doing work ahead on the other cores.

    with cache.in_memory():
        work_ahead([task.prepare for task in tasks])     # on all cores
        for task in tasks:
            task.prepare()                               # finds its slow parts in the cache

The jobs run for nothing but the entries that they add to the compile cache. This process takes
some, and copies of it take the rest and send it theirs. So no job and no result needs a form in
which to travel, and whatever becomes of a copy costs only time: the work is then done where it is
needed, and an error is raised there.

The copies are forked. A new interpreter would take longer to start than a small model to compile.
"""

from __future__ import annotations

import gc
import os
import pickle
import select
import signal
import struct
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO, NoReturn

from targets import cache, host

Job = Callable[[], object]

_JOBS_FOR_A_COPY, _MOST_PROCESSES = 2, 16
# A copy is given up after this long, plus so many times this process's longest job.
_PATIENCE_SECONDS, _PATIENCE = 5.0, 5
_NUMBER = struct.Struct("H")
_QUEUE_LENGTH = select.PIPE_BUF // _NUMBER.size  # which any pipe holds


def work_ahead(jobs: Sequence[Job]) -> None:
    """They are taken in order, so the long ones should come first."""
    copies = min(host.usable_cores(), _MOST_PROCESSES, -(-len(jobs) // _JOBS_FOR_A_COPY)) - 1
    if copies < 1 or host.has_busy_threads():
        return
    with cache.in_memory() as entries, suppress(OSError), ExitStack() as stack:
        queue = stack.enter_context(_queue(len(jobs)))
        waits = [stack.enter_context(_copy(jobs, queue, entries)) for _ in range(copies)]
        deadline = _PATIENCE * max(_work(jobs, queue), default=0) + _PATIENCE_SECONDS
        deadline += time.monotonic()
        for wait in waits:
            wait(deadline)


@contextmanager
def _queue(count: int) -> Iterator[int]:
    """A pipe with the jobs' numbers. Each read takes one, whichever process makes it."""
    out, into = os.pipe()
    with open(out, "rb", buffering=0):
        with open(into, "wb") as stream:
            stream.write(b"".join(map(_NUMBER.pack, range(min(count, _QUEUE_LENGTH)))))
        yield out


def _work(jobs: Sequence[Job], queue: int) -> Iterator[float]:
    """Take jobs while there are any, and give the seconds of each."""
    while number := os.read(queue, _NUMBER.size):
        start = time.monotonic()
        with suppress(Exception):
            jobs[_NUMBER.unpack(number)[0]]()
        yield time.monotonic() - start


@contextmanager
def _copy(
    jobs: Sequence[Job], queue: int, entries: dict[str, bytes]
) -> Iterator[Callable[[float], None]]:
    """Fork one. The function waits for its end until a deadline, and takes its entries."""
    ours, theirs = os.pipe()  # which closes when it ends
    with tempfile.TemporaryFile() as results, open(ours, "rb"):

        def wait(deadline: float) -> None:
            ending = select.poll()
            ending.register(ours)
            ending.poll(max(deadline - time.monotonic(), 0) * 1000)
            os.kill(process, signal.SIGKILL)
            results.seek(0)
            with suppress(EOFError, pickle.UnpicklingError):
                while True:
                    entries.update(pickle.load(results))

        with open(theirs, "wb"), warnings.catch_warnings(action="ignore"):  # of BLAS's threads
            if not (process := os.fork()):
                _serve(jobs, queue, entries, results)
        try:
            yield wait
        finally:
            os.kill(process, signal.SIGKILL)
            os.waitpid(process, 0)


def _serve(jobs: Sequence[Job], queue: int, entries: dict[str, bytes], into: BinaryIO) -> NoReturn:
    try:
        gc.freeze()  # the user's garbage may own files, or a GPU's memory
        parent, sent = os.getppid(), set(entries)
        for _ in _work(jobs, queue):
            pickle.dump({name: entries[name] for name in entries.keys() - sent}, into)
            into.flush()
            sent.update(entries)
            if os.getppid() != parent:
                break
    finally:
        os._exit(0)
