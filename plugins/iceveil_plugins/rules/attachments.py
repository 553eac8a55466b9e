"""Spells the file's policies out as one rule for each table pattern and column or subject."""

from collections.abc import Iterator
from itertools import product
from typing import Literal

from iceveil.api import Pattern, PolicyKind, Restriction, Rule, parse_name
from iceveil_plugins.rules.document import Access, Deny, HiddenColumn, Mask, Policies, Policy, RowFilter


def subjects(access: Access) -> list[str]:
    """Whom a grant or deny names, as `role R` and `user U`."""
    return [*(f"role {role}" for role in access.roles), *(f"user {user}" for user in access.users)]


def list_rules(policies: Policies) -> Iterator[Rule]:
    """Every denial and restriction, in the file's order."""
    for name, deny in policies.denies.items():
        for table, subject in product(deny.tables, _denied(deny, policies)):
            yield _rule(PolicyKind.DENY, name, deny, table, deny.warehouse, subject, None)
    for name, row_filter in policies.row_filters.items():
        yield from _row_rules(name, row_filter)
    for name, mask in policies.masks.items():
        yield from _column_rules(PolicyKind.MASKING_POLICY, name, mask, policies)
    for name, hidden in policies.hidden_columns.items():
        yield from _column_rules(PolicyKind.HIDDEN_COLUMN, name, hidden, policies)


def _denied(deny: Deny, policies: Policies) -> list[str]:
    """With those to whom `roles` and `users` give a denied role: a file cut short there would lift the deny."""
    roles = list(deny.roles)
    for role in roles:  # Grows as it goes, to reach every depth.
        roles += [name for name, heir in policies.roles.items() if role in heir.inherits and name not in roles]
    users = [name for name, user in policies.users.items() if any(role in roles for role in user.roles)]
    return subjects(deny.model_copy(update={"roles": roles, "users": [*deny.users, *users]}))


def _row_rules(name: str, policy: RowFilter) -> Iterator[Rule]:
    restriction = Restriction(
        kind=PolicyKind.ROW_ACCESS_POLICY,
        name=name,
        expression=policy.expression,
        except_roles=frozenset(policy.except_roles),
        shadow=policy.mode == "shadow",
    )
    for attachment in policy.attach:
        warehouse = attachment.warehouse or policy.warehouse
        yield _rule(restriction.kind, name, policy, attachment.table, warehouse, None, restriction)


def _column_rules(kind: PolicyKind, name: str, policy: Mask | HiddenColumn, policies: Policies) -> Iterator[Rule]:
    for attachment in policy.attach:
        for place in policies.column_tags[attachment.tag] if attachment.tag else (attachment,):
            warehouses = {w for w in (policy.warehouse, attachment.warehouse, place.warehouse) if w}
            if not place.table or not place.column or len(warehouses) > 1:
                continue
            is_exact = Pattern(place.table).is_exact
            by_name: Literal["exact", "glob"] = "exact" if is_exact else "glob"
            restriction = Restriction(
                kind=kind,
                name=name,
                expression=policy.expression if isinstance(policy, Mask) else None,
                column=parse_name(place.column),
                attached_by="tag" if attachment.tag else by_name,
                optional=not is_exact,
                except_roles=frozenset(policy.except_roles),
                shadow=policy.mode == "shadow",
            )
            yield _rule(kind, name, policy, place.table, next(iter(warehouses), None), place.column, restriction)


def _rule(
    kind: PolicyKind,
    name: str,
    policy: Policy,
    table: str,
    warehouse: str | None,
    subject: str | None,
    restriction: Restriction | None,
) -> Rule:
    return Rule(
        kind=kind,
        name=name,
        table=table,
        warehouse=warehouse,
        subject=subject,
        restriction=restriction,
        shadow=policy.mode == "shadow",
        except_roles=frozenset(policy.except_roles),
    )
