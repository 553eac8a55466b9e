"""Real Iceberg tables on local disk, written file by file, since PyIceberg writes no deletes and no v3.

table = LocalTable(tmp_path, schema_of(id="long", email="string"))
path = table.append([{"id": 1, "email": "a@example.com"}, {"id": 2, "email": None}])
table.commit(table.position_deletes({path: [0]}), table.equality_deletes([{"id": 2}]))
list_files(table.source, None, table.schema)
"""

import copy
import io
import json
import math
import uuid
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import fastavro
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg.conversions import to_bytes
from pyiceberg.manifest import (
    DATA_FILE_TYPE,
    MANIFEST_LIST_FILE_SCHEMAS,
    data_file_with_partition,
    manifest_entry_schema_with_data_file,
)
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.types import NestedField, StructType
from pyiceberg.utils.schema_conversion import AvroSchemaConversion
from pyroaring import BitMap64

from iceveil.api import Table
from iceveil.source import Source, arrow_schema, deleted_rows, file_schema, list_files, read_file, storage_for

EXISTING, ADDED, DELETED = 0, 1, 2
POSITIONS = Schema(NestedField(2147483546, "file_path", "string", True), NestedField(2147483545, "pos", "long", True))


def schema_of(**types) -> Schema:
    """Optional columns numbered from 1. Number the fields inside a nested type from 100."""
    return Schema(*(NestedField(number, name, kind) for number, (name, kind) in enumerate(types.items(), 1)))


def source_of(table, settings=None) -> Source:
    """The source of a table that PyIceberg has loaded."""
    loaded = Table(json.loads(table.metadata.model_dump_json()), table.metadata_location)
    return Source(loaded, storage_for(loaded, {}, settings or {}, ()))


def live_rows(source: Source, snapshot_id=None) -> list[dict]:
    """Every row that is not deleted, in the order of the files."""
    schema = file_schema(source.table, snapshot_id)
    rows = []
    for file in list_files(source, snapshot_id, schema):
        deleted = deleted_rows(source.storage, file)
        stored = [row for batch in read_file(source.storage, file, schema) for row in batch.to_pylist()]
        rows += [row for position, row in enumerate(stored) if position not in deleted]
    return rows


@dataclass
class NewFile:
    """A file that is written and not yet committed. `fields` is its manifest entry's `data_file`."""

    spec_id: int
    fields: dict = field(repr=False)

    @property
    def path(self) -> str:
        return self.fields["file_path"]


