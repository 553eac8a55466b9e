import json
import subprocess
import sys

import pytest


def test_help_lists_every_command_without_importing_the_data_libraries():
    script = (
        "import sys; from iceveil.cli.main import main; main(['--help'], standalone_mode=False); "
        "print('heavy:', sorted({'polars', 'pyarrow', 'pyiceberg', 'sqlglot'} & set(sys.modules)))"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    listed = [line.split()[0] for line in printed.partition("Commands:")[2].strip().splitlines()]
    assert {"audit", "check", "doctor", "explain", "preview", "purge", "schema", "test", "token", "warm"} < set(listed)
    assert printed.endswith("heavy: []\n")


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("iceveil.cli.commands.serve", {"aiohttp", "polars", "pyarrow"}),
        ("iceveil.steward.background", {"polars", "pyarrow"}),
        ("iceveil.server.worker", {"jinja2"}),
    ],
)
def test_a_process_starts_without_the_libraries_that_it_may_not_need(module, unwanted):
    script = f"import sys, {module}; print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not unwanted & set(printed.split())


@pytest.mark.parametrize(
    "arguments",
    [("check",), ("doctor",), ("purge", "a.b"), ("test", "cases.yaml"), ("explain", "a.b", "--user", "ana")],
)
def test_a_missing_configuration_is_reported_as_json(cli, tmp_path, arguments):
    result = cli(*arguments, "--config", tmp_path / "absent.yaml", "--json")
    assert result.exit_code == 2
    assert [problem["message"] for problem in json.loads(result.stdout)["problems"]] == ["there is no such file"]


def test_bad_usage_is_reported_as_json(cli):
    result = cli("explain", "a.b", "--json")
    assert (result.exit_code, json.loads(result.stdout)) == (2, {"ok": False, "error": "Missing option '--user'."})


def test_a_failure_leaves_stdout_empty_and_its_escapes_as_text(configure):
    result = configure({"\x1b[2Jgrants": []}).cli("check")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "\\x1b[2Jgrants: unknown key" in result.stderr


@pytest.mark.parametrize(
    ("prefix", "user", "role", "warns"),
    [
        ("", "acme", "partner", True),
        ("", "acme", "external", False),
        ("", "ana", "partner", False),
        ("ext:", "bolt", "partner", True),
        ("ext:", "acme", "partner", False),
    ],
)
def test_an_insiders_token_for_a_consumer_comes_with_a_warning(configure, prefix, user, role, warns):
    settings = {
        "identity": [{"plugin": "tokens", "user_prefix": prefix}],
        "listings": {"shop": {"tables": ["demo.regions"], "consumers": ["acme", "ext:bolt"]}},
    }
    result = configure({"version": 1}, settings).cli("token", "create", "--user", user, "--role", role)
    assert (result.exit_code, len(result.stdout.split())) == (0, 1)
    assert ("listing shop, and a consumer needs the role external" in result.stderr) is warns
