"""Authorizes the requests that change the catalog, records their intent, and issues their permits."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from iceveil.api import BadRequest, Change, Json, OtherColumns, Privilege, Refusal, Resource, Table, loose_name
from iceveil.catalog.auth import CallersToken
from iceveil.catalog.client import Catalog
from iceveil.catalog.errors import missing
from iceveil.catalog.reply import Reply
from iceveil.catalog.tables import DELEGATION, LoadedTable, Tables, parse_loaded
from iceveil.gate.caller import Caller
from iceveil.gate.decision.authorizer import Authorizer
from iceveil.gate.decision.mapping_tables import MappingUse, mapping_uses
from iceveil.gate.decision.names import NameResolver
from iceveil.gate.decision.verdict import Verdict, enforce
from iceveil.gate.permits import Relay, may_hold_credentials
from iceveil.gate.reads import failed_load
from iceveil.gate.views import ownerless_commit, ownerless_view
from iceveil.gate.writes import changes
from iceveil.gate.writes.staging import Staging
from iceveil.policy import check_mapping_change, check_schema_change
from iceveil.telemetry.audit import AuditTrail, audited_object

_MANAGE = frozenset({Privilege.MANAGE})
_MANAGE_AND_LOCATE = frozenset({Privilege.MANAGE, Privilege.LOCATE})
_ALL = frozenset(Privilege)
_ROW_PRIVILEGES = frozenset({Privilege.READ, Privilege.WRITE})


@dataclass(frozen=True)
class Creation:
    """Permits creating or registering one table."""

    _relay: Relay
    _caller: Caller
    _resource: Resource
    _staging: Staging
    is_staged: bool
    may_hold_credentials: bool
    """Whether the caller gets the storage credentials in the catalog's reply."""

    async def send(self) -> LoadedTable:
        """Send the request, and note where the catalog placed a staged table."""
        loaded = await parse_loaded(await self._relay.send())
        self._caller.entry.modified[-1]["objectId"] = loaded.table.uuid
        if loaded.table.read_restrictions:
            raise Refusal(
                f"The catalog accepted {self._resource}, but sets read-restrictions on it, so its reply is withheld "
                "and you cannot write to it"
            )
        if self.is_staged:
            await self._staging.remember(self._caller, self._resource, loaded.table)
        return loaded


