"""The bound on a mask's output against real outputs, and what a stored result may be keyed by."""

import pickle
import sys
from random import Random

import polars as pl
import pytest

from iceveil.policy.polars.compiler import FUNCTIONS
from iceveil.policy.polars.output_size import SizeBound
from tests.policy.generator import FIELDS, FORMS, MAPPINGS, WHO, WORDS, random_expression, random_rows
from tests.policy.kit import (
    arrow,
    columns,
    field,
    hide,
    map_of,
    mask,
    resolved,
    row_filter,
    run,
    schema_of,
    struct,
    table_of,
)
from tests.policy.test_oracle import SEED

PAIR = columns(c="string", other="string", n="long")
TEXTS = [
    *WORDS,
    None,
    "ΐΐΐΐΐ",
    "İȺİȺ",
    "😀" * 70,
    "0123456789",
    "aaaaaaaa",
    "@",
    "a]b<c>",
    "&<>&",
    "[0,0,0,0,0,0,0,0,0,1e99]",
]


def compiled(fields, *restrictions, **options):
    resolution = resolved(table_of(fields), *restrictions, **options)
    assert resolution.fault is None, resolution.fault
    return pickle.loads(pickle.dumps(resolution.redaction)).compile(schema_of(fields))


def size(value):
    return len(value.encode() if isinstance(value, str) else value or b"")


def assert_bound_holds(fields, rows, target, restriction, **options):
    program = compiled(fields, restriction, **options)
    if not program.changed:
        return
    bound = program.output_sizes[target["id"]]
    for row, value in zip(rows, run(program, arrow(fields, rows))[target["name"]], strict=True):
        source = {each["id"]: cell for each, cell in zip(fields, row, strict=True)}
        most = bound.constant + sum(factor * size(source[id_]) for id_, factor in bound.factors.items())
        assert size(value) <= most, (restriction.expression, row)


@pytest.mark.parametrize(
    ("sql", "constant", "factors"),
    [
        ("'é**'", 4, {}),
        ("NULL", 0, {}),
        ("sha256(val)", 64, {}),
        ("show_last_4(val)", 0, {1: 1}),
        ("mask_email(val)", 4, {1: 1}),
        ("mask_to_fixed_value(val)", 8, {}),
        ("CASE WHEN n > 0 THEN val WHEN n < 0 THEN '***' ELSE other END", 3, {1: 1, 2: 1}),
        ("val || '-' || val || other", 1, {1: 2, 2: 1}),
        ("left(val, 2) || '***'", 11, {}),
        ("repeat('*', greatest(length(val) - 4, 0)) || right(val, 4)", 16, {1: 1}),
        ("repeat('é', least(n, 8)) || repeat('*', n % 4)", 20, {}),
        ("CAST(n AS VARCHAR)", 41, {}),
        (r"regexp_replace(val, '\d{3}-\d{4}', '[PHONE]')", 0, {1: 1}),
        ("replace(replace(replace(val, '0', '•'), '1', '•'), '2', '•')", 0, {1: 3}),
    ],
)
def test_the_bound_of_a_common_mask_is_tight(sql, constant, factors):
    assert compiled(PAIR, mask("c", sql)).output_sizes == {1: SizeBound(constant, factors)}


def test_the_bound_holds_for_random_masks():
    random = Random(SEED)
    fields = [*FIELDS, field(99, "result")]
    rows = [(*row, None) for row in random_rows(random, 60)]
    for form in FORMS["S"] * 6:
        sql, _ = random_expression(random, "S", random.choice((1, 2, 3)), form)
        assert_bound_holds(fields, rows, fields[-1], mask("result", sql), who=WHO, mappings=MAPPINGS)


EDGES = [
    "upper(val)", "lower(val)", "to_hex(to_utf8(val))", "mask_email(val)", "mask_alphanum(val)", "show_first_4(val)",
    "show_last_4(val)", "keyed_hash(val)", "mask_to_fixed_value(val)", "greatest(val, other)", "least(val, other)",
    "pseudonym(val)", "json_value(val, '$[9]')", "json_keep(val, '$[9]')",
    "lpad(val, 70, '😀')", "rpad(val, 3)", "lpad(val, length(other), 'é')", "repeat('é', length(val) - 1)",
    "left(val, 65)", "substring(val, -3, 2)", "trim(val, 'a')", "replace(val, '', 'long')",
    "replace(replace(val, 'a', 'bb'), 'b', 'ccc')", "replace(replace(val, 'b'), 'a', 'bbb')",
    "CAST(CAST(n AS DECIMAL(38, 19)) AS VARCHAR)", "CAST(mask_to_fixed_value(TRY_CAST(val AS UUID)) AS VARCHAR)",
    *(
        f"regexp_replace(val, '{pattern}', '{new}')"
        for pattern in ("", "a*", ".", "[[:alpha:]]", r"\<", r"\b{start}", "(?x) a   ", "a{1, 2}", "[a[b]]", r"\pL")
        for new in ("12345678", r"\0\0\0")
    ),
]  # fmt: skip


