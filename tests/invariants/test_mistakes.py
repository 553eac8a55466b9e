"""Mistakes that other catalogs and proxies have made, where no test of a single part covers them."""

import pytest
from aiohttp import web
from pyiceberg.types import NestedField, StructType

from iceveil.cli.demo.servers import serving
from tests.invariants.crawl import planned_paths, planned_rows
from tests.invariants.people import by_plan, people
from tests.invariants.shelf import SCHEMA, requests_about
from tests.support.catalog import SECRET
from tests.support.deployment import identifier, message, ok, s3, table_path
from tests.support.story import FULL, RESTRICTED, column
from tests.support.tables import LocalTable, schema_of


@pytest.fixture
def lake(default_lake):
    return default_lake


@pytest.fixture
def table(lake, tmp_path):
    table = lake.shelf["t"] = LocalTable(tmp_path / "t", schema_of(id="long", email="string"))
    table.append([{"id": 1, "email": "raw@example.com"}])
    return table


def test_a_reader_can_send_the_catalog_no_change_by_any_route(lake, table):
    for operation, (path, body) in requests_about("lake.t").items():
        lake.http("rae", RESTRICTED).request(operation.method, path, body)
    assert lake.catalog.writes() == []


def test_a_report_on_a_governed_scan_is_taken_and_not_passed_on(lake, table):
    report = {"report-type": "scan-report", "table-name": "lake.t"}
    assert lake.http("rae", RESTRICTED).post(table_path("lake.t", "metrics"), report).status_code == 204
    assert lake.catalog.writes() == []
    ok(lake.http("fay", FULL).post(table_path("lake.t", "metrics"), report))
    assert [seen.json for seen in lake.catalog.writes()] == [report]


def test_a_namespace_is_changed_only_by_whoever_manages_all_of_it(lake):
    builder = lake.http("bea", "BUILDER")
    assert builder.delete("namespaces/lake").status_code == 404
    assert "manage" in message(lake.http("rae", RESTRICTED).delete("namespaces/lake"), 403)
    ok(builder.post("namespaces", {"namespace": ["scratch"]}))
    ok(builder.post("namespaces/scratch/properties", {"updates": {"owner": "bea"}}))
    ok(builder.delete("namespaces/scratch"))


def test_functions_are_relayed_where_their_namespace_is_visible(lake):
    answer = {"identifiers": [{"namespace": ["lake"], "name": "f"}], "next-page-token": None}

    async def with_functions(seen, forward):
        return web.json_response(answer) if "/functions" in seen.path else await forward()

    lake.catalog.hook = with_functions
    for path in ("namespaces/lake/functions", "namespaces/lake/functions/f"):
        assert ok(lake.http("rae", RESTRICTED).get(path)) == answer
        message(lake.http("bea", "BUILDER").get(path), 404)


@pytest.mark.parametrize(
    "path", ["/v1/aws/s3/sign", "/api/management/v1/catalogs", "/v1/namespaces/lake/tables/t/presign", "/healthz"]
)
def test_a_catalogs_own_routes_are_refused_even_to_the_most_trusted(lake, path):
    for method in ("GET", "POST"):
        assert "not a route" in message(lake.http("lou", FULL, "LOCATOR").request(method, path), 404)
    assert lake.catalog.calls == []


def test_the_name_that_java_tries_first_for_a_metadata_table_is_a_missing_table(lake, table):
    response = lake.http("rae", RESTRICTED).get(table_path("lake.t.files"))
    assert (response.status_code, response.json()["error"]["type"]) == (404, "NoSuchTableException")


def test_a_path_property_needs_locate_inside_a_transaction_too(lake, table):
    update = {"action": "set-properties", "updates": {"write.data.path": "s3://lake/other"}}
    body = {"table-changes": [{"identifier": identifier("lake.t"), "updates": [update]}]}
    assert "privilege locate" in message(lake.http("fay", FULL).post("transactions/commit", body), 403)


def test_the_governed_copy_cannot_be_chosen_as_a_location(lake, table):
    place = lake.http("rae", RESTRICTED).load("lake.t")["metadata"]["location"]
    creation = {"name": "over", "schema": SCHEMA, "location": place}
    assert "privilege locate" in message(lake.http("fay", FULL).post("namespaces/lake/tables", creation), 403)


def test_a_harmless_path_does_not_cover_for_a_foreign_one_in_the_same_update(lake, table):
    update = {
        "action": "set-partition-statistics",
        "statistics": {"statistics-path": table.metadata["location"] + "/own.stats"},
        "partition-statistics": {"snapshot-id": 1001, "statistics-path": "s3://lake/other/data/1.parquet"},
    }
    assert lake.http("fay", FULL).commit("lake.t", update).status_code in (400, 403)
    assert lake.catalog.writes() == []


def test_a_copy_of_a_schema_does_not_stand_in_for_the_one_that_ties_a_mask(lake, table):
    """Java gives an added schema the id of an equal one, so this commit would remove both."""
    table.evolve(schema_of(id="long", mail="string"))
    updates = [
        {"action": "add-schema", "schema": table.metadata["schemas"][0] | {"schema-id": 2}},
        {"action": "remove-schemas", "schema-ids": [0]},
    ]
    assert lake.http("fay", FULL).commit("lake.t", *updates).status_code in (400, 403)
    assert lake.catalog.writes() == []


