"""The rules that always apply: steps that every candidate starts with, and that have no knobs.

1. Factor a reduction that has too few results to occupy the device into partial results.
2. Inline a stage if that repeats little or no work. A reshape or a bias vanishes into its reader;
   padding, which a 3×3 convolution would evaluate nine times, stays a stage.
3. Split and fuse an epilogue's loops until they index its reduction one to one, so that the two can
   share a nest. For `Y[i] = S[i // 8, i % 8]`, the loop over i is split by 8.
4. Store an intermediate in the order of its source: the padding of HWC data is HWC too.
5. Set aside the stages that share a scan's loop over time; see `scans`.
6. Leave large weights narrow until they are read, with a stage of its own to unpack them.
7. Whatever the device's `Policy` adds.

After them, a view or a layout looks to the sketches like a formula that was written in that order.
The first two are Ansor's rules "reduction factorization" and "always inline".
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from schedules import Schedule, Stage
from schedules.dataflow import MOST_UNROLLED_TERMS
from schedules.narrow import Operand, is_cheap, narrow_operands
from schedules.schedule import graph_of
from schedules.state import Graph, StageState
from te.arith import ZERO, Div, Index, Mod, Var, row_major
from te.lang import dtypes
from te.lang.expr import Axis, Call, Op, nodes
from te.lang.indexing import exact_index
from te.lang.irregular import irregularity, is_positions
from te.lang.shapes import Sizes
from te.lang.tensor import ComputeOp, Read
from te.walk import postorder
from tuner.space.analysis import Access, Summary, constant_stages, element_count, summarize
from tuner.space.chains import stage_bytes
from tuner.space.emitter import permute
from tuner.space.scans import ScanGroup, scan_groups
from tuner.space.sketch import D, Policy

PARTS_PER_THREAD = 4  # of a reduction that is factored
_UPDATES_PER_COPIED_ELEMENT = 8
_LONG_ROW, _LARGE = 16, 1 << 14  # elements
# What follows from constants is stored, unless it is this many times larger than they are.
_CONSTANT_GROWTH = 8
# Wide constants are kept if they are this small; or if they fit a core's cache, and are used so
# often that it would be a pity to unpack them again for each tile.
_SMALL_CONSTANT_BYTES, _MUCH_REUSE = 1 << 15, 512
_REUSE_WORTH_A_PANEL = 16
# Views that do not cancel, such as reshapes between transposes, multiply the size of an index.
_LARGEST_INLINED_INDEX, _MOST_INLINED_COPIES = 150, 16


class _Use(NamedTuple):
    """The stored stage that a read ends up in, and the element that it reads, if known."""

    reader: Hashable
    element: tuple[Index, ...] | None


def factor_reductions(schedule: Schedule, sizes: Sizes, device: D, policy: Policy[D]) -> None:
    """The first rule. Like `keep_weights_narrow`, it adds stages for all outlines alike.

    It cuts a reduction's first axis, which keeps the terms in order.
    """
    if (is_narrow := policy.is_narrow) is None:
        return
    graph, size = graph_of(schedule), functools.partial(element_count, sizes=sizes)

    def adds_up_rows(stage: StageState, rows: Axis) -> bool:
        """Whether it reads a large reduction that has many results for each step of this axis."""
        sources = postorder(
            graph.inputs(stage), lambda x: () if x.op.reduce_axis else graph.inputs(x)
        )
        least = max(_LONG_ROW * rows.extent.at(sizes), _LARGE)
        return any(x.op.reduce_axis and size(x) >= least for x in sources)

    for stage in reversed(graph.in_order()):
        long = [axis for axis in stage.op.reduce_axis if axis.extent.at(sizes) > 1]
        terms = math.prod(axis.extent.at(sizes) for axis in long)
        if not (long and is_untouched(stage)):
            continue
        if found := irregularity(stage.op):
            # A scatter of many updates to few elements: each thread gets a copy of them.
            least = max(
                _UPDATES_PER_COPIED_ELEMENT * device.threads * size(stage),
                _LARGE * PARTS_PER_THREAD,
            )
            if found.places and device.threads > 1 and found.terms(stage.formula, sizes) >= least:
                parts, _ = schedule[stage.op].split(long[0], nparts=device.threads)
                schedule.rfactor(stage.outputs[0], parts)
        elif policy.styles and size(stage) == 1 and adds_up_rows(stage, long[0]):
            schedule.rfactor(stage.outputs[0], long[0])  # so that the rows' totals can end a chain
        elif device.threads > 1 and is_narrow(size(stage), terms, device):
            parts, _ = schedule[stage.op].split(long[0], nparts=PARTS_PER_THREAD * device.threads)
            schedule.rfactor(stage.outputs[0], parts)


def keep_weights_narrow(
    schedule: Schedule, sizes: Sizes, device: D, policy: Policy[D], are_shared: bool
) -> None:
    """The sixth rule. The sketches then place each stage that unpacks, as they do any producer.

    Weights that `are_shared` with the kernels for other sizes stay narrow at any reuse.
    """
    graph = graph_of(schedule)
    recurrent = {stage for scan in graph.scans() for stage in graph.cell(scan)}

    def pays(stage: StageState, operand: Operand) -> bool:
        results = math.prod(x.extent.at(sizes) for x in (*stage.op.axis, *stage.op.reduce_axis))
        size, reuse = operand.wide.size_bits / 8, results / math.prod(operand.wide.shape)
        if size <= _SMALL_CONSTANT_BYTES:
            return False
        if operand.is_constant:
            return are_shared or reuse < _MUCH_REUSE or size > policy.cache_bytes(device)
        return reuse >= _REUSE_WORTH_A_PANEL

    for stage in graph.in_order() if policy.unpacks_weights else ():
        is_reduction = (
            stage.op.reduce_axis and stage not in recurrent and not irregularity(stage.op)
        )
        is_free = is_reduction and is_untouched(stage, but_for_layout=True)
        if is_free and any(pays(stage, x) for x in narrow_operands(graph, stage)):
            summary = summarize(graph, stage, sizes)
            # A product shares each input among several weights, and is the anchor of a nest.
            inputs = (x for x in summary.step.accesses if x.source not in constant_stages(graph))
            if any(map(summary.reuses, inputs)):
                schedule.cache_unpacked(stage.outputs[0])
                if is_one_term_of_a_sum(graph, stage, sizes):
                    schedule.unroll_reduction(stage.outputs[0])


def is_one_term_of_a_sum(graph: Graph, stage: StageState, sizes: Sizes) -> bool:
    """Whether it is short, and another reduction takes each of its elements once.

    So it is with weights that have a scale for each block. Written out, the sum of a block can be
    inlined, and the two reductions are one product.
    """
    terms = math.prod(x.extent.value or math.inf for x in stage.formula.reduce_axis)
    if terms > MOST_UNROLLED_TERMS:
        return False
    while not stage.is_output:
        readers = [x for x in graph.in_order() if stage in graph.inputs(x)]
        if len(readers) != 1 or not isinstance(op := readers[0].op, ComputeOp):
            return False
        reads = element_count(readers[0], sizes) * math.prod(
            x.extent.at(sizes) for x in op.reduce_axis
        )
        if reads != element_count(stage, sizes):
            return False
        if op.reduction is not None:
            return True
        stage = readers[0]
    return False


def apply_rules(
    schedule: Schedule, sizes: Sizes, device: D, policy: Policy[D], ends: Collection[int] = ()
) -> tuple[set[int], list[ScanGroup]]:
    """Return the positions of the stages that may move into other nests, and the scans' nests.

    The stages at the positions `ends` are to be cut into blocks, and are left as they are.
    """
    graph = graph_of(schedule)
    kept = {graph.stages[n] for n in ends}
    _inline(schedule, sizes, kept, policy.recomputations)
    free = [x for x in graph.stages if isinstance(x.op, ComputeOp) and is_untouched(x)]
    scans = scan_groups(schedule, sizes, set(free) - kept, _pinned(graph), policy.largest_state)
    constant, pinned = constant_stages(graph), _pinned(graph) | kept
    settled = constant.union(kept, *(group.formulas for group in scans))
    stages = [x for x in graph.in_order() if isinstance(x.op, ComputeOp) and x not in settled]
    movable = {stage for stage in stages if is_untouched(stage) and stage not in pinned}
    fields = {graph.producer(x.tensor) for stage in stages for x in _first_fields(stage.formula)}
    for stage in stages:
        if stage.formula.reduction is not None or not is_untouched(stage, but_for_layout=True):
            continue
        summary = summarize(graph, stage, sizes)
        reads = [access for access in summary.accesses if access.source not in constant]
        sums = [x for x in reads if x.source in movable and x.source.formula.reduction is not None]
        for product_rule in policy.product_rules if len(sums) == 1 and not stage.is_update else ():
            source = sums[0].source
            if product_rule(schedule, summarize(graph, source, sizes), summary, device):
                summary = summarize(graph, stage, sizes)
                sums = [x for x in summary.accesses if x.source is source]
        for read in sums if len(sums) > 1 and stage not in movable else ():
            _store_as_read(schedule, read)
        if len(sums) == 1 and not stage.is_update and _loop_like(schedule, summary, sums[0], sizes):
            movable.discard(stage)
        elif stage in movable and reads:
            largest = max(reads, key=lambda x: x.shape.prod())
            _store_like(schedule[stage.op], summary, largest, may_share=stage in fields)
        elif movable.isdisjoint([stage, *(x.source for x in reads)]):
            for rule in policy.elementwise_rules:
                rule(schedule, summary, sizes, device)
    parts = {x for y in stages if y.unpacking_periods is not None for x in graph.inputs(y)}
    for stage in (x for x in graph.in_order() if x in constant and x not in parts):
        for constant_rule in policy.constant_rules:
            constant_rule(schedule, stage)
    return {stage.position for stage in movable}, scans


def _inline(schedule: Schedule, sizes: Sizes, kept: set[StageState], recomputations: int) -> None:
    """Consumers come first, so that it is known how often each stage would be evaluated.

    An element that one formula reaches along several paths counts once, as x does in x·sigmoid(x).
    """
    graph = graph_of(schedule)
    evaluations: dict[StageState, float] = defaultdict(float)
    pinned, constant = _pinned(graph) | kept, constant_stages(graph)
    unpackers = {x for x in graph.stages if x.unpacking_periods is not None}
    pinned |= unpackers.union(*map(graph.inputs, unpackers))
    read_at_each_call: set[StageState] = set()
    unpacking: set[StageState] = set()
    # How often each stage would be written out in the copies that read it, if only copies do.
    copies: dict[StageState, float] = defaultdict(float)
    hardest_reads: dict[StageState, list[Index]] = {}
    uses: dict[StageState, set[_Use]] = defaultdict(set)
    fields: set[StageState] = set()  # of words, which are one load only if their fields are stored

    size = functools.partial(element_count, sizes=sizes)

    for stage in reversed(graph.in_order()):
        if not isinstance(stage.op, ComputeOp):
            continue
        op, elements = stage.op, size(stage)
        terms = math.prod(axis.extent.at(sizes) for axis in op.reduce_axis)
        is_precomputed = stage in constant and stage in read_at_each_call
        is_precomputed &= elements <= _CONSTANT_GROWTH * sum(map(size, graph.inputs(stage)))
        if is_precomputed and evaluations[stage] <= elements and _only_widens(graph, stage, sizes):
            # As for a table of embeddings. The integers that lead to its floats go with them.
            is_precomputed = stage not in unpacking and op.body[0].dtype not in dtypes.FLOATS
            unpacking.update(() if is_precomputed else graph.inputs(stage))
        inlined_reads = _reads_at(op, hardest_reads.get(stage))
        is_small = _size([x for read in inlined_reads for x in read]) <= _LARGEST_INLINED_INDEX
        is_free = is_untouched(stage) and stage not in pinned and not is_precomputed
        if stage in fields and stage not in constant:
            is_free &= isinstance(op.body[0], Read)
        if is_small and is_free and op.reduction is None:
            is_view = not any(isinstance(x, Call) and x.reads_data for x in nodes(op.body))
            is_rare = evaluations[stage] <= (2 if is_view else 1) * elements
            if not is_rare and evaluations[stage] <= recomputations * elements:
                read_bytes = sum(stage_bytes(x, sizes) for x in dict.fromkeys(graph.inputs(stage)))
                times, own_bytes = evaluations[stage] / elements, stage_bytes(stage, sizes)
                is_rare = (times - 1) * read_bytes <= (times + 1) * own_bytes
            if (
                is_rare
                or is_positions(op)
                or (op.is_copy and copies[stage] <= _MOST_INLINED_COPIES)
            ):
                schedule[op].compute_inline()
        joined = op.reads if stage.inlined and stage in fields else _first_fields(op)
        fields.update(graph.producer(x.tensor) for x in joined)
        each: float = evaluations[stage] if stage.inlined else elements * terms
        if found := irregularity(op):
            each = found.terms(op, sizes)
        places = inlined_reads if stage.inlined else _reads_at(op, None)
        for read, place in zip(op.reads, places, strict=True):
            source, use = graph.producer(read.tensor), _use(stage, uses[stage], read, place)
            evaluations[source] += 0 if use in uses[source] else each
            uses[source].add(use)
            copies[source] += (copies[stage] if stage.inlined else 1) if op.is_copy else math.inf
            hardest_reads[source] = max(hardest_reads.get(source, place), place, key=_size)
        if stage not in constant or (stage.inlined and stage in read_at_each_call):
            read_at_each_call.update(graph.inputs(stage))


def _use(stage: StageState, own: set[_Use], read: Read, place: Sequence[Index]) -> _Use:
    """That which a read makes, in a stage that has these uses itself."""
    is_exact = all(exact_index(x) is not None for x in read.operands)
    if is_exact and not stage.inlined:
        return _Use(stage, tuple(place))
    if is_exact and len(own) == 1 and (outer := next(iter(own))).element is not None:
        return _Use(outer.reader, tuple(place))
    return _Use((stage, read), None)


def _only_widens(graph: Graph, stage: StageState, sizes: Sizes) -> bool:
    """Whether a large constant follows cheaply from ones that take much less room."""
    behind = postorder([stage], graph.inputs)
    formulas = [x.op for x in behind if isinstance(x.op, ComputeOp)]
    given = sum(stage_bytes(x, sizes) for x in behind if not isinstance(x.op, ComputeOp))
    if stage_bytes(stage, sizes) <= max(1.5 * given, _SMALL_CONSTANT_BYTES):
        return False
    calls = (x for op in formulas for x in nodes(op.body) if isinstance(x, Call) and x.reads_data)
    return all(map(is_cheap, calls)) and not any(op.reduce_axis for op in formulas)


def _reads_at(op: ComputeOp, element: Sequence[Index] | None) -> list[list[Index]]:
    """The indices of each read, for one element. Those that depend on data count as 0."""
    values = dict(zip((axis.var for axis in op.axis), element or (), strict=False))
    return [[(exact_index(x) or ZERO).substitute(values) for x in y.operands] for y in op.reads]


def _size(indices: Sequence[Index]) -> int:
    return max((index.nodes for index in indices), default=0)


def _first_fields(op: ComputeOp) -> list[Read]:
    """Of the words that a formula makes."""
    words = (x for x in nodes(op.body) if isinstance(x, Call) and x.op is Op.WORD)
    return [first for x in words if isinstance(first := x.operands[0], Read)]


def _store_like(stage: Stage, summary: Summary, source: Access, may_share: bool) -> None:
    """Give a stage the order of dimensions of what it reads, if each axis moves its own.

    The fields of words `may_share` one, between a window's taps and its places.
    """
    long = np.flatnonzero(summary.extents > 1)
    moves = source.slopes[:, long] > 0
    if not moves.any(axis=0).all() or ((moves.sum(axis=1) > 1).any() and not may_share):
        return
    # An axis that the source has in blocks goes where its lanes are.
    places = {int(n): np.flatnonzero(column)[-1] for n, column in zip(long, moves.T, strict=True)}
    if list(places.values()) != sorted(places.values()):
        permute(stage, sorted(range(summary.spatial), key=lambda n: places.get(n, -1)))


def _store_as_read(schedule: Schedule, read: Access) -> None:
    """Give a sum the order of its reader's loops. Of several, only one could share those."""
    moves = read.slopes > 0
    if moves.size and is_untouched(read.source) and (moves.sum(axis=1) <= 1).all():
        places = np.where(moves.any(axis=1), moves.argmax(axis=1), -1)
        if (np.diff(places[places >= 0]) < 0).any():
            permute(schedule[read.source.op], np.argsort(places, kind="stable").tolist())


