"""Views run as their readers. The embedded catalog has none, so a hook keeps them; real Trino is in interop/."""

import json

import pytest
from aiohttp import web

from tests.support.catalog import SECRET, error
from tests.support.deployment import identifier, message, ok
from tests.support.lake import story_lake
from tests.support.story import FULL, RESTRICTED, grant, story_policies

OWNED = {"trino.run-as-owner": "hr", "view_owner": "hr", "comment": "kept"}
PRESTO = {"originalSql": "SELECT 1", "columns": [], "owner": "hr", "runAsInvoker": False}
SCHEMA = {"type": "struct", "fields": [{"id": 1, "name": "email", "type": "string", "required": False}]}
VIEWS = "namespaces/demo/views"
NAMES = ["plain", "masked", "filtered", "tagged", "hidden", "tried", "glob_1", "masked__dbt_tmp"]


def version(sql="SELECT 1"):
    return {"version-id": 1, "representations": [{"type": "sql", "dialect": "any", "sql": sql}]}


def policy(*attach, **more):
    return {"except_roles": [FULL], "attach": list(attach), **more}


@pytest.fixture(scope="module")
def shared_lake(tmp_path_factory):
    policies = story_policies(
        grant(FULL, "demo.*", "manage"),
        grant(RESTRICTED, "demo.*", "manage"),
        column_tags={"pii": [{"table": "demo.tagged", "column": "email"}]},
        masks={
            "on_masked": policy({"table": "demo.masked", "column": "email"}, expression="'x'"),
            "on_tagged": policy({"tag": "pii"}, expression="'x'"),
            "on_tried": policy({"table": "demo.tried", "column": "email"}, expression="'x'", mode="shadow"),
            "on_glob": policy({"table": "demo.glob_*", "column": "email"}, expression="'x'"),
        },
        row_filters={"on_filtered": policy({"table": "demo.filtered"}, expression="FALSE")},
        hidden_columns={"on_hidden": policy({"table": "demo.hidden", "column": "*mail"})},
    )
    with story_lake(tmp_path_factory, policies) as proxy:
        yield proxy


@pytest.fixture(autouse=True)
def stored(lake):
    """The metadata of every view, as one that was made before the proxy."""
    metadata = {"properties": dict(OWNED), "versions": [version()]}

    async def views(seen, forward):
        _, is_view, name = seen.path.partition("/views")
        if not is_view and not seen.path.endswith("/register-view"):
            return await forward()
        if seen.method == "GET" and not name:
            return web.json_response({"identifiers": [identifier(f"demo.{each}") for each in NAMES]})
        if seen.method == "GET" and name[1:] not in NAMES:
            return error(404, "NoSuchViewException")
        return web.json_response({"metadata-location": "s3://b/v", "metadata": metadata, "config": {"token": SECRET}})

    lake.catalog.hook = views
    return metadata


def test_no_reply_names_an_owner_in_a_property_or_in_prestos_document(full, stored):
    stored["versions"].append(version(" " + json.dumps(PRESTO)))
    replies = [
        full.get(f"{VIEWS}/plain"),
        full.post(f"{VIEWS}/plain", {"updates": []}),
        full.post(VIEWS, {"name": "new", "schema": SCHEMA}),
    ]
    for reply in map(ok, replies):
        assert (reply["metadata"]["properties"], reply["config"]) == ({"comment": "kept"}, {})
        plain, presto = (each["representations"][0]["sql"] for each in reply["metadata"]["versions"])
        assert plain == "SELECT 1"
        assert json.loads(presto) == {"originalSql": "SELECT 1", "columns": [], "runAsInvoker": True}


def test_a_document_that_cannot_be_read_is_refused(full, stored):
    stored["versions"] = [version(json.dumps(PRESTO) + " trailing")]
    assert "neither SQL nor valid JSON" in message(full.get(f"{VIEWS}/plain"), 403)


def test_no_write_stores_an_owner(lake, full):
    presto = version(json.dumps(PRESTO))
    ok(full.post(VIEWS, {"name": "new", "schema": SCHEMA, "properties": OWNED, "view-version": presto}))
    updates = [{"action": "set-properties", "updates": OWNED}, {"action": "add-view-version", "view-version": presto}]
    ok(full.post(f"{VIEWS}/plain", {"updates": updates}))
    creation, commit = lake.catalog.writes()
    assert creation.json["properties"] == commit.json["updates"][0]["updates"] == {"comment": "kept"}
    assert b"hr" not in creation.body + commit.body


@pytest.mark.parametrize(
    ("update", "is_removed"),
    [
        ({"action": "add-view-version", "view-version": version()}, True),
        ({"action": "set-current-view-version", "view-version-id": 1}, True),
        ({"action": "set-properties", "updates": {"comment": "new"}}, False),
    ],
)
def test_a_change_of_sql_removes_the_stored_owner(lake, full, update, is_removed):
    ok(full.post(f"{VIEWS}/plain", {"updates": [update]}))
    removal = {"action": "remove-properties", "removals": ["trino.run-as-owner", "view_owner"]}
    assert lake.catalog.writes()[0].json["updates"] == [update, *[removal] * is_removed]


@pytest.mark.parametrize("name", ["masked", "filtered", "tagged", "hidden", "masked__dbt_tmp"])
def test_a_restriction_on_a_view_refuses_it_to_those_whom_it_would_restrict(lake, full, restricted, name):
    policy_name = "on_" + name.removesuffix("__dbt_tmp")
    assert f"{policy_name} cannot be enforced on a view" in message(restricted.get(f"{VIEWS}/{name}"), 403)
    record = lake.audit(event="LoadView")[-1]
    assert record["outcome"] == "denied"
    assert [(each["policyName"], each["applied"]) for each in record["policies_referenced"]] == [(policy_name, True)]
    assert policy_name in message(restricted.post(f"{VIEWS}/{name}", {"updates": []}), 403)
    ok(full.get(f"{VIEWS}/{name}"))


@pytest.mark.parametrize("location", ["/", "", "s3://elsewhere"])
def test_moving_a_view_needs_locate(lake, full, location):
    commit = {"updates": [{"action": "set-location", "location": location}]}
    assert "privilege locate" in message(full.post(f"{VIEWS}/plain", commit), 403)
    assert lake.catalog.writes() == []


def test_a_rename_cannot_shed_it(full):
    body = {"source": identifier("demo.masked"), "destination": identifier("demo.other")}
    assert "would lose the policy on_masked" in message(full.post("views/rename", body), 403)


def test_only_views_that_load_are_listed(full, restricted):
    assert [each["name"] for each in ok(full.get(VIEWS))["identifiers"]] == NAMES
    listed = [each["name"] for each in ok(restricted.get(VIEWS))["identifiers"]]
    assert listed == ["plain", "tried", "glob_1"]
    for name in listed:
        ok(restricted.get(f"{VIEWS}/{name}"))


def test_a_shadow_restriction_says_that_it_would_refuse(lake, restricted):
    ok(restricted.get(f"{VIEWS}/tried"))
    record = lake.audit(event="LoadView")[-1]
    assert (record["outcome"], record["shadow_outcome"]) == ("allowed", "denied")


def test_a_restricted_table_is_no_view_and_one_call_tells_that(lake, restricted):
    restricted.load("demo.user_info")
    lake.catalog.calls.clear()
    assert "View does not exist" in message(restricted.get(f"{VIEWS}/user_info"), 404)
    assert len(lake.catalog.calls) == 1
