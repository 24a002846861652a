"""The compile cache: what took long to work out, in files that later processes find.

    code = remembered("code", [ir, machine], lambda: compiled(ir, machine))

An entry is named by a hash of its key and of Tilewright's own source, so none is ever out of date.
It is written as a draft and then renamed, which needs no lock: a reader finds a whole file or none,
and two writers write the same. Each has a checksum, against a crash or a bad disk. Whatever goes
wrong with a file, the result is worked out as if there were no cache.

Reading an entry renews its date, and the oldest go when there is no room. As with ccache, the
entries hold machine code, and are trusted like the user's own libraries.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import os
import pickle
import random
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, cast, get_args

import platformdirs

from targets import host
from targets.amounts import byte_count
from targets.errors import TargetError
from te.version import IMPORTED_AT

T = TypeVar("T")
Kind = Literal["defaults", "code", "engines"]

_OFF = ("off", "0", "no", "false")
_USUAL_LIMIT = "4GiB"
# A look at all files takes long. So there is one for about each 64th of the limit that is written,
# and it leaves room for six times as much.
_LOOKS, _FULLEST = 64, 0.9
_DISK_BLOCK, _CHECKSUM_BYTES = 4096, 32
_ABANDONED_SECONDS = 3600
_BACKGROUND_BYTES = 16 << 20
# An entry, or a draft of one. The folder may be one that holds the user's own files too.
_OURS = re.compile(r"[0-9a-f]{64}(\.\w+\.draft)?")
_SOURCE_SUFFIXES = (".py", ".ll", ".json", ".c", ".h", ".cuh", ".cpp")

_in_memory: ContextVar[dict[str, bytes] | None] = ContextVar("in_memory", default=None)


class CachedFile(NamedTuple):
    last_used: float
    bytes: int
    path: Path
    kind: Kind


def folder() -> Path | None:
    """`TUNE_CACHE`, else one in the user's cache folder; or None if the cache is off."""
    if (named := os.environ.get("TUNE_CACHE", "")).lower() in _OFF:
        return None
    try:
        return Path(named or platformdirs.user_cache_path("tilewright")).expanduser()
    except RuntimeError:  # there is no home folder
        return None


def size_limit() -> int:
    try:
        return byte_count(os.environ.get("TUNE_CACHE_SIZE") or _USUAL_LIMIT)
    except ValueError as error:
        raise TargetError(f"TUNE_CACHE_SIZE: {error}") from None


def remembered(kind: Kind, key: Any, compute: Callable[[], T]) -> T:
    """What `compute` gives, which must follow from the key. That is JSON data and dataclasses."""
    if _in_memory.get() is None and folder() is None:
        return compute()
    if (value := _recalled(kind, name := _name(kind, key))) is None:
        _keep(kind, name, value := compute())
    return cast(T, value)


def recalled(kind: Kind, key: Any) -> Any:
    """What was kept, or None."""
    return _recalled(kind, _name(kind, key))


def keep(kind: Kind, key: Any, value: Any) -> None:
    _keep(kind, _name(kind, key), value)


@contextmanager
def in_memory() -> Iterator[dict[str, bytes]]:
    """Meanwhile, new entries also go into this dict, whether or not there is a cache folder."""
    memory = _in_memory.get()
    token = _in_memory.set(memory := {} if memory is None else memory)
    try:
        yield memory
    finally:
        _in_memory.reset(token)


def find_file(kind: Kind, key: Any) -> Path | None:
    """One that `keep_file` has kept. It may be damaged, or be gone before it is opened."""
    host.wait_for_background()
    return _used(kind, _name(kind, key))


def keep_file(kind: Kind, key: Any, size: int, write: Callable[[Path], object]) -> None:
    """An entry too large to pickle, of about this size. It must have checksums of its own.

    A large one is written while the caller goes on. This process's lookups wait for it.
    """
    # Parts of Tilewright are imported only when they are first needed.
    if _is_edited() or not (path := _path(kind, _name(kind, key))):
        return
    writing = functools.partial(_write, path, size, size_limit(), write)
    if size < _BACKGROUND_BYTES:
        writing()
    else:
        host.Background(writing)


