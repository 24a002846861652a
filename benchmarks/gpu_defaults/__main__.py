"""Count what the default schedules of many formulas would ask of a GPU. It needs none."""

import argparse
import sys

from benchmarks.gpu_defaults.formulas import CASES
from benchmarks.gpu_defaults.verdict import Verdict, judge

_COLUMNS = "Launches", "Fill", "Sector use", "With L1", "Conflicts", "Occupancy", "Spills"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_defaults", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default, all the formulas")
    parser.add_argument("--arch", nargs="+", default=["sm_80", "sm_90"], help="(sm_80 sm_90)")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in CASES]:
        parser.error(f"there is no formula {unknown[0]!r}; choose from {list(CASES)}")
    print(f"| Formula | Arch | {' | '.join(_COLUMNS)} | Falls short in |")
    print(f"|---|---|{'--:|' * len(_COLUMNS)}---|")
    passed = dict.fromkeys(args.arch, 0)
    for name in (names := args.names or list(CASES)):
        for arch in passed:
            verdict = judge(CASES[name], arch)
            print(f"| {name} | {arch} | {_cells(verdict)} |", flush=True)
            passed[arch] += not verdict.faults
    print("", *(f"{arch}: {n} of {len(names)} pass" for arch, n in passed.items()), sep="\n")
    return 0


def _cells(x: Verdict) -> str:
    shares = (f"{share:.0%}" for share in (x.fill, x.sector_use, x.block_sector_use))
    rest = f"{x.conflicts:.1f}", f"{x.occupancy:.0%}", x.spill_bytes, ", ".join(x.faults)
    return " | ".join(map(str, (x.launches, *shares, *rest)))


if __name__ == "__main__":
    sys.exit(main())
