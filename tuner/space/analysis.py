"""What the rules know of a stage: how much it computes, and how its reads move with its loops.

Rules, sketches and estimates see a formula only through its `Summary`, so they treat a user's
operator as they do a matrix product. Each read becomes an `Access`: a matrix of how far each loop
moves each dimension of the tensor, and the resulting steps in memory. For X of shape [33, 16]:

    Y[i, f] = sum(X[2 * i + r, c] * W[r, c, f], axis=[r, c])

    the access to X           i   f   r   c
    slopes of dimension 0     2   0   1   0
    slopes of dimension 1     0   0   0   1
    strides                  32   0  16   1

The column of zeros says that all of f reuses the same data, and the stride of 1 that c can be
vectorized. Reads that differ only by constant offsets, as in a stencil, are one access. This is a
simple form of the reuse analysis in Wolf and Lam, "A Data Locality Optimizing Algorithm" (1991).
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from schedules.lower import ir
from schedules.lower.cpu.vectors import MAX_PATTERN_VECTORS
from schedules.lower.nest.regions import split_dimensions
from schedules.lower.nest.translate import Translator
from schedules.lower.words import DOT_OPERATIONS, dot_chain, first_of_whole_word
from schedules.state import Attachment, Graph, StageState, axis_offsets
from targets.llvm.shuffles import QUAD, covering_runs
from te.arith import ZERO, Compound, Div, Index, Mod, Var, row_major, unclamped
from te.lang import dtypes
from te.lang.dtypes import Array
from te.lang.expr import Axis, Expr, Op, nodes
from te.lang.interleaving import interleaving
from te.lang.laws import laws_of
from te.lang.reductions import Pick, Reducer
from te.lang.shapes import Sizes
from te.lang.tensor import ComputeOp, Read, Tensor

# The instructions that each operation compiles to, roughly; any other is one.
_INSTRUCTIONS = {
    Op.MAX: 3,
    Op.MIN: 3,
    Op.DIV: 7,
    Op.SQRT: 10,
    Op.EXP: 19,
    Op.LOG: 22,
    Op.SIGMOID: 24,
    Op.TANH: 28,
    Op.ERF: 28,
    Op.FLOORDIV: 40,
    Op.MOD: 40,
    Op.FMOD: 40,
    Op.POPCOUNT: 8,
    Op.WORD: 8,
    **dict.fromkeys([Op.EXP2, Op.EXPM1, Op.SINH, Op.COSH], 22),
    **dict.fromkeys([Op.LOG2, Op.LOG10], 24),
    **dict.fromkeys([Op.ASIN, Op.ACOS, Op.ATAN, Op.ATAN2], 28),
    **dict.fromkeys([Op.SIN, Op.COS], 35),
    **dict.fromkeys([Op.TAN, Op.LOG1P], 42),
    **dict.fromkeys([Op.ASINH, Op.ACOSH, Op.ATANH], 58),
    Op.POW: 95,
}
_ROUNDING_INSTRUCTIONS = {"float16": 2, "bfloat16": 8}
# An access counts as regular along an axis if it is so within each aligned run of this length.
_BLOCK = 8
_LONGEST_SELECTOR, _MOST_SELECTED = 8, 64
IRREGULAR = math.inf
NO_AXIS = -1


@dataclass(frozen=True, eq=False)
class Access:
    """Reads of one tensor that differ only by constant offsets, against some list of axes."""

    tensor: Tensor
    source: StageState
    shape: Array  # per dimension
    slopes: Array  # per dimension and axis: elements moved per step
    spread: Array  # per dimension: elements covered while the axes stand still, less one
    strides: Array  # per axis: the step in memory, in elements, or one as costly, or IRREGULAR
    unrolled_stride: float  # what stands for IRREGULAR, once the loop along that axis is unrolled
    exact: tuple[int | None, ...]  # per dimension: the axis that is its whole index, if any
    count: float  # reads for each evaluation
    indices: tuple[Index, ...]  # of the first read, over its own stage's `variables`
    wraps: bool  # whether it goes back to the start of a row, so that no small box holds a strip
    is_periodic: Array  # per dimension: whether its index is a remainder
    in_quads: bool  # whether one unrolled evaluation covers a run of neighbours, to be transposed
    reads: frozenset[Read]  # in the stage's formula, or in those that are inlined into it
    is_words: bool = False  # whether `count` and `strides` are of words, each of several elements
    joined: int | None = None  # a dimension that is taken with the next, as one loop crosses both

    @property
    def item_bytes(self) -> int:
        return dtypes.size_of(self.tensor.dtype)

    @cached_property
    def size_bytes(self) -> float:
        """Of the whole tensor."""
        return float(self.shape.prod() * self.item_bytes)

    @cached_property
    def depends(self) -> Array:
        """Per axis: whether it moves the access."""
        return np.asarray(self.slopes.any(axis=0))

    @cached_property
    def is_exact(self) -> Array:
        """Per axis: whether it is the whole index of a dimension."""
        return np.array([axis in self.exact for axis in range(len(self.strides))], bool)

    def in_words_of(self, fields: int) -> Access:
        """The same access, if so many neighbouring reads are one load."""
        if fields == 1:
            return self
        count, strides = self.count / fields, np.ceil(self.strides / fields)
        return replace(self, count=count, strides=strides, in_quads=count >= QUAD, is_words=True)

    def extents(self, boxes: Array) -> Array:
        """The elements covered in each dimension while the axes run through each box."""
        # Transposed, each axis and each dimension stays contiguous over the candidates.
        others = boxes.T.shape[1:]
        covered = self.slopes @ (boxes.T - 1.0).reshape(boxes.shape[-1], math.prod(others))
        np.ceil(covered, out=covered)
        covered += self.spread[:, None] + 1
        np.minimum(covered, self.shape[:, None], out=covered)
        return np.asarray(covered.reshape((len(self.shape), *others)).T)


@dataclass(frozen=True, eq=False)
class Evaluation:
    """One evaluation of a formula."""

    instructions: float
    accesses: list[Access]
    tested: Array  # per axis: whether a condition on indices, such as padding, depends on it
    dots: Sequence[Op]  # of words; each counts as one of the instructions
    # The instructions that only prepare words for those, by whether each axis moves them.
    shared: Mapping[tuple[bool, ...], float]


class BlockLoop(NamedTuple):
    """A loop over the blocks of a chain, as one of the chain's stages sees it. See `chains`."""

    point: Attachment  # the loop belongs to the chain's last stage
    trips: float  # that one thread takes
    moves: Set[Axis]  # of the stage's own axes


