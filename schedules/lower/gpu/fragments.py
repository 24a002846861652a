"""Tensor cores: a warp multiplies 16 rows by 8 columns, and each lane holds 4 of the 16×8 sums.

The rows and the columns are 32 bytes deep: 16 floats of 16 bits, or 32 bytes. The operands
and the sums are *fragments*: matrices that are spread over the registers of a warp's 32 lanes, in
an arrangement that the PTX manual gives, and that is the same for both. So a tensorized tile is
not just a call. Its sums stay in the lanes for the whole reduction:

    for ko in range(n):                 ->   sums = 0
        for i, j, k in 16 × 8 × 16:          for ko in range(n):
            C[i, j] += A[..] * B[..]             load_left(a, &A[...])
                                                 load_right(b, &B[...])
                                                 mma(a, b, sums)
                                             each lane stores its 4 sums in C

Tiles side by side share the operands that they have in common. Where the reduction ends within a
tile, each lane adds the remaining terms to its own sums with ordinary arithmetic.

Bytes that `pack_terms` has put into words are the same to the instruction, so such a stage is
matched with the pattern in words: 8 terms, each a dot.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import te
from schedules.errors import ScheduleError
from schedules.lower import ir
from schedules.lower.build import all_of, block, holds, substitute, when
from schedules.lower.gpu.bindings import TENSOR_CORE_PREFIX, WARP
from schedules.lower.ir import Stmt, Value
from schedules.lower.nest.loops import Loop, necessary, wrap
from schedules.lower.nest.reductions import Reduction
from schedules.lower.nest.tensorize import PatternMatcher
from schedules.lower.words import dot_chain
from schedules.state import LoopKind, StageState
from schedules.words.dots import DOTS, WORD
from te.arith import ZERO, Index, Var, lowest, minimum
from te.lang.dtypes import HALVES, size_of
from te.lang.expr import Call, Op
from te.lang.intrinsic import TensorIntrin

ROWS, COLUMNS, DEPTH_BYTES = 16, 8, 32
TRANSPOSED = "_transposed"

_LEFT_WORDS, _RIGHT_WORDS = 4, 2
_DOT_OF: dict[tuple[str, ...], Op] = {dot[:2]: op for op, dot in DOTS.items()}


def tensor_core_name(fields: Sequence[str]) -> str:
    return TENSOR_CORE_PREFIX + "_".join(dict.fromkeys(fields))


def tensor_core(fields: tuple[str, ...], transposed: bool, in_words: bool = False) -> TensorIntrin:
    """`c[i, j] += a[i, k] * b[k, j]` in 32 bits; or if it is `transposed`, with `b[j, k]`."""
    left, right = (WORD, WORD) if in_words else fields
    depth, wide = DEPTH_BYTES // size_of(left), "float32" if fields[0] in HALVES else "int32"
    a = te.placeholder((ROWS, depth), left, name="a")
    b = te.placeholder((COLUMNS, depth) if transposed else (depth, COLUMNS), right, name="b")
    k = te.reduce_axis((0, depth), name="k")

    def element(i: te.Axis, j: te.Axis) -> te.Expr:
        x, y = a[i, k], b[j, k] if transposed else b[k, j]
        if not in_words:
            return te.sum(x.astype(wide) * y.astype(wide), axis=k)
        step = 1 if fields in _DOT_OF else -1
        return te.sum(Call(_DOT_OF[fields[::step]], wide, [x, y][::step]), axis=k)

    name = tensor_core_name(fields) + TRANSPOSED * transposed
    return te.decl_tensor_intrin(te.compute((ROWS, COLUMNS), element, name="c"), name=name)


def in_fragments(
    stage: StageState, reduction: Reduction, loops: Sequence[Loop], guards: Sequence[Index]
) -> Stmt:
    """The reduction over `loops`, of which the innermost are tensorized."""
    tile, r = [loop for loop in loops if loop.tensorized], reduction
    outer = [_unrolled(loop) for loop in loops if not loop.tensorized]
    tiles = [loop for loop in outer if not loop.reduces]
    own = [loop for loop in tile if not loop.reduces and loop.extent.value != 1]
    depth = [loop for loop in tile if loop.reduces and loop.extent.value != 1]
    terms = [_fused(source) for source in r.sources]
    accumulator = ir.Buffer.dense("c", terms[0].dtype, [x.extent for x in own])
    whole = ir.Load(accumulator, [x.index for x in own])
    if not (isinstance(r.where, ir.Literal) and r.where.number) or len(terms) != 1:
        raise ScheduleError(
            f"cannot tensorize '{stage.name}': tensor cores take one sum of all its terms, with "
            "no where= and no padded layout."
        )
    call = _call(stage, tile, r.merge([whole], terms))

    lane = _loop(own[0], "lane", WARP, LoopKind.THREAD_X)
    held = [
        _loop(own[0], "half", 2, LoopKind.UNROLLED),
        _loop(own[1], "pair", 2, LoopKind.VECTORIZED),
    ]
    elements = [*tiles, *held]
    sums = ir.Buffer.dense(f"{r.name}.sum", whole.dtype, [x.extent for x in elements], ir.REGISTER)
    total = ir.Load(sums, [x.index for x in elements])
    first = ir.Load(sums, [*(x.index for x in tiles), ZERO, ZERO])
    # Where PTX's mma keeps each sum.
    places = {
        own[0].var: lane.index // 4 + held[0].index * 8,
        own[1].var: lane.index % 4 * 2 + held[1].index,
    }

    def in_lanes(around: Sequence[Loop], tests: Sequence[Index], body: Stmt) -> Stmt:
        tests = [test.substitute(places) for test in tests]
        return wrap([*around, lane, *held], tests, substitute(body, places))

    ours = [guard for guard in guards if guard.variables & {x.var for x in loops}]
    inner = _side_by_side(stage, outer, ours)
    inside, reducing = {x.var for x in tile}, {x.var for x in loops if x.reduces}
    within = inside | {x.var for x in inner}
    edges = [guard for guard in ours if guard.variables & within]
    # Sums past an edge are never stored, so they may come from any memory that can be read.
    ends = [] if terms[0].speculatable else [x for x in edges if not x.variables & reducing]
    lasts, tests = _last_read(own, [x for x in ends if x.variables & inside])
    worst = [lowest(x, within) for x in (*tests, *(x for x in edges if x.variables & reducing))]
    present = [*lasts, *(x for x in ends if not x.variables & inside)]
    update = when(
        all_of(holds(Index.of(-1) if x is None else x) for x in worst),
        wrap([lane], [], _multiplied(call, first, inner, lasts, present)),
        in_lanes([*inner, *depth], edges, r.merge([total], terms)),
    )
    around, tests = outer[: len(outer) - len(inner)], [x for x in ours if x not in edges]
    body, total, buffers = _summed(r, around, tests, update, total, elements)
    stored = [guard for guard in ours if not guard.variables & reducing]
    return block([body, in_lanes(tiles, stored, r.store([total]))], buffers)


def _call(stage: StageState, tile: Sequence[Loop], update: ir.Assign) -> ir.Invoke:
    """Of the stage's intrinsic, whether its operands are as declared or in words."""
    assert stage.intrinsic
    _, declared = stage.intrinsic
    fields = tuple(x.dtype for x in declared.op.input_tensors)
    is_dot = fields in _DOT_OF or fields[::-1] in _DOT_OF
    if not (is_dot and dot_chain(update.values[0])):
        return PatternMatcher(stage, tile).call(update)
    form = tensor_core(fields, declared.name.endswith(TRANSPOSED), in_words=True)
    a, b, c, a_stride, b_stride, c_stride = PatternMatcher(stage, tile, form).call(update).arguments
    if fields not in _DOT_OF:  # the dot reads `b` first
        a, b, a_stride, b_stride = b, a, b_stride, a_stride
    return ir.Invoke(declared, (a, b, c, a_stride, b_stride, c_stride), stage.position)


