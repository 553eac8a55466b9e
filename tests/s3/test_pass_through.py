"""An exempt caller with only `read` gets what an S3 table's metadata names, and nothing else."""

import json
import time
from itertools import count
from urllib.parse import quote

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import orc
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.table.statistics import StatisticsFile
from pyiceberg.typedef import Record

from tests.invariants.bucket import bucket_lake
from tests.support.catalog import SECRET
from tests.support.deployment import Deployment, ok, s3, table_path
from tests.support.lake import editing_loads
from tests.support.story import grant
from tests.support.tables import avro_schema

POLICIES = {"grants": [grant("READER", "**", "read")]}
SETTINGS = {
    "upstream": {"extra_locations": ["s3://imports/shared"]},
    "listings": {"partner": {"tables": ["lake.shared"], "consumers": ["acme"]}},
}
ROWS = pa.table({"id": [1, 2], "email": ["a@example.com", None]})
NUMBERS = count()


@pytest.fixture(scope="module")
def shared_lake(tmp_path_factory):
    with bucket_lake(tmp_path_factory, POLICIES, SETTINGS) as proxy:
        yield proxy


def new_table(lake, **options):
    table = lake.catalog.sql.create_table(f"lake.t{next(NUMBERS)}", ROWS.schema, **options)
    table.append(ROWS)
    return table


@pytest.fixture
def table(lake):
    return new_table(lake)


def load(lake, table):
    return lake.http("ray", "READER").load(table.name())


def get(keys, path, *more, **options):
    return s3(keys, quote(path, safe=":/"), *more, **options)


def on_disk(lake, path):
    file = lake.bucket.folder / path.partition("://")[2]
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def data_files(table):
    return [task.file.file_path for task in table.scan().plan_files()]


def imported(lake, table, path):
    pq.write_table(ROWS, on_disk(lake, path))
    table.add_files([path])
    return path


def append_as(lake, table, file_format):
    """As a writer does that was told another format than the table's default."""
    path = f"{table.location()}/data/other.{file_format.name.lower()}"
    with on_disk(lake, path).open("wb") as file:
        if file_format == FileFormat.AVRO:
            fastavro.writer(file, avro_schema(table.schema()), ROWS.to_pylist())
        else:
            orc.write_table(ROWS.cast(schema_to_pyarrow(table.schema(), file_format=file_format)), file)
    sizes = {"record_count": len(ROWS), "file_size_in_bytes": on_disk(lake, path).stat().st_size}
    with table.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
        append.append_data_file(
            DataFile.from_args(
                content=DataFileContent.DATA, file_path=path, file_format=file_format, partition=Record(), **sizes
            )
        )
    return path


def is_refused(response):
    return response.status_code == 403 and "<Code>AccessDenied</Code>" in response.text


@pytest.mark.parametrize("planning", [False, True])
def test_pyiceberg_reads_the_source_files_and_nothing_is_stored(lake, table, planning):
    first = table.current_snapshot().snapshot_id
    table.append(ROWS)
    before = set((lake.directory / "store").rglob("*"))
    loaded = lake.client("ray", "READER", planning=planning).load_table(table.name())
    assert loaded.metadata_location == table.metadata_location
    assert sorted(data_files(loaded)) == sorted(data_files(table))
    assert (len(loaded.scan().to_arrow()), loaded.scan(snapshot_id=first).to_arrow()) == (4, ROWS)
    assert set((lake.directory / "store").rglob("*")) == before


def test_every_kind_of_named_object_comes_byte_for_byte(lake, table):
    snapshot, statistics = table.current_snapshot(), f"{table.location()}/metadata/a.stats"
    on_disk(lake, statistics).write_bytes(b"PFA1")
    sizes = {"file_size_in_bytes": 4, "file_footer_size_in_bytes": 0, "blob_metadata": []}
    file = StatisticsFile(snapshot_id=snapshot.snapshot_id, statistics_path=statistics, **sizes)
    table.update_statistics().set_statistics(file).commit()
    imported(lake, table, "s3://imports/shared/a b+c%20=é.parquet")
    keys = load(lake, table)["config"]
    paths = [*data_files(table), statistics, table.metadata_location, table.metadata.metadata_log[0].metadata_file]
    for path in (*paths, snapshot.manifest_list, snapshot.manifests(table.io)[0].manifest_path):
        content = on_disk(lake, path).read_bytes()
        assert get(keys, path).content == content
        assert get(keys, path, headers={"Range": "bytes=-3"}).content == content[-3:]
        assert get(keys, path, "HEAD").headers["Content-Length"] == str(len(content))


