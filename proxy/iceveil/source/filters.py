"""The filter tree, and the tests that rule out manifests and files by their partitions and statistics.

PyIceberg's evaluators drop files that match: they overlook NaN, which engines order above every number, and take a
required field of a null struct for not null. Its `rewrite_not` forgets that NOT (a < 1) holds for a null and a >= 1
does not. So a policy's expression is only taken as input, and `bind_filter` turns them into the tree below.
"""

import math
import struct
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Generic, TypeAlias, TypeVar
from uuid import UUID

from pyiceberg import expressions as ex
from pyiceberg.expressions.literals import AboveMax, BelowMin
from pyiceberg.schema import Schema
from pyiceberg.transforms import BucketTransform
from pyiceberg.types import DecimalType, NestedField
from pyiceberg.utils.decimal import decimal_to_unscaled, unscaled_to_decimal

from iceveil.source.files import SourceFile
from iceveil.source.manifests import Manifest
from iceveil.source.partitions import (
    FLOATS,
    PartitionField,
    Range,
    Spec,
    Specs,
    after_prefix,
    source_range,
    value_range,
)
from iceveil.source.schemas import kind_of, struct_fields
from iceveil.source.statistics import (
    ColumnStats,
    PrimitiveColumn,
    columns_of,
    pruning_statistics,
)

FieldT = TypeVar("FieldT")
LeafT = TypeVar("LeafT")

OPPOSITE = {
    "is-null": "not-null",
    "is-nan": "not-nan",
    "eq": "not-eq",
    "in": "not-in",
    "lt": "gt-eq",
    "gt": "lt-eq",
    "starts-with": "not-starts-with",
}
OPPOSITE |= {negative: positive for positive, negative in OPPOSITE.items()}
UNARY = ("is-null", "not-null", "is-nan", "not-nan")


@dataclass(frozen=True, slots=True)
class Predicate(Generic[FieldT]):
    """One of Iceberg's predicates on one field, with sorted literals of the field's type."""

    field: FieldT
    operation: str
    values: tuple[Any, ...] = ()
    negated: bool = False
    """It was written as NOT of the opposite test, which a null or a NaN may satisfy."""
    exact: bool = True
    """False if a literal may have been rounded, or engines disagree on which values equal it."""


@dataclass(frozen=True, slots=True)
class Junction(Generic[LeafT]):
    """AND or OR. The tree has no NOT: it is pushed down to the predicates."""

    needs_all: bool
    parts: tuple["bool | LeafT | Junction[LeafT]", ...]


BoundFilter: TypeAlias = bool | Predicate[NestedField] | Junction[Predicate[NestedField]]
"""A filter whose literals are stored values: text in UTF-8, and decimals unscaled."""


def may_hold(predicate: Predicate[Any], held: Range) -> bool:
    """Whether the predicate may be true for a value in the range, whose bounds have the form of its literals."""
    values = predicate.values
    match predicate.operation:
        case "in" | "eq":
            return any_within(values, held)
        case "lt" | "lt-eq" | "gt" | "gt-eq":
            # Iceberg's logic has two values: a comparison with null is false, and so its negation is true.
            return (predicate.negated and (held.null or held.nan)) or _may_compare(predicate, held)
        case "is-null":
            return held.null
        case "not-null":
            return held.value
        case "is-nan":
            return held.nan and held.value
        case "not-in" | "not-eq" if predicate.exact:
            return held.null or held.lower is None or held.lower != held.upper or not any_within(values, held)
        case "starts-with":
            after = after_prefix(values[0])
            return held.overlaps(values[0], after) and (after is None or held.lower != after)
        case "not-starts-with":
            return held.null or not all(b is not None and b.startswith(values[0]) for b in (held.lower, held.upper))
    return True


def any_within(values: Sequence[Any], held: Range) -> bool:
    """Whether one of these sorted values may be in the range."""
    index = 0 if held.lower is None else bisect_left(values, held.lower)
    return index < len(values) and held.overlaps(values[index], values[index])


def _may_compare(predicate: Predicate[Any], held: Range) -> bool:
    least, greatest = predicate.values[0], predicate.values[-1]
    strict = predicate.exact and predicate.operation in ("lt", "gt")
    if predicate.operation in ("lt", "lt-eq"):
        return held.overlaps(None, greatest) and not (strict and held.lower == greatest)
    return (held.value and held.nan) or (held.overlaps(least, None) and not (strict and held.upper == least))


