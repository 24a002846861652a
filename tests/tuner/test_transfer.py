"""What records do for other shapes. Times come from a made-up machine, so none is measured."""

import numpy as np
import pytest

import te
import tuner
from targets.target import parse_target
from tests.tuner.common import assert_multiplies, matmul, task_of
from tuner.records.database import Database
from tuner.records.schema import Record, Trial
from tuner.search import cost_model, transfer
from tuner.search.candidates import CandidateSpace
from tuner.search.transfer import Transfer

TARGET = "llvm -threads=1"
DEVICE = parse_target(TARGET)
UNSEEN = 96, 128, 80


def rows_of(space, points):
    return np.expm1(space.estimate(points).features[:, space.policy.features.index("rows")]).round()


def fussy(space, points):
    """A machine on which a register tile is slow unless it has just two rows."""
    return space.estimate(points).seconds * np.where(rows_of(space, points) == 2, 1, 4)


def as_estimated(space, points):
    return 3 * space.estimate(points).seconds


def record(db, args, machine=fussy, threads=1):
    """The default's neighbours, as if they had been tuned. Their traces are never replayed."""
    task = task_of(args, DEVICE)
    space = task.variants[0].space
    points = space.neighbours(space.promising[:1])
    trials = [
        Trial(str(n), "ok", seconds, choices=space.choices(point))
        for n, (point, seconds) in enumerate(zip(points, machine(space, points), strict=True))
    ]
    with Database(db, create=True) as database:
        database.add(Record.of(task.workload, "", TARGET, DEVICE.identity, threads), trials)


def transfer_for(db, task):
    with Database(db) as database:
        own = Record.of(task.workload, "", TARGET, DEVICE.identity, 1)
        return Transfer.from_all(database, task, own)


@pytest.fixture(scope="module")
def default():
    return task_of(matmul(*UNSEEN), DEVICE).variants[0].default[1].trace


def test_an_untuned_shape_gets_what_won_for_another(db, default, monkeypatch):
    record(db, matmul(64, 192, 48))
    kernel, task = tuner.build(matmul(*UNSEEN), TARGET), task_of(matmul(*UNSEEN), DEVICE)
    assert kernel.origin.startswith("the default schedule, improved by records of other shapes")
    assert_multiplies(kernel, *UNSEEN)
    monkeypatch.setenv("TUNE_CACHE", "off")
    variant = task.variants[0]
    [(point, trace)] = transfer_for(db, task).improvements(variant)
    assert kernel.trace == trace != default and rows_of(variant.space, point[None]) == 2

    space = CandidateSpace(variant, None, transfer_for(db, task), np.random.default_rng(0))
    assert space.evolution.propose(4, 0)[0].trace == trace


def test_a_layer_is_compiled_again_when_another_shape_is_recorded(db, monkeypatch):
    traces, compile_trace = [], tuner.network.layers.LayerTask._compile

    def spy(task, variant, trace):
        traces.append(trace)
        return compile_trace(task, variant, trace)

    def product(m, n, k):
        a, b = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B")
        return [a, b, te.ops.matmul(a, b)]

    monkeypatch.setattr("tuner.network.layers.LayerTask._compile", spy)
    tuner.compile_model(product(*UNSEEN), target=TARGET)
    record(db, product(64, 192, 48))
    engine = tuner.compile_model(product(*UNSEEN), target=TARGET)
    assert len(set(traces)) == 2 and not engine.layers[0].is_tuned
    assert_multiplies(lambda *arrays: engine.run(list(arrays))[0], *UNSEEN)


def test_records_that_agree_with_the_estimate_leave_the_default(db, default):
    record(db, matmul(64, 192, 48), as_estimated)
    kernel = tuner.build(matmul(*UNSEEN), TARGET)
    assert kernel.trace == default and "improved" not in kernel.origin


def test_records_of_other_dtypes_formulas_and_devices_do_not_load_xgboost(db, default, monkeypatch):
    X = te.placeholder((64, 192))
    record(db, [X, te.ops.softmax(X)])
    record(db, matmul(64, 192, 48, "float64"))
    record(db, matmul(64, 192, 48), threads=2)
    monkeypatch.delattr(cost_model, "load_xgboost")
    assert tuner.build(matmul(*UNSEEN), TARGET).trace == default


def test_an_imitation_that_has_failed_its_check_is_not_built(db, default):
    record(db, matmul(64, 192, 48))
    trace = tuner.build(matmul(*UNSEEN), TARGET).trace
    own = Record.of(task_of(matmul(*UNSEEN), DEVICE).workload, "", TARGET, DEVICE.identity, 1)
    with Database(db) as database:
        database.add(own, [Trial(trace, "wrong")])
    kernel = tuner.build(matmul(*UNSEEN), TARGET)
    assert trace != default == kernel.trace and "improved" not in kernel.origin


def test_a_build_does_without_a_broken_xgboost(db, default, monkeypatch):
    record(db, matmul(64, 192, 48))
    with monkeypatch.context() as broken:
        broken.delattr(cost_model.load_xgboost(), "DMatrix")
        assert tuner.build(matmul(*UNSEEN), TARGET).trace == default
    assert tuner.build(matmul(*UNSEEN), TARGET).trace != default


def test_searches_come_to_learn_from_every_record_and_from_the_nearest_first(db, monkeypatch):
    X, task = te.placeholder((64, 192)), task_of(matmul(*UNSEEN), DEVICE)
    record(db, [X, te.ops.softmax(X)])
    for m in (100, 20, 64):
        record(db, matmul(m, 128, 80))
    monkeypatch.setattr(transfer, "_NEW_RECORDS", 2)
    for rows, others in (([100, 64], 0), ([100, 64, 20], 1)):
        found = transfer_for(db, task)
        assert [x.record.workload().outputs[0].shape[0] for x in found.kin] == rows
        assert len(found.others) == others and all(x.evidence for x in (*found.kin, *found.others))


@pytest.mark.parametrize("seed", range(2))
def test_a_search_finds_what_the_estimate_ranks_low(seed):
    variant = task_of(matmul(*UNSEEN), DEVICE).variants[0]
    search = CandidateSpace(variant, None, Transfer(), np.random.default_rng(seed)).evolution
    for batch in range(6):
        points = np.array([x.point for x in search.propose(8, batch / 6)])
        for point, seconds in zip(points, fussy(variant.space, points), strict=True):
            search.observe(point, seconds)
    assert (rows_of(variant.space, points) == 2).sum() >= 6
