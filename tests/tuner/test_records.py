"""What the database says of its trials without handing them all over."""

from targets.target import parse_target
from tests.tuner.common import matmul
from tuner.records.database import Database
from tuner.records.schema import Record, Trial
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
