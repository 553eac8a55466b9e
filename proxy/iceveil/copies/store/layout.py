"""The names in a store. Engines can read under `copies/<copy id>/` alone.

A served name ends with the object's size where it can, so that damage shows without another look-up.
"""

import hashlib
import re

TOMBSTONE = "data/changelog-reads-of-a-governed-table-cover-appends-only.parquet"

# These four are relative to a copy's folder.
DATA = re.compile(r"data/(?P<key>[0-9a-f]{32})-[0-9a-f]{16}-(?P<size>[0-9]{1,18})\.parquet")
MANIFEST = re.compile(r"metadata/manifest-[0-9a-f]{32}-(?P<size>[0-9]{1,18})\.avro")
MANIFEST_LIST = re.compile(r"metadata/snap-(?P<snapshot>-?[0-9]{1,19})-(?P<schema>[0-9]{1,10})-[0-9a-f]{32}\.avro")
METADATA = re.compile(r"metadata/00000-[0-9a-f]{32}-(?P<size>[0-9]{1,18})\.metadata\.json")

FOLDERS = ("copies", "records", "notes")
_SERVED = re.compile(r"copies/(?P<copy>[0-9a-f]{48})/(?P<name>.+)")
_PRIVATE = re.compile(r"records/[0-9a-f]{48}/([0-9a-f]{32}|warmed)|notes/[0-9a-f]{64}")


def copy_folder(copy_id: str) -> str:
    return f"copies/{copy_id}"


def served(copy_id: str, name: str) -> str:
    return f"copies/{copy_id}/{name}"


def record(copy_id: str, key: str) -> str:
    return f"records/{copy_id}/{key}"


def note(name: str) -> str:
    return f"notes/{hashlib.sha256(name.encode()).hexdigest()}"


def data_file(key: str, digest: str, size: int) -> str:
    return f"data/{key}-{digest[:16]}-{size}.parquet"


def manifest(digest: str, size: int) -> str:
    return f"metadata/manifest-{digest}-{size}.avro"


def manifest_list(snapshot_id: int, schema_id: int, digest: str) -> str:
    return f"metadata/snap-{snapshot_id}-{schema_id}-{digest}.avro"


def metadata_file(digest: str, size: int) -> str:
    # Some engines insist on a version number at the start.
    return f"metadata/00000-{digest}-{size}.metadata.json"


def use_marker(name: str) -> str | None:
    """The object whose time says when `name` was last used; None if `name` is not the store's own."""
    if _PRIVATE.fullmatch(name):
        return name
    if not (found := _SERVED.fullmatch(name)):
        return None
    if data := DATA.fullmatch(found["name"]):
        return record(found["copy"], data["key"])
    return name if any(kind.fullmatch(found["name"]) for kind in (MANIFEST, MANIFEST_LIST, METADATA)) else None
