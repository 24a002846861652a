"""Tensor cores: a warp multiplies 16×16 by 16×8, and each lane holds 4 of the 16×8 sums."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import te
from schedules.errors import ScheduleError
from schedules.lower.build import all_of, block, holds, substitute, when
from schedules.lower.gpu.bindings import TENSOR_CORE_PREFIX, WARP
from schedules.lower.ir import (
    REGISTER,
    Apply,
    Assign,
    Buffer,
    Invoke,
    Literal,
    Load,
    Position,
    Stmt,
    Value,
)
from schedules.lower.nests import Loop, wrap
from schedules.lower.reductions import Reduction
from schedules.lower.tensorize import matched_call
from schedules.state import LoopKind, StageState
from te.arith import ZERO, Index, Var, lowest, minimum
from te.expr import Op
from te.intrinsic import TensorIntrin

ROWS, COLUMNS, DEPTH = 16, 8, 16
HALVES = ("float16", "bfloat16")

_HELD = ROWS * COLUMNS // WARP


def tensor_core(dtype: str, transposed: bool) -> TensorIntrin:
    """`c[i, j] += a[i, k] * b[k, j]` in float32; or if it is `transposed`, with `b[j, k]`."""
    a = te.placeholder((ROWS, DEPTH), dtype, name="a")
    b = te.placeholder((COLUMNS, DEPTH) if transposed else (DEPTH, COLUMNS), dtype, name="b")
    k = te.reduce_axis((0, DEPTH), name="k")

    def element(i: te.Axis, j: te.Axis) -> te.Expr:
        right = b[j, k] if transposed else b[k, j]
        return te.sum(a[i, k].astype("float32") * right.astype("float32"), axis=k)

    name = f"{TENSOR_CORE_PREFIX}{dtype}{'_transposed' * transposed}"
    return te.decl_tensor_intrin(te.compute((ROWS, COLUMNS), element, name="c"), name=name)


def in_fragments(
    stage: StageState, reduction: Reduction, loops: Sequence[Loop], guards: Sequence[Index]
) -> Stmt:
    """The reduction over `loops`, of which the innermost are tensorized."""
    tile, r = [loop for loop in loops if loop.tensorized], reduction
    outer = [_unrolled(loop) for loop in loops if not loop.tensorized]
    tiles = [loop for loop in outer if not loop.reduces]
    own, depth = (
        [x for x in tile if x.reduces == reduces and x.extent.value != 1]
        for reduces in (False, True)
    )
    terms = [_fused(source) for source in r.sources]
    whole = Load(Buffer.dense("c", "float32", [x.extent for x in own]), [x.index for x in own])
    if not (isinstance(r.where, Literal) and r.where.number) or len(terms) != 1:
        raise ScheduleError(
            f"cannot tensorize '{stage.name}': tensor cores take one sum of all its terms, with "
            "no where= and no padded layout."
        )
    call = matched_call(stage, tile, Assign((whole,), tuple(r.combine([whole], terms))))

    lane, held = (
        _loop(own[0], "lane", WARP, LoopKind.THREAD_X),
        _loop(own[1], "held", _HELD, LoopKind.UNROLLED),
    )
    sums = Buffer.dense(
        f"{r.name}.sum", "float32", [*(x.extent for x in tiles), held.extent], REGISTER
    )
    total, first = (Load(sums, [*(x.index for x in tiles), at]) for at in (held.index, ZERO))
    # Where PTX's mma.m16n8k16 keeps each sum.
    places = {
        own[0].var: lane.index // 4 + held.index // 2 * 8,
        own[1].var: lane.index % 4 * 2 + held.index % 2,
    }

    def in_lanes(around: Sequence[Loop], tests: Sequence[Index], body: Stmt) -> Stmt:
        return wrap(
            [*around, lane, held], [x.substitute(places) for x in tests], substitute(body, places)
        )

    inside, reducing = {x.var for x in tile}, {x.var for x in loops if x.reduces}
    edges = [guard for guard in guards if guard.variables & inside]
    lasts, tests = _last_read(
        own, [x for x in edges if not x.variables & reducing], terms[0].harmless
    )
    worst = [
        lowest(guard, inside) for guard in (*tests, *(x for x in edges if x.variables & reducing))
    ]
    a, b, _, *strides, _ = call.arguments
    whole_tile = Invoke(call.stage, call.callee, (a, b, first, *strides, *map(Position, lasts)))
    update = when(
        all_of(holds(Index.of(-1) if x is None else x) for x in worst),
        wrap([lane], [], whole_tile),
        in_lanes(depth, edges, Assign((total,), tuple(r.combine([total], terms)))),
    )
    update = when(all_of(map(holds, lasts)), update)
    present = {x.var for x in loops}
    ours = [guard for guard in guards if guard.variables & present]
    results = Assign(tuple(r.targets), tuple(r.finish([total]) if r.finish else [total]))
    return block(
        [
            wrap([*tiles, held], [], Assign((total,), tuple(r.identity))),
            wrap(outer, [guard for guard in ours if guard not in edges], update, r.decorator),
            in_lanes(tiles, [guard for guard in ours if not guard.variables & reducing], results),
        ],
        [sums],
    )


def _last_read(
    own: Sequence[Loop], guards: Sequence[Index], is_in_memory: bool
) -> tuple[list[Index], list[Index]]:
    """A tile's last row and last column to read, and the guards that those do not stand for.

    Sums past an edge are never stored, so they may come from any memory that can be read.
    """
    lasts, others = {loop.var: loop.extent - 1 for loop in own}, []
    for guard in [] if is_in_memory else guards:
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
        case Apply(op=Op.CAST, dtype="float32", operands=(Apply(op=Op.MUL) as product,)) if (
            product.dtype in HALVES
        ):
            return Apply(
                Op.MUL, "float32", *(Apply(Op.CAST, "float32", x) for x in product.operands)
            )
    return term
