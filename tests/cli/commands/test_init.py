import socket
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from iceveil.cli.main import main
from iceveil.runtime.reload import has_end_marker
from tests.support.deployment import Deployment

CATALOGS = {
    "polaris": "/api/catalog",
    "lakekeeper": "/catalog",
    "nessie": "/iceberg",
    "gravitino": ":9001/iceberg",
    "unity": "/unity-catalog/iceberg",
    "glue": "//glue.",
    "s3tables": "//s3tables.",
    "horizon": "/polaris/api/catalog",
    "biglake": "/restcatalog",
}


def run(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_the_starter_passes_check_keeps_its_secret_private_and_is_never_overwritten(tmp_path):
    config = str(tmp_path / "new" / "iceveil.yaml")
    assert run("init", "--config", config).exit_code == 0
    assert run("check", "--offline", "--config", config).exit_code == 0
    assert all(has_end_marker(path.read_bytes()) for path in (tmp_path / "new").glob("*.yaml"))
    secret = tmp_path / "new" / "iceveil.secret"
    assert secret.stat().st_mode & 0o077 == 0
    before = secret.read_text()
    again = run("init", "--config", config)
    assert (again.exit_code, "exists already" in again.stderr, secret.read_text()) == (2, True, before)


@pytest.mark.parametrize("idp", [None, "keycloak", "entra", "okta"])
@pytest.mark.parametrize("catalog", [None, *CATALOGS])
def test_every_catalog_and_identity_provider_passes_check(tmp_path, catalog, idp):
    config = tmp_path / "iceveil.yaml"
    flags = [*(["--catalog", catalog] if catalog else []), *(["--idp", idp] if idp else [])]
    assert run("init", "--config", str(config), *flags).exit_code == 0
    policies = tmp_path / "policies.yaml"
    policies.write_text(policies.read_text().replace("'****@****.***'", "keyed_hash(val)"))
    checked = run("check", "--offline", "--config", str(config))
    assert (checked.exit_code, checked.stdout[:3]) == (0, "OK."), checked.output
    settings = yaml.safe_load(config.read_text())
    assert CATALOGS.get(catalog, ":8182") in settings["upstream"]["uri"]
    assert [entry["plugin"] for entry in settings["identity"]] == ["tokens", "jwt"][: 1 + bool(idp)]
    assert all(path.stat().st_mode & 0o077 == 0 for path in tmp_path.glob("*.secret"))


def test_an_unknown_catalog_gets_the_list_and_writes_nothing(tmp_path):
    result = run("init", "--config", str(tmp_path / "iceveil.yaml"), "--catalog", "hive")
    assert (result.exit_code, "'lakekeeper'" in result.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_serve_names_what_stops_it_without_a_traceback(tmp_path):
    missing = run("serve", "--config", str(tmp_path / "iceveil.yaml"))
    assert (missing.exit_code, "iceveil init" in missing.stderr) == (2, True)
    proxy = Deployment(tmp_path, "http://127.0.0.1:1", "version: 1")
    with socket.create_server(("127.0.0.1", proxy.port)):
        taken = proxy.run("serve")
    assert (taken.returncode, taken.stderr.count("\n")) == (2, 1)
    assert f"listen: cannot listen on 127.0.0.1:{proxy.port}" in taken.stderr


def test_the_example_configurations_end_with_the_marker():
    folder = Path(__file__).parents[3] / "config"
    paths = [path for name in ("iceveil", "policies", "markings") for path in folder.rglob(f"{name}.yaml")]
    charted = yaml.safe_load((folder / "helm" / "example-values.yaml").read_text())["policies"]["files"]
    assert len(paths) == 7 and all(has_end_marker(path.read_bytes()) for path in paths)
    assert has_end_marker(charted["policies.yaml"].encode())
