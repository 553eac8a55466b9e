"""Removes a trail's old files, and notes in the head that they went for that reason."""

import os
from datetime import datetime
from pathlib import Path

import orjson

from iceveil_plugins.audit.chain import (
    HEAD_BYTES,
    Signer,
    decode_head,
    encode_head,
    is_intact,
    last_record,
    list_segments,
)
from iceveil_plugins.audit.trail import locked_head


def expire(directory: Path, signer: Signer, cutoff: datetime) -> None:
    """Remove the files of the days that ended before `cutoff`, which is in UTC."""
    for segment in list_segments(directory):
        if segment.day >= cutoff.date() or not _remove(segment.path, signer, cutoff):
            return


def _remove(path: Path, signer: Signer, cutoff: datetime) -> bool:
    with locked_head(path.parent, write=True) as descriptor:
        head = decode_head(os.pread(descriptor, HEAD_BYTES, 0), signer)
        if head is None:
            return False
        last = last_record(path) if path.exists() else None
        # Only a signed record moves the start, or renaming a file would be a way to have it removed unnoticed.
        if last and is_intact(*last, signer):
            line, link = last
            if datetime.fromisoformat(orjson.loads(line)["query_start_time"]) >= cutoff:
                return False
            os.pwrite(descriptor, encode_head(head._replace(first_seq=max(head.first_seq, link.seq + 1)), signer), 0)
    path.unlink(missing_ok=True)
    return True
