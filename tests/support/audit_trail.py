"""Audit records and trails, for tests of the sinks and of `iceveil audit`."""

import json
from datetime import UTC, datetime

from iceveil.api import AuditRecord
from iceveil.testing import started
from iceveil_plugins.audit.file import FileSink

CHAIN_KEY = "k" * 32


def make_record(query_id, **fields):
    now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    usual = {"query_start_time": now, "instance": "test", "outcome": "allowed", "policy_revision": "r1", "status": 200}
    return AuditRecord(query_id=str(query_id), **usual | fields)


def file_sink(directory, **options):
    return started(FileSink, {"directory": str(directory)} | options)


async def write_trail(directory, records, **options):
    """One run of a `file` sink. A record may be given as just its query id."""
    async with file_sink(directory, **options) as sink:
        for record in records:
            await sink.write(record if isinstance(record, AuditRecord) else make_record(record))


def trail_files(directory):
    return sorted(directory.glob("*.jsonl"))


def stored_records(directory):
    return [json.loads(line) for path in trail_files(directory) for line in path.read_bytes().splitlines()]


def stored_ids(directory):
    return [record["query_id"] for record in stored_records(directory)]
