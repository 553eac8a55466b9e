"""The one role that a token or a workload is given."""

from iceveil.api import EXTERNAL_ROLE


def checked_role(role: str) -> str:
    """Raises `ValueError` for the consumers' role in another letter case, which grants to `*` would cover."""
    if role != EXTERNAL_ROLE and role.lower() == EXTERNAL_ROLE:
        raise ValueError(f"write {EXTERNAL_ROLE}; {role} would be an insider's role")
    return role
