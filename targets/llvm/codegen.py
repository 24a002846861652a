"""Code generation for a CPU: the statements of a lowered program, as an LLVM module.

The module exports

    i32 tilewright_kernel(ptr buffers, ptr sizes, ptr workspace)

and `tilewright_prepare` likewise, if there is work to do on the constants. `buffers` lists the
addresses of `Program.buffers`. The result is 0, or one more than the position of a message in
`failures`.

Each stage at the root becomes a function, and so does the body of each parallel loop. The loop's
free variables travel in a context, which a small task unpacks on whichever thread the pool runs it:

    for i in parallel(n):        stage(A, B, n):
        B[i] = 2 * A[i]              tilewright_parallel_for(task, {A, B, n}, 0, n, threads)
                                 task(context, start, stop, thread):
                                     loop(*context, start, stop)
                                 loop(A, B, n, start, stop):
                                     for i in range(start, stop): B[i] = 2 * A[i]

This is outlining, as OpenMP compilers and Halide do it. A pointer parameter is `noalias`, so `loop`
also tells LLVM again that the buffers are distinct, which it cannot see through the context.

A small buffer goes on the stack, and any other in the workspace, where each thread has a part of
its own. Expressions, loads and stores are left to `values`.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from schedules.lower import ir
from schedules.lower.program import Program
from schedules.lower.words import DOT_OPERATIONS
from schedules.state import LoopKind
from targets.llvm import intrinsics
from targets.llvm.builder import I32, I64, PTR, VOID, Function, Module, SSAValue, Type
from targets.llvm.description import CpuDescription
from targets.llvm.matrices import Words
from targets.llvm.operations import Operations
from targets.llvm.values import Lanes, ValueWriter
from targets.workspace import Place, Workspace
from te.arith import Index, Var
from te.lang.expr import Op
from te.lang.foreign import is_c_function
from te.lang.intrinsic import TensorIntrin
from te.lang.tensor import ExternOp

KERNEL, PREPARE = "tilewright_kernel", "tilewright_prepare"
PARALLEL_FOR = "tilewright_parallel_for"
REFUSED = "the operating system does not let this process use AMX; build without -mattr"

# Per function. Anything more goes in the workspace.
_MAX_STACK_BYTES = 32 << 10
_PROMOTED_BYTES = 4096  # LLVM may make registers of a buffer of up to about this size
# Statements without loops, as unrolling leaves them, share a function up to this many.
_STRAIGHT_STATEMENTS = 128
# Keys for the two addresses that every function has.
_STATUS, _WORKSPACE = "status", "workspace"


class ModuleWriter:
    """Writes a program as `module`, and works out the bytes of workspace that each entry needs."""

    def __init__(self, program: Program, cpu: CpuDescription) -> None:
        self.cpu = cpu
        self.program = program
        self.module = Module()
        self.operations = Operations(cpu.converts_float16, "avx512f" in cpu.features)
        self.failures: dict[str, int] = {}
        self.uses = _Uses(ir.NOTHING)  # of the top-level statement that is being written
        self._count = 0
        self.workspace = self._entry(KERNEL, program.body)
        self.prepare_workspace: int | None = None
        if program.prepare is not ir.NOTHING:
            self.prepare_workspace = int(self._entry(PREPARE, program.prepare))

    def define(
        self, name: str, result: Type, parameters: Sequence[Type], hints: str = ""
    ) -> Function:
        internal = name not in (KERNEL, PREPARE)
        self._count += 1
        # Without the width, LLVM would split 512-bit vectors on some CPUs.
        bits = 8 * self.cpu.vector_bytes
        hints += f' "tune-cpu"="{self.cpu.name}" "prefer-vector-width"="{bits}"'
        name = f"{name}{self._count}" if internal else name
        return self.module.define(name, result, parameters, internal=internal, attributes=hints)

    def _entry(self, name: str, body: ir.Stmt) -> Index:
        """Define an exported function, and return the bytes of workspace that it needs."""
        f = self.define(name, I32, [PTR, PTR, PTR])
        buffers, sizes, workspace = f.parameters
        writer = _StatementWriter(self, f, Workspace(ir.CACHE_LINE))
        writer.stack_bytes = 0
        known = writer.values.known
        known[_STATUS], known[_WORKSPACE] = f.allocate(4), workspace
        for n, buffer in enumerate(self.program.buffers):
            known[buffer] = f.load(PTR, f.offset(buffers, "ptr", n))
        for n, size in enumerate(self.program.sizes):
            known[size] = f.load(I64, f.offset(sizes, "i64", n))
        f.store(f.constant(I32, 0), known[_STATUS])
        writer.ask_for_units(body)
        writer.stages(body)
        f.ret(f.load(I32, known[_STATUS]))
        return writer.workspace.size


class _StatementWriter:
    """Writes the statements of one function."""

    def __init__(self, unit: ModuleWriter, function: Function, workspace: Workspace) -> None:
        self.unit = unit
        self.function = function
        self.workspace = workspace
        self.stack_bytes = _MAX_STACK_BYTES
        self.values = ValueWriter(function, unit.operations, self._fail, unit.cpu)

    def ask_for_units(self, body: ir.Stmt) -> None:
        """Return at once, with a failure, if the operating system refuses an instruction."""
        f, rows = self.function, self.unit.cpu.tile_instructions
        calls = (x.callee for x in ir.statements(body) if isinstance(x, ir.Invoke)) if rows else ()
        for row in dict.fromkeys(rows[x.tile.op] for x in calls if isinstance(x, ir.TileStep)):
            if (allowed := row.unit.allowed(f)) is not None:
                f.return_unless(allowed, self._failure(REFUSED))

    def stages(self, body: ir.Stmt) -> None:
        """Each stage at the root gets a function, since LLVM is slow on a long one.

        A buffer holds its place from the first stage that uses it to the last.
        """
        stages, unplaced = _stages(body)
        needs = list(map(_Uses, stages))
        last_uses = {name: n for n, uses in enumerate(needs) for name in uses.names}
        dying: dict[int, list[Place]] = defaultdict(list)
        for n, (stmt, uses) in enumerate(zip(stages, needs, strict=True)):
            for name in uses.names:
                if isinstance(name, ir.Buffer) and name in unplaced:
                    unplaced.remove(name)
                    dying[last_uses[name]] += self._allocate(name)
            names, self.unit.uses = self._with_sizes(uses.names), uses
            with self._outlined("stage", names, self.workspace) as stage:
                stage.write(stmt)
            self.function.call(VOID, stage.function.name, *(self.values.known[x] for x in names))
            for place in dying.pop(n, []):
                self.workspace.give_back(place)

    def write(self, stmt: ir.Stmt) -> None:
        values, f = self.values, self.function
        match stmt:
            case ir.For(kind=LoopKind.VECTORIZED):
                self._in_sequence([stmt])
            case ir.For(kind=LoopKind.PARALLEL) if self.unit.cpu.threads > 1:
                self._parallel(stmt)
            case ir.For():
                self._serial(stmt, values.index(stmt.start), values.index(stmt.stop))
            case ir.If(condition, then, ir.NOTHING):
                with values.only_if(*values.values([condition])):
                    self.write(then)
            case ir.If(condition, then, otherwise):
                [test] = values.values([condition])
                f.either(test, lambda: self._scoped(then), lambda: self._scoped(otherwise))
            case ir.Bind(var, value, body):
                with values.scope():
                    [values.known[var]] = values.values([value])
                    self.write(body)
            case ir.Block(body, buffers):
                with values.scope():
                    places = [place for buffer in buffers for place in self._allocate(buffer)]
                    self._in_sequence(body)
                for place in places:
                    self.workspace.give_back(place)
            case ir.Assign(targets, sources):
                if values.lanes and values.lanes.reduces and not values.varies(targets[0]):
                    results = [self._across_lanes(targets[0], sources[0], values.lanes.width)]
                else:
                    results = values.values(sources)
                values.store(targets, results)
            case ir.Invoke():
                self._invoke(stmt)
            case ir.Prefetch(element):
                options = [f.constant(I32, n) for n in (0, 2, 1)]  # to read, into level 2, as data
                f.call(VOID, "llvm.prefetch.p0", values.address(element), *options)

    def _in_sequence(self, statements: Sequence[ir.Stmt]) -> None:
        """Neighbours with the same lanes, as unrolling leaves them, share addresses and loads."""
        values = self.values
        for lanes, run in itertools.groupby(statements, _lanes_of):
            if lanes is None:
                for stmt in run:
                    self.write(stmt)
                continue
            with values.scope():
                values.lanes = lanes
                values.known[lanes.var] = self.function.vector("i64", lanes.iterations)
                bodies = [body for stmt in run for body in ir.children(stmt)]
                if self.unit.uses.has_dots:
                    self._side_by_side(bodies)
                    continue
                for body in bodies:
                    self.write(body)

    def _side_by_side(self, statements: Sequence[ir.Stmt]) -> None:
        """The updates of a register tile compute their dots together, and then finish in turn."""
        for batch in _independent_updates(statements):
            with self.values.scope():
                if batch[1:]:
                    self.values.interleave_dots([x for y in batch for x in ir.own_values(y)])
                for stmt in batch:
                    self.write(stmt)

    def _invoke(self, call: ir.Invoke) -> None:
        values, f, callee = self.values, self.function, call.callee
        arguments = [
            values.address(x) if isinstance(x, ir.Load) else values.values([x])[0]
            for x in call.arguments
        ]
        if isinstance(callee, ir.TileStep):
            self._tile_step(callee, *arguments)
            return
        if isinstance(callee, ExternOp) and not is_c_function(callee.function):
            with f.when(f.call(I32, intrinsics.symbol(call.stage), *arguments).compare("ne", 0)):
                self._fail(f"extern '{callee.name}' raised an exception")
            return
        own = isinstance(callee, TensorIntrin) and intrinsics.built_in(callee, values)
        f.call(VOID, own or intrinsics.symbol(call.stage), *arguments)

    def _tile_step(self, step: ir.TileStep, first: SSAValue, *operands: SSAValue) -> None:
        tile, unit = step.tile, self.unit.cpu.tile_instructions[step.tile.op].unit
        sums = Words(first, self.function.constant(I64, tile.columns))
        if step.action == "multiply":
            rows, *panels = map(Words, operands[::2], operands[1::2])
            unit.multiply(tile, sums, rows, panels)
        else:
            (unit.begin if step.action == "begin" else unit.end)(tile, sums)

    def _scoped(self, stmt: ir.Stmt) -> None:
        with self.values.scope():
            self.write(stmt)

    def _serial(self, loop: ir.For, start: SSAValue, stop: SSAValue) -> None:
        with self.values.scope(), self.function.loop(start, stop) as counter:
            self.values.known[loop.var] = counter
            # Computed here once, these are not repeated in every branch below.
            for part in self.unit.uses.scalar_parts[loop.var]:
                if all(var in self.values.known for var in part.variables):
                    self.values.index(part)
            self.write(loop.body)

    def _across_lanes(self, target: ir.Load, update: ir.Value, width: int) -> SSAValue:
        """`total + term`, where each lane has a term."""
        if not isinstance(update, ir.Apply):
            # A constant has folded `and` or `or` to one operand, but idle lanes still do not count.
            is_true = isinstance(update, ir.Literal) and update.number
            update = ir.Apply(Op.OR if is_true else Op.AND, "bool", target, update)
        operations, dtype = self.unit.operations, update.dtype
        total, terms = self.values.values(update.operands)
        term = operations.across_lanes(update.op, dtype, terms.broadcast(width), self.values.mask)
        return operations.apply(update.op, dtype, dtype, [total, term])

    def _parallel(self, loop: ir.For) -> None:
        """The pool calls `task(context, start, stop, thread)`, which unpacks and calls the loop."""
        f, values, private = self.function, self.values, Workspace(ir.CACHE_LINE)
        names = self._with_sizes(_Uses(loop).names)
        with self._outlined("loop", names, private, I64, I64) as body:
            body._serial(loop, *body.function.parameters[-2:])
        place = self.workspace.take(private.size * self.unit.cpu.threads)
        captured = [values.known[name] for name in names]
        captured[names.index(_WORKSPACE)] = self._in_workspace(place.offset)
        captured.append(values.index(private.size))
        context = f.allocate(8 * len(captured))
        for n, value in enumerate(captured):
            f.store(value, f.offset(context, "i64", n))

        task = self.unit.define("task", VOID, [PTR, I64, I64, I64])
        packed, start, stop, thread = task.parameters
        *arguments, stride = (
            task.load(x.type, task.offset(packed, "i64", n)) for n, x in enumerate(captured)
        )
        own = names.index(_WORKSPACE)
        arguments[own] = task.offset(arguments[own], "i8", thread * stride)
        task.call(VOID, body.function.name, *arguments, start, stop)
        task.ret()

        bounds = values.index(loop.start), values.index(loop.stop)
        threads = f.constant(I64, self.unit.cpu.threads)
        f.call(VOID, PARALLEL_FOR, SSAValue(f, PTR, f"@{task.name}"), context, *bounds, threads)
        self.workspace.give_back(place)

    def _with_sizes(self, names: Sequence[Hashable]) -> list[Hashable]:
        """Workspace offsets may mention any size."""
        return list(dict.fromkeys([_STATUS, _WORKSPACE, *self.unit.program.sizes, *names]))

    @contextmanager
    def _outlined(
        self, role: str, names: Sequence[Hashable], workspace: Workspace, *extra: Type
    ) -> Iterator[_StatementWriter]:
        """The writer of a new function, which takes the values of `names`, and then `extra`."""
        types = [self.values.known[name].type for name in names]
        function = self.unit.define(role, VOID, [*types, *extra], "noinline")
        writer = _StatementWriter(self.unit, function, workspace)
        writer.values.known.update(zip(names, function.parameters, strict=False))
        yield writer
        function.ret()

    def _allocate(self, buffer: ir.Buffer) -> list[Place]:
        """Give a buffer its address. Returns the place that it took in the workspace, if any."""
        size = buffer.size_bytes
        # LLVM makes registers only of what is on the stack, and then that takes no room.
        needed = 0 if buffer.scope == ir.REGISTER else size.constant
        if not size.terms and needed <= self.stack_bytes:
            self.stack_bytes -= needed
            self.values.known[buffer] = address = self.function.allocate(size.constant)
            if size.constant <= _PROMOTED_BYTES:
                # It starts undefined. Otherwise LLVM keeps each element that is stored under a test
                # alive from one tile to the next, and spills the sums to make room.
                clear = f"call void @llvm.memset.p0.i64({address}, i8 undef, i64 {size}, i1 false)"
                self.function.emit(VOID, clear)
            return []
        place = self.workspace.take(size)
        self.values.known[buffer] = self._in_workspace(place.offset)
        return [place]

    def _in_workspace(self, offset: Index) -> SSAValue:
        return self.function.offset(self.values.known[_WORKSPACE], "i8", self.values.index(offset))

    def _fail(self, message: str) -> None:
        code, status = self._failure(message), self.values.known[_STATUS]
        self.function.emit(VOID, f"store atomic {code}, {status} monotonic, align 4")

    def _failure(self, message: str) -> SSAValue:
        failures = self.unit.failures
        return self.function.constant(I32, failures.setdefault(message, len(failures) + 1))


def _lanes_of(stmt: ir.Stmt) -> Lanes | None:
    if isinstance(stmt, ir.For) and stmt.kind is LoopKind.VECTORIZED:
        assert stmt.count is not None
        return Lanes(stmt.var, stmt.start, stmt.count, stmt.reduces)
    return None


def _independent_updates(statements: Sequence[ir.Stmt]) -> Iterator[list[ir.Stmt]]:
    """Runs of assignments to distinct vectors of one tile, none of which reads another's."""
    batch: list[ir.Stmt] = []
    vectors: list[ir.Load | None] = []
    for stmt in statements:
        own = _updated_vector(stmt)
        if not all(
            x and own and x.buffer is own.buffer and x.offset != own.offset for x in vectors
        ):
            yield batch
            batch, vectors = [], []
        batch.append(stmt)
        vectors.append(own)
    yield batch


