"""What earlier formats wrote still opens, whole. The files in stored/ never change."""

import itertools
import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import te
import tuner
from targets.target import parse_target
from te.operator.realize import ExternalTactic
from tests.tuner.common import assert_multiplies, matmul, recorded, task_of
from tuner.network import pickles
from tuner.records import jsonl
from tuner.records.database import Database
from tuner.records.schema import Record
from tuner.search.transfer import Transfer

STORED = Path(__file__).with_name("stored")


def lines_of(version):
    text = (STORED / f"export-{version}.jsonl").read_text()
    return [json.loads(line) for line in text.splitlines()]


def from_schema(path, version):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript((STORED / f"schema-{version}.sql").read_text())


def from_export(path, version):
    count = len(lines_of(version))
    with Database(path, create=True) as database:
        found = jsonl.import_lines(database, STORED / f"export-{version}.jsonl")
    assert found == (count, count, [])


@pytest.mark.parametrize(
    ("restore", "version"),
    [*((from_schema, n) for n in (1, 2, 3)), *((from_export, n) for n in (1, 2))],
)
def test_old_records_keep_their_trials_and_ids_and_are_found(restore, version, db, monkeypatch):
    restore(db, version)
    found = [(json.loads(x.trace), x.seconds, x.retimed, x.choices) for x in recorded(db)]
    lines = lines_of(min(version, 2))  # schema 3 has the trials of schema 2
    assert found == [(x["trace"], x["seconds"], x["retimed"], x["choices"]) for x in lines]
    with Database(db) as database:
        [task] = database.records()
    assert task.id == Record.of(task.workload(), "", "", task.device, task.threads).id
    monkeypatch.setattr(Record, "ran_on", lambda task, cpu: True)
    assert_multiplies(tuner.build(matmul(), require_record=True))


def sums_from_the_right():
    X = te.placeholder((4, 9), name="X")
    logs = te.compute(X.shape, lambda i, j: te.log1p(X[i, j] ** 2), name="logs")
    return [X, te.ops.cumsum(logs, 1, reverse=True)]


def test_a_computation_of_format_3_is_found(db, monkeypatch):
    with Database(db, create=True) as database:
        assert jsonl.import_lines(database, STORED / "computation-3.jsonl") == (1, 1, [])
    monkeypatch.setattr(Record, "ran_on", lambda task, cpu: True)
    x = np.arange(36, dtype="float32").reshape(4, 9)
    got = tuner.build(sums_from_the_right(), require_record=True)(x)
    np.testing.assert_allclose(got, np.log1p(x**2)[:, ::-1].cumsum(axis=1)[:, ::-1], rtol=1e-6)


def test_old_records_still_train_the_cost_model(db, monkeypatch):
    from_schema(db, 2)
    monkeypatch.setattr(Record, "ran_on", lambda task, cpu: True)
    device = parse_target("llvm -mcpu=icelake-server -threads=2")
    task = task_of(matmul(8, 8, 8), device)
    with Database(db) as database:
        [precedent] = Transfer.from_nearest(database, task, database.records()).kin
    [(_, _, estimate, seconds)] = precedent.evidence
    assert len(seconds) == len(estimate.features) == len(lines_of(2))


def test_an_old_engine_with_an_operator_from_a_script_still_runs(monkeypatch):
    """It computes `3 * |x|`. Its pickle names private modules, and holds Python 3.11's bytecode."""
    if sys.version_info[:2] != (3, 11):
        monkeypatch.setattr(
            ExternalTactic, "__call__", lambda _, ins, outs: np.copyto(outs[0], 3 * abs(ins[0]))
        )
    x = np.arange(-5, 5, dtype="float32").reshape(2, 5)
    [y] = tuner.load_engine(STORED / "engine-1-script").run([x])
    assert np.array_equal(y, 3 * abs(x))


def test_an_old_engine_with_segments_still_runs():
    """It multiplies the rows whose first element is positive by a table, with a kernel for few."""
    engine, table = tuner.load_engine(STORED / "engine-2-segments"), np.arange(128 * 130) % 7 - 3
    for rows in (2, 90):
        x = np.float32(np.arange(rows * 128).reshape(rows, 128) % 5 - 2)
        assert np.array_equal(engine.run([x])[0], x[x[:, 0] > 0] @ table.reshape(128, 130))


def assert_running_sums(engine):
    """Of the rows of a product, each turned by one more column than the next."""
    x, table = np.float32(np.arange(10).reshape(5, 2)), np.arange(4096).reshape(2, -1) % 5 - 2
    sums = itertools.accumulate(x @ table, lambda before, row: np.roll(before, -1) + row)
    assert np.array_equal(engine.run([x])[0], list(sums))


@pytest.mark.parametrize("name", ["engine-1-cuda", "engine-2-cubins"])
def test_an_old_engine_for_a_gpu_still_runs(name, gpu):
    assert_running_sums(tuner.load_engine(STORED / name, gpu))


def test_every_name_that_an_old_engine_may_have_pickled_is_found():
    """The public names, and the classes of which tensors and operators are made."""
    for line in (STORED / "pickled-names-1.txt").read_text().splitlines():
        module, name = line.split()
        assert callable(pickles.loads(f"c{module}\n{name}\n.".encode())), line


def test_an_old_engine_may_name_a_module_that_has_moved():
    module = pickles.loads(b"ccloudpickle.cloudpickle\nsubimport\n(Vte.formats\ntR.")
    assert module.LINEAR == "LINEAR"
