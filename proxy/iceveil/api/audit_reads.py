"""Says which audit records are reads, and what each showed of a column. Every command and page counts by this rule."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Literal, NamedTuple, get_args

from iceveil.api.audit import COMMAND_SOURCE, CONSOLE_SOURCE, event_of, objects_in, shown_outcome
from iceveil.api.audit_search import AuditQuery, AuditTotals, Grouping, Total, column_key, overlaps
from iceveil.api.policy import Json

Sight = Literal["clear", "possible", "masked", "offered masked"]
"""Was sent it in clear; could have read it in clear; was sent it masked; could have read it masked."""
SIGHTS: tuple[Sight, ...] = get_args(Sight)
"""The most revealing first."""
Totaller = Callable[[AuditQuery, Sequence[Grouping]], AuditTotals]

_OUTCOMES = ("allowed", "restricted", "denied", "error")
_LOADS = ("LoadTable", "LoadView", "ReadManifestList")
_KEYS = ("LoadCredentials", "SignRequest")
_READS = {*_LOADS, *_KEYS, "PlanTableScan", "FetchPlanningResult", "FetchScanTasks", "GetObject", "ServeFiles"}
_CREATIONS = ("CreateTable", "RegisterTable")
_PREVIEWS = ("Preview", "ConsoleViewAs")
_NAMED_IN_NOTES = 20


class Exposure(NamedTuple):
    """What one request opened of one table."""

    columns: tuple[tuple[str, int | None, bool | None], ...]
    """Each one's name, its field's id, and whether chunks of it were sent masked: None if it was only offered."""
    policies: tuple[tuple[str, int | None, str | None], ...]
    """The column and field of each policy, and its kind if it kept values from the caller."""
    opens_all: bool
    """Whether the caller could go on to read every column, as with a key to storage."""

    def saw(self, column: str, ids: Collection[int] = ()) -> Sight | None:
        """Say what the caller saw of a column. The ids of its field and of that field's parents follow a rename."""
        key = column_key(column)
        listed = {is_masked for name, id_, is_masked in self.columns if id_ in ids or overlaps(key, column_key(name))}
        if listed - {None}:
            return "clear" if False in listed else "masked"
        # A policy on one field of a struct leaves the rest of it in clear.
        kinds = {kind for name, id_, kind in self.policies if id_ in ids or key.startswith(column_key(name))}
        if "HIDDEN_COLUMN" in kinds or not (listed or self.opens_all):
            return None
        return "offered masked" if "MASKING_POLICY" in kinds else "possible"


def is_real_request(record: Json) -> bool:
    """Whether a record is the result of a client's request that reached a decision, and not a command's or a page's."""
    is_decided = record["outcome"] != "error" and record["phase"] == "result"
    return is_decided and record.get("identity_source") not in (COMMAND_SOURCE, CONSOLE_SOURCE)


def is_simulated(record: Json) -> bool:
    """Whether a record's user is one whom its actor only described, to a command or to View as."""
    return record.get("identity_source") in (COMMAND_SOURCE, CONSOLE_SOURCE) and bool(record.get("actor"))


def objects_read(record: Json) -> list[Json]:
    """List the tables that a client read or was denied, and the views that it asked for, which have no rows."""
    if event_of(record) not in _READS or not is_real_request(record):
        return []
    kinds = ("VIEW",) if shown_outcome(record) == "failed" else ("TABLE", "VIEW")
    return [each for each in record["direct_objects_accessed"] if each.get("objectDomain") in kinds]


