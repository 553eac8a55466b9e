"""Polars' `scan_iceberg`, which plans with the polars-iceberg plugin if that is installed, else with PyIceberg."""

import importlib.util

import polars as pl
from pyiceberg.catalog.rest import RestCatalog


def has_plugin():
    return importlib.util.find_spec("polars_iceberg") is not None


def sql(properties, identifier, query):
    """Run a query in which the table is `self`."""
    table = RestCatalog("lake", **properties).load_table(identifier)
    return pl.scan_iceberg(table).sql(query).collect().to_dicts()
