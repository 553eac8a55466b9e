"""A link to a search of the trail gives the rows that were on the screen."""

import asyncio

from tests.console.lake import SETTINGS, steward, text_of
from tests.support.audit_trail import make_record, write_trail
from tests.support.deployment import Deployment


def served(user):
    column = {"columnId": 1, "columnName": "email", "masked": False}
    table = {"objectDomain": "TABLE", "objectName": "crm.people", "objectId": None, "columns": [column]}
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