def bind_filter(expression: ex.BooleanExpression, schema: Schema) -> BoundFilter:
    """Bind PyIceberg's expression to fields by dotted name. A part that cannot rule anything out becomes True."""
    return _bind(expression, {".".join(path): f for path, f in struct_fields(schema) if f.field_type.is_primitive})


def _bind(expression: ex.BooleanExpression, fields: Mapping[str, NestedField], negated: bool = False) -> BoundFilter:
    match expression:
        case ex.AlwaysTrue() | ex.AlwaysFalse():
            return isinstance(expression, ex.AlwaysTrue) != negated
        case ex.Not():
            return _bind(expression.child, fields, not negated)
        case ex.And() | ex.Or():
            sides = _bind(expression.left, fields, negated), _bind(expression.right, fields, negated)
            return Junction(isinstance(expression, ex.And) != negated, sides)
        case ex.UnboundPredicate(term=ex.Reference(name=name)) if name in fields:
            return _bind_predicate(expression, fields[name], negated)
    return True


def _bind_predicate(predicate: ex.UnboundPredicate, field: NestedField, negated: bool) -> BoundFilter:
    operation = str(getattr(predicate, "type", ""))
    if operation not in OPPOSITE:
        return True
    operation = OPPOSITE[operation] if negated else operation
    if operation in UNARY:
        return Predicate(field, operation)
    converted = _convert(predicate, field)
    return converted is None or bound_predicate(field, operation, converted[0], negated, exact=converted[1])


def bound_predicate(
    field: NestedField, operation: str, values: Sequence[Any], negated: bool, *, exact: bool
) -> BoundFilter:
    """A predicate on the stored values that these literals of the field's type stand for."""
    kind = kind_of(field.field_type)
    if operation in UNARY:
        return Predicate(field, operation)
    if not values:
        return operation != "in"
    stored = tuple(sorted(each for value in values for each in _stored_values(value, field)))
    # Engines disagree on the order of uuids.
    is_uuid_order = kind == "uuid" and operation not in ("eq", "in")
    if is_uuid_order or ("starts-with" in operation and not isinstance(stored[0], bytes)):
        return True
    # They also disagree on whether -0.0 is below 0.0.
    return Predicate(field, operation, stored, negated, exact and kind not in FLOATS)


def _convert(predicate: Any, field: NestedField) -> tuple[tuple[Any, ...], bool] | None:
    """The predicate's values in the column's type, and whether no rounding can have changed them."""
    literals = list(predicate.literals) if isinstance(predicate, ex.SetPredicate) else [predicate.literal]
    try:
        converted = [literal.to(field.field_type) for literal in literals]
    except (TypeError, ValueError, ArithmeticError):
        return None
    if any(isinstance(new, AboveMax | BelowMin) or new.value != new.value for new in converted):
        return None
    if isinstance(field.field_type, DecimalType) and any(
        new.value.as_tuple().exponent != -field.field_type.scale for new in converted
    ):
        return None
    rounded = any(
        isinstance(old.value, int | float | Decimal) and old.value != new.value
        for old, new in zip(literals, converted, strict=True)
    )
    return tuple(new.value for new in converted), not rounded


def _stored_values(value: Any, field: NestedField) -> tuple[Any, ...]:
    """The stored values that a literal may stand for."""
    if isinstance(value, str):
        return (value.encode(errors="surrogatepass"),)
    if isinstance(value, UUID):
        return (value.bytes,)
    if isinstance(value, Decimal):
        return (decimal_to_unscaled(value),)
    if kind_of(field.field_type) == "float" and math.isfinite(value):
        return value, struct.unpack("f", struct.pack("f", value))[0]
    return (value,)


T = TypeVar("T")
Test = Callable[[T], bool]


