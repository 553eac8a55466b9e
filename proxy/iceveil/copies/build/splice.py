"""The fast path: what no policy touches is not decoded.

Where every row of a row group is visible, the chunks of untouched columns are copied byte for byte. Where none is,
only the row filter's columns are read. The visible rows of any other row group are encoded again.
"""

from collections.abc import Sequence

import polars as pl

from iceveil.copies.build.encoder import encode, measure
from iceveil.copies.build.layout import Column
from iceveil.copies.build.pages import unsafe_leaves
from iceveil.copies.build.plain_file import MAX_DECODED_SIZE, PlainFile, RowGroup, UnusualFile, unusual_on_error
from iceveil.copies.build.recipe import Recipe, frame_of
from iceveil.copies.build.stats import recorded_stats
from iceveil.copies.build.task import BuildTask
from iceveil.copies.build.writer import GovernedWriter
from iceveil.source import open_input


def splice(task: BuildTask, recipe: Recipe, writer: GovernedWriter) -> None:
    """Add the file's visible rows to `writer`. May raise UnusualFile after adding some."""
    with open_input(task.storage, task.file.path) as stream:
        with unusual_on_error():
            file = PlainFile(stream, stream.size(), recipe.inputs.values())
        if sum(group.rows for group in file.row_groups) != task.file.record_count:
            raise UnusualFile
        start = 0
        for group in file.row_groups:
            if task.deleted.range_cardinality(start, start + group.rows) < group.rows:
                frame = _decode(recipe, group, recipe.program.keep_columns)
                _add_group(recipe, file, group, recipe.visible(frame, task.deleted, start), writer)
                group.release()
            start += group.rows


def _add_group(recipe: Recipe, file: PlainFile, group: RowGroup, visible: pl.Series, writer: GovernedWriter) -> None:
    if not visible.any():
        return
    untouched = [column for column in recipe.outputs if column.name not in recipe.changed]
    needed = [*(column.name for column in untouched), *recipe.program.changed_inputs]
    if visible.all():
        with unusual_on_error():
            group.fetch(recipe.inputs[name] for name in needed)
            copied = _copyable(file, group, untouched)
        if copied:
            _copy_group(recipe, group, copied, writer)
            return
    frame = _decode(recipe, group, needed)
    group.release()
    for batch in recipe.batches(frame, visible, skip=recipe.constants):
        writer.add_rows(batch)


def _copy_group(recipe: Recipe, group: RowGroup, copied: Sequence[Column], writer: GovernedWriter) -> None:
    ready = {column.name for column in copied}
    computed = [column for column in recipe.outputs if column.name not in ready]
    floats = [column for column in copied if any(leaf.has_nan_count for leaf in column.leaves)]
    unchanged = [column.name for column in (*computed, *floats) if column.name not in recipe.changed]
    frame = _decode(recipe, group, [*unchanged, *recipe.program.changed_inputs])
    if frame.estimated_size() > MAX_DECODED_SIZE:
        raise UnusualFile
    arrays = recipe.govern(frame, computed, skip=recipe.constants, as_views=True)
    encoded = iter(encode(computed, arrays, recipe.constants))
    chunks = {column.name: [next(encoded) for _ in column.leaves] for column in computed}
    values = {column.name: frame[column.name].to_arrow() for column in floats}
    for column in copied:
        chunks[column.name] = measure(column, group.chunks(column), values.get(column.name))
    writer.add_row_group([chunk for column in recipe.outputs for chunk in chunks[column.name]], group.rows)


def _decode(recipe: Recipe, group: RowGroup, names: Sequence[str]) -> pl.DataFrame:
    return frame_of(group.decode([recipe.inputs[name] for name in dict.fromkeys(names)]), group.rows)


def _copyable(file: PlainFile, group: RowGroup, untouched: Sequence[Column]) -> list[Column]:
    columns = [column for column in untouched if _is_well_described(file, group, column)]
    chunks = [pair for column in columns for pair in zip(column.leaves, group.chunks(column), strict=True)]
    unsafe = unsafe_leaves(chunks, group.rows)
    return [column for column in columns if not any(leaf.field_id in unsafe for leaf in column.leaves)]


def _is_well_described(file: PlainFile, group: RowGroup, column: Column) -> bool:
    """Whether the source's footer gives all that a governed one needs, so that the values need not be decoded."""
    stored = file.columns[column.field_id]
    if stored.signature != column.signature:
        return False
    for leaf, index, chunk in zip(column.leaves, stored.leaf_indexes, group.chunks(column), strict=True):
        if chunk.metadata["type"] != leaf.physical_type:
            return False
        if leaf.repeated or leaf.has_nan_count:
            continue
        stats = recorded_stats(chunk.metadata) if file.has_exact_statistics(index) else None
        if stats is None or stats.values != group.rows or not stats.is_complete:
            return False
    return True
