"""From layers to a program: formats are planned, reformats inserted, and buffers numbered.

`formats` finds the plan with the least total time. This module puts the problem to it: the time of
each layer in each choice of formats (`prices`), and of each reformat. The caller's inputs and
outputs count as layers that take no time, and that accept only the formats that the caller has
allowed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

from schedules.schedule import Schedule, graph_of
from targets.parameter import stored_constants
from targets.target import parse_target
from te.arith import ONE, Index, product
from te.lang import dtypes
from te.lang.formats import LINEAR, stored_shape
from te.lang.indexing import as_extent
from te.lang.profiles import OPEN, Profile, nearest
from te.lang.shapes import Sizes
from te.lang.tensor import Tensor
from te.operator.graph import copy_of
from te.operator.report import Reformat
from tuner.network.ahead import work_ahead
from tuner.network.formats import Assignment, Demand, Formats, plan_formats
from tuner.network.graph import fusion
from tuner.network.graph.graph import Node
from tuner.network.guesses import CHANNELS_LAST
from tuner.network.joins import Starts, joins_among, starts_in
from tuner.network.layers import DeclaredLayer, LayerTask, wiring
from tuner.network.prices import LayerPrices
from tuner.network.program import EngineProgram, Layer, LayerCall, LayerKernel, Part
from tuner.options import Options
from tuner.records.database import Database
from tuner.space.roofline import copy_seconds
from tuner.variants import Variant

Stored = tuple[Tensor, str]
Assigned = list[tuple[DeclaredLayer | Tensor, Assignment]]


class PlannedLayer(NamedTuple):
    """A layer or a reformat in the plan, with a task for each bucket of sizes, and its buffers."""

    declared: DeclaredLayer
    tasks: list[LayerTask]
    buffers: list[Stored]
    is_reformat: bool

    def task_at(self, sizes: Sizes) -> LayerTask:
        """That of the kernel which a run takes."""
        return self.tasks[nearest(list(map(self.profile_of, self.tasks)), sizes) or 0]

    def profile_of(self, task: LayerTask) -> Profile:
        """What sets its kernel apart from the others, in the engine's sizes."""
        if task.bucket is None:
            return Profile()
        return Profile({self.declared.sizes(task.workload)[task.bucket.size]: task.bucket.values})


class Plan(NamedTuple):
    steps: list[PlannedLayer]
    arguments: list[Stored]
    parts: dict[Stored, tuple[Stored, Index]]
    """For the inputs of a join that does not run: its result, and where in that they lie."""

    def profiles_to_tune(self, profile: Profile) -> list[Profile]:
        """The profile; and where it leaves a size open, the same with each other bucket's opt."""
        own = (step.profile_of(task) for step in self.steps for task in step.tasks[1:])
        opts = dict.fromkeys((var, x.opt) for bucket in own for var, x in bucket.items())
        others = ({**profile.opt, var: n} for var, n in opts if profile[var].max == OPEN)
        valid = (x for x in others if all(y.holds(x) for y in profile.relations))
        return [profile, *(profile.at(x, profile.relations) for x in valid)]


