"""CUDA C++ to machine code, through NVRTC. This needs no driver and no GPU."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

from targets import cache, host
from targets.errors import TargetError
from targets.sources import read_source

HEADER = "tilewright.cuh"

_in_nvrtc = host.fork_lock()


class Usage(NamedTuple):
    """Of each thread of a kernel."""

    registers: int
    spill_bytes: int


class Output(NamedTuple):
    cubin: bytes
    ptx: str
    usage: dict[str, Usage]


# The default schedule is compiled to be chosen, and then again to be used.
@functools.lru_cache(maxsize=8)
def compile_source(source: str, arch: str) -> Output:
    with _in_nvrtc:
        key = [source, arch, library().nvrtcVersion()[1:]]
        return cache.remembered("code", key, lambda: _compiled(source, arch))


def _compiled(source: str, arch: str) -> Output:
    nvrtc = library()
    header = read_source(__package__, HEADER).encode()
    options = [f"--gpu-architecture={arch}".encode(), b"--std=c++17", b"--ptxas-options=-v"]
    # What NVRTC finds in the driver's cache comes without a log, and so without its registers.
    options.append(b"--no-cache")
    program = _result(
        nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 1, [header], [HEADER.encode()])
    )

    def output(kind: str) -> bytes:
        content = bytearray(_result(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)))
        _result(getattr(nvrtc, f"nvrtcGet{kind}")(program, content))
        return bytes(content)

    try:
        [status] = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = output("ProgramLog").decode().rstrip("\0")
        if status:
            raise TargetError(f"NVRTC could not compile the kernel for {arch}:\n{log}")
        return Output(output("CUBIN"), output("PTX").decode().rstrip("\0"), _usage(log))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _usage(log: str) -> dict[str, Usage]:
    """ptxas's log has a section for each kernel. The functions that it calls, such as the slow
    path of a float64 sine, have lines there too: they give spills, but no registers."""
    _, *parts = re.split(r"Compiling entry function '(\w+)'", log)
    usage = {}
    for name, section in zip(parts[::2], parts[1::2], strict=True):
        [registers] = re.findall(r"Used (\d+) registers", section)
        spills = re.findall(r"(\d+) bytes spill stores", section)
        usage[name] = Usage(int(registers), sum(map(int, spills)))
    return usage


def library() -> Any:
    try:
        with _in_nvrtc:
            from cuda.bindings import nvrtc

            nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise TargetError(
            f"the cuda target needs NVRTC, which cannot be loaded ({error}). Install Tilewright's "
            "extra 'cuda', as in: pip install '.[cuda]'"
        ) from None
    return nvrtc


def _result(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status:
        raise TargetError(f"NVRTC failed with {status.name}")
    return values[0] if values else None
