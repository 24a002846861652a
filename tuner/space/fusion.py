"""Fusion: which stages share a loop nest.

A group is one nest, and has three roles:

- The anchor is the stage whose loops the nest is built around, usually a reduction.
- The epilogue post-processes the anchor's results while they are in registers or in a cache, and is
  stored whole. Where there is nothing to post-process, the anchor is its own epilogue.
- Producers are what the nest may compute on the way, a tile at a time: stages that only this group
  reads, and packed copies of its other inputs. A sketch's knobs say where each one goes.

A convolution with padding and a ReLU is one group:

    P[y, x, c] = X[y - 1, x - 1, c], or 0 outside it            a producer
    a packed copy of W                                          a producer
    S[y, x, f] = sum(P[y + r, x + s, c] * W[r, s, c, f])        the anchor
    Y[y, x, f] = max(S[y, x, f], 0)                             the epilogue

Stages are visited from the outputs back. One that a single group reads joins it, as the anchor if
it can and otherwise as a producer. A reduction with reuse of its own, such as a matrix product,
is never a producer. Ansor's rule "multi-level tiling with fusion" joins an anchor and its epilogue
in the same way.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from schedules.state import Graph, StageState
from targets.llvm.shuffles import QUAD
from te.lang.dtypes import Array
from te.lang.expr import Axis
from te.lang.irregular import Irregularity, irregularity
from te.lang.shapes import Sizes
from te.lang.tensor import ComputeOp
from tuner.space.analysis import NO_AXIS, Access, Blocks, Summary, constant_stages, summarize

PRODUCER_VECTORS = 4  # the accumulators of a producer that is a vectorized reduction

_MAX_PRODUCERS = 16
_MOST_TAPS = 128
_PRODUCER_WORTH_THREADS = 1 << 14


@dataclass(eq=False)
class Producer:
    """A stage or a copy that a group may compute along the way.

    `use` covers all that the group reads of it, against the anchor's axes.
    """

    use: Access
    summary: Summary | None  # None for a copy
    is_constant: bool = False  # a copy that is made once, at build
    users: list[Producer] = field(default_factory=list)  # the producers that read it
    anchor_reads: bool = False  # in each term of its reduction
    read_after_reducing: bool = False
    seconds_alone: float = 0  # as a nest of its own, where the policy has those scheduled

    @property
    def sources(self) -> list[Access]:
        """Its own reads, against its own axes."""
        return self.summary.step.accesses if self.summary else []

    @property
    def instructions(self) -> float:
        return self.summary.step.instructions if self.summary else 0

    @property
    def terms(self) -> float:
        return self.summary.terms if self.summary else 1

    @property
    def reduces(self) -> bool:
        return self.summary is not None and self.summary.reduces

    @property
    def unpacks(self) -> bool:
        """Whether it widens narrow constants, its parts."""
        return self.summary is not None and self.summary.stage.unpacking_periods is not None

    @cached_property
    def indirect_reads(self) -> list[Access]:
        """Its `sources`, against the anchor's axes."""
        return [through(self, x) for x in self.sources]

    @property
    def constants(self) -> list[Access]:
        """What it is a copy of, or the parts that it unpacks, against the anchor's axes."""
        if self.unpacks:
            return self.indirect_reads
        return [self.use] if self.is_constant else []

    @property
    def own_periods(self) -> Sequence[int]:
        """Per dimension: the elements that it unpacks from one word."""
        periods = self.summary and self.summary.stage.unpacking_periods
        return periods or [1] * len(self.use.shape)

    @property
    def periods(self) -> Array:
        """The same, per axis of the anchor."""
        steps = np.array(self.own_periods)[:, None] * (self.use.slopes == 1)
        return np.asarray(steps.max(axis=0, initial=1))

    @property
    def is_worth_threads(self) -> bool:
        work: float = self.use.shape.prod() * self.terms
        return work >= _PRODUCER_WORTH_THREADS and not self.is_constant

    @cached_property
    def vector_axis(self) -> int:
        """The axis of its own along which it is vectorized, unless it is blocked."""
        if (summary := self.summary) and summary.interleaves:
            for n in reversed(range(summary.spatial, len(summary.axes))):
                if summary.extents[n] >= 8 and any(x.strides[n] == 1 for x in self.sources):
                    return n
        long = np.flatnonzero((self.use.shape > 1) & ~self.is_selector)
        return int(long.max(initial=NO_AXIS))

    def transposed_runs(self, lanes: int) -> list[int]:
        """The dimensions of a copy to unroll, so that its vectors are transposed and not gathered.

        Those lie along the anchor's axis `lanes`. There are none if they are nearly contiguous.
        It is one that quads divide, or else the few short ones of a window.
        """
        use = self.use
        if self.summary or self.is_constant or not QUAD < use.strides[lanes] < np.inf:
            return []
        by_stride = {
            use.strides[n]: d for d, n in enumerate(use.exact) if n is not None and use.shape[d] > 1
        }
        runs, length = list[int](), 1
        while length < QUAD and (d := by_stride.get(length)) is not None:
            runs, length = [d, *runs], length * int(use.shape[d])
        is_divided = len(runs) == 1 and length % QUAD == 0
        return runs if is_divided or QUAD <= length <= QUAD**2 else []

    @property
    def is_selector(self) -> Array:
        """Per dimension."""
        rank = len(self.use.shape)
        return self.summary.is_selector[:rank] if self.summary else np.zeros(rank, bool)


