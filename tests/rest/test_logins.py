"""The token endpoint, delegation and listings."""

import json

import jwt
import pytest
import requests
from click.testing import CliRunner
from pyiceberg.exceptions import NoSuchNamespaceError, NoSuchTableError

from iceveil.cli.demo.story import TABLES
from iceveil.cli.main import main
from iceveil.rest.logins import USER_NAME_TOKEN
from tests.support.catalog import SECRET
from tests.support.deployment import eventually, message, ok, s3, sign_jwt, table_path
from tests.support.lake import story_lake
from tests.support.story import FULL, MASKED, RESTRICTED, column, grant, story_policies

EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange"
ACCESS = "urn:ietf:params:oauth:token-type:access_token"
SHARED = ["demo.open", "demo.regions", "deep.er.nested"]


@pytest.fixture(scope="module")
def shared_lake(tmp_path_factory):
    per_consumer = {
        "expression": "current_user() = 'acme' OR id = 1",
        "except_roles": [FULL],
        "attach": [{"table": "demo.regions"}],
    }
    policies = story_policies(
        grant("*", "demo.user_info", "read"),
        roles={"external": {"inherits": ["PARTNER"]}},
        users={"ana": {"roles": [RESTRICTED]}, "boss": {"roles": [FULL]}},
        row_filters={"per_consumer": per_consumer},
    )
    settings = {
        "limits": {"failed_logins": 30},
        "trusted_proxies": ["127.0.0.0/8"],
        "delegation": [{"actor": "trino", "users": ["*"], "except_users": ["boss"]}],
        "listings": {
            "partner": {"tables": SHARED, "consumers": ["acme", "bolt"]},
            "other": {"tables": SHARED, "consumers": []},
        },
    }
    with story_lake(tmp_path_factory, policies, settings) as proxy:
        sql, rows = proxy.catalog.sql, TABLES["demo.regions"]
        for namespace in (("deep", "er"), ("deep", "private"), ("private",)):
            sql.create_namespace(namespace, {"location": "file:///lake"})
        for name in ("demo.open", "deep.er.nested"):
            sql.create_table(name, rows.schema).append(rows)
        yield proxy


