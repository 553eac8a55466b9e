import pytest

from tests.support.story import FULL, RESTRICTED


@pytest.fixture
def full(lake):
    return lake.http("fay", FULL)


@pytest.fixture
def restricted(lake):
    return lake.http("rae", RESTRICTED)
