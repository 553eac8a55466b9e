"""Expressions and values on which a dialect must agree with its engine, and a way to run them here."""

import random
from datetime import date, datetime, timedelta
from decimal import Decimal

import polars as pl

from iceveil.policy.polars.compiler import Frame
from iceveil.policy.simplify import simplify
from iceveil.policy.sql import parse
from iceveil.policy.tree import ColumnReference, Field, rewrite
from tests.policy.kit import arrow, columns, schema_of

# s and t are any text, and w is text that may be a number, date or boolean. k is small.
TYPES = {
    **dict.fromkeys("stw", "string"),
    **dict.fromkeys("ik", "int"),
    "n": "long",
    "m": "decimal(9,2)",
    "x": "double",
    **dict.fromkeys("de", "date"),
    **dict.fromkeys("pq", "timestamp"),
}
PIECES = [*"abZ019 ,.-@_%\\\n\r\t", "é", "É", "٣", "中", "ana@x.org", "1234", "\u00a0"]
WORDS = [
    *("12", " -7 ", "+3", "1.5", "-2.7", "abc", "", "true", "T", "yes", "no", "0", "1", "FALSE", "99999999999"),
    *("2024-02-29", "2023-02-29", "2024-1-5", "2024-03-01 10:00:00", "2024-03-01T10:00:00"),
]


def rows(count):
    """Seeded rows of `TYPES`, with nulls, month ends and line ends."""
    pick = random.Random(16)

    def text():
        return "".join(pick.choices(PIECES, k=pick.randrange(7))) + pick.choice(["", "", "", "5678\n"])

    def day():
        return date(pick.choice([1969, 2020, 2023, 2024]), pick.randint(1, 4), 1) + timedelta(pick.randint(-4, 1))

    def instant():
        return datetime.fromordinal(day().toordinal()) + timedelta(seconds=pick.choice([0, 1, 3600, 45296.5, 86399]))

    makers = [
        *(text, text, lambda: pick.choice(WORDS)),
        *(lambda: pick.randint(-99999, 99999), lambda: pick.randint(-6, 6), lambda: pick.randint(-(10**14), 10**14)),
        *(lambda: Decimal(pick.randint(-99999, 99999)) / 100, lambda: pick.randint(-400, 400) / 8),
        *(day, day, instant, instant),
    ]
    return [tuple(None if pick.random() < 0.1 else make() for make in makers) for _ in range(count)]


def bound(dialect, sql):
    """The expression's tree over the columns of `TYPES`."""
    ids = {name: i for i, name in enumerate(TYPES, 1)}
    node = simplify(parse(sql, dialect, True))
    return rewrite(node, lambda part: Field(ids[part.path[0]], None) if isinstance(part, ColumnReference) else part)


def evaluate(dialect, sql, values):
    """The expression's value in each row, whatever its type."""
    fields = columns(**TYPES)
    frame = Frame(schema_of(fields).fields, None)
    result = frame.standalone(frame.compile(bound(dialect, sql)))
    return pl.from_arrow(arrow(fields, values)).with_columns(result=result)["result"].to_list()


def _lines(text):
    """A vendor's mask keeps letters without case and shows short values whole, so `$s` has neither."""
    text = text.replace("$s", "concat(replace(s, '中', ''), 'Ab1 c')")
    return [sql.strip() for line in text.strip().splitlines() for sql in line.split(" ; ")]


