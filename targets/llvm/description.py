"""What the compiler and the tuner know about a CPU."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from schedules.lower import cpu
from schedules.lower.pipeline import Pipeline
from targets.device import Device, Rates
from targets.errors import TargetError
from targets.host import cache_sizes, cpu_model, usable_cores
from targets.llvm.figures import CpuFigures
from targets.llvm.instructions import TABLE, LaneInstruction, TileInstruction
from targets.llvm.jit import LLVM_VERSION, Machine, host_machine
from te.lang.opcodes import Op

MAX_THREADS = 256

# A named CPU is compiled for exactly these features, so it is known what its code needs.
_V2 = "cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3"
_V3 = f"{_V2} avx avx2 bmi bmi2 f16c fma lzcnt movbe"
_V4 = f"{_V3} avx512bw avx512cd avx512dq avx512f avx512vl"
_CPUS = {
    "x86_64": {
        "x86-64": "",
        "x86-64-v2 nehalem westmere": _V2,
        "sandybridge": f"{_V2} avx",
        "ivybridge": f"{_V2} avx f16c",
        "x86-64-v3 core-avx2 haswell broadwell skylake znver1 znver2 znver3": _V3,
        "alderlake": f"{_V3} avxvnni",
        "x86-64-v4 skylake-avx512": _V4,
        "cascadelake": f"{_V4} avx512vnni",
        "icelake-server sapphirerapids znver4 znver5": f"{_V4} avx512vbmi avx512vnni",
    },
    "aarch64": {
        "generic cortex-a53 cortex-a57 cortex-a72": "neon",
        "cortex-a76 neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2 apple-m1": "neon dotprod",
    },
}
_BASELINES = {"x86_64": "x86-64", "aarch64": "generic"}
_TYPICAL_CACHES = (32 << 10, 512 << 10, 8 << 20)
_SLOWEST_HERTZ = 1e9


@dataclass(frozen=True)
class CpuDescription(Device):
    """`caches` has the bytes of data cache at levels 1 to 3, and `model` the machine's name."""

    kind = "llvm"
    name: str
    machine: Machine
    features: frozenset[str]
    threads: int
    caches: tuple[int, ...]
    model: str
    added: frozenset[str] = frozenset()  # the features that -mattr has named
    figures: CpuFigures = field(default_factory=CpuFigures, repr=False)

    @classmethod
    def of(
        cls,
        mcpu: str | None = None,
        mtriple: str | None = None,
        threads: str | None = None,
        mattr: str | None = None,
    ) -> Self:
        """From the options of a target string."""
        host = host_machine()
        triple, count = _normalized(mtriple or host.triple), _thread_count(threads)
        model = cpu_model() or host.cpu
        added = _added_features(mattr, _architecture(triple))
        baseline = _BASELINES[_architecture(triple)]
        # LLVM gives the baseline's name to a CPU that it does not know, however new.
        if triple == host.triple and mcpu in (None, "native", host.cpu) and mcpu != baseline:
            machine = replace(host, features=",".join([host.features, *_enabled(added)]))
            features = _host_features() | added
            return cls(host.cpu, machine, features, count, _host_caches(), model, added)
        features = _features_of(name := mcpu or baseline, _architecture(triple)) | added
        machine = Machine(triple, baseline, ",".join(_enabled(features)))
        return cls(name, machine, features, count, _TYPICAL_CACHES, model, added)

    @property
    def architecture(self) -> str:
        return _architecture(self.machine.triple)

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx" in self.features else 16

    @property
    def registers(self) -> int:
        return 32 if "avx512f" in self.features or self.architecture == "aarch64" else 16

    @property
    def has_mask_registers(self) -> bool:
        """For lanes of every width."""
        return {"avx512bw", "avx512vl"} <= self.features

    @property
    def permuted_lanes(self) -> int:
        """The floats that one instruction permutes by a vector of indices, if there is one."""
        return self.vector_bytes // 4 if "avx2" in self.features else 0

    @property
    def converts_float16(self) -> bool:
        return "f16c" in self.features or self.architecture == "aarch64"

    @functools.cached_property
    def instructions(self) -> Sequence[LaneInstruction | TileInstruction]:
        able = (x for x in TABLE[self.architecture] if x.features <= self.features)
        return [x for x in able if x.has_run or not x.features.isdisjoint(self.added)]

    @functools.cached_property
    def lane_instructions(self) -> dict[Op, LaneInstruction]:
        """The best row for each operation on words that has any."""
        return {x.op: x for x in reversed(self.instructions) if isinstance(x, LaneInstruction)}

    @functools.cached_property
    def tile_instructions(self) -> dict[Op, TileInstruction]:
        return {x.op: x for x in self.instructions if isinstance(x, TileInstruction)}

    @property
    def identity(self) -> str:
        """This machine, running code for this CPU."""
        opted = [x.name for x in self.instructions if not x.has_run]
        features = hashlib.sha256(" ".join(sorted(self.features) + opted).encode()).hexdigest()[:6]
        return f"{self.model} ({self.name}, features {features})"

    @property
    def nearest_target(self) -> str:
        known = " ".join(_CPUS[self.architecture]).split()
        able = {
            x: own for x in known if (own := _features_of(x, self.architecture)) <= self.features
        }
        name = self.name if self.name in able else max(able, key=lambda x: len(able[x]))
        used = (
            x.features for x in (*self.lane_instructions.values(), *self.tile_instructions.values())
        )
        missing = self.added.union(*used) - able[name]
        mattr = f" -mattr={','.join(_enabled(missing))}" if missing else ""
        return f"llvm -mtriple={self.machine.triple} -mcpu={name}{mattr} -threads={self.threads}"

    @property
    def pipeline(self) -> Pipeline:
        return cpu.pipeline(
            self.vector_bytes, {op: x.shapes for op, x in self.tile_instructions.items()}
        )

    @property
    def nominal_rates(self) -> Rates:
        figures, cycles = self.figures, self.threads * self.figures.hertz
        operations = 2 * figures.arithmetic_per_cycle * self.vector_bytes / 4
        launch = figures.launch_cycles / figures.hertz
        return Rates(cycles * operations, cycles * figures.l3_bytes_per_cycle, launch)

    @property
    def least_peak(self) -> float:
        return self.threads * self.vector_bytes * _SLOWEST_HERTZ

    @property
    def code_key(self) -> list[Any]:
        return [LLVM_VERSION, self.identity, self.machine.triple, self.threads]

    def check_runs_here(self) -> None:
        host = host_machine()
        if self.machine.triple != host.triple:
            raise TargetError(
                f"code for {self.machine.triple} cannot run on this {host.triple} machine"
            )
        if missing := self.features - _host_features():
            raise TargetError(
                f"code for {self.name} cannot run on this {host.cpu} CPU, which lacks "
                f"{', '.join(sorted(missing))}; build for the target 'llvm' to run it here"
            )


