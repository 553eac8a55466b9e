"""The governed copies of a deployment, as the request handlers see them."""

import asyncio
import hashlib
import logging
import re
import uuid
from typing import Any

from cachetools import TTLCache

from iceveil.api import Refusal, Unavailable
from iceveil.config.settings import Settings
from iceveil.copies.copy import Copy, identify, table_prefix
from iceveil.copies.executors import open_executor
from iceveil.copies.files import Files
from iceveil.copies.objects import StoredObject
from iceveil.copies.pruning import loosen
from iceveil.copies.query import bind
from iceveil.copies.reads import Governed, Progress, Read, Reads
from iceveil.copies.records import Record
from iceveil.copies.scan import Scan
from iceveil.copies.scheduling import Pool
from iceveil.copies.shapes import shape_of
from iceveil.copies.snapshots import Snapshots, whole_snapshot
from iceveil.copies.store import BucketStore, Space, layout, open_store
from iceveil.policy import Redaction
from iceveil.sealing import Sealer
from iceveil.source import Source, check_readable, resolve_snapshot

log = logging.getLogger(__name__)

_LONGEST_SWEEP_PERIOD = 300
_CREDENTIAL_REUSE = 60
# A full store still takes these, so that it does not hold up writers.
_SMALL_NOTE = 4096


