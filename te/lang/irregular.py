"""Reductions whose terms are chosen by data: scatters, and ragged rows.

Both are ordinary reductions, with a condition that compares an axis with a number from data:

    H[i] = sum(V[k], axis=k, where=i == I[k])                                a scatter
    Y[i] = sum(V[k], axis=k, where=(Starts[i] <= k) & (k < Starts[i + 1]))   ragged rows

So they have every schedule that a reduction has, and none can write out of bounds. The evaluator
and lowering go straight to the terms that count, in place of testing each term for each element.

What sets them apart from a mask is that the number is checked. It is read through a tensor of
*positions*, whose element n is n, so one that is out of range is a read out of bounds.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from te.arith import Index, Var
from te.lang.expr import Axis, Call, Const, Expr, Op, nodes
from te.lang.tensor import ComputeOp, Operation, Read, Tensor, spatial_axes


def positions(extent: Index, name: str) -> Tensor:
    """The numbers from 0 up to an extent."""
    axes = spatial_axes(["i"], [extent])
    return ComputeOp(name, axes, axes).output(0)


def is_positions(op: Operation) -> bool:
    return isinstance(op, ComputeOp) and len(op.axis) == 1 and op.body[0] is op.axis[0]


def read_fault(reader: str, tensor: Tensor) -> str:
    """The message for a read that turns out to be outside a tensor."""
    if is_positions(tensor.op):
        return (
            f"'{reader}' got an index out of bounds for {tensor.name}, of extent {tensor.shape[0]}"
        )
    return f"'{reader}' read '{tensor.name}' out of bounds"


class Irregularity(NamedTuple):
    """What data decides in a reduction."""

    places: Mapping[Axis, Expr]
    """For each scattered axis, where along it a term goes."""
    starts: Mapping[Expr, Expr]
    """For each ragged axis, or what a schedule has made of it, its first value if that is data."""
    stops: Mapping[Expr, Expr]
    guards: Sequence[Expr]
    """The parts of the condition that are on indices alone, and that may make its reads safe."""

    @property
    def bounding(self) -> set[Axis]:
        """The axes that the starts and the stops depend on."""
        return _axes_in([*self.starts.values(), *self.stops.values()])

    @property
    def deciding(self) -> set[Axis]:
        """Those, and the axes that the places depend on."""
        return self.bounding | _axes_in(self.places.values())

    def terms(self, op: ComputeOp, sizes: Mapping[Var, int]) -> float:
        """About how many count in all. Rows with starts of their own are taken not to overlap."""
        skipped = {*self.places, *(self.bounding if self.starts else ())}
        axes = (x for x in (*op.axis, *op.reduce_axis) if x not in skipped)
        return math.prod(axis.extent.at(sizes) for axis in axes)


def irregularity(op: Operation) -> Irregularity | None:
    """None, unless it is a scatter or has a reduce axis whose bounds are data."""
    if not any(is_positions(tensor.op) for tensor in op.input_tensors):
        return None
    if not isinstance(op, ComputeOp) or op.reduction is None:
        return None
    places, starts, stops = dict[Axis, Expr](), dict[Expr, Expr](), dict[Expr, Expr]()
    for test in (tests := conjuncts(op.reduction.where)):
        match test:
            case Call(op=Op.EQ, operands=[Axis(is_reduction=False) as axis, place]):
                if _is_checked(place) and axis not in set(nodes([place])):
                    places[axis] = place
            case Call(op=Op.LE, operands=[start, axis]) if _is_checked(start, axis):
                starts[axis] = start
            case Call(op=Op.LT, operands=[axis, stop]) if _is_checked(stop, axis):
                stops[axis] = stop
    guards = [test for test in tests if not test.reads_data]
    return Irregularity(places, starts, stops, guards) if places or starts or stops else None


def _axes_in(numbers: Iterable[Expr]) -> set[Axis]:
    return {node for node in nodes(numbers) if isinstance(node, Axis)}


def _is_checked(number: Expr, index: Expr | None = None) -> bool:
    has_positions = any(isinstance(x, Read) and is_positions(x.tensor.op) for x in nodes([number]))
    return has_positions and not (index is not None and index.reads_data)


def conjuncts(condition: Expr) -> Sequence[Expr]:
    match condition:
        case Call(op=Op.AND, operands=[first, second]):
            return [*conjuncts(first), *conjuncts(second)]
        case Call(op=Op.SELECT, operands=[guard, test, Const(value=False)]) if not guard.reads_data:
            return [*conjuncts(guard), *conjuncts(test)]
    return [condition]
