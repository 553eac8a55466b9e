import asyncio
import time
from pathlib import Path

import pyarrow as pa
import pytest
from prometheus_client import REGISTRY
from pyiceberg.types import StringType

from iceveil.api import BadRequest, Table, Unavailable
from iceveil.copies import executors, files, reads
from tests.copies.harness import PEOPLE, as_loaded, keep, mask, people, running, where
from tests.support.tables import LocalTable, schema_of

ALL = [1, 2, 3, 11, 12]


async def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.002)


def metric(name, **labels):
    return REGISTRY.get_sample_value(f"iceveil_{name}", labels) or 0


def queued(count):
    return until(lambda: metric("build_queue_length") == count)


async def test_a_plan_holds_the_visible_rows_of_the_columns_asked_for(proxy, three_files):
    copy = proxy.copy(three_files)
    plan = await proxy.plan(copy, select=["email"], filter=where("id", "gt", 0))
    assert [file["record-count"] for file in plan] == [2, 3]
    rows = pa.concat_tables(await proxy.tables(copy, plan)).to_pylist()
    assert rows == [{"id": number, "email": "***"} for number in (11, 12, 1, 2, 3)]


async def test_a_row_count_builds_one_cheap_column(proxy, three_files, builds):
    assert sum(file["record-count"] for file in await proxy.plan(proxy.copy(three_files), select=[])) == 5
    assert {tuple(task.schema.column_names) for task in builds} == {("id",)}


async def test_a_commit_costs_only_its_own_files_and_empty_ones_are_remembered(catalog, proxy, builds):
    table, policy = catalog.create_table("db.t", PEOPLE), [keep("id % 5 > 0")]
    table.append(people(1))
    table.append(people(5))
    before = [metric("builds_total", result="empty"), metric("copy_cache_total", result="hit")]
    assert await proxy.ids(proxy.copy(table, policy)) == [1]
    table.append(people(2))
    assert await proxy.ids(proxy.copy(table, policy)) == [1, 2]
    assert len(builds) == 3
    assert [metric("builds_total", result="empty") - 1, metric("copy_cache_total", result="hit") - 2] == before


async def test_only_a_change_in_the_rows_deleted_rebuilds_a_file(tmp_path, store, builds, monkeypatch):
    table, policy = LocalTable(tmp_path / "t", schema_of(id="long", email="string")), [mask("email", "'***'")]
    first = table.append([{"id": 1}, {"id": 2}, {"id": 9}])
    table.append([{"id": 0}, {"id": 8}])
    async with running(store) as proxy:
        assert await proxy.ids(proxy.copy(table.table, policy)) == [0, 1, 2, 8, 9]
        builds.clear()
        table.commit(table.equality_deletes([{"id": 2}]))
        assert await proxy.ids(proxy.copy(table.table, policy)) == [0, 1, 8, 9]
        table.commit(table.position_deletes({first: [1]}))
        assert await proxy.ids(proxy.copy(table.table, policy)) == [0, 1, 8, 9]
    monkeypatch.setattr(files, "deleted_rows", lambda *_: pytest.fail("the deletes were worked out again"))
    async with running(store) as restarted:
        assert await restarted.client_ids(restarted.copy(table.table, policy)) == [0, 1, 8, 9]
    assert [task.file.path for task in builds] == [first]


async def test_a_remembered_plan_hides_no_commit_filter_or_purge(tmp_path, proxy, store, monkeypatch):
    monkeypatch.setattr(reads, "_LARGE_PLAN", 1)
    table, policy = LocalTable(tmp_path / "t", schema_of(id="long")), [keep("id > 0")]
    table.append([{"id": 1}])
    assert await proxy.ids(proxy.copy(table.table, policy)) == [1]
    table.append([{"id": 2}])
    copy = proxy.copy(table.table, policy)
    assert await proxy.ids(copy) == [1, 2]
    assert await proxy.ids(copy, filter=where("id", "eq", 2)) == [2]
    next(store.rglob("*.parquet")).unlink()
    with monkeypatch.context() as patch:
        patch.setattr(reads, "list_files", lambda *_: pytest.fail("the plan was not remembered"))
        plan = await proxy.plan(copy)
    assert len(await proxy.tables(copy, plan)) == 2
    await proxy.copies.purge(table.table.uuid)
    assert await proxy.ids(copy) == [1, 2]


