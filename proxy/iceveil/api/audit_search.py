"""The contract of audit plugins whose records can be searched, totalled and verified."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable
from urllib.parse import unquote

from iceveil.api.audit import event_of, objects_in
from iceveil.api.names import Pattern, fold_case, parse_name
from iceveil.api.options import parse_duration
from iceveil.api.policy import Json

_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_DAY_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")


def parse_time(text: str, now: datetime | None = None) -> datetime:
    """Parse a date, a time, `today`, `yesterday` or a duration that counts back from now. Raises ValueError."""
    now, words = now or datetime.now(UTC), " ".join(text.upper().split()).removesuffix(" UTC")
    if words in ("TODAY", "YESTERDAY"):
        return datetime.combine(now.date(), time(), UTC) - timedelta(days=words == "YESTERDAY")
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(words)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    for form in _DAY_FORMATS:
        with suppress(ValueError):
            return datetime.strptime(words.replace(",", ""), form).replace(tzinfo=UTC)
    with suppress(ValueError, OverflowError):
        return now - timedelta(seconds=parse_duration(words.removesuffix(" AGO")))
    raise ValueError(f"{text!r} is not a time such as 2026-01-05 (year first), 2026-01-05T10:00+01:00, today or 2h")


def parse_period(
    since: str | None, until: str | None, now: datetime | None = None
) -> tuple[datetime | None, datetime | None]:
    """Parse a period, whose end is not included. One day given as both ends is that whole day. Raises ValueError."""
    start, end = (None if text is None else parse_time(text, now) for text in (since, until))
    if start and start == end and start.time() == time():
        with suppress(OverflowError):
            end = start + timedelta(days=1)
    if start and end and start >= end:
        raise ValueError("The period ends before it begins")
    return start, end


@lru_cache(maxsize=65536)
def column_key(name: str) -> str:
    """Normalize a dotted column name, so that a field's key starts with that of its struct."""
    return fold_case(name.replace('"', "")) + "."


def overlaps(one: str, other: str) -> bool:
    """Whether two column keys name the same column, or one a part of the other."""
    return one.startswith(other) or other.startswith(one)


@dataclass(frozen=True, kw_only=True)
class AuditQuery:
    """The conditions of a search. A record must meet each that is set. Times are in UTC."""

    user: str | None = None
    """The record's user, or its actor."""
    table: str | None = None
    """A table pattern, matched in any letter case."""
    aliases: frozenset[str] = frozenset()
    """Other names that those tables have had, which meet the condition too."""
    column: str | None = None
    policy: str | None = None
    outcome: str | None = None
    shadow_outcome: str | None = None
    event: str | None = None
    listing: str | None = None
    query_id: str | None = None
    error: str | None = None
    """An error as an engine printed it."""
    except_source: str | None = None
    """An `identity_source` whose records are left out."""
    since: datetime | None = None
    until: datetime | None = None
    end: str | None = None
    """An earlier page's `end`. The sink leaves out what was written after it, whenever those requests began."""

    def matches(self, record: Json) -> bool:
        """Whether a record meets every condition."""
        at = datetime.fromisoformat(record["query_start_time"])
        return (
            self.user in (None, record["user_name"], record.get("actor"))
            and self.query_id in (None, record["query_id"])
            and (self.since is None or at >= self.since)
            and (self.until is None or at < self.until)
            and self.matches_operation(record)
            and (self.error is None or record["query_id"] in self.error_ids or self.error_names(record))
        )

    def matches_operation(self, record: Json) -> bool:
        """Whether a record meets the conditions other than its user, id, time and error."""
        return (
            self.outcome in (None, record["outcome"])
            and self.shadow_outcome in (None, record.get("shadow_outcome"))
            and self.listing in (None, record["additional_properties"].get("listing"))
            and (self.except_source is None or record.get("identity_source") != self.except_source)
            and (self.event is None or event_of(record).lower() == self.event.lower())
            and ((self.table, self.column, self.policy) == (None, None, None) or self._touches(record))
        )

    def covers(self, table: str) -> bool:
        """Whether an object's name, as records spell it, meets the condition on tables."""
        return self.table is None or table in self.aliases or _is_table(self.table, table)

    @cached_property
    def error_ids(self) -> frozenset[str]:
        """The ids that the error gives as a request's, or else every UUID in it."""
        return frozenset(self._labelled_ids or re.findall(_UUID, self._error_text))

    def error_names(self, record: Json) -> bool:
        """Whether an error that has lost its id, as many engines' do, names this refusal's file, table or reason."""
        if self._labelled_ids or (record.get("status") or 0) < 400:
            return False
        # Some engines print only the last part of a table's name.
        tables = (each["objectName"].rpartition(".")[2].strip('"') for each in objects_in(record))
        parts = map(
            fold_case, filter(None, (record["additional_properties"].get("file_name"), record.get("reason"), *tables))
        )
        text = self._error_text
        return any(
            part and part in text and re.search(rf"(?<![\w-]){re.escape(part)}(?![\w-])", text) for part in parts
        )

    @cached_property
    def _error_text(self) -> str:
        return fold_case(" ".join(unquote(self.error or "").split()))

    @cached_property
    def _labelled_ids(self) -> list[str]:
        return re.findall(rf"(?:query[_-]id|request[ -]?id)\W{{1,4}}({_UUID})", self._error_text)

    def _touches(self, record: Json) -> bool:
        """Whether the table, the column and the policy are found together, and not each somewhere in the record."""
        for policy in record["policies_referenced"]:
            if self.policy in (None, policy["policyName"]) and self._is_on(policy["objectName"], [policy]):
                return True
        objects = objects_in(record) if self.policy is None else ()
        return any(self._is_on(each["objectName"], each.get("columns", ())) for each in objects)

    def _is_on(self, table: str, columns: Iterable[Json]) -> bool:
        if not (is_covered := self.covers(table)) or self.column is None:
            return is_covered
        wanted = column_key(self.column)
        return any(each.get("columnName") and overlaps(wanted, column_key(each["columnName"])) for each in columns)


