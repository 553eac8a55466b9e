"""Explains what a described caller would get from a table, for `iceveil explain` and the console's View as."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Any

from iceveil.api import (
    EXTERNAL_ROLE,
    BadRequest,
    Json,
    Name,
    Outcome,
    PolicyKind,
    Principal,
    Refusal,
    Resource,
    Restriction,
    Table,
    parse_name,
    walk_fields,
)
from iceveil.catalog.errors import missing
from iceveil.config.settings import Settings
from iceveil.gate.decision.verdict import Verdict
from iceveil.gate.permits import DirectAccess, GovernedAccess
from iceveil.policy import Redaction, fold, uses_hash_key
from iceveil.policy.sql import render
from iceveil.runtime.build import Runtime
from iceveil.source import Source, check_readable
from iceveil.steward.catalog_index import look_up
from iceveil.steward.decisions import (
    AccessSummary,
    Decider,
    GivenMappings,
    ViewersMappings,
    exempt_source,
    principal_of,
    read_permit,
    summarize_access,
)
from iceveil.steward.effects import describe_term
from iceveil.steward.rows import Row, first_rows
from iceveil.telemetry.audit import audited_columns, audited_object
from iceveil.tokens.sessions import Session

CATALOGS_RULES = "The catalog's own access rules apply as well, and are not shown."
_BY_NAME = "This verdict rests on the name alone: without columns, mapping tables or markings on snapshots."
_VIEW = "This is a view. It runs as its reader, who gets of it what they get of the tables that it reads."
_ROWS = 20


@dataclass(frozen=True)
class SimulatedRequest:
    """A described caller, and the table that they would read."""

    table: Name
    principal: Principal
    warehouse: str | None
    listing: str | None

    @property
    def listing_note(self) -> str:
        return f"Asked as a consumer of the listing {self.listing}."


def with_inferred_listing(simulated: SimulatedRequest, settings: Settings) -> SimulatedRequest:
    """Choose a listing for a consumer who named none, preferring one that holds the table. Raises ValueError."""
    who = simulated.principal
    theirs = {name: listing for name, listing in settings.listings.items() if who.user in listing.consumers}
    if simulated.listing or EXTERNAL_ROLE not in who.roles or not theirs:
        return simulated
    default = settings.upstream.default_warehouse
    names = [name for name, listing in theirs.items() if simulated.warehouse in (None, listing.warehouse or default)]
    if not names:
        raise ValueError(f"The consumer {who.user} has no listing in the warehouse {simulated.warehouse}")
    chosen = max(names, key=lambda name: simulated.table in map(parse_name, theirs[name].tables))
    consumer = principal_of(who.user, who.roles, who.tags, role_bound=True, is_consumer=True)
    return replace(simulated, principal=consumer, listing=chosen)


@dataclass(frozen=True)
class EvaluatedPolicy:
    """One denial or restriction, and what it comes to for the caller."""

    name: str
    kind: PolicyKind
    column: str | None
    mode: str
    applies: bool | None
    """None if it was not evaluated: the caller has no grant, or it looks up what the report may not."""
    expression: str | None
    folded: str | None
    reason: str | None

    @property
    def effect(self) -> str:
        if self.applies is None:
            return "depends" if self.folded else "not evaluated"
        if self.mode == "shadow":
            return "would apply (shadow)" if self.applies else "would not apply (shadow)"
        return "applies" if self.applies else "does not apply"


@dataclass(frozen=True)
class Explanation:
    """The decision on one described caller and one table or view, with its reasons."""

    principal: Principal
    verdict: Verdict
    access: AccessSummary
    policies: list[EvaluatedPolicy]
    depends_on: list[str]
    """What the verdict rests on that the report may not look up."""
    revision: str
    table: Table | None
    notes: list[str]
    exists: bool | None = True
    """None if the catalog did not say."""
    permit: GovernedAccess | DirectAccess | None = None

    @property
    def answer(self) -> str:
        """The verdict, or `depends` for a view that may be loaded and for what rests on a withheld lookup."""
        is_open = self.depends_on or self.verdict.resource.kind == "view"
        return "depends" if is_open and not self.access.read_refusal else self.access.verdict

    @property
    def shadow_outcome(self) -> Outcome | None:
        """None if no shadow policy bears on the table."""
        return self.verdict.shadow_outcome(self.access.outcome, is_write=False)

    @property
    def shadow_verdict(self) -> str | None:
        return "exempt" if self.shadow_outcome == "allowed" else self.shadow_outcome


async def explain(decider: Decider, asked: SimulatedRequest, resource: Resource, table: Table | None) -> Explanation:
    """Decide a described request, and note what a reader of the verdict could get wrong."""
    policies, notes = decider.policies, list[str]()
    who = await policies.enrich(asked.principal)
    verdict = await decider.decide(who, resource, table, asked.listing)
    access = summarize_access(verdict)
    if asked.listing:
        is_theirs = who.user in policies.listings[asked.listing].consumers
        stranger = f"{who.user} is not one of the consumers of the listing {asked.listing}."
        notes.append(asked.listing_note if is_theirs else stranger)
    notes += [f"{who.user} holds {describe_term(term)}." for term in who.role_terms]
    with_token = replace(asked, principal=replace(asked.principal, role_bound=True))
    if asked.principal.roles and (added := who.roles - (await policies.enrich(with_token.principal)).roles):
        other = await explain(decider, with_token, resource, table)
        if other.depends_on or (other.access.verdict, other.access.policies) != (access.verdict, access.policies):
            by = f", by {', '.join(other.access.policies)}" if other.access.policies else ""
            result = "may differ" if other.depends_on else f"is {other.access.verdict}{by}"
            roles = ", ".join(sorted(added))
            notes.append(f"The policies add {roles}, but not to an access token. With one, the verdict {result}.")
    notes += [_VIEW] if resource.kind == "view" else []

    restrictions = list(dict.fromkeys(each.restriction for each in verdict.resolution.evaluations))
    unsettled, depends_on = dict[Restriction, str](), set[str]()
    for each in fold([restrictions], who, datetime.now(UTC).date()).restrictions:
        if causes := decider.mappings.unsettled_by(each.node, resource.warehouse):
            unsettled[each.restriction] = render(each.node)
            depends_on.update(causes)
    evaluated = list(_evaluated_policies(verdict, unsettled))
    return Explanation(who, verdict, access, evaluated, sorted(depends_on), policies.revision, table, notes)


async def explain_access(runtime: Runtime, asked: SimulatedRequest, notes: Sequence[str] = ()) -> Explanation:
    """Explain a request, with its permit. If the table is missing or the catalog is down, go by its name alone."""
    listing = runtime.config.settings.listings[asked.listing] if asked.listing else None
    warehouse = (listing.warehouse if listing else asked.warehouse) or runtime.upstream.warehouses.names[0]
    resource, exists = Resource(asked.table, "table", warehouse), None
    try:
        found = await look_up(runtime.upstream, resource)
        exists, cause = found is not None, f"The catalog has no table {resource}"
    except Refusal as failure:
        found, cause = None, failure.message
    if found is None:
        decider = Decider(runtime.config, runtime.policies, GivenMappings({}))
        by_name = await explain(decider, asked, resource, None)
        return replace(by_name, exists=exists, notes=[*notes, *by_name.notes, f"{cause}. {_BY_NAME}"])
    explanation = await explain(Decider.of(runtime), asked, *found)
    explanation = replace(explanation, notes=[*notes, *explanation.notes])
    if explanation.table is None or explanation.access.read_refusal:
        return explanation
    session = Session(replace(asked.principal, source=runtime.config.specs("identity")[0].name))
    try:
        permit = await read_permit(runtime, session, asked.listing or asked.warehouse, asked.table)
        return replace(explanation, permit=permit)
    except Refusal as refusal:
        return replace(explanation, access=summarize_access(explanation.verdict, refusal))


def explanation_json(explanation: Explanation) -> dict[str, Any]:
    """Convert an explanation to JSON."""
    who, verdict, access = explanation.principal, explanation.verdict, explanation.access
    return {
        "table": str(verdict.resource),
        "warehouse": verdict.resource.warehouse,
        "kind": verdict.resource.kind,
        "exists": explanation.exists,
        "user": who.user,
        "roles": sorted(who.roles),
        "tags": dict(who.tags),
        "privileges": sorted(verdict.privileges),
        "verdict": explanation.answer,
        "shadow_verdict": explanation.shadow_verdict,
        "read": {"allowed": access.read_refusal is None, "reason": access.read_refusal},
        "write": {"allowed": access.write_refusal is None, "reason": access.write_refusal},
        "policies": list(map(asdict, explanation.policies)),
        "policy_revision": explanation.revision,
        "notes": explanation.notes,
    }


def _evaluated_policies(verdict: Verdict, unsettled: dict[Restriction, str]) -> Iterator[EvaluatedPolicy]:
    for denial in verdict.denials:
        mode = "shadow" if denial.shadow else "enforce"
        yield EvaluatedPolicy(denial.name, denial.kind, None, mode, denial.applies, None, None, denial.reason)
    for each in verdict.resolution.evaluations:
        applies = None if each.restriction in unsettled else each.applied
        yield _restriction(each.restriction, each.column_name, applies, unsettled.get(each.restriction, each.folded))
    for restriction in () if verdict.privileges else verdict.restrictions:
        yield _restriction(restriction, restriction.column_name, None, None)


def _restriction(policy: Restriction, column: str | None, applies: bool | None, folded: str | None) -> EvaluatedPolicy:
    mode = "shadow" if policy.shadow else "enforce"
    return EvaluatedPolicy(policy.name, policy.kind, column, mode, applies, policy.expression, folded, None)


@dataclass(frozen=True)
class Sample:
    """A caller's first rows."""

    columns: list[str]
    masked: frozenset[str]
    hashed: frozenset[str]
    """The columns whose cells are left out, since only `hash_key` gives them."""
    rows: list[Row]


