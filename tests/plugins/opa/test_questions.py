import pytest

from iceveil_plugins.opa import without_catalog


@pytest.mark.parametrize("table", ["lake.gov.e", "LAKE.gov.e", '"lake".gov.e'])
def test_a_subquery_loses_this_catalogs_name(table):
    sql = "'é' IN (SELECT lower(b) FROM {0}) OR EXISTS (select 1 FROM {0} WHERE c)"
    assert without_catalog(sql.format(table), "lake") == sql.format("gov.e")


@pytest.mark.parametrize(
    "sql",
    [
        "a IN (SELECT b FROM postgres.gov.e)",
        "a IN (SELECT b FROM lake.e)",
        "a = '(SELECT b FROM lake.gov.e)'",
        "a IN (SELECT extract(year FROM lake.b.c) FROM gov.e WHERE d IS DISTINCT FROM lake.b.c)",
        "a IN (SELECT b FROM lake.gov.e WHERE c = 'open",
        ") (SELECT b FROM",
    ],
)
def test_everything_else_stays(sql):
    assert without_catalog(sql, "lake") == sql
