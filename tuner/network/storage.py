"""The file of an engine: a zip archive of a manifest, the weights, and machine code as a cache.

Nothing is compressed, and each weight starts on a cache line, so that the file can be mapped and
used where it lies. Format 1 had the original weights and one kernel for each layer. Format 2 has
the weights as the kernels read them, which depends on the schedules and not on the CPU.
"""

from __future__ import annotations

import copy
import functools
import itertools
import json
import mmap
import os
import struct
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from schedules.lower.ir import CACHE_LINE
from schedules.schedule import graph_of
from targets import output
from targets.compilation import Binary, Compilation
from targets.device import Device
from targets.parameter import stored_constants
from targets.target import kind_of, parse_target
from te.arith import Var, as_data, from_data
from te.errors import ModelError, TilewrightError
from te.lang import dtypes
from te.lang.dtypes import Array
from te.lang.profiles import Profile, Range
from te.lang.relations import Relation
from te.lang.shapes import size_variables
from te.lang.tensor import ExternOp, operations
from te.operator.realize import ExternalTactic
from te.operator.report import Reformat
from te.text import serialize
from te.version import __version__
from tuner.measure.payload import pickled
from tuner.network import pickles
from tuner.network.flow.steps import Block
from tuner.network.graph.rewrites import Rewrite
from tuner.network.program import (
    EngineProgram,
    Layer,
    LayerCall,
    LayerKernel,
    Part,
    PortableCode,
    workload_of,
)
from tuner.network.segmented import SegmentedProgram
from tuner.network.state import NO_STATE, Carried, State
from tuner.workload import Workload

FORMAT = 2
_MANIFEST = "engine.json"
# A member's local header, without its name and its extra fields (APPNOTE.TXT, section 4.3.7).
_HEADER = struct.Struct("<26xHH")
_ZIP64_FIELD_BYTES = 20
# The extra field with which Android's tools pad a header, for the same purpose.
_PADDING_FIELD = 0xD935
_CHECKED_BYTES = 1 << 20

Json = dict[str, Any]


class Contents(NamedTuple):
    interface: ExternOp
    programs: Sequence[EngineProgram | SegmentedProgram]
    rewrites: Sequence[Rewrite]
    target: str
    state: State = NO_STATE


def write(contents: Contents, path: str | os.PathLike[str], sources: output.Sources) -> None:
    with output.replacing([Path(path)], ModelError, sources) as [draft]:
        write_in_place(contents, draft)


def write_in_place(contents: Contents, file: Path) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_MANIFEST, json.dumps(_Writer(archive, contents).manifest()))


def read(path: str | os.PathLike[str], target: str | None) -> Contents:
    name = os.fspath(path)
    try:
        with open(path, "rb") as file:
            try:
                if not file.peek(2).startswith(b"PK"):
                    raise ModelError(
                        f"{name} is not an engine, or is truncated or damaged; "
                        "`tune run model.onnx -o FILE` and Engine.save write one"
                    )
                return _Reader(file, name, target).contents()
            except TilewrightError:
                raise
            except (
                zipfile.BadZipFile,
                zlib.error,
                EOFError,
                OSError,
                LookupError,
                ValueError,
                TypeError,
                RuntimeError,
                struct.error,
            ) as error:
                raise ModelError(
                    f"{name} is not an engine, or is truncated or damaged: {error}"
                ) from None
    except OSError as error:
        raise ModelError(f"cannot read {name}: {error.strerror}") from None


def _maker(device: Device) -> list[Any] | None:
    """What must be the same for machine code to be used again."""
    return device.code_key and [__version__, *device.code_key]


def _variables(interface: ExternOp) -> list[Var]:
    return size_variables(operations([interface]))


def _dumped(interface: ExternOp) -> Json:
    names = [tensor.name for tensor in interface.outputs]
    return {"interface": serialize.dump(interface.outputs), "outputs": names}


def _loaded(entry: Json) -> ExternOp:
    outputs = serialize.load(entry["interface"])
    for tensor, name in zip(outputs, entry["outputs"], strict=True):
        tensor.name = name
    interface = outputs[0].op
    assert isinstance(interface, ExternOp)
    return interface


