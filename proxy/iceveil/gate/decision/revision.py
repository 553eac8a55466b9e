"""Calls the policy plugins of one revision, which also fixes the listings and delegation rules."""

import hashlib
import time
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from operator import attrgetter

import orjson
from cachetools import FIFOCache

from iceveil.api import (
    AccessRequest,
    Action,
    ActionResult,
    ActionServer,
    Change,
    ColumnSelector,
    Decision,
    Denial,
    Enricher,
    Inventoried,
    Json,
    PolicyKind,
    PolicyPlugin,
    Principal,
    Privilege,
    Refusal,
    Resource,
    Restriction,
    Reviewer,
)
from iceveil.catalog.errors import NotFound
from iceveil.config.load import Config
from iceveil.config.settings import Listing
from iceveil.telemetry.audit import current_entry
from iceveil.telemetry.plugin_calls import RunningPlugin

_MAX_INPUTS_NAMED = 16
_PRIVILEGES = frozenset(Privilege)
_NONE, _READ, _WRITE = frozenset[Privilege](), frozenset({Privilege.READ}), frozenset({Privilege.WRITE})
_ENRICHED_FIELDS = {"roles", "inherited_roles", "primary_roles", "role_terms", "tags"}
_FIXED_FIELDS = attrgetter(*{field.name for field in fields(Principal)} - _ENRICHED_FIELDS)
_AUDIENCE = attrgetter("roles", "users", "except_roles", "except_users")
# Whether each kind of restriction has an expression, and a column.
_SHAPES = {
    PolicyKind.ROW_ACCESS_POLICY: (True, False),
    PolicyKind.MASKING_POLICY: (True, True),
    PolicyKind.HIDDEN_COLUMN: (False, True),
}


class Revision:
    """The policies as loaded at one time.

    Never changes. A reload makes another, and a request keeps the one that it began with.
    """

    def __init__(self, config: Config, plugins: Sequence[RunningPlugin[PolicyPlugin]]) -> None:
        self.config, self.plugins = config, tuple(plugins)
        self.parts: tuple[Revision, ...] = (self,)
        """The revisions that it enforces, oldest first. There are several while an edit is held."""
        self.listings: Mapping[str, Listing] = config.settings.listings
        self._well_formed: FIFOCache[int, Decision] = FIFOCache(256)
        self._enrichers = [(r, r.plugin) for r in plugins if isinstance(r.plugin, Enricher)]
        self._reviewers = [(r, r.plugin) for r in plugins if isinstance(r.plugin, Reviewer)]
        self.inventories = {r.name: r.plugin.inventory() for r in plugins if isinstance(r.plugin, Inventoried)}
        self.files = frozenset({config.path, *(file for each in self.inventories.values() for file in each.files)})
        self.plugin_revisions = {
            spec.name: self.inventories[spec.name].revision if spec.name in self.inventories else repr(spec.options)
            for spec in config.specs("policy")
        }
        self.revision = _revision(config, self.plugin_revisions)
        ends = (term.expires for each in self.inventories.values() for term in each.grants | each.role_terms)
        self.expiries = sorted({0.0, *(end.timestamp() for end in ends if end)})

    def seconds_since_expiry(self) -> float:
        """How long ago a grant or role last expired. No decision that is older may be reused."""
        now = time.time()
        return now - self.expiries[bisect_right(self.expiries, now) - 1]

    def lets_act_for(self, actor: str, user: str) -> bool:
        """Whether a `delegation` entry lets `actor` act for `user`."""
        return any(rule.allows(actor, user) for rule in self.config.settings.delegation)

    async def enrich(self, principal: Principal) -> Principal:
        """Add the roles and tags that the policy plugins give this principal."""
        for running, enricher in self._enrichers:
            principal = await running.call(enricher.enrich, principal, partial(_is_enriched, principal))
        return principal

    async def decide(self, request: AccessRequest) -> list[Decision]:
        """The plugins' answers, in which a denial's reason says where it was inherited from."""
        decisions = await self.ask_plugins(request)
        for index, decision in enumerate(decisions):
            if decision.denials and any(denial.applies and denial.inherited_from for denial in decision.denials):
                denials = [
                    replace(denial, reason=denial.reason + await self._inheritance(denial, request.principal))
                    for denial in decision.denials
                ]
                decisions[index] = replace(decision, denials=tuple(denials))
        return decisions

    async def ask_plugins(self, request: AccessRequest) -> list[Decision]:
        """Ask each policy plugin, in the order of the configuration.

        A name under which dbt builds a table is held to that table's policies as well as to its own.
        """
        decisions = await self._ask_each(request)
        for target in request.resource.dbt_targets:
            decisions = _held_to(decisions, await self._ask_each(replace(request, resource=target)))
        return decisions

    async def _ask_each(self, request: AccessRequest) -> list[Decision]:
        return [await running.call(running.plugin.decide, request, self._is_decision) for running in self.plugins]

    def _is_decision(self, value: Decision) -> bool:
        """A plugin that caches its answers has each checked once. They are kept, so that no other takes its id."""
        if id(value) not in self._well_formed:
            if not _is_decision(value):
                return False
            self._well_formed[id(value)] = value
        return True

    def offline(self) -> "Revision":
        """The same revision with only the plugins that list their policies, since the others may ask a server."""
        return Revision(self.config, [each for each in self.plugins if isinstance(each.plugin, Inventoried)])

    async def review(self, change: Change) -> Json:
        """Have the plugins review a change, audit what they evaluated, and return the body to forward."""
        evaluated: dict[Denial, None] = {}
        try:
            return await self.amend(replace(change, record=evaluated.setdefault))
        except Refusal as refusal:
            for denial in evaluated:
                refusal.message += await self._inheritance(denial, change.principal)
            raise
        finally:
            if entry := current_entry.get():
                entry.refer_to(change.resource, evaluated)

    async def amend(self, change: Change) -> Json:
        """Pass a change through each reviewer, and return the body as they amended it."""
        for running, reviewer in self._reviewers:
            amended = await running.call(reviewer.review, change, lambda body: isinstance(body, Mapping | None))
            if amended is not None and change.kind in ("create", "commit"):
                change = replace(change, body=amended)
        return change.body

    async def act(self, plugin: str, action: Action) -> ActionResult:
        """Run an action of the named plugin."""
        for running in self.plugins:
            if running.name == plugin and isinstance(running.plugin, ActionServer):
                return await running.call(running.plugin.act, action, lambda result: isinstance(result, ActionResult))
        raise NotFound(f"No policy plugin called {plugin} serves actions")

    async def _inheritance(self, denial: Denial, who: Principal) -> str:
        """A sentence to add to a refusal, or nothing if the caller may know of none of the tables."""
        # With forwarded tokens, only the catalog could say which tables the caller may know of.
        if not denial.applies or who.is_consumer or self.config.settings.upstream.forward_caller_token:
            return ""
        names = [str(each) for each in denial.inherited_from[:_MAX_INPUTS_NAMED] if await self._is_listed(each, who)]
        return f". {denial.name} is inherited from {', '.join(names)}" if names else ""

    async def _is_listed(self, resource: Resource, who: Principal) -> bool:
        request = AccessRequest(principal=who, resource=resource, privileges=_READ)
        try:
            decisions = await self.ask_plugins(request)
        except Refusal:
            return False
        denials = (denial for each in decisions for denial in each.denials if denial.applies and not denial.shadow)
        return any(each.privileges for each in decisions) and all(each.kind != PolicyKind.DENY for each in denials)


