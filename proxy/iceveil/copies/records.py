"""What the store remembers about one governed file."""

from dataclasses import dataclass

import orjson

from iceveil.copies.build import FileStats

_COUNTS = ("value_counts", "null_counts", "nan_counts")
_BOUNDS = ("lower_bounds", "upper_bounds", "greatest_numbers")


@dataclass(frozen=True, slots=True)
class Origin:
    """Enough to build a lost file again. It names no source path."""

    source: str
    snapshot_id: int
    as_of: int | None
    column_ids: list[int]


@dataclass(slots=True)
class Record:
    """The outcome of one build."""

    key: str
    name: str
    """Relative to the copy's folder."""
    stats: FileStats | None
    """None if no row is visible, and so there is no file."""
    origin: Origin
    offered: bool
    """It has been in some read's result, so its existence says nothing about hidden rows."""
    renewed_at: float = float("-inf")
    checked_at: float = float("-inf")


def encode(record: Record) -> bytes:
    """The stored form: JSON, with bounds in hex."""
    fields = {"name": record.name, "stats": record.stats, "origin": record.origin, "offered": record.offered}
    return orjson.dumps(fields, default=bytes.hex, option=orjson.OPT_NON_STR_KEYS)


def decode(key: str, stored: bytes) -> Record | None:
    """None if the record is damaged."""
    try:
        fields = orjson.loads(stored)
        if stats := fields["stats"]:
            for part in _COUNTS:
                stats[part] = {int(field): count for field, count in stats[part].items()}
            for part in _BOUNDS:
                stats[part] = {int(field): bytes.fromhex(bound) for field, bound in stats[part].items()}
            stats = FileStats(**stats | {"split_offsets": tuple(stats["split_offsets"])})
        return Record(key, fields["name"], stats, Origin(**fields["origin"]), fields["offered"])
    except (ValueError, KeyError, TypeError):
        return None
