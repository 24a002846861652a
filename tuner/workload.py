"""A computation to tune, and what identifies it.

Its key is a hash of the formulas' structure and the arguments' layouts. Names and the values of
constants are left out, so `A @ B` and `X @ Y` of equal shapes share their records.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import schedules
from schedules.lower.arguments import checked_arguments
from schedules.schedule import graph_of
from targets.parameter import Parameter
from te.lang.dtypes import Array
from te.lang.expr import Call, Op, nodes
from te.lang.shapes import Sizes, size_variables
from te.lang.tensor import (
    ComputeOp,
    ConstantOp,
    PlaceholderOp,
    Tensor,
    input_placeholders,
    operations,
)
from te.operator.graph import constant_tensors
from te.text import serialize
from tuner.errors import TuningError

# The extent that schedules are made for when nothing says how long a symbolic one will be.
_ASSUMED_SIZE = 512


class Workload:
    """Outputs, the layouts of the arguments, and values for any symbolic sizes.

    `boundary` is a trace that sets those layouts. Every candidate keeps them. `request` is
    whatever else the caller has asked for that sets its record apart.
    """

    def __init__(
        self,
        outputs: Sequence[Tensor],
        boundary: str | None = None,
        sizes: Sequence[int] = (),
        request: Mapping[str, Any] | None = None,
    ) -> None:
        self.request = dict(request or {})
        self.outputs = list(outputs)
        self.operations = operations(tensor.op for tensor in outputs)
        self.inputs = input_placeholders(self.operations)
        self.boundary = boundary or schedules.create_schedule(self.outputs).to_json()
        self.size_variables = size_variables(self.operations)
        self.size_values = list(sizes) or [_ASSUMED_SIZE] * len(self.size_variables)

    @staticmethod
    def of(args: Sequence[Tensor], by_hand: schedules.Schedule | None = None) -> Workload:
        """The workload of a kernel's arguments, in the layouts that a hand schedule gives them."""
        if isinstance(args, schedules.Schedule):
            raise TuningError(
                "pass the tensors first, and a schedule as start=; or use targets.build"
            )
        if not isinstance(args, list | tuple) or not all(isinstance(x, Tensor) for x in args):
            raise TuningError(f"expected a list of the input and output tensors, got {args!r}")
        outputs = [x for x in args if not isinstance(x.op, PlaceholderOp | ConstantOp)]
        if not outputs:
            raise TuningError(f"there is nothing to compute: none of {list(args)} has a formula")
        plain = schedules.create_schedule(outputs)
        checked_arguments(graph_of(plain), args)
        if by_hand is None:
            return Workload(outputs)
        graph = graph_of(by_hand)
        if graph.declared != graph_of(plain).declared:
            raise TuningError(
                f"the schedule must be created from the very tensors {[x.name for x in outputs]} "
                "among the arguments, in that order"
            )
        positions = {stage.position for stage in graph.stages if set(args) & set(stage.outputs)}
        trace = json.loads(by_hand.to_json())
        layouts = [
            x for x in trace["steps"] if x["do"] == "transform_layout" and x["stage"] in positions
        ]
        trace["steps"] = sorted(layouts, key=lambda step: step["stage"])
        return Workload(outputs, schedules.replay(outputs, json.dumps(trace)).to_json())

    @staticmethod
    def from_description(
        description: Mapping[str, Any],
        constants: Sequence[Array] | None = None,
        functions: Sequence[Any] = (),
    ) -> Workload:
        outputs = serialize.load(description["computation"], constants, functions)
        boundary = schedules.replay(outputs, json.dumps(description["boundary"])).to_json()
        sizes = description["sizes"]
        workload = Workload(outputs, boundary, sizes, description.get("request"))
        if len(sizes) != len(workload.size_variables) or not all(
            type(n) is int and n >= 0 for n in sizes
        ):
            raise TuningError(f"{sizes!r} are not the sizes of this computation")
        return workload

    def at(self, sizes: Sizes) -> Workload:
        values = [sizes[var] for var in self.size_variables]
        return Workload(self.outputs, self.boundary, values, self.request)

    def asked(self, request: Mapping[str, Any]) -> Workload:
        return Workload(self.outputs, self.boundary, self.size_values, request) if request else self

    @cached_property
    def description(self) -> dict[str, Any]:
        """Everything but the constants' values, as JSON data."""
        return {
            "computation": serialize.dump(self.outputs),
            "boundary": json.loads(self.boundary),
            "sizes": self.size_values,
            **({"request": self.request} if self.request else {}),
        }

    @cached_property
    def key(self) -> str:
        """Equal for workloads that can use each other's schedules."""
        # Not by `description`, which each of a network's identical layers would then keep.
        structure = serialize.structure_key(serialize.dump(self.outputs))
        steps = json.dumps(json.loads(self.boundary)["steps"], sort_keys=True)
        request = f" {json.dumps(self.request, sort_keys=True)}" if self.request else ""
        return hashlib.sha256(f"{structure} {steps}{request}".encode()).hexdigest()

    @property
    def family(self) -> str:
        return serialize.family_key(self.description["computation"])

    @property
    def args(self) -> list[Tensor]:
        return [*self.inputs, *self.outputs]

    @property
    def sizes(self) -> Sizes:
        return dict(zip(self.size_variables, self.size_values, strict=True))

    @property
    def constants(self) -> list[Tensor]:
        return [op.output(0) for op in self.operations if isinstance(op, ConstantOp)]

    @property
    def constant_values(self) -> list[Array]:
        return [op.value for op in self.operations if isinstance(op, ConstantOp)]

    @cached_property
    def parameters(self) -> list[Parameter]:
        graph = graph_of(self.replay(self.boundary))
        return [Parameter(tensor, graph.producer(tensor).layout_of(tensor)) for tensor in self.args]

    def replay(self, trace: str) -> schedules.Schedule:
        return schedules.replay(self.outputs, trace)

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(extent.at(self.sizes) for extent in tensor.extents)

    @property
    def signature(self) -> str:
        """For people: "float32[8, 4], float32[4, 2] -> float32[8, 2]"."""
        sides = [*self.inputs, *self.constants], self.outputs
        return " -> ".join(
            ", ".join(f"{x.dtype}{list(self.shape(x))}" for x in side) for side in sides
        )

    @cached_property
    def operation_count(self) -> int:
        """Arithmetic operations on data, as the formulas are written. A maths function is one.

        What follows from constants alone is not done at each call, and does not count.
        """

        def count(roots: Any) -> int:
            parts = [x for x in nodes(roots) if isinstance(x, Call) and x.reads_data]
            return sum(part.op not in (Op.CAST, Op.SELECT) for part in parts)

        total, known = 0, constant_tensors(self.outputs) - set(self.outputs)
        for op in self.operations:
            if isinstance(op, ComputeOp) and op.output(0) not in known:
                each = count(op.body)
                if op.reduction is not None:
                    terms = math.prod(axis.extent.at(self.sizes) for axis in op.reduce_axis)
                    inner = count(op.reduction.operands)
                    each += terms * (inner + count(op.reduction.reducer.combined)) - inner
                total += each * math.prod(self.shape(op.output(0)))
        return total
