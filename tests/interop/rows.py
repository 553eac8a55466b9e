"""Compare rows from different engines, whatever their order and Python types."""

import uuid
from datetime import UTC, datetime


def comparable(rows: list[dict]) -> list[str]:
    """The rows as sorted text, in which NaN equals itself and -0.0 differs from 0.0."""
    return sorted(repr({name: _plain(value) for name, value in row.items()}) for row in rows)


def _plain(value):
    match value:
        # Maps come as dicts or as lists of entries, so both are reduced to sorted pairs.
        case dict():
            return sorted(((key, _plain(item)) for key, item in value.items()), key=repr)
        case [tuple(), *_]:
            return _plain(dict(value))
        case [dict() as entry, *_] if entry.keys() == {"key", "value"}:
            return _plain({each["key"]: each["value"] for each in value})
        case list():
            return [_plain(item) for item in value]
        case datetime() if value.tzinfo:
            return value.astimezone(UTC).replace(tzinfo=None)
        case bytearray():
            return bytes(value)
        case uuid.UUID():
            return str(value)
    return value
