"""If, Loop and Scan, which is a loop over the rows of some tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from te import ops
from te.errors import UnsupportedError
from te.lang.tensor import Tensor
from te.ops.base import Operand, built_in
from te.ops.checks import axis_of, expect, expect_dtype, expect_extent, expect_rank
from te.ops.formulas import tabulate
from tuner.network.flow.builder import Trip
from tuner.network.onnx.messages import GraphProto
from tuner.network.onnx.operators.windows import Ints
from tuner.network.onnx.registry import Context, converts
from tuner.network.onnx.surroundings import is_data


def scalar(x: Tensor, role: str, dtypes: Sequence[str]) -> Tensor:
    """Exporters write a list of one for a scalar."""
    expect_dtype(role, x, dtypes)
    return ops.reshape(x, ()) if x.ndim else x


@converts("If")
def _if(
    condition: Tensor, *, then_branch: GraphProto, else_branch: GraphProto, node: Context
) -> Sequence[Tensor]:
    around, branches = node.around, (then_branch, else_branch)
    for branch in branches:
        _expect_ends(branch, 0, len(node.outputs))
    [holds] = around.elements(condition := scalar(condition, "the condition", ["bool"]))
    declarers = [partial(around.declare, branch, []) for branch in branches]
    if isinstance(holds, bool):
        return declarers[not holds]()
    flow, before = around.flow, len(around.flow.steps)
    results = flow.branch(condition, declarers, around.captured, node.outputs)
    if any(flow.type_of(x).extents is None and not flow.type_of(x).is_sequence for x in results):
        # No node could read those, so the branch is chosen now if there is any way to tell.
        with contextlib.suppress(UnsupportedError):
            holds = around.static(condition)
    if isinstance(holds, bool):
        del flow.steps[before:]
        return declarers[not holds]()
    return results


@converts("Loop")
def _loop(
    count: Tensor | None = None,
    condition: Tensor | None = None,
    *initial: Tensor,
    body: GraphProto,
    node: Context,
) -> Sequence[Tensor]:
    around, carried = node.around, len(initial)
    _expect_ends(body, 2 + carried, max(len(body.output), 1 + carried, 1 + len(node.outputs)))
    expect(count or condition, "its trip count and its condition", "left out", "one, to end it")
    most: Any = count and scalar(count, "the trip count", ["int64"])
    if most and not is_data(known := around.elements(most)[0]):
        most = known
    if condition:
        scalar(condition, "the condition", ["bool"])

    def trip(number: Tensor, goes_on: Tensor, state: Sequence[Tensor]) -> Trip:
        # Its shape is the body's to declare.
        number = ops.reshape(number, [1]) if body.input[0].type.tensor_type.shape.dim else number
        goes_on, *results = around.declare(body, [number, goes_on, *state])
        return Trip(goes_on, results[:carried], results[carried:])

    names = [x.name for x in body.output[1:]]
    return around.flow.loop(most, condition, initial, trip, around.captured, names, around.place)


@converts("Scan")
def _scan(
    *inputs: Tensor,
    body: GraphProto,
    num_scan_inputs: int,
    directions: Ints = None,
    scan_input_axes: Ints = None,
    scan_input_directions: Ints = None,
    scan_output_axes: Ints = None,
    scan_output_directions: Ints = None,
    node: Context,
) -> Sequence[Tensor]:
    around, is_batched = node.around, node.opset < 9
    if is_batched:  # and its first input has the length of each row of the batch
        lengths, inputs = inputs[0], inputs[1:]
    carried = len(inputs) - num_scan_inputs
    expect(0 <= carried < len(inputs), "num_scan_inputs", num_scan_inputs, f"1 to {len(inputs)}")
    _expect_ends(body, len(inputs), max(len(body.output), carried, len(node.outputs)))
    names, stacks = [x.name for x in body.output], len(body.output) - carried
    axes = _each("scan_input_axes", scan_input_axes, num_scan_inputs)
    backwards = _each("the directions", directions or scan_input_directions, num_scan_inputs)

    def scan(initial: Sequence[Tensor], scanned: Sequence[Tensor], length: Any) -> list[Tensor]:
        def trip(number: Tensor, goes_on: Tensor, state: Sequence[Tensor]) -> Trip:
            rows = map(partial(row_of, number=number), scanned, axes, backwards)
            results = around.declare(body, [*state, *rows])
            return Trip(goes_on, results[:carried], results[carried:])

        captured = [*around.captured, *scanned]
        return around.flow.loop(length, None, initial, trip, captured, names, around.place)

    def steps(scanned: Sequence[Tensor]) -> Any:
        extents = [x.shape[axis_of(x, axis)] for x, axis in zip(scanned, axes, strict=True)]
        for x, extent in zip(scanned, extents, strict=True):
            expect_extent(f"the length of '{x.name}'", extent, extents[0])
        return extents[0]

    if is_batched:
        if lengths is not None:
            raise UnsupportedError("Scan with sequence_lens")

        def one_of_batch(number: Tensor, goes_on: Tensor, _: Sequence[Tensor]) -> Trip:
            rows = [row_of(x, 0, 0, number=number) for x in inputs]
            return Trip(goes_on, [], scan(rows[:carried], rows[carried:], steps(rows[carried:])))

        expect_rank("input", inputs[-1], 2)
        batch, captured = inputs[-1].shape[0], [*around.captured, *inputs]
        return around.flow.loop(batch, None, [], one_of_batch, captured, names, around.place)

    results = scan(inputs[:carried], inputs[carried:], steps(inputs[carried:]))
    places = _each("scan_output_axes", scan_output_axes, stacks)
    reversals = _each("scan_output_directions", scan_output_directions, stacks)
    return [*results[:carried], *map(_turned, results[carried:], places, reversals)]


def row_of(x: Tensor, axis: int, is_backwards: int, *, number: Tensor) -> Tensor:
    return row(x, number, axis_of(x, axis), bool(is_backwards))


@built_in(inputs=2)
def row(x: Operand, number: Operand, axis: int, is_backwards: bool) -> Tensor:
    at = x.shape[axis] - 1 - number() if is_backwards else number()
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    return tabulate(shape, lambda *i: x(*i[:axis], at, *i[axis:]), "row")


def _turned(stack: Tensor, axis: int, is_reversed: int) -> Tensor:
    """With its first axis at another place."""
    stack = ops.slice(stack, None, None, steps=-1) if is_reversed else stack
    order = list(range(1, stack.ndim))
    order.insert(axis := axis_of(stack, axis), 0)
    return ops.transpose(stack, order) if axis else stack


def _each(name: str, given: Ints, count: int) -> Sequence[int]:
    expect(not given or len(given) == count, name, given, f"{count} numbers")
    return given or [0] * count


def _expect_ends(graph: GraphProto, inputs: int, outputs: int) -> None:
    expect(len(graph.input) == inputs, f"the inputs of '{graph.name}'", len(graph.input), inputs)
    expect(
        len(graph.output) == outputs, f"the outputs of '{graph.name}'", len(graph.output), outputs
    )
