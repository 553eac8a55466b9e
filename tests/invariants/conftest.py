import pytest

from tests.invariants.people import POLICIES
from tests.invariants.shelf import Shelf
from tests.support.deployment import merged
from tests.support.lake import story_lake
from tests.support.story import grant


@pytest.fixture(scope="session")
def _default_lake(tmp_path_factory):
    policies = merged(
        POLICIES,
        {
            "grants": [*POLICIES["grants"], grant("LOCATOR", "**", "locate"), grant("BUILDER", "scratch.*", "manage")],
            "masks": {
                "mask_dotted": {"expression": "'dotted'", "attach": [{"table": "dots.quoted", "column": '"a.b"'}]},
                "mask_nested": {"expression": "'nested'", "attach": [{"table": "dots.plain", "column": "a.b"}]},
            },
            "row_filters": {"own_rows": {"expression": "owner = current_user()", "attach": [{"table": "owned.*"}]}},
        },
    )
    # One module's failed logins must not throttle another's.
    with story_lake(tmp_path_factory, policies, {"limits": {"failed_logins": 10**9}}) as proxy:
        proxy.catalog.sql.create_namespace("lake")
        yield proxy


@pytest.fixture
def default_lake(_default_lake):
    """A proxy with the default limits on requests, shared by modules. Its catalog's hook is an empty `shelf`."""
    _default_lake.shelf = _default_lake.catalog.hook = Shelf()
    _default_lake.catalog.calls.clear()
    return _default_lake
