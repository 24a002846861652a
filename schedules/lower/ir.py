"""The loop IR. Nodes are immutable, and every index is in canonical form.

    stmt  := For(var, start, stop, kind, stmt) | If(value, stmt, stmt) | Block(buffers, stmt, ...)
           | Assign(Load, ... = value, ...) | Bind(var = value, stmt) | Prefetch(Load)
           | Invoke(callee, value, ...)
    value := Literal | Position(index) | Predicate(index >= 0) | Load(buffer, index, ...)
           | Apply(op, value, ...) | IfThenElse(value, value, value) | Let(var = value, value)
           | Fail

A vectorized loop is still a loop, whose variable is the lane. A *guard* is an `If` with no other
branch, or the index that it tests. A GPU's programs also have

    stmt  := Launch(stmt) | CooperativeFetch(buffers, stmt) | AllReduce(Load, ...) | Barrier
           | CommitFetches | Copy(Load = Load) | Fragment(Load = Load)
    value := Shuffle(value)
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple, TypeGuard

from schedules.state import LoopKind
from te.arith import ONE, ZERO, Index, Var, maximum
from te.lang import dtypes
from te.lang.expr import Op
from te.lang.intrinsic import TensorIntrin
from te.lang.tensor import ExternOp
from te.walk import postorder

REGISTER = "register"
# Private to a GPU's thread, and so seldom used that it is to stay out of registers.
STACK = "stack"
# In bytes. Memory is fetched in these units, and buffers are aligned to them.
CACHE_LINE = 64


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory. Its scope is a schedule's, or `REGISTER` for a small tile of accumulators.

    One that has a `base` is that buffer's memory, read in elements of another size.
    """

    name: str
    dtype: str
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    scope: str = "global"
    base: Buffer | None = None

    @staticmethod
    def dense(name: str, dtype: str, shape: Sequence[Index], scope: str = "global") -> Buffer:
        strides = [ONE]
        for extent in reversed(shape):
            strides.insert(0, strides[0] * extent)
        return Buffer(name, dtype, tuple(shape), tuple(strides[1:]), scope)

    @property
    def memory(self) -> Buffer:
        """The buffer that is allocated, passed and written."""
        return self.base or self

    @property
    def size(self) -> Index:
        return self.shape[0] * self.strides[0] if self.shape else ONE

    @property
    def size_bytes(self) -> Index:
        return maximum(self.size, ZERO) * dtypes.size_of(self.dtype)


class DataVar(Var):
    """An index that a `Let` or a `Bind` computes from data."""


def depends_on_data(*indices: Index) -> bool:
    return any(isinstance(var, DataVar) for index in indices for var in index.variables)


class Value:
    """A scalar. One that is `speculatable` may be computed even where its guards are false."""

    __slots__ = ("dtype", "operands", "speculatable")

    def __init__(self, dtype: str, *operands: Value) -> None:
        self.dtype = dtype
        self.operands = operands
        self.speculatable: bool = all(map(_is_speculatable, operands))


_is_speculatable, _operands_of = attrgetter("speculatable"), attrgetter("operands")


class Literal(Value):
    def __init__(self, number: float, dtype: str) -> None:
        super().__init__(dtype)
        self.number = number


class Position(Value):
    """An index, as a value."""

    def __init__(self, index: Index) -> None:
        super().__init__(dtypes.INDEX)
        self.index = index


class Predicate(Value):
    """`index >= 0`."""

    def __init__(self, index: Index) -> None:
        super().__init__("bool")
        self.index = index


class Load(Value):
    def __init__(self, buffer: Buffer, indices: Sequence[Index]) -> None:
        super().__init__(buffer.dtype)
        self.buffer = buffer
        self.indices = tuple(indices)
        for index, extent in zip(indices, buffer.shape, strict=True):
            if not (index.low >= 0 and index.high < extent.low):
                self.speculatable = False

    @property
    def offset(self) -> Index:
        return sum((x * k for x, k in zip(self.indices, self.buffer.strides, strict=True)), ZERO)


