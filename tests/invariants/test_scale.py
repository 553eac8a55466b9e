"""The default limits lie above large but real use."""

from pyiceberg.expressions import In

from tests.invariants.crawl import planned_rows
from tests.invariants.people import by_manifests, ids_of
from tests.support.deployment import ok, table_path
from tests.support.story import FULL, MASKED, RESTRICTED, column
from tests.support.tables import LocalTable, schema_of


def shelved(lake, folder, ids, **more):
    table = lake.shelf["t"] = LocalTable(folder, schema_of(id="long", email="string", **more))
    for number in ids:
        table.append([{"id": number, "email": "raw@example.com"} | dict.fromkeys(more, number)])
    return table


def test_an_in_list_of_10_000_values_is_planned_and_its_plan_id_still_fits_a_url(default_lake, tmp_path):
    shelved(default_lake, tmp_path, [4, 50_000])
    values, rae = range(0, 20_000, 2), default_lake.http("rae", RESTRICTED)
    client = default_lake.client("rae", RESTRICTED, planning=True)
    assert column(client, "lake.t", "id", row_filter=In("id", set(values))) == [4]
    plan = rae.plan("lake.t", filter={"type": "in", "term": "id", "values": list(values)})
    assert len(plan["plan-id"]) < 1000
    assert ids_of(planned_rows(ok(rae.get(table_path("lake.t", "plan", plan["plan-id"]))))) == [4]


def test_a_table_of_1_000_columns_is_created_and_read_through_either_door(default_lake, tmp_path):
    more = {f"column_{number}": "long" for number in range(998)}
    schema = shelved(default_lake, tmp_path, [7], **more).metadata["schemas"][0]
    rae = default_lake.http("rae", RESTRICTED)
    assert planned_rows(rae.plan("lake.t")) == [{"id": 7, "email": MASKED} | dict.fromkeys(more, 7)]
    assert by_manifests(rae, "lake.t") == [7]
    assert len(default_lake.audit()[-1]["direct_objects_accessed"][0]["columns"]) == 1000
    ok(default_lake.http("fay", FULL).post("namespaces/lake/tables", {"name": "wide", "schema": schema}))


def test_a_table_of_5_000_snapshots_keeps_them_all(default_lake, tmp_path):
    metadata = shelved(default_lake, tmp_path, [0, 1]).metadata
    first, second = metadata["snapshots"]
    earlier = [
        first | {"snapshot-id": 10_000 + n, "parent-snapshot-id": 9_999 + n, "timestamp-ms": n} for n in range(4998)
    ]
    metadata["snapshots"] = [*earlier, first, second]
    rae = default_lake.http("rae", RESTRICTED)
    assert len(rae.load("lake.t")["metadata"]["snapshots"]) == 5000
    assert by_manifests(rae, "lake.t") == ids_of(planned_rows(rae.plan("lake.t"))) == [0, 1]
    assert ids_of(planned_rows(rae.plan("lake.t", snapshot_id=12_345))) == [0]
    assert len(default_lake.http("fay", FULL).load("lake.t")["metadata"]["snapshots"]) == 5000