class Pruner:
    """Tests manifests and data files against a policy's filter and a caller's. When in doubt, a file stays."""

    def __init__(self, schema: Schema, may_keep: ex.BooleanExpression, query: BoundFilter, specs: Specs) -> None:
        self._specs, self._query = specs, query
        self._columns = {column.field_id: column for column in columns_of(schema)}
        self._policy = bind_filter(may_keep, schema)
        self._filter: BoundFilter = Junction(True, (self._policy, query))
        self._manifest_tests: dict[int, Test[Manifest]] = {}
        self._file_tests: dict[int, Test[SourceFile]] = {}

    def keeps_manifest(self, manifest: Manifest) -> bool:
        """Whether it lists data files, and its partition summaries allow a match."""
        if manifest.holds_deletes:
            return False
        spec = self._specs[manifest.spec_id]
        if manifest.spec_id not in self._manifest_tests:
            # A file may overrun a day or a range, and only its own bounds tell. Unlike a query, a policy must find it.
            exact = tuple(field if field.transform == "identity" else field._replace(source_id=None) for field in spec)
            policy = _join(self._policy, lambda predicate: _manifest_test(predicate, exact))
            query = _join(self._query, lambda predicate: _manifest_test(predicate, spec))
            self._manifest_tests[manifest.spec_id] = lambda each: policy(each) and query(each)
        return len(manifest.summaries) != len(spec) or self._manifest_tests[manifest.spec_id](manifest)

    def keeps_file(self, file: SourceFile) -> bool:
        """Whether a file's partition and statistics allow a match."""
        if file.spec_id not in self._file_tests:
            self._file_tests[file.spec_id] = _join(
                self._filter,
                lambda predicate: _file_test(predicate, file.spec, self._columns[predicate.field.field_id]),
            )
        return self._file_tests[file.spec_id](file)

    def partition_test(self, spec_id: int, positions: Collection[int]) -> Test[SourceFile]:
        """Tells whether a file's partition values at these positions allow a match, whatever its statistics say."""
        spec = self._specs[spec_id]

        def test_of(predicate: Predicate[NestedField]) -> Test[SourceFile]:
            tests = [(at, test) for at, test in _partition_tests(predicate, spec) if at in positions]
            return lambda file: all(test(value_range(file.partition[at])) for at, test in tests)

        return _join(self._filter, test_of)


def _join(node: BoundFilter, test_of: Callable[[Predicate[NestedField]], Test[T]]) -> Test[T]:
    if isinstance(node, bool):
        return lambda _: node
    if isinstance(node, Predicate):
        return test_of(node)
    tests = [_join(part, test_of) for part in node.parts if part is not node.needs_all]
    return tests[0] if len(tests) == 1 else lambda item: (all if node.needs_all else any)(test(item) for test in tests)


def may_match(node: BoundFilter, rows: int, stats: Mapping[int, ColumnStats]) -> bool:
    """Whether a file of so many rows, with these statistics, may hold a row that the filter keeps."""
    if isinstance(node, Junction):
        return (all if node.needs_all else any)(may_match(part, rows, stats) for part in node.parts)
    if isinstance(node, bool):
        return node
    return (column := stats.get(node.field.field_id)) is None or may_hold(node, column.range(rows))


def _manifest_test(predicate: Predicate[NestedField], spec: Spec) -> Test[Manifest]:
    kind = kind_of(predicate.field.field_type)
    tests = [
        (at, kind if spec[at].transform in ("identity", "truncate") else "int", test)
        for at, test in _partition_tests(predicate, spec)
    ]
    return lambda manifest: all(test(manifest.summaries[at].range(stored)) for at, stored, test in tests)


def _file_test(predicate: Predicate[NestedField], spec: Spec, column: PrimitiveColumn) -> Test[SourceFile]:
    tests = _partition_tests(predicate, spec)

    def test_file(file: SourceFile) -> bool:
        stats = pruning_statistics(file, column)
        if not stats.fits_partition:
            return True
        for at, test in tests:
            if not test(value_range(file.partition[at])):
                return False
        return may_hold(predicate, stats.range(file.record_count))

    return test_file


def _partition_tests(predicate: Predicate[NestedField], spec: Spec) -> list[tuple[int, Test[Range]]]:
    """For each partition field made from the column: its position, and a test of a range of its values."""
    return [(at, _partition_test(predicate, f)) for at, f in enumerate(spec) if f.source_id == predicate.field.field_id]


def _partition_test(predicate: Predicate[NestedField], field: PartitionField) -> Test[Range]:
    kind = kind_of(predicate.field.field_type)
    if field.transform == "bucket" and (buckets := _buckets(predicate, field.argument)) is not None:
        return lambda partition: any_within(buckets, partition)
    return lambda partition: may_hold(predicate, source_range(field, kind, partition))


def _buckets(predicate: Predicate[NestedField], count: int) -> list[int] | None:
    """The buckets that matching values fall in, in order, if that is known."""
    transform: BucketTransform[Any] = BucketTransform(count)
    type_, values = predicate.field.field_type, predicate.values
    if predicate.operation not in ("eq", "in") or not predicate.exact or not transform.can_transform(type_):
        return None
    if isinstance(type_, DecimalType):
        values = tuple(unscaled_to_decimal(value, type_.scale) for value in values)
    bucket_of = transform.transform(type_)
    return sorted({bucket_of(value) or 0 for value in values})
