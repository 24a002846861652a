"""Dividing a graph into layers, each of which becomes one kernel.

A layer has at most one heavy node, its anchor, or else a few reductions of rows. Its epilogue is
whatever then maps each result to one element. What is left over joins the layer that reads it, as a
producer.

    transpose -> conv -> add -> relu -> max_pool -> multiply -> softmax
    [------- anchor: conv ---------]    [- anchor: max_pool -]  [rows]

The exception is a chain, in which a tensor grows far larger than what goes in and comes out, as
attention's scores do. Its layers become one, whose kernel stores only a block of it.

Nodes are visited from the outputs back, and each joins the group of its readers if they have just
one, and the two suit each other. The kinds of node follow TVM's operator fusion (Chen et al., OSDI
2018). Here they are read off the formulas, so a user's operator fuses like the rest.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from te.arith import ONE, product
from te.lang import dtypes
from te.lang.expr import Axis, nodes
from te.lang.shapes import Sizes
from te.lang.tensor import ComputeOp, ConstantOp, PlaceholderOp, Read, Tensor
from te.operator.definition import overrides
from te.operator.repeats import original_of
from te.ops.base import BuiltIn
from te.walk import postorder
from tuner.network.graph.constants import value_of
from tuner.network.graph.graph import ModelGraph, Node
from tuner.network.graph.widening import is_widening
from tuner.space.chains import always_pays, has_shrunk

# Larger layers gain nothing, and are slow to analyse.
_MOST_NODES, _MOST_REDUCTIONS = 24, 3
# Layers of a chain; and a core's cache, taken to be the same everywhere so that the layers are.
_LONGEST_CHAIN, _CACHE_BYTES = 5, 1 << 20


class Kind(enum.IntEnum):
    MOVEMENT = 0  # each element is a copy of another, or a constant
    POINTWISE = 1  # no reduction
    ROWS = 2  # each input element is a term of one result, as in softmax
    HEAVY = 3  # any other reduction: convolution, pooling, products
    OPAQUE = 4  # it has kernels or rules for formats of its own, or is a scan


@dataclass(eq=False)
class FusedLayer:
    """`nodes` has producers first, and includes those that depend only on constants."""

    nodes: list[Node]
    inputs: list[Tensor]
    outputs: list[Tensor]


def kind_of(node: Node) -> Kind:
    ops = [op for op in node.operations if not isinstance(op, ConstantOp | PlaceholderOp)]
    computes, operator = [original_of(op) for op in ops if isinstance(op, ComputeOp)], node.operator
    is_own = operator and not isinstance(operator, BuiltIn)
    members = ("tactics", "supports_format_combination")
    if operator and is_own and any(overrides(operator, member) for member in members):
        return Kind.OPAQUE
    return max(map(_kind_of_formula, computes)) if len(computes) == len(ops) else Kind.OPAQUE


def _kind_of_formula(op: ComputeOp) -> Kind:
    if op.reduction is None:
        return Kind.MOVEMENT if op.is_copy else Kind.POINTWISE
    long = {axis for axis in op.axis + op.reduce_axis if axis.extent != ONE}
    reads = [x for x in nodes(op.reduction.operands) if isinstance(x, Read)]
    terms = [read for read in reads if set(nodes(read.operands)).intersection(op.reduce_axis)]
    is_plain = all(long <= {x for x in read.operands if isinstance(x, Axis)} for read in terms)
    return Kind.ROWS if is_plain else Kind.HEAVY


@dataclass(eq=False)
class _Group:
    """`after` has the members that each of an anchor's results could pass through on its own."""

    members: list[Node] = field(default_factory=list)  # consumers first
    after: set[Node] = field(default_factory=set)
    kind: Kind = Kind.MOVEMENT
    reductions: int = 0
    weight: int = 0


def layers_of(graph: ModelGraph, sizes: Sizes | None = None) -> list[FusedLayer]:
    """In an order in which they can run. No output of the graph may be an input or a constant.

    Chains are judged at these `sizes`.
    """
    order, outputs = graph.nodes, set(graph.outputs)
    constant: set[Node] = set()
    for node in order:
        sources = [graph.producer(x) for x in node.inputs if value_of(x) is None]
        if (
            constant.issuperset(sources)
            and kind_of(node) < Kind.OPAQUE
            and outputs.isdisjoint(node.outputs)
        ):
            constant.add(node)
    fusion = _Fusion(graph, [node for node in order if node not in constant])
    fusion.join_chains(sizes or {})
    position = {node: n for n, node in enumerate(order)}

    def constants_of(node: Node) -> list[Node]:
        return [x for x in map(graph.producer, node.inputs) if x in constant and x]

    layers = []
    for group in sorted(fusion.groups, key=lambda group: position[group.members[0]]):
        inside = sorted(postorder(group.members, constants_of), key=position.__getitem__)
        own = {tensor for node in inside for tensor in node.outputs}
        reads = (x for node in inside for x in node.inputs if x not in own and value_of(x) is None)
        layers.append(FusedLayer(inside, list(dict.fromkeys(reads)), graph.used(group.members[0])))
    return layers