def _normalized(triple: str) -> str:
    """The one spelling of a triple: the host's own, if it means the host."""
    architecture, own = _architecture(triple), host_machine().triple
    if architecture not in _CPUS:
        raise TargetError(f"{triple} is not supported; the architectures are {' and '.join(_CPUS)}")
    if "linux" not in triple:
        raise TargetError(f"{triple} is not supported; cross targets are for Linux")
    return own if architecture == _architecture(own) else f"{architecture}-unknown-linux-gnu"


def _architecture(triple: str) -> str:
    return triple.partition("-")[0].replace("arm64", "aarch64")


def _features_of(cpu: str, architecture: str) -> frozenset[str]:
    for names, features in _CPUS[architecture].items():
        if cpu in names.split():
            return frozenset(features.split())
    known = ", ".join(" ".join(_CPUS[architecture]).split())
    raise TargetError(f"unknown {architecture} CPU {cpu!r}; -mcpu can be native, {known}")


def _added_features(mattr: str | None, architecture: str) -> frozenset[str]:
    """Only those of the instructions can be added. The rest follow from -mcpu."""
    known = frozenset().union(*(x.features for x in TABLE[architecture]))
    asked = mattr.split(",") if mattr else []
    if unknown := set(asked) - {*_enabled(known)}:
        raise TargetError(
            f"-mattr cannot take {', '.join(map(repr, sorted(unknown)))}; on {architecture} it "
            f"takes any of {','.join(_enabled(known))}"
        )
    return frozenset(x[1:] for x in asked)


def _enabled(features: Iterable[str]) -> list[str]:
    return [f"+{x}" for x in sorted(features)]


def _thread_count(threads: str | None) -> int:
    if threads is None:
        return min(usable_cores(), MAX_THREADS)
    if not (threads.isdecimal() and 1 <= int(threads) <= MAX_THREADS):
        raise TargetError(
            f"-threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}"
        )
    return int(threads)


@functools.cache
def _host_features() -> frozenset[str]:
    return frozenset(x[1:] for x in host_machine().features.split(",") if x.startswith("+"))


def _host_caches() -> tuple[int, ...]:
    return tuple(cache_sizes().get(level, x) for level, x in enumerate(_TYPICAL_CACHES, 1))