def _summed(
    r: Reduction,
    loops: Sequence[Loop],
    guards: Sequence[Index],
    update: Stmt,
    partial: ir.Load,
    elements: Sequence[Loop],
) -> tuple[Stmt, ir.Load, list[ir.Buffer]]:
    """`loops` around an update of `partial`; where their whole sum is left; and its buffers."""
    run = next((n for n, loop in enumerate(loops) if loop.begins_run), 0)
    outer, inner = loops[:run], loops[run:]
    own = [loop for loop in elements if loop not in outer]
    inner_guards = [x for x in guards if x.variables & {loop.var for loop in inner}]
    reset = wrap(own, [], r.start([partial], r.identity))
    body = block([reset, wrap(inner, inner_guards, update, r.hooks)])
    if not outer:
        return body, partial, [partial.buffer]
    [total], buffers = r.scratch("total", elements, ir.REGISTER)
    lost = r.carries(outer, elements, ir.REGISTER)
    body = block([body, wrap(own, [], r.merge([total], [partial], lost))])
    runs = wrap(outer, [x for x in guards if x not in inner_guards], body, r.hooks)
    body = block([wrap(elements, [], r.start([total], r.identity, lost)), runs])
    return body, total, [partial.buffer, *buffers, *(x.buffer for x in lost.values())]