async def test_a_wider_file_is_reused_even_after_a_restart(three_files, store, builds):
    async with running(store) as proxy:
        copy = proxy.copy(three_files)
        two_columns = await proxy.plan(copy, select=["id", "region"])
        assert await proxy.plan(copy, select=["region"]) == two_columns
        whole = await proxy.plan(copy)
    builds.clear()
    async with running(store) as restarted:
        assert await restarted.plan(copy, select=["email"]) == whole
    assert builds == []


async def test_one_file_serves_a_snapshots_schema_and_the_current_one(catalog, proxy):
    table = catalog.create_table("db.t", PEOPLE)
    table.append(people(1))
    table.update_schema().delete_column("region").add_column("note", StringType()).commit()
    copy = proxy.copy(table)
    plan = await proxy.plan(copy, snapshot_id=table.current_snapshot().snapshot_id, select=["region", "note"])
    assert (await proxy.tables(copy, plan))[0].to_pylist() == [{"region": "EU", "note": None}]


async def test_a_thousand_columns(tmp_path, proxy):
    row = {f"c{number}": number for number in range(1000)}
    table = LocalTable(tmp_path / "t", schema_of(**dict.fromkeys(row, "long")))
    table.append([row])
    copy = proxy.copy(table.table, [mask("c998", "0")])
    [governed] = await proxy.tables(copy, await proxy.plan(copy))
    assert governed.to_pylist() == [row | {"c998": 0}]


async def test_copies_differ_by_policy_and_by_location(proxy, three_files):
    elsewhere = Table(as_loaded(three_files).metadata | {"location": "file:///elsewhere"})
    copies = [proxy.copy(three_files), proxy.copy(three_files, [keep("shown")]), proxy.copy(elsewhere)]
    assert len({copy.id for copy in copies}) == 3
    assert proxy.copy(three_files).id == copies[0].id


async def test_many_callers_and_two_workers_build_each_file_once(three_files, store, builds):
    async with running(store, builds={"concurrency": 2}) as one, running(store, builds={"concurrency": 2}) as other:
        copy = one.copy(three_files)
        builds.allowed.clear()
        plans = asyncio.gather(*(proxy.plan(copy, f"user{i}") for i in range(10) for proxy in (one, other)))
        await queued(2)
        builds.allowed.set()
        first, *rest = await plans
    assert all(plan == first for plan in rest)
    assert len(builds) == len({task.file.path for task in builds})


async def test_a_build_outlives_its_caller(three_files, store, builds):
    async with running(store, builds={"concurrency": 1}) as proxy:
        builds.allowed.clear()
        waiting = asyncio.create_task(proxy.plan(proxy.copy(three_files)))
        await until(lambda: builds)
        waiting.cancel()
        builds.allowed.set()
        await queued(0)
        assert len(list(store.rglob("*.parquet"))) == 2


async def test_callers_take_turns_and_a_warm_plan_does_not_wait(three_files, store, builds):
    async with running(store, builds={"concurrency": 1}) as proxy:
        warm, small = proxy.copy(three_files), proxy.copy(three_files, [keep("id = 1")])
        await proxy.plan(warm)
        builds.clear()
        builds.allowed.clear()
        greedy = [proxy.plan(proxy.copy(three_files, [keep(f"id > -{n}")]), "greedy") for n in range(1, 5)]
        plans = asyncio.gather(*greedy)
        await queued(4)
        late = asyncio.create_task(proxy.plan(small, "late"))
        await queued(5)
        assert await proxy.ids(warm) == ALL
        builds.allowed.set()
        await asyncio.gather(plans, late)
    assert [task.redaction for task in builds].index(small.redaction) == 1


async def test_a_full_queue_is_unavailable_but_the_same_read_may_join(three_files, store, builds):
    async with running(store, builds={"per_caller": 1, "queue": 2}) as proxy:
        first, second, third = (proxy.copy(three_files, [keep(f"id > {n}")]) for n in range(3))
        builds.allowed.clear()
        plans = [asyncio.create_task(proxy.plan(first, "ana"))]
        await queued(1)
        with pytest.raises(Unavailable, match=r"builds\.per_caller"):
            await proxy.plan(second, "ana")
        plans += [asyncio.create_task(proxy.plan(first, "ana")), asyncio.create_task(proxy.plan(second, "bo"))]
        await queued(2)
        with pytest.raises(Unavailable, match=r"builds\.queue"):
            await proxy.plan(third, "cy")
        builds.allowed.set()
        assert all(await asyncio.gather(*plans))
        assert await proxy.plan(third, "cy")


