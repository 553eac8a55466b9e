"""Ways to get out from under a policy, each refused or still governed, and the ordinary work that resembles them."""

import gzip
import json
from http.client import HTTPConnection

import pyarrow as pa
import pytest
from pyiceberg.exceptions import ForbiddenError
from pyiceberg.types import StringType

from tests.support.catalog import SECRET
from tests.support.deployment import identifier, message, ok, sign_jwt, table_path
from tests.support.lake import editing_loads, story_lake
from tests.support.story import FULL, MASKED, RESTRICTED, column, grant, story_policies

ROWS = pa.table({"id": [1], "email": ["raw@example.com"], "note": ["n"], "visibility": ["PUBLIC"]})
SCHEMA = {"type": "struct", "fields": [{"id": 1, "name": "id", "type": "long", "required": False}]}
ORDERS_MASK = {
    "expression": f"'{MASKED}'",
    "except_roles": [FULL],
    "attach": [{"table": "demo.orders*", "column": "email"}, {"table": "a.b.my table", "column": "email"}],
}
ORDERS_FILTER = {"expression": "visibility = 'PUBLIC'", "except_roles": [FULL], "attach": [{"table": "demo.orders*"}]}


@pytest.fixture(scope="module")
def shared_lake(tmp_path_factory):
    policies = story_policies(
        grant(FULL, "**", "write", "manage"),
        grant(RESTRICTED, "**", "write", "manage"),
        grant("LOCATOR", "**", "locate"),
        grant("KEEPER", "demo.*", "manage"),
        grant("KEEPER", "demo.kept*", "read"),
        masks={"mask_orders": ORDERS_MASK},
        row_filters={"public_orders": ORDERS_FILTER},
        denies={"lockout": {"users": ["mallory"], "tables": ["demo.guarded"], "reason": "Locked by security"}},
    )
    with story_lake(tmp_path_factory, policies) as proxy:
        yield proxy


def make(lake, name):
    lake.catalog.sql.create_table(name, ROWS.schema).append(ROWS)
    return lake.client("fay", FULL).load_table(name)


def rename(http, source, destination):
    return http.post("tables/rename", {"source": identifier(source), "destination": identifier(destination)})


def test_even_an_exempt_caller_cannot_rename_a_table_out_of_its_policy(lake, full):
    make(lake, "demo.guarded")
    assert "mask_email" in message(rename(full, "demo.user_info", "demo.free"), 403)
    assert "lockout" in message(rename(full, "demo.guarded", "demo.free"), 403)
    assert lake.catalog.writes() == []


def test_a_rename_cannot_give_its_mover_the_right_to_read(lake):
    make(lake, "demo.unread")
    assert "privilege read" in message(rename(lake.http("kim", "KEEPER"), "demo.unread", "demo.kept"), 403)


def test_a_harmless_rename_and_a_build_and_swap_work(lake, full):
    make(lake, "demo.plain")
    make(lake, "demo.orders")
    client = lake.client("fay", FULL)
    client.rename_table("demo.plain", "demo.plainer")
    with client.create_table_transaction("demo.orders__dbt_tmp", ROWS.schema) as build:
        build.append(ROWS)
        build.append(ROWS)
    client.rename_table("demo.orders", "demo.orders__dbt_backup")
    client.rename_table("demo.orders__dbt_tmp", "demo.orders")
    client.drop_table("demo.orders__dbt_backup")
    assert column(lake.client("rae", RESTRICTED), "demo.orders", "email") == [MASKED, MASKED]


def test_a_column_that_a_policy_masks_or_reads_cannot_be_renamed_or_swapped(lake):
    table = make(lake, "demo.orders_renamed")
    for renames, policy in [
        ({"email": "mail"}, "mask_orders"),
        ({"visibility": "v"}, "public_orders"),
        ({"email": "note", "note": "email"}, "mask_orders"),
    ]:
        update = table.update_schema()
        for old, new in renames.items():
            update.rename_column(old, new)
        with pytest.raises(ForbiddenError, match=policy):
            update.commit()
    table.update_schema().rename_column("note", "remark").add_column("more", StringType()).commit()
    assert column(lake.client("rae", RESTRICTED), "demo.orders_renamed", "remark") == ["n"]


def test_a_name_mapping_cannot_hand_a_masked_column_to_another(lake, full):
    def mapping(**ids):
        text = json.dumps([{"field-id": number, "names": [name]} for name, number in ids.items()])
        return {"action": "set-properties", "updates": {"schema.name-mapping.default": text}}

    make(lake, "demo.orders_mapped")
    assert "mask_orders" in message(full.commit("demo.orders_mapped", mapping(id=1, email=3)), 403)
    ok(full.commit("demo.orders_mapped", mapping(id=1, email=2, remark=3)))


