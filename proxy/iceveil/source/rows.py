"""Reads a data file's rows, and projects them onto the read schema by field id at every depth."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import orjson
import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.manifest import FileFormat
from pyiceberg.schema import Schema, index_by_id
from pyiceberg.types import (
    IcebergType,
    ListType,
    MapType,
    NestedField,
    StructType,
    TimestampNanoType,
    TimestamptzNanoType,
)

from iceveil.api import Json
from iceveil.memory import MIB
from iceveil.opaque import UNREADABLE, VARIANT, holds_variant, opaque_type
from iceveil.parquet.footer import RowGroup
from iceveil.source.errors import Unreadable, reading
from iceveil.source.files import SourceFile, Storage
from iceveil.source.formats import AvroRows, OrcRows, ParquetRows, is_relabelled_map
from iceveil.source.partitions import Value
from iceveil.source.schemas import FIELD_ID, absent_value, arrow_schema, arrow_type, rows_only, struct_fields
from iceveil.source.variants import looks_like_variant, rebuilt

_FILLED_BYTES = 16 * MIB
_NO_IDS = "a file has columns without field ids, and the table has no name mapping"
_READERS: dict[FileFormat, type[ParquetRows | OrcRows | AvroRows]] = {
    FileFormat.PARQUET: ParquetRows,
    FileFormat.ORC: OrcRows,
    FileFormat.AVRO: AvroRows,
}


def read_file(
    storage: Storage,
    file: SourceFile,
    schema: Schema,
    row_groups: Sequence[RowGroup] | None = None,
    used: pa.BooleanArray | None = None,
) -> Iterator[pa.Table]:
    """Read a data file's rows in order, deleted ones too: all of them, or those of some Parquet row groups.

    Only a read that reaches the end is known to be whole. A column that holds a variant is slow to read, so it is left
    null in the rows of the read that are not `used`.
    """
    with reading("data file", file.path):
        yield from _read(storage, file, schema, file.name_mapping, file.constants, frozenset(), row_groups, used)


def read_delete_file(
    storage: Storage, file: SourceFile, schema: Schema, name_mapping: str | None
) -> Iterator[pa.Table]:
    """As `read_file`, but no column may be missing: a null in its place would delete the wrong rows."""
    with reading("delete file", file.path):
        yield from _read(storage, file, schema, name_mapping, {}, frozenset(schema.field_ids))


def _read(
    storage: Storage,
    file: SourceFile,
    schema: Schema,
    name_mapping: str | None,
    constants: Mapping[int, Value],
    needed_ids: frozenset[int],
    row_groups: Sequence[RowGroup] | None = None,
    used: pa.BooleanArray | None = None,
) -> Iterator[pa.Table]:
    target = arrow_schema(schema)
    wanted = {field.field_id: field for field in schema.fields}
    with storage.open(file.path) as opened:
        rows = ParquetRows(opened, [g.number for g in row_groups]) if row_groups else _READERS[file.format](opened)
        expected = sum(len(group.positions) for group in row_groups) if row_groups else file.record_count
        stored = identify(rows.fields, name_mapping, constants)
        if needed_ids and needed_ids.difference(*(field.ids() for field in stored)):
            raise Unreadable("a delete file lacks one of its columns")
        chosen = {at: wanted[field.field_id] for at, field in enumerate(stored) if field.field_id in wanted}
        if isinstance(rows, ParquetRows) and any(_has_nanos(f) and rows.has_int96(at) for at, f in chosen.items()):
            raise Unreadable("INT96 values in a nanosecond timestamp column are not supported")
        picks = pick_fields(schema.fields, [stored[at] for at in chosen], constants)
        most_rows = max(1, _FILLED_BYTES // _filled_width(schema, constants))
        total = 0
        for count, columns in rows.batches(list(chosen)):
            total += count
            if total > expected:
                break
            for start in range(0, count, most_rows):
                length = min(most_rows, count - start)
                part = [column.slice(start, length) for column in columns]
                kept = None if used is None else used.slice(total - count + start, length)
                arrays = (_column(f, pick, part, length, kept) for f, pick in zip(schema.fields, picks, strict=True))
                yield pa.Table.from_arrays(list(arrays), schema=target) if picks else rows_only(length)
    if total != expected:
        raise Unreadable("a file's row count is not the one in its manifest")


def _column(
    field: NestedField, pick: "Pick", part: Sequence[pa.Array], rows: int, used: pa.BooleanArray | None
) -> pa.Array:
    if used is None or not holds_variant(field):
        return check_required(field, pick(part.__getitem__, rows))
    values = check_required(field, pick(lambda at: part[at].filter(used), used.true_count))
    return values.take(pc.if_else(used, pc.subtract(pc.cumulative_sum(used.cast(pa.int64())), 1), None))


def _filled_width(schema: Schema, constants: Mapping[int, Value]) -> int:
    """The most room in a row that partition values and defaults may take, of which the file holds nothing."""
    values = (constants.get(field.field_id, field.initial_default) for _, field in struct_fields(schema))
    return 1 + sum(len(value) for value in values if isinstance(value, str | bytes))


def _has_nanos(field: NestedField) -> bool:
    fields = [field] if field.field_type.is_primitive else index_by_id(field.field_type).values()
    return any(isinstance(inner.field_type, TimestampNanoType | TimestamptzNanoType) for inner in fields)


_ORC_FIELD_ID = b"iceberg.id"
_TEXT_OR_BYTES = (
    *(pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view),
    *(pa.types.is_binary, pa.types.is_large_binary, pa.types.is_binary_view, pa.types.is_fixed_size_binary),
)
_LISTS = pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType

Convert = Callable[[pa.Array], pa.Array]
Pick = Callable[[Callable[[int], pa.Array], int], pa.Array]
"""Makes one wanted field, given a way to get its stored siblings by position, and the number of rows."""


@dataclass(frozen=True, slots=True)
class StoredField:
    """A field of a data file's own schema."""

    field_id: int | None
    type: pa.DataType
    children: tuple["StoredField", ...]

    def ids(self) -> set[int | None]:
        """The ids of this field and of those nested in it."""
        return {self.field_id}.union(*(child.ids() for child in self.children))


