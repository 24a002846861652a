"""Cutting a model with control flow into segments, each of which is an ordinary model.

A step runs as soon as its operands are there, and what is computed from its results comes a level
later. One segment runs before the steps of each level. So independent steps share their segments,
and a node goes into the latest that it can, where its readers fuse with it:

    a = f(x)    n = size(count(a))    m = size(count(x))    y = g(a, h(x), n, m)

    segment 0: a, count(a), count(x)    the steps for n and m    segment 1: h(x), y

What follows from constants and sizes alone is declared again in each segment that reads it, so that
weights are still constants there. A block's nodes stay in it, and run only when it does.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from te.arith import Var
from te.lang.declare import placeholder
from te.lang.indexing import int_or_expr
from te.lang.shapes import size_variables
from te.lang.tensor import PlaceholderOp, Tensor
from te.walk import postorder
from tuner.network.flow.interpreter import SIZE_DTYPE
from tuner.network.flow.steps import Block, Step, Value
from tuner.network.graph.constants import value_of
from tuner.network.graph.graph import Node, node_of

_SMALL_CONSTANT = 4096  # bytes, which a step holds itself


class Segment(NamedTuple):
    inputs: list[Tensor]
    outputs: list[Tensor]


class _Part(NamedTuple):
    """What is computed before the steps of a level. They read its `constants` and `roots`."""

    constants: list[Tensor]
    roots: list[Tensor]
    nodes: list[Node]
    inputs: list[Tensor]


def cut(model: Block) -> tuple[Block, list[Segment]]:
    """The block with a step for each segment, and numbers for its values."""
    cutter, counter = _Cutter(), itertools.count()

    def numbered(block: Block, around: Mapping[Value, int]) -> Block:
        """Blocks that both compute a value have a number each for it."""
        own = [*block.parameters, *(x for step in block.steps for x in step.results)]
        numbers = {**around, **dict(zip(own, counter, strict=False))}

        def of(values: Iterable[Value]) -> list[int]:
            return [numbers[x] for x in values]

        steps = [
            Step(kind, of(operands), of(results), fields, [numbered(x, numbers) for x in blocks])
            for kind, operands, results, fields, blocks in block.steps
        ]
        return Block(of(block.parameters), steps, of(block.results), of(block.captured))

    return numbered(cutter.block(model, set()), {}), cutter.segments


class _Cutter:
    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self._nodes: dict[Tensor, Node | None] = {}
        self._sizes: dict[Node, list[Var]] = {}
        self._varying: dict[Tensor, bool] = {}

    def block(self, declared: Block, outer: set[Tensor]) -> Block:
        """`outer` has the tensors that the blocks around it compute."""
        around = postorder(declared.captured, self._sources)
        outer = outer | {x for x in around if self._varies(x)}
        steps = [
            x._replace(blocks=[self.block(y, outer) for y in x.blocks]) for x in declared.steps
        ]
        levels = self._levels(steps, declared.results, outer)
        reads = [[x for step in level for x in step.reads] for level in levels]
        reads[-1] += declared.results
        parts = list(self._parts(reads, outer))
        crossing = set(itertools.chain(*reads, *(part.inputs for part in parts)))
        ordered: list[Step] = []
        for (constants, roots, nodes, inputs), level in zip(parts, levels, strict=True):
            ordered += map(_constant, constants)
            passed = [x for x in self._varying_outputs(nodes) if x in crossing]
            if outputs := list(dict.fromkeys([*roots, *passed])):
                ordered.append(self._segment(nodes, inputs, outputs))
            ordered += level
        return _pruned(declared._replace(steps=ordered))

    def _levels(
        self, steps: Sequence[Step], results: Sequence[Value], outer: set[Tensor]
    ) -> list[list[Step]]:
        """The steps of each level, up to the one at which all the results are there."""
        makers = {value: step for step in steps for value in step.results}
        found: dict[Value, int] = {}

        def sources(value: Value) -> Sequence[Value]:
            if value in makers:
                return makers[value].reads
            node = None if value in outer else self._node(value)
            return [*node.inputs, *self._sizes[node]] if node else ()

        def latest(values: Iterable[Value]) -> int:
            return max((found[x] for x in values), default=0)

        def is_own(value: Value) -> bool:
            return self._is_computed(value) and value not in outer

        wanted = [*(x for step in steps for x in step.reads), *results]
        for value in postorder(wanted, sources):
            if value in makers:
                found[value] = latest(sources(value))
            else:
                found[value] = max((found[x] + (not is_own(x)) for x in sources(value)), default=0)
        levels: list[list[Step]] = [[] for _ in range(latest(wanted) + 1)]
        for step in steps:
            levels[latest(step.reads)].append(step)
        return levels

    def _parts(self, reads: Sequence[Sequence[Value]], outer: set[Tensor]) -> Iterator[_Part]:
        """Each level takes the nodes behind what it reads, if no earlier one has taken them."""
        given = set(outer)
        for needed in reads:
            missing = [x for x in dict.fromkeys(needed) if self._is_computed(x) and x not in given]
            roots = [x for x in missing if not _is_small(x)]
            nodes, inputs = self._behind(roots, given)
            yield _Part(list(filter(_is_small, missing)), roots, nodes, inputs)
            given.update(missing, self._varying_outputs(nodes))

    def _varying_outputs(self, nodes: Sequence[Node]) -> list[Tensor]:
        return [x for node in nodes for x in node.outputs if self._varies(x)]

    def _behind(
        self, roots: Sequence[Tensor], given: set[Tensor]
    ) -> tuple[list[Node], list[Tensor]]:
        """The nodes that these tensors need, producers first, and what those read."""

        def is_input(tensor: Tensor) -> bool:
            return self._varies(tensor) and (tensor in given or not self._node(tensor))

        reached = postorder(roots, lambda x: () if is_input(x) else self._sources(x))
        nodes = (self._node(x) for x in reached if not is_input(x))
        return list(dict.fromkeys(filter(None, nodes))), list(filter(is_input, reached))

    def _segment(self, nodes: list[Node], inputs: list[Tensor], outputs: list[Tensor]) -> Step:
        new = {x: placeholder(x.shape, x.dtype, x.name) for x in inputs}
        for node in nodes:
            if not new.keys().isdisjoint(node.inputs):
                new |= {old: x for old, x in node.redeclared(new).items() if old not in inputs}
        parameters = [new[x] for x in inputs]
        used = [
            *size_variables(x.op for x in parameters),
            *(x for y in nodes for x in self._sizes[y]),
        ]
        evident = {extent for tensor in inputs for extent in tensor.extents}
        sizes = [var for var in dict.fromkeys(used) if var.index not in evident]
        parameters += [placeholder((int_or_expr(x.index), 0), SIZE_DTYPE, x.name) for x in sizes]
        self.segments.append(Segment(parameters, [new.get(x, x) for x in outputs]))
        return Step("segment", [*inputs, *sizes], outputs, {"number": len(self.segments) - 1})

    def _is_computed(self, value: Value) -> bool:
        return isinstance(value, Tensor) and not isinstance(value.op, PlaceholderOp)

    def _node(self, value: Value) -> Node | None:
        if not self._is_computed(value) or value_of(value) is not None:
            return None
        if value not in self._nodes:
            node = node_of(value)
            own = [x for x in node.outputs if x._application is value._application]
            self._nodes |= dict.fromkeys(own, node)
            self._sizes[node] = size_variables(node.operations)
        return self._nodes[value]

    def _sources(self, value: Value) -> Sequence[Tensor]:
        return node.inputs if (node := self._node(value)) else ()

    def _varies(self, tensor: Tensor) -> bool:
        """Whether it depends on any data."""
        known = self._varying
        if tensor not in known:
            for x in postorder([tensor], lambda x: () if x in known else self._sources(x)):
                if x not in known:
                    known[x] = not self._is_computed(x) or any(map(known.get, self._sources(x)))
        return known[tensor]


def _is_small(tensor: Tensor) -> bool:
    return (value := value_of(tensor)) is not None and value.nbytes <= _SMALL_CONSTANT


def _constant(tensor: Tensor) -> Step:
    value = value_of(tensor)
    assert value is not None
    fields = {"dtype": tensor.dtype, "shape": value.shape, "data": value.tobytes().hex()}
    return Step("constant", [], [tensor], fields)


def _pruned(block: Block) -> Block:
    """Without the extents that nothing reads, and with what it reads from around it."""
    read = dict.fromkeys([*(x for step in block.steps for x in step.reads), *block.results])
    steps = [x for x in block.steps if x.kind != "extent" or x.results[0] in read]
    own = {*block.parameters, *(x for step in steps for x in step.results)}
    return block._replace(steps=steps, captured=[x for x in read if x not in own])
