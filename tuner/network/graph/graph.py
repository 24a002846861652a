"""A graph of operators that can be edited in place.

Its tensors only name values, and give their shapes and dtypes. What computes one is its node, whose
inputs change as the graph is rewritten, and not the formula that it was declared with.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from te.lang.tensor import ConstantOp, Operation, PlaceholderOp, ScanOp, Tensor
from te.lang.traps import declared_again
from te.operator.graph import copy_of, reached_without, rewired
from te.operator.operator import Operator
from te.ops.base import BuiltIn
from te.walk import postorder

_wrapped = attrgetter("__wrapped__")


@dataclass(eq=False)
class Node:
    """An operator's application. Without one it is a plain compute, an extern or a whole scan."""

    operator: Operator | None
    inputs: list[Tensor]
    outputs: tuple[Tensor, ...]

    def __post_init__(self) -> None:
        self._declared = tuple(self.inputs)
        self._function = self.operator.function if isinstance(self.operator, BuiltIn) else None

    @property
    def name(self) -> str:
        return self.operator.name if self.operator else self.outputs[0].op.name

    @property
    def operations(self) -> list[Operation]:
        """Its formula, on the inputs that it first had."""
        return reached_without(self.outputs, self._declared)

    def is_a(self, *functions: Callable[..., Any]) -> bool:
        """Whether one of these functions of the library made it."""
        return self._function in map(_wrapped, functions)

    def __getitem__(self, attribute: str) -> Any:
        assert self.operator
        return self.operator.attributes.get(attribute)

    def applied_to(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The same computation, declared on other tensors of the same shapes."""
        if self.operator:
            with declared_again():
                results = self.operator(*inputs)
            return results if isinstance(results, tuple) else [results]
        new = dict(zip(self._declared, inputs, strict=True))
        for op in self.operations:
            new.update(zip(op.outputs, rewired(op, new).outputs, strict=True))
        return [new[tensor] for tensor in self.outputs]

    def redeclared(self, new: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """For each output, one of the same name that reads the `new` tensors instead."""
        results = self.applied_to([new.get(x, x) for x in self.inputs])
        for old, result in zip(self.outputs, results, strict=True):
            result.name = old.name
        return dict(zip(self.outputs, results, strict=True))


class ModelGraph:
    def __init__(self, outputs: Iterable[Tensor]) -> None:
        self.outputs = list(outputs)
        self._producers: dict[Tensor, Node] = {}
        self._users: dict[Tensor, dict[Node, None]] = defaultdict(dict)
        self._adopt(self.outputs)

    @property
    def outputs(self) -> Sequence[Tensor]:
        return self._outputs

    @outputs.setter
    def outputs(self, tensors: Sequence[Tensor]) -> None:
        self._outputs, self._returned = tensors, set(tensors)

    @property
    def nodes(self) -> list[Node]:
        """Producers first."""
        return postorder(self._sources(self.outputs), lambda node: self._sources(node.inputs))

    def __contains__(self, node: Node) -> bool:
        return node in map(self._producers.get, node.outputs)

    def producer(self, tensor: Tensor, *functions: Callable[..., Any]) -> Node | None:
        """The node that computes a tensor; given functions of the library, only one of those."""
        node = self._producers.get(tensor)
        return node if node and (not functions or node.is_a(*functions)) else None

    def exclusive(self, tensor: Tensor, *functions: Callable[..., Any]) -> Node | None:
        """Its producer, if that serves just one node and not the caller."""
        if not (node := self.producer(tensor, *functions)):
            return None
        is_alone = len(self._users[tensor]) == 1 and tensor not in self._returned
        return node if is_alone and self.used(node) == [tensor] else None

    def users(self, tensor: Tensor) -> list[Node]:
        return list(self._users.get(tensor, ()))

    def used(self, node: Node) -> list[Tensor]:
        return [x for x in node.outputs if self._users.get(x) or x in self._returned]

    def replace(self, replacements: Mapping[Tensor, Tensor]) -> list[Node]:
        """Use other tensors for these, and drop what is then dead. Returns the nodes affected."""
        users = [user for old in replacements for user in self.users(old)]
        affected = self._adopt(replacements.values()) + users
        for old, new in replacements.items():
            assert (old.extents, old.dtype) == (new.extents, new.dtype), (old, new)
            self._users[new] |= self._users.pop(old, {})
        for user in users:
            user.inputs = [replacements.get(tensor, tensor) for tensor in user.inputs]
        self.outputs = [replacements.get(tensor, tensor) for tensor in self.outputs]
        return affected + self._drop_unused(replacements)

    def replace_input(self, user: Node, old: Tensor, new: Tensor) -> None:
        """For one node only. Something else must still use the old tensor."""
        self._adopt([new])
        user.inputs = [new if tensor is old else tensor for tensor in user.inputs]
        self._users[new][user] = self._users[old].pop(user)

    def set_outputs(self, outputs: Sequence[Tensor]) -> None:
        self._adopt(outputs)
        earlier, self.outputs = self.outputs, list(outputs)
        self._drop_unused(earlier)

    def separate_outputs(self) -> None:
        """Afterwards each output is computed, and is no other output."""
        separate: dict[Tensor, None] = {}
        for tensor in self.outputs:
            is_own = tensor in self._producers and tensor not in separate
            separate[tensor if is_own else copy_of(tensor, tensor.name)] = None
        self._adopt(separate)
        self.outputs = list(separate)

    def _drop_unused(self, tensors: Iterable[Tensor]) -> list[Node]:
        """Their producers and all behind those, as far as they are dead. Returns nodes affected."""
        doomed, affected = self._sources(tensors), list[Node]()
        while doomed:
            if (node := doomed.pop()) in self and not self.used(node):
                for tensor in node.outputs:
                    self._producers.pop(tensor, None)
                for tensor in dict.fromkeys(node.inputs):
                    del self._users[tensor][node]
                    # Its last user now has it exclusively.
                    affected += self.users(tensor) if len(self._users[tensor]) == 1 else []
                doomed += self._sources(node.inputs)
        return affected

    def _sources(self, tensors: Iterable[Tensor]) -> list[Node]:
        return [self._producers[tensor] for tensor in tensors if tensor in self._producers]

    def _adopt(self, tensors: Iterable[Tensor]) -> list[Node]:
        """Make nodes for these and all behind them that have none yet, producers first."""
        nodes: dict[Node, None] = {}

        def inputs(tensor: Tensor) -> Sequence[Tensor]:
            if tensor in self._producers or isinstance(tensor.op, PlaceholderOp | ConstantOp):
                return ()
            nodes[node := node_of(tensor)] = None
            self._producers |= {
                x: node for x in node.outputs if x._application is tensor._application
            }
            for source in node.inputs:
                self._users[source][node] = None
            return node.inputs

        return [x for x in dict.fromkeys(self._sources(postorder(tensors, inputs))) if x in nodes]


def node_of(tensor: Tensor) -> Node:
    if application := tensor._application:
        return Node(application.operator, list(application.inputs), application.outputs)
    op = tensor.op
    inside = (
        [op, *op.cell, *(x.op for x in op.state_placeholder)] if isinstance(op, ScanOp) else [op]
    )
    inputs = (x for part in inside for x in part.input_tensors if x.op not in inside)
    return Node(None, list(dict.fromkeys(inputs)), op.outputs)