@dataclass(frozen=True)
class WriteGate:
    """Decides each change to the catalog, by the privileges that it needs and the policies that it could shed."""

    catalog: Catalog
    tables: Tables
    authorizer: Authorizer
    names: NameResolver
    staging: Staging
    audit: AuditTrail

    async def create(
        self, caller: Caller, resource: Resource, body: Json, kind: Literal["create", "register"]
    ) -> Creation:
        """Permit creating or registering a table."""
        planned = changes.planned_table(body["schema"]) if kind == "create" else None
        # Loaded all the same: some catalogs answer a create of an existing table with that table.
        table, verdict = await self._decide(caller, resource, is_new=True, planned=planned)
        _require(verdict, _MANAGE if kind == "create" else _MANAGE_AND_LOCATE)
        body = await self._placed(caller, resource, verdict, body)
        await self._require_own_place(caller, verdict)
        body = await caller.policies.review(_change(caller, kind, verdict.resource, body, table))
        path = _in_namespace(caller, resource, "tables" if kind == "create" else "register")
        relay = await self._permit(caller, "POST", path, body)
        is_staged = bool(body.get("stage-create"))
        return Creation(relay, caller, resource, self.staging, is_staged, may_hold_credentials(caller, verdict))

    async def commit(self, caller: Caller, resource: Resource, body: Json) -> Relay:
        """Permit a commit to one table, as the policy plugins amend it."""
        checked = await caller.policies.review(await self._check_commit(caller, resource, body))
        return await self._permit(caller, "POST", caller.warehouse.path_of(resource), checked)

    async def transaction(self, caller: Caller, commits: Sequence[tuple[Resource, Json]]) -> Relay:
        """Permit commits to several tables, all or none."""
        # Each change is checked against the table as it stands, which a change before it would alter.
        if len({loose_name(resource.name) for resource, _ in commits}) != len(commits):
            raise BadRequest("A transaction may change each table only once")
        allowed = [await self._check_commit(caller, resource, body) for resource, body in commits]
        checked = [
            await caller.policies.review(replace(change, others=tuple(c for c in allowed if c is not change)))
            for change in allowed
        ]
        path = caller.warehouse.path("transactions", "commit")
        return await self._permit(caller, "POST", path, {"table-changes": checked})

    async def drop(self, caller: Caller, resource: Resource, purge: str | None) -> Relay:
        """Permit dropping a table or view, which needs `manage`."""
        await self._check_drop(caller, resource, _MANAGE)
        query = None if purge is None else {"purgeRequested": purge}
        return await self._permit(caller, "DELETE", caller.warehouse.path_of(resource), query=query)

    async def unregister(self, caller: Caller, resource: Resource) -> Relay:
        """Permit taking a table out of the catalog, which needs `locate` too, since its files stay."""
        await self._check_drop(caller, resource, _MANAGE_AND_LOCATE)
        return await self._permit(caller, "POST", f"{caller.warehouse.path_of(resource)}/unregister")

    async def rename(self, caller: Caller, source: Resource, destination: Resource, body: Json) -> Relay:
        """Permit renaming a table or view, unless that would shed a policy or widen the caller's access."""
        table, before = await self._decide(caller, source)
        _require(before, _MANAGE)
        if uses := await _uses_as_mapping(caller, before.resource):
            policies = ", ".join(sorted({use.restriction.name for use in uses}))
            raise Refusal(
                f"{before.resource} cannot be renamed while the policy {policies} reads it as a mapping table"
            )
        destination = (await self.names.new(caller, caller.access_request(destination, _ALL))).resource
        after = await self.authorizer.decide(caller.policies, caller.access_request(destination, _ALL, table))
        refusal = after.refusal_to_change() or after.refusal_without(_MANAGE)
        enforce(caller.entry, after, table, refusal or _refusal_to_move(before, after), is_write=True)
        if table:
            change = _change(caller, "rename", before.resource, body, table)
            await caller.policies.review(replace(change, destination=destination))
            await self.staging.retire(caller, table)
        return await self._permit(caller, "POST", caller.warehouse.path(f"{source.kind}s", "rename"), body)

    async def create_namespace(self, caller: Caller, namespace: Resource, body: Json) -> Relay:
        """Permit creating a namespace."""
        await self._check(caller, namespace, changes.privileges_to_create(body), is_new=True)
        return await self._permit(caller, "POST", caller.warehouse.path("namespaces"), body)

    async def update_namespace(self, caller: Caller, namespace: Resource, body: Json) -> Relay:
        """Permit changing a namespace's properties. Those that place files need `locate`."""
        keys = [*(body.get("updates") or ()), *(body.get("removals") or ())]
        await self._check(
            caller, namespace, _MANAGE_AND_LOCATE if any(map(changes.is_location_property, keys)) else _MANAGE
        )
        return await self._permit(caller, "POST", f"{caller.warehouse.path_of(namespace)}/properties", body)

    async def drop_namespace(self, caller: Caller, namespace: Resource) -> Relay:
        """Permit dropping a namespace, which needs `manage`."""
        await self._check(caller, namespace, _MANAGE)
        return await self._permit(caller, "DELETE", caller.warehouse.path_of(namespace))

    async def create_view(self, caller: Caller, view: Resource, body: Json) -> Relay:
        """Permit creating a view."""
        verdict = await self._check(caller, view, _MANAGE, is_new=True)
        body = await self._placed(caller, view, verdict, ownerless_view(body))
        return await self._permit(caller, "POST", _in_namespace(caller, view, "views"), body)

    async def register_view(self, caller: Caller, view: Resource, body: Json) -> Relay:
        """Permit registering a view, which needs `manage` and `locate`."""
        await self._check(caller, view, _MANAGE_AND_LOCATE, is_new=True)
        return await self._permit(caller, "POST", _in_namespace(caller, view, "register-view"), body)

    async def replace_view(self, caller: Caller, view: Resource, body: Json) -> Relay:
        """Permit a commit to a view. A view has no rows, so this needs `manage` and never `write`."""
        verdict, path = await self._check(caller, view, _MANAGE), caller.warehouse.path_of(view)
        if Privilege.LOCATE not in verdict.privileges:
            # Trino names a new default location each time, and the view can as well stay where it is.
            for update in list(changes.updates_of(body, "set-location")):
                if await self.staging.default_folder(caller, view, update["location"]):
                    body = {**body, "updates": [each for each in body["updates"] if each is not update]}
        _require(verdict, changes.privileges_to_commit(body, {}, ()) - {Privilege.WRITE})
        stored = await self.catalog.send(caller.upstream_identity, "GET", path)
        if not stored.ok:
            raise failed_load(stored, verdict, caller.upstream_identity)
        properties = (stored.json().get("metadata") or {}).get("properties") or {}
        return await self._permit(caller, "POST", path, ownerless_commit(body, properties))

    async def check_staged_writer(self, caller: Caller, resource: Resource) -> None:
        """Refuse a caller who may not write the files of a table that is staged and not yet committed."""
        _, verdict = await self._decide(caller, resource, is_new=True)
        _require(verdict, _MANAGE if may_hold_credentials(caller, verdict) else _MANAGE | {Privilege.WRITE})

    async def _check(
        self, caller: Caller, resource: Resource, needed: frozenset[Privilege], *, is_new: bool = False
    ) -> Verdict:
        _, verdict = await self._decide(caller, resource, is_new=is_new)
        _require(verdict, needed)
        return verdict

    async def _placed(self, caller: Caller, resource: Resource, verdict: Verdict, body: Json) -> Json:
        """The request to create, as it may go on. Without `locate`, the caller chooses no location."""
        if Privilege.LOCATE in verdict.privileges:
            return body
        placed = await self.staging.placed(caller, resource, body)
        _require(verdict, changes.privileges_to_create({**body, "location": None} if placed else body))
        return placed or body

    async def _check_drop(self, caller: Caller, resource: Resource, needed: frozenset[Privilege]) -> None:
        table, verdict = await self._decide(caller, resource)
        _require(verdict, needed)
        await caller.policies.review(_change(caller, "drop", verdict.resource, {}, table))

    async def _check_commit(self, caller: Caller, resource: Resource, body: Json) -> Change:
        is_new = changes.is_creation(body)
        first = changes.schemas_after(body, None) if is_new else None
        table, verdict = await self._decide(
            caller, resource, is_new=is_new, planned=first and changes.planned_table(first[1])
        )
        if table:
            before = table.metadata
        else:
            _require(verdict, _MANAGE)
            await self._require_own_place(caller, verdict)
            before = (
                {} if Privilege.LOCATE in verdict.privileges else await self.staging.placement(caller, resource, body)
            )
        _require(verdict, changes.privileges_to_commit(body, before, self.catalog.upstream.extra_locations))
        if table and any(not restriction.shadow for restriction in verdict.restrictions):
            await asyncio.to_thread(_check_columns_keep_their_policies, verdict, table, body)
        if table and (after := changes.schemas_after(body, table)):
            for use in await _uses_as_mapping(caller, verdict.resource):
                await asyncio.to_thread(
                    check_mapping_change, use.restriction.name, use.subquery, table.schema, after[1], use.position
                )
        return _change(caller, "commit", verdict.resource, body, table)

    async def _decide(
        self, caller: Caller, resource: Resource, *, is_new: bool = False, planned: Table | None = None
    ) -> tuple[Table | None, Verdict]:
        """Load the resource and decide on it, refusing whoever may not write to it at all."""
        if caller.listing:
            caller.entry.modified.append(audited_object(resource))
            raise Refusal(f"The listing {caller.listing_name} is read-only")
        reply = None
        if resource.kind == "table":
            headers = {name: value for name, value in caller.headers.items() if name != DELEGATION}
            reply = await self.tables.fetch(caller.upstream_identity, caller.warehouse, resource, headers)
        table = reply.table if isinstance(reply, LoadedTable) else None
        # Some catalogs tell their own callers 403 of a table that does not exist.
        absent = (403, 404) if isinstance(caller.upstream_identity, CallersToken) else (404,)
        failure = reply if isinstance(reply, Reply) and not (is_new and reply.status in absent) else None
        request = caller.access_request(resource, _ALL, table)
        if failure:
            verdict = await self.authorizer.check_grants(caller.policies, request)
        else:
            if is_new:
                request = await self.names.new(caller, request)
            else:
                request = await self.names.existing(caller, request, is_write=True)
            verdict = await self.authorizer.decide(caller.policies, request, planned=planned)
        if verdict.privileges:
            refusal = verdict.refusal_to_change()
        else:
            refusal = verdict.refusal_without(_MANAGE) if is_new else missing(resource)
        enforce(caller.entry, verdict, table, refusal, is_write=True)
        if failure:
            raise failed_load(failure, verdict, caller.upstream_identity)
        return table, verdict

    async def _require_own_place(self, caller: Caller, verdict: Verdict) -> None:
        if Privilege.LOCATE not in verdict.privileges and await self.staging.overlaps_another(caller, verdict.resource):
            raise Refusal(
                f"Creating {verdict.resource} needs the privilege locate, because its files could lie among another "
                "table's: the name holds a slash, is also a namespace's, or goes on from a table's"
            )

    async def _permit(
        self, caller: Caller, method: str, path: str, body: Json | None = None, query: Mapping[str, str] | None = None
    ) -> Relay:
        """Put the write's intent on record, and only then issue its permit."""
        await self.audit.record_intent(caller.entry)
        return Relay(self.catalog, caller, caller.upstream_identity, method, path, query, body)


