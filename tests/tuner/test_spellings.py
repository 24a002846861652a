"""Formulas that mean the same get the same schedule."""

import json
from pathlib import Path

import numpy as np
import pytest

import targets
import te
import tuner
from tests.reducers import CHOICES, first_wins
from tests.schedules.test_reducers import assert_as_evaluated, over_rows
from tests.tuner.test_space import assert_kernel_is_right, space_of
from tuner.measure.inputs import random_inputs
from tuner.records import jsonl
from tuner.records.database import Database
from tuner.records.schema import Record
from tuner.workload import Workload

TARGETS = ["llvm -threads=2", "llvm -mcpu=haswell -threads=1", "cuda -arch=sm_90"]


def own(combine, identity):
    return te.comm_reducer(combine, lambda _: identity)


REDUCERS = {
    "sum": [te.sum, own(lambda x, y: x + y, 0), own(lambda x, y: y + x, 0)],
    "max": [te.max, own(te.max, -np.inf), own(lambda x, y: te.max(y, x), -np.inf)],
    "min": [te.min, own(te.min, np.inf), own(lambda x, y: te.min(y, x), np.inf)],
}


def rows(reducer, shape=(256, 4096)):
    X, k = te.placeholder(shape), te.reduce_axis((0, shape[1]))
    results = te.compute(shape[:1], lambda i: reducer(X[i, k], k))
    return [X, *(results if isinstance(results, tuple) else [results])]


def pairs(term, shape=(512, 256), reducer=te.sum, is_one=False, dtype="float32"):
    """A reduction for each row of A with each row of B, which may be A."""
    A, k = te.placeholder(shape, dtype), te.reduce_axis((0, shape[1]))
    B = A if is_one else te.placeholder(shape, dtype)
    at = term(A, B)
    D = te.compute((shape[0],) * 2, lambda i, j: reducer(at(i, j, k), k))
    return [A, D] if is_one else [A, B, D]


def named(A, B):
    return lambda i, j, k: (gap := A[i, k] - B[j, k]) * gap


def twice(A, B):
    return lambda i, j, k: (A[i, k] - B[j, k]) * (A[i, k] - B[j, k])


def squared(A, B):
    return lambda i, j, k: (A[i, k] - B[j, k]) ** 2


def broadcast(A, B):
    gaps = te.compute((A.shape[0], *B.shape), lambda i, j, k: A[i, k] - B[j, k])
    return lambda i, j, k: gaps[i, j, k] * gaps[i, j, k]


def product(A, B):
    return lambda i, j, k: A[i, k].astype("float32") * B[j, k].astype("float32")


def of_a_stage(A, _):
    scaled = te.compute(A.shape, lambda i, k: A[i, k] * 2 + 1)
    return product(scaled, scaled)


def neighbours(A, B):
    return lambda i, j, k: A[i, k] * B[j, k // 2] - A[i, k] * B[j, k // 2 + 1]


def default_steps(args, target):
    space = space_of(Workload.of(args), target=target)
    return json.loads(space.schedule(space.promising[0]).to_json())["steps"]


def default_choices(args, target):
    """By knob, without the number of the stage, which depends on how many inputs there are."""
    space = space_of(Workload.of(args), target=target)
    return {name.partition(": ")[2]: x for name, x in space.choices(space.promising[0]).items()}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", REDUCERS)
def test_a_users_reducer_gets_the_schedule_of_the_built_in_one(name, target):
    for declare in (rows, lambda reducer: pairs(product, reducer=reducer)):
        first, *others = (default_steps(declare(x), target) for x in REDUCERS[name])
        assert others == [first, first]


@pytest.mark.parametrize("name", REDUCERS)
def test_a_users_reducer_gets_the_code_of_the_built_in_one(name):
    assert len({tuner.build(rows(x, (9, 300))).source("asm") for x in REDUCERS[name]}) == 1


@pytest.mark.parametrize("target", TARGETS)
def test_writing_an_expression_twice_is_the_same_as_naming_it(target):
    first, *others = (default_steps(pairs(x), target) for x in (named, twice, squared))
    assert others == [first, first]


@pytest.mark.parametrize("target", TARGETS)
def test_an_operand_is_packed_wherever_it_is_read(target):
    wanted = default_choices(pairs(named), target)
    assert default_choices(pairs(twice, is_one=True), target) == wanted
    assert default_choices(pairs(broadcast), target) == wanted


def test_a_matrix_times_itself_runs_on_tensor_cores():
    one, two = (pairs(product, is_one=x, dtype="float16") for x in (True, False))
    assert default_choices(one, TARGETS[2]) == default_choices(two, TARGETS[2])
    assert default_choices(one, TARGETS[2])["sketch"] == "tensorcores"


def assert_points_are_right(args, target, count):
    workload = Workload.of(args)
    space, inputs = space_of(workload, target=target), random_inputs(workload)
    for point in [space.promising[0], *space.promising[1 :: len(space.promising) // count + 1]]:
        kernel = targets.build(space.schedule(point), workload.args, target)
        assert_kernel_is_right(kernel, workload, inputs)


@pytest.mark.parametrize("term", [twice, broadcast, of_a_stage, neighbours])
def test_copies_for_single_accesses_are_right(term):
    assert_points_are_right(pairs(term, (70, 40), is_one=True), TARGETS[0], 4)


@pytest.mark.parametrize(("term", "dtype"), [(broadcast, "float32"), (product, "float16")])
def test_copies_for_single_accesses_are_right_on_a_gpu(term, dtype, gpu):
    workload = Workload.of(pairs(term, (40, 32), is_one=True, dtype=dtype))
    space, inputs = space_of(workload, target=gpu), random_inputs(workload)
    sketches = space.knobs[0].options
    for sketch in ("staged", "outerproducts" if dtype == "float32" else "tensorcores"):
        point = np.zeros_like(space.promising[0])
        point[0] = sketches.index(sketch)
        kernel = targets.build(space.schedule(point), workload.args, gpu)
        assert_kernel_is_right(kernel, workload, inputs)


@pytest.mark.parametrize("name", ["first", "payload"])
def test_every_point_of_the_space_keeps_the_order_of_ties(name):
    args = over_rows(CHOICES[name], shape := (5, 3, 70))
    space = space_of(Workload.of(args))
    for point in space.sample(8, np.random.default_rng(0)):
        assert_as_evaluated(targets.build(space.schedule(point), args, TARGETS[0]), args, shape)


def test_a_gpus_threads_share_the_rows_of_an_argmax():
    args = over_rows(CHOICES["first"], (256, 4096))
    assert default_choices(args, TARGETS[2])["sketch"] == "across"


def stored_spellings():
    argmax = te.comm_reducer(first_wins, lambda *_: (-1, -np.inf))
    return [
        rows(REDUCERS["sum"][2], (8, 64)),
        rows(lambda x, k: argmax((k, x), k), (8, 64)),
        pairs(twice, (16, 8)),
        pairs(twice, (16, 8), is_one=True),
        pairs(broadcast, (16, 8)),
    ]


def test_records_from_before_spellings_were_merged_are_found_and_replay(db, monkeypatch):
    with Database(db, create=True) as database:
        jsonl.import_lines(database, Path(__file__).with_name("stored") / "spellings-2.jsonl")
    monkeypatch.setattr(Record, "ran_on", lambda task, cpu: True)
    for args in stored_spellings():
        workload = Workload.of(args)
        kernel = tuner.build(args, require_record=True)
        assert_kernel_is_right(kernel, workload, random_inputs(workload))
