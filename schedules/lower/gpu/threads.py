"""The passes that turn loops into the indices of blocks and threads."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import replace

from schedules.errors import ScheduleError
from schedules.lower import ir
from schedules.lower.build import all_of, block, holds, map_children, substitute, when
from schedules.lower.gpu.bindings import QUAD, WARP
from schedules.lower.gpu.guards import needs_all_threads, sink_guards
from schedules.lower.ir import Stmt
from schedules.state import BLOCKS, BOUND, THREADS, LoopKind
from te.arith import ZERO, Index, Var, ceil_div, maximum, product, unravel

_FREE_THREADS = 256


def bind_free_loops(launch: ir.Launch) -> ir.Launch:
    """Give a stage that binds nothing a thread for each iteration of its outer spatial loops.

        for i in range(1000):   ->   for block in blockIdx.x(4):
            B[i] = ...                   for thread in threadIdx.x(256):
                                             if 256 * block + thread < 1000:
                                                 B[256 * block + thread] = ...

    Afterwards any schedule runs in parallel, even one that was written for a CPU.
    """
    if needs_all_threads(launch) or any(loop.kind in BOUND for loop in ir.loops(launch)):
        return launch
    body, loops, conditions = launch.body, [], []
    while True:
        if isinstance(body, ir.For) and body.kind is LoopKind.SERIAL and not body.reduces:
            loops.append(body)
            body = body.body
        elif ir.is_guard(body) and body.condition.speculatable:
            conditions.append(body.condition)
            body = body.then
        else:
            break
    if not loops:
        return launch
    extents = [loop.stop for loop in loops]
    count = product(extents)
    size = int(min(count.high, _FREE_THREADS))
    blocks = ceil_div(count, size)
    outer, inner = Var("block", 0, blocks - 1), Var("thread", 0, size - 1)
    offset = outer.index * size + inner.index
    values = dict(zip((loop.var for loop in loops), unravel(offset, extents), strict=True))
    body = when(holds(count - 1 - offset), substitute(when(all_of(conditions), body), values))
    body = ir.For(inner, ZERO, Index.of(size), LoopKind.THREAD_X, body)
    return replace(launch, body=ir.For(outer, ZERO, blocks, LoopKind.BLOCK_X, body))


def map_threads(launch: ir.Launch) -> ir.Launch:
    """Replace each loop that is bound to blocks or threads with that index of the hardware.

        with launch('B'):                 ->   with launch('B', tx in threadIdx.x(32)):
            for i in threadIdx.x(8):               if tx < 8:
                S[i] = ...                             S[tx] = ...
            for j in threadIdx.x(32):              B[tx] = ...
                B[j] = ...

    Afterwards the body is what each thread runs, and the launch lists the shared buffers. A block
    is as large as its largest loop along each index, and other loops leave threads idle. Of the
    threads that no loop tells apart, only the first stores a stage's elements. Halide's
    `fuse_gpu_thread_loops` merges thread loops in the same way.
    """
    indices = hardware_indices(launch)
    _check_warps(launch, indices)
    shared: list[ir.Buffer] = []

    def visit(stmt: Stmt, bound: Set[LoopKind], stored: Set[ir.Buffer]) -> Stmt:
        match stmt:
            case ir.For(kind=kind) if kind in indices:
                index = indices[kind].index
                body = substitute(visit(stmt.body, bound | {kind}, stored), {stmt.var: index})
                return when(holds(stmt.stop - 1 - index), body)
            case ir.CooperativeFetch():
                return replace(stmt, body=visit(stmt.body, frozenset(), set(stmt.buffers)))
            case ir.Block():
                shared.extend(buffer for buffer in stmt.buffers if buffer.scope == "shared")
                private = [buffer for buffer in stmt.buffers if buffer.scope != "shared"]
                return block((visit(x, bound, stored) for x in stmt.body), private)
            case ir.Assign() if any(target.buffer in stored for target in stmt.targets):
                idle = [indices[kind] for kind in THREADS if kind in indices and kind not in bound]
                return when(all_of(holds(-var.index) for var in idle), stmt)
        return map_children(stmt, lambda child: visit(child, bound, stored))

    outputs = {buffer for buffer in ir.written(launch) if buffer.scope == "global"}
    body = visit(launch.body, frozenset(), outputs)
    return sink_guards(ir.Launch(launch.name, body, indices, tuple(shared)))


def hardware_indices(launch: ir.Launch) -> dict[LoopKind, Var]:
    """A variable for each index that some loop is bound to."""
    extents: dict[LoopKind, Index] = {}
    for loop in ir.loops(launch):
        if loop.kind in (*BLOCKS, *THREADS):
            extents[loop.kind] = maximum(extents.get(loop.kind, loop.stop), loop.stop)
    used = [kind for kind in BOUND if kind in extents]
    return {kind: Var(kind.value[0] + kind.value[-1], 0, extents[kind] - 1) for kind in used}


def _check_warps(launch: ir.Launch, indices: Mapping[LoopKind, Var]) -> None:
    """The loops over the lanes of tensor cores must be those of real warps."""
    across, down = (int(replace(launch, indices=indices).extent(x)) for x in THREADS[:2])
    for loop in (x for x in ir.loops(launch) if x.kind is LoopKind.THREAD_X):
        if needs_all_threads(loop) or not ir.contains(loop, ir.Invoke):
            continue
        if loop.count == WARP and across % WARP:
            raise ScheduleError(
                f"cannot use tensor cores in '{launch.name}': threadIdx.x has extent {across}, and "
                f"its warps would be mixed. Bind it to loops of {WARP}, or of a multiple."
            )
        if loop.count == QUAD and (across != QUAD or across * down % WARP):
            raise ScheduleError(
                f"cannot keep sums of tensor cores in the lanes of '{launch.name}': that takes "
                f"{QUAD} threads along threadIdx.x and {WARP // QUAD} along threadIdx.y, and there "
                f"are {across} and {down}. Bind the warps of every stage to threadIdx.z."
            )
