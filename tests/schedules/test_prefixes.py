"""`factor_scan` gives the rows that the scan would."""

import numpy as np
import pytest

import schedules
import targets
import te
from schedules import ScheduleError
from tests.helpers import assert_same, whole_numbers


def running(step, X, reverse=False, rows=1):
    """Along the last axis of X, from its first column."""
    count, length = X.shape
    S = te.placeholder((count, length + 1), X.dtype, "S")
    first = te.compute((count, rows), lambda c, _: te.const(3, X.dtype))
    before, own = (1, 0) if reverse else (-1, -1)
    update = te.compute(S.shape, lambda c, t: step(S[c, t + before], X[c, t + own]), "update")
    return te.scan(first, update, S, axis=1, reverse=reverse)


@pytest.mark.parametrize(
    ("step", "dtype", "reverse", "length"),
    [
        (lambda s, x: s + x, "float32", False, 24),
        (lambda s, x: 2 * x + s, "int8", True, 29),
        (te.max, "float16", True, 3),
        (te.min, "int32", False, 1),
    ],
)
def test_blocks_and_blocks_of_blocks_give_every_row(step, dtype, reverse, length):
    X = te.placeholder((2, length), dtype)
    S, x = running(step, X, reverse), (9 * whole_numbers(2, length)).astype(dtype)
    s = schedules.create_schedule(S)
    s.factor_scan(s.factor_scan(S, 4), 3)
    assert_same(targets.build(schedules.replay(S, s.to_json()), [X, S])(x), te.evaluate(S, {X: x}))


def test_a_symbolic_length_may_be_anything():
    X = te.placeholder((2, te.var("n")))
    s = schedules.create_schedule(S := running(lambda s, x: s + x, X))
    s.factor_scan(S, 4)
    kernel = targets.build(s, [X, S])
    for x in (whole_numbers(2, n) for n in (0, 1, 4, 5, 11)):
        assert_same(kernel(x), np.cumsum(np.insert(x, 0, 3, axis=1), axis=1))


@pytest.mark.parametrize(
    ("step", "dtype", "rows"),
    [
        (lambda s, x: s / 2 + x, "float32", 1),
        (lambda s, x: s + s * x, "float32", 1),
        (lambda s, x: s - x, "int32", 1),
        (lambda s, x: s + x, "float16", 1),
        (lambda s, x: s + x, "int32", 2),
    ],
)
def test_a_scan_that_is_no_running_total_is_refused(step, dtype, rows):
    S = running(step, te.placeholder((2, 9), dtype), rows=rows)
    with pytest.raises(ScheduleError, match="each step must be the sum, the maximum or the min"):
        schedules.create_schedule(S).factor_scan(S, 4)


def test_what_else_is_refused():
    S = running(te.max, X := te.placeholder((2, 9)))
    s, [update] = schedules.create_schedule(S), S.op.update
    for tensor, length, words in [
        (X, 4, "not a scan"),
        (S, 1, "from 2 to 64"),
        (S, 2.0, "not 2.0"),
    ]:
        with pytest.raises(ScheduleError, match=words):
            s.factor_scan(tensor, length)
    s[update].parallel(update.op.axis[0])
    with pytest.raises(ScheduleError, match="scheduled already"):
        s.factor_scan(S, 4)
