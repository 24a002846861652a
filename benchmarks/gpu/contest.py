"""One job against PyTorch on the same card: size it, tune it, check both, then time both."""

import math
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import te
import tuner
from benchmarks import method
from benchmarks.gpu.workloads import Job
from benchmarks.lazy import torch
from targets.target import parse_target
from targets.timing import time_calls, wall_clock

SHORTEST_KERNEL = 100e-6
# A GPU is idle until the first launch of a batch arrives.
SHORTEST_GPU_BATCH = 1e-3
# Of the largest value. Rounding the result to float16 alone costs 5e-4.
TOLERANCES = {"float32": method.TOLERANCE, "float16": 2e-3}


def run(job: Job, target: str, seconds: float) -> dict[str, Any]:
    """Under emulation PyTorch runs on the CPU, and no time is reported."""
    gpu = parse_target(target)
    device, clock = ("cpu", wall_clock) if gpu.is_emulated else (f"cuda:{gpu.ordinal}", _by_events)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    if not gpu.is_emulated:
        if not torch.cuda.is_available():
            raise RuntimeError(f"PyTorch {torch.__version__} has no CUDA; install a build that has")
        torch.cuda.set_device(device)

    def median(call: Callable[[], Any]) -> float:
        call()
        return time_calls(
            call, method.ROUND_SECONDS, clock=clock, shortest=SHORTEST_GPU_BATCH
        ).median

    while True:
        inputs, constants = _operands(job, device)
        theirs = partial(job.pytorch, *inputs, *constants)
        # Our kernel, too, should be long enough if it meets its target.
        if median(theirs) >= SHORTEST_KERNEL * max(job.target, 1) or gpu.is_emulated:
            break
        job = job.batched(2)
    kernel = _tuned(job, constants, target, seconds)
    want = job.pytorch(*(x.double() for x in (*inputs, *constants)))
    out = torch.as_tensor(kernel(*inputs))
    errors = {"ours": _error(out, want, job), "pytorch": _error(theirs(), want, job)}
    contenders = {
        "ours": lambda: kernel.benchmark(*inputs, out, seconds=method.ROUND_SECONDS).median,
        "called": partial(median, partial(kernel, *inputs, out)),
        "pytorch": partial(median, theirs),
    }
    rounds = [{who: time() for who, time in contenders.items()} for _ in range(method.ROUNDS)]
    best = {who: min(times[who] for times in rounds) for who in contenders}
    return {
        "shapes": job.inputs,
        "target": job.target,
        "seconds": None if gpu.is_emulated else best,
        "errors": errors,
        "tuning_seconds": seconds,
        "pytorch": torch.__version__,
        "origin": kernel.origin,
        "launches": list(map(repr, kernel.launches)),
        "schedule": kernel.schedule,
    }


def _operands(job: Job, device: str) -> tuple[list[Any], list[Any]]:
    torch.manual_seed(0)
    normal = partial(torch.randn, dtype=getattr(torch, job.dtype), device=device)
    constants = [normal(shape) / math.sqrt(math.prod(shape[1:])) for shape in job.constants]
    if job.channels_last:  # or cuDNN would reorder the weights at each call
        constants[0] = constants[0].contiguous(memory_format=torch.channels_last)
    return list(map(normal, job.inputs)), constants


def _tuned(job: Job, constants: list[Any], target: str, seconds: float) -> Any:
    inputs = [te.placeholder(shape, job.dtype, f"X{n}") for n, shape in enumerate(job.inputs)]
    args = [*inputs, job.formula(*inputs, *(te.constant(x.cpu()) for x in constants))]
    with tempfile.TemporaryDirectory() as folder:
        build = partial(tuner.tune, seconds=seconds) if seconds else tuner.build
        return build(args, target, db=Path(folder, "empty.db"))


def _error(got: Any, want: Any, job: Job) -> float:
    error, limit = float((got - want).abs().max() / want.abs().max()), TOLERANCES[job.dtype]
    if got.shape != want.shape or not error <= limit:
        raise AssertionError(f"a result is wrong: relative error {error:.1e}, limit {limit:.0e}")
    return error


def _by_events(work: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3
