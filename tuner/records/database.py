"""The tuning database: SQLite in WAL mode, with one transaction per trial."""

from __future__ import annotations

import errno
import json
import os
import sqlite3
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any
from urllib.parse import quote

import platformdirs

from targets import host
from targets.device import Device
from targets.llvm.jit import LLVM_VERSION
from targets.output import SQLITE_SUFFIXES, Sources
from te.errors import TilewrightError
from te.version import __version__
from tuner.errors import DatabaseError, TuningWarning
from tuner.records import tables
from tuner.records.schema import Entry, Record, StoredVariant, Summary, Trial, digest

_BUSY_SECONDS = 30
_MEMORY = ":memory:"
_LEAST_INDEX_BYTES = 32 << 10
_NO_ROOM = sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN
_REMEDY = "name another with db=, --db or TUNE_DB"
_RECORD_COLUMNS = ", ".join(column.name.removesuffix("_text") for column in fields(Record))
_TRIAL_COLUMNS = ", ".join(f'"{column.name}"' for column in fields(Trial))

Location = str | os.PathLike[str] | None

_in_sqlite = host.fork_lock()


def database_path(location: Location) -> Path:
    """The given file, else `TUNE_DB`, else one in the user's data folder."""
    named = location or os.environ.get("TUNE_DB")
    try:
        return Path(named or platformdirs.user_data_path("tilewright") / "tuning.db").expanduser()
    except RuntimeError:
        raise _Inaccessible(
            f"there is no home folder for the database {named or ''}".rstrip() + f"; {_REMEDY}"
        ) from None


def database_files(location: Location) -> Sources:
    """The database and the files that SQLite keeps beside it, which no output may replace."""
    try:
        file = os.path.realpath(database_path(location))
    except _Inaccessible:
        return {}
    return {Path(file + suffix): "the database" for suffix in ("", *SQLITE_SUFFIXES)}


class _Inaccessible(DatabaseError):
    """This user cannot get at the file, if there is one."""