class Planner:
    """`arguments` has the formats that the caller allows for each input and output, in order.

    `caches` are the inputs that the caller keeps at the start of the outputs that extend them.
    """

    def __init__(
        self,
        layers: Sequence[fusion.FusedLayer],
        arguments: Sequence[tuple[Tensor, Sequence[str]]],
        options: Options,
        profile: Profile,
        caches: Collection[Tensor] = (),
    ) -> None:
        self._profile = profile
        self._options, self._device = options, parse_target(options.target)
        self._prices: dict[Hashable, LayerPrices] = {}
        self._general: dict[Hashable, DeclaredLayer] = {}
        self._compiled_ahead: set[LayerTask] = set()
        self._layers = list(map(self._declared, layers))
        self._callers = dict(arguments)
        self._caches = set(caches)
        self._joins = set(joins_among(layers, self._callers.keys() - self._caches))
        self._reformat = functools.cache(lambda x: self._declared(_copying(x)))

    def plan(self, database: Database) -> Plan:
        """Plan, and estimate what the plan has taken on presumption, until there is no more."""
        while True:
            assigned = self._assigned(database)
            taken = ((x, y.formats) for x, y in assigned if isinstance(x, DeclaredLayer))
            running = dict.fromkeys(
                (self._prices[x.key], y) for x, y in taken if y not in self._in_place(x)
            )
            presumed = [(x, y) for x, y in running if x.is_presumed(y)]
            if not presumed:
                return self._plan(assigned, database)
            # Estimates of a few layers would leave cores idle, and change little of the plan.
            is_nearly_settled = len(presumed) <= len(running) / 2
            wanted = running if is_nearly_settled else presumed
            tasks = [task for x, y in wanted if (task := x.task(y, database))]
            if is_nearly_settled:
                self._compile_ahead(tasks)
            else:
                _ahead(tasks, lambda task: task.estimate)
            for prices, formats in presumed:
                prices.estimate(formats, database)

    def _compile_ahead(self, tasks: Iterable[LayerTask]) -> None:
        new = [task for task in dict.fromkeys(tasks) if task not in self._compiled_ahead]
        _ahead(new, lambda task: task.lookup.best_or_default())
        self._compiled_ahead.update(new)

    def _declared(self, layer: fusion.FusedLayer) -> DeclaredLayer:
        if first := self._general.get(wires := wiring(layer)):
            return first.repeated_as(layer)
        declared = DeclaredLayer(layer, self._profile)
        if declared.is_general:
            self._general[wires] = declared
        if declared.key in self._prices:
            declared.forget_formulas()
        else:
            self._prices[declared.key] = LayerPrices(declared, self._options)
        return declared

    def _assigned(self, database: Database) -> Assigned:
        """The caller is like a layer with no time, just before each input and after each output."""
        owners: list[DeclaredLayer | Tensor] = []
        demands: list[Demand] = []
        waiting = dict(self._callers)

        def meet_caller(tensors: Sequence[Tensor], are_inputs: bool) -> None:
            for tensor in (x for x in tensors if x in waiting):
                options: dict[Formats, float] = {(name,): 0.0 for name in waiting.pop(tensor)}
                owners.append(tensor)
                demands.append(Demand([tensor][are_inputs:], [tensor][:are_inputs], options))

        @functools.cache
        def seconds(key: Hashable, *allowed: Sequence[str]) -> Mapping[Formats, float]:
            return self._prices[key].seconds(allowed, database)

        for declared in self._layers:
            meet_caller(declared.inputs, are_inputs=True)
            owners.append(declared)
            options = dict.fromkeys(self._in_place(declared), 0.0)
            if not (options and self._caches.intersection(declared.inputs)):
                options = {
                    **seconds(declared.key, *map(self._allowed, declared.tensors)),
                    **options,
                }
            demands.append(Demand(declared.inputs, declared.layer.outputs, options))
            meet_caller(declared.layer.outputs, are_inputs=False)
        meet_caller(list(waiting), are_inputs=True)  # which nothing reads

        sizes = self._profile.opt
        copying = functools.cache(lambda tensor: copy_seconds(tensor, sizes, self._device))
        return list(zip(owners, plan_formats(demands, lambda x: copying(x.tensor)), strict=True))

    def _plan(self, assigned: Assigned, database: Database) -> Plan:
        def step(declared: DeclaredLayer, formats: Formats, own: Sequence[Tensor]) -> PlannedLayer:
            tasks = self._prices[declared.key].by_size(formats, database)
            buffers = list(zip(own, formats, strict=True))
            return PlannedLayer(declared, tasks, buffers, own is not declared.tensors)

        steps, chosen, parts = [], {}, dict[Stored, tuple[Stored, Index]]()
        for owner, (copies, formats) in assigned:
            for tensor, *ends in copies:
                steps.append(step(self._reformat(tensor), tuple(ends), [cast(Tensor, tensor)] * 2))
            if isinstance(owner, Tensor):
                chosen[owner] = formats[0]
            elif starts := self._in_place(owner).get(formats):
                whole = owner.layer.outputs[0], formats[0]
                parts |= {(x, formats[0]): (whole, start) for x, start in starts.items()}
            else:
                steps.append(step(owner, formats, owner.tensors))
        return Plan(steps, [(tensor, chosen[tensor]) for tensor in self._callers], parts)

    def program(self, plan: Plan) -> EngineProgram:
        self._compile_ahead(task for step in plan.steps for task in step.tasks)
        self._compiled_ahead.clear()  # a search may follow, and find other schedules
        numbers = {stored: n for n, stored in enumerate(plan.arguments)}

        def kernel(step: PlannedLayer, task: LayerTask) -> LayerKernel:
            (variant, _, code), declared = task.lookup.best_or_default(), step.declared
            # A tactic need not read every input, or in the same order.
            read = [step.buffers[variant.declared.inputs.index(x)] for x in variant.workload.inputs]
            written = step.buffers[len(declared.inputs) :]
            buffers = [numbers.setdefault(x, len(numbers)) for x in (*read, *written)]
            constants = stored_constants(graph_of(code.schedule), declared.constants(variant))
            sizes = declared.sizes(variant.declared)
            return LayerKernel(code, constants, buffers, sizes, step.profile_of(task))

        source = functools.cache(Variant.source)
        calls = [
            LayerCall(_described(x, source), [kernel(x, y) for y in x.tasks]) for x in plan.steps
        ]
        parts = {
            numbers.setdefault(x, len(numbers)): Part(numbers.setdefault(y, len(numbers)), start)
            for x, (y, start) in plan.parts.items()
        }
        return EngineProgram(calls, [self._bytes(*x) for x in numbers], self._profile, parts)

    def _in_place(self, declared: DeclaredLayer) -> dict[Formats, Starts]:
        """The formats in which a layer need not run."""
        if declared.layer not in self._joins:
            return {}
        allowed = list(map(self._allowed, declared.tensors))
        common = (name for name in allowed[0] if all(name in own for own in allowed))
        found = {name: starts_in(declared.layer, name, self._device.alignment) for name in common}
        if self._caches.intersection(declared.inputs):
            found = {LINEAR: found[LINEAR]}
        return {(name,) * len(allowed): starts for name, starts in found.items() if starts}

    def _allowed(self, tensor: Tensor) -> tuple[str, ...]:
        """Channels last, where that is another order at all; and whatever the caller has."""
        extents, last = tensor.extents, CHANNELS_LAST.get(tensor.ndim)
        differs = last and extents[1] != ONE and product(extents[2:]) != ONE
        own = [LINEAR, last] if last and differs else [LINEAR]
        return tuple(dict.fromkeys([*self._callers.get(tensor, ()), *own]))

    def _bytes(self, tensor: Tensor, name: str) -> Index:
        extents = (as_extent(x, "an extent") for x in stored_shape(tensor.shape, name))
        return product(extents) * dtypes.size_of(tensor.dtype)


