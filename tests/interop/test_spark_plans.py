"""The life of a plan as Iceberg's Java client leads it: polled, cancelled early, and read long after."""

import time

import pytest

from tests.interop.lake import events, proxy_for
from tests.interop.rows import comparable
from tests.interop.stack.spark import CURRENT, NEWEST

KEY_SECONDS = 10


@pytest.fixture(params=[CURRENT, pytest.param(NEWEST, marks=pytest.mark.full)], ids=str)
def spark(request, spark_of, lake):
    session = spark_of(request.param)
    lake.attach_to(session)
    return session


def test_quick_plan_is_answered_inline(spark, source, lake):
    table = source.scratch()
    with lake.recording() as records:
        spark.sql(f"SELECT * FROM {table.sql_name('restricted')}")
    assert "PlanTableScan" in events(records)
    assert "FetchPlanningResult" not in events(records)


def test_slow_plan_is_submitted_and_polled(spark, source, iceberg_rest, tmp_path):
    table = source.table("orders")
    with proxy_for(iceberg_rest, tmp_path, limits={"plan_wait": "0s"}) as lake:
        lake.attach_to(spark, "_polling")
        rows = spark.sql(f"SELECT * FROM {table.sql_name('restricted_polling')}")
        assert "FetchPlanningResult" in events(lake.deployment.audit())
    assert comparable(rows) == comparable(source.governed(table))


def test_files_are_read_after_the_plan_is_cancelled(spark, source, lake):
    table = source.scratch()
    with lake.recording() as records:
        spark.worker.call("plan", f"SELECT * FROM {table.sql_name('restricted')}")
    assert "CancelPlanning" in events(records)
    assert comparable(spark.worker.call("run_planned")) == comparable(source.governed(table))


def test_query_outlives_its_keys(spark, source, iceberg_rest, tmp_path):
    table = source.scratch()
    with proxy_for(iceberg_rest, tmp_path, store={"key_ttl": f"{KEY_SECONDS}s"}) as lake:
        lake.attach_to(spark, "_short_keys")
        spark.worker.call("plan", f"SELECT * FROM {table.sql_name('restricted_short_keys')}")
        time.sleep(KEY_SECONDS + 1)
        with lake.recording() as records:
            rows = spark.worker.call("run_planned")
    assert "LoadCredentials" in events(records)
    assert comparable(rows) == comparable(source.governed(table))