class Database:
    """Without `create`, a missing file reads as an empty database and is not made.

    One that is `in_memory` starts empty and leaves the file alone. One that cannot be written is
    read from a copy in memory, and refuses changes.
    """

    def __init__(self, location: Location, create: bool = False, in_memory: bool = False) -> None:
        self.path = Path(_MEMORY) if in_memory else database_path(location)
        self.why_unread: str | None = None
        self._why_read_only: str | None = None
        with self._explained():
            if create and not in_memory:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            size = 0 if in_memory else _size_of(self.path)
            if size == 1:  # which SQLite would take for an empty file, and overwrite
                raise DatabaseError(f"{self.path} is not a tuning database")
            file = Path(os.path.realpath(self.path))
            if in_memory or not (create or size):
                self._open(_connect(_MEMORY))
            elif size and (obstacle := _obstacle_to_writing(file)):
                self._open_copy(file, obstacle)
            else:
                try:
                    self._open(_connect(file))
                except sqlite3.OperationalError as error:
                    # On a full disk there is no room for the log's index, or for an upgrade.
                    if create or error.sqlite_errorcode & 0xFF not in _NO_ROOM:
                        raise
                    self._open_copy(file, str(error))

    @staticmethod
    def for_build(location: Location) -> Database:
        """An empty one stands in for what this user cannot read, and says so in `why_unread`.

        That is worth a warning only if the user has named the file.
        """
        try:
            return Database(location)
        except _Inaccessible as error:
            database = Database(None, in_memory=True)
            database.why_unread = str(error)
        if location or os.environ.get("TUNE_DB"):
            warnings.warn(f"no record is used: {database.why_unread}", TuningWarning, stacklevel=4)
        return database

    def __enter__(self) -> Database:
        return self

    def __exit__(self, *_: object) -> None:
        with _in_sqlite:
            self._connection.close()

    def add(
        self, record: Record, trials: Iterable[Trial], variants: Iterable[StoredVariant] = ()
    ) -> int:
        """Store trials, and return how many were new. A known one keeps its own times."""
        rows = [(record.id, *map(_stored, astuple(trial))) for trial in trials]
        with self._transaction() as execute:
            marks = ", ".join("?" for _ in fields(Record))
            execute(
                f"INSERT OR IGNORE INTO tasks ({_RECORD_COLUMNS}) VALUES ({marks})", astuple(record)
            )
            for variant in variants:
                row = record.id, variant.id, _stored(variant.to_json())
                execute("INSERT OR IGNORE INTO variants VALUES (?, ?, ?)", row)
            marks = ", ".join("?" for _ in fields(Trial))
            insert = f"INSERT OR IGNORE INTO trials (task, {_TRIAL_COLUMNS}) VALUES (?, {marks})"
            return sum(execute(insert, row).rowcount for row in rows)

    def record_remeasurement(
        self, record: Record, results: Mapping[Entry, float | str], beaten: Iterable[Entry]
    ) -> None:
        """Store each finalist's time or fault. Earlier finalists that are `beaten` lose theirs."""
        where = "WHERE task = ? AND variant = ? AND trace = ?"
        with self._transaction() as execute:
            for entry in beaten:
                execute(f"UPDATE trials SET retimed = NULL {where}", (record.id, *entry))
            for entry, result in results.items():
                fate = ("wrong", None, result) if isinstance(result, str) else ("ok", result, None)
                execute(
                    'UPDATE trials SET status = ?, retimed = ?, error = ?, "release" = ?, '
                    f"llvm = ? {where}",
                    (*fate, __version__, LLVM_VERSION, record.id, *entry),
                )

    def remove(self, record: Record) -> None:
        with self._transaction() as execute:
            execute("DELETE FROM tasks WHERE id = ?", (record.id,))

    def records(self, family: str | None = None) -> list[Record]:
        """Oldest first."""
        where, parameters = ("WHERE family = ?", [family]) if family else ("", [])
        query = f"SELECT {_RECORD_COLUMNS} FROM tasks {where} ORDER BY rowid"
        with self._explained():
            return [Record(*row) for row in self._connection.execute(query, parameters)]

    def summaries(self) -> list[Summary]:
        """Of every record, oldest first. Only its best trial is read."""
        best = f"""rowid = (SELECT rowid FROM trials WHERE task = ? AND status = 'ok'
                            ORDER BY {tables.RANK}, rowid LIMIT 1)"""
        return [
            Summary(x, self.trial_count(x), next(iter(self._trials(best, x.id)), None))
            for x in self.with_headlines(self.records())
        ]

    def with_headlines(self, records: list[Record]) -> list[Record]:
        """A record from schema 2 gets its headline now, and keeps it if the file can be written."""
        filled = {}
        for record in (x for x in records if not x.signature):
            with suppress(TilewrightError):  # it may be from a later release
                filled[record.id] = record.with_headline(record.workload())
        if filled:
            with suppress(DatabaseError), self._transaction() as execute:
                for x in filled.values():
                    update = "UPDATE tasks SET signature = ?, operations = ? WHERE id = ?"
                    execute(update, (x.signature, x.operations, x.id))
        return [filled.get(record.id, record) for record in records]

    def trials(self, record: Record) -> list[Trial]:
        """Oldest first."""
        return self._trials("task = ?", record.id)

    def trial_count(self, record: Record) -> int:
        with self._explained():
            query = "SELECT count(*) FROM trials WHERE task = ?"
            return int(self._connection.execute(query, [record.id]).fetchone()[0])

    def variants(self, record: Record) -> dict[str, StoredVariant]:
        """By id. The declared workload is always there."""
        query = "SELECT id, description FROM variants WHERE task = ? ORDER BY rowid"
        with self._explained():
            rows = self._connection.execute(query, [record.id])
            return {"": StoredVariant()} | {
                x: StoredVariant.from_json(x, json.loads(text)) for x, text in rows
            }

    def variant(self, record: Record, variant_id: str) -> StoredVariant:
        return self.variants(record)[variant_id]

    def fingerprint(self, device: Device) -> str:
        """A digest of the device's trials, which changes when one is added, re-timed or removed.

        It is "" if there are none.
        """
        query = """SELECT id, revision FROM tasks WHERE device = ? AND threads = ?
                   AND EXISTS (SELECT * FROM trials WHERE task = id) ORDER BY rowid"""
        with self._explained():
            rows = self._connection.execute(query, [device.identity, device.threads]).fetchall()
        return digest(rows) if rows else ""

    def _trials(self, condition: str, parameter: object) -> list[Trial]:
        query = f"SELECT {_TRIAL_COLUMNS} FROM trials WHERE {condition} ORDER BY rowid"
        with self._explained():
            return list(map(_trial, self._connection.execute(query, [parameter])))

    def _open(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        try:
            self._prepare()
        except BaseException:
            connection.close()
            raise

    def _open_copy(self, file: Path, obstacle: str) -> None:
        self._open(_copy_in_memory(file))
        self._why_read_only = obstacle

    def _prepare(self) -> None:
        """Nothing is written until the file is known to be ours, or empty."""
        if self._version() < tables.VERSION:
            self._use_write_ahead_log()
            with self._transaction():
                # Asked again, since another process may have been first.
                tables.upgrade(self._connection, self._version())
        self._connection.execute("PRAGMA foreign_keys = ON")
        # In WAL mode this survives the death of the process, and never corrupts the file.
        self._connection.execute("PRAGMA synchronous = NORMAL")

    def _version(self) -> int:
        query = """SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
                   FROM pragma_application_id, pragma_user_version"""
        owner, version, entries = self._connection.execute(query).fetchone()
        if owner != tables.APPLICATION_ID and (owner or version or entries):
            raise DatabaseError(f"{self.path} is an SQLite file, but not a tuning database")
        if version > tables.VERSION:
            raise DatabaseError(
                f"{self.path} has schema version {version}, and this release reads up to "
                f"{tables.VERSION}; upgrade Tilewright to use it"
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
        if self._why_read_only:
            raise DatabaseError(
                f"cannot write the database {self.path}: {self._why_read_only}; {_REMEDY}"
            )
        with self._explained(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield self._connection.execute

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with _in_sqlite:
                yield
        except PermissionError as error:
            raise _Inaccessible(
                f"cannot use the database {self.path}: {error.strerror}; {_REMEDY}"
            ) from None
        except (sqlite3.Error, OSError, json.JSONDecodeError) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
                raise DatabaseError(f"{self.path} is not a tuning database") from None
            raise DatabaseError(f"cannot use the database {self.path}: {error}") from None


def _connect(file: Path | str, uri: bool = False) -> sqlite3.Connection:
    return sqlite3.connect(file, timeout=_BUSY_SECONDS, isolation_level=None, uri=uri)


def _size_of(file: Path) -> int:
    """0 if there is none. `Path.exists` would say that too of one in a folder that is closed."""
    try:
        return file.stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _obstacle_to_writing(file: Path) -> str | None:
    """SQLite would try anyway, and leave a log that the database's owner cannot write."""
    paths = [x for x in database_files(file) if x.exists()]
    for path in paths:
        if not os.access(path, os.R_OK, effective_ids=True):
            raise PermissionError(errno.EACCES, f"this user may not read {path.name}")
    for path in (*paths, file.parent):
        if not os.access(path, os.W_OK, effective_ids=True):
            return f"{path} is read-only"
    return None


def _copy_in_memory(file: Path) -> sqlite3.Connection:
    """All that has been committed, without writing anything beside the file.

    Commits may lie in the log, FILE-wal, which SQLite reads through an index, FILE-shm. If both are
    there, it needs to write neither, and takes the usual locks (sqlite.org/wal.html). Otherwise
    it must do without locks, and so the copy is made again if the files change meanwhile.
    """
    address = f"file:{quote(os.fsencode(file))}"
    log, index = Path(f"{file}-wal"), Path(f"{file}-shm")

    def state() -> tuple[int, int, int]:
        return file.stat().st_mtime_ns, _size_of(log), _size_of(index)

    give_up = time.monotonic() + _BUSY_SECONDS
    while time.monotonic() < give_up:
        before, copy = state(), _connect(_MEMORY)
        has_log, has_index = before[1] > 0, before[2] >= _LEAST_INDEX_BYTES
        how = "immutable=1" if not has_log else "" if has_index else "vfs=unix-none"
        try:
            with closing(_connect(f"{address}?mode=ro&{how}", uri=True)) as source:
                if has_log and not has_index:  # this keeps the index in memory
                    source.execute("PRAGMA locking_mode = EXCLUSIVE")
                source.backup(copy)
            if not how or state() == before:
                return copy
        except sqlite3.Error:
            if state() == before:
                copy.close()
                raise
        copy.close()
    raise sqlite3.OperationalError("it keeps changing")


def _trial(row: tuple[Any, ...]) -> Trial:
    columns = dict(zip(Trial.__match_args__, row, strict=True))
    return Trial(**columns | {"choices": json.loads(columns["choices"] or "null")})


def _stored(value: Any) -> Any:
    return json.dumps(value, separators=(",", ":")) if isinstance(value, dict) else value
