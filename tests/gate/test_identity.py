"""What the caller, the log and the audit trail are told of a refused credential."""

import json
import time

import pytest
import requests

from tests.support.deployment import ISSUER, JWT_ENTRY, eventually, message, ok, sign_jwt
from tests.support.issuer import Issuer
from tests.support.lake import story_lake
from tests.support.story import FULL, story_policies

PARTNER = "https://partner.example.com"
AS_WORKLOAD = {"X-Iceveil-Workload-Identity-Provider": "OIDC"}


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    job = {"user": "job", "role": FULL, "type": "OIDC", "issuer": PARTNER, "subject": "etl", "audience": "iceveil"}
    identity = [
        JWT_ENTRY | {"user_prefix": "staff:"},
        {"plugin": "tokens", "file": "tokens.yaml"},
        {"plugin": "workload", "identities": [job | {"public_key_file": "issuer.pem"}]},
    ]
    with story_lake(tmp_path_factory, story_policies(), {"identity": identity, "access_token_ttl": "1s"}) as running:
        yield running


def refuse(proxy, token, headers=None):
    """The message, the log line and the audit record."""
    response = proxy.http("", token=token).get("namespaces", headers=headers)
    told, query_id = message(response, 401), response.headers["X-Iceveil-Query-Id"]
    [logged] = [
        json.loads(line)["message"] for line in proxy.log().splitlines() if query_id in line and "Refused a cr" in line
    ]
    [record] = proxy.audit(query_id=query_id)
    assert token not in f"{told} {logged} {record}"
    return told, logged, record


@pytest.mark.parametrize(
    ("claims", "headers", "cause"),
    [
        ({"aud": "account"}, None, "audience is 'account', and must be 'iceveil'"),
        ({"aud": []}, None, "audience is absent, and must be 'iceveil'"),
        ({"iss": f"{ISSUER}/"}, None, f"issuer '{ISSUER}/' is not trusted"),
        ({"nbf": time.time() + 3000}, None, "not valid yet"),
        ({}, AS_WORKLOAD, "names a workload identity provider"),
        ({"iss": PARTNER, "sub": "etl"}, None, "header X-Iceveil-Workload-Identity-Provider"),
        ({"iss": PARTNER, "sub": "elt"}, AS_WORKLOAD, f"'{PARTNER}', 'elt' and 'iceveil'"),
    ],
)
def test_the_caller_and_the_log_get_the_cause(proxy, claims, headers, cause):
    told, logged, record = refuse(proxy, sign_jwt("ana", **claims), headers)
    assert cause in told and cause in logged and cause in record["reason"]
    assert record["user_name"] is None


def test_only_the_log_says_which_issuers_are_trusted(proxy):
    for headers, trusted in ((None, ISSUER), (AS_WORKLOAD, PARTNER)):
        told, logged, _ = refuse(proxy, sign_jwt("ana", iss="https://other.example.com"), headers)
        assert trusted in logged and trusted not in told


def test_a_long_or_unprintable_claim_is_cut_short_and_escaped(proxy):
    told, _, _ = refuse(proxy, sign_jwt("ana", iss="a\n\x1b" + "x" * 3000))
    assert told.isprintable() and len(told) < 500


def test_an_expired_tokens_record_names_its_user(proxy):
    told, logged, record = refuse(proxy, sign_jwt("ana", FULL, exp=1_700_000_000))
    assert "expired, at 2023-11-14T22:13:20Z" in told and "staff:ana" in logged
    assert (record["user_name"], record["identity_source"], record["outcome"]) == ("staff:ana", "jwt", "denied")
    assert refuse(proxy, sign_jwt("etl", iss=PARTNER, lifetime=-60), AS_WORKLOAD)[2]["user_name"] == "job"


def test_so_does_that_of_an_expired_access_token(proxy):
    form = {"grant_type": "client_credentials", "client_secret": sign_jwt("bo", FULL)}
    token = ok(requests.post(f"{proxy.url}/v1/oauth/tokens", form, timeout=30))["access_token"]
    eventually(lambda: proxy.http("", token=token).get("namespaces").status_code == 401)
    assert refuse(proxy, token)[2]["user_name"] == "staff:bo"


def test_so_does_that_of_a_revoked_one_but_not_that_of_a_wrong_secret(proxy):
    token = proxy.run("token", "create", "--user", "cy", "--role", FULL).stdout.strip()
    assert proxy.run("token", "revoke", token).returncode == 0
    assert refuse(proxy, token)[2]["user_name"] == "cy"
    assert refuse(proxy, token[:-8] + "0" * 8)[2]["user_name"] is None


def test_an_expired_token_under_another_key_names_nobody(proxy):
    with Issuer() as other:
        told, _, record = refuse(proxy, other.token("ana", iss=ISSUER, lifetime=-60))
    assert f"its key id is '{other.keys[0].id}'" in told
    assert record["user_name"] is None
