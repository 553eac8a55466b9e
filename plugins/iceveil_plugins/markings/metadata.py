"""Reads and writes what markings keep in a table's metadata: snapshots' summaries, and stops.

A commit is parsed strictly, since catalogs differ in the spellings that they accept.

A stop is a request and its approval, in two reserved table properties. They are plain JSON, so that they outlast any
rotation of the secret. Iceberg cannot make a commit depend on a property. So an approval names the request that it is
for, and one that loses a race counts for nothing.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import orjson
from pydantic import BaseModel, ValidationError

from iceveil.api import (
    BadRequest,
    Denial,
    Json,
    Name,
    PolicyKind,
    Resource,
    Table,
    fold_case,
    format_name,
    loose_name,
    parse_name,
    walk_fields,
)

MARKINGS = "iceveil.markings"
ORIGINS = "iceveil.markings.origins"
INPUTS = "iceveil.inputs"
REQUEST = f"{MARKINGS}.stop-request."
APPROVAL = f"{MARKINGS}.stop-approval."

Origins = Mapping[str, Set[str]]
"""For each marking, where it came from: `input TABLE`, `writer`, `parent ID`, `cherry-pick ID` or `copy ID`."""

_ROOT_CAUSE = re.compile(r"writer$|input ")
_LIST_ITEM = re.compile(r'(?:"[^"]*"?|[^,"])+')
_SPEC_KEY = re.compile(r"[a-z0-9-]+")
_MAX_INPUTS = 256
_NEAR_MISS = re.compile(r"iceveil\.(marking|input)|(snapshot.property.)?iceveil[\W_]*+(marking|input|lineage)s?$")


def snapshots_of(table: Table | None) -> list[Json]:
    """List a table's snapshots. A missing table has none."""
    return table.snapshots if table else []


def markings_property(snapshot: Json) -> str | None:
    """Read `iceveil.markings` from a snapshot. It is empty on a lineage output whose inputs had none."""
    value: str | None = (snapshot.get("summary") or {}).get(MARKINGS)
    return value


def split_markings(value: str | None) -> frozenset[str]:
    """Parse a comma-separated list of markings."""
    return frozenset(filter(None, map(str.strip, (value or "").split(","))))


def on_snapshots(table: Table | None) -> frozenset[str]:
    """Collect the markings of every snapshot that the table still has."""
    return frozenset().union(*map(split_markings, set(map(markings_property, snapshots_of(table)))))


def origins_of(snapshot: Json) -> Origins:
    """Read where a snapshot's markings came from. A marking counts even if its origins cannot be read."""
    markings = split_markings(markings_property(snapshot))
    try:
        stored = orjson.loads(snapshot["summary"][ORIGINS])["origins"]
        return {marking: set(map(str, stored[marking])) for marking in markings}
    except (ValueError, LookupError, TypeError):
        return {marking: set() for marking in markings}


def inputs_among(origins: Iterable[str]) -> Iterator[Name]:
    """List the input tables that these origins name."""
    for origin in sorted({origin for origin in origins if origin.startswith("input ")}):
        with suppress(ValueError):
            yield parse_name(origin.removeprefix("input "))


def inherited_origins(snapshot: Json, relation: str) -> Origins:
    """Compute the origins of a snapshot made from this one. They keep the root cause, which may expire."""
    return {
        marking: {f"{relation} {snapshot['snapshot-id']}", *filter(_ROOT_CAUSE.match, origins)}
        for marking, origins in origins_of(snapshot).items()
    }


def summary_keys(origins: Origins) -> dict[str, str]:
    """Build the summary keys that record these markings."""
    if not origins:
        return {MARKINGS: ""}
    stored = {"version": 1, "origins": {marking: sorted(origins[marking]) for marking in sorted(origins)}}
    return {MARKINGS: ",".join(sorted(origins)), ORIGINS: orjson.dumps(stored).decode()}


