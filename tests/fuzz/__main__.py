import argparse
import sys

from tests.fuzz.campaign import run_cases, summary
from tests.fuzz.chains import ChainCase
from tests.fuzz.irregular import IrregularCase
from tests.fuzz.products import ProductCase
from tests.fuzz.runner import Case
from tests.fuzz.scans import ScanCase
from tests.fuzz.tensor_cores import TensorCoreCase


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz")
    parser.add_argument("--cases", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--show", type=int, metavar="SEED", help="print one case, and run nothing")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to run them in")
    parser.add_argument("--target", help="one target for all cases, instead of a mixture")
    for flag, kind, words in [
        ("--scans", ScanCase, "a scan and its readers"),
        ("--chains", ChainCase, "chained reductions"),
        ("--irregular", IrregularCase, "a scatter or ragged rows"),
        ("--products", ProductCase, "a product of narrow numbers"),
        ("--tensor-cores", TensorCoreCase, "a product on tensor cores"),
    ]:
        parser.add_argument(
            flag, dest="kind", action="store_const", const=kind, help=f"{words} in each case"
        )
    options = parser.parse_args()
    kind = options.kind or Case
    if min(options.jobs, options.cases) < 1:
        parser.error("--jobs and --cases must be at least 1")
    if options.show is not None:
        case = kind(options.show, options.target)
        try:
            case.draw()
        finally:
            print(case.source())
        return 0
    outcomes = []
    seeds = range(options.seed, options.seed + options.cases)
    for outcome in run_cases(seeds, options.jobs, options.target, kind):
        outcomes.append(outcome)
        if outcome.failure:
            print(outcome.failure, flush=True)
        if len(outcomes) % 200 == 0:
            print(f"{len(outcomes)} of {options.cases} cases", file=sys.stderr)
    print(summary(outcomes))
    return int(any(x.failure for x in outcomes))


if __name__ == "__main__":
    sys.exit(main())