@dataclass(eq=False)
class Group:
    """The stages of one loop nest. Nothing is derived from it until `form_groups` has finished."""

    graph: Graph
    constants: Set[StageState]  # the stages that run at build
    epilogue: Summary
    anchor: Summary
    producers: list[Producer] = field(default_factory=list)  # consumers first
    # If the two are fused: for each spatial axis of the anchor, that of the epilogue.
    partners: list[int | None] = field(default_factory=list)
    # Whether other kernels read its packed constants too, so that no knob may change their layout.
    shares_constants: bool = False

    @property
    def is_fused(self) -> bool:
        """Whether the epilogue is a stage of its own."""
        return self.anchor is not self.epilogue

    @property
    def members(self) -> list[Summary]:
        return [self.epilogue, self.anchor, *(x.summary for x in self.producers if x.summary)]

    @cached_property
    def is_whole(self) -> Array:
        """Per axis of the anchor: whether each element of the epilogue reads all of it."""
        partners = self.partners + [0] * (len(self.anchor.axes) - len(self.partners))
        return np.asarray(np.array([n is None for n in partners], bool) & (self.anchor.extents > 1))

    @property
    def results_per_sum(self) -> float:
        """Elements of the epilogue for each of the anchor: 4/16 in Winograd's F(2×2, 3×3)."""
        sums = self.anchor.extents[: self.anchor.spatial].prod()
        return float(self.epilogue.extents.prod() / sums) if self.is_whole.any() else 1

    @cached_property
    def store(self) -> Access:
        """The epilogue's, against the anchor's axes."""
        return self.from_epilogue(self.epilogue.store)

    @property
    def finishing_instructions(self) -> float:
        """What is done for each element of the anchor after its reduction."""
        of_epilogue = self.is_fused * self.epilogue.step.instructions * self.results_per_sum
        return self.anchor.finish.instructions + of_epilogue

    @cached_property
    def finishing_reads(self) -> list[Access]:
        """What those instructions read, against the anchor's axes."""
        reads = self.epilogue.step.accesses if self.is_fused else []
        others = (self.from_epilogue(x) for x in reads if x.source is not self.anchor.stage)
        return [*self.anchor.finish.accesses, *others]

    def take_anchor(self, anchor: Summary, partners: list[int | None]) -> None:
        self.anchor, self.partners = anchor, partners
        for producer in self.producers:
            producer.use = self.from_epilogue(producer.use)
            producer.anchor_reads, producer.read_after_reducing = False, True

    def from_epilogue(self, access: Access) -> Access:
        """An access of the epilogue, against the anchor's axes."""
        if not self.is_fused:
            return access
        slopes = np.zeros((len(access.shape), len(self.anchor.axes)))
        strides = np.zeros(len(self.anchor.axes))
        places = {n: k for k, n in enumerate(self.partners) if n is not None}
        for n, k in places.items():
            slopes[:, k], strides[k] = access.slopes[:, n], access.strides[n]
        alone = [n for n in range(len(self.epilogue.axes)) if n not in places]
        return replace(
            access,
            slopes=slopes,
            strides=strides,
            spread=access.spread + access.slopes[:, alone] @ (self.epilogue.extents[alone] - 1),
            exact=tuple(None if n is None else places.get(n) for n in access.exact),
        )

    def producer_of(self, access: Access) -> Producer | None:
        """A stage serves every access to its tensors, and a copy only the one that it is for."""
        serving = (
            x
            for x in self.producers
            if (x.use.source is access.source if x.summary else x.use is access)
        )
        return next(serving, None)

    def reader_of(self, access: Access) -> StageState | None:
        """The formula that makes all of an access, if only the anchor ever evaluates it."""
        owners = [self.anchor.stage]
        for owner in owners:
            if access.reads.issubset(owner.formula.reads):
                return owner
            for stage in dict.fromkeys(x for x in self.graph.inputs(owner) if x.inlined):
                if sum(stage in self.graph.inputs(x) for x in self.graph.stages) == 1:
                    owners.append(stage)
        return None


