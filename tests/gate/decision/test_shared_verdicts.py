"""Equal requests share a verdict, and no other request gets it."""

from dataclasses import replace

import pytest

from iceveil.api import Decision, Denial, PolicyKind, Privilege, Restriction
from iceveil.gate.decision.authorizer import Authorizer
from iceveil.testing import make_principal, make_request, make_resource, make_table

SQL = "is_role_in_session('HR') AND current_user() = 'ana' AND user_tag('site') = 'oslo' OR id > 0"
FILTER = Restriction(kind=PolicyKind.ROW_ACCESS_POLICY, name="positive", expression=SQL)
ANSWER = Decision(privileges=frozenset({Privilege.WRITE}), restrictions=(FILTER,))
ANA = make_principal("ana", "HR", tags={"site": "oslo"})
REQUEST = make_request(ANA, "a.t", table=make_table({"id": "long"}))


class Answering:
    def __init__(self, answer):
        self.answer = answer

    async def decide(self, _request):
        return [replace(self.answer)]


@pytest.mark.parametrize(
    ("asked", "answered"),
    [
        ({"principal": replace(ANA, user="bob")}, {}),
        ({"principal": replace(ANA, roles=frozenset())}, {}),
        ({"principal": replace(ANA, tags={"site": ("rome",)})}, {}),
        ({"principal": replace(ANA, registered=True, roles=ANA.roles | {"external"})}, {}),
        ({"resource": make_resource("a.other")}, {}),
        ({"table": replace(REQUEST.table, read_restrictions={"required-row-filter": False})}, {}),
        ({}, {"privileges": frozenset({Privilege.READ})}),
        ({}, {"denials": (Denial(name="locked", reason="Locked"),)}),
        ({}, {"restrictions": (replace(FILTER, expression="id > 1"),)}),
    ],
)
async def test_a_request_or_answer_that_differs_is_decided_as_if_it_came_first(asked, answered):
    authorizer = Authorizer(None, None)
    first = await authorizer.decide(Answering(ANSWER), REQUEST)
    assert not first.is_restricted
    assert await authorizer.decide(Answering(ANSWER), REQUEST) is first

    other = Answering(replace(ANSWER, **answered)), replace(REQUEST, **asked)
    assert await authorizer.decide(*other) == await Authorizer(None, None).decide(*other) != first


async def test_a_change_of_schema_is_decided_anew():
    authorizer, bob = Authorizer(None, None), replace(REQUEST, principal=make_principal("bob"))
    assert (await authorizer.decide(Answering(ANSWER), bob)).refusal_to_read() is None
    renamed = await authorizer.decide(Answering(ANSWER), replace(bob, table=make_table({"key": "long"})))
    assert "positive" in renamed.refusal_to_read().message
