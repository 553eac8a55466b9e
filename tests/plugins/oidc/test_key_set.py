import asyncio
import time
from types import SimpleNamespace

import pytest

from iceveil.api import Credential, Unauthenticated, Unavailable
from iceveil.testing import started
from iceveil_plugins import oidc
from iceveil_plugins.jwt import JwtIdentity
from tests.support.issuer import DISCOVERY_PATH, Issuer, SigningKey


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(ahead=0)
    monkeypatch.setattr(oidc, "monotonic", lambda: time.monotonic() + clock.ahead)
    return clock


@pytest.fixture
def issuer():
    with Issuer() as issuer:
        yield issuer


@pytest.fixture
async def identify(issuer, clock):
    async with started(JwtIdentity, {"issuer": issuer.url, "audience": "iceveil"}) as plugin:
        yield lambda token: plugin.identify(Credential(secret=token))


async def test_keys_are_fetched_on_first_use_and_once(issuer, identify):
    assert issuer.requests == []
    assert all(await asyncio.gather(*(identify(issuer.token(f"user{n}")) for n in range(20))))
    assert await identify(issuer.token("later"))
    assert issuer.requests == [DISCOVERY_PATH, "/keys"]


async def test_a_new_key_works_even_just_after_a_fetch(issuer, identify, clock):
    await identify(issuer.token())
    issuer.rotate()
    clock.ahead = oidc.FETCH_GAP - 0.1
    assert await identify(issuer.token())


async def test_unknown_key_ids_share_one_fetch_that_waits_its_turn(issuer, identify, clock):
    await identify(issuer.token())
    clock.ahead = oidc.FETCH_GAP - 0.5
    attempts = []
    for _ in range(50):
        attempts.append(asyncio.create_task(identify(issuer.token(key=SigningKey()))))
        await asyncio.sleep(0.001)
    assert await identify(issuer.token("not held up"))
    assert {type(result) for result in await asyncio.gather(*attempts, return_exceptions=True)} == {Unauthenticated}
    assert issuer.requests.count("/keys") == 2


@pytest.mark.parametrize("replaced", [True, False])
async def test_a_key_that_left_the_set_stops_working_for_remembered_tokens_too(issuer, identify, clock, replaced):
    token = issuer.token()
    await identify(token)
    issuer.keys = [SigningKey()] if replaced else []
    clock.ahead = oidc.WAIT_AFTER
    with pytest.raises(Unauthenticated, match="signature"):
        async with asyncio.timeout(10):
            await identify(token)


async def test_ageing_keys_are_refreshed_behind_the_request(issuer, identify, clock, monkeypatch):
    monkeypatch.setattr(oidc, "FETCH_GAP", 0)
    token = issuer.token()
    await identify(token)
    issuer.overrides["/keys"] = {"keys": [SigningKey().jwk | {"kid": issuer.keys[0].id}]}
    clock.ahead = oidc.REFRESH_AFTER
    assert await identify(token)
    with pytest.raises(Unauthenticated):
        async with asyncio.timeout(10):
            while await identify(token):
                await asyncio.sleep(0.01)


async def test_an_issuer_that_is_down_is_unavailable_and_not_hammered(issuer, identify, clock):
    issuer.down = True
    for _ in range(10):
        with pytest.raises(Unavailable, match=issuer.url):
            await identify(issuer.token())
    assert len(issuer.requests) == 1
    issuer.down = False
    clock.ahead = oidc.FETCH_GAP
    assert await identify(issuer.token())


async def test_known_keys_outlast_an_outage_but_not_for_ever(issuer, identify, clock):
    token = issuer.token()
    await identify(token)
    issuer.down = True
    clock.ahead = oidc.WAIT_AFTER
    assert await identify(token)
    with pytest.raises(Unavailable):
        await identify(issuer.token(key=SigningKey()))
    clock.ahead = oidc.OUTAGE_GRACE
    with pytest.raises(Unavailable):
        await identify(token)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/keys", b"<html>", "not a JSON object"),
        ("/keys", {"keys": "none"}, "not a JSON Web Key Set"),
        ("/keys", {"keys": [], "padding": "x" * 2**20}, "larger than"),
        (DISCOVERY_PATH, {"issuer": "other"}, "is for the issuer 'other'"),
    ],
    ids=["html", "no list", "huge", "other issuer"],
)
async def test_nonsense_from_the_issuer_is_unavailable_and_logged(issuer, identify, caplog, path, body, cause):
    issuer.overrides[path] = body
    with pytest.raises(Unavailable):
        await identify(issuer.token())
    assert cause in caplog.text


async def test_keys_for_other_purposes_are_passed_over(issuer, identify, clock):
    for_encryption = SigningKey()
    odd = [None, {"kty": "NEW"}, {"kty": "RSA", "n": 1, "e": []}, for_encryption.jwk | {"use": "enc"}]
    issuer.overrides["/keys"] = {"keys": [*odd, issuer.keys[0].jwk]}
    assert await identify(issuer.token())
    clock.ahead = oidc.FETCH_GAP
    with pytest.raises(Unauthenticated):
        await identify(issuer.token(key=for_encryption))
