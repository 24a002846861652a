"""Code generation for a GPU: a lowered program as CUDA C++, with a function for each launch.

The passes have already placed barriers, widened copies and mapped loops to threads, so each
statement is simply printed. A loop that was bound to an index is gone, and its variable is a
constant. `B[i] = 2 * A[i]`, split by 64 and bound, becomes

    extern "C" __global__ void __launch_bounds__(64)
    B_kernel0(const float* __restrict__ A, float* __restrict__ B) {
      const int bx = blockIdx.x;
      const int tx = threadIdx.x;
      B[64 * bx + tx] = tw::multiply(2.0f, A[64 * bx + tx]);
    }

The functions of `tw` are in tilewright.cuh, and give each operation NumPy's meaning. Like TVM, and
unlike Halide or Triton, this writes source and not LLVM IR. So people can read the result, and the
host's compiler can build the very same text for the emulator.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from schedules.errors import ScheduleError
from schedules.lower import ir
from schedules.lower.build import rewrite_values
from schedules.lower.gpu.fragments import TRANSPOSED, tensor_core
from schedules.lower.gpu.overlays import aligned_bytes
from schedules.lower.gpu.vectors import WIDEST_ACCESS
from schedules.lower.program import Program
from schedules.state import THREADS, LoopKind
from targets.cuda.description import MOST_LOCAL_BYTES, STATIC_SHARED_BYTES, GpuDescription
from targets.cuda.expressions import STORED_TYPES, ExpressionWriter, variable_type
from targets.cuda.instructions import TILE_TABLE
from targets.cuda.nvrtc import HEADER
from targets.errors import TargetError
from targets.export.names import Identifiers
from targets.intrinsics import check_pattern
from te.arith import ONE, ZERO, Index, Var
from te.lang import dtypes
from te.lang.expr import Op
from te.lang.intrinsic import TensorIntrin

STATUS = ir.Buffer.dense("status", "int32", [Index.of(1)])
LINKAGE = 'extern "C"'

_ALIGNED = f"__align__({WIDEST_ACCESS}) "
PREAMBLE = f"""#include "{HEADER}"

