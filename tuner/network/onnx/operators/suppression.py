"""NonMaxSuppression, as a loop that takes the best box that is left for each image and class.

Each candidate has a key that orders by score and then by index, so a plain maximum finds the best.
A trip takes it, and drops the keys of the boxes that it overlaps. The work is thus the number of
candidates times the number that are kept, in vectors, and nothing is sorted. Boxes that are under
the threshold of scores are left out before the loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import te
from te import ops
from te.lang.tensor import Tensor
from te.ops.base import Operand, built_in
from te.ops.checks import expect_dtype, expect_rank, expect_shape, same
from te.ops.formulas import product, tabulate
from te.ops.sorting import ordered_bits
from tuner.network.flow.builder import Trip, full
from tuner.network.onnx.operators.control import scalar
from tuner.network.onnx.operators.selection import coordinates, offsets_of
from tuner.network.onnx.registry import Context, converts

_DROPPED, _INDEX = -(2**63), 2**32 - 1


@converts("NonMaxSuppression")
def _non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    threshold: Tensor | None = None,
    *,
    center_point_box: Literal[0, 1],
    node: Context,
) -> Tensor:
    for role, x in (("boxes", boxes), ("scores", scores)):
        expect_dtype(role, x, ["float32"])
        expect_rank(role, x, 3, 3)
    expect_shape("boxes", boxes, (scores.shape[0], scores.shape[2], 4))
    if most is None:
        return full((0, 3), 0, "int64")
    limit = scalar(overlap, "iou_threshold", ["float32"]) if overlap else full((), 0, "float32")
    offsets = None
    if threshold:
        offsets = offsets_of(ops.greater(scores, scalar(threshold, "threshold", ["float32"])), node)
    keys, corners = candidates(boxes, scores, offsets, is_centered=bool(center_point_box))

    def trip(_: Tensor, __: Tensor, state: Sequence[Tensor]) -> Trip:
        keys, best = state
        left = suppressed(keys, best, corners, limit)
        return Trip(any_left(following := best_of(left)), [left, following], [best])

    around, best = node.around, best_of(keys)
    *_, taken = around.flow.loop(
        scalar(most, "max_output_boxes_per_class", ["int64"]),
        any_left(best),
        [keys, best],
        trip,
        [corners, limit],
        ["keys", "best", "taken"],
        around.place,
    )
    taken = ops.transpose(taken, (1, 2, 0))
    is_taken = ops.reshape(ops.greater(taken, _DROPPED), [product(taken.shape)])
    return selected(coordinates(offsets_of(is_taken, node), taken.shape), taken, offsets)


@built_in(inputs=3)
def candidates(
    boxes: Operand, scores: Operand, offsets: Operand = None, *, is_centered: bool
) -> tuple[Tensor, Tensor]:
    """Their keys; and a row of each of their low y, low x, high y and high x."""
    images, classes, count = scores.shape if offsets is None else offsets.shape

    def source(n: Any, c: Any, k: Any) -> Any:
        return k if offsets is None else te.max(offsets[n, c, k], 0)

    def key(n: Any, c: Any, k: Any) -> Any:
        rank = (ordered_bits(scores[n, c, source(n, c, k)]).astype("int64") << 32) | (_INDEX - k)
        return rank if offsets is None else te.if_then_else(offsets[n, c, k] < 0, _DROPPED, rank)

    def corner(n: Any, c: Any, side: Any, k: Any) -> Any:
        a, b = (boxes[n, source(n, c, k), side % 2 + step] for step in (0, 2))
        low, high = (a - b / 2, a + b / 2) if is_centered else (te.min(a, b), te.max(a, b))
        return te.if_then_else(side < 2, low, high)

    shape = (images, 1 if offsets is None else classes, 4, count)
    return tabulate((images, classes, count), key, "keys"), tabulate(shape, corner, "corners")


@built_in()
def best_of(keys: Operand) -> Tensor:
    k = te.reduce_axis((0, keys.shape[2]), "k")
    return tabulate(keys.shape[:2], lambda n, c: te.max(keys[n, c, k], axis=k), "best")


def any_left(best: Tensor) -> Tensor:
    return ops.greater(ops.reduce_max(best), _DROPPED)


@built_in(inputs=4)
def suppressed(keys: Operand, best: Operand, corners: Operand, limit: Operand) -> Tensor:
    """The keys without the best, and without those whose boxes it overlaps by more than `limit`."""
    last, is_shared = keys.shape[2] - 1, same(corners.shape[1], 1)

    def corner(n: Any, c: Any, side: Any) -> Any:
        return corners[n, 0 if is_shared else c, side, te.min(_position(best[n, c]), last)]

    chosen = tabulate((*keys.shape[:2], 4), corner, "chosen")

    def key(n: Any, c: Any, k: Any) -> Any:
        a = [corners[n, 0 if is_shared else c, side, k] for side in range(4)]
        b = [chosen[n, c, side] for side in range(4)]
        height, width = (te.min(a[m + 2], b[m + 2]) - te.max(a[m], b[m]) for m in (0, 1))
        common, areas = height * width, [(x[2] - x[0]) * (x[3] - x[1]) for x in (a, b)]
        ratio = common / (areas[0] + areas[1] - common)
        is_covered = te.all(height > 0, width > 0, ratio > limit())
        return te.if_then_else(is_covered | (keys[n, c, k] == best[n, c]), _DROPPED, keys[n, c, k])

    return tabulate(keys.shape, key, "left")


@built_in(inputs=3)
def selected(places: Operand, taken: Operand, offsets: Operand = None) -> Tensor:
    """The image, the class and the box of each."""

    def element(row: Any, column: Any) -> Any:
        n, c, trip = (places[axis, row] for axis in range(3))
        k = _position(taken[n, c, trip])
        box = k if offsets is None else offsets[n, c, k]
        return te.if_then_else(column == 0, n, te.if_then_else(column == 1, c, box))

    return tabulate((places.shape[1], 3), element, "selected")


def _position(key: Any) -> Any:
    return _INDEX - (key & _INDEX)
