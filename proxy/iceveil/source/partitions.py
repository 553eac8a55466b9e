"""A table's partition specs."""

from typing import NamedTuple

from iceveil.api import Json, Table
from iceveil.source.faults import Unreadable


class PartitionField(NamedTuple):
    source_id: int | None
    """None for a transform of several columns."""
    transform: str
    argument: int
    """The number of buckets, or the width to truncate to."""


Spec = tuple[PartitionField, ...]


class Specs(dict[int, Spec]):
    """The specs of a table by id."""

    def __init__(self, table: Table) -> None:
        metadata = table.metadata
        specs = metadata.get("partition-specs") or [{"spec-id": 0, "fields": metadata.get("partition-spec") or []}]
        super().__init__({spec["spec-id"]: tuple(map(_field, spec["fields"])) for spec in specs})

    def __missing__(self, spec_id: int) -> Spec:
        raise Unreadable("a manifest uses a partition spec that its metadata lacks")


def is_unpartitioned(spec: Spec) -> bool:
    """In format v1, a field that was removed stays behind as `void`."""
    return all(field.transform == "void" for field in spec)


def _field(field: Json) -> PartitionField:
    sources = field.get("source-ids") or [field["source-id"]]
    name, _, argument = field["transform"].lower().removesuffix("]").partition("[")
    return PartitionField(sources[0] if len(sources) == 1 else None, name, int(argument) if argument.isdigit() else 0)
