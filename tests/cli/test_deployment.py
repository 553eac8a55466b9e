import json
import signal

import pytest
import yaml

from tests.support.audit_trail import CHAIN_KEY
from tests.support.deployment import eventually
from tests.support.story import RESTRICTED, story_policies

ANA = ("demo.user_info", "--user", "ana", "--role", RESTRICTED)
COMMANDS = [("explain", *ANA), ("preview", *ANA), ("warm", *ANA), ("purge", "demo.user_info")]


def test_each_command_joins_the_chain_of_a_running_proxy(configure, seeded):
    sinks = [{"plugin": "file", "directory": "audit", "chain_key": CHAIN_KEY}]
    with configure(story_policies(), {"audit": sinks}) as setup:
        for command in COMMANDS:
            setup.json(*command)
            setup.http("rae", RESTRICTED).load("demo.regions")
    assert setup.json("audit", "verify")["records"] == 10
    explain, preview, warm, purge = setup.audit(identity_source="command line", phase="result", status=200)
    uuid = str(seeded.sql.load_table("demo.user_info").metadata.table_uuid)
    for record, event in ((explain, "Explain"), (preview, "Preview"), (warm, "Warm")):
        assert record["additional_properties"]["irc_event_type"] == event
        assert (record["user_name"], record["actor"][:3], record["outcome"]) == ("ana", "os:", "restricted")
        assert record["direct_objects_accessed"][0]["objectId"] == uuid
        assert [(each["policyName"], each["applied"]) for each in record["policies_referenced"]] == [
            ("mask_email", True)
        ]
    assert [each["columnName"] for each in preview["direct_objects_accessed"][0]["columns"]] == ["id", "name", "email"]
    assert (purge["user_name"], purge["objects_modified"][0]["objectId"]) == (explain["actor"], uuid)
    assert "Purge" in setup.cli("audit", "query", "--table", "demo.user_info").stdout


def test_a_refused_command_is_recorded(configure):
    setup = configure(story_policies())
    for command in ("preview", "warm"):
        setup.json(command, "demo.regions", "--user", "ana", status=1)
    setup.json("purge", "demo.absent", status=1)
    found = [(record["outcome"], record["status"]) for record in setup.audit()]
    assert found == [("denied", 403), ("denied", 403), ("error", 403)]


def test_a_sink_on_standard_output_leaves_that_to_the_result(configure):
    done = configure(story_policies(), {"audit": [{"plugin": "stdout"}]}).run("preview", *ANA, "--json")
    assert len(json.loads(done.stdout)["rows"]) == 3
    assert json.loads(done.stderr)["additional_properties"]["irc_event_type"] == "Preview"


def test_the_iceberg_sink_has_the_record_when_the_command_ends(configure, seeded):
    setup = configure(story_policies(), {"audit": [{"plugin": "iceberg", "table": "trail.commands", "spool": "spool"}]})
    setup.json("preview", *ANA)
    assert seeded.sql.load_table("trail.commands").scan().to_arrow()["user_name"].to_pylist() == ["ana"]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_only_explain_goes_on_without_its_record(configure, command):
    setup = configure(story_policies(), files={"audit": "not a directory"})
    result = setup.cli(*command)
    assert "cannot hold the audit trail" in result.stderr
    assert (result.exit_code, bool(result.stdout)) == ((0, True) if command[0] == "explain" else (2, False))


def test_explain_preview_and_doctor_say_when_the_proxy_has_another_revision(configure):
    def remarks():
        asked = [
            setup.json(name, "demo.regions", "--user", "ana", "--role", RESTRICTED) for name in ("explain", "preview")
        ]
        (found,) = (
            each for each in setup.json("doctor", status=status)["findings"] if each["subject"] == "policy revision"
        )
        return [any("enforces policy revision" in note for note in each["notes"]) for each in asked], found["severity"]

    setup, status = configure(story_policies()), 1
    assert remarks() == ([False, False], "note")
    with setup:
        status = 0
        assert remarks() == ([False, False], "ok")
        (setup.directory / "policies.yaml").write_text(yaml.safe_dump(story_policies() | {"row_filters": {}}))
        eventually(lambda: setup.metric("iceveil_policy_stale"))
        assert remarks() == ([True, True], "warning")
        setup.process.send_signal(signal.SIGHUP)
        eventually(lambda: not setup.metric("iceveil_policy_stale"))
        assert remarks() == ([False, False], "ok")
