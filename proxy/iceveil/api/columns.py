"""Walks a schema's fields, and defines how a policy chooses columns and how `iceveil discover` samples them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from iceveil.api.names import Name


@dataclass(frozen=True, slots=True)
class SchemaField:
    """A field as one schema has it. A list's `element` and a map's `key` and `value` are fields too."""

    id: int
    parent: int
    """The id of the field that holds it, or -1 for a top-level column."""
    top: int
    """The id of the top-level column that it is, or lies in."""
    path: Name
    json: Mapping[str, Any]
    """The field in Iceberg's JSON form, with at least `id`, `name` and `type`."""

    @property
    def is_collection(self) -> bool:
        """Whether it is a list or a map."""
        return isinstance(self.json["type"], dict) and self.json["type"]["type"] in ("list", "map")


def child_fields(type_: Mapping[str, Any] | str) -> list[Mapping[str, Any]]:
    """The fields directly inside a schema or type, in Iceberg's JSON form."""
    if isinstance(type_, str):
        return []
    parts = [part for part in ("element", "key", "value") if f"{part}-id" in type_]
    return [*type_.get("fields", ()), *({"id": type_[f"{p}-id"], "name": p, "type": type_[p]} for p in parts)]


def walk_fields(type_: Mapping[str, Any] | str, above: SchemaField | None = None) -> Iterator[SchemaField]:
    """Every field of a schema or type, each before those inside it."""
    for field in child_fields(type_):
        parent, top, path = (above.id, above.top, above.path) if above else (-1, field["id"], ())
        found = SchemaField(field["id"], parent, top, (*path, field["name"]), field)
        yield found
        yield from walk_fields(field["type"], found)


@dataclass(frozen=True, slots=True)
class ColumnPattern:
    """The columns that have ever had a name that matches. `*` matches within one part and `**` any depth."""

    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class CatalogTagged:
    """The columns that the catalog labels with the tag, or whose doc has held `#tag` in any schema."""

    tag: str

    def __str__(self) -> str:
        return f"#{self.tag}"


@dataclass(frozen=True, slots=True)
class OtherColumns:
    """Every column and field but those that these names and patterns cover."""

    excluded: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return "(untagged)"


ColumnSelector = ColumnPattern | CatalogTagged | OtherColumns


Evidence = Literal["name", "values", "name and values"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ColumnSample:
    """Some values of one primitive column."""

    table: Name
    column: Name
    """Its path, in which `element` enters a list, and `key` or `value` a map."""
    type: str
    """Iceberg's name for it, such as `string` or `long`."""
    values: Sequence[str]
    """Distinct, as text, and without nulls or blanks. Empty if the table has no rows or could not be read."""

    def __repr__(self) -> str:
        return f"ColumnSample({self.table}, {self.column})"


@dataclass(frozen=True, slots=True)
class Detector:
    """Recognises one kind of sensitive data. An entry point in `iceveil.detectors` names a sequence of these."""

    kind: str
    """Reported with each finding, and suggested as the column's tag."""
    detect: Callable[[ColumnSample], Evidence | None]
    """What shows that the column holds this kind, or None if it does not."""