def granted(decisions: Iterable[Decision]) -> frozenset[Privilege]:
    """The privileges that any plugin grants, with the `read` that `write` includes."""
    privileges = _NONE
    for decision in decisions:
        privileges |= decision.privileges
    return privileges | _READ if privileges >= _WRITE else privileges


def _held_to(own: Sequence[Decision], targets: Sequence[Decision]) -> list[Decision]:
    """Each plugin's denials and restrictions on both names, and only the privileges that are granted on both."""
    return [
        replace(
            one,
            privileges=granted([one]) & granted(targets),
            denials=tuple({(d.name, d.kind, d.applies, d.shadow): d for d in other.denials + one.denials}.values()),
            restrictions=tuple(dict.fromkeys(one.restrictions + other.restrictions)),
        )
        for one, other in zip(own, targets, strict=True)
    ]


def _revision(config: Config, plugin_revisions: Mapping[str, str]) -> str:
    """Hash the policies. It is equal wherever the same ones are in force, whatever the paths of their files."""
    parts = list(plugin_revisions.items())
    sharing = config.settings.model_dump(include={"listings", "delegation"})
    return hashlib.sha256(orjson.dumps([parts, sharing])).hexdigest()[:16]


def is_principal(value: object) -> bool:
    """Whether a plugin's answer is a well-formed principal."""
    return (
        isinstance(value, Principal)
        and isinstance(value.user, str)
        and value.user != ""
        and isinstance(value.roles, frozenset)
        and all(isinstance(role, str) for role in value.roles)
        and isinstance(value.primary_roles, tuple)
        and all(isinstance(values, tuple) for values in value.tags.values())
    )


def _is_enriched(before: Principal, after: Principal) -> bool:
    """An enricher may change roles and tags, and nothing else."""
    return after is before or (is_principal(after) and _FIXED_FIELDS(after) == _FIXED_FIELDS(before))


def _is_decision(value: object) -> bool:
    return (
        isinstance(value, Decision)
        and isinstance(value.privileges, frozenset)
        and value.privileges <= _PRIVILEGES
        and isinstance(value.denials, tuple)
        and isinstance(value.restrictions, tuple)
        and all(isinstance(denial, Denial) and isinstance(denial.applies, bool) for denial in value.denials)
        and all(map(_is_restriction, value.restrictions))
    )


def _is_restriction(value: object) -> bool:
    return (
        isinstance(value, Restriction)
        and _SHAPES.get(value.kind) == (isinstance(value.expression, str), bool(value.column))
        and isinstance(value.column, tuple | None)
        and all(isinstance(names, frozenset) for names in _AUDIENCE(value))
        and isinstance(value.selector, ColumnSelector | None)
    )
