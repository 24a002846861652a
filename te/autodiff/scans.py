"""The gradient of a scan: a scan in the other direction.

The forward scan's result has every row, so its steps can be written again as plain formulas, which
read a *window* of earlier rows. With h[t] = tanh(a * h[t - 1] + x[t]):

    window[t] = h[t - 1]            step[t] = tanh(a * window[t] + x[t])

The gradient of `window` follows from that of `step` like any other. But a step's gradient is that
of its row of h plus what the later windows give it, and that is the recurrence:

    dstep[t] = dh[t] + dwindow[t + 1]            dwindow[t] = dstep[t] * (1 - step[t] ** 2) * a

Only this is sequential. With `dstep` known, the gradients of `a` and `x` are plain formulas over
all steps at once. It is backpropagation through time (Werbos, 1990).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from te.arith import ONE, ZERO, Index, maximum
from te.autodiff.formulas import (
    added,
    as_formula,
    declared,
    or_zero,
    reduce_axis,
    resized_axes,
    substituted,
    zeros_like,
)
from te.autodiff.stages import Part, from_nothing
from te.errors import DeclarationError
from te.lang import dtypes, placeholder, reductions
from te.lang.bounds import lag
from te.lang.declare import checked_compute
from te.lang.expr import Axis, Expr, rewrite
from te.lang.tensor import ComputeOp, Read, ScanOp, Tensor, spatial_axes
from te.operator.graph import copy_of

# From some tensors with their gradients, to those of the tensors that they are computed from. It
# takes those that are wanted, and those at which it stops.
Backward = Callable[[Sequence[Part], Sequence[Tensor], Sequence[Tensor]], Mapping[Tensor, Tensor]]


def outside_inputs(op: ScanOp) -> list[Tensor]:
    """What its steps read, other than the states and each other."""
    inside = {*op.cell, *(x.op for x in op.state_placeholder)}
    return list(dict.fromkeys(x for y in op.cell for x in y.input_tensors if x.op not in inside))


def scan_parts(
    op: ScanOp, heads: Mapping[Tensor, Tensor], wanted: Sequence[Tensor], backward: Backward
) -> Iterator[Part]:
    steps = _Steps(op)
    floats = [n for n, x in enumerate(op.outputs) if x.dtype in dtypes.FLOATS]
    given = {n: heads.get(op.output(n)) or zeros_like(op.output(n)) for n in floats}
    windows, leaves = [steps.windows[n] for n in floats], [*steps.windows, *outside_inputs(op)]

    def of_steps(of_windows: Sequence[Tensor]) -> list[Part]:
        later = (steps.from_windows(x, ZERO, steps.count) for x in of_windows)
        own = (steps.rows(given[n], steps.first, steps.count) for n in floats)
        totals = (added(pair, f"{op.name}.step.grad") for pair in zip(own, later, strict=True))
        return [(steps.updates[n], x) for n, x in zip(floats, totals, strict=True)]

    states = [placeholder(x.shape, x.dtype, f"{x.name}.grad") for x in windows]
    found = backward(of_steps(states), windows, leaves)
    updates = [copy_of(found.get(x) or zeros_like(x), f"{x.name}.grad") for x in windows]
    try:
        results = from_nothing(f"{op.name}.grad", updates, states, steps.axis, not op.time.reverse)
    except DeclarationError as error:
        raise DeclarationError(
            f"scan '{op.name}' has no gradient, which would be {error}"
        ) from None
    yield from backward(of_steps(results), wanted, leaves).items()
    start = op.length - op.start if op.time.reverse else ZERO
    for n, result in zip(floats, results, strict=True):
        own = steps.rows(given[n], start, op.start)
        later = steps.from_windows(result, steps.first - start, op.start)
        yield op.init[n], added([own, later], f"{op.init[n].name}.grad")


class _Steps:
    """A scan's cell as plain formulas, with a row for each step that it computes."""

    def __init__(self, op: ScanOp) -> None:
        self.op, self.axis = op, op.time.dimension
        self.count = maximum(op.length - op.start, ZERO)
        self.first = ZERO if op.time.reverse else op.start  # the row of the first of those
        self._ahead = -1 if op.time.reverse else 1
        self.windows = list(map(self._window, op.state_placeholder, op.outputs))
        self._new: dict[Tensor, Tensor] = {}
        for step in op.cell:
            assert isinstance(step, ComputeOp)
            self._new.update(zip(step.outputs, self._plain(step).outputs, strict=True))
        self.updates = [self._new[x] for x in op.update]

    def rows(self, x: Tensor, start: Index, count: Index) -> Tensor:
        """A short scan may not have all the rows of its init."""
        axes = self._axes(x, count)
        row = axes[self.axis].var.index + start
        return declared(x.name, axes, or_zero(x, self._at(axes, as_formula(row))))

    def from_windows(self, x: Tensor, shift: Index, count: Index) -> Tensor:
        """The gradient of some rows, from that of the windows. Step 0 has their row `shift`."""
        axes, depth = self._axes(x, count)[:-1], x.extents[-1]
        back = reduce_axis("back", depth)
        lags = ZERO if depth == ONE else back.var.index
        step = axes[self.axis].var.index - shift + (lags + 1) * self._ahead
        term = or_zero(x, [*self._at(axes, as_formula(step)), as_formula(lags)])
        return declared(x.name, axes, term if depth == ONE else reductions.sum(term, back))

    def _window(self, state: Tensor, result: Tensor) -> Tensor:
        """Its last axis goes back in time, as far as any step looks."""
        depth = ONE
        for step in self.op.cell:
            assert isinstance(step, ComputeOp)
            for read in (x for x in step.reads if x.tensor is state):
                back = lag(read, step.axis[self.axis], self.op.time)
                is_bounded = back.high < self.op.length.high
                own = Index.of(int(back.high)) if is_bounded else self.op.length
                depth = maximum(depth, own)
        axes, [back_axis] = self._axes(result, self.count), spatial_axes(["back"], [depth])
        row = axes[self.axis].var.index + self.first - (back_axis.var.index + 1) * self._ahead
        formula = or_zero(result, self._at(axes, as_formula(row)))
        return declared(f"{state.name}.window", [*axes, back_axis], formula)

    def _plain(self, step: ComputeOp) -> ComputeOp:
        axes = self._axes(step.output(0), self.count)
        now, states = axes[self.axis], self.op.state_placeholder

        def redirect(node: Expr, indices: list[Expr]) -> Expr | None:
            if isinstance(node, Read) and node.tensor in states:
                back = (step.axis[self.axis] - indices[self.axis]) * self._ahead - 1
                return self.windows[states.index(node.tensor)](*self._at(indices, now), back)
            if isinstance(node, Read) and node.tensor in self._new:
                return self._new[node.tensor](*self._at(indices, now))
            return None

        row = as_formula(now.var.index + self.first)
        values = dict(zip(step.axis, self._at(axes, row), strict=True))
        return checked_compute(step.name, axes, substituted(rewrite(step.body, redirect), values))

    def _axes(self, x: Tensor, count: Index) -> list[Axis]:
        return resized_axes(x, self.axis, count)

    def _at(self, indices: Sequence[Expr], row: Expr) -> list[Expr]:
        return [*indices[: self.axis], row, *indices[self.axis + 1 :]]
