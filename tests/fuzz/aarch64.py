"""AArch64 kernels, linked as shared objects and called by driver.c under QEMU."""

import functools
import io
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from targets.llvm import jit
from targets.llvm.runtime import pool_source
from targets.parameter import Parameter
from targets.target import parse_target
from te.lang.tensor import ConstantOp

GENERIC = "llvm -mtriple=aarch64-linux-gnu"
TARGETS = (f"{GENERIC} -threads=1", f"{GENERIC} -threads=2", f"{GENERIC} -mcpu=neoverse-n1")
WITH_I8MM = f"{GENERIC} -mcpu=neoverse-v1 -mattr=+i8mm"

_GCC, _QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
_PATIENCE_SECONDS = 60


@functools.cache
def missing_tools():
    """Why nothing can run, or an empty string."""
    if shutil.which(_GCC) and shutil.which(_QEMU) and _loader().is_absolute():
        return ""
    return "needs the packages qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross"


def is_emulated(target):
    return target.startswith(GENERIC)


def run(built, arrays, sizes, fences):
    """Yield the arrays after one call for each `(at_end, poison)` in `fences`."""
    binary, parameters = built.code.binary, built.kernel.parameters
    constants = [
        Parameter(stage.outputs[0], stage.layout).pack(stage.op.value).tobytes()
        for stage in built.graph.stages
        if isinstance(stage.op, ConstantOp)
    ]
    bound = [sizes[var] for var in built.program.sizes]
    workspaces = built.code.workspace.at(sizes), binary.prepare or 0
    request = []
    for at_end, poison in fences:
        byte = bytes([poison])
        pairs = zip(parameters, arrays, strict=True)
        buffers = [byte * array.nbytes if x.is_output else array.tobytes() for x, array in pairs]
        buffers += [*constants, *(byte * length for length in binary.precomputed)]
        request += [_words(at_end, poison, len(bound), len(arrays), len(buffers), *workspaces)]
        request += [_words(*bound), *(_words(len(buffer)) + buffer for buffer in buffers)]
    folder = Path(_folder().name)
    code, library = folder / "kernel.o", folder / "kernel.so"
    code.write_bytes(binary.code)
    _output(_GCC, "-shared", "-nostdlib", code, "-o", library)
    command = _QEMU, "-L", _loader().parents[1], folder / "driver", library
    reply = io.BytesIO(_output(*command, given=b"".join(request)))
    for _ in fences:
        yield [np.frombuffer(reply.read(x.nbytes), x.dtype).reshape(x.shape) for x in arrays]


@functools.cache
def _folder():
    """A temporary folder that holds the driver, which exports the thread pool and libm."""
    folder = tempfile.TemporaryDirectory(prefix="tilewright-aarch64-")
    pool, source = Path(folder.name, "pool.o"), Path(__file__).with_name("driver.c")
    pool.write_bytes(jit.object_code(pool_source("aarch64"), parse_target(GENERIC).machine))
    libraries = "-rdynamic", "-pthread", "-Wl,--no-as-needed", "-lm"
    _output(_GCC, "-O1", source, pool, *libraries, "-o", pool.with_name("driver"))
    return folder


@functools.cache
def _loader():
    return Path(_output(_GCC, "-print-file-name=ld-linux-aarch64.so.1").decode().strip())


def _words(*numbers):
    return np.array(numbers, "<i8").tobytes()


def _output(*command, given=b""):
    done = subprocess.run(command, input=given, capture_output=True, timeout=_PATIENCE_SECONDS)
    assert not done.returncode, f"{command[0]} gave {done.returncode}: {done.stderr.decode()}"
    return done.stdout