async def test_a_failed_build_fails_the_whole_plan_and_leaves_nothing(proxy, three_files, store, monkeypatch):
    def half_written(task, destination):
        destination.write_bytes(b"PAR1")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(executors, "build_file", half_written)
        with pytest.raises(Unavailable, match="full"):
            await proxy.plan(proxy.copy(three_files), filter=where("id", "eq", 1))
    assert [path for path in store.rglob("*") if path.is_file()] == []
    assert await proxy.ids(proxy.copy(three_files)) == ALL


async def test_a_large_read_is_refused_every_time_until_the_copy_is_warmed(three_files, store, tmp_path):
    async with running(tmp_path / "measure") as proxy:
        copy = proxy.copy(three_files)
        size = sum(file["file-size-in-bytes"] for file in await proxy.plan(copy))
    async with running(store, max_copy_size=size - 1) as proxy, running(store, max_copy_size=1) as command:
        for _ in range(3):
            with pytest.raises(BadRequest, match=r"max_copy_size.*scan planning.*iceveil warm"):
                await proxy.open(copy, await proxy.list_url(copy))
        assert await proxy.ids(copy, select=["id"]) == ALL
        assert await proxy.ids(copy, filter=where("id", "lt", 5)) == [1, 2, 3]
        progress = []
        assert await command.copies.warm(copy, None, lambda *done: progress.append(done)) == size
        assert progress[-1][0] == progress[-1][1] > 0
        assert await proxy.client_ids(copy) == ALL


async def test_a_guess_at_a_hidden_row_is_not_refused_for_its_size(three_files, store, builds):
    async with running(store, max_copy_size=1) as proxy:
        assert await proxy.plan(proxy.copy(three_files), filter=where("id", "eq", 15)) == []
    assert len(builds) == 1


async def test_a_table_far_too_large_is_refused_after_one_file(three_files, store, builds):
    policy = [mask("email", "'***'")]
    async with running(store) as proxy:
        [fullest] = await proxy.plan(copy := proxy.copy(three_files, policy), filter=where("id", "eq", 1))
    async with running(store, max_copy_size=fullest["file-size-in-bytes"]) as proxy:
        with pytest.raises(BadRequest, match="max_copy_size"):
            await proxy.plan(copy)
    assert len(builds) == 1


async def test_a_path_that_is_imported_again_is_built_again(tmp_path, proxy):
    table, policy = LocalTable(tmp_path / "t", schema_of(id="long", email="string")), [mask("email", "'***'")]
    first, second = (table.data_file([{"id": number}], compression="none") for number in (1, 2))
    assert first.fields["file_size_in_bytes"] == second.fields["file_size_in_bytes"]
    table.commit(first)
    assert await proxy.ids(proxy.copy(table.table, policy)) == [1]
    table.commit(remove=[first.path])
    path = Path(second.path.removeprefix("file://")).replace(first.path.removeprefix("file://"))
    table.commit(table.existing_file(path, 1))
    copy = proxy.copy(table.table, policy)
    assert await proxy.ids(copy) == await proxy.client_ids(copy) == [2]


@pytest.mark.parametrize("new_type", ["long", "string"])
async def test_a_client_that_loaded_before_a_name_passed_to_another_column_gets_its_own(tmp_path, proxy, new_type):
    table, policy = LocalTable(tmp_path / "t", schema_of(id="long", n="long")), [keep("id > 0")]
    table.append([{"id": 1, "n": 10}])
    table.evolve(schema_of(id="long", n_old="long", n=new_type))
    table.append([{"id": 2}])
    copy = proxy.copy(table.table, policy)
    plan = await proxy.plan(copy, select=["n"])
    assert {row["n_old"] for rows in await proxy.tables(copy, plan) for row in rows.to_pylist()} == {10, None}
    assert 1 in await proxy.ids(copy, select=["id"], filter={"type": "not-null", "term": "n"})
    if new_type == "long":
        assert await proxy.ids(copy, select=["id"], filter=where("n", "eq", 10)) == [1]
        assert await proxy.ids(copy, select=["id"], filter=where("n", "eq", 11)) == []
