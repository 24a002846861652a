"""What runs in a Dask worker: a `LocalRunner` for each tuning run.

Dask would run a crashing task again, and cannot stop a hung one. So candidates run in the runner's
processes, and these functions are called on a chosen worker, outside Dask's scheduling.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from targets import host
from targets.device import Device
from targets.target import parse_target
from te.errors import TilewrightError
from te.version import __version__
from tuner.measure.pool import LocalRunner, OutOfTime, worker_count
from tuner.measure.process import Failure

# A client that is silent for this long is taken to be gone.
_IDLE_SECONDS = 600.0
_POLL_SECONDS = 0.005

Call = tuple[str, tuple[Any, ...]]


class Description(NamedTuple):
    release: str
    device: Device
    processes: int


class _RunState:
    def __init__(self, runner: LocalRunner) -> None:
        self.runner = runner.__enter__()
        self.lock = threading.Lock()
        self.last_used = time.monotonic()


_runs: dict[str, _RunState] = {}


def describe(target: str) -> Description:
    (device := parse_target(target)).check_runs_here()
    return Description(__version__, device.pinned(), worker_count())


async def serve(run: str, target: str, calls: Sequence[Call], seconds: float) -> Any:
    """The result of the last of some calls of a run's runner, or what one of them raised."""
    import asyncio  # which is slow to import, and has come with Dask

    return await asyncio.to_thread(_serve, run, target, calls, time.monotonic() + seconds)


def close(run: str) -> None:
    threading.Thread(target=_close, args=[run], daemon=True).start()


def _serve(run: str, target: str, calls: Sequence[Call], deadline: float) -> Any:
    if calls[0][0] == "open":
        _close(run)
        (_, (declared, inputs)), *calls = calls
        _runs[run] = _RunState(LocalRunner(declared, inputs, deadline))
        threading.Thread(target=_close_when_idle, args=[run], daemon=True).start()
    state, result = _runs[run], None
    try:
        with state.lock, _alone_on(parse_target(target), deadline):
            state.runner.deadline = deadline
            for method, arguments in calls:
                result = getattr(state.runner, method)(*arguments)
    except (Failure, OutOfTime, TilewrightError) as error:
        return error
    finally:
        state.last_used = time.monotonic()
    return result


def _close(run: str) -> None:
    if state := _runs.pop(run, None):
        state.runner.deadline = 0  # a call that is under way ends at its next step
        with state.lock:
            state.runner.__exit__()


def _close_when_idle(run: str) -> None:
    while state := _runs.get(run):
        if not state.lock.locked() and time.monotonic() > state.last_used + _IDLE_SECONDS:
            _close(run)
        time.sleep(_IDLE_SECONDS / 20)


def _alone_on(device: Device, deadline: float) -> host.Lock:
    """Wait until no other worker of this machine is using the device."""
    while not (lock := host.try_machine_lock(device.lock_name)):
        if time.monotonic() >= deadline:
            raise OutOfTime
        time.sleep(_POLL_SECONDS)
    return lock
