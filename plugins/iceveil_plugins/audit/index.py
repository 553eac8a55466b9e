"""Searches and totals a trail through a columnar index of each file, which is made again whenever it does not fit.

An index file is one signed line of JSON, which says what it covers, and then Parquet with a row for each record.
"""

import hashlib
import io
import os
import re
import secrets
import sys
import zlib
from binascii import b2a_base64
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

import orjson
import polars as pl

from iceveil.api import (
    AuditPage,
    AuditQuery,
    AuditTotals,
    BadRequest,
    Grouping,
    Json,
    Total,
    event_of,
    objects_in,
    operation_of,
)
from iceveil_plugins.audit.trail import FILE_MODE, Segment, Signer, list_segments, parse_segment, read_head

_FORMAT = 2
_BLOCK = 1 << 20
_EPOCH, _MILLISECOND = datetime.fromtimestamp(0, UTC), timedelta(milliseconds=1)
_MAY_BE_NULL = ("actor", "identity_source", "reason", "warehouse")
# `operation` is a digest of `operation_of` the record. Most records share theirs with many others, so a search need
# parse only one record of each.
_SCHEMA = pl.Schema(
    {
        "offset": pl.Int64(),
        "time": pl.Int64(),
        "query_id": pl.String(),
        "user": pl.Categorical(),
        "actor": pl.Categorical(),
        "roles": pl.Categorical(),
        "bytes_served": pl.Int64(),
        "operation": pl.Categorical(),
    }
)
_NOT_A_RECORD = (ValueError, KeyError, TypeError, AttributeError)
"""What reading a line as an audit record may raise."""

_Functions = Mapping[str, Callable[[Json], int]]

_BUFFER = 1 << 15
_END = 1 << 62
_HOUR = 3_600_000
_MERGE_ROWS = 1_000_000
# A request starts before its record is written, give or take the replicas' clocks.
_SLACK = timedelta(days=1)
_NUMBERS = ("records", "bytes_served", "time")
_SUMS = (pl.sum("records"), pl.sum("bytes_served"), pl.max("time"))


class Coverage(NamedTuple):
    """The part of a trail's file that an index was made from."""

    size: int = 0
    """Up to the end of the last whole line."""
    crc: int = 0
    stamp: str = ""
    """The file's size and change time. While they stay, it need not be read to compare its checksum."""
    lines: int = 0
    damaged: int = 0
    first_damaged: int = 0
    """A line's number."""
    earliest: int = 0
    latest: int = 0
    digest: str = ""
    """Of the Parquet bytes."""

    @property
    def file_size(self) -> int:
        return int(self.stamp.split()[0])


class Index(NamedTuple):
    """The index of one file."""

    coverage: Coverage
    parquet: bytes

    def rows(self) -> pl.LazyFrame:
        return pl.scan_parquet(io.BytesIO(self.parquet))


