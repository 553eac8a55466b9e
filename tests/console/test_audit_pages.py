"""Which records a search of the trail shows, links to and exports."""

import asyncio

from tests.console.lake import SETTINGS, steward, text_of
from tests.support.audit_trail import make_record, write_trail
from tests.support.deployment import Deployment


def served(user, name="crm.people"):
    column = {"columnId": 1, "columnName": "email", "masked": False}
    table = {"objectDomain": "TABLE", "objectName": name, "objectId": "one table", "columns": [column]}
    details = {"irc_event_type": "ServeFiles", "bytes_served": 9}
    return make_record(user, user_name=user, direct_objects_accessed=[table], additional_properties=details)


def test_a_link_gains_no_record_that_began_before_it_and_was_written_after(filled_catalog, tmp_path):
    prompt, tardy = served("prompt"), served("tardy")
    with Deployment(tmp_path, filled_catalog.uri, {}, SETTINGS) as proxy:
        browser = steward(proxy)
        asyncio.run(write_trail(tmp_path / "audit", [prompt]))
        shown = browser.get("audit", column="email")
        asyncio.run(write_trail(tmp_path / "audit", [tardy]))
        for url in (shown.url, shown.url.replace("/audit?", "/audit.csv?")):
            text = browser.http.get(url).text
            assert "prompt" in text and "tardy" not in text
        assert "tardy clear" in text_of(browser.get("audit", column="email"))


def test_the_records_and_the_export_of_a_column_follow_a_renamed_table(filled_catalog, tmp_path):
    asyncio.run(write_trail(tmp_path / "audit", [served("early", "old.name"), served("late")]))
    with Deployment(tmp_path, filled_catalog.uri, {}, SETTINGS) as proxy:
        browser, search = steward(proxy), {"table": "crm.people", "column": "email"}
        assert "early ServeFiles old.name" in text_of(browser.get("audit", **search))
        assert '"early"' in browser.get("audit.csv", **search).text
