"""Recurrent layers: RNN, GRU and LSTM.

The product with the inputs does not depend on the state, so it is one layer, for all steps and both
directions. What is left of each direction is a scan, with a row more than there are steps:

    projected[t] = X[t] @ W.T + Wb
    H[0] = initial_h,    H[t + 1] = f(projected[t] + H[t] @ R.T + Rb),    Y[t] = H[t + 1]

Past the end of its sequence, a state stays as it is. So the last row has each final state,
and a scan in reverse starts each sequence from its own end.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import te
from te import ops
from te.lang.tensor import Tensor
from te.ops.base import Operand, built_in
from te.ops.checks import expect, expect_dtype, expect_rank, expect_shape
from te.ops.formulas import expect_broadcast, reduce_axes, tabulate
from te.ops.movement import window
from tuner.network.graph.constants import folded
from tuner.network.graph.integers import covering
from tuner.network.graph.operators import filled
from tuner.network.onnx.operators.activations import Activation, activate, named
from tuner.network.onnx.operators.movement import broadcast_to
from tuner.network.onnx.operators.qlinear import dynamic_quantize_matmul
from tuner.network.onnx.operators.quantization import dequantize
from tuner.network.onnx.registry import CONVERTERS, converts

Direction = Literal["forward", "reverse", "bidirectional"]
Element = Callable[[Any, Any, Any], Any]  # of a row, a sequence and a unit

# Each kind's number of gates, and its default activations.
_KINDS = {
    "RNN": (1, ("Tanh",)),
    "GRU": (3, ("Sigmoid", "Tanh")),
    "LSTM": (4, ("Sigmoid", "Tanh", "Tanh")),
}


class _Step:
    """What a step in one direction reads. Its stages are indexed by the row that it writes."""

    def __init__(self, projected: Tensor, r: Tensor, bias: Tensor | None, side: int, reverse: bool):
        self.projected, self.r, self.bias = projected, r, bias
        self.side, self.reverse = side, reverse
        self.size = r.shape[2]

    def time(self, row: Any) -> Any:
        return row if self.reverse else row - 1

    def before(self, row: Any) -> Any:
        return row + 1 if self.reverse else row - 1

    def stage(self, element: Element, name: str, gates: int = 1) -> Tensor:
        steps, batch, _ = self.projected.shape
        return tabulate((steps + 1, batch, gates * self.size), element, name)

    def input(self, t: Any, b: Any, unit: Any) -> Any:
        return self.projected[self.time(t), b, self.side * self.r.shape[1] + unit]

    def product(self, hidden: Element, first: int, gates: int, name: str) -> Tensor:
        """`hidden @ R.T + Rb`, for some neighbouring gates."""

        def element(t: Any, b: Any, j: Any) -> Any:
            k, unit = te.reduce_axis((0, self.size), name="k"), first * self.size + j
            total = te.sum(hidden(t, b, k) * self.r[self.side, unit, k], axis=k)
            if self.bias is None:
                return total
            return total + self.bias[self.side, self.r.shape[1] + unit]

        return self.stage(element, name, gates)

    def gate(self, product: Tensor, n: int, t: Any, b: Any, j: Any) -> Any:
        return self.input(t, b, n * self.size + j) + product[t, b, n * self.size + j]


def _activate(activation: Activation, clip: float | None, x: Any) -> Any:
    return activate(activation, x if clip is None else te.clip(x, -clip, clip))


def _rounded(step: _Step, hidden: Element) -> Element:
    """To the nearest of 256 values that cover this step's states, those of the whole batch."""
    steps, batch, _ = step.projected.shape

    def end(reducer: Callable[..., Any]) -> Tensor:
        def element(t: Any) -> Any:
            b, j = reduce_axes((batch, step.size))
            return reducer(hidden(t, b, j), axis=[b, j])

        return tabulate((steps + 1,), element, "range")

    low, high = end(te.min), end(te.max)

    def element(t: Any, b: Any, j: Any) -> Any:
        scale, zero = covering(low[t], high[t])
        offset = zero.astype("float32")
        return te.clip(te.round(hidden(t, b, j) / scale), -offset, 255 - offset) * scale

    return step.stage(element, "rounded")


def _rnn(step: _Step, hidden: Element, f: Callable[[Any], Any]) -> Element:
    product = step.product(hidden, 0, 1, "recurrent")
    return lambda t, b, j: f(step.gate(product, 0, t, b, j))


def _gru(
    step: _Step, hidden: Element, f: Callable[[Any], Any], g: Callable[[Any], Any], is_linear: bool
) -> Element:
    """The gates are update, reset and hidden. If `is_linear`, the reset follows the product."""
    product = step.product(hidden, 0, 3 if is_linear else 2, "recurrent")

    def reset(t: Any, b: Any, j: Any) -> Any:
        return f(step.gate(product, 1, t, b, j))

    if not is_linear:
        kept = step.stage(lambda t, b, j: reset(t, b, j) * hidden(t, b, j), "reset")
        second = step.product(kept, 2, 1, "candidate")

    def element(t: Any, b: Any, j: Any) -> Any:
        unit, update = 2 * step.size + j, f(step.gate(product, 0, t, b, j))
        recalled = reset(t, b, j) * product[t, b, unit] if is_linear else second[t, b, j]
        return (1 - update) * g(step.input(t, b, unit) + recalled) + update * hidden(t, b, j)

    return element


