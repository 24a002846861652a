"""Recurrences, in the evaluator and in kernels."""

import re

import numpy as np
import pytest

import schedules
import targets
import te
import tuner
from te import serialize
from te.printer import Names, declaration_source

X = np.arange(35, dtype="float32").reshape(7, 5) % 11 - 4


def cumulative_sum(m=7, n=5):
    x, state = te.placeholder((m, n), name="X"), te.placeholder((m, n), name="state")
    init = te.compute((1, n), lambda _, i: x[0, i], name="init")
    update = te.compute((m, n), lambda t, i: state[t - 1, i] + x[t, i], name="update")
    return x, state, update, te.scan(init, update, state, inputs=[x])


def recurrent_layer():
    """h[t] = tanh(h[t - 1] @ W + X[t]), with h[0] = 0."""
    x, w, h = te.placeholder((7, 5), name="X"), te.constant(W), te.placeholder((7, 5), name="h")
    k = te.reduce_axis((0, 5), name="k")
    mixed = te.compute((7, 5), lambda t, i: te.sum(h[t - 1, k] * w[k, i], axis=k), name="mixed")
    update = te.compute((7, 5), lambda t, i: te.tanh(mixed[t, i] + x[t, i]), name="update")
    return x, h, mixed, update, te.scan(te.constant(np.zeros((1, 5), "float32")), update, h)


W = np.random.default_rng(0).standard_normal((5, 5), "float32") / 3


def expected_layer():
    h = np.zeros((7, 5))
    for t in range(1, 7):
        h[t] = np.tanh(h[t - 1] @ W + X[t])
    return h


def run(outputs, inputs, s=None):
    return targets.build(s or schedules.create_schedule(outputs), [*inputs, *outputs])(
        *inputs.values()
    )


def test_a_cumulative_sum_serves_every_size_with_a_parallel_vectorized_update():
    x, _, update, total = cumulative_sum(te.var("m"), te.var("n"))
    s = schedules.create_schedule(total.op)
    outer, inner = s[update].split(update.op.axis[1], 16)
    s[update].parallel(outer), s[update].vectorize(inner)
    kernel = targets.build(s, [x, total])
    for shape in [(1, 3), (7, 5), (30, 41), (4, 0)]:
        a = np.random.default_rng(0).integers(9, size=shape).astype("float32")
        np.testing.assert_array_equal(kernel(a), a.cumsum(axis=0))
        np.testing.assert_array_equal(te.evaluate(total, {x: a}), a.cumsum(axis=0))


def attach(s, h, mixed, update):
    s[mixed].compute_at(s[update], s[update].split(update.op.axis[1], 2)[0])


