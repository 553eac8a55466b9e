"""Markings follow what Spark writes, and lift when `iceveil markings show` says that they will."""

import json
import uuid
from dataclasses import dataclass

import pytest
import yaml

from tests.interop.lake import Lake, proxy_for
from tests.interop.stack.spark import CURRENT, Spark
from tests.interop.stack.worker import EngineError

MARKINGS = {
    "markings": {"PII": {"roles": ["CLEARED", "READER"], "approvers": ["OFFICER"], "tables": ["marked.customers"]}},
    "lineage": {"marked.totals": ["marked.customers"], "marked.report": ["marked.totals"]},
}
RULES = {
    "grants": [
        {"roles": ["CLEARED", "UNCLEARED"], "tables": ["marked.*"], "privileges": ["write", "manage"]},
        {"roles": ["READER"], "tables": ["marked.*"], "privileges": ["read"]},
    ]
}
FROM_CUSTOMERS = {"snapshot-property.iceveil.inputs": "marked.customers"}


@dataclass(frozen=True)
class Table:
    spark: Spark
    lake: Lake
    name: str

    def sql(self, statement, role="cleared"):
        return self.spark.sql(statement.format(t=f"{role}.{self.name}", catalog=role))

    def write_marked(self, suffix=""):
        target = f"cleared.{self.name}{suffix}"
        self.spark.worker.call("append", target, "SELECT id FROM cleared.marked.customers", FROM_CUSTOMERS)

    def snapshots(self):
        rows = self.sql(
            "SELECT snapshot_id, summary['iceveil.markings'] AS stamp FROM {t}.snapshots ORDER BY committed_at"
        )
        return {row["snapshot_id"]: row["stamp"] for row in rows}

    def marked(self):
        return [number for number, stamp in self.snapshots().items() if stamp]

    def expire(self, ids, role="cleared"):
        numbers = ", ".join(f"{number}L" for number in ids)
        self.sql(f"CALL {role}.system.expire_snapshots(table => '{self.name}', snapshot_ids => ARRAY({numbers}))", role)

    def ids_for_the_uncleared(self):
        return sorted(row["id"] for row in self.sql("SELECT id FROM {t}", "uncleared"))

    def assert_restricted(self):
        for statement in ("SELECT id FROM {t}", "INSERT INTO {t} VALUES (9)"):
            with pytest.raises(EngineError, match="marking PII"):
                self.sql(statement, "uncleared")

    def markings(self, role, verb, *arguments):
        done = self.lake.deployment.run(
            "markings", verb, self.name, *arguments, "--json", "--token", self.lake.token(role)
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


@pytest.fixture(scope="module")
def named(spark_of, iceberg_rest, tmp_path_factory):
    """Gives a table by name, in a Spark that has a catalog for each role."""
    folder, spark = tmp_path_factory.mktemp("proxy"), spark_of(CURRENT)
    (folder / "markings.yaml").write_text(yaml.safe_dump(MARKINGS))
    policy = [{"plugin": "rules", "file": "policies.yaml"}, {"plugin": "markings", "file": "markings.yaml"}]
    with proxy_for(iceberg_rest, folder, RULES, policy=policy) as lake:
        for role in ("CLEARED", "UNCLEARED", "READER"):
            spark.attach(role.lower(), lake.properties(role) | {"cache-enabled": "false"})
        spark.sql("CREATE NAMESPACE cleared.marked")
        spark.sql("CREATE TABLE cleared.marked.customers USING iceberg AS SELECT 100 AS id")
        yield lambda name: Table(spark, lake, f"marked.{name}")


@pytest.fixture
def table(named):
    """Open to all, with one row."""
    table = named(f"t{uuid.uuid4().hex}")
    table.sql("CREATE TABLE {t} USING iceberg AS SELECT 1 AS id", "uncleared")
    return table


@pytest.fixture
def branched(table):
    """With a marked snapshot on the branch `side`."""
    table.sql("ALTER TABLE {t} CREATE BRANCH side")
    table.write_marked(".branch_side")
    return table


def test_a_marked_side_branch_restricts_main(branched):
    branched.assert_restricted()
    assert branched.sql("SELECT id FROM {t}") == [{"id": 1}]


def test_dropping_the_branch_lifts_nothing_until_its_snapshot_expires(branched):
    branched.sql("ALTER TABLE {t} DROP BRANCH side")
    branched.assert_restricted()
    branched.expire(branched.marked())
    assert branched.ids_for_the_uncleared() == [1]


def test_a_replace_lifts_nothing_until_the_marked_snapshot_expires(table):
    table.write_marked()
    table.sql("REPLACE TABLE {t} USING iceberg AS SELECT 2 AS id")
    table.assert_restricted()
    table.expire(table.marked())
    assert table.ids_for_the_uncleared() == [2]


def test_an_append_stays_marked_after_its_parent_expires(table):
    table.write_marked()
    parents = list(table.snapshots())
    table.sql("INSERT INTO {t} VALUES (2)")
    table.expire(parents)
    assert list(table.snapshots().values()) == ["PII"]
    table.assert_restricted()


@pytest.mark.parametrize(("role", "cause"), [("uncleared", "marking PII"), ("reader", "write")])
def test_only_a_holder_who_may_write_can_clean_up(branched, role, cause):
    with pytest.raises(EngineError, match=cause):
        branched.sql("ALTER TABLE {t} DROP BRANCH side", role)
    branched.sql("ALTER TABLE {t} DROP BRANCH side")
    with pytest.raises(EngineError, match=cause):
        branched.expire(branched.marked(), role)
    branched.assert_restricted()


def test_a_stop_lifts_the_marking_with_no_rebuild(named):
    totals, report = named("totals"), named("report")
    totals.sql("CREATE TABLE {t} USING iceberg AS SELECT id FROM cleared.marked.customers")
    [first] = totals.marked()
    totals.markings("CLEARED", "stop-propagating", "PII", "--reason", "totals only")
    totals.assert_restricted()
    totals.markings("OFFICER", "approve", "PII")

    totals.sql("INSERT INTO {t} SELECT id + 1 FROM cleared.marked.customers")
    assert totals.ids_for_the_uncleared() == [100, 101]
    assert totals.sql(f"SELECT id FROM {{t}} VERSION AS OF {first}", "uncleared") == [{"id": 100}]
    report.sql("CREATE TABLE {t} USING iceberg AS SELECT id FROM uncleared.marked.totals", "uncleared")

    totals.sql("REPLACE TABLE {t} USING iceberg AS SELECT 7 AS id")
    assert totals.ids_for_the_uncleared() == [7]
    totals.markings("OFFICER", "withdraw", "PII")
    totals.assert_restricted()
    assert report.ids_for_the_uncleared() == [100, 101]


def test_a_cherry_pick_keeps_the_marking_after_its_source_expires(branched):
    [source] = branched.marked()
    branched.sql("INSERT INTO {t} VALUES (2)")
    branched.sql(f"CALL cleared.system.cherrypick_snapshot('{branched.name}', {source}L)")
    branched.sql("ALTER TABLE {t} DROP BRANCH side")
    branched.expire([source])
    branched.assert_restricted()


def test_the_steps_that_show_prints_clear_the_marking(branched):
    branched.sql(f"ALTER TABLE {{t}} CREATE TAG `v-1` AS OF VERSION {branched.marked()[0]}")
    [entry] = branched.markings("OFFICER", "show")["markings"]
    [previous] = branched.spark.sql("SELECT current_catalog() AS name")
    branched.spark.sql("USE cleared")
    try:
        for statement in entry["steps"][:-1]:
            branched.spark.sql(statement)
    finally:
        branched.spark.sql(f"USE {previous['name']}")
    assert branched.ids_for_the_uncleared() == [1]