def test_keys_open_nothing_else_and_never_list_or_write(lake, table):
    nested, neighbour = new_table(lake, location=f"{table.location()}/nested"), new_table(lake)
    orphans = [f"{table.location()}/data/orphan.parquet", "s3://imports/shared/other.parquet"]
    for orphan in orphans:
        on_disk(lake, orphan).write_bytes(b"PAR1")
    outside = imported(lake, table, "s3://imports/private/named.parquet")
    keys, own = load(lake, table)["config"], next(path for path in data_files(table) if path != outside)
    assert get(keys, own).ok
    for path in (*orphans, outside, *data_files(nested), nested.metadata_location, *data_files(neighbour)):
        assert is_refused(get(keys, path)), path
    for listing in ("s3://lake?list-type=2", "s3://lake/?list-type=2&prefix=lake", f"{table.location()}/"):
        assert is_refused(s3(keys, listing))
    assert is_refused(get(keys, own, "PUT", data=b"x")) and is_refused(get(keys, own, "DELETE"))


def test_keys_follow_commits_and_lose_what_only_an_expired_snapshot_named(lake, table):
    keys, (old,), expired = load(lake, table)["config"], data_files(table), table.current_snapshot()
    assert get(keys, old).ok
    table.overwrite(ROWS)
    assert get(keys, data_files(table)[0]).ok and get(keys, old).ok
    table.maintenance.expire_snapshots().by_id(expired.snapshot_id).commit()
    keys = load(lake, table)["config"]
    assert is_refused(get(keys, old)) and is_refused(get(keys, expired.manifest_list))


def test_requests_for_unnamed_objects_do_not_each_load_the_table(lake, table):
    keys, began = load(lake, table)["config"], time.monotonic()
    lake.catalog.calls.clear()
    assert all(is_refused(get(keys, f"{table.location()}/data/{number}.parquet")) for number in range(4))
    loads = [seen for seen in lake.catalog.calls if seen.path.endswith(table.name()[-1])]
    assert len(loads) <= 1 + 2 * (time.monotonic() - began)


def test_keys_stop_when_a_policy_begins_to_apply(lake, table):
    keys, (path,) = load(lake, table)["config"], data_files(table)
    assert get(keys, path).ok
    mask = {"expression": "'x'", "attach": [{"table": ".".join(table.name()), "column": "email"}]}
    lake.reload(POLICIES | {"masks": {"late_mask": mask}})
    assert is_refused(response := get(keys, path)) and "late_mask" in response.text
    assert is_refused(get(load(lake, table)["config"], path))
    for_duckdb = get(keys, table.current_snapshot().manifest_list, headers={"User-Agent": "duckdb/v1.5.5"})
    assert for_duckdb.ok and b"late_mask" in for_duckdb.content
    assert lake.audit()[-1]["status"] == 403


def test_keys_do_not_open_another_table_of_the_same_name_and_location(lake, table):
    keys = load(lake, table)["config"]
    lake.catalog.sql.drop_table(table.name())
    again = lake.catalog.sql.create_table(table.name(), ROWS.schema)
    again.append(ROWS)
    assert again.location() == table.location()
    assert is_refused(get(keys, data_files(again)[0]))


def test_nothing_that_the_catalog_vends_reaches_the_caller(lake, table):
    signing = {"s3.signer.uri": SECRET, "token": SECRET, "s3.sse.key": SECRET}
    lake.catalog.hook = editing_loads(lambda body: body.update({"config": signing, "remote-signing-config": signing}))
    ray = lake.http("ray", "READER")
    loaded, renewed = ray.load(table.name()), ok(ray.get(table_path(table.name(), "credentials")))
    assert SECRET not in json.dumps([loaded, renewed, ray.plan(table.name())])
    (credential,) = renewed["storage-credentials"]
    assert get(credential["config"], data_files(table)[0]).ok
    signed = {"region": "r", "uri": "http://127.0.0.1/lake/x", "method": "GET", "headers": {}}
    assert ray.post(table_path(table.name(), "sign"), signed).status_code == 403


def test_one_credential_covers_every_location_because_iceberg_1_9_takes_no_more(lake, table):
    ray = lake.http("ray", "READER")
    for reply in (ray.load(table.name()), ray.plan(table.name()), ok(ray.get(table_path(table.name(), "credentials")))):
        (credential,) = reply["storage-credentials"]
        for path in (table.metadata_location, "s3://imports/shared/a.parquet", "s3a://imports/shared/a.parquet"):
            assert path.startswith(credential["prefix"])


def test_a_table_with_a_secret_in_its_properties_is_served_as_governed_files(lake):
    table = new_table(lake, properties={"s3.secret-access-key": SECRET})
    loaded = load(lake, table)
    assert SECRET not in json.dumps(loaded)
    assert is_refused(get(loaded["config"], table.metadata_location))
    assert lake.client("ray", "READER").load_table(table.name()).scan().to_arrow() == ROWS


def test_a_consumer_gets_governed_files(lake):
    table = lake.catalog.sql.create_table("lake.shared", ROWS.schema)
    table.append(ROWS)
    token = lake.run("token", "create", "--user", "acme", "--role", "external").stdout.strip()
    acme = lake.http("acme", token=token)
    acme.prefix = "iceveil-listings/partner"
    loaded = acme.load(table.name())
    assert table.location() not in json.dumps(loaded)
    assert is_refused(get(loaded["config"], data_files(table)[0]))


