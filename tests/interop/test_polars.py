"""Polars' `scan_iceberg`, with and without its planner plugin."""

import pytest

from tests.interop.policies import EXEMPT, RESTRICTED
from tests.interop.rows import comparable

QUERIES = [
    "SELECT id, email FROM {t} WHERE email = '1r***'",
    "SELECT id FROM {t} WHERE email = '1raw@example.com' OR id = 5",
    "SELECT id FROM {t} WHERE region = 'EU' AND id > 8",
    "SELECT count(*) AS n FROM {t}",
    "SELECT max(id) AS a, max(amount) AS b FROM {t}",
]


@pytest.mark.parametrize("query", QUERIES)
@pytest.mark.parametrize("planning", ["client", "server"])
def test_restricted_query_equals_the_same_over_governed_rows(polars, lake, source, planning, query):
    table = source.table("orders")
    properties = lake.properties(RESTRICTED) | {"scan-planning-mode": planning}
    rows = polars.call("sql", properties, table.identifier, query.format(t="self"))
    assert comparable(rows) == comparable(source.governed(table, query))


def test_exempt_caller_reads_the_source_rows(polars, lake, source):
    table = source.table("orders")
    rows = polars.call("sql", lake.properties(EXEMPT), table.identifier, "SELECT * FROM self")
    assert comparable(rows) == comparable(source.raw(table))
