"""Whether an output may be written over an input, so that an update in place needs no copy.

It may if no element of the input is read once the same element of the output has been written. Take
each read of the one with each write of the other. The read must come first in the text, and the
loops that are around both must be in the same iteration whenever the two are at the same element:

    for io in parallel(n):
        for i in range(4):
            T[i] = X[4 * io + i] * 2.0
        for ii in range(4):
            Y[4 * io + ii] = T[ii] + 1.0

Element `e` of Y is written when `io = e // 4`, which is the inverse of the write's index. For the
`e` that is read, `4 * io + i`, that is `io` itself. A stencil fails this test, and so does a
producer that is computed again for another tile. No order among iterations is relied on, so it is
all the same whether the loops are serial, parallel or vectorized.

In the terms of dependence analysis, every dependence between the two must be a loop-independent
antidependence.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from schedules.lower import ir
from schedules.lower.build import conjuncts
from schedules.lower.program import Program
from te.arith import Index, invert, prove


class Site(NamedTuple):
    """A statement, the loops around it, and indices that its guards show not to be negative."""

    stmt: ir.Stmt
    loops: tuple[ir.For, ...]
    facts: tuple[Index, ...]
    is_exact: bool  # whether it runs wherever the facts hold

    def elements(self, buffer: ir.Buffer) -> list[ir.Load]:
        values = ir.parts(ir.own_values(self.stmt))
        return [x for x in values if isinstance(x, ir.Load) and x.buffer is buffer]


def can_overwrite(program: Program, source: int, target: int) -> bool:
    """Whether an input and an output of an assembled program, by position, may be one array."""
    old, new = program.arguments[source], program.arguments[target]
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        return False
    readers: list[tuple[Site, ir.Load]] = []
    is_written = False
    for site in sites(program.body):
        reads = site.elements(old)
        if reads and is_written:
            return False
        readers += [(site, read) for read in reads]
        # A call may write whatever it is given.
        written = site.stmt.targets if isinstance(site.stmt, ir.Assign) else site.elements(new)
        for write in (x for x in written if x.buffer is new):
            is_written = True
            if not all(_in_one_iteration(*reader, site, write) for reader in readers):
                return False
    return True


def overwriting(program: Program, targets: Mapping[int, int]) -> Program:
    """The program in which each of these inputs is read from the buffer of an output.

    A compiler is told that distinct buffers do not overlap, so they have to become one.
    """
    arguments = program.arguments
    return program.redirected({arguments[x]: arguments[y] for x, y in targets.items()})


def sites(
    stmt: ir.Stmt,
    loops: tuple[ir.For, ...] = (),
    facts: tuple[Index, ...] = (),
    is_exact: bool = True,
) -> Iterator[Site]:
    """The statements that access memory, in the order of the text."""
    if ir.own_values(stmt) and not isinstance(stmt, ir.Prefetch):
        yield Site(stmt, loops, facts, is_exact)
    if isinstance(stmt, ir.For):
        loops = (*loops, stmt)
    elif isinstance(stmt, ir.If):
        tests = conjuncts(stmt.condition) if ir.is_guard(stmt) else []
        known = [x.index for x in tests if isinstance(x, ir.Predicate)]
        facts, is_exact = (*facts, *known), is_exact and 0 < len(known) == len(tests)
    for child in ir.children(stmt):
        yield from sites(child, loops, facts, is_exact)


def _in_one_iteration(reader: Site, read: ir.Load, writer: Site, write: ir.Load) -> bool:
    """Whether the loops around both are at the same values whenever the two meet at an element."""
    shared = [loop.var for loop in writer.loops if loop in reader.loops]
    if isinstance(reader.stmt, ir.Invoke) or isinstance(writer.stmt, ir.Invoke):
        return not shared and reader is not writer  # the indices are only where a call starts
    # The inverse would mistake the writer's variables in a range for the reader's.
    variables = {var for index in write.indices for var in index.loop_variables}
    if any(end.loop_variables for var in variables for end in (var.first, var.last) if end):
        return not shared
    iteration = invert(write.indices, read.indices, shared, writer.facts)
    if iteration is None:
        return False
    if reader is writer and read.indices == write.indices:
        return True  # an index that has an inverse is one to one
    gaps = (value - var.index for var, value in zip(shared, iteration, strict=True))
    return all(prove(gap, reader.facts) and prove(-gap, reader.facts) for gap in gaps)
