"""The parts of the check, and the pieces that they come in. The most telling are first.

Run as a module, it does one part and writes the result to a file.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.gpu import calls, contest, workloads
from targets.target import parse_target

ROOT = Path(__file__).parents[2]

_DRIVER, _SPACES = "tests/targets/cuda/test_driver.py", "tests/tuner/test_gpu_space.py"
# pytest's arguments. Each test that is marked `card` is in one of these.
TESTS = {
    "test-calls": [_DRIVER],
    "test-kernels": ["tests/targets", "tests/schedules", "tests/te", f"--ignore={_DRIVER}"],
    "test-tuner": ["tests/tuner", f"--ignore={_SPACES}"],
    "test-spaces": [_SPACES],
    "test-random": ["tests/fuzz"],
}
# Besides its tuning, a workload is allowed half a minute, and a network a minute and a half.
PIECES = {
    "1": ["test-calls", "calls", "test-kernels", "test-tuner"],
    "2": ["matmul", "matmul-f16", "softmax", "attention-f16", "sum"],
    "3": ["resnet50", "minilm", "gemv-bf16"],
    "4": ["conv-wide-nhwc", "conv-wide-f16", "transpose", "layer-norm", "pairwise-l1"],
    "5": ["test-spaces", "test-random"],
    "6": ["conv-wide-nchw", "depthwise", "max-pool3d", "trilinear", "depth-to-space"],
    "7": ["matmul-bf16", "attention-bf16", "conv-wide-bf16"],
}
PARTS = [part for piece in PIECES.values() for part in piece]


def run(part: str, target: str, seconds: float, shrink: int) -> dict[str, Any]:
    if part in TESTS:
        return _tested(part, target)
    if part != "calls":
        return {"outcome": "right"} | contest.run(workloads.jobs(shrink)[part], target, seconds)
    if (gpu := parse_target(target)).is_emulated:
        return {"outcome": "skipped: the emulator has no driver to call"}
    rows = dict(calls.rows(gpu.ordinal))
    return {"outcome": ", ".join(rows.values()), "host_times": rows}


def _tested(part: str, target: str) -> dict[str, Any]:
    """A fault spoils the rest of its process, so the log's first failure is the one to read."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "card", "--gpu", target, *TESTS[part]]
    command += ["-n", "auto", "--maxprocesses", "8"]
    summary = ""
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as tests:
        for summary in tests.stdout or ():
            print(summary, end="", flush=True)
    return {"failed": bool(tests.returncode), "outcome": summary.strip()}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(run(*json.loads(sys.argv[2]))))
