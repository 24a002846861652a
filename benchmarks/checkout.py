"""A kernel or an engine in a process of its own, which has one checkout's code."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Self

HERE = Path(__file__).parents[1]

# What follows a script. Each line that it reads asks for a timing.
_SERVING = """
import json, sys
print(json.dumps(figures), flush=True)
for line in sys.stdin:
    print(benchmark(seconds=float(line)).median, flush=True)
"""
_PAUSE_SECONDS = 0.01


class Process:
    """`script` defines `figures` and `benchmark`, and uses only what every release has."""

    def __init__(self, checkout: Path, script: str, folder: Path, has_cache: bool) -> None:
        """Its database, and its compile cache if it has one, are in `folder`."""
        cache = str(folder / "cache") if has_cache else "off"
        own = {"PYTHONPATH": str(checkout), "TUNE_CACHE": cache, "TUNE_DB": f"{folder}/empty.db"}
        start = time.perf_counter()
        self._process = process = subprocess.Popen(
            [sys.executable, "-c", script + _SERVING],
            cwd=checkout,
            env=os.environ | own,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert process.stdin and process.stdout
        self._requests, self._answers = process.stdin, process.stdout
        if not (line := self._answers.readline()):
            raise SystemExit(f"the script failed in {checkout}")
        self.figures: Any = json.loads(line)
        self.seconds_until_ready = time.perf_counter() - start

    def seconds(self, budget: float) -> float:
        """The median of its calls."""
        time.sleep(_PAUSE_SECONDS)  # Another's threads are still spinning.
        print(budget, file=self._requests, flush=True)
        return float(self._answers.readline())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()
