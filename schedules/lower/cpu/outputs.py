"""Large intermediates kept in the output that is made from them.

If the last reader of a buffer turns each of its elements into one of an output, the two can be the
same memory, and that reader works in place. For the rows of a softmax:

    for i in range(m):                      ->   for i in range(m):
        E = buffer(float32[1, n])                    for j in range(n):
        for j in range(n):                               Y[i, j] = exp(X[i, j])
            E[0, j] = exp(X[i, j])                   ...
        ...                                          for j in range(n):
        for j in range(n):                               Y[i, j] = Y[i, j] * scale
            Y[i, j] = E[0, j] * scale

The caches hold a row less, and the output's lines arrive while there is arithmetic to hide the wait
behind. XLA's buffer assignment shares the buffers of elementwise operations in the same way.

Each element of the output must be written once, by one statement, and never read. Whatever an
iteration puts there early must be among the elements that this same iteration then writes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from schedules.lower import ir
from schedules.lower.build import block, map_children, rewrite
from schedules.lower.overwriting import Site, sites
from schedules.lower.program import Program
from te.arith import ONE, Index, invert, prove

# A smaller buffer stays in L1, and is aligned there.
LEAST_SHARED_BYTES = 16 << 10


def keep_scratch_in_outputs(program: Program) -> Program:
    """Give each output's memory to a large buffer that it is computed from, element by element."""
    for owner in (x for x in ir.statements(program.body) if isinstance(x, ir.Block)):
        for scratch in (x for x in owner.buffers if x.size_bytes.high >= LEAST_SHARED_BYTES):
            if first := _first_element(program, owner, scratch):
                body = _moved(program.body, scratch, first)
                return keep_scratch_in_outputs(replace(program, body=body))
    return program


def _first_element(program: Program, owner: ir.Block, scratch: ir.Buffer) -> ir.Load | None:
    """The element of an output at which a buffer can start, if there is one."""
    everywhere = list(sites(program.body))
    users = [site for site in everywhere if site.elements(scratch)]
    if len(users) < 2 or any(isinstance(site.stmt, ir.Invoke) for site in users):
        return None
    *earlier, last = users
    if not isinstance(last.stmt, ir.Assign) or len(last.stmt.targets) > 1:
        return None
    [write], (read, *others) = last.stmt.targets, last.elements(scratch)
    output, own = write.buffer, set(ir.loops(owner))
    if output not in program.arguments or not _is_a_run_of(scratch, output):
        return None
    if sum(len(site.elements(output)) for site in everywhere) > 1 or not _is_one_to_one(last):
        return None
    inner = [loop for loop in last.loops if loop in own]
    origin = [y - t for y, t in zip(write.indices, read.indices, strict=True)]
    outer = {loop.var for loop in last.loops if loop not in own}
    if any(x.indices != read.indices for x in others) or any(
        x.loop_variables - outer for x in origin
    ):
        return None
    for site in earlier:
        written = site.stmt.targets if isinstance(site.stmt, ir.Assign) else ()
        for element in site.elements(scratch):
            there = [x + y for x, y in zip(origin, element.indices, strict=True)]
            is_safe = _is_inside(there, output, site) and not set(inner) & set(site.loops)
            if not is_safe or (element in written and not _reaches(last, inner, there, site)):
                return None
    is_late = _is_read_later(program, output, everywhere[everywhere.index(earlier[0]) + 1 :])
    return None if is_late else ir.Load(output, origin)


def _is_a_run_of(scratch: ir.Buffer, output: ir.Buffer) -> bool:
    """Whether it would be contiguous there, as it is now."""
    if (scratch.dtype, len(scratch.shape)) != (output.dtype, len(output.shape)):
        return False
    steps = zip(scratch.shape, scratch.strides, output.strides, strict=True)
    return all(extent == ONE or own == theirs for extent, own, theirs in steps)


def _is_one_to_one(writer: Site) -> bool:
    """Whether it writes another element in each iteration, under no test but its `facts`."""
    assert isinstance(writer.stmt, ir.Assign)
    indices, variables = writer.stmt.targets[0].indices, [loop.var for loop in writer.loops]
    ends = [end for loop in writer.loops for end in (loop.start, loop.stop)]
    if not writer.is_exact or any(x.loop_variables for x in ends):
        return False
    return invert(indices, indices, variables, writer.facts) is not None


def _is_inside(element: Sequence[Index], output: ir.Buffer, site: Site) -> bool:
    slacks = [*element, *(n - 1 - x for x, n in zip(element, output.shape, strict=True))]
    return all(prove(slack, site.facts) for slack in slacks)


def _reaches(last: Site, inner: Sequence[ir.For], element: Sequence[Index], site: Site) -> bool:
    """Whether, in some iteration of its `inner` loops, it writes the element that `site` does."""
    assert isinstance(last.stmt, ir.Assign)
    indices, variables = last.stmt.targets[0].indices, [loop.var for loop in inner]
    if (iteration := invert(indices, element, variables, last.facts)) is None:
        return False
    values = dict(zip(variables, iteration, strict=True))
    gaps = [x.substitute(values) - y for x, y in zip(indices, element, strict=True)]
    claims = [*gaps, *(-gap for gap in gaps), *(x.substitute(values) for x in last.facts)]
    claims += [y for x in inner for y in (values[x.var] - x.start, x.stop - 1 - values[x.var])]
    return all(prove(claim, site.facts) for claim in claims)


def _is_read_later(program: Program, output: ir.Buffer, later: Sequence[Site]) -> bool:
    """Whether an input is still needed that the caller may pass as the output's own array."""
    alike = [x for x in program.arguments if (x.dtype, x.shape) == (output.dtype, output.shape)]
    return any(site.elements(x) for x in alike if x is not output for site in later)


def _moved(stmt: ir.Stmt, scratch: ir.Buffer, first: ir.Load) -> ir.Stmt:
    def move(leaf: ir.Value) -> ir.Value:
        if not (isinstance(leaf, ir.Load) and leaf.buffer is scratch):
            return leaf
        pairs = zip(first.indices, leaf.indices, strict=True)
        return ir.Load(first.buffer, [x + y for x, y in pairs])

    if isinstance(stmt, ir.Block) and scratch in stmt.buffers:
        others = [x for x in stmt.buffers if x is not scratch]
        return block([rewrite(x, move) for x in stmt.body], others)
    return map_children(stmt, lambda child: _moved(child, scratch, first))
