"""Results as Markdown and as JSON."""

import json
import platform
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.contest import Result
from benchmarks.libraries import LIBRARIES
from benchmarks.method import CORES

MARGIN = 0.05  # Shared machines drift, so a speed this close to its target meets it.
QUIET_LOAD = 0.1  # In cores.


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds * 1e3:.0f} ms"


def _cpu_name() -> str:
    match = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return match[1] if match else platform.machine()


@dataclass
class Report:
    tuning_seconds: float | None
    peak_flops: float | None = None
    cpu: str = field(default_factory=_cpu_name)
    cores: int = CORES
    versions: dict[str, str] = field(default_factory=lambda: {x.name: x.version for x in LIBRARIES})
    results: list[Result] = field(default_factory=list)

    def to_json(self) -> str:
        results = [asdict(result) | {"speed": result.speed} for result in self.results]
        return json.dumps(asdict(self) | {"results": results}, indent=2) + "\n"

    def to_markdown(self) -> str:
        lines = [
            "| Workload | Ours | GFLOP/s | Of peak | Best library | Its time | Speed | Target "
            "| Met | Build |",
            "|---|--:|--:|--:|---|--:|--:|--:|---|--:|",
            *(f"| {' | '.join(self._row(result))} |" for result in self.results),
            "",
        ]
        peak = f"{self.peak_flops / 1e9:.0f} GFLOP/s" if self.peak_flops else "not measured"
        lines.append(f"{self.cpu}, {self.cores} cores, float32 FMA peak {peak}.")
        if self.tuning_seconds is not None:
            lines.append(f"{self.tuning_seconds:g} s of tuning for each workload.")
        lines.append(", ".join(" ".join(item) for item in self.versions.items()) + ".")
        if disturbed := [result.name for result in self.results if result.other_load > QUIET_LOAD]:
            lines.append(f"\nOther processes were busy; run these again: {' '.join(disturbed)}")
        return "\n".join(lines)

    def _row(self, result: Result) -> list[str]:
        ours, library, speed = result.ours, result.best_library, result.speed
        rate = result.flops / ours.seconds if ours and result.flops else None
        cells = [
            result.name,
            ours and milliseconds(ours.seconds),
            rate and f"{rate / 1e9:.0f}",
            rate and self.peak_flops and f"{rate / self.peak_flops:.0%}",
            library and library.contender,
            library and milliseconds(library.seconds),
            speed and f"{speed:.2f}",
            f"{result.target:.1f}",
            speed and ("yes" if speed >= result.target * (1 - MARGIN) else "no"),
            result.build_seconds and f"{result.build_seconds:.2f} s",
        ]
        return [str(cell or "–") for cell in cells]
