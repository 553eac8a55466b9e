from decimal import Decimal
from uuid import UUID

import pytest
from pyiceberg.catalog.rest.scan_planning import ScanTasks

from iceveil.source import list_files, rest_scan_tasks
from tests.support.tables import LocalTable, schema_of

AN_ID = "f79c3e09-677c-4bbd-a479-3f349cb785e7"


def tasks_of(table):
    return rest_scan_tasks(list_files(table.source, None, table.schema))


def test_tasks_share_their_delete_files_and_number_their_rows(tmp_path):
    table = LocalTable(tmp_path, schema_of(id="long"), version=3)
    first, second = table.data_file([{"id": 1}, {"id": 2}]), table.data_file([{"id": 1}])
    table.commit(first, second)
    table.append([{"id": 9}])
    table.commit(table.equality_deletes([{"id": 1}]), table.deletion_vector(first.path, [1]))
    plan = tasks_of(table)
    assert [task.delete_file_references for task in ScanTasks(**plan).file_scan_tasks] == [[0, 1], [1], [1]]
    assert [task["data-file"]["first-row-id"] for task in plan["file-scan-tasks"]] == [0, 2, 3]
    vector, equality = plan["delete-files"]
    assert (vector["file-format"], vector["referenced-data-file"], vector["content-offset"]) == (
        "puffin",
        first.path,
        4,
    )
    assert (equality["content"], equality["equality-ids"]) == ("equality-deletes", [1])


@pytest.mark.parametrize(
    ("kind", "transform", "stored", "expected"),
    [
        ("string", "identity", None, None),
        ("boolean", "identity", True, True),
        ("date", "identity", -1, "1969-12-31"),
        ("time", "identity", 1, "00:00:00.000001"),
        ("timestamptz", "identity", -1, "1969-12-31T23:59:59.999999+00:00"),
        ("timestamp", "day", 19723, "2024-01-01"),
        ("timestamp", "hour", 5, 5),
        ("decimal(9, 8)", "truncate[2]", Decimal("-0.00000002"), "-0.00000002"),
        ("decimal(9, 8)", "bucket[4]", 3, 3),
        ("uuid", "identity", UUID(AN_ID).bytes, AN_ID),
        ("binary", "identity", b"\x00\xff", "00FF"),
    ],
)
def test_partition_values_take_icebergs_json_form(tmp_path, kind, transform, stored, expected):
    table = LocalTable(tmp_path, schema_of(id="long", c=kind), partition_by=[("c", transform)])
    table.append([{"id": 1}], partition=[stored])
    assert tasks_of(table)["file-scan-tasks"][0]["data-file"]["partition"] == [expected]
