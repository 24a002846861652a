"""Race what this checkout and another one make: tuned kernels, or models' untuned engines.

python -m benchmarks.against ../older --seconds 10 --their-seconds 30
python -m benchmarks.against ../older models
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks import compiles, suite
from benchmarks.checkout import HERE, Process
from benchmarks.report import milliseconds

_TUNING = """
import functools, tuner
from benchmarks import suite
case = suite.find({name!r})
workload = case.workload(**case.sizes)
kernel = tuner.tune(workload.declared(), seconds={seconds})
figures, benchmark = None, functools.partial(kernel.benchmark, *workload.inputs.values())
"""
_ROUNDS, _KERNEL_SECONDS, _ENGINE_SECONDS = 9, 0.1, 0.3
_WRITING_SECONDS = 2  # for a large engine to reach the cache
_MODELS = [name for name in compiles.MODELS if name != compiles.ANY_SIZE]


def _race(name: str, sides: Sequence[tuple[Path, float]]) -> tuple[list[list[float]], list[str]]:
    """Each round's time for each side; and for a model, a row for each kind of compile."""
    with ExitStack() as stack:
        folders = [Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in sides]

        def start() -> Iterator[Process]:
            for (checkout, seconds), folder in zip(sides, folders, strict=True):
                if name in compiles.MODELS:
                    yield stack.enter_context(compiles.started(checkout, name, folder))
                    time.sleep(_WRITING_SECONDS)
                else:
                    script = _TUNING.format(name=name, seconds=seconds)
                    yield stack.enter_context(Process(checkout, script, folder, has_cache=False))

        racers, rows, budget = list(start()), [], _KERNEL_SECONDS
        if name in compiles.MODELS:
            rows = [_compiles(f"{name}, cold", racers), _compiles(f"{name}, warm", list(start()))]
            budget = _ENGINE_SECONDS
        return [[x.seconds(budget) for x in racers] for _ in range(_ROUNDS)], rows


def _compiles(label: str, sides: Sequence[Process]) -> str:
    pairs = [x.figures for x in sides], [x.seconds_until_ready for x in sides]
    cells = (f"{here:.2f} s | {there:.2f} s | {there / here:.1f}" for here, there in pairs)
    return f"| {label} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__)
    parser.add_argument("checkout", type=Path, help="the folder of the other source")
    usual = f"workloads (all the kernels); or {', '.join(_MODELS)}, or models for all of those"
    parser.add_argument("names", nargs="*", metavar="NAME", help=usual)
    parser.add_argument("--seconds", type=float, default=10, help="of tuning a kernel here (10)")
    parser.add_argument("--their-seconds", type=float, default=30, help="and there (30)")
    args = parser.parse_args()
    if not (args.checkout / "benchmarks").is_dir():
        parser.error(f"{args.checkout} is not a checkout of Tilewright")
    sides = (HERE, args.seconds), (args.checkout.resolve(), args.their_seconds)
    names = [name for x in args.names for name in (_MODELS if x == "models" else [x])]
    print("| Workload | Here | There | Speed | Typical |\n|---|--:|--:|--:|--:|")
    speeds, compile_rows = [], []
    for name in names or [case.name for case in suite.SUITE]:
        rounds, rows = _race(name, sides)
        here, there = map(min, zip(*rounds, strict=True))
        speeds.append((there / here, statistics.median(b / a for a, b in rounds)))
        cells = name, milliseconds(here), milliseconds(there), *(f"{x:.2f}" for x in speeds[-1])
        print(f"| {' | '.join(cells)} |", flush=True)
        compile_rows += rows
    means = (f"{statistics.geometric_mean(x):.2f}" for x in zip(*speeds, strict=True))
    print(f"| Geometric mean | | | {' | '.join(means)} |")
    if compile_rows:
        print("\n| Compile | Here | There | Speed | First result here | There | Speed |")
        print("|---|--:|--:|--:|--:|--:|--:|", *compile_rows, sep="\n")


if __name__ == "__main__":
    main()