_EVERY_ENGINE = r"""
    lower(s) ; upper(s) ; length(s) ; trim(s) ; ltrim(s) ; rtrim(s) ; reverse(s) ; s || t ; concat(s, '-', t)
    concat_ws('-', s, t, w) ; replace(s, 'a', 'bc') ; translate(s, 'ab0a', 'é1') ; lpad(s, 5, '*') ; rpad(s, 5, '*')
    substr(s, 2) ; substr(s, 0, 2) ; substring(s, 2, 3) ; coalesce(s, t) ; nullif(k, 1) ; if(k > 0, s, t)
    s LIKE 'a%' ; s NOT LIKE '%_b' ; s < t ; k IN (1, 4, NULL) ; k BETWEEN 0 AND 3 ; i % 7 ; abs(m) ; floor(m) ; ceil(m)
    round(m, 1) ; round(i, -2) ; round(x) ; x / 3 ; i / 7 ; n / -7 ; m * m ; i + n ; year(d) ; month(d) ; day(d)
    hour(p)
    CAST(m AS INT) ; CAST(x AS BIGINT) ; CAST(k AS BOOLEAN) ; CAST(m AS DECIMAL(8, 1)) ; CAST(p AS DATE) ; quarter(d)
    CAST(i AS VARCHAR(20)) ; CAST(m AS VARCHAR(20)) ; d + INTERVAL '1' MONTH ; position('a' IN s)
"""
_SPARK = r"""
    'a\tb\\c\'d\qe\u00e9\101\%' ; "double" || 'x' ; `s` ; s <=> t ; k == 1 ; s LIKE '%\%%' ; s LIKE '%\_%'
    s RLIKE '\\d{4}$' ; s RLIKE '^\\w+$' ; s RLIKE '\\s' ; s RLIKE '^.*$' ; s RLIKE '(?s)^.{3}$' ; s RLIKE '(?i)z'
    s RLIKE '[\\d\\s]{2}' ; s RLIKE '[^\\W_]@' ; s RLIKE '\\p{Alpha}\\Q.\\E' ; s NOT RLIKE '\d' ; s RLIKE '\\p{L}\\D'
    regexp_replace(s, '\\d', '*') ; regexp_replace(s, '.', 'x') ; regexp_replace(s, '\\d{4}$', '####')
    regexp_replace(s, '(\\w)(\\w+)@', '$2\\$$1@') ; regexp_replace(s, '^ +| +$', '') ; regexp_replace(s, '^.*@', '*@')
    regexp_replace(s, '(?:a)(.)', '\\\\$1') ; regexp_extract(s, '(\\w+)@(\\w+)', 2) ; regexp_extract(s, '\\d+$', 0)
    md5(s) ; sha1(s) ; sha2(s, 224) ; sha2(s, 0) ; sha2(s, 384) ; sha2(s, 512) ; instr(s, 'a') ; locate('1', s)
    concat(s, i) ; concat(d, '/', m) ; m / 3 ; i / m ; m / 0.7 ; n / m ; i DIV 7 ; isnull(s) ; nvl(s, 'x')
    btrim(s, 'a ')
    datediff(d, e) ; datediff(p, q) ; date_add(d, k) ; date_sub(p, k) ; trunc(d, 'YEAR') ; trunc(d, 'MM') ; last_day(d)
    dayofweek(d) ; to_date(p) ; date_format(p, 'yyyy-MM-dd HH:mm:ss') ; date_format(d, 'yyyyMM') ; CAST(m AS DECIMAL)
    n + 1L ; s LIKE ANY ('a%', '%4') ; s NOT LIKE ANY ('%a%', '%4%') ; s NOT LIKE ALL ('a%', '%4')
"""
DATABRICKS = _lines(_EVERY_ENGINE + _SPARK.lstrip("\n")) + _lines(r"""
    r'\d' || s ; substr(s, k) ; substr(s, k, 3) ; substr(s, -4) ; substr(s, -4, k) ; left(s, k) ; right(s, k)
    initcap(s)
    greatest(i, k, n) ; least(s, t) ; decode(k, 1, 'a', NULL, 'b', 'c') ; decode(k, 1, 'a') ; nvl2(s, 1, 2)
    hash(s) ; hash(w) ; hash(i) ; hash(n) ; hash(d) ; hash(k > 0) ; mask($s) ; mask(s, 'a', '1', 'A', '█')
    mask(s, NULL, '*', NULL, 'a') ; split_part(s, ',', 2) ; split_part(s, '@', -1) ; contains(s, t) ; startswith(s, 'a')
    try_cast(w AS INT) ; try_cast(w AS BOOLEAN) ; try_cast(w AS DATE) ; try_cast(w AS DECIMAL(5, 1)) ; try_divide(i, k)
    try_cast(w AS DOUBLE) ; try_cast(n AS INT) ; CAST(s AS VARCHAR(2)) ; add_months(d, k) ; date_trunc('MONTH', d)
    timestampdiff(MONTH, p, q) ; timestampdiff(YEAR, p, q) ; datediff(DAY, p, q) ; timestampdiff(WEEK, p, q)
    dateadd(HOUR, k, p) ; make_date(year(d), 1, 1) ; weekday(d) ; s ILIKE '%z%' ; repeat('*', k)
    array_contains(split(s, ','), t) ; array_contains(split('a,12,', ','), w) ; array_contains(array(1, NULL), k)
""")
HIVE = _lines(_EVERY_ENGINE + _SPARK.lstrip("\n")) + _lines("""
    i / k ; m / k ; i % k ; i DIV k ; CAST(w AS INT) ; CAST(w AS BIGINT) ; CAST(w AS DOUBLE) ; CAST(w AS DATE) ; year(w)
    CAST(w AS INT) IS NULL ; coalesce(i / k, -1)
""")
# Hive 2.3 leaves a zero unmasked and counts years from 1900. Later releases, which the dialect follows, do not.
HIVE_FUNCTIONS = _lines("""
    mask($s) ; mask(i) ; mask(n) ; mask(s, 'U', 'l', '#', '*') ; mask($s, -1, 'x', -1) ; mask(x) ; mask_first_n($s)
    mask(d, 'x', 'x', 'x', -1, '1', 1, 0, -1) ; mask(d, 'x', 'x', 'x', -1, '1', 15, -1, -1) ; mask_first_n(i, 2)
    mask_last_n($s, 3) ; mask_last_n(n, 3, 'x', 'x', 'x', -1, 7) ; mask_show_first_n($s, 4, 'x', 'x', 'x', -1, '1')
    mask_show_last_n($s, 4, 'x', 'x', 'x', -1, '1') ; mask_show_last_n(n, 4, 'x', 'x', 'x', -1, '1')
    mask_show_first_n(n, 2) ; mask_show_last_n($s, 0) ; substr(s, k) ; substr(s, k, 3) ; greatest(i, k) ; initcap(s)
    add_months(d, k) ; array_contains(array(1, 2), k)
""")
TRINO = _lines(_EVERY_ENGINE) + _lines(r"""
    'a\tb''c' ; substr(s, k) ; substr(s, k, 3) ; split_part(s, ',', 2) ; strpos(s, 'a') ; starts_with(s, 'a')
    if(k > 0, s)
    greatest(i, k) ; try(i / k) ; try(CAST(w AS INT)) ; try_cast(w AS BOOLEAN) ; CAST(s AS VARCHAR(2)) ; trim(s, 'a ')
    regexp_like(s, '\d{4}$') ; regexp_like(s, '^\w+$') ; regexp_like(s, '\s') ; regexp_like(s, '^.*$')
    try_cast(w AS DATE)
    regexp_replace(s, '\d', '*') ; regexp_replace(s, '.', 'x') ; regexp_replace(s, '\d{4}$', '####')
    regexp_replace(s, 'a')
    regexp_replace(s, '(\w)(\w+)@', '$2\$$1@') ; regexp_extract(s, '\d+') ; regexp_extract(s, '(\w+)@(\w+)', 2)
    regexp_replace(s, '(.*)(.{4}$)', x -> regexp_replace(x[1], '.', 'X') || x[2]) ; to_hex(md5(to_utf8(s)))
    regexp_replace(s, '(^.{4})(.*)', x -> x[1] || regexp_replace(x[2], '.', 'X')) ; to_hex(sha1(to_utf8(s)))
    to_hex(sha256(to_utf8(s))) ; to_base64(sha512(to_utf8(s))) ; date_trunc('year', d) ; date_add('month', k, p)
    date_diff('day', d, e) ; date_diff('month', d, e) ; date_diff('year', d, e) ; date_diff('month', p, q)
    day_of_week(d)
    date_diff('hour', p, q) ; date_diff('quarter', d, e) ; last_day_of_month(d) ; format_datetime(p, 'yyyy-MM-dd HH:mm')
    contains(ARRAY[1, 2], k) ; contains(split(s, ','), t) ; s IS DISTINCT FROM t ; s LIKE '%!%%' ESCAPE '!'
""")
