"""Stages whose elements threads divide, and which stay in those threads' registers.

Such a stage is placed as a shared one is: its region serves the whole block. But if every thread
reads only the elements that it has computed itself, nothing need be shared:

    for t in threadIdx.x(32):         ->   for t in threadIdx.x(32):
        for n in unrolled(2):                  for n in unrolled(2):
            P[32 * n + t] = exp(...)               P[n] = exp(...)
    for u in threadIdx.x(32):              for u in threadIdx.x(32):
        for n in unrolled(2):                  for n in unrolled(2):
            total += P[32 * n + u]                 total += P[n]

That is so if all its accesses have the same terms in the threads' indices, and each of those terms
is a digit of the element's index, here `index % 32`. It is how attention's scores go from one
product on tensor cores to the next without leaving the lanes. PPCG promotes arrays to registers on
the same condition (Verdoolaege et al., TACO 2013).
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from schedules.lower import ir
from schedules.lower.build import block, rewrite
from schedules.lower.gpu.bindings import DIVIDED
from schedules.lower.gpu.threads import hardware_indices
from schedules.lower.ir import Buffer, Load, Stmt, Value
from schedules.state import THREADS, LoopKind
from te.arith import Index, Var


def keep_in_registers(launch: ir.Launch) -> ir.Launch:
    """Give each thread a buffer for its own part of a local stage that threads divide.

    If some thread may read another's part, or if there are virtual threads, the stage is shared
    instead. Afterwards every buffer is global, shared or private.
    """
    accesses: dict[Buffer, list[Load]] = defaultdict(list)
    for load in (x for x in ir.loads(launch) if x.buffer.scope == DIVIDED):
        accesses[load.buffer].append(load)
    if not accesses:
        return launch
    indices = hardware_indices(launch)
    threads = {x.var: indices[x.kind].index for x in ir.loops(launch) if x.kind in THREADS}
    has_virtual_threads = any(x.kind is LoopKind.VIRTUAL for x in ir.loops(launch))
    moved: dict[Buffer, Buffer] = {}
    places: dict[Value, Value] = {}
    for buffer, loads in accesses.items():
        can_stay = not has_virtual_threads and _shows_its_threads(launch, buffer)
        own = _own_indices(loads, threads) if can_stay else None
        if own is None:
            moved[buffer], own = replace(buffer, scope="shared"), [x.indices for x in loads]
        else:
            shape = [Index.of(int(max(x.high for x in xs)) + 1) for xs in zip(*own, strict=True)]
            moved[buffer] = Buffer.dense(buffer.name, buffer.dtype, shape, ir.REGISTER)
        places |= {load: Load(moved[buffer], at) for load, at in zip(loads, own, strict=True)}

    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, ir.Block):
            return block(map(visit, stmt.body), [moved.get(x, x) for x in stmt.buffers])
        if isinstance(stmt, ir.CooperativeFetch):
            buffers = (moved.get(x, x) for x in stmt.buffers)
            shared = tuple(x for x in buffers if x.scope == "shared")
            is_shared = len(shared) == len(stmt.buffers)
            stmt = replace(stmt, buffers=shared, stages=stmt.stages if is_shared else 1)
        return rewrite(stmt, lambda leaf: places.get(leaf, leaf), visit)

    return replace(launch, body=visit(launch.body))


def _shows_its_threads(launch: ir.Launch, buffer: Buffer) -> bool:
    """Whether its indices have every loop that divides it. Along others, all threads have it."""
    fills = (x for x in ir.statements(launch) if isinstance(x, ir.CooperativeFetch))
    loops = (loop for x in fills if buffer in x.buffers for loop in ir.loops(x))
    return all(
        loop.var in ir.variables_of(target)
        for loop in loops
        if loop.kind in THREADS and not loop.reduces
        for stmt in ir.statements(loop)
        if isinstance(stmt, ir.Assign)
        for target in stmt.targets
        if target.buffer is buffer
    )


def _own_indices(
    loads: Sequence[Load], threads: Mapping[Var, Index]
) -> Sequence[Sequence[Index]] | None:
    """Where each access falls among its thread's own elements, if all are its own."""
    hardware = {var for index in threads.values() for var in index.variables}
    dimensions = []
    for declared in zip(*(load.indices for load in loads), strict=True):
        indices = [index.substitute(threads) for index in declared]
        split = (x.partition(lambda atom, _: atom.variables & hardware) for x in indices)
        [owner, *others], rests = zip(*split, strict=True)
        if any(x != owner for x in others) or any(x.low < 0 or math.isinf(x.high) for x in rests):
            return None
        for atom, k in sorted(owner.terms.items(), key=lambda term: -term[1]):
            if not isinstance(atom, Var) or k < 0:
                return None
            count = int(atom.high) + 1
            if any(x // k % count != atom.index for x in indices):
                return None
            rests = tuple(x // (k * count) * k + x % k for x in rests)
        dimensions.append(rests)
    return list(zip(*dimensions, strict=True)) or [()] * len(loads)