class Copies:
    """Plans, builds, stores and opens governed files. No method blocks the event loop."""

    def __init__(self, settings: Settings, sealer: Sealer) -> None:
        self._sealer = sealer
        self._sts = settings.store.sts
        self._store = open_store(settings)
        self._space = Space(self._store, settings.store)
        self._executor = open_executor(settings.builds)
        self._files = Files(self._store, self._space, sealer, self._executor, settings.builds)
        self._reads = Reads(self._files, self._store, self._space, settings)
        self._snapshots = Snapshots(self._store, self._space, sealer, self._files, self._reads)
        self._io = Pool(32, "iceveil-store")
        self._credentials: TTLCache[str, dict[str, str]] = TTLCache(4096, _CREDENTIAL_REUSE)
        self._sweeper: asyncio.Task[None] | None = None
        self.bucket = self._store.bucket

    async def start(self) -> None:
        """Begin evicting in the background."""
        self._sweeper = asyncio.create_task(self._sweep_for_ever())

    async def close(self) -> None:
        """Wait for the files being built right now, and drop the rest."""
        if self._sweeper:
            self._sweeper.cancel()
        await self._snapshots.close()
        await self._reads.cancel()
        # Before the threads, one of which may be waiting for a cluster that will never answer.
        await asyncio.to_thread(self._executor.close)
        await asyncio.to_thread(self._reads.close)
        await asyncio.to_thread(self._io.shutdown, cancel_futures=True)

    def copy_of(self, source: Source, redaction: Redaction) -> Copy:
        """The copy that serves this redaction of this table."""
        return identify(source, redaction, self._sealer)

    def location(self, copy_id: str) -> str:
        """The URL under which everything of the copy is served."""
        return f"{self._store.url}/{layout.copy_folder(copy_id)}"

    async def metadata(self, copy: Copy) -> tuple[str, dict[str, Any]]:
        """The governed metadata's location and JSON, which is shared: never change it. No data is built."""
        metadata = await self._snapshots.metadata(copy)
        return f"{self.location(copy.id)}/{metadata.name}", metadata.json

    async def plan(self, copy: Copy, scan: Scan, caller: str) -> list[dict[str, Any]]:
        """The data files of a scan, in their REST form. What is missing is built, even if the caller leaves."""
        location = self.location(copy.id)
        return [_data_file(location, file) for file in await self._reads.gather(lambda: _read(copy, scan), caller)]

    async def open(self, copy: Copy, name: str, caller: str) -> StoredObject | None:
        """The object at `name` under the copy's location, renewed, and built or mended if need be."""
        if found := layout.DATA.fullmatch(name):
            return await self._open_data(copy, found, caller)
        if layout.MANIFEST_LIST.fullmatch(name):
            return await self._open_list(copy, name, caller)
        if name == layout.TOMBSTONE:
            raise Refusal("A changelog read of a governed table cannot span a delete or an overwrite")
        if not (found := layout.MANIFEST.fullmatch(name) or layout.METADATA.fullmatch(name)):
            return None
        if opened := await self._io.run(self._open_small, copy, name, int(found["size"])):
            return opened
        if found.re is layout.MANIFEST:
            await self._snapshots.mend_manifest(copy, name, caller)
        else:
            await self._snapshots.metadata(copy, mend=True)
        return await self._io.run(self._open_small, copy, name, int(found["size"]))

    @staticmethod
    def manifest_list_snapshot(name: str) -> int | None:
        """The snapshot's id, if `name` is that of a manifest list."""
        found = layout.MANIFEST_LIST.fullmatch(name)
        return int(found["snapshot"]) if found else None

    async def warm(self, copy: Copy, snapshot_id: int | None, progress: Progress) -> int:
        """Build all of a snapshot, and lift `max_copy_size` from the copy. Returns the snapshot's governed size."""
        check_readable(copy.source.table)
        if (snapshot := resolve_snapshot(copy.source.table, snapshot_id)) is None:
            return 0
        read = await self._io.run(whole_snapshot, copy, snapshot["snapshot-id"])
        return sum(file.stats.size for file in await self._reads.warm(read, progress))

    async def purge(self, table_uuid: str) -> int:
        """Erase every copy of a table, in use or not. Returns the bytes freed."""
        freed = await self._io.run(self._space.purge, table_prefix(table_uuid))
        self._snapshots.forget()
        self._reads.forget()
        self._files.forget()
        return freed

    async def put_note(self, name: str, value: bytes) -> None:
        """Share a small value with every replica for at least the lease. The first value under a name stays."""
        if len(value) > _SMALL_NOTE:
            await self._io.run(self._space.reserve, len(value))
        if not await self._io.run(self._store.put, layout.note(name), value):
            await self._io.run(self._space.renew, layout.note(name))

    async def get_note(self, name: str) -> bytes | None:
        """The value of a note, if it is still there."""
        return await self._io.run(self._store.get, layout.note(name))

    async def direct_credentials(self, copy: Copy) -> dict[str, str] | None:
        """With `store.sts`: FileIO settings that read this copy, and nothing else, straight from the bucket."""
        if self._sts is None or not isinstance(self._store, BucketStore):
            return None
        credentials = self._credentials.get(copy.id)
        if credentials is None:
            credentials = await self._io.run(self._store.read_only_credentials, layout.copy_folder(copy.id), self._sts)
            self._credentials[copy.id] = credentials
        return dict(credentials)

    async def check(self) -> None:
        """Unavailable unless the store does all that is asked of it."""
        await self._io.run(self._try_store)

    async def sweep(self) -> None:
        """Evict now."""
        await self._io.run(self._space.sweep)

    async def _sweep_for_ever(self) -> None:
        while True:
            try:
                await self.sweep()
            except Exception as error:
                log.error("Could not sweep the store: %s", type(error).__name__)
            await asyncio.sleep(min(self._space.slack, _LONGEST_SWEEP_PERIOD))

    def _try_store(self) -> None:
        name = layout.note(f"check {uuid.uuid4()}")
        self._store.put(name, b"first")
        try:
            self._store.put(name, b"second")
            if not self._store.touch(name) or self._store.get(name) != b"first":
                raise Unavailable("iceveil's store does not honour create-if-absent writes")
            next(self._store.entries("notes", name.removeprefix("notes/")), None)
        finally:
            self._store.delete(name)

    async def _open_data(self, copy: Copy, found: re.Match[str], caller: str) -> StoredObject | None:
        name, size = layout.served(copy.id, found[0]), int(found["size"])

        def look() -> tuple[Record | None, bool]:
            record = self._files.record(copy, found["key"])
            if record and record.name == found[0]:
                self._files.renew(copy, record)
                return record, self._store.holds(name, size)
            return None, self._store.holds(name, size)

        record, whole = await self._io.run(look)
        if record and not whole:
            await self._reads.rebuild(copy, record.origin, caller)
            _, whole = await self._io.run(look)
        return self._object(name, size) if whole else None

    async def _open_list(self, copy: Copy, name: str, caller: str) -> StoredObject | None:
        own_name = self._snapshots.list_name(copy, name)
        # The name may date from another release or secret. Some engines hang on a missing list, so do answer.
        if own_name != name and (opened := await self._io.run(self._open_small, copy, name, None)):
            return opened
        if own_name is None:
            return None
        listed = await self._snapshots.manifest_list(copy, own_name, caller)
        stored = layout.served(copy.id, own_name)
        if not await self._io.run(self._store.holds, stored, listed.size):
            listed = await self._snapshots.manifest_list(copy, own_name, caller, mend=True)
        return self._object(stored, listed.size)

    def _open_small(self, copy: Copy, name: str, size: int | None) -> StoredObject | None:
        stored = layout.served(copy.id, name)
        entry = self._store.stat(stored) if self._space.renew(stored) else None
        return self._object(stored, entry.size) if entry and size in (None, entry.size) else None

    def _object(self, stored: str, size: int) -> StoredObject:
        # From the name alone, so that replicas agree on it while the secret is rotated.
        return StoredObject(self._store, self._io, stored, size, hashlib.sha256(stored.encode()).hexdigest()[:32])


def _read(copy: Copy, scan: Scan) -> Read | None:
    table = copy.source.table
    check_readable(table)
    query = bind(table, copy.redaction, scan)
    if (snapshot := resolve_snapshot(table, scan.as_of)) is None:
        return None
    shape = shape_of(copy, scan.as_of, [column_id for column_id, _ in query.columns])
    condition = loosen(query.filter)
    return Read(copy, snapshot["snapshot-id"], scan.as_of, shape, condition, scan.start_snapshot_id, may_be_wider=True)


def _data_file(location: str, file: Governed) -> dict[str, Any]:
    return {
        "content": "data",
        "file-path": f"{location}/{file.name}",
        "file-format": "parquet",
        "spec-id": 0,
        "partition": [],
        "file-size-in-bytes": file.stats.size,
        "record-count": file.stats.record_count,
        "split-offsets": list(file.stats.split_offsets),
    }
