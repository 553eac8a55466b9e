import asyncio
import io
import shutil
import threading
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import fastavro
import pyarrow.parquet as pq
import pytest
from pyiceberg.types import StringType

from iceveil.api import Refusal
from iceveil.governed import avro, manifests
from tests.governed.harness import MASKS, PEOPLE, keep, mask, people, running, until
from tests.support.tables import LocalTable, schema_of


def records(content):
    return list(fastavro.reader(io.BytesIO(content)))


def snapshot_ids(table):
    return [snapshot.snapshot_id for snapshot in table.snapshots()]


def appended(start):
    return lambda table: table.incremental_append_scan(from_snapshot_id_exclusive=start).to_arrow()["id"].to_pylist()


async def test_a_client_reads_governed_rows_of_any_snapshot(proxy, three_files):
    copy = proxy.copy(three_files)
    rows = await proxy.as_client(copy, lambda table: table.scan(row_filter="id = 2").to_arrow().to_pylist())
    assert rows == [{"id": 2, "email": "***", "region": "US", "shown": True}]
    assert await proxy.client_ids(copy) == [1, 2, 3, 11, 12]
    assert await proxy.client_ids(copy, snapshot_id=snapshot_ids(three_files)[0]) == [1, 2, 3]


async def test_entries_keep_their_history_and_have_governed_statistics(proxy, three_files):
    history = ["snapshot_id", "sequence_number", "file_sequence_number"]
    entries = await proxy.as_client(proxy.copy(three_files), lambda table: table.inspect.entries())
    assert entries.select(history).to_pylist() == three_files.inspect.entries().select(history).to_pylist()[1:]
    assert entries["status"].to_pylist() == [0, 0]  # Only the list of the snapshot that added a file announces it.
    metrics = entries["readable_metrics"].to_pylist()
    assert [(each["shown"]["lower_bound"], each["shown"]["value_count"]) for each in metrics] == [(True, 2), (True, 3)]
    assert {each[name]["upper_bound"] for each in metrics for name in ("id", "email")} == {None}


async def test_uuids_get_bounds_only_where_their_order_does_not_matter(tmp_path, proxy):
    table = LocalTable(tmp_path / "t", schema_of(id="long", tenant="uuid"))
    table.append([{"id": 1, "tenant": b"\x10" * 16}, {"id": 2, "tenant": b"\xf0" * 16}])
    for condition, bounded in (("id < 2", [1, 2]), ("id < 3", [1])):
        [file] = await proxy.plan(proxy.copy(table.table, [keep(f"{condition} AND tenant IS NOT NULL")]))
        assert file["lower-bounds"]["keys"] == file["upper-bounds"]["keys"] == bounded


async def test_no_stored_object_holds_a_raw_value_or_a_source_path(proxy, three_files, store):
    await proxy.client_ids(proxy.copy(three_files))
    stored = {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}
    assert len(stored) > 6
    assert [
        path for path, content in stored.items() if any(w in content for w in (b"SECRET", b"/lake", b"salary"))
    ] == []


async def test_a_list_that_is_built_again_has_the_same_bytes(three_files, store):
    contents = []
    for _ in range(2):
        async with running(store) as proxy:
            copy = proxy.copy(three_files)
            contents.append(await proxy.get(copy, await proxy.list_url(copy)))
        shutil.rmtree(store)
    assert contents[0] == contents[1]


async def test_an_incremental_read_has_each_appended_row_once_across_a_schema_change(catalog, proxy):
    table = catalog.create_table("db.t", PEOPLE)
    table.append(people(1))
    table.append(people(2, 5))
    table.update_schema().delete_column("region").add_column("note", StringType()).commit()
    table.append(people(3).drop_columns("region"))
    table.delete("id = 2")
    table.append(people(4).drop_columns("region"))
    copy, ids = proxy.copy(table), snapshot_ids(table)
    assert sorted(await proxy.as_client(copy, appended(ids[0]))) == [2, 3, 4]
    assert await proxy.ids(copy, start_snapshot_id=ids[0], end_snapshot_id=ids[-1]) == [2, 3, 4]
    assert await proxy.client_ids(copy) == [1, 3, 4]


