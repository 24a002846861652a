"""Shared buffers that are never in use together take the same memory.

A matrix product stages its operands while it sums, and its sums only afterwards, on their way out:

    for k in range(n):          A: bytes 0 to 48 KiB
        fill A, B; read them    B: 48 KiB to 96 KiB
    fill C; read it             C: 0 to 64 KiB

With 96 KiB in place of 160, two blocks fit a multiprocessor of sm_90. CUTLASS declares such buffers
as a union, and Triton finds them as here, from the intervals in which they are live.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from schedules.lower import ir
from schedules.lower.gpu.vectors import WIDEST_ACCESS

# With less, blocks are seldom limited by their shared memory, so it is not worth another barrier.
_WORTH_OVERLAYING = 32 << 10


def overlay_buffers(launch: ir.Launch) -> ir.Launch:
    """Give each shared buffer the lowest offset at which it meets none that is live with it.

    Afterwards a launch with much shared memory has `offsets`. A buffer is live from the first to
    the last of the launch's outermost statements that use it, of which a loop is one.
    """
    if any(x.size.terms for x in launch.shared):
        return launch
    if sum(map(aligned_bytes, launch.shared)) <= _WORTH_OVERLAYING:
        return launch
    used = [{load.buffer for load in ir.loads(stmt)} for stmt in _steps(launch.body)]
    uses = {x: [n for n, own in enumerate(used) if x in own] or [0] for x in launch.shared}
    offsets: dict[ir.Buffer, int] = {}
    for buffer, (first, *rest) in uses.items():
        last, offset = max([first, *rest]), 0
        for other in sorted(offsets, key=offsets.__getitem__):
            is_live = uses[other][0] <= last and first <= uses[other][-1]
            if is_live and offsets[other] < offset + aligned_bytes(buffer):
                offset = max(offset, offsets[other] + aligned_bytes(other))
        offsets[buffer] = offset
    return replace(launch, offsets=tuple(offsets.values()))


def overlapping(launch: ir.Launch) -> dict[ir.Buffer, set[ir.Buffer]]:
    """For each shared buffer, the others that have some of its memory."""
    found: dict[ir.Buffer, set[ir.Buffer]] = {x: set() for x in launch.shared}
    placed = zip(launch.shared, launch.offsets, strict=False)
    for (a, start), (b, other) in itertools.permutations(placed, 2):
        if start < other + aligned_bytes(b) and other < start + aligned_bytes(a):
            found[a].add(b)
    return found


def aligned_bytes(buffer: ir.Buffer) -> int:
    return -(-int(buffer.size_bytes) // WIDEST_ACCESS) * WIDEST_ACCESS


def _steps(stmt: ir.Stmt) -> list[ir.Stmt]:
    """Statements that run at most once, in their order."""
    if isinstance(stmt, ir.Block | ir.CooperativeFetch) or ir.is_guard(stmt):
        test = [replace(stmt, then=ir.NOTHING)] if isinstance(stmt, ir.If) else []
        return [*test, *(step for child in ir.children(stmt) for step in _steps(child))]
    return [stmt]
