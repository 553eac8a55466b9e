"""The reading end of the `iceberg` sink's spool, which is a trail that is trimmed as it is shipped."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

from iceveil_plugins.audit.chain import HEAD_FILE, Head, Signer, is_intact, list_segments, read_link

log = logging.getLogger(__name__)

SIGNER = Signer()
_CLAIM_FILE = "shipped"


class Claim:
    """The right to ship a spool, which one process has at a time. It ends with that process."""

    def __init__(self, directory: Path, file: BinaryIO) -> None:
        self._directory = directory
        self._file = file

    def release(self) -> None:
        self._file.close()

    def known_shipped(self, head: Head) -> int:
        """The table has the records up to this one, and maybe more: only the table knows for sure."""
        trail, _, seq = os.pread(self._file.fileno(), 64, 0).partition(b" ")
        return int(seq) if trail == head.trail.encode() and seq.isdigit() else 0

    def read(self, after: int, head: Head, limit: int) -> tuple[list[bytes], int]:
        """At most `limit` lines that follow record `after`, and the number of the record that they go up to."""
        lines: list[bytes] = []
        for seq, line in self._records(after):
            if seq > head.last_seq:
                break
            lines.append(line)
            if len(lines) == limit:
                return lines, seq
        if len(lines) < head.last_seq - after:
            log.error("%d audit records are missing from %s", head.last_seq - after - len(lines), self._directory)
        return lines, head.last_seq

    def mark_shipped(self, head: Head, seq: int) -> None:
        for segment, following in pairwise(list_segments(self._directory)):
            if following.first_seq <= seq + 1:
                segment.path.unlink(missing_ok=True)
        os.pwrite(self._file.fileno(), f"{head.trail} {seq:018}".encode(), 0)

    def _records(self, after: int) -> Iterator[tuple[int, bytes]]:
        # Were a power cut to take back shipped records, their numbers would be used again and never shipped.
        with (self._directory / HEAD_FILE).open("rb") as file:
            os.fsync(file.fileno())
        segments = list_segments(self._directory)
        for segment, following in zip(segments, [*segments[1:], None], strict=False):
            if following and following.first_seq <= after + 1:
                continue
            with segment.path.open("rb") as file:
                os.fsync(file.fileno())
                for line in file:
                    link = read_link(line)
                    if link and link.seq > after and is_intact(line, link, SIGNER):
                        after = link.seq
                        yield link.seq, line


def try_claim(directory: Path) -> Claim | None:
    """None if another process is shipping."""
    file = os.fdopen(os.open(directory / _CLAIM_FILE, os.O_RDWR | os.O_CREAT, 0o640), "r+b", buffering=0)
    claim = None
    try:
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            claim = Claim(directory, file)
    finally:
        if claim is None:
            file.close()
    return claim
