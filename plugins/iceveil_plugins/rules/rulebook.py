"""Decides from a validated policies.yaml, with no I/O."""

import math
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache

from iceveil.api import (
    Decision,
    Denial,
    Name,
    OtherColumns,
    Pattern,
    Principal,
    Privilege,
    Resource,
    Restriction,
    fold_case,
)
from iceveil_plugins.rules.document import ANYONE, Deny, Grant, Policies
from iceveil_plugins.rules.inventory import Lines, list_rules, subjects, unusable_policies
from iceveil_plugins.rules.patterns import PatternIndex, Template, Values, values_for
from iceveil_plugins.rules.tags import Tags

_CACHED_DECISIONS = 8192
_ANY_TABLE = ""  # As a table's name, only a bare * or ** matches it.


@dataclass(frozen=True, slots=True)
class _Deny:
    subjects: frozenset[str]
    excepted: frozenset[str]
    warehouse: str | None
    applying: Denial
    passed: Denial

    @classmethod
    def of(cls, name: str, deny: Deny) -> "_Deny":
        applying = Denial(name=name, reason=deny.reason, shadow=deny.mode == "shadow")
        excepted = frozenset((*(f"role {r}" for r in deny.except_roles), *(f"user {u}" for u in deny.except_users)))
        return cls(frozenset(subjects(deny)), excepted, deny.warehouse, applying, replace(applying, applies=False))

    def for_caller(self, session: frozenset[str], whole: frozenset[str]) -> Denial:
        """`whole` has the roles that the session gave up too: narrowing it must not escape a deny."""
        applies = any(self.subjects & each and not self.excepted & each for each in (session, whole))
        return self.applying if applies else self.passed


@dataclass(frozen=True, slots=True)
class _Grant:
    table: Template
    privileges: frozenset[Privilege]
    excepted: tuple[Pattern, ...]
    ends: float

    @classmethod
    def of(cls, table: str, grant: Grant) -> "_Grant":
        return cls(
            Template.parse(table),
            frozenset(grant.privileges),
            tuple(map(Pattern, grant.except_tables)),
            _end(grant.expires),
        )

    def covers(self, name: Name, values: Values) -> bool:
        is_excepted = any(pattern.matches(name, any_case=True) for pattern in self.excepted)
        return not is_excepted and any(each.matches(name) for each in self.table.patterns(dict(values), name))

    def covers_part_of(self, namespace: Name, values: Values) -> bool:
        whole = (pattern for pattern in self.excepted if pattern.parts[-1].text == "**")
        is_excepted = any(pattern.matches((*namespace, _ANY_TABLE)) for pattern in whole)
        patterns = self.table.patterns(dict(values), namespace)
        return not is_excepted and any(each.can_match_inside(namespace) for each in patterns)