class Apply(Value):
    """An elementwise operation. Each is rounded, but for a product that an addition `fuses`.

    Were any product fused that happens to be inlined, `t - max(t)` would not be 0 at the maximum.
    So only a reduction's accumulation fuses, and what a formula marks with `te.with_fma`.
    """

    def __init__(self, op: Op, dtype: str, *operands: Value, fuses: bool = False) -> None:
        super().__init__(dtype, *operands)
        self.op = op
        self.fuses = fuses

    def multiply_add(self) -> tuple[Value, Value, Value] | None:
        """`(x, y, z)`, if this is to be computed as a fused `x * y + z`."""
        if not self.fuses or self.dtype not in ("float32", "float64"):
            return None
        left, right = self.operands

        def signed(value: Value) -> Value:
            return Apply(Op.NEG, self.dtype, value) if self.op is Op.SUB else value

        if isinstance(right, Apply) and right.op is Op.MUL and right is not left:
            return signed(right.operands[0]), right.operands[1], left
        if isinstance(left, Apply) and left.op is Op.MUL and right is not left:
            return left.operands[0], left.operands[1], signed(right)
        return None


class IfThenElse(Value):
    """A selection that must not evaluate the branch that it does not take."""

    def __init__(self, condition: Value, if_true: Value, if_false: Value) -> None:
        super().__init__(if_true.dtype, condition, if_true, if_false)


class Let(Value):
    """`body`, in whose indices `var` stands for the value `bound`: how a gather is written."""

    def __init__(self, var: DataVar, bound: Value, body: Value) -> None:
        super().__init__(body.dtype, bound, body)
        self.var = var
        self.speculatable = False  # the variable's range holds only where the guards do


class Fail(Value):
    """Gives 0, and makes the call raise when it is over."""

    def __init__(self, message: str, dtype: str) -> None:
        super().__init__(dtype)
        self.message = message
        self.speculatable = False


class Shuffle(Value):
    """The value in the lane of the same warp whose number differs in the bits of `distance`."""

    def __init__(self, value: Value, distance: int) -> None:
        super().__init__(value.dtype, value)
        self.distance = distance


@dataclass(frozen=True, eq=False)
class For:
    """A loop. The iterations of one that `reduces` all update the same elements."""

    var: Var
    start: Index
    stop: Index
    kind: LoopKind
    body: Stmt
    reduces: bool = False

    @property
    def count(self) -> int | None:
        return (self.stop - self.start).value

    def over(self, start: Index, stop: Index, body: Stmt) -> For:
        """The same loop with other bounds and another body."""
        return For(self.var, start, stop, self.kind, body, self.reduces)

    @property
    def is_rolled(self) -> bool:
        """Whether it stays a loop in a CPU's code."""
        return self.kind in (LoopKind.SERIAL, LoopKind.PARALLEL)


@dataclass(frozen=True, eq=False)
class If:
    condition: Value
    then: Stmt
    otherwise: Stmt


@dataclass(frozen=True, eq=False)
class Block:
    """Statements in order, and the scratch buffers that live while they run."""

    body: tuple[Stmt, ...]
    buffers: tuple[Buffer, ...] = ()


@dataclass(frozen=True, eq=False)
class Bind:
    """A statement in whose indices and bounds `var` stands for a number from data."""

    var: DataVar
    value: Value
    body: Stmt


@dataclass(frozen=True, eq=False)
class Assign:
    """All the values are computed, and then all are stored.

    If it `is_atomic`, no other thread changes its one target between the two.
    """

    targets: tuple[Load, ...]
    values: tuple[Value, ...]
    is_atomic: bool = False


@dataclass(frozen=True, eq=False)
class Prefetch:
    """Asks the cache for an element, which need not exist."""

    element: Load


class Tile(NamedTuple):
    """A register tile of dots, `depth` words a step. If `is_swapped`, its columns come first."""

    op: Op
    rows: int
    columns: int
    depth: int
    is_swapped: bool


class TileStep(NamedTuple):
    """What an instruction that multiplies a whole tile does: "begin", "multiply" or "end"."""

    action: str
    tile: Tile

    @property
    def name(self) -> str:
        return f"{self.action}_tile"


@dataclass(frozen=True, eq=False)
class Invoke:
    """A call. A `Load` passes its address. A function of the user's is that of stage `stage`."""

    callee: ExternOp | TensorIntrin | TileStep
    arguments: tuple[Value, ...]
    stage: int = -1


@dataclass(frozen=True, eq=False)
class Launch:
    """One stage with all that is attached to it, as a GPU kernel.

    Once its loops are mapped onto the hardware, `body` is what each thread runs, `indices` has the
    variable of each block and thread index in use, and `shared` all the block's buffers. If some
    of those take turns in the same memory, `offsets` has the first byte of each.
    """

    name: str
    body: Stmt
    indices: Mapping[LoopKind, Var] = field(default_factory=dict)
    shared: tuple[Buffer, ...] = ()
    offsets: tuple[int, ...] = ()

    def extent(self, kind: LoopKind) -> Index:
        var = self.indices.get(kind)
        return var.last + 1 if var and var.last else ONE


