"""The full rewrite, which works for any source file: every row is decoded and the visible ones are encoded again."""

import polars as pl

from iceveil.copies.build.recipe import Recipe, frame_of
from iceveil.copies.build.task import BuildTask
from iceveil.copies.build.writer import GovernedWriter
from iceveil.source import read_file


def rewrite(task: BuildTask, recipe: Recipe, writer: GovernedWriter) -> None:
    """Add the file's visible rows to `writer`."""
    start = 0
    for table in read_file(task.storage, task.file, recipe.read_schema):
        frame = pl.DataFrame(table) if table.num_columns else frame_of([], table.num_rows)
        for batch in recipe.batches(frame, recipe.visible(frame, task.deleted, start), skip=recipe.constants):
            writer.add_rows(batch)
        start += frame.height