def test_a_table_that_no_copy_can_hold_is_passed_through(lake, table):
    vector = {"id": 9, "name": "payload", "type": "vector(3)", "required": False}
    lake.catalog.hook = editing_loads(lambda body: body["metadata"]["schemas"][0]["fields"].append(vector))
    loaded = load(lake, table)
    assert vector in loaded["metadata"]["schemas"][0]["fields"]
    assert get(loaded["config"], table.current_snapshot().manifest_list).ok
    assert get(loaded["config"], data_files(table)[0]).ok


def test_pyiceberg_is_planned_governed_files_for_a_null_partition_value(lake, table):
    with table.update_spec() as update:
        update.add_identity("email")
    table.append(ROWS)
    loaded = lake.client("ray", "READER", planning=True).load_table(table.name())
    assert sorted(loaded.scan().to_arrow().to_pylist(), key=repr) == sorted(2 * ROWS.to_pylist(), key=repr)
    planned = lake.http("ray", "READER").plan(table.name())["file-scan-tasks"]
    assert sorted(task["data-file"]["file-path"] for task in planned) == sorted(data_files(table))


@pytest.mark.parametrize(
    ("file_format", "unable"),
    [(FileFormat.AVRO, {"duckdb/v1.5.5", "PyIceberg/0.12"}), (FileFormat.ORC, {"duckdb/v1.5.5"})],
)
def test_an_engine_gets_governed_files_while_the_table_has_a_format_that_it_cannot_read(
    lake, table, file_format, unable
):
    def given_a_copy():
        ray, path = lake.http("ray", "READER"), table_path(table.name())
        loads = {
            agent: ok(ray.get(path, headers={"User-Agent": agent})) for agent in (*unable, "PyIceberg/0.12", "Java")
        }
        return {agent for agent, loaded in loads.items() if loaded["metadata-location"] != table.metadata_location}

    assert given_a_copy() == set()
    append_as(lake, table, file_format)
    table.append(ROWS)
    assert given_a_copy() == unable
    assert lake.client("ray", "READER").load_table(table.name()).scan().to_arrow().to_pylist() == 3 * ROWS.to_pylist()
    table.overwrite(ROWS)
    assert given_a_copy() == set()


def test_a_table_of_very_many_files_is_loaded_without_a_look_at_their_formats(lake, table):
    append_as(lake, table, FileFormat.AVRO)
    many = {"total-data-files": "1000000"}
    lake.catalog.hook = editing_loads(lambda body: body["metadata"]["snapshots"][-1]["summary"].update(many))
    assert lake.client("ray", "READER").load_table(table.name()).metadata_location == table.metadata_location


def test_a_table_whose_manifest_is_lost_still_loads(lake, table):
    on_disk(lake, table.current_snapshot().manifests(table.io)[0].manifest_path).unlink()
    assert lake.client("ray", "READER").load_table(table.name()).metadata_location == table.metadata_location


def test_a_read_is_audited_once_for_each_manifest_list(lake, table):
    loaded = lake.client("una", "READER").load_table(table.name())
    assert loaded.scan().to_arrow() == loaded.scan().to_arrow() == ROWS
    records = [each for each in lake.audit(user_name="una") if each["direct_objects_accessed"]]
    assert [each["additional_properties"]["irc_event_type"] for each in records] == ["LoadTable", "ReadManifestList"]
    assert records[1]["additional_properties"]["snapshot_id"] == table.current_snapshot().snapshot_id
    assert (records[1]["outcome"], len(records[1]["direct_objects_accessed"][0]["columns"])) == ("allowed", 2)


@pytest.mark.parametrize("bucket", ["v1", "iceveil", "lake"])
def test_another_replica_serves_any_bucket_name_below_a_public_path(lake, tmp_path, bucket):
    table = new_table(lake, location=f"s3://{bucket}/v1/t{next(NUMBERS)}")
    keys, (path,) = load(lake, table)["config"], data_files(table)
    assert get(keys, path).ok
    replica = Deployment(tmp_path, lake.catalog.uri, POLICIES, {"upstream": lake.settings["upstream"]})
    replica.write("iceveil.yaml", replica.settings | {"public_url": f"{replica.url}/lake"})
    with replica:
        assert get(keys | {"s3.endpoint": f"{replica.url}/lake"}, path).content == on_disk(lake, path).read_bytes()


def test_commands_say_that_the_table_itself_is_read(lake, table):
    question = ".".join(table.name()), "--user", "ray", "--role", "READER"
    preview = lake.run("preview", *question).stdout
    assert "the table's own files through iceveil" in preview and "a@example.com" in preview
    assert "Nothing to prepare" in lake.run("warm", *question).stdout
