import time
from types import SimpleNamespace

import jwt
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from iceveil.api import ConfigError, Credential, Unauthenticated, Unavailable
from iceveil.testing import MemoryContext, started
from iceveil_plugins.tokens.plugin import new_token
from iceveil_plugins.upstream import UpstreamIdentity


def catalog_jwt(**claims):
    return jwt.encode({"iss": "polaris"} | claims, "k" * 32)


@pytest.fixture
async def catalog():
    """A token endpoint that knows one client."""
    catalog = SimpleNamespace(logins=[], reply={"access_token": "opaque", "expires_in": 600}, status=200)
    catalog.accepts = lambda form: (form["client_id"], form["client_secret"]) == ("client7", "s&=cret")

    async def tokens(request):
        form = dict(await request.post())
        catalog.logins.append(form | {"realm": request.headers.get("Polaris-Realm")})
        if not catalog.accepts(form):
            return web.json_response({"error": "invalid_client", "error_description": str(form)}, status=401)
        return web.json_response(catalog.reply, status=catalog.status, headers={"Location": "/v1/oauth/tokens"})

    app = web.Application()
    app.router.add_post("/v1/oauth/tokens", tokens)
    async with TestServer(app) as server:
        catalog.server, catalog.uri = server, str(server.make_url(""))
        yield catalog


def login(**fields):
    return Credential(**{"secret": "s&=cret", "client_id": "client7", "is_login": True} | fields)


async def identify(catalog, credential, **options):
    async with started(UpstreamIdentity, options, context=MemoryContext(catalog_uri=catalog.uri)) as plugin:
        return await plugin.identify(credential)


async def test_an_opaque_token_belongs_to_the_client_id_that_the_catalog_checked(catalog):
    caller = await identify(catalog, login())
    assert (caller.user, caller.roles, caller.catalog_token, caller.registered) == ("client7", set(), "opaque", False)
    assert caller.expires_at == pytest.approx(time.time() + 600, abs=60)


async def test_a_jwt_names_the_user_and_its_scope_gives_no_role(catalog):
    expiry = int(time.time()) + 100
    catalog.reply["access_token"] = catalog_jwt(sub="ana", scope="PRINCIPAL_ROLE:ADMIN", groups=["HR"], exp=expiry)
    caller = await identify(catalog, login(scope="PRINCIPAL_ROLE:ADMIN"))
    assert (caller.user, caller.roles, caller.expires_at) == ("ana", set(), expiry)
    assert (await identify(catalog, login(), claims={"roles": "groups"})).roles == {"HR"}
    with pytest.raises(ConfigError, match="cannot use the scope"):
        await identify(catalog, login(), claims={"roles": "scope"})


@pytest.mark.parametrize(
    ("asked", "sent"),
    [(None, "ALL"), ("session:role:HR", "ALL"), ("catalog", "ALL"), ("PRINCIPAL_ROLE:x", "PRINCIPAL_ROLE:x")],
)
async def test_the_catalog_gets_its_own_scopes_and_the_configured_headers(catalog, asked, sent):
    await identify(catalog, login(scope=asked), scope="ALL", headers={"Polaris-Realm": "prod"})
    assert (catalog.logins[0]["scope"], catalog.logins[0]["realm"]) == (sent, "prod")


async def test_a_refused_login_says_so_without_the_secret(catalog):
    with pytest.raises(Unauthenticated, match=r"^The catalog refused the login \(invalid_client\)\.$"):
        await identify(catalog, login(secret="wrong"))


async def test_a_catalog_that_ignores_the_client_id_cannot_vouch_for_it(catalog):
    catalog.accepts = lambda form: form["client_secret"] == "s&=cret"
    with pytest.raises(Unauthenticated, match="does not check client ids"):
        await identify(catalog, login(client_id="admin"))
    catalog.reply["access_token"] = catalog_jwt(sub="ana")
    assert (await identify(catalog, login(client_id="admin"))).user == "ana"


async def test_a_strict_catalog_is_checked_once(catalog):
    async with started(UpstreamIdentity, {"token_url": f"{catalog.uri}/v1/oauth/tokens"}) as plugin:
        for _ in range(3):
            await plugin.identify(login())
    assert [form["client_id"] == "client7" for form in catalog.logins] == [True, False, True, True]


@pytest.mark.parametrize(
    "fields",
    [
        {"is_login": False},
        {"client_id": None},
        {"secret": new_token("ana", "HR", 60)[0]},
        {"client_id": new_token("ana", "HR", 60)[0]},
        {"secret": catalog_jwt(iss="https://idp.example.com")},
        {"headers": {"x-snowflake-workload-identity-provider": "AWS"}},
    ],
    ids=["bearer", "no client id", "access token", "access token as id", "jwt", "workload"],
)
async def test_what_is_not_a_login_for_the_catalog_never_reaches_it(catalog, fields):
    assert await identify(catalog, login(**fields)) is None
    assert catalog.logins == []


@pytest.mark.parametrize(
    ("status", "reply"), [(500, {}), (404, {}), (307, {}), (200, []), (200, {}), (200, {"access_token": "a\r\nb"})]
)
async def test_a_broken_endpoint_is_unavailable(catalog, status, reply):
    catalog.status, catalog.reply = status, reply
    with pytest.raises(Unavailable):
        await identify(catalog, login())
    assert len(catalog.logins) == 1


async def test_a_catalog_that_is_down_is_unavailable(catalog):
    await catalog.server.close()
    with pytest.raises(Unavailable):
        await identify(catalog, login())