def _side_by_side(stage: StageState, loops: Sequence[Loop], guards: Sequence[Index]) -> list[Loop]:
    """The innermost loops over tiles. If any of their tiles is within the guards, the first is."""

    def is_plain(loop: Loop) -> bool:
        strides = [guard.stride(loop.var) for guard in guards]
        only_ends = all(stride is not None and stride <= 0 for stride in strides)
        is_attach_point = stage.attached_at(loop.axis)
        return (
            loop.kind is LoopKind.UNROLLED and only_ends and not (loop.reduces or is_attach_point)
        )

    return list(itertools.takewhile(is_plain, reversed(loops)))[::-1]


def _multiplied(
    call: ir.Invoke,
    sums: ir.Load,
    tiles: Sequence[Loop],
    lasts: Sequence[Index],
    guards: Sequence[Index],
) -> Stmt:
    """Each operand is loaded once, for all the tiles that share it."""
    a, b, _, a_stride, b_stride, _ = call.arguments
    is_transposed = call.callee.name.endswith(TRANSPOSED)
    loads, fragments = [], []
    operands = (a, a_stride, lasts[0], True), (b, b_stride, lasts[1], False)
    for source, stride, last, is_left in operands:
        assert isinstance(source, ir.Load)
        loops = [x for x in tiles if x.var in ir.variables_of(source) | last.variables]
        shape = [*(x.extent for x in loops), Index.of(_LEFT_WORDS if is_left else _RIGHT_WORDS)]
        words = ir.Buffer.dense(f"{source.buffer.name}.words", "uint32", shape, ir.REGISTER)
        fragments.append(ir.Load(words, [*(x.index for x in loops), ZERO]))
        arguments = fragments[-1], source, stride, ir.Position(last)
        load = ir.Fragment(is_left, is_transposed, arguments)
        firsts = {x.var: ZERO for x in tiles if x not in loops}
        loads.append(wrap(loops, necessary(x.substitute(firsts) for x in guards), load))
    multiply = wrap(tiles, [], replace(call, arguments=(*fragments, sums)))
    return block([*loads, multiply], [x.buffer for x in fragments])


def _last_read(own: Sequence[Loop], guards: Sequence[Index]) -> tuple[list[Index], list[Index]]:
    """A tile's last row and last column to read, and the guards that those do not stand for."""
    lasts, others = {loop.var: loop.extent - 1 for loop in own}, []
    for guard in guards:
        match [var for var in lasts if var in guard.variables]:
            case [var] if guard.stride(var) == -1:
                lasts[var] = minimum(lasts[var], guard + var.index)
            case _:
                others.append(guard)
    return list(lasts.values()), others


def _unrolled(loop: Loop) -> Loop:
    """Registers have no addresses."""
    is_free = loop.kind is LoopKind.SERIAL and not loop.reduces and not loop.extent.terms
    return replace(loop, kind=LoopKind.UNROLLED) if is_free else loop


def _loop(like: Loop, name: str, extent: int, kind: LoopKind) -> Loop:
    return Loop(like.axis, Var(name, 0, extent - 1), Index.of(extent), kind)


def _fused(term: Value) -> Value:
    """A multiply-add that is fused does not round its product, to 16 bits or at all."""
    match term:
        case ir.Apply(op=Op.CAST, dtype="float32", operands=(ir.Apply(op=Op.MUL) as product,)) if (
            product.dtype in HALVES
        ):
            factors = (ir.Apply(Op.CAST, "float32", x) for x in product.operands)
            return ir.Apply(Op.MUL, "float32", *factors)
    return term
