"""Joins, nested and scalar subqueries, against DuckDB."""

import pickle
import random

import duckdb
import polars as pl
import pytest

from iceveil.api import Refusal
from iceveil.policy import MappingTable, fold, lint, mapping_tables
from iceveil.policy.schema_changes import check_mapping_change
from iceveil.policy.sql import parse
from iceveil.policy.tree import subqueries_of
from tests.policy.kit import (
    TODAY,
    arrow,
    caller,
    columns,
    mapping,
    mask,
    read,
    resolved,
    row_filter,
    run,
    schema_of,
    struct,
    table_of,
)

FIELDS = columns(id="long", area="string", n="long")
GOV = {
    "members": columns(who="string", team="int"),
    "teams": columns(team="long", region="string", level="int"),
    "regions": columns(code="string", label="string"),
}
SCHEMAS = {("gov", name): schema_of(fields) for name, fields in GOV.items()}
MINE = "gov.members m JOIN gov.teams t ON m.team = t.team WHERE m.who = current_user()"
CONDITIONS = [
    f"area IN (SELECT t.region FROM {MINE})",
    f"area NOT IN (SELECT region FROM {MINE} AND level > 1)",
    f"EXISTS (SELECT 1 FROM {MINE} AND (t.region = area OR t.level = orders.n))",
    f"NOT EXISTS (SELECT 1 FROM {MINE} AND region = area AND m.team < t.level)",
    "n IN (SELECT level FROM gov.teams, gov.members WHERE members.team + 1 = gov.teams.team AND who = 'bo')",
    "area IN (SELECT r.label FROM gov.regions r JOIN gov.teams t ON t.region = r.code "
    "INNER JOIN gov.members m ON m.team = t.team AND m.who = current_user())",
    "n IN (SELECT b.team FROM gov.members a JOIN gov.members b ON a.who = b.who WHERE a.team = 1)",
    "area IN (SELECT region FROM gov.teams WHERE team IN (SELECT team FROM gov.members WHERE who = current_user()))",
    "area NOT IN (SELECT region FROM gov.teams t WHERE t.team NOT IN (SELECT team FROM gov.members WHERE who = 'bo'))",
    "EXISTS (SELECT 1 FROM gov.teams t WHERE t.level = n AND EXISTS (SELECT 1 FROM gov.regions WHERE code = t.region))",
    f"n <= (SELECT max(t.level) FROM {MINE})",
    f"(SELECT count(*) FROM {MINE}) > n",
    f"(SELECT count(t.level) FROM {MINE} AND t.region = area) = n",
    "(SELECT count(*) FROM gov.members) > n * 2",
    "(SELECT min(level) FROM gov.teams WHERE region = area AND team = n) < 2",
    "(SELECT r.label FROM gov.regions r WHERE r.code = area) <> 'a'",
    "area = (SELECT label FROM gov.regions WHERE code = 'b')",
    "n IN (SELECT team FROM gov.teams WHERE level = (SELECT max(team) FROM gov.members WHERE who = 'bo'))",
]


def tables(seed):
    choice = random.Random(seed).choice
    words, numbers = ["a", "b", "c", None], [0, 1, 2, 3, None]
    return {
        "members": [(choice(["ana", "bo", None]), choice(numbers)) for _ in range(choice([0, 4, 9, 9]))],
        "teams": [(choice(numbers), choice(words), choice(numbers)) for _ in range(choice([3, 9]))],
        "regions": [(code, choice(words)) for code in words[1:]],
    }


def mappings_of(rows):
    return {("gov", name): mapping(GOV[name], rows[name]) for name in GOV}


ORDERS = [(i, *pair) for i, pair in enumerate((a, n) for a in ("a", "b", "c", None) for n in (0, 1, 2, 3, None))]


@pytest.fixture(scope="module")
def samples():
    """Twelve sets of mapping tables, each with a DuckDB cursor on a database that holds them and the orders."""
    with duckdb.connect(config={"threads": 1}) as duck:
        found = []
        for seed in range(12):
            cursor = duck.cursor()
            cursor.execute(f"ATTACH ':memory:' AS s{seed}; USE s{seed}; CREATE SCHEMA gov")
            cursor.from_arrow(arrow(FIELDS, ORDERS)).create("orders")
            for name, content in tables(seed).items():
                cursor.from_arrow(arrow(GOV[name], content)).create(f"gov.{name}")
            found.append((cursor, mappings_of(tables(seed))))
        yield found


@pytest.mark.parametrize("sql", CONDITIONS)
def test_the_same_result_as_duckdb(samples, sql):
    assert lint([row_filter(sql)], table_of(FIELDS), SCHEMAS, ("sales", "orders")) == []
    theirs, seen = sql.replace("current_user()", "'ana'"), set()
    for duck, mappings in samples:
        expected = [value for (value,) in duck.execute(f"SELECT {theirs} FROM orders ORDER BY id").fetchall()]
        kept = read(FIELDS, ORDERS, row_filter(sql), mappings=mappings)
        assert kept == [row for row, keeps in zip(ORDERS, expected, strict=True) if keeps]
        values = read(FIELDS, ORDERS, mask("id", f"CAST({sql} AS BIGINT)"), mappings=mappings)
        assert [row[0] for row in values] == expected
        seen |= set(expected)
    assert seen >= {True, False}