class _Writer:
    def __init__(self, archive: zipfile.ZipFile, contents: Contents) -> None:
        self._archive = archive
        self._contents = contents
        self._maker = _maker(parse_target(contents.target))
        self._sizes = _variables(contents.interface)
        self._arrays: dict[int, Json] = {}

    def manifest(self) -> Json:
        interface, programs, rewrites, target, state = self._contents
        return {
            "format": FORMAT,
            "target": target,
            "maker": self._maker,
            **_dumped(interface),
            "rewrites": rewrites,
            "state": state.carried,
            "extents": [[as_data(n, self._sizes) for n in x] for x in state.extents],
            "programs": list(map(self._program, programs)),
        }

    def _segment(self, interface: ExternOp, program: EngineProgram) -> Json:
        """It has sizes of its own, and shares the weights."""
        inside = copy.copy(self)
        inside._sizes = _variables(interface)
        return _dumped(interface) | inside._program(program)

    def _program(self, program: EngineProgram | SegmentedProgram) -> Json:
        relations = [[as_data(x, self._sizes), *y] for x, *y in program.profile.relations]
        if isinstance(program, SegmentedProgram):
            return {
                "profile": [[self._sizes.index(var), *x] for var, x in program.profile.items()],
                "relations": relations,
                "block": program.block,
                "segments": list(itertools.starmap(self._segment, program.segments)),
            }
        codes = {code: n for n, code in enumerate(dict.fromkeys(x.code for x in program.kernels))}
        workloads = {code: workload_of(code) for code in codes}

        def described(x: LayerKernel) -> Json:
            return {
                "kernel": codes[x.code],
                "constants": list(map(self._array, x.constants)),
                "precomputed": x.precomputed and list(map(self._array, x.precomputed)),
                "buffers": x.buffers,
                "sizes": [self._sizes.index(x.sizes[y]) for y in workloads[x.code].size_variables],
                "profile": [[self._sizes.index(var), *ends] for var, ends in x.profile.items()],
            }

        return {
            "profile": [program.profile[var] for var in self._sizes],
            "relations": relations,
            "buffer_bytes": [as_data(x, self._sizes) for x in program.buffer_bytes],
            "parts": [[n, x, as_data(y, self._sizes)] for n, (x, y) in program.parts.items()],
            "kernels": list(itertools.starmap(self._kernel, workloads.items())),
            "calls": [
                {"layer": layer._asdict(), "kernels": list(map(described, kernels))}
                for layer, kernels in program.calls
            ],
        }

    def _kernel(self, code: Compilation, workload: Workload) -> Json:
        entry = {
            "computation": workload.description["computation"],
            "trace": code.schedule.to_json(),
        }
        functions = [op.function for op in workload.operations if isinstance(op, ExternOp)]
        if functions:  # as plain tuples, which name nothing private
            plain = [
                (x.operator, x.tactic, x.kernel) if isinstance(x, ExternalTactic) else x
                for x in functions
            ]
            entry["functions"] = self._blob(pickled(plain, "saved"))
        if self._maker:
            binary, sizes, workspace, _ = PortableCode.of(code, workload)
            entry["cache"] = {
                "code": self._blob(binary.code),
                "workspace": workspace,
                "prepare_workspace": binary.prepare,
                "precomputed": binary.precomputed,
                "failures": binary.failures,
                "launches": binary.launches,
                "sizes": sizes,
            }
        return entry

    def _array(self, array: Array) -> Json:
        """Little-endian and row-major. Layers that share weights share them here too."""
        if id(array) not in self._arrays:
            data = self._blob(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            self._arrays[id(array)] = {
                "dtype": array.dtype.name,
                "shape": array.shape,
                "data": data,
            }
        return self._arrays[id(array)]

    def _blob(self, data: bytes | memoryview) -> str:
        member = zipfile.ZipInfo(f"data/{len(self._archive.filelist)}")
        start = self._archive.start_dir + _HEADER.size + len(member.filename) + _ZIP64_FIELD_BYTES
        padding = -(start + 4) % CACHE_LINE
        member.extra = struct.pack("<HH", _PADDING_FIELD, padding) + bytes(padding)
        with self._archive.open(member, "w", force_zip64=True) as file:
            file.write(data)
        return member.filename


class _Reader:
    def __init__(self, file: BinaryIO, name: str, target: str | None) -> None:
        self._archive = archive = zipfile.ZipFile(file)
        self._descriptor = file.fileno()
        self._memory = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        self._arrays: dict[str, Array] = {}  # so that what is shared is saved once again
        self._read, self._mapped = archive.read, functools.cache(self._map)
        self._manifest = manifest = json.loads(archive.read(_MANIFEST))
        if manifest["format"] > FORMAT:
            raise ModelError(
                f"{name} has format {manifest['format']}; this release reads up to {FORMAT}"
            )
        self._target = target or manifest["target"]
        if kind_of(self._target) != kind_of(manifest["target"]):
            raise ModelError(f"{name} was scheduled for {manifest['target']!r}, not for {target!r}")
        self._device = parse_target(self._target)
        self._interface = _loaded(manifest)
        self._sizes = _variables(self._interface)

    def contents(self) -> Contents:
        programs = [
            self._segmented(x) if "block" in x else self._program(x)
            for x in self._manifest["programs"]
        ]
        rewrites = [Rewrite(*entry) for entry in self._manifest["rewrites"]]
        state = State(
            [Carried(*x) for x in self._manifest.get("state", ())],
            [[from_data(n, self._sizes) for n in x] for x in self._manifest.get("extents", ())],
        )
        return Contents(self._interface, programs, rewrites, self._target, state)

    def _segmented(self, entry: Json) -> SegmentedProgram:
        segments = []
        for segment in entry["segments"]:
            inside, interface = copy.copy(self), _loaded(segment)
            inside._sizes = _variables(interface)
            segments.append((interface, inside._program(segment)))
        profile = Profile({self._sizes[n]: Range(*ends) for n, *ends in entry["profile"]})
        profile.relations = self._relations(entry)
        return SegmentedProgram(Block.from_json(entry["block"]), segments, profile)

    def _relations(self, entry: Json) -> list[Relation]:
        found = entry.get("relations", ())
        return [Relation(from_data(x, self._sizes), *words) for x, *words in found]

    def _program(self, entry: Json) -> EngineProgram:
        profile = Profile(zip(self._sizes, (Range(*x) for x in entry["profile"]), strict=True))
        profile.relations = self._relations(entry)
        workloads = list(map(self._workload, entry["kernels"]))
        codes = list(map(self._code, entry["kernels"], workloads))

        def kernel(x: Json) -> LayerKernel:
            code, own = codes[x["kernel"]], workloads[x["kernel"]].size_variables
            sizes = dict(zip(own, (self._sizes[n] for n in x["sizes"]), strict=True))
            served = Profile({self._sizes[n]: Range(*ends) for n, *ends in x.get("profile", ())})
            constants, precomputed = list(map(self._array, x["constants"])), x.get("precomputed")
            if self._manifest["format"] == 1:
                constants = stored_constants(graph_of(code.schedule), constants)
            precomputed = precomputed and list(map(self._array, precomputed))
            found = LayerKernel(code, constants, x["buffers"], sizes, served, precomputed)
            return found.with_code(code) if code.source else found

        calls = [
            LayerCall(_layer(x["layer"]), list(map(kernel, x.get("kernels", [x]))))
            for x in entry["calls"]
        ]
        sizes = [from_data(x, self._sizes) for x in entry["buffer_bytes"]]
        parts = {n: Part(x, from_data(y, self._sizes)) for n, x, y in entry.get("parts", ())}
        return EngineProgram(calls, sizes, profile, parts)

    def _workload(self, kernel: Json) -> Workload:
        try:
            saved = pickles.loads(self._read(kernel["functions"])) if "functions" in kernel else []
        except (ImportError, AttributeError, OSError) as error:
            raise ModelError(f"the engine calls a function that cannot be found: {error}") from None
        functions = [ExternalTactic(*x) if isinstance(x, tuple) else x for x in saved]
        return Workload(serialize.load(kernel["computation"], None, functions))

    def _code(self, kernel: Json, workload: Workload) -> Compilation:
        schedule, cache = workload.replay(kernel["trace"]), kernel.get("cache")
        if not cache or self._manifest["maker"] != _maker(self._device):
            return self._device.compile(schedule, workload.args)
        binary = Binary(
            self._read(cache["code"]),
            tuple(cache["precomputed"]),
            cache["prepare_workspace"],
            tuple(cache["failures"]),
            cache.get("launches"),
        )
        code = PortableCode(binary, cache["sizes"], cache["workspace"])
        return code.compilation(schedule, workload)

    def _array(self, entry: Json) -> Array:
        values = self._mapped(entry["data"]).view(dtypes.to_numpy(entry["dtype"]))
        return self._arrays.setdefault(entry["data"], values.reshape(entry["shape"]))

    def _map(self, name: str) -> Array:
        """A member's bytes. They are checked through the file, so that none stays in memory."""
        member = self._archive.getinfo(name)
        lengths = _HEADER.unpack(os.pread(self._descriptor, _HEADER.size, member.header_offset))
        start = member.header_offset + _HEADER.size + sum(lengths)
        if start % CACHE_LINE or member.compress_type != zipfile.ZIP_STORED:
            return np.frombuffer(self._read(name), np.uint8)
        with self._archive.open(member) as file:
            while file.read(_CHECKED_BYTES):
                pass
        return np.frombuffer(self._memory, np.uint8, member.file_size, start)


def _layer(entry: Json) -> Layer:
    fields: Json = {name: tuple(x) if isinstance(x, list) else x for name, x in entry.items()}
    return Layer(**fields)._replace(reformats=tuple(Reformat(*x) for x in entry["reformats"]))
