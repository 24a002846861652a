"""The function that runs a graph: its segments' engines, and the nodes that are left between them.

It is an FX graph again, from which PyTorch writes Python that frees each value after its last use.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from te.walk import postorder
from tuner.network.torch.arguments import Argument
from tuner.network.torch.importer import Importer
from tuner.network.torch.segment import Runner, Segment
from tuner.network.torch.sizes import Sizes
from tuner.network.torch.tensors import Order, memory_order


class Call(NamedTuple):
    segment: Segment
    arguments: list[fx.Node]
    results: list[fx.Node]


def stitched(
    module: fx.GraphModule, importer: Importer, calls: Mapping[int, tuple[Call, Runner]]
) -> Callable[..., Any]:
    """`module` has the graph's attributes. The calls are by their turns."""
    old, graph = importer.graph, fx.Graph()
    [output] = old.find_nodes(op="output")
    new = {x: graph.placeholder(x.name) for x in old.find_nodes(op="placeholder")}

    def provide(nodes: Sequence[fx.Node]) -> None:
        def missing(listed: Sequence[fx.Node]) -> list[fx.Node]:
            return [x for x in listed if x not in new]

        for node in postorder(missing(nodes), lambda x: missing(x.all_input_nodes)):
            new[node] = graph.node_copy(node, as_traced)

    def as_traced(node: fx.Node) -> fx.Node:
        """A saved tensor may have other strides than were traced, which a `view` counts on."""
        if not importer.is_rearranged(node):
            return new[node]
        return graph.call_function(_in_order, (new[node], memory_order(node.meta["val"])))

    for turn in sorted(importer.turns):
        provide(importer.turns[turn].left)
        if turn in calls:
            call, runner = calls[turn]
            provide(call.arguments)
            run = graph.call_function(runner.run, tuple(new[x] for x in call.arguments))
            for n, node in enumerate(call.results):
                new[node] = graph.call_function(operator.getitem, (run, n))
    provide(output.all_input_nodes)
    graph.node_copy(output, new.__getitem__)
    function: Callable[..., Any] = fx.GraphModule(module, graph).forward
    return function


def calls_of(importer: Importer, sizes: Sizes, saved: Collection[fx.Node]) -> dict[int, Call]:
    """For each turn that computes anything. `saved` are results that only the backward graph reads.

    It goes from the last turn back, since a segment gives only what something after it needs.
    """
    [output] = importer.graph.find_nodes(op="output")
    needed: dict[fx.Node, None] = {}
    viewed: set[fx.Node] = set()  # or otherwise read in this graph, with the traced strides

    def need(nodes: Sequence[fx.Node]) -> None:
        def operands(node: fx.Node) -> list[fx.Node]:
            is_settled = node in importer.computed or node in needed
            viewed.update(found := [] if is_settled else node.all_input_nodes)
            return found

        needed.update(dict.fromkeys(postorder(nodes, operands)))

    need([*output.all_input_nodes, *(x for turn in importer.turns.values() for x in turn.left)])
    calls = {}
    for n, turn in sorted(importer.turns.items(), reverse=True):
        if results := [x for x in needed if importer.computed.get(x) == n]:
            outputs = [
                Argument.of_output(turn.values[x], x.meta["val"], x in saved and x not in viewed)
                for x in results
            ]
            segment, inputs = Segment(list(turn.inputs.values()), outputs, sizes), list(turn.inputs)
            arguments = [*(inputs[position] for position in segment.used), *segment.symbols]
            calls[n] = Call(segment, arguments, results)
            viewed.update(arguments)
            need(arguments)
    return dict(sorted(calls.items()))


def _in_order(x: torch.Tensor, order: Order) -> Any:
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)