@lru_cache(maxsize=65536)
def _is_table(pattern: str, name: str) -> bool:
    tables = Pattern(pattern)
    try:
        return tables.matches(parse_name(name), any_case=True)
    except ValueError:  # A caller can ask for a name that no table could have.
        return False


@dataclass(frozen=True, slots=True)
class AuditPage:
    """Some of the records that match, newest first."""

    records: Sequence[Json]
    cursor: str | None
    """Where the search goes on. None if no older record matches."""
    damaged: int = 0
    """How many records that might have matched are damaged or missing."""
    end: str | None = None
    """Where the trail ended, if the sink can say."""


@dataclass(frozen=True, slots=True)
class TrailCheck:
    """How many records were checked, and what shows that the trail is not whole."""

    records: int
    problems: Sequence[str]


@runtime_checkable
class SearchableSink(Protocol):
    """Optional for audit plugins. The console calls these in a process of its own, so they may block."""

    @staticmethod
    def search_records(options: Any, query: AuditQuery, cursor: str | None, limit: int) -> AuditPage:
        """Up to `limit` matches, from an earlier page's cursor on. Raises `BadRequest` for any other cursor."""

    @staticmethod
    def verify_records(options: Any) -> TrailCheck:
        """Check that no record was edited, removed or added."""


class Grouping(NamedTuple):
    """A way to total records: once under each of a record's labels, and apart for each value of the keys in `by`."""

    labels: Callable[[Json], Iterable[Hashable]]
    """It reads only what `operation_of` keeps, so a sink may call it once for all records that share that."""
    by: tuple[Literal["user", "roles", "hour"], ...] = ()
    relabel: Callable[[Sequence[tuple[Any, ...]]], Iterable[Iterable[Hashable]]] = iter
    """Takes every distinct tuple of labels that a record got, and gives each the labels to total it under instead.

    So a record's labels can depend on other records, with no second reading.
    """


class Total(NamedTuple):
    """What the records of one group add up to."""

    records: int = 0
    bytes_served: int = 0
    last_at: str = ""

    def plus(self, other: "Total") -> "Total":
        """Add two totals."""
        return Total(self[0] + other[0], self[1] + other[1], max(self[2], other[2]))


Totals = Mapping[tuple[Any, ...], Total]
"""By the label, and then the grouping's keys. Roles are a tuple, and an hour is written `2026-01-05T10`."""


class AuditTotals(NamedTuple):
    """The totals of each grouping."""

    groups: Sequence[Totals]
    damaged: int = 0
    """As in `AuditPage`."""
    begins: datetime | None = None
    """The time of the trail's first record, whether or not it matches."""


@runtime_checkable
class IndexedSink(Protocol):
    """Optional for audit plugins that can total their records faster than `total_records` does by reading each."""

    @staticmethod
    def total_records(options: Any, query: AuditQuery, groupings: Sequence[Grouping]) -> AuditTotals:
        """Total the records that match. It may block."""


def total_records(records: Iterable[Json], query: AuditQuery, groupings: Sequence[Grouping]) -> AuditTotals:
    """Total the records that match, one by one."""
    tallies: list[dict[tuple[Any, ...], Total]] = [defaultdict(Total) for _ in groupings]
    begins = None
    for record in records:
        at = record["query_start_time"]
        begins = begins or datetime.fromisoformat(at)
        if query.matches(record):
            keys = {"user": record["user_name"], "roles": tuple(record["roles"]), "hour": at[:13]}
            one = Total(1, record["additional_properties"].get("bytes_served", 0), at)
            for grouping, tally in zip(groupings, tallies, strict=True):
                group = tuple(grouping.labels(record)), *map(keys.get, grouping.by)
                tally[group] = tally[group].plus(one)
    return AuditTotals(list(map(_relabelled, groupings, tallies)), 0, begins)


def _relabelled(grouping: Grouping, tally: Totals) -> Totals:
    given = list({labels for labels, *_ in tally})
    final = dict(zip(given, map(set, grouping.relabel(given)), strict=True))
    totals: dict[tuple[Any, ...], Total] = defaultdict(Total)
    for (labels, *keys), total in tally.items():
        for label in final[labels]:
            totals[label, *keys] = totals[label, *keys].plus(total)
    return dict(totals)
