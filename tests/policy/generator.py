"""Random rows, and random expressions written both for iceveil and for DuckDB."""

import re
from datetime import UTC, date, datetime
from decimal import Decimal

from tests.policy.kit import caller, columns, mapping

FIELDS = columns(
    id="long", b="boolean", i="int", n="long", d="decimal(12, 2)", f="double", s="string", u="string", day="date",
    at="timestamptz",
)  # fmt: skip
WORDS = [
    "",
    "a",
    "EU",
    "eu",
    " a b ",
    "a%b",
    "a_b",
    "a\nb",
    "é",
    "e\u0301",
    "日本語です",
    "😀a😀",
    "it's",
    "a.b",
    "12",
    "a\\b",
]
POOLS = {
    "b": [True, False],
    "i": [0, 1, -1, 2, 3, 7, -13, 100],
    "n": [0, 1, -2, 3, 5, 100, -999],
    "d": [Decimal(text) for text in ("0.00", "1.00", "-1.50", "2.50", "0.05", "-99.99", "100.00")],
    "f": [0.0, 1.0, -1.5, 2.5, 0.25, 100.0, float("nan"), float("inf")],
    "s": WORDS,
    "u": WORDS,
    "day": [date(2024, 2, 29), date(2023, 12, 31), date(1969, 12, 31), date(2024, 1, 31)],
    "at": [
        datetime(2024, 2, 29, tzinfo=UTC),
        datetime(1969, 12, 31, 23, 59, 59, 5, UTC),
        datetime(2024, 7, 1, 9, tzinfo=UTC),
    ],
}
WHO = caller("A", inherited=["B"], user="it's", region="EU")
GRANT_FIELDS = columns(who="string", word="string", num="long")
GRANTS = [
    ("it's", "EU", 1), ("it's", "é", 3), ("it's", None, 7), ("it's", "a", None), ("bo", "eu", 2), ("bo", "a", 0),
    (None, "12", 100),
]  # fmt: skip
MAPPINGS = {("gov", "grants"): mapping(GRANT_FIELDS, GRANTS)}
RESULT_COLUMNS = {"B": "b", "I": "n", "D": "d", "S": "s", "T": "day"}