def command(lake, *arguments):
    result = CliRunner().invoke(main, [*arguments, "--config", str(lake.config_path)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout.strip()


def create_token(lake, user, role):
    return command(lake, "token", "create", "--user", user, "--role", role)


def post(lake, auth=None, headers=None, **form):
    return requests.post(f"{lake.url}/v1/oauth/tokens", form, auth=auth, headers=headers, timeout=30)


def log_in(lake, secret, **form):
    return post(lake, grant_type="client_credentials", client_secret=secret, **form)


def exchange(lake, subject, bearer=None, subject_token_type=ACCESS, **form):
    headers = {"Authorization": f"Bearer {bearer}"} if bearer else None
    return post(
        lake, headers=headers, grant_type=EXCHANGE, subject_token=subject, subject_token_type=subject_token_type, **form
    )


def whoami(lake, login):
    ok(lake.http("", token=ok(login)["access_token"]).get("/v1/config"))
    record = lake.audit()[-1]
    return record["user_name"], record["roles"], record["actor"]


def test_pyiceberg_logs_in_with_credential_and_scope(lake):
    token = create_token(lake, "pat", RESTRICTED)
    for properties in ({"credential": token}, {"credential": f"any:{token}", "scope": f"session:role:{RESTRICTED}"}):
        assert column(lake.client("pat", **properties), "demo.user_info", "email") == [MASKED] * 3
    assert lake.audit(event="GetToken", user_name="pat")[-1]["outcome"] == "allowed"
    assert token not in str(lake.audit()) + lake.log()
    assert whoami(lake, post(lake, ("", token), grant_type="client_credentials")) == ("pat", [RESTRICTED], None)


def test_a_scope_narrows_a_session_and_never_widens_it(lake):
    both = sign_jwt("kim", FULL, RESTRICTED)
    narrowed = log_in(lake, both, scope=f"session:role:{RESTRICTED}")
    assert whoami(lake, narrowed) == ("kim", [RESTRICTED], None)
    token = narrowed.json()["access_token"]
    assert whoami(lake, exchange(lake, token, token, scope="catalog")) == ("kim", [RESTRICTED], None)
    assert exchange(lake, token, token, scope=f"session:role:{FULL}").json()["error"] == "invalid_scope"
    bound = create_token(lake, "boss", RESTRICTED)
    assert whoami(lake, log_in(lake, bound)) == ("boss", [RESTRICTED], None)
    for scope in (f"session:role:{FULL}", f"session:rol:{RESTRICTED}", f"catalog session:role:{RESTRICTED}"):
        response = log_in(lake, bound, scope=scope)
        assert (response.status_code, response.json()["error"]) == (400, "invalid_scope")


@pytest.mark.parametrize(
    ("form", "status", "code"),
    [
        ({}, 400, "invalid_request"),
        ({"grant_type": "password"}, 400, "unsupported_grant_type"),
        ({"grant_type": "client_credentials"}, 401, "invalid_client"),
        ({"grant_type": "client_credentials", "client_secret": "wrong"}, 401, "invalid_client"),
        ({"grant_type": "client_credentials", "client_secret": ["a", "b"]}, 400, "invalid_request"),
        ({"grant_type": EXCHANGE, "subject_token": "iceveil_at_x", "subject_token_type": ACCESS}, 400, "invalid_grant"),
    ],
)
def test_errors_follow_rfc_6749_and_are_audited(lake, form, status, code):
    response = post(lake, **form)
    assert (response.status_code, response.json()["error"]) == (status, code)
    assert "no-store" in response.headers["Cache-Control"]
    assert lake.audit(query_id=response.headers["X-Iceveil-Query-Id"])[0]["outcome"] == "denied"


def test_a_refreshed_token_never_outlives_the_credential_behind_it(lake):
    first = ok(log_in(lake, command(lake, "token", "create", "--user", "kim", "--role", FULL, "--expires", "5s")))
    second = ok(exchange(lake, first["access_token"], first["access_token"]))
    assert second["expires_in"] <= first["expires_in"] <= 5
    token = second["access_token"]
    eventually(lambda: lake.http("", token=token).get("/v1/config").status_code == 401)
    assert exchange(lake, token, token).status_code == 401
    # What Java does next.
    assert whoami(lake, exchange(lake, token, auth=("", sign_jwt("kim", FULL)))) == ("kim", [FULL], None)
    assert exchange(lake, token, auth=("", sign_jwt("lee", FULL))).json()["error"] == "invalid_grant"


def test_a_refresh_fails_while_there_is_still_time_to_log_in_again(lake):
    token = ok(log_in(lake, sign_jwt("kim", FULL, lifetime=50)))["access_token"]
    assert exchange(lake, token, token).json()["error"] == "invalid_grant"
    assert lake.http("", token=token).get("/v1/config").ok


def test_revoking_a_token_ends_its_access_tokens_and_storage_keys_at_once(lake):
    http = lake.http("", token=ok(log_in(lake, create_token(lake, "rex", RESTRICTED)))["access_token"])
    loaded = http.load("demo.user_info")
    assert s3(loaded["config"], loaded["metadata-location"]).ok
    command(lake, "token", "revoke", lake.audit(user_name="rex")[-1]["credential_id"])
    assert s3(loaded["config"], loaded["metadata-location"]).status_code == 403
    assert "revoked" in message(http.get("/v1/config"), 401)
    assert exchange(lake, http.token, http.token).status_code == 401


def test_repeated_failures_are_throttled_and_a_valid_caller_at_that_address_is_not(lake):
    behind = {"X-Forwarded-For": "198.51.100.1, 192.0.2.7"}
    statuses = [log_in(lake, "wrong", headers=behind).status_code for _ in range(32)]
    assert statuses == [401] * 30 + [429] * 2
    assert log_in(lake, sign_jwt("kim"), headers=behind).ok
    assert lake.audit()[-1]["client_address"] == "192.0.2.7"
    assert log_in(lake, "wrong", headers={"X-Forwarded-For": "192.0.2.8"}).status_code == 401
    assert lake.metric("iceveil_authentication_failures_total") >= 33


class TestDelegation:
    def test_a_listed_actor_gets_the_users_roles_and_none_of_its_own(self, lake):
        trino = sign_jwt("trino", FULL)
        unsigned = jwt.encode({"sub": "ana", "roles": [FULL]}, None, "none")
        as_trino_does = exchange(lake, unsigned, trino, "urn:ietf:params:oauth:token-type:jwt", actor_token=trino)
        assert whoami(lake, as_trino_does) == ("ana", [RESTRICTED], "trino")
        assert whoami(lake, exchange(lake, "zed", trino, USER_NAME_TOKEN, scope=f"session:role:{FULL}")) == (
            "zed",
            [],
            "trino",
        )
        token = as_trino_does.json()["access_token"]
        assert column(lake.client("", token=token), "demo.user_info", "email") == [MASKED] * 3
        assert whoami(lake, exchange(lake, token, auth=("", trino))) == ("ana", [RESTRICTED], "trino")

    def test_nobody_else_may_and_not_for_everyone_and_not_twice_over(self, lake):
        trino = sign_jwt("trino")
        delegated = ok(exchange(lake, "trino", trino, USER_NAME_TOKEN))["access_token"]
        for user, actor in (("boss", trino), ("ana", sign_jwt("kim", FULL)), ("ana", delegated)):
            assert exchange(lake, user, actor, USER_NAME_TOKEN).json()["error"] == "unauthorized_client"
        assert exchange(lake, "ana", None, USER_NAME_TOKEN).status_code == 401


class TestListings:
    @pytest.fixture
    def acme(self, lake):
        http = lake.http("", token=create_token(lake, "acme", "external"))
        http.prefix = ok(http.get("/v1/config?warehouse=partner"))["overrides"]["prefix"]
        return http

    def consumer(self, lake, user, **properties):
        shared = json.loads(command(lake, "share", "url", "partner"))
        assert (shared["catalog_uri"], shared["oauth_token_uri"]) == (lake.url, f"{lake.url}/v1/oauth/tokens")
        token = create_token(lake, user, "external")
        return lake.client(user, credential=token, scope=shared["scope"], warehouse=shared["catalog"], **properties)

    def test_only_what_the_listing_holds_exists(self, lake):
        client = self.consumer(lake, "acme")
        assert sorted(client.list_namespaces()) == [("deep",), ("demo",)]
        assert client.list_namespaces("deep") == [("deep", "er")]
        assert sorted(client.list_tables("demo")) == [("demo", "open"), ("demo", "regions")]
        assert client.load_namespace_properties("deep.er") == {}
        with pytest.raises(NoSuchTableError):
            client.load_table("demo.user_info")
        with pytest.raises(NoSuchNamespaceError):
            client.list_tables("private")

    @pytest.mark.parametrize("planning", [False, True])
    def test_policies_apply_and_tell_consumers_apart(self, lake, planning):
        assert column(self.consumer(lake, "acme", planning=planning), "demo.regions", "id") == [1, 2, 4]
        assert column(self.consumer(lake, "bolt", planning=planning), "demo.regions", "id") == [1]
        assert column(self.consumer(lake, "bolt", planning=planning), "deep.er.nested", "id") == [1, 2, 3, 4, 5]

    def test_a_table_with_no_policy_shows_no_credential_or_path_and_takes_no_write(self, lake, acme):
        for response in (acme.get(table_path("demo.open")), acme.post(table_path("demo.open", "plan"))):
            assert response.ok
            assert SECRET not in response.text
            assert str(lake.catalog.directory) not in response.text
        for response in (
            acme.commit("demo.open"),
            acme.delete(table_path("demo.open")),
            acme.post("namespaces", {"namespace": ["n"]}),
        ):
            assert "read-only" in message(response, 403)

    def test_a_consumer_cannot_become_an_insider_through_a_role_that_it_inherits(self, lake, acme):
        assert log_in(lake, acme.token, scope="session:role:PARTNER").json()["error"] == "invalid_scope"

    def test_a_consumer_is_removed_even_while_the_policy_file_is_broken(self, lake, acme):
        policies = (lake.directory / "policies.yaml").read_text()
        changed = {"partner": {"tables": [*SHARED, "demo.user_info"], "consumers": ["bolt"]}}
        bolt = self.consumer(lake, "bolt")
        try:
            lake.write("policies.yaml", "masks: [")
            lake.write("iceveil.yaml", lake.settings | {"listings": changed})
            eventually(lambda: acme.get(table_path("demo.open")).status_code == 404)
            assert sorted(bolt.list_tables("demo")) == [("demo", "open"), ("demo", "regions")]
        finally:
            lake.write("iceveil.yaml", lake.settings)
            lake.write("policies.yaml", policies)
            eventually(lambda: acme.get(table_path("demo.open")).ok)

    def test_a_listing_is_for_its_consumers_and_they_for_it(self, lake, acme):
        claimed = lake.http("acme", "external")
        for response in (
            acme.get("/v1/config?warehouse=other"),
            acme.get("/v1/config"),
            acme.get("/v1/" + table_path("demo.user_info")),
            claimed.get("/v1/config?warehouse=partner"),
            claimed.get(f"/v1/{acme.prefix}/namespaces"),
        ):
            assert response.json()["error"]["type"] == "NoSuchWarehouseException"

    @pytest.mark.parametrize(
        "remaining", [{"tables": SHARED, "consumers": ["bolt"]}, {"tables": SHARED[1:], "consumers": ["acme"]}]
    )
    def test_removing_a_consumer_or_a_table_ends_access_at_once(self, lake, acme, remaining):
        loaded = acme.load("demo.open")
        assert s3(loaded["config"], loaded["metadata-location"]).ok
        try:
            lake.reload(lake.settings | {"listings": {"partner": remaining}}, "iceveil.yaml")
            assert s3(loaded["config"], loaded["metadata-location"]).status_code == 403
            assert acme.get(table_path("demo.open")).status_code == 404
        finally:
            lake.reload(lake.settings, "iceveil.yaml")

    def test_a_token_for_a_misspelt_external_is_not_made(self, lake):
        arguments = ["token", "create", "--user", "acme", "--role", "EXTERNAL", "--config", str(lake.config_path)]
        result = CliRunner().invoke(main, arguments)
        assert (result.exit_code, result.stdout) == (2, "")
