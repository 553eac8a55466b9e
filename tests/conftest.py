import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.aws import OFFLINE_AWS
from tests.support.catalog import Catalog
from tests.support.deployment import Deployment

os.environ.update(OFFLINE_AWS)
gc.set_threshold(20_000)

_PATIENT = {"deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=100, derandomize=True, database=None, **_PATIENT)
settings.register_profile("long", max_examples=10_000, **_PATIENT)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Fork proxies, except where the subject is a real deployment, or coverage must see each process start."""
    is_whole_system = item.nodeid.startswith(("tests/interop/", "tests/deploy/", "tests/benchmarks/"))
    Deployment.may_fork = not is_whole_system and "COVERAGE_PROCESS_CONFIG" not in os.environ


def pytest_collection_finish():
    """Spare each full garbage collection the modules and the tests, which are never garbage."""
    gc.freeze()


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
