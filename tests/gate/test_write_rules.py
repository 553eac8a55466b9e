"""The rules that read a write's body, and an S3 request to be signed, without a catalog."""

import json

import pytest

from iceveil.api import BadRequest, Privilege, Table
from iceveil.gate import changes
from iceveil.gate.signing import objects_touched

WRITE, MANAGE, LOCATE = Privilege.WRITE, Privilege.MANAGE, Privilege.LOCATE
MAPPING = "schema.name-mapping.default"
BEFORE = {"location": "s3://lake/t", "table-uuid": "one", "properties": {"write.data.path": "s3://data/t"}}


def schema(number, *names):
    fields = [{"id": index, "name": name, "type": "string"} for index, name in enumerate(names, start=1)]
    return {"schema-id": number, "type": "struct", "fields": fields}


def commit(*updates):
    return {"updates": list(updates)}


def setting(key, value):
    return {"action": "set-properties", "updates": {key: value}}


def snapshot(path):
    return {"action": "add-snapshot", "snapshot": {"manifest-list": path}}


TABLE = Table({"schemas": [schema(0, "a"), schema(1, "a", "b"), schema(2, "a", "c")], "current-schema-id": 2})


@pytest.mark.parametrize(
    ("update", "needed"),
    [
        (snapshot("s3://lake/t/metadata/1.avro"), {WRITE}),
        (snapshot("s3://data/t/1.avro"), {WRITE}),
        (snapshot("s3://extra/1.avro"), {WRITE}),
        (snapshot("s3://lake/t_pii/1.avro"), {WRITE, LOCATE}),
        (snapshot("s3://lake/t/%2E%2E/other/1.avro"), {WRITE, LOCATE}),
        ({"action": "set-statistics", "statistics": {"statistics-path": "s3://lake/u/s"}}, {WRITE, LOCATE}),
        ({"action": "assign-uuid", "uuid": "one"}, {MANAGE}),
        ({"action": "assign-uuid", "uuid": "another"}, {MANAGE, LOCATE}),
        ({"action": "set-location", "location": "s3://lake/t/"}, {MANAGE}),
        ({"action": "set-location", "location": "s3://lake/u"}, {MANAGE, LOCATE}),
        (setting("write.data.path", "s3://data/t"), {MANAGE}),
        (setting("write.data.path", "s3://data/u"), {MANAGE, LOCATE}),
        (setting(MAPPING, "[]"), {WRITE}),
    ],
)
def test_the_privileges_that_an_update_needs(update, needed):
    assert changes.privileges_to_commit(commit(update), BEFORE, ["s3://extra"]) == needed


def test_replacing_a_name_mapping_needs_manage():
    before = BEFORE | {"properties": {MAPPING: "[]"}}
    assert changes.privileges_to_commit(commit(setting(MAPPING, "[]")), before, ()) == {MANAGE}


def test_an_unknown_update_is_refused():
    with pytest.raises(BadRequest, match="does not know the update 'set-owner'"):
        changes.privileges_to_commit(commit({"action": "set-owner"}), BEFORE, ())


def test_choosing_an_older_schema_makes_it_the_current_one():
    chosen = commit({"action": "set-current-schema", "schema-id": 1})
    assert changes.schemas_after(chosen, TABLE) == (TABLE.schemas, schema(1, "a", "b"))


def test_removing_a_schema_does_not_count_on_older_ones_staying():
    _, remaining = changes.schema_removal(commit({"action": "remove-schemas", "schema-ids": [1]}), TABLE)
    assert remaining == [schema(2, "a", "c")]


def test_schemas_are_not_removed_and_added_in_one_commit():
    both = commit({"action": "remove-schemas", "schema-ids": [0]}, {"action": "add-schema", "schema": schema(9, "a")})
    with pytest.raises(BadRequest, match="send them apart"):
        changes.schema_removal(both, TABLE)


@pytest.mark.parametrize(
    ("mapping", "remapped"),
    [
        ([{"field-id": 1, "names": ["a"]}], []),
        ([{"field-id": 2, "names": ["a"]}], ["a"]),
        ([{"field-id": 2, "names": ["unused"]}], []),
        ([{"names": ["a"]}], []),
        ([{"field-id": 2, "names": "a"}], []),
    ],
)
def test_the_columns_that_a_name_mapping_gives_to_another_field(mapping, remapped):
    assert changes.remapped_names(commit(setting(MAPPING, json.dumps(mapping))), TABLE.schemas) == remapped


def test_a_name_mapping_that_is_not_json_is_refused():
    with pytest.raises(BadRequest, match="is not valid JSON"):
        changes.remapped_names(commit(setting(MAPPING, "[{")), TABLE.schemas)


@pytest.mark.parametrize(
    ("method", "target", "more", "touched"),
    [
        ("GET", "t/1.parquet", {}, ["t/1.parquet"]),
        ("GET", "t/1.parquet?acl", {}, []),
        ("GET", "t/1.parquet?versionId=1&versionId=2", {}, []),
        ("GET", "?list-type=2&prefix=t/da", {}, ["t"]),
        ("DELETE", "", {}, []),
        ("PUT", "t/2", {"headers": {"X-Amz-Copy-Source": ["/lake/u/1?versionId=3"]}}, ["t/2", "u/1"]),
        ("POST", "?delete", {"body": "<Delete><Object><Key>t/1</Key></Object></Delete>"}, ["t/1"]),
        ("POST", "?delete", {"body": "<Delete><Key>t/<!-- -->1</Key></Delete>"}, []),
        ("POST", "?delete", {}, []),
    ],
)
def test_the_objects_that_a_request_to_be_signed_touches(method, target, more, touched):
    request = {"method": method, "uri": f"http://127.0.0.1/lake/{target}", "headers": {}} | more
    assert objects_touched(request) == [f"s3://lake/{key}" for key in touched]
