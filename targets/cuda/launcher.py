"""One file of CUDA C++: the kernels, their constants, and host code that launches them."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from schedules.lower import ir
from schedules.state import BLOCKS
from targets.cuda import codegen, nvrtc
from targets.cuda.compilation import HostCode, compilation_of
from targets.cuda.description import GpuDescription
from targets.errors import TargetError
from targets.export.interface import MARK, STEP, Interface, braced, string_literal
from targets.sources import read_source
from targets.steps import KernelCall

# They are written as text, which the compiler reads whole.
MOST_CONSTANT_BYTES = 128 << 20

_BYTES_IN_A_LINE = 1024
_ZERO_STATUS = r'job.allocate(4, "\0\0\0");'


def write(interface: Interface, gpu: GpuDescription) -> list[Path]:
    steps = [routine.calls[0] for routine in interface.routines]
    if interface.path.suffix != ".cu":
        raise TargetError(f"code for a GPU is exported as source, FILE.cu, not {interface.path}")
    if sum(x.nbytes for step in steps for x in step.constants) > MOST_CONSTANT_BYTES:
        raise TargetError(
            f"CUDA source can hold {MOST_CONSTANT_BYTES:,} bytes of constants; declare the "
            "larger ones as placeholders"
        )
    interface.add_status("UNALIGNED", "an array does not start on a multiple of 16 bytes")
    interface.add_status("CUDA_FAILED", "a call of CUDA failed, and cudaGetLastError says why")
    texts = [_HostWriter(interface, x).text(f"tw_version{n}") for n, x in enumerate(steps)]
    table = braced(
        f"{{tw_version{n}::prepare, tw_version{n}::run, {{}}}}" for n in range(len(texts))
    )
    parts = [
        f"{MARK} Compile it with: nvcc -std=c++17 -arch={gpu.arch} -c */",
        "#include <cuda_runtime.h>\n#include <string.h>\n",
        "#pragma nv_diag_suppress declared_but_not_referenced\n",
        read_source(__package__, nvrtc.HEADER).replace("#pragma once", ""),
        interface.checks(),
        read_source(__package__, "launcher.cuh"),
        "namespace {\n",
        *texts,
        "int tw_call(void* const* arguments, const int64_t* sizes, cudaStream_t stream) {",
        f"  static tw_host::Version versions[] = {table};",
        "  return tw_host::call(versions, arguments, sizes, stream);\n}\n\n}  // namespace\n",
        interface.definition(takes_stream=True),
    ]
    notes = [
        f"For {gpu.arch}. Arrays are contiguous, on the current device, and aligned to 16 bytes.",
        "Work is put on the stream. Only a first call waits for it, or one with reads to check.",
    ]
    with interface.writing() as [source, header]:
        source.write_text("\n".join(parts), encoding="utf-8")
        header.write_text(interface.header(notes, takes_stream=True))
    return interface.files


class _HostWriter:
    def __init__(self, interface: Interface, step: KernelCall) -> None:
        self._interface = interface
        self._compilation, self._constants = compilation_of(step), step.constants
        self._first_failure = interface.add_failures(self._compilation.binary.failures)

    def text(self, namespace: str) -> str:
        kernels = self._compilation.source.partition("\n")[2].replace(codegen.LINKAGE, "static")
        lines = [
            f"namespace {namespace} {{",
            kernels,
            "void prepare(tw_host::Job& job) {",
            *(f"  {line}" for line in self._prepare()),
            "}\n\nvoid run(tw_host::Job& job, [[maybe_unused]] const int64_t* sizes) {",
            *(f"  {line}" for line in self._run()),
            f"}}\n\n}}  // namespace {namespace}\n",
        ]
        return "\n".join(lines)

    def _prepare(self) -> Iterator[str]:
        compilation, sizes = self._compilation, self._compilation.binary.precomputed
        for data in (array.tobytes() for array in self._constants):
            yield f"job.allocate({len(data)},"
            starts = range(0, len(data), _BYTES_IN_A_LINE)
            yield from (f"  {string_literal(data[n : n + _BYTES_IN_A_LINE])}" for n in starts)
            yield '  "");'
        yield from (f"job.allocate({size});" for size in sizes)
        yield from self._work(compilation.prepare, waits=True)
        yield f"job.keep({len(self._constants) + len(sizes)});"
        yield f"job.slots.resize({len(compilation.program.buffers)});"

    def _run(self) -> Iterator[str]:
        return self._work(self._compilation.body, waits=bool(self._compilation.binary.failures))

    def _work(self, host: HostCode, waits: bool) -> Iterator[str]:
        """Only work that is waited for has a status word."""
        yield _ZERO_STATUS if waits else "job.slots.push_back(nullptr);"
        for size in host.workspace.place_sizes:
            yield f"job.allocate({self._interface.index(size)});"
        yield from self._launches(host, host.stmt)
        if waits:
            yield f"job.finish({self._slot(host, codegen.STATUS)}, {self._first_failure});"

    def _launches(self, host: HostCode, stmt: ir.Stmt) -> Iterator[str]:
        index = self._interface.index
        if isinstance(stmt, ir.For):
            start, stop = index(stmt.start), index(stmt.stop)
            yield f"for (int64_t {STEP} = {start}; {STEP} < {stop}; {STEP}++) {{"
            yield from (f"  {line}" for line in self._launches(host, stmt.body))
            yield "}"
        elif isinstance(stmt, ir.Launch):
            function = self._compilation.functions[stmt]
            grid = braced(index(stmt.extent(kind)) for kind in BLOCKS)
            values = (
                self._slot(host, x) if isinstance(x, ir.Buffer) else index(x.index)
                for x in function.parameters
            )
            shape = f"{grid}, dim3{function.threads}, {function.dynamic_bytes}"
            yield f"job.launch({', '.join([function.name, shape, *values])});"
        else:
            for child in ir.children(stmt):
                yield from self._launches(host, child)

    def _slot(self, host: HostCode, buffer: ir.Buffer) -> str:
        return f"job.slots[{host.slots[buffer].number}]"
