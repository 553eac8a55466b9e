"""Encodes Arrow arrays as Parquet chunks, and measures chunks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq

from iceveil.copies.build import parquet, stats
from iceveil.copies.build.arrays import leaf_arrays
from iceveil.copies.build.layout import DICTIONARY_SIZE, WRITER_OPTIONS, Column
from iceveil.copies.build.parquet import Chunk
from iceveil.copies.build.stats import ChunkStats
from iceveil.copies.build.thrift import decode

PAGE_ROWS = 20_000

MeasuredChunk = tuple[Chunk, ChunkStats | None]


def encode(
    columns: Sequence[Column], arrays: Sequence[pa.Array], constants: Mapping[str, pa.Scalar]
) -> list[MeasuredChunk]:
    """Encode whole columns, one chunk for each leaf. The array of a constant column only says how many rows it has."""
    rows = len(arrays[0]) if arrays else 0
    repeated = constants if rows > 2 * PAGE_ROWS else {}
    spelt_out = [
        (column, pa.repeat(constants[column.name], rows) if column.name in constants else array)
        for column, array in zip(columns, arrays, strict=True)
        if column.name not in repeated
    ]
    encoded = iter(_encode([column for column, _ in spelt_out], [array for _, array in spelt_out]))
    return [
        _encode_constant(column, repeated[column.name], rows) if column.name in repeated else next(encoded)
        for column in columns
        for _ in column.leaves
    ]


def _encode(columns: Sequence[Column], arrays: Sequence[pa.Array]) -> list[MeasuredChunk]:
    if not columns:
        return []
    sink = pa.BufferOutputStream()
    fields = (column.arrow.with_type(array.type) for column, array in zip(columns, arrays, strict=True))
    batch = pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields))
    leaves = [(leaf, array) for column, array in zip(columns, arrays, strict=True) for leaf in column.leaves]
    coded = [leaf.path for leaf, _ in leaves if leaf.may_have_dictionary]
    counted = [leaf.path for leaf, array in leaves if not _is_views(array)]
    with pq.ParquetWriter(
        sink, batch.schema, use_dictionary=coded, write_statistics=counted, **WRITER_OPTIONS
    ) as writer:
        writer.write_batch(batch, row_group_size=len(batch))
    data = memoryview(sink.getvalue()).cast("B")
    (group,) = parquet.read_footer(data)["row_groups"]
    encoded = (column["metadata"] for column in group["columns"])
    chunks = (Chunk(data[slice(*parquet.chunk_range(metadata))], metadata) for metadata in encoded)
    return [
        measured
        for column, array in zip(columns, arrays, strict=True)
        for measured in measure(column, [next(chunks) for _ in column.leaves], array)
    ]


def measure(column: Column, chunks: Sequence[Chunk], array: pa.Array | None) -> list[MeasuredChunk]:
    """Pair a column's chunks with their statistics. `array` holds its values, for what the chunks do not record."""
    measured = []
    for index, (leaf, chunk) in enumerate(zip(column.leaves, chunks, strict=True)):
        found = None if leaf.repeated else stats.recorded_stats(chunk.metadata)
        if leaf.has_nan_count:
            found = stats.float_stats(leaf, leaf_arrays(array)[index])
        elif array is not None and _is_views(array):
            found = stats.view_stats(array)
        elif found and not found.is_complete:
            found = stats.byte_stats(leaf_arrays(array)[index])
        measured.append((chunk, found))
    return measured


def _is_views(array: pa.Array) -> bool:
    """Polars finds the bounds of these with no copy, and several times faster than the encoder does."""
    return bool(pa.types.is_string_view(array.type))


def _encode_constant(column: Column, value: pa.Scalar, rows: int) -> MeasuredChunk:
    """Encode one value of a primitive column for at least PAGE_ROWS rows, by encoding one page and repeating it."""
    repeats, rest = divmod(rows, PAGE_ROWS)
    # The rows that do not fill a page go in a chunk that also gives the dictionary.
    ((head, measured),) = _encode([column], [pa.repeat(value, PAGE_ROWS + rest)])
    ((page, _),) = _encode([column], [pa.repeat(value, PAGE_ROWS)])
    if measured is None or head.metadata["uncompressed_size"] >= DICTIONARY_SIZE:
        return _encode([column], [pa.repeat(value, rows)])[0]
    header, header_size = decode(parquet.PAGE_HEADER, page.data)
    skipped, skipped_raw = 0, 0
    if header["type"] == parquet.DICTIONARY_PAGE:
        skipped, skipped_raw = header_size + header["size"], header_size + header["uncompressed_size"]
    data = b"".join([head.data, *[page.data[skipped:]] * (repeats - 1)])
    added = (page.metadata["uncompressed_size"] - skipped_raw) * (repeats - 1)
    metadata = head.metadata | {
        "values": rows,
        "uncompressed_size": head.metadata["uncompressed_size"] + added,
        "encoding_stats": None,
    }
    counts = replace(measured, values=rows, nulls=measured.nulls and rows, nans=measured.nans and rows)
    return Chunk(memoryview(data), metadata), counts
