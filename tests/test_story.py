"""The main job, with an unmodified PyIceberg client and the real proxy."""

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import requests
from pyiceberg.exceptions import ForbiddenError
from pyiceberg.types import StringType

from iceveil.cli.demo.story import TABLES, seed
from tests.support.catalog import SECRET, Catalog
from tests.support.deployment import Deployment, identifier, message, s3, table_path
from tests.support.story import FULL, MASKED, RESTRICTED, column, grant, story_policies

NEW_USER = pa.table({"id": [4], "name": ["user_4"], "email": ["user_4@example.com"]})
both_doors = pytest.mark.parametrize("planning", [False, True], ids=["manifests", "planning"])


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    with Catalog(tmp_path_factory.mktemp("catalog")) as running:
        seed(running.sql)
        yield running


@pytest.fixture(scope="module")
def proxy(catalog, tmp_path_factory):
    policies = story_policies(grant(RESTRICTED, "demo.*", "manage"), grant("READER", "demo.*", "read"))
    policies["masks"]["mask_email"] = policies["masks"]["mask_email"] | {
        "except_roles": ["READER"],
        "attach": [{"table": "demo.user_*", "column": "email"}],
    }
    with Deployment(tmp_path_factory.mktemp("proxy"), catalog.uri, policies) as running:
        yield running


def files_of(catalog):
    return sorted(path for path in catalog.directory.rglob("*") if path.suffix in (".parquet", ".avro", ".json"))


def test_an_exempt_caller_gets_the_catalogs_own_reply_byte_for_byte(proxy, catalog):
    direct = requests.get(f"{catalog.uri}/v1/{table_path('demo.user_info')}", timeout=30)
    relayed = proxy.http("fay", FULL).get(table_path("demo.user_info"))
    assert relayed.content == direct.content
    assert SECRET in relayed.text


@both_doors
def test_an_exempt_caller_sees_everything(proxy, planning):
    client = proxy.client("fay", FULL, planning=planning)
    for name, rows in TABLES.items():
        assert client.load_table(name).scan().to_arrow().to_pylist() == rows.to_pylist()


def test_an_exempt_caller_appends_overwrites_and_deletes(proxy, catalog):
    catalog.sql.create_table("demo.user_copy", NEW_USER.schema)
    client = proxy.client("fay", FULL)
    client.load_table("demo.user_copy").append(NEW_USER)
    assert column(client, "demo.user_copy", "id") == [4]
    client.load_table("demo.user_copy").overwrite(TABLES["demo.user_info"])
    client.load_table("demo.user_copy").delete("id = 2")
    assert column(catalog.sql, "demo.user_copy", "id") == [1, 3]
    assert column(proxy.client("rae", RESTRICTED), "demo.user_copy", "email") == [MASKED, MASKED]


def test_a_writer_imports_files_without_manage(proxy, catalog):
    table = catalog.sql.create_table("demo.imported", NEW_USER.schema)
    path = f"{table.location()}/imported.parquet"
    pq.write_table(NEW_USER, path)
    proxy.client("fay", FULL).load_table("demo.imported").add_files([path])
    assert column(catalog.sql, "demo.imported", "id") == [4]


def test_a_restricted_caller_gets_no_upstream_credential_and_is_told_to_plan_remotely(proxy, catalog):
    response = proxy.http("rae", RESTRICTED).get(table_path("demo.user_info"))
    assert response.json()["config"]["scan-planning-mode"] == "server"
    assert SECRET not in response.text
    assert str(catalog.directory) not in response.text


@both_doors
def test_a_restricted_caller_sees_masked_and_filtered_rows(proxy, planning):
    client = proxy.client("rae", RESTRICTED, planning=planning)
    assert column(client, "demo.user_info", "email") == [MASKED] * 3
    assert column(client, "demo.user_info", "name") == ["user_1", "user_2", "user_3"]
    assert column(client, "demo.regions", "region") == ["north", "south", "west"]


@both_doors
def test_the_callers_filter_sees_governed_values_only(proxy, planning):
    client = proxy.client("rae", RESTRICTED, planning=planning)
    users, regions = client.load_table("demo.user_info"), client.load_table("demo.regions")
    assert users.scan(row_filter="email = 'user_1@example.com'").count() == 0
    assert users.scan(row_filter=f"email = '{MASKED}'").count() == 3
    assert regions.scan().count() == 3
    assert regions.scan(row_filter="id > 1").count() == 2
    assert column(client, "demo.regions", "region", row_filter="id > 2", selected_fields=("region",)) == ["west"]


@both_doors
def test_polars_reads_the_governed_copy(proxy, planning):
    table = proxy.client("rae", RESTRICTED, planning=planning).load_table("demo.regions")
    assert pl.scan_iceberg(table).filter(pl.col("id") > 1).collect()["region"].to_list() == ["south", "west"]
    assert pl.scan_iceberg(table).select(pl.len()).collect().item() == 3


@both_doors
def test_an_exempt_caller_without_write_reads_through_the_proxy_and_gets_no_keys_that_write(proxy, planning):
    client = proxy.client("rob", "READER", planning=planning)
    assert column(client, "demo.user_info", "email") == TABLES["demo.user_info"]["email"].to_pylist()
    assert SECRET not in proxy.http("rob", "READER").get(table_path("demo.user_info")).text
    assert proxy.audit(user_name="rob", event="LoadTable")[-1]["outcome"] == "allowed"
    with pytest.raises(OSError, match="privilege write"):
        client.load_table("demo.user_info").append(NEW_USER)