async def test_a_file_that_later_lost_rows_is_not_announced_again(tmp_path, proxy):
    table = LocalTable(tmp_path / "t", schema_of(id="long"))
    table.append([{"id": 0}])
    start = table.snapshot_id
    table.append([{"id": 1}, {"id": 2}, {"id": 3}])
    table.commit(table.equality_deletes([{"id": 2}]))
    table.append([{"id": 4}])
    copy = proxy.copy(table.table, [keep("id <> 3")])
    assert sorted(await proxy.as_client(copy, appended(start))) == [1, 2, 4]
    assert await proxy.ids(copy, start_snapshot_id=start, end_snapshot_id=table.snapshot_id) == [1, 2, 4]
    assert await proxy.client_ids(copy) == [0, 1, 4]


@pytest.mark.parametrize("hidden", [[], [{"id": 3}]], ids=["every row", "every visible row"])
async def test_a_file_is_not_announced_again_when_its_neighbour_has_lost(tmp_path, proxy, hidden):
    table = LocalTable(tmp_path / "t", schema_of(id="long"))
    table.append([{"id": 0}])
    start = table.snapshot_id
    table.commit(table.data_file([{"id": 1}]), table.data_file([{"id": 2}, *hidden]))
    table.commit(table.equality_deletes([{"id": 2}]))
    table.append([{"id": 4}])
    copy = proxy.copy(table.table, [keep("id <> 3")])
    assert sorted(await proxy.as_client(copy, appended(start))) == [1, 2, 4]
    assert await proxy.client_ids(copy) == [0, 1, 4]


async def test_a_name_keeps_its_bytes_when_an_earlier_snapshot_expires(tmp_path, store):
    table, policy = LocalTable(tmp_path / "t", schema_of(id="long", old="long")), [keep("id > 0")]
    table.append([{"id": 1}])
    table.evolve(schema_of(id="long"))
    table.append([{"id": 2}])
    async with running(store) as proxy:
        url = await proxy.list_url(copy := proxy.copy(table.table, policy))
        content = await proxy.get(copy, url)
    del table.metadata["snapshots"][0], table.metadata["snapshot-log"][0]
    async with running(store) as proxy:
        copy = proxy.copy(table.table, policy)
        assert await proxy.client_ids(copy) == [1, 2]
        assert await proxy.get(copy, url) == content


async def changes(proxy, copy, index):
    """The status and path of each entry that a changelog of this snapshot reads."""
    _, metadata = await proxy.copies.metadata(copy, "ana")
    snapshot = metadata["snapshots"][index]
    listed = records(await proxy.get(copy, snapshot["manifest-list"]))
    own = [each for each in listed if each["added_snapshot_id"] == snapshot["snapshot-id"]]
    entries = [entry for each in own for entry in records(await proxy.get(copy, each["manifest_path"]))]
    changed = (each for each in entries if each["status"] and each["snapshot_id"] == snapshot["snapshot-id"])
    return sorted((each["status"], each["data_file"]["file_path"]) for each in changed)


@pytest.mark.parametrize("policy", [keep("id % 5 > 0"), mask("email", "'x'")], ids=["filter", "mask"])
async def test_a_deleted_entry_names_the_file_that_the_parent_listed(tmp_path, proxy, policy):
    table = LocalTable(tmp_path / "t", schema_of(id="long", email="string"))
    kept, removed = table.data_file([{"id": 1}]), table.data_file([{"id": 2}, {"id": 3}])
    table.commit(kept, removed)
    table.commit(table.data_file([{"id": 3}]), remove=[removed.path])
    copy = proxy.copy(table.table, [policy])
    before, [(added, new), (deleted, old)] = await changes(proxy, copy, 0), await changes(proxy, copy, 1)
    assert (added, deleted) == (1, 2)
    assert (1, old) in before
    assert [pq.read_table(io.BytesIO(await proxy.get(copy, url)))["id"].to_pylist() for url in (old, new)] == [
        [2, 3],
        [3],
    ]
    assert await proxy.client_ids(copy) == [1, 3]


