"""The set of columns that a governed file holds."""

import hashlib
import threading
from collections.abc import Collection
from dataclasses import dataclass

from cachetools import LRUCache
from pyiceberg.schema import Schema
from pyiceberg.types import BinaryType, StringType

from iceveil.api import Refusal
from iceveil.copies.columns import Columns, columns_of
from iceveil.copies.copy import Copy
from iceveil.policy import Program
from iceveil.source import file_schema


@dataclass(frozen=True, slots=True, eq=False)
class Shape:
    """Some of a table's top-level columns, and the policy compiled for them."""

    schema: Schema
    program: Program
    columns: frozenset[str]
    """Each column's whole definition, so that a subset means that the wider file can stand in."""
    digest: str


_shapes: LRUCache[tuple[Columns, frozenset[int] | None], Shape] = LRUCache(512)
_lock = threading.Lock()


def shape_of(copy: Copy, as_of: int | None, column_ids: Collection[int] | None = None) -> Shape:
    """The shape with these visible columns, or all of them, for readers of a snapshot's schema or the current one."""
    visible = columns_of(copy.source.table, copy.redaction, as_of)
    key = visible, None if column_ids is None else frozenset(column_ids)
    with _lock:
        shape = _shapes.get(key)
    if shape is None:
        shape = _make(copy, as_of, *key)
        with _lock:
            _shapes[key] = shape
    return shape


def _make(copy: Copy, as_of: int | None, visible: Columns, wanted: frozenset[int] | None) -> Shape:
    fields = [field for field in file_schema(copy.source.table, as_of).fields if field.field_id in visible.top_level]
    if not fields:
        raise Refusal(f"Every column of this table is hidden by {', '.join(copy.redaction.policy_names)}")
    if wanted is not None:
        # A row count reads no column, but a Parquet file needs one.
        cheapest = min(
            fields, key=lambda f: (not f.field_type.is_primitive, isinstance(f.field_type, StringType | BinaryType))
        )
        fields = [field for field in fields if field.field_id in wanted] or [cheapest]
    schema = Schema(*fields)
    definitions = [field.model_dump_json() for field in fields]
    digest = hashlib.sha256("\n".join(definitions).encode()).hexdigest()
    return Shape(schema, copy.redaction.compile(schema), frozenset(definitions), digest)
