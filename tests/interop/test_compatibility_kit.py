"""Iceberg's REST compatibility kit must not be able to tell the proxy from the catalog."""

import pytest

from tests.interop.lake import Upstream, proxy_for
from tests.interop.policies import EXEMPT
from tests.interop.stack.compatibility_kit import run_kit
from tests.interop.stack.iceberg_rest import iceberg_rest_server

ADMINISTRATOR = {"grants": [{"roles": [EXEMPT], "tables": ["**"], "privileges": ["write", "manage", "locate"]}]}


@pytest.mark.full
def test_kit_has_the_same_results_through_the_proxy(minio, tmp_path):
    def catalog(name):
        # One of the kit's tests moves a metadata file, which it can do only on disk.
        return iceberg_rest_server(
            tmp_path / name, f"file:{tmp_path}/{name}/warehouse", minio, {"jdbc.strict-mode": "true"}
        )

    with catalog("direct") as uri:
        direct = run_kit(tmp_path / "direct-kit", {"uri": uri})
    with (
        catalog("proxied") as uri,
        proxy_for(Upstream(uri, minio, settings={"warehouse": "rck_warehouse"}), tmp_path, ADMINISTRATOR) as lake,
    ):
        proxied = run_kit(tmp_path / "proxied-kit", {"uri": lake.uri, "token": lake.token(EXEMPT)})

    assert list(direct.values()).count("passed") > 140
    assert proxied.keys() == direct.keys()
    assert {name: outcome for name, outcome in proxied.items() if outcome != direct[name]} == {}