def marking_denial(
    marking: str, origins: Iterable[str], table: Resource, *, applies: bool, is_defined: bool = True
) -> Denial:
    """Convert a marking to the `Denial` that the core enforces, audits and explains."""
    reason = (
        f"Only callers who hold the marking {marking} can use this table"
        if is_defined
        else f"Nobody holds this table's marking {marking}, because the markings file does not have it"
    )
    inputs = tuple(Resource(name, "table", table.warehouse) for name in inputs_among(origins) if name != table.name)
    return Denial(kind=PolicyKind.MARKING, name=marking, reason=reason, applies=applies, inherited_from=inputs)


def updates_of(body: Json) -> list[tuple[str, Json]]:
    """List a commit's updates, each as its action in lower case and its JSON."""
    updates = body.get("updates")
    if not isinstance(updates, list):
        raise BadRequest("A commit needs a list of `updates`")
    return [(fold_case(str(_spec_object(update, "An update").get("action"))), update) for update in updates]


def snapshot_of(update: Json) -> Json:
    """Validate and return the snapshot of an `add-snapshot` update."""
    snapshot = _spec_object(update.get("snapshot"), "A snapshot")
    if type(snapshot.get("snapshot-id")) is not int or not isinstance(snapshot.get("summary") or {}, dict):
        raise BadRequest("A snapshot needs a whole number as its `snapshot-id`, and an object as its `summary`")
    for key in map(fold_case, snapshot.get("summary") or ()):
        # A typo here would leave the data unmarked, with nothing to show for it.
        if (near := _NEAR_MISS.match(key)) and key not in (MARKINGS, INPUTS, ORIGINS):
            meant = MARKINGS if "marking" in near[0] else INPUTS
            raise BadRequest(f"Unknown snapshot property {key}; did you mean {meant}?")
    return snapshot


def new_snapshots(body: Json) -> list[Json]:
    """List the snapshots that a commit adds."""
    return [snapshot_of(update) for action, update in updates_of(body) if action == "add-snapshot"]


def has_update(body: Json, action: str) -> bool:
    """Whether a commit has an update of this kind."""
    return any(each == action for each, _ in updates_of(body))


def added_markings(snapshot: Json) -> frozenset[str]:
    """Parse the markings that the writer put in a snapshot's summary."""
    return frozenset().union(*map(split_markings, _summary_values(snapshot, MARKINGS)))


def declared_inputs(snapshot: Json) -> frozenset[Name]:
    """Parse the input tables that a snapshot's summary names. A comma in double quotes is part of a name."""
    items = {item.strip() for value in _summary_values(snapshot, INPUTS) for item in _LIST_ITEM.findall(value)}
    return frozenset(map(_input_name, items - {""}))


def check_input_count(inputs: frozenset[Name]) -> None:
    """Refuse a commit that names too many inputs, since each costs a call to the catalog."""
    if len(inputs) > _MAX_INPUTS:
        raise BadRequest(f"{INPUTS} names {len(inputs)} tables in one commit; the limit is {_MAX_INPUTS}")


def _input_name(text: str) -> Name:
    try:
        name = parse_name(text)
    except ValueError as error:
        raise BadRequest(f"In {INPUTS}, {error}") from None
    if len(name) < 2:
        raise BadRequest(f"The input {text} in {INPUTS} needs its namespace, as in raw.customers")
    return name


def _summary_values(snapshot: Json, wanted: str) -> Iterator[str]:
    for key, value in (snapshot.get("summary") or {}).items():
        if fold_case(key) == wanted:
            if not isinstance(value, str):
                raise BadRequest(f"The snapshot property {wanted} must be comma-separated text")
            yield value


def _spec_object(value: Any, what: str) -> Json:
    if not isinstance(value, dict):
        raise BadRequest(f"{what} must be a JSON object")
    if odd := [key for key in value if not _SPEC_KEY.fullmatch(key)]:
        raise BadRequest(f"{what} has the key {odd[0]!r}; Iceberg's keys are in lower case, with hyphens")
    return value


