"""A layer as a task of the tuner, in each choice of formats.

A layer is declared again on placeholders, so that it is a workload like any user's. Identical
layers then have the same key, and share their estimates, records and code. They differ only in
their constants, which are passed to the code. ResNet-50 has more than 50 layers, but about half as
many kernels.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

from targets.compilation import Compilation
from targets.target import parse_target
from te.arith import Var
from te.errors import FormatsRefused
from te.lang.declare import placeholder
from te.lang.dtypes import Array
from te.lang.formats import LINEAR
from te.lang.profiles import Profile
from te.lang.tensor import Tensor
from te.operator.graph import applications
from te.operator.negotiation import unsuitable_algorithms
from te.operator.realize import with_tactics
from tuner.errors import TuningError
from tuner.lookup import Lookup
from tuner.network.buckets import Bucket, buckets_of
from tuner.network.formats import Formats
from tuner.network.graph import fusion
from tuner.network.graph.integers import integer_conv
from tuner.options import Options
from tuner.records.database import Database
from tuner.task import Task
from tuner.variants import Variant
from tuner.workload import Workload

# With more choices than this, a layer's inputs share a format, and so do its outputs.
_MOST_CHOICES = 4
# Between two formats of one layer, estimates are often off by this factor. Leaving a format that is
# on record gives up what its search has found, so an estimate must be ahead by more than its error.
_ESTIMATE_ERROR = 1.4


class DeclaredLayer:
    """A layer on placeholders. `tensors` has the graph's own for each argument of the workload."""

    def __init__(self, layer: fusion.FusedLayer, profile: Profile) -> None:
        self.layer = layer
        workload, old_ones = _on_placeholders(layer)
        self.profile = Profile({var: profile[var] for var in workload.size_variables})
        self._workload: Workload | None = workload.at(self.profile.opt)
        self._values = workload.constant_values
        self.tensors = [old_ones[tensor] for tensor in workload.args]
        self.inputs = self.tensors[: len(workload.inputs)]

    @property
    def workload(self) -> Workload:
        return self._workload or _on_placeholders(self.layer)[0]

    def forget_formulas(self) -> None:
        """Most of a deep network's layers repeat earlier ones, whose formulas serve for all."""
        self._workload = None

    @cached_property
    def key(self) -> Hashable:
        """Equal for layers that can share their code. An external kernel is part of that."""
        if any(fusion.kind_of(node) is fusion.Kind.OPAQUE for node in self.layer.nodes):
            return self
        names = tuple(node.operator and node.name for node in self.layer.nodes)
        unsuitable = tuple(map(unsuitable_algorithms, applications(self.workload.outputs)))
        promises = tuple(node["sum_bits"] for node in self.layer.nodes if node.is_a(integer_conv))
        return self.workload.key, tuple(self.profile.values()), names, unsuitable, promises

    @cached_property
    def buckets(self) -> list[Bucket]:
        """An operator with rules of its own is configured for the profile as it was given."""
        return [] if self.key is self else buckets_of(self.workload, self.profile)

    def constants(self, variant: Variant) -> Sequence[Array]:
        """Its own values, for the variant of what may be another, identical layer."""
        if self._workload and variant.declared.outputs == self._workload.outputs:
            return variant.workload.constant_values
        if variant.is_as_declared:
            return self._values
        tactics = [(choice.tactic, choice.formats) for choice in variant.stored.choices]
        return Workload(with_tactics(self.workload.outputs, tactics)).constant_values

    def sizes(self, other: Workload) -> dict[Var, Var]:
        """Its own for each size of what may be another, identical layer."""
        return dict(zip(other.size_variables, self.profile, strict=True))


def _on_placeholders(layer: fusion.FusedLayer) -> tuple[Workload, dict[Tensor, Tensor]]:
    """Also the graph's tensor for each of the new ones."""
    new = {x: placeholder(x.shape, x.dtype, x.name) for x in layer.inputs}
    for node in layer.nodes:
        new |= node.redeclared(new)
    return Workload([new[x] for x in layer.outputs]), {x: old for old, x in new.items()}


