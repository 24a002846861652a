"""A buffer that becomes an output lies in it, wherever that cannot change the answer."""

import random

import numpy as np
import pytest

import schedules
import targets
import te
import tuner
from schedules.lower.cpu import outputs
from tests.fuzz.accesses import check_accesses
from tests.fuzz.steps import random_schedule
from tests.helpers import assert_same, whole_numbers

LAST = {
    "scaled": lambda X, E, S, i, j: E[i, j] * S[i],
    "with its input": lambda X, E, S, i, j: E[i, j] * S[i] + X[i, j],
    "shifted": lambda X, E, S, i, j: E[i, te.max(j - 1, 0)] + S[i],
    "two places": lambda X, E, S, i, j: E[i, j] + E[i, 0] + S[i],
    "transposed": lambda X, E, S, i, j: E[j, i] + S[i],
}


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(outputs, "LEAST_SHARED_BYTES", 0)


def formulas(name="scaled", columns=13):
    X, k = te.placeholder((13, 13), name="X"), te.reduce_axis((0, 13))
    E = te.compute(X.shape, lambda i, j: X[i, j] * 2, name="E")
    S = te.compute((13,), lambda i: te.sum(E[i, k], axis=k), name="S")
    return X, E, S, te.compute((13, columns), lambda i, j: LAST[name](X, E, S, i, j), name="Y")


def is_shared(s, args):
    """Having checked the kernel, with arrays that are distinct and then, if they can be, one."""
    X, Y = args
    check_accesses(program := schedules.lower(s, args), {})
    kernel = targets.build(s, args, "llvm -threads=2")
    (source, target), x = kernel.parameters, whole_numbers(13, 13)
    expected, x = te.evaluate(Y, {X: x}), source.pack(x).copy()
    assert_same(target.unpack(kernel(x)), expected, s.to_python())
    if source.shape == target.shape:
        kernel.benchmark(x, x, seconds=0)  # which copies nothing for being small
        assert_same(target.unpack(x), expected, s.to_python())
    return "E = " not in str(program) and "E = " in str(schedules.lower(s, args, until="assemble"))


@pytest.mark.parametrize(
    ("name", "columns", "place", "expected"),
    [
        ("scaled", 13, None, True),
        ("scaled", 13, 0, True),
        ("scaled", 13, 1, True),
        ("scaled", 13, 2, False),  # each tile needs the whole row, and the others' are finished
        ("scaled", 12, 1, False),
        *((name, 13, 1, False) for name in list(LAST)[1:]),
    ],
)
def test_only_an_iterations_own_elements_are_used(name, columns, place, expected, any_size):
    X, E, S, Y = formulas(name, columns)
    s = schedules.create_schedule(Y)
    loops = [*s[Y].split(Y.op.axis[0], 4), s[Y].split(Y.op.axis[1], 4)[0]]
    for stage in (S, E) if place is not None else ():
        s[stage].compute_at(s[Y], loops[place])
    assert is_shared(s, [X, Y]) == expected


def test_no_schedule_changes_the_answer(any_size):
    (X, _, _, Y), verdicts = formulas(), set()
    for seed in range(40):
        s = random_schedule(random.Random(seed), [X, Y])
        verdicts.add(is_shared(s, [X, Y]))
    assert verdicts == {False, True}


def test_a_softmax_of_long_rows_needs_no_row_of_workspace_and_works_in_place():
    X = te.placeholder((9, 40000))
    kernel, x = tuner.build([X, te.ops.softmax(X)]), whole_numbers(9, 40000)
    expected = kernel(x)
    assert kernel.workspace_bytes < 40000 and np.allclose(expected.sum(axis=1), 1, atol=1e-4)
    assert np.shares_memory(kernel._prepare([x, x])[1][0], x)
    assert_same(kernel(x, x), expected)
