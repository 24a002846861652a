"""The tables of the tuning database, and how an older file gets them."""

from __future__ import annotations

import hashlib
import sqlite3

VERSION = 3
APPLICATION_ID = int.from_bytes(b"TlWr")
# The order of `schema.ranked`.
RANK = "retimed IS NULL, coalesce(retimed, seconds)"

_TRIALS_AND_VARIANTS = (
    """CREATE TABLE trials (
        task TEXT NOT NULL REFERENCES tasks (id) ON DELETE CASCADE,
        trace TEXT NOT NULL, status TEXT NOT NULL, seconds REAL, retimed REAL, predicted REAL,
        error TEXT, choices TEXT, release TEXT NOT NULL, llvm TEXT NOT NULL, created TEXT NOT NULL,
        variant TEXT NOT NULL, UNIQUE (task, variant, trace))""",
    """CREATE TABLE variants (
        task TEXT NOT NULL REFERENCES tasks (id) ON DELETE CASCADE,
        id TEXT NOT NULL, description TEXT NOT NULL, PRIMARY KEY (task, id))""",
)
# For each older version, the statements that bring it to version 2. An empty file has version 0.
_TO_VERSION_2 = {
    0: (
        """CREATE TABLE tasks (
            id TEXT PRIMARY KEY, key TEXT NOT NULL, family TEXT NOT NULL, name TEXT NOT NULL,
            description TEXT NOT NULL, target TEXT NOT NULL, device TEXT NOT NULL,
            threads INTEGER NOT NULL)""",
        "CREATE INDEX tasks_by_family ON tasks (family)",
        *_TRIALS_AND_VARIANTS,
        f"PRAGMA application_id = {APPLICATION_ID}",
    ),
    1: (
        "ALTER TABLE trials RENAME TO older",
        *_TRIALS_AND_VARIANTS,
        "INSERT INTO trials SELECT *, '' FROM older ORDER BY rowid",
        "DROP TABLE older",
    ),
}
_TO_VERSION_3 = (
    "ALTER TABLE tasks ADD signature TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE tasks ADD operations REAL NOT NULL DEFAULT 0",
    # Traces are most of a file's size. With this, trials are counted and ranked without them.
    f"CREATE INDEX trials_by_rank ON trials (task, status, {RANK})",
    # A task's revision changes with its trials. The first is not random, because a read-only file
    # is upgraded each time that it is opened.
    "ALTER TABLE tasks ADD revision TEXT",
    """UPDATE tasks SET revision = (
        SELECT sha256(group_concat(trace || status || quote(seconds) || quote(retimed)))
        FROM trials WHERE task = id)""",
    *(
        f"""CREATE TRIGGER revise_on_{event} AFTER {event} ON trials BEGIN
            UPDATE tasks SET revision = hex(randomblob(8)) WHERE id = {row}.task; END"""
        for event, row in (("insert", "new"), ("update", "new"), ("delete", "old"))
    ),
)


def upgrade(connection: sqlite3.Connection, version: int) -> None:
    """From this version to the present one, within the caller's transaction."""
    if version < VERSION:
        connection.create_function("sha256", 1, _sha256)
        for statement in (*_TO_VERSION_2.get(version, ()), *_TO_VERSION_3):
            connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {VERSION}")


def _sha256(text: str | None) -> str | None:
    return text and hashlib.sha256(text.encode()).hexdigest()
