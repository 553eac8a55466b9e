import pytest

from iceveil.api import Refusal
from iceveil.policy import check_schema_change
from iceveil.policy.schema_changes import check_mapping_change
from iceveil.policy.sql import parse
from iceveil.policy.tree import Exists, walk
from tests.policy.kit import columns, field, hide, mask, row_filter, struct, table_of

FIELDS = columns(id="long", email="string")
RENAMED = columns(id="long", contact="string")
USES = [
    mask("EMAIL", "NULL"),
    hide("email", except_roles=frozenset("A")),
    row_filter("TRUE OR email = 'x'"),
    mask("id", "length(email)"),
    row_filter("EXISTS (SELECT 1 FROM gov.e WHERE e.address = email)"),
    row_filter("EXISTS (SELECT 1 FROM gov.e WHERE email = address)"),
    row_filter("orders.email = 'x'"),
]


def change(restrictions, before, after):
    table = table_of(*after)
    check_schema_change(restrictions, table_of(*before), table.schemas, table.schema)


@pytest.mark.parametrize("restriction", USES)
@pytest.mark.parametrize(
    ("after", "cause"),
    [
        ([FIELDS, RENAMED], "renamed"),
        ([RENAMED, FIELDS], "renamed"),
        ([FIELDS, [*RENAMED, field(3, "email")]], "renamed"),
        ([FIELDS, [FIELDS[0], field(3, "box", struct(FIELDS[1]))]], "moved"),
        ([FIELDS[:1]], "last schema"),
    ],
)
def test_a_governed_column_keeps_its_name(restriction, after, cause):
    with pytest.raises(Refusal, match=f"{restriction.name}.*{cause}"):
        change([restriction], [FIELDS], after)


def test_an_old_name_keeps_its_last_schema():
    with pytest.raises(Refusal, match="last schema"):
        change([hide("email")], [FIELDS, RENAMED], [RENAMED])


def test_a_field_inside_a_governed_struct_keeps_its_last_schema():
    before = [field(1, "home", struct(field(2, "city"), field(3, "zip")))]
    with pytest.raises(Refusal, match="each of its fields"):
        change([hide("home")], [before], [[field(1, "home", struct(field(3, "zip")))]])


def test_the_struct_around_a_governed_field_keeps_its_name_but_a_field_inside_one_need_not():
    before = [field(1, "home", struct(field(2, "city")))]
    with pytest.raises(Refusal, match="renamed"):
        change([hide("home.city")], [before], [before, [field(1, "place", struct(field(2, "city")))]])
    change([hide("home")], [before], [before, [field(1, "home", struct(field(2, "town")))]])


def test_a_rename_needs_as_strong_a_policy_on_the_new_name():
    policy = mask("email", "NULL")
    change([policy, mask("contact", "NULL", "another")], [FIELDS], [FIELDS, RENAMED])
    for weaker in (
        mask("contact", "val"),
        mask("contact", "NULL", shadow=True),
        mask("contact", "NULL", except_roles=frozenset("A")),
    ):
        with pytest.raises(Refusal, match="renamed"):
            change([policy, weaker], [FIELDS], [FIELDS, RENAMED])


def test_other_changes_pass():
    change(USES, [FIELDS], [FIELDS, [field(2, "Email"), FIELDS[0], field(3, "more")]])
    change([hide("email")], [FIELDS], [FIELDS, [field(1, "key", "long")]])
    change([hide("email", shadow=True), row_filter("id IN (SELECT email FROM gov.e)")], [FIELDS], [RENAMED])


def test_only_an_enforced_policy_blocks_a_rename():
    with pytest.raises(Refusal, match="renamed"):
        change([hide("email")], [FIELDS], [FIELDS, RENAMED])
    change([hide("email", shadow=True)], [FIELDS], [FIELDS, RENAMED])


def test_a_mapping_table_keeps_the_columns_that_a_subquery_reads():
    tree = parse("EXISTS (SELECT 1 FROM gov.e WHERE e.email = current_user())")
    [subquery] = [part for part in walk(tree) if isinstance(part, Exists)]
    check_mapping_change("mine", subquery, struct(*FIELDS), struct(*columns(key="long", email="string")))
    with pytest.raises(Refusal, match="mine reads the column email"):
        check_mapping_change("mine", subquery, struct(*FIELDS), struct(*RENAMED))
