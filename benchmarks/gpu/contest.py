"""One job against PyTorch on the same GPU: size it, tune it, check both, then time both."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import te
import tuner
from benchmarks import method
from benchmarks.gpu.workloads import Job
from benchmarks.lazy import torch
from targets.target import parse_target
from targets.timing import time_calls

SHORTEST_KERNEL = 100e-6
# A GPU is idle until the first launch of a batch arrives.
_SHORTEST_BATCH = 1e-3
_MOST_DOUBLINGS = 10
# Of the largest value. Rounding the result alone costs 5e-4 in float16, and 4e-3 in bfloat16.
TOLERANCES = {"float32": method.TOLERANCE, "float16": 2e-3, "bfloat16": 1.6e-2}
NETWORK_TOLERANCE = 1e-4


class _Ours(NamedTuple):
    """A kernel or an engine, on a job's arrays."""

    call: Callable[[], Any]
    launches_alone: Callable[[], float]
    describe: Callable[[], dict[str, Any]]


def run(job: Job, target: str, seconds: float) -> dict[str, Any]:
    """Under emulation PyTorch runs on the CPU, and nothing is timed."""
    gpu = parse_target(target)
    device = torch.device("cpu") if gpu.is_emulated else torch.device("cuda", gpu.ordinal)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    if not gpu.is_emulated:
        if not torch.cuda.is_available():
            raise RuntimeError(f"PyTorch {torch.__version__} has no CUDA; install a build that has")
        torch.cuda.set_device(device)
        job = job if job.is_network else _long_enough(job, target, device)
    inputs, constants = _operands(job, device)
    theirs = partial(job.pytorch, *inputs, *constants)
    ours = _compiled(job, inputs, constants, target, seconds)
    want = job.pytorch(*(x.double() if x.is_floating_point() else x for x in (*inputs, *constants)))
    errors = {"ours": _error(ours.call(), want, job), "pytorch": _error(theirs(), want, job)}
    result = {"shapes": job.inputs, "errors": errors, "tuning_seconds": seconds}
    if gpu.is_emulated:
        return result
    contenders = {
        "ours": ours.launches_alone,
        "called": partial(_median, ours.call),
        "pytorch": partial(_median, theirs),
    }
    rounds = [{who: time() for who, time in contenders.items()} for _ in range(method.ROUNDS)]
    best = {who: min(times[who] for times in rounds) for who in contenders}
    # By now an engine replays its graph.
    errors["ours"] = max(errors["ours"], _error(ours.call(), want, job))
    # Eager PyTorch's time for a network is mostly the host's, so ours counts too.
    speed = best["pytorch"] / best["called" if job.is_network else "ours"]
    return (
        result | {"seconds": best, "speed": speed, "pytorch": torch.__version__} | ours.describe()
    )


def _long_enough(job: Job, target: str, device: Any) -> Job:
    """With a batch for which PyTorch and our default schedule both take a while."""
    for _ in range(_MOST_DOUBLINGS):
        inputs, constants = _operands(job, device)
        if _median(partial(job.pytorch, *inputs, *constants)) >= SHORTEST_KERNEL and (
            _compiled(job, inputs, constants, target, 0).launches_alone() >= SHORTEST_KERNEL
        ):
            break
        job = job.doubled()
    return job


def _operands(job: Job, device: Any) -> tuple[list[Any], list[Any]]:
    torch.manual_seed(0)
    normal = partial(torch.randn, dtype=getattr(torch, job.dtype), device=device)
    constants = [normal(x.shape) * x.spread + x.mean for x in job.constants()]
    if job.channels_last:  # or cuDNN would reorder the weights at each call
        constants[0] = constants[0].contiguous(memory_format=torch.channels_last)
    if job.tokens:
        return [torch.randint(job.tokens, x, device=device) for x in job.inputs], constants
    return [normal(x) + job.mean for x in job.inputs], constants


def _compiled(
    job: Job, inputs: list[Any], constants: list[Any], target: str, seconds: float
) -> _Ours:
    dtype = "int64" if job.tokens else job.dtype
    tensors = [te.placeholder(shape, dtype, f"X{n}") for n, shape in enumerate(job.inputs)]
    args = [*tensors, job.formula(*tensors, *(te.constant(x.cpu()) for x in constants))]
    out = inputs[0].new_empty(args[-1].shape, dtype=getattr(torch, job.dtype))
    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder, "empty.db")
        if job.is_network:
            engine = tuner.compile_model(args, target, seconds=seconds, db=db)
            return _Ours(
                lambda: engine.run(inputs, [out])[0],
                lambda: engine.benchmark(inputs, method.ROUND_SECONDS).median,
                lambda: {"explained": engine.explain(inputs)},
            )
        kernel = (partial(tuner.tune, seconds=seconds) if seconds else tuner.build)(
            args, target, db=db
        )
    return _Ours(
        partial(kernel, *inputs, out),
        lambda: kernel.benchmark(*inputs, out, seconds=method.ROUND_SECONDS).median,
        lambda: {
            "origin": kernel.origin,
            "launches": [x.as_data() for x in kernel.launches],
            "schedule": kernel.schedule,
        },
    )


def _error(got: Any, want: Any, job: Job) -> float:
    limit = NETWORK_TOLERANCE if job.is_network else TOLERANCES[job.dtype]
    error = float((got - want).abs().max() / want.abs().max())
    if got.shape != want.shape or not error <= limit:
        raise AssertionError(f"a result is wrong: relative error {error:.1e}, limit {limit:.0e}")
    return error


def _median(call: Callable[[], Any]) -> float:
    call()
    return time_calls(call, method.ROUND_SECONDS, clock=_by_events, shortest=_SHORTEST_BATCH).median


def _by_events(work: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3
