"""Asks the policy plugins, and works out whether their restrictions change anything for the caller."""

import asyncio
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from datetime import date, timedelta

import orjson
from cachetools import LRUCache

from iceveil.api import AccessRequest, Name, Privilege, Refusal, Resource, Restriction, Table, parse_name
from iceveil.config.settings import Listing
from iceveil.gate.mappings import Mappings
from iceveil.gate.policies import Policies
from iceveil.gate.verdict import Verdict
from iceveil.policy import NO_REDACTION, Folded, MappingTable, Resolution, fold, resolve

_EPOCH = date(1970, 1, 1)
_READ = frozenset({Privilege.READ})
_UNRESTRICTED = Resolution(
    evaluations=(), applied=(), redaction=NO_REDACTION, fault=None, shadow_applied=(), shadow_fault=None
)

Restrictions = tuple[tuple[Restriction, ...], ...]


@dataclass(frozen=True, slots=True)
class _Fold:
    folded: Folded
    resolutions: LRUCache[Hashable, Resolution]


class Judge:
    """Plugins are asked afresh each time. Only what is a pure function of their answers is cached."""

    def __init__(self, mappings: Mappings, hash_key: str | None, clock: Callable[[], float] = time.time) -> None:
        self._mappings, self._hash_key, self._clock = mappings, hash_key, clock
        self._folds: LRUCache[Hashable, _Fold] = LRUCache(8192)

    async def judge(
        self, policies: Policies, request: AccessRequest, listing: Listing | None = None, shape: Table | None = None
    ) -> Verdict:
        """`shape` stands for a table that is about to be created."""
        verdict, restrictions = await self._ask(policies, request, listing)
        if not (verdict.restrictions and verdict.privileges and request.resource.kind == "table"):
            return verdict
        resolution = await self._resolve(restrictions, request, request.table or shape)
        return Verdict(verdict.resource, verdict.privileges, verdict.denials, verdict.restrictions, resolution)

    async def glance(self, policies: Policies, request: AccessRequest, listing: Listing | None = None) -> Verdict:
        """Grants and denials alone, for a request that touches no rows."""
        return (await self._ask(policies, request, listing))[0]

    async def _ask(
        self, policies: Policies, request: AccessRequest, listing: Listing | None
    ) -> tuple[Verdict, Restrictions]:
        decisions = await policies.decide(request)
        privileges = frozenset().union(*[decision.privileges for decision in decisions])
        if request.principal.is_consumer:
            privileges = _READ if listing and _shares(listing, request.resource) else frozenset()
        elif Privilege.WRITE in privileges:
            privileges |= _READ
        denials = tuple([denial for decision in decisions for denial in decision.denials])
        restrictions = tuple([decision.restrictions for decision in decisions])
        return Verdict(request.resource, privileges, denials, sum(restrictions, ()), _UNRESTRICTED), restrictions

    async def _resolve(self, restrictions: Restrictions, request: AccessRequest, table: Table | None) -> Resolution:
        who, day = request.principal, int(self._clock() // 86400)
        key = (restrictions, who.user, who.roles, who.inherited_roles, tuple(who.tags.items()), day)
        known = self._folds.get(key)
        if known is None:
            folded = await asyncio.to_thread(fold, restrictions, who, _EPOCH + timedelta(day))
            known = self._folds[key] = _Fold(folded, LRUCache(32))

        mappings, failure = await self._load_mappings(known.folded.mapping_tables, request.resource.warehouse)
        schemas = table and orjson.dumps([table.metadata.get("current-schema-id"), table.schemas])
        name = request.resource.name
        inputs = (name, schemas, frozenset([(read, mapping.version) for read, mapping in mappings.items()]))
        resolution = known.resolutions.get(inputs)
        if resolution is None:
            resolution = await asyncio.to_thread(resolve, known.folded, table, mappings, self._hash_key, name)
            # A fault may come of a mapping table that was unreadable for a moment.
            if not (mappings and (resolution.fault or resolution.shadow_fault)):
                known.resolutions[inputs] = resolution
        if failure and resolution.fault:
            raise failure
        return resolution

    async def _load_mappings(
        self, names: frozenset[Name], warehouse: str | None
    ) -> tuple[dict[Name, MappingTable], Refusal | None]:
        """A failure is not raised here: it must not refuse a request if only a shadow policy needs that table."""
        mappings, failure = {}, None
        for name in names:
            try:
                if mapping := await self._mappings.load(Resource(name, "table", warehouse)):
                    mappings[name] = mapping
            except Refusal as refusal:
                failure = refusal
        return mappings, failure


def _shares(listing: Listing, resource: Resource) -> bool:
    names = map(parse_name, listing.tables)
    if resource.kind == "namespace":
        return any(name[:-1][: len(resource.name)] == resource.name for name in names)
    return resource.kind == "table" and resource.name in names