def exposure(record: Json, table: Json) -> Exposure:
    """Work out what a request that succeeded opened of one of its objects."""
    columns = [(each["columnName"], each.get("columnId"), each.get("masked")) for each in table.get("columns", ())]
    # A mask that spares some rows leaves the caller able to read those in clear.
    policies = [
        (p["columnName"], p.get("columnId"), p.get("policyKind") if p["applied"] and not p.get("sparesRows") else None)
        for p in record["policies_referenced"]
        if p["objectName"] == table["objectName"] and p.get("columnName")
    ]
    # A load lists every column that it opens. Any other request of an exempt caller, whose keys open the whole table,
    # lists only some or none.
    event = event_of(record)
    opens_all = event in _KEYS or (record["outcome"] == "allowed" and event not in _LOADS and event not in _PREVIEWS)
    return Exposure(tuple(columns), tuple(policies), opens_all)


def counted_as(record: Json) -> str | None:
    """Return the outcome under which totals count a record, or None if it is no request, as `ServeFiles` is not."""
    return None if event_of(record) == "ServeFiles" or record["phase"] != "result" else str(record["outcome"])


def totals_row(totals: Sequence[tuple[str | None, Total]]) -> dict[str, int]:
    """Add up totals, each given with what it is `counted_as`, into requests, each outcome and bytes."""
    counts = {name: sum(total.records for outcome, total in totals if outcome == name) for name in _OUTCOMES}
    return {"requests": sum(counts.values()), **counts, "bytes_served": sum(each.bytes_served for _, each in totals)}


class ColumnReaders(NamedTuple):
    """Who saw a column: a row for each user, the most revealing first, and sentences on what the rows leave out."""

    rows: list[Json]
    notes: list[str]
    damaged: int


def column_readers(total: Totaller, query: AuditQuery) -> ColumnReaders:
    """Find who saw `query.column`, among the users with a record that meets the query's other conditions."""
    period, sightings = AuditQuery(since=query.since, until=query.until, end=query.end), _Sightings(query)
    if query.table and query.until:  # A table may have got the name that was asked for only after the period.
        later = AuditQuery(table=query.table, since=query.until, end=query.end)
        total(later, [Grouping(sightings.tables_in, relabel=sightings.note_names)])
    [found], damaged, begins = total(period, [Grouping(sightings.tables_in, ("user",), sightings.sights)])
    # Conditions such as a policy only choose the users. `ServeFiles`, which says what they were sent, names no policy.
    if any((query.policy, query.outcome, query.shadow_outcome, query.event, query.query_id, query.error)):
        asked = replace(query, column=None, aliases=frozenset(sightings.aliases))
        [chosen] = total(asked, [Grouping(lambda _: [None], ("user",))]).groups
        found = {(label, user): each for (label, user), each in found.items() if (None, user) in chosen}
    by_user: dict[str, list[tuple[Sight, str | None, Total]]] = defaultdict(list)
    previewers = set()
    for ((sight, (actor, is_preview, outcome)), user), each in found.items():
        if query.user not in (None, user, actor):
            continue
        if is_preview:
            previewers.add(actor or user)
        else:
            by_user[user].append((sight, outcome, each))
    rows = sorted(
        (_reader(user, reads) for user, reads in by_user.items()),
        key=lambda row: (SIGHTS.index(row["saw"]), row["user"] or ""),
    )
    offered = {row["user"] for row in rows if row["saw"] == "offered masked"}
    notes = [
        *_note("Could have read it only masked, and no record shows that it was sent", offered),
        *_note("Looked at sample rows with `preview` or View as", previewers),
        *_note("A renamed table's reads count under its other names too", sightings.aliases),
    ]
    if not sightings.fields:
        notes.append(f"No record of the period names a column {query.column}. Give a nested field's whole path.")
    if query.since and (begins is None or begins >= query.since):  # As when retention has removed those records.
        since = f"{query.since:%Y-%m-%d %H:%M} UTC"
        notes.append(f"The trail has no record before {since}. Others may have seen it before it begins.")
    return ColumnReaders([row for row in rows if row["user"] not in offered], notes, damaged)