class Block(NamedTuple):
    """The loops over blocks around a stage, outermost first, and what it computes inside them."""

    loops: Sequence[BlockLoop]
    region: Mapping[Axis, float]  # the side along each stored axis; none for the last stage


Blocks = Mapping[StageState, Block]
_NO_BLOCKS: Blocks = {}


@dataclass(frozen=True, eq=False)
class Summary:
    """A stage over its `axes`, spatial ones first: the loops that no hand schedule has claimed.

    `step` is one term of its reduction, or its whole formula if it has none; `finish` follows the
    reduction. The claimed loops repeat all that `repeats` times.

    A selector is a short axis whose index chooses between formulas. Once it is unrolled, each
    element computes only its own formula, and shares what does not depend on the choice.
    """

    stage: StageState
    axes: tuple[Axis, ...]
    variables: tuple[Var, ...]
    extents: Array
    is_selector: Array
    spatial: int
    repeats: float
    step: Evaluation
    finish: Evaluation
    store: Access
    widest_bytes: int
    partials: int  # the values that its reducer keeps for each element
    chain: int  # the operations of a step that each wait for the one before
    element: Sequence[Index]  # the indices of its formula, over `variables`
    block_loops: Sequence[BlockLoop] = ()

    @property
    def reduces(self) -> bool:
        """Whether partial results stay in its own loops, which those of an online merge do not."""
        return self.stage.formula.reduction is not None and not self._loops_over_terms

    @property
    def terms(self) -> float:
        """Of the reduction, for each element."""
        return float(self.extents[self.spatial :].prod())

    @property
    def commutes(self) -> bool:
        """Whether it has terms that may be taken in any order."""
        reduction = self.stage.formula.reduction
        return reduction is not None and laws_of(reduction).commutes

    @property
    def interleaves(self) -> bool:
        """Whether it has terms that lanes or threads may take in turn."""
        reduction = self.stage.formula.reduction
        return reduction is not None and laws_of(reduction).interleaves

    @property
    def has_reuse(self) -> bool:
        return any(map(self.reuses, self.step.accesses))

    def reuses(self, access: Access) -> bool:
        """Whether different elements of a reduction read the same terms, as in a matrix product."""
        spatial, reduced = np.split(access.depends, [self.spatial])
        return bool(reduced.any() and (~spatial & (self.extents[: self.spatial] > 1)).any())

    @property
    def is_cut(self) -> Array:
        """Per axis: whether it covers only one block of several."""
        return np.array(
            [any(x in loop.moves for loop in self.block_loops) for x in self.axes], bool
        )

    @property
    def blocks_of_terms(self) -> float:
        """How many times its `step` is taken in loops over blocks, for each time it finishes."""
        return math.prod(x.trips for x in self._loops_over_terms)

    @property
    def _loops_over_terms(self) -> list[BlockLoop]:
        own = (x for x in self.block_loops if x.point.stage is self.stage)
        return [x for x in own if x.point.axis.is_reduction]

    def loops_around(self, access: Access) -> Sequence[BlockLoop]:
        """The loops over blocks, down to the last one that moves an access."""
        read = set(itertools.compress(self.axes, access.depends))
        moving = (n for n, loop in enumerate(self.block_loops, 1) if read & loop.moves)
        return self.block_loops[: max(moving, default=0)]

    @property
    def accesses(self) -> list[Access]:
        return self.step.accesses + self.finish.accesses


