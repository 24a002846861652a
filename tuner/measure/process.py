"""A worker process, from the outside."""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from tuner.measure.payload import OPERATOR_RAISED, raise_packed

# A new interpreter, not `multiprocessing`'s: that would run the user's script again. It gets our
# import path without the current folder, where the user may have a `targets.py` of their own.
_BOOTSTRAP = """
import json, sys
sys.path[:] = json.loads(sys.argv[2])
from tuner.measure.worker import serve
serve(int(sys.argv[1]))
"""


class Failure(Exception):
    """A call gave no result. `status` is "error", "wrong", "crash" or "timeout"."""

    def __init__(self, status: str, cause: str) -> None:
        super().__init__(cause)
        self.status = status

    def __reduce__(self) -> tuple[type[Failure], tuple[str, str]]:
        return Failure, (self.status, str(self))


class WorkerProcess:
    def __init__(self) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        self.calls = 0
        self.knows: set[Hashable] = set()  # what it has been told, and need not be told again
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `kill`)
        path = [str(Path(__file__).parents[2]), *(str(entry) for entry in sys.path if entry)]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, str(theirs.fileno()), json.dumps(path)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                # Candidates are compiled once, and would only crowd the cache.
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "TUNE_CACHE": "off"},
                # Ctrl-C is for the tuner, which then ends its workers itself.
                process_group=0,
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send(self, method: str, *arguments: Any) -> None:
        """If the worker has died, the `receive` that follows says so."""
        self.calls += 1
        with contextlib.suppress(OSError):
            self.connection.send((method, arguments))

    def receive(self, timeout: float) -> Any:
        """The answer to the oldest open call. A worker that is late is killed."""
        try:
            if not self.connection.poll(max(timeout, 0)):
                self.kill()
                raise Failure("timeout", "it did not finish in the time allowed")
            status, result = self.connection.recv()
        except (EOFError, OSError):
            raise self._crash() from None
        if status == OPERATOR_RAISED:
            raise_packed(result)
        if status == "crash":
            self.kill()
        if status:
            raise Failure(status, result)
        return result

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._process.stdin, self.connection, self._log):
            if stream is not None:
                stream.close()

    def _crash(self) -> Failure:
        code = self._process.wait()
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        self.kill()
        how = (
            f"was killed by {signal.Signals(-code).name}"
            if code < 0
            else f"exited with status {code}"
        )
        return Failure("crash", ": ".join([f"its worker {how}", *last_words]))
