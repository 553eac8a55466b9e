"""A table of people with one mask and one row filter, and what a restricted caller must read from it."""

import random

import pyarrow as pa

from tests.invariants.crawl import parquet_rows, planned_rows, reachable
from tests.support.story import FULL, MASKED, RESTRICTED, grant

POLICIES = {
    "grants": [grant(FULL, "**", "write", "manage"), grant(RESTRICTED, "**", "read")],
    "masks": {
        "mask_email": {
            "expression": f"'{MASKED}'",
            "except_roles": [FULL],
            "attach": [{"table": "lake.*", "column": "email"}],
        }
    },
    "row_filters": {"no_negatives": {"expression": "id >= 0", "except_roles": [FULL], "attach": [{"table": "lake.*"}]}},
}


def people(number, padding=0):
    """One visible row and one that is filtered out. The padding does not compress."""
    return pa.table({"id": [number, -1], "email": ["raw@example.com"] * 2, "photo": [random.randbytes(padding), b""]})


def make_people(proxy, name, files=2, padding=0):
    """Its visible rows have the ids 0 to `files` - 1."""
    table = proxy.catalog.sql.create_table(name, people(0).schema)
    with table.transaction() as transaction:
        for number in range(files):
            transaction.append(people(number, padding))
    return table


def ids_of(rows):
    assert all(row["email"] == MASKED for row in rows)
    return sorted(row["id"] for row in rows)


def by_plan(http, name):
    return ids_of(planned_rows(http.plan(name)))


def by_manifests(http, name):
    loaded = http.load(name)
    del loaded["metadata"]["snapshots"][:-1]
    files = [response.content for path, response in reachable(loaded).items() if path.endswith(".parquet")]
    return ids_of([row for content in files for row in parquet_rows(content)])


def manifest_list(loaded):
    return loaded["metadata"]["snapshots"][-1]["manifest-list"]
