"""Runs a build: chooses the path, and turns every failure into an answer that is safe to show."""

import hashlib
import logging
import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import polars as pl
from pyiceberg.manifest import FileFormat

from iceveil.api import Refusal, Unavailable
from iceveil.copies.build.plain_file import UnusualFile
from iceveil.copies.build.recipe import Recipe, recipe_for
from iceveil.copies.build.rewrite import rewrite
from iceveil.copies.build.splice import splice
from iceveil.copies.build.task import BuildTask, FileStats
from iceveil.copies.build.writer import GovernedWriter

log = logging.getLogger(__name__)


def _builder_version() -> str:
    """A digest of the libraries' versions and of the code that reads, governs and writes rows."""
    digest = hashlib.sha256()
    for library in ("polars", "polars-hash", "pyarrow", "pyiceberg"):
        digest.update(f"{library} {version(library)}\n".encode())
    root = Path(__file__).parents[2]
    for package in ("copies/build", "policy", "source"):
        for module in sorted((root / package).rglob("*.py")):
            digest.update(module.read_bytes())
    return f"{version('iceveil')}+{digest.hexdigest()[:16]}"


BUILDER_VERSION = _builder_version()


def build_file(task: BuildTask, destination: Path) -> FileStats | None:
    """Write the governed form of the task's file. If no row is visible, or the build fails, no file is left."""
    stats = None
    try:
        stats = _build(task, destination)
    except Refusal:
        raise
    except (Exception, pl.exceptions.PanicException) as error:
        # Only the error's type is logged: its text may quote a cell.
        log.error("Building from %s failed with %s", task.file.path, type(error).__name__)
        refusal = _refusal_for(error, task)
    else:
        return stats
    finally:
        if stats is None:
            destination.unlink(missing_ok=True)
    # Raised out here, so that it does not carry the error as its context.
    raise refusal


def _build(task: BuildTask, destination: Path) -> FileStats | None:
    recipe = recipe_for(task.redaction, task.schema)
    if task.copy_chunks and task.file.format == FileFormat.PARQUET:
        try:
            return _write(splice, task, recipe, destination)
        except UnusualFile:
            log.debug("%s needs the full rewrite", task.file.path)
    return _write(rewrite, task, recipe, destination)


def _write(
    fill: Callable[[BuildTask, Recipe, GovernedWriter], None], task: BuildTask, recipe: Recipe, destination: Path
) -> FileStats | None:
    with destination.open("wb") as out:
        writer = GovernedWriter(out, recipe)
        fill(task, recipe, writer)
        return writer.finish()


def _refusal_for(error: BaseException, task: BuildTask) -> Refusal:
    if isinstance(error, MemoryError):
        return Unavailable("iceveil ran out of memory while building the governed copy.")
    if isinstance(error, OSError) and error.errno:
        return Unavailable(f"iceveil could not write the governed copy: {os.strerror(error.errno)}.")
    names = ", ".join(task.redaction.policy_names)
    return Refusal(f"iceveil could not apply the policies {names} to this table's data. Its log names the file.")
