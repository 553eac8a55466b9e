import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.aws import OFFLINE_AWS
from tests.support.catalog import Catalog

os.environ.update(OFFLINE_AWS)

_PATIENT = {"deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=100, derandomize=True, database=None, **_PATIENT)
settings.register_profile("long", max_examples=10_000, **_PATIENT)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture
def catalog(tmp_path):
    with Catalog(tmp_path / "catalog") as running:
        yield running


@pytest.fixture
def lake(shared_lake):
    """The module's `shared_lake`, with its catalog's hook and record of calls cleared."""
    shared_lake.catalog.hook = None
    shared_lake.catalog.calls.clear()
    return shared_lake