class _Fusion:
    def __init__(self, graph: ModelGraph, order: Sequence[Node]) -> None:
        self._graph = graph
        self._outputs = set(graph.outputs)
        self._kinds = {node: kind_of(node) for node in order}
        self._elements = functools.cache(product)  # of extents, which repeat
        self._groups: dict[Node, _Group] = {}
        self._epilogues: set[Node] = set()  # which a heavy node's results alone lead to
        self._statistics: set[Node] = set()  # reductions of rows, and what is computed from them
        for node in order:
            sources = (graph.exclusive(x) for x in node.inputs if self._keeps_elements(node, x))
            if any(
                x in self._epilogues or (x and self._kinds.get(x) is Kind.HEAVY) for x in sources
            ):
                self._epilogues.add(node)
            follows = not self._statistics.isdisjoint(map(graph.producer, node.inputs))
            if self._kinds[node] is Kind.ROWS or (follows and self._kinds[node] <= Kind.POINTWISE):
                self._statistics.add(node)
        for node in reversed(order):
            self._place(node)
        for group in self.groups:
            reader = self._sole_reader(group.members[0])
            is_light = group.kind <= Kind.POINTWISE and reader and reader.kind < Kind.OPAQUE
            if reader and is_light and reader.weight + group.weight <= 2 * _MOST_NODES:
                self._join(group, reader)

    @property
    def groups(self) -> list[_Group]:
        return list(dict.fromkeys(self._groups.values()))

    def join_chains(self, sizes: Sizes) -> None:
        """From each product, follow the sole readers until its large result has shrunk again."""

        def size(tensor: Tensor) -> int:
            return self._elements(tensor.extents).at(sizes) * dtypes.size_of(tensor.dtype)

        for first in reversed(self.groups):
            if first.kind is not Kind.HEAVY or self._groups[first.members[0]] is not first:
                continue
            chain, large = [first], size(first.members[0].outputs[0])
            while len(chain) < _LONGEST_CHAIN:
                last = chain[-1].members[0]
                if has_shrunk(size(last.outputs[0]), large) or not (
                    reader := self._sole_reader(last)
                ):
                    break
                chain.append(reader)
            members = [node for group in chain for node in group.members]
            own = {tensor for node in members for tensor in node.outputs}
            ends = {x for node in members for x in node.inputs} - own | {
                *chain[-1].members[0].outputs
            }
            is_large = always_pays(large, sum(map(size, ends)), _CACHE_BYTES)
            if is_large and all(map(self._keeps_rows_apart, members)):
                for group in chain[:-1]:
                    self._join(group, chain[-1])

    def _keeps_rows_apart(self, node: Node) -> bool:
        """Not if it has windows: blocks of rows would overlap."""
        if self._kinds[node] is Kind.OPAQUE:
            return False
        computes = (original_of(op) for op in node.operations if isinstance(op, ComputeOp))
        reads = (x for op in computes for x in op.reads)
        for index in (index for read in reads for index in read.operands):
            axes = (x for x in nodes([index]) if isinstance(x, Axis) and x.extent != ONE)
            if len({axis.is_reduction for axis in axes}) > 1:
                return False
        return True

    def _join(self, group: _Group, reader: _Group) -> None:
        reader.members += group.members
        reader.weight += group.weight
        self._groups |= dict.fromkeys(group.members, reader)

    def _place(self, node: Node) -> None:
        kind, reader = self._kinds[node], self._sole_reader(node)
        uses = [(user, x) for x in node.outputs for user in self._graph.users(x)]
        is_after = reader is not None and all(
            user in reader.after and self._keeps_elements(user, x) for user, x in uses
        )
        if not (reader and self._suits(node, reader, is_after)):
            reader, is_after = _Group(), True
        self._groups[node] = reader
        reader.members.append(node)
        reader.kind, reader.reductions = (
            max(reader.kind, kind),
            reader.reductions + (kind is Kind.ROWS),
        )
        reader.weight += self._weight(node)
        if is_after and kind <= Kind.POINTWISE:
            reader.after.add(node)

    def _suits(self, node: Node, reader: _Group, is_after: bool) -> bool:
        kind = self._kinds[node]
        if Kind.OPAQUE in (kind, reader.kind):
            return False
        if is_widening(node):
            return True
        if reader.weight + self._weight(node) > _MOST_NODES:
            return False
        if kind is Kind.HEAVY:
            return is_after and reader.kind <= Kind.POINTWISE
        if kind is Kind.ROWS:
            return reader.kind <= Kind.ROWS and reader.reductions < _MOST_REDUCTIONS
        if node in self._epilogues:  # which its heavy node's layer should get
            return is_after and reader.kind <= Kind.POINTWISE
        return is_after or (node in self._statistics and reader.kind <= Kind.ROWS)

    def _weight(self, node: Node) -> int:
        """Views are free, so that a chain of them is one copy. A concat counts by its parts."""
        is_free = self._kinds[node] is Kind.MOVEMENT or is_widening(node)
        return max(not is_free, len(node.inputs) // 2)

    def _sole_reader(self, node: Node) -> _Group | None:
        readers = {self._groups[user] for x in node.outputs for user in self._graph.users(x)}
        return (
            readers.pop() if len(readers) == 1 and self._outputs.isdisjoint(node.outputs) else None
        )

    def _keeps_elements(self, node: Node, source: Tensor) -> bool:
        is_light = self._kinds[node] <= Kind.POINTWISE and len(node.outputs) == 1
        ends = node.outputs[0], source
        return is_light and len({self._elements(x.extents) for x in ends}) == 1
