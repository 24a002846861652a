"""The steps of a schedule, as JSON and as Python.

    io, ii = s[B].split(i, factor=4)
    {"do": "split", "stage": 1, "args": [{"axis": [1, 0]}], "factor": 4}

Stages are numbered as in `Schedule.stages`, and a stage's axes in the order in which it got them.
So a trace holds no code, and no names but those of intrinsics. `schedules.replay` decodes each
step and calls its primitive, which checks it again.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from schedules.state import Graph, StageState, position_of
from te.lang.expr import Axis, Call, Const, Expr, Op, Size, as_expr, call, from_index
from te.lang.intrinsic import TensorIntrin, checked_intrinsic
from te.lang.notation import Snippet, format_call, format_number
from te.lang.printer import Names, declaration_source
from te.lang.shapes import size_variables
from te.lang.tensor import Operation, Tensor
from te.lang.threads import ThreadAxis, thread_axis
from te.text import serialize

FORMAT = 1


class AxisRef(NamedTuple):
    """An axis of a stage, and the stage's operation at the time."""

    stage: StageState
    axis: Axis
    op: Operation

    @staticmethod
    def of(stage: StageState, axis: Axis) -> AxisRef:
        return AxisRef(stage, axis, stage.op)


class IndexMap(NamedTuple):
    axes: Sequence[Axis]
    indices: Sequence[Expr]


class Step(NamedTuple):
    """One call of a primitive: on a stage, or without one on the schedule."""

    primitive: str
    stage: StageState | None
    arguments: Sequence[Any]
    keywords: dict[str, int]
    results: Sequence[Axis | Tensor]


def dump(steps: Sequence[Step], graph: Graph) -> dict[str, Any]:
    """The steps as JSON data."""
    return {"format": FORMAT, "steps": [_encode(step, graph) for step in steps]}


def _encode(value: Any, graph: Graph) -> Any:
    match value:
        case Step(primitive, stage, arguments, keywords):
            subject = _encode(stage, graph) if stage else {}
            return {"do": primitive, **subject, "args": _encode(list(arguments), graph), **keywords}
        case AxisRef(stage, axis):
            return {"axis": [stage.position, position_of(axis, stage.axes)]}
        case IndexMap(axes, indices):
            return {"map": [_encode_index(index, axes, graph) for index in indices]}
        case StageState():
            return {"stage": value.position}
        case Tensor():
            return {"tensor": [graph.producer(value).position, value.value_index]}
        case TensorIntrin():
            pattern = serialize.dump(value.op.outputs)
            names = pattern["names"]
            names["operations"] = [["x"] * len(x) for x in names["operations"]]
            return {"intrinsic": value.name, "pattern": pattern}
        case ThreadAxis(tag):
            return {"thread": tag}
        case list():
            return [_encode(item, graph) for item in value]
    return value


def _encode_index(expr: Expr, axes: Sequence[Axis], graph: Graph) -> Any:
    match expr:
        case Axis():
            return ["axis", position_of(expr, axes)]
        case Size():
            return ["size", size_variables(graph.declared).index(expr.var)]
        case Call():
            return [expr.op.value, *(_encode_index(x, axes, graph) for x in expr.operands)]
    assert isinstance(expr, Const)
    return expr.value


def decode(value: Any, graph: Graph, public_stage: Callable[[Operation], object]) -> Any:
    """What a value in a JSON step stands for, in a schedule that has taken the steps before it."""
    match value:
        case {"axis": [stage, n]}:
            return graph.stages[stage].axes[n]
        case {"map": indices}:
            return lambda *axes: [_decode_index(index, axes, graph) for index in indices]
        case {"stage": stage}:
            return public_stage(graph.stages[stage].op)
        case {"tensor": [stage, n]}:
            return graph.stages[stage].outputs[n]
        case {"intrinsic": str(name), "pattern": pattern}:
            return checked_intrinsic(name, serialize.load(pattern)[0].op)
        case {"thread": str(tag)}:
            return thread_axis(tag)
        case list():
            return [decode(item, graph, public_stage) for item in value]
    return value