_Table = tuple[str | None, str]
"""A warehouse, and a table's UUID or, in a record that lacks it, its name."""
_Request = tuple[str | None, bool, str | None]
"""Its actor, whether it is a preview, and what it is `counted_as`."""
_Touch = tuple[_Table, str, Exposure, _Request | None]
"""A table in a record, its name there, what the record lists of it, and the request if that opened the table."""


class _Sightings:
    """Labels records by what they showed of a column, which takes all of them, since names change and ids do not."""

    def __init__(self, query: AuditQuery) -> None:
        self._query, self._column = query, query.column or ""
        self._counts = AuditQuery(listing=query.listing, except_source=query.except_source).matches_operation
        self._overlaps = cache(lambda name: overlaps(column_key(self._column), column_key(name)))
        self._asked: set[_Table] = set()
        self.aliases: set[str] = set()
        """The other names of the tables that were asked about."""
        self.fields: dict[_Table, frozenset[int]] = {}
        """Those of them that have the column, each with the ids that bore its name."""

    def tables_in(self, record: Json) -> list[_Touch]:
        opened = _objects_opened(record) if self._counts(record) else []
        request = record.get("actor"), event_of(record) in _PREVIEWS, counted_as(record)
        return [
            (
                (record.get("warehouse"), each.get("objectId") or each["objectName"]),
                each["objectName"],
                exposure(record, each),
                request if each in opened else None,
            )
            for each in objects_in(record)
        ]

    def note_names(self, records: Sequence[Sequence[_Touch]]) -> Iterable[tuple[()]]:
        self._asked.update(table for touches in records for table, name, _, _ in touches if self._query.covers(name))
        return [()] * len(records)

    def sights(self, records: Sequence[Sequence[_Touch]]) -> Iterator[list[tuple[Sight, _Request]]]:
        self.note_names(records)
        ids_in, saw = cache(self._ids_in), cache(Exposure.saw)
        for table, name, listed, _ in (touch for touches in records for touch in touches if touch[0] in self._asked):
            if not self._query.covers(name):
                self.aliases.add(name)
            if (ids := ids_in(listed)) is not None:
                self.fields[table] = self.fields.get(table, ids) | ids
        for touches in records:
            seen = [
                (sight, request)
                for table, _, listed, request in touches
                if request and table in self.fields and (sight := saw(listed, self._column, self.fields[table]))
            ]
            yield [min(seen, key=lambda each: SIGHTS.index(each[0]))] if seen[1:] else seen

    def _ids_in(self, listed: Exposure) -> frozenset[int] | None:
        """Find the ids of the fields with the column's name. None if neither it nor a part or parent is listed."""
        entries = (*listed.columns, *[each for each in listed.policies if each[1] is not None])
        named, wanted = [each for each in entries if self._overlaps(each[0])], column_key(self._column)
        return frozenset(id_ for name, id_, _ in named if id_ and column_key(name) == wanted) if named else None


def _objects_opened(record: Json) -> list[Json]:
    """List what a request that succeeded read, previewed or created. A table's creator is given keys to it."""
    if record["phase"] != "result" or shown_outcome(record) not in ("allowed", "restricted"):
        return []
    if (event := event_of(record)) in _CREATIONS:
        return list(record["objects_modified"])
    return list(record["direct_objects_accessed"]) if event in _PREVIEWS else objects_read(record)


def _reader(user: str, reads: Sequence[tuple[Sight, str | None, Total]]) -> Json:
    saw = min((sight for sight, _, _ in reads), key=SIGHTS.index)
    last_at = max(total.last_at for sight, _, total in reads if sight == saw)
    return {"user": user, "saw": saw, "last_at": last_at, **totals_row([read[1:] for read in reads])}


def _note(sentence: str, users: Collection[str]) -> list[str]:
    more = f", and {len(users) - _NAMED_IN_NOTES} more" if len(users) > _NAMED_IN_NOTES else ""
    return [f"{sentence}: {', '.join(sorted(map(str, users))[:_NAMED_IN_NOTES])}{more}."] if users else []
