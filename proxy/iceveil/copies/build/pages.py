"""Decides whether the pages of a source chunk may be handed out as they are."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from iceveil.copies.build import parquet
from iceveil.copies.build.arrays import leaf_arrays
from iceveil.copies.build.layout import Leaf
from iceveil.copies.build.parquet import Chunk
from iceveil.copies.build.thrift import Record, decode

_DICTIONARY_ENCODINGS = (parquet.PLAIN_DICTIONARY, parquet.RLE_DICTIONARY)
# Floats are counted by their bits, which tell the two zeros and the many NaNs apart.
_COUNTED_AS = {parquet.FLOAT: parquet.INT32, parquet.DOUBLE: parquet.INT64}
# With this many rows for each entry of a dictionary, the first page very likely uses every entry.
_ROWS_PER_ENTRY = 12
_SHORT = 2**15


@dataclass(frozen=True, slots=True)
class _Page:
    values: int
    encoding: int
    end: int


@dataclass(frozen=True, slots=True)
class _Probe:
    """The start of a chunk: a dictionary of `entries` values, and pages that refer to nothing else."""

    leaf: Leaf
    chunk: Chunk
    rows: int
    entries: int


def unsafe_leaves(chunks: Sequence[tuple[Leaf, Chunk]], rows: int) -> set[int]:
    """The field ids of the chunks that some engine cannot read, or that hold anything but their rows' values.

    A dictionary page can hold more: Arrow writes the whole dictionary of an array, whichever of its rows are written.
    So every entry has to be seen in use.
    """
    probes = {leaf.field_id: _probes(leaf, chunk, rows) for leaf, chunk in chunks}
    unsafe = {field_id for field_id, attempts in probes.items() if attempts is None}
    waiting = {field_id: attempts for field_id, attempts in probes.items() if attempts}
    while waiting:
        for field_id in _wholly_used([attempts.pop(0) for attempts in waiting.values()]):
            del waiting[field_id]
        unsafe |= {field_id for field_id, attempts in waiting.items() if not attempts}
        waiting = {field_id: attempts for field_id, attempts in waiting.items() if attempts}
    return unsafe


def _probes(leaf: Leaf, chunk: Chunk, rows: int) -> list[_Probe] | None:
    """Ever longer starts of the chunk, one of which must use its whole dictionary. None if it cannot be copied."""
    found = _read_pages(chunk)
    if found is None:
        return None
    entries, pages = found
    if not entries:
        return []
    coded = [page for page in pages if page.encoding in _DICTIONARY_ENCODINGS]
    if not coded or coded != pages[: len(coded)]:
        return None
    if leaf.repeated:
        # The rows of a list's pages are not counted anywhere, so its chunk can only be read whole.
        return [_Probe(leaf, chunk, rows, entries)] if coded == pages else None

    def probe(start: Sequence[_Page]) -> _Probe:
        values = sum(page.values for page in start)
        return _Probe(leaf, Chunk(chunk.data[: start[-1].end], chunk.metadata | {"values": values}), values, entries)

    if len(coded) > 1 and coded[0].values >= _ROWS_PER_ENTRY * entries:
        return [probe(coded[:1]), probe(coded)]
    return [probe(coded)]


def _read_pages(chunk: Chunk) -> tuple[int, list[_Page]] | None:
    """The size of the dictionary and the data pages, if the chunk is exactly those and in the usual encodings."""
    entries = position = 0
    pages: list[_Page] = []
    while position < len(chunk.data):
        is_first = position == 0
        header, position = decode(parquet.PAGE_HEADER, chunk.data, position)
        if header["size"] < 0:
            return None
        position += header["size"]
        if header["type"] == parquet.DICTIONARY_PAGE and is_first:
            entries = header["dictionary"]["values"]
        elif header["type"] in (parquet.DATA_PAGE, parquet.DATA_PAGE_V2):
            page = header.get("v1") or header["v2"]
            pages.append(_Page(page["values"], page["encoding"], position))
        else:
            return None
    is_whole = position == len(chunk.data) and sum(page.values for page in pages) == chunk.metadata["values"]
    is_usual = all(page.encoding in (parquet.PLAIN, *_DICTIONARY_ENCODINGS) for page in pages)
    return (entries, pages) if is_whole and is_usual else None


def _wholly_used(probes: Iterable[_Probe]) -> Iterator[int]:
    """The field ids of the probes whose rows use every entry. Short probes of equal length are read together."""
    batches: dict[tuple[int, int | None], list[_Probe]] = defaultdict(list)
    for probe in probes:
        batches[probe.rows, probe.leaf.field_id if probe.chunk.metadata["values"] > _SHORT else None].append(probe)
    for batch in batches.values():
        for probe, column in zip(batch, _read_probes(batch).columns, strict=True):
            (values,) = leaf_arrays(column.combine_chunks())
            used = pl.Series(values.indices if pa.types.is_dictionary(values.type) else values)
            if used.n_unique() - bool(values.null_count) == probe.entries:
                yield probe.leaf.field_id


def _read_probes(probes: Sequence[_Probe]) -> pa.Table:
    columns = [_bare_elements(probe.leaf) for probe in probes]
    chunks = [
        Chunk(probe.chunk.data, probe.chunk.metadata | {"type": column[-1]["type"]})
        for probe, column in zip(probes, columns, strict=True)
    ]
    data = pa.BufferReader(parquet.assemble(columns, chunks, probes[0].rows))
    # Strings stay indexes, which are small however long the values are.
    return pq.ParquetFile(data, read_dictionary=range(len(probes)), pre_buffer=False).read(use_threads=False)


def _bare_elements(leaf: Leaf) -> list[Record]:
    """A column that holds this leaf alone, with no annotation to change its values."""
    name = str(leaf.field_id).encode()
    *groups, last = leaf.chain
    bare = {"type": _COUNTED_AS.get(last["type"], last["type"]), "type_length": last.get("type_length")}
    return [
        *({"name": name, "repetition": group["repetition"], "children": 1} for group in groups),
        {"name": name, "repetition": last["repetition"], **bare},
    ]
