"""What earlier formats wrote still opens, whole. The files in stored/ never change."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import tuner
from tests.tuner.common import assert_multiplies, matmul, recorded
from tuner import exchange
from tuner.database import Database
from tuner.records import Task

STORED = Path(__file__).with_name("stored")
LINES = [json.loads(line) for line in (STORED / "export-1.jsonl").read_text().splitlines()]


def from_schema_1(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript((STORED / "schema-1.sql").read_text())


def from_export_1(path):
    with Database(path, create=True) as database:
        assert exchange.import_lines(database, STORED / "export-1.jsonl") == (3, 3, [])


@pytest.mark.parametrize("restore", [from_schema_1, from_export_1])
def test_old_records_keep_their_trials_and_their_ids_and_are_found(restore, db, monkeypatch):
    restore(db)
    found = [(json.loads(x.trace), x.seconds, x.retimed, x.choices) for x in recorded(db)]
    assert found == [(x["trace"], x["seconds"], x["retimed"], x["choices"]) for x in LINES]
    with Database(db) as database:
        [task] = database.tasks()
    assert task.id == Task.of(task.workload(), "", "", task.device, task.threads).id
    monkeypatch.setattr(Task, "ran_on", lambda task, cpu: True)
    assert_multiplies(tuner.build(matmul(), require_record=True))
