"""The passes that fit vectorized loops to a CPU's registers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace

from schedules.lower import ir
from schedules.lower.build import block, map_children, substitution
from schedules.lower.cpu.narrowing import WORTH_WIDENING
from schedules.lower.ir import REGISTER, Apply, Assign, Block, For, Load, Stmt
from schedules.lower.passes import strip_mined, unrolled_size
from schedules.state import LoopKind
from te.arith import ZERO, Div, Index, Mod, Var
from te.lang import dtypes
from te.lang.opcodes import TRANSCENDENTALS, Op

# A longer vectorized loop stays a loop, over vectors.
MAX_UNROLLED_VECTORS = 8
MAX_PATTERN_VECTORS, _MAX_PATTERN_STATEMENTS = 16, 128
OVERLAPPED_VECTORS = 4
_MOST_JOINED = 16
# On floats, these branch to a slow path for rare operands.
_BRANCHING = frozenset({Op.SIN, Op.COS, Op.TAN, Op.FMOD, Op.MOD, Op.FLOORDIV})


def split_vectors(stmt: Stmt, vector_bytes: int) -> Stmt:
    """Cut each vectorized loop into vectors of the width of a register: strip mining.

        for i in vectorized(n):   ->   for i in range((n + 7) // 8):
            B[i] = A[i]                    for lane in vectorized(8):
                                               if 8 * i + lane < n:
                                                   B[8 * i + lane] = A[8 * i + lane]

    Afterwards a vectorized loop has a constant extent, of at most one register of 32-bit lanes.
    Narrower integers get more lanes, if the loop holds nothing wider, or has enough arithmetic on
    them. A loop of maths functions gets several registers, whose long chains of instructions then
    overlap. A few vectors are unrolled.
    """
    if not isinstance(stmt, For) or stmt.kind is not LoopKind.VECTORIZED:
        return map_children(stmt, lambda child: split_vectors(child, vector_bytes))
    values = ir.values(stmt)
    widths = [4 if x.dtype in dtypes.FLOATS else dtypes.size_of(x.dtype) for x in values]
    narrow = sum(map(_is_narrow_arithmetic, values))
    lanes = vector_bytes // min(2 if narrow >= WORTH_WIDENING else 4, max(widths))
    extent = stmt.stop - stmt.start
    maths = [x.dtype for x in values if isinstance(x, Apply) and x.op in TRANSCENDENTALS]
    if maths:
        lanes = OVERLAPPED_VECTORS * vector_bytes // (8 if "float64" in maths else 4)
        is_uneven = not extent.terms and extent.constant < lanes and extent.constant.bit_count() > 1
        if is_uneven and any(map(_branches, values)):
            # Across a branch, LLVM takes such a vector of several registers apart into scalars.
            lanes //= OVERLAPPED_VECTORS
    if not extent.terms and extent.constant <= lanes:
        return stmt
    if folded := _folded(stmt, lanes):
        return folded
    outer, _ = strip_mined(stmt, lanes)
    count = outer.stop
    registers = [x for x in ir.loads(stmt) if x.buffer.scope == REGISTER]
    is_short = count.high <= (1 if maths else MAX_UNROLLED_VECTORS)
    needs_constants = any(stmt.var in x.indices[0].variables for x in registers)
    unroll = not count.terms and (is_short or needs_constants)
    return replace(outer, kind=LoopKind.UNROLLED) if unroll else outer


def _is_narrow_arithmetic(value: ir.Value) -> bool:
    is_narrow = value.dtype in dtypes.INTEGERS and dtypes.size_of(value.dtype) <= 2
    return is_narrow and isinstance(value, Apply) and value.op not in (Op.CAST, Op.VIEW)


def _branches(value: ir.Value) -> bool:
    return isinstance(value, Apply) and value.op in _BRANCHING and value.dtype in dtypes.FLOATS


def _folded(loop: For, lanes: int) -> For | None:
    """Registers that are reduced to one element meet lane by lane first: crossing lanes is slow."""
    match loop.body:
        case Assign([total], [Apply(operands=[before, Load() as term]) as update]) if (
            loop.reduces
            and term.buffer.scope == REGISTER
            and loop.var not in total.offset.variables
            and loop.count
            and loop.count % lanes == 0
        ):
            lane = Var("lane", 0, lanes - 1)
            starts = (loop.start + n for n in range(0, loop.count, lanes))
            first, *others = (substitution({loop.var: x + lane.index})(term) for x in starts)
            terms = functools.reduce(lambda a, b: Apply(update.op, a.dtype, a, b), others, first)
            body = Assign((total,), (Apply(update.op, update.dtype, before, terms),))
            return For(lane, ZERO, Index.of(lanes), loop.kind, body, reduces=True)
    return None


def unroll_patterns(stmt: Stmt) -> Stmt:
    """Unroll a short loop over vectors that would gather only because of its own variable.

        for i in range(2):                      ->   for i in unrolled(2):
            for j in vectorized(8):                      for j in vectorized(8):
                B[8 * i + j] = A[(8 * i + j) % 5]            B[8 * i + j] = A[(8 * i + j) % 5]

    Afterwards the lanes of each copy are at constant offsets, and so are loads and shuffles.
    """
    stmt = map_children(stmt, unroll_patterns)
    if not (isinstance(stmt, For) and stmt.kind is LoopKind.SERIAL and stmt.count):
        return stmt
    if stmt.count > MAX_PATTERN_VECTORS or any(x.is_rolled for x in ir.loops(stmt.body)):
        return stmt
    lanes = [x.var for x in ir.loops(stmt.body) if x.kind is LoopKind.VECTORIZED]
    offsets = {x.offset for x in ir.loads(stmt)}
    has_pattern = any(_is_pattern(x, stmt.var, lane) for x in offsets for lane in lanes)
    is_small = has_pattern and stmt.count * unrolled_size(stmt.body) <= _MAX_PATTERN_STATEMENTS
    return replace(stmt, kind=LoopKind.UNROLLED) if is_small else stmt


def _is_pattern(offset: Index, loop: Var, lane: Var) -> bool:
    """Whether it divides something that has the loop's variable and the lane, and nothing else."""
    moving = [atom for atom in offset.terms if lane in atom.variables]
    is_divided = any(isinstance(x, Div | Mod) and loop in x.variables for x in moving)
    return is_divided and all(x.variables <= {loop, lane} for x in moving)


def join_strided_vectors(stmt: Stmt) -> Stmt:
    """Make neighbouring rows of strided vectors one statement.

        for j in vectorized(8): B[j] = A[9 * j]           ->   for j in vectorized(8):
        for j in vectorized(8): B[j + 8] = A[9 * j + 1]            B[j], B[j + 8] = A[9 * j], ...

    Alone, each row is a gather. Afterwards the code generator sees them together, so it can load
    contiguous vectors and transpose them in registers. That is what makes packing fast.
    """
    stmt = map_children(stmt, join_strided_vectors)
    if not isinstance(stmt, Block):
        return stmt
    body: list[Stmt] = []
    for kind, group in itertools.groupby(stmt.body, _kind):
        rows = list(group)
        for n in range(0, len(rows), _MOST_JOINED):
            body += _joined(rows[n : n + _MOST_JOINED]) if kind else rows[n : n + _MOST_JOINED]
    return block(body, stmt.buffers)


def _kind(stmt: Stmt) -> Hashable:
    """Equal for strided statements that write one buffer which they do not read; else None."""
    match stmt:
        case For(kind=LoopKind.VECTORIZED, reduces=False, body=Assign((target,), values)):
            reads = [x for x in ir.parts(values) if isinstance(x, Load)]
            is_strided = any((x.indices[0].stride(stmt.var) or 0) > 2 for x in (target, *reads))
            if is_strided and all(x.buffer.memory is not target.buffer for x in reads):
                return stmt.var, stmt.start, stmt.stop, target.buffer
    return None


def _joined(rows: Sequence[Stmt]) -> Sequence[Stmt]:
    """Unless two of them might write the same element, so that their order would matter."""
    loops = [row for row in rows if isinstance(row, For)]
    assignments = [loop.body for loop in loops if isinstance(loop.body, Assign)]
    targets, first = [x.targets[0] for x in assignments], loops[0]
    lanes = range(int(first.start), int(first.stop))
    stride = targets[0].indices[0].stride(first.var) or 0
    gaps = [(x.indices[0] - targets[0].indices[0]).value for x in targets]
    places = {gap + stride * lane for gap in gaps if gap is not None for lane in lanes}
    if len(places) < len(rows) * len(lanes):
        return rows
    values = tuple(x.values[0] for x in assignments)
    return [replace(first, body=Assign(tuple(targets), values))]
