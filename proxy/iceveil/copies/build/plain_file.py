"""Reads single chunks of a source file that stores its columns just as a governed file would."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import polars as pl
import pyarrow as pa

from iceveil.copies.build import parquet
from iceveil.copies.build.layout import Column, signature
from iceveil.copies.build.parquet import Chunk
from iceveil.copies.build.thrift import Record

# The most that one row group may take in memory: as it is stored, and decoded. A larger one is streamed instead.
MAX_STORED_SIZE = 192 * 2**20
MAX_DECODED_SIZE = 320 * 2**20

_TAIL_SIZE = 128 * 2**10
_SKIPPABLE_GAP = 64 * 2**10
_DECODED_VALUE_SIZE = 16

# The first major and minor version of each writer whose statistics are exact, for every type but floats.
_TRUSTED_WRITERS = {b"parquet-mr": (1, 10), b"parquet-mr-trino": (400, 0), b"parquet-cpp-arrow": (7, 0)}


class UnusualFile(Exception):
    """The file needs the full rewrite, which can read anything, or say why it cannot."""


@contextmanager
def unusual_on_error() -> Iterator[None]:
    """Leave a file that cannot be parsed here to the full rewrite."""
    try:
        yield
    except (
        ValueError,
        LookupError,
        TypeError,
        RecursionError,
        OSError,
        pa.ArrowException,
        pl.exceptions.PolarsError,
        pl.exceptions.PanicException,
    ):
        raise UnusualFile from None


@dataclass(frozen=True, slots=True)
class StoredColumn:
    """Where a column's leaves are among the file's, and its schema elements under the table's names."""

    leaf_indexes: range
    elements: Sequence[Record]
    signature: tuple[Any, ...]


class PlainFile:
    """A source file's footer, checked against the columns to read."""

    def __init__(self, stream: pa.NativeFile, size: int, columns: Iterable[Column]) -> None:
        self._stream = stream
        self._size = size
        self._tail_start = size
        self._tail = self._keep_tail(min(size, _TAIL_SIZE))
        if (footer_size := parquet.footer_size(self._tail)) > len(self._tail):
            self._tail = self._keep_tail(footer_size)
        footer = parquet.read_footer(self._tail)
        if "encryption" in footer:
            raise UnusualFile
        self.columns = _match_columns(footer["schema"], columns)
        self.row_groups = [RowGroup(self, group) for group in footer["row_groups"]]
        self._orders = footer.get("column_orders", []) if _is_trusted(footer.get("created_by", b"")) else []

    def has_exact_statistics(self, leaf_index: int) -> bool:
        """Whether the statistics of this leaf can be taken over, where there are any."""
        return leaf_index < len(self._orders) and "by_type" in self._orders[leaf_index]

    def read(self, start: int, end: int) -> memoryview:
        """The bytes from `start` to `end`."""
        if not 0 <= start <= end <= self._size:
            raise UnusualFile
        if start >= self._tail_start:
            return self._tail[start - self._tail_start : end - self._tail_start]
        # Into Arrow's pool, whose memory is used again: fresh pages cost more than the read does.
        self._stream.seek(start)
        data = memoryview(self._stream.read_buffer(end - start)).cast("B")
        if len(data) != end - start:
            raise UnusualFile
        return data

    def _keep_tail(self, size: int) -> memoryview:
        if not 0 < size <= MAX_STORED_SIZE:
            raise UnusualFile
        tail = self.read(self._size - size, self._size)
        self._tail_start = self._size - size
        return tail