def _milliseconds(moment: datetime) -> int:
    """Convert a time to the index's form, rounding up."""
    return -((_EPOCH - moment) // _MILLISECOND)


def _stored_coverage(segment: Segment, file: BinaryIO, signer: Signer) -> Coverage | None:
    """Say what the stored index covers, without reading its rows, if the file has not changed since."""
    with suppress(OSError), segment.index_path.open("rb") as stored:
        coverage = _decode(stored.readline(_BLOCK), segment, signer)
        return coverage if coverage and coverage.stamp == _stamp(file) else None
    return None


def current_index(segment: Segment, file: BinaryIO, signer: Signer) -> Index:
    """Return the index of every whole line that the file now has, bringing the stored one up to date if need be."""
    stamp = _stamp(file)
    stored = _trusted(_load(segment, signer), file, stamp)
    if stored and stored.coverage.stamp == stamp:
        return stored
    coverage, rows = _read_lines(file, stored.coverage if stored else Coverage())
    rows = pl.concat([stored.rows().collect(), rows]) if stored else rows
    rows.write_parquet(parquet := io.BytesIO(), statistics=False)
    digest = hashlib.sha256(parquet.getbuffer()).hexdigest()
    index = Index(_with_times(coverage, rows)._replace(stamp=stamp, digest=digest), parquet.getvalue())
    with suppress(OSError):  # In a folder that is full or read-only, each search makes the index again.
        save(segment, index, signer)
    return index


def is_damaged(segment: Segment, signer: Signer) -> bool:
    """Whether the file has an index that cannot be read, which the next search replaces."""
    return _load(segment, signer) is None and segment.index_path.exists()


def misleads(segment: Segment, file: BinaryIO, signer: Signer) -> bool:
    """Whether searches would use a stored index that says something other than the file's records do."""
    stored = _trusted(_load(segment, signer), file, stamp := _stamp(file))
    if stored is None:
        return False
    claimed = stored.coverage
    coverage, rows = _read_lines(file, Coverage(), claimed.file_size if claimed.stamp == stamp else claimed.size)
    try:
        return not rows.equals(stored.rows().collect()) or claimed != _with_times(coverage, rows)._replace(
            stamp=claimed.stamp, digest=claimed.digest
        )
    except pl.exceptions.PolarsError:
        return True


def _with_times(coverage: Coverage, rows: pl.DataFrame) -> Coverage:
    earliest, latest = rows.select(earliest=pl.min("time"), latest=pl.max("time")).fill_null(0).row(0)
    return coverage._replace(earliest=earliest, latest=latest)


def _stamp(file: BinaryIO) -> str:
    status = os.fstat(file.fileno())
    return f"{status.st_size} {status.st_ctime_ns}"


def _trusted(stored: Index | None, file: BinaryIO, stamp: str) -> Index | None:
    """Return the index if the file still begins with the bytes that it was made from."""
    if stored is None or stored.coverage.stamp == stamp:
        return stored
    crc, size = 0, stored.coverage.size
    for start in range(0, size, _BLOCK):
        crc = zlib.crc32(os.pread(file.fileno(), min(_BLOCK, size - start), start), crc)
    return stored if crc == stored.coverage.crc else None


def _read_lines(file: BinaryIO, before: Coverage, end: int = sys.maxsize) -> tuple[Coverage, pl.DataFrame]:
    """Index the whole lines that follow those already covered."""
    size, crc, number, damaged, rows = file.seek(before.size), before.crc, before.lines, [], []
    operations: set[bytes] = set()
    for line in file:
        if not line.endswith(b"\n") or size + len(line) > end:
            break
        number += 1
        try:
            rows.append((size, *_row(orjson.loads(line), operations)))
        except _NOT_A_RECORD:
            damaged.append(number)
        size, crc = size + len(line), zlib.crc32(line, crc)
    first_damaged = before.first_damaged or next(iter(damaged), 0)
    after = Coverage(size, crc, lines=number, damaged=before.damaged + len(damaged), first_damaged=first_damaged)
    return after, pl.DataFrame(rows, _SCHEMA, orient="row")


def _row(record: Json, known: set[bytes]) -> tuple[Any, ...]:
    """Make a record's row. Raises one of `_NOT_A_RECORD` if it lacks something that searches read."""
    operation = b2a_base64(hashlib.sha256(orjson.dumps(operation_of(record))).digest()[:18], newline=False)
    if operation not in known:
        _check_operation(record)
        known.add(operation)
    query_id, user, roles = record["query_id"], record["user_name"], record["roles"]
    _check_texts(query_id, "" if user is None else user, *roles)
    served = record["additional_properties"].get("bytes_served", 0)
    if not isinstance(served, int) or not 0 <= served < 2**63:
        raise TypeError
    at = _milliseconds(datetime.fromisoformat(record["query_start_time"]))
    return at, query_id, user, record.get("actor"), orjson.dumps(roles).decode(), served, operation.decode()


def _check_operation(record: Json) -> None:
    _check_texts(record["phase"], record["outcome"], event_of(record), *(record[key] or "" for key in _MAY_BE_NULL))
    for each in objects_in(record):
        _check_texts(each["objectName"], *[column["columnName"] for column in each.get("columns", ())])
    for each in record["policies_referenced"]:
        _check_texts(each["objectName"], each["policyName"], each.get("columnName") or "", str(each["applied"]))
    if not isinstance(record["status"], int | None):
        raise TypeError


def _check_texts(*values: str) -> None:
    "".join(values)


def _decode(line: bytes, segment: Segment, signer: Signer) -> Coverage | None:
    signed, _, signature = line.rstrip(b"\n").rpartition(b" ")
    if not signer.signed(signed, signature.decode("latin-1")):
        return None
    form, name, *coverage = orjson.loads(signed)
    return Coverage(*coverage) if (form, name) == (_FORMAT, segment.path.name) else None


def _load(segment: Segment, signer: Signer) -> Index | None:
    try:
        line, _, parquet = segment.index_path.read_bytes().partition(b"\n")
    except OSError:
        return None
    coverage = _decode(line, segment, signer)
    return Index(coverage, parquet) if coverage and coverage.digest == hashlib.sha256(parquet).hexdigest() else None


def save(segment: Segment, index: Index, signer: Signer) -> None:
    """Replace a file's index in one step."""
    signed = orjson.dumps([_FORMAT, segment.path.name, *index.coverage])
    draft = segment.index_path.with_suffix(f".index.{secrets.token_hex(8)}")
    try:
        draft.touch(FILE_MODE)
        draft.write_bytes(b"%s %s\n%s" % (signed, signer.sign(signed).encode(), index.parquet))
        draft.replace(segment.index_path)
    finally:
        draft.unlink(missing_ok=True)


class Search:
    """Answers queries of one trail. As it goes, it notes the records that are damaged or missing."""

    def __init__(self, directory: Path, signer: Signer) -> None:
        self._signer = signer
        # In this order, neither a new record nor retention can look like a gap.
        self._head = read_head(directory, signer)
        self._segments = list_segments(directory) if directory.exists() else []
        self._first_seq = later.first_seq if (later := read_head(directory, signer)) else None
        self.has_unchecked_ends = bool(self._segments) and later is None
        self.damage: dict[str, int] = {}
        """What is wrong, and with how many records."""

    def count(self, query: AuditQuery) -> int:
        """Count the matching records."""
        return sum(rows.height for _, _, rows in self._matches(query, self._segments))

    def records(self, query: AuditQuery) -> Iterator[Json]:
        """Yield the matching records in the order in which they were written."""
        for segment, file, rows in self._matches(query, self._segments):
            yield from filter(None, (self._read(segment, file, offset, query) for offset in rows["offset"]))

    def page(self, query: AuditQuery, cursor: str | None, limit: int) -> AuditPage:
        """Find the newest matches. A cursor is a file's first record and an offset, so new records shift no page."""
        first_seq, end = _place(cursor) if cursor else (_END, _END)
        records: list[Json] = []
        segments = [each for each in reversed(self._segments) if each.first_seq <= first_seq]
        for segment, file, rows in self._matches(query, segments):
            offsets = rows["offset"].reverse()
            for offset in offsets.filter(offsets < end) if segment.first_seq == first_seq else offsets:
                if len(records) == limit:
                    return self._page(records, f"{segment.first_seq}-{offset + 1}")
                if record := self._read(segment, file, offset, query):
                    records.append(record)
        return self._page(records, None)

    def _page(self, records: Sequence[Json], cursor: str | None) -> AuditPage:
        head, end = self._head, None
        if head:
            last = parse_segment(Path(head.file))
            end = f"{head.trail}-{last.first_seq}-{head.size}" if last else f"{head.trail}-{head.last_seq + 1}-0"
        return AuditPage(records, cursor, sum(self.damage.values()), end)

    def totals(self, query: AuditQuery, groupings: Sequence[Grouping]) -> AuditTotals:
        """Total the matching records."""
        labellers = {each.labels: _Labeller(each.labels, f"labels{number}") for number, each in enumerate(groupings)}
        tallies = [_Tally(each, labellers[each.labels]) for each in groupings]
        columns = {"time", "bytes_served", *(key for each in groupings for key in each.by)} - {"hour"}
        numberers = {each.column: each.number for each in labellers.values()}
        for _, _, rows in self._matches(query, self._segments, list(columns), numberers):
            counted = rows.with_columns(hour=pl.col("time") // _HOUR * _HOUR, records=pl.lit(1, pl.Int64))
            for tally in tallies:
                tally.add(counted)
        return AuditTotals([tally.totals() for tally in tallies], sum(self.damage.values()), self._begins())

    def _begins(self) -> datetime | None:
        for segment, file in _opened(self._segments):
            known = _coverage(segment, file, self._signer)
            if known.lines > known.damaged:
                return datetime.fromtimestamp(known.earliest / 1000, UTC)
        return None

    def _matches(
        self,
        query: AuditQuery,
        segments: Sequence[Segment],
        columns: Sequence[str] = (),
        more: _Functions | None = None,
    ) -> Iterator[tuple[Segment, BinaryIO, pl.DataFrame]]:
        """Yield the matching rows of each file's index: `offset`, these columns, and one for each function."""
        functions, is_match = dict(more or {}), pl.col("is_match") == 1
        if query.error is not None:
            functions["is_named"], columns = lambda record: int(query.error_names(record)), [*columns, "query_id"]
            is_match &= (pl.col("is_named") == 1) | pl.col("query_id").is_in(query.error_ids)
        index_decides = replace(query, user=None, query_id=None, since=None, until=None, end=None) == AuditQuery()
        operations = _Operations(None if index_decides else query.matches_operation, functions)
        trail, _, place = (query.end or "").partition("-")
        # The end of another trail, such as another replica's, says nothing of this one.
        last_file, end = _place(place) if self._head and trail == self._head.trail else (_END, _END)
        following = dict(pairwise([None, *self._segments, None]))
        if self._first_seq and not _is_past(following[None], query):
            self._note_gap(self._first_seq, following[None])
        # A file is of no interest only once the next is too, since those between them may have been removed.
        recent = (each for each in segments if each.first_seq <= last_file and not _is_past(following[each], query))
        for segment, file in _opened(recent):
            known = _stored_coverage(segment, file, self._signer)
            if known and _is_outside(known, query):
                self._note_damage(segment, known, following[segment])
                continue
            index = current_index(segment, file, self._signer)
            self._note_damage(segment, index.coverage, following[segment])
            is_in_time = pl.col("offset") < (end if segment.first_seq == last_file else _END)
            wanted = index.rows().filter(is_in_time, *_conditions(query)).select("offset", "operation", *columns)
            rows = wanted.collect(engine="in-memory")  # It decodes categories in half the time.
            if functions or not index_decides:
                rows = operations.add_to(rows, partial(self._read, segment, file)).filter(is_match)
            yield segment, file, rows

    def _note_damage(self, segment: Segment, coverage: Coverage, following: Segment | None) -> None:
        # The trail's very last line may be in the middle of its write. Any other that has no end was cut.
        is_cut = following is not None and coverage.size < coverage.file_size
        if coverage.damaged or is_cut:
            line = coverage.first_damaged or coverage.lines + 1
            self.damage[f"{segment.path}:{line} is not an audit record"] = coverage.damaged + is_cut
        self._note_gap(segment.first_seq + coverage.lines + is_cut, following)

    def _note_gap(self, next_seq: int, following: Segment | None) -> None:
        """Note the records that should lie between this number and the following file, or the trail's end."""
        missing = (following.first_seq if following else self._head.last_seq + 1 if self._head else 0) - next_seq
        if missing > 0:
            place = f"before {following.path}" if following else "at its end"
            self.damage[f"The trail has a gap {place} (records missing: {missing})"] = missing

    def _read(self, segment: Segment, file: BinaryIO, offset: int, query: AuditQuery | None = None) -> Json | None:
        """Read a record from the chained file. One that is not what the index said has been damaged since."""
        file.seek(offset)
        try:
            record: Json = orjson.loads(file.readline())
            if query is None or query.matches(record):
                return record
        except _NOT_A_RECORD:
            pass
        problem = f"A line of {segment.path} is not an audit record"
        self.damage[problem] = self.damage.get(problem, 0) + 1
        return None


def _coverage(segment: Segment, file: BinaryIO, signer: Signer) -> Coverage:
    return _stored_coverage(segment, file, signer) or current_index(segment, file, signer).coverage


def _opened(segments: Iterable[Segment]) -> Iterator[tuple[Segment, BinaryIO]]:
    for segment in segments:
        with suppress(FileNotFoundError), segment.path.open("rb", _BUFFER) as file:  # It may have just expired.
            yield segment, file


def _place(text: str) -> tuple[int, int]:
    if not (place := re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})", text)):
        raise BadRequest("This link's place in the audit trail is not valid; search again")
    return int(place[1]), int(place[2])


def _is_past(segment: Segment | None, query: AuditQuery) -> bool:
    """Whether a file's name shows that it was written before the query's period."""
    return bool(segment and query.since and query.since.date() - segment.day > _SLACK)


def _is_outside(coverage: Coverage, query: AuditQuery) -> bool:
    is_before = query.since is not None and coverage.latest < _milliseconds(query.since)
    return is_before or (query.until is not None and coverage.earliest >= _milliseconds(query.until))


def _conditions(query: AuditQuery) -> Iterator[pl.Expr]:
    if query.user is not None:
        yield (pl.col("user") == query.user) | (pl.col("actor") == query.user)
    if query.query_id is not None:
        yield pl.col("query_id") == query.query_id
    if query.since:
        yield pl.col("time") >= _milliseconds(query.since)
    if query.until:
        yield pl.col("time") < _milliseconds(query.until)


class _Operations:
    """Tests one record of each distinct operation, and calls functions on it if it passes."""

    def __init__(self, test: Callable[[Json], bool] | None, functions: _Functions) -> None:
        self._test, self._functions = test, functions
        # While any column of categories lives, their codes stay the same from file to file.
        self._categories = pl.Series(dtype=pl.Categorical)
        self._results = [pl.Series(name, dtype=pl.Int32) for name in ("is_match", *functions)]
        """By the operation's code."""

    def add_to(self, rows: pl.DataFrame, read: Callable[[int], Json | None]) -> pl.DataFrame:
        """Add the column `is_match`, and one for each function."""
        codes = rows["operation"].to_physical()
        missing = max(cast(int, codes.max() or 0) + 1 - len(self._results[0]), 0)
        self._results = [each.extend_constant(None, missing).rechunk() for each in self._results]
        new = rows.select("offset", code=codes).filter(self._results[0].gather(codes).is_null())
        new = new.unique("code", keep="first", maintain_order=True)
        if new.height:
            found = zip(*map(self._results_of, map(read, new["offset"].to_list())), strict=True)
            for results, values in zip(self._results, found, strict=True):
                results.scatter(new["code"], pl.Series(values, dtype=pl.Int32))
        return rows.with_columns(each.gather(codes) for each in self._results)

    def _results_of(self, record: Json | None) -> Sequence[int | None]:
        if record is None or (self._test and not self._test(record)):
            return [None if record is None else 0] * len(self._results)
        return [1, *[function(record) for function in self._functions.values()]]


class _Labeller:
    """Numbers each distinct tuple of labels that a function gives, for a column of the rows. No label is 0."""

    def __init__(self, labels: Callable[[Json], Iterable[Hashable]], column: str) -> None:
        self._labels, self.column = labels, column
        self.numbers: dict[tuple[Hashable, ...], int] = {(): 0}

    def number(self, operation: Json) -> int:
        return self.numbers.setdefault(tuple(self._labels(operation)), len(self.numbers))


class _Tally:
    """Adds up the rows of one grouping."""

    def __init__(self, grouping: Grouping, labeller: _Labeller) -> None:
        self._grouping, self._labeller = grouping, labeller
        self._parts: list[pl.DataFrame] = []

    def add(self, rows: pl.DataFrame) -> None:
        self._parts.append(rows.select(pl.col(self._labeller.column).alias("labels"), *self._grouping.by, *_NUMBERS))
        if sum(each.height for each in self._parts[1:]) > max(_MERGE_ROWS, self._parts[0].height):
            self._parts = [self._merged()]

    def totals(self) -> dict[tuple[Any, ...], Total]:
        if not self._parts:
            return {}
        by, numbers = self._grouping.by, dict[Hashable, int]()
        final = enumerate(self._grouping.relabel(list(self._labeller.numbers)[1:]), start=1)
        pairs = [(given, numbers.setdefault(label, len(numbers))) for given, labels in final for label in labels]
        meanings = pl.DataFrame(pairs, {"labels": pl.Int32, "label": pl.Int32}, orient="row").unique()
        found, labels = self._merged().join(meanings, "labels").group_by("label", *by).agg(*_SUMS), list(numbers)
        roles = {text: tuple(orjson.loads(text)) for text in found["roles"].unique()} if "roles" in by else {}
        keys: dict[str, Callable[[], Iterable[object]]] = {
            "user": lambda: found["user"].to_list(),
            "roles": lambda: map(roles.get, found["roles"].to_list()),
            "hour": lambda: _written(found["hour"], "%Y-%m-%dT%H"),
        }
        groups = zip(map(labels.__getitem__, found["label"].to_list()), *(keys[key]() for key in by), strict=True)
        times = _written(found["time"], "%Y-%m-%dT%H:%M:%S%.3fZ")
        return dict(
            zip(groups, map(Total, found["records"].to_list(), found["bytes_served"].to_list(), times), strict=True)
        )

    def _merged(self) -> pl.DataFrame:
        parts = pl.concat(self._parts).lazy().filter(pl.col("labels") > 0)
        return parts.group_by("labels", *self._grouping.by).agg(*_SUMS).collect(engine="streaming")


def _written(times: pl.Series, form: str) -> list[str]:
    return times.cast(pl.Datetime("ms")).dt.strftime(form).to_list()


def _update(directory: Path, signer: Signer) -> None:
    for segment, file in _opened(reversed(list_segments(directory))):
        _coverage(segment, file, signer)


if __name__ == "__main__":  # The `file` sink runs this, so that indexing never holds the proxy's interpreter.
    os.nice(10)
    _update(Path(sys.argv[1]), Signer(orjson.loads(sys.stdin.buffer.read())))
