import json
import shutil

import pytest

from iceveil.api import ConfigError
from iceveil_plugins.audit.commands import audit
from iceveil_plugins.audit.trail import Signer, encode_head, read_head
from tests.support.audit_trail import CHAIN_KEY, stored_records, trail_files, write_trail
from tests.support.plugin_commands import run_command

OPTIONS = {"chain_key": CHAIN_KEY, "max_file_size": 1800}


@pytest.fixture
async def trail(tmp_path):
    """Nine records in three files, from two runs."""
    await write_trail(tmp_path / "audit", range(1, 5), **OPTIONS)
    await write_trail(tmp_path / "audit", range(5, 10), **OPTIONS)
    assert [path.read_bytes().count(b"\n") for path in trail_files(tmp_path / "audit")] == [3, 3, 3]
    return tmp_path / "audit"


def verify(directory, *arguments, chain_key=CHAIN_KEY):
    return run_command(audit, {"file": {"directory": directory, "chain_key": chain_key}}, "verify", *arguments)


def change(directory, index, edit):
    path = trail_files(directory)[index]
    lines = edit(path.read_bytes().splitlines(keepends=True))
    path.unlink() if lines is None else path.write_bytes(b"".join(lines))


def test_a_whole_trail_passes(trail):
    assert "The trail is whole. Records: 9. Files: 3." in verify(trail).stdout
    result = verify(trail, "--json")
    assert (result.exit_code, json.loads(result.stdout)["ok"], json.loads(result.stdout)["findings"]) == (0, True, [])


@pytest.mark.parametrize("goes_on", [False, True], ids=["at rest", "written to since"])
@pytest.mark.parametrize(
    ("index", "edit", "finding"),
    [
        (1, lambda a: [a[0], a[1].replace(b"allowed", b"denied"), a[2]], "04.jsonl:2: record 5 was edited"),
        (2, lambda a: [a[0], a[1], a[2].replace(b"200", b"403", 1)], "record 9 was edited"),
        (1, lambda a: [a[0], a[2]], "04.jsonl:2: record 5 is missing"),
        (1, lambda a: [a[1], a[0], a[2]], "record 4 is out of order"),
        (1, lambda a: [*a, a[2]], "record 6 is out of order or repeated"),
        (2, lambda a: [*a, b"{}\n"], "07.jsonl:4: is not a whole audit record"),
        (0, lambda a: a[1:], "record 1 is missing"),
        (0, lambda a: a[:2], "record 3 is missing"),
        (2, lambda a: a[:2], "record 9 is missing"),
        (2, lambda a: [a[0], a[1], a[2][:-9]], "record 9 is missing"),
        (0, lambda a: None, "records 1 to 3 are missing"),
        (1, lambda a: None, "records 4 to 6 are missing"),
        (2, lambda a: None, "records 7 to 9 are missing"),
    ],
)
async def test_tampering_is_found_and_placed(trail, index, edit, finding, goes_on):
    change(trail, index, edit)
    if goes_on:
        await write_trail(trail, [10], **OPTIONS)
    result = verify(trail)
    assert result.exit_code == 1
    assert finding in result.stdout


async def test_removing_the_head_along_with_the_last_records_leaves_a_trace(trail):
    change(trail, 2, lambda _: None)
    (trail / "head.json").unlink()
    assert "head.json: is missing" in verify(trail).stdout
    await write_trail(trail, [10], **OPTIONS)
    assert "head.json: was lost after record 6" in verify(trail).stdout


def test_the_head_cannot_be_edited_to_excuse_a_removal(trail):
    change(trail, 0, lambda _: None)
    head = trail / "head.json"
    head.write_bytes(head.read_bytes().replace(b'"first_seq":1', b'"first_seq":4'))
    assert verify(trail).exit_code == 1


async def test_a_record_from_another_trail_with_the_same_key_does_not_fit(trail, tmp_path):
    await write_trail(tmp_path / "other", range(1, 10), **OPTIONS)
    shutil.copy(trail_files(tmp_path / "other")[1], trail)
    assert "record 4 does not follow" in verify(trail).stdout


async def test_a_chain_made_without_the_key_is_not_accepted(tmp_path):
    await write_trail(tmp_path, range(3))
    assert "There is no `chain_key`" in verify(tmp_path, chain_key=[]).stdout
    result = verify(tmp_path)
    assert (result.exit_code, "another `chain_key`" in result.stdout) == (1, True)


async def test_the_key_can_be_rotated(trail):
    await write_trail(trail, [10], chain_key=["n" * 32, CHAIN_KEY])
    assert verify(trail, chain_key=["n" * 32, CHAIN_KEY]).exit_code == 0
    assert verify(trail).exit_code == 1


async def test_an_anchor_finds_a_trail_that_was_put_back_to_an_earlier_state(trail, tmp_path):
    earlier = shutil.copytree(trail, tmp_path / "earlier")
    await write_trail(trail, ["secret"], **OPTIONS)
    anchor = json.loads(verify(trail, "--json").stdout)["anchor"]
    assert (verify(trail, "--anchor", anchor).exit_code, verify(earlier).exit_code) == (0, 0)
    assert "record 10 is missing from the end" in verify(earlier, "--anchor", anchor).stdout
    await write_trail(earlier, ["cover"], **OPTIONS)
    assert "record 10 is not the one" in verify(earlier, "--anchor", anchor).stdout


def test_an_anchor_is_not_passed_over_because_the_head_says_that_it_expired(trail):
    anchor = f"2:{stored_records(trail)[1]['chain']['hash']}"
    signer = Signer([CHAIN_KEY])
    (trail / "head.json").write_bytes(encode_head(read_head(trail, signer)._replace(first_seq=4), signer))
    assert verify(trail, "--anchor", anchor).exit_code == 0
    trail_files(trail)[0].unlink()
    assert verify(trail).exit_code == 0
    result = verify(trail, "--anchor", anchor)
    assert (result.exit_code, "record 2 has expired, so that anchor proves nothing" in result.stdout) == (1, True)


def test_no_trail_is_not_a_whole_trail(tmp_path):
    assert verify(tmp_path).exit_code == 1
    with pytest.raises(ConfigError, match="`iceveil serve` creates it"):
        verify(tmp_path / "absent")
