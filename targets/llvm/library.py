"""A shared library for a CPU: the kernels' own machine code, the thread pool, and the constants.

Nothing is compiled again. The object code that Python would load is given unique symbols, and
linked with library.c, which walks through a table of calls that is generated here.
"""

from __future__ import annotations

from pathlib import Path
from typing import BinaryIO

import numpy as np

from schedules.lower.ir import CACHE_LINE
from schedules.schedule import graph_of
from targets import output
from targets.compilation import Compilation
from targets.errors import TargetError
from targets.export.interface import Interface, braced
from targets.host import AARCH64_HWCAPS
from targets.llvm import codegen, intrinsics, jit
from targets.llvm.description import CpuDescription
from targets.llvm.runtime import pool_source
from targets.llvm.toolchain import Toolchain
from targets.sources import read_source
from targets.steps import KernelCall, Place, Routine
from te.arith import Index
from te.lang.dtypes import Array
from te.lang.foreign import exported_as

# Code reaches its data by 32-bit offsets.
MOST_CONSTANT_BYTES = 2_000_000_000

# These need the kernel's support too.
_WIDE_REGISTERS = "avx", "avx512f"
# The other x86 features that LLVM may use unasked: by leaf, subleaf and register, each one's bit.
_CPUID = {
    "1, 0, 2": {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22}
    | {"popcnt": 23, "f16c": 29},
    "7, 0, 1": {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512dq": 17, "avx512ifma": 21, "avx512cd": 28}
    | {"avx512bw": 30, "avx512vl": 31},
    "7, 0, 2": {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11}
    | {"avx512bitalg": 12, "avx512vpopcntdq": 14},
    "7, 0, 3": {"avx512fp16": 23},
    "7, 1, 0": {"avxvnni": 4, "avx512bf16": 5},
    "0x80000001, 0, 2": {"lzcnt": 5, "sse4a": 6},
}
_CONSTANTS = r"""__asm__(".pushsection .rodata\n.balign 64\n.globl tw_constants\ntw_constants:\n"
        ".incbin \"constants.bin\"\n.popsection");"""


def write(interface: Interface, cpu: CpuDescription) -> list[Path]:
    if ".so" not in interface.path.suffixes:
        raise TargetError(f"code for a CPU is exported as a library, FILE.so, not {interface.path}")
    interface.add_status("OTHER_CPU", "this CPU lacks instructions that the code uses")
    tools = Toolchain(cpu)
    notes = [
        f"For {cpu.architecture} Linux, a CPU like {cpu.name}, and up to {cpu.threads} threads.",
        "Arrays are contiguous. Any number of threads may call this at once.",
    ]
    with interface.writing() as [library, header]:
        folder = library.parent
        with (folder / "constants.bin").open("wb") as constants:
            tables = _Tables(interface, folder, constants, tools)
            text = tables.text()
        called = dict.fromkeys(map(Path, tables.libraries), "a library that it calls")
        output.check(interface.path, TargetError, called)
        parts = [
            interface.checks(),
            *_settings(interface, tables, cpu),
            read_source(__package__, "library.c"),
            _CONSTANTS,
            text,
            interface.definition(takes_stream=False),
        ]
        (folder / "library.c").write_text("\n".join(parts))
        (folder / "pool.o").write_bytes(jit.object_code(pool_source(cpu.architecture), cpu.machine))
        header.write_text(interface.header(notes, takes_stream=False))
        tools.link(folder, library.name, interface.exports, tables.libraries)
    return interface.files


def _settings(interface: Interface, tables: _Tables, cpu: CpuDescription) -> list[str]:
    tests = [f'__builtin_cpu_supports("{x}")' for x in _WIDE_REGISTERS if x in cpu.features]
    for place, bits in (_CPUID | AARCH64_HWCAPS).items():
        if mask := sum(1 << bit for name, bit in bits.items() if name in cpu.features):
            tests.append(f"tw_cpu_has({place}, {mask:#x})")
    calls = [call for routine in interface.routines for call in routine.calls]
    early = [call.code.binary.prepare or 0 for call in calls if call.precomputed is None]
    regions = [x.region for call in calls for x in (*call.places, call.workspace)]
    return [
        f"#define TW_CPU_IS_ABLE ({' && '.join(tests) or 1})",
        f"#define TW_PREPARE_BYTES {max(early, default=0)}",
        f"#define TW_PRECOMPUTED_BYTES {tables.precomputed_bytes}",
        f"#define TW_REGIONS {max(regions) + 1}",
        f"#define TW_NUMBER_COUNT {len(tables.numbers)}",
        f"#define TW_NUMBERS {braced(map(interface.index, tables.numbers))}",
    ]


class _Tables:
    """What library.c reads. Code and constants that calls share are written once."""

    def __init__(
        self, interface: Interface, folder: Path, constants: BinaryIO, tools: Toolchain
    ) -> None:
        self.libraries: list[str] = []
        self.precomputed_bytes = 0
        self.numbers: dict[Index, int] = {}  # the position of each end of a place
        self._interface = interface
        self._folder = folder
        self._constants = constants
        self._tools = tools
        self._codes: dict[int, tuple[str, str, int]] = {}
        self._offsets: dict[int, int] = {}
        self._declarations: list[str] = []

    def text(self) -> str:
        rows = [",\n  ".join([*self._rows(x), "{0}"]) for x in self._interface.routines]
        tables = [
            f"static const tw_Call tw_version{n}[] = {{\n  {x}}};" for n, x in enumerate(rows)
        ]
        names = braced(f"tw_version{n}" for n in range(len(rows)))
        return "\n".join(
            [*self._declarations, *tables, f"const tw_Call *const tw_versions[] = {names};"]
        )

    def _rows(self, routine: Routine) -> list[str]:
        return [self._row(call, len(step) - 1) for step in routine.steps for call in step]

    def _row(self, call: KernelCall, others: int) -> str:
        run, prepare, first_failure = self._code(call.code)
        places = list(map(self._place, call.places))
        for array in (*call.constants, *(call.precomputed or ())):
            places.append(braced(["TW_CONSTANT", 0, self._constant(array), 0]))
        for size in call.code.binary.precomputed if call.precomputed is None else ():
            places.append(braced(["TW_PRECOMPUTED", 0, self.precomputed_bytes, 0]))
            self.precomputed_bytes += size + -size % CACHE_LINE
        sizes = [self._interface.sizes.index(call.sizes[var]) for var in call.code.sizes]
        lists = (
            f"(tw_Range[]){braced([*self._interface.ranges(call.profile), '{0, 0, 0}'])}",
            f"(tw_Place[]){braced([*places, self._place(call.workspace)])}",
            f"(int[]){braced([*sizes, 0])}",
        )
        functions = run, prepare if call.precomputed is None else "NULL"
        return braced([*functions, others, first_failure, len(places), len(sizes), *lists])

    def _place(self, place: Place) -> str:
        ends = (self.numbers.setdefault(x, len(self.numbers)) for x in (place.start, place.stop))
        return braced(["TW_REGION", place.region, *ends])

    def _code(self, code: Compilation) -> tuple[str, str, int]:
        """Its two functions, and what to add to their statuses."""
        if id(binary := code.binary) not in self._codes:
            run, prepare = (f"tw_{role}{len(self._codes)}" for role in ("run", "prepare"))
            names = {codegen.KERNEL: run, codegen.PREPARE: prepare} | self._imports(code)
            (file := self._folder / f"{run}.o").write_bytes(binary.code)
            self._tools.rename(file, names)
            self._declarations.append(f"tw_Function {run}, {prepare};")
            functions = run, "NULL" if binary.prepare is None else prepare
            self._codes[id(binary)] = *functions, self._interface.add_failures(binary.failures)
        return self._codes[id(binary)]

    def _imports(self, code: Compilation) -> dict[str, str]:
        """The real name of each of the user's functions."""
        names, functions = {}, intrinsics.imported_functions(graph := graph_of(code.schedule))
        for stage in graph.stages:
            if (function := functions.get(symbol := intrinsics.symbol(stage.position))) is None:
                continue
            if not (place := exported_as(function)):
                raise TargetError(
                    f"cannot export '{stage.name}': it calls Python. An export can only call a C "
                    "function that a shared library exports"
                )
            if place[1] in self._interface.exports:
                raise TargetError(f"the export would call itself, as {place[1]}; give another name")
            self.libraries.append(place[0])
            names[symbol] = place[1]
        return names

    def _constant(self, array: Array) -> int:
        if id(array) not in self._offsets:
            self._offsets[id(array)] = offset = self._constants.tell()
            if offset + array.nbytes > MOST_CONSTANT_BYTES:
                raise TargetError(f"a library can hold {MOST_CONSTANT_BYTES:,} bytes of constants")
            self._constants.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            self._constants.write(bytes(-array.nbytes % CACHE_LINE))
        return self._offsets[id(array)]
