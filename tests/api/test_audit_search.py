"""The rule for who saw a column, on records as each release wrote them."""

import json
import shutil
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import pytest

from iceveil.api import AuditQuery, column_readers, total_records
from iceveil_plugins.audit.commands import audit
from tests.support.audit_trail import CHAIN_KEY, make_record, write_trail
from tests.support.plugin_commands import run_command

IDS = {"id": 1, "email": 2, "mail": 2, "address": 3, "address.zip": 4, "address.city": 5}
ALL = ["id", "email", "address"]


def request(event, columns=(), *, masks=(), hides=(), table="demo.users", uuid=None, **fields):
    """`columns` are names, or for chunks that were sent, whether each was masked."""
    listed = [{"columnId": IDS[name], "columnName": name} for name in columns]
    if isinstance(columns, dict):
        listed = [each | {"masked": columns[each["columnName"]]} for each in listed]
    policies = [
        {"objectName": table, "columnId": IDS[name], "columnName": name, "policyKind": kind}
        | {"policyName": "p", "applied": True}
        for kind, names in (("MASKING_POLICY", masks), ("HIDDEN_COLUMN", hides))
        for name in names
    ]
    objects = [{"objectDomain": "TABLE", "objectName": table, "objectId": uuid or table, "columns": listed}]
    usual = {
        "user_name": "ana",
        "identity_source": "jwt",
        "outcome": "restricted" if policies else "allowed",
        "objects_modified" if event in ("CreateTable", "RenameTable") else "direct_objects_accessed": objects,
        "policies_referenced": policies,
        "additional_properties": {"irc_event_type": event},
    }
    return json.loads(make_record(1, **usual | fields).to_json())


def served(columns, **fields):
    return request("ServeFiles", columns, **{"status": None, "outcome": "restricted"} | fields)


def readers(records, column, **conditions):
    return column_readers(partial(total_records, records), AuditQuery(column=column, **conditions))


def saw(records, column):
    rows = readers([request("LoadTable", ALL, user_name="other"), *records], column).rows
    return {row["user"]: row["saw"] for row in rows}.get("ana")


MASKED_LOAD = request("LoadTable", ALL, masks=["email"])
CASES = {
    "sent in clear": ([request("LoadTable", ALL), served({"email": False})], "clear"),
    "sent masked": ([MASKED_LOAD, served({"email": True})], "masked"),
    "sent both ways": ([served({"email": True}), served({"email": False})], "clear"),
    "sent masked, and loaded in clear too": ([served({"email": True}), request("LoadTable", ALL)], "possible"),
    "only loaded": ([request("LoadTable", ALL)], "possible"),
    "not modified": ([request("LoadTable", ALL, status=304)], "possible"),
    "sent other columns": ([request("LoadTable", ALL, masks=["id"]), served({"id": True})], "possible"),
    "masked, and sent other columns": ([MASKED_LOAD, served({"id": False})], None),
    "planned": ([request("PlanTableScan", ["email"], masks=["id"])], "possible"),
    "planned other columns": ([request("PlanTableScan", ["id"], masks=["id"])], None),
    "keys to storage": ([request("LoadCredentials")], "possible"),
    "keys, but masked": ([request("LoadCredentials", masks=["email"])], None),
    "keys, but hidden": ([request("LoadCredentials", hides=["email"])], None),
    "keys to another table": ([request("LoadCredentials", table="demo.other")], None),
    "created the table": ([request("CreateTable")], "possible"),
    "hidden": ([request("LoadTable", ["id", "address"], hides=["email"]), served({"id": False})], None),
    "loaded before the column was added": ([request("LoadTable", ["id"])], None),
    "sent under its former name": ([served({"mail": False})], "clear"),
    "denied": ([request("LoadTable", ALL, outcome="denied", status=403)], None),
    "not found": ([request("LoadTable", ALL, status=404)], None),
    "5483b06's bytes, exempt": ([served([], outcome="allowed")], "possible"),
    "5483b06's bytes, restricted": ([served([])], None),
    "explain": ([request("Explain", identity_source="command line", actor="os:eve")], None),
    "preview": ([request("Preview", ALL, identity_source="command line", actor="os:eve")], None),
    "View as": ([request("ConsoleViewAs", ALL, identity_source="console", actor="eve")], None),
    "markings show": ([request("PluginAction")], None),
    "metrics": ([request("ReportMetrics"), request("TableExists")], None),
}


@pytest.mark.parametrize("case", CASES)
def test_what_a_user_saw(case):
    records, expected = CASES[case]
    assert saw(records, "EMAIL") == expected


@pytest.mark.parametrize(
    ("record", "address", "zip_code"),
    [
        (request("LoadTable", ALL, masks=["address.zip"]), "possible", None),
        (request("LoadTable", ALL, hides=["address.zip"]), "possible", None),
        (request("LoadTable", ALL, masks=["address"]), None, None),
        (request("LoadTable", ALL, masks=["address.city"]), "possible", "possible"),
        (served({"address.zip": True, "address.city": False}), "clear", "masked"),
        (served({"address.city": True}), "masked", None),
    ],
)
def test_a_struct_and_its_fields(record, address, zip_code):
    assert (saw([record], "address"), saw([record], "address.zip")) == (address, zip_code)