def _decode_index(node: Any, axes: Sequence[Axis], graph: Graph) -> Expr:
    match node:
        case ["axis", int(n)]:
            return axes[n]
        case ["size", int(n)]:
            return from_index(size_variables(graph.declared)[n].index)
        case [op, *operands]:
            return call(Op(op), *(_decode_index(x, axes, graph) for x in operands))
    return as_expr(node)


def python_source(steps: Sequence[Step], graph: Graph, names: Names) -> str:
    """The steps as Python that builds the schedule `s`."""
    writer = _PythonWriter(graph, names)
    for step in steps:
        writer.write(step)
    return "\n".join(writer.lines)


class _PythonWriter:
    """Binds each tensor and axis to a variable just before its first use."""

    def __init__(self, graph: Graph, names: Names) -> None:
        self.graph = graph
        self.names = names
        outputs = [stage.outputs[0] for stage in graph.outputs]
        ops = [f"{names.of(tensor, tensor.name)}.op" for tensor in outputs]
        self.lines = [f"s = schedules.create_schedule({ops[0] if len(ops) == 1 else _list(ops)})"]

    def write(self, step: Step) -> None:
        subject = self._value(step.stage) if step.stage else "s"
        arguments = [self._value(argument) for argument in step.arguments]
        arguments += [f"{keyword}={value}" for keyword, value in step.keywords.items()]
        text = f"{subject}.{step.primitive}({', '.join(arguments)})"
        self._bind(step.results, text, unpack=step.primitive == "transform_layout")

    def _bind(self, things: Sequence[Axis | Tensor], source: str, unpack: bool = False) -> None:
        variables = ", ".join(self.names.of(thing, thing.name) for thing in things)
        variables = f"({variables},)" if unpack and len(things) == 1 else variables
        self.lines.append(f"{variables} = {source}" if things else source)

    def _value(self, value: Any) -> str:
        match value:
            case AxisRef(stage, axis, op):
                if axis not in self.names and axis not in {*op.axis, *op.reduce_axis}:
                    # No step has returned it, so it is of the format that an extern has imposed.
                    loops = f"{self._value(stage)}.leaf_iter_vars[:{len(stage.stored_axes)}]"
                    self._bind(stage.stored_axes, loops, unpack=True)
                if axis not in self.names:
                    group = "reduce_axis" if axis.is_reduction else "axis"
                    self._bind(getattr(op, group), f"{self._value(stage)}.op.{group}", unpack=True)
                return self.names.of(axis, axis.name)
            case IndexMap(axes, indices):
                sizes = size_variables(self.graph.declared)
                local = Names(self.names.of(var, var.name) for var in sizes)
                parameters = ", ".join(local.of(axis, axis.name) for axis in axes)
                stored = [self._index(index, local).text for index in indices]
                return f"lambda {parameters}: {_list(stored)}"
            case StageState():
                return f"s[{self._value(value.outputs[0])}]"
            case Tensor():
                if value not in self.names:
                    source = f"s.tensors[{self.graph.producer(value).position}]"
                    source += f".op.output({value.value_index})" if value.value_index else ""
                    self._bind([value], source)
                return self.names.of(value, value.name)
            case TensorIntrin(name, op):
                self.lines.append(declaration_source(op.outputs, self.names))
                return f"te.decl_tensor_intrin({self._value(op.output(0))}.op, name={name!r})"
            case ThreadAxis(tag):
                return f"te.thread_axis({json.dumps(tag)})"
            case list():
                return _list(list(map(self._value, value)))
        return "None" if value is None else json.dumps(value)

    def _index(self, expr: Expr, local: Names) -> Snippet:
        match expr:
            case Axis():
                return Snippet(local.of(expr, expr.name))
            case Size():
                return Snippet(self.names.of(expr.var, expr.name))
            case Call():
                operands = [self._index(x, local) for x in expr.operands]
                return format_call(expr.op, expr.dtype, operands)
        assert isinstance(expr, Const)
        return format_number(expr.value, expr.dtype)


def _list(items: Sequence[str]) -> str:
    return f"[{', '.join(items)}]"
