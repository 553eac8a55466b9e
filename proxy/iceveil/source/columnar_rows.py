"""Reads the columns of Parquet and ORC files in batches of bounded size."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq

from iceveil.source.cache import MIB
from iceveil.source.faults import Unreadable

_FETCH_BYTES = 64 * MIB
_BATCH_BYTES = 16 * MIB
_BATCH_ROWS = 128 * 1024


class ParquetRows:
    def __init__(self, file: pa.NativeFile) -> None:
        self._file = file
        # INT96 as nanoseconds would wrap round outside the years 1677 to 2262.
        self._parquet = pq.ParquetFile(file, pre_buffer=True, coerce_int96_timestamp_unit="us")
        self._metadata = self._parquet.metadata
        self.fields = list(self._parquet.schema_arrow)

    def batches(self, positions: Sequence[int]) -> Iterator[tuple[int, list[pa.Array]]]:
        """Row counts, each with the columns at these ascending positions."""
        if not positions:
            yield from _counts(self._metadata.num_rows)
            return
        leaves = self._leaves(positions)
        for groups, size in self._fetches(leaves):
            # Coalesced ranges are held whole, so a huge row group is streamed instead.
            parquet = self._parquet if size <= _FETCH_BYTES else self._streaming(len(leaves))
            for batch in parquet.reader.iter_batches(self._batch_rows(groups, leaves), groups, leaves, False):
                yield batch.num_rows, batch.columns

    def has_int96(self, position: int) -> bool:
        """Whether the column at this position holds a legacy timestamp, which is read to the microsecond."""
        return any(self._metadata.schema.column(leaf).physical_type == "INT96" for leaf in self._leaves([position]))

    def _leaves(self, positions: Sequence[int]) -> list[int]:
        starts = [0, *accumulate(map(_leaf_count, (field.type for field in self.fields)))]
        return [leaf for position in positions for leaf in range(starts[position], starts[position + 1])]

    def _fetches(self, leaves: list[int]) -> Iterator[tuple[list[int], int]]:
        """Runs of row groups to fetch together, each with its compressed size."""
        groups: list[int] = []
        total = 0
        for index in range(self._metadata.num_row_groups):
            group = self._metadata.row_group(index)
            size = sum(group.column(leaf).total_compressed_size for leaf in leaves)
            if groups and total + size > _FETCH_BYTES:
                yield groups, total
                groups, total = [], 0
            groups.append(index)
            total += size
        if groups:
            yield groups, total

    def _streaming(self, leaf_count: int) -> pq.ParquetFile:
        buffer_size = max(_FETCH_BYTES // 2 // leaf_count, 64 * 1024)
        return pq.ParquetFile(
            self._file,
            metadata=self._metadata,
            pre_buffer=False,
            buffer_size=min(buffer_size, 8 * MIB),
            coerce_int96_timestamp_unit="us",
        )

    def _batch_rows(self, groups: list[int], leaves: list[int]) -> int:
        widest = max(_row_bytes(self._metadata.row_group(index), leaves) for index in groups)
        return max(1, min(_BATCH_ROWS, int(_BATCH_BYTES / widest)))


class OrcRows:
    def __init__(self, file: pa.NativeFile) -> None:
        self._orc = pyarrow.orc.ORCFile(file)
        self.fields = list(self._orc.schema)

    def batches(self, positions: Sequence[int]) -> Iterator[tuple[int, list[pa.Array]]]:
        """Row counts, each with the columns at these ascending positions."""
        if not positions:
            yield from _counts(self._orc.nrows)
            return
        names = [self.fields[position].name for position in positions]
        for index in range(self._orc.nstripes):
            stripe = self._stripe(index, names)
            for start in range(0, stripe.num_rows, _BATCH_ROWS):
                batch = stripe.slice(start, _BATCH_ROWS)
                yield batch.num_rows, batch.columns

    def _stripe(self, index: int, names: list[str]) -> pa.RecordBatch:
        try:
            return self._orc.read_stripe(index, names).select(names)
        except pa.ArrowInvalid as error:
            if str(error).startswith("ORC timestamp"):
                raise Unreadable("an ORC timestamp outside the years 1677 to 2262 is not supported") from None
            raise


def _counts(rows: int) -> Iterator[tuple[int, list[pa.Array]]]:
    return ((min(_BATCH_ROWS, rows - start), []) for start in range(0, rows, _BATCH_ROWS))


def _leaf_count(kind: pa.DataType) -> int:
    if isinstance(kind, pa.BaseExtensionType):
        return _leaf_count(kind.storage_type)
    return sum(_leaf_count(kind.field(index).type) for index in range(kind.num_fields)) or 1


def _row_bytes(group: pq.RowGroupMetaData, leaves: list[int]) -> float:
    """A guess at the room that one row takes once decoded."""
    return float(max(1, sum(_decoded_bytes(group.column(leaf)) for leaf in leaves)) / max(1, group.num_rows))


def _decoded_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    """A dictionary or a run makes a chunk far smaller than its values, so count those too."""
    width = 8
    if chunk.physical_type == "BYTE_ARRAY" and (stats := chunk.statistics) is not None and stats.has_min_max:
        width += (len(stats.min_raw) + len(stats.max_raw)) // 2
    return int(max(chunk.total_uncompressed_size, chunk.num_values * width))
