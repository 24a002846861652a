"""The tuning database: SQLite in WAL mode, with one transaction per trial."""

from __future__ import annotations

import json
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any

import platformdirs

from targets.llvm.jit import LLVM_VERSION
from te.version import __version__
from tuner.errors import DatabaseError
from tuner.records import Entry, Task, Trial, Variant

SCHEMA_VERSION = 2
_APPLICATION_ID = int.from_bytes(b"TlWr")
_BUSY_SECONDS = 30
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
# For each older version, the statements that bring it up to date. An empty file has version 0.
_UPGRADES = {
    0: (
        """CREATE TABLE tasks (
            id TEXT PRIMARY KEY, key TEXT NOT NULL, family TEXT NOT NULL, name TEXT NOT NULL,
            description TEXT NOT NULL, target TEXT NOT NULL, device TEXT NOT NULL,
            threads INTEGER NOT NULL)""",
        "CREATE INDEX tasks_by_family ON tasks (family)",
        *_TRIALS_AND_VARIANTS,
        f"PRAGMA application_id = {_APPLICATION_ID}",
    ),
    1: (
        "ALTER TABLE trials RENAME TO older",
        *_TRIALS_AND_VARIANTS,
        "INSERT INTO trials SELECT *, '' FROM older ORDER BY rowid",
        "DROP TABLE older",
    ),
}
_TRIAL_COLUMNS = ", ".join(f'"{column.name}"' for column in fields(Trial))

Location = str | os.PathLike[str] | None


def database_path(location: Location) -> Path:
    """The given file, else `TUNE_DB`, else one in the user's data folder."""
    default = platformdirs.user_data_path("tilewright") / "tuning.db"
    return Path(location or os.environ.get("TUNE_DB") or default).expanduser()


class Database:
    """Without `create`, a missing file reads as an empty database and is not made.

    One that is `in_memory` starts empty and leaves the file alone.
    """

    def __init__(self, location: Location, create: bool = False, in_memory: bool = False) -> None:
        self.path = database_path(location)
        with self._explained():
            if create := create and not in_memory:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            size = self.path.stat().st_size if not in_memory and self.path.exists() else 0
            if size == 1:  # which SQLite would take for an empty file, and overwrite
                raise DatabaseError(f"{self.path} is not a tuning database")
            file = self.path.absolute() if create or size else ":memory:"
            self._connection = sqlite3.connect(file, _BUSY_SECONDS, isolation_level=None)
            try:
                self._open()
            except BaseException:
                self._connection.close()
                raise

    def __enter__(self) -> Database:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def add(self, task: Task, trials: Iterable[Trial], variants: Iterable[Variant] = ()) -> int:
        """Store trials, and return how many were new. A known one keeps its own times."""
        rows = [(task.id, *map(_stored, astuple(trial))) for trial in trials]
        with self._transaction() as execute:
            execute(
                "INSERT OR IGNORE INTO tasks VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                tuple(map(_stored, astuple(task))),
            )
            for variant in variants:
                row = task.id, variant.id, _stored(variant.to_json())
                execute("INSERT OR IGNORE INTO variants VALUES (?, ?, ?)", row)
            marks = ", ".join("?" for _ in fields(Trial))
            insert = f"INSERT OR IGNORE INTO trials (task, {_TRIAL_COLUMNS}) VALUES (?, {marks})"
            return sum(execute(insert, row).rowcount for row in rows)

    def record_race(
        self, task: Task, results: Mapping[Entry, float | str], beaten: Iterable[Entry]
    ) -> None:
        """Store each finalist's time or fault. Earlier finalists that are `beaten` lose theirs."""
        where = "WHERE task = ? AND variant = ? AND trace = ?"
        with self._transaction() as execute:
            for entry in beaten:
                execute(f"UPDATE trials SET retimed = NULL {where}", (task.id, *entry))
            for entry, result in results.items():
                fate = ("wrong", None, result) if isinstance(result, str) else ("ok", result, None)
                execute(
                    'UPDATE trials SET status = ?, retimed = ?, error = ?, "release" = ?, '
                    f"llvm = ? {where}",
                    (*fate, __version__, LLVM_VERSION, task.id, *entry),
                )

    def remove(self, task: Task) -> None:
        with self._transaction() as execute:
            execute("DELETE FROM tasks WHERE id = ?", (task.id,))

    def tasks(self, family: str | None = None) -> list[Task]:
        """Oldest first."""
        where, parameters = ("WHERE family = ?", [family]) if family else ("", [])
        with self._explained():
            rows = self._connection.execute(
                f"SELECT * FROM tasks {where} ORDER BY rowid", parameters
            )
            return [
                Task(**dict(row) | {"description": json.loads(row["description"])}) for row in rows
            ]

    def trials(self, task: Task) -> list[Trial]:
        """Oldest first."""
        with self._explained():
            rows = self._connection.execute(
                f"SELECT {_TRIAL_COLUMNS} FROM trials WHERE task = ? ORDER BY rowid", [task.id]
            )
            return [
                Trial(**dict(row) | {"choices": json.loads(row["choices"] or "null")})
                for row in rows
            ]

    def variants(self, task: Task) -> dict[str, Variant]:
        """By id. The declared workload is always there."""
        query = "SELECT id, description FROM variants WHERE task = ? ORDER BY rowid"
        with self._explained():
            rows = self._connection.execute(query, [task.id])
            return {"": Variant()} | {x: Variant.from_json(x, json.loads(text)) for x, text in rows}

    def variant(self, task: Task, variant_id: str) -> Variant:
        return self.variants(task)[variant_id]

    def _open(self) -> None:
        """Nothing is written until the file is known to be ours, or empty."""
        self._connection.row_factory = sqlite3.Row
        if self._version() < SCHEMA_VERSION:
            self._use_write_ahead_log()
            with self._transaction() as execute:
                # Asked again, since another process may have been first.
                for statement in _UPGRADES.get(self._version(), ()):
                    execute(statement)
                execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
        self._connection.execute("PRAGMA foreign_keys = ON")
        # In WAL mode this survives the death of the process, and never corrupts the file.
        self._connection.execute("PRAGMA synchronous = NORMAL")

    def _version(self) -> int:
        query = """SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
                   FROM pragma_application_id, pragma_user_version"""
        owner, version, tables = self._connection.execute(query).fetchone()
        if owner != _APPLICATION_ID and (owner or version or tables):
            raise DatabaseError(f"{self.path} is an SQLite file, but not a tuning database")
        if version > SCHEMA_VERSION:
            raise DatabaseError(
                f"{self.path} has schema version {version}, and this release reads up to "
                f"{SCHEMA_VERSION}; upgrade Tilewright to use it"
            )
        return int(version)

    def _use_write_ahead_log(self) -> None:
        # To avoid a deadlock, this change fails at once when another process attempts it too.
        give_up = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                self._connection.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                    raise
                time.sleep(0.01)

    @contextmanager
    def _transaction(self) -> Iterator[Any]:
        with self._explained(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield self._connection.execute

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, json.JSONDecodeError) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
                raise DatabaseError(f"{self.path} is not a tuning database") from None
            raise DatabaseError(f"cannot use the database {self.path}: {error}") from None


def _stored(value: Any) -> Any:
    return json.dumps(value, separators=(",", ":")) if isinstance(value, dict) else value
