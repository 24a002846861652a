"""Tune the kernels here and in another checkout, each for its own time, and race the results.

python -m benchmarks.against ../older --seconds 10 --their-seconds 30
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks import suite
from benchmarks.report import milliseconds

# It uses only what every release has. Each line that it reads asks for a timing.
_SCRIPT = """
import sys, tuner
from benchmarks import suite
case = suite.find(sys.argv[1])
workload = case.workload(**case.sizes)
kernel = tuner.tune(workload.declared(), seconds=float(sys.argv[2]), db=sys.argv[3])
print("ready", flush=True)
for line in sys.stdin:
    print(kernel.benchmark(*workload.inputs.values(), seconds=float(line)).median, flush=True)
"""
_ROUNDS, _ROUND_SECONDS, _PAUSE_SECONDS = 9, 0.1, 0.01


class _Tuned:
    """A kernel in a process of its own, which has one checkout's code."""

    def __init__(self, checkout: Path, name: str, seconds: float, stack: ExitStack) -> None:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        process = subprocess.Popen(
            [sys.executable, "-c", _SCRIPT, name, str(seconds), f"{folder}/empty.db"],
            cwd=checkout,
            env=os.environ | {"PYTHONPATH": str(checkout), "TUNE_CACHE": "off"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        stack.enter_context(process)
        assert process.stdin and process.stdout
        self._requests, self._answers = process.stdin, process.stdout
        if not self._answers.readline():
            raise SystemExit(f"{checkout} could not tune {name}")

    def seconds(self) -> float:
        time.sleep(_PAUSE_SECONDS)  # The other's threads are still spinning.
        print(_ROUND_SECONDS, file=self._requests, flush=True)
        return float(self._answers.readline())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__)
    parser.add_argument("checkout", type=Path, help="the folder of the other source")
    parser.add_argument("names", nargs="*", metavar="NAME", help="workloads (all the kernels)")
    parser.add_argument("--seconds", type=float, default=10, help="of tuning here (10)")
    parser.add_argument("--their-seconds", type=float, default=30, help="and there (30)")
    args = parser.parse_args()
    if not (args.checkout / "benchmarks").is_dir():
        parser.error(f"{args.checkout} is not a checkout of Tilewright")
    sides = (Path(__file__).parents[1], args.seconds), (args.checkout.resolve(), args.their_seconds)
    print("| Workload | Here | There | Speed | Typical |\n|---|--:|--:|--:|--:|")
    speeds = []
    for name in args.names or [case.name for case in suite.SUITE]:
        with ExitStack() as stack:
            kernels = [_Tuned(checkout, name, seconds, stack) for checkout, seconds in sides]
            rounds = [[kernel.seconds() for kernel in kernels] for _ in range(_ROUNDS)]
        here, there = map(min, zip(*rounds, strict=True))
        speeds.append((there / here, statistics.median(b / a for a, b in rounds)))
        cells = name, milliseconds(here), milliseconds(there), *(f"{x:.2f}" for x in speeds[-1])
        print(f"| {' | '.join(cells)} |", flush=True)
    means = (f"{statistics.geometric_mean(x):.2f}" for x in zip(*speeds, strict=True))
    print(f"| Geometric mean | | | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