def periods(reads: list[Access], axes: dict[Var, Axis], with_quotients: bool) -> dict[Axis, int]:
    """The modulus of each axis that a read takes remainders of."""
    return {
        axes[var]: period
        for read in reads
        for index in read.indices
        for atom in index.terms
        if isinstance(atom, Div | Mod)
        and isinstance(var := atom.operands[0].atom, Var)
        and var in axes
        and (period := atom.operands[1].value)
        and (isinstance(atom, Mod) or with_quotients)
    }


def fuse_short_rows(
    schedule: Schedule, summary: Summary, sizes: Sizes, is_short: Callable[[int], bool]
) -> None:
    """Fuse a short innermost loop with those around it, while every access runs on across them.

    for i in range(500):            ->      for ij in range(1500):
        for j in range(3):                      Y[ij] = 2 * X[ij]
            Y[i, j] = 2 * X[i, j]
    """
    state, stage = summary.stage, schedule[summary.stage.op]
    while len(summary.axes) > 1 and not (state.is_update or summary.is_selector.any()):
        *_, outer, inner = summary.axes
        length, accesses = inner.extent.value, [*summary.accesses, summary.store]
        if not (length and is_short(length)):
            return
        if summary.step.tested[-2:].any() or any(x.strides[-1] > 1 for x in accesses):
            return
        var, extent = summary.variables[-2], int(summary.extents[-2])
        period = periods(accesses, {var: outer}, with_quotients=True).get(outer, extent)
        block, run = Var("block", 0, extent // period), Var("run", 0, period - 1)
        place = {var: block.index * period + run.index}
        offsets = [row_major(x.indices, [Index.of(int(n)) for n in x.shape]) for x in accesses]
        steps = [offset.substitute(place).stride(run) for offset in offsets]
        if outer.extent.terms or steps != [x.strides[-1] * length for x in accesses]:
            return
        stage.fuse(stage.split(outer, period)[1] if period < extent else outer, inner)
        summary = summarize(graph_of(schedule), state, sizes)


def _loop_like(schedule: Schedule, summary: Summary, read: Access, sizes: Sizes) -> bool:
    """Split and fuse a stage's loops until they index the reduction that it reads one to one.

    Returns whether any loop had to change.
    """
    state, stage = summary.stage, schedule[summary.stage.op]
    axes = dict(zip(summary.variables, summary.axes, strict=True))
    # A period shows in a remainder, or in a quotient that picks a block which is read whole.
    if factors := periods([read], axes, with_quotients=bool(read.spread.any())):
        for axis, factor in factors.items():
            stage.split(axis, factor)
        summary = summarize(graph_of(schedule), state, sizes)
        read = next(access for access in summary.accesses if access.source is read.source)
        axes = dict(zip(summary.variables, summary.axes, strict=True))
    for index in read.indices:
        if digits := _digits(index, axes):
            loops, parts = stage.leaf_iter_vars, set(digits)
            last = max(n for n, loop in enumerate(loops) if loop in parts)
            stage.reorder(*(loop for loop in loops[:last] if loop not in parts), *digits)
            axes = {var: axis for var, axis in axes.items() if axis not in parts}
            stage.fuse(*digits)
    return bool(state.relations)


def _digits(index: Index, axes: dict[Var, Axis]) -> list[Axis]:
    """The loops, outermost first, if the index is what several of them would fuse into."""
    terms = sorted(index.terms.items(), key=lambda term: -term[1])
    digits = [(axes[x], k) for x, k in terms if isinstance(x, Var) and x in axes and x.high > 0]
    if index.constant or len(digits) < 2 or digits[-1][1] != 1:
        return []
    is_dense = all(x.extent * j == Index.of(k) for (_, k), (x, j) in itertools.pairwise(digits))
    return [axis for axis, _ in digits] if is_dense else []


def is_untouched(stage: StageState, but_for_layout: bool = False) -> bool:
    """Whether no step, by hand or by rule, has changed the stage."""
    if stage.relations or stage.attachment or stage.inlined or stage.alignments:
        return False
    pairs = zip(stage.loops, stage.plain_loops, strict=True)
    is_plain = all(loop is declared and not stage.use_of(loop) for loop, declared in pairs)
    return is_plain and (but_for_layout or not stage.layout)


def _pinned(graph: Graph) -> set[StageState]:
    """The stages that the caller, a scan, an extern, a prefetch or data needs stored whole."""
    prefetched = {graph.producer(x.tensor) for stage in graph.stages for x in stage.prefetches}
    irregular = {stage for stage in graph.stages if irregularity(stage.op)}
    return prefetched | irregular | {x for x in graph.stages if x.is_output or x.stored_for}
