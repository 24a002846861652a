"""The chain rule over a graph of tensors, from the consumers back to the producers.

Each node gives a part of the gradient to each tensor that it reads, and a tensor's gradient is the
sum of its parts. A node is a stage, or the whole call of an operator that has a rule of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from te.autodiff import stages
from te.autodiff.derivatives import Activity
from te.autodiff.formulas import added, zeros_like
from te.autodiff.scans import outside_inputs, scan_parts
from te.autodiff.stages import Part
from te.errors import DeclarationError, OperatorError
from te.lang import dtypes
from te.lang.tensor import ComputeOp, Operation, ScanOp, Tensor
from te.operator.definition import Application, Definition, blamed
from te.operator.graph import reached_without
from te.walk import postorder

# As `Operator.gradient`.
Rule = Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor | None]]
Rules = Callable[[Definition], Rule | None]
Node = Application | Operation


def backward(
    heads: Sequence[Part],
    wanted: Collection[Tensor],
    rules: Rules,
    leaves: Collection[Tensor] = (),
    first_wins: bool = False,
) -> dict[Tensor, Tensor]:
    """The gradients of those that are wanted and have any, given each output with its own.

    What lies before the `leaves` is not looked at. If `first_wins`, a maximum's ties do not share.
    """
    return _Walk(set(wanted), rules, set(leaves), first_wins).gradients(heads)


class _Walk:
    def __init__(
        self, wanted: set[Tensor], rules: Rules, leaves: set[Tensor], first_wins: bool
    ) -> None:
        self._wanted, self._rules, self._leaves = wanted, rules, leaves
        self._first_wins = first_wins
        self._dependent, self._active = set(wanted), set(wanted)
        self._sources: dict[Tensor, Node] = {}

    def gradients(self, heads: Sequence[Part]) -> dict[Tensor, Tensor]:
        def sources(tensors: Iterable[Tensor]) -> list[Node]:
            return [self._source(x) for x in tensors if x not in self._leaves]

        order = postorder(sources(x for x, _ in heads), lambda node: sources(_inputs(node)))
        for node in order:
            if not self._dependent.isdisjoint(_inputs(node)):
                self._dependent.update(node.outputs)
            if not self._active.isdisjoint(_inputs(node)):
                self._active.update(x for x in node.outputs if x.dtype in dtypes.FLOATS)
        parts: dict[Tensor, list[Tensor]] = defaultdict(list)
        for tensor, head in heads:
            parts[tensor].append(head)

        def total(x: Tensor) -> Tensor:
            parts[x] = [added(parts[x], f"{x.name}.grad")]
            return parts[x][0]

        for node in reversed(order):
            own = [x for x in node.outputs if x in parts and self._sources.get(x) is node]
            if own and not self._dependent.isdisjoint(_inputs(node)):
                for tensor, part in self._parts(node, {x: total(x) for x in own}):
                    parts[tensor].append(part)
        return {x: total(x) for x in list(parts) if x in self._wanted}

    def _source(self, tensor: Tensor) -> Node:
        """The outermost call with a rule, unless a tensor inside that is wanted; else its stage."""
        if tensor not in self._sources:
            call = tensor._application
            while call and not (self._rules(call.operator) and self._is_closed(call)):
                call = call.inside(tensor)
            self._sources[tensor] = call or tensor.op
        return self._sources[tensor]

    def _is_closed(self, call: Application) -> bool:
        inside = {x for op in reached_without(call.outputs, call.inputs) for x in op.outputs}
        return self._wanted.isdisjoint(inside.difference(call.outputs))

    def _parts(self, node: Node, heads: Mapping[Tensor, Tensor]) -> Iterable[Part]:
        active = [x for x in _inputs(node) if x in self._active]
        if isinstance(node, ComputeOp):
            return self._of_formula(node, heads)
        if not active:
            return ()
        if isinstance(node, Application):
            return (x for x in self._of_call(node, heads) if x[0] in self._active)
        if isinstance(node, ScanOp):
            wanted = [x for x in outside_inputs(node) if x in self._active]
            found = scan_parts(node, heads, wanted, self._between)
            return (x for x in found if x[0] in self._active)
        operator = node.outputs[0].operator
        remedy = f"Give {operator.name}" if operator else "Make it a te.Operator with"
        raise DeclarationError(
            f"'{node.name}' has no gradient, since it is an extern. {remedy} a gradient method"
        )

    def _of_formula(self, op: ComputeOp, heads: Mapping[Tensor, Tensor]) -> Iterable[Part]:
        activity = Activity(self._dependent, self._active)
        if op.reduction is None:
            return stages.elementwise_parts(op, op.body, heads, activity)
        if not stages.is_just_a_reduction(op):
            return self._in_two_steps(op, heads)
        if stages.has_direct_gradient(op.reduction):
            return stages.reduction_parts(op, heads, activity, self._first_wins)
        results = stages.as_scan(op)
        same = [(results[x.value_index], head) for x, head in heads.items()]
        active = [x for x in op.input_tensors if x in self._active]
        return self._between(same, active, op.input_tensors).items()

    def _in_two_steps(self, op: ComputeOp, heads: Mapping[Tensor, Tensor]) -> Iterable[Part]:
        reduction, body = stages.reduction_apart(op)
        if not self._active.isdisjoint(reduction.input_tensors):
            self._active.update(x for x in reduction.outputs if x.dtype in dtypes.FLOATS)
        inner: dict[Tensor, list[Tensor]] = defaultdict(list)
        activity = Activity(self._dependent, self._active)
        for tensor, part in stages.elementwise_parts(op, body, heads, activity):
            if tensor.op is reduction:
                inner[tensor].append(part)
            else:
                yield tensor, part
        totals = {x: added(parts, f"{x.name}.grad") for x, parts in inner.items()}
        yield from self._of_formula(reduction, totals) if totals else ()

    def _of_call(self, call: Application, heads: Mapping[Tensor, Tensor]) -> Iterable[Part]:
        rule, name = self._rules(call.operator), call.operator.name
        assert rule
        given = [heads.get(x) or zeros_like(x) for x in call.outputs]
        with blamed(name, "gradient"):
            results = rule(list(call.inputs), list(call.outputs), given)
        results = [results] if isinstance(results, Tensor) else results
        if not isinstance(results, list | tuple) or len(results) != len(call.inputs):
            raise OperatorError(
                f"{name}: its gradient is {results!r}, expected a tensor or None for each of its "
                f"{len(call.inputs)} inputs"
            )
        for x, part in zip(call.inputs, results, strict=True):
            if isinstance(part, Tensor) and (part.extents, part.dtype) == (x.extents, x.dtype):
                yield x, part
            elif part is not None:
                raise OperatorError(
                    f"{name}: its gradient for {x!r} is {part!r}, expected its like"
                )

    def _between(
        self, heads: Sequence[Part], wanted: Sequence[Tensor], leaves: Sequence[Tensor]
    ) -> dict[Tensor, Tensor]:
        return backward(heads, wanted, self._rules, leaves)


def _inputs(node: Node) -> Sequence[Tensor]:
    if isinstance(node, ScanOp):
        return [*node.init, *outside_inputs(node)]
    return node.inputs if isinstance(node, Application) else node.input_tensors
