"""What Spark can and cannot do in MinIO with the credentials that a plan carries under `store.sts`."""

import io
import uuid
from types import SimpleNamespace

import fastavro
import pytest

from iceveil.cli.demo.story import TABLES, seed
from tests.interop.stack.spark import CURRENT
from tests.support.catalog import Catalog
from tests.support.deployment import Deployment, s3, sign_jwt
from tests.support.story import MASKED, RESTRICTED, grant, story_policies

pytestmark = pytest.mark.full

DENIED = "Status Code: 403"
USERS = TABLES["demo.user_info"].num_rows


def put_in_bucket(minio, config, url):
    """Store what the proxy serves under a URL at that very place, and return it."""
    served, (bucket, key) = s3(config, url), url.removeprefix("s3://").split("/", 1)
    assert served.ok
    minio.client().put_object(Bucket=bucket, Key=key, Body=served.content)
    return served.content


@pytest.fixture(scope="module")
def world(minio, spark_of, tmp_path_factory):
    """The tables and the store share a bucket, so that only the prefix keeps them apart.

    Spark's catalog `proxied` is the proxy. Its catalog `around` goes past the proxy, with a plan's credentials, and
    has the caller's own copy and another's registered as tables.
    """
    bucket, spark = f"sts-{uuid.uuid4().hex}", spark_of(CURRENT)
    minio.client().create_bucket(Bucket=bucket)
    policies = story_policies(grant("OTHER", "demo.*", "read"))
    policies["row_filters"] = {
        "first": {"expression": "id = 1", "except_roles": [RESTRICTED], "attach": [{"table": "demo.user_info"}]}
    }
    settings = {
        "upstream": {"storage": minio.properties},
        "builds": {"lazy": False},
        "store": {"location": f"s3://{bucket}/store", "sts": {"role_arn": "arn:aws:iam::000000000000:role/reader"}},
    }
    with Catalog(tmp_path_factory.mktemp("catalog"), warehouse=f"s3://{bucket}/lake", **minio.properties) as catalog:
        catalog.vends = False
        seed(catalog.sql)
        with Deployment(tmp_path_factory.mktemp("proxy"), catalog.uri, policies, settings) as proxy:
            for name, role in (("own_copy", RESTRICTED), ("other_copy", "OTHER")):
                loaded = proxy.http("ana", role).load("demo.user_info")
                # The plan puts only the data files in the bucket. Spark needs their manifests there too.
                proxy.http("ana", role).plan("demo.user_info")
                put_in_bucket(minio, loaded["config"], loaded["metadata-location"])
                listed = put_in_bucket(minio, loaded["config"], loaded["metadata"]["snapshots"][0]["manifest-list"])
                for manifest in fastavro.reader(io.BytesIO(listed)):
                    put_in_bucket(minio, loaded["config"], manifest["manifest_path"])
                catalog.sql.register_table(f"demo.{name}", loaded["metadata-location"])
            [credentials] = proxy.http("ana", RESTRICTED).plan("demo.user_info")["storage-credentials"]
            keys = {key: value for key, value in credentials["config"].items() if "refresh" not in key}
            spark.attach("around", {"uri": catalog.uri, **keys})
            spark.attach("proxied", {"uri": proxy.url, "token": sign_jwt("spark", RESTRICTED)})
            yield SimpleNamespace(spark=spark, proxy=proxy, objects=lambda: minio.keys(bucket))


def test_sparks_read_skips_the_proxy_which_serves_the_same_file_to_others(world):
    [task] = world.proxy.http("ana", RESTRICTED).plan("demo.user_info")["file-scan-tasks"]
    own_endpoint = world.proxy.http("ana", RESTRICTED).load("demo.user_info")["config"]
    before = world.proxy.metric("iceveil_requests_total", operation="GetObject")
    assert s3(own_endpoint, task["data-file"]["file-path"]).content.startswith(b"PAR1")
    assert world.proxy.metric("iceveil_requests_total", operation="GetObject") == before + 1

    assert world.spark.sql("SELECT email FROM proxied.demo.user_info") == [{"email": MASKED}] * USERS
    assert world.proxy.audit(user_name="spark", event="PlanTableScan")
    assert world.proxy.metric("iceveil_requests_total", operation="GetObject") == before + 1


def test_the_credentials_open_their_own_copy(world):
    assert world.spark.sql("SELECT email FROM around.demo.own_copy") == [{"email": MASKED}] * USERS


@pytest.mark.parametrize("table", ["user_info", "other_copy"])
def test_they_open_neither_the_source_nor_another_copy(world, table):
    with pytest.raises(Exception, match=DENIED):
        world.spark.sql(f"SELECT email FROM around.demo.{table}")


@pytest.mark.parametrize("table", ["user_info", "own_copy"])
def test_they_cannot_write(world, table):
    before = world.objects()
    with pytest.raises(Exception, match=DENIED):
        world.spark.sql(f"INSERT INTO around.demo.{table} VALUES (9, 'new', 'new@example.com')")
    assert world.objects() == before