def identify(
    fields: Iterable[pa.Field], name_mapping: str | None, constants: Container[int]
) -> tuple[StoredField, ...]:
    """Give each of a file's fields its id: its own or, failing that, the name mapping's.

    The mapping gives none of `constants`, since the spec puts an identity partition's value before a mapped column.
    """
    return _identify_all(fields, None if name_mapping is None else _parse_mapping(name_mapping), constants)


def pick_fields(
    wanted: Sequence[NestedField], stored: Sequence[StoredField], constants: Mapping[int, Value]
) -> list[Pick]:
    """For each wanted field of a struct or row, choose the stored field or the constant that supplies it."""
    positions = {field.field_id: position for position, field in enumerate(stored)}
    return [
        _present(positions[field.field_id], _converter(stored[positions[field.field_id]], field.field_type, constants))
        if field.field_id in positions
        else _absent(field, constants)
        for field in wanted
    ]


def check_required(field: NestedField, values: pa.Array, null_parents: int = 0) -> pa.Array:
    """Return the values, or refuse them if a required field holds a null."""
    if field.required and values.null_count > null_parents:
        raise Unreadable("a file has no value for a required column")
    return values


def _parse_mapping(text: str) -> list[Json]:
    try:
        return [{**entry, "names": list(entry["names"])} for entry in orjson.loads(text)]
    except (ValueError, TypeError, KeyError):
        raise Unreadable("its name mapping is not valid") from None


def _identify_all(
    fields: Iterable[pa.Field], mapping: list[Json] | None, constants: Container[int]
) -> tuple[StoredField, ...]:
    stored = tuple(_identify(field, field.name, mapping, constants) for field in fields)
    ids = [field.field_id for field in stored if field.field_id is not None]
    if mapping is None and len(ids) < len(stored):
        raise Unreadable(_NO_IDS)
    if len(set(ids)) < len(ids):
        raise Unreadable("a file has two columns with one field id")
    return stored


