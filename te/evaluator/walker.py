"""Evaluation of whole tensors, or of chosen points, a bounded chunk at a time.

A formula is interpreted on arrays of points: each axis is an array of coordinates, each operation
one call of NumPy, and each read a gather. For `B[i] = A[i + 1] * 2` at the points 0 and 5:

    i = [0, 5]  ->  i + 1 = [1, 6]  ->  A.flat[[1, 6]]  ->  that * 2

A read of a tensor that is not computed yet asks for just the `slices` that hold those points, so
checking a few outputs of a large kernel is cheap. Both branches of a condition are computed. A read
that is out of bounds is noted with its points, and is an error only where its branch is taken.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, reduce
from typing import overload

import numpy as np
import numpy.typing as npt

from te.errors import ArgumentError, OutOfBoundsError
from te.evaluator.arithmetic import Bounded, Exact, Sample
from te.evaluator.contraction import Contraction, Factor, contractions
from te.evaluator.grids import Grid, chunks, slab
from te.evaluator.irregular import Points, irregular_totals
from te.evaluator.segments import place
from te.evaluator.slices import LARGEST_WHOLE, Memo, Table, offsets_of, swept_dimensions
from te.evaluator.steps import Block, Step
from te.lang import ComputeOp, ConstantOp, Expr, ExternOp, Operation, ScanOp, Tensor, dtypes
from te.lang.dtypes import Array
from te.lang.expr import Axis, Call, Const, Op, Size, nodes
from te.lang.foreign import call_extern
from te.lang.formats import from_format, to_format
from te.lang.irregular import Irregularity, irregularity, read_fault
from te.lang.reductions import Pick, Reduce, Reducer
from te.lang.shapes import Sizes, as_array, bind_sizes, check_array, concrete_shape
from te.lang.tensor import Read, input_placeholders, whole_program
from te.walk import Recursion, each, postorder, unwind

# Array elements alive at once while one formula is evaluated.
_CHUNK = 1 << 18
# What one more request costs, in elements; and what one more product of matrices does.
_REQUEST_COST, _PRODUCT_COST = 1 << 12, 1 << 15
# BLAS's multiply-adds in the time that it takes to gather one element of an operand.
_BLAS_SPEED = 64

Scope = dict[Expr, Sample]
# For each tensor that a value reads out of bounds, the points at which it does.
Faults = dict[Tensor, Array]
# The axes that will take all their values, in this chunk or another, and their extents.
Swept = Mapping[Axis, int]


@overload
def evaluate(tensors: Tensor, inputs: Mapping[Tensor, npt.ArrayLike] | None = None) -> Array: ...
@overload
def evaluate(
    tensors: Sequence[Tensor], inputs: Mapping[Tensor, npt.ArrayLike] | None = None
) -> list[Array]: ...
def evaluate(
    tensors: Tensor | Sequence[Tensor], inputs: Mapping[Tensor, npt.ArrayLike] | None = None
) -> Array | list[Array]:
    """The values of tensors, computed with NumPy in the declared dtypes.

    It needs no schedule and no compiler, and is the reference that every kernel is checked against.

    Args:
        tensors: A tensor, or a list of them.
        inputs: An array for each placeholder that they depend on. Python's numbers and lists are
            converted; an array must have the placeholder's dtype.

    Returns:
        An array, or a list with one for each tensor.

    Raises:
        ArgumentError: An array is missing, or has the wrong shape or dtype.
        OutOfBoundsError: An index that depends on data or on sizes is outside its tensor.

    Examples:
        >>> A = te.placeholder((3,))
        >>> te.evaluate(te.compute((3,), lambda i: 2 * A[i]), {A: [1, 2, 3]})
        array([2., 4., 6.], dtype=float32)
    """
    wanted = list(tensors) if isinstance(tensors, Sequence) else [tensors]
    walker = _Walker(wanted, {} if inputs is None else inputs, Exact(), contracts=False)
    readers = Counter(x for op in walker.operations for x in op.input_tensors) + Counter(wanted)
    in_scans = {step for op in walker.operations if isinstance(op, ScanOp) for step in op.cell}
    with np.errstate(all="ignore"):
        for op in (op for op in walker.operations if op not in in_scans):
            unwind(walker.compute_whole(op))
            for tensor in op.input_tensors:
                readers[tensor] -= 1
                if not readers[tensor]:
                    del walker.whole[tensor]
    arrays = [np.array(walker.whole[x].value, copy=not isinstance(x.op, ComputeOp)) for x in wanted]
    return arrays[0] if isinstance(tensors, Tensor) else arrays


class Reference:
    """Chosen elements in float64, each with the error that a correct kernel may make in it.

    Only what those elements need is computed, and some of it is kept for later calls. The error
    follows the formula: it grows with the magnitudes of a sum's terms, and is 0 for integers unless
    they were rounded from inexact floats.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        inputs: Mapping[Tensor, npt.ArrayLike],
        as_declared: bool = False,
        longest_run: int = 512,
        sizes: Sizes | None = None,
    ) -> None:
        """`as_declared` computes in the declared dtypes instead, with no tolerances.

        `longest_run` is how many terms of a sum a kernel may add one after another. `sizes`
        are needed where the inputs' shapes do not give them, as `[m * n]` does not.
        """
        arithmetic = Exact() if as_declared else Bounded(longest_run)
        self._walker = _Walker(tensors, inputs, arithmetic, contracts=True, sizes=sizes)
        # Whether a finite number has become too large for its dtype, if that is `as_declared`.
        self.has_overflowed = False

    def at(self, tensor: Tensor, offsets: Array) -> tuple[Array, Array]:
        """The values at row-major offsets, and their tolerances."""
        shape = self._walker.shape(tensor)
        indices = np.unravel_index(offsets, shape) if shape and offsets.size else ()
        with np.errstate(all="ignore", over="call", call=self._note_overflow):
            sample = self._walker.blank(tensor, offsets.shape)
            if offsets.size:
                sample = unwind(self._walker.fetch(tensor, indices)).broadcast_to(offsets.shape)
        errors = np.zeros(offsets.shape) if sample.error is None else np.array(sample.error)
        return np.array(sample.value), errors

    def _note_overflow(self, *_: object) -> None:
        self.has_overflowed = True


