"""Transposed convolution, as one small convolution for each phase of the stride.

The textbook way inserts zeros between the inputs and convolves, which mostly multiplies by zero.
Here an output meets only the taps that land on an input. With a stride of 2 and three taps:

    out[2 * s]     = x[s] * w[0] + x[s - 1] * w[2]      phase 0
    out[2 * s + 1] = x[s] * w[1]                        phase 1

So the weights are sorted by phase, each phase is convolved, and the results are interleaved. This
is the sub-pixel convolution of Shi et al., "Is the deconvolution layer the same as a convolutional
layer?" (2016), known in signal processing as a polyphase filter.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from te import lang
from te.lang import Tensor
from te.ops.base import Operand, built_in
from te.ops.checks import (
    both_ends,
    called,
    expect,
    expect_at_least,
    expect_choice,
    expect_extent,
    expect_rank,
    expect_shape,
    per_axis,
    whole,
)
from te.ops.convolution import expect_float_operands, with_bias
from te.ops.formulas import ceil_div, exact_quotient, reduce_axes, simplified, tabulate, widened
from te.ops.layouts import AxisOrder
from te.ops.windows import (
    AUTOMATIC_PADDINGS,
    Padding,
    PerAxis,
    shared_out,
    surrounded,
    window_steps,
)


class _Spread(NamedTuple):
    """Along one axis. Input `i` adds to output `i * stride - before + tap * dilation`.

    Output `step * stride + phase` is reached by every `period`-th tap, or by none.
    """

    taps: int
    stride: int
    dilation: int
    before: int
    count: Any

    @property
    def common(self) -> int:
        return math.gcd(self.stride, self.dilation)

    @property
    def period(self) -> int:
        return self.stride // self.common

    @property
    def terms(self) -> int:
        return -(-self.taps // self.period)

    def tap(self, phase: Any, term: Any) -> Any:
        inverse = pow(self.dilation // self.common, -1, self.period)
        return (phase + self.before) // self.common * inverse % self.period + term * self.period

    def conditions(self, phase: Any, term: Any) -> list[Any]:
        """What must hold for a term to exist."""
        lands = [(phase + self.before) % self.common < 1] if self.common > 1 else []
        return lands + ([self.tap(phase, term) < self.taps] if self.taps % self.period else [])

    def offset(self, phase: Any, term: Any) -> Any:
        """The input's index, less the output's step."""
        first = (phase + self.before - self.tap(phase, 0) * self.dilation) // self.stride
        return first - term * (self.dilation // self.common)

    @property
    def offsets(self) -> list[int]:
        ends = (0, self.terms - 1)
        return [self.offset(phase, term) for phase in range(self.stride) for term in ends]


@built_in(inputs=3)
def conv_transpose(
    x: Operand,
    weights: Operand,
    bias: Operand | None = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = 0,
    dilations: PerAxis = 1,
    groups: int = 1,
    output_padding: PerAxis = 0,
    output_size: PerAxis | None = None,
    layout: str | None = None,
    weight_layout: str | None = None,
) -> Tensor:
    """A transposed convolution: the gradient of `conv` with respect to its input.

    Args:
        x: An image of floats, `(N, C, *spatial)`.
        weights: `(C, O / groups, *window)`, in the dtype of `x`.
        bias: `(O,)`, or None. It may be float32 where `x` has 16-bit floats.
        strides: How far apart neighbouring inputs land: one for all spatial axes, or one for
            each.
        padding: What is taken off the result, spelled as in `conv`. `"same"` leaves `length *
            stride` outputs.
        dilations: The step between the taps of a window.
        groups: The number of runs of channels that are convolved apart.
        output_padding: What is added to the end of each spatial axis.
        output_size: The spatial extents of the result, from which the padding then follows as
            from ONNX's `output_shape`.
        layout: The order of the axes of `x` and of the result, such as `"NHWC"`.
        weight_layout: That of the weights, such as `"HWOI"`.

    Returns:
        `(N, O, *spatial)`, in the dtype of `x`.

    Raises:
        OperatorError: The shapes or the dtypes do not fit, or an argument is not valid.

    Examples:
        >>> x, weights = np.array([[[1.0, 10.0]]]), np.array([[[1.0, 2.0, 3.0]]])
        >>> te.evaluate(te.ops.conv_transpose(x, weights, strides=2)).tolist()
        [[[1.0, 2.0, 13.0, 20.0, 30.0]]]
    """
    expect_float_operands(x, weights, bias)
    sums = transposed_sums(
        x,
        weights,
        bias,
        strides=strides,
        padding=padding,
        dilations=dilations,
        groups=groups,
        output_padding=output_padding,
        output_size=output_size,
        layout=layout,
        weight_layout=weight_layout,
    )
    return AxisOrder(layout).stored(with_bias(sums, bias, x.dtype, "conv_transpose"))


def transposed_sums(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    *,
    groups: int,
    layout: str | None,
    weight_layout: str | None,
    **geometry: Any,
) -> Tensor:
    """Channel first, and without the bias, whose shape is only checked."""
    weights = AxisOrder(weight_layout, "IO", "weight_layout").logical("weights", weights)
    expect_rank("weights", weights, 3, 5)
    channels, each = weights.shape[:2]
    image = AxisOrder(layout).image(x, channels)
    expect_rank("weights", weights, image.ndim, image.ndim)
    subject = f"the channel count of {called('input', x)}"
    wanted = f"the {channels} of {called('weights', weights)}"
    expect_extent(subject, image.shape[1], channels, wanted)
    exact_quotient(subject, channels, whole("groups", groups))
    if bias is not None:
        expect_shape("bias", bias, [each * groups])
    return _sums(widened(image), widened(weights), _spreads(image, weights, **geometry), groups)


def _spreads(
    x: Tensor,
    weights: Tensor,
    strides: PerAxis,
    padding: Padding,
    dilations: PerAxis,
    output_padding: PerAxis,
    output_size: PerAxis | None,
) -> list[_Spread]:
    rank, mode = x.ndim - 2, padding.lower() if isinstance(padding, str) else None
    if mode is not None:
        expect_choice("padding", mode, AUTOMATIC_PADDINGS)
    ends = both_ends("padding", 0 if mode is not None else padding, rank)
    sizes = None if output_size is None else per_axis("output_size", output_size, rank)
    steps = window_steps(rank, weights.shape[2:], strides, dilations)
    extras = per_axis("output_padding", output_padding, rank, least=0)
    found = []
    for n, (taps, stride, dilation) in enumerate(steps):
        length, (before, after) = x.shape[2 + n], ends[n]
        full = (length - 1) * stride + (taps - 1) * dilation + 1 + extras[n]
        if sizes or mode not in (None, "valid"):
            total = simplified(full - (sizes[n] if sizes else length * stride))
            subject = "the padding that output_size needs"
            expect(isinstance(total, int), subject, total, "a constant")
            how = mode if mode in ("same", "same_upper") else "same_lower"
            # Outputs beyond the reach of every tap go at the end.
            before, after = shared_out(total, how) if total >= 0 else (0, total)
        count = simplified(full - before - after)
        expect_at_least("a spatial extent of the output", count, 1)
        found.append(_Spread(taps, stride, dilation, before, count))
    return found


def _sums(x: Tensor, weights: Tensor, spreads: Sequence[_Spread], groups: int) -> Tensor:
    rank, depth, each = len(spreads), weights.shape[0] // groups, weights.shape[1]
    phases, steps = [s.stride for s in spreads], [ceil_div(s.count, s.stride) for s in spreads]
    befores = [max(-min(spread.offsets), 0) for spread in spreads]
    lengths = [
        n + before + max(s.offsets) for n, before, s in zip(steps, befores, spreads, strict=True)
    ]
    source, names = surrounded(x, befores, lengths), "dhw"[-rank:]

    def conditions(phase: Sequence[Any], term: Sequence[Any]) -> list[Any]:
        return [x for k, spread in enumerate(spreads) for x in spread.conditions(phase[k], term[k])]

    def first_channel(o: Any) -> Any:
        return 0 if groups == 1 else o // each * depth

    def by_phase(*indices: Any) -> Any:
        phase, term, (r, o) = indices[:rank], indices[rank:-2], indices[-2:]
        taps = [spread.tap(phase[k], term[k]) for k, spread in enumerate(spreads)]
        value = weights(first_channel(o) + r, o % each, *taps)
        return lang.if_then_else(lang.all(*conditions(phase, term)), value, 0)

    shape = [*phases, *(spread.terms for spread in spreads), depth, each * groups]
    sorted_weights = lang.compute(shape, by_phase, name="weights.by_phase")
    terms = reduce_axes([spread.terms for spread in spreads], "tuv"[-rank:])
    r = lang.reduce_axis((0, depth), name="r")

    def element(n: Any, o: Any, *indices: Any) -> Any:
        step, phase = indices[::2], indices[1::2]
        at = [step[k] + befores[k] + s.offset(phase[k], terms[k]) for k, s in enumerate(spreads)]
        products = source(n, first_channel(o) + r, *at) * sorted_weights(*phase, *terms, r, o)
        exists = conditions(phase, terms)
        return lang.sum(products, axis=[*terms, r], where=lang.all(*exists) if exists else None)

    leading = [x.shape[0], each * groups]
    shape = [*leading, *(extent for pair in zip(steps, phases, strict=True) for extent in pair)]
    axes = [name + suffix for name in names for suffix in ("", "_phase")]
    sums = lang.compute(shape, element, name="sums.by_phase", varargs_names=axes)

    def interleaved(n: Any, o: Any, *at: Any) -> Any:
        return sums(n, o, *(x for i, k in zip(at, phases, strict=True) for x in (i // k, i % k)))

    return tabulate([*leading, *(spread.count for spread in spreads)], interleaved, "sums")