def element_count(stage: StageState, sizes: Sizes) -> int:
    """Of each of a stage's whole tensors."""
    return math.prod(extent.at(sizes) for extent in stage.outputs[0].extents)


def is_stored_whole(stage: StageState) -> bool:
    """Whatever the schedule, as are inputs and outputs."""
    return stage.is_output or not isinstance(stage.op, ComputeOp)


def join(indices: Sequence[Any], n: int, length: Index | int) -> list[Any]:
    """With dimension n and the next, which has this length, as one."""
    return [*indices[:n], indices[n] * length + indices[n + 1], *indices[n + 2 :]]


def constant_stages(graph: Graph) -> set[StageState]:
    """The stages that follow from constants alone, and so run once, at build."""
    return graph.constant_stages([x for stage in graph.outputs for x in stage.outputs])


def summarize(
    graph: Graph,
    stage: StageState,
    sizes: Sizes,
    first: Sequence[Axis] = (),
    blocks: Blocks = _NO_BLOCKS,
) -> Summary:
    """The axes are in the order of the loops, but for those that are to come `first`."""
    op, known = stage.formula, {var: Index.of(size) for var, size in sizes.items()}
    # The update of a scan is computed a row at a time.
    claimed = {x for x in stage.loops if stage.use_of(x) or x is stage.time_axis}
    block = blocks.get(stage)
    over_blocks = {x.point.axis for x in block.loops if x.point.stage is stage} if block else set()
    claimed |= over_blocks
    free = (x for x in dict.fromkeys([*first, *stage.loops]) if x not in claimed)
    axes = sorted(free, key=lambda axis: axis.is_reduction)
    loops = {axis: Var(axis.name, 0, axis.extent.at(sizes) - 1) for axis in stage.loops}
    extents = {axis: Index.of(axis.extent.at(sizes)) for axis in stage.axes}
    positions = {axis: var.index for axis, var in loops.items()}
    offsets, _ = axis_offsets(stage.relations, extents, positions)
    logical = element = [offsets[axis] for axis in stage.stored_axes]
    if stage.layout:
        logical = [x.substitute(known) for x in stage.layout.logical(element)[0]]
    values = known | dict(zip((axis.var for axis in op.axis), logical, strict=True))
    values |= {axis.var: offsets[axis] + axis.start.at(sizes) for axis in op.reduce_axis}

    translator = Translator(graph)
    step, finish = op.body, op.body[:0]
    given: dict[Expr, ir.Value] = {}
    if op.reduction is not None:
        totals = [x for x in nodes(op.body) if x is op.reduction or isinstance(x, Pick)]
        given = {total: ir.Literal(0, total.dtype) for total in totals}
        step, finish = op.reduction.operands, op.body
    terms = translator.translate(op.name, step, values)
    results = translator.translate(op.name, finish, values, given)
    stored, partials, chain = stage.outputs[0].dtype, 1, 1
    if op.reduction is not None:
        reducer, sources = op.reduction.reducer, terms[:-1]
        if not reducer.plain:  # as it is in lanes, where an index is narrow until it is stored
            reducer, stored = interleaving(op.reduction).step, "bool"
            sources += [ir.Literal(0, x.dtype) for x in reducer.left[len(sources) :]]
        running = [ir.Literal(0, x.dtype) for x in reducer.left]
        terms = [*translator.combine(reducer, running, sources), terms[-1]]
        partials, chain = len(running), _chain(reducer)
    data = [x.dtype for x in ir.parts([*terms, *results]) if isinstance(x, ir.Load | ir.Apply)]
    variables = [loops[axis] for axis in axes]
    static = {loops[axis] for axis in axes if not axis.extent.terms and op.reduction is None}
    selectors = _selectors(terms, static)
    fixed = {loops[axis] for axis in over_blocks}
    analyser = _Analyser(graph, translator, variables, set(loops.values()), fixed, known, selectors)
    analyser.joins_dimensions = bool(stage.layout if op.reduce_axis else stage.relations)
    if any(x.is_reduction for x in over_blocks):
        analyser.hoists_from = set(variables)
    summary = Summary(
        stage,
        tuple(axes),
        tuple(variables),
        np.array([max(axis.extent.at(sizes), 1) for axis in axes], np.float64),
        np.array([var in selectors for var in variables], bool),
        spatial=sum(not axis.is_reduction for axis in axes),
        repeats=math.prod(axis.extent.at(sizes) for axis in claimed),
        step=analyser.evaluation(terms),
        finish=analyser.evaluation(results),
        store=analyser.access(translator.whole(stage.outputs[0]), [element]),
        widest_bytes=max(map(_register_bytes, [*data, stored])),
        partials=partials,
        chain=chain,
        element=logical,
    )
    return _within_block(summary, block, blocks) if block else summary


