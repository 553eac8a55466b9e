"""Compares the policies in force with those on disk."""

from collections.abc import Iterable
from dataclasses import replace

from iceveil.api import Rule
from iceveil.config.settings import Listing, Settings
from iceveil.gate.policies import Policies


def lost_policies(before: Policies, after: Policies) -> list[str]:
    """The plugins and policies that are gone, or weaker in a way that a file cut short could explain."""

    def rules(policies: Policies) -> list[Rule]:
        return [rule for inventory in policies.inventories.values() for rule in inventory.rules]

    plugins = {running.name for running in before.plugins} - {running.name for running in after.plugins}
    return [*sorted(plugins), *_lost_rules(rules(before), rules(after))]


def _lost_rules(before: Iterable[Rule], after: Iterable[Rule]) -> list[str]:
    def place(rule: Rule) -> tuple[object, ...]:
        return (rule.kind, rule.name, rule.table, rule.subject)

    def sql(rule: Rule) -> str:
        return ((rule.restriction and rule.restriction.expression) or "").strip()

    def keeps(new: Rule, old: Rule) -> bool:
        is_cut_short = sql(new) != sql(old) and sql(old).startswith(sql(new))
        is_narrower = (
            new.shadow or not new.except_roles <= old.except_roles or new.warehouse not in (None, old.warehouse)
        )
        return not (is_cut_short or is_narrower)

    kept: dict[tuple[object, ...], list[Rule]] = {}
    for rule in after:
        kept.setdefault(place(rule), []).append(rule)
    return sorted(
        {old.name for old in before if not old.shadow and not any(keeps(new, old) for new in kept.get(place(old), ()))}
    )


def with_withdrawals(policies: Policies, settings: Settings) -> Policies:
    """The same policies, less the sharing and delegation that `settings` no longer has.

    Taking access away is safe by itself, so it does not wait for a policy file that is broken or held back.
    """
    listings = {
        name: _common(listing, settings.listings[name])
        for name, listing in policies.listings.items()
        if name in settings.listings and settings.listings[name].warehouse == listing.warehouse
    }
    delegation = tuple(entry for entry in policies.delegation if entry in settings.delegation)
    remaining = policies.config.settings.model_copy(update={"listings": listings, "delegation": delegation})
    return Policies(replace(policies.config, settings=remaining), policies.plugins)


def _common(old: Listing, new: Listing) -> Listing:
    tables = tuple(table for table in old.tables if table in new.tables)
    consumers = tuple(consumer for consumer in old.consumers if consumer in new.consumers)
    return old.model_copy(update={"tables": tables, "consumers": consumers})
