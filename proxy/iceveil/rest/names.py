"""Refuses names that a catalog might read differently from iceveil."""

import re
from collections.abc import Sequence

from iceveil.api import BadRequest, Name
from iceveil.catalog.warehouses import UNIT_SEPARATOR

_MAX_LENGTH = 1024
_TRAPS = (
    (re.compile(r"[\x00-\x1f\x7f\\]"), "holds a control character or a backslash"),
    (re.compile(r"[@#`]"), "holds @, # or a backtick, which some catalogs read as a reference to a branch"),
    (re.compile(r"%[0-9a-fA-F]{2}"), "looks percent-encoded twice"),
    (re.compile(r"(^|/)\s*\.{0,2}\s*(/|$)"), "is empty, or holds an empty or dot segment"),
)


def checked_name(parts: Sequence[str]) -> Name:
    if not parts:
        raise BadRequest("The namespace is empty")
    for part in parts:
        if len(part) > _MAX_LENGTH:
            raise BadRequest(f"A name is longer than {_MAX_LENGTH} characters")
        for trap, why in _TRAPS:
            if trap.search(part):
                raise BadRequest(f"The name {part!r} {why}")
    return tuple(parts)


def split_namespace(text: str, separator: str) -> list[str]:
    """Clients may join the levels with the catalog's separator or the standard one."""
    return text.replace(separator, UNIT_SEPARATOR).split(UNIT_SEPARATOR)
