import pyarrow as pa
import pytest

from tests.console.lake import POLICIES, SETTINGS, TABLES
from tests.support.catalog import Catalog
from tests.support.deployment import Deployment


@pytest.fixture(scope="package")
def filled_catalog(tmp_path_factory):
    with Catalog(tmp_path_factory.mktemp("catalog")) as catalog:
        for name, columns in TABLES.items():
            catalog.sql.create_namespace_if_not_exists(name.partition(".")[0])
            catalog.sql.create_table(name, pa.table(columns).schema).append(pa.table(columns))
        yield catalog


@pytest.fixture(scope="package")
def proxy(filled_catalog, tmp_path_factory):
    running = Deployment(tmp_path_factory.mktemp("proxy"), filled_catalog.uri, POLICIES, SETTINGS)
    running.env["PLANTED"] = "planted-secret"
    with running:
        for user, role in (("ana", "ANALYST"), ("ana", "ANALYST"), ("olga", "OWNER"), ("nobody", "NONE")):
            running.http(user, role).get("namespaces/crm/tables/people")
        yield running
