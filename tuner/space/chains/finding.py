"""Where the chains are: each leads from a large tensor to the stage in which it has shrunk."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from schedules.state import StageState
from te.lang.irregular import irregularity
from te.lang.shapes import Sizes
from te.lang.tensor import ComputeOp
from tuner.space.chains.sources import MOST_STAGES, Sources, readers_in, stage_bytes
from tuner.space.fusion import Group

_MULTIPLE_OF_REST = 2


class Chain(NamedTuple):
    """By the positions of stages: where it ends, and the largest tensor that it spares storing."""

    last: int
    spared: int
    spared_bytes: float
    outside_bytes: float  # that it reads and writes, fused or not


def always_pays(spared_bytes: float, outside_bytes: float, cache_bytes: float) -> bool:
    """Whether the spared tensor would fill a core's cache, and dwarfs the rest of the data."""
    return spared_bytes >= max(cache_bytes, outside_bytes * _MULTIPLE_OF_REST)


def has_shrunk(size: float, spared: float) -> bool:
    """Whether a tensor is small enough, beside the one that is spared, to end the chain."""
    return 2 * size <= spared


def find_chains(
    groups: Sequence[Group], movable: Collection[int], sizes: Sizes, least_bytes: float
) -> list[Chain]:
    """Chains with no stage in common, for the large tensors that these groups would store whole."""
    chains, taken = [], set[StageState]()
    for group in sorted(groups, key=lambda x: -stage_bytes(x.epilogue.stage, sizes)):
        large, size = group.epilogue.stage, stage_bytes(group.epilogue.stage, sizes)
        if large in taken or large.position not in movable or size < max(least_bytes, 1):
            continue
        if not (last := _end(large, groups, movable, sizes)) or last in taken:
            continue
        sources = Sources(group.graph, last, movable, sizes)
        if large not in sources.producers or not (axes := sources.row_axes(large)):
            continue
        members = [last, *sources.members([sources.box(axes, rows=1)])]
        if large in members and taken.isdisjoint(members):
            taken.update(members)
            inputs = {x.source for x in sources.reads(members)}.difference(members)
            outside = sum(stage_bytes(x, sizes) for x in (last, *inputs))
            chains.append(Chain(last.position, large.position, size, outside))
    return chains


def _end(
    large: StageState, groups: Sequence[Group], movable: Collection[int], sizes: Sizes
) -> StageState | None:
    """Of the stages that all uses of a tensor lead to, the first small one, or else the last.

    Those are its post-dominators: walking forwards, each is at some time all that is pending.
    """
    graph = groups[0].graph
    readers, pending, last = readers_in(graph), {large}, None
    epilogues = {x.anchor.stage: x.epilogue.stage for x in groups if not x.epilogue.stage.relations}
    for count, stage in enumerate(x for x in graph.in_order() if x in pending):
        if count > MOST_STAGES or not isinstance(stage.op, ComputeOp) or irregularity(stage.op):
            break
        if pending == {stage} and stage is not large and not stage.inlined:
            last = stage
            if has_shrunk(stage_bytes(stage, sizes), stage_bytes(large, sizes)):
                last = epilogues.get(stage, stage)
                break
        if not (stage.inlined or stage.position in movable):
            break
        pending.remove(stage)
        pending.update(readers[stage])
    if last is None or last.is_update or any(map(last.use_of, last.loops)):
        return None
    return last if any(x.stage is last for group in groups for x in group.members) else None
