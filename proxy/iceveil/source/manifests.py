"""Parses manifest lists and manifests, and keeps the parsed ones."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple
from uuid import UUID

from pyiceberg.manifest import DataFileContent, FileFormat, ManifestEntryStatus

from iceveil.api import Json
from iceveil.source.avro import AvroFile, without_null
from iceveil.source.cache import MIB, SizedCache
from iceveil.source.faults import Unreadable, reading
from iceveil.source.files import ColumnStats, ManifestOrigin, Source, Value
from iceveil.source.locations import confine
from iceveil.source.packed_stats import PackedStats
from iceveil.source.storage import open_buffered

_PARALLEL_READS = 8


@dataclass(frozen=True, slots=True)
class Manifest:
    """One entry of a manifest list."""

    origin: ManifestOrigin
    length: int
    spec_id: int
    holds_deletes: bool
    live_files: int
    """0 if the list does not say."""
    first_row_id: int | None
    summaries: tuple[ColumnStats, ...]
    """For each partition field. The counts are 1 for some and 0 for none."""


class Entry(NamedTuple):
    """A live file of a manifest, with what it inherits from the manifest list filled in."""

    status: ManifestEntryStatus
    snapshot_id: int
    sequence_number: int
    file_sequence_number: int | None
    content: DataFileContent
    path: str
    format: FileFormat
    size: int
    record_count: int
    partition: tuple[Value, ...]
    stats: PackedStats
    split_offsets: tuple[int, ...]
    first_row_id: int | None
    equality_ids: tuple[int, ...]
    referenced_data_file: str | None
    content_offset: int | None
    content_size: int | None


_lists: SizedCache[list[Manifest]] = SizedCache(32 * MIB, lambda manifests: 800 * len(manifests))
_entries: SizedCache[list[Entry]] = SizedCache(192 * MIB, lambda entries: sum(700 + e.stats.nbytes for e in entries))


def read_manifest_list(source: Source, snapshot: Json) -> list[Manifest]:
    """The manifests of a snapshot."""
    if snapshot.get("key-id"):
        raise Unreadable("table encryption is not supported")
    if not (path := snapshot.get("manifest-list")):
        raise Unreadable("a snapshot without a manifest list is not supported")
    with reading("manifest list", path):
        key = (_scope(source), path, snapshot["snapshot-id"])
        return _lists.load(key, lambda: _parse_list(source, path, snapshot))


def read_manifests(source: Source, manifests: Sequence[Manifest]) -> Iterator[tuple[Manifest, list[Entry]]]:
    """The live entries of each manifest. Every path in them lies under the table's locations."""
    scope = _scope(source)

    def load(manifest: Manifest) -> list[Entry]:
        with reading("manifest", manifest.origin.path):
            return _entries.put((scope, manifest), _parse_manifest(source, manifest))

    # Threads hide an object store's latency; on local disk they would only contend.
    with ThreadPoolExecutor(_PARALLEL_READS, "iceveil-manifests") as pool:
        for start in range(0, len(manifests), 4 * _PARALLEL_READS):
            found = {m: _entries.get((scope, m)) for m in manifests[start : start + 4 * _PARALLEL_READS]}
            fetches = {m: pool.submit(load, m) for m, held in found.items() if held is None and _is_remote(source, m)}
            for manifest, held in found.items():
                if held is None:
                    held = fetches[manifest].result() if manifest in fetches else load(manifest)
                yield manifest, held


def _scope(source: Source) -> tuple[str, tuple[str, ...]]:
    """What was parsed for one table, and checked against its locations, is never lent to another."""
    return source.table.uuid, source.storage.locations


def _is_remote(source: Source, manifest: Manifest) -> bool:
    return confine(source.storage.locations, manifest.origin.path).scheme != "file"


def _parse_list(source: Source, path: str, snapshot: Json) -> list[Manifest]:
    with open_buffered(source.storage, path) as file:
        manifests = [_manifest(record) for record in AvroFile(file).records()]
    if not manifests and int((snapshot.get("summary") or {}).get("total-data-files", 0)) > 0:
        raise Unreadable("a manifest list is cut short")
    if len({manifest.origin.path for manifest in manifests}) < len(manifests):
        raise Unreadable("a manifest list names one manifest twice")
    for manifest in manifests:
        confine(source.storage.locations, manifest.origin.path)
    return manifests


