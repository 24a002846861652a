"""Time Tilewright's kernels against NumPy, PyTorch, ONNX Runtime and OpenVINO."""

import argparse
import math
import sys
from pathlib import Path

from benchmarks import contest, method, suite
from benchmarks.lazy import targets
from benchmarks.report import Report, milliseconds


def _parser() -> argparse.ArgumentParser:
    cases = (
        f"  {case.name}:{','.join(f'{size}={value}' for size, value in case.sizes.items())}"
        for case in suite.SUITE
    )
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["workloads and their sizes:", *cases]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="matmul, or matmul:m=768,n=640 (default: all)")
    add("--seconds", type=float, default=30, metavar="S", help="tuning time; 0 for none (30)")
    add("--json", type=Path, metavar="FILE", help="also write every timing and schedule here")
    add("--libraries-only", action="store_true", help="skip Tilewright and the FMA peak")
    return parser


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    if not 0 <= args.seconds < math.inf:
        parser.error(f"--seconds must be 0 or more, and finite, not {args.seconds:g}")
    method.keep_freed_pages()
    report = Report(tuning_seconds=None if args.libraries_only else args.seconds)

    def save() -> None:
        if args.json:
            args.json.write_text(report.to_json())

    try:  # A mistake in the command should show now, not after minutes of tuning.
        cases = [suite.find(name) for name in args.names] or suite.SUITE
        workloads = [case.workload(**case.sizes) for case in cases]
        save()
    except (ValueError, OSError) as error:
        parser.error(str(error))

    for number, (case, workload) in enumerate(zip(cases, workloads, strict=True), start=1):
        print(f"[{number}/{len(cases)}] {case.name}", file=sys.stderr)
        if not args.libraries_only:  # The machine drifts: like any time, the peak is a best-of.
            report.peak_flops = max(report.peak_flops or 0, targets.peak_flops("llvm"))
        result = contest.run(case, workload, report.tuning_seconds)
        for timing in result.timings:
            time = milliseconds(timing.seconds)
            print(f"{time:>12}  {timing.contender} ({timing.form})", file=sys.stderr)
        report.results.append(result)
        save()  # An interrupted run keeps what it finished.
    print(report.to_markdown())


if __name__ == "__main__":
    main()
