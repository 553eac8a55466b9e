"""Trino, which plans on the client and takes its S3 endpoint from its own settings."""

import pytest

from tests.interop.lake import BUCKET
from tests.interop.policies import EXEMPT, RESTRICTED, SCRATCH_POLICY
from tests.interop.rows import comparable
from tests.interop.stack.s3 import REGION
from tests.interop.stack.trino import trino_server
from tests.interop.stack.worker import EngineError
from tests.interop.zoo import BY_NAME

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


@pytest.fixture(scope="module")
def trino(lake, minio, tmp_path_factory):
    def settings(role, endpoint):
        return {
            "iceberg.catalog.type": "rest",
            "iceberg.rest-catalog.uri": lake.uri,
            "iceberg.rest-catalog.security": "OAUTH2",
            "iceberg.rest-catalog.oauth2.token": lake.token(role),
            "iceberg.rest-catalog.vended-credentials-enabled": "true",
            "fs.s3.enabled": "true",
            "s3.endpoint": endpoint,
            "s3.path-style-access": "true",
            "s3.region": REGION,
        }

    with trino_server(tmp_path_factory.mktemp("trino")) as server:
        server.attach("restricted", settings(RESTRICTED, lake.uri))
        server.attach("misdirected", settings(RESTRICTED, minio.endpoint))
        server.attach("exempt", settings(EXEMPT, minio.endpoint))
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


def test_restricted_read_needs_the_proxy_as_its_s3_endpoint(trino, source):
    with pytest.raises(EngineError, match=r"Access Key Id|security token"):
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
