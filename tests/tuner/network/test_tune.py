"""What a search finds for a layer is kept only if it pays inside the network."""

import functools
import itertools

import numpy as np
import pytest

import te
import tuner
from targets.target import parse_target
from targets.timing import LoadedKernel
from tuner.measure import caches
from tuner.measure.pool import LocalRunner, worker_count
from tuner.measure.process import WorkerProcess
from tuner.network import compiler, retiming, tune
from tuner.records.database import Database
from tuner.records.schema import ranked
from tuner.search.budget import Budget


@pytest.fixture
def network(db, monkeypatch):
    """Two layers, whose searches are won by their latest trials, measured at a very slow moment."""
    run = tune.run

    def rigged(task, progress, *arguments, **options):
        progress.budget = Budget.of(None, 1 if task.lookup.winner else 2)
        record = run(task, progress, *arguments, **options).record
        with Database(db) as database:
            *others, latest = (x.entry for x in database.trials(record))
            database.record_remeasurement(record, {latest: 1.0}, others)

    monkeypatch.setattr(tune, "run", rigged)
    monkeypatch.setattr(tune, "_gains", lambda tasks, _: dict.fromkeys(tasks, 1.0))
    x = te.placeholder((1, 32, 14, 14), name="x")
    y = te.ops.conv(x, np.ones((48, 32, 1, 1), "float32"))
    y = te.ops.conv(y, np.ones((16, 48, 1, 1), "float32"))
    return {"model": [x, y], "formats": {x: "HWC", y: "HWC"}}


@pytest.fixture
def tuned(network, db, monkeypatch):
    """Give it the layers' times in each engine that is timed, in order. It gives each's winner."""

    def winners(*times):
        watches = iter(times)
        monkeypatch.setattr(retiming, "stopwatch", lambda engine: next(watches).copy)
        engine = tuner.compile_model(**network, seconds=600)
        assert next(watches, None) is None
        assert engine.layers == tuner.compile_model(**network).layers
        assert not engine.reformats  # the slow moment says nothing against the format
        with Database(db) as database:
            trials = list(map(database.trials, database.records()))
        return [(x.index(best := ranked(x)[0]), best.retimed) for x in trials]

    return winners


def test_each_layer_keeps_its_faster_schedule_and_its_time_in_the_network(tuned, monkeypatch):
    start, started = WorkerProcess.__init__, []
    monkeypatch.setattr(WorkerProcess, "__init__", lambda x: started.append(start(x)))
    assert tuned([4, 2], [3, 2.5], [8, 4], [7, 4]) == [(1, 7), (0, 4)]
    assert len(started) == worker_count()  # both searches had the same ones


def test_an_engine_that_is_slower_as_a_whole_is_not_returned(tuned):
    assert tuned([4, 2], [3, 2.5], [4, 2], [3, 3.5]) == [(0, 4), (0, 2)]


def test_a_second_search_is_held_to_the_untuned_engine_too(tuned):
    assert tuned([4, 2], [3, 1], [4, 2], [3, 1]) == [(1, 3), (1, 1)]
    untuned, before, searched, mixed = [4, 2], [5, 1], [4.5, 1.5], [4, 1]
    assert tuned(untuned, before, searched, untuned, before, mixed) == [(0, 4), (1, 1)]


def test_a_layer_is_not_judged_again_at_sizes_that_it_is_not_meant_for(tuned, monkeypatch):
    monkeypatch.setattr(compiler, "shares_of_sizes", lambda x, seconds: [(x[0], seconds)] * 2)
    assert tuned([4, 2], [3, 1], [4, 2], [3, 1]) == [(1, 3), (1, 1)]


def test_a_busy_machine_does_not_change_the_formats(db, monkeypatch):
    x = te.placeholder((1, 64, 7, 7), name="x")
    model = [x, te.ops.conv(x, np.ones((64, 1, 3, 3), "float32"), groups=64, padding=1)]
    monkeypatch.setattr(tune, "Budget", lambda *_: Budget.of(None, 1))
    monkeypatch.setattr(LocalRunner, "set_baseline", lambda *_: 1.0)
    monkeypatch.setattr(LocalRunner, "remeasure", lambda *_: [1.0])
    plans = [tuner.compile_model(model, seconds=x).layers for x in (0, 600, 0)]
    assert any(x.is_tuned for x in plans[2])
    assert len({tuple((x.input_formats, x.schedule) for x in layers) for layers in plans}) == 1


def test_an_engine_is_faster_though_each_of_its_runs_is_interrupted(monkeypatch):
    runs = {"ours": itertools.cycle([[9, 1, 0], [1, 9, 0]]), "theirs": itertools.repeat([1, 2])}
    monkeypatch.setattr(retiming, "stopwatch", lambda x: functools.partial(next, runs[x]))
    assert retiming.is_faster("ours", "theirs", seconds=0)


def test_the_rest_of_the_network_and_then_the_arguments_are_read_before_each_call(monkeypatch):
    cpu, events = parse_target("llvm"), []
    reader = caches._reader(cpu)

    def watched(blocks, out):
        reader(blocks, out)
        np.testing.assert_allclose(out, np.square(blocks, dtype=float).sum(axis=1), rtol=1e-5)
        events.append(blocks.nbytes)

    monkeypatch.setattr(caches, "_reader", lambda _: watched)
    kernel = LoadedKernel(None, None, lambda: events.append("call"))
    inputs = [np.arange(4096, dtype="float32"), np.array(True)]
    assert caches.in_network(kernel, cpu, inputs, 1 << 20).time(0).samples == 1
    assert events == [1 << 20, 4 * 4096, 0, "call"]
    assert caches.in_network(kernel, cpu, inputs, 1000) is kernel
