"""The benchmark's table: ten mixed columns in zstd Parquet files, about 42 bytes a row, the same for the same seed."""

from itertools import pairwise
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.schema import Schema
from pyiceberg.types import (
    BooleanType,
    DateType,
    DoubleType,
    IntegerType,
    LongType,
    NestedField,
    StringType,
    TimestamptzType,
)

from tests.support.tables import LocalTable, NewFile

SCHEMA = Schema(
    NestedField(1, "id", LongType()),
    NestedField(2, "name", StringType()),
    NestedField(3, "email", StringType()),
    NestedField(4, "card", StringType()),
    NestedField(5, "region", StringType()),
    NestedField(6, "amount", DoubleType()),
    NestedField(7, "quantity", IntegerType()),
    NestedField(8, "born", DateType()),
    NestedField(9, "seen", TimestamptzType()),
    NestedField(10, "active", BooleanType()),
)
REGIONS = ("apac", "emea", "latam", "mena", "na")

KEPT_REGIONS = ("apac", "emea", "na")
ROW_FILTER = f"region IN {KEPT_REGIONS}"
NUMERIC_COLUMNS = ("amount", "quantity")

_ROWS_PER_GROUP = 2**20
_YEAR_2026_MICROS = 1_767_225_600 * 10**6


def make_rows(start: int, count: int, seed: int = 0) -> pa.Table:
    """The rows whose ids are `start` to `start + count`. A row depends on its id and the seed alone."""
    row = pl.col("id")

    def below(limit: int, stream: int) -> pl.Expr:
        return (row.hash(seed * 16 + stream).hash(stream) % limit).cast(pl.Int64)

    frame = pl.select(id=pl.int_range(start, start + count)).with_columns(
        name=pl.format("Customer {} {}", below(10**5, 0), below(10**6, 1)),
        email=pl.format("user{}@example{}.com", below(10**10, 2), below(100, 3)),
        card=below(10**16, 4).cast(pl.String).str.zfill(16),
        region=pl.lit(pl.Series(REGIONS)).gather(below(len(REGIONS), 5)),
        amount=below(10**7, 6) / 100,
        quantity=below(1000, 7).cast(pl.Int32),
        born=below(20_000, 8).cast(pl.Date),
        seen=(below(365 * 86_400 * 10**6, 9) + _YEAR_2026_MICROS).cast(pl.Datetime("us", "UTC")),
        active=below(2, 10) == 1,
    )
    return frame.to_arrow().cast(schema_to_pyarrow(SCHEMA))


def add_files(table: LocalTable, start: int, rows: int, files: int) -> list[NewFile]:
    """Commit `rows` rows, with ids from `start`, as `files` files in one snapshot."""
    edges = [start + rows * index // files for index in range(files + 1)]
    written = [table.data_file(make_rows(first, end - first), compression="zstd") for first, end in pairwise(edges)]
    table.commit(*written)
    return written


def add_one_file(table: LocalTable, rows: int) -> None:
    """Write a row group at a time, so that the file may be larger than memory."""
    path = table.new_path("parquet")
    with pq.ParquetWriter(path, schema_to_pyarrow(SCHEMA), compression="zstd") as writer:
        for start in range(0, rows, _ROWS_PER_GROUP):
            writer.write_table(make_rows(start, min(_ROWS_PER_GROUP, rows - start)))
    table.commit(table.existing_file(path, rows))


def add_links(table: LocalTable, files: list[NewFile], times: int) -> None:
    """Commit the same files under new names, which costs no disk."""
    links = []
    for file in files * times:
        path = table.new_path("parquet")
        path.hardlink_to(local_path(file))
        links.append(NewFile(file.spec_id, file.fields | {"file_path": path.as_uri()}))
    table.commit(*links)


def local_path(file: NewFile) -> Path:
    return Path(file.path.removeprefix("file://"))
