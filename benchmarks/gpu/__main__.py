"""Run the GPU tests on a GPU, and time kernels and networks against PyTorch.

It comes in numbered pieces, each of which ends within eight minutes. The most telling are first.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.gpu.parts import PARTS, PIECES, ROOT
from targets import TargetError
from targets.target import parse_target
from targets.timing import format_seconds

_USUAL_SECONDS, _PIECE_SECONDS, _REHEARSAL_SHRINK = 60, 470, 64


def main() -> int:
    listing = "\n".join(f"  {name}  {' '.join(parts)}" for name, parts in PIECES.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description=__doc__,
        epilog=f"pieces, and their parts:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="pieces or parts; by default, all")
    add("--seconds", type=float, default=_USUAL_SECONDS, metavar="S", help="of tuning, or 0 (60)")
    add("--limit", type=float, metavar="S", help="for each NAME (470, or more for longer tuning)")
    add("--target", default="cuda", help="'cuda -emulate' rehearses, on small shapes (cuda)")
    add("--shrink", type=int, metavar="N", help="divide the long extents (1; 64 under emulation)")
    add("--output", type=Path, default=Path("gpu-check.json"), help="added to (gpu-check.json)")
    args = parser.parse_args()
    if unknown := [x for x in args.names if x not in (*PIECES, *PARTS)]:
        parser.error(f"there is no piece or part {unknown[0]!r}; --help lists them")
    results = json.loads(args.output.read_text()) if args.output.exists() else {}
    limit = args.limit or _PIECE_SECONDS * max(args.seconds / _USUAL_SECONDS, 1)
    failed = False
    for name in args.names or PIECES:
        stop = time.monotonic() + limit
        for part in PIECES.get(name, [name]):
            print(f"== {part}", file=sys.stderr, flush=True)
            results[part] = _result(part, args, stop - time.monotonic())
            failed |= results[part]["failed"]
            args.output.write_text(json.dumps(results, indent=2) + "\n")
    print("| Part | GPU | Ours | Called | PyTorch | Speed | Outcome |")
    print("|---|---|--:|--:|--:|--:|---|")
    for part, result in results.items():
        print(f"| {' | '.join([part, result['card'], *_figures(result), result['outcome']])} |")
    return failed


def _result(part: str, args: argparse.Namespace, limit: float) -> dict[str, Any]:
    """Each part has a process of its own, so that a fault or a hang costs only that part."""
    try:
        (gpu := parse_target(args.target)).check_runs_here()
    except TargetError as error:
        return {"card": "none", "failed": False, "outcome": f"skipped: {error}"}
    shrink = args.shrink or (_REHEARSAL_SHRINK if gpu.is_emulated else 1)
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        answer, log = Path(folder, "result.json"), Path(folder, "log")
        request = json.dumps([part, args.target, args.seconds, shrink])
        command = [sys.executable, "-m", "benchmarks.gpu.parts", str(answer), request]
        status = _run_for(limit, command, log)
        print(text := log.read_text(errors="replace"), end="", file=sys.stderr)
        if status == 0:
            result = json.loads(answer.read_text())
        elif status is None:
            result = {"failed": True, "outcome": "out of time; run this part by itself"}
        else:
            last_line = text.strip().rpartition("\n")[2]
            result = {"failed": True, "outcome": last_line or f"it ended with status {status}"}
    took = time.monotonic() - start
    return {"card": gpu.identity, "failed": False} | result | {"wall_seconds": took, "log": text}


def _run_for(seconds: float, command: list[str], log: Path) -> int | None:
    """Its status; or None if it had to be ended, with all that it had started."""
    with log.open("w") as file:
        process = subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file)
    try:
        return process.wait(max(seconds, 0))
    except subprocess.TimeoutExpired:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
        return None


def _figures(result: dict[str, Any]) -> list[str]:
    if "speed" not in result:
        return [*"–" * 4]
    return [*map(format_seconds, result["seconds"].values()), f"{result['speed']:.2f}"]


if __name__ == "__main__":
    sys.exit(main())
