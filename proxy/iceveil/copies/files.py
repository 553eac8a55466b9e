"""Finds or builds the governed file of one source file. Everything here blocks."""

import hashlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import orjson
from cachetools import LRUCache
from pyroaring import FrozenBitMap

from iceveil.config.settings import Builds
from iceveil.copies.build import BUILDER_VERSION, BuildTask, FileStats
from iceveil.copies.copy import Copy
from iceveil.copies.executors import Executor
from iceveil.copies.records import Origin, Record, decode, encode
from iceveil.copies.shapes import Shape
from iceveil.copies.store import Space, Store, layout
from iceveil.copies.store.base import disk_errors
from iceveil.sealing import Sealer
from iceveil.source import SourceFile, deleted_rows
from iceveil.telemetry.metrics import counter, histogram

BUILDS = counter("builds_total", "Governed files built: built, empty (no visible row) or failed.", ["result"])
DURATION = histogram("build_duration_seconds", "Time to build and store one governed file.")
BUILT_BYTES = counter("built_bytes_total", "The size of the governed files built.")

_CACHED_COLUMNS = 500_000
_REMOTE_CHECK_PERIOD = 60
_NOTHING_DELETED = FrozenBitMap()


class Files:
    """A governed file is found by its copy, its shape, its source file and the rows deleted from that."""

    def __init__(self, store: Store, space: Space, sealer: Sealer, executor: Executor, settings: Builds) -> None:
        self._store = store
        self._space = space
        self._sealer = sealer
        self._executor = executor
        self._copy_chunks = settings.copy_chunks
        for result in ("built", "empty", "failed"):
            BUILDS.labels(result)  # Prometheus sees no increase in a series' first sample.
        self._check_period = min(space.slack, _REMOTE_CHECK_PERIOD) if store.remote else 0
        self._records: LRUCache[tuple[str, str], Record] = LRUCache(_CACHED_COLUMNS, _weight)
        self._deletions: LRUCache[str, str] = LRUCache(100_000)
        self._lock = threading.Lock()

    def recipe(self, copy: Copy) -> str:
        """A secret digest, which keys file names, of what settles a copy's bytes besides schemas and source files."""
        name_mapping = (copy.source.table.metadata.get("properties") or {}).get("schema.name-mapping.default", "")
        return self._sealer.digest("recipe", copy.id, BUILDER_VERSION, str(self._copy_chunks), name_mapping)

    def source_digest(self, file: SourceFile) -> str:
        """Stands for a source file in a record."""
        return self._sealer.digest("source", file.path, str(file.size))

    def find(self, copy: Copy, recipe: str, file: SourceFile, shapes: Sequence[Shape]) -> tuple[Record, Shape] | None:
        """A whole, renewed file in the first shape, or else in one of the wider ones that follow it."""
        deleted = self._known_deletions(copy, file) if file.deletes else ""
        if deleted is None:
            return None
        # A filter that only a hidden row might match builds files too. Preferring those would betray the guess.
        fallback = None
        for shape in shapes:
            record = self.record(copy, _key(recipe, shape, file, deleted), recheck=shape is not shapes[0])
            if record and record.offered and self._is_whole(copy, record):
                return record, shape
            if record and not record.offered and shape is shapes[0]:
                fallback = record
        return (fallback, shapes[0]) if fallback and self._is_whole(copy, fallback) else None

    def build(
        self, copy: Copy, file: SourceFile, shape: Shape, origin: Origin, wanted: Callable[[FileStats], bool]
    ) -> Record:
        """The file in exactly this shape, built unless another process has just done so."""
        deleted = deleted_rows(copy.source.storage, file) if file.deletes else _NOTHING_DELETED
        key = _key(self.recipe(copy), shape, file, self._remember_deletions(copy, file, deleted))
        with disk_errors(), self._store.scratch.folder(key) as folder:
            if (record := self._load(copy, key)) and self._is_whole(copy, record):
                return record
            self._space.reserve(0)
            task = BuildTask(copy.source.storage, file, deleted, copy.redaction, shape.schema, self._copy_chunks)
            started, result, name = time.monotonic(), "failed", ""
            try:
                if stats := self._executor.build(task, path := folder / "governed.parquet"):
                    name = layout.data_file(key, self._sealer.digest("footer", key, stats.footer_digest), stats.size)
                    self._space.reserve(stats.size)
                    self._store.publish(layout.served(copy.id, name), path)
                    BUILT_BYTES.inc(stats.size)
                offered = stats is None or wanted(stats) or bool(record and record.offered)
                record = self._publish(copy, Record(key, name, stats, origin, offered))
                result = "built" if stats else "empty"
            finally:
                BUILDS.labels(result).inc()
                DURATION.observe(time.monotonic() - started)
            return record

    def hand_out(self, copy: Copy, record: Record) -> None:
        """Note that a read's result names the file."""
        if not record.offered:
            self._store.put(layout.record(copy.id, record.key), encode(replace(record, offered=True)), replace=True)
            record.offered = True
        self.renew(copy, record)

    def renew(self, copy: Copy, record: Record) -> None:
        """Record a use of the file, unless one was recorded lately."""
        now = time.time()
        if now - record.renewed_at > self._space.slack:
            if not self._store.touch(name := layout.record(copy.id, record.key)):
                self._store.put(name, encode(record))
            record.renewed_at = now

    def record(self, copy: Copy, key: str, *, recheck: bool = False) -> Record | None:
        """The record under a key. With `recheck`, one not yet offered is read again."""
        with self._lock:
            record = self._records.get((copy.id, key))
        return record if record and (record.offered or not recheck) else self._load(copy, key)

    def forget(self) -> None:
        """Trust no record to be in the store."""
        with self._lock:
            self._records.clear()

    def _load(self, copy: Copy, key: str) -> Record | None:
        stored = self._store.get(layout.record(copy.id, key))
        return self._cache(copy, record) if stored and (record := decode(key, stored)) else None

    def _cache(self, copy: Copy, record: Record) -> Record:
        with self._lock:
            self._records[copy.id, record.key] = record
        return record

    def _is_whole(self, copy: Copy, record: Record) -> bool:
        self.renew(copy, record)
        if record.stats is None or 0 <= time.time() - record.checked_at < self._check_period:
            return True
        whole = self._store.holds(layout.served(copy.id, record.name), record.stats.size)
        record.checked_at = time.time() if whole else float("-inf")
        return whole

    def _publish(self, copy: Copy, record: Record) -> Record:
        name = layout.record(copy.id, record.key)
        if not self._store.put(name, encode(record)):
            # Another replica was first, or this build mends a damaged file.
            if (first := self._load(copy, record.key)) and self._is_whole(copy, first):
                return first
            self._store.put(name, encode(record), replace=True)
        record.renewed_at = record.checked_at = time.time()
        return self._cache(copy, record)

    def _deletes_key(self, copy: Copy, file: SourceFile) -> str:
        return self._sealer.digest("deletes", copy.id, file.path, *sorted(map(repr, file.deletes)))

    def _known_deletions(self, copy: Copy, file: SourceFile) -> str | None:
        key = self._deletes_key(copy, file)
        with self._lock:
            digest = self._deletions.get(key)
        if digest is None:
            try:
                digest = str(orjson.loads(self._store.get(layout.record(copy.id, key)) or b""))
            except ValueError:
                return None
            with self._lock:
                self._deletions[key] = digest
        return digest

    def _remember_deletions(self, copy: Copy, file: SourceFile, deleted: FrozenBitMap) -> str:
        """A digest of the deleted rows. Finding them can be as slow as a build, so it is stored."""
        positions = hashlib.sha256(deleted.to_array()).digest()
        digest = self._sealer.digest("deleted", positions) if deleted else ""
        if file.deletes:
            key = self._deletes_key(copy, file)
            self._store.publish(layout.record(copy.id, key), orjson.dumps(digest))
            with self._lock:
                self._deletions[key] = digest
        return digest


def _key(recipe: str, shape: Shape, file: SourceFile, deleted: str) -> str:
    # Once for each file of every plan, where an HMAC took a quarter of the time.
    # The snapshot that added the file counts, since a path can be removed, written over and imported again.
    identity = f"{shape.digest} {deleted} {file.snapshot_id} {file.size} {file.path}".encode()
    return hashlib.blake2b(identity, key=recipe.encode(), digest_size=16).hexdigest()


def _weight(record: Record) -> int:
    return 4 + (len(record.stats.value_counts) if record.stats else 0)
