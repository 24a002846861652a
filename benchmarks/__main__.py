"""Measure Tilewright: every part, or those that are named."""

import argparse
import importlib
import math
from pathlib import Path

from benchmarks import kernels, method, suite

_PARTS = {
    "kernels": "each workload below, against the libraries (20 min)",
    "other-shapes": "each kind of kernel at other sizes (17 min)",
    "networks": "five whole networks, before and after tuning (30 min)",
    "search": "the cost model against random sampling and analysis (15 min)",
    "threads": "scaling, the start of a parallel loop, and idling (1 min)",
    "overheads": "calls, imports, lowering and trials a second (3 min)",
}


def _parser() -> argparse.ArgumentParser:
    cases = (
        f"  {case.name}:{','.join(f'{size}={value}' for size, value in case.sizes.items())}"
        for case in suite.SUITE
    )
    parts = (f"  {name:13} {meaning}" for name, meaning in _PARTS.items())
    networks = f"networks: {' '.join(suite.NETWORKS)} {' '.join(suite.MORE_NETWORKS)}"
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(
            ["parts:", *parts, "", "workloads and their sizes:", *cases, "", networks]
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="a part, a network, matmul, or matmul:m=768,n=640")
    add("--seconds", type=float, metavar="S", help="tuning time; 0 for none (30; networks: 300)")
    add("--json", type=Path, metavar="FOLDER", help="also write every timing and schedule here")
    add("--libraries-only", action="store_true", help="for kernels: skip Tilewright")
    return parser


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    if not 0 <= (args.seconds or 0) < math.inf:
        parser.error(f"--seconds must be 0 or more, and finite, not {args.seconds:g}")
    method.keep_freed_pages()
    names = args.names or list(_PARTS)
    networks = [x for x in names if x in (*suite.NETWORKS, *suite.MORE_NETWORKS)]
    try:  # A mistake in the command should show now, not after minutes of tuning.
        cases = [suite.find(x) for x in names if x not in (*_PARTS, *networks)]
        for case in cases:
            case.workload(**case.sizes)
        if args.json:
            args.json.mkdir(exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    def output(part: str) -> Path | None:
        return args.json / f"{part}.json" if args.json else None

    def seconds(usual: float) -> float:
        return usual if args.seconds is None else float(args.seconds)

    tables = {
        "kernels": [*(suite.SUITE if "kernels" in names else []), *cases],
        "other-shapes": list(
            map(suite.find, suite.OTHER_SHAPES if "other-shapes" in names else [])
        ),
    }
    for part, chosen in tables.items():
        if chosen:
            budget = None if args.libraries_only else seconds(30)
            print(kernels.table(chosen, budget, output(part)), end="\n\n", flush=True)
    if chosen_networks := [*(suite.NETWORKS if "networks" in names else []), *networks]:
        table = importlib.import_module("benchmarks.networks").table
        print(table(chosen_networks, seconds(300), output("networks")), end="\n\n", flush=True)
    for part in (x for x in ("search", "threads", "overheads") if x in names):
        print(importlib.import_module(f"benchmarks.{part}").table(), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
