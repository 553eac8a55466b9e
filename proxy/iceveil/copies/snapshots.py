"""Publishes what engines that plan for themselves read: the metadata file, manifest lists and manifests."""

import time
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import orjson
from cachetools import LRUCache, TTLCache

from iceveil.api import Json, Table
from iceveil.copies.copy import Copy
from iceveil.copies.files import Files
from iceveil.copies.manifests import Manifest, write_list, write_manifests
from iceveil.copies.metadata import governed_metadata
from iceveil.copies.reads import Governed, Read, Reads
from iceveil.copies.scheduling import Shared
from iceveil.copies.shapes import Shape, shape_of
from iceveil.copies.store import Space, Store, layout
from iceveil.sealing import Sealer
from iceveil.source import ManifestOrigin, check_readable, list_files

_CACHED_METADATA_BYTES = 16 * 2**20


@dataclass(frozen=True, slots=True)
class Metadata:
    """A governed metadata file."""

    name: str
    json: dict[str, Any]
    content: bytes


@dataclass(frozen=True, slots=True)
class ManifestList:
    """A published manifest list, whose files were all whole and renewed a moment ago."""

    name: str
    size: int
    manifests: frozenset[str]


class Snapshots:
    """Names are relative to the copy's folder. The caches belong to the event loop."""

    def __init__(self, store: Store, space: Space, sealer: Sealer, files: Files, reads: Reads) -> None:
        self._store = store
        self._space = space
        self._sealer = sealer
        self._files = files
        self._reads = reads
        self._metadata: LRUCache[tuple[Any, ...], Metadata] = LRUCache(_CACHED_METADATA_BYTES, _weight)
        self._lists: TTLCache[tuple[str, str], ManifestList] = TTLCache(1024, space.slack, time.time)
        self._listing: Shared[ManifestList] = Shared()

    async def metadata(self, copy: Copy, *, mend: bool = False) -> Metadata:
        """The copy's metadata, published."""
        table = copy.source.table
        key = copy.id, table.metadata_location, *map(table.metadata.get, ("last-updated-ms", "current-snapshot-id"))
        metadata = self._metadata.get(key) or await self._reads.pool.run(self._write_metadata, copy)
        if table.metadata_location:
            self._metadata[key] = metadata
        stored = layout.served(copy.id, metadata.name)
        if mend or not self._space.is_renewed(stored):
            await self._reads.pool.run(self._space.keep, stored, metadata.content)
        return metadata

    def list_name(self, copy: Copy, name: str) -> str | None:
        """What this process calls the list of that snapshot and schema, if the table has both."""
        if (listed := _as_listed(copy, name)) is None:
            return None
        copy, snapshot = listed
        return self._list_namer(copy)(snapshot)

    async def manifest_list(self, copy: Copy, name: str, caller: str, *, mend: bool = False) -> ManifestList:
        """Build whatever the list that `list_name` gave still lacks, and renew the rest."""
        if not mend and (known := self._lists.get((copy.id, name))):
            return known
        return await self._listing.join((copy.id, name, caller), lambda: self._assemble(copy, name, caller))

    async def mend_manifest(self, copy: Copy, manifest: str, caller: str) -> None:
        """Write a lost manifest again, if this process has lately served a list that names it."""
        for (copy_id, name), known in list(self._lists.items()):
            if copy_id == copy.id and manifest in known.manifests and self.list_name(copy, name) == name:
                await self.manifest_list(copy, name, caller, mend=True)
                return

    def forget(self) -> None:
        """Trust no list to be whole."""
        self._lists.clear()

    async def close(self) -> None:
        await self._listing.cancel()

    def _location(self, copy: Copy) -> str:
        return f"{self._store.url}/{layout.copy_folder(copy.id)}"

    def _list_namer(self, copy: Copy) -> Callable[[Json], str]:
        table, version = copy.source.table, self._sealer.digest("list", self._files.recipe(copy))
        schema_id = table.schema.get("schema-id", 0)
        times = sorted(snapshot["timestamp-ms"] for snapshot in table.metadata.get("snapshots") or ())

        def name(snapshot: Json) -> str:
            # The expiry of an earlier snapshot can change the status of entries, and so must change the name.
            earlier = bisect_right(times, snapshot["timestamp-ms"])
            return layout.manifest_list(snapshot["snapshot-id"], schema_id, f"{version[:24]}{earlier:08x}")

        return name

    def _write_metadata(self, copy: Copy) -> Metadata:
        check_readable(copy.source.table)
        location, list_name = self._location(copy), self._list_namer(copy)
        json = governed_metadata(copy, location, lambda snapshot: f"{location}/{list_name(snapshot)}")
        content = orjson.dumps(json)
        return Metadata(layout.metadata_file(self._sealer.digest("metadata", content), len(content)), json, content)

    async def _assemble(self, copy: Copy, name: str, caller: str) -> ManifestList:
        listed = _as_listed(copy, name)
        assert listed is not None
        copy, snapshot = listed
        files = await self._reads.gather(lambda: whole_snapshot(copy, snapshot["snapshot-id"]), caller)
        self._lists[copy.id, name] = published = await self._reads.pool.run(self._publish, copy, name, snapshot, files)
        return published

    def _publish(self, copy: Copy, name: str, snapshot: Json, files: list[Governed]) -> ManifestList:
        location, shape = self._location(copy), shape_of(copy, snapshot["snapshot-id"])
        schema = shape.program.output_schema.model_dump_json()
        written = write_manifests(files, snapshot, location, schema, _unchanged_in(copy, snapshot, shape))
        manifests = self._reads.each(partial(self._publish_manifest, copy), written)
        content = write_list([(f"{location}/{each}", summary) for each, summary in manifests], snapshot)
        stored = layout.served(copy.id, name)
        # Builds are deterministic, so a list that differs is damaged, or names files that are gone for good.
        if self._store.get(stored) != content or not self._space.renew(stored):
            self._store.put(stored, content, replace=True)
        return ManifestList(name, len(content), frozenset(each for each, _ in manifests))

    def _publish_manifest(self, copy: Copy, manifest: Manifest) -> tuple[str, Json]:
        # Clients cache a list's summary of a manifest by its path, so the name covers that too.
        digest = self._sealer.digest("manifest", manifest.content, orjson.dumps(manifest.summary))
        name = layout.manifest(digest, len(manifest.content))
        self._space.keep(layout.served(copy.id, name), manifest.content)
        return name, manifest.summary


