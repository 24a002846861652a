"""Rewriting a graph until no rule applies.

A rule looks at one node and what feeds it, and returns a tensor to use for the node's output, or
None. When a node is replaced, only its neighbours are looked at again, so the work is linear.

    transpose(relu(transpose(x)))
    relu(transpose(transpose(x)))    hoist permute over elementwise
    relu(x)                          cancel permutes

This is the worklist of a peephole optimizer, such as LLVM's InstCombine or MLIR's greedy driver.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from te import ops
from te.lang.tensor import PlaceholderOp, Tensor
from te.ops.base import BuiltIn, hashable
from tuner.network.graph import arithmetic, movement, quantized
from tuner.network.graph.constants import folded, value_of
from tuner.network.graph.graph import ModelGraph, Node
from tuner.network.graph.signs import change_signs
from tuner.network.graph.widening import is_widening, widen

Rule = Callable[[ModelGraph, Node], Tensor | None]

_ANYWHERE: list[Rule] = [
    movement.cancel_permutes,
    movement.fold_permute_into_constant,
    movement.permute_into_reshape,
    movement.merge_reshapes,
    movement.move_quantized_values,
    movement.split_wide_concat,
    arithmetic.turn_transposed_convolution,
    arithmetic.pad_into_convolution,
    arithmetic.pad_into_max_pool,
    arithmetic.pad_into_summing_pool,
    arithmetic.batch_norm_into_convolution,
    arithmetic.max_and_min_into_clip,
    arithmetic.cancel_casts,
    arithmetic.divide_into_multiply,
    arithmetic.recognize_log_softmax,
]
_INTO_INTEGERS: list[Rule] = [
    quantized.multiply_integers,
    quantized.open_quantized_conv,
    quantized.bound_sums,
    quantized.add_integers,
    quantized.drop_saturated_clip,
    quantized.fold_scale,
]


class Phase(NamedTuple):
    rules: list[Rule]
    consumers_first: bool = False
    keeps_quantized_tables: bool = False


PHASES = [
    # These need permutes as they were written, before some become reshapes.
    Phase(
        [movement.move_quantized_values, movement.batch_to_space_into_depth_to_space],
        keeps_quantized_tables=True,
    ),
    Phase([*_ANYWHERE, *_INTO_INTEGERS], keeps_quantized_tables=True),
    Phase([*_ANYWHERE, movement.permute_into_product]),
    # A permute on its way up takes the others along, where each might make the whole trip alone.
    Phase([*_ANYWHERE, movement.hoist_permute_over_elementwise], consumers_first=True),
]
# Constants of up to this many bytes are the same input if they are equal.
_COMPARED_BYTES = 256


class Rewrite(NamedTuple):
    """A rule, and the name of the tensor that it has replaced."""

    rule: str
    tensor: str

    def __str__(self) -> str:
        return f"{self.rule} at '{self.tensor}'"


def rewrite(graph: ModelGraph, byte_dtype: str | None = None) -> list[Rewrite]:
    """`byte_dtype` is the one that the device would rather have quantized activations in."""
    done: list[Rewrite] = []
    for phase in PHASES:
        pending = deque(graph.nodes[:: -1 if phase.consumers_first else 1])
        seen: dict[Hashable, Node] = {}
        while pending:
            if (node := pending.popleft()) in graph and (found := _first(graph, node, phase, seen)):
                rule, results = found
                done.append(Rewrite(rule, node.outputs[0].name))
                for old, new in zip(node.outputs, results, strict=True):
                    if new.operator and not graph.producer(new):
                        new.name = old.name
                # New nodes come before all that still wait, as producers must.
                affected = graph.replace(dict(zip(node.outputs, results, strict=True)))
                pending.extendleft(reversed(affected))
    if byte_dtype:
        done += [Rewrite(f"store as {byte_dtype}", x) for x in change_signs(graph, byte_dtype)]
    _repeat_for_each_reader(graph)
    return done


def _repeat_for_each_reader(graph: ModelGraph) -> None:
    """Widenings, and reshapes of the caller's arrays, cost a reader less than a layer would."""
    for node in graph.nodes:
        is_view = node.is_a(ops.reshape) and isinstance(node.inputs[0].op, PlaceholderOp)
        if is_view or is_widening(node):
            [shared] = node.outputs
            users = graph.users(shared)  # the first keeps this one, unless the caller does
            for user in users if shared in graph.outputs else users[1:]:
                graph.replace_input(user, shared, *node.applied_to(node.inputs))


def _first(
    graph: ModelGraph, node: Node, phase: Phase, seen: dict[Hashable, Node]
) -> tuple[str, Sequence[Tensor]] | None:
    is_constant = all(value_of(x) is not None for x in node.inputs)
    is_kept = phase.keeps_quantized_tables and quantized.is_quantized_table(node.outputs[0])
    may_fold = is_constant and node.operator and not node.is_a(widen) and not is_kept
    if may_fold and (results := folded(node.inputs, node.applied_to(node.inputs))):
        return "fold constants", results
    if isinstance(node.operator, BuiltIn):  # nothing says that another operator is pure
        twin = seen.get(key := _identity(node), node)
        if twin is not node and twin in graph and _identity(twin) == key:
            return "merge duplicates", twin.outputs
        seen[key] = node
    for rule in phase.rules:
        if (result := rule(graph, node)) is not None:
            return rule.__name__.replace("_", " "), [result]
    return None


def _identity(node: Node) -> Hashable:
    operator = node.operator
    assert isinstance(operator, BuiltIn)
    values = zip(node.inputs, map(value_of, node.inputs), strict=True)
    inputs = [
        x if value is None or value.nbytes > _COMPARED_BYTES else value for x, value in values
    ]
    return operator.identity, hashable(inputs)
