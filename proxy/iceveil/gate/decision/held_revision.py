"""Enforces several policy revisions at once, while a suspect edit is held back: a request must pass them all."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from datetime import UTC, datetime
from functools import reduce

from iceveil.api import (
    AccessRequest,
    Action,
    ActionResult,
    Change,
    Decision,
    Denial,
    Json,
    PolicyKind,
    Principal,
    Privilege,
    Restriction,
    Unavailable,
)
from iceveil.config.settings import Listing
from iceveil.gate.decision.revision import Revision, granted
from iceveil.policy import fold

_REMEDY = "An operator can apply it with SIGHUP"
_UNDECIDED = Denial(name="held reload", reason=f"An edit that changes your roles or tags is held. {_REMEDY}")

Groups = list[tuple[Restriction, ...]]


@dataclass(frozen=True, slots=True, kw_only=True)
class _CommonPrincipal(Principal):
    """A caller with only the roles and tags that every revision gives them."""

    by_revision: tuple[Principal, ...]


class HeldRevision(Revision):
    """Grants what every revision grants, and denies and restricts what any does. The newest revision comes last."""

    def __init__(self, revisions: Sequence[Revision]) -> None:
        super().__init__(revisions[-1].config, revisions[-1].plugins)
        self.parts = tuple(revisions)
        self.plugins = tuple({id(running): running for each in revisions for running in each.plugins}.values())
        self.listings = reduce(_common_listings, (each.listings for each in revisions))
        self.expiries = sorted({moment for each in revisions for moment in each.expiries})
        self.revision = "+".join(each.revision for each in revisions)

    def lets_act_for(self, actor: str, user: str) -> bool:
        """Whether every revision lets `actor` act for `user`."""
        return all(each.lets_act_for(actor, user) for each in self.parts)

    async def enrich(self, principal: Principal) -> Principal:
        """Give the principal only the roles and tags that every revision gives."""
        enriched = tuple([await each.enrich(principal) for each in self.parts])
        if all(who == enriched[0] for who in enriched):
            return enriched[0]
        common = reduce(_common_principal, enriched)
        values = {field.name: getattr(common, field.name) for field in fields(Principal)}
        return _CommonPrincipal(**values, by_revision=enriched)

    async def ask_plugins(self, request: AccessRequest) -> list[Decision]:
        """Ask every revision's plugins, and keep the strictest of their answers."""
        privileges, denials = frozenset(Privilege), list[Denial]()
        groups: Groups = []
        covers = False
        for revision, who in self._callers(request.principal):
            decisions = await revision.ask_plugins(replace(request, principal=who))
            privileges &= frozenset() if who.is_consumer else granted(decisions)
            covers |= any(decision.covers_read_restrictions for decision in decisions)
            denials += [denial for decision in decisions for denial in decision.denials]
            own = [decision.restrictions for decision in decisions if decision.restrictions]
            if own and who is not request.principal:
                restated = await asyncio.to_thread(_restated, own, who, request.principal)
                denials += [_UNDECIDED] if restated is None else []
                own = restated or own
            groups = [*(_marked_as_earlier(group, own) for group in groups if group not in own), *own]
        # Each group stays a decision of its own, so that one revision's mask never outranks another's.
        access = Decision(privileges=privileges, denials=tuple(dict.fromkeys(denials)), covers_read_restrictions=covers)
        return [access, *(Decision(restrictions=group) for group in groups)]

    def offline(self) -> Revision:
        """The same revisions with only the plugins that list their policies."""
        return HeldRevision([each.offline() for each in self.parts])

    async def amend(self, change: Change) -> Json:
        """Pass a change through every revision's reviewers."""
        bodies: list[Json] = []
        for revision, who in self._callers(change.principal):
            body = await revision.amend(replace(change, principal=who))
            if bodies and body != bodies[-1]:
                body = await revision.amend(replace(change, principal=who, body=bodies[-1]))
            bodies.append(body)
        return bodies[-1]

    async def act(self, plugin: str, action: Action) -> ActionResult:
        """Run a plugin's action, if every revision has the same policies for that plugin."""
        if len({each.plugin_revisions.get(plugin) for each in self.parts}) > 1:
            raise Unavailable(f"An edit of the policies of {plugin} is held, so its actions wait. {_REMEDY}")
        return await super().act(plugin, action)

    def _callers(self, who: Principal) -> list[tuple[Revision, Principal]]:
        if isinstance(who, _CommonPrincipal):
            return list(zip(self.parts, who.by_revision, strict=True))
        return [(revision, who) for revision in self.parts]


def _restated(groups: Groups, own: Principal, common: Principal) -> Groups | None:
    """One revision's restrictions, fit to be folded with `common`. None if one would then mean something else."""
    today = datetime.now(UTC).date()
    meant, served = (fold(groups, who, today).restrictions for who in (own, common))
    differing = [each for each, other in zip(meant, served, strict=True) if each.node != other.node]
    if not all(each.is_exempt or each.restriction.shadow for each in differing):
        return None
    # A mask that this revision would spare the caller must not outrank one that it applies.
    spared = {each.restriction for each in differing if each.restriction.kind == PolicyKind.MASKING_POLICY}
    return [tuple(replace(each, attached_by="tag") if each in spared else each for each in group) for group in groups]


def _marked_as_earlier(group: tuple[Restriction, ...], later: Groups) -> tuple[Restriction, ...]:
    """Renames the masks whose expression was edited, so that a refusal for their conflict can name both."""
    masks = {(r.name, r.expression) for each in later for r in each if r.kind == PolicyKind.MASKING_POLICY}
    names = {name for name, _ in masks}
    edited = {r for r in group if r.kind == PolicyKind.MASKING_POLICY and (r.name, r.expression) not in masks}
    return tuple(
        replace(r, name=f"{r.name} (before the held edit)") if r in edited and r.name in names else r for r in group
    )


def _common_principal(one: Principal, other: Principal) -> Principal:
    roles = one.roles & other.roles
    tags = {name: tuple(v for v in values if v in other.tags.get(name, ())) for name, values in one.tags.items()}
    inherited = (one.inherited_roles | other.inherited_roles) & roles
    primary = one.primary_roles if one.primary_roles == other.primary_roles else ()
    tags = {name: values for name, values in tags.items() if values}
    terms = tuple(term for term in dict.fromkeys(one.role_terms + other.role_terms) if term.role in roles)
    return replace(one, roles=roles, inherited_roles=inherited, primary_roles=primary, role_terms=terms, tags=tags)


def _common_listings(old: Mapping[str, Listing], new: Mapping[str, Listing]) -> Mapping[str, Listing]:
    return {
        name: Listing.model_construct(
            tables=tuple(table for table in listing.tables if table in new[name].tables),
            consumers=tuple(consumer for consumer in listing.consumers if consumer in new[name].consumers),
            warehouse=listing.warehouse,
            expires=min(filter(None, (listing.expires, new[name].expires)), default=None),
        )
        for name, listing in old.items()
        if name in new and new[name].warehouse == listing.warehouse
    }
