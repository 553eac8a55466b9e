"""Trino, which plans on the client and takes its S3 endpoint from its own settings."""

import pytest

from tests.interop.lake import BUCKET, proxy_for
from tests.interop.policies import EXEMPT, READER, RESTRICTED, SCRATCH_POLICY, policies
from tests.interop.rows import comparable
from tests.interop.stack.s3 import REGION
from tests.interop.stack.trino import trino_server
from tests.interop.stack.worker import EngineError
from tests.interop.zoo import BY_NAME, Table, create, insert

pytestmark = pytest.mark.full

QUERIES = [
    "SELECT id, email FROM {t} WHERE email = '1r***'",
    "SELECT id FROM {t} WHERE email = '1raw@example.com' OR id = 5",
    "SELECT id FROM {t} WHERE region = 'EU' AND day >= date '2024-02-01'",
    "SELECT count(*) AS n FROM {t}",
    "SELECT max(id) AS a, min(email) AS b FROM {t}",
]
WRITES = {
    "insert": "INSERT INTO {t} VALUES (100, 'new@example.com', 'EU')",
    "update": "UPDATE {t} SET region = 'ASIA' WHERE id = 1",
    "delete": "DELETE FROM {t} WHERE id = 1",
}


def settings(lake, role, s3_endpoint):
    return {
        "iceberg.catalog.type": "rest",
        "iceberg.rest-catalog.uri": lake.uri,
        "iceberg.rest-catalog.security": "OAUTH2",
        "iceberg.rest-catalog.oauth2.token": lake.token(role),
        "iceberg.rest-catalog.vended-credentials-enabled": "true",
        "fs.s3.enabled": "true",
        "s3.endpoint": s3_endpoint,
        "s3.path-style-access": "true",
        "s3.region": REGION,
    }


@pytest.fixture(scope="module")
def trino(lake, minio, tmp_path_factory):
    with trino_server(tmp_path_factory.mktemp("trino")) as server:
        server.attach("restricted", settings(lake, RESTRICTED, lake.uri))
        server.attach("reader", settings(lake, READER, lake.uri))
        server.attach("misdirected", settings(lake, RESTRICTED, minio.endpoint))
        server.attach("exempt", settings(lake, EXEMPT, minio.endpoint))
        yield server


@pytest.mark.parametrize("name", BY_NAME)
def test_restricted_caller_reads_the_governed_rows(trino, source, name):
    table = source.table(name)
    rows = trino.sql(f'SELECT * FROM restricted."{table.namespace}"."{table.name}"')
    # Trino's protocol turns other types into text of its own, so their values are left to the other engines' tests.
    plain = {"id", "renamed", "email", "region", "big", "text", "new_name", "tier", "first name"}
    assert comparable([{name: row[name] for name in row if name in plain} for row in rows]) == comparable(
        [{name: row[name] for name in row if name in plain} for row in source.governed(table)]
    )


@pytest.mark.parametrize("query", QUERIES)
def test_restricted_query_equals_the_same_over_governed_rows(trino, source, query):
    table = source.table("orders")
    assert comparable(trino.sql(query.format(t="restricted.zoo.orders"))) == comparable(source.governed(table, query))


def test_caller_with_only_read_gets_every_table_from_the_proxy(trino, source):
    ungoverned, governed = (
        source.write(Table("for_trino", [create(), insert(0, 8)], namespace="open")),
        source.scratch(),
    )
    assert comparable(trino.sql("SELECT * FROM reader.open.for_trino")) == comparable(source.raw(ungoverned))
    assert comparable(trino.sql(f"SELECT * FROM reader.{governed.policy_name}")) == comparable(
        source.governed(governed)
    )


def test_restricted_read_needs_the_proxy_as_its_s3_endpoint(trino, source):
    with pytest.raises(EngineError, match=r"S3 HEAD request failed for file: s3:..iceveil-governed.*403"):
        trino.sql(f"SELECT * FROM misdirected.{source.scratch().policy_name}")


@pytest.mark.parametrize("write", WRITES)
def test_exempt_caller_writes_and_reads(trino, source, write):
    table, twin = source.scratch(), source.scratch()
    source.raw(twin, WRITES[write])
    trino.sql(WRITES[write].format(t=f"exempt.{table.policy_name}"))
    assert comparable(trino.sql(f"SELECT * FROM exempt.{table.policy_name}")) == comparable(source.raw(twin))
    assert comparable(trino.sql(f"SELECT * FROM restricted.{table.policy_name}")) == comparable(source.governed(twin))


@pytest.mark.parametrize("write", WRITES)
def test_restricted_write_names_the_policy_and_changes_nothing(trino, source, minio, write):
    table = source.scratch()
    before = source.raw(table), minio.keys(BUCKET)
    with pytest.raises(EngineError, match=SCRATCH_POLICY):
        trino.sql(WRITES[write].format(t=f"restricted.{table.policy_name}"))
    assert (source.raw(table), minio.keys(BUCKET)) == before


def test_one_catalog_gives_each_of_its_users_their_own_rows(trino, source, iceberg_rest, tmp_path):
    table = source.scratch()
    rules = policies() | {
        "users": {"ana": {"roles": [READER]}, "bo": {"roles": [READER, EXEMPT]}},
        "grants": [{"roles": [READER], "tables": ["**"], "privileges": ["read"]}],
    }
    with proxy_for(iceberg_rest, tmp_path, rules, delegation=[{"actor": "trino", "users": ["*"]}]) as lake:
        trino.attach("shared", settings(lake, "TRINO", lake.uri) | {"iceberg.rest-catalog.session": "USER"})
        query = f"SELECT * FROM shared.{table.policy_name}"
        assert comparable(trino.sql(query, "bo")) == comparable(source.raw(table))
        assert comparable(trino.sql(query, "ana")) == comparable(source.governed(table))
        assert lake.deployment.audit(event="LoadTable", user_name="ana", actor="trino")
