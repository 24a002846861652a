"""The rules that read the graph: what is inlined, and which stages share a loop nest.

A group is one nest. Its head is stored whole. If the head only post-processes a reduction, that
reduction is fused in as the group's core; otherwise the head is its own core. Feeders are what the
group may compute along the way, a tile at a time: producers that only it reads, and packed copies
of its other inputs.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from schedules import Schedule
from schedules.schedule import graph_of
from schedules.state import Graph, StageState
from te.expr import Call, nodes
from te.shapes import Sizes
from te.tensor import ComputeOp, Tensor
from tuner.space.summary import NO_AXIS, Access, Summary, summarize

FEEDER_VECTORS = 4  # the registers of a feeder that is a reduction

_MAX_FEEDERS = 8
# A reduction to fewer elements than this per thread is first cut into partial results.
_FEW_ELEMENTS = 4
_REDUCTION_WORTH_THREADS, _FEEDER_WORTH_THREADS = 1 << 16, 1 << 14


@dataclass(eq=False)
class Feeder:
    """`use` covers all that the group reads of it, against the core's axes."""

    use: Access
    summary: Summary | None  # None for a copy
    users: list[Feeder] = field(default_factory=list)  # the feeders that read it
    core_reads: bool = False
    read_after_reducing: bool = False
    is_constant: bool = False

    @property
    def sources(self) -> list[Access]:
        """Its own reads, against its own axes."""
        return self.summary.step.accesses if self.summary else []

    @property
    def instructions(self) -> float:
        return self.summary.step.instructions if self.summary else 0

    @property
    def terms(self) -> float:
        return math.prod(self.summary.extents[self.summary.spatial :]) if self.summary else 1

    @property
    def is_worth_threads(self) -> bool:
        work: float = self.use.shape.prod() * self.terms
        return work >= _FEEDER_WORTH_THREADS and not self.is_constant

    @property
    def vector_axis(self) -> int:
        """The axis of its own along which it is vectorized, unless it is blocked."""
        if (summary := self.summary) and summary.has_plain_reducer:
            for n in reversed(range(summary.spatial, len(summary.axes))):
                if summary.extents[n] >= 8 and any(x.strides[n] == 1 for x in self.sources):
                    return n
        return max((d for d, extent in enumerate(self.use.shape) if extent > 1), default=NO_AXIS)


@dataclass(eq=False)
class Group:
    head: Summary
    core: Summary
    feeders: list[Feeder] = field(default_factory=list)  # consumers first

    def feeder_of(self, tensor: Tensor) -> Feeder | None:
        return next((x for x in self.feeders if tensor in x.use.source.outputs), None)


def inline_and_factor(schedule: Schedule, sizes: Sizes, threads: int) -> None:
    """The steps that every candidate starts with."""
    graph = graph_of(schedule)
    evaluations: Counter[StageState] = Counter()
    pinned = _pinned(graph)
    for stage in reversed(graph.in_order()):
        if not isinstance(stage.op, ComputeOp):
            continue
        op = stage.op
        elements = math.prod(axis.extent.at(sizes) for axis in op.axis)
        terms = math.prod(axis.extent.at(sizes) for axis in op.reduce_axis)
        if is_untouched(stage) and stage not in pinned and op.reduction is None:
            is_view = not any(isinstance(x, Call) and x.reads_data for x in nodes(op.body))
            if evaluations[stage] <= elements or (is_view and evaluations[stage] <= 2 * elements):
                schedule[op].compute_inline()
        each = evaluations[stage] if stage.inlined else elements * terms
        for read in op.reads:
            evaluations[graph.producer(read.tensor)] += each
        narrow = elements < _FEW_ELEMENTS * threads and elements * terms >= _REDUCTION_WORTH_THREADS
        if narrow and threads > 1 and op.reduce_axis and is_untouched(stage):
            # Cutting the first axis keeps the terms in order.
            axis = next(x for x in op.reduce_axis if x.extent.at(sizes) > 1)
            parts, _ = schedule[op].split(axis, nparts=_FEW_ELEMENTS * threads)
            schedule.rfactor(stage.outputs[0], parts)


def form_groups(graph: Graph, sizes: Sizes) -> list[Group]:
    """Consumers first. Stages that run at build or were attached by hand are left as they are."""
    constant = graph.constant_stages([x for stage in graph.outputs for x in stage.outputs])
    pinned = _pinned(graph)
    groups: list[Group] = []
    readers: dict[StageState, list[tuple[Group | None, Summary]]] = defaultdict(list)
    for stage in reversed(graph.in_order()):
        if not isinstance(stage.op, ComputeOp) or stage.inlined or stage in constant:
            continue
        summary, group = summarize(graph, stage, sizes), None
        if not stage.attachment:
            hosts = {host for host, _ in readers[stage]}
            is_free = len(hosts) == 1 and is_untouched(stage) and stage not in pinned
            group = hosts.pop() if is_free else None
            if group is None or not _join(group, summary, [reader for _, reader in readers[stage]]):
                groups.append(group := Group(summary, summary))
        for access in summary.accesses:
            readers[access.source].append((group, summary))
    for group in groups:
        _add_copies(group, constant)
    return groups