@dataclass(frozen=True, eq=False)
class CooperativeFetch:
    """A block's threads fill shared buffers together, so all of them must get here.

    It asks for so many `stages` of a pipeline. One that runs `ahead` fills a buffer of that
    pipeline which nothing reads meanwhile.
    """

    buffers: tuple[Buffer, ...]
    body: Stmt
    stages: int = 1
    ahead: bool = False


@dataclass(frozen=True, eq=False)
class AllReduce:
    """Every thread's partial results become those of all the threads along `across`."""

    totals: tuple[Load, ...]
    combine: Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]
    across: frozenset[LoopKind]


@dataclass(frozen=True, eq=False)
class Barrier:
    """No thread of the block goes on before all have arrived.

    Each first waits for its fetches, but for the latest groups that may stay `in_flight`. With
    None, it waits for none.
    """

    in_flight: int | None = 0


class CommitFetches:
    """A thread's fetches since the last such statement become one group."""


@dataclass(frozen=True, eq=False)
class Copy:
    """One access of `size` bytes, to which both elements are aligned.

    Where `only_if` fails, nothing is read, and the target is filled with zeros.
    """

    target: Load
    source: Load
    size: int
    is_fetch: bool = False  # it may go on until a barrier waits for it
    only_if: Value | None = None


@dataclass(frozen=True, eq=False)
class Fragment:
    """A warp takes so many 8×8 matrices from shared memory, for tensor cores: `ldmatrix`.

    The arguments are a lane's registers, and the start of the row that it names.
    """

    count: int
    is_transposed: bool
    arguments: tuple[Value, ...]


_GpuStmt = Launch | CooperativeFetch | AllReduce | Barrier | CommitFetches | Copy | Fragment
Stmt = For | If | Block | Bind | Assign | Prefetch | Invoke | _GpuStmt

NOTHING = Block(())
TRUE, FALSE = Literal(True, "bool"), Literal(False, "bool")


def is_guard(stmt: Stmt) -> TypeGuard[If]:
    """Whether it is an `if` with no other branch."""
    return isinstance(stmt, If) and stmt.otherwise is NOTHING


def children(stmt: Stmt) -> Sequence[Stmt]:
    match stmt:
        case Assign():
            return ()
        case For() | Bind() | Launch() | CooperativeFetch():
            return [stmt.body]
        case If():
            return [stmt.then, stmt.otherwise]
        case Block():
            return stmt.body
    return ()


def statements(root: Stmt) -> list[Stmt]:
    """Every statement, inner ones first."""
    return postorder([root], children)


def contains(root: Stmt, *kinds: type) -> bool:
    return any(isinstance(stmt, kinds) for stmt in statements(root))


def loops(root: Stmt) -> list[For]:
    return [stmt for stmt in statements(root) if isinstance(stmt, For)]


def own_values(stmt: Stmt) -> Sequence[Value]:
    match stmt:
        case Assign():
            return [*stmt.values, *stmt.targets]
        case For():
            return ()
        case If():
            return [stmt.condition]
        case Bind():
            return [stmt.value]
        case Prefetch():
            return [stmt.element]
        case Invoke() | Fragment():
            return stmt.arguments
        case AllReduce():
            return stmt.totals
        case Copy():
            return [stmt.source, stmt.target, *filter(None, [stmt.only_if])]
    return ()


def written(root: Stmt) -> set[Buffer]:
    """The buffers that its assignments and copies store to."""
    found = statements(root)
    copies = {stmt.target.buffer for stmt in found if isinstance(stmt, Copy)}
    return copies | {x.buffer for stmt in found if isinstance(stmt, Assign) for x in stmt.targets}


def values(root: Stmt) -> list[Value]:
    """Every value in a statement and those inside it, operands first."""
    return parts([value for stmt in statements(root) for value in own_values(stmt)])


def loads(root: Stmt) -> list[Load]:
    """Every element that is read or written."""
    return [value for value in values(root) if isinstance(value, Load)]


def parts(roots: Sequence[Value]) -> list[Value]:
    return postorder(roots, _operands_of)


def own_indices(node: Stmt | Value) -> Sequence[Index]:
    match node:
        case For():
            return [node.start, node.stop]
        case Load():
            return node.indices
        case Position() | Predicate():
            return [node.index]
    return ()


def variables_of(value: Value) -> set[Var]:
    return {var for x in parts([value]) for index in own_indices(x) for var in index.variables}
