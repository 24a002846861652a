"""The check that every candidate must pass."""

import numpy as np
import pytest

import te
from tests.tuner.common import matmul
from tuner.measure.inputs import random_inputs
from tuner.measure.judge import Judge, WrongAnswer
from tuner.workload import Workload


def judged(args):
    workload = Workload.of(args)
    inputs = random_inputs(workload)
    judge, right = Judge(workload, inputs), te.evaluate(args[-1], inputs)
    judge.trust([right])
    return judge, right, list(inputs.values())


def test_another_order_of_summation_passes():
    judge, _, (a, b) = judged(matmul(100, 90, 2000))
    judge.check([np.cumsum(a[:, ::-1, None] * b[::-1], axis=1)[:, -1]])


def test_a_sum_without_its_last_term_fails():
    judge, _, (a, b) = judged(matmul(100, 90, 2000))
    with pytest.raises(WrongAnswer, match=r"C\[\d+, \d+\] is .* expected"):
        judge.check([a[:, :-1] @ b[:-1]])


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "bool"])
def test_any_one_element_left_unwritten_fails(dtype):
    x = te.placeholder((300, 300), dtype)
    judge, right, _ = judged([x, te.compute(x.shape, lambda i, j: te.max(x[j, i], x[i, j]))])
    poisoned = np.empty_like(right)
    judge.poison([poisoned])
    for place in [(17, 201), (150, 3), (298, 298)]:
        output = right.copy()
        output[place] = poisoned[place]
        with pytest.raises(WrongAnswer, match=rf"\[{place[0]}, {place[1]}\]"):
            judge.check([output])


def test_a_wrong_default_is_not_trusted():
    judge, right, _ = judged(matmul(100, 90, 20))
    right[-1] += 0.01
    judge.trust([right])
    with pytest.raises(WrongAnswer):
        judge.check([right])


def test_random_indices_are_valid_and_other_inputs_signed():
    table, rows = te.placeholder((5,)), te.placeholder((1000,), "int64")
    picked = te.compute((1000,), lambda i: table[rows[i]])
    inputs = random_inputs(Workload.of([table, rows, picked]))
    assert set(inputs[rows]) == set(range(5))
    assert inputs[table].min() < 0 < inputs[table].max()
