import argparse
import sys

from tests.fuzz.campaign import run_cases, summary
from tests.fuzz.runner import Case


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz")
    parser.add_argument("--cases", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--show", type=int, metavar="SEED", help="print one case, and run nothing")
    options = parser.parse_args()
    if options.show is not None:
        case = Case(options.show)
        try:
            case.draw()
        finally:
            print(case.source())
        return 0
    outcomes = []
    for outcome in run_cases(range(options.seed, options.seed + options.cases)):
        outcomes.append(outcome)
        if outcome.failure:
            print(outcome.failure, flush=True)
        if len(outcomes) % 200 == 0:
            print(f"{len(outcomes)} of {options.cases} cases", file=sys.stderr)
    print(summary(outcomes))
    return int(any(x.failure for x in outcomes))


if __name__ == "__main__":
    sys.exit(main())