@built_in(inputs=7)
def recurrence(
    projected: Operand,
    r: Operand,
    initial_h: Operand,
    initial_c: Operand = None,
    bias: Operand = None,
    lengths: Operand = None,
    peepholes: Operand = None,
    *,
    kind: str,
    side: int,
    reverse: bool,
    activations: Sequence[Activation],
    clip: float | None,
    linear_before_reset: bool,
    input_forget: bool,
    is_rounded: bool = False,
) -> Any:
    """Every row of the hidden state, and of an LSTM's cell. `side` is the weights' direction."""
    step = _Step(projected, r, bias, side, reverse)
    shape = (projected.shape[0] + 1, *initial_h.shape[1:])
    starts = [x for x in (initial_h, initial_c) if x is not None]
    states = [te.placeholder(shape, r.dtype, name) for name in "hc"[: len(starts)]]
    f, *others = (functools.partial(_activate, x, clip) for x in activations)

    def hidden(t: Any, b: Any, j: Any) -> Any:
        return states[0][step.before(t), b, j]

    def updated(state: Tensor, new: Element) -> Tensor:
        def element(t: Any, b: Any, j: Any) -> Any:
            if lengths is None:
                return new(t, b, j)
            old = state[step.before(t), b, j]
            return te.if_then_else(step.time(t) < lengths[b], new(t, b, j), old)

        return step.stage(element, f"next_{state.name}")

    if kind == "RNN":
        updates = [updated(states[0], _rnn(step, hidden, f))]
    elif kind == "GRU":
        updates = [updated(states[0], _gru(step, hidden, f, others[0], linear_before_reset))]
    else:  # the gates are input, output, forget and cell
        product = step.product(_rounded(step, hidden) if is_rounded else hidden, 0, 4, "recurrent")

        def gate(n: int, cell: Any, t: Any, b: Any, j: Any) -> Any:
            total = step.gate(product, n, t, b, j)
            return f(
                total if peepholes is None else total + peepholes[side, n * step.size + j] * cell
            )

        def next_cell(t: Any, b: Any, j: Any) -> Any:
            old = states[1][step.before(t), b, j]
            admitted = gate(0, old, t, b, j)
            kept = 1 - admitted if input_forget else gate(2, old, t, b, j)
            return kept * old + admitted * others[0](step.gate(product, 3, t, b, j))

        def next_hidden(t: Any, b: Any, j: Any) -> Any:
            """As in ONNX Runtime, the cell is not clipped."""
            return gate(1, cell[t, b, j], t, b, j) * _activate(activations[2], None, cell[t, b, j])

        cell = updated(states[1], next_cell)
        updates = [updated(states[0], next_hidden), cell]

    def first_row(start: Tensor) -> Tensor:
        return tabulate((1, *shape[1:]), lambda _, b, j: start[side, b, j], "initial")

    return te.scan(
        list(map(first_row, starts)), updates, states, name=kind.lower(), reverse=reverse
    )


@built_in(inputs=2)
def sequence_of(rows: Operand, lengths: Operand = None, *, reverse: bool) -> Tensor:
    """The state after each step, and 0 past the end of a sequence, with an axis for directions."""

    def element(t: Any, _: Any, b: Any, j: Any) -> Any:
        value = rows[t if reverse else t + 1, b, j]
        return value if lengths is None else te.if_then_else(t < lengths[b], value, 0)

    return tabulate((rows.shape[0] - 1, 1, *rows.shape[1:]), element, "sequence")


@built_in(inputs=2)
def final_state(rows: Operand, lengths: Operand = None, *, reverse: bool) -> Tensor:
    """As in ONNX Runtime, that of a sequence whose length is given as 0 is 0."""

    def element(_: Any, b: Any, j: Any) -> Any:
        if lengths is None:
            return rows[0 if reverse else rows.shape[0] - 1, b, j]
        # A length that is out of range becomes a row that is, which the kernel refuses.
        is_valid = te.all(lengths[b] >= 0, lengths[b] < rows.shape[0])
        row = te.if_then_else(is_valid, 0, -1) if reverse else lengths[b]
        return te.if_then_else(lengths[b] == 0, 0, rows[row, b, j])

    return tabulate((1, *rows.shape[1:]), element, "final")


