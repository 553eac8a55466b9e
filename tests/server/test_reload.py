import signal

import pytest
import yaml

from tests.support.deployment import eventually, message, s3, table_path
from tests.support.lake import story_lake
from tests.support.story import FULL, MASKED, RESTRICTED, column, story_policies

WHOLE = story_policies()
WITHOUT_FILTER = {key: value for key, value in WHOLE.items() if key != "row_filters"}
TIGHTER = story_policies(row_filters={"low_ids": {"expression": "id < 2", "attach": [{"table": "demo.regions"}]}})


@pytest.fixture(scope="module")
def shared_lake(tmp_path_factory):
    with story_lake(tmp_path_factory, WHOLE, {"decision_ttl": "1h"}) as proxy:
        yield proxy


@pytest.fixture
def lake(lake):
    yield lake
    lake.reload(WHOLE)


def ids(lake):
    return column(lake.client("rae", RESTRICTED), "demo.regions", "id")


def after(lake, result, action):
    before = lake.metric("iceveil_reloads_total", result=result)
    action()
    eventually(lambda: lake.metric("iceveil_reloads_total", result=result) > before)


def in_place(lake, content):
    return lambda: (lake.directory / "policies.yaml").write_text(yaml.safe_dump(content))


def test_a_tightened_policy_holds_at_once_for_plan_ids_and_keys_already_handed_out(lake):
    rae = lake.http("rae", RESTRICTED)
    plan, untouched = rae.plan("demo.regions"), rae.load("demo.user_info")
    keys, path = plan["storage-credentials"][0]["config"], plan["file-scan-tasks"][0]["data-file"]["file-path"]
    assert s3(keys, path).ok
    revision = lake.audit()[-1]["policy_revision"]
    after(lake, "applied", in_place(lake, TIGHTER))
    assert "low_ids" in s3(keys, path).text
    assert "low_ids" in message(rae.get(table_path("demo.regions", "plan", plan["plan-id"])), 403)
    assert s3(untouched["config"], untouched["metadata-location"]).ok
    assert ids(lake) == [1]
    assert lake.metric("iceveil_policy_revision_info", revision=revision) == 0
    assert lake.metric("iceveil_policy_revision_info", revision=lake.audit()[-1]["policy_revision"]) == 1


def test_a_broken_file_keeps_the_last_good_policies_whole(lake):
    broken = TIGHTER | {
        "masks": {"mask_email": {"expression": "nope(val)", "attach": [{"table": "a.b", "column": "c"}]}}
    }
    after(lake, "failed", lambda: lake.write("policies.yaml", broken))
    assert ids(lake) == [1, 2, 4]
    assert column(lake.client("rae", RESTRICTED), "demo.user_info", "email") == [MASKED] * 3
    assert lake.metric("iceveil_policy_stale") == 1
    assert "masks.mask_email.expression" in lake.log()


def test_a_file_cut_short_waits_for_sighup_even_if_another_file_is_replaced_meanwhile(lake):
    after(lake, "held", in_place(lake, WITHOUT_FILTER))
    after(lake, "held", lambda: lake.write("iceveil.yaml", lake.settings))
    assert ids(lake) == [1, 2, 4]
    assert "drops public_only" in lake.log()
    after(lake, "applied", lambda: lake.process.send_signal(signal.SIGHUP))
    assert ids(lake) == [1, 2, 3, 4, 5]


def test_an_expression_cut_short_waits_too(lake):
    longer = story_policies(row_filters={"public_only": {"expression": "visibility = 'PUBLIC' AND id > 1"}})
    lake.reload(longer)
    after(
        lake,
        "held",
        in_place(lake, story_policies(row_filters={"public_only": {"expression": "visibility = 'PUBLIC'"}})),
    )
    assert ids(lake) == [2, 4]


@pytest.mark.parametrize("section", ["users", "roles"])
def test_a_file_cut_short_of_what_gives_a_user_a_denied_role_waits_too(lake, section):
    denying = story_policies(
        denies={"no_temps": {"roles": ["TEMP"], "tables": ["demo.*"]}},
        roles={"INTERN": {"inherits": ["JUNIOR"]}, "JUNIOR": {"inherits": ["TEMP"]}},
        users={"rae": {"roles": ["INTERN"]}},
    )
    lake.reload(denying)
    after(lake, "held", in_place(lake, {key: value for key, value in denying.items() if key != section}))
    assert "no_temps" in message(lake.http("rae", RESTRICTED).get(table_path("demo.regions")), 403)


def test_taking_an_exempting_role_from_a_user_does_not_wait(lake):
    lake.reload(story_policies(users={"rae": {"roles": [FULL]}}))
    assert ids(lake) == [1, 2, 3, 4, 5]
    after(lake, "applied", in_place(lake, WHOLE))
    assert ids(lake) == [1, 2, 4]


def test_a_config_maps_symlink_swap_may_remove_a_restriction(lake):
    def swap(version, content):
        (lake.directory / version).mkdir()
        (lake.directory / version / "policies.yaml").write_text(yaml.safe_dump(content))
        (lake.directory / "..next").symlink_to(version)
        (lake.directory / "..next").replace(lake.directory / "..data")

    swap("..1", WHOLE)
    (lake.directory / "link").symlink_to("..data/policies.yaml")
    after(lake, "applied", lambda: (lake.directory / "link").replace(lake.directory / "policies.yaml"))
    after(lake, "applied", lambda: swap("..2", WITHOUT_FILTER))
    assert ids(lake) == [1, 2, 3, 4, 5]