@pytest.mark.parametrize(("minutes", "is_short"), [(-600, True), (1, False), (600, False)])
def test_a_period_that_begins_before_the_trail_is_said_to(minutes, is_short):
    since = datetime.fromisoformat(MASKED_LOAD["query_start_time"]) + timedelta(minutes=minutes)
    notes = readers([MASKED_LOAD], "email", since=since).notes
    assert any("The trail has no record before" in each for each in notes) == is_short


def test_those_who_get_no_row_are_named_in_notes():
    found = readers([MASKED_LOAD, *CASES["preview"][0], *CASES["View as"][0], *CASES["explain"][0]], "email")
    assert (found.rows, [note.rpartition(": ")[2] for note in found.notes]) == ([], ["ana.", "eve, os:eve."])
    assert "No record of the period names a column emial" in readers([MASKED_LOAD], "emial").notes[0]


@pytest.mark.parametrize("condition", [{"policy": "p"}, {"event": "LoadTable"}, {"outcome": "restricted"}])
def test_a_condition_chooses_users_and_hides_nothing_that_they_saw(condition):
    sent = [served({"email": False}, outcome="allowed", user_name=user) for user in ("ana", "bob")]
    rows = readers([MASKED_LOAD, *sent], "email", **condition).rows
    assert [(row["user"], row["saw"]) for row in rows] == [("ana", "clear")]


def test_only_the_tables_asked_about_count():
    records = [served({"email": True}), served({"email": False}, table="demo.other")]
    assert [readers(records, "email", table=table).rows[0]["saw"] for table in ("demo.users", "demo.*")] == [
        "masked",
        "clear",
    ]


@pytest.mark.parametrize(
    "condition", [{}, {"policy": "p"}, {"user": "ana"}, {"until": datetime(2026, 2, 1, tzinfo=UTC)}]
)
def test_a_table_is_followed_through_a_rename(condition):
    january = {"query_start_time": "2026-01-05T10:00:00.000Z"}
    records = [
        request("LoadTable", ALL, masks=["id"], **january),
        served({"email": False}, **january),
        served({"email": False}, table="demo.other", user_name="bob", **january),
        served({"email": False}, user_name="cat", warehouse="elsewhere", **january),
        request("RenameTable", table="crm.people", uuid="demo.users", user_name="admin"),
    ]
    found = readers(records, "email", table="crm.people", **condition)
    assert [(row["user"], row["saw"]) for row in found.rows] == [("ana", "clear")]
    assert found.notes == ["A renamed table's reads count under its other names too: demo.users."]


async def test_the_evidence_for_a_renamed_table_is_found_under_its_new_name(tmp_path):
    january = {"query_start_time": "2026-01-05T10:00:00.000Z"}
    records = [
        served({"email": False}, **january) | {"query_id": "wanted"},
        served({"id": False}, **january),
        served({"email": False}, uuid="a table that took the old name", **january),
        request("RenameTable", table="crm.people", uuid="demo.users", user_name="admin"),
    ]
    await write_trail(tmp_path, [make_record(**each) for each in records])
    question = ("query", "--json", "--table", "crm.people", "--column", "email", "--until", "2026-02-01")

    def ask(*more):
        return json.loads(run_command(audit, {"file": {"directory": tmp_path}}, *question, *more).stdout)

    assert [each["query_id"] for each in ask("--user", "ana")] == ["wanted"]
    assert [each["table"] for each in ask("--by", "table")] == ["demo.users"]
    assert ask("--column", "address") == []


def test_a_user_is_also_the_service_that_acted_for_others():
    records = [
        served({"email": False}, user_name=user, actor=actor) for user, actor in (("ana", "trino"), ("bob", None))
    ]
    assert [row["user"] for row in readers(records, "email", user="trino").rows] == ["ana"]


def test_a_trail_of_5107bea(tmp_path):
    trail = shutil.copytree(Path(__file__).parents[1] / "fixtures/5107bea/audit", tmp_path / "audit")

    def ask(table, column):
        arguments = ("query", "--json", "--by", "user", "--table", table, "--column", column)
        result = run_command(audit, {"file": {"directory": trail, "chain_key": CHAIN_KEY}}, *arguments)
        return {row["user"]: row["saw"] for row in json.loads(result.stdout)}, result.stderr

    assert ask("raw.orders", "totals") == ({"ana": "possible"}, "")
    assert ask("marts.stopped", "id") == ({"ana": "possible", "carla": "possible"}, "")
    rows, notes = ask("raw.orders", "id")
    assert (rows, "only masked" in notes, "ana" in notes) == ({}, True, True)
