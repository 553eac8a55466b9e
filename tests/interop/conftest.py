"""Fixtures that fetch and start real programs. Their logs stay in pytest's temporary folder."""

from pathlib import Path

import pytest

from tests.interop.stack.minio import minio_server
from tests.interop.stack.process import OFFLINE_AWS

# The first test to need a program also waits for its download.
TIMEOUT_SECONDS = 1200


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.timeout(TIMEOUT_SECONDS))


@pytest.fixture(scope="session", autouse=True)
def offline_aws():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in OFFLINE_AWS.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """One MinIO for the whole run; make your own bucket with `minio.client().create_bucket(Bucket=...)`."""
    with minio_server(tmp_path_factory.mktemp("minio")) as s3:
        yield s3