def _within_block(summary: Summary, block: Block, blocks: Blocks) -> Summary:
    """Each tensor is only what a block touches of it. One that is attached is stored so, too."""
    extents = np.array([*map(block.region.get, summary.axes, summary.extents)], np.float64)

    def narrowed(access: Access) -> Access:
        if not ((source := blocks.get(access.source)) and source.region):
            return replace(access, shape=access.extents(extents))
        shape = np.array([*source.region.values()])
        steps = np.cumprod([1, *shape[:0:-1]])[::-1] @ access.slopes
        is_regular = np.isfinite(access.strides) & (steps % 1 == 0)
        return replace(access, shape=shape, strides=np.where(is_regular, steps, access.strides))

    step, finish = (
        replace(x, accesses=[*map(narrowed, x.accesses)]) for x in (summary.step, summary.finish)
    )
    store = narrowed(summary.store)
    return replace(
        summary,
        extents=extents,
        repeats=math.prod(x.trips for x in block.loops),
        step=step,
        finish=finish,
        store=store,
        block_loops=block.loops,
    )


def _chain(reducer: Reducer) -> int:
    """The most operations that lie between a partial result and its next value."""
    longest = 1
    for total, formula in zip(reducer.left, reducer.combined, strict=True):
        depths: dict[Expr, int] = {total: 0}
        for node in nodes([formula]):
            if before := [depths[x] for x in node.operands if x in depths]:
                depths[node] = 1 + max(before)
        longest = max(longest, depths.get(formula, 1))
    return longest


def _selectors(roots: Sequence[ir.Value], candidates: set[Var]) -> set[Var]:
    found = {var for value in ir.parts(roots) if (var := _compared(value)) and var in candidates}
    short = {var for var in found if var.high < _LONGEST_SELECTOR}
    return short if math.prod(var.high + 1 for var in short) <= _MOST_SELECTED else set()


def _compared(value: ir.Value) -> Var | None:
    """The variable, if the value is `variable == constant`."""
    match value:
        case ir.Apply(op=Op.EQ, operands=(ir.Position(index=index), _)) if len(index.terms) == 1:
            return atom if isinstance(atom := next(iter(index.terms)), Var) else None
    return None


def _instructions(operation: ir.Apply) -> int:
    """Most CPUs multiply wide integers at half of their rate for floats."""
    is_wide = operation.dtype in dtypes.INTEGERS and dtypes.size_of(operation.dtype) >= 4
    return 2 if is_wide and operation.op is Op.MUL else _INSTRUCTIONS.get(operation.op, 1)


