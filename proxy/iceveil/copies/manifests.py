"""Writes governed manifests and manifest lists. The same files always give the same bytes."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import fastavro
from pyiceberg.manifest import MANIFEST_ENTRY_SCHEMAS, MANIFEST_LIST_FILE_SCHEMAS
from pyiceberg.utils.schema_conversion import AvroSchemaConversion

from iceveil.api import Json
from iceveil.copies.build import FileStats
from iceveil.copies.metadata import operation
from iceveil.copies.reads import Governed
from iceveil.copies.store.layout import TOMBSTONE
from iceveil.source import ManifestOrigin

_EXISTING, _ADDED, _DELETED = 0, 1, 2
_SYNC_MARKER = b"iceveil-manifest"
_ENTRY_SCHEMA: Any = AvroSchemaConversion().iceberg_to_avro(MANIFEST_ENTRY_SCHEMAS[2], "manifest_entry")
_LIST_SCHEMA: Any = AvroSchemaConversion().iceberg_to_avro(MANIFEST_LIST_FILE_SCHEMAS[2], "manifest_file")


@dataclass(frozen=True, slots=True)
class Manifest:
    """A manifest's bytes, and what a manifest list says of it apart from its path."""

    content: bytes
    summary: Json


def write_manifests(
    files: Sequence[Governed], snapshot: Json, location: str, schema: str, is_as_added: Callable[[ManifestOrigin], bool]
) -> Iterator[Manifest]:
    """One manifest for each source manifest with visible rows.

    `is_as_added` tells whether a source manifest has the same governed files as in the snapshot that added it.
    """
    snapshot_id, sequence_number = snapshot["snapshot-id"], snapshot.get("sequence-number") or 0
    groups = defaultdict(list)
    for file in files:
        groups[file.source.manifest.path].append(file)
    for group in groups.values():
        origin = group[0].source.manifest
        # An incremental read takes the ADDED entries of every list in its range, once for each manifest path. So a
        # manifest that has changed since the snapshot that added it must not announce its files again.
        keeps_status = origin.added_snapshot_id == snapshot_id or (
            all(file.source.status == _ADDED for file in group) and is_as_added(origin)
        )
        entries = [_entry(file, location, keeps_status) for file in group]
        yield _manifest(entries, schema, origin.added_snapshot_id, origin.sequence_number)
    if operation(snapshot) in ("overwrite", "delete"):
        yield _manifest([_tombstone(snapshot_id, sequence_number, location)], schema, snapshot_id, sequence_number)


def write_list(manifests: Sequence[tuple[str, Json]], snapshot: Json) -> bytes:
    """A manifest list, from each manifest's path and summary."""
    header = {
        "snapshot-id": str(snapshot["snapshot-id"]),
        "parent-snapshot-id": str(snapshot.get("parent-snapshot-id") or "null"),
        "sequence-number": str(snapshot.get("sequence-number") or 0),
    }
    return _avro(_LIST_SCHEMA, [{"manifest_path": path, **summary} for path, summary in manifests], header)


def _entry(file: Governed, location: str, keeps_status: bool) -> Json:
    source = file.source
    return {
        "status": int(source.status) if keeps_status else _EXISTING,
        "snapshot_id": source.snapshot_id,
        "sequence_number": source.sequence_number,
        "file_sequence_number": source.file_sequence_number,
        "data_file": _data_file(f"{location}/{file.name}", file.stats),
    }


def _tombstone(snapshot_id: int, sequence_number: int, location: str) -> Json:
    """Only a changelog read opens a DELETED entry. This one makes it fail, where it would miss the removed rows."""
    stats = FileStats(1, 1024, (), {}, {}, {}, {}, {}, "")
    return {
        "status": _DELETED,
        "snapshot_id": snapshot_id,
        "sequence_number": sequence_number,
        "file_sequence_number": sequence_number,
        "data_file": _data_file(f"{location}/{TOMBSTONE}", stats),
    }


def _data_file(path: str, stats: FileStats) -> Json:
    return {
        "content": 0,
        "file_path": path,
        "file_format": "PARQUET",
        "partition": {},
        "record_count": stats.record_count,
        "file_size_in_bytes": stats.size,
        "column_sizes": [],
        "value_counts": _pairs(stats.value_counts),
        "null_value_counts": _pairs(stats.null_counts),
        "nan_value_counts": _pairs(stats.nan_counts),
        "lower_bounds": _pairs(stats.lower_bounds),
        "upper_bounds": _pairs(stats.upper_bounds),
        "split_offsets": list(stats.split_offsets) or None,
    }


def _pairs(values: Mapping[int, Any]) -> list[Json]:
    return [{"key": key, "value": value} for key, value in sorted(values.items())]


def _manifest(entries: Sequence[Json], schema: str, added_snapshot_id: int, sequence_number: int) -> Manifest:
    header = {"schema": schema, "partition-spec": "[]", "partition-spec-id": "0", "content": "data"}
    content = _avro(_ENTRY_SCHEMA, entries, header)
    summary = {
        "manifest_length": len(content),
        "partition_spec_id": 0,
        "content": 0,
        "sequence_number": sequence_number,
        "min_sequence_number": min(entry["sequence_number"] for entry in entries),
        "added_snapshot_id": added_snapshot_id,
        "partitions": [],
    }
    for name, status in (("added", _ADDED), ("existing", _EXISTING), ("deleted", _DELETED)):
        rows = [entry["data_file"]["record_count"] for entry in entries if entry["status"] == status]
        summary |= {f"{name}_files_count": len(rows), f"{name}_rows_count": sum(rows)}
    return Manifest(content, summary)


def _avro(schema: Any, records: Sequence[Json], header: dict[str, str]) -> bytes:
    output = io.BytesIO()
    # Not compressed, as two replicas' zlib need not write the same bytes.
    fastavro.writer(output, schema, records, metadata=header | {"format-version": "2"}, sync_marker=_SYNC_MARKER)
    return output.getvalue()
