"""An expression costs time and memory in proportion to its text, and cannot make a huge value."""

import gc
import math
import pickle
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal
from random import Random

import polars as pl
import pytest

from iceveil.api import ExpressionError
from iceveil.memory import Budget, budget_of, cached_by_bytes, size_caches
from iceveil.policy import check_expression, lint
from iceveil.policy.polars import compiler
from iceveil.policy.polars.compiler import FUNCTIONS
from iceveil.policy.sql import parse
from iceveil.policy.tree import Call, walk
from tests.policy.generator import FIELDS, FORMS, LEAVES, MAPPINGS, WHO, random_expression, random_rows
from tests.policy.kit import (
    arrow,
    caller,
    columns,
    field,
    map_of,
    mask,
    masked,
    read,
    resolved,
    row_filter,
    run,
    schema_of,
    struct,
    table_of,
)
from tests.policy.test_oracle import RESULT_TYPES, SEED, comparable

MORE_FORMS = {
    "B": ["{S} ILIKE 'a'", "user_has_tag('region', {S})", "CAST({S} AS BOOLEAN)", "{I} IN (i, n, 3)"],
    "I": [
        "least({I}, {I}, n)", "day({Z})", "minute({Z})", "second({Z})", "keyed_hash({I})", "{I} / 2",
        "mask_to_fixed_value({I})", "CAST({F} AS BIGINT)", "CAST({S} AS INT)", "pseudonym({I})",
    ],
    "S": [
        "mask_alphanum({S})", "show_first_4({S})", "show_last_4({S})", "mask_email({S})", "substring({S}, {I}, {I})",
        "left(to_hex(to_utf8({S})), 9)", "CAST(CAST({S} AS UUID) AS VARCHAR)", "left(repeat('*', {I}), 9)",
        "json_value({S}, '$')", "left(json_keep({S}, '$'), 9)",
    ],
    "T": ["truncate_to_year({T})"],
    "Z": ["CAST({S} AS TIMESTAMPTZ)"],
}  # fmt: skip
MAP_FORMS = {
    "B": ["array_contains(map_keys(m), {S})"],
    "S": ["element_at(m, {S})", "element_at(map_values(m), {I} + cardinality(m))"],
}
WITH_MAP = [*FIELDS, field(90, "m", map_of(91))]
# From a condition to any kind and back, so that every form can be nested in each of its own arguments.
FROM_CONDITION = "CASE WHEN {} THEN {} END"
NESTINGS = [
    (kind, form, position)
    for forms in (FORMS, MORE_FORMS, MAP_FORMS)
    for kind in forms
    for form in dict.fromkeys(each if isinstance(each, str) else each[0] for each in forms[kind])
    for position in range(form.count("{"))
    if "EXISTS" not in form
]


def nested(kind, form, position, depth):
    slots = re.findall(r"{(\w)}", form)
    sql = f'"{LEAVES[kind][0]}"'
    for _ in range(depth):
        parts = [f'"{LEAVES[slot][-1]}"' for slot in slots]
        if slots[position] != kind:
            sql = FROM_CONDITION.format(f"{sql} IS NULL", parts[position])
        parts[position] = sql
        sql = "(" + re.sub(r"{\w}", "{}", form).format(*parts) + ")"
        if form.startswith(("upper", "regexp_replace", "replace", "lower")):
            sql = f"left({sql}, 9)"
    return sql


def operations(expr):
    return 1 + sum(map(operations, expr.meta.pop()))


def compiled_size(monkeypatch, sql, fields=WITH_MAP, rows=(), **options):
    """The Polars operations that a filter runs, and the lengths of its explanation and of its pickle."""
    resolution = resolved(table_of(fields), row_filter(sql, **options), who=WHO, mappings=MAPPINGS)
    assert resolution.fault is None, resolution.fault
    sizes, run_steps = [], compiler._run

    def counted(names, plan, result, inputs):
        sizes.extend(operations(each) for each in (result, *(step for _, step, _ in plan)))
        return run_steps(names, plan, result, inputs)

    with monkeypatch.context() as patch:
        patch.setattr(compiler, "_run", counted)
        program = resolution.redaction.compile(schema_of(fields))
        run(program, arrow(fields, rows))
    total = sum(sizes) + operations(program.keep)
    return total, len(resolution.evaluations[0].folded), len(pickle.dumps(resolution.redaction))


@pytest.mark.parametrize(("kind", "form", "position"), NESTINGS)
def test_nesting_any_function_takes_linear_space(monkeypatch, kind, form, position):
    dialect = "trino" if form == "{I} / 2" else "iceveil"
    shallow, deep = (
        compiled_size(monkeypatch, nested(kind, form, position, depth) + " IS NULL", dialect=dialect)
        for depth in (4, 8)
    )
    assert all(large <= 3.5 * small for small, large in zip(shallow, deep, strict=True)), (shallow, deep)