@pytest.mark.parametrize("obstacle", ["delete file", "expired parent", "forgotten parent"])
async def test_a_changelog_fails_where_it_would_miss_rows(tmp_path, proxy, obstacle):
    table = LocalTable(tmp_path / "t", schema_of(id="long"))
    path = table.append([{"id": 1}, {"id": 2}])
    if obstacle == "delete file":
        table.commit(table.position_deletes({path: [0]}))
    else:
        table.commit(remove=[path])
        del table.metadata["snapshots"][0]
    if obstacle == "forgotten parent":
        del table.metadata["snapshots"][0]["parent-snapshot-id"]
    [(status, url)] = await changes(proxy, copy := proxy.copy(table.table, [keep("id > 0")]), -1)
    assert status == 2
    with pytest.raises(Refusal, match="changelog"):
        await proxy.open(copy, url)


async def test_a_changelog_reads_a_first_snapshot_that_is_an_overwrite(tmp_path, proxy):
    table = LocalTable(tmp_path / "t", schema_of(id="long"))
    table.commit(table.data_file([{"id": 1}]), operation="overwrite")
    assert [status for status, _ in await changes(proxy, proxy.copy(table.table, [keep("id > 0")]), 0)] == [1]


async def test_what_an_overwrite_removed_does_not_put_a_small_table_past_a_limit(tmp_path, store):
    table = LocalTable(tmp_path / "t", schema_of(id="long"))
    path = table.append([{"id": number} for number in range(100)])
    table.commit(table.data_file([{"id": 1}]), remove=[path])
    async with running(store, builds={"max_counted_rows": 50}) as proxy:
        copy = proxy.copy(table.table, [keep("id % 2 = 1")])
        assert await proxy.client_ids(copy) == [1]
        [url] = (url for status, url in await changes(proxy, copy, -1) if status == 2)
        with pytest.raises(Refusal, match="max_counted_rows"):
            await proxy.open(copy, url)


async def test_under_masks_alone_a_manifest_is_read_and_written_only_when_it_is_opened(tmp_path, proxy):
    table = LocalTable(tmp_path / "t", schema_of(id="long", email="string"), partition_by=[("id", "identity")])
    for number in range(3):
        table.append([{"id": number, "email": "x" * 50 * number}], partition=(number,))
    _, *others = (Path(manifest["manifest_path"].removeprefix("file://")) for manifest, _ in table._manifests)
    for path in others:
        path.unlink()
    copy = proxy.copy(table.table, [mask("email", "'x'")])
    listed = records(await proxy.get(copy, await proxy.list_url(copy)))
    assert len({each["manifest_length"] for each in listed}) == 1
    assert len(await proxy.get(copy, listed[0]["manifest_path"])) == listed[0]["manifest_length"]
    assert await proxy.client_ids(copy, row_filter="id = 0") == [0]


@pytest.mark.parametrize("length", [1, 20, 400])
async def test_long_bounds_are_cut_to_fit_a_declared_manifest(tmp_path, proxy, length):
    table = LocalTable(tmp_path / "t", schema_of(id="long", email="string", text="string"))
    texts = [chr(0x1F600 + number) * length for number in range(30)]
    table.commit(*(table.data_file([{"id": number, "text": text}]) for number, text in enumerate(texts)))
    copy = proxy.copy(table.table, [mask("email", "'x'")])
    assert await proxy.client_ids(copy, row_filter=f"text = '{texts[7]}'") == [7]


