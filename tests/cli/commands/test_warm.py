import pytest

from tests.support.story import FULL, RESTRICTED, story_policies

ANA = ("--user", "ana", "--role", RESTRICTED)


def built(setup):
    return {path: path.read_bytes() for path in (setup.directory / "store").glob("files/*/*")}


def test_warm_builds_past_the_size_limit_with_progress_on_stderr(configure):
    setup = configure(story_policies(), {"store": {"max_copy_size": "1b"}})
    result = setup.cli("warm", "demo.user_info", *ANA)
    assert result.stdout.startswith("The governed files of demo.user_info are ready") and "1/1 files" in result.stderr
    stored = built(setup)
    assert any(b"****@****.***" in content for content in stored.values())
    assert setup.json("warm", "demo.user_info", "--user", "bob", "--role", RESTRICTED)["bytes"] > 0
    assert built(setup) == stored


def test_warm_takes_a_snapshot(configure, seeded):
    setup, current = configure(story_policies()), seeded.sql.load_table("demo.regions").current_snapshot().snapshot_id
    assert "no snapshot 7" in setup.json("warm", "demo.regions", *ANA, "--snapshot", 7, status=1)["error"]
    assert setup.json("warm", "demo.regions", *ANA, "--snapshot", current)["bytes"] > 0


def test_warm_builds_nothing_for_exempt_and_denied_callers(configure):
    setup = configure(story_policies())
    assert setup.json("warm", "demo.regions", "--user", "ana", "--role", FULL)["has_copy"] is False
    assert "No grant" in setup.json("warm", "demo.regions", "--user", "ana", status=1)["error"]
    assert "has no table" in setup.json("warm", "demo.absent", *ANA, status=1)["error"]
    assert built(setup) == {}


def test_purge_erases_one_tables_copies_by_name_or_uuid(configure, seeded):
    setup = configure(story_policies())
    setup.json("warm", "demo.regions", *ANA)
    kept = built(setup)
    setup.json("warm", "demo.user_info", *ANA)
    assert setup.json("purge", "demo.user_info")["bytes"] > 0
    assert built(setup) == kept
    assert "holds no governed file" in setup.cli("purge", "demo.user_info").stdout

    uuid = str(seeded.sql.load_table("demo.regions").metadata.table_uuid)
    seeded.calls.clear()
    setup.json("purge", "--uuid", uuid.upper())
    assert (built(setup), seeded.calls) == ({}, [])


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        ((), 2, "either TABLE or --uuid"),
        (("a.b", "--uuid", "f79c3e09-677c-4bbd-a479-3f349cb785e7"), 2, "either TABLE or --uuid"),
        (("--uuid", "12"), 2, "not a valid UUID"),
        (("demo.dropped",), 1, "give --uuid"),
    ],
)
def test_purge_needs_one_known_table(configure, arguments, status, expected):
    assert expected in configure(story_policies()).json("purge", *arguments, status=status)["error"]