def _updated_vector(stmt: ir.Stmt) -> ir.Load | None:
    """That of a register tile, if the statement assigns it and touches no other of that tile."""
    match stmt:
        case ir.Assign([target], _) if target.buffer.scope == ir.REGISTER:
            same_tile = (x for x in ir.loads(stmt) if x.buffer is target.buffer)
            return target if all(x.offset == target.offset for x in same_tile) else None
    return None


def _stages(body: ir.Stmt) -> tuple[list[ir.Stmt], set[ir.Buffer]]:
    """The parts of a program that are worth a function each, and the scratch that they share."""
    if not isinstance(body, ir.Block) or any(x.scope == ir.REGISTER for x in body.buffers):
        return [body], set()

    def is_straight(stmt: ir.Stmt) -> bool:
        loops = (x for x in ir.statements(stmt) if isinstance(x, ir.For))
        return all(loop.kind is LoopKind.VECTORIZED for loop in loops)

    stages: list[ir.Stmt] = []
    for straight, group in itertools.groupby(body.body, is_straight):
        run, step = tuple(group), _STRAIGHT_STATEMENTS if straight else 1
        stages += [ir.Block(run[n : n + step]) for n in range(0, len(run), step)]
    return stages, set(body.buffers)


class _Uses:
    """What a statement needs from around it."""

    def __init__(self, stmt: ir.Stmt) -> None:
        statements = ir.statements(stmt)
        values = ir.parts([value for x in statements for value in ir.own_values(x)])
        self._loops = loops = [x for x in statements if isinstance(x, ir.For)]
        holders: list[ir.Stmt | ir.Value] = [*loops, *(x for x in values if not x.operands)]
        self._indices = [index for node in holders for index in ir.own_indices(node)]
        defined: set[Hashable] = {loop.var for loop in loops}
        defined.update(*(x.buffers for x in statements if isinstance(x, ir.Block)))
        variables = set[Var]().union(*[x.variables for x in self._indices])
        used: list[ir.Buffer | Var] = [x.buffer.memory for x in values if isinstance(x, ir.Load)]
        used += sorted((x for x in variables if not isinstance(x, ir.DataVar)), key=str)
        self.has_dots = any(isinstance(x, ir.Apply) and x.op in DOT_OPERATIONS for x in values)
        self.names = [name for name in dict.fromkeys(used) if name not in defined]

    @cached_property
    def scalar_parts(self) -> dict[Var, list[Index]]:
        """For each loop variable, the parts of indices that have it and are equal in all lanes."""
        lanes = {loop.var for loop in self._loops if loop.kind is LoopKind.VECTORIZED}
        parts: dict[Var, list[Index]] = defaultdict(list)
        for terms in dict.fromkeys([tuple(index.terms.items()) for index in self._indices]):
            part = Index({atom: k for atom, k in terms if atom.variables.isdisjoint(lanes)})
            for var in part.variables:
                parts[var].append(part)
        return parts
