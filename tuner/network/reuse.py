"""Whole engines in the compile cache, so that a model which has not changed is not even read.

An engine follows from the model's bytes, those of its external weights, the caller's options, the
device and its records. Which files hold the weights is known only from reading the model, so there
are two entries, as in ccache's direct mode:

    the options, and the model's size                  ->    ["weights.bin"]
    the options, and the hashes of it and weights.bin  ->    the engine, as `Engine.save` writes it

Without the first there is no engine either, so a new model is hashed while it is being compiled.
"""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from targets import cache, host
from targets.output import Sources
from targets.target import parse_target
from te.errors import TilewrightError
from tuner.network import storage
from tuner.network.engine import Engine, contents_of
from tuner.network.model import Model, sources_of
from tuner.options import Options
from tuner.records.database import Database, database_files

# A file system's clock may be this coarse, so a newer file could change and keep its dates.
_SETTLED_SECONDS = 2
_CHUNK_BYTES = 1 << 24  # The thread has to wait for the GIL after each.


class Reuse:
    """For one call of `compile_model`. `arguments` are those that `options` lack."""

    def __init__(self, source: Any, arguments: Sequence[Any], options: Options) -> None:
        self._options, self._started = options, time.time()
        self._path = Path(source).absolute() if isinstance(source, str | os.PathLike) else None
        self._key: list[Any] | None = None
        if cache.folder() and (model := self._path or _serialized(source)):
            device = parse_target(options.target)
            with Database.for_build(options.db) as database:
                records = database.fingerprint(device)
            asked = repr(arguments), options.algorithms, options.target
            self._key = [_size(model), asked, device, device.code_key, records, version("onnx")]
            self._locations = cache.recalled("engines", self._key)
            self._digest = host.Background(partial(_digest, model))

    def engine(self) -> Engine | None:
        """The one that was kept, if there is one and it is sound."""
        if not self._key or (locations := self._locations) is None:
            return None
        if file := cache.find_file("engines", self._with_weights(locations)):
            with suppress(TilewrightError):
                return Engine(*storage.read(file, None), sources=self._sources(locations))
        return None

    def keep(self, model: Model, engine: Engine) -> None:
        """Unless it needs more than its file, or another compile would give another."""
        if not (self._key and self._digest.result()) or model.defaults or model.is_random:
            return
        files = [x for x in model.sources if x != self._path]
        locations = [os.path.relpath(x, self._path.parent) for x in files] if self._path else []
        key = self._with_weights(locations)
        write = partial(storage.write_in_place, contents_of(engine))
        with suppress(OSError, TilewrightError):
            if all(x.stat().st_ctime <= self._started for x in model.sources if x.exists()):
                cache.keep_file("engines", key, engine.weight_bytes, write)
                cache.keep("engines", self._key, locations)

    def _with_weights(self, locations: Sequence[str]) -> list[Any]:
        digests = list(map(_digest, self._files(locations)))
        return [self._key, self._digest.result(), locations, digests]

    def _files(self, locations: Sequence[str]) -> list[Path]:
        return [self._path.parent / x for x in locations] if self._path else []

    def _sources(self, locations: Sequence[str]) -> Sources:
        own = sources_of(self._path, self._files(locations)) if self._path else {}
        return {**own, **database_files(self._options.db)}


def _serialized(source: Any) -> bytes | None:
    """None for what is not an ONNX model, or is larger than the 2 GiB that protobuf writes."""
    if hasattr(source, "SerializeToString"):
        from google.protobuf.message import EncodeError

        with suppress(EncodeError, ValueError):
            source = source.SerializeToString()
    return source if isinstance(source, bytes) else None


def _size(model: Path | bytes) -> int:
    if isinstance(model, bytes):
        return len(model)
    return model.stat().st_size if os.path.isfile(model) else 0


def _digest(source: Path | bytes) -> str | None:
    """As in Git's index, a file with its size and dates of before is not read again."""
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()

    def hashed() -> str:
        digest = hashlib.sha256()
        with source.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
        return digest.hexdigest()

    with suppress(OSError):
        if os.path.isfile(source):
            x = source.stat()
            if x.st_ctime > time.time() - _SETTLED_SECONDS:
                return hashed()
            key = str(source), x.st_dev, x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns
            return cache.remembered("engines", key, hashed)
    return None
