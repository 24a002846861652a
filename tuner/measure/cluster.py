"""A Dask cluster, and a runner that spreads its work over the workers of one kind.

Dask only finds the workers and carries calls to them; see `remote` for why. Times from different
hardware cannot be compared, so only the commonest kind of device takes part. Even like machines
differ, so each times candidates against its own runs of the default schedule, and returns a ratio.

Workers come and go. The runner keeps a log of the calls that set a worker up, and how far each has
got in it. Before a worker is given anything to do, it catches up, as a replica does from a log:

    log          open, add, calibrate, set_baseline
    worker A     has heard 4: measure(candidate)
    worker B     has just joined: open, add, calibrate, set_baseline; then measure(candidate)

If a worker is lost, its call goes to another. A candidate that has been under way on three lost
workers is taken to be the cause, and fails.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import math
import threading
import time
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from targets.device import Device
from targets.errors import TargetError
from targets.target import parse_target
from te.lang.dtypes import Array
from te.version import __version__
from tuner.errors import TuningError, TuningWarning
from tuner.measure import remote
from tuner.measure.payload import Payload
from tuner.measure.pool import OutOfTime
from tuner.measure.process import Failure
from tuner.measure.remote import Call, Description
from tuner.measure.worker import CompiledCandidate
from tuner.records.schema import Entry

_CONNECT_SECONDS, _ANSWER_SECONDS, _IMPORT_SECONDS = 5, 10, 60
# For a first worker to join, or a lost one to be started again.
_WAIT_SECONDS, _POLL_SECONDS = 15.0, 0.1
# For an answer to travel.
_GRACE_SECONDS = 2.0
# What has been under way on this many workers as they were lost is taken to be the cause.
_MOST_LOSSES = 3
_MOST_CALLS_AT_ONCE = 256


class NoWorkers(TuningError):
    pass


def kind_of(device: Device) -> str:
    """Times are comparable if this is equal."""
    return f"{device.identity} with {device.threads} threads"


class Cluster:
    """`device` is the commonest among the workers, and `target` stands for it on this machine."""

    def __init__(self, given: Any, target: str) -> None:
        self.asked_target = target
        self._known: dict[str, Description | BaseException] = {}
        self.last_fault: Exception | None = None
        self._is_ours = isinstance(given, str)
        self.client = _connect(given)
        try:
            self.device = self._choose_device()
        except BaseException:
            self.__exit__()
            raise
        self.target = target if self.is_like_here else self.device.nearest_target

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_ours:
            with contextlib.suppress(TimeoutError):
                self.client.close(_ANSWER_SECONDS)

    @property
    def is_like_here(self) -> bool:
        try:
            return kind_of(parse_target(self.asked_target)) == kind_of(self.device)
        except TargetError:  # this machine has no GPU
            return False

    def workers(self) -> dict[str, int]:
        """By address, the processes of each that has the device now."""
        return {
            address: x.processes
            for address, x in self._described().items()
            if isinstance(x, Description) and kind_of(x.device) == kind_of(self.device)
        }

    def leave_out(self, address: str, why: Exception) -> None:
        """For good. A worker that is started again has a new address."""
        self._known[address] = self.last_fault = why

    def within(self, seconds: float, request: Callable[[], Any]) -> Any:
        """A request of the client, which would otherwise wait for ever on a frozen machine."""
        return self.client.sync(request, callback_timeout=seconds if seconds < math.inf else None)

    def _choose_device(self) -> Device:
        give_up = time.monotonic() + _WAIT_SECONDS
        while not (workers := self._described()):
            if time.monotonic() > give_up:
                raise NoWorkers("the cluster has no workers; start one with `dask worker ADDRESS`")
            time.sleep(_POLL_SECONDS)
        devices = [x.device for x in workers.values() if isinstance(x, Description)]
        if not devices:
            raise NoWorkers(f"no worker of the cluster can tune: {next(iter(workers.values()))}")
        counts = Counter(map(kind_of, devices))
        device = min(devices, key=lambda x: (-counts[kind_of(x)], kind_of(x)))
        for address, x in workers.items():
            if not isinstance(x, Description) or kind_of(x.device) != kind_of(device):
                why = f"it has {kind_of(x.device)}" if isinstance(x, Description) else x
                message = f"tuning for {kind_of(device)} leaves out the worker {address}: {why}"
                warnings.warn(message, TuningWarning, stacklevel=2)
        return device

    def _described(self) -> dict[str, Description | BaseException]:
        try:
            present = list(self.within(_ANSWER_SECONDS, self.client.nthreads))
            new = [address for address in present if address not in self._known]
            describe = partial(self.client.run, remote.describe, self.asked_target, workers=new)
            answers = new and self.within(_IMPORT_SECONDS, partial(describe, on_error="return"))
        except Exception as error:  # Dask raises a plain Exception once its client has closed
            raise NoWorkers(f"the cluster no longer answers: {error!r}") from None
        for address, x in dict(answers).items():
            is_other = isinstance(x, Description) and x.release != __version__
            self._known[address] = TuningError(f"it has Tilewright {x.release}") if is_other else x
        return {address: self._known[address] for address in present}


def _connect(given: Any) -> Any:
    try:
        distributed = importlib.import_module("distributed")
    except ImportError as error:
        raise TuningError(
            f"a cluster needs Dask, which cannot be loaded ({error}). Install Tilewright's extra "
            "'cluster', as in: pip install '.[cluster]'"
        ) from None
    if isinstance(given, distributed.Client):
        return given
    if not (isinstance(given, str) and given.strip()):
        raise TuningError(f"expected a Dask scheduler's address, or a Client, got {given!r}")

    import asyncio  # which is slow to import, and has come with Dask

    async def greet() -> None:
        security = distributed.Security().get_connection_args("client")
        async with distributed.rpc(given, connection_args=security) as scheduler:
            await asyncio.wait_for(scheduler.identity(), _CONNECT_SECONDS)

    try:
        # A client would wait for ever on a port that accepts and stays silent. A notebook's thread
        # has an event loop already.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, greet()).result()
        return distributed.Client(given, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        why = (
            str(error)
            or f"no answer in {_CONNECT_SECONDS} s. Check the address, and any certificates"
        )
        raise TuningError(f"cannot reach a Dask scheduler at {given}: {why}") from None


class ClusterRunner:
    """Like `LocalRunner`. Each worker times candidates against its own runs of the default."""

    def __init__(
        self, cluster: Cluster, declared: Payload, inputs: Sequence[Array] | None, deadline: float
    ) -> None:
        self.deadline = deadline
        self._cluster = cluster
        self._run = uuid.uuid4().hex
        # What a worker must have heard before it can take part, and how much of it each has.
        self._setup: list[Call] = [("open", (declared, inputs))]
        self._heard: dict[str, int] = {}
        self._workers: dict[str, int] = {}
        self._busy: set[str] = set()
        self._change = threading.Condition()
        self._threads = ThreadPoolExecutor(_MOST_CALLS_AT_ONCE)

    def __enter__(self) -> ClusterRunner:
        return self

    def __exit__(self, *_: object) -> None:
        self.deadline = -math.inf
        self._threads.shutdown(wait=False, cancel_futures=True)
        with contextlib.suppress(Exception):  # a worker that is not told closes by itself
            if used := [x for x in list(self._heard) if x in self._workers]:
                close = partial(self._cluster.client.run, remote.close, self._run, workers=used)
                self._cluster.within(_GRACE_SECONDS, partial(close, on_error="ignore"))

    @property
    def size(self) -> int:
        return max(sum(self._workers.values()), 1)

    def add(self, variant: str, payload: Payload) -> None:
        self._setup.append(("add", (variant, payload)))

    def compile(
        self, entries: Iterable[Entry], until: float = math.inf
    ) -> list[CompiledCandidate | Failure]:
        """Each worker gets its share at once, so `until` cuts nothing short."""
        self._workers, entries = self._cluster.workers(), list(entries)
        step = max(math.ceil(len(entries) / max(len(self._workers), 1)), 1)
        parts = [entries[n : n + step] for n in range(0, len(entries), step)]
        futures = [self._threads.submit(self._call, "compile", part) for part in parts]
        results = zip(parts, (future.result() for future in futures), strict=True)
        lists = ([x] * len(part) if isinstance(x, Failure) else x for part, x in results)
        return list(itertools.chain.from_iterable(lists))

    def calibrate(self, reference: CompiledCandidate) -> None:
        self._for_all("calibrate", reference)

    def set_baseline(self, default: CompiledCandidate) -> float:
        return float(self._for_all("set_baseline", default))

    def measure_all(
        self, candidates: Sequence[CompiledCandidate], best: Callable[[], float]
    ) -> Generator[float | Failure]:
        """As many are under way as there are workers, so that few are wasted if the run ends."""
        futures: list[Future[Any]] = []
        for n in range(len(candidates)):
            for x in candidates[len(futures) : n + max(len(self._workers), 1)]:
                futures.append(self._threads.submit(self._call, "measure", x, best()))
            yield futures[n].result()

    def share_of_peak(self, candidate: CompiledCandidate, flops: int) -> float:
        return float(self._on_one("share_of_peak", candidate, flops))

    def remeasure(
        self, candidates: Sequence[CompiledCandidate], seconds: float
    ) -> list[float | str]:
        return list(self._on_one("remeasure", candidates, seconds))

    def _for_all(self, method: str, candidate: CompiledCandidate) -> Any:
        result = self._on_one(method, candidate)
        self._setup.append((method, (candidate,)))
        return result

    def _on_one(self, method: str, *arguments: Any) -> Any:
        result = self._call(method, *arguments)
        if isinstance(result, Failure):
            raise result
        return result

    def _call(self, method: str, *arguments: Any) -> Any:
        """On any idle worker, and on another if that one is lost. A Failure is a result."""
        losses = 0
        while losses < _MOST_LOSSES:
            with self._idle_worker() as address:
                is_ready = False
                try:
                    self._catch_up(address)
                    is_ready = True
                    result = self._ask(address, [(method, arguments)])
                except OutOfTime:
                    raise
                except Exception as error:  # a runner's own errors come back as results
                    self._cluster.leave_out(address, error)
                    self._workers = self._cluster.workers()  # which raises if the scheduler is gone
                    losses += is_ready
                    continue
            if isinstance(result, Exception) and not isinstance(result, Failure):
                raise result
            return result
        return Failure("crash", f"{losses} workers were lost while they had it")

    def _catch_up(self, address: str) -> None:
        """What another worker could do and this one cannot is this one's fault."""
        heard = self._heard.setdefault(address, 0)
        if news := self._setup[heard:]:
            if isinstance(error := self._ask(address, news), Exception):
                raise error
            self._heard[address] = heard + len(news)

    def _ask(self, address: str, calls: Sequence[Call]) -> Any:
        """A worker that has frozen costs the rest of the time."""
        cluster, seconds = self._cluster, max(self.deadline - time.monotonic(), 0)
        arguments = self._run, cluster.asked_target, calls, seconds
        request = partial(cluster.client.run, remote.serve, *arguments, workers=[address])
        try:
            return cluster.within(seconds + _GRACE_SECONDS, request)[address]
        except TimeoutError:
            if time.monotonic() >= self.deadline:
                raise OutOfTime from None
            raise

    @contextlib.contextmanager
    def _idle_worker(self) -> Iterator[str]:
        give_up = time.monotonic() + _WAIT_SECONDS
        with self._change:
            while not (idle := [x for x in self._workers if x not in self._busy]):
                if time.monotonic() >= self.deadline:
                    raise OutOfTime
                if self._workers:
                    give_up = time.monotonic() + _WAIT_SECONDS
                elif time.monotonic() > give_up:
                    raise NoWorkers(
                        f"the cluster has lost all its workers: {self._cluster.last_fault!r}"
                    )
                self._change.wait(_POLL_SECONDS)
                self._workers = self._workers or self._cluster.workers()
            self._busy.add(address := idle[0])
        try:
            yield address
        finally:
            with self._change:
                self._busy.remove(address)
                self._change.notify()