def whole_snapshot(copy: Copy, snapshot_id: int) -> Read:
    """The read behind a manifest list."""
    return Read(copy, snapshot_id, snapshot_id, shape_of(copy, snapshot_id))


def _unchanged_in(copy: Copy, snapshot: Json, shape: Shape) -> Callable[[ManifestOrigin], bool]:
    """Tells whether a manifest's governed files in this snapshot are those of the snapshot that added it."""
    schema_ids = {each["snapshot-id"]: each.get("schema-id") for each in copy.source.table.metadata["snapshots"]}
    # A snapshot's shape follows from its schema alone, so one snapshot can answer for all with that schema.
    examples = {schema_id: snapshot_id for snapshot_id, schema_id in schema_ids.items()}
    has_same_shape = cache(lambda schema_id: shape_of(copy, examples[schema_id]).digest == shape.digest)
    # From the sources, because a file that has lost its last visible row is no longer among the governed ones.
    sources = list_files(copy.source, snapshot["snapshot-id"], shape.program.read_schema, shape.program.may_keep)
    with_deletes = {source.manifest.path for source in sources if source.deletes}

    def is_unchanged(manifest: ManifestOrigin) -> bool:
        added_by = manifest.added_snapshot_id
        is_alike = added_by not in schema_ids or has_same_shape(schema_ids[added_by])
        return is_alike and manifest.path not in with_deletes

    return is_unchanged


def _as_listed(copy: Copy, name: str) -> tuple[Copy, Json] | None:
    """The copy under the schema that was current when the list was named, and the list's snapshot."""
    found, table = layout.MANIFEST_LIST.fullmatch(name), copy.source.table
    if not found or not any(schema.get("schema-id", 0) == int(found["schema"]) for schema in table.schemas):
        return None
    snapshot_id = int(found["snapshot"])
    snapshot = next(
        (each for each in table.metadata.get("snapshots") or () if each["snapshot-id"] == snapshot_id), None
    )
    if snapshot is None:
        return None
    if table.schema.get("schema-id", 0) != int(found["schema"]):
        then = Table({**table.metadata, "current-schema-id": int(found["schema"])})
        copy = replace(copy, source=replace(copy.source, table=then))
    return copy, snapshot


def _weight(metadata: Metadata) -> int:
    return min(len(metadata.content), _CACHED_METADATA_BYTES)