def test_every_table_is_loaded_linted_and_guarded():
    sql = f"area IN (SELECT region FROM {MINE} AND EXISTS (SELECT 1 FROM gov.regions WHERE code = t.region))"
    assert fold([[row_filter(sql)]], caller(), TODAY).mapping_tables == set(SCHEMAS)
    for name in SCHEMAS:
        others = {key: each for key, each in mappings_of(tables(1)).items() if key != name}
        assert f"gov.{name[1]} is missing" in resolved(table_of(FIELDS), row_filter(sql), mappings=others).fault
        [finding] = lint([row_filter(sql)], table_of(FIELDS), {key: SCHEMAS[key] for key in others})
        assert finding.missing_table == f"gov.{name[1]}"

    def is_guarded(table, column):
        after = struct(*(each for each in GOV[table] if each["name"] != column))
        try:
            for subquery in (each for each in subqueries_of(parse(sql)) if ("gov", table) in each.tables):
                check_mapping_change("p", subquery, struct(*GOV[table]), after, subquery.tables.index(("gov", table)))
        except Refusal:
            return True
        return False

    unguarded = {
        each["name"] for table, fields in GOV.items() for each in fields if not is_guarded(table, each["name"])
    }
    assert unguarded == {"level", "label"}


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        (f"n IN (SELECT team FROM {MINE})", "team is a column of several tables"),
        ("n IN (SELECT level FROM gov.teams t JOIN gov.members m ON m.team < t.team)", "joined to another by ="),
        ("n IN (SELECT level FROM gov.teams t JOIN gov.members m ON m.who = t.team)", "do not go together"),
        (
            "n IN (SELECT level FROM gov.teams t JOIN gov.members m ON CAST(m.who AS INT) = t.team)",
            "cannot be computed",
        ),
        ("n IN (SELECT level FROM gov.teams t JOIN gov.members m ON m.team = t.team)", "more than 3 rows"),
        ("n = (SELECT level FROM gov.teams)", "gives several"),
        ("n = (SELECT level FROM gov.teams t WHERE t.region = area)", "gives several"),
        (
            "n IN (SELECT level FROM gov.teams WHERE EXISTS (SELECT 1 FROM gov.members m WHERE m.who = area))",
            "no column",
        ),
    ],
)
def test_what_has_no_clear_answer_refuses_the_read(sql, cause, monkeypatch):
    monkeypatch.setattr(mapping_tables, "MOST_JOINED_ROWS", 3)
    rows = {"members": [("ana", 1), ("bo", 1)], "teams": [(1, "a", 1), (1, "a", 2)], "regions": []}
    assert cause in resolved(table_of(FIELDS), row_filter(sql), mappings=mappings_of(rows)).fault


def test_a_mask_can_take_its_value_from_a_mapping_table():
    policy = mask("area", "coalesce((SELECT label FROM gov.regions WHERE code = val), '?')")
    mappings = {("gov", "regions"): mapping(GOV["regions"], [("a", "A" * 99), ("a", "A" * 99), ("b", None)])}
    assert read(FIELDS, [(1, "a", 0), (2, "b", 0)], policy, mappings=mappings) == [(1, "A" * 99, 0), (2, "?", 0)]
    resolution = resolved(table_of(FIELDS), policy, mappings=mappings)
    assert resolution.evaluations[0].folded.endswith("WHEN 'b' THEN NULL END, '?')")
    assert resolution.redaction.compile(schema_of(FIELDS)).output_sizes[2].constant == 99


def test_a_scalar_subquery_can_give_a_date_and_can_exempt_a_caller():
    fields = columns(day="date")
    mappings = {("gov", "days"): mapping(fields, [(1,), (3,)])}
    policy = row_filter("day < (SELECT max(day) FROM gov.days)")
    assert len(read(fields, [(2,), (3,), (None,)], policy, mappings=mappings)) == 1
    assert (
        resolved(table_of(fields), row_filter("(SELECT count(*) FROM gov.days) > 1"), mappings=mappings).applied == ()
    )


@pytest.mark.parametrize(("column", "key"), [("id", "long"), ("id", "int"), ("area", "string")])
def test_rows_follow_a_parent_with_many_keys(column, key):
    types = {"long": pl.Int64, "int": pl.Int32, "string": pl.String}
    parent = pl.select(k=pl.int_range(10, 300_000).cast(types[key]), part=pl.int_range(10, 300_000) % 2).to_arrow()
    mappings = {("gov", "p"): MappingTable("1", schema_of(columns(k=key, part="long")), parent.select)}
    policy = row_filter(f"{column} IN (SELECT k FROM gov.p WHERE part = 0)")
    redaction = pickle.loads(pickle.dumps(resolved(table_of(FIELDS), policy, mappings=mappings).redaction))
    rows = [(i, i and str(i), 0) for i in (2, 10, 11, None, 299_998, 299_999, 999_999)]
    assert run(redaction.compile(schema_of(FIELDS)), arrow(FIELDS, rows))["id"].to_list() == [10, 299_998]