def _identify(field: pa.Field, name: str, mapping: list[Json] | None, constants: Container[int]) -> StoredField:
    entry: Json = next((entry for entry in mapping or () if name in entry["names"]), {})
    inner = None if mapping is None else entry.get("fields") or []
    own_id, kind = _own_id(field), field.type
    children: tuple[StoredField, ...] = ()
    if isinstance(kind, pa.StructType):
        # The parts of a variant have no ids.
        is_bare = mapping is None and looks_like_variant(kind) and any(_own_id(part) < 0 for part in kind)
        children = () if is_bare else _identify_all(kind, inner, constants)
    elif isinstance(kind, pa.MapType):
        children = (
            _identify(kind.key_field, "key", inner, constants),
            _identify(kind.item_field, "value", inner, constants),
        )
    elif is_relabelled_map(kind):
        key, value = kind.value_type
        children = (_identify(key, "key", inner, constants), _identify(value, "value", inner, constants))
    elif isinstance(kind, _LISTS):
        children = (_identify(kind.value_field, "element", inner, constants),)
    mapped_id = None if entry.get("field-id") in constants else entry.get("field-id")
    return StoredField(own_id if own_id >= 0 else mapped_id, kind, children)


def _own_id(field: pa.Field) -> int:
    metadata = field.metadata or {}
    return int(metadata.get(FIELD_ID) or metadata.get(_ORC_FIELD_ID) or -1)


def _present(position: int, convert: Convert) -> Pick:
    return lambda sibling, _: convert(sibling(position))


def _absent(field: NestedField, constants: Mapping[int, Value]) -> Pick:
    kind = arrow_type(field.field_type)
    if isinstance(field.field_type, StructType) and _holds_constant(field.field_type, constants):
        picks = pick_fields(field.field_type.fields, (), constants)
        return lambda sibling, rows: pa.StructArray.from_arrays(
            [pick(sibling, rows) for pick in picks], fields=list(kind)
        )
    scalar = absent_value(field, constants)
    return lambda _, rows: pa.repeat(scalar, rows) if scalar.is_valid else pa.nulls(rows, kind)


def _holds_constant(struct: StructType, constants: Mapping[int, Value]) -> bool:
    return any(
        _holds_constant(field.field_type, constants)
        if isinstance(field.field_type, StructType)
        else constants.get(field.field_id) is not None
        for field in struct.fields
    )


def _converter(stored: StoredField, wanted: IcebergType, constants: Mapping[int, Value]) -> Convert:
    kind = arrow_type(wanted)
    if pa.null() in (stored.type, kind):
        return lambda array: pa.nulls(len(array), kind)
    if opaque := opaque_type(wanted):
        return lambda array: _as_stand_in(array, kind, is_variant=opaque == VARIANT)
    if isinstance(wanted, StructType) and isinstance(stored.type, pa.StructType):
        if len(stored.children) < stored.type.num_fields:
            raise Unreadable(_NO_IDS)
        return _struct_converter(wanted, kind, pick_fields(wanted.fields, stored.children, constants))
    if isinstance(wanted, MapType) and (isinstance(stored.type, pa.MapType) or is_relabelled_map(stored.type)):
        return _map_converter(kind, *map(_part_converter, stored.children, (wanted.key_field, wanted.value_field)))
    if isinstance(wanted, ListType) and isinstance(stored.type, _LISTS) and len(stored.children) == 1:
        return _list_converter(kind, _part_converter(stored.children[0], wanted.element_field))
    if not _promotes(stored.type, kind):
        raise Unreadable("a file stores a column in a type that cannot be promoted to the schema's")
    return lambda array: _cast(array, kind)


