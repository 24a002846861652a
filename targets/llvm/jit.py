"""LLVM itself: optimise IR text, turn it into machine code, and load that into this process."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager

from targets import cache, host

LLVM_VERSION = ".".join(map(str, llvm.llvm_version_info))

# LLVM's JIT engine keeps some 9 KB of each library that it has unloaded, until it goes itself.
_LIBRARIES_PER_ENGINE = 32

# llvmlite holds this during each call of LLVM. Any thread may need it, to free an object.
host.fork_lock(innermost=llvm.ffi.lib._lock)


@dataclass(frozen=True)
class Machine:
    """A processor, in LLVM's terms. `features` adds to or takes from what `cpu` implies."""

    triple: str
    cpu: str
    features: str = ""


@functools.cache
def host_machine() -> Machine:
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if triple.startswith("aarch64"):
        # LLVM's own list leaves out the dot products, whatever the CPU.
        features.update(host.aarch64_features())
    return Machine(triple, llvm.get_host_cpu_name(), features.flatten())


def optimized_ir(ir: str, machine: Machine) -> str:
    with _optimized(ir, machine) as module:
        return str(module)


def assembly(ir: str, machine: Machine) -> str:
    with _optimized(ir, machine) as module:
        return str(_target_machine(machine).emit_assembly(module))


def object_code(ir: str, machine: Machine) -> bytes:
    def compiled() -> bytes:
        with _optimized(ir, machine) as module:
            return bytes(_target_machine(machine).emit_object(module))

    return cache.remembered("code", [ir, machine, LLVM_VERSION], compiled)


class Library:
    """Object code loaded into this process. It is unloaded when the last reference goes."""

    _serial = itertools.count()

    def __init__(
        self, code: bytes, exports: Sequence[str], imports: Mapping[str, int] | None = None
    ) -> None:
        linker = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in exports:
            linker.export_symbol(name)
        for name, address in (imports or {}).items():
            linker.import_symbol(name, address)
        serial = next(self._serial)
        # The tracker keeps its engine alive.
        self._tracker = linker.link(_engine(serial // _LIBRARIES_PER_ENGINE), f"library{serial}")

    def address(self, name: str) -> int:
        return int(self._tracker[name])


@functools.cache
def _target_machine(machine: Machine) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        cpu=machine.cpu, features=machine.features, opt=2, reloc="pic", codemodel="small"
    )


@functools.lru_cache(maxsize=1)
def _engine(generation: int) -> Any:
    # JITLink maps a library in one piece. The older linker maps code and constants separately, and
    # aborts the process if they land further apart than an instruction reaches: 2 GiB on x86-64.
    target = _target_machine(host_machine())
    return llvm.create_lljit_compiler(target, use_jit_link=True, suppress_errors=True)


@contextmanager
def _optimized(ir: str, machine: Machine) -> Iterator[Any]:
    target = _target_machine(machine)
    # A context never frees its types and constants, so each module gets its own.
    with llvm.create_context() as context, llvm.parse_assembly(ir, context) as module:
        module.triple = machine.triple
        module.data_layout = str(target.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        # The schedule has decided what to vectorize and unroll.
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = options.loop_interleaving = False
        # llvmlite leaks 1.5 KB with each builder, and has no call that frees it.
        with llvm.create_pass_builder(target, options) as builder:
            passes = builder.getModulePassManager()
            passes.run(module, builder)
            # llvmlite's `close` finds an empty `_dispose` first, and would leak the pipeline.
            NewPassManager._dispose(passes)
            passes.detach()
        yield module
