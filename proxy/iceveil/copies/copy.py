"""The identity of a governed copy."""

import hashlib
from dataclasses import dataclass

from iceveil.policy import Redaction
from iceveil.sealing import Sealer
from iceveil.source import Source


@dataclass(frozen=True, slots=True)
class Copy:
    """One table as seen by every caller whose policies fold alike."""

    id: str
    source: Source
    redaction: Redaction


def table_prefix(table_uuid: str) -> str:
    """How the id of each of a table's copies starts. It has no key, so a purge finds those of earlier secrets."""
    return hashlib.sha256(table_uuid.lower().encode()).hexdigest()[:16]


def identify(source: Source, redaction: Redaction, sealer: Sealer) -> Copy:
    """The copy that serves this redaction of this table."""
    table = source.table
    # Whoever creates a table can choose its uuid, but not its location.
    digest = sealer.digest("copy", table.uuid, table.metadata["location"], redaction.fingerprint)
    return Copy(table_prefix(table.uuid) + digest, source, redaction)