def _as_stand_in(array: pa.Array, kind: pa.StructType, *, is_variant: bool) -> pa.Array:
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    if is_variant and looks_like_variant(array.type):
        return rebuilt(array, kind)
    is_wkb = not is_variant and _promotes(array.type, pa.binary())
    part = _cast(array, pa.binary()).fill_null(b"") if is_wkb else pa.repeat(UNREADABLE, len(array))
    return pa.StructArray.from_arrays([part] * kind.num_fields, fields=list(kind), mask=_nulls_of(array))


def _part_converter(stored: StoredField, wanted: NestedField) -> Convert:
    if stored.field_id not in (None, wanted.field_id):
        raise Unreadable("a file has a list or a map whose field ids are not the schema's")
    convert = _converter(stored, wanted.field_type, {})
    return lambda array: check_required(wanted, convert(array))


def _struct_converter(wanted: StructType, kind: pa.StructType, picks: list[Pick]) -> Convert:
    def convert(array: pa.StructArray) -> pa.Array:
        if not picks:
            return pa.array([{} if valid else None for valid in array.is_valid().to_pylist()], kind)
        children = [pick(array.field, len(array)) for pick in picks]
        result = pa.StructArray.from_arrays(children, fields=list(kind), mask=_nulls_of(array))
        for field, child in zip(wanted.fields, result.flatten(), strict=True):
            check_required(field, child, array.null_count)
        return result

    return convert


def _list_converter(kind: pa.ListType, element: Convert) -> Convert:
    return lambda array: pa.ListArray.from_arrays(
        _offsets(array), element(array.flatten()), type=kind, mask=_nulls_of(array)
    )


def _map_converter(kind: pa.MapType, key: Convert, value: Convert) -> Convert:
    def convert(array: pa.MapArray) -> pa.Array:
        entries = array.view(pa.list_(array.type.field(0)))
        keys, values = entries.flatten().flatten()
        return pa.MapArray.from_arrays(_offsets(entries), key(keys), value(values), type=kind, mask=_nulls_of(array))

    return convert


def _offsets(lists: pa.Array) -> pa.Array:
    """Offsets into the flattened values, whatever the kind of list and wherever its slice begins."""
    lengths = pc.list_value_length(lists).fill_null(0).cast(pa.int32())
    return pa.concat_arrays([pa.array([0], pa.int32()), pc.cumulative_sum_checked(lengths)])


def _nulls_of(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None


def _promotes(stored: pa.DataType, wanted: pa.DataType) -> bool:
    """Iceberg's promotions, and the other ways in which imported, ORC and Avro files store a type."""
    if isinstance(stored, pa.BaseExtensionType):
        return _promotes(stored.storage_type, wanted)
    if isinstance(stored, pa.DictionaryType):
        return _promotes(stored.value_type, wanted)
    if pa.types.is_decimal(wanted):
        return bool(pa.types.is_decimal(stored) and stored.scale == wanted.scale)
    if pa.types.is_timestamp(wanted):
        return bool(pa.types.is_timestamp(stored) or pa.types.is_date(stored))
    if pa.types.is_time(wanted):
        return bool(pa.types.is_time(stored) or stored == pa.int64())
    if pa.types.is_floating(wanted):
        return bool(pa.types.is_floating(stored) and stored.bit_width <= wanted.bit_width)
    families = ((pa.types.is_integer,), (pa.types.is_boolean,), (pa.types.is_date,), _TEXT_OR_BYTES)
    return any(all(any(test(kind) for test in family) for kind in (stored, wanted)) for family in families)


def _cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if isinstance(array, pa.DictionaryArray):
        array = array.dictionary_decode()
    try:
        array = array if array.type == kind else array.cast(kind, safe=True)
        # Arrow's readers let any bytes pass as text, and Polars would crash on them.
        array.validate(full=kind == pa.string())
    except pa.ArrowInvalid:
        what = "text that is not encoded in UTF-8" if kind == pa.string() else "a value that its type cannot carry"
        raise Unreadable(f"a column of one of its files holds {what}") from None
    return array
