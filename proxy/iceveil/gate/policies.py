"""One revision of all that a reload can change: the policy plugins, listings and delegation."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from operator import attrgetter

import orjson

from iceveil.api import (
    AccessRequest,
    Action,
    ActionResult,
    ActionServer,
    Change,
    Decision,
    Denial,
    Enricher,
    Inventoried,
    Inventory,
    Json,
    PolicyKind,
    PolicyPlugin,
    Principal,
    Privilege,
    Restriction,
    Reviewer,
)
from iceveil.catalog.errors import NotFound
from iceveil.config.load import Config
from iceveil.telemetry.plugin_calls import Running

_PRIVILEGES = frozenset(Privilege)
_FIXED_FIELDS = attrgetter(*{field.name for field in fields(Principal)} - {"roles", "inherited_roles", "tags"})
# Whether each kind of restriction has an expression, and a column.
_SHAPES = {
    PolicyKind.ROW_ACCESS_POLICY: (True, False),
    PolicyKind.MASKING_POLICY: (True, True),
    PolicyKind.HIDDEN_COLUMN: (False, True),
}


class Policies:
    """Never changes. A reload makes another, and a request keeps the one that it began with."""

    def __init__(self, config: Config, plugins: Sequence[Running[PolicyPlugin]]) -> None:
        self.config, self.plugins = config, tuple(plugins)
        self.listings, self.delegation = config.settings.listings, config.settings.delegation
        self._enrichers = [(r, r.plugin) for r in plugins if isinstance(r.plugin, Enricher)]
        self._reviewers = [(r, r.plugin) for r in plugins if isinstance(r.plugin, Reviewer)]
        self.inventories = {r.name: r.plugin.inventory() for r in plugins if isinstance(r.plugin, Inventoried)}
        self.revision = _revision(config, self.inventories)

    async def enrich(self, principal: Principal) -> Principal:
        for running, enricher in self._enrichers:
            principal = await running.call(enricher.enrich, principal, partial(_is_enriched, principal))
        return principal

    async def decide(self, request: AccessRequest) -> list[Decision]:
        return [await running.call(running.plugin.decide, request, _is_decision) for running in self.plugins]

    async def review(self, change: Change) -> Json:
        """The body to forward."""
        for running, reviewer in self._reviewers:
            amended = await running.call(reviewer.review, change, lambda body: isinstance(body, Mapping | None))
            if amended is not None and change.kind in ("create", "commit"):
                change = replace(change, body=amended)
        return change.body

    async def act(self, plugin: str, action: Action) -> ActionResult:
        for running in self.plugins:
            if running.name == plugin and isinstance(running.plugin, ActionServer):
                return await running.call(running.plugin.act, action, lambda result: isinstance(result, ActionResult))
        raise NotFound(f"No policy plugin called {plugin} serves actions")


def _revision(config: Config, inventories: Mapping[str, Inventory]) -> str:
    """Equal wherever the same policies are in force, whatever the paths of their files."""
    parts = [
        (spec.name, inventories[spec.name].revision if spec.name in inventories else repr(spec.options))
        for spec in config.specs("policy")
    ]
    sharing = config.settings.model_dump(include={"listings", "delegation"})
    return hashlib.sha256(orjson.dumps([parts, sharing])).hexdigest()[:16]


def is_principal(value: object) -> bool:
    return (
        isinstance(value, Principal)
        and isinstance(value.user, str)
        and value.user != ""
        and isinstance(value.roles, frozenset)
        and all(isinstance(role, str) for role in value.roles)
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
        and isinstance(value.except_roles, frozenset)
    )