def _ahead(tasks: Sequence[LayerTask], job: Callable[[LayerTask], object]) -> None:
    """An operator with rules of its own may do anything, and is not run in another process."""
    plain = (task for task in tasks if task.options.direct_io)
    ordered = sorted(plain, key=lambda x: len(x.workload.operations) * len(x.offered), reverse=True)
    work_ahead([functools.partial(job, task) for task in ordered])


def _copying(tensor: Tensor) -> fusion.FusedLayer:
    copy = copy_of(tensor, tensor.name)
    return fusion.FusedLayer([Node(None, [tensor], (copy,))], [tensor], [copy])


def _described(step: PlannedLayer, source: Callable[[Variant, Schedule], str]) -> Layer:
    variant, _, code = (lookup := step.tasks[0].lookup).best_or_default()
    count, stored = len(step.declared.inputs), variant.stored
    formats, (result, _) = tuple(name for _, name in step.buffers), step.buffers[count]
    operators = ["reformat"] if step.is_reformat else [x.name for x in step.declared.layer.nodes]
    return Layer(
        result.name,
        tuple(operators),
        f"{result.dtype}{list(result.shape)}",
        formats[:count],
        formats[count:],
        ", ".join(x.tactic_name or str(x.tactic) for x in stored.choices if x.tactic),
        lookup.winner is not None,
        (Reformat(result.name, *formats),) if step.is_reformat else stored.reformats,
        source(variant, code.schedule),
    )