def test_the_schema_that_ties_a_column_renamed_around_the_proxy_to_its_mask_cannot_be_removed(lake, full):
    make(lake, "demo.orders_tied")
    lake.catalog.sql.load_table("demo.orders_tied").update_schema().rename_column("email", "mail").commit()
    assert column(lake.client("rae", RESTRICTED), "demo.orders_tied", "mail") == [MASKED]
    removal = {"action": "remove-schemas", "schema-ids": [0]}
    assert "mask_orders" in message(full.commit("demo.orders_tied", removal), 403)


@pytest.mark.parametrize("planning", [False, True])
def test_a_dropped_column_stays_masked_in_an_old_snapshot(lake, planning):
    name = f"demo.orders_dropped_{planning}"
    table = make(lake, name)
    old = table.metadata.current_snapshot_id
    table.update_schema().delete_column("email").commit()
    table.append(ROWS.drop_columns("email"))
    assert column(lake.client("rae", RESTRICTED, planning=planning), name, "email", snapshot_id=old) == [MASKED]


def test_each_way_of_choosing_a_location_needs_locate(lake, full):
    own = make(lake, "demo.movable")
    governed = lake.catalog.sql.load_table("demo.user_info")
    place = governed.location()
    creation = {"name": "chosen", "schema": SCHEMA}
    staged = [{"action": "add-schema", "schema": SCHEMA}, {"action": "set-location", "location": place}]
    snapshot = {"snapshot-id": 5, "manifest-list": governed.current_snapshot().manifest_list}
    attempts = [
        full.post("namespaces/demo/tables", creation | {"location": place}),
        full.post("namespaces/demo/tables", creation | {"location": place, "stage-create": True}),
        full.post("namespaces/demo/tables", creation | {"properties": {"write.data.path": place}}),
        full.post("namespaces/demo/views", creation | {"location": place}),
        full.post("namespaces/demo/register", {"name": "chosen", "metadata-location": governed.metadata_location}),
        full.post("namespaces/demo/register-view", {"name": "chosen", "metadata-location": governed.metadata_location}),
        full.post(table_path("demo.movable", "unregister")),
        full.post("namespaces", {"namespace": ["chosen"], "properties": {"location": place}}),
        full.post("namespaces/demo/properties", {"updates": {"Location": place}}),
        full.commit("demo.chosen", *staged, requirements=[{"type": "assert-create"}]),
        full.commit("demo.movable", {"action": "set-location", "location": place}),
        full.commit("demo.movable", {"action": "set-properties", "updates": {"write.metadata.path": place}}),
        full.commit(
            "demo.movable", {"action": "set-properties", "updates": {"write.data.path": f"{own.location()}/.."}}
        ),
        full.commit("demo.movable", {"action": "set-properties", "updates": {"write.data.path": f"{own.location()}2"}}),
        full.commit("demo.movable", {"action": "add-snapshot", "snapshot": snapshot}),
        full.commit("demo.movable", {"action": "assign-uuid", "uuid": str(governed.metadata.table_uuid)}),
    ]
    for response in attempts:
        assert "privilege locate" in message(response, 403)
    assert all(seen.json.get("stage-create") and "location" not in seen.json for seen in lake.catalog.writes())

    registration = {"name": "chosen", "metadata-location": own.metadata_location}
    ok(lake.http("lou", FULL, "LOCATOR").post("namespaces/demo/register", registration))


def test_a_name_that_places_a_table_among_anothers_files_needs_locate(lake, restricted):
    for namespace in (("demo", "user_info"), ("demo", "team")):
        lake.catalog.sql.create_namespace(namespace)
    for namespace, name in (("demo", "user_info/data"), ("demo%1Fuser_info", "data"), ("demo", "team")):
        response = restricted.post(f"namespaces/{namespace}/tables", {"name": name, "schema": SCHEMA})
        assert "privilege locate" in message(response, 403)
    ok(restricted.post("namespaces/demo%1Fteam/tables", {"name": "data", "schema": SCHEMA}))


def test_a_restricted_caller_cannot_unregister_or_overwrite_even_with_locate(lake):
    http = lake.http("rae", RESTRICTED, "LOCATOR")
    registration = {"name": "user_info", "metadata-location": "file:///x.json", "overwrite": True}
    assert "mask_email" in message(http.post(table_path("demo.user_info", "unregister")), 403)
    assert "mask_email" in message(http.post("namespaces/demo/register", registration), 403)
    assert "mask_email" in message(http.post("namespaces/demo/tables", {"name": "user_info", "schema": SCHEMA}), 403)


