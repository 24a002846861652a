"""A layer as a task of the tuner, in each choice of formats.

A layer is declared again on placeholders, so that it is a workload like any user's. Identical
layers then have the same key, and share their estimates, records and code. They differ only in
their constants, which are passed to the code. ResNet-50 has more than 50 layers, but about half as
many kernels.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import cast

from targets import cache
from targets.compilation import Compilation
from targets.target import parse_target
from te.arith import Var
from te.lang.declare import placeholder
from te.lang.dtypes import Array
from te.lang.formats import LINEAR
from te.lang.profiles import Profile
from te.lang.tensor import ConstantOp, ExternOp, Tensor
from te.operator.graph import applications
from te.operator.negotiation import unsuitable_algorithms
from te.operator.realize import with_tactics
from te.ops.base import BuiltIn
from tuner.lookup import Lookup
from tuner.network.buckets import Bucket, buckets_of
from tuner.network.formats import Formats
from tuner.network.graph import fusion
from tuner.network.graph.integers import integer_conv
from tuner.network.program import PortableCode
from tuner.options import Options
from tuner.records.database import Database
from tuner.task import Task
from tuner.variants import Variant
from tuner.workload import Workload


class DeclaredLayer:
    """A layer on placeholders. `tensors` has the graph's own for each argument of the workload."""

    def __init__(self, layer: fusion.FusedLayer, profile: Profile) -> None:
        self.layer = layer
        workload, old_ones = _on_placeholders(layer)
        self.profile = Profile({var: profile[var] for var in workload.size_variables})
        self._workload: Workload | None = workload.at(self.profile.opt)
        self.tensors = [old_ones[tensor] for tensor in workload.args]
        self.inputs = self.tensors[: len(workload.inputs)]
        self._constants = [old_ones.get(tensor, tensor) for tensor in workload.constants]
        self.is_general = self.key is not self and not any(
            isinstance(x.op, _Watched) and x.op.was_read for x in old_ones
        )
        """Whether its formulas and its key would be the same with other constants."""

    def repeated_as(self, layer: fusion.FusedLayer) -> DeclaredLayer:
        """Another layer with the same `wiring`, if this one `is_general`."""
        own, repeat = dict(zip(_tensors(self.layer), _tensors(layer), strict=True)), copy.copy(self)
        repeat.layer, repeat._workload = layer, None
        repeat.tensors, repeat.inputs, repeat._constants = (
            [own.get(x, x) for x in old] for old in (self.tensors, self.inputs, self._constants)
        )
        return repeat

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
            return [cast(ConstantOp, x.op).value for x in self._constants]
        tactics = [(choice.tactic, choice.formats) for choice in variant.stored.choices]
        return Workload(with_tactics(self.workload.outputs, tactics)).constant_values

    def sizes(self, other: Workload) -> dict[Var, Var]:
        """Its own for each size of what may be another, identical layer."""
        return dict(zip(other.size_variables, self.profile, strict=True))


def wiring(layer: fusion.FusedLayer) -> Hashable:
    """Equal for layers that apply the same operators in the same way, to tensors that are alike."""
    operators = [x.operator.identity for x in layer.nodes if isinstance(x.operator, BuiltIn)]
    if len(operators) < len(layer.nodes):
        return layer
    numbers = {x: n for n, x in enumerate(_tensors(layer))}
    kinds = [(x.extents, x.dtype, isinstance(x.op, ConstantOp)) for x in numbers]
    lists = [layer.inputs, layer.outputs, *(node.inputs for node in layer.nodes)]
    return *operators, *kinds, *(tuple(map(numbers.get, x)) for x in lists)


def _tensors(layer: fusion.FusedLayer) -> list[Tensor]:
    return list(dict.fromkeys(x for node in layer.nodes for x in (*node.inputs, *node.outputs)))


class _Watched(ConstantOp):
    """A constant that tells whether a declaration has depended on its values."""

    was_read = False

    def __init__(self, constant: Tensor) -> None:
        self.name, self._value = constant.op.name, cast(ConstantOp, constant.op).value
        self.outputs = (Tensor(self, constant.extents, constant.dtype, constant.name),)

    @property
    def value(self) -> Array:  # type: ignore[override]
        self.was_read = True
        return self._value


def _on_placeholders(layer: fusion.FusedLayer) -> tuple[Workload, dict[Tensor, Tensor]]:
    """Also the graph's tensor for each of the new ones."""
    new = {x: placeholder(x.shape, x.dtype, x.name) for x in layer.inputs}
    constants = (x for node in layer.nodes for x in node.inputs if isinstance(x.op, ConstantOp))
    new |= {x: _Watched(x).output(0) for x in constants}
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
        self.lookup = Lookup(self, database, self._compile)

    @property
    def estimate(self) -> float:
        """The seconds of its default."""
        return self.variants[0].default_seconds

    def _compile(self, variant: Variant, trace: str) -> Compilation:
        """A layer needs nothing of its loops but their code, so the cache can spare lowering."""
        workload, device = variant.workload, self.device
        schedule = workload.replay(trace)
        compiled = partial(device.compile, schedule, workload.args)
        if not device.code_key or any(isinstance(x, ExternOp) for x in workload.operations):
            return compiled()
        key = workload.description["computation"], trace, device, device.code_key
        portable = cache.remembered("code", key, lambda: PortableCode.of(compiled(), workload))
        return portable.compilation(schedule, workload)
