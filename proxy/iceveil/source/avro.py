"""Decodes Avro files, manifests and data alike, leaving values as they are stored."""

import io
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, cast

import fastavro
import orjson
import pyarrow as pa

_BUFFER_SIZE = 1024 * 1024


class AvroFile:
    """Logical types are not applied: Python's dates hold neither every year nor nanoseconds."""

    def __init__(self, file: pa.NativeFile) -> None:
        self._blocks = fastavro.block_reader(io.BufferedReader(file, _BUFFER_SIZE))
        self.schema, self._block_schema = _schemas(self._blocks.metadata["avro.schema"])
        """The writer's schema, with each named type written out wherever it is used."""

    def blocks(self) -> Iterator[tuple[list[Any], int]]:
        """The records of each block, and its size once decompressed."""
        for block in self._blocks:
            # A block, between its count and a zero, is an Avro array: one call decodes all of it.
            data = io.BytesIO()
            fastavro.schemaless_writer(data, "long", block.num_records)
            size = data.write(cast(Any, block).bytes_.getvalue())
            data.write(b"\0")
            data.seek(0)
            yield cast(dict[str, Any], fastavro.schemaless_reader(data, self._block_schema))["records"], size

    def records(self) -> Iterator[Any]:
        """Every record."""
        for records, _ in self.blocks():
            yield from records


def without_null(schema: Any) -> Any:
    """The type of an optional value. Any other union comes back as it is."""
    if not isinstance(schema, list):
        return schema
    options = [option for option in schema if option != "null"] or ["null"]
    return options[0] if len(options) == 1 else schema


@lru_cache(maxsize=128)
def _schemas(text: str) -> tuple[Any, Any]:
    schema = orjson.loads(text)
    # fastavro parses any schema but a record's again on each call.
    records = {"name": "records", "type": {"type": "array", "items": _without_logical_types(schema)}}
    block = fastavro.parse_schema({"type": "record", "name": "iceveil_block", "fields": [records]})
    return _written_out(schema, {}), block


def _without_logical_types(node: Any) -> Any:
    if isinstance(node, list):
        return [_without_logical_types(item) for item in node]
    if isinstance(node, dict):
        return {key: _without_logical_types(value) for key, value in node.items() if key != "logicalType"}
    return node


def _written_out(schema: Any, named: dict[str, Any]) -> Any:
    if isinstance(schema, str):
        return named.get(schema.rpartition(".")[2], schema)
    if isinstance(schema, list):
        return [_written_out(option, named) for option in schema]
    result = {**schema, **{key: _written_out(schema[key], named) for key in ("items", "values") if key in schema}}
    if "fields" in schema:
        result["fields"] = [{**field, "type": _written_out(field["type"], named)} for field in schema["fields"]]
    if "name" in schema:
        name = schema["name"].rpartition(".")[2]
        if named.setdefault(name, result) != result:
            # Two namespaces share the name: leave references to it unresolved, and so refused.
            named[name] = name
    return result
