"""Breaks a proxy that has this folder on its PYTHONPATH, in the ways that the file $SABOTAGE names at the moment."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import polars as pl

from iceveil.copies import metadata, reads, service
from iceveil.copies.build.recipe import Recipe


def breaks(owner, name):
    def install(broken):
        sound = getattr(owner, name)

        def either(*arguments, **options):
            is_chosen = broken.__name__ in Path(os.environ["SABOTAGE"]).read_text().split()
            return broken(sound, *arguments, **options) if is_chosen else sound(*arguments, **options)

        setattr(owner, name, either)

    return install


@breaks(Recipe, "govern")
def no_mask(sound, recipe, frame, columns, **options):
    return sound(replace(recipe, changed=recipe.changed | {"card": pl.col("card")}), frame, columns, **options)


@breaks(Recipe, "visible")
def no_filter(sound, recipe, frame, deleted, start):
    return sound(replace(recipe, program=replace(recipe.program, keep=None)), frame, deleted, start)


@breaks(metadata, "_snapshot")
def whole_summary(sound, snapshot, manifest_list):
    return sound(snapshot, manifest_list) | {"summary": snapshot["summary"]}


@breaks(service, "_read")
def logged_filter(sound, copy, scan):
    logging.getLogger("iceveil").warning("Planning %s", scan.filter)
    return sound(copy, scan)


@breaks(service, "_data_file")
def source_row_count(sound, location, file):
    return sound(location, file) | {"record-count": file.source.record_count}


@breaks(reads, "for_source")
def pruning_by_masked_column(sound, condition, masked_ids):
    return sound(condition, frozenset())