@pytest.mark.parametrize("sql", EDGES)
def test_the_bound_holds_where_text_grows_most(sql):
    rows = [(text, other, -(2**63)) for text in TEXTS for other in ("", "😀" * 9)]
    assert_bound_holds(PAIR, rows, PAIR[0], mask("c", sql))


def test_every_function_that_gives_text_or_bytes_has_its_bound_tested():
    tested = " ".join([*EDGES, *(form if isinstance(form, str) else form[0] for form in FORMS["S"])])
    untested = {name for name in FUNCTIONS if name.islower() and f"{name}(" not in tested}
    assert untested - {"concat"} == {
        *("starts_with", "ends_with", "contains", "strpos", "regexp_like", "floor", "ceil", "round", "bucket_number"),
        *("year", "quarter", "month", "day", "hour", "minute", "second", "date_trunc", "date_add"),
        *("truncate_to_year", "truncate_to_month"),
        *("array_contains", "cardinality", "element_at", "map_keys", "map_values"),
    }


@pytest.mark.parametrize("sql", ["m['a']", "element_at(map_keys(m), 1)", "element_at(map_values(m), 1)"])
def test_text_taken_from_a_list_or_map_has_no_bound(sql):
    assert compiled(columns(c="string", m=map_of(10)), mask("c", sql)).output_sizes == {1: None}


def test_no_character_grows_more_than_the_bounds_of_upper_and_lower_allow():
    characters = pl.Series([chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000])
    cased = (characters.str.to_lowercase(), characters.str.to_uppercase())
    assert [(each.str.len_bytes() / characters.str.len_bytes()).max() for each in cased] == [1.5, 3]


def test_a_leaf_is_bounded_through_the_masks_around_it():
    tags = {"type": "list", "element-id": 5, "element": "binary", "element-required": False}
    fields = [field(1, "home", struct(field(2, "a"), field(3, "b"), field(4, "tags", tags))), field(6, "n", "long")]
    program = compiled(fields, mask("home.a", "sha256(val)"), mask("home", "CASE WHEN n > 0 THEN val END", "outer"))
    assert program.output_sizes == {2: SizeBound(64, {}), 3: SizeBound(0, {3: 1}), 5: SizeBound(0, {5: 1})}


def test_a_derivation_changes_with_its_own_policy_alone():
    def derivations(sql="n > 0", hashed="keyed_hash(val)", fields=PAIR, key="one"):
        program = compiled(fields, row_filter(sql), mask("c", hashed), mask("other", "'***'", "stars"), key=key)
        return {"filter": program.keep_derivation, **program.changed_derivations}

    def differing(**changes):
        return {name for name, derivation in derivations(**changes).items() if derivation != derivations()[name]}

    assert {name: each.reads for name, each in derivations().items()} == {"filter": {3}, 1: {1}, 2: set()}
    assert differing() == set()
    assert differing(sql="n > 1") == {"filter"}
    assert differing(hashed="keyed_hash(other)") == differing(key="two") == {1}
    assert differing(fields=columns(c="string", other="binary", n="long")) == {2}
    assert differing(fields=[*PAIR[:2], field(3, "n", "long", **{"initial-default": 1})]) == {"filter"}
    assert differing(fields=[*PAIR[:2], field(3, "N", "long", doc="renamed"), field(4, "added")]) == set()


def test_hiding_another_field_changes_a_structs_derivation():
    fields = [field(1, "home", struct(field(2, "a"), field(3, "b")))]
    one, other = (compiled(fields, hide(name)).changed_derivations[1] for name in ("home.a", "home.b"))
    assert one.fingerprint != other.fingerprint
    assert one.reads == {1}


@pytest.mark.parametrize(
    ("type_", "sql", "value"),
    [("fixed[40]", "to_hex(other)", b"x" * 40), ("string", "repeat('ab', strpos(other, 'z'))", "a" * 50 + "z")],
)
def test_the_bound_follows_a_fixed_length_and_a_position(type_, sql, value):
    fields = columns(c="string", other=type_)
    assert_bound_holds(fields, [("", value)], fields[0], mask("c", sql))