def _register(kind: str, gates: int, default_activations: tuple[str, ...]) -> None:
    @converts(kind)
    def convert(
        x: Tensor,
        w: Tensor,
        r: Tensor,
        bias: Tensor | None = None,
        lengths: Tensor | None = None,
        initial_h: Tensor | None = None,
        initial_c: Tensor | None = None,
        peepholes: Tensor | None = None,
        *,
        direction: Direction,
        layout: Literal[0, 1] = 0,
        hidden_size: int | None = None,
        activations: Sequence[str] = (),
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        clip: float | None = None,
        linear_before_reset: int = 0,
        input_forget: int = 0,
        quantized_product: Callable[[], Tensor] | None = None,
    ) -> list[Tensor]:
        """A quantized layer has its own product with the inputs, and rounds its states."""

        def time_first(tensor: Tensor) -> Tensor:
            """And back again. For a state, it is the directions that come first."""
            return ops.transpose(tensor, (1, 0, 2)) if layout else tensor

        expect_dtype("X", x)
        expect_rank("X", x, 3, 3)
        expect_rank("R", r, 3, 3)
        expect(clip is None or clip > 0, "clip", clip, "a positive number")
        x = time_first(x)
        ways = [False, True] if direction == "bidirectional" else [direction == "reverse"]
        sides, batch, size = len(ways), x.shape[1], hidden_size or r.shape[2]
        state_shape = (batch, sides, size) if layout else (sides, batch, size)
        for role, tensor, shape in [
            ("W", w, (sides, gates * size, x.shape[2])),
            ("R", r, (sides, gates * size, size)),
            ("B", bias, (sides, 2 * gates * size)),
            ("sequence_lens", lengths, (batch,)),
            ("initial_h", initial_h, state_shape),
            ("initial_c", initial_c, state_shape),
            ("P", peepholes, (sides, 3 * size)),
        ]:
            if tensor is not None:
                expect_shape(role, tensor, shape)
        count = len(default_activations)
        names = activations or default_activations * sides
        # RNN's default has two, whatever the direction.
        fits = len(names) == count * sides or (kind == "RNN" and len(names) == 2)
        expect(fits, "activations", names, f"{count} for each direction")
        # Each function takes the next alpha and the next beta, if it has any.
        supplies = iter(activation_alpha), iter(activation_beta)
        functions = [named(name, *supplies) for name in names]

        units = sides * gates * size
        if quantized_product:
            projected = quantized_product()
        else:
            projected = ops.matmul(x, ops.reshape(w, (units, x.shape[2])), transpose_b=True)
        if bias is not None:
            projected = ops.add(projected, ops.reshape(window(bias, 1, 0, gates * size), (units,)))
        zeros = filled((sides, batch, size), 0, x.dtype)
        first_h, first_c = (zeros if s is None else time_first(s) for s in (initial_h, initial_c))
        columns = []
        for side, reverse in enumerate(ways):
            rows = recurrence(
                projected,
                r,
                first_h,
                first_c if kind == "LSTM" else None,
                bias=bias,
                lengths=lengths,
                peepholes=peepholes,
                kind=kind,
                side=side,
                reverse=reverse,
                activations=functions[side * count : (side + 1) * count],
                clip=clip,
                linear_before_reset=bool(linear_before_reset),
                input_forget=bool(input_forget),
                is_rounded=bool(quantized_product),
            )
            rows = rows if isinstance(rows, tuple) else (rows,)
            finals = [final_state(x, lengths, reverse=reverse) for x in rows]
            columns.append([sequence_of(rows[0], lengths, reverse=reverse), *finals])
        y, *finals = (
            ops.concat(parts, int(n == 0)) if sides > 1 else parts[0]
            for n, parts in enumerate(zip(*columns, strict=True))
        )
        return [ops.transpose(y, (2, 0, 1, 3)) if layout else y, *map(time_first, finals)]


for _kind, (_gates, _defaults) in _KINDS.items():
    _register(_kind, _gates, _defaults)


@converts("com.microsoft.DynamicQuantizeLSTM", "T Q Q T? I? T? T? T? T Q T Q -> T T T")
def _quantized_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    *,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    activations: tuple[str, ...] = (),
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    clip: float | None = None,
    input_forget: int = 0,
) -> Any:
    """The weights are transposed bytes, with a scale for each direction or for each unit."""
    expect_rank("W", w, 3, 3)
    expect_rank("R", r, 3, 3)
    sides, depth, units = w.shape

    def by_unit(values: Tensor) -> Tensor:
        rows = ops.reshape(values, (sides if values.shape not in ((), (1,)) else 1, -1))
        expect_broadcast("scale or zero point", rows, (sides, units))
        spread = ops.reshape(broadcast_to(rows, (sides, units)), (sides * units,))
        return (folded([values], [spread]) or [spread])[0]

    def product() -> Tensor:
        columns = ops.reshape(ops.transpose(w, (1, 0, 2)), (depth, sides * units))
        return dynamic_quantize_matmul(x, columns, by_unit(w_scale), by_unit(w_zero))

    rows = ops.reshape(ops.transpose(r, (0, 2, 1)), (sides * units, r.shape[1]))
    real = dequantize(rows, by_unit(r_scale), by_unit(r_zero), axis=0)
    return CONVERTERS["LSTM"].function(
        x,
        ops.transpose(w, (0, 2, 1)),
        ops.reshape(real, (sides, units, r.shape[1])),
        *(bias, lengths, initial_h, initial_c, peepholes),
        direction=direction,
        hidden_size=hidden_size,
        activations=activations,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        clip=clip,
        input_forget=input_forget,
        quantized_product=product,
    )