@dataclass(eq=False)
class IrregularGroup(Group):
    """A scatter or ragged rows, alone in its nest. About `terms` of its terms count in all.

    Its axes have three roles. In `H[b, I[b, k], j] += V[b, k, j]`, the second is *scattered*: data
    places each term along it. That place depends on b and k, which are *deciding*. j is *free*.
    """

    terms: float = 0

    @property
    def is_scattered(self) -> Array:
        """Per axis."""
        return self._moves(self._irregularity.places)

    @property
    def is_deciding(self) -> Array:
        return self._moves(self._irregularity.deciding) & ~self.is_scattered

    @property
    def _irregularity(self) -> Irregularity:
        found = irregularity(self.anchor.stage.op)
        assert found
        return found

    def _moves(self, declared: Collection[Axis]) -> Array:
        """Per axis, which may be one of a layout: whether it moves any of the formula's own."""
        op, own = self.anchor.stage.op, self.anchor.element
        moving = {
            var for x, at in zip(op.axis, own, strict=True) if x in declared for var in at.variables
        }
        return np.array([var in moving for var in self.anchor.variables], bool)


def form_groups(
    graph: Graph,
    sizes: Sizes,
    movable: set[int],
    fuses_selectors: bool,
    formed: Sequence[Group],
    blocks: Blocks,
) -> list[Group]:
    """Consumers first. Only the stages at the positions `movable` may join another's nest.

    Stages that run at build or were attached by hand are left as they are. Without
    `fuses_selectors`, a stage that has selectors has a nest to itself. The members of groups that
    are `formed` already are left out. In a chain, stages share a nest
    only within one loop over `blocks`.
    """
    constant, taken = constant_stages(graph), {x.stage for group in formed for x in group.members}
    groups: list[Group] = []
    readers: dict[StageState, list[tuple[Group | None, Summary]]] = defaultdict(list)
    for stage in reversed(graph.in_order()):
        if not isinstance(stage.op, ComputeOp) or stage.inlined or stage in constant:
            continue
        summary, group = summarize(graph, stage, sizes, blocks=blocks), None
        if found := irregularity(stage.op):  # its readers and its producers stay outside it
            if not stage.attachment and stage not in taken and not stage.relations:
                terms = found.terms(stage.formula, sizes)
                groups.append(IrregularGroup(graph, constant, summary, summary, terms=terms))
        elif not stage.attachment and stage not in taken:
            nests = {nest for nest, _ in readers[stage]}
            group = nests.pop() if len(nests) == 1 and stage.position in movable else None
            if group and stage.unpacking_periods is None:  # an unpacker goes with its reader
                group = group if _is_in_the_same_block(group.epilogue, summary) else None
            users = list(dict.fromkeys(reader for _, reader in readers[stage]))
            pair = summary, group.epilogue if group else summary
            if group and (fuses_selectors or not any(x.is_selector.any() for x in pair)):
                summary = _joined(group, summary, users, sizes, blocks)
            if not group or summary not in group.members:
                groups.append(group := Group(graph, constant, summary, summary))
        for access in summary.accesses:
            readers[access.source].append((group, summary))
    for group in groups:
        _add_copies(group)
    return groups