@pytest.mark.parametrize(
    "write",
    [
        lambda client, table: table.append(NEW_USER),
        lambda client, table: table.overwrite(NEW_USER),
        lambda client, table: table.delete("id = 1"),
        lambda client, table: table.delete(),
        lambda client, table: table.update_schema().add_column("note", StringType()).commit(),
        lambda client, table: table.manage_snapshots().create_tag(table.metadata.current_snapshot_id, "t").commit(),
        lambda client, table: client.drop_table("demo.user_info"),
        lambda client, table: client.purge_table("demo.user_info"),
    ],
    ids=["append", "overwrite", "delete", "truncate", "alter", "tag", "drop", "purge"],
)
def test_each_write_of_a_restricted_caller_names_the_policy_and_leaves_nothing(proxy, catalog, write):
    client = proxy.client("rae", RESTRICTED)
    files, catalog.calls[:] = files_of(catalog), []
    with pytest.raises((OSError, ForbiddenError), match="mask_email"):
        write(client, client.load_table("demo.user_info"))
    assert files_of(catalog) == files
    assert catalog.writes() == []


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("tables/rename", {"source": identifier("demo.regions"), "destination": identifier("demo.free")}),
        ("transactions/commit", {"table-changes": [{"identifier": identifier("demo.regions"), "updates": []}]}),
        (table_path("demo.regions", "plan"), {"select": ["id", "_file"]}),
        (table_path("demo.regions", "plan"), {"select": ["_POS"], "case-sensitive": False}),
    ],
)
def test_a_write_is_refused_wherever_it_shows_itself(proxy, catalog, path, body):
    catalog.calls.clear()
    assert "public_only" in message(proxy.http("rae", RESTRICTED).post(path, body), 403)
    assert catalog.writes() == []


def test_a_read_is_on_record_down_to_the_column_when_its_response_arrives(proxy, catalog):
    response = proxy.http("ana", RESTRICTED).post(table_path("demo.user_info", "plan"), {"select": ["email"]})
    (record,) = proxy.audit(query_id=response.headers["X-Iceveil-Query-Id"])
    table = catalog.sql.load_table("demo.user_info").metadata
    expected = {"user_name": "ana", "roles": [RESTRICTED], "identity_source": "jwt", "client_address": "127.0.0.1"}
    assert record.items() >= (expected | {"phase": "result", "outcome": "restricted", "status": 200}).items()
    assert record["direct_objects_accessed"] == [
        {
            "objectDomain": "TABLE",
            "objectName": "demo.user_info",
            "objectId": str(table.table_uuid),
            "columns": [{"columnId": 3, "columnName": "email"}],
        }
    ]
    assert record["policies_referenced"] == [
        {
            "objectName": "demo.user_info",
            "columnId": 3,
            "columnName": "email",
            "policyKind": "MASKING_POLICY",
            "policyName": "mask_email",
            "applied": True,
        }
    ]
    planned = {"irc_event_type": "PlanTableScan", "plan_status": "COMPLETED", "snapshot_id": table.current_snapshot_id}
    assert record["additional_properties"].items() >= planned.items()


def test_a_policy_that_spares_the_caller_is_on_record_as_not_applied(proxy):
    proxy.http("fay", FULL).load("demo.regions")
    record = proxy.audit(user_name="fay")[-1]
    assert record["outcome"] == "allowed"
    assert [(p["policyName"], p["applied"]) for p in record["policies_referenced"]] == [("public_only", False)]


def test_a_forwarded_write_has_an_intent_and_a_result_and_a_refused_one_only_its_refusal(proxy):
    def records(role):
        query_id = proxy.http("wes", role).commit("demo.regions").headers["X-Iceveil-Query-Id"]
        return proxy.audit(query_id=query_id)

    assert [(r["phase"], r["outcome"], r["status"]) for r in records(FULL)] == [
        ("intent", "allowed", None),
        ("result", "allowed", 200),
    ]
    (refusal,) = records(RESTRICTED)
    assert (refusal["outcome"], refusal["status"]) == ("denied", 403)
    assert "public_only" in refusal["reason"]
    assert refusal["objects_modified"][0]["objectName"] == "demo.regions"


def test_a_read_through_manifests_is_recorded_once_and_joins_to_its_load_by_key(proxy):
    loaded = proxy.http("max", RESTRICTED).load("demo.regions")
    for _ in range(3):
        assert s3(loaded["config"], loaded["metadata"]["snapshots"][0]["manifest-list"]).ok
    load, read = (record["additional_properties"] for record in proxy.audit(user_name="max"))
    assert read["irc_event_type"] == "ReadManifestList"
    assert read["storage_key_id"] == load["storage_key_id"] == loaded["config"]["s3.access-key-id"]


def test_callers_whose_policies_fold_alike_share_one_copy(proxy):
    def files(user, *roles):
        return [task["data-file"] for task in proxy.http(user, *roles).plan("demo.regions")["file-scan-tasks"]]

    first = files("rae", RESTRICTED)
    builds = proxy.metric("iceveil_builds_total")
    assert files("ron", RESTRICTED, "OTHER") == first != []
    assert proxy.metric("iceveil_builds_total") == builds


def test_the_admin_port_has_health_and_metrics_and_the_data_port_does_not(proxy):
    proxy.http("rae", RESTRICTED).load("demo.regions")
    assert proxy.metric("iceveil_requests_total", operation="LoadTable", outcome="restricted") > 0
    assert proxy.metric("iceveil_request_duration_seconds_count", operation="LoadTable") > 0
    for path in ("/healthz", "/readyz", "/metrics"):
        assert requests.get(proxy.admin_url + path, timeout=30).status_code == 200
        assert requests.get(proxy.url + path, timeout=30).status_code == 404
