"""Convolution in one to three dimensions.

    out[n, o, y] = bias[o] + Σ over r, t of padded[n, r, y * stride + t * dilation] * w[o, r, t]

The padding is a stage of its own, which a schedule may inline or store. That direct algorithm is
what the operator means; `winograd` has its other tactics.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from te import lang
from te.evaluator import evaluate
from te.lang import ConstantOp, Tensor, dtypes
from te.lang.formats import spelled_dimensions
from te.lang.shapes import size_variables
from te.lang.tensor import operations
from te.operator.definition import Descriptors, Tactic
from te.operator.graph import constant_tensors
from te.ops import winograd
from te.ops.base import BuiltIn, Operand, built_in
from te.ops.checks import (
    called,
    expect_dtype,
    expect_extent,
    expect_rank,
    expect_shape,
    per_axis,
    same,
    whole,
)
from te.ops.formulas import exact_quotient, tabulate, wide, widened
from te.ops.layouts import AxisOrder
from te.ops.windows import Padding, PerAxis, Slide, counts, padded, positions, slides, tap_axes

_WINOGRAD_POINTS = {2: 6, 3: 4}  # by tactic


class Convolution(NamedTuple):
    """Channel-first operands that have been checked against each other."""

    x: Tensor
    weights: Tensor
    window: list[Slide]
    groups: Any

    @staticmethod
    def of(
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        *,
        strides: PerAxis,
        padding: Padding,
        dilations: PerAxis,
        groups: int,
        layout: str | None,
        weight_layout: str | None,
    ) -> Convolution:
        weights = AxisOrder(weight_layout, "OI", "weight_layout").logical("weights", weights)
        expect_rank("weights", weights, 3, 5)
        channels = weights.shape[1] * whole("groups", groups)
        x = AxisOrder(layout).image(x, channels)
        expect_rank("weights", weights, x.ndim, x.ndim)
        named = called("weights", weights)
        wanted = f"{channels}: {groups} groups of the {weights.shape[1]} of {named}"
        expect_extent(f"the channel count of {called('input', x)}", x.shape[1], channels, wanted)
        exact_quotient(f"the filter count of {named}", weights.shape[0], groups)
        if bias is not None:
            expect_shape("bias", bias, weights.shape[:1])
        window = slides(x, weights.shape[2:], strides, padding, dilations)
        return Convolution(x, weights, window, groups)

    def sums_by(self, filtering: winograd.Filtering | None) -> Tensor:
        """By Winograd's algorithm; or with None, directly."""
        if filtering is None:
            return self.sums()
        return winograd.sums(widened(self.x), widened(self.weights), self.window, filtering)

    def sums(self, dtype: str | None = None) -> Tensor:
        """The direct algorithm. Terms are converted to `dtype` before they are multiplied."""
        x, weights, window, groups = self
        (filters, depth, *_), is_dense = weights.shape, same(groups, 1)
        each = exact_quotient("the filter count", filters, groups)
        if not is_dense and same(depth, 1) and not same(each, 1):
            # With each channel repeated for its filters, neighbouring outputs read neighbours.
            shape = [x.shape[0], filters, *x.shape[2:]]
            x = tabulate(shape, lambda n, o, *at: self.x(n, o // each, *at), "repeated")
            each = 1
        source, weights, taps = widened(padded(x, window)), widened(weights), tap_axes(window)
        r = 0 if same(depth, 1) else lang.reduce_axis((0, depth), name="r")

        def total(n: Any, channel: Any, weight: Any, at: Sequence[Any]) -> Any:
            value = source(n, channel, *positions(window, at, taps))
            terms = value.astype(dtype or value.dtype) * weight.astype(dtype or weight.dtype)
            return lang.sum(terms, axis=taps if isinstance(r, int) else [*taps, r])

        shape = [x.shape[0], filters, *counts(window)]

        def ungrouped(n: Any, o: Any, *at: Any) -> Any:
            return total(n, r if is_dense else o * depth + r, weights(o, r, *taps), at)

        if is_dense or same(each, 1):
            return tabulate(shape, ungrouped, "sums")
        # With an axis of their own, groups are dense convolutions, whose filters share inputs.
        by_group = [groups, each, *weights.shape[1:]]
        grouped = tabulate(by_group, lambda g, o, *i: weights(g * each + o, *i), "grouped_weights")

        def of_group(n: Any, g: Any, o: Any, *at: Any) -> Any:
            return total(n, g * depth + r, grouped(g, o, r, *taps), at)

        sums = tabulate([shape[0], groups, each, *shape[2:]], of_group, "grouped_sums")
        return tabulate(shape, lambda n, o, *at: sums(n, o // each, o % each, *at), "sums")


def with_bias(sums: Tensor, bias: Tensor | None, dtype: str, name: str) -> Tensor:
    def element(n: Any, c: Any, *at: Any) -> Any:
        total = sums(n, c, *at)
        return (total if bias is None else total + wide(bias[c])).astype(dtype)

    return tabulate(sums.shape, element, name)


def expect_float_operands(x: Tensor, weights: Tensor, bias: Tensor | None) -> None:
    expect_dtype("input", x)
    expect_dtype("weights", weights, [x.dtype])
    if bias is not None:
        expect_dtype("bias", bias, dict.fromkeys([x.dtype, dtypes.accumulator(x.dtype)]))


def _convolve(
    filtering: winograd.Filtering | None,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    **attributes: Any,
) -> Tensor:
    expect_float_operands(x, weights, bias)
    sums = Convolution.of(x, weights, bias, **attributes).sums_by(filtering)
    return AxisOrder(attributes["layout"]).stored(with_bias(sums, bias, x.dtype, "conv"))


def winograd_tactics(
    operator: BuiltIn,
    inputs: Descriptors,
    convolve: Callable[..., Tensor] = _convolve,
    filtering_of: Callable[[int, int, int], winograd.Filtering | None] = winograd.Filtering.of,
) -> Sequence[Tactic]:
    """Those of a convolution. `convolve` takes a filtering, and then the operator's arguments.

    The last two axes need one window and stride, both fixed, and no dilation.
    """
    settings = operator.attributes
    lengths = _spatial(inputs[0].shape, settings["layout"])[-2:]
    window = _spatial(inputs[1].shape, settings["weight_layout"])
    steps = [per_axis(name, settings[name], len(window)) for name in ("strides", "dilations")]
    (taps, stride, dilation), *unlike = set(list(zip(window, *steps, strict=True))[-2:])
    if settings["groups"] != 1 or 0 in lengths or taps <= 0 or unlike or dilation != 1:
        return []
    tactics = []
    for n, points in _WINOGRAD_POINTS.items():
        if filtering := filtering_of(points, taps, stride):
            formula = functools.partial(operator.through, functools.partial(convolve, filtering))
            tactics.append(Tactic(n, filtering.name, formula=formula, algorithm="winograd"))
    return tactics


def _unsuitable_algorithms(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> list[str]:
    if weights not in constant_tensors([weights]) or size_variables(operations([weights.op])):
        return []
    values = weights.op.value if isinstance(weights.op, ConstantOp) else evaluate(weights)
    return ["winograd"] if winograd.expects_exact_results(values) else []


def _spatial(shape: Sequence[int], spelling: str | None) -> Sequence[int]:
    if spelling is None:
        return shape[2:]
    extents = dict(zip(spelled_dimensions(spelling), shape, strict=True))
    return [extents[letter] for letter in "DHWL" if letter in extents]


@built_in(inputs=3, alternatives=winograd_tactics, unsuitable=_unsuitable_algorithms)
def conv(
    x: Operand,
    weights: Operand,
    bias: Operand | None = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = 0,
    dilations: PerAxis = 1,
    groups: int = 1,
    layout: str | None = None,
    weight_layout: str | None = None,
) -> Tensor:
    """A convolution in 1 to 3 dimensions. As in neural networks, the window is not flipped.

    The tuner may choose Winograd's algorithm, whose error follows the largest input of each tile.
    `algorithms="direct"` turns that off.

    Args:
        x: An image of floats, `(N, C, *spatial)`.
        weights: `(O, C / groups, *window)`, in the dtype of `x`.
        bias: `(O,)`, or None. It may be float32 where `x` has 16-bit floats.
        strides: The step between windows: one for all spatial axes, or one for each.
        padding: The zeros around the image: one amount for all, one for each spatial axis,
            `(before, after)` pairs, or all begins and then all ends. `"valid"` is none.
            `"same"` or `"same_upper"` is enough for `ceil(length / stride)` outputs, with an
            odd element last; `"same_lower"` puts it first.
        dilations: The step between the taps of a window, likewise.
        groups: The number of runs of channels that are convolved apart.
        layout: The order of the axes of `x` and of the result, such as `"NHWC"` or `"NCHW8c"`.
        weight_layout: That of the weights, with O and I for N and C, such as `"HWIO"`.

    Returns:
        `(N, O, *spatial)`, in the dtype of `x`.

    Raises:
        OperatorError: The shapes or the dtypes do not fit, or an argument is not valid.

    Examples:
        >>> x, weights = np.array([[[1.0, 2.0, 4.0]]]), np.array([[[-1.0, 1.0]]])
        >>> te.evaluate(te.ops.conv(x, weights, padding=[(1, 0)])).tolist()
        [[[1.0, 1.0, 2.0]]]
    """
    geometry = {"strides": strides, "padding": padding, "dilations": dilations, "groups": groups}
    return _convolve(None, x, weights, bias, **geometry, layout=layout, weight_layout=weight_layout)
