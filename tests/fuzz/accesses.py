"""A check that a lowered program stays inside its scratch buffers too, which have no fences.

It runs the loops and the conditions on indices, for all iterations at once, and computes no data.
"""

import itertools
import math

import numpy as np

from schedules.lower import ir
from schedules.state import LoopKind
from te.arith import Div, Max, Min, Mod, Product, Var, product
from te.lang.expr import Op
from te.lang.tensor import ExternOp

# Of a nest with more iterations than this, evenly spread ones are followed.
MAX_POINTS = 50_000

_FUNCTIONS = {
    Div: np.floor_divide,
    Mod: np.remainder,
    Min: np.minimum,
    Max: np.maximum,
    Product: lambda *factors: math.prod(factors),
}


def check_accesses(program, sizes):
    with np.errstate(divide="ignore"):
        for stmt in (program.prepare, program.body):
            _Points({var: np.array([size]) for var, size in sizes.items()}, 1).run(stmt)


def _reached(call):
    """The elements that bound what a call touches, in buffers of one dimension."""
    if isinstance(call.callee, ExternOp):
        for tensor, address in zip(call.callee.arguments, call.arguments, strict=False):
            spare = address.buffer.size - address.indices[0] - product(tensor.extents)
            assert spare.value == 0, f"{address.buffer.name} is not passed whole"
        return
    if isinstance(call.callee, ir.TileStep):
        yield from _corners_of_tile(call.callee.tile, *call.arguments)
        return
    tensors = [*call.callee.op.input_tensors, *call.callee.op.outputs]
    strides = (
        x.index if isinstance(x, ir.Position) else x.number for x in call.arguments[len(tensors) :]
    )
    for tensor, address in zip(tensors, call.arguments, strict=False):
        steps = [*(next(strides) for _ in tensor.shape[1:]), 1]
        for corner in itertools.product(*((0, extent - 1) for extent in tensor.shape)):
            offset = sum(step * n for step, n in zip(steps, corner, strict=False))
            yield ir.Load(address.buffer, [address.indices[0] + offset])


def _corners_of_tile(tile, sums, *operands):
    panels = len(operands) // 2 - 1
    shapes = [(tile.rows, tile.depth)] + [
        (tile.depth, tile.columns // panels) for _ in range(panels)
    ]
    corners = [sums, ir.Load(sums.buffer, [sums.offset + tile.rows * tile.columns - 1])]
    for first, stride, (rows, width) in zip(operands[::2], operands[1::2], shapes, strict=False):
        last = first.offset + stride.index * (rows - 1) + width - 1
        corners += [first, ir.Load(first.buffer, [last])]
    return corners


class _Points:
    """The iterations that reach some code, as an array for each variable."""

    def __init__(self, variables, count):
        self.variables = variables
        self.count = count
        self.seen = set()

    def run(self, stmt):
        if not self.count:
            return
        if isinstance(stmt, ir.Bind):  # data may give it any value that its range has
            self._check(stmt.value)
            ends = stmt.var.first, stmt.var.first + min(stmt.var.high - stmt.var.low + 1, 64)
            self._inside(ir.For(stmt.var, *ends, LoopKind.SERIAL, stmt.body)).run(stmt.body)
        elif isinstance(stmt, ir.For):
            self._inside(stmt).run(stmt.body)
        elif isinstance(stmt, ir.If):
            holds, fails = self._outcomes(stmt.condition)
            self._where(holds).run(stmt.then)
            self._where(fails).run(stmt.otherwise)
        elif isinstance(stmt, ir.Block):
            for inner in stmt.body:
                self.run(inner)
        elif isinstance(stmt, ir.Assign):
            for value in ir.own_values(stmt):
                self._check(value)
        elif isinstance(stmt, ir.Invoke):
            for value in _reached(stmt):
                self._check(value)

    def _check(self, value):
        if value in self.seen or not self.count:
            return
        self.seen.add(value)
        if isinstance(value, ir.IfThenElse):
            condition, *branches = value.operands
            self._check(condition)
            for branch, taken in zip(branches, self._outcomes(condition), strict=True):
                (self if branch.speculatable else self._where(taken))._check(branch)
        elif isinstance(value, ir.Load):
            for index, extent in zip(value.indices, value.buffer.shape, strict=True):
                if self._knows(index):
                    at = self._at(index)
                    outside = at[(at < 0) | (at >= self._at(extent))]
                    assert not outside.size, f"{value.buffer.name}[{index}] reaches {outside[0]}"
        else:
            for operand in value.operands:
                self._check(operand)

    def _outcomes(self, condition):
        """Where a condition is surely true, and where it is surely false."""
        nowhere = np.zeros(self.count, bool)
        match condition:
            case ir.Predicate(index=index) if self._knows(index):
                return self._at(index) >= 0, self._at(index) < 0
            case ir.Apply(op=Op.EQ, operands=(ir.Position(index=index), ir.Literal(number=k))):
                if self._knows(index):
                    return self._at(index) == k, self._at(index) != k
            case ir.Apply(op=Op.NOT, operands=(operand,)):
                return self._outcomes(operand)[::-1]
            case ir.Apply(op=Op.AND | Op.OR, operands=operands):
                (a, not_a), (b, not_b) = map(self._outcomes, operands)
                return (a & b, not_a | not_b) if condition.op is Op.AND else (a | b, not_a & not_b)
            case ir.IfThenElse(operands=operands) | ir.Apply(op=Op.SELECT, operands=operands):
                (a, not_a), (b, not_b), (c, not_c) = map(self._outcomes, operands)
                return a & b | not_a & c, a & not_b | not_a & not_c
            case ir.Literal(number=truth):
                return nowhere | bool(truth), nowhere | (not truth)
        return nowhere, nowhere

    def _inside(self, loop):
        start = self._at(loop.start)
        lengths = np.maximum(self._at(loop.stop) - start, 0)
        ends = np.cumsum(lengths)
        chosen = np.linspace(0, ends[-1] - 1, min(ends[-1], MAX_POINTS)).round().astype(int)
        outer = np.searchsorted(ends, chosen, side="right")
        points = self._take(outer)
        points.variables[loop.var] = chosen + (start + lengths - ends)[outer]
        return points

    def _where(self, mask):
        return self._take(np.flatnonzero(mask))

    def _take(self, positions):
        return _Points({var: x[positions] for var, x in self.variables.items()}, len(positions))

    def _knows(self, index):
        return index.variables <= self.variables.keys()

    def _at(self, index):
        total = np.full(self.count, index.constant, np.int64)
        for atom, k in index.terms.items():
            if isinstance(atom, Var):
                total += k * self.variables[atom]
            else:
                total += k * _FUNCTIONS[type(atom)](*map(self._at, atom.operands))
        return total