def is_untouched(stage: StageState) -> bool:
    if stage.relations or stage.layout or stage.attachment or stage.inlined or stage.alignments:
        return False
    pairs = zip(stage.loops, stage.op.axis + stage.op.reduce_axis, strict=True)
    return all(loop is declared and not stage.use_of(loop) for loop, declared in pairs)


def _pinned(graph: Graph) -> set[StageState]:
    """The stages that the caller, a scan, an extern or a prefetch needs to be stored whole."""
    prefetched = {graph.producer(x.tensor) for stage in graph.stages for x in stage.prefetches}
    return prefetched | {stage for stage in graph.stages if stage.is_output or stage.stored_for}


def _only_post_processes(head: Summary, reduction: Summary) -> bool:
    """Whether each element of `head` reads just the same element of `reduction`."""
    if head.reduces or not reduction.reduces or not is_untouched(head.stage):
        return False
    reads = [access for access in head.accesses if access.source is reduction.stage]
    same_shape = [x.extent for x in head.axes] == [x.extent for x in reduction.stage.op.axis]
    return same_shape and all(x.exact == tuple(range(head.spatial)) and x.count == 1 for x in reads)


def _join(group: Group, producer: Summary, readers: list[Summary]) -> bool:
    """Add a stage that only this group reads, unless it deserves a nest of its own."""
    outputs, head = producer.stage.outputs, group.head
    if head.stage.intrinsic:  # moving its inputs could break the match
        return False
    if group.core is head and set(readers) == {head} and _only_post_processes(head, producer):
        group.core = producer
        group.feeders = [_widened(feeder, len(producer.axes)) for feeder in group.feeders]
        return True
    is_heavy = any(_is_reused(access, producer) for access in producer.step.accesses)
    if is_heavy or len(group.feeders) >= _MAX_FEEDERS:
        return False
    feeder, uses = Feeder(producer.store, producer), []
    for reader in dict.fromkeys(readers):
        user = next((x for x in group.feeders if x.summary is reader), None)
        for work in (reader.step, reader.finish):
            for access in work.accesses:
                if access.tensor not in outputs:
                    continue
                uses.append(through(user, access) if user else over(access, len(group.core.axes)))
                in_step = reader is group.core and work is reader.step
                feeder.core_reads |= in_step
                feeder.read_after_reducing |= user.read_after_reducing if user else not in_step
        feeder.users += [user] if user else []
    feeder.use = _union(uses)
    group.feeders.append(feeder)
    return True


def _add_copies(group: Group, constant: set[StageState]) -> None:
    core = group.core
    if not core.reduces or core.stage.intrinsic:
        return
    direct = Counter(read.tensor for read in core.stage.formula.reads)
    for access in core.step.accesses:
        source, is_constant = access.source, access.source in constant
        reads = sum(other.tensor is access.tensor for other in core.accesses)
        is_plain = not (source.layout or source.attachment or group.feeder_of(access.tensor))
        may_pay = is_constant or _is_reused(access, core)
        in_reduction = access.depends[core.spatial :].any()
        if reads == direct[access.tensor] == 1 and is_plain and in_reduction and may_pay:
            group.feeders.append(Feeder(access, None, core_reads=True, is_constant=is_constant))


def _is_reused(access: Access, stage: Summary) -> bool:
    """Whether different elements of a reduction read the same terms, as in a matrix product."""
    spatial, reduced = np.split(access.depends, [stage.spatial])
    return bool(reduced.any() and (~spatial & (stage.extents[: stage.spatial] > 1)).any())


def over(access: Access, axes: int) -> Access:
    """An access of the head, against the axes of a core that has reduce axes too."""
    extra = axes - len(access.strides)
    return replace(
        access,
        slopes=np.pad(access.slopes, ((0, 0), (0, extra))),
        strides=np.pad(access.strides, (0, extra)),
    )


def _widened(feeder: Feeder, axes: int) -> Feeder:
    """A feeder of a head that has just got a core."""
    feeder.use = over(feeder.use, axes)
    feeder.core_reads, feeder.read_after_reducing = False, True
    return feeder


def through(user: Feeder, access: Access) -> Access:
    """An access that a feeder makes, against the core's axes."""
    assert user.summary is not None
    spatial, outer = user.summary.spatial, user.use
    terms = user.summary.extents[spatial:]
    direct, reduced = access.slopes[:, :spatial], access.slopes[:, spatial:]
    steps = np.minimum(access.strides[:spatial], 2.0**62) @ outer.slopes
    return replace(
        access,
        slopes=direct @ outer.slopes,
        spread=access.spread + direct @ outer.spread + reduced @ (terms - 1),
        strides=np.where(steps % 1 == 0, steps, np.inf),
        exact=(None,) * len(access.exact),
    )


def _union(uses: list[Access]) -> Access:
    first = uses[0]
    alike = np.all([(use.slopes == first.slopes).all(axis=1) for use in uses], axis=0)
    return replace(
        first,
        slopes=first.slopes * alike[:, None],
        spread=np.where(alike, np.max([use.spread for use in uses], axis=0), first.shape - 1),
        exact=first.exact if len(uses) == 1 else (None,) * len(first.exact),
    )