def _is_in_the_same_block(a: Summary, b: Summary) -> bool:
    return [id(x.point.axis) for x in a.block_loops] == [id(x.point.axis) for x in b.block_loops]


def _joined(
    group: Group, stage: Summary, readers: list[Summary], sizes: Sizes, blocks: Blocks
) -> Summary:
    """Make a stage the group's anchor or one of its producers, if it can be; give its summary."""
    if group.epilogue.stage.intrinsic:  # moving its inputs could break the match
        return stage
    pairs = _pairs(group.epilogue, stage) if readers == [group.anchor] == [group.epilogue] else None
    if pairs is None:
        _add_producer(group, stage, readers)
        return stage
    anchor = summarize(group.graph, stage.stage, sizes, list(pairs), blocks)
    group.take_anchor(anchor, list(pairs.values()))
    return anchor


def _pairs(epilogue: Summary, reduction: Summary) -> dict[Axis, int | None] | None:
    """If `epilogue` only post-processes `reduction`: its axis for each of the reduction's.

    There is none for an axis that it reads whole. Those come first, then the epilogue's order.
    """
    reads = [access for access in epilogue.accesses if access.source is reduction.stage]
    is_claimed = len(epilogue.axes) < len(epilogue.stage.loops) or epilogue.stage.alignments
    if epilogue.reduces or not reduction.reduces or is_claimed:
        return None
    if any(access.indices != reads[0].indices for access in reads):
        return None
    read, pairs = reads[0], dict[Axis, int | None]()
    for dimension, axis in enumerate(reduction.axes[: reduction.spatial]):
        n, spread = read.exact[dimension], read.spread[dimension]
        if n is not None and not spread and (epilogue.axes[n].extent - axis.extent).low >= 0:
            pairs[axis] = n
        elif axis.extent.value == spread + 1 and (not spread or epilogue.is_selector.any()):
            pairs[axis] = None
        else:
            return None
    paired = [n for n in pairs.values() if n is not None]
    moving = {n for n, axis in enumerate(epilogue.axes) if axis.extent.value != 1}
    if len(set(paired)) < len(paired) or not epilogue.is_selector[list(moving - set(paired))].all():
        return None
    return dict(sorted(pairs.items(), key=lambda pair: -1 if pair[1] is None else pair[1]))


def _add_producer(group: Group, stage: Summary, readers: list[Summary]) -> None:
    """Add a stage that only this group reads, unless it deserves a nest of its own."""
    is_heavy = any(stage.reuses(x) and not _are_taps(x, stage) for x in stage.step.accesses)
    is_heavy = is_heavy and not _weighs_rows_at_hand(group, stage)
    if is_heavy or _is_both_operands(group.anchor, stage) or len(group.producers) >= _MAX_PRODUCERS:
        return
    producer, uses = Producer(stage.store, stage), []
    for reader in readers:
        user = next((x for x in group.producers if x.summary is reader), None)
        for part in (reader.step, reader.finish):
            for access in (x for x in part.accesses if x.tensor in stage.stage.outputs):
                direct = group.from_epilogue(access) if reader is group.epilogue else access
                uses.append(through(user, access) if user else direct)
                in_step = reader is group.anchor and part is reader.step
                producer.anchor_reads |= in_step
                producer.read_after_reducing |= user.read_after_reducing if user else not in_step
        producer.users += [user] if user else []
    producer.use = bounding_box(uses)
    group.producers.append(producer)


