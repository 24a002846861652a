"""Long graphs need no deep recursion, and lowering's work grows with their length."""

import cProfile

import numpy as np
import pytest

import schedules
import targets
import te
from tests.helpers import assert_same


def chain(length, placement, formula=lambda X, i: X[i] + 1):
    tensors = [te.placeholder((8,), "int64")]
    for _ in range(length):
        tensors.append(te.compute((8,), lambda i: formula(tensors[-1], i)))
    first, *middle, last = tensors
    s = schedules.create_schedule(last)
    for tensor in middle:
        if placement == "inlined":
            s[tensor].compute_inline()
        elif placement == "attached":
            s[tensor].compute_at(s[last], last.op.axis[0])
    return s, [first, last]


def calls_to_lower(s, args):
    with cProfile.Profile() as profile:
        schedules.lower(s, args, until="unroll_loops")
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("placement", ["root", "inlined", "attached"])
def test_a_thousand_stages_take_ten_times_the_work_of_a_hundred(placement):
    calls = []
    for length in (100, 1000):
        s, (A, B) = chain(length, placement)
        calls.append(calls_to_lower(s, [A, B]))
        a = np.arange(8)
        assert_same(targets.build(s, [A, B])(a), a + length)
        assert_same(te.evaluate(B, {A: a}), a + length)
    assert calls[1] < 12 * calls[0]


@pytest.mark.parametrize(
    "formula",
    [lambda X, i: X[i * 3 % 7] + X[(i * 5 + 1) % 8], lambda X, i: X[(i // 2 + i * i) % 8]],
    ids=["values", "indices"],
)
def test_exponential_inlining_is_refused_by_its_limit(formula):
    with pytest.raises(schedules.ScheduleError, match=r"inlining into .*,000 .*which is the limit"):
        schedules.lower(*chain(60, "inlined", formula))
