"""A table on Azure storage. Restricted readers need only an S3 client, and never see the account's key."""

import pyarrow as pa
import pytest
from pyarrow.fs import AzureFileSystem

from iceveil.cli.demo.catalog import EmbeddedCatalog
from iceveil.cli.demo.servers import serving
from tests.interop.policies import EXEMPT, RESTRICTED, policies
from tests.interop.stack.azurite import ACCOUNT, KEY, azurite_server
from tests.support.deployment import Deployment

PEOPLE = pa.table({"email": ["ana@example.com", "bo@example.com"], "region": ["EU", "SECRET"]})


@pytest.fixture(scope="module")
def azure(tmp_path_factory):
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
        yield settings | {"py-io-impl": "pyiceberg.io.pyarrow.PyArrowFileIO"}


@pytest.fixture(scope="module")
def proxy(azure, tmp_path_factory):
    # Iceberg's Java server writes through the Data Lake API, which Azurite lacks.
    catalog = EmbeddedCatalog(tmp_path_factory.mktemp("catalog"), warehouse="abfs://lake/warehouse", **azure)
    catalog.sql.create_namespace("scratch")
    catalog.sql.create_table("scratch.people", PEOPLE.schema).append(PEOPLE)
    with (
        serving(catalog.application()) as uri,
        Deployment(tmp_path_factory.mktemp("proxy"), uri, policies(), {"upstream": {"storage": azure}}) as deployment,
    ):
        yield deployment


@pytest.mark.parametrize("planning", [False, True], ids=["client", "server"])
def test_restricted_caller_reads_the_governed_rows(proxy, planning):
    table = proxy.client("ana", RESTRICTED, planning=planning).load_table("scratch.people")
    assert table.scan().to_arrow().to_pylist() == [{"email": "an***", "region": "EU"}]
    assert KEY not in table.io.properties.values()


def test_exempt_caller_reads_from_azure(proxy, azure):
    table = proxy.client("bo", EXEMPT, **azure).load_table("scratch.people")
    assert table.metadata_location.startswith("abfs://")
    assert table.scan().to_arrow().to_pylist() == PEOPLE.to_pylist()
