"""Running a block of numbered values, with a function for each segment.

Each step becomes a closure once. A run has a list of its own for the values, so any number of
threads may run at once. A size `n` is held as an empty array of shape `(n, 0)`, from which a
segment binds it as it binds any other.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from te.arith import from_data
from te.errors import ArgumentError, OutOfBoundsError
from te.lang import dtypes
from te.lang.declare import MAX_ELEMENTS
from te.lang.dtypes import Array
from te.lang.expr import Size
from te.lang.relations import Relation, check_relations
from tuner.network.flow.steps import Block, Step

SIZE_DTYPE = "uint8"

Values = list[Any]
Segment = Callable[[Values], Values]
# From all the values of a run, and a block's parameters or a step's operands, to its results.
Function = Callable[[Values, Values], Sequence[Any]]


def as_size(length: int) -> Array:
    return np.empty((length, 0), SIZE_DTYPE)


def interpreted(block: Block, segments: Sequence[Segment]) -> Segment:
    """A function from the block's parameters to its results."""
    blocks = [block, *(inner for step in block.all_steps() for inner in step.blocks)]
    defined = [x.parameters for x in blocks] + [x.results for x in block.all_steps()]
    count, function = max(itertools.chain([0], *defined)) + 1, _block(block, segments)
    return lambda arguments: list(function([None] * count, arguments))


def _block(block: Block, segments: Sequence[Segment]) -> Function:
    """A value of its own is let go of after the last step that reads it."""
    parameters, results = block.parameters, block.results
    last = {x: n for n, step in enumerate(block.steps) for x in (*step.results, *step.reads)}
    kept = {*results, *block.captured}
    steps = [
        (
            _step(step, segments),
            step.operands,
            step.results,
            [x for x in {*step.results, *step.reads} - kept if last[x] == n],
        )
        for n, step in enumerate(block.steps)
    ]

    def run(values: Values, arguments: Values) -> Values:
        for place, value in zip(parameters, arguments, strict=True):
            values[place] = value
        for function, operands, places, dead in steps:
            made = function(values, [values[x] for x in operands])
            for place, value in zip(places, made, strict=True):
                values[place] = value
            for place in dead:
                values[place] = None
        return [values[x] for x in results]

    return run


def _step(step: Step, segments: Sequence[Segment]) -> Function:
    if step.kind == "segment":
        segment = segments[step.attributes["number"]]
        return lambda _, operands: segment(operands)
    if step.kind == "constant":
        dtype, shape, data = (step.attributes[x] for x in ("dtype", "shape", "data"))
        array = np.frombuffer(bytes.fromhex(data), dtypes.to_numpy(dtype)).reshape(shape)
        return lambda *_: [array]
    if step.kind == "if":
        if_true, if_false = (_block(x, segments) for x in step.blocks)
        return lambda values, operands: (if_true if operands[0].item() else if_false)(values, [])
    if step.kind == "loop":
        return _loop(_block(step.blocks[0], segments), **step.attributes)
    if step.kind == "relation":
        return _relation(**step.attributes)
    function, attributes = _FUNCTIONS[step.kind], step.attributes
    return lambda _, operands: function(*operands, **attributes)


def _loop(body: Function, carried: int, obeys: bool, place: str) -> Function:
    """Its operands are the trip count, the condition, the carried values, and empty stacks.

    The body takes the trip's number and the next two. It gives those two, and a row of each stack.
    The condition ends the loop only if it `obeys`.
    """

    def run(values: Values, operands: Values) -> Values:
        most, state = operands[0].item(), operands[1 : 2 + carried]
        empties, trips = operands[2 + carried :], []
        for trip in range(most):
            if obeys and not state[0].item():
                break
            results = body(values, [np.array(trip, "int64"), *state])
            state = list(results[: 1 + carried])
            if empties:
                trips.append(results[1 + carried :])
        stacks = [_join(rows, 0, True, place)[0] for rows in zip(*trips, strict=True)]
        return [*state[1:], *(stacks or empties)]

    return run


def _relation(slack: Any, text: str, origin: str, names: Sequence[str]) -> Function:
    sizes = [Size(name).var for name in names]
    relations = [Relation(from_data(slack, sizes), text, origin)]

    def run(_: Values, operands: Values) -> Values:
        check_relations(relations, dict(zip(sizes, map(len, operands), strict=True)))
        return []

    return run


def _size(count: Array, refusal: str) -> Values:
    if not 0 <= (length := count.item()) <= MAX_ELEMENTS:
        raise ArgumentError(refusal.replace("{}", str(length)))
    return [as_size(length)]


def _check(holds: Array, refusal: str) -> Values:
    if not holds.item():
        raise ArgumentError(refusal)
    return []


def _position(position: Array, count: int, most: int, place: str) -> int:
    if not -count <= (at := int(position.item())) <= most:
        raise OutOfBoundsError(f"{place}: position {at} is outside a sequence of {count}")
    return at + count if at < 0 else at


def _at(sequence: Values, position: Array, *, place: str) -> Values:
    return [sequence[_position(position, len(sequence), len(sequence) - 1, place)]]


def _insert(sequence: Values, x: Array, position: Array | None = None, *, place: str) -> Values:
    count = len(sequence)
    at = count if position is None else _position(position, count, count, place)
    return [[*sequence[:at], x, *sequence[at:]]]


def _erase(sequence: Values, position: Array, *, place: str) -> Values:
    at = _position(position, len(sequence), len(sequence) - 1, place)
    return [sequence[:at] + sequence[at + 1 :]]


def _split(x: Array, lengths: Array, *, axis: int, keepdims: bool, place: str) -> Values:
    """Into parts of these lengths, or of this one length but for the last."""
    total = x.shape[axis]
    if lengths.ndim == 0 and lengths > 0:
        ends = [min(end, total) for end in range(int(lengths), total + int(lengths), int(lengths))]
    elif lengths.ndim == 1 and (lengths >= 0).all() and lengths.sum() == total:
        ends = np.cumsum(lengths).tolist()
    else:
        raise ArgumentError(f"{place}: a length of {total} cannot be split by {lengths.tolist()}")
    parts = np.split(x, ends, axis)[:-1]
    return [[np.array(part if keepdims else part.squeeze(axis), order="C") for part in parts]]


def _join(parts: Sequence[Array], axis: int, is_new_axis: bool, place: str) -> Values:
    try:
        return [(np.stack if is_new_axis else np.concatenate)(parts, axis)]
    except ValueError:
        shapes = list(dict.fromkeys(part.shape for part in parts))
        what = f"tensors of the shapes {shapes}" if shapes else "an empty sequence"
        raise ArgumentError(f"{place}: {what} cannot be joined") from None


_FUNCTIONS: dict[str, Callable[..., Values]] = {
    "size": _size,
    "extent": lambda x, axis: [as_size(x.shape[axis])],
    "check": _check,
    "sequence": lambda *parts: [list(parts)],
    "length": lambda sequence: [np.array(len(sequence), "int64")],
    "at": _at,
    "insert": _insert,
    "erase": _erase,
    "split": _split,
    "join": _join,
}
