"""The background check of the policies against the catalog."""

import pytest

from tests.support.catalog import error
from tests.support.deployment import eventually
from tests.support.lake import story_lake
from tests.support.story import FULL, grant, story_policies


@pytest.fixture(scope="module")
def shared_lake(tmp_path_factory):
    with story_lake(tmp_path_factory, story_policies(), {"policy_check_interval": "200ms"}) as proxy:
        yield proxy


def wait_for(lake, **findings):
    def found():
        return {kind: lake.metric("iceveil_policy_findings", kind=kind) for kind in ("error", "warning", "grant")}

    eventually(lambda: lake.metric("iceveil_policy_checks_total", result="done"))
    eventually(lambda: found() == {"error": 0, "warning": 0, "grant": 0} | findings)


def test_a_misspelt_column_is_reported_until_it_is_corrected(lake):
    lake.reload(story_policies(masks={"mask_email": {"attach": [{"table": "demo.user_info", "column": "emial"}]}}))
    wait_for(lake, error=1)
    assert any("mask_email on demo.user_info" in line and "emial" in line for line in lake.log().splitlines())
    lake.reload(story_policies())
    wait_for(lake)


@pytest.mark.parametrize(
    ("tables", "hint"), [("demo.regoins", "demo.regions"), ("dmeo.*", ""), ("demo.Regions", "letter case")]
)
def test_a_misspelt_grant_is_reported(lake, tables, hint):
    lake.reload(story_policies(grant("ANALYST", tables, "read")))
    wait_for(lake, grant=1)
    said = f"grant to role ANALYST: {tables} matches no table"
    eventually(lambda: any(said in line and hint in line for line in lake.log().splitlines()))


def test_a_table_that_changes_under_the_same_revision_is_noticed(lake):
    lake.reload(story_policies())
    wait_for(lake)
    lake.catalog.sql.rename_table("demo.regions", "demo.areas")
    wait_for(lake, error=1)
    lake.catalog.sql.rename_table("demo.areas", "demo.regions")
    wait_for(lake)


def test_a_reloaded_listing_is_checked(lake):
    lake.reload(story_policies())
    lake.reload(lake.settings | {"listings": {"p": {"tables": ["demo.nope"], "consumers": ["a"]}}}, "iceveil.yaml")
    wait_for(lake, error=1)
    lake.reload(lake.settings, "iceveil.yaml")
    wait_for(lake)


def test_a_table_that_the_catalog_fails_to_load_is_no_error_in_the_policies(lake):
    async def no_regions(seen, forward):
        return error(503) if seen.path.endswith("/regions") else await forward()

    lake.catalog.hook = no_regions
    wait_for(lake, warning=1)


def test_a_check_that_fails_is_counted_and_refuses_nobody(lake):
    async def no_lists(seen, forward):
        return error(500) if seen.path.endswith("/namespaces") else await forward()

    lake.catalog.hook = no_lists
    eventually(lambda: lake.metric("iceveil_policy_checks_total", result="failed"))
    assert "could not be checked: The catalog answers the proxy's listing" in lake.log()
    assert lake.http("fay", FULL).load("demo.regions")