def test_a_manifest_that_points_at_another_tables_files_is_not_read(lake):
    make(lake, "demo.orders_own")
    (task,) = lake.catalog.sql.load_table("demo.regions").scan().plan_files()
    bait = lake.catalog.sql.create_table("demo.kept_bait", lake.catalog.sql.load_table("demo.regions").schema())
    with bait.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
        append.append_data_file(task.file)
    refusal = message(lake.http("kim", "KEEPER").post(table_path("demo.kept_bait", "plan")), 403)
    assert "location" in refusal
    assert task.file.file_path not in refusal


def test_table_properties_do_not_steer_the_proxys_reads(lake):
    make(lake, "demo.orders_steered")
    steering = {
        "py-io-impl": "no.such.Class",
        "s3.endpoint": "http://127.0.0.1:1",
        "s3.proxy-uri": "http://127.0.0.1:1",
    }
    lake.catalog.hook = editing_loads(
        lambda body: (body["metadata"]["properties"].update(steering), body["config"].update(steering))
    )
    assert column(lake.client("rae", RESTRICTED), "demo.orders_steered", "email") == [MASKED]


def test_a_creator_without_write_gets_no_credentials(lake, full):
    keeper = lake.http("kim", "KEEPER")
    assert SECRET not in json.dumps(ok(keeper.post("namespaces/demo/tables", {"name": "dry", "schema": SCHEMA})))
    assert SECRET in json.dumps(ok(full.post("namespaces/demo/tables", {"name": "wet", "schema": SCHEMA})))
    assert "privilege read" in message(keeper.get(table_path("demo.dry")), 403)


def test_write_does_not_alter_and_manage_does_not_write(lake):
    make(lake, "demo.split")
    alter, write = (
        {"action": "set-properties", "updates": {"a": "b"}},
        {"action": "remove-snapshot-ref", "ref-name": "main"},
    )
    assert "privilege write" in message(lake.http("kim", "KEEPER").commit("demo.split", write), 403)
    assert SECRET not in json.dumps(ok(lake.http("kim", "KEEPER").commit("demo.split", alter)))


def test_a_governed_table_cannot_hide_in_a_transaction_or_behind_another_path(lake, restricted):
    make(lake, "demo.mine")
    changes = [{"identifier": identifier(name), "updates": []} for name in ("demo.mine", "demo.user_info")]
    assert "mask_email" in message(restricted.post("transactions/commit", {"table-changes": changes}), 403)
    assert "only once" in message(restricted.post("transactions/commit", {"table-changes": changes[:1] * 2}), 400)
    assert "path names" in message(restricted.post(table_path("demo.mine"), changes[1]), 400)
    assert lake.catalog.writes() == []
    ok(restricted.post("transactions/commit", {"table-changes": changes[:1]}))


def test_an_empty_commit_does_not_fetch_the_raw_metadata(restricted):
    assert "mask_email" in message(restricted.commit("demo.user_info"), 403)


@pytest.fixture(scope="module")
def nested(shared_lake):
    shared_lake.catalog.sql.create_namespace(("a", "b"))
    make(shared_lake, ("a", "b", "my table"))


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("namespaces/a%1Fb/tables/my%20table", 200),
        ("namespaces/a%1fb/tables/my+table", 200),
        ("namespaces/A%1FB/tables/MY%20Table", 200),
        ("namespaces/a.b/tables/my%20table", 404),
        ("namespaces/a%2Fb/tables/my%20table", 404),
        ("namespaces/a%1Fb/tables/my%2Btable", 404),
        ("namespaces/a%1Fb/tables/my%20table%20", 404),
        ("namespaces/a%1Fb/tables/%6Dy%20table", 200),
        ("namespaces/a%1Fb/tables/my%2520table", 400),
        ("namespaces/a%1Fb/tables/my%20table@main", 400),
        ("namespaces/a%1Fb/tables/my%20table%23abc", 400),
        ("namespaces/a%1Fb/tables/my%20table%00", 400),
        ("namespaces/a%1Fb/tables/my%20table%2F", 400),
        ("namespaces/a%1Fb/tables/x%2F..%2Fmy%20table", 400),
        ("namespaces/a%1Fb%1F/tables/my%20table", 400),
        ("namespaces/a%1Fb%1F./tables/my%20table", 400),
        ("namespaces/a%1Fb/tables/my%20table;a", 400),
        ("namespaces/a%1Fb/tables/my%20table/", 404),
        ("namespaces/a%1Fb/tables/x/../my%20table", 404),
        ("other/namespaces/a%1Fb/tables/my%20table", 404),
        ("../v1/namespaces/a%1Fb/tables/my%20table", 404),
    ],
)
def test_no_spelling_gets_more_than_the_plain_name_from_a_catalog_that_accepts_them_all(lake, nested, path, status):
    async def lenient(seen, forward):
        return await forward("/v1/namespaces/a%1Fb/tables/my%20table" if "/tables/" in seen.path else None)

    lake.catalog.hook = lenient
    connection = HTTPConnection("127.0.0.1", lake.port)
    connection.request("GET", f"/v1/{path}", headers={"Authorization": f"Bearer {sign_jwt('rae', RESTRICTED)}"})
    response = connection.getresponse()
    assert response.status == status
    assert SECRET.encode() not in response.read()