def test_every_function_is_nested_above():
    trees = [parse(nested(kind, form, position, 1)) for kind, form, position in NESTINGS]
    used = {part.name for tree in trees for part in walk(tree) if isinstance(part, Call)}
    assert {name for name in FUNCTIONS if not name.startswith(("TRINO", "VENDOR"))} <= used


@pytest.mark.parametrize(
    "form",
    [
        "greatest({}) < 100",
        "least({}) < 100",
        "coalesce({}) < 100",
        "m0 * 2 IN ({})",
    ],
)
def test_many_arguments_take_linear_space(monkeypatch, form):
    fields = columns(**{f"m{i}": "long" for i in range(80)})
    few, many = (
        compiled_size(monkeypatch, form.format(", ".join(f"m{i} + 1" for i in range(count))), fields)[0]
        for count in (40, 80)
    )
    assert many <= 2.1 * few


def test_the_greatest_and_the_product_of_many_columns():
    names = [f"m{i}" for i in range(40)]
    fields = columns(**dict.fromkeys(names, "long"))
    ones, large, gap, overflowing = (1,) * 40, (*(1,) * 39, 100), (None, *(1,) * 39), (50,) * 40
    rows = [ones, large, gap, overflowing]
    assert read(fields, rows, row_filter(f"greatest({', '.join(names)}) < 100")) == [ones, overflowing]
    assert read(fields, rows, row_filter(f"coalesce({' * '.join(names)}, 0) < 100")) == [ones, gap]


@pytest.mark.parametrize(
    ("type_", "low", "high"),
    [
        ("boolean", False, True),
        ("string", "Z", "é"),
        ("binary", b"\x7f", b"\x80"),
        ("decimal(9, 2)", Decimal("-1.50"), Decimal("0.25")),
        ("date", date(1969, 1, 1), date(2024, 1, 1)),
        ("double", math.inf, math.nan),
        ("float", -1.0, math.nan),
    ],
)
def test_greatest_and_least_order_every_type_as_comparisons_do(type_, low, high):
    rows = [(low, high), (high, low), (high, high), (high, None), (None, low)]
    for function, best in (("greatest", high), ("least", low)):
        found = read(columns(a=type_, b=type_), rows, mask("a", f"{function}(val, b, val)"))
        assert comparable(row[0] for row in found) == comparable([best, best, high, None, None])


def test_the_deepest_expression_is_checked_folded_and_run():
    sql = "nullif(" * 35 + "val" + "".join(f", {i})" for i in range(35))
    check_expression(sql)
    assert lint([mask("c", sql)], table_of(columns(c="long")), {}) == []
    assert masked("long", sql, 34, 35, None) == [None, 35, None]
    assert masked("string", "nullif(" * 35 + "keyed_hash('a')" + ", 'b')" * 35, "x", "y") == masked(
        "string", "keyed_hash('a')", "x", "y"
    )
    test = "CASE WHEN " * 35 + "b" + " THEN n > 0 ELSE n < 0 END" * 35
    assert read(columns(b="boolean", n="long"), [(True, 1), (False, 1)], row_filter(test)) == [(True, 1)]


def test_masks_on_nested_structs_do_not_multiply():
    inner, value, path = field(99, "leaf"), "secret", ("leaf",)
    for level in range(1, 15):
        inner, value, path = field(level, "s", struct(inner)), {path[0]: value}, ("s", *path)
    keep = "CASE WHEN n = 1 THEN val WHEN n = 2 THEN NULL WHEN val IS NULL THEN NULL ELSE val END"
    masks = [mask(".".join(path[:depth]), keep, f"m{depth}") for depth in range(1, 16)]
    assert read([inner, field(100, "n", "long")], [(value, 1), (value, 2)], *masks) == [(value, 1), (None, 2)]


@pytest.mark.parametrize("kind", FORMS)
def test_subexpressions_change_no_value_and_no_failure(monkeypatch, kind):
    random = Random(f"{SEED} {kind}")
    fields = [*FIELDS, field(98, "^part.*$"), field(97, "part0"), field(99, "result", RESULT_TYPES[kind])]
    data = arrow(fields, [(*row, "a", "b", None) for row in random_rows(random, 40)])
    for _ in range(15):
        sql, other = (random_expression(random, kind, 2)[0] for _ in range(2))
        sql = f"coalesce(CASE WHEN CAST(s AS INT) > 0 OR 1 / i > 0 THEN {sql} END, {other})"
        redaction = resolved(table_of(fields), mask("result", sql), who=WHO, mappings=MAPPINGS).redaction
        results = []
        for small in (1, math.inf):
            monkeypatch.setattr(compiler, "_SMALL", small)
            results.append(comparable(run(redaction.compile(schema_of(fields)), data)["result"]))
        assert results[0] == results[1], sql


@pytest.mark.parametrize(
    "sql",
    ["show_last_4(val)", "sha256(lower(trim(val)))", "CASE WHEN n > 3 AND val <> '' THEN val ELSE mask_email(val) END"],
)
def test_a_simple_mask_is_one_native_expression(monkeypatch, sql):
    monkeypatch.setattr(pl, "map_batches", None)
    assert read(columns(c="string", n="long"), [("abcdef", 1)], mask("c", sql)) != [("abcdef", 1)]