def _add_copies(group: Group) -> None:
    """Offer a packed copy for each access of the reduction that is to a constant, or is reused."""
    anchor = group.anchor
    if not anchor.reduces or anchor.stage.intrinsic or isinstance(group, IrregularGroup):
        return
    accesses_of = Counter(read for access in anchor.accesses for read in access.reads)
    for access in anchor.step.accesses:
        source, is_constant = access.source, access.source in group.constants
        is_separate = all(accesses_of[read] == 1 for read in access.reads)
        # A copy can take over a format by its name. A constant's layout is as its owner wants it.
        layout = source.layout_of(access.tensor)
        is_laid_out = layout and (is_constant or not layout.format)
        is_plain = not (is_laid_out or source.attachment or group.producer_of(access))
        may_pay = is_constant or anchor.reuses(access)
        in_reduction = access.depends[anchor.spatial :].any()
        if is_separate and is_plain and in_reduction and may_pay and group.reader_of(access):
            group.producers.append(Producer(access, None, is_constant, anchor_reads=True))


def _is_both_operands(anchor: Summary, stage: Summary) -> bool:
    """As in `X @ X.T`, where a tile would need all of it. Stored whole, it can be packed twice."""
    reused = (x for x in anchor.step.accesses if x.source is stage.stage and anchor.reuses(x))
    return len({tuple(x.depends) for x in reused}) > 1


def _are_taps(access: Access, stage: Summary) -> bool:
    """Whether it is the few weights of a filter, which are the same for every element."""
    is_window = any((x.slopes > 0).sum(axis=1).max(initial=0) > 1 for x in stage.step.accesses)
    return is_window and stage.terms <= _MOST_TAPS and not access.depends[: stage.spatial].any()


def _weighs_rows_at_hand(group: Group, stage: Summary) -> bool:
    """Whether it is a product of a vector and of rows that the group reads anyway.

    A normalization's gradient has such sums. Apart, each would be one more pass over memory.
    """
    at_hand = {x.source for member in group.members for x in member.accesses} - {*group.constants}
    terms = (x for x in stage.step.accesses if x.depends[stage.spatial :].any())
    rows = [x for x in terms if x.depends[: stage.spatial].any()]
    return bool(rows) and all(x.source in at_hand and not stage.reuses(x) for x in rows)


def through(user: Producer, access: Access) -> Access:
    """An access that a producer makes, against the anchor's axes."""
    assert user.summary is not None
    spatial, outer = user.summary.spatial, user.use
    terms = user.summary.extents[spatial:]
    direct, reduced = access.slopes[:, :spatial], access.slopes[:, spatial:]
    steps = np.minimum(access.strides[:spatial], 2.0**62) @ outer.slopes
    return replace(
        access,
        slopes=direct @ outer.slopes,
        spread=access.spread + direct @ outer.spread + reduced @ (terms - 1),
        strides=np.where((steps % 1 == 0) & (steps < 2.0**56), steps, np.inf),
        exact=(None,) * len(access.exact),
        wraps=access.wraps or outer.wraps,
    )


def bounding_box(uses: list[Access]) -> Access:
    """One access that covers them all. Where they move differently, it takes a whole dimension."""
    first = uses[0]
    alike = np.all([(use.slopes == first.slopes).all(axis=1) for use in uses], axis=0)
    return replace(
        first,
        slopes=first.slopes * alike[:, None],
        spread=np.where(alike, np.max([use.spread for use in uses], axis=0), first.shape - 1),
        exact=first.exact if len(uses) == 1 else (None,) * len(first.exact),
        wraps=any(use.wraps for use in uses),
        is_words=any(use.is_words for use in uses),
    )