class LayerTask(Task):
    """A layer with a format for each argument. Not every layer can have every one.

    It is scheduled at the opt of its `bucket`, or else of the layer's profile.
    """

    def __init__(
        self,
        layer: DeclaredLayer,
        formats: Formats,
        options: Options,
        database: Database,
        bucket: Bucket | None = None,
    ) -> None:
        pairs = zip(layer.workload.args, formats, strict=True)
        wanted = {tensor: (name,) for tensor, name in pairs if name != LINEAR}
        # Reformats are the planner's to make, but for an operator with rules of its own.
        options = replace(options, formats=wanted, direct_io=layer.key is not layer)
        profile = bucket.within(layer.profile) if bucket else layer.profile
        super().__init__(layer.workload, options, parse_target(options.target), profile)
        self.new_variant = partial(self.new_variant, shares_constants=bool(layer.buckets))
        self.bucket = bucket or next(iter(layer.buckets), None)
        self.estimate = 0.0 if bucket else self.variants[0].rough_seconds
        self.lookup = Lookup(self, database, self._compile)

    def estimate_closely(self) -> None:
        self.estimate = self.variants[0].space.default_seconds()

    def _compile(self, variant: Variant, trace: str) -> Compilation:
        workload = variant.workload
        return self.device.compile(workload.replay(trace), workload.args)


class TaskCache:
    """The tasks of an engine's distinct layers, by their formats."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._tasks: dict[Hashable, dict[Formats, LayerTask | None]] = {}  # None if it is refused
        self._firsts: dict[Hashable, DeclaredLayer] = {}
        self._for_other_sizes: dict[LayerTask, list[LayerTask]] = {}

    def declare(self, layer: fusion.FusedLayer, profile: Profile) -> DeclaredLayer:
        declared = DeclaredLayer(layer, profile)
        if self._firsts.setdefault(declared.key, declared) is not declared:
            declared.forget_formulas()
        return declared

    def tasks(self, layer: DeclaredLayer) -> dict[Formats, LayerTask]:
        """Those that have been made so far."""
        return {formats: task for formats, task in self._tasks[layer.key].items() if task}

    def by_size(
        self, layer: DeclaredLayer, formats: Formats, database: Database
    ) -> list[LayerTask]:
        """A task for each of a layer's buckets, in formats that have been offered."""
        first, task = self._firsts[layer.key], self.tasks(layer)[formats]
        if task not in self._for_other_sizes:
            self._for_other_sizes[task] = [
                LayerTask(first, formats, self._options, database, x) for x in first.buckets[1:]
            ]
        return [task, *self._for_other_sizes[task]]

    def offer(
        self, layer: DeclaredLayer, allowed: Sequence[Sequence[str]], database: Database
    ) -> list[Formats]:
        """Make the tasks that are worth comparing, given each argument's allowed formats."""
        first = self._firsts[layer.key]
        tasks, refusal = self._tasks.setdefault(layer.key, {}), None
        wanted = _choices(allowed, len(layer.inputs))
        for formats in (formats for formats in wanted if formats not in tasks):
            try:
                tasks[formats] = LayerTask(first, formats, self._options, database)
            except (TuningError, FormatsRefused) as error:
                tasks[formats], refusal = None, error
        if not (offered := [formats for formats in wanted if tasks[formats]]):
            raise refusal or TuningError(f"'{layer.layer.outputs[0].name}' suits no format")
        return offered

    def seconds(self, layer: DeclaredLayer, offered: Sequence[Formats]) -> Mapping[Formats, float]:
        """Measured where on record. Estimates are scaled by what the defaults on record took.

        A trial's first time is in step with its default's, whereas a finalist's came later.
        """
        tasks = self.tasks(layer)
        estimates = {formats: x.estimate for formats, x in tasks.items()}
        winners = {formats: x.lookup.winner for formats, x in tasks.items() if x.lookup.winner}
        ratios = [
            default / estimates[formats]
            for formats, winner in winners.items()
            if (default := winner.trials[0].seconds) and estimates[formats]
        ]
        scale = math.prod(ratios) ** (1 / len(ratios)) * _ESTIMATE_ERROR if ratios else 1
        return {
            x: (x in winners and winners[x].best.seconds) or estimates[x] * scale for x in offered
        }


def _choices(allowed: Sequence[Sequence[str]], input_count: int) -> list[Formats]:
    """Row-major comes first, and wins a tie."""
    if math.prod(map(len, allowed)) <= _MOST_CHOICES:
        return list(itertools.product(*allowed))
    names = dict.fromkeys(itertools.chain(*allowed))
    alike = (
        tuple(
            name if (name := pair[n >= input_count]) in own else own[0]
            for n, own in enumerate(allowed)
        )
        for pair in itertools.product(names, repeat=2)
    )
    return list(dict.fromkeys(alike))
