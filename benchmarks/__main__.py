"""Measure Tilewright: every part, or those that are named."""

import argparse
import importlib
import math
import os
from pathlib import Path

from benchmarks import kernels, method, suite
from benchmarks.report import FORMULA_COLUMNS, KERNEL_COLUMNS

_PARTS = {
    "kernels": "products, convolutions and other operators, against the libraries (20 min)",
    "formulas": "attention, image pipelines, scans and more, as a user writes them (7 min)",
    "low-precision": "products of bytes, bfloat16 and 4-bit weights (2 min)",
    "irregular": "scatters, ragged rows and top-k (1 min)",
    "narrow-weights": "products in float32 with weights of 32 to 4 bits (6 min)",
    "other-shapes": "each kind of kernel at other sizes (17 min)",
    "sweep": "36 random shapes of dense layers, convolutions and softmax (20 min)",
    "networks": "five whole networks, before and after tuning (30 min)",
    "quantized": "four quantized networks, untuned (3 min)",
    "models": "exported models, untuned, each with one engine for all its sizes (10 min)",
    "decoding": "a language model's tokens and memory, in floats and in 4 bits (5 min)",
    "search": "the cost model against analysis, and with records of other shapes (7 min)",
    "gradients": "forward and backward through tuner.jit, against PyTorch (1 min)",
    "pytorch": "torch.compile, against eager mode and its default back end (15 min)",
    "hub": "ten pretrained models under torch.compile, against eager mode (5 min)",
    "compiles": "five models, with an empty compile cache and with a warm one (2 min)",
    "threads": "scaling, the start of a parallel loop, and idling (1 min)",
    "overheads": "calls, imports, lowering and trials a second (3 min)",
}


def _parser() -> argparse.ArgumentParser:
    cases = (
        f"  {case.name}:{','.join(f'{size}={value}' for size, value in case.sizes.items())}"
        for case in suite.CASES
    )
    parts = (f"  {name:13} {meaning}" for name, meaning in _PARTS.items())
    networks = f"networks: {' '.join(suite.NETWORKS)} {' '.join(suite.MORE_NETWORKS)}"
    networks += f"\nmodels: {' '.join(suite.MODELS)}"
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(
            ["parts:", *parts, "", "workloads and their sizes:", *cases, "", networks]
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="a part, a model, matmul, or matmul:m=768,n=640")
    usual = "kernels and other-shapes: 30; networks: 300; else 10"
    add("--seconds", type=float, metavar="S", help=f"tuning time; 0 for none ({usual})")
    add("--seed", type=int, default=0, help="of the sweep's shapes (0)")
    add("--quick", action="store_true", help="for kernels: time each for a tenth as long")
    add("--json", type=Path, metavar="FOLDER", help="also write every timing and schedule here")
    add("--libraries-only", action="store_true", help="for kernels: skip Tilewright")
    return parser


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    if not 0 <= (args.seconds or 0) < math.inf:
        parser.error(f"--seconds must be 0 or more, and finite, not {args.seconds:g}")
    method.keep_freed_pages()
    os.environ["TUNE_CACHE"] = "off"  # Times of compiles are among the results.
    names = args.names or list(_PARTS)
    networks = [x for x in names if x in (*suite.NETWORKS, *suite.MORE_NETWORKS)]
    models = [x for x in suite.MODELS if x in names or "models" in names]
    try:  # A mistake in the command should show now, not after minutes of tuning.
        cases = [suite.find(x) for x in names if x not in (*_PARTS, *networks, *models)]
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
        "kernels": (suite.SUITE, KERNEL_COLUMNS, 30),
        "formulas": (suite.FORMULAS, FORMULA_COLUMNS, 10),
        "low-precision": (suite.LOW_PRECISION, FORMULA_COLUMNS, 10),
        "irregular": (suite.IRREGULAR, FORMULA_COLUMNS, 10),
        "narrow-weights": (list(map(suite.find, suite.NARROW_WEIGHTS)), KERNEL_COLUMNS, 10),
        "other-shapes": (list(map(suite.find, suite.OTHER_SHAPES)), KERNEL_COLUMNS, 30),
        "sweep": (suite.sweep(args.seed), KERNEL_COLUMNS, 10),
    }
    round_seconds = method.ROUND_SECONDS / (10 if args.quick else 1)
    for part, (whole, columns, usual) in tables.items():
        # A workload that is named goes into the first table that has its kind.
        kinds = {case.name.partition(":")[0] for case in whole}
        named = [case for case in cases if case.name.partition(":")[0] in kinds]
        cases = [case for case in cases if case not in named]
        if chosen := [*(whole if part in names else []), *named]:
            budget = None if args.libraries_only else seconds(usual)
            text = kernels.table(chosen, columns, budget, round_seconds, output(part))
            print(text, end="\n\n", flush=True)
    if chosen_networks := [*(suite.NETWORKS if "networks" in names else []), *networks]:
        table = importlib.import_module("benchmarks.networks").table
        print(table(chosen_networks, seconds(300), output("networks")), end="\n\n", flush=True)
    if "quantized" in names:
        table = importlib.import_module("benchmarks.networks").table
        print(table(suite.QUANTIZED_NETWORKS, seconds(0), output("quantized")), end="\n\n")
    if models:
        table = importlib.import_module("benchmarks.any_size").table
        print(table(models, output("models")), end="\n\n", flush=True)
    if "decoding" in names:
        table = importlib.import_module("benchmarks.decoding").table
        print(table(suite.DECODERS, output("decoding")), end="\n\n", flush=True)
    for part in (
        x
        for x in ("search", "gradients", "pytorch", "hub", "compiles", "threads", "overheads")
        if x in names
    ):
        print(importlib.import_module(f"benchmarks.{part}").table(), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