@dataclass(frozen=True)
class View:
    """What a described caller gets of one table or view. It holds no value of a mapping table that was withheld."""

    resource: Resource
    principal: Principal
    answer: str
    access: AccessSummary
    shadow_outcome: Outcome | None
    policies: list[EvaluatedPolicy]
    depends_on: list[str]
    notes: list[str]
    sample: Sample | str
    """The rows, or why there are none."""
    accessed: list[dict[str, object]]
    references: list[Json]


async def view_as(runtime: Runtime, viewer: Session, described: Principal, resource: Resource) -> View:
    """Explain a request as `iceveil explain` does, on the very table that the viewer's own permit holds."""
    source = await exempt_source(runtime, viewer, resource)
    found = (resource, source.table) if source else await look_up(runtime.upstream, resource)
    if found is None:
        raise missing(resource)
    settings, mappings = runtime.config.settings, ViewersMappings(runtime, viewer)
    try:
        asked = with_inferred_listing(SimulatedRequest(resource.name, described, resource.warehouse, None), settings)
    except ValueError as error:
        raise BadRequest(str(error)) from None
    explanation = await explain(mappings.decider(), asked, *found)
    verdict, table, sample = explanation.verdict, explanation.table, await _sample(source, explanation)
    shown = table and isinstance(sample, Sample) and verdict.resolution.redaction.visible_schema(table.schema)
    accessed = audited_object(*found) | {"columns": audited_columns(shown) if shown else []}
    return View(
        resource=verdict.resource,
        principal=explanation.principal,
        answer=explanation.answer,
        access=explanation.access,
        shadow_outcome=explanation.shadow_outcome,
        policies=explanation.policies,
        depends_on=explanation.depends_on,
        notes=[*explanation.notes, *([CATALOGS_RULES] if settings.upstream.forward_caller_token else [])],
        sample=sample,
        accessed=[accessed, *map(audited_object, mappings.looked_up)],
        references=list(verdict.references),
    )


