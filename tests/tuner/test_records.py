"""What the database says of its trials without handing them all over."""

import json
import sqlite3
from contextlib import closing

import pytest

from targets.target import parse_target
from tests.tuner.common import matmul, tune_here
from tests.tuner.test_stored import from_schema
from tuner.records.database import Database
from tuner.records.schema import Record, Trial, ranked
from tuner.workload import Workload

DEVICE = parse_target("llvm -threads=1")


def record_of(*sizes, threads=1):
    return Record.of(Workload.of(matmul(*sizes)), "C", "llvm", DEVICE.identity, threads)


def test_the_fingerprint_follows_every_change_to_the_devices_trials(db):
    record, first, second = record_of(8, 8, 8), Trial("a", "ok", 1.0), Trial("b", "ok", 1.0)
    with Database(db) as missing:
        seen = [missing.fingerprint(DEVICE)]
    with Database(db, create=True) as database:
        database.add(record_of(8, 8, 8, threads=2), [first])
        database.add(record, [])
        assert database.fingerprint(DEVICE) == seen[0]
        for change in (
            lambda: database.add(record, [first]),
            lambda: database.add(record, [second]),
            lambda: database.record_remeasurement(record, {first.entry: 2.0}, []),
            lambda: database.record_remeasurement(record, {second.entry: 2.0}, [first.entry]),
            lambda: database.record_remeasurement(record, {second.entry: "it is wrong"}, []),
        ):
            change()
            assert database.fingerprint(DEVICE) not in seen
            seen.append(database.fingerprint(DEVICE))
        database.add(record, [first])
        assert database.fingerprint(DEVICE) == seen[-1]
        database.remove(record)
        assert database.fingerprint(DEVICE) == seen[0]
        database.add(record, [second])
        assert database.fingerprint(DEVICE) not in seen


def test_an_old_file_has_the_same_fingerprint_whenever_it_is_upgraded(tmp_path):
    def fingerprint(name, change=""):
        from_schema(tmp_path / name, 2)
        with closing(sqlite3.connect(tmp_path / name)) as connection:
            connection.executescript(
                f"UPDATE tasks SET device = '{DEVICE.identity}', threads = 1; {change}"
            )
        with Database(tmp_path / name) as database:
            return database.fingerprint(DEVICE)

    retimed = fingerprint("c", "UPDATE trials SET retimed = 1 WHERE rowid = 2")
    assert "" != fingerprint("a") == fingerprint("b") != retimed


def test_a_summary_has_the_trial_that_ranks_first(db):
    histories = [
        [Trial("a", "ok", 3.0), Trial("b", "ok", 2.0), Trial("c", "ok", 2.0)],
        [Trial("a", "ok", 1.0), Trial("b", "ok", 2.0, 5.0), Trial("c", "ok", 3.0, 4.0)],
        [Trial("a", "wrong", 1.0), Trial("b", "ok", 2.0, choices={"unroll": 2})],
        [Trial("a", "crash")],
        [],
    ]
    with Database(db, create=True) as database:
        for rows, trials in enumerate(histories, 1):
            database.add(record_of(rows, 8, 8), trials)
        found = [(x.trials, x.best) for x in database.summaries()]
    assert found == [(len(x), next(iter(ranked(x)), None)) for x in histories]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_list_declares_each_old_workload_once_and_no_new_one(version, db, monkeypatch):
    from_schema(db, version)
    if version == 3:
        monkeypatch.delattr(Workload, "from_description")
    status, text, _ = tune_here("list", "--json", "--db", db)
    [row] = json.loads(text)
    assert status == 0 and row["signature"] == "float32[24, 32], float32[32, 40] -> float32[24, 40]"
    assert row["gflops"] * row["seconds"] == pytest.approx(2 * 24 * 40 * 32 / 1e9)
    monkeypatch.delattr(Workload, "from_description", raising=False)
    assert tune_here("list", "--json", "--db", db) == (0, text, "")
