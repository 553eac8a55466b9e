"""Turns one source file into one governed Parquet file."""

from iceveil.copies.build.builder import BUILDER_VERSION, build_file
from iceveil.copies.build.task import BuildTask, FileStats

__all__ = ["BUILDER_VERSION", "BuildTask", "FileStats", "build_file"]
