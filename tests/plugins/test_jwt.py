import base64
import hmac
import json
import time

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from iceveil.api import ConfigError, Credential, Unauthenticated
from iceveil.testing import started
from iceveil_plugins import oidc
from iceveil_plugins.jwt import JwtIdentity
from tests.support.issuer import Issuer, SigningKey


@pytest.fixture
def issuer(monkeypatch):
    monkeypatch.setattr(oidc, "FETCH_GAP", 0)
    with Issuer() as issuer:
        yield issuer


def entry(of, **options):
    return started(JwtIdentity, {"issuer": of.url, "audience": "iceveil"} | options)


async def identify(of, token, **options):
    async with entry(of, **options) as plugin:
        return await plugin.identify(Credential(secret=token))


def encode(raw):
    return base64.urlsafe_b64encode(raw).rstrip(b"=").decode()


@pytest.mark.parametrize("algorithm", ["RS256", "PS384", "ES256", "ES384", "EdDSA"])
async def test_a_signed_token_names_its_user_and_is_kept_for_the_catalog(algorithm):
    with Issuer(algorithm) as issuer:
        expiry = int(time.time()) + 60
        token = issuer.token("ana", roles=["HR"], exp=expiry)
        caller = await identify(issuer, token)
    assert (caller.user, caller.roles, caller.expires_at, caller.catalog_token) == ("ana", {"HR"}, expiry, token)
    assert not caller.registered
    assert not caller.role_bound


async def test_claims_are_found_by_path_and_by_names_that_hold_dots(issuer):
    claims = {
        "realm_access": {"roles": ["A"]},
        "groups": "B C",
        "https://example.com/roles": ["D"],
        "https://sts.example.com/": {"tags": {"dept": "SALES"}},
        "a.b": {"c": [7, True]},
        "email": "ana@example.com",
    }
    mapping = {
        "user": "email",
        "roles": ["realm_access.roles", "groups", "https://example.com/roles", "absent.roles"],
        "tags": {"dept": "https://sts.example.com/.tags.dept", "quoted": '"a.b".c', "none": "absent"},
    }
    caller = await identify(issuer, issuer.token(**claims), claims=mapping)
    assert (caller.user, caller.roles) == ("ana@example.com", {"A", "B C", "D"})
    assert caller.tags == {"dept": ("SALES",), "quoted": ("7", "true")}


@pytest.mark.parametrize(
    ("claims", "cause"),
    [
        ({"lifetime": -60}, "expired"),
        ({"exp": None}, "no expiry"),
        ({"exp": "99999999999"}, "`exp` is not a time"),
        ({"exp": float("inf")}, "`exp` is not a time"),
        ({"exp": float("nan")}, "`exp` is not a time"),
        ({"nbf": time.time() + 3000}, "not valid yet"),
        ({"sub": None}, "`sub`"),
        ({"sub": ""}, "`sub`"),
        ({"sub": ["ana", "bo"]}, "`sub`"),
        ({"sub": "ana\n"}, "plain text"),
        ({"sub": "\ud800"}, "plain text"),
        ({"roles": {"HR": True}}, "`roles`"),
        ({"_claim_names": {"roles": "src1"}}, "left the claim `roles` out"),
    ],
)
async def test_a_bad_token_is_refused_with_its_cause(issuer, claims, cause):
    with pytest.raises(Unauthenticated, match=cause):
        await identify(issuer, issuer.token(**claims))


async def test_a_clock_that_is_a_little_off_is_forgiven(issuer):
    assert await identify(issuer, issuer.token(nbf=time.time() + 5))


async def test_a_signature_by_another_key_is_refused(issuer):
    other = SigningKey()
    other.id = issuer.keys[0].id
    with pytest.raises(Unauthenticated, match="signature"):
        await identify(issuer, issuer.token(key=other))


async def test_changed_claims_are_refused(issuer):
    header, _, signature = issuer.token("ana").split(".")
    with pytest.raises(Unauthenticated, match="signature"):
        await identify(issuer, f"{header}.{issuer.token('root').split('.')[1]}.{signature}")


@pytest.mark.parametrize("algorithm", ["none", "HS256", ["ES256"], None])
async def test_a_token_cannot_choose_to_be_unsigned_or_signed_with_the_public_key(issuer, algorithm):
    signed = f"{encode(json.dumps({'alg': algorithm}).encode())}.{issuer.token().split('.')[1]}"
    signature = hmac.digest(issuer.keys[0].pem, signed.encode(), "sha256") if algorithm == "HS256" else b""
    with pytest.raises(Unauthenticated, match="accepted algorithm"):
        await identify(issuer, f"{signed}.{encode(signature)}")


async def test_algorithms_can_be_narrowed(issuer):
    with pytest.raises(Unauthenticated, match=r"\(RS256\)"):
        await identify(issuer, issuer.token(), algorithms=["RS256"])


async def test_what_is_meant_for_another_entry_is_passed_over_without_a_fetch(issuer):
    nested = f"e30.{encode(b'[' * 5000)}."
    others = [issuer.token(**claims) for claims in ({"iss": "other"}, {"iss": [1]}, {"aud": None}, {"aud": [{}]})]
    async with entry(issuer) as plugin:
        for text in ["", "opaque", "a.b.c", "é.\udcff.c", "e30.W10.", nested, *others]:
            assert await plugin.identify(Credential(secret=text)) is None
    assert issuer.requests == []


async def test_entries_with_one_issuer_each_take_their_own_audience(issuer):
    token = issuer.token(aud=["account", "bi"])
    assert await identify(issuer, token) is None
    assert await identify(issuer, token, audience=["etl", "bi"])


async def test_an_empty_audience_takes_only_tokens_that_have_none(issuer):
    assert await identify(issuer, issuer.token(aud=None), audience=[])
    assert await identify(issuer, issuer.token(), audience=[]) is None