class _Walker:
    def __init__(
        self,
        tensors: Sequence[Tensor],
        inputs: Mapping[Tensor, npt.ArrayLike],
        arithmetic: Exact,
        contracts: bool,
        sizes: Sizes | None = None,
    ) -> None:
        """With `contracts`, sums of products go to BLAS, whose rounding depends on the machine."""
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                raise ArgumentError(f"only tensors can be evaluated, got {tensor!r}")
        if not isinstance(inputs, Mapping):
            raise ArgumentError("the inputs must map each placeholder to its array, as in {A: a}")
        self.arithmetic = arithmetic
        self.operations = whole_program([tensor.op for tensor in tensors])
        self.whole: dict[Tensor, Sample] = {}
        self._memo = Memo()
        self._nodes = cache(lambda op: nodes(op.body))
        self._spent: Counter[Operation] = Counter()
        self._contractions = cache(lambda x: contractions(x) if contracts and x is not None else [])
        given = {}
        for op in self.operations:
            if isinstance(op, ConstantOp):
                self.whole[op.output(0)] = Sample(op.value)
        for tensor in input_placeholders(self.operations):
            if tensor not in inputs:
                raise ArgumentError(f"no array was given for placeholder '{tensor.name}'")
            given[tensor] = as_array(inputs[tensor], tensor.name, tensor.dtype)
        shapes = [(x.name, x.extents, array.shape) for x, array in given.items()]
        self.sizes: Sizes = sizes or bind_sizes(shapes, self.operations)
        for tensor, array in given.items():
            check_array(array, tensor.name, tensor.dtype, self.shape(tensor))
            self.whole[tensor] = Sample(np.asarray(array, dtypes.to_numpy(tensor.dtype), order="C"))

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        return concrete_shape(tensor.extents, self.sizes)

    def fetch(
        self, tensor: Tensor, indices: Sequence[Array], along: tuple[int, ...] = ()
    ) -> Recursion[Sample]:
        """A tensor's elements at broadcast indices. Its reader sweeps the dimensions `along`."""
        op, shape = tensor.op, self.shape(tensor)
        if tensor not in self.whole:
            if isinstance(op, ComputeOp) and len(along) < len(shape) and not irregularity(op):
                table: Table | None = yield self._table(op, indices, along)
                if table is not None:
                    return table.read(tensor.value_index, indices)
            yield self.compute_whole(op)
        value, error = self.whole[tensor].take(offsets_of(indices, shape, range(len(shape))))
        return Sample(self.arithmetic.load(value).value, error)

    def _table(
        self, op: ComputeOp, indices: Sequence[Array], along: tuple[int, ...]
    ) -> Recursion[Table | None]:
        """Slices that hold these elements, or None if it is time to compute the whole."""
        shape, tables = self.shape(op.output(0)), self._memo.tables(op)
        table = tables.get(along) or Table(shape, along)
        if not len(keys := table.missing(indices)):
            return table
        for other in tables.values():
            if other is not table and not len(other.missing(indices)):
                return other
        corners = np.unravel_index(keys, [shape[n] for n in table.across])
        listed = {op.axis[n]: x for n, x in zip(table.across, corners, strict=True)}
        grid = Grid([listed, *({op.axis[n]: np.arange(shape[n])} for n in along)])
        groups = self._sharing_an_operand(op, grid)
        if math.prod(shape) <= LARGEST_WHOLE:
            # Buy once the rent adds up to the price, which at worst doubles the cost.
            self._spent[op] += sum(self._cost(op, grid[(rows,)]) for rows in groups)
            if self._spent[op] >= self._cost(op, self._grid(op)):
                return None
        results = [self.blank(tensor, grid.shape) for tensor in op.outputs]
        swept = self._extents([*(op.axis[n] for n in along), *op.reduce_axis])
        for rows in groups:
            place(results, rows, (yield self._tabulate(op, grid[(rows,)], swept)))
        table.add(keys, results)
        self._memo.keep(op, table)
        return table

    def _cost(self, op: ComputeOp, grid: Grid) -> int:
        """About how many elements NumPy handles to compute a grid."""
        points, terms = math.prod(grid.shape), self._terms(op.reduction)
        if (contraction := self._contraction(op, grid)) is None:
            return _REQUEST_COST + points * terms
        operands = sum(map(grid.size_of, contraction.axes))
        return _REQUEST_COST + points + (operands + points // _BLAS_SPEED) * terms

    def _sharing_an_operand(self, op: ComputeOp, grid: Grid) -> Sequence[slice | Array]:
        """Groups of slices, such as the rows of one head, that make one product of matrices."""
        if contraction := self._contraction(op, grid):
            listed, terms = grid.dimensions[0].keys(), self._terms(op.reduction)
            for axes in sorted(contraction.axes, key=grid.size_of, reverse=True):
                if 0 in grid.spanned_by(axes):
                    groups = grid.groups(axes)
                    saved = (grid.shape[0] - len(groups)) * grid.size_of(axes - listed) * terms
                    if saved > len(groups) * _PRODUCT_COST:
                        return groups
        return [slice(None)]

    def compute_whole(self, op: Operation) -> Recursion[None]:
        if isinstance(op, ComputeOp):
            swept = self._extents([*op.axis, *op.reduce_axis])
            if op.reduction is not None and (found := irregularity(op)):
                results = yield self._irregular(op, op.reduction, found)
            else:
                results = yield self._tabulate(op, self._grid(op), swept)
            self.whole.update(zip(op.outputs, results, strict=True))
            self._memo.tables(op).clear()
        elif isinstance(op, ScanOp):
            yield self._scan(op)
        elif isinstance(op, ExternOp):
            yield self._extern(op)

    def _irregular(
        self, op: ComputeOp, reduction: Reduce, found: Irregularity
    ) -> Recursion[list[Sample]]:
        shape = self.shape(op.output(0))
        results = [self.blank(tensor, shape) for tensor in op.outputs]
        if math.prod(shape):
            totals = yield irregular_totals(self, op, reduction, found)
            totals = [total.map(lambda x: x.reshape(shape)) for total in totals]
            scope: Scope = {x: Sample(y) for x, y in self._grid(op).coordinates().items()}
            place(results, ..., (yield self._finish(op, scope, totals, self._extents(op.axis))))
        return results

    def at_points(
        self, op: ComputeOp, formulas: Sequence[Expr], points: Points, count: int
    ) -> Recursion[list[Sample]]:
        """Parts of an operation's formula, at a list of points."""
        if not count:
            return [self._number(0, formula.dtype).broadcast_to((0,)) for formula in formulas]
        scope: Scope = {axis: Sample(values) for axis, values in points.items()}
        faults = yield self.run(formulas, scope, {})
        _raise_for(op, [faults.get(formula, {}) for formula in formulas])
        return [scope[formula].broadcast_to((count,)) for formula in formulas]

    def _grid(self, op: Operation) -> Grid:
        return Grid([{axis: np.arange(extent)} for axis, extent in self._extents(op.axis).items()])

    def _extents(self, axes: Sequence[Axis]) -> dict[Axis, int]:
        return {axis: axis.extent.at(self.sizes) for axis in axes}

    def _scan(self, op: ScanOp) -> Recursion[None]:
        """Each update's array is the result, and the state as well."""
        start, length = op.start.at(self.sizes), op.length.at(self.sizes)
        changing = [x for stage in op.cell for x in stage.outputs]
        self.whole.update((x, self.blank(x, self.shape(x))) for x in changing)
        first_rows = yield from each(map(self._everything, op.init))
        results, kept = [self.whole[update] for update in op.update], min(start, length)
        rows = slice(-1, -1 - kept, -1) if op.time.reverse else slice(kept)
        initial = slab(op.time.dimension, rows)
        place(results, initial, [x.map(lambda rows: rows[initial]) for x in first_rows])
        self.whole.update(zip(op.update + op.state_placeholder, results * 2, strict=True))

        formulas = [stage for stage in op.cell if isinstance(stage, ComputeOp)]
        steps = {x: Step(x, {*changing, *op.state_placeholder}) for x in formulas}
        row_size = max(math.prod(self.shape(x)) for x in changing) // max(length, 1)
        count = max(min(map(self._chunk, formulas)) // max(row_size, 1), 1)
        order = range(length)[:: -1 if op.time.reverse else 1]
        for first in range(start, length, count):
            yield self._take_steps(op, steps, order[first : first + count])
        self.whole.update(zip(op.outputs, map(self.whole.__getitem__, op.update), strict=True))

    def _take_steps(
        self, op: ScanOp, steps: Mapping[ComputeOp, Step], rows: range
    ) -> Recursion[None]:
        time, blocks = op.time.dimension, dict[ComputeOp, Block | None]()
        grids, swept = {}, {}
        for stage, step in steps.items():
            extents = swept[stage] = self._extents([*stage.axis, *stage.reduce_axis])
            places = [
                np.array(rows) if n == time else np.arange(extents[x])
                for n, x in enumerate(stage.axis)
            ]
            grids[stage] = Grid([{axis: x} for axis, x in zip(stage.axis, places, strict=True)])
            if step.is_simple and len(rows) > 1:
                blocks[stage] = yield self._block(step, grids[stage], extents, time)
        for n, row in enumerate(rows):
            for stage in steps:
                if block := blocks.get(stage):
                    samples = block.row(n, self.whole, self.arithmetic)
                else:
                    grid = grids[stage][slab(time, slice(n, n + 1))]
                    samples = yield self._tabulate(stage, grid, swept[stage])
                filled = [self.whole[x] for x in stage.outputs]
                place(filled, slab(time, slice(row, row + 1)), samples)
                self.whole.update(zip(stage.outputs, filled, strict=True))
            for state, update in zip(op.state_placeholder, op.update, strict=True):
                self.whole[state] = self.whole[update]

    def _block(self, step: Step, grid: Grid, swept: Swept, time: int) -> Recursion[Block | None]:
        """None if a read is out of bounds or at an inexact place, even in a branch not taken."""
        scope: Scope = {axis: Sample(x) for axis, x in grid.coordinates().items()}
        indices = [index for read in step.reads for index in read.operands]
        faults = yield self.run([*step.known, *indices], scope, swept)
        if faults or any(scope[index].error is not None for index in indices):
            return None
        offsets: dict[Expr, Array] = {}
        for read in step.reads:
            shape = self.shape(read.tensor)
            places = [scope[index].value.astype(np.int64) for index in read.operands]
            if any(((x < 0) | (x >= n)).any() for x, n in zip(places, shape, strict=True)):
                return None
            offsets[read] = offsets_of(places, shape, range(len(shape)))
        return Block(step, time, {node: scope[node] for node in step.known}, offsets)

    def _extern(self, op: ExternOp) -> Recursion[None]:
        def call(inputs: Sequence[Array]) -> list[Array]:
            shapes, count = [self.shape(tensor) for tensor in op.arguments], len(inputs)
            logical = [*inputs, *(np.zeros(shape, bool) for shape in shapes[count:])]
            stored = [
                to_format(np.asarray(array, dtypes.to_numpy(tensor.dtype)), name)
                for array, tensor, name in zip(logical, op.arguments, op.formats, strict=True)
            ]
            call_extern(op, stored[:count], stored[count:], self.sizes)
            return list(map(from_format, stored[count:], op.formats[count:], shapes[count:]))

        inputs = yield from each(map(self._everything, op.inputs))
        self.whole.update(zip(op.outputs, self.arithmetic.opaque(call, inputs), strict=True))

    def _everything(self, tensor: Tensor) -> Recursion[Sample]:
        if tensor not in self.whole:
            yield self.compute_whole(tensor.op)
        value, error = self.whole[tensor]
        return Sample(self.arithmetic.load(value).value, error)

    def _tabulate(
        self, op: ComputeOp, grid: Grid, swept: Swept, contracts: bool = True
    ) -> Recursion[list[Sample]]:
        """The outputs at all the points of a grid."""
        results = [self.blank(tensor, grid.shape) for tensor in op.outputs]
        contraction = self._contraction(op, grid) if contracts else None
        shape, rank = [*grid.shape, self._terms(op.reduction)], len(grid.shape)
        # Each slice has producers of its own, which should be used up while they are kept.
        are_slices = any(axis not in swept for axis in op.axis)
        if contraction is None:
            boxes = chunks(shape, [range(rank + 1)], self._chunk(op), by_rows=are_slices)
        else:
            operands = [[*grid.spanned_by(axes), rank] for axes in contraction.axes]
            by_rows = are_slices and all(0 in x for x in operands)
            boxes = chunks(shape, [range(rank), *operands], _CHUNK, by_rows)
        for box, step in boxes:
            samples = yield self._compute(op, grid[box], swept, step, contraction)
            if samples is None:
                samples = yield self._tabulate(op, grid[box], swept, contracts=False)
            place(results, box, samples)
        return results

    def _contraction(self, op: ComputeOp, grid: Grid) -> Contraction | None:
        """The one with the smallest operands."""
        ways: list[Contraction] = self._contractions(op.reduction)
        return min(ways, key=lambda way: sum(map(grid.size_of, way.axes)), default=None)

    def _number(self, value: float, dtype: str) -> Sample:
        return self.arithmetic.load(np.array(value, dtypes.to_numpy(dtype)))

    def blank(self, tensor: Tensor, shape: tuple[int, ...]) -> Sample:
        return Sample(np.zeros(shape, self._number(0, tensor.dtype).value.dtype))

    def _chunk(self, op: ComputeOp) -> int:
        return max(1 << 12, _CHUNK // len(self._nodes(op)) * 4)

    def _terms(self, reduction: Reduce | None) -> int:
        axes = reduction.axes if reduction is not None else ()
        return math.prod(axis.extent.at(self.sizes) for axis in axes)

    def _compute(
        self, op: ComputeOp, grid: Grid, swept: Swept, step: int, contraction: Contraction | None
    ) -> Recursion[list[Sample] | None]:
        """The outputs on one chunk, reducing `step` terms at a time; None if BLAS is unfit."""
        scope: Scope = {axis: Sample(x) for axis, x in grid.coordinates().items()}
        totals: list[Sample] | None = []
        if op.reduction is not None:
            totals = yield self._reduce(op, op.reduction, scope, swept, step, contraction)
        return None if totals is None else (yield from self._finish(op, scope, totals, swept))

    def _finish(
        self, op: ComputeOp, scope: Scope, totals: Sequence[Sample], swept: Swept
    ) -> Recursion[list[Sample]]:
        """The outputs, given the results of the reduction if there is one."""
        for node in self._nodes(op):
            if isinstance(node, Reduce | Pick):
                scope[node] = totals[node.position if isinstance(node, Pick) else 0]
        faults = yield self.run(op.body, scope, swept)
        _raise_for(op, [faults.get(formula, {}) for formula in op.body])
        return [scope[formula] for formula in op.body]

    def _reduce(
        self,
        op: ComputeOp,
        reduction: Reduce,
        outer: Scope,
        swept: Swept,
        step: int,
        contraction: Contraction | None,
    ) -> Recursion[list[Sample] | None]:
        reducer, count = reduction.reducer, self._terms(reduction)
        extents = [axis.extent.at(self.sizes) for axis in reduction.axes]
        identity = self._pure(reducer.identity, {})
        # Chunks merge as the digits of a binary counter carry, so that errors grow like log(count).
        pending: list[list[Sample]] = []
        for number, first in enumerate(range(0, count, step), start=1):
            positions = np.arange(first, min(first + step, count))
            scope = {axis: x.map(lambda x: x[..., None]) for axis, x in outer.items()}
            offsets = np.unravel_index(positions, extents) if extents else ()
            for axis, x in zip(reduction.axes, offsets, strict=True):
                scope[axis] = Sample(x + axis.start.at(self.sizes))
            if contraction is None:
                terms = yield self._masked_terms(op, reduction, scope, swept, identity)
                shape = np.broadcast_shapes(positions.shape, *(term.value.shape for term in terms))
                pending.append(self._fold(reducer, [x.broadcast_to(shape) for x in terms], count))
            else:
                shape = (1,) * _rank(outer) + positions.shape
                total = yield self._contract(reduction, contraction, scope, swept, shape)
                if total is None:
                    return None
                pending.append([total])
            while len(pending) > number.bit_count():
                pending[-2:] = [self.merge(reducer, *pending[-2:])]
        totals = reduce(lambda left, right: self.merge(reducer, left, right), pending, identity)
        if not reducer.adds_floats:
            return totals
        pairs = zip(totals, reduction.sources, strict=True)
        return [self.arithmetic.summed(total, source.dtype, count) for total, source in pairs]

    def _masked_terms(
        self, op: ComputeOp, reduction: Reduce, scope: Scope, swept: Swept, identity: list[Sample]
    ) -> Recursion[list[Sample]]:
        faults = yield self.run(reduction.operands, scope, swept)
        where = scope[reduction.where]
        inside = [_masked(faults.get(x, {}), where.value) for x in reduction.sources]
        _raise_for(op, [faults.get(reduction.where, {}), *inside])
        terms = [scope[source] for source in reduction.sources]
        if where.error is not None or not where.value.all():
            for n, source in enumerate(reduction.sources):
                branches = [where, terms[n], identity[n]]
                terms[n] = self.arithmetic.call(Op.SELECT, source.dtype, branches)
        return terms

    def _contract(
        self,
        reduction: Reduce,
        contraction: Contraction,
        scope: Scope,
        swept: Swept,
        shape: tuple[int, ...],
    ) -> Recursion[Sample | None]:
        """A chunk of a sum, or None if the terms must be looked at one by one."""
        left, right, dtype = contraction
        factors = [*left, *right]
        faults = yield self.run([x.formula for x in factors], scope, swept)
        if any(points.any() for x in factors for points in faults.get(x.formula, {}).values()):
            return None
        operands = [self._operand(side, scope, dtype) for side in (left, right)]
        operands = [x.broadcast_to(np.broadcast_shapes(x.value.shape, shape)) for x in operands]
        parts = [[(x.op, scope[x.formula]) for x in side] for side in (left, right)]
        count = self._terms(reduction)
        return self.arithmetic.contract(operands, parts, dtype, reduction.dtype, count)

    def _operand(self, factors: Sequence[Factor], scope: Scope, dtype: str) -> Sample:
        product = self._number(1, dtype)
        for n, (op, formula, _) in enumerate(factors):
            if op is Op.SELECT:
                branches = [scope[formula], product, self._number(0, dtype)]
                product = self.arithmetic.call(op, dtype, branches)
            elif n:
                product = self.arithmetic.call(op, dtype, [product, scope[formula]])
            else:
                product = scope[formula]
        return product

    def _fold(self, reducer: Reducer, terms: list[Sample], count: int) -> list[Sample]:
        """Reduce the last axis."""
        if reducer.op is not None:
            return [self.arithmetic.fold(reducer.op, terms[0], reducer.left[0].dtype, count)]
        # Merging neighbours keeps the terms in order, which decides ties in an argmax.
        leftovers = []
        while (length := terms[0].value.shape[-1]) > 0:
            if length % 2:
                leftovers.append([term.map(lambda x: x[..., -1]) for term in terms])
            left = [term.map(lambda x: x[..., :-1:2]) for term in terms]
            right = [term.map(lambda x: x[..., 1::2]) for term in terms]
            shape = left[0].value.shape
            terms = [term.broadcast_to(shape) for term in self.merge(reducer, left, right)]
        return reduce(lambda later, earlier: self.merge(reducer, earlier, later), leftovers)

    def merge(self, reducer: Reducer, left: list[Sample], right: list[Sample]) -> list[Sample]:
        scope: Scope = dict(zip(reducer.left + reducer.right, left + right, strict=True))
        return self._pure(reducer.combined, scope)

    def _pure(self, formulas: Sequence[Expr], scope: Scope) -> list[Sample]:
        unwind(self.run(formulas, scope, {}))
        return [scope[formula] for formula in formulas]

    def run(
        self, formulas: Sequence[Expr], scope: Scope, swept: Swept
    ) -> Recursion[dict[Expr, Faults]]:
        """Add the values of `formulas` to `scope`. Both branches of a condition are computed."""
        faults: dict[Expr, Faults] = {}
        for node in postorder(formulas, lambda node: () if node in scope else node.operands):
            if node in scope:
                continue
            operands = [scope[operand] for operand in node.operands]
            inherited = [faults.get(operand, {}) for operand in node.operands]
            match node:
                case Const():
                    scope[node] = self._number(node.value, node.dtype)
                case Size():
                    scope[node] = Sample(np.array(self.sizes[node.var]))
                case Call(op=Op.VIEW):
                    source = node.operands[0].dtype
                    scope[node] = self.arithmetic.view(operands[0], source, node.dtype)
                case Call():
                    scope[node] = self.arithmetic.call(node.op, node.dtype, operands)
                    if node.op is Op.SELECT:
                        inherited[1] = _masked(inherited[1], operands[0].value)
                        inherited[2] = _masked(inherited[2], ~operands[0].value)
                case Read():
                    scope[node], outside = yield self._read(node, operands, swept)
                    if outside.any():
                        inherited.append({node.tensor: outside})
            for found in inherited:
                for tensor, points in found.items():
                    merged = faults.setdefault(node, {})
                    merged[tensor] = merged.get(tensor, False) | points
        return faults

    def _read(
        self, read: Read, indices: Sequence[Sample], swept: Swept
    ) -> Recursion[tuple[Sample, Array]]:
        tensor, shape = read.tensor, self.shape(read.tensor)
        if not math.prod(shape):
            return self._number(0, tensor.dtype), np.array(True)
        inside, outside, doubt = [], np.array(False), None
        for (index, error), extent in zip(indices, shape, strict=True):
            if (beyond := (index < 0) | (index >= extent)).any():
                outside, index = outside | beyond, np.where(beyond, 0, index)
            inside.append(index.astype(np.int64, copy=False))
            if error is not None:
                doubt = np.where(error > 0, np.inf, 0 if doubt is None else doubt)
        along = () if tensor in self.whole else swept_dimensions(read.operands, shape, swept)
        value, error = yield self.fetch(tensor, inside, along)
        if doubt is not None:
            error = doubt if error is None else error + doubt
        return Sample(value, error), outside


def _masked(faults: Faults, reached: Array) -> Faults:
    return {tensor: points & reached for tensor, points in faults.items()}


def _raise_for(op: Operation, found: Sequence[Faults]) -> None:
    for faults in found:
        for tensor, points in faults.items():
            if points.any():
                raise OutOfBoundsError(read_fault(op.name, tensor))


def _rank(scope: Scope) -> int:
    return max((x.value.ndim for x in scope.values()), default=0)