def test_many_threads_can_run_subexpressions_at_once():
    fields = columns(a="long", b="long")
    product = " * ".join(["b"] * 8)
    policies = row_filter(f"{product} > 0"), mask("a", product), mask("b", f"-({product})", "other")
    program = resolved(table_of(fields), *policies).redaction.compile(schema_of(fields))
    data = arrow(fields, [(0, 2), (0, 0)] * 500)
    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(lambda _: tuple(run(program, data).sum().row(0)), range(32))) == {(128_000, -128_000)}


def chain(form, depth, start="val"):
    return start if depth == 0 else form.format(chain(form, depth - 1, start))


@pytest.mark.parametrize(
    "sql",
    [
        "repeat(repeat(repeat('x', 10000), 10000), 10000)",
        "repeat(repeat('x', 10000), n)",
        "repeat(repeat('x', 10000), length(val))",
        "replace(val, 'x', repeat('x', 10000))",
        "replace(repeat('x', 10000), 'x', repeat('x', 10000))",
        "regexp_replace(lpad(val, 10000), '', repeat('x', 100))",
        " || ".join(["lpad(val, 10000)"] * 11),
        chain("replace({}, 'a', 'aaaaaaaaaa')", 9),
        chain("replace({}, 'a', 'aaaaaaaaaa')", 9, "'a'"),
        chain(r"regexp_replace({}, '.+', '\0\0')", 30),
        chain(r"regexp_replace({}, 'a+', '\0\0')", 30),
        chain("regexp_replace({}, '[[:alpha:]]', 'aaaaaaaaaa')", 9),
        chain("regexp_replace(regexp_replace({}, 'a', 'bbbbbbbbbb'), 'b', 'aaaaaaaaaa')", 4),
        chain("to_hex(to_utf8({}))", 17),
        chain("to_hex(to_utf8({}))", 17, "'a'"),
        "CAST(length(" + chain("to_hex(to_utf8({}))", 17) + ") AS VARCHAR)",
        "CASE WHEN EXISTS (SELECT 1 FROM gov.grants WHERE "
        + chain("to_hex(to_utf8({}))", 12, "who")
        + " = '') THEN '' END",
    ],
)
def test_an_expression_that_could_make_a_huge_value_is_refused(sql):
    with pytest.raises(ExpressionError, match=r"more than 100,000 bytes|more than 1,000 times"):
        check_expression(sql)
    resolution = resolved(table_of(columns(c="string", n="long")), mask("c", sql), mappings=MAPPINGS)
    assert re.search("could (give|make)", resolution.fault)


@pytest.mark.parametrize("sql", ["repeat(user_tag('t'), 10000)", "replace(val, 'a', user_tag('t'))"])
def test_a_callers_value_cannot_make_a_huge_one(sql):
    check_expression(sql)
    assert "could" in resolved(table_of(columns(c="string")), mask("c", sql), who=caller(t="x" * 2000)).fault


def test_an_ordinary_chain_of_replacements_is_not_refused():
    sql = "val"
    for pattern, label in [
        (r"[\w.]+@[\w.]+\.\w{2,}", "EMAIL"),
        (r"\b\d{3}-\d{2}-\d{4}\b", "SOCIAL SECURITY NUMBER"),
        (r"(\d{4}[ -]?){4}", "CARD"),
        (r"\d{3}-\d{4}", "PHONE"),
        (r"(?i)password: \S+", "PASSWORD"),
        (r"\d+", "NUMBER"),
    ]:
        sql = f"regexp_replace({sql}, '{pattern}', '[{label}]')"
    assert masked("string", sql, "a@b.org, 555-1234, 7") == ["[EMAIL], [PHONE], [NUMBER]"]


def test_a_cache_forgets_by_bytes_and_keeps_nothing_too_large(request):
    class Result:
        pass

    request.addfinalizer(lambda: size_caches(budget_of(None, 1)))
    size_caches(Budget(facts=1_000_000, bulk=0, jobs=0, unsent=0))
    make = cached_by_bytes(lambda result, name, size: size)(lambda name, size: Result())
    kept = [weakref.ref(make(name, size)) for name, size in enumerate((400_000, 400_000, 400_000, 2_000_000))]
    gc.collect()
    assert [each() is not None for each in kept] == [False, True, True, False]
    assert make(1, 400_000) is kept[1]()


@pytest.mark.parametrize("pattern", [r"\b{}\d*", r"(?i){}[[:digit:]]+", r"{}\p{{Nd}}+"])
def test_a_long_chain_of_replacements_that_leave_each_other_alone_is_not_refused(pattern):
    sql = "val"
    for letter in "bfghjkpqsu":
        sql = f"regexp_replace({sql}, '{pattern.format(letter)}', '[REDACTED {letter.upper() * 3}]')"
    assert masked("string", sql, "b1, u22, z3") == ["[REDACTED BBB], [REDACTED UUU], z3"]
