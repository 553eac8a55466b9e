from dataclasses import replace

import pytest

from iceveil.tokens.sessions import Session
from tests.policy.kit import caller, columns, mask, masked, read, resolved, table_of

PRIMARY = ("CONTRACTOR", "HR")


@pytest.mark.parametrize(
    ("who", "role"),
    [
        (caller("HR", "CONTRACTOR", "offline_access"), "CONTRACTOR"),
        (caller("HR", "offline_access"), "HR"),
        (caller("LEAD", "HR", inherited=["CONTRACTOR"]), "CONTRACTOR"),
        (caller("LEAD", inherited=["CONTRACTOR"]), "LEAD"),
        (caller(), None),
    ],
)
def test_current_role_is_the_only_role_or_the_first_primary_role_held(who, role):
    assert masked("string", "current_role()", "a", who=replace(who, primary_roles=PRIMARY)) == [role]


def test_current_role_refuses_several_roles_of_which_none_is_primary():
    who = replace(caller("A", "B"), primary_roles=PRIMARY)
    assert "no primary role" in resolved(table_of(columns(c="string")), mask("c", "current_role()"), who=who).fault


def test_primary_roles_survive_a_login():
    session = Session(replace(caller("A", "B"), primary_roles=PRIMARY))
    claims = session.to_claims()
    claims["principal"]["primary_roles"] = list(PRIMARY)  # As JSON gives them back.
    assert Session.from_claims(claims) == session


def test_a_trino_mask_can_ask_for_val_to_be_its_column():
    asked = mask("other", "upper(val)", dialect="trino", uses_val=True)
    assert read(columns(val="string", other="string"), [("a", "b")], asked) == [("a", "B")]