def test_a_callers_name_is_a_value_and_never_sql(lake, tmp_path):
    owners = ["ana", "x' OR '1'='1", "*", "%", '"; --', "\\"]
    table = lake.shelf["rows"] = LocalTable(tmp_path, schema_of(owner="string"))
    table.append([{"owner": owner} for owner in owners])
    for owner in owners:
        assert planned_rows(lake.http(owner, RESTRICTED).plan("owned.rows")) == [{"owner": owner}]


@pytest.mark.parametrize("name", ["*", "a'b\"c", "a..b", "${x}", "a?b=c&d", "表"])
def test_a_tables_name_is_no_part_of_its_governed_paths_or_a_pattern(lake, table, name):
    lake.shelf[name], rae = table, lake.http("rae", RESTRICTED)
    assert planned_paths(rae.plan(("lake", name))) == planned_paths(rae.plan("lake.t"))
    assert by_plan(rae, ("lake", name)) == [1]
    message(lake.http("bea", "BUILDER").get(table_path((name, name))), 404)


@pytest.mark.parametrize("name", ["quoted", "plain"])
def test_a_column_with_a_dot_is_not_taken_for_a_structs_field(lake, tmp_path, name):
    written = schema_of(dotted="string", a=StructType(NestedField(100, "b", "string")))
    table = lake.shelf[name] = LocalTable(tmp_path, written)
    table.append([{"dotted": "outer", "a": {"b": "inner"}}])
    table.metadata["schemas"][0]["fields"][0]["name"] = "a.b"
    response = lake.http("rae", RESTRICTED).post(table_path(f"dots.{name}", "plan"))
    assert "two columns have the same dotted path" in message(response, 403)


def test_a_restricted_callers_validator_is_not_passed_on_and_nothing_may_be_cached(lake, table):
    etag = lake.http("fay", FULL).get(table_path("lake.t")).headers["ETag"]
    response = lake.http("rae", RESTRICTED).get(table_path("lake.t"), headers={"If-None-Match": etag})
    loaded = ok(response)
    assert "ETag" not in response.headers
    assert not any("If-None-Match" in seen.headers for seen in lake.catalog.calls)
    for each in (response, s3(loaded["config"], loaded["metadata-location"])):
        assert each.headers["Cache-Control"] == "private, no-store"


def test_a_redirect_from_the_catalog_is_neither_followed_nor_passed_on(lake):
    visits = []

    async def elsewhere(request):
        visits.append(request.path)
        return web.Response()

    application = web.Application()
    application.router.add_route("*", "/{path:.*}", elsewhere)
    with serving(application) as url:
        lake.shelf["t"] = lambda: web.Response(status=307, headers={"Location": url})
        response = lake.http("fay", FULL).get(table_path("lake.t"))
    message(response, 502)
    assert ("Location" in response.headers, visits) == (False, [])


def test_no_header_or_query_lifts_the_need_to_log_in_or_changes_the_route(lake, table):
    steering = dict.fromkeys(("X-Forwarded-Uri", "X-Original-URL", "X-Rewrite-URL"), "/v1/oauth/tokens")
    message(lake.http("-", token="wrong").get(table_path("lake.t") + "?/v1/oauth/tokens", headers=steering), 401)
    overriding = {"X-HTTP-Method-Override": "DELETE", "Connection": "Authorization, User-Agent", "User-Agent": "mine"}
    response = lake.http("rae", RESTRICTED).get(table_path("lake.t") + "?_method=DELETE", headers=overriding)
    assert (response.ok, SECRET in response.text) == (True, False)
    for seen in lake.catalog.calls:
        assert (seen.method, "?" in seen.path, "X-HTTP-Method-Override" in seen.headers) == ("GET", False, False)
        assert "Authorization" not in seen.headers.get("Connection", "")


def test_keys_do_not_follow_a_name_to_the_table_that_replaces_it(lake):
    lake.catalog.sql.create_table("lake.replaced", people(0).schema).append(people(0))
    rae = lake.http("rae", RESTRICTED)
    loaded = rae.load("lake.replaced")
    lake.catalog.sql.drop_table("lake.replaced")
    lake.catalog.sql.create_table("lake.replaced", people(1).schema).append(people(1))
    assert s3(loaded["config"], loaded["metadata"]["snapshots"][0]["manifest-list"]).status_code == 403
    assert column(lake.client("rae", RESTRICTED), "lake.replaced", "id") == [1]


def test_an_encrypted_table_is_refused_and_its_keys_are_not_shown(lake, table):
    table.metadata["encryption-keys"] = [{"key-id": "k", "encrypted-key-metadata": SECRET}]
    refusal = message(lake.http("rae", RESTRICTED).get(table_path("lake.t")), 403)
    assert ("encryption" in refusal, SECRET in refusal) == (True, False)