using tw::i8, tw::i16, tw::i32, tw::i64, tw::u8, tw::u16, tw::u32, tw::u64, tw::f16, tw::bf16;
"""


@dataclass(frozen=True, eq=False)
class GlobalFunction:
    """A kernel. Its parameters are addresses and int64s, and only `dynamic_bytes` are asked for."""

    number: int
    name: str
    parameters: Sequence[ir.Buffer | Var]
    types: Sequence[str]
    threads: tuple[int, ...]
    shared_bytes: int
    dynamic_bytes: int


class CudaSource(NamedTuple):
    """A failed check leaves one more than the position of its message in `STATUS`."""

    source: str
    functions: dict[ir.Launch, GlobalFunction]
    failures: tuple[str, ...]


def generate(program: Program, gpu: GpuDescription) -> CudaSource:
    failures: dict[str, int] = {}
    texts, functions = [PREAMBLE], dict[ir.Launch, GlobalFunction]()
    for stmt in (*ir.statements(program.prepare), *ir.statements(program.body)):
        if isinstance(stmt, ir.Invoke):
            _check_callee(stmt, gpu)
        if isinstance(stmt, ir.Launch):
            writer = _KernelWriter(stmt, len(functions), failures)
            functions[stmt] = writer.function
            texts.append(writer.text)
    return CudaSource("\n".join(texts), functions, tuple(failures))


def _check_callee(call: ir.Invoke, gpu: GpuDescription) -> None:
    if not isinstance(callee := call.callee, TensorIntrin):
        raise TargetError(f"extern '{callee.name}' runs on the CPU, so it cannot be built for cuda")
    known = {row.name + ending: row for row in TILE_TABLE for ending in ("", TRANSPOSED)}
    if callee.name not in known:
        names = ", ".join(known)
        raise TargetError(f"there is no intrinsic {callee.name!r}: the cuda target has {names}")
    row = known[callee.name]
    check_pattern(callee, tensor_core(row.fields, callee.name != row.name).op.output(0))
    if row not in gpu.instructions:
        needed = " and ".join(row.features)
        raise TargetError(f"intrinsic {callee.name!r} needs {needed} or later, not {gpu.arch}")


class _KernelWriter:
    def __init__(self, launch: ir.Launch, number: int, failures: dict[str, int]) -> None:
        self.launch = launch
        self.names = Identifiers()
        self.values = ExpressionWriter(
            self.names, lambda text: failures.setdefault(text, len(failures) + 1)
        )
        self.lines: list[str] = []
        self.depth = 1
        self.local_bytes = 0
        copies = [stmt for stmt in ir.statements(launch) if isinstance(stmt, ir.Copy)]
        self.fetches = any(copy.is_fetch for copy in copies)
        self.copied = {element.buffer for copy in copies for element in (copy.target, copy.source)}
        name = self.names.fresh(f"{launch.name}_kernel{number}")
        parameters, written = _parameters(launch), ir.written(launch) | {STATUS}
        types = [_parameter_type(x, written) for x in parameters]
        declarations = [
            f"{c_type}{' __restrict__' * isinstance(x, ir.Buffer)} {self._name(x)}"
            for c_type, x in zip(types, parameters, strict=True)
        ]
        threads = tuple(int(launch.extent(kind)) for kind in THREADS)
        shared, dynamic = self._declare_shared()
        for kind, var in launch.indices.items():
            self._line(f"const {variable_type(var)} {self.names.of(var, var.name)} = {kind.value};")
        self._write(launch.body)
        self.function = GlobalFunction(number, name, parameters, types, threads, shared, dynamic)
        head = f"{LINKAGE} __global__ void __launch_bounds__({math.prod(threads)})\n{name}("
        self.text = "\n".join([head + ", ".join(declarations) + ") {", *self.lines, "}", ""])

    def _declare_shared(self) -> tuple[int, int]:
        """The bytes in all, and those that are dynamic: all or none of them."""
        shared = self.launch.shared
        sizes = [self._bytes(x) and aligned_bytes(x) for x in shared]
        offsets = self.launch.offsets or [0, *itertools.accumulate(sizes)]
        total = max(map(sum, zip(offsets, sizes, strict=False)), default=0)
        is_dynamic = total > STATIC_SHARED_BYTES or total < sum(sizes)
        for buffer, offset in zip(shared, offsets, strict=False):
            if is_dynamic:
                pointer = f"{STORED_TYPES[buffer.dtype]}*"
                address = f"({pointer})(tw::dynamic_shared() + {offset})"
                self._line(f"{pointer} const {self._name(buffer)} = {address};")
            else:
                self._line(f"__shared__ {_ALIGNED}{self._array(buffer)};")
        return total, total * is_dynamic

    def _bytes(self, buffer: ir.Buffer) -> int:
        if buffer.size.terms:
            raise ScheduleError(
                f"cannot keep '{buffer.name}' in {buffer.scope} memory: its size, {buffer.size}, "
                "is not a constant. Attach it further in, or leave it at the root."
            )
        return max(int(buffer.size), 0) * dtypes.size_of(buffer.dtype)

    def _line(self, text: str) -> None:
        pending, self.values.lines = self.values.lines, []
        self.lines += ["  " * self.depth + line for line in (*pending, text)]

    @contextmanager
    def _braces(self, head: str) -> Iterator[None]:
        self._line(f"{head} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self._line("}")

    def _write(self, stmt: ir.Stmt) -> None:
        values = self.values
        match stmt:
            case ir.For(var, start, stop, kind, body):
                name, first, end = self._name(var), values.index(start), values.index(stop)
                if kind is LoopKind.UNROLLED:
                    self._line("#pragma unroll")
                elif _only_multiplies(body):
                    self._line("#pragma unroll 1")
                steps = f"{name} = {first.text}; {name} < {end.text}; {name}++"
                with self._braces(f"for ({variable_type(var)} {steps})"):
                    self._write(body)
                self.names.release(var)
            case ir.If(condition, then, otherwise):
                with self._braces(f"if ({values.condition(condition)})"):
                    self._write(then)
                    if otherwise is not ir.NOTHING:
                        self.lines.append("  " * (self.depth - 1) + "} else {")
                        self._write(otherwise)
            case ir.Bind(var, value, body):
                with self._braces(""):
                    self._line(f"const i64 {self._name(var)} = {values.condition(value)};")
                    self._write(body)
                self.names.release(var)
            case ir.Block(body, buffers):
                for buffer in buffers:
                    self._declare_private(buffer)
                for inner in body:
                    self._write(inner)
            case ir.CooperativeFetch(body=body):
                self._write(body)
            case ir.Assign([target], [value], True):
                self._update_atomically(target, value)
            case ir.Assign():
                self._assign(stmt)
            case ir.Copy(target, source, size, is_fetch, only_if):
                tests = [values.condition(only_if)] if only_if else []
                self._call(f"{'fetch' if is_fetch else 'copy'}<{size}>", [target, source], *tests)
            case ir.Barrier(in_flight):
                if self.fetches and in_flight is not None:
                    self._call(f"finish_groups<{in_flight}>" if in_flight else "finish_fetches", [])
                self._line("__syncthreads();")
            case ir.CommitFetches() if self.fetches:
                self._call("commit_fetches", [])
            case ir.Fragment(count, is_transposed, arguments):
                self._call(f"load_matrices<{count}, {str(is_transposed).lower()}>", arguments)
            case ir.Invoke(callee, arguments):
                self._call(callee.name.removesuffix(TRANSPOSED), arguments)

    def _call(self, function: str, arguments: Sequence[ir.Value], *others: str) -> None:
        texts = [f"&{self.values.element(x)}" for x in arguments if isinstance(x, ir.Load)]
        self._line(f"tw::{function}({', '.join([*texts, *others])});")

    def _declare_private(self, buffer: ir.Buffer) -> None:
        self.local_bytes += self._bytes(buffer)
        if self.local_bytes > MOST_LOCAL_BYTES:
            raise ScheduleError(
                f"cannot keep '{buffer.name}' in local memory: each thread would have "
                f"{self.local_bytes:,} bytes, and the limit is {MOST_LOCAL_BYTES:,}. Attach it "
                "further in."
            )
        # A name is never used again, so a block of statements needs no braces.
        self.names.forget(buffer)
        if buffer.scope == ir.STACK:
            self._line(f"volatile {self._array(buffer)};")
        elif buffer in self.copied:
            self._line(f"{_ALIGNED}{self._array(buffer)};")
        else:  # a thread that has nothing to reduce still takes part in shuffles
            self._line(f"{self._array(buffer)}{' = {}' * (buffer.scope == ir.REGISTER)};")

    def _array(self, buffer: ir.Buffer) -> str:
        return f"{STORED_TYPES[buffer.dtype]} {self._name(buffer)}[{max(int(buffer.size), 1)}]"

    def _name(self, thing: ir.Buffer | Var) -> str:
        return "status" if thing is STATUS else self.names.of(thing, thing.name)

    def _update_atomically(self, target: ir.Load, value: ir.Value) -> None:
        """A plain operation has a function. Any other is tried again until it is in time."""
        old = [x for x in ir.parts([value]) if isinstance(x, ir.Load) and x.buffer is target.buffer]
        place = f"&{self.values.element(target)}"
        match value:
            case ir.Apply(op=Op.ADD | Op.MAX | Op.MIN as op, operands=[first, term]) if (
                first in old and set(old).isdisjoint(ir.parts([term]))
            ):
                self._line(f"tw::atomic_{op.value}({place}, {self.values.stored([term])[0]});")
                return
        seen = ir.Load(ir.Buffer.dense("seen", target.dtype, [ONE], ir.REGISTER), [ZERO])
        [value] = rewrite_values([value], lambda x: x, dict.fromkeys(old, seen))
        self._line(f"{self._array(seen.buffer)} = {{tw::peek({place})}};")
        with self._braces("for (;;)"):
            [new] = self.values.stored([value])
            self._line(f"if (tw::replace({place}, {self.values.element(seen)}, {new})) break;")

    def _assign(self, stmt: ir.Assign) -> None:
        match stmt:
            case ir.Assign(
                [target], [ir.Apply(op=Op.ADD, operands=[ir.Load() as old, term]) as new]
            ) if (
                target.dtype in ("float32", "float64")
                and (old.buffer, old.indices) == (target.buffer, target.indices)
                and not new.multiply_add()
            ):
                self._line(f"{self.values.element(target)} += {self.values.stored([term])[0]};")
            case _:
                for target, text in zip(stmt.targets, self.values.stored(stmt.values), strict=True):
                    self._line(f"{self.values.element(target)} = {text};")


def _only_multiplies(body: ir.Stmt) -> bool:
    """On tensor cores. With no loads to start early, unrolling it would only cost registers."""
    return ir.contains(body, ir.Invoke) and all(
        x.buffer.scope == ir.REGISTER for x in ir.loads(body)
    )


def _parameter_type(x: ir.Buffer | Var, written: Set[ir.Buffer]) -> str:
    if isinstance(x, Var):
        return "i64"
    return f"{'' if x in written else 'const '}{STORED_TYPES[x.dtype]}*"


def _parameters(launch: ir.Launch) -> Sequence[ir.Buffer | Var]:
    """Buffers in global memory; then sizes, and the step of a scan."""
    statements, values = ir.statements(launch), ir.values(launch)
    buffers = [
        x.buffer.memory for x in values if isinstance(x, ir.Load) and x.buffer.scope == "global"
    ]
    buffers += [STATUS for value in values if isinstance(value, ir.Fail)]
    own = {*launch.indices.values(), *(x.var for x in statements if isinstance(x, ir.For))}
    nodes: list[ir.Stmt | ir.Value] = [*statements, *values]
    used = {var for node in nodes for index in ir.own_indices(node) for var in index.variables}
    numbers = sorted((x for x in used - own if not isinstance(x, ir.DataVar)), key=lambda x: x.name)
    return [*dict.fromkeys(buffers), *numbers]
