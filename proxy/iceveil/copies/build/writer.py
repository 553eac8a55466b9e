"""Writes a governed file, from rows to encode and from chunks that are ready."""

import hashlib
from bisect import bisect_left
from collections.abc import Sequence
from typing import BinaryIO

import pyarrow as pa

from iceveil.copies.build import parquet, stats
from iceveil.copies.build.arrays import weight
from iceveil.copies.build.encoder import MeasuredChunk, encode
from iceveil.copies.build.layout import Leaf
from iceveil.copies.build.parquet import Chunk
from iceveil.copies.build.recipe import Recipe
from iceveil.copies.build.stats import ChunkStats
from iceveil.copies.build.task import FileStats
from iceveil.copies.build.thrift import Record

ROW_GROUP_WEIGHT = 64 * 2**20


class GovernedWriter:
    """Appends row groups to `out`, then a footer.

    Where a row group of encoded rows ends, and where each of its pages does, follows from the rows' values and never
    from the batches they came in. The size of those would tell how many rows were filtered out.
    """

    def __init__(self, out: BinaryIO, recipe: Recipe) -> None:
        columns, elements = recipe.outputs, recipe.elements
        self._out = out
        self._recipe = recipe
        self._leaves = [leaf for column in columns for leaf in column.leaves]
        self._paths = [[e["name"] for e in chain] for column in elements for chain in parquet.leaf_chains(column)]
        self._position = out.write(parquet.MAGIC)
        self._groups: list[Record] = []
        self._stats: list[list[ChunkStats | None]] = []
        self._pending: list[pa.RecordBatch] = []
        self._room = ROW_GROUP_WEIGHT

    def add_rows(self, batch: pa.RecordBatch) -> None:
        """Append rows, to be encoded once they fill a row group."""
        while (size := weight(batch)) >= self._room:
            fitting = _rows_to_fill(batch, self._room)
            self._pending.append(batch[:fitting])
            self._flush()
            batch = batch[fitting:]
        if len(batch):
            self._pending.append(batch)
            self._room -= size

    def add_row_group(self, chunks: Sequence[MeasuredChunk], rows: int) -> None:
        """Append a row group of its own, after the rows added so far."""
        self._flush()
        described = [
            Chunk(chunk.data, chunk.metadata | {"statistics": stats.footer_statistics(leaf, measured)})
            for leaf, (chunk, measured) in zip(self._leaves, chunks, strict=True)
        ]
        self._groups.append(parquet.place_row_group(described, self._paths, rows, self._position))
        self._stats.append([measured for _, measured in chunks])
        for chunk in described:
            self._position += self._out.write(chunk.data)

    def finish(self) -> FileStats | None:
        """Write the footer and return the file's statistics, or None if no row was added."""
        self._flush()
        if not self._groups:
            return None
        footer = parquet.write_footer(self._recipe.elements, self._groups)
        self._position += self._out.write(footer)
        known: list[tuple[Leaf, Sequence[ChunkStats]]] = [
            (leaf, chunks)
            for leaf, chunks in zip(self._leaves, zip(*self._stats, strict=True), strict=True)
            if leaf.field_id in self._recipe.field_ids and all(chunks)
        ]
        nans = {leaf.field_id: sum(c.nans for c in chunks) for leaf, chunks in known if leaf.has_nan_count}
        lows = {leaf.field_id: low for leaf, chunks in known if (low := stats.lower_bound(leaf, chunks)) is not None}
        highs = {leaf.field_id: top for leaf, chunks in known if (top := stats.upper_bound(leaf, chunks)) is not None}
        return FileStats(
            record_count=sum(group["rows"] for group in self._groups),
            size=self._position,
            split_offsets=tuple(group["offset"] for group in self._groups),
            value_counts={leaf.field_id: sum(c.values for c in chunks) for leaf, chunks in known},
            null_counts={leaf.field_id: sum(c.nulls for c in chunks) for leaf, chunks in known},
            nan_counts=nans,
            lower_bounds=lows,
            upper_bounds={field_id: high for field_id, high in highs.items() if not nans.get(field_id)},
            footer_digest=hashlib.sha256(footer).hexdigest(),
            greatest_numbers={field_id: high for field_id, high in highs.items() if nans.get(field_id)},
        )

    def _flush(self) -> None:
        if not self._pending:
            return
        batch = self._pending[0] if len(self._pending) == 1 else pa.concat_batches(self._pending)
        self._pending, self._room = [], ROW_GROUP_WEIGHT
        self.add_row_group(encode(self._recipe.outputs, batch.columns, self._recipe.constants), len(batch))


def _rows_to_fill(batch: pa.RecordBatch, room: int) -> int:
    return bisect_left(range(len(batch)), room, key=lambda rows: weight(batch[:rows]))