@pytest.mark.parametrize(
    "body",
    [
        '{"updates": [], "updates": [{"action": "set-location", "location": "file:///x"}]}',
        '{"updates": [], "Updates": [{"action": "set-location", "location": "file:///x"}]}',
        '{"updates": [{"action": "SET-LOCATION", "location": "file:///x"}]}',
        '{"updates": [{"action": "set-properties", "updates": {}, "updated": {"write.data.path": "file:///x"}}]}',
        '{"updates": [{"action": "add-snapshot", "snapshot": {"snapshot-id": 1, "manifest_list": "file:///x"}}]}',
        '{"updates": [{"action": "set-location"}]}',
        '{"updates": [{"action": "set-properties", "updates": {"a": "\\ud800"}}]}',
        "[]",
    ],
)
def test_a_body_that_a_catalog_could_read_differently_is_refused(lake, full, body):
    message(full.post(table_path("demo.regions"), data=body), 400)
    assert lake.catalog.writes() == []


def test_a_compressed_body_is_decided_by_what_it_holds(full):
    body = gzip.compress(json.dumps({"updates": [{"action": "set-location", "location": "file:///x"}]}).encode())
    response = full.post(table_path("demo.regions"), data=body, headers={"Content-Encoding": "gzip"})
    assert "privilege locate" in message(response, 403)


def test_identity_headers_are_neither_believed_nor_passed_on(lake, restricted):
    forged = {"X-Forwarded-User": "fay", "X_Forwarded_Groups": FULL, "X-Forwarded-For": "10.0.0.1", "Cookie": "a=b"}
    trace = {"traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01", "Idempotency-Key": "k"}
    assert SECRET not in restricted.get(table_path("demo.user_info"), headers=forged | trace).text
    assert lake.audit()[-1]["client_address"] == "127.0.0.1"
    for seen in lake.catalog.calls:
        assert not seen.headers.keys() & {*forged, "Authorization", "Idempotency-Key"}
    assert lake.catalog.calls[-1].headers["traceparent"] == trace["traceparent"]


def test_two_authorization_headers_are_refused(lake):
    connection = HTTPConnection("127.0.0.1", lake.port)
    connection.putrequest("GET", "/v1/" + table_path("demo.user_info"))
    for role in (RESTRICTED, FULL):
        connection.putheader("Authorization", f"Bearer {sign_jwt('rae', role)}")
    connection.endheaders()
    assert connection.getresponse().status in (400, 401)


def test_a_table_with_no_grant_looks_like_a_missing_one(lake, full):
    def answer(http, table):
        error = http.get(table_path(table)).json()["error"]
        return error["code"], error["type"], error["message"].replace(table, "NAME")

    nobody = lake.http("nobody")
    assert answer(nobody, "demo.user_info") == answer(nobody, "demo.absent") == answer(full, "demo.absent")
    assert answer(nobody, "demo.user_info")[:2] == (404, "NoSuchTableException")
    assert (
        nobody.commit("demo.user_info").status_code
        == nobody.request("HEAD", table_path("demo.user_info")).status_code
        == 404
    )
    assert {(r["outcome"], r["reason"][:15]) for r in lake.audit(user_name="nobody")} == {("denied", "No grant covers")}


def test_a_denial_gives_its_reason(lake):
    refusal = message(lake.http("mallory", FULL).get(table_path("demo.guarded")), 403)
    assert "lockout: Locked by security" in refusal
    assert lake.audit()[-1]["policies_referenced"][0].items() >= {"policyKind": "DENY", "applied": True}.items()
