"""Cold plans against plain rewrites, and what a commit or a narrow query costs."""

import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import polars as pl

from tests.benchmarks.figures import Figure, medians, seconds
from tests.benchmarks.rig import FILES, FILTER, MASKS, Rig, count, free_disk, stranger, whole_plan
from tests.benchmarks.workload import KEPT_REGIONS, NUMERIC_COLUMNS, ROW_FILTER, add_files, add_links, local_path
from tests.support.deployment import Deployment, Http

_KEPT = pl.col("region").is_in(KEPT_REGIONS)


def governed(paths: list[Path], constant: str, *, filtered: bool) -> pl.LazyFrame:
    """The policy, written by hand."""
    rows = pl.scan_parquet(paths)
    return (rows.filter(_KEPT) if filtered else rows).with_columns(
        email=pl.lit(constant), card=pl.col("card").str.tail(4)
    )


def checksum(rows: pl.LazyFrame) -> tuple:
    return rows.select(pl.len(), pl.struct(pl.all()).hash().sum()).collect(engine="streaming").row(0)


def cold_plans(rig: Rig) -> Iterator[Figure]:
    paths, out = rig.paths, rig.new_folder()

    expected = {filtered: checksum(governed(paths, "********", filtered=filtered)) for filtered in (False, True)}

    def rewrite(one_file, *, filtered: bool = False, at_once: int = 1) -> float:
        out.mkdir()
        with ThreadPoolExecutor(at_once) as pool:
            took = seconds(lambda: list(pool.map(lambda path: one_file(path, out / path.name, filtered), paths)))
        assert checksum(pl.scan_parquet(out)) == expected[filtered]
        shutil.rmtree(out)
        return took

    def plan(proxy: Deployment, role: str) -> float:
        http, files = stranger(proxy, role), []
        took = seconds(lambda: files.extend(whole_plan(http, "bench.customers")))
        served = pl.scan_parquet(_stored(proxy, files))
        assert checksum(served) == checksum(governed(paths, http.constant, filtered=role == FILTER))
        free_disk(proxy)
        return took

    with rig.proxy() as proxy:
        took = medians(
            rig.runs,
            lambda: {
                "masks": plan(proxy, MASKS),
                "filter": plan(proxy, FILTER),
                "duckdb": rewrite(_with_duckdb),
                "polars masks": rewrite(_with_polars),
                "polars filter": rewrite(_with_polars, filtered=True),
                "duckdb at once": rewrite(_with_duckdb, at_once=os.cpu_count()),
                "polars at once": rewrite(_with_polars, at_once=os.cpu_count()),
            },
        )
    yield Figure("Cold plan, masks / DuckDB rewrite", took["masks"], took["duckdb"], "s", "≤ 0.125")
    yield Figure("Cold plan, masks / Polars rewrite", took["masks"], took["polars masks"], "s", "≤ 0.333")
    yield Figure("Cold plan, filter / Polars rewrite", took["filter"], took["polars filter"], "s", "≤ 1")
    yield Figure("Cold plan, masks / DuckDB, a file per core", took["masks"], took["duckdb at once"], "s")
    yield Figure("Cold plan, masks / Polars, a file per core", took["masks"], took["polars at once"], "s")


def _with_duckdb(path: Path, target: Path, filtered: bool) -> None:
    masked = f"SELECT * REPLACE ('********' AS email, right(card, 4) AS card) FROM '{path}'"
    duckdb.cursor().sql(f"COPY ({masked} WHERE {ROW_FILTER if filtered else 'true'}) TO '{target}' (COMPRESSION zstd)")


def _with_polars(path: Path, target: Path, filtered: bool) -> None:
    governed([path], "********", filtered=filtered).sink_parquet(target, compression="zstd")


def partial_plans(rig: Rig) -> Iterator[Figure]:
    kept = pl.scan_parquet(rig.paths).filter(_KEPT).select("id").collect()["id"]
    first_file = {"type": "lt", "term": "id", "value": rig.rows // FILES}

    def plan(http: Http, table: str, rows: int, **request) -> float:
        files = []
        took = seconds(lambda: files.extend(whole_plan(http, table, **request)))
        assert count(files) == rows
        return took

    def one_round(proxy: Deployment) -> dict[str, float]:
        table, http = rig.new_table(), stranger(proxy, FILTER)
        add_links(table, rig.files, 1)
        rig.publish("bench.growing", table)
        took = {"whole": plan(http, "bench.growing", len(kept))}

        table.commit(table.equality_deletes([{"id": number} for number in kept[:100]]))
        rig.publish("bench.growing", table)
        builds = proxy.metric("iceveil_builds_total")
        plan(http, "bench.growing", len(kept) - 100)
        took["rebuilt"] = proxy.metric("iceveil_builds_total") - builds

        [added] = add_files(table, rig.rows, rig.rows // 100, 1)
        more = pl.read_parquet(local_path(added)).filter(_KEPT).height
        rig.publish("bench.growing", table)
        took["append"] = plan(http, "bench.growing", len(kept) - 100 + more)
        in_first = (kept < first_file["value"]).sum()
        took["one file"] = plan(stranger(proxy, FILTER), "bench.customers", in_first, filter=first_file)
        took["two columns"] = plan(stranger(proxy, FILTER), "bench.customers", len(kept), select=NUMERIC_COLUMNS)
        free_disk(proxy)
        return took

    with rig.proxy() as proxy:
        took = medians(rig.runs, lambda: one_round(proxy))
    yield Figure("Plan after a 1% append / cold plan", took["append"], took["whole"], "s", "≤ 0.1")
    yield Figure("Cold plan, one file of ten / all", took["one file"], took["whole"], "s", "≤ 0.2")
    yield Figure("Cold plan, two numeric columns / all", took["two columns"], took["whole"], "s", "≤ 0.3")
    yield Figure("Files rebuilt after equality deletes in one / all", took["rebuilt"], FILES, "files", "≤ 0.1")


def _stored(proxy: Deployment, files: list[dict]) -> list[Path]:
    return [proxy.directory / "store" / file["file-path"].split("/", 3)[3] for file in files]
