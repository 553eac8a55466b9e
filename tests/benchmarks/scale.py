"""Many files, many rows and many policies."""

import asyncio
import re
import time
from collections.abc import Iterator
from pathlib import Path

from pyiceberg.catalog.rest import RestCatalog

from iceveil.api import AccessRequest, Principal, Privilege, Resource, Table
from iceveil.config.load import load_config
from iceveil.server.runtime import open_runtime
from tests.benchmarks.figures import Figure, medians, seconds
from tests.benchmarks.rig import FILTER, MASKS, Rig, count, free_disk, stranger, whole_plan
from tests.benchmarks.workload import add_files, add_links, add_one_file
from tests.support.deployment import Deployment

_ROWS_PER_SMALL_FILE = 100
_DECISIONS = 5000


def small_files(rig: Rig) -> Iterator[Figure]:
    many = rig.rows // 1000
    for files in (many // 10, many):
        table = rig.new_table()
        add_links(table, add_files(rig.new_table(), 0, _ROWS_PER_SMALL_FILE * 10, 10), files // 10)
        rig.publish(f"bench.small_{files}", table)
    source = RestCatalog("direct", uri=rig.catalog_url).load_table(f"bench.small_{many}")

    def cold_and_warm(proxy: Deployment, files: int) -> list[float]:
        http, name, plans = stranger(proxy, MASKS), f"bench.small_{files}", []
        took = [seconds(lambda: plans.append(whole_plan(http, name))) for _ in range(2)]
        assert [count(plan) for plan in plans] == [files * _ROWS_PER_SMALL_FILE] * 2
        free_disk(proxy)
        return took

    def one_round() -> dict[str, float]:
        with rig.proxy() as proxy:
            took = [*cold_and_warm(proxy, many // 10), *cold_and_warm(proxy, many)]
        planning = seconds(lambda: list(source.scan().plan_files()))
        return dict(zip(("few cold", "few warm", "cold", "warm"), took, strict=True)) | {"pyiceberg": planning}

    took = medians(rig.runs, one_round)
    yield Figure(f"Cold plan, {many:,} files / a tenth of them", took["cold"], took["few cold"], "s", "≤ 10")
    yield Figure(f"Warm plan, {many:,} files / a tenth of them", took["warm"], took["few warm"], "s", "≤ 10")
    yield Figure(f"Warm plan, {many:,} files / PyIceberg's planning", took["warm"], took["pyiceberg"], "s", "≤ 1")


def memory(rig: Rig) -> Iterator[Figure]:
    tall, single = rig.new_table(), rig.new_table()
    add_links(tall, rig.files, 10)
    add_one_file(single, rig.rows * 5)
    rig.publish("bench.tall", tall)
    rig.publish("bench.single", single)
    tables = {"bench.customers": rig.rows, "bench.tall": rig.rows * 10, "bench.single": rig.rows * 5}

    def peak(table: str) -> float:
        """In MB, of a new proxy that builds the table under both policies."""
        with rig.proxy() as proxy:
            assert count(whole_plan(stranger(proxy, MASKS), table)) == tables[table]
            free_disk(proxy)
            assert 0.59 < count(whole_plan(stranger(proxy, FILTER), table)) / tables[table] < 0.61
            free_disk(proxy)
            status = Path(f"/proc/{proxy.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e6

    usual, *larger = medians(rig.runs, lambda: {table: peak(table) for table in tables}).values()
    yield Figure("Peak memory, ten times the rows / the workload", larger[0], usual, "MB", "≤ 1.5")
    yield Figure("Peak memory, one file of five times the rows / the workload", larger[1], usual, "MB", "≤ 1.5")
    yield Figure("Peak memory, the larger of those / 1.5 GB", max(larger), 1500, "MB", "≤ 1")


def many_policies(rig: Rig) -> Iterator[Figure]:
    table = rig.new_table().table
    paths = {number: rig.proxy(policies=_policies(number)).config_path for number in (10, 1000)}
    took = medians(
        rig.runs, lambda: {number: asyncio.run(_decision_time(path, table)) for number, path in paths.items()}
    )
    yield Figure("Decision, 1,000 policies / 10", took[1000], took[10], "µs", "≤ 2")


def _policies(number: int) -> dict:
    """Each table has a grant, a mask and a row filter of its own."""
    tables = [f"bench.t{index}" for index in range(number // 2)]
    return {
        "grants": [
            {"roles": [f"R{index}"], "tables": [table], "privileges": ["read"]} for index, table in enumerate(tables)
        ],
        "masks": {f"m_{t}": {"expression": f"'{t}'", "attach": [{"table": t, "column": "email"}]} for t in tables},
        "row_filters": {f"f_{t}": {"expression": f"region <> '{t}'", "attach": [{"table": t}]} for t in tables},
    }


async def _decision_time(config: Path, table: Table) -> float:
    request = AccessRequest(
        principal=Principal(user="reader", roles=frozenset({"R3"})),
        resource=Resource(("bench", "t3")),
        privileges=frozenset(Privilege),
        table=table,
    )
    async with open_runtime(load_config(config), audited=False) as runtime:
        judge, policies = runtime.gate.read.judge, runtime.gate.entrance.policies
        assert len((await judge.judge(policies, request)).resolution.applied) == 2
        started = time.perf_counter()
        for _ in range(_DECISIONS):
            await judge.judge(policies, request)
        return (time.perf_counter() - started) / _DECISIONS * 1e6