async def test_a_list_stops_telling_of_removed_files_when_their_snapshot_expires(tmp_path, proxy):
    table = LocalTable(tmp_path / "t", schema_of(owner="string"), partition_by=[("owner", "identity")])
    table.commit(remove=[table.append([{"owner": "ERASED"}], partition=["ERASED"])])
    url = await proxy.list_url(copy := proxy.copy(table.table, [keep("length(owner) > 0")]))
    assert b"ERASED" in await proxy.get(copy, url)
    del table.metadata["snapshots"][0], table.metadata["snapshot-log"][0]
    assert b"ERASED" not in await proxy.get(proxy.copy(table.table, [keep("length(owner) > 0")]), url)


async def test_a_list_whose_counts_are_wrong_fails_one_read_and_is_then_counted(tmp_path, proxy):
    table = LocalTable(tmp_path / "t", schema_of(id="long", email="string"))
    table.append([{"id": 1}, {"id": 2}])
    table._manifests[0][0]["added_rows_count"] = 7
    table.append([{"id": 3}])
    with pytest.raises(Refusal, match="load the table again"):
        await proxy.client_ids(proxy.copy(table.table, [mask("email", "'x'")]))
    assert await proxy.client_ids(copy := proxy.copy(table.table, [mask("email", "'x'")])) == [1, 2, 3]
    assert [each["existing_rows_count"] for each in records(await proxy.get(copy, await proxy.list_url(copy)))] == [
        2,
        0,
    ]


async def test_a_list_named_before_a_schema_change_is_built_only_for_a_key_of_that_time(catalog, proxy):
    table = catalog.create_table("db.t", PEOPLE)
    table.append(people(1))
    table.update_schema().add_column("note", StringType()).commit()
    url, loaded = await proxy.list_url(proxy.copy(table)), table.schema().schema_id
    table.update_schema().delete_column("note").rename_column("region", "area").commit()
    copy = proxy.copy(table)
    assert await proxy.list_url(copy) != url
    assert await proxy.open(copy, url) is None
    copy = replace(copy, loaded_schema=loaded)
    [manifest] = records(await proxy.get(copy, url))
    assert b'"note"' in await proxy.get(copy, manifest["manifest_path"])


async def test_a_replica_with_another_secret_first_serves_the_copys_lists_and_files(three_files, store, tmp_path):
    async with running(store, secret=["s" * 32, "n" * 32]) as old:
        copy = old.copy(three_files)
        url = await old.list_url(copy)
        content = await old.get(copy, url)
    async with running(tmp_path / "other", secret=["n" * 32, "s" * 32]) as new:
        assert new.copy(three_files).id != copy.id
        alias = new.copies.aliases(new.copy(three_files))[copy.id]
        assert await new.get(alias, url) == content
        [entry] = records(await new.get(alias, records(content)[0]["manifest_path"]))
        assert len(await new.get(alias, entry["data_file"]["file_path"])) == entry["data_file"]["file_size_in_bytes"]


async def test_a_commit_writes_only_its_own_manifests(catalog, store, monkeypatch):
    table, written, write = catalog.create_table("db.t", PEOPLE), [], avro.write_manifest
    monkeypatch.setattr(avro, "write_manifest", lambda *each, **options: written.append(1) or write(*each, **options))
    for number in range(1, 5):
        table.append(people(number))
        written.clear()
        async with running(store) as proxy:
            assert len(await proxy.client_ids(proxy.copy(table))) == number
    assert len(written) == 2  # The new one, and the last one now that it is no longer new.


async def test_only_a_list_that_the_table_has_is_built(proxy, three_files, builds):
    copy = proxy.copy(three_files)
    url, snapshot = await proxy.list_url(copy), snapshot_ids(three_files)[-1]
    assert await proxy.open(copy, url.replace(f"snap-{snapshot}-0", "snap-123-0")) is None
    assert await proxy.open(copy, url.replace(f"snap-{snapshot}-0", f"snap-{snapshot}-9")) is None
    assert builds == []