def _register_bytes(dtype: str) -> int:
    return max(dtypes.size_of(dtype), 4 if dtype in dtypes.FLOATS else 1)


@dataclass
class _Analyser:
    """Reads the loop IR of one stage's formula. `axes` are the `loops` that are still free."""

    graph: Graph
    translator: Translator
    axes: Sequence[Var]
    loops: set[Var]
    over_blocks: set[Var]
    sizes: dict[Var, Index]
    selectors: set[Var]
    # Lowering computes what does not depend on these loops outside them: see `nest.invariants`.
    hoists_from: Set[Var] = frozenset()
    joins_dimensions: bool = False

    def evaluation(self, roots: Sequence[ir.Value]) -> Evaluation:
        instructions, tested = 0.0, set[Var]()
        groups: dict[tuple[ir.Buffer, tuple[Index, ...]], list[Sequence[Index]]] = defaultdict(list)
        origins: dict[tuple[ir.Buffer, tuple[Index, ...]], set[Read]] = defaultdict(set)
        chosen_by: dict[ir.Value, set[Var]] = {}
        parts = ir.parts(roots)
        words = {x: first for x in parts if (first := first_of_whole_word(x))}
        fields = {first.buffer: len(word.operands) for word, first in words.items()}
        dots = [x for x in parts if isinstance(x, ir.Apply) and x.op in DOT_OPERATIONS]
        making_words = set(ir.parts([word for dot in dots for word in dot.operands]))
        shared: dict[tuple[bool, ...], float] = defaultdict(float)
        for value in parts:
            own = (var for index in ir.own_indices(value) for var in index.variables)
            inherited = (chosen_by[operand] for operand in value.operands)
            chosen_by[value] = self.selectors.intersection(own).union(*inherited)
            if any(_compared(x) in self.selectors for x in (value, *value.operands[:1])):
                continue  # unrolling makes the choice
            if isinstance(value, ir.Load):
                indices = [index.substitute(self.sizes) for index in value.indices]
                plain = [unclamped(index, self.loops) for index in indices]
                for slack in plain[-1][1] if indices else ():
                    tested |= slack.variables
                key = value.buffer, tuple(x - x.constant for x, _ in plain)
                groups[key].append(indices)
                origins[key] |= self.translator.origins[value]
            elif isinstance(value, ir.Predicate):
                tested |= value.index.variables
            elif isinstance(value, ir.Apply) and not all(_is_index_test(x) for x in value.operands):
                has_product = any(getattr(x, "op", None) is Op.MUL for x in value.operands)
                is_fused = value.fuses and has_product and value.dtype in dtypes.FLOATS
                is_fused |= value.op is Op.ADD and dot_chain(value) is not None
                cost = 0.0 if is_fused or value in words else _instructions(value)
                if value in making_words:
                    moving = ir.variables_of(value)
                    shared[tuple(x in moving for x in self.axes)] += cost
                cost += _ROUNDING_INSTRUCTIONS.get(value.dtype, 0)
                if self.hoists_from:
                    cost /= math.prod(x.high + 1 for x in self.hoists_from - ir.variables_of(value))
                instructions += cost / self._sharers(chosen_by[value])
        accesses = [
            self.access(key[0], reads, origins[key]).in_words_of(fields.get(key[0], 1))
            for key, reads in groups.items()
        ]
        is_tested = np.array([x in tested for x in self.axes], bool)
        return Evaluation(instructions, accesses, is_tested, [x.op for x in dots], shared)

    def access(
        self, buffer: ir.Buffer, reads: Sequence[Sequence[Index]], origins: Iterable[Read] = ()
    ) -> Access:
        source = self.graph.producer(tensor := self.translator.tensors[buffer])
        shape, joined = [extent.substitute(self.sizes) for extent in buffer.shape], None
        if self.joins_dimensions and is_stored_whole(source):
            joined = next(iter(split_dimensions(reads, shape)), None)
        if joined is not None:
            reads = [join(read, joined, shape[joined + 1]) for read in reads]
            shape[joined : joined + 2] = [shape[joined] * shape[joined + 1]]
        written, reads = reads, [[unclamped(x, self.loops)[0] for x in read] for read in reads]
        first = reads[0]
        offsets = np.array([[index.constant for index in read] for read in reads], np.float64)
        from_data = np.array([bool(index.variables - self.loops) for index in first], bool)
        lengths = np.array([max(int(extent), 1) for extent in shape], np.float64)
        slopes = np.array([[_slope(index, axis) for axis in self.axes] for index in first])
        offset = row_major(first, shape)
        strides = [_stride(offset, axis) for axis in self.axes]
        if from_data.any():  # the data may differ along any axis that is not seen to be elsewhere
            strides = [stride or None for stride in strides]
        is_periodic = np.any([list(map(_is_remainder, read)) for read in written], axis=0)
        irregular = (
            axis for axis, stride in zip(self.axes, strides, strict=True) if stride is None
        )
        unrolled = [IRREGULAR if from_data.any() else _pattern(offset, x) for x in irregular]
        runs = [x.high + 1 for x in self.selectors if strides[self.axes.index(x)] == 1]
        return Access(
            tensor=tensor,
            source=source,
            shape=lengths,
            slopes=slopes.reshape(len(first), len(self.axes)),
            spread=np.where(from_data, lengths - 1, np.ptp(offsets, axis=0)),
            strides=np.array([IRREGULAR if x is None else abs(x) for x in strides], np.float64),
            unrolled_stride=min(unrolled, default=IRREGULAR),
            exact=tuple(map(self._whole_of, first)),
            count=len(reads) / self._sharers(set().union(*(index.variables for index in first))),
            indices=tuple(first),
            wraps=bool(is_periodic[:-1].any()),
            is_periodic=is_periodic,
            in_quads=max([len({*offsets[:, -1:].flat}), *runs]) >= QUAD,
            reads=frozenset(origins),
            joined=joined,
        )

    def _whole_of(self, index: Index) -> int | None:
        """The axis that is all of the index, but for a block's start and for axes of length 1."""
        index = index.substitute(dict.fromkeys(self.over_blocks, ZERO))
        atom = index.atom or index.partition(lambda x, _: x.low or x.high)[0].atom
        if index.constant or atom not in self.axes:
            return None
        return self.axes.index(atom)

    def _sharers(self, depends_on: set[Var]) -> float:
        """How many elements of an unrolled body use one value."""
        return math.prod(var.high + 1 for var in self.selectors - depends_on)


