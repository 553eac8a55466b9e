"""Whole reads and warm plans, with Apache Iceberg's REST server and MinIO."""

from collections.abc import Iterator
from http.client import HTTPConnection
from statistics import median
from urllib.parse import urlsplit

import polars as pl
from pyiceberg.catalog.rest import RestCatalog

from tests.benchmarks.builds import checksum, governed
from tests.benchmarks.figures import Figure, medians, seconds
from tests.benchmarks.rig import FILES, MASKS, Rig, free_disk, stranger
from tests.benchmarks.workload import SCHEMA
from tests.interop.stack.iceberg_rest import iceberg_rest_server
from tests.interop.stack.minio import minio_server
from tests.support.deployment import Deployment, table_path

_TABLE = "bench.customers"


def latencies(url: str, method: str, path: str, token: str, until) -> list[float]:
    """Of requests made one after another on one connection, until `until(how many so far)`."""
    connection = HTTPConnection(urlsplit(url).netloc)

    def ask() -> None:
        connection.request(method, f"/v1/{path}", headers={"Authorization": f"Bearer {token}"})
        response = connection.getresponse()
        assert response.read().count(b'"file-path"' if method == "POST" else b'"table-uuid"') == (
            FILES if method == "POST" else 1
        )

    took: list[float] = []
    while not until(len(took)):
        took.append(seconds(ask))
    return took


def whole_reads(rig: Rig) -> Iterator[Figure]:
    with minio_server(rig.new_folder()) as s3:
        s3.client().create_bucket(Bucket="lake")
        with (
            iceberg_rest_server(rig.new_folder(), "s3://lake/warehouse", s3) as url,
            rig.proxy(url, storage=s3.properties) as proxy,
        ):
            direct = RestCatalog("direct", uri=url, **s3.properties)
            direct.create_namespace("bench")
            table = direct.create_table(_TABLE, SCHEMA)
            keys = [f"{urlsplit(table.location()).path[1:]}/data/{path.name}" for path in rig.paths]
            for key, path in zip(keys, rig.paths, strict=True):
                s3.client().put_object(Bucket="lake", Key=key, Body=path.read_bytes())
            table.add_files([f"s3://lake/{key}" for key in keys])
            # The server's first answers are slow, which would flatter the ratio.
            latencies(url, "GET", table_path(_TABLE), "", lambda done: done == 2000)
            took = medians(rig.runs, lambda: _one_round(rig, direct, proxy))
    yield Figure("Whole PyIceberg read, cold / straight from MinIO", took["cold"], took["direct"], "s", "≤ 1.8")
    yield Figure("Whole PyIceberg read, warm / straight from MinIO", took["warm"], took["direct"], "s", "≤ 1.1")
    yield Figure("Warm plan / direct loadTable", took["plan"] * 1000, took["load"] * 1000, "ms", "≤ 3")


def _one_round(rig: Rig, direct: RestCatalog, proxy: Deployment) -> dict[str, float]:
    caller = stranger(proxy, MASKS)
    through = proxy.client("reader", token=caller.token)
    masked = checksum(governed(rig.paths, caller.constant, filtered=False))

    def read(catalog: RestCatalog, expected: tuple) -> float:
        rows = []
        took = seconds(lambda: rows.append(catalog.load_table(_TABLE).scan().to_arrow()))
        assert checksum(pl.from_arrow(rows[0]).lazy()) == expected
        return took

    took = {
        "direct": read(direct, checksum(pl.scan_parquet(rig.paths))),
        "cold": read(through, masked),
        "warm": read(through, masked),
    }
    took["load"] = median(latencies(direct.uri, "GET", table_path(_TABLE), "", lambda done: done == 200))
    took["plan"] = median(
        latencies(proxy.url, "POST", table_path(_TABLE, "plan"), caller.token, lambda done: done == 200)
    )
    free_disk(proxy)
    return took
