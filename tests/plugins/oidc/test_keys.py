"""Fetching keys from an issuer that demands a login, as Kubernetes does."""

import pytest

from iceveil.api import ConfigError, Credential, Unavailable
from iceveil.testing import started
from iceveil_plugins import oidc
from iceveil_plugins.jwt import JwtIdentity
from tests.support.issuer import Issuer


@pytest.fixture
def issuer(monkeypatch):
    monkeypatch.setattr(oidc, "FETCH_GAP", 0)
    with Issuer() as issuer:
        issuer.bearer_token = "first"
        yield issuer


def entry(of, folder, **options):
    return started(JwtIdentity, {"issuer": of.url, "audience": "iceveil"} | options, directory=folder)


async def test_the_bearer_token_is_read_again_after_its_link_is_replaced(issuer, tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).write_text(f"{name}\n")
    (tmp_path / "token").symlink_to("first")
    async with entry(issuer, tmp_path, bearer_token_file="token") as plugin:
        assert await plugin.identify(Credential(secret=issuer.token()))
        (tmp_path / "token").unlink()
        (tmp_path / "token").symlink_to("second")
        issuer.bearer_token = "second"
        issuer.rotate()
        assert await plugin.identify(Credential(secret=issuer.token()))


async def test_without_one_the_log_names_the_option(issuer, tmp_path, caplog):
    async with entry(issuer, tmp_path) as plugin:
        with pytest.raises(Unavailable):
            await plugin.identify(Credential(secret=issuer.token()))
    assert "status 401; set `bearer_token_file`" in caplog.text


@pytest.mark.parametrize(
    ("option", "content", "cause"),
    [
        ("bearer_token_file", None, "cannot be read"),
        ("bearer_token_file", "", "one token"),
        ("bearer_token_file", "Bearer abc", "one token"),
        ("ca_file", "text", "not a readable PEM file"),
    ],
)
async def test_a_useless_file_is_a_configuration_error(issuer, tmp_path, option, content, cause):
    if content is not None:
        (tmp_path / "file").write_text(content)
    with pytest.raises(ConfigError, match=cause):
        async with entry(issuer, tmp_path, **{option: "file"}):
            pass