def _in_namespace(caller: Caller, resource: Resource, route: str) -> str:
    return f"{caller.warehouse.path_of(caller.resource(resource.name[:-1], 'namespace'))}/{route}"


def _change(
    caller: Caller,
    kind: Literal["create", "register", "commit", "rename", "drop"],
    resource: Resource,
    body: Json,
    table: Table | None,
) -> Change:
    return Change(kind=kind, principal=caller.principal, resource=resource, body=body, table=table)


async def _uses_as_mapping(caller: Caller, resource: Resource) -> list[MappingUse]:
    return [use for use in await asyncio.to_thread(mapping_uses, caller.policies) if use.reads(resource)]


def _require(verdict: Verdict, needed: frozenset[Privilege]) -> None:
    if refusal := verdict.refusal_without(needed):
        raise refusal


def _check_columns_keep_their_policies(verdict: Verdict, table: Table, commit: Json) -> None:
    after = changes.schemas_after(commit, table)
    if after:
        check_schema_change(verdict.restrictions, table, *after)
    if removal := changes.schema_removal(commit, table):
        check_schema_change(verdict.restrictions, *removal, table.schema)
    if names := changes.remapped_names(commit, [*table.schemas, *(after[0] if after else ())]):
        policies = ", ".join(sorted({restriction.name for restriction in verdict.restrictions}))
        raise Refusal(f"The name mapping gives {', '.join(names)} to another column, which could undo {policies}")