def _manifest(record: Json) -> Manifest:
    if record.get("key_metadata"):
        raise Unreadable("table encryption is not supported")
    counts = ("added_files_count", "existing_files_count", "added_data_files_count", "existing_data_files_count")
    return Manifest(
        origin=ManifestOrigin(
            record["manifest_path"],
            record["added_snapshot_id"],
            record.get("sequence_number") or 0,
            record.get("min_sequence_number") or 0,
        ),
        length=record["manifest_length"],
        spec_id=record["partition_spec_id"],
        holds_deletes=bool(record.get("content")),
        live_files=sum(record.get(name) or 0 for name in counts),
        first_row_id=record.get("first_row_id"),
        summaries=tuple(
            ColumnStats(field["contains_null"], field.get("contains_nan"), field["lower_bound"], field["upper_bound"])
            for field in record.get("partitions") or ()
        ),
    )


def _parse_manifest(source: Source, manifest: Manifest) -> list[Entry]:
    with open_buffered(source.storage, manifest.origin.path) as file:
        is_short = file.size() < manifest.length
        avro = AvroFile(file)
        partition = _partition_decoder(avro.schema)
        live = (record for record in avro.records() if record["status"] != ManifestEntryStatus.DELETED)
        entries = [_entry(record, manifest.origin, partition) for record in live]
    # Avro cannot tell a file that was cut at the end of a block from a whole one.
    if is_short and len(entries) != manifest.live_files:
        raise Unreadable("a manifest is cut short")
    for entry in entries:
        confine(source.storage.locations, entry.path)
        if (entry.content != DataFileContent.DATA) != manifest.holds_deletes:
            raise Unreadable("a manifest mixes data files and delete files")
    return entries if manifest.first_row_id is None else list(_with_row_ids(entries, manifest.first_row_id))


def _entry(record: Json, origin: ManifestOrigin, partition: Callable[[Json], tuple[Value, ...]]) -> Entry:
    file = record["data_file"]
    if file.get("key_metadata"):
        raise Unreadable("table encryption is not supported")
    status = ManifestEntryStatus(record["status"])
    inherited = origin.sequence_number if status == ManifestEntryStatus.ADDED or not origin.sequence_number else None
    if (sequence_number := _first(record.get("sequence_number"), inherited)) is None:
        raise Unreadable("a manifest entry has no sequence number")
    return Entry(
        status=status,
        snapshot_id=_first(record.get("snapshot_id"), origin.added_snapshot_id),
        sequence_number=sequence_number,
        file_sequence_number=_first(record.get("file_sequence_number"), inherited),
        content=DataFileContent(file.get("content") or 0),
        path=file["file_path"],
        format=_format(file["file_format"]),
        size=file["file_size_in_bytes"],
        record_count=file["record_count"],
        partition=partition(file["partition"]),
        stats=PackedStats(file),
        split_offsets=tuple(file.get("split_offsets") or ()),
        first_row_id=file.get("first_row_id"),
        equality_ids=tuple(file.get("equality_ids") or ()),
        referenced_data_file=file.get("referenced_data_file"),
        content_offset=file.get("content_offset"),
        content_size=file.get("content_size_in_bytes"),
    )


def _first(value: Any, fallback: Any) -> Any:
    return fallback if value is None else value


def _format(name: str) -> FileFormat:
    if name.upper() not in FileFormat.__members__:
        raise Unreadable("it has a file that is not Parquet, ORC, Avro or Puffin")
    return FileFormat[name.upper()]


def _with_row_ids(entries: list[Entry], next_id: int) -> Iterator[Entry]:
    for entry in entries:
        if entry.first_row_id is None:
            yield entry._replace(first_row_id=next_id)
            next_id += entry.record_count
        else:
            yield entry


def _partition_decoder(entry_schema: Json) -> Callable[[Json], tuple[Value, ...]]:
    fields = _child(_child(entry_schema, "data_file"), "partition")["fields"]
    kinds = [without_null(field["type"]) for field in fields]
    logical_types = [kind.get("logicalType") if isinstance(kind, dict) else None for kind in kinds]
    return lambda partition: tuple(map(_partition_value, partition.values(), logical_types))


def _child(record: Json, name: str) -> Any:
    return next(without_null(field["type"]) for field in record["fields"] if field["name"] == name)


def _partition_value(value: Value, logical_type: str | None) -> Value:
    if logical_type == "decimal" and isinstance(value, bytes):
        return int.from_bytes(value, signed=True)
    if logical_type == "uuid" and isinstance(value, str):
        return UUID(value).bytes
    return value