class RowGroup:
    """One row group. It keeps what it has fetched and decoded until `release`."""

    def __init__(self, file: PlainFile, group: Record) -> None:
        if any("file_path" in column for column in group["columns"]):
            raise UnusualFile
        self.rows: int = group["rows"]
        self._file = file
        self._metadata = [column["metadata"] for column in group["columns"]]
        if max(self.rows, *(m["values"] for m in self._metadata)) * _DECODED_VALUE_SIZE > MAX_DECODED_SIZE:
            raise UnusualFile
        self._chunks: dict[int, Chunk] = {}
        self._decoded: dict[str, pl.Series] = {}

    def fetch(self, columns: Iterable[Column]) -> None:
        """Fetch the columns' chunks, neighbours in one request."""
        wanted = self._indexes(columns) - self._chunks.keys()
        if sum(self._metadata[index]["size"] for index in wanted | self._chunks.keys()) > MAX_STORED_SIZE:
            raise UnusualFile
        runs: list[list[tuple[int, int, int]]] = []
        for start, end, index in sorted((*parquet.chunk_range(self._metadata[index]), index) for index in wanted):
            if runs and start < runs[-1][-1][1]:
                raise UnusualFile
            if not runs or start - runs[-1][-1][1] > _SKIPPABLE_GAP:
                runs.append([])
            runs[-1].append((start, end, index))
        for run in runs:
            first = run[0][0]
            data = self._file.read(first, run[-1][1])
            for start, end, index in run:
                self._chunks[index] = Chunk(data[start - first : end - first], self._metadata[index])

    def chunks(self, column: Column) -> list[Chunk]:
        """The chunks of a fetched column, one for each leaf."""
        return [self._chunks[index] for index in self._file.columns[column.field_id].leaf_indexes]

    def decode(self, columns: Sequence[Column]) -> list[pl.Series]:
        """The values of the columns."""
        if missing := [column for column in columns if column.name not in self._decoded]:
            metadata = [self._metadata[index] for index in self._indexes(columns)]
            if sum(m["uncompressed_size"] + _DECODED_VALUE_SIZE * m["values"] for m in metadata) > MAX_DECODED_SIZE:
                raise UnusualFile
            with unusual_on_error():
                self.fetch(missing)
                chunks = [chunk for column in missing for chunk in self.chunks(column)]
                elements = [self._file.columns[column.field_id].elements for column in missing]
                frame = pl.read_parquet(parquet.assemble(elements, chunks, self.rows))
            if frame.height != self.rows:
                raise UnusualFile
            self._decoded.update(frame.to_dict())
        return [self._decoded[column.name] for column in columns]

    def release(self) -> None:
        """Free what was fetched and decoded."""
        self._chunks, self._decoded = {}, {}

    def _indexes(self, columns: Iterable[Column]) -> set[int]:
        return {index for column in columns for index in self._file.columns[column.field_id].leaf_indexes}


def _match_columns(schema: Sequence[Record], columns: Iterable[Column]) -> dict[int, StoredColumn]:
    stored: dict[int | None, tuple[Sequence[Record], range]] = {}
    first = 0
    for elements in parquet.split_columns(schema):
        if elements[0].get("field_id") in stored:
            raise UnusualFile
        leaves = range(first, first := first + sum("type" in element for element in elements))
        stored[elements[0].get("field_id")] = elements, leaves
    return {column.field_id: _match_column(column, *stored[column.field_id]) for column in columns}


def _match_column(column: Column, stored: Sequence[Record], leaf_indexes: range) -> StoredColumn:
    if (found := signature(stored)) == column.signature:
        return StoredColumn(leaf_indexes, column.elements, found)
    # Spark stores an optional field as required if its query could give no null.
    stricter = [
        ours | {"repetition": parquet.REQUIRED}
        if (ours["repetition"], theirs["repetition"]) == (parquet.OPTIONAL, parquet.REQUIRED)
        else ours
        for ours, theirs in zip(column.elements, stored, strict=True)
    ]
    if found != signature(stricter):
        raise UnusualFile
    return StoredColumn(leaf_indexes, stricter, found)


def _is_trusted(created_by: bytes) -> bool:
    found = re.match(rb"(\S+) version (\d{1,9})(?:\.(\d{1,9}))?", created_by)
    if not found or found[1] not in _TRUSTED_WRITERS:
        return False
    return (int(found[2]), int(found[3] or 0)) >= _TRUSTED_WRITERS[found[1]]
