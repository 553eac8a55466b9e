import os
import time

import pytest

from iceveil.api import Unavailable
from tests.copies.harness import keep, running

HOUR = 3600
ALL = [1, 2, 3, 11, 12]


def stored(store, pattern="*"):
    return {path for path in store.rglob(pattern) if path.is_file()}


def age(paths, seconds):
    for path in paths:
        os.utime(path, (time.time() - seconds,) * 2)


async def fill(store, table):
    async with running(store) as proxy:
        copy = proxy.copy(table)
        assert await proxy.client_ids(copy) == ALL
        return copy, await proxy.plan(copy)


async def sweep(store, **settings):
    async with running(store, **settings) as other_worker:
        await other_worker.copies.sweep()


async def test_objects_go_after_their_time_to_live_and_strangers_files_never(three_files, store):
    copy, _ = await fill(store, three_files)
    strangers = {store / "notes.txt", store / "copies" / copy.id / "data" / "mine.parquet", store / "scratch" / "mine"}
    for path in strangers:
        path.write_text("keep me")
    everything = stored(store)
    age(everything, 23 * HOUR)
    await sweep(store)
    assert stored(store) == everything
    age(everything, 25 * HOUR)
    await sweep(store)
    assert stored(store) == strangers


@pytest.mark.parametrize("use", ["plan", "file", "list"])
async def test_a_use_by_one_worker_keeps_files_from_the_others(three_files, store, use):
    copy, plan = await fill(store, three_files)
    data, manifests = stored(store, "*.parquet"), stored(store, "*.avro")
    age(stored(store), 25 * HOUR)
    async with running(store) as proxy:
        if use == "list":
            await proxy.open(copy, await proxy.list_url(copy))
        else:
            await (proxy.plan(copy) if use == "plan" else proxy.tables(copy, plan))
    await sweep(store, max_size=1, ttl=1)
    assert stored(store, "*.parquet") == data
    assert stored(store, "*.avro") == (manifests if use == "list" else set())


async def test_a_full_store_is_unavailable_until_leases_end(three_files, store):
    await fill(store, three_files)
    first = stored(store, "*.parquet")
    size = sum(path.stat().st_size for path in stored(store))
    async with running(store, max_size=size + 10) as proxy:
        other = proxy.copy(three_files, [keep("id > 10")])
        with pytest.raises(Unavailable, match=r"store\.max_size"):
            await proxy.plan(other)
        with pytest.raises(Unavailable, match=r"store\.max_size"):
            await proxy.copies.put_note("large", bytes(5000))
        await proxy.copies.put_note("small", b"x")
        assert await proxy.copies.metadata(other)
    assert stored(store, "*.parquet") == first
    age(stored(store), 3 * HOUR)
    age(stored(store, "*.avro") | stored(store, "*.json"), 2 * HOUR)
    async with running(store, max_size=size + 10) as proxy:
        assert await proxy.ids(other) == [11, 12, 15, 20, 25]
    assert not first <= stored(store)


async def test_the_least_recently_used_goes_first(store):
    async with running(store) as proxy:
        for name, hours in (("newer", 2), ("oldest", 4), ("older", 3)):
            before = stored(store)
            await proxy.copies.put_note(name, b"x" * 100)
            age(stored(store) - before, hours * HOUR)
        await sweep(store, max_size=250)
        assert [bool(await proxy.copies.get_note(name)) for name in ("oldest", "older", "newer")] == [False, True, True]


async def test_a_purge_erases_one_tables_copies_whatever_their_secret(three_files, store, catalog):
    await fill(store, three_files)
    size = sum(path.stat().st_size for path in stored(store))
    async with running(store, secret="n" * 32) as proxy:
        location, _ = await proxy.copies.metadata(proxy.copy(catalog.create_table("db.t", three_files.schema())))
        assert await proxy.copies.purge(str(three_files.metadata.table_uuid)) == size
    assert [path.name for path in stored(store)] == [location.rpartition("/")[2]]