async def test_a_promoted_column_is_masked_as_its_new_type_before_any_new_snapshot(tmp_path, proxy):
    table = LocalTable(tmp_path / "t", schema_of(id="int"))
    table.append([{"id": 5_000_000}])
    table.evolve(schema_of(id="long"))
    copy = proxy.copy(table.table, (mask("id", "val * 1000"),))
    assert await proxy.client_ids(copy) == await proxy.ids(copy) == [5_000_000_000]
    assert await proxy.client_ids(copy, snapshot_id=table.snapshot_id) == [5_000_000_000]
    assert await proxy.ids(copy, snapshot_id=table.snapshot_id) == [5_000_000_000]


async def test_a_snapshot_id_that_is_used_again_after_a_rollback_gets_its_own_list_and_plan(tmp_path, proxy):
    undone = LocalTable(tmp_path / "t", schema_of(id="long"))
    undone.append([{"id": 1}])
    redone = deepcopy(undone)
    redone.metadata["last-updated-ms"] += 1
    redone.folder /= "again"
    for table, added in ((undone, 2), (redone, 3)):
        table.append([{"id": added}])
        copy = proxy.copy(table.table, [keep("id > 0")])
        assert await proxy.ids(copy) == await proxy.client_ids(copy) == [1, added]


async def test_two_branches_of_a_catalog_that_gave_one_schema_id_two_meanings_share_no_list(tmp_path, proxy):
    main = LocalTable(tmp_path / "t", schema_of(id="long"))
    main.append([{"id": 1}])
    branch = deepcopy(main)
    branch.metadata["last-updated-ms"] += 1
    main.evolve(schema_of(id="long", note="string"))
    branch.evolve(schema_of(id="long", total="long"))
    for table, added in ((main, "note"), (branch, "total")):
        copy = proxy.copy(table.table, [keep("id > 0")])
        rows = await proxy.as_client(copy, lambda table: table.scan().to_arrow().to_pylist())
        assert rows == [{"id": 1, added: None}]


@pytest.mark.parametrize(("before", "after"), [([("id", "identity")], []), ([], [("id", "identity")])])
async def test_a_list_keeps_its_bytes_when_the_table_is_partitioned_anew(tmp_path, before, after):
    table, lists = LocalTable(tmp_path / "t", schema_of(id="long"), partition_by=before), []
    table.commit(table.data_file([{"id": 1}], partition=(1,) * len(before)), operation="overwrite")
    for store in ("first", "second"):
        async with running(tmp_path / store) as proxy:
            url = await proxy.list_url(copy := proxy.copy(table.table, [keep("id > 0")]))
            lists.append((url, await proxy.get(copy, url)))
        table.repartition(*after)
    assert lists[0] == lists[1]


async def test_a_callers_long_manifests_are_written_in_turn_and_hold_up_nobody_else(proxy, three_files, monkeypatch):
    monkeypatch.setattr(manifests, "_LONG_MANIFEST", 0)
    begun, release, write = [], threading.Event(), avro.write_manifest

    def stalling(*arguments):
        begun.append(1)
        assert len(begun) > 1 or release.wait(30)
        return write(*arguments)

    copy = proxy.copy(three_files, MASKS)
    first, *others = (each["manifest_path"] for each in records(await proxy.get(copy, await proxy.list_url(copy))))
    monkeypatch.setattr(avro, "write_manifest", stalling)
    reads = [asyncio.create_task(proxy.get(copy, first))]
    await until(lambda: begun)
    reads += [asyncio.create_task(proxy.get(copy, url)) for url in others]
    theirs = await proxy.get(copy, others[-1], caller="bob")
    assert len(begun) == 2 and not any(read.done() for read in reads[:-1])
    release.set()
    assert (await asyncio.gather(*reads))[-1] == theirs
