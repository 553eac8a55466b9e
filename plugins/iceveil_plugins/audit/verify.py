"""Checks that a trail is whole, and that its index says what its records do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

from iceveil_plugins.audit.index import is_damaged, misleads
from iceveil_plugins.audit.trail import (
    HEAD_FILE,
    Head,
    Link,
    Segment,
    Signer,
    is_intact,
    list_segments,
    read_head,
    read_link,
)

_MAX_FINDINGS = 100
_TIME_KEY = b'"query_start_time":"'


@dataclass(frozen=True, slots=True)
class TrailFinding:
    file: str
    line: int | None
    message: str

    def __str__(self) -> str:
        return f"{self.file}{f':{self.line}' if self.line else ''}: {self.message}"


@dataclass(slots=True)
class TrailReport:
    records: int = 0
    intact: int = 0
    files: int = 0
    last: Link | None = None
    findings: list[TrailFinding] = field(default_factory=list)
    omitted_findings: int = 0
    damaged_indexes: list[str] = field(default_factory=list)
    """No finding, since searches do not use them."""

    def add(self, file: str, line: int | None, message: str) -> None:
        if len(self.findings) < _MAX_FINDINGS:
            self.findings.append(TrailFinding(file, line, message))
        else:
            self.omitted_findings += 1


def verify_trail(directory: Path, signer: Signer, anchors: Sequence[tuple[int, str]] = ()) -> TrailReport:
    """Check every record of a trail against the chain and the head.

    `anchors` are numbers and hashes noted earlier. Writers may be at work meanwhile.
    """
    head = read_head(directory, signer)
    walk = _Walk(signer, [*anchors, *([(head.last_seq, head.last_hash)] if head else [])])
    segments = list_segments(directory)
    for segment in segments:
        walk.read(segment, is_newest=segment == segments[-1])
    report = walk.report
    if report.records and not report.intact and head is None:
        report.findings, report.omitted_findings = [], 0
        report.add(HEAD_FILE, None, "nothing in the trail matches its hash; it was written with another `chain_key`")
    else:
        # Retention may have moved the start during the walk.
        head = (read_head(directory, signer) or head) if head else None
        walk.check_ends(head)
        # Whoever rewrites a chain can also claim that retention took the anchored record.
        for seq, _ in anchors:
            if head and seq < head.first_seq and seq not in walk.met:
                report.add(HEAD_FILE, None, f"says that record {seq} has expired, so that anchor proves nothing")
    return report


class _Walk:
    def __init__(self, signer: Signer, anchors: Sequence[tuple[int, str]]) -> None:
        self.report = TrailReport()
        self.met: set[int] = set()
        self._signer = signer
        self._anchors = anchors
        self._anchored = {seq for seq, _ in anchors}
        self._gaps: list[tuple[str, int, int, int]] = []
        self._highest = 0

    def read(self, segment: Segment, *, is_newest: bool) -> None:
        try:
            file = segment.path.open("rb")
        except FileNotFoundError:
            return
        name, line = segment.path.name, b""
        self.report.files += 1
        with file:
            for number, line in enumerate(file, start=1):
                if link := read_link(line):
                    self._check(name, number, line, link)
                elif line.endswith(b"\n") or not is_newest:  # The very last line may be in the middle of its write.
                    self.report.add(name, number, "is not a whole audit record")
            if misleads(segment, file, self._signer):
                self.report.add(segment.index_path.name, None, "differs from the records, so searches err; delete it")
            elif is_damaged(segment, self._signer):
                self.report.damaged_indexes.append(segment.index_path.name)
        # Searches skip files by the day in their names.
        day = line.partition(_TIME_KEY)[2][:10]
        if len(day) == 10 and day > (segment.day + timedelta(days=1)).isoformat().encode():
            self.report.add(name, None, "holds records from after the day in its name")

    def _check(self, name: str, number: int, line: bytes, link: Link) -> None:
        report, last = self.report, self.report.last
        report.records += 1
        if not is_intact(line, link, self._signer):
            report.add(name, number, f"record {link.seq} was edited, or signed with another `chain_key`")
            if link.seq != self._highest + 1:
                return  # Its number cannot be believed either.
        else:
            report.intact += 1
        if link.seq in self._anchored:
            self.met.add(link.seq)
            if any(seq == link.seq and hash_ != link.hash for seq, hash_ in self._anchors):
                report.add(name, number, f"record {link.seq} is not the one that the head or an anchor names")
        if link.seq <= self._highest:
            report.add(name, number, f"record {link.seq} is out of order or repeated")
            return
        if link.seq > self._highest + 1:
            self._gaps.append((name, number, self._highest + 1, link.seq - 1))
        elif last and link.prev != last.hash:
            report.add(name, number, f"record {link.seq} does not follow the record before it")
        self._highest, report.last = link.seq, link

    def check_ends(self, head: Head | None) -> None:
        report, first_seq = self.report, head.first_seq if head else 1
        for name, number, first, last in self._gaps:
            if last >= first_seq and (head or first > 1):
                report.add(name, number, f"{_span(max(first, first_seq), last)} missing before this line")
        if (end := max(self._anchored, default=0)) > max(self._highest, first_seq - 1):
            report.add(HEAD_FILE, None, f"{_span(max(self._highest + 1, first_seq), end)} missing from the end")
        if head is None:
            report.add(HEAD_FILE, None, "is missing, edited or signed with another key, so the ends cannot be checked")
        elif head.rebuilt_after is not None and head.rebuilt_after >= first_seq:
            report.add(HEAD_FILE, None, f"was lost after record {head.rebuilt_after}; records may have gone with it")


def _span(first: int, last: int) -> str:
    return f"record {first} is" if first == last else f"records {first} to {last} are"