def _refusal_to_move(before: Verdict, after: Verdict) -> Refusal | None:
    """Refuse a new name that sheds a policy, whomever that restricts, or that widens the mover's own access."""

    def enforced(verdict: Verdict) -> set[tuple[str, object]]:
        restrictions = {(r.name, (r.kind, r.column, r.expression)) for r in verdict.restrictions if not r.shadow}
        return restrictions | {(denial.name, denial.kind) for denial in verdict.denials if not denial.shadow}

    def excluded(verdict: Verdict) -> set[tuple[str, str]]:
        others = ((r.name, r.selector) for r in verdict.restrictions if not r.shadow)
        return {(name, column) for name, each in others if isinstance(each, OtherColumns) for column in each.excluded}

    move = f"{before.resource} cannot be renamed to {after.resource}"
    shed = {name for name, _ in excluded(after) - excluded(before)} & {name for name, _ in enforced(before)}
    if lost := sorted(shed | {name for name, _ in enforced(before) - enforced(after)}):
        return Refusal(f"{move}: it would lose the policy {', '.join(lost)}. Attach that to the new name first")
    if gained := sorted((after.privileges - before.privileges) & _ROW_PRIVILEGES):
        return Refusal(f"{move}: that would give you the privilege {' and '.join(gained)} on it")
    return None