def files() -> list[CachedFile]:
    """The least recently used first."""
    found, root = [], folder()
    for kind in get_args(Kind) if root else ():
        with suppress(OSError), os.scandir(f"{root}/{kind}") as listing:
            for entry in (x for x in listing if _OURS.fullmatch(x.name)):
                with suppress(FileNotFoundError):
                    status = entry.stat(follow_symlinks=False)
                    found.append(CachedFile(status.st_mtime, status.st_size, Path(entry), kind))
    return sorted(found)


def _name(kind: Kind, key: Any) -> str:
    text = json.dumps([kind, _own_source(), key], default=_as_data)
    return hashlib.sha256(text.encode()).hexdigest()


def _as_data(value: Any) -> Any:
    return sorted(value) if isinstance(value, set | frozenset) else dataclasses.astuple(value)


def _recalled(kind: Kind, name: str) -> Any:
    data = (_in_memory.get() or {}).get(name) or _read(kind, name)
    return pickle.loads(data) if data else None


def _keep(kind: Kind, name: str, value: Any) -> None:
    data = pickle.dumps(value)
    if (memory := _in_memory.get()) is not None:
        memory[name] = data
    if path := _path(kind, name):
        content = _checksum(name, data) + data
        _write(path, len(data), size_limit(), lambda draft: draft.write_bytes(content))


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()


def _path(kind: Kind, name: str) -> Path | None:
    root = folder()
    return root / kind / name if root and _own_source() else None


def _used(kind: Kind, name: str) -> Path | None:
    if not ((path := _path(kind, name)) and os.path.isfile(path)):
        return None
    with suppress(OSError):
        os.utime(path)
    return path


def _read(kind: Kind, name: str) -> bytes | None:
    with suppress(OSError):
        content = path.read_bytes() if (path := _used(kind, name)) else b""
        if content[:_CHECKSUM_BYTES] == _checksum(name, data := content[_CHECKSUM_BYTES:]):
            return data
    return None


def _write(path: Path, size: int, limit: int, write: Callable[[Path], object]) -> None:
    """Unless it would take over half of the cache, or of what is left of the disk."""
    if (size := _on_disk(size)) > limit / 2:
        return
    with suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if size > shutil.disk_usage(path.parent).free / 2:
            return
        descriptor, draft = tempfile.mkstemp(".draft", f"{path.name}.", path.parent)
        os.close(descriptor)
        try:
            write(Path(draft))
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
        if random.SystemRandom().random() * limit < size * _LOOKS:
            _trim(limit * _FULLEST)


def _trim(limit: float) -> None:
    """Remove the oldest entries, and the drafts of processes that were killed."""
    found, abandoned = files(), time.time() - _ABANDONED_SECONDS
    total = sum(_on_disk(file.bytes) for file in found)
    for file in found:
        if total > limit or (file.path.suffix and file.last_used < abandoned):
            with suppress(OSError):
                file.path.unlink(missing_ok=True)
                total -= _on_disk(file.bytes)


def _on_disk(size: int) -> int:
    return size + -size % _DISK_BLOCK


@functools.cache
def _source_files() -> list[Path]:
    root = Path(__file__).parents[1]
    found = (os.walk(root / package) for package in host.PACKAGES)
    names = (Path(inside, x) for walk in found for inside, _, own in walk for x in own)
    # An editor's locks and backups are hidden.
    return sorted(x for x in names if x.suffix in _SOURCE_SUFFIXES and x.name[0] != ".")


def _is_edited() -> bool:
    """Whether the source may no longer be what this process runs."""
    with suppress(OSError):
        return any(file.stat().st_ctime > IMPORTED_AT for file in _source_files())
    return True


@functools.cache
def _own_source() -> str | None:
    """A hash of it; or None if what this process runs cannot be known."""
    digest = hashlib.sha256()
    with suppress(OSError):
        for file in _source_files():
            digest.update(file.name.encode() + file.read_bytes())
        return digest.hexdigest() if _source_files() and not _is_edited() else None
    return None
