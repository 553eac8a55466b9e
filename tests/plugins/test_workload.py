import pytest

from iceveil.api import ConfigError, Credential, Unauthenticated
from iceveil.testing import started
from iceveil_plugins.workload import WorkloadIdentity
from tests.support.issuer import Issuer, SigningKey

OURS, SNOWFLAKES = "x-iceveil-workload-identity-provider", "x-snowflake-workload-identity-provider"
TENANT, OBJECT = "aaaabbbb-0000-cccc-1111-dddd2222eeee", "11111111-2222-3333-4444-555555555555"
ROLE_ARN = "arn:aws:iam::123456789012:role/jobs/etl"
AWS = {"type": "AWS", "issuer": "https://abc.tokens.sts.global.api.aws", "subject": ROLE_ARN}
AZURE = {"type": "AZURE", "issuer": f"https://login.microsoftonline.com/{TENANT}/v2.0", "subject": OBJECT}
GCP = {"type": "gcp", "issuer": None, "subject": "111260650121245072906"}


@pytest.fixture(scope="module")
def issuer():
    with Issuer("ES384") as issuer:
        yield issuer


def entry(issuer, *changes):
    base = {"user": "acme", "role": "external", "type": "OIDC", "subject": "etl", "audience": "iceveil"}
    base |= {"issuer": issuer.url, "jwks_url": issuer.jwks_url}
    identities = [{key: value for key, value in (base | change).items() if value is not None} for change in changes]
    return started(WorkloadIdentity, {"identities": identities})


async def log_in(issuer, token, headers, *changes):
    async with entry(issuer, *(changes or [{}])) as plugin:
        return await plugin.identify(Credential(secret=token, is_login=True, headers=headers))


@pytest.mark.parametrize("headers", [{OURS: "OIDC"}, {SNOWFLAKES: "oidc"}, {OURS: "OIDC", SNOWFLAKES: "oidc"}])
async def test_a_workload_gets_its_registered_user_and_role_whatever_it_claims(issuer, headers):
    caller = await log_in(issuer, issuer.token("etl", roles=["ADMIN"]), headers, {"jwks_url": None})
    assert (caller.user, caller.roles, caller.role_bound, caller.is_consumer) == ("acme", {"external"}, True, True)
    assert caller.catalog_token is None


@pytest.mark.parametrize(
    ("identity", "claims"),
    [
        (AWS, {"iss": AWS["issuer"], "sub": ROLE_ARN}),
        (AZURE, {"iss": AZURE["issuer"], "sub": "pairwise", "oid": OBJECT}),
        (AZURE, {"iss": f"https://sts.windows.net/{TENANT}/", "sub": OBJECT, "oid": OBJECT}),
        (GCP, {"iss": "https://accounts.google.com", "sub": GCP["subject"]}),
        (GCP, {"iss": "accounts.google.com", "sub": GCP["subject"]}),
    ],
)
async def test_each_cloud_is_read_by_its_own_conventions(issuer, identity, claims):
    assert (await log_in(issuer, issuer.token(**claims), {OURS: identity["type"]}, identity)).user == "acme"


async def test_another_azure_tenant_or_object_is_not_accepted(issuer):
    other_tenant = issuer.token(iss=f"https://sts.windows.net/{OBJECT}/", oid=OBJECT)
    assert await log_in(issuer, other_tenant, {OURS: "AZURE"}, AZURE) is None
    with pytest.raises(Unauthenticated, match="No AZURE workload"):
        await log_in(issuer, issuer.token(OBJECT, iss=AZURE["issuer"], oid=TENANT), {OURS: "AZURE"}, AZURE)


@pytest.mark.parametrize(
    ("claims", "headers", "cause"),
    [
        ({"sub": "ETL"}, {OURS: "OIDC"}, "No OIDC workload"),
        ({"aud": "other"}, {OURS: "OIDC"}, "No OIDC workload"),
        ({"aud": None}, {OURS: "OIDC"}, "No OIDC workload"),
        ({"lifetime": -60}, {OURS: "OIDC"}, "expired"),
        ({"key": SigningKey("ES384")}, {OURS: "OIDC"}, "signature"),
        ({}, {OURS: "GCP"}, "No GCP workload"),
        ({}, {OURS: "K8S"}, "must be AWS, AZURE, GCP or OIDC"),
        ({}, {OURS: "OIDC", SNOWFLAKES: "AWS"}, "disagree"),
    ],
)
async def test_every_part_of_the_identity_is_checked(issuer, claims, headers, cause):
    with pytest.raises(Unauthenticated, match=cause):
        await log_in(issuer, issuer.token(**{"sub": "etl"} | claims), headers)


async def test_other_credentials_are_passed_over(issuer):
    assert await log_in(issuer, issuer.token("etl"), {}) is None
    assert await log_in(issuer, "opaque", {OURS: "OIDC"}) is None
    assert await log_in(issuer, issuer.token("etl", iss="other"), {OURS: "OIDC"}) is None


async def test_the_audience_chooses_between_a_workloads_roles(issuer):
    both = ({}, {"audience": "iceveil-hr", "role": "HR"})
    assert (await log_in(issuer, issuer.token("etl", aud="iceveil-hr"), {OURS: "OIDC"}, *both)).roles == {"HR"}
    with pytest.raises(Unauthenticated, match="several"):
        await log_in(issuer, issuer.token("etl", aud=["iceveil", "iceveil-hr"]), {OURS: "OIDC"}, *both)


@pytest.mark.parametrize(
    ("after", "valid"),
    [([{"subject": "new"}, {}], True), ([], False), ([{"role": "HR"}], False), ([{"user": "b"}], False)],
)
async def test_removing_or_changing_an_identity_ends_its_tokens(issuer, after, valid):
    caller = await log_in(issuer, issuer.token("etl"), {OURS: "OIDC"})
    async with entry(issuer, *after) as reloaded:
        assert await reloaded.is_valid(caller.credential_id) is valid


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ([AWS | {"subject": "arn:aws:sts::123456789012:assumed-role/etl/x"}], "not of an assumed role"),
        ([GCP | {"subject": "etl@example.iam.gserviceaccount.com"}], "numeric unique id"),
        ([AZURE | {"subject": "etl"}], "object"),
        ([AZURE | {"issuer": "https://login.microsoftonline.com/common/v2.0"}], "<tenant id>"),
        ([{"issuer": None}], "issuer: is required"),
        ([{"audience": []}], "audience"),
        ([{}, {"user": "other"}], "identities 0 and 1 match the same tokens"),
    ],
)
async def test_an_identity_that_could_never_match_or_matches_twice_is_a_configuration_error(issuer, changes, cause):
    with pytest.raises(ConfigError, match=cause):
        await log_in(issuer, "", {}, *changes)


async def test_the_consumers_role_in_another_letter_case_is_a_configuration_error(issuer):
    with pytest.raises(ConfigError, match="role: write external; EXTERNAL would be an insider's role"):
        await log_in(issuer, "", {}, {"role": "EXTERNAL"})
