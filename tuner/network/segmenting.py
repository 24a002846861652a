"""Compiling a model that has control flow: each of its segments as a model of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import cast

from te.lang.formats import LINEAR
from te.lang.profiles import Profile
from te.lang.shapes import size_variables
from te.lang.tensor import Tensor
from tuner.network.engine import Engine
from tuner.network.flow.segments import Segment, cut
from tuner.network.flow.steps import Block
from tuner.network.model import Model
from tuner.network.program import EngineProgram
from tuner.network.segmented import SegmentedProgram, typical_seconds
from tuner.network.storage import Contents
from tuner.network.tune import shares

# How often a loop is taken to run its body, when the time for tuning is shared out.
_TRIPS = 16


def compile_segments(
    model: Model, target: str, seconds: float, compile_one: Callable[[Model, float], Contents]
) -> Contents:
    """`compile_one` takes a model without control flow, and the seconds to tune it for."""
    profiles = _restricted(model.profiles, model.declared)
    for profile, whole in zip(profiles, model.profiles, strict=True):
        profile.relations = whole.relations
    block, segments = cut(Block([*model.inputs, *profiles[0]], model.steps, model.outputs))
    models = [_model_of(segment, model) for segment in segments]
    compiled = [compile_one(x, 0) for x in models]
    if seconds:
        times = {n: runs * sum(typical_seconds(Engine(*compiled[n]))) for n, runs in _runs(block)}
        for n, share in shares(times, seconds).items():
            compiled[n] = compile_one(models[n], share)
    programs = [
        SegmentedProgram(
            block, [(x.interface, cast(EngineProgram, x.programs[n])) for x in compiled], profile
        )
        for n, profile in enumerate(profiles)
    ]
    formats = [LINEAR if LINEAR in allowed else allowed[0] for allowed in model.formats]
    rewrites = [rewrite for x in compiled for rewrite in x.rewrites]
    return Contents(model.interface(formats, Engine.run), programs, rewrites, target, model.state)


def _model_of(segment: Segment, whole: Model) -> Model:
    inputs, outputs = segment
    names = [x.name for x in outputs]
    formats: list[tuple[str, ...]] = [(LINEAR,)] * (len(inputs) + len(outputs))
    return Model(inputs, outputs, names, formats, _restricted(whole.profiles, inputs), set(), {})


def _restricted(profiles: Sequence[Profile], inputs: Sequence[Tensor]) -> list[Profile]:
    sizes = size_variables(x.op for x in inputs)
    return [Profile({var: profile[var] for var in sizes}) for profile in profiles]


def _runs(block: Block, times: int = 1) -> Iterator[tuple[int, int]]:
    """The number of each segment, and how often it is taken to run."""
    for step in block.steps:
        if step.kind == "segment":
            yield step.attributes["number"], times
        for inner in step.blocks:
            yield from _runs(inner, times * (_TRIPS if step.kind == "loop" else 1))
