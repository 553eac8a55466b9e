"""Variant, geometry and geography columns, which a policy can withhold but not look inside."""

import pytest

from iceveil.policy import lint
from iceveil.policy.field_history import without_opaque
from iceveil.policy.tree import NULL
from tests.policy.kit import (
    arrow,
    caller,
    field,
    hide,
    list_of,
    map_of,
    mask,
    resolved,
    row_filter,
    run,
    schema_of,
    struct,
    table_of,
)

pytestmark = pytest.mark.parametrize(
    "type_", ["variant", "geometry", "geometry(srid:4326)", "geography(OGC:CRS84, karney)"]
)
HOLDERS = {
    "doc": 2,
    "home": 3,
    "home.shape": 5,
    "stops": 6,
    "stops.element.at": 9,
    "docs.element": 11,
    "extra.value": 14,
}


def fields(type_):
    return [
        field(1, "name"),
        field(2, "doc", type_, required=True),
        field(3, "home", struct(field(4, "city"), field(5, "shape", type_))),
        field(6, "stops", list_of(7, struct(field(8, "label"), field(9, "at", type_)))),
        field(10, "docs", list_of(11, type_)),
        field(12, "extra", map_of(13, type_)),
    ]


def test_policies_on_other_fields_run_without_the_opaque_ones(type_):
    policies = [row_filter("home.city <> 'Oslo'"), mask("name", "home.city"), mask("stops.element.label", "'#'")]
    table = table_of(fields(type_))
    redaction = resolved(table, *policies).redaction
    assert lint(policies, table, {}) == []
    assert redaction.visible_schema(table.schema) == table.schema

    left = without_opaque(table.schema)["fields"]
    rows = [("ana", {"city": "Rome"}, [{"label": "a"}]), ("bo", {"city": "Oslo"}, [])]
    assert run(redaction.compile(schema_of(left)), arrow(left, rows)).rows() == [("Rome", rows[0][1], [{"label": "#"}])]
    assert redaction.compile(schema_of(left[:1])).read_schema.fields == schema_of(left[:2]).fields


def test_it_can_be_hidden_or_masked_to_null(type_):
    table = table_of(fields(type_))
    for name, field_id in HOLDERS.items():
        assert field_id in resolved(table, hide(name)).redaction.hidden_ids
        policy = mask(name, "CASE WHEN is_role_in_session('GEO') THEN val END")
        redaction = resolved(table, policy).redaction
        assert (redaction.masks, redaction.nullable_ids) == (((field_id, NULL),), {field_id})
        assert resolved(table, policy, who=caller("GEO")).applied == ()
        assert lint([policy], table, {}) == []
    shown = resolved(table, mask("doc", "NULL"), hide("home.shape")).redaction.visible_schema(table.schema)["fields"]
    assert shown[1:3] == [field(2, "doc", type_), field(3, "home", struct(field(4, "city")))]


def test_a_policy_that_would_look_inside_is_refused_by_name(type_):
    table = table_of(fields(type_))
    own = ("mask_to_fixed_value(val)", "CASE WHEN name = 'ana' THEN val END", "'x'")
    policies = [mask(name, sql, "nosy") for name in HOLDERS for sql in own]
    policies += [row_filter(f"{name} IS NULL", "nosy") for name in ("doc", "home", "home.shape", "docs")]
    policies += [
        mask("name", "IF(doc IS NULL, val, '')", "nosy"),
        mask("stops.element.label", "IF(stops.element.at IS NULL, val, '')", "nosy"),
    ]
    for policy in policies:
        fault = resolved(table, policy).fault
        assert "nosy cannot be applied" in fault
        assert f"cannot look inside a {type_.partition('(')[0]}" in fault
        assert [(each.severity, each.policy) for each in lint([policy], table, {})] == [("error", "nosy")]