class Rulebook:
    """The indexed rules of policies.yaml. Recent decisions are cached until the next grant expires."""

    def __init__(self, policies: Policies, tags: Tags, lines: Lines, clock: Callable[[], float] = time.time) -> None:
        self.policies, self.tags, self._clock = policies, tags, clock
        self.rules = tuple(dict.fromkeys(list_rules(policies, tags, lines)))
        self._unusable = [each for source in self.tags.missing for each in unusable_policies(policies, source)]
        self._expiries = sorted({-math.inf, *(grant.expires.timestamp() for grant in policies.grants if grant.expires)})
        self._denies = [_Deny.of(name, deny) for name, deny in policies.denies.items()]
        self._deny_index = PatternIndex(
            ((table, number) for number, deny in enumerate(policies.denies.values()) for table in deny.tables),
            any_case=True,
        )
        self._restriction_index = PatternIndex(
            ((rule.table, number) for number, rule in enumerate(self.rules) if rule.restriction), any_case=True
        )
        self._index_grants()
        self._cached_decision = lru_cache(_CACHED_DECISIONS)(self._decide)

    def decide(self, resource: Resource, caller: Principal) -> Decision:
        """Decide for a caller, now."""
        # Between two expiries, every moment gets the same answer as the first.
        since = self._expiries[bisect_right(self._expiries, self._clock()) - 1]
        values = values_for(caller, self._placeholders) if self._placeholders else ()
        return self._cached_decision(resource, caller.user, caller.roles, caller.shed_roles, values, since)

    def _index_grants(self) -> None:
        by_table: dict[str, dict[tuple[str, str | None], set[_Grant]]] = defaultdict(lambda: defaultdict(set))
        self._granted: dict[tuple[str, str | None], set[_Grant]] = defaultdict(set)
        placeholders: set[str] = set()
        for grant in self.policies.grants:
            for each in (_Grant.of(table, grant) for table in grant.tables):
                placeholders.update(each.table.placeholders)
                for subject in subjects(grant):
                    by_table[each.table.for_anyone][subject, grant.warehouse].add(each)
                    self._granted[subject, grant.warehouse].add(each)
        self._placeholders = tuple(placeholders)
        self._grant_index = PatternIndex(by_table.items(), any_case=False)

    def enrich(self, principal: Principal) -> Principal:
        """Add the roles and tags that `users` gives the caller, and every role that those inherit."""
        own, tags, terms = principal.roles - principal.inherited_roles, principal.tags, principal.role_terms
        if user := self.policies.users.get(principal.user):
            if not principal.role_bound:
                now, given = self._clock(), user.terms(principal.user)
                terms += tuple(each for each in given if each.role not in own and now < _end(each.expires))
                own = own.union(user.lasting_roles, (each.role for each in terms))
            added = {name: tuple(dict.fromkeys((*tags.get(name, ()), *values))) for name, values in user.tags.items()}
            tags = {**tags, **added}
        roles = self._with_inherited(own | principal.roles)
        if user is None and roles == principal.roles and not self.policies.primary_roles:
            return principal
        primary = tuple(dict.fromkeys((*principal.primary_roles, *self.policies.primary_roles)))
        return replace(
            principal, roles=roles, inherited_roles=roles - own, primary_roles=primary, role_terms=terms, tags=tags
        )

    def _with_inherited(self, roles: frozenset[str]) -> frozenset[str]:
        found, unvisited = set(roles), list(roles)
        while unvisited:
            if role := self.policies.roles.get(unvisited.pop()):
                unvisited.extend(parent for parent in role.inherits if parent not in found)
                found.update(role.inherits)
        return frozenset(found)

    def _decide(
        self, resource: Resource, user: str, roles: frozenset[str], shed: frozenset[str], values: Values, now: float
    ) -> Decision:
        caller = frozenset((f"user {user}", f"user {ANYONE}", *(f"role {role}" for role in (ANYONE, *roles))))
        grantees = [(subject, warehouse) for subject in caller for warehouse in {None, resource.warehouse}]
        name = (*resource.name, _ANY_TABLE) if resource.kind == "namespace" else resource.name
        grants = (each for held in self._grant_index.matching(name) for g in grantees for each in held.get(g, ()))
        privileges = {p for each in grants if now < each.ends and each.covers(name, values) for p in each.privileges}
        if resource.kind == "namespace":
            held = (each for grantee in grantees for each in self._granted.get(grantee, ()) if now < each.ends)
            if any(each.covers_part_of(resource.name, values) for each in held):
                privileges.add(Privilege.READ)
        denies = (self._denies[number] for number in sorted(set(self._deny_index.matching(name))))
        whole = caller.union(f"role {role}" for role in shed)
        denials = [deny.for_caller(caller, whole) for deny in denies if _binds(deny.warehouse, resource)]
        if resource.kind == "table":
            denials += (denial for warehouse, denial in self._unusable if _binds(warehouse, resource))
        return Decision(
            privileges=frozenset(privileges),
            denials=tuple(denials),
            restrictions=() if resource.kind == "namespace" else self._restrictions(resource),
        )

    def _restrictions(self, resource: Resource) -> tuple[Restriction, ...]:
        rules = (self.rules[number] for number in sorted(self._restriction_index.matching(resource.name)))
        if resource.kind == "view":
            # A wildcard is meant for the tables behind the view, where the policy is enforced.
            rules = (rule for rule in rules if Pattern(rule.table).is_exact)
        found = dict.fromkeys(r.restriction for r in rules if r.restriction and _binds(r.warehouse, resource))
        return tuple(
            replace(each, selector=OtherColumns(self.tags.classified(resource)))
            if isinstance(each.selector, OtherColumns)
            else each
            for each in found
        )


def _end(expires: datetime | None) -> float:
    return expires.timestamp() if expires else math.inf


def _binds(warehouse: str | None, resource: Resource) -> bool:
    """Where the configuration names no warehouse, the one served may be any: its restrictions all hold."""
    return warehouse is None or resource.warehouse is None or fold_case(warehouse) == fold_case(resource.warehouse)