def _stride(offset: Index, axis: Var) -> int | None:
    """The step in memory. For a pattern that is shuffled, the runs that cover a vector of it."""
    if (stride := offset.stride(axis)) is not None:
        return stride
    block, lane = Var("block", 0, int(axis.high) // _BLOCK), Var("lane", 0, _BLOCK - 1)
    offset = offset.substitute({axis: block.index * _BLOCK + lane.index})
    if (stride := offset.stride(lane)) is not None:
        return stride
    steps = offset.steps(lane, range(_BLOCK))
    return _runs(steps[1]) if steps else None


def _pattern(offset: Index, axis: Var) -> float:
    """The same for a short axis, each of whose vectors has a pattern of its own."""
    is_short = axis.high < MAX_PATTERN_VECTORS * _BLOCK
    if not (is_short and (steps := offset.steps(axis, range(int(axis.high) + 1)))):
        return IRREGULAR
    return max(_runs(steps[1][n : n + _BLOCK]) for n in range(0, len(steps[1]), _BLOCK))


def _runs(offsets: Sequence[int]) -> int:
    return max(len(covering_runs(offsets)[1]), 2)


def _is_remainder(index: Index) -> bool:
    return any(isinstance(atom, Mod) for atom in index.terms)


def _is_index_test(value: ir.Value) -> bool:
    return isinstance(value, ir.Predicate) or (
        isinstance(value, ir.Apply) and value.op is Op.AND and _is_index_test(value.operands[-1])
    )


def _slope(index: Index, axis: Var) -> float:
    """How far the index moves for a step of the axis, on average: 0.25 for `axis // 4`."""
    slope = 0.0
    for atom, k in index.terms.items():
        if atom is axis:
            slope += abs(k)
        elif isinstance(atom, Compound) and axis in atom.variables:
            inner = max(_slope(operand, axis) for operand in atom.operands)
            slope += abs(k) * inner / (atom.operands[1].high if isinstance(atom, Div) else 1)
    return slope
