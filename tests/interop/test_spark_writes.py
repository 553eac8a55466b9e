"""Spark's writes commit for an exempt caller, and for a restricted one change nothing and say why."""

import pytest

from tests.interop.lake import BUCKET
from tests.interop.policies import SCRATCH_POLICY
from tests.interop.rows import comparable
from tests.interop.stack.worker import EngineError
from tests.interop.zoo import MERGE_ON_READ, create, insert

WRITES = {
    "insert": "INSERT INTO {t} VALUES (100, 'new@example.com', 'EU')",
    "overwrite": "INSERT OVERWRITE {t} VALUES (100, 'new@example.com', 'EU')",
    "update": "UPDATE {t} SET region = 'ASIA' WHERE id = 1",
    "delete": "DELETE FROM {t} WHERE id = 1",
    "delete-all": "DELETE FROM {t}",
    "merge": "MERGE INTO {t} t USING (SELECT 1 AS id UNION SELECT 100) s ON t.id = s.id "
    "WHEN MATCHED THEN UPDATE SET region = 'ASIA' WHEN NOT MATCHED THEN INSERT (id, email, region) "
    "VALUES (s.id, 'new@example.com', 'EU')",
    "alter": "ALTER TABLE {t} ADD COLUMN note string",
}
CASES = [(name, {}) for name in WRITES] + [(name, MERGE_ON_READ) for name in ("update", "delete", "merge")]
every_write = pytest.mark.parametrize(
    ("write", "properties"), CASES, ids=[f"{name}{'-on-read' if mode else ''}" for name, mode in CASES]
)


@every_write
def test_restricted_write_names_the_policy_and_changes_nothing(spark, source, minio, write, properties):
    table = source.scratch(create(**properties), insert(0, 8))
    before = source.raw(table), minio.keys(BUCKET)
    with pytest.raises(EngineError, match=SCRATCH_POLICY):
        spark.sql(WRITES[write].format(t=table.sql_name("restricted")))
    assert (source.raw(table), minio.keys(BUCKET)) == before


@every_write
def test_exempt_write_does_what_it_does_without_the_proxy(spark, source, write, properties):
    steps = create(**properties), insert(0, 8)
    table, twin = source.scratch(*steps), source.scratch(*steps, WRITES[write])
    spark.sql(WRITES[write].format(t=table.sql_name("exempt")))
    assert comparable(source.raw(table)) == comparable(source.raw(twin))
    assert comparable(spark.sql(f"SELECT * FROM {table.sql_name('restricted')}")) == comparable(source.governed(twin))


def test_restricted_session_sees_a_later_commit(spark, source):
    table = source.scratch()
    name = table.sql_name("restricted")
    assert len(spark.sql(f"SELECT * FROM {name}")) == 4
    source.raw(table, insert(8, 16))
    spark.sql(f"REFRESH TABLE {name}")
    assert len(spark.sql(f"SELECT * FROM {name}")) == 8


def test_exempt_caller_maintains_a_table(spark, source):
    table = source.scratch(create(**MERGE_ON_READ), insert(0, 8), insert(8, 16), WRITES["delete"])
    rows = comparable(source.governed(table))
    name = table.policy_name
    [result] = spark.sql(
        f"CALL exempt.system.rewrite_data_files(table => '{name}', options => map('rewrite-all', 'true'))"
    )
    assert result["rewritten_data_files_count"] == 2
    spark.sql(f"CALL exempt.system.expire_snapshots('{name}', timestamp'2999-01-01 00:00:00')")
    assert len(source.raw(table, "SELECT * FROM {t}.snapshots")) == 1
    assert comparable(spark.sql(f"SELECT * FROM {table.sql_name('restricted')}")) == rows
