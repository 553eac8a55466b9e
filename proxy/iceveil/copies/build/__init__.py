"""Turns one source file into one governed Parquet file."""

from iceveil.copies.build.task import BuildTask, FileStats

__all__ = ["BuildTask", "FileStats"]