async def test_a_workload_login_is_left_to_the_workload_entry(issuer):
    token = issuer.token()
    async with entry(issuer) as plugin:
        assert await plugin.identify(Credential(secret=token, is_login=True))
        headers = {"x-iceveil-workload-identity-provider": "OIDC"}
        assert await plugin.identify(Credential(secret=token, is_login=True, headers=headers)) is None


async def test_a_remembered_token_still_expires(issuer, monkeypatch):
    credential = Credential(secret=issuer.token(lifetime=60))
    async with entry(issuer) as plugin:
        assert await plugin.identify(credential) is await plugin.identify(credential)
        later = time.time() + 75
        monkeypatch.setattr(time, "time", lambda: later)
        with pytest.raises(Unauthenticated, match="expired"):
            await plugin.identify(credential)


@pytest.mark.parametrize("form", ["pem", "jwks"])
async def test_keys_can_come_from_a_file(issuer, tmp_path, form):
    issuer.rotate()
    pem, jwks = b"".join(key.pem for key in issuer.keys), json.dumps(issuer.document("/keys")).encode()
    (tmp_path / "keys").write_bytes(pem if form == "pem" else jwks)
    for key in issuer.keys:
        token = issuer.token(key=key, iss="polaris")
        assert await identify(issuer, token, issuer="polaris", public_key_file=str(tmp_path / "keys"))
    assert issuer.requests == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read"),
        (b"hunter2", "no public key"),
        (b'{"keys": [{"kty": "oct", "k": "c2VjcmV0"}]}', "no public key"),
        (b"-----BEGIN PUBLIC KEY-----\nAAAA\n-----END PUBLIC KEY-----", "damaged public key"),
        (SigningKey().private.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()), "private key"),
    ],
    ids=["missing", "text", "shared secret", "damaged", "private"],
)
async def test_a_useless_key_file_is_a_configuration_error(issuer, tmp_path, content, cause):
    if content:
        (tmp_path / "key").write_bytes(content)
    with pytest.raises(ConfigError, match=cause):
        await identify(issuer, "", public_key_file=str(tmp_path / "key"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"algorithms": ["HS256"]}, "algorithms"),
        ({"issuer": "polaris"}, "needs `jwks_url` or `public_key_file`"),
        ({"jwks_url": "http://127.0.0.1/keys", "public_key_file": "key.pem"}, "not both"),
        ({"leeway": "1h"}, "leeway"),
        ({"claims": {"roles": "a..b"}}, "claims.roles"),
    ],
)
async def test_bad_options_are_named(issuer, options, cause):
    with pytest.raises(ConfigError, match=cause):
        await identify(issuer, "", **options)


@pytest.mark.parametrize(
    ("claims", "path"),
    [
        ({"hasgroups": True}, "groups"),
        ({"hasgroups": "true", "groups": ["some"]}, "groups"),
        ({"groups:src1": "https://graph.example.com"}, "groups"),
        ({"_claim_names": {"groups": "src1"}, "groups": []}, "groups"),
        ({"_claim_names": {"realm_access": "src1"}}, "realm_access.roles"),
        ({"hasgroups": True}, "roles"),
    ],
)
async def test_a_token_that_says_its_groups_are_elsewhere_is_refused(issuer, claims, path):
    for mapping in ({"roles": path}, {"roles": [], "tags": {"tag": path}}):
        with pytest.raises(Unauthenticated, match=f"left the claim `{path}` out"):
            await identify(issuer, issuer.token(**claims), claims=mapping)


async def test_groups_that_nothing_reads_may_be_elsewhere(issuer):
    assert (await identify(issuer, issuer.token(hasgroups=True, roles=["HR"]))).roles == {"HR"}


@pytest.mark.parametrize("claims", [{"typ": "ID"}, {"typ": "ID", "scope": "x", "roles": []}, {"tokenName": "id_token"}])
async def test_an_id_token_is_refused_unless_the_entry_accepts_them_or_reads_no_roles(issuer, claims):
    with pytest.raises(Unauthenticated, match="ID token"):
        await identify(issuer, issuer.token(**claims))
    assert await identify(issuer, issuer.token(**claims), accept_id_tokens=True)
    assert await identify(issuer, issuer.token(**claims), claims={"roles": []})


@pytest.mark.parametrize("claims", [{"at_hash": "x"}, {"nonce": "n", "c_hash": "x"}, {"token_use": "id"}])
async def test_an_issuer_with_only_id_tokens_needs_no_setting_where_no_role_is_missing(issuer, claims):
    assert (await identify(issuer, issuer.token(**claims))).roles == set()
    by_groups = {"claims": {"roles": "groups"}}
    assert (await identify(issuer, issuer.token(groups=["HR"], **claims), **by_groups)).roles == {"HR"}
    with pytest.raises(Unauthenticated, match="ID token"):
        await identify(issuer, issuer.token(**claims), **by_groups)
    assert await identify(issuer, issuer.token(**claims), accept_id_tokens=True, **by_groups)


@pytest.mark.parametrize("claims", [{"typ": "Refresh"}, {"typ": "Offline"}, {"typ": "Logout"}, {"events": {"e": {}}}])
async def test_a_refresh_or_logout_token_is_never_a_login(issuer, claims):
    with pytest.raises(Unauthenticated, match="send an access token"):
        await identify(issuer, issuer.token(**claims), accept_id_tokens=True)


@pytest.mark.parametrize("claims", [{"typ": "Bearer"}, {"token_use": "access", "scope": "x"}, {"scp": "read"}])
async def test_an_access_token_may_have_a_nonce(issuer, claims):
    assert await identify(issuer, issuer.token(nonce="n", **claims), claims={"roles": "groups"})