ColumnKey = tuple[int, str]
"""A field id and its dotted path. So a column that is renamed, or dropped and added again, is another."""


class StopRecord(BaseModel, frozen=True):
    version: Literal[1] = 1
    request_id: str
    user: str
    time: str
    columns: tuple[ColumnKey, ...] | None = None
    """Those that the table had. A stored record may have none."""


class StopRequest(StopRecord, frozen=True):
    table_uuid: str
    table_name: Name
    marking: str
    reason: str


R = TypeVar("R", bound=StopRecord)


@dataclass(frozen=True, slots=True)
class Stop:
    request: StopRequest
    approval: StopRecord | None
    new_columns: tuple[ColumnKey, ...] = ()
    """Those that the table has gained since the approval or, with none yet, since the request."""

    @property
    def state(self) -> Literal["pending", "active", "lapsed"]:
        return "pending" if self.approval is None else "lapsed" if self.new_columns else "active"

    @property
    def columns(self) -> tuple[ColumnKey, ...] | None:
        """The columns that the stop covers, or None if they were not recorded."""
        return (self.approval and self.approval.columns) or self.request.columns


def is_reserved(key: str) -> bool:
    """Whether a table property is this plugin's, in any spelling."""
    return fold_case(key).startswith((MARKINGS, INPUTS))


def stops_of(name: Name, table: Table | None) -> dict[str, Stop]:
    """Read a table's stops, by marking. A malformed record, or one for another table, name or marking, is no stop."""
    if table is None:
        return {}
    properties, stops = table.properties, {}
    for key in properties:
        request = _parse(StopRequest, properties[key]) if key.startswith(REQUEST) else None
        if request and key == REQUEST + request.marking and _is_for(request, name, table):
            approval = _parse(StopRecord, properties.get(APPROVAL + request.marking, ""))
            matches = approval is not None and approval.request_id == request.request_id
            stop = Stop(request, approval if matches else None)
            gained = set(columns_of(table)).difference(stop.columns) if stop.columns is not None else ()
            stops[request.marking] = replace(stop, new_columns=tuple(sorted(gained)))
    return stops


def stopped(name: Name, table: Table | None) -> frozenset[str]:
    """Find the markings whose stop has been approved for all of the table's columns."""
    return frozenset(marking for marking, stop in stops_of(name, table).items() if stop.state == "active")


def lapsed_approvals(name: Name, table: Table | None) -> list[str]:
    """List the properties that hold the approvals of lapsed stops."""
    return [APPROVAL + marking for marking, stop in stops_of(name, table).items() if stop.state == "lapsed"]


def recorded_columns(name: Name, table: Table) -> dict[str, str]:
    """Build the properties that tie each stop with no recorded columns to the table's present columns."""
    return {
        REQUEST + marking: stop.request.model_copy(update={"columns": columns_of(table)}).model_dump_json()
        for marking, stop in stops_of(name, table).items()
        if stop.columns is None
    }


def _is_for(request: StopRequest, name: Name, table: Table) -> bool:
    # Registering a table's metadata again gives a second table with the same uuid.
    return request.table_uuid == table.uuid and loose_name(request.table_name) == loose_name(name)


def _parse(model: type[R], text: str) -> R | None:
    try:
        return model.model_validate_json(text)
    except ValidationError:
        return None


def columns_of(table: Table) -> tuple[ColumnKey, ...]:
    """List the columns of every schema, nested ones too: old snapshots and branches can be read under theirs."""
    fields = (field for schema in table.schemas for field in walk_fields(schema))
    return tuple(sorted({(field.id, format_name(field.path)) for field in fields}))


def column_names(columns: tuple[ColumnKey, ...]) -> list[str]:
    """List the distinct dotted names of these columns."""
    return list(dict.fromkeys(name for _, name in columns))