class LocalTable:
    """`partition_by` holds (column, transform) pairs. Each file's partition values are the caller's to give."""

    def __init__(self, folder: Path, schema: Schema, *, version=2, partition_by=(), properties=None):
        self.folder = Path(folder)
        self.version = version
        self.metadata = {
            "format-version": version,
            "table-uuid": str(uuid.uuid4()),
            "location": f"file://{self.folder}",
            "last-sequence-number": 0,
            "last-updated-ms": 1_700_000_000_000,
            "last-column-id": 0,
            "last-partition-id": 999,
            "schemas": [],
            "partition-specs": [],
            "sort-orders": [{"order-id": 0, "fields": []}],
            "default-sort-order-id": 0,
            "properties": dict(properties or {}),
            "snapshots": [],
            "snapshot-log": [],
            "refs": {},
        } | ({"next-row-id": 0} if version == 3 else {})
        self._partition_types = {}
        self._manifests = []
        self._files_written = 0
        self.evolve(schema)
        self.repartition(*partition_by)

    @property
    def table(self) -> Table:
        """The table as it is now; later commits do not change it."""
        return Table(copy.deepcopy(self.metadata), f"file://{self.folder}/metadata/current.metadata.json")

    @property
    def source(self) -> Source:
        table = self.table
        return Source(table, storage_for(table, {}, {}, ()))

    @property
    def snapshot_id(self) -> int | None:
        return self.metadata.get("current-snapshot-id")

    def evolve(self, schema: Schema) -> None:
        """Make this the current schema."""
        self.schema = schema
        number = len(self.metadata["schemas"])
        self.metadata["schemas"].append(json.loads(schema.model_dump_json()) | {"schema-id": number})
        self.metadata["current-schema-id"] = number
        if self.version == 1:
            self.metadata["schema"] = self.metadata["schemas"][-1]
        self.metadata["last-column-id"] = max(self.metadata["last-column-id"], schema.highest_field_id)

    def repartition(self, *partition_by: tuple[str, str]) -> None:
        """Make this the default partition spec."""
        fields = []
        for column, transform in partition_by:
            number = self.metadata["last-partition-id"] = self.metadata["last-partition-id"] + 1
            source_id = self.schema.find_field(column).field_id
            fields.append({"source-id": source_id, "field-id": number, "name": f"p{number}", "transform": transform})
        spec = {"spec-id": len(self.metadata["partition-specs"]), "fields": fields}
        self.metadata["partition-specs"].append(spec)
        self.metadata["default-spec-id"] = spec["spec-id"]
        if self.version == 1:
            self.metadata["partition-spec"] = fields
        self._partition_types[spec["spec-id"]] = PartitionSpec.model_validate(spec).partition_type(self.schema)

    def append(self, rows, **options) -> str:
        """Commit one data file, and return its path."""
        file = self.data_file(rows, **options)
        self.commit(file)
        return file.path

    def data_file(self, rows, *, schema=None, partition=(), name=None, **parquet_options) -> NewFile:
        """A Parquet file of dicts or of an Arrow table, with field ids and statistics."""
        schema = self.schema if schema is None else schema
        target = arrow_schema(schema)
        data = rows.cast(target) if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows, target)
        path = self.new_path(name or "parquet", exact=bool(name))
        pq.write_table(data, path, **{"store_schema": False, **parquet_options})
        return self.existing_file(path, data.num_rows, partition=partition, **_statistics(schema, data))

    def existing_file(self, path: Path, record_count: int, *, partition=(), **fields) -> NewFile:
        """A file that the caller wrote, in the format that its suffix names."""
        spec_id = self.metadata["default-spec-id"]
        names = [field.name for field in self._partition_types[spec_id].fields]
        entry = {
            "content": 0,
            "file_path": f"file://{path}",
            "file_format": path.suffix[1:].upper(),
            "partition": dict(zip(names, partition, strict=True)),
            "record_count": record_count,
            "file_size_in_bytes": path.stat().st_size,
            "block_size_in_bytes": 0,
        }
        return NewFile(spec_id, entry | fields)

    def position_deletes(self, positions: dict[str, list[int]], *, partition=()) -> NewFile:
        rows = [{"file_path": path, "pos": pos} for path in sorted(positions) for pos in sorted(positions[path])]
        file = self.data_file(rows, schema=POSITIONS, partition=partition)
        file.fields["content"] = 1
        return file

    def equality_deletes(self, rows: list[dict], *, schema=None, partition=()) -> NewFile:
        """Deletes that compare every primitive of `schema`, by default the columns that the rows have."""
        schema = self.schema.select(*rows[0]) if schema is None else schema
        file = self.data_file(rows, schema=schema, partition=partition)
        ids = sorted(number for number in schema.field_ids if schema.find_type(number).is_primitive)
        file.fields |= {"content": 2, "equality_ids": ids}
        return file

    def deletion_vector(self, data_path: str, positions: list[int], *, partition=()) -> NewFile:
        body = bytes.fromhex("d1d33964") + BitMap64(positions).serialize()
        blob = len(body).to_bytes(4) + body + zlib.crc32(body).to_bytes(4)
        properties = {"referenced-data-file": data_path, "cardinality": str(len(positions))}
        about = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1}
        footer = json.dumps({"blobs": [about | {"offset": 4, "length": len(blob), "properties": properties}]}).encode()
        path = self.new_path("puffin")
        path.write_bytes(b"PFA1" + blob + b"PFA1" + footer + len(footer).to_bytes(4, "little") + bytes(4) + b"PFA1")
        place = {"referenced_data_file": data_path, "content_offset": 4, "content_size_in_bytes": len(blob)}
        return self.existing_file(path, len(positions), partition=partition, content=1, **place)

    def new_path(self, suffix: str, *, folder="data", exact=False) -> Path:
        """A fresh path in the table, or with `exact` the one that has this name."""
        self._files_written += 1
        path = self.folder / folder / (suffix if exact else f"{self._files_written:05}.{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def commit(self, *files: NewFile, remove=(), operation=None) -> int:
        """Add these files and remove those paths in one snapshot of main, and return its id."""
        snapshot_id = 1001 + len(self.metadata["snapshots"])
        sequence = self.metadata["last-sequence-number"] = 0 if self.version == 1 else snapshot_id - 1000
        groups = {}
        for file in files:
            entry = {"status": ADDED, "snapshot_id": snapshot_id, "data_file": file.fields}
            groups.setdefault((file.spec_id, min(file.fields["content"], 1)), []).append(entry)
        first_row_id = self.metadata.get("next-row-id")
        self._manifests = [
            *(self._without(manifest, entries, remove, snapshot_id) for manifest, entries in self._manifests),
            *(self._write_manifest(*key, entries, snapshot_id) for key, entries in groups.items()),
        ]
        path = self.new_path("avro", folder="metadata")
        _write_avro(path, MANIFEST_LIST_FILE_SCHEMAS[self.version], [manifest for manifest, _ in self._manifests], {})
        only_adds = not remove and not any(file.fields["content"] for file in files)
        snapshot = {
            "snapshot-id": snapshot_id,
            "parent-snapshot-id": self.snapshot_id,
            "sequence-number": sequence,
            "timestamp-ms": self.metadata["last-updated-ms"] + 1000,
            "manifest-list": f"file://{path}",
            "summary": {"operation": operation or ("append" if only_adds else "overwrite")},
            "schema-id": self.metadata["current-schema-id"],
            "first-row-id": first_row_id,
            "added-rows": None if first_row_id is None else self.metadata["next-row-id"] - first_row_id,
        }
        self.metadata["snapshots"].append({key: value for key, value in snapshot.items() if value is not None})
        self.metadata["snapshot-log"].append({key: snapshot[key] for key in ("snapshot-id", "timestamp-ms")})
        self.metadata |= {"current-snapshot-id": snapshot_id, "last-updated-ms": snapshot["timestamp-ms"]}
        self.metadata["refs"]["main"] = {"snapshot-id": snapshot_id, "type": "branch"}
        return snapshot_id

    def _without(self, manifest, entries, remove, snapshot_id):
        live = [entry for entry in entries if entry["status"] != DELETED]
        if not any(entry["data_file"]["file_path"] in remove for entry in live):
            return manifest, entries
        inherited = dict.fromkeys(("sequence_number", "file_sequence_number"), manifest["sequence_number"])
        gone, kept = {"status": DELETED, "snapshot_id": snapshot_id}, {"status": EXISTING}
        rewritten = [inherited | e | (gone if e["data_file"]["file_path"] in remove else kept) for e in live]
        return self._write_manifest(manifest["partition_spec_id"], manifest["content"], rewritten, snapshot_id)

    def _write_manifest(self, spec_id, content, entries, snapshot_id):
        partition_type, sequence = self._partition_types[spec_id], self.metadata["last-sequence-number"]
        file_type = data_file_with_partition(partition_type, self.version)
        if self.version == 2:
            file_type = StructType(*file_type.fields, DATA_FILE_TYPE[3].field_by_name("referenced_data_file"))
        path = self.new_path("avro", folder="metadata")
        header = {
            "format-version": str(self.version),
            "content": "deletes" if content else "data",
            "schema": self.schema.model_dump_json(),
            "partition-spec": json.dumps(self.metadata["partition-specs"][spec_id]["fields"]),
            "partition-spec-id": str(spec_id),
        }
        _write_avro(path, manifest_entry_schema_with_data_file(self.version, file_type), entries, header)
        manifest = {
            "manifest_path": f"file://{path}",
            "manifest_length": path.stat().st_size,
            "partition_spec_id": spec_id,
            "content": content,
            "sequence_number": sequence,
            "min_sequence_number": min(entry.get("sequence_number", sequence) for entry in entries),
            "added_snapshot_id": snapshot_id,
            "partitions": [_summary(field, entries) for field in partition_type.fields],
        }
        for status, name in enumerate(("existing", "added", "deleted")):
            counts = [entry["data_file"]["record_count"] for entry in entries if entry["status"] == status]
            manifest |= {f"{name}_files_count": len(counts), f"{name}_rows_count": sum(counts)}
        if self.version == 3 and not content:
            manifest["first_row_id"] = self.metadata["next-row-id"]
            self.metadata["next-row-id"] += manifest["added_rows_count"] + manifest["existing_rows_count"]
        return manifest, entries


def avro_schema(schema: Schema) -> dict:
    """The Avro form of an Iceberg schema, with its field ids."""

    def mend(node):
        # PyIceberg leaves a struct inside a map unnamed, and makes every element and map value required.
        if "element-id" in node and schema.find_field(node["element-id"]).optional:
            node["items"] = ["null", node["items"]]
        if node.get("name") == "value" and schema.find_field(node["field-id"]).optional:
            node["type"] = ["null", node["type"]]
        return {"name": f"in{node['fields'][0]['field-id']}"} | node if node.get("fields") else node

    return json.loads(json.dumps(AvroSchemaConversion().iceberg_to_avro(schema, "row")), object_hook=mend)


def _write_avro(path, schema, records, header):
    buffer = io.BytesIO()
    fastavro.writer(buffer, avro_schema(schema), records, codec="deflate", metadata=header)
    path.write_bytes(buffer.getvalue())


def _summary(field, entries):
    values = [entry["data_file"]["partition"][field.name] for entry in entries]
    ordered = [value for value in values if value is not None and value == value]
    return {
        "contains_null": None in values,
        "contains_nan": any(isinstance(value, float) and math.isnan(value) for value in values),
        "lower_bound": to_bytes(field.field_type, min(ordered)) if ordered else None,
        "upper_bound": to_bytes(field.field_type, max(ordered)) if ordered else None,
    }


def _statistics(schema, data):
    stats = {name: [] for name in ("value_counts", "null_value_counts", "nan_value_counts")}
    stats |= {"lower_bounds": [], "upper_bounds": []}
    for column, values in zip(schema.fields, data.columns, strict=True):
        if not column.field_type.is_primitive or values.type == pa.null():
            continue
        found = {"value_counts": len(values), "null_value_counts": values.null_count}
        if pa.types.is_floating(values.type):
            found["nan_value_counts"] = pc.sum(pc.is_nan(values), min_count=0).as_py()
            values = values.filter(pc.invert(pc.is_nan(values)))
        if values.null_count < len(values):
            bounds = pc.min_max(values.cast(pa.int64()) if pa.types.is_timestamp(values.type) else values).as_py()
            found["lower_bounds"] = to_bytes(column.field_type, bounds["min"])
            found["upper_bounds"] = to_bytes(column.field_type, bounds["max"])
        for name, value in found.items():
            stats[name].append({"key": column.field_id, "value": value})
    return stats
