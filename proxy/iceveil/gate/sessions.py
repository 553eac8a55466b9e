"""A login, in the form that is sealed into access tokens and storage keys."""

from dataclasses import dataclass, fields
from typing import Any

from iceveil.api import Json, Principal


@dataclass(frozen=True, slots=True)
class Session:
    """What the credential itself proved. What policies add to it is worked out afresh on each use."""

    principal: Principal
    role: str | None = None
    """The one role that the login was narrowed to."""

    def to_claims(self) -> dict[str, Any]:
        who = self.principal
        claims = {field.name: getattr(who, field.name) for field in fields(who)}
        sets = {"roles": sorted(who.roles), "inherited_roles": sorted(who.inherited_roles), "tags": dict(who.tags)}
        return {"principal": {name: value for name, value in (claims | sets).items() if value}, "role": self.role}

    @classmethod
    def from_claims(cls, claims: Json) -> "Session":
        who = claims["principal"]
        sets = {
            "roles": frozenset(who.get("roles", ())),
            "inherited_roles": frozenset(who.get("inherited_roles", ())),
            "tags": {name: tuple(values) for name, values in who.get("tags", {}).items()},
        }
        return cls(Principal(**who | sets), claims["role"])
