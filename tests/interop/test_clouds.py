"""Tables on Azure and GCS. Restricted readers need only an S3 client, and never see the cloud's secret."""

import pyarrow as pa
import pytest
from pyarrow.fs import AzureFileSystem

from iceveil.cli.demo.catalog import EmbeddedCatalog
from iceveil.cli.demo.servers import serving
from tests.interop.policies import EXEMPT, RESTRICTED, policies
from tests.interop.stack.azurite import ACCOUNT, KEY, azurite_server
from tests.interop.stack.gcs import TOKEN, gcs_server
from tests.support.deployment import Deployment

PEOPLE = pa.table({"email": ["ana@example.com", "bo@example.com"], "region": ["EU", "SECRET"]})


@pytest.fixture(scope="module")
def abfs(tmp_path_factory):
    with azurite_server(tmp_path_factory.mktemp("azurite")) as settings:
        address = settings["adls.blob-storage-authority"]
        AzureFileSystem(
            ACCOUNT,
            account_key=KEY,
            blob_storage_authority=address,
            dfs_storage_authority=address,
            blob_storage_scheme="http",
            dfs_storage_scheme="http",
        ).create_dir("lake")
        yield settings


@pytest.fixture(scope="module")
def gs(tmp_path_factory):
    with gcs_server(tmp_path_factory.mktemp("gcs"), "lake") as settings:
        yield settings


@pytest.fixture(scope="module", params=["abfs", pytest.param("gs", marks=pytest.mark.full)])
def scheme(request):
    return request.param


@pytest.fixture(scope="module")
def storage(request, scheme):
    return request.getfixturevalue(scheme) | {"py-io-impl": "pyiceberg.io.pyarrow.PyArrowFileIO"}


@pytest.fixture(scope="module")
def proxy(scheme, storage, tmp_path_factory):
    # Iceberg's Java server writes through the Data Lake API, which Azurite lacks.
    catalog = EmbeddedCatalog(tmp_path_factory.mktemp("catalog"), warehouse=f"{scheme}://lake/warehouse", **storage)
    catalog.sql.create_namespace("scratch")
    catalog.sql.create_table("scratch.people", PEOPLE.schema).append(PEOPLE)
    with (
        serving(catalog.application()) as uri,
        Deployment(tmp_path_factory.mktemp("proxy"), uri, policies(), {"upstream": {"storage": storage}}) as deployment,
    ):
        yield deployment


@pytest.mark.parametrize("planning", [False, True], ids=["client", "server"])
def test_restricted_caller_reads_the_governed_rows(proxy, planning):
    table = proxy.client("ana", RESTRICTED, planning=planning).load_table("scratch.people")
    assert table.scan().to_arrow().to_pylist() == [{"email": "an***", "region": "EU"}]
    assert {KEY, TOKEN}.isdisjoint(table.io.properties.values())


def test_exempt_caller_reads_from_the_cloud(proxy, scheme, storage):
    table = proxy.client("bo", EXEMPT, **storage).load_table("scratch.people")
    assert table.metadata_location.startswith(f"{scheme}://")
    assert table.scan().to_arrow().to_pylist() == PEOPLE.to_pylist()