def cache_the_state(s, h, mixed, update):
    s[s.cache_read(h, "local", [mixed])].transform_layout(lambda t, k: [t // 4, k, t % 4])


def factor(s, h, mixed, update):
    s.rfactor(mixed, s[mixed].split(mixed.op.reduce_axis[0], 2)[1])
    s.cache_write(update, "local")


def block_time(s, h, mixed, update):
    s[mixed].transform_layout(lambda t, i: [t // 4, i, t % 4])


@pytest.mark.parametrize("steps", [lambda *_: None, attach, cache_the_state, factor, block_time])
def test_a_cell_of_several_stages_takes_any_schedule(steps):
    x, *cell, result = recurrent_layer()
    s = schedules.create_schedule(result)
    steps(s, *cell)
    np.testing.assert_allclose(run([result], {x: X}, s), expected_layer(), atol=1e-5)


def test_a_cell_stage_stores_one_row():
    x, *_, result = recurrent_layer()
    assert "mixed = global_buffer(float32[1, 5])" in str(
        schedules.lower(schedules.create_schedule(result), [x, result])
    )


def test_two_states_advance_together_from_two_initial_rows():
    a, b = (te.placeholder((12,), "int64") for _ in range(2))
    ones = te.constant([1, 1])
    next_a = te.compute((12,), lambda t: a[t - 1] + a[t - 2])
    next_b = te.compute((12,), lambda t: b[t - 1] + next_a[t])
    fibonacci, sums = te.scan([ones, ones], [next_a, next_b], [a, b])
    doubled = te.compute((12,), lambda t: 2 * sums[11 - t])
    for first, second in (run([fibonacci, doubled], {}), te.evaluate([fibonacci, doubled])):
        assert list(first) == [1, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144]
        assert list(second[::-1][1:]) == list(2 * (np.cumsum(first) - 1)[1:])


def test_an_update_may_reduce_over_the_whole_past():
    state, k = te.placeholder((9,), "int32"), te.reduce_axis((0, 9))
    update = te.compute((9,), lambda t: te.sum(state[k], axis=k, where=k < t))
    powers = te.scan(te.constant([1], "int32"), update, state)
    assert list(run([powers], {})) == list(te.evaluate(powers)) == [1, 1, 2, 4, 8, 16, 32, 64, 128]


def test_a_scan_is_tuned_recorded_and_printed():
    x, *_, result = recurrent_layer()
    np.testing.assert_allclose(tuner.tune([x, result], trials=4)(X), expected_layer(), atol=1e-5)
    scope = {"np": np, "te": te}
    exec(declaration_source([result], Names()), scope)
    assert len({serialize.structure_key(serialize.dump([y])) for y in (result, scope["scan"])}) == 1


def test_reading_before_the_start_outside_a_scan_is_refused():
    x, state, update, _ = cumulative_sum()
    for use in (
        lambda: schedules.create_schedule(update),
        lambda: te.evaluate(update, {x: X, state: X}),
    ):
        with pytest.raises(te.DeclarationError, match="reads 'state' out of bounds: index `t - 1`"):
            use()
    for shift in (lambda t, i: x[t - 1, i], lambda t, i: x[t, i] - x[t - 1, i]):
        with pytest.raises(te.DeclarationError, match="out of bounds"):
            te.compute(x.shape, shift)


def row(formula, rows=7):
    return te.compute((rows, 5), formula, name="row")


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda i, u, h: te.scan([i, i], u, h), "one init, one update and one state"),
        (lambda i, u, h: te.scan(i, u, u), "must be a placeholder"),
        (lambda i, u, h: te.scan(i, i, h), "shape and dtype of"),
        (lambda i, u, h: te.scan(te.placeholder((1, 4)), u, h), "must be the first rows"),
        (lambda i, u, h: te.scan(row(lambda t, j: h[t, j], 1), u, h), "depends on the state"),
        (lambda i, u, h: te.scan(i, row(lambda t, j: h[t, j] + 1), h), "only earlier rows"),
        (lambda i, u, h: te.scan(i, row(lambda t, j: h[t - 2, j] + 1), h), "2 rows back"),
        (lambda i, u, h: te.scan(i, row(lambda t, j: u[6 - t, j]), h), "at its own row"),
        (
            lambda i, u, h: te.scan(i, row(lambda t, j: row(lambda *_: h[0, 0], 1)[0, j]), h),
            "a row for each step",
        ),
        (lambda i, u, h: te.scan(i, 3, h), "takes tensors"),
        (lambda i, u, h: te.evaluate([te.scan(i, u, h), u]), "exists only inside scan"),
        (
            lambda i, u, h: te.evaluate(row(lambda *x: te.scan(i, u, h)[x] + u[x])),
            "only inside scan",
        ),
    ],
)
def test_a_malformed_scan_is_refused(declare, message):
    h = te.placeholder((7, 5), name="h")
    with pytest.raises(te.DeclarationError, match=re.escape(message)):
        declare(te.placeholder((1, 5)), row(lambda t, j: h[t - 1, j] * 2), h)


def test_the_parts_of_a_scan_stay_where_it_needs_them():
    x, state, update, total = cumulative_sum()
    s = schedules.create_schedule(total)
    for step in (s[update].compute_inline, lambda: s[total].transform_layout("HW->WH")):
        with pytest.raises(schedules.ScheduleError, match="'scan' needs it whole and row-major"):
            step()
    with pytest.raises(schedules.ScheduleError, match="'state' exists only inside scan"):
        schedules.lower(s, [x, state, total])