async def _sample(source: Source | None, explanation: Explanation) -> Sample | str:
    resource, redaction = explanation.verdict.resource, explanation.verdict.resolution.redaction
    if explanation.access.read_refusal:
        return f"This caller cannot read the {resource.kind}."
    if resource.kind == "view":
        return "A view has no rows of its own. View the tables that it reads."
    if source is None:
        return f"Rows are shown only if you are exempt on {resource} yourself. Being a steward gives no data."
    if explanation.depends_on:
        return f"They depend on {' and '.join(explanation.depends_on)}, which you may not read yourself."
    if any(map(uses_hash_key, redaction.filters)):
        return "A filter uses hash_key, so the rows would tell of values that only the key gives."
    try:
        return await asyncio.to_thread(_read_sample, source, redaction)
    except Refusal as refusal:
        return refusal.message


def _read_sample(source: Source, redaction: Redaction) -> Sample:
    check_readable(source.table)
    tops = {each.id: each.path[0] for each in walk_fields(source.table.schema)}
    # A mask on a column that has been dropped reaches no current field.
    masked = frozenset(tops[each] for each in redaction.masked_ids if each in tops)
    hashed = frozenset(tops[each] for each, node in redaction.masks if each in tops and uses_hash_key(node))
    columns, rows = first_rows(source, redaction, _ROWS)
    return Sample(columns, masked, hashed, [row | dict.fromkeys(hashed & row.keys()) for row in rows])