# A form is one text for both engines, or iceveil's and then DuckDB's. {B} stands for a condition, {I} an integer,
# {D} a decimal, {F} a double, {S} a string, {T} a date and {Z} a timestamp; DuckDB's text numbers them.
COMPARISONS = [f"{{{kind}}} {test} {{{kind}}}" for kind in "IDFSTZ" for test in ("=", "<>", "<", ">=")]
FORMS = {
    "B": [
        *COMPARISONS,
        *["{B} AND {B}", "{B} OR {B}", "NOT {B}"] * 5,
        "{I} <= {D}", "{F} > {I}", "{T} <= {Z}", "{B} = {B}", "{S} IS NULL", "{I} IS NOT NULL", "{B} IS TRUE",
        "{B} IS NOT FALSE", "{S} IS DISTINCT FROM {S}", "{I} IS NOT DISTINCT FROM {I}", "{I} BETWEEN {I} AND {I}",
        "{D} NOT BETWEEN 0 AND 2.5", "{S} IN ('EU', 'é', '')", "{I} NOT IN (1, 3, NULL)", "{I} IN ({I}, 2.5, 7)",
        "{D} IN (1, 2.5)", "{F} IN (1, 0.25)", "{T} IN ('2024-02-29', DATE '2023-12-31')", "{S} LIKE 'a%b'",
        "{S} NOT LIKE '_'", "{S} LIKE 'a.b'", "{S} LIKE 'a\\b'", "{S} LIKE 'a!%b' ESCAPE '!'", "{S} ILIKE '%É%'",
        "{S} NOT LIKE '%!_%' ESCAPE '!'", "starts_with({S}, {S})", "ends_with({S}, {S})", "contains({S}, {S})",
        "CASE WHEN {B} THEN {B} ELSE {B} END", "CASE WHEN {B} THEN TRUE ELSE FALSE END", "coalesce({B}, {B})",
        ("regexp_like({S}, '^[a-z].')", "regexp_matches({0}, '^[a-z].')"),
        ("is_role_in_session(upper({S}))", "upper({0}) IN ('A', 'B')"),
        ("{S} IN (SELECT DISTINCT g.word FROM gov.grants g WHERE g.who = current_user())",
         "{0} IN (SELECT g.word FROM gov.grants g WHERE g.who = 'it''s')"),
        "{I} NOT IN (SELECT num FROM gov.grants WHERE who = 'bo')",
        "{I} NOT IN (SELECT num FROM gov.grants WHERE who = 'nobody')",
        "{I} IN (SELECT g.num FROM gov.grants g WHERE g.word = s)",
        "{S} NOT IN (SELECT g.word FROM gov.grants g WHERE g.num = i AND g.who IS NOT NULL)",
        "EXISTS (SELECT 1 FROM gov.grants g WHERE g.word = {S} AND {I} = g.num)",
        "EXISTS (SELECT 1 FROM gov.grants WHERE who <> 'bo' AND (s = word OR num = i))",
        "{I} NOT IN (SELECT num FROM gov.grants WHERE word = u)",
        "NOT EXISTS (SELECT * FROM gov.grants g WHERE g.num > 0 AND (g.word = u OR g.num = n))",
    ],
    "I": [
        "{I} + {I}", "{I} - {I}", "{I} * {I}", "-{I}", "abs({I})", "{I} % 3", "{I} % -2", "length({S})",
        "strpos({S}, {S})", "position({S} IN {S})", "year({T})", "month({Z})", "extract(hour FROM {Z})", "quarter({T})",
        "CAST({D} AS BIGINT)", "CAST(floor({D}) AS BIGINT)", "CAST(ceil({D}) AS BIGINT)", "coalesce({I}, {I})",
        "nullif({I}, {I})", "CASE {I} WHEN 1 THEN {I} WHEN {I} THEN 5 END", "TRY_CAST({S} AS BIGINT)",
        "CAST({B} AS BIGINT)", "round({I}, -1)",
        ("bucket_number({I}, 5)", "CAST(floor({0} / 5) AS BIGINT) * 5"),
        ("greatest({I}, {I})", "CASE WHEN {0} > {1} THEN {0} WHEN {0} <= {1} THEN {1} END"),
    ],
    "D": [
        "{D} + {D}", "{D} - {I}", "round({D} * {D}, 2)", "round({D}, 1)", "-{D}", "abs({D})", "{D} % 0.75",
        "CAST({I} AS DECIMAL(18, 2))", "CASE WHEN {B} THEN {D} ELSE {D} END", "CAST({D} * 0.5 AS DECIMAL(18, 2))",
    ],
    "F": [
        "{F} + {F}", "{F} * {I}", "{I} / 10", "{F} / 3", "floor({F})", "abs({F})", "round({F})", "CAST({D} AS DOUBLE)",
    ],
    "S": [
        "{S} || {S}", "lower({S})", "upper({S})", "trim({S})", "ltrim({S})", "rtrim({S}, 'b😀')", "substring({S}, 2)",
        "substring({S} FROM 2 FOR 2)", "left({S}, abs({I}))", "right({S}, abs({I}))", "replace({S}, 'a', '$1')",
        "replace({S}, '.', '')", "lpad({S}, 4, '日')", "rpad({S}, CAST({I} % 5 AS INT), '*')", "repeat('é*', {I} % 4)",
        "CAST({I} AS VARCHAR)", "CAST({T} AS VARCHAR)", "CAST({B} AS VARCHAR)", "coalesce({S}, {S})", "sha256({S})",
        "CASE WHEN {B} THEN {S} WHEN {B} THEN {S} ELSE {S} END", "if({B}, {S}, {S})",
        ("split_part({S}, 'a', 2)", "CASE WHEN {0} IS NOT NULL THEN split_part({0}, 'a', 2) END"),
        ("regexp_replace({S}, '([a-z])', '<\\1$>')", "regexp_replace({0}, '([a-z])', '<\\1$>', 'g')"),
    ],
    "T": [
        "CAST({Z} AS DATE)", "{T} + 30", "CASE WHEN {B} THEN {T} END",
        ("{T} - INTERVAL '1' YEAR", "CAST({0} - INTERVAL '1' YEAR AS DATE)"),
        ("date_add('month', {I} % 50, {T})", "CAST({1} + to_months(CAST({0} % 50 AS INT)) AS DATE)"),
        ("date_trunc('week', {T})", "CAST(date_trunc('week', {0}) AS DATE)"),
        ("truncate_to_month({T})", "CAST(date_trunc('month', {0}) AS DATE)"),
    ],
    "Z": ["date_trunc('hour', {Z})", "{Z} + INTERVAL '36' HOUR", "CAST({T} AS TIMESTAMPTZ)"],
}  # fmt: skip
LEAVES = {"B": ["b"], "I": ["i", "n"], "D": ["d"], "F": ["f"], "S": ["s", "u"], "T": ["day"], "Z": ["at"]}
CONTEXT = {
    "B": [("is_role_in_session('B')", "TRUE"), ("is_role_in_session('C')", "FALSE"),
          ("user_has_tag('region', 'EU')", "TRUE")],
    "S": [("current_user()", "'it''s'"), ("current_role()", "'A'"), ("user_tag('none')", "CAST(NULL AS VARCHAR)")],
    "T": [("current_date()", "DATE '2024-02-29'")],
}  # fmt: skip
TYPES = {
    "B": "BOOLEAN",
    "I": "BIGINT",
    "D": "DECIMAL(12, 2)",
    "F": "DOUBLE",
    "S": "VARCHAR",
    "T": "DATE",
    "Z": "TIMESTAMPTZ",
}


def random_rows(random, count):
    return [
        (id_, *(None if random.random() < 0.15 else random.choice(pool) for pool in POOLS.values()))
        for id_ in range(count)
    ]


def random_expression(random, kind, depth, form=None, constants=0.3):
    """iceveil's SQL and DuckDB's. With `constants` at 1, only a subquery reads a column."""
    if form is None and (depth == 0 or random.random() < 0.15):
        return _leaf(random, kind, constants)
    form = form or random.choice(FORMS[kind])
    ours = form if isinstance(form, str) else form[0]
    parts = [random_expression(random, each, depth - 1, constants=constants) for each in re.findall(r"{(\w)}", ours)]
    numbered = re.sub(r"{\w}", "{}", ours)
    theirs = numbered if isinstance(form, str) else form[1]
    return tuple(f"({text.format(*(part[side] for part in parts))})" for side, text in enumerate((numbered, theirs)))


def _leaf(random, kind, constants):
    name = random.choice(LEAVES[kind])
    if random.random() >= constants:
        return f'"{name}"', f'CAST("{name}" AS {TYPES[kind]})'
    if kind in CONTEXT and random.random() < 0.3:
        return random.choice(CONTEXT[kind])
    value = random.choice([*POOLS[name], None])
    text = "NULL" if value is None else "'" + str(value).replace("'", "''") + "'"
    typed = f"CAST({text} AS {TYPES[kind]})"
    return (f"({value})" if kind in "BID" and value is not None else typed), typed
