"""The benchmark's table: ten mixed columns in zstd Parquet files, about 42 bytes a row, the same for the same seed."""

from itertools import pairwise
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog import Catalog
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.io.pyarrow import parquet_file_to_data_file, schema_to_pyarrow
from pyiceberg.schema import Schema
from pyiceberg.table import Table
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

# The policy, in SQL that iceveil and DuckDB both take. `val` is the masked column.
MASKS = {"email": "'***'", "card": "right(val, 4)"}
ROW_FILTER = "region IN ('apac', 'emea', 'na')"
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


def append_files(table: Table, start: int, rows: int, files: int, seed: int = 0) -> None:
    """Commit `rows` rows, with ids from `start`, as `files` files in one snapshot."""
    edges = [start + rows * index // files for index in range(files + 1)]
    with table.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
        for first, end in pairwise(edges):
            path = f"{table.location()}/data/{first:012}.parquet"
            _write_file(table, path, first, end, seed)
            append.append_data_file(parquet_file_to_data_file(table.io, table.metadata, path))


def create_table(catalog: Catalog, name: str, rows: int = 10_000_000, files: int = 10, seed: int = 0) -> Table:
    """Create and fill the table `name`, such as "bench.customers", in any catalog."""
    catalog.create_namespace_if_not_exists(Catalog.namespace_from(name))
    table = catalog.create_table(name, SCHEMA)
    append_files(table, 0, rows, files, seed)
    return table


def create_local_table(folder: Path, rows: int = 10_000_000, files: int = 10, seed: int = 0) -> Table:
    """Create the table `bench.customers` in a SQLite catalog, with everything under `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    catalog = SqlCatalog("bench", uri=f"sqlite:///{folder}/catalog.db", warehouse=folder.as_uri())
    return create_table(catalog, "bench.customers", rows, files, seed)


def _write_file(table: Table, path: str, first: int, end: int, seed: int) -> None:
    """Write as PyIceberg would, but a row group at a time, so that a file may be larger than memory."""
    with (
        table.io.new_output(path).create() as stream,
        pq.ParquetWriter(stream, schema_to_pyarrow(SCHEMA), compression="zstd") as writer,
    ):
        for start in range(first, end, _ROWS_PER_GROUP):
            writer.write_table(make_rows(start, min(_ROWS_PER_GROUP, end - start), seed))
