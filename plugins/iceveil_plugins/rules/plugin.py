"""Loads policies.yaml, indexes its rules, and decides from them."""

import asyncio
import hashlib
import math
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache
from pathlib import Path

from iceveil.api import (
    AccessRequest,
    ConfigError,
    Context,
    Decision,
    Denial,
    Inventory,
    Name,
    Options,
    OtherColumns,
    Pattern,
    Principal,
    Privilege,
    Problem,
    RelativePath,
    Resource,
    Restriction,
    fold_case,
    line_of,
    parse_yaml,
    read_yaml,
    validate,
    with_lines,
)
from iceveil_plugins.rules.checks import (
    find_idle_entries,
    find_problems,
    find_sql_problems,
    find_warnings,
    likely_misreadings,
    misreadings,
)
from iceveil_plugins.rules.document import ANYONE, Deny, Grant, Policies
from iceveil_plugins.rules.inventory import (
    Lines,
    list_clauses,
    list_grants,
    list_memberships,
    list_role_terms,
    list_rules,
    list_unattached,
    subjects,
    unusable_policies,
)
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
        user = self.policies.users.get(principal.user)
        if not (user or self.policies.primary_roles) and self.policies.roles.keys().isdisjoint(principal.roles):
            return principal
        own, tags, terms = principal.roles - principal.inherited_roles, principal.tags, principal.role_terms
        if user:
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


@dataclass(frozen=True)
class _Proposal:
    text: str
    manifests: frozenset[Path]
    """The only files that it may name."""


class RulesOptions(Options):
    file: RelativePath
    """The policies, usually policies.yaml."""


class RulesPolicy:
    """Decides grants, denies and restrictions from policies.yaml.

    A file's mistakes are raised by `start`, which can check SQL, so that they are all reported together.
    """

    options_model = RulesOptions
    document_model = Policies

    def __init__(self, options: RulesOptions, proposal: _Proposal | None = None) -> None:
        self._options = options
        self._file = options.file.with_name("proposal") if proposal else options.file
        self._warnings: list[Problem] = []
        if proposal:
            self._data, known = parse_yaml(proposal.text, str(self._file), self._check_scalar)
        else:
            self._data, known = read_yaml(self._file, self._check_scalar)
        self._warnings += find_warnings(self._data, str(self._file))
        self._problems = find_problems(self._data, str(self._file))
        self._loaded: Rulebook | None = None
        try:
            policies = validate(Policies, self._data, self._file, known=known)
        except ConfigError as error:
            self._problems[:0] = error.problems
        else:
            if proposal and not proposal.manifests.issuperset(policies.manifests):
                message, hint = "names a dbt manifest that the policies in force do not", "try it with `iceveil diff`"
                self._problems.append(Problem(str(self._file), "tag_sources", message, hint))
            if not self._problems:
                self._loaded = Rulebook(policies, Tags.read(policies), self._line_of)

    def proposed(self, text: str) -> "RulesPolicy":
        return RulesPolicy(self._options, _Proposal(text, frozenset(self._rulebook.policies.manifests)))

    def _check_scalar(self, key: str, source: str, rest_of_line: str) -> Iterator[tuple[str, str]]:
        self._warnings += (
            Problem(str(self._file), key, *each) for each in likely_misreadings(key, source, rest_of_line)
        )
        return misreadings(key, source, rest_of_line)

    async def start(self, context: Context) -> None:
        file = str(self._file)
        found = await asyncio.to_thread(find_sql_problems, self._data, file, context.check_expression)
        explained = {problem.key for problem in self._problems}
        self._problems += [problem for problem in found if problem.key not in explained]
        if self._problems:
            self._loaded = None
            raise ConfigError(with_lines(self._problems, self._data))

    @property
    def _rulebook(self) -> Rulebook:
        if self._loaded is None:
            raise ConfigError(with_lines(self._problems, self._data))
        return self._loaded

    async def enrich(self, principal: Principal) -> Principal:
        return self._rulebook.enrich(principal)

    async def decide(self, request: AccessRequest) -> Decision:
        return self._rulebook.decide(request.resource, request.principal)

    def inventory(self) -> Inventory:
        policies, tags, rules = self._rulebook.policies, self._rulebook.tags, self._rulebook.rules
        # A manifest counts by its tags, and not by its path or by what else each dbt run changes in it.
        content = policies.model_dump_json(exclude={"tag_sources"}) + repr((tags.placed, len(tags.missing)))
        unattached = tuple(list_unattached(policies, tags, self._line_of))
        idle = find_idle_entries(policies, tags, unattached, str(self._file))
        return Inventory(
            revision=hashlib.sha256(content.encode()).hexdigest(),
            files=(self._file, *policies.manifests),
            rules=rules,
            unattached=unattached,
            grants=frozenset(list_grants(policies, self._line_of)),
            memberships=frozenset(list_memberships(policies)),
            role_terms=frozenset(list_role_terms(policies)),
            warnings=tuple(with_lines([*self._warnings, *idle], self._data)),
            clauses=frozenset(list_clauses(policies, tags, rules)),
            tags=tags.placed,
            faults=tags.faults,
        )

    def _line_of(self, key: str) -> int | None:
        return line_of(self._data, key)
